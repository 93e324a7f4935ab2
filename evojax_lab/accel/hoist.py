"""Taking the products that all members share out of the loop over chunks, as XLA does not."""

import copy
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from evojax_lab.accel.replay import Values, bind, needed

_PRODUCTS = ("dot_general", "conv_general_dilated")


def hoisted(fn: Callable[[Array], Any], example: Array) -> Callable[[Array], Any]:
    """Return `fn`, with the matrix products that do not depend on its argument done now.

    Other shared values stay inside, where they fuse with what reads them.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    shared, inside = Values(closed, [None]), []
    for eqn in needed(closed.jaxpr):
        inputs = shared.read(eqn.invars)
        is_own = bool(eqn.effects) or any(x is None for x in inputs)
        shared.write(eqn, [None] * len(eqn.outvars) if is_own else bind(eqn, *inputs))
        if is_own or eqn.primitive.name not in _PRODUCTS:
            inside.append(eqn)

    def rest(x: Array) -> Any:
        values = copy.copy(shared)
        values[closed.jaxpr.invars[0]] = x
        for eqn in inside:
            values.write(eqn, bind(eqn, *values.read(eqn.invars)))
        return jax.tree.unflatten(jax.tree.structure(shapes), values.read(closed.jaxpr.outvars))

    return rest
