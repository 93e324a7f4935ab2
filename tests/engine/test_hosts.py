import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import evojax_lab as el
from tests.engine.on_two_hosts import GA
from tests.helpers import Landscape


def launch(folder, root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.engine.on_two_hosts", address, str(me), folder],
            cwd=root,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for me in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [x.returncode for x in processes] == [0, 0], "\n".join(err for _, err in outputs)
    return [json.loads(out.splitlines()[-1]) for out, _ in outputs], [err for _, err in outputs]


@pytest.mark.slow
def test_two_processes_share_a_run_and_its_checkpoints(tmp_path, pytestconfig, quick_children):
    (first, second), printed = launch(tmp_path, pytestconfig.rootpath)
    assert ["evals/s" in text for text in printed] == [True, False]
    assert (first.pop("calls"), second.pop("calls")) == (21, 20)
    assert first.pop("crash") == f"On process 1: {second.pop('crash')}"
    assert first == second

    assert (first["stopped"], first["exit"], first["unsaved exit"]) == (10, 143, 143)
    assert first["repeated"]
    assert first["devices"] == "2 x cpu in 2 processes"
    assert "seed is 0 on process 0, but 1 on process 1" in first["seeds"]
    assert "leaves out some" in first["count"]
    assert first["own"] == 2 and len(list(tmp_path.glob("own_*/*_2.npz"))) == 2
    assert (tmp_path / "plane.png").exists()
    alone = el.evolve(GA, Landscape(), generations=25)
    np.testing.assert_allclose(first["resumed"], alone.history["mean"], rtol=1e-5)
    assert first["evaluated"] == pytest.approx(alone.value, rel=1e-4)
    values = [el.evolve(GA, Landscape(), generations=5, seed=seed).value for seed in range(3)]
    assert first["sweep"] == pytest.approx(values, rel=1e-5)

    # What SIGTERM saved there goes on in one process.
    assert (tmp_path / "evojax_generation_30.npz").exists()
    longer = el.evolve(GA, Landscape(), generations=41, checkpoint_dir=tmp_path)
    assert longer.history["mean"][:25].tolist() == first["resumed"]
