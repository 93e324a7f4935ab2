"""CMA-ES on integers, choices and constraints."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.io.checkpoint_files import Directory
from tests.helpers import KEY, is_finite

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "checkpoint-v3"
X0 = {"kind": el.Choice([0, 1, 2]), "n": el.Integer(0, 9, shape=2), "x": el.Real(-1, 1, shape=2)}


def mixed(x):
    return x["kind"] + x["n"][0] + abs(x["n"][1] - 4) + ((x["x"] - 0.3) ** 2).sum()


@pytest.mark.parametrize("kind", [el.CMAES, pytest.param(el.SepCMAES, marks=pytest.mark.slow)])
def test_a_converged_search_still_tries_other_values(kind):
    problem, strategy = el.FunctionProblem(mixed, X0, direction="minimize"), kind(pop_size=10)
    result = el.evolve(strategy, problem, generations=2000)
    assert result.value < 1e-10 and strategy.converged(result.state)
    rows = jax.lax.scan(lambda x, _: strategy.ask(x)[::-1], result.state, length=1000)[1]
    values = [x.decode(np.asarray(rows)[..., genes]) for x, genes in result.state.model.margin[0]]
    changed = [values[0] == 1, values[0] == 2, values[1][..., 0] != 0, values[1][..., 1] != 4]
    alpha = 1 / (7 * 10)
    assert all(alpha / 3 < x.mean() < 0.3 for x in changed)


class Corner(el.Problem):
    """A slope or a bowl, of any scale, whose optimum is where a ball and a plane meet."""

    direction, stochastic = "minimize", False

    def __init__(self, bowl=0.0, unit=1.0, limit=1.0, start=0.0, radius=1.0, steps=False):
        self.numbers = jnp.float32([bowl, unit, limit, start, radius, steps])

    def init(self, key):
        return jnp.full(5, self.numbers[3])

    def score(self, key, x, stats):
        bowl, unit, limit, _, radius, steps = self.numbers
        value = jnp.where(bowl > 0, jnp.sum((x - 1) ** 2) / 2 - 3, -x.sum())
        limits = jnp.stack([x @ x - radius, x[0], x[1] - 100])
        limits = jnp.where(steps > 0, jnp.maximum(limits, 0), limits)
        return el.Evaluation(unit * value, constraints=limit * limits)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bowl": 1},
        {"unit": 1e12, "limit": 1e-6},
        {"unit": 1e-12, "limit": 1e6},
        {"start": 1000},
        {"steps": True},
    ],
    ids=str,
)
def test_it_converges_onto_the_active_constraints(settings):
    result = el.evolve(el.CMAES(), Corner(**settings), generations=1000)
    assert result.violation == 0
    assert result.value == pytest.approx(-2 * settings.get("unit", 1), rel=2e-5, abs=0)


def test_the_multipliers_are_lagranges():
    result = el.evolve(el.CMAES(), Corner(), generations=150)
    np.testing.assert_allclose(result.state.model.lagrangian.multiplier, [1, 1, 0], atol=0.05)


def test_constraints_that_cannot_hold_leave_the_state_finite():
    with pytest.warns(RuntimeWarning, match="No feasible"):
        result = el.evolve(el.CMAES(), Corner(radius=-1), generations=5000)
    assert is_finite(result.state) and result.violation == pytest.approx(1, abs=1e-3)


def test_an_own_loop_must_give_as_many_constraints_as_its_space_has():
    strategy = el.CMAES()
    population, state = strategy.ask(strategy.init(KEY, el.Space([0], num_constraints=2)))
    with pytest.raises(ValueError, match="num_constraints=1"):
        strategy.tell(state, population, el.Scores(np.zeros(4), constraints=np.zeros(4)))


def fenced_run(**options):
    limit = {"constraints": lambda x: 0.5 - x["x"][0]}
    problem = el.HostProblem(mixed, X0, direction="minimize", **limit)
    return el.evolve(el.CMAES(), problem, **options)


@pytest.mark.slow
def test_a_checkpoint_of_version_3_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)  # Its run is in generation 3.
    seen = []
    result = fenced_run(max_calls=2000, checkpoint_dir=tmp_path, callback=seen.append)
    assert result.value == pytest.approx(0.04, abs=1e-4) and result.calls <= 2000
    # It keeps its own past, and goes on from there under today's rules for constraints.
    past = Directory(FIXTURE).read().arrays["history['mean']"][:, 0]
    np.testing.assert_array_equal(seen[0].history["mean"][:3], past)
    assert past[0] == pytest.approx(fenced_run(generations=1).history["mean"][0], 1e-4)
    assert seen[0].history["mean"][3] == pytest.approx(6.555782, 1e-4)  # drawn from its state
