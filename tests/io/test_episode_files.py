"""Files from before discrete observations were one-hot and archives rescored, and from after."""

import pathlib
import shutil

import numpy as np
import pytest

import evojax_lab as el

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def lake():
    return el.GymnaxProblem("FrozenLake-misc", el.MLP(()), max_steps=20)


def run(folder, generations):
    strategy = el.MAPElites(pop_size=8, archive=el.GridArchive(shape=4, lower=0, upper=16))
    return el.evolve(strategy, lake(), generations=generations, repeats=2, checkpoint_dir=folder)


def test_a_checkpoint_of_version_3_resumes_on_integers_and_without_rescoring(tmp_path):
    result = run(shutil.copytree(FIXTURES / "checkpoint-v3-lake", tmp_path / "run"), 14)
    expected = el.load_elites(FIXTURES / "lake-v1.npz")  # what that release made of 14 generations
    np.testing.assert_allclose(
        *(x.params["params"]["Dense_0"]["kernel"] for x in (result.elites, expected)), atol=1e-5
    )
    assert np.isnan(result.history["steps"]).all() and result.history["value"][-1] == result.value


@pytest.mark.slow
def test_a_solution_that_took_integers_is_still_scored_and_continued():
    old = el.load(FIXTURES / "lake-v1.npz")
    assert old(3) in range(4) and np.isfinite(el.evaluate(lake(), old, repeats=2)).all()
    continued = el.evolve(el.GA(pop_size=8), lake(), generations=1, repeats=2, init=old)
    assert continued.solution.params["params"]["Dense_0"]["kernel"].shape == (1, 4)


@pytest.mark.slow
def test_a_checkpoint_of_version_4_resumes(tmp_path):
    result = run(shutil.copytree(FIXTURES / "checkpoint-v4", tmp_path / "run"), 14)
    np.testing.assert_array_equal(result.history["steps"], run(None, 14).history["steps"])
    assert result.state.tally.visits.max() > 1


def test_a_solution_of_version_4_acts():
    agent = el.load(FIXTURES / "solution-v4.npz")
    seen = {"day": 2, "prices": [1.0, -1.0], "action_mask": [0, 1, 1, 1, 1]}
    assert agent(seen).tolist() == [2, 1]
