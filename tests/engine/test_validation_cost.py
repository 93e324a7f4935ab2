"""Validation is spaced by its cost, drops losers, and still gives a winner that can be trusted."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.core.scorer import blank
from evojax_lab.engine import race, schedule
from evojax_lab.engine.binding import bind
from evojax_lab.engine.observers.pace import Pace
from tests.helpers import assert_same

GA = el.GA(pop_size=30)
X0 = np.full(6, 2.0)


def noisy_bowl(x, key):
    own_key = jax.random.fold_in(key, x.view(jnp.uint32).sum())
    return x @ x + jax.random.normal(own_key)


COMPILED = el.FunctionProblem(noisy_bowl, X0, direction="minimize", stochastic=True)


def on_host(seen=None, noise=1.0):
    def fn(x, seed):
        if seen is not None:
            seen.append(seed)
        return x @ x + noise * np.random.default_rng([seed, int(1e6 * abs(x[0]))]).normal()

    return el.HostProblem(fn, X0, direction="minimize", stochastic=True)


each_kind = pytest.mark.parametrize("problem", [COMPILED, on_host()], ids=["compiled", "host"])


def validated_generations(result):
    """The value changes with each validation but the last, which the result's own replaces."""
    return (np.flatnonzero(np.diff(result.history["value"][:-1])) + 2).tolist()


@pytest.mark.parametrize("pop_size", [2, 10, 30, 64, 128, 191, 192, 256, 1000])
def test_the_share_holds_at_every_length_even_if_each_validation_costs_the_most(pop_size):
    problem = bind(COMPILED, None)
    is_race = schedule.of_validations(problem, pop_size, None, 32).may_race
    cost, of_one = schedule.ValidationCost.of(problem, 8, 32, is_race)

    def ten_generations(pace, generation):
        pace = pace.observe(10 * pop_size, jnp.zeros(()), True)
        after = pace.after_validation(generation, jnp.zeros(1), cost)
        pace = jax.tree.map(lambda x, y: jnp.where(pace.is_due, x, y), after, pace)
        return pace, pace.validations

    generations = np.arange(10, 8_000_000 // pop_size, 10, dtype=np.int32)
    _, validations = jax.lax.scan(ten_generations, Pace.begin(cost), generations)
    evaluations = pop_size * generations
    calls = of_one + cost * np.asarray(validations) + cost + of_one  # with the start and the end
    share = calls / (calls + evaluations)
    assert share[(evaluations >= 3000) & (generations >= 100)].max() < 0.15
    assert 0.01 < share[-1] < 0.05


@each_kind
def test_a_default_run_spends_its_calls_on_the_search_and_still_calls_back(problem):
    seen = []
    result = el.evolve(GA, problem, generations=100, callback=lambda x: seen.append(x.generations))
    assert 0 < result.calls - result.evaluations < 0.15 * result.calls
    assert seen == list(range(10, 101, 10))
    assert validated_generations(result) == [20, 60]
    winner = np.asarray(result.solution.params)
    assert result.value == pytest.approx(winner @ winner, abs=0.6) and winner @ winner < 1.5


@each_kind
def test_a_given_spacing_is_kept_and_changes_no_step_of_the_search(problem):
    given = el.evolve(GA, problem, generations=45, validate_every=10)
    assert validated_generations(given) == [10, 20, 30, 40]
    assert_same(given.state, el.evolve(GA, problem, generations=45).state)


def test_every_call_is_counted_and_the_winner_is_scored_on_all_keys():
    seeds = []
    result = el.evolve(GA, on_host(seeds, noise=0.01), generations=10, repeats=20)
    assert result.calls == len(seeds)
    last_validation = seeds[20 + 300 : -20]
    assert len(set(last_validation)) == 20 and len(set(seeds[-20:])) == 20
    # The incumbent and the winner take 20 calls each, and the six others one heat of 3.
    assert len(last_validation) <= 2 * 20 + 6 * 3 + 17

    def counted(x, key):
        jax.debug.callback(lambda x: calls.append(x), x)
        return noisy_bowl(x, key)

    calls = []
    problem = el.FunctionProblem(counted, X0, direction="minimize", stochastic=True)
    result = el.evolve(GA, problem, generations=25, target=-1, devices=1)
    jax.effects_barrier()
    assert result.calls == len(calls)


@each_kind
@pytest.mark.parametrize(("target", "reason"), [(-0.5, "generations"), (2.5, "target")])
def test_an_extended_run_equals_an_unbroken_one_whatever_its_first_target(
    problem, target, reason, tmp_path
):
    first, again = (
        el.evolve(GA, problem, generations=53, target=target, checkpoint_dir=tmp_path)
        for _ in range(2)
    )
    assert (first.stop_reason, again.stop_reason, again.value) == (reason, reason, first.value)
    assert first.generations not in (20, 60)  # where validations are due anyway
    extended = el.evolve(GA, problem, generations=70, checkpoint_dir=tmp_path)
    unbroken = el.evolve(GA, problem, generations=70)
    assert_same(extended.solution.params, unbroken.solution.params)
    assert_same(extended.history, unbroken.history)
    with pytest.raises(ValueError, match="validate_every"):
        el.evolve(GA, problem, generations=80, validate_every=10, checkpoint_dir=tmp_path)


@each_kind
def test_a_target_is_noticed_between_validations(problem):
    soonest = el.evolve(GA, problem, generations=200, target=2.5, validate_every=10)
    result = el.evolve(GA, problem, generations=200, target=2.5)
    assert result.stop_reason == "target" and result.value < 3.1
    assert 20 < result.generations <= soonest.generations + 10 and result.generations < 60
    # A compiled run scores the check that met the target once more, as its last validation.
    assert result.calls - result.evaluations <= soonest.calls - soonest.evaluations + 128


@pytest.mark.slow
def test_a_target_that_only_the_recommendation_meets_is_noticed():
    problem = el.FunctionProblem(noisy_bowl, np.ones(40), direction="minimize", stochastic=True)
    strategy = el.OpenES(pop_size=16, sigma=0.6, learning_rate=0.02)
    soonest = el.evolve(strategy, problem, generations=400, target=5, validate_every=10)
    result = el.evolve(strategy, problem, generations=400, target=5)
    assert result.history["best"].min() > 5
    assert result.stop_reason == "target" and result.generations <= soonest.generations + 20


def test_a_check_that_meets_the_target_is_not_paid_for_twice():
    class Counted(el.Problem):
        direction = "minimize"
        stochastic = True

        def init(self, key):
            return jnp.asarray(X0, jnp.float32)

        def scorer(self):
            return Noting()

    class Noting(el.Scorer):
        def __call__(self, key, members, stats):
            genomes = members.genomes()
            if members.generation is None:
                calls.extend((*jax.random.key_data(key).tolist(), *x) for x in genomes[:1])
            return el.Evaluation(np.sum(genomes**2, axis=1))

    calls = []
    result = el.evolve(GA, Counted(), generations=99, target=20)
    assert (result.stop_reason, result.generations) == ("target", 10) and result.value <= 20
    assert len(calls) == len(set(calls)) == 3 * 32  # the start, the check and the final value


@pytest.mark.parametrize("max_calls", [700, 1250, 1400, 1550])
def test_checks_that_fail_leave_calls_for_the_last_validation(max_calls):
    result = el.evolve(GA, on_host(noise=5), max_calls=max_calls, target=-3)
    assert result.stop_reason == "calls" and result.calls <= max_calls
    assert np.isfinite(result.history["value"]).all()


@pytest.mark.slow
def test_a_pure_search_and_a_sweep_validate_as_evolve_does():
    results = el.sweep(GA, COMPILED, seeds=2, generations=65, target=1)
    for seed, swept in enumerate(results):
        alone = el.evolve(GA, COMPILED, generations=65, target=1, seed=seed)
        assert (swept.generations, swept.calls) == (alone.generations, alone.calls)
        assert validated_generations(swept) == validated_generations(alone)

    pure = el.evolve_pure(GA, COMPILED, 0, generations=65)
    alone = el.evolve(GA, COMPILED, generations=65)
    np.testing.assert_allclose(pure.history["value"], alone.history["value"], rtol=1e-4, atol=1e-4)


def test_ctrl_c_after_skipped_validations_keeps_the_progress_since():
    def interrupt(result):
        if result.generations == 50:
            stale.append(result.value)
            os.kill(os.getpid(), signal.SIGINT)

    stale = []
    result = el.evolve(GA, on_host(), generations=99, callback=interrupt)
    assert (result.stop_reason, result.generations) == ("interrupted", 50)
    assert result.value < stale[0] / 2


# Races, on a table of scores


def raced(values, limits=None, least_fitness=-np.inf):
    """Return who finishes and the calls on the host, having checked that the device agrees."""
    values = np.asarray(values, np.float32)
    table = el.Evaluation(values, constraints=None if limits is None else np.float32(limits))
    rules = race.Rules(lambda x: x, least_fitness)
    count = 0 if limits is None else 1

    def score(keys, is_in):
        return table._replace(
            value=np.where(is_in, values[keys], np.nan),
            constraints=None if limits is None else table.constraints[keys],
        )

    def score_pairs(keys, rows):
        return jax.tree.map(lambda x: jnp.asarray(x)[keys, rows], table)

    end, calls = race.on_host(score, blank(values.shape, (), 0, np), np.ones(8, bool), rules)
    unscored = blank(values.shape, (), count, jnp)
    on_device = race.on_device(score_pairs, unscored, jnp.ones(8, bool), rules)
    np.testing.assert_array_equal(on_device.is_in, end.is_in)
    for fresh in end.fresh, on_device.fresh:
        np.testing.assert_array_equal(np.asarray(fresh.value)[:, end.is_in], values[:, end.is_in])
    assert calls <= on_device.heats_done * race.heat_size(len(values))
    assert on_device.heats_done <= race.MAX_HEATS
    return np.flatnonzero(end.is_in).tolist(), calls


def noise(keys=32):
    return np.random.default_rng(0).normal(size=(keys, 8))


@pytest.mark.parametrize("keys", [16, 17, 32, 100])
def test_clear_losers_go_after_one_heat_though_the_keys_luck_is_far_larger(keys):
    luck = 100 * noise(keys)[:, :1]
    finishers, calls = raced(luck + 0.01 * noise(keys) + [0, 1, 2, 9, 3, 4, 5, 6])
    assert finishers == [0, 3] and calls == 2 * keys + 6 * -(-keys // 8)


def test_candidates_that_tie_are_halved():
    assert raced(np.zeros((32, 8))) == ([0, 1], 128)


def test_a_failure_and_a_doubtful_constraint_count_before_the_mean():
    values = 0.01 * noise() + np.arange(8)
    values[0, 7] = np.nan
    assert raced(values)[0] == [0, 6]

    limits = np.full((32, 8, 1), -1.0)
    limits[:, 6, 0] = np.tile([-3, 2.9], 16)
    limits[:, 5] = 1
    assert raced(values, limits)[0] == [0, 4]


def test_a_check_is_given_up_when_nobody_can_meet_the_target():
    assert raced(noise(), least_fitness=5) == ([], 32)
    assert raced(noise() + np.eye(8)[4] * 6, least_fitness=5)[0] == [0, 4]
