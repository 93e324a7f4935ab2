"""Flax modules that take one example and return raw outputs."""

from evojax_lab.networks.mlp import MLP
from evojax_lab.networks.polynomial import Polynomial

# The networks that a saved solution can rebuild, under the names that files hold.
BUILT_IN = {"MLP": MLP, "Polynomial": Polynomial}
