"""Crossover and mutation of genomes that hold variables, each kind by its own operators.

A strategy's built-in operators keep the floats. A user's own gets whole genomes, and has the last
word on all genes, but for permutations that were given an operator of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import bounds, checks
from evojax_lab.core.variables import Choice, Integer, Permutation, Variables
from evojax_lab.strategies.operators import discrete
from evojax_lab.strategies.operators.crossover import no_crossover

Groups = Sequence[Any]  # as `Variables.groups` gives them

_ON_ORDERS: dict[str, dict[str, Callable[..., Array]]] = {
    "crossover": {"order": discrete.order_crossover, "none": no_crossover},
    "mutation": {"inversion": discrete.inversion, "swap": discrete.swap},
}


def check(strategy: Any) -> None:
    """Refuse an unknown operator for permutations, and one that is given for the genes."""
    for step, table in _ON_ORDERS.items():
        _on_orders(strategy, step)
        given = getattr(strategy, step, None)
        if given not in ("none", no_crossover) and given in (*table, *table.values()):
            raise ValueError(
                f"{getattr(given, '__name__', given)!r} works on orders, and {step} on genes. Pass "
                f"it as permutation_{step}, with a Permutation in x0."
            )


def num_values(variables: Variables | None, dim: int) -> int:
    """Return how many things can mutate. A whole choice or permutation is one."""
    wholes = [x.size for x, _ in variables or () if isinstance(x, Choice | Permutation)]
    return dim - sum(wholes) + len(wholes)


def crossed(
    strategy: Any,
    variables: Variables | None,
    cross: Callable[..., Array],
    key: Array,
    mothers: Array,
    fathers: Array,
) -> Array:
    """Return the children `[n, dim]`, for a strategy whose `crossover` is `cross`."""
    children = cross(key, mothers, fathers)
    if variables is None:
        return children
    if (choices := variables.groups(Choice)) and not callable(strategy.crossover):
        # A choice comes whole, from the parent that its first gene would be nearer to.
        share = cross(key, jnp.zeros_like(mothers), jnp.ones_like(fathers))
        leader = np.arange(variables.dim)
        for _, genes in choices:
            leader[genes] = genes[:, :1]
        whole = jnp.where(share[:, leader] > 0.5, fathers, mothers)
        children = jnp.where(variables.mask(Choice), whole, children)
    if (cross_orders := _on_orders(strategy, "crossover")) is not None:
        children = _with_orders(variables, cross_orders, key, children, mothers, fathers)
    return children


def mutated(
    strategy: Any,
    variables: Variables | None,
    key: Array,
    genomes: Array,
    mutants: Array,
    sigma: Array,
    probability: Any = None,
    is_default: Any = True,
) -> Array:
    """Return the `mutants` of `genomes`, with each discrete value mutated in its own way instead.

    With no `probability`, each of `k` such values changes with a chance of `1 / (k + 1)`.
    """
    if variables is None:
        return mutants
    k = num_values(variables, int(variables.mask(Integer, Choice, Permutation).sum()))
    chance = 1 / (k + 1) if probability is None else jnp.where(is_default, 1 / (k + 1), probability)
    integer_key, choice_key, order_key = jax.random.split(jax.random.fold_in(key, 2**20), 3)
    is_built_in = not callable(getattr(strategy, "mutation", None))

    if is_built_in and (groups := variables.groups(Integer)):
        lower = _each(groups, lambda x: np.broadcast_to(x.lower, x.shape))
        upper = _each(groups, lambda x: np.broadcast_to(x.upper, x.shape))
        below, above = variables.cell(_inside(genomes))
        genes = np.concatenate([at.ravel() for _, at in groups])
        steps = (sigma / (above.clip(max=1) - below.clip(min=-1)))[:, genes]
        values = discrete.creep(
            integer_key,
            _values(groups, genomes),
            lower=lower,
            upper=upper,
            sigma=steps,
            probability=chance,
        )
        mutants = _with_values(groups, mutants, values)
    if is_built_in and (groups := variables.groups(Choice)):
        counts = _each(groups, lambda x: x.size)
        values = _values(groups, genomes)
        values = discrete.random_reset(choice_key, values, num_options=counts, probability=chance)
        mutants = _with_values(groups, mutants, values)
    if (mutate := _on_orders(strategy, "mutation")) is not None:
        mutants = _with_orders(
            variables, lambda *args: mutate(*args, probability=chance), order_key, mutants, genomes
        )
    return mutants


def _on_orders(strategy: Any, step: str) -> Callable[..., Array] | None:
    """Return the operator for permutations, or None if the strategy's own is to keep them."""
    name = f"permutation_{step}"
    table = _ON_ORDERS[step]
    if (given := getattr(strategy, name)) is not None:
        return checks.lookup(name, given, table)
    general = getattr(strategy, step, "")
    return None if callable(general) or general in (None, "none") else next(iter(table.values()))


def _with_orders(
    variables: Variables, operator: Callable[..., Array], key: Array, into: Array, *parents: Array
) -> Array:
    """Return `into` with the permutations that `operator` makes of those of the `parents`."""
    for i, group in enumerate(variables.groups(Permutation)):
        orders = [_values([group], x).reshape(-1, group.variable.size) for x in parents]
        made = jnp.asarray(operator(jax.random.fold_in(key, 2**20 + i), *orders))
        if made.shape != orders[0].shape:
            raise ValueError(
                f"An operator on permutations must return as many as it gets, {orders[0].shape}; "
                f"got {made.shape}."
            )
        into = _with_values([group], into, made.reshape(len(into), -1))
    return into


def _each(groups: Groups, fact: Callable[[Any], Any]) -> np.ndarray:
    """Return a fact about each variable, for each of the columns of `_values`."""
    return np.concatenate([np.tile(np.ravel(fact(x)), len(genes)) for x, genes in groups])


def _values(groups: Groups, genomes: Array) -> Array:
    parts = [x.variable.decode(_inside(x.genes(genomes))) for x in groups]
    return jnp.concatenate([x.reshape(len(genomes), -1) for x in parts], axis=1)


def _with_values(groups: Groups, genomes: Array, values: Array) -> Array:
    for variable, genes in groups:
        shape = len(genes), *variable.shape
        own, values = jnp.split(values, [np.prod(shape)], axis=1)
        encoded = variable.encode(own.reshape(len(genomes), *shape))
        genomes = genomes.at[:, genes].set(encoded.astype(genomes.dtype))
    return genomes


def _inside(genes: Array) -> Array:
    """A gene beyond a wall stands for its mirror image."""
    return bounds.mirror(genes, *jnp.array([-1, 1], genes.dtype))
