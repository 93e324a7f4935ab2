import jax
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.engine import restarts
from evojax_lab.engine.observers.stagnation import Stagnation, is_at_rounding
from evojax_lab.engine.restarts import Size
from evojax_lab.engine.runs import stopping
from tests.helpers import Landscape, assert_same

RASTRIGIN = el.FunctionProblem(
    el.functions.transform(el.functions.rastrigin, shift=1),
    np.full(4, 4.0),
    direction="minimize",
    bounds=(-5, 5),
)
ES, IPOP = el.CMAES(pop_size=8, sigma=2), el.IPOP(factor=8, max_pop_size=64)


def stages(result):
    """Return the population size and the number of generations of each stage."""
    _, firsts, counts = np.unique(result.history["restarts"], return_index=True, return_counts=True)
    return result.history["pop_size"][firsts].tolist(), counts.tolist()


def test_restarts_escape_the_minimum_that_the_first_search_ends_in():
    result = el.evolve(ES, RASTRIGIN, restarts=IPOP, target=1e-6, max_evaluations=10**5)
    history, (sizes, _) = result.history, stages(result)
    assert history["best"][history["restarts"] == 0].min() > 0.9
    assert result.stop_reason == "target" and sizes[:2] == [8, 64] and max(sizes) == 64
    np.testing.assert_array_equal(history["evaluations"], history["pop_size"].cumsum())
    assert result.evaluations == history["evaluations"][-1]
    assert result.strategy.ask(result.state)[0].shape == (64, 4)


def test_the_budget_holds_and_the_winner_outlives_its_stage():
    first = 8 * stages(el.evolve(ES, RASTRIGIN, restarts=IPOP, generations=400))[1][0]
    ended, begun = (
        el.evolve(ES, RASTRIGIN, restarts=IPOP, max_evaluations=first + n) for n in (63, 64)
    )
    assert (ended.evaluations, ended.stop_reason, ended.strategy.pop_size) == (
        first,
        "evaluations",
        8,
    )
    assert begun.evaluations == first + 64
    assert begun.value == ended.value < begun.history["best"][-1]


def test_bipop_repeats_whatever_the_block_length_and_compiles_no_other_size(
    monkeypatch, compilations
):
    options = {"restarts": el.BIPOP(factor=8, max_pop_size=64), "generations": 1500}
    long = el.evolve(ES, RASTRIGIN, **options)
    monkeypatch.setattr(stopping, "MAX_BLOCK", 7)
    with compilations() as compiled:
        short = el.evolve(ES, RASTRIGIN, **options)
        other = el.evolve(ES, RASTRIGIN, seed=1, **options)
    assert compiled == [] and stages(other) != stages(long)
    assert_same((long.history, long.state), (short.history, short.state))
    assert stages(long)[0][:3] == [8, 64, 8]


def test_a_start_that_cannot_be_scored_falls_back_on_the_runs_own():
    def fenced(x):
        return el.functions.sphere(x) / (abs(x).max() < 1)

    problem = el.FunctionProblem(fenced, np.zeros(4), direction="minimize", bounds=(-99, 99))
    es, options = (
        el.SimpleES(pop_size=8, sigma=0.1),
        {"restarts": el.IPOP(factor=1), "generations": 1500},
    )
    with pytest.warns(RuntimeWarning):
        result = el.evolve(es, problem, **options)
    history = result.history
    assert stages(result)[1][1] == 50 and (history["failed"][history["restarts"] == 1] == 8).all()
    assert history["best"][history["restarts"] == 2].max() < 1
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="for 50 generations"):
        el.evolve(es, problem, init=np.full(4, 50), **options)


def test_flat_values_do_not_restart_a_search_for_novelty():
    search = el.NoveltySearch(el.SimpleES(pop_size=8))
    result = el.evolve(search, Landscape(bowl=0), restarts=IPOP, generations=500)
    assert stages(result) == ([8], [500])


def schedule(restarts, count, room=10**9):
    past, rng = [Size(10, evaluations=1000)], np.random.default_rng(0)
    for _ in range(count):
        stage = restarts._next(past, room, rng)
        past.append(stage._replace(evaluations=min(100 * stage.pop_size, stage.max_evaluations)))
    return past


def test_ipop_doubles_up_to_its_limit_and_the_memory():
    assert [x.pop_size for x in schedule(el.IPOP(), 10)] == [10 * 2**i for i in [*range(10), 9]]
    assert [x.pop_size for x in schedule(el.IPOP(), 3, room=25)] == [10, 20, 25, 25]
    assert [x.pop_size for x in schedule(el.IPOP(max_pop_size=4), 1)] == [10, 10]


def test_bipop_shares_the_budget_between_large_and_small():
    past = schedule(el.BIPOP(), 60)
    large, small = [x for x in past if x.is_large], [x for x in past[1:] if not x.is_large]
    assert [x.pop_size for x in large] == [20 * 2**i for i in range(len(large))]
    assert 0.45 < sum(x.evaluations for x in small) / sum(x.evaluations for x in large) < 1.1
    assert (
        len({x.pop_size for x in small}) > 2
        and max(x.pop_size for x in small) <= large[-1].pop_size / 2
    )
    assert (
        0.01 <= min(x.sigma_factor for x in small) < 0.02 < 0.5 < max(x.sigma_factor for x in small)
    )


def test_a_stage_changes_the_strategy_inside_a_wrapper():
    changed = restarts.resized(el.NoveltySearch(el.GA(sigma=[1, 2])), 6, sigma_factor=0.5)
    assert (changed.pop_size, changed.inner.sigma.tolist()) == (6, [0.5, 1])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize(
    ("fitness", "is_rounded", "generations"),
    [
        (lambda t: -(0.99**t), False, None),
        (lambda t: -(0.99**t), True, None),
        (lambda t: np.ones_like(t), False, 41),
        (lambda t: 1 + 2e-7 * (t % 3), False, 41),
        (lambda t: -1.0 - t % 3, False, 539),
        (lambda t: -1.0 - t % 3, True, 41),
    ],
    ids=["improving", "improving though rounded", "flat", "rounding", "wandering", "rounded"],
)
def test_stalls_are_found_at_any_scale(fitness, is_rounded, generations, scale):
    values = np.float32(scale * fitness(np.arange(600.0)))
    is_stalled = np.asarray(watched(values, is_rounded))
    assert (is_stalled.argmax() + 1 if is_stalled.any() else None) == generations


@pytest.mark.parametrize(("spread", "is_rounded"), [(0, False), (1e-6, True), (1e-5, False)])
def test_one_parameter_at_its_rounding_error_is_noticed(spread, is_rounded):
    population = np.float32([[0, -300], [1, -300 * (1 + spread)]])
    assert is_at_rounding(population) == is_rounded


@jax.jit
def watched(values, is_rounded):
    def step(watch, x):
        watch = watch.observe(x, x, np.False_, is_rounded, wait=1)
        return watch, watch.is_stalled

    return jax.lax.scan(step, Stagnation.begin(), values)[1]


@pytest.mark.parametrize("kind", [el.SNES, el.PGPE, el.DifferentialEvolution])
def test_a_search_that_rounding_has_stopped_has_converged(kind):
    def converged(sigma):
        strategy = el.NoveltySearch(kind(sigma=sigma))
        return jax.jit(lambda s: s.converged(s.init(jax.random.key(0), np.ones(3))))(strategy)

    assert converged(1e-8) and not converged(1e-5)


class Sizeless(el.Strategy):
    init = ask = tell = recommend = lambda *_: None


def test_mistakes_are_refused_before_the_run():
    for wrong in el.IPOP, 3, "ipop":
        with pytest.raises(TypeError, match=r"IPOP\(\) or BIPOP\(\)"):
            el.evolve(ES, RASTRIGIN, restarts=wrong, generations=1)
    with pytest.raises(TypeError, match="Sizeless has no pop_size"):
        el.evolve(Sizeless(), RASTRIGIN, restarts=IPOP, generations=1)
    with pytest.raises(ValueError, match="factor"):
        el.BIPOP(factor=0.5)
