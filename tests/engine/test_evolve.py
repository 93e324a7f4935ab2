import dataclasses
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.engine.binding import bind
from evojax_lab.engine.runs import stopping
from tests.helpers import DIM, Landscape, assert_same, sphere

GA, ES = el.GA(pop_size=21), el.OpenES(pop_size=21)


@pytest.mark.parametrize(
    ("options", "generations", "reason"),
    [
        ({"generations": 2345}, 2345, "generations"),
        ({"max_evaluations": 1e2}, 4, "evaluations"),
        ({"generations": 3, "max_evaluations": 10**12}, 3, "generations"),
        ({"max_seconds": 1e-9}, 1, "time"),
        ({"generations": 99, "callback": lambda r: r.generations >= 15}, 20, "callback"),
    ],
)
def test_budgets(options, generations, reason):
    result = el.evolve(GA, Landscape(), **options)
    assert (result.generations, result.stop_reason) == (generations, reason)
    assert {len(column) for column in result.history.values()} == {generations}
    np.testing.assert_array_equal(result.history["evaluations"], 21 * np.arange(1, generations + 1))
    assert result.history["evaluations"].dtype == np.int64
    assert result.value == pytest.approx(result.history["best"].min())


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_target_is_a_value_and_is_tested_every_generation(direction, sign):
    result = el.evolve(GA, Landscape(bowl=sign, direction=direction), target=sign * 2)
    assert result.stop_reason == "target"
    assert 0 < sign * result.value <= 2 < (sign * result.history["best"][:-1]).min()
    assert (sign * result.history["mean"] > sign * result.history["best"]).all()


def test_the_mean_of_an_es_can_win():
    result = el.evolve(el.OpenES(pop_size=4, sigma=3), Landscape(), generations=500, target=0.5)
    assert result.value <= 0.5 < result.history["best"].min()
    assert result.stop_reason == "target"


def test_callback_sees_every_validation_and_the_end():
    seen = []
    result = el.evolve(GA, Landscape(), generations=10, validate_every=4, callback=seen.append)
    assert [(r.generations, r.stop_reason) for r in seen] == [
        (4, None),
        (8, None),
        (10, "generations"),
    ]
    np.testing.assert_array_equal(seen[0].history["best"], result.history["best"][:4])


def raise_interrupt(result):
    raise KeyboardInterrupt


@pytest.mark.parametrize("press", [raise_interrupt, lambda r: os.kill(os.getpid(), signal.SIGINT)])
def test_ctrl_c_returns_the_result_so_far(press):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = el.evolve(GA, Landscape(), generations=10**6, callback=press)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert result.stop_reason == "interrupted" and 10 <= result.generations <= 20
    whole = el.evolve(GA, Landscape(), generations=result.generations)
    assert_same((result.history, result.solution.params), (whole.history, whole.solution.params))


class Gamble(el.Problem):
    """The best mean, 0, is at x = 0. Further out lie worse means with far luckier scores."""

    direction, stochastic = "maximize", True

    def init(self, key):
        return jax.random.uniform(key, (1,), minval=-2, maxval=2)

    def score(self, key, params, stats):
        return el.Evaluation(jnp.abs(params[0]) * (3 * jax.random.normal(key) - 2))


def test_the_winner_is_not_the_luckiest():
    result = el.evolve(ES, Gamble(), generations=100)
    assert result.history["best"].max() > 1
    assert abs(result.solution.params[0]) < 0.2
    assert el.evolve(ES, Gamble(), generations=100, target=1).stop_reason == "generations"


def test_the_reported_value_is_unbiased():
    errors, problem = [], Gamble()
    for seed in range(300):
        result = el.evolve(ES, problem, generations=3, seed=seed, validate_every=1)
        scale = abs(float(result.solution.params[0]))
        errors.append((result.value + 2 * scale) / (3 * scale / np.sqrt(32)))
    assert np.mean(errors) == pytest.approx(0, abs=0.15)
    assert np.std(errors) == pytest.approx(1, abs=0.15)


def test_a_winner_that_sometimes_fails_says_so_and_meets_no_target():
    def flaky(x, key):
        return jnp.where(jax.random.uniform(key) < 0.5, jnp.nan, x**2)

    problem = el.FunctionProblem(flaky, 0, direction="minimize", stochastic=True)
    with pytest.warns(RuntimeWarning):
        result = el.evolve(ES, problem, generations=20, target=1)
    assert (result.value, result.stop_reason) == (0, "generations")
    assert 0.2 < result.failure_rate < 0.8 and "failure_rate" in repr(result)


def test_block_length_changes_nothing(monkeypatch):
    long = el.evolve(ES, Gamble(), generations=47)
    monkeypatch.setattr(stopping, "MAX_BLOCK", 3)
    short = el.evolve(ES, Gamble(), generations=47)
    assert long.value == short.value
    assert_same(*((r.history, r.state, r.solution.params) for r in (long, short)))


@pytest.mark.default_flags
def test_a_population_split_over_devices_agrees_with_one_device():
    problem = el.FunctionProblem(sphere, np.zeros(5000), direction="minimize")
    one, two = (el.evolve(ES, problem, generations=3, devices=n) for n in (1, len(jax.devices())))
    np.testing.assert_allclose(one.history["best"], two.history["best"], rtol=1e-5)
    np.testing.assert_allclose(one.solution.params, two.solution.params, atol=1e-4)
    assert two.value == pytest.approx(float(sphere(two.solution.params)), rel=1e-5)


class Counting(el.Problem):
    """Its stats count the members that they have seen, and every score falls with that count."""

    direction, stochastic, stats_move_objective = "maximize", True, False

    def init(self, key):
        return [0, 0]

    def init_stats(self):
        return 0

    def update_stats(self, stats, observed):
        return stats + observed.sum()

    def score_batch(self, key, params, stats):
        return el.Evaluation(
            -stats * jnp.ones(len(params), int), observed=jnp.ones(len(params), int)
        )


def test_stats_count_the_search_alone_and_travel_with_the_winner():
    result = el.evolve(ES, Counting(), generations=25)
    assert result.stats == 25 * 21
    np.testing.assert_array_equal(result.history["mean"], -21 * np.arange(25))
    assert result.solution.stats == 0 == result.value
    warm = el.Solution(result.solution.params, stats=7)
    assert el.evaluate(Counting(), warm)[0] == -7


class Climb(NamedTuple):
    key: jax.Array
    best: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class HillClimber(el.Strategy):
    """A user's strategy, whose rows are steps and not genomes."""

    pop_size: int | None = 9
    draw: Callable = jax.random.normal
    sigma: float = 0.2

    def init(self, key, space):
        return Climb(key, space.x0)

    def ask(self, state):
        key, noise_key = jax.random.split(state.key)
        steps = self.sigma * self.draw(noise_key, (self.pop_size, len(state.best)))
        return steps, state._replace(key=key)

    def genome(self, state, row):
        return state.best + row

    def tell(self, state, population, scores):
        return state._replace(best=state.best + population[jnp.argmax(scores.fitness)])

    def recommend(self, state):
        return state.best

    def elites(self, state):
        return jnp.stack([state.best * 0, state.best]), el.Scores(jnp.array([-9.0, -1.0]))


def test_a_users_strategy_and_its_elites():
    result = el.evolve(HillClimber(), Landscape(), generations=50)
    assert result.value == pytest.approx(sphere(result.solution.params)) and result.value < 1
    np.testing.assert_array_equal(result.elites.value, [9, 1])
    assert len(list(result.elites)) == 2
    np.testing.assert_array_equal(result.elites[-1].params, result.state.best)
    warm = el.evolve(HillClimber(sigma=1e-9), Landscape(), generations=1, init=result.elites)
    np.testing.assert_allclose(warm.solution.params, result.state.best, atol=1e-6)


def test_a_default_that_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match=r"annotate \['pop_size'\]"):
        type("Small", (el.GA,), {"pop_size": 10})


def test_init_takes_params_solutions_and_stacks():
    optimum = np.ones(DIM)
    for init in optimum.tolist(), el.Solution(optimum), optimum[None]:
        assert el.evolve(GA, Landscape(), generations=1, init=init).value == 0
    with pytest.raises(ValueError, match=r"init does not fit.*\(3,\).*\(10,\)"):
        el.evolve(GA, Landscape(), generations=1, init=[1, 2, 3])


def test_a_short_run_with_no_finite_value_is_an_error():
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="no winner"):
        el.evolve(GA, Landscape(bad_above=-np.inf), generations=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"generations": None}, ValueError, "needs a budget"),
        ({"generations": 0}, ValueError, "generations"),
        ({"max_evaluations": 20}, ValueError, "less than one generation of 21"),
        ({"max_seconds": -1}, ValueError, "max_seconds"),
        ({"target": np.nan}, ValueError, "target"),
        ({"seed": 0.5}, ValueError, "seed"),
        ({"validate_every": 0}, ValueError, "validate_every"),
        ({"devices": 999}, ValueError, "use_all_cores"),
        ({"strategy": Landscape()}, TypeError, "strategy must be a Strategy"),
        ({"problem": sphere}, TypeError, "FunctionProblem"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        el.evolve(**{"strategy": GA, "problem": Landscape(), "generations": 1} | options)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only CPU cores are left idle.")
def test_only_work_that_is_worth_it_is_shared_between_cores():
    def looping(x):
        return jax.lax.while_loop(lambda y: y < 9, lambda y: y + 1, x.sum())

    def cores(fn, pop_size, devices=None):
        problem = el.FunctionProblem(fn, np.zeros(100), direction="minimize")
        return bind(problem, devices, pop_size=pop_size).mesh.size

    assert cores(sphere, 100) == 1
    assert el.evolve(ES, Landscape(), generations=1).state.mean.devices() == set(jax.devices())
    assert cores(sphere, 100, devices=2) == cores(sphere, 10_000) == cores(looping, 100) == 2
