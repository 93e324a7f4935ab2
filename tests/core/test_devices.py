import os
import subprocess
import sys

import jax
import psutil
import pytest

import evojax_lab as el
from evojax_lab.core import devices

FRESH_PROCESS = """
import os, sys, warnings
import jax
before = dict(jax.config.values), dict(os.environ)
import evojax_lab as el
el.operators, el.functions  # before any other name has loaded them
for name in el.__all__:
    getattr(el, name)
assert before[0].items() <= jax.config.values.items()
assert before[1].get("XLA_FLAGS") == os.environ.get("XLA_FLAGS")
warnings.simplefilter("error")
os.sched_getaffinity = lambda pid: {0, 1, 2}
from evojax_lab.core import devices
devices._PROCESS /= "none"  # This machine's own limits must not count.
el.use_all_cores()
print(len(jax.devices("cpu")))
el.use_all_cores()
el.maze()
assert "gymnax" in sys.modules
"""


def test_importing_leaves_jax_alone_so_that_cores_can_become_devices():
    assert subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], text=True) == "3\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A CPU of 64 cores, whose control groups are files in the folder that is returned."""
    if jax.default_backend() != "cpu":
        pytest.skip("Cores do not matter beside an accelerator.")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(devices, "_PROCESS", tmp_path)
    return tmp_path


def test_a_late_call_warns(machine):
    with pytest.warns(UserWarning, match="too late.*before making arrays"):
        el.use_all_cores()


V2 = "30 20 0:1 / {}/v\\0402 rw shared:4 - cgroup2 cgroup2 rw"
V1 = """31 20 0:2 /docker/a {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct
32 20 0:3 /docker/a {0}/memory rw - cgroup cgroup rw,memory
33 20 0:4 / {0}/unified rw - cgroup2 cgroup2 rw"""
IN_V1 = "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a/job\n1:cpuset:/\n0::/"
PERIOD = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores", "memory"),
    [
        ("0::/", V2, {"v 2/cpu.max": "250000 100000", "v 2/memory.max": 5000}, 3, 5000),
        ("0::/", V2, {"v 2/cpu.max": "max 100000", "v 2/memory.max": "max"}, 64, None),
        ("0::/", V2, {"v 2/cpu.max": "9900000 100000", "v 2/memory.max": ""}, 64, None),
        (
            "0::/pod/job:1",
            V2,
            {
                "v 2/pod/cpu.max": "200000 100000",
                "v 2/pod/job:1/cpu.max": "800000 100000",
                "v 2/pod/memory.max": 9000,
                "v 2/pod/job:1/memory.max": 7000,
                "v 2/other/memory.max": 1000,
            },
            2,
            7000,
        ),
        (
            IN_V1,
            V1,
            PERIOD
            | {
                "cpu/cpu.cfs_quota_us": 10000,
                "memory/memory.limit_in_bytes": 4000,
                "memory/job/memory.limit_in_bytes": 2**63 - 4096,
            },
            1,
            4000,
        ),
        (IN_V1, V1, PERIOD | {"cpu/cpu.cfs_quota_us": -1}, 64, None),
    ],
    ids=["v2", "v2-free", "v2-wide", "v2-nested", "v1", "v1-free"],
)
def test_a_containers_limits_count(groups, mounts, files, cores, memory, machine, monkeypatch):
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts.format(machine)}).items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{text}\n")
    assert devices.device_memory() == (memory or psutil.virtual_memory().total)
    settings = {}
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    el.use_all_cores()
    assert settings == {"jax_num_cpu_devices": cores}


ONE_SLOW_CORE = """
import sys, time
import jax, numpy as np
import evojax_lab as el
from evojax_lab.core import devices
devices.num_cores = lambda: 2
el.use_all_cores()

def nap(x):
    time.sleep(float(x[0]))
    return x[0]

def slow(x):
    return jax.pure_callback(nap, x[0], x, vmap_method="sequential")

evaluator = el.Evaluator(el.FunctionProblem(slow, [0.0], direction="maximize"), devices=2)
total = jax.jit(lambda rows: evaluator(jax.random.key(0), rows).fitness.sum())
print(total(np.float32([[0], [sys.argv[1]]])))
"""


def with_one_slow_core(seconds, flags):
    env = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", ONE_SLOW_CORE, str(seconds)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


QUEUED_STEPS = """
import jax
import evojax_lab as el
from evojax_lab.core import devices
devices.num_cores = lambda: 2
el.use_all_cores()
score = el.Evaluator(el.FunctionProblem(el.functions.rastrigin, [3, 3], direction="minimize"))
strategy = el.OpenES()
key = jax.random.key(0)

@jax.jit
def step(state):
    population, state = strategy.ask(state)
    return strategy.tell(state, population, score(key, population))

state = strategy.init(key, score.space)
for _ in range(5000):
    state = step(state)
print(jax.block_until_ready(state).mean.shape)
"""


@pytest.mark.slow
def test_a_loop_that_queues_its_own_jitted_steps_ends():
    command = [sys.executable, "-c", QUEUED_STEPS]
    assert subprocess.check_output(command, text=True, timeout=300) == "(2,)\n"


@pytest.mark.slow
def test_cores_wait_in_silence_for_a_slow_one():
    flags = "--xla_force_host_platform_device_count=2 --xla_cpu_collective_timeout_seconds=1"
    ended = with_one_slow_core(65, flags)
    assert (ended.returncode, ended.stdout) == (0, "65.0\n") and "rendezvous" not in ended.stderr


@pytest.mark.slow
def test_a_users_own_timeouts_are_kept():
    flag = "--xla_cpu_collective_call_{}_timeout_seconds=1 "
    ended = with_one_slow_core(10, flag.format("warn_stuck") + flag.format("terminate"))
    assert ended.returncode != 0 and "Termination timeout" in ended.stderr
