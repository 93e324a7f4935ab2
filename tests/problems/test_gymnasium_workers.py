"""Worker processes play the user's task, and never keep the user's process from ending."""

import importlib
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types

import gymnasium
import jax
import numpy as np
import psutil
import pytest

import evojax_lab as el
from evojax_lab.problems.envs.gymnasium import modules, pool
from tests.helpers import KEY
from tests.problems.games import Slide

PACKAGE = {
    "__init__": "",
    "rules": """
        import threading
        LOCK, WAGE, TABLE, NOTHING = threading.Lock(), 1, {"tip": 0}, object()
        class Season:
            bonus = 0
        def tax(default=NOTHING):
            return 0 if default is NOTHING else 1e9
        def pay():
            return WAGE + TABLE["tip"] + Season.bonus - tax() + gift()
        def gift():
            return 0
    """,
    "late": "PRIZE = 0",
    "env": """
        from farm import rules
        from tests.problems.games import Slide
        class Farm(Slide):
            def step(self, action):
                from farm import late
                return self.reset()[0] * 0, rules.pay() + late.PRIZE, True, False, {}
    """,
}


def score(env, **options):
    problem = el.GymnasiumProblem(env, el.MLP(()), **options)
    evaluator = el.Evaluator(problem)
    return evaluator(KEY, np.zeros((1, evaluator.space.dim))).fitness


@pytest.fixture
def farm(tmp_path, monkeypatch):
    """A package of the user's own, imported."""
    (tmp_path / "farm").mkdir()
    for name, text in PACKAGE.items():
        (tmp_path / "farm" / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pool, "discard_outdated", lambda: None)  # New workers would take seconds.
    names = [name for name in PACKAGE if name != "__init__"]
    yield types.SimpleNamespace(**{x: importlib.import_module(f"farm.{x}") for x in names})
    for name in "farm", *(f"farm.{x}" for x in names):
        del sys.modules[name]


def test_a_worker_calls_the_policy_on_its_own_thread():
    def metrics(observation):
        return {"is_async": jax.config.read("jax_cpu_enable_async_dispatch")}

    problem = el.GymnasiumProblem(Slide, el.MLP(()), max_steps=2, metrics=metrics)
    params = jax.tree.map(lambda x: x[None], problem.init(KEY))
    assert problem.score_batch(KEY, params, problem.init_stats()).metrics["is_async"] == 0


def test_workers_get_the_settings_of_a_package_as_they_are_now(farm):
    farm.rules.WAGE = 2
    farm.rules.TABLE["tip"] = 30
    farm.rules.Season.bonus = 400
    farm.rules.gift = lambda: 5000
    farm.late.PRIZE = 60000
    assert score(farm.env.Farm) == 65432
    farm.rules.WAGE = 1
    farm.late.PRIZE = 0
    assert score(farm.env.Farm) == 5431


def test_a_setting_that_cannot_be_sent_is_refused(farm):
    farm.rules.TABLE = {"tip": 7, "lock": threading.Lock()}
    with pytest.raises(ValueError, match=r"another task.*in the factory"):
        score(farm.env.Farm)


def test_workers_know_every_id_and_a_change_to_a_stock_environment(monkeypatch):
    from gymnasium.envs.classic_control import mountain_car

    class Outer(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-9, 9, (2,))
        action_space = gymnasium.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            self.inner = gymnasium.make("Brief-v0")
            return self.inner.reset(seed=seed)

        def step(self, action):
            return self.inner.step(action)

    entry = "gymnasium.envs.classic_control:MountainCarEnv"
    spec = gymnasium.envs.registration.EnvSpec("Brief-v0", entry, max_episode_steps=7)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert score(Outer) == -7
    monkeypatch.setattr(mountain_car.MountainCarEnv, "wage", 2, raising=False)
    paid = gymnasium.wrappers.TransformReward
    wage = lambda reward: mountain_car.MountainCarEnv.wage  # noqa: E731
    assert score(lambda: paid(gymnasium.make("Brief-v0"), wage)) == 14


def test_a_library_is_known_wherever_it_is_installed(tmp_path):
    def module(name, file):
        found = types.ModuleType(name)
        found.__file__ = str(tmp_path / file)
        return found

    (tmp_path / "tool-1.0.dist-info").mkdir()
    (tmp_path / "tool-1.0.dist-info" / "RECORD").write_text("tool/a.py,,\nsingle.py,,\n")
    assert modules.is_installed(module("tool.a", "tool/a.py"))
    assert modules.is_installed(module("single", "single.py"))
    assert modules.is_installed(module("gymnasium.core", "checkout/gymnasium/core.py"))
    assert not modules.is_installed(module("mine.a", "mine/a.py"))


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_hung_step_and_its_worker(tmp_path):
    builder = psutil.Process().pid

    class Hangs(Slide):
        def step(self, action):
            if psutil.Process().pid == builder:  # Building the problem takes one step here.
                return super().step(action)
            (tmp_path / str(psutil.Process().pid)).touch()
            time.sleep(1e5)

    def signal_this_thread():
        while not list(tmp_path.iterdir()):
            time.sleep(0.05)
        signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=signal_this_thread, daemon=True).start()
    try:
        with pytest.raises(SystemExit):
            score(Hangs, max_steps=2)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert not any(psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir())


@pytest.mark.slow
def test_a_child_process_that_has_used_the_workers_exits():
    script = """
        import multiprocessing, os
        from evojax_lab.problems.envs.gymnasium import pool
        child = multiprocessing.get_context("fork").Process(
            target=lambda: pool.shared(1).submit(os.getpid).result()
        )
        child.start()
        child.join(100)
        code = child.exitcode
        child.kill()
        assert code == 0
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
