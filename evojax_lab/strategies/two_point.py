"""Two-point step-size adaptation (Hansen et al. 2014; Akimoto and Hansen 2016).

The first two members lie ahead of the mean and behind it, along its last shift. Sigma grows while
the one ahead ranks higher. That takes a few generations, where a path of steps takes about `dim`.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.strategies.adaptive import expected_norm
from evojax_lab.strategies.operators.ranks import count_rivals
from evojax_lab.strategies.operators.told import Samples

FROM_DIM = 300  # as in pycma
MIN_POP_SIZE = 4  # The mean could not leave the line of the pair without others.
_RATE = 0.3


class TwoPoint(NamedTuple):
    shift: Array  # [dim], of the mean, in the coordinates of the noise; zero at first
    lead: Array  # of the member ahead, from -1 to 1, averaged over generations

    @classmethod
    def begin(cls, x0: Array) -> "TwoPoint":
        return cls(jnp.zeros_like(x0), jnp.zeros((), x0.dtype))

    def with_pair(self, z: Array) -> Array:
        """Return the noise `z` `[pop, dim]`, with the two points in its first rows."""
        row = jnp.arange(len(z))[:, None]
        length = jnp.linalg.norm(self.shift)
        ahead = self.shift * (expected_norm(z.shape[1]) / jnp.where(length > 0, length, 1))
        return jnp.where((row < 2) & (length > 0), jnp.where(row == 0, ahead, -ahead), z)

    def updated(self, shift: Array, samples: Samples, otherwise: Array) -> tuple["TwoPoint", Array]:
        """Also return the change of log sigma, which is `otherwise` if the pair was replaced."""
        _, z, fitness, is_own = samples
        members, dim = samples.z.shape
        rank, _ = count_rivals(fitness)
        gap = (rank[0] - rank[1]).astype(shift.dtype) / (members - 1)
        gap *= jnp.any(self.shift != 0)
        lead = (1 - _RATE) * self.lead + _RATE * jnp.sign(gap) * jnp.sqrt(jnp.abs(gap))
        change = lead / (0.7 + 2 * math.log(dim) + 2 * math.log(max(members - dim, 1)))
        if is_own is not None:
            is_opposed = jnp.all(z[0] == -z[1]) | jnp.all(self.shift == 0)
            has_pair = is_own[0] & is_own[1] & is_opposed
            lead = jnp.where(has_pair, lead, 0)
            change = jnp.where(has_pair, change, otherwise)
        return TwoPoint(shift, lead), change
