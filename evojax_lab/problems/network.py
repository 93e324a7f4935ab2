"""What the problems that evolve a network share."""

import flax.linen as nn
from jax import Array

from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Problem
from evojax_lab.policy.policy import Policy


class NetworkProblem(Problem):
    policy: Policy

    @property
    def network(self) -> nn.Module:
        """The network, with its output size filled in."""
        return self.policy.network

    def init(self, key: Array) -> Params:
        return self.policy.init(key)
