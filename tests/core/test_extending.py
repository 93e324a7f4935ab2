"""What a user can write from the public names alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, assert_same, gaussian


class Counted(el.StrategyWrapper):
    """Counts the generations since the best fitness rose, and has `restarts` act on that."""

    patience: int = 20

    def init(self, key, space):
        return self.inner.init(key, space), -jnp.inf, 0

    def inner_state(self, state):
        return state[0]

    def ask(self, state):
        population, inner = self.inner.ask(state[0])
        return population, (inner, *state[1:])

    def tell(self, state, population, scores):
        inner, best, waited = state
        top = scores.fitness.max()
        waited = jnp.where(top > best, 0, waited + 1)
        return self.inner.tell(inner, population, scores), jnp.maximum(top, best), waited

    def converged(self, state):
        return super().converged(state) | (state[2] >= self.patience)


class LowRankSearch(el.Strategy):
    pop_size: int = 64
    sigma: float = 0.1

    def init(self, key, space):
        return key, el.Center.of(space, rank=2)

    def ask(self, state):
        (key, noise_key), center = jax.random.split(state[0]), state[1]
        noise = jax.random.normal(noise_key, (self.pop_size, center.width))
        return center.noise_scale(self.sigma) * noise, (key, center)

    def tell(self, state, population, scores):
        key, center = state
        weights = el.operators.centered_ranks(scores.fitness) / self.pop_size
        return key, center._replace(mean=center.mean + 4 * center.combine(weights, population))

    def low_rank_center(self, state):
        return state[1]

    def recommend(self, state):
        return self.genome(state, jnp.zeros(state[1].width))


def bowl(x):
    return jnp.sum((x - 0.3) ** 2)


def matrix(**options):
    return el.FunctionProblem(bowl, np.zeros((6, 7)), direction="minimize", **options)


CASES = {
    "nsga2": lambda: (
        el.NSGA2(pop_size=8),
        el.FunctionProblem(lambda x: (bowl(x), bowl(-x)), [0, 0], direction=("minimize",) * 2),
    ),
    "map_elites": lambda: (
        el.MAPElites(pop_size=8, archive=el.GridArchive(shape=4, lower=-1, upper=1)),
        matrix(behavior=lambda x: jnp.tanh(x[0, :2])),
    ),
    "neat": lambda: (
        el.NEAT(pop_size=8, add_node_probability=0),
        el.SupervisedProblem(el.NEATNetwork(max_hidden=2), [[0, 1], [1, 1]], [1, 0], loss="mse"),
    ),
    "low_rank": lambda: (el.LowRankES(pop_size=8), matrix()),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "low_rank")) for x in CASES]
)
def test_a_wrapper_changes_nothing_in_a_run(name):
    strategy, problem = CASES[name]()
    bare, wrapped = (el.evolve(x, problem, generations=4) for x in (strategy, Counted(strategy)))
    assert wrapped.history.keys() == bare.history.keys()
    for key in bare.history:
        np.testing.assert_allclose(wrapped.history[key], bare.history[key], rtol=1e-5)
    assert (wrapped.elites is None) == (bare.elites is None)
    if bare.elites is not None:
        np.testing.assert_allclose(wrapped.elites.value, bare.elites.value, rtol=1e-5)


@pytest.mark.parametrize("name", ["nsga2", "map_elites", "neat"])
def test_a_wrapper_passes_on_what_the_engine_refuses(name):
    strategy, problem = CASES[name]()
    with pytest.raises(ValueError, match=strategy.traits().no_restarts):
        el.evolve(Counted(strategy), problem, generations=1, restarts=el.IPOP())
    assert Counted(strategy).traits().encoding is strategy.traits().encoding


@pytest.mark.parametrize("bounds", [None, (-1, 0.2)])
def test_a_low_rank_strategy_of_ones_own(bounds):
    result = el.evolve(LowRankSearch(), matrix(bounds=bounds), generations=150)
    assert result.state[1].width == 2 * (6 + 7)
    np.testing.assert_allclose(result.solution.params, 0.2 if bounds else 0.3, atol=0.12)
    assert result.value == pytest.approx(float(bowl(result.solution.params)), rel=1e-3)


def test_a_centers_noise_has_the_scale_asked_for():
    center = el.Center.of(el.Space(np.zeros(49), shapes=[(6, 7), (7,)]), rank=2)
    noise = gaussian(4000, center.width)
    up, down = (jax.vmap(center.genome)(center.noise_scale(x) * noise) for x in (0.3, -0.3))
    np.testing.assert_allclose(up.std(axis=0), 0.3, rtol=0.1)
    np.testing.assert_allclose(up, -down, atol=1e-6)
    weights = gaussian(4000, seed=1)
    np.testing.assert_allclose(
        center.combine(weights, center.noise_scale(0.3) * noise), weights @ up, atol=1e-3
    )


def test_only_a_wrapper_that_leaves_the_rows_alone_keeps_the_shortcut():
    class Marked(el.SimpleES):
        def tell_as_asked(self, state, population, scores):
            return state._replace(mean=state.mean + 7)

    class Watching(el.StrategyWrapper):
        def metrics(self, state):
            return {}

    inner = Marked(pop_size=4)
    for wrapper, is_taken in (Watching(inner), True), (Counted(inner), False):
        rows, state = wrapper.ask(wrapper.init(KEY, [0.0]))
        mean = wrapper.recommend(wrapper.tell_as_asked(state, rows, np.arange(4)))
        assert_same(mean, np.float32([7]) if is_taken else rows[3])


@pytest.mark.parametrize("wrap", [lambda x: x, Counted])
def test_a_new_search_runs_an_operator_as_it_is_now(wrap):
    setting = {}

    def mutation(key, population, *, sigma, probability):
        return jnp.full_like(population, setting["gene"])

    strategy = wrap(el.GA(pop_size=4, mutation=mutation, crossover="none"))
    for setting["gene"] in 1, 2:
        state = strategy.ask(strategy.init(KEY, [0.0]))[1]
        assert strategy.ask(state)[0][-1, 0] == setting["gene"]
