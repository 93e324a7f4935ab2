"""Calls a network's methods, and traces a built-in network only once for each type of input.

Every run traces its problem anew, and Flax takes several milliseconds for even a small network. A
network that holds any code of a user's is still traced each time, as that may have been edited.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax

from evojax_lab.accel import plain
from evojax_lab.core.code import is_library_code
from evojax_lab.core.node import is_traced


def call(network: Any, method: str, *args: Any) -> Any:
    """Return what that method of the network gives for `args`, which are trees of arrays."""
    if is_traced(args) and not plain.is_on() and _is_always_the_same(network):
        return _call_by_kept_trace(network, method, *args)
    return getattr(network, method)(*args)


# With `inline`, the caller's trace gets the network's operations themselves, as without `jit`.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _call_by_kept_trace(network: Any, method: str, *args: Any) -> Any:
    return getattr(network, method)(*args)


def _is_always_the_same(network: Any) -> bool:
    from flax.linen import module

    # `nn.intercept_methods` puts a user's code into any network. Flax has no public way to ask for
    # that, so if its private one is gone, no trace is kept.
    may_be_intercepted = bool(getattr(module, "_global_interceptor_stack", True))
    return not may_be_intercepted and is_library_code(network) and _has_hash(network)


def _has_hash(network: Hashable) -> bool:
    """A module with a list among its fields has none."""
    try:
        hash(network)
    except TypeError:
        return False
    return True
