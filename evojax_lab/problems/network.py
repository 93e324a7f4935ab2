"""What the problems that evolve a network share."""

import flax.linen as nn
from jax import Array

from evojax_lab.core.genome import Params
from evojax_lab.core.policy import Policy
from evojax_lab.core.problem import Problem


class NetworkProblem(Problem):
    _policy: Policy

    @property
    def network(self) -> nn.Module:
        """The network, with its output size filled in."""
        return self._policy.network

    def init(self, key: Array) -> Params:
        return self._policy.init(key)
