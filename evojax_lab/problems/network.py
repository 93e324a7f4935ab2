"""What the problems that evolve a network share."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jax import Array

from evojax_lab.core import promotion
from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Stats
from evojax_lab.policy.policy import Policy


class _Derived:
    def __init__(self, method: Callable[[Any], Any]) -> None:
        self.method = promotion.relaxed(method)
        self.__doc__ = method.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.method(instance)


def derived(method: Callable[[Any], Any]) -> Any:
    """As `property`, but an instance may be given a plain attribute in its place."""
    return _Derived(method)


class NetworkProblem(Problem):
    _policy: Policy

    @derived
    def policy(self) -> Policy:
        """The `Policy` through which the problem scores, and its solutions act."""
        return self._policy

    @derived
    def stats_move_objective(self) -> bool:
        """False, as a normaliser travels with its candidate; unless a subclass updates stats."""
        return getattr(self.update_stats, "__func__", None) is not NetworkProblem.update_stats

    @derived
    def starts_trained(self) -> bool:
        """Whether the network brings trained weights, as that of an adapter does."""
        return getattr(self.network, "starts_trained", False)

    @property
    def network(self) -> nn.Module:
        """The network, with its output size filled in."""
        return self.policy.network

    def init(self, key: Array) -> Params:
        return self.policy.init(key)

    def init_stats(self) -> Stats:
        return self.policy.init_stats()

    def update_stats(self, stats: Stats, observed: Any) -> Stats:
        return self.policy.update_stats(stats, observed)
