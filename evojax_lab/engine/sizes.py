"""The size of a population that the user has left to its default."""

import contextlib
from typing import Any

import jax

from evojax_lab.core.node import DefaultSize
from evojax_lab.core.random import key_type
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.types import PyTree
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.restarts import resized, searcher

_LEAST_GENERATIONS = 10  # that a budget should pay for
_LEAST_MEMBERS = 8


def is_default(strategy: Strategy) -> bool:
    size = vars(searcher(strategy)).get("pop_size", 0)
    return size is None or isinstance(size, DefaultSize)


def stated(strategy: Strategy) -> int | None:
    """Return the strategy's `pop_size`; None if it has none, or if that follows the dimension."""
    return vars(searcher(strategy)).get("pop_size")


def first_valid(strategy: Strategy, sizes: range) -> int | None:
    """Return the first size that the strategy's other settings allow, such as its elites."""
    for size in sizes:
        with contextlib.suppress(ValueError):
            resized(strategy, size)
            return size
    return None


def for_budget(strategy: Strategy, evaluations: int, starting_members: int) -> int | None:
    """Return a smaller size, if the default one would leave too few generations to evolve in."""
    default = stated(strategy)
    if not isinstance(default, DefaultSize):
        return None
    least = max(evaluations // _LEAST_GENERATIONS, _LEAST_MEMBERS, starting_members)
    return first_valid(strategy, range(least, default))


def shapes_state(strategy: Strategy, problem: BoundProblem, pop_size: int) -> bool:
    """Whether the size shapes the strategy's state, as in a GA, which keeps every member."""
    space = jax.eval_shape(lambda bound, key: bound.space(bound.draw(key)), problem, key_type())
    small = jax.eval_shape(resized(strategy, pop_size).init, key_type(), space)
    large = jax.eval_shape(resized(strategy, 2 * pop_size).init, key_type(), space)
    return shapes(small) != shapes(large)


def shapes(tree: PyTree) -> Any:
    """Return what two pytrees of the same structure and shapes have in common."""
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
