"""What happens at the edge of a block depends neither on the clock nor on where the edge falls."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.drivers.step import StepDriver
from evojax_lab.engine.runs import stopping
from tests.engine.test_checkpoints import steps
from tests.helpers import assert_same


class Walker(el.Strategy):
    pop_size: int = 4
    sigma: float = 0.1

    def init(self, key, space):
        return key, space.x0

    def ask(self, state):
        key, noise_key = jax.random.split(state[0])
        mean = state[1]
        noise = jax.random.normal(noise_key, (self.pop_size, len(mean)), mean.dtype)
        return mean + self.sigma * noise, (key, mean)

    def tell(self, state, population, scores):
        return state[0], population[jnp.argmax(scores.fitness)]

    def recommend(self, state):
        return state[1]


def bowl(x):
    return float(x @ x)


def host(fn, **options):
    return el.HostProblem(fn, np.ones(2), direction="minimize", **options)


@pytest.fixture
def long_blocks(monkeypatch):
    monkeypatch.setattr(stopping, "_PYTHON_SECONDS", 60)
    monkeypatch.setattr(stopping.Budget, "_block_length", lambda *_: 1000)


def test_a_host_run_and_an_optimizer_can_be_debugged_without_jit():
    compiled = el.evolve(Walker(), host(bowl), generations=2)
    optimizer = el.Optimizer(Walker(), np.ones(2), direction="minimize")
    with jax.disable_jit():
        eager = el.evolve(Walker(), host(bowl), generations=2)
        for trial in optimizer.ask():
            optimizer.tell(trial, bowl(trial.params))
        first_mean = optimizer.result.history["mean"][0]
    np.testing.assert_allclose(eager.history["mean"], compiled.history["mean"], rtol=1e-5)
    assert first_mean == pytest.approx(compiled.history["mean"][0], rel=1e-5)


def test_a_failed_host_run_is_saved_one_generation_before_its_end(tmp_path, long_blocks):
    calls = []

    def breaks_down(x):
        calls.append(x)
        return np.nan if len(calls) > 20 else bowl(x)

    with pytest.raises(el.EvolutionError) as caught, pytest.warns(RuntimeWarning):
        el.evolve(Walker(), host(breaks_down), generations=200, checkpoint_dir=tmp_path)
    assert steps(tmp_path)[-1] == caught.value.result.generations - 1


def test_a_save_just_after_a_validation_keeps_its_values(tmp_path, monkeypatch, long_blocks):
    def run(**options):
        noisy = host(lambda x, seed: bowl(x) + seed % 7 / 100, stochastic=True)
        return el.evolve(Walker(), noisy, generations=30, repeats=2, **options)

    def tell_and_terminate(*args):
        told = tell(*args)
        if told.generation == 20:
            signal.raise_signal(signal.SIGTERM)
        return told

    tell = StepDriver.tell
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(StepDriver, "tell", tell_and_terminate)
        run(checkpoint_dir=tmp_path)
    assert_same(run(checkpoint_dir=tmp_path).history["value"], run().history["value"])


def test_a_dismissal_is_kept_when_the_callback_fails_for_the_next_run(tmp_path):
    def stops_first_and_fails(result):
        if result.seed == 1:
            raise RuntimeError("The logger is down.")
        return True

    problem = el.FunctionProblem(lambda x: x @ x, np.ones(2), direction="minimize")
    options = {"seeds": 2, "generations": 20, "checkpoint_dir": tmp_path}
    with pytest.raises(RuntimeError, match="logger"):
        el.sweep(Walker(), problem, callback=stops_first_and_fails, **options)
    results = el.sweep(Walker(), problem, **options)
    assert [result.generations for result in results] == [10, 20]


def test_a_restart_is_followed_by_a_generation_even_if_it_took_the_last_second(monkeypatch):
    class Settled(Walker):
        def converged(self, state):
            return jnp.array(True)

    def slow_restart(*args):
        monkeypatch.setattr(stopping.Budget, "elapsed", lambda _: 1000.0)
        return restart(*args)

    restart = Driver.restart
    monkeypatch.setattr(Driver, "restart", slow_restart)
    result = el.evolve(Settled(), host(bowl), restarts=el.IPOP(), max_seconds=600)
    assert result.stop_reason == "time"
    assert result.strategy.pop_size == result.history["pop_size"][-1] == 8


def test_an_optimizer_that_converges_on_the_edge_of_finite_values_restarts_larger():
    strategy = Walker(sigma=2e-6)
    optimizer = el.Optimizer(strategy, np.ones(2), direction="minimize", restarts=el.IPOP())
    for generation in range(60):
        for trial in optimizer.ask():
            optimizer.tell(trial, bowl(trial.params) if generation < 3 else None)
    assert optimizer.result.history["pop_size"][-1] == 8


def test_ones_own_scorer_gets_a_new_key_in_each_generation():
    keys = []

    class Pairings(el.Scorer):
        def __call__(self, key, members, stats):
            keys.append(tuple(jax.random.key_data(key).tolist()))
            return el.Evaluation(np.sum(members.params() ** 2, axis=1))

    class Tournament(el.Problem):
        direction = "minimize"
        stochastic = False

        def init(self, key):
            return jnp.ones(2)

        def scorer(self):
            return Pairings()

    el.evolve(Walker(), Tournament(), generations=3)
    assert len(set(keys)) == len(keys) > 3
