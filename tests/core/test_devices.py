import os
import subprocess
import sys

import jax
import pytest

import evojax_lab as el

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
el.use_all_cores()
print(len(jax.devices("cpu")))
el.use_all_cores()
el.maze()
assert "gymnax" in sys.modules and "seaborn" not in sys.modules
pong = sys.modules["gymnax.environments.misc.pong"]
assert pong.sns.color_palette is __import__("seaborn").color_palette
"""


def test_importing_leaves_jax_alone_so_that_cores_can_become_devices():
    assert subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], text=True) == "3\n"


def test_a_late_call_warns(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("Cores do not matter beside an accelerator.")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    with pytest.warns(UserWarning, match="too late.*before making arrays"):
        el.use_all_cores()
