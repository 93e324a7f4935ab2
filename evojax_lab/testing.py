"""Checks that a strategy or a problem of your own keeps its contract. Call them in your tests."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chex  # type: ignore[import-untyped]
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.accel.replay import is_random
from evojax_lab.core import bounds, promotion
from evojax_lab.core.genome import Layout, as_params
from evojax_lab.core.lapack import one_matrix_at_a_time as guarded
from evojax_lab.core.problem import Problem, overrides, scorer_of
from evojax_lab.core.scorer import Evaluation
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.engine.evaluator import Evaluator
from evojax_lab.neat import tables
from evojax_lab.neat.network import NEATNetwork

__all__ = ["check_problem", "check_strategy"]

_DIM = 10
_GENERATIONS = 200
_REACH = 5  # A bowl's bottom is this many of the first generation's spreads away, on each axis.


@promotion.relaxed
def check_strategy(strategy: Strategy, space: Space | None = None) -> None:
    """Raise an `AssertionError` that names the cause and the fix if a strategy breaks its contract.

    It must keep its state's shapes, repeat for a key, work under `jit`, `vmap` and `scan`, and
    survive failed and tied scores. It must descend a bowl, with bounds too, and with its rows in
    another order unless it refuses those. One that selects on behaviours, or whose genomes have an
    `Encoding`, need not descend.

    Args:
        strategy: what to check. A small `pop_size` is quickest.
        space: where to search; by default ten numbers, with behaviours of two. A strategy with an
            `Encoding` of your own needs one, such as `Evaluator(problem).space`.

    >>> class Backwards(el.SimpleES):
    ...     def ask(self, state):
    ...         return state, state.mean[None]
    >>> el.testing.check_strategy(Backwards())  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: Backwards: init or ask failed...must return (population, state)...
    """
    with _rule(strategy, "it is no strategy. Pass an instance of a subclass of el.Strategy."):
        traits = strategy.traits()
    space = _example_space(strategy) if space is None else space
    search = _Search(strategy, space)
    _check_scores(search)
    if traits.chooses_rows:
        _check_rounds(search)
    _check_transforms(search)
    if traits.encoding is None:
        _check_descent(search, must_descend=not traits.needs_behavior)
    with _rule(
        strategy,
        "the same key gave another search. Take all randomness from a key in the state, not from "
        "NumPy, and change no global.",
    ):
        _assert_equal(_Search(strategy, space).told, search.told)


@promotion.relaxed
def check_problem(problem: Problem) -> None:
    """Raise an `AssertionError` that names the cause and the fix if a problem breaks its contract.

    `init` must repeat for a key and lie in the bounds. Scores must have the right shapes, repeat
    for a key, depend on it just if `stochastic` says so, and not depend on the other members.
    `score_batch` must agree with `score`, and stats must keep their shapes. It scores about twenty
    members, so give an expensive problem a cheap setting.

    Args:
        problem: what to check; a `HostProblem` too.

    >>> class Undecided(el.Problem):
    ...     def init(self, key):
    ...         return jnp.zeros(2)
    >>> el.testing.check_problem(Undecided())  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: Undecided: it cannot be set up...must set direction...
    """
    key, *other_keys = jax.random.split(jax.random.key(0), 4)
    with _rule(problem, "it cannot be set up, for the reason below."):
        evaluator = Evaluator(problem, devices=1)
        space = evaluator.space
        params = as_params(problem.init(key))
    with _rule(problem, "init gave other params for the same key. Draw them from its key alone."):
        _assert_equal(as_params(problem.init(key)), params)
    layout = Layout.of(params)
    if space.bounds is not None:
        with _rule(problem, "init leaves the bounds. Start inside them, or widen them."):
            bounds.check_inside(
                "It", np.asarray(layout.flatten(params))[None], *space.bounds, layout
            )

    rows = jnp.stack([space.x0, *(space.sample(k, 0.1) for k in other_keys[:2])])
    do_meet = scorer_of(problem).needs_population
    rows = jnp.concatenate([rows, rows[-1:]]) if do_meet else rows  # They may play in pairs.
    with _rule(problem, "it cannot be scored, for the reason below."):
        scores, stats = evaluator.score_and_update(key, rows)
    with _rule(problem, "all values are NaN or infinite at the start. Start where it is defined."):
        _require(np.isfinite(scores.fitness).any())
    with _rule(
        problem,
        "update_stats must return stats like those of init_stats. Give them their lasting shapes "
        "and dtypes there, such as 0.0 in place of 0.",
    ):
        _assert_alike(stats, jax.tree.map(jnp.asarray, problem.init_stats()))
    if not problem.stochastic:
        with _rule(problem, "its scores vary, but stochastic is False. Set stochastic = True."):
            for other in other_keys:
                _assert_close(evaluator(other, rows), scores)

    def batch(key: Array) -> Any:
        return problem.score_batch(key, layout.unflatten(rows), problem.init_stats())

    is_traced = overrides(problem, "score") or overrides(problem, "score_batch")
    if not (is_traced and scorer_of(problem).is_compiled):
        return  # What follows traces those methods. On the host, noise need not come from a key.
    if problem.stochastic:
        with _rule(problem, "it ignores its key, but stochastic is True. Set stochastic = False."):
            _require(is_random(batch))
    with _rule(problem, "the same key gave other scores. Take all noise from the key, not NumPy."):
        together, again = (_scored(jax.jit(guarded(batch))(key)) for _ in range(2))
        _assert_close(again, together)
    with _rule(
        problem,
        "a member's score depends on the others or on its place. score_batch gets any slice of "
        "the population: score each member on its own, and all on the same key. For members that "
        "meet, write score_together.",
    ):
        if not do_meet:
            copies = evaluator(key, jnp.broadcast_to(rows[-1], rows.shape))
            _assert_close(_take(copies, 0), _take(scores, -1))
    with _rule(problem, "score and score_batch disagree. Have them agree, or write only one."):
        alone = jax.jit(guarded(problem.score))(
            key, layout.unflatten(rows[-1]), problem.init_stats()
        )
        _assert_close(_scored(alone), _take(together, -1))


def _scored(evaluation: Evaluation) -> tuple[Any, ...]:
    return evaluation.value, evaluation.behavior, evaluation.constraints


class _Search:
    """A strategy's first generation, whose shapes it checks."""

    def __init__(self, strategy: Strategy, space: Space) -> None:
        self.strategy = strategy
        self.space = space
        self.key = jax.random.key(0)
        with _rule(strategy, "init or ask failed. They must be pure JAX, and work under jit."):
            self.first = jax.jit(lambda key, space: strategy.init(key, space))(self.key, space)
            self.population, self.asked = strategy.ask(self.first)
        with _rule(strategy, f"a member must be {space.dim} finite floats. See ask and genome."):
            self._genomes = jax.jit(jax.vmap(lambda *args: strategy.genome(*args), (None, 0)))
            genomes = self._genomes(self.asked, self.population)
            chex.assert_shape(genomes, (None, space.dim))
            chex.assert_type(genomes, float)
            chex.assert_tree_all_finite(genomes)
        self.fitness = np.random.default_rng(0).permutation(len(genomes)).astype(np.float32)
        with _rule(strategy, "tell failed. It must be pure JAX, and work under jit."):
            self.told = self.tell(self.asked, self.population, self.fitness)
        with _rule(
            strategy,
            "its state changes shape or dtype. Give each entry its lasting ones in init, such as "
            "1.0 in place of 1.",
        ):
            _assert_alike(self.first, self.asked, self.told)
        with _rule(strategy, f"recommend must return one genome, of {space.dim} finite floats."):
            self.recommend = jax.jit(lambda state: strategy.recommend(state))
            chex.assert_shape(self.recommend(self.told), (space.dim,))
            chex.assert_tree_all_finite(self.recommend(self.told))
        with _rule(strategy, "metrics must return a dict of scalars, and converged one boolean."):
            metrics, converged = jax.eval_shape(
                lambda state: (strategy.metrics(state), strategy.converged(state)), self.told
            )
            chex.assert_shape([*metrics.values(), converged], ())
            _require(converged.dtype == bool)
        with _rule(strategy, "elites must return None, or genomes and Scores of equal length."):
            if (elites := strategy.elites(self.told)) is not None:
                chex.assert_shape(elites[0], (len(elites[1].fitness), space.dim))

    def genomes(self, state: State, population: Array) -> np.ndarray:
        return np.asarray(self._genomes(state, population))

    def scores(self, state: State, fitness: Any, genomes: Any = None) -> Scores:
        """Give every objective the same fitness. Behaviours are genes, or else fixed numbers."""
        shape = (len(fitness), *self.strategy.fitness_shape(state))
        size = self.space.behavior_size
        if genomes is None:
            genomes = np.random.default_rng(1).random((len(fitness), self.space.dim), np.float32)
        behavior = None if size is None else genomes[:, np.arange(size) % self.space.dim]
        fitness = np.broadcast_to(fitness, shape[::-1]).T
        count = self.space.num_constraints  # All are satisfied.
        limits = np.full((len(fitness), count), -1, np.float32) if count else None
        return Scores(fitness, behavior, constraints=limits)

    def tell(self, state: State, population: Any, fitness: Any, genomes: Any = None) -> State:
        return self.strategy.tell(state, population, self.scores(state, fitness, genomes))

    def descend(self, bottom: np.ndarray, *, shuffles: bool = False) -> float:
        """Return the share of a bowl's depth that the last recommendations have gained."""
        state = self.first
        rng = np.random.default_rng(0)
        depths = []
        inside = jax.jit(lambda x: bounds.inside(x, self.space.bounds))

        def depth(genomes: Any) -> np.ndarray:
            return np.sum((np.asarray(inside(genomes), float) - bottom) ** 2, axis=-1)

        start = depth(self.space.x0)
        for _ in range(_GENERATIONS):
            population, state = self.strategy.ask(state)
            if shuffles:
                population = jax.device_put(rng.permutation(np.asarray(population)))
            genomes = self.genomes(state, population)
            with np.errstate(over="ignore"):  # A member that is that far off counts as failed.
                fitness = np.float32(-depth(genomes) / start)
            state = self.tell(state, population, fitness, genomes)
            depths.append(depth(self.recommend(state)))
        return float(1 - np.mean(depths[-10:]) / start)


def _check_scores(search: _Search) -> None:
    strategy = search.strategy
    population = search.population
    asked = search.asked

    def assert_survives(fitness: np.ndarray) -> State:
        state = search.tell(asked, population, fitness.astype(np.float32))
        chex.assert_tree_all_finite((strategy.ask(state)[0], search.recommend(state)))
        return state

    with _rule(strategy, "tied scores give NaN. Guard each division by the scores' spread."):
        assert_survives(np.zeros(len(population)))
    fails = np.arange(len(population)) % 2 == 1
    with _rule(
        strategy,
        "a failed member's fitness is -inf, and arithmetic on it gives NaN. Rank the scores, or "
        "mask the failures.",
    ):
        state = assert_survives(np.where(fails, np.nan, search.fitness))
    with _rule(strategy, "it recommends a member that failed. Higher fitness is better."):
        known = np.vstack([search.genomes(asked, population), search.recommend(asked)])
        is_it = np.all(known == np.asarray(search.recommend(state)), axis=1)
        _require(not is_it.any() or is_it[np.append(~fails, True)].any())
    with _rule(
        strategy,
        "a generation that failed whole changed its state. Return the state as it was, or leave "
        "handles_failures out of its traits.",
    ):
        state = assert_survives(np.full(len(population), np.nan))
        if not strategy.traits().learns_from_failures:
            _assert_equal(state, asked)
    with _rule(strategy, "it draws the same noise again. Split the key, and keep the new one."):
        first = jax.tree.leaves(search.first)
        told = _numbers(search.told)
        # A counter that is folded into the key does as well.
        pairs = [(a, b) for a, b in zip(_numbers(first), told, strict=True) if a.dtype.kind in "iu"]
        _require(not any(map(_is_key, first)) or any(np.any(a != b) for a, b in pairs))


def _check_rounds(search: _Search) -> None:
    strategy = search.strategy
    population = search.population
    asked = search.asked
    scores = search.scores(asked, search.fitness)._replace(
        is_scored=np.zeros(len(population), bool)
    )
    with _rule(strategy, "to_score must ask for at least one row, and then come to an end."):
        while (wanted := np.asarray(strategy.to_score(asked, population, scores))).any():
            scores = scores._replace(is_scored=wanted | np.asarray(scores.is_scored))
        _require(np.any(scores.is_scored))
    with _rule(strategy, "a row that was not scored gives NaN. Its fitness is -inf: mask it."):
        chex.assert_tree_all_finite(strategy.ask(strategy.tell(asked, population, scores))[0])


def _check_transforms(search: _Search) -> None:
    strategy = search.strategy
    scores = search.scores(search.asked, search.fitness)

    def generation(state: State, _: None) -> tuple[State, Array]:
        population, state = strategy.ask(state)
        return strategy.tell_as_asked(state, population, scores), population

    def run(key: Array) -> Array:
        return jax.lax.scan(generation, strategy.init(key, search.space), length=2)[1]

    with _rule(strategy, "it fails under vmap or scan. Use JAX's control flow, and no callbacks."):
        populations = jax.jit(jax.vmap(run))(jnp.stack([search.key, jax.random.key(1)]))[0]
    with _rule(
        strategy,
        "it searches otherwise when compiled whole, as in the engine. Take all randomness from a "
        "key in the state, and have tell_as_asked agree with tell.",
    ):
        _assert_close(populations, np.stack([search.population, strategy.ask(search.told)[0]]))


def _check_descent(search: _Search, must_descend: bool) -> None:
    strategy = search.strategy
    space = search.space
    x0 = np.asarray(space.x0)
    genomes = search.genomes(search.asked, search.population)
    spread = np.sqrt(np.mean(np.square(genomes - x0, dtype=float))) or 1.0
    bottom = np.asarray(bounds.inside(x0 + _REACH * spread, space.bounds))
    with _rule(
        strategy,
        "it does not descend a bowl. Move towards higher fitness, which is better whatever the "
        "problem's direction.",
    ):
        gain = search.descend(bottom)
        _require(gain > 0.1 or not must_descend)
    rule = _rule(
        strategy,
        "it loses its way if the rows come in another order. In tell, learn from the rows of "
        "population, and not from noise that ask stored.",
    )
    with rule, contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):  # It may refuse.
        _require(search.descend(bottom, shuffles=True) > gain / 2 or not must_descend)
    if space.bounds is None:
        box = Space(
            x0,
            lower=x0 - spread,
            upper=bottom + spread,
            shapes=space.shapes,
            behavior_size=space.behavior_size,
            num_objectives=space.num_objectives,
            num_constraints=space.num_constraints,
        )
        bounded = _Search(strategy, box)
        with _rule(
            strategy,
            "it does not descend a bowl with bounds. The engine mirrors members into them, so rows "
            "may be left as they are.",
        ):
            _require(bounded.descend(bottom) > 0.1 or not must_descend)


def _example_space(strategy: Strategy) -> Space:
    encoding = strategy.traits().encoding
    if encoding is None:
        return Space(np.zeros(_DIM), behavior_size=2)
    if encoding is not tables.ENCODING:
        raise ValueError(
            f"{type(strategy).__name__} evolves {encoding.name}, so check_strategy needs an "
            "example. Pass space=Evaluator(problem).space."
        )
    params = jax.jit(NEATNetwork(max_hidden=2, out_features=1).init)(jax.random.key(0), np.ones(2))
    layout = Layout.of(params)
    return Space(layout.stack(params, "params")[0], shapes=layout.shapes, behavior_size=2)


@contextlib.contextmanager
def _rule(part: Any, cause_and_fix: str) -> Iterator[None]:
    """Turn whatever goes wrong inside into the breach of one rule."""
    try:
        yield
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        fix = "A float setting that decides a size or a branch needs el.static(default=...)."
        raise AssertionError(f"{type(part).__name__}: {cause_and_fix} {fix}\n{error}") from error
    except Exception as error:
        raise AssertionError(f"{type(part).__name__}: {cause_and_fix}\n{error}".strip()) from error


def _require(condition: Any) -> None:
    if not condition:
        raise AssertionError


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _numbers(tree: Any) -> Any:
    leaves = jax.tree.leaves(tree)
    return [np.asarray(jax.random.key_data(x) if _is_key(x) else x) for x in leaves]


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def _assert_alike(*trees: Any) -> None:
    chex.assert_trees_all_equal_structs(*trees)
    chex.assert_trees_all_equal_shapes_and_dtypes(*trees)


def _assert_equal(a: Any, b: Any) -> None:
    chex.assert_trees_all_equal(_numbers(a), _numbers(b))


def _assert_close(a: Any, b: Any) -> None:
    """Programs that are compiled apart may round apart, by a share of the largest number."""
    for x, y in zip(_numbers(a), _numbers(b), strict=True):
        size = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x.ravel(), y.ravel(), rtol=0, atol=1e-4 * size)
