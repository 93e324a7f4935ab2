"""What every strategy must do. A new strategy joins by a line in STRATEGIES."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel.replay import equations
from tests.helpers import DIM, KEY, Landscape, assert_same, gaussian, is_finite, sphere
from tests.lasting import assert_fits_accelerators, assert_resumes

POP = 21  # Odd, and not divided by the two devices.
STRATEGIES = {
    "ga": el.GA(pop_size=POP),
    "open_es": el.OpenES(pop_size=POP),
    "open_es_raw": el.OpenES(pop_size=POP, shaping="raw", mirrored=False),
    "low_rank_es": el.LowRankES(pop_size=POP, sigma=0.1),
    "simple_es": el.SimpleES(pop_size=POP),
    "pgpe": el.PGPE(pop_size=POP),
    "ars": el.ARS(pop_size=POP),
    "snes": el.SNES(pop_size=POP),
    "crfmnes": el.CRFMNES(pop_size=POP),
    "cma_es": el.CMAES(pop_size=POP),
    "cma_es_slowed": el.CMAES(pop_size=POP, adapt_learning_rate=True),
    "sep_cma_es": el.SepCMAES(pop_size=POP),
    "differential_evolution": el.DifferentialEvolution(pop_size=POP),
    "novelty_ga": el.NoveltySearch(el.GA(pop_size=POP), archive_capacity=16),
    "novelty_es": el.NoveltySearch(el.OpenES(pop_size=POP)),
    "map_elites": el.MAPElites(pop_size=POP, archive=el.GridArchive(shape=6)),
    "cma_mae": el.CMAMAE(pop_size=POP, archive=el.CVTArchive(num_cells=32)),
    "nsga2": el.NSGA2(pop_size=POP, sigma=0.1),
    "nsga3": el.NSGA3(pop_size=POP, sigma=0.1),
}
# The variants above share these strategies' code for all that is not numerical.
ONE_OF_EACH = list({type(s): name for name, s in reversed(STRATEGIES.items())}.values())

every = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
each_class = pytest.mark.parametrize(
    "strategy", [STRATEGIES[x] for x in ONE_OF_EACH], ids=ONE_OF_EACH
)
SPACE = el.Space(np.zeros(DIM), behavior_size=2)


def searcher(strategy):
    return getattr(strategy, "inner", strategy)


def with_fields(strategy, **changes):
    changed = searcher(strategy).replace(**changes)
    return strategy.replace(inner=changed) if hasattr(strategy, "inner") else changed


def asked(strategy):
    return strategy.ask(strategy.init(KEY, SPACE))


def scored(population, fitness):
    return el.Scores(fitness, np.asarray(population)[:, :2])


def test_every_public_strategy_is_in_the_table():
    public = [getattr(el, name) for name in el.__all__]
    classes = {x for x in public if isinstance(x, type) and issubclass(x, el.Strategy)}
    # NEAT needs tables for genomes, so test_neat.py gives it the same faults.
    # SurrogateCMAES scores only some members, so test_surrogate.py does.
    # QuasiNewton has no population size and no noise, so test_quasi_newton.py does.
    # TPE needs bounds, so test_tpe.py does.
    apart = {el.Strategy, el.StrategyWrapper, el.NEAT, el.SurrogateCMAES, el.QuasiNewton, el.TPE}
    assert classes - apart == {type(s) for s in STRATEGIES.values()}


@pytest.mark.slow
@pytest.mark.default_flags
@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(x, id=name, marks=[pytest.mark.slow] * (name in ("map_elites", "cma_mae")))
        for name, x in (STRATEGIES | {"neat": el.NEAT(pop_size=POP)}).items()
    ],
)
def test_passes_the_checks_that_users_get(strategy):
    el.testing.check_strategy(strategy)


@every
def test_improves_on_a_bowl(strategy):
    result = el.evolve(strategy, Landscape(), generations=200)
    has_archive = hasattr(strategy, "archive")
    assert result.value < (DIM if hasattr(strategy, "inner") else 1 if has_archive else 0.1)
    assert result.value == pytest.approx(float(sphere(result.solution.params)), rel=1e-4, abs=1e-9)
    assert result.evaluations == result.history["evaluations"][-1] == 200 * POP


@every
def test_seeds_repeat_and_differ(strategy):
    first, again, other = (
        el.evolve(strategy, Landscape(), generations=20, seed=s) for s in (0, 0, 1)
    )
    assert_same((first.state, first.history), (again.state, again.history))
    assert not np.array_equal(first.history["mean"], other.history["mean"])


@every
def test_a_resumed_run_is_the_same_run(strategy, tmp_path):
    assert_resumes(strategy, Landscape(), tmp_path)


@each_class
def test_a_block_needs_no_host_and_lowers_for_accelerators(strategy):
    assert_fits_accelerators(strategy, Landscape())


@each_class
def test_a_run_never_makes_its_start_worse(strategy):
    result = el.evolve(strategy, Landscape(), generations=3, init=np.ones(DIM), target=0)
    assert (result.value, result.generations, result.stop_reason) == (0, 1, "target")


@every
def test_new_seed_sigma_or_budget_compiles_nothing(strategy, compilations):
    before = el.evolve(strategy, Landscape(), generations=20)
    with compilations() as compiled:
        after = el.evolve(
            with_fields(strategy, sigma=4), Landscape(), generations=33, seed=5, target=0
        )
    assert compiled == []
    assert after.history["sigma"][0] > 2 * before.history["sigma"][0]


@every
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_failed_values_rank_last(strategy, bad):
    with pytest.warns(RuntimeWarning, match="NaN or infinite") as warned:
        result = el.evolve(strategy, Landscape(bad=bad, bad_above=0.1), generations=40)
    assert len(warned) == 1
    assert result.history["failed"].sum() > 0
    some_succeed = result.history["failed"] < POP
    assert np.isfinite(result.history["mean"][some_succeed]).all()
    assert (
        result.solution.params[0] <= 0.1 and np.isfinite(result.value) and is_finite(result.state)
    )


@every
def test_a_failure_counts_the_same_whatever_its_sign(strategy):
    population, state = asked(strategy)
    states = [
        strategy.tell(state, population, scored(population, np.r_[bad, gaussian(POP - 1)]))
        for bad in (np.nan, np.inf, -np.inf)
    ]
    assert_same(states[0], states[1])
    assert_same(states[0], states[2])
    assert not np.array_equal(strategy.recommend(states[0]), population[0])
    # After a generation that failed whole, the next tries other members.
    assert not np.array_equal(strategy.ask(state)[0], population)


@every
def test_failing_for_long_is_an_error(strategy):
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="NaN") as error:
        el.evolve(strategy, Landscape(bad_above=-np.inf), generations=10_000)
    assert error.value.result.generations == 50
    assert is_finite(error.value.result.state)


@every
@pytest.mark.parametrize(
    "landscape",
    [{"bowl": 0}, {"bowl": 1}, {"bowl": 0, "slope": 1}, {"bowl": 0, "slope": 1e30}, {"bowl": 1e30}],
    ids=["constant", "converged", "linear", "huge-linear", "huge-bowl"],
)
@pytest.mark.filterwarnings("ignore:Some values")  # A sigma that grows takes 1e30 x to infinity.
@pytest.mark.slow
def test_state_stays_finite_in_long_runs(strategy, landscape):
    is_scheduled = hasattr(searcher(strategy), "sigma_decay") and not isinstance(strategy, el.PGPE)
    strategy = with_fields(strategy, sigma_decay=0.97) if is_scheduled else strategy
    result = el.evolve(strategy, Landscape(**landscape), generations=5000)
    sigmas = result.history["sigma"]
    assert is_finite((result.state, sigmas)) and np.isfinite(result.value)
    assert np.isfinite(result.history["mean"][result.history["failed"] < POP]).all()
    if is_scheduled:
        assert 1e-9 < sigmas[-1] < 1e-6
    elif not isinstance(strategy, el.DifferentialEvolution):  # Its sigma is its members' spread.
        assert sigmas.min() > 1e-15 and sigmas.max() < 1e7


@each_class
def test_ties_favour_no_member(strategy):
    """Members that tie are told apart by their place alone, which must then change nothing."""
    population, state = asked(strategy)
    told = strategy.tell(state, population, scored(population, np.zeros(POP)))
    assert is_finite(told)
    if isinstance(strategy, el.CMAES | el.SepCMAES):
        np.testing.assert_allclose(told.mean, np.mean(population, axis=0), atol=1e-6)
    elif isinstance(strategy, el.OpenES | el.LowRankES | el.PGPE | el.ARS | el.SNES | el.CRFMNES):
        np.testing.assert_allclose(told.mean, state.mean, atol=1e-6)


@each_class
def test_memory_is_linear_in_the_dimension_but_for_a_full_covariance(strategy):
    def generation(x0):
        population, state = strategy.ask(strategy.init(KEY, el.Space(x0, behavior_size=2)))
        return strategy.tell(state, population, el.Scores(population[:, 0], population[:, :2]))

    dim = 3000
    jaxpr = jax.make_jaxpr(generation)(jax.ShapeDtypeStruct((dim,), np.float32)).jaxpr
    largest = max(var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars)
    assert largest <= (dim**2 if isinstance(strategy, el.CMAES | el.CMAMAE) else 3 * POP * dim)


@each_class
def test_each_parameter_can_have_its_own_sigma(strategy):
    if isinstance(strategy, el.LowRankES):
        pytest.skip("Its noise would not be of low rank, so it refuses.")
    sigma = np.r_[1e-12, np.ones(DIM - 2), 1e3]
    spread = np.std(asked(with_fields(strategy, sigma=sigma.tolist()))[0], axis=0) / sigma
    assert spread.min() > 0.3 and spread.max() < 3


@each_class
@pytest.mark.slow
def test_own_loop_under_vmap_over_sigma(strategy):
    def run(strategy):
        def generation(state, _):
            population, state = strategy.ask(state)
            scores = el.Scores(-jax.vmap(sphere)(population), population[:, :2])
            return strategy.tell(state, population, scores), population

        return jax.lax.scan(generation, strategy.init(KEY, SPACE), length=2)[1]

    both = jax.tree.map(lambda *x: jnp.array(x), strategy, with_fields(strategy, sigma=4.0))
    narrow, wide = jax.jit(jax.vmap(run))(both)
    population, state = asked(strategy)
    np.testing.assert_allclose(narrow[0], population, atol=1e-6)
    told = strategy.tell(state, population, scored(population, -jax.vmap(sphere)(population)))
    np.testing.assert_allclose(narrow[1], strategy.ask(told)[0], atol=1e-5)
    assert wide.std() > 2 * narrow.std()


@each_class
@pytest.mark.slow
def test_scalar_x0_with_bounds_on_all_devices(strategy):
    def falling(x):
        return jnp.where((x >= -0.1) & (x <= 0.3), -x, jnp.nan)

    problem = el.FunctionProblem(
        falling, 0, direction="minimize", bounds=(-0.1, 0.3), behavior=lambda x: x
    )
    result = el.evolve(strategy, problem, generations=100, devices=len(jax.devices()))
    assert result.solution.params.shape == ()
    assert 0.29 < float(result.solution.params) <= 0.3
    assert result.history["failed"].sum() == 0


@each_class
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dtypes_do_not_drift_with_x64(strategy, dtype):
    with jax.enable_x64():

        def generation(x0):
            first = strategy.init(jax.random.key(0), el.Space(x0, behavior_size=2))
            population, state = strategy.ask(first)
            scores = el.Scores(jnp.zeros(POP, np.float64), jnp.zeros((POP, 2), np.float64))
            return first, strategy.tell(state, population, scores), population

        first, second, population = jax.eval_shape(generation, np.zeros(1, dtype))
    chex.assert_trees_all_equal_shapes_and_dtypes(first, second)
    assert population.dtype == dtype


@each_class
def test_fitness_shapes_and_types(strategy):
    population, state = asked(strategy)
    for shape in (POP, 1), (POP, 3), (POP - 1,):
        with pytest.raises(ValueError, match=rf"\({POP},\), got \({shape[0]},"):
            strategy.tell(state, population, scored(population, np.zeros(shape)))
    with pytest.raises(ValueError, match=rf"\({POP}, {DIM}\); got \(4, {DIM}\)"):
        strategy.tell(state, population[:4], scored(population[:4], np.zeros(4)))
    assert_same(
        strategy.tell(state, population, scored(population, list(range(POP)))),
        strategy.tell(state, population, scored(population, np.arange(POP, dtype=float))),
    )


@each_class
def test_refuses_what_cannot_fit_or_has_several_objectives(strategy):
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GiB.*pop_size"):
        with_fields(strategy, pop_size=10**9).init(KEY, el.Space(np.zeros(1000), behavior_size=2))
    if not isinstance(strategy, el.NSGA2 | el.NSGA3):
        with pytest.raises(ValueError, match=r"one objective.*NSGA2"):
            strategy.init(KEY, el.Space(np.zeros(DIM), num_objectives=2))
    with pytest.raises(ValueError, match=r"sigma has shape \(2,\)|sigma must be a number, got"):
        with_fields(strategy, sigma=[1, 2]).init(KEY, SPACE)


@each_class
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pop_size", 1),
        ("pop_size", 2.5),
        ("sigma", 0),
        ("sigma", -1.0),
        ("sigma", np.nan),
        ("sigma", "big"),
        ("sigma_decay", 1.5),
    ],
)
def test_bad_hyperparameters(strategy, name, value):
    if not hasattr(searcher(strategy), name):
        name, value = "sigma", np.inf
    with pytest.raises(ValueError, match=rf"{name} must be .*, got '?{value}"):
        with_fields(strategy, **{name: value})


@each_class
def test_is_frozen_and_its_reals_are_leaves(strategy):
    with pytest.raises(dataclasses.FrozenInstanceError):
        searcher(strategy).sigma = 1
    assert jax.tree.structure(with_fields(strategy, sigma=3)) == jax.tree.structure(strategy)
    assert jax.tree.structure(with_fields(strategy, pop_size=4)) != jax.tree.structure(strategy)
    assert strategy.pop_size == POP
