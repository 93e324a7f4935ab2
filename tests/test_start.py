"""What a new process loads and compiles."""

import json
import subprocess
import sys

import pytest

HEAVY = "flax jax matplotlib optax orbax pandas rich scipy seaborn".split()  # noqa: SIM905
WATCH = """
import jax, numpy as np, evojax_lab as el
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
"""


def new_process(code, shown="None"):
    loaded = f"[x for x in {HEAVY} if x in sys.modules]"
    code += f"\nimport json, sys\nprint(json.dumps([{loaded}, {shown}]))"
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert not done.returncode, done.stderr.decode()
    *lines, last = done.stdout.decode().splitlines()
    return *json.loads(last), lines


@pytest.mark.parametrize(
    ("word", "start"), [("list", "regression "), ("--version", "evojax-lab 0.")]
)
def test_the_command_answers_without_jax(word, start):
    loaded, _, lines = new_process(
        f"from evojax_lab.cli import app\napp([{word!r}], standalone_mode=False)"
    )
    assert set(loaded) <= {"rich"} and lines[0].startswith(start)


@pytest.mark.default_flags
@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_finds_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = f"""{WATCH}
problem = el.HostProblem(lambda x: np.sum((x - 1) ** 2), np.zeros(4), direction="minimize")
value = el.evolve(el.CMAES(), problem, generations=20).value
"""
    shown = "[value, events.count('cache_misses'), events.count('cache_hits')]"
    (loaded, first, _), (_, second, _) = (new_process(code, shown) for _ in range(2))
    assert loaded == ["jax", "scipy"]  # JAX takes its LAPACK from SciPy.
    assert first[1:] == [5, 0] and second == [first[0], 0, 5]
