"""Archives on a stochastic problem report what holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, assert_same
from tests.lasting import assert_resumes

GRID = el.GridArchive(shape=6, lower=-1, upper=1)
KINDS = pytest.mark.parametrize("kind", [el.MAPElites, el.CMAMAE])


class Noisy(el.Problem):
    direction, stochastic, bounds = "maximize", True, (-0.9, 0.9)

    def init(self, key):
        return jnp.zeros(4)

    def score(self, key, x, stats):
        noise = jax.random.normal(jax.random.fold_in(key, x.view(jnp.uint32).sum()), (3,))
        return el.Evaluation(
            2 - x[2:] @ x[2:] * 4 + noise[0], jnp.clip(x[:2] + noise[1:] / 5, -1, 1)
        )


def true_score(elites):
    x, best = np.asarray(elites.params), np.zeros((6, 6))
    np.maximum.at(best, tuple(((x[:, :2] + 1) * 3).astype(int).T), 2 - 4 * (x[:, 2:] ** 2).sum(1))
    return best.sum()


@KINDS
@pytest.mark.slow
def test_the_score_holds_and_beats_that_of_an_archive_of_luck(kind):
    def run(seed=0, **settings):
        strategy = kind(pop_size=32, archive=GRID, min_fitness=0, **settings)
        return el.evolve(
            strategy,
            Noisy(),
            max_calls=30_000,
            generations=(settings and 900) or 600,
            validate_every=100,
            seed=seed,
        )

    result, lucky = run(), run(rescore_fraction=0)
    reported, true = result.history["qd_score"][-1], true_score(result.elites)
    assert reported == pytest.approx(result.elites.value.clip(0).sum())
    cell = ((result.elites.behavior + 1) * 3).astype(int).clip(0, 5)
    np.testing.assert_array_equal(result.elites.cell, cell)
    assert result.history["archive_size"][-1] == len(result.elites)
    assert (
        0.9 < true / reported < 1.1
        and true_score(lucky.elites) < 0.5 * lucky.history["qd_score"][-1]
    )
    # CMA-MAE's gain depends on the seed and the task, as benchmarks/noisy_archives.py shows.
    gain = 1.1 if kind is el.MAPElites else 0.7
    others = [(run(seed), run(seed, rescore_fraction=0)) for seed in (1, 2, 3)]
    ours, theirs = np.sum(
        [[true_score(x.elites) for x in pair] for pair in [(result, lucky), *others]], 0
    )
    assert ours > gain * theirs and result.calls <= lucky.calls
    assert result.evaluations == 600 * 32 < result.calls


@KINDS
def test_members_are_scored_again_in_whatever_order_they_are_told(kind):
    strategy, evaluator = kind(pop_size=16, archive=GRID), el.Evaluator(Noisy())
    state = strategy.init(KEY, evaluator.space)
    for key in jax.random.split(KEY, 2):
        members = np.asarray(state.cells.genome)[np.asarray(state.tally.visits) > 0]
        rows, asked = strategy.ask(state)
        scores = evaluator(key, rows)
        state = strategy.tell(asked, rows, scores)
    assert sum((members == row).all(axis=1).any() for row in np.asarray(rows)) == 4
    assert np.sort(state.tally.fitness[state.tally.visits == 2]) == pytest.approx(
        np.sort(scores.fitness[-4:])
    )
    backwards = strategy.tell(asked, rows[::-1], jax.tree.map(lambda x: x[::-1], scores))
    assert_same(strategy.elites(backwards), strategy.elites(state))
    assert_same(
        strategy.elites(strategy.tell_as_asked(asked, rows, scores)), strategy.elites(state)
    )


@pytest.mark.slow
def test_a_wrapper_may_rename_the_metrics():
    class Renamed(el.StrategyWrapper):
        def metrics(self, state):
            return {f"inner/{name}": x for name, x in super().metrics(state).items()}

    result = el.evolve(Renamed(el.MAPElites(pop_size=16)), Noisy(), generations=3)
    assert len(result.elites) and "coverage" not in result.history


@pytest.mark.slow
@KINDS
def test_the_contract_resuming_and_max_calls_hold_under_noise(kind, tmp_path):
    el.testing.check_strategy(kind(), space=el.Space(np.zeros(4), behavior_size=2, stochastic=True))
    assert_resumes(kind(pop_size=16), Noisy(), tmp_path)
    assert el.evolve(kind(pop_size=16), Noisy(), generations=9, max_calls=400).calls <= 400
