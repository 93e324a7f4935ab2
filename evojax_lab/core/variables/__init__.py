"""Typed leaves of `x0`. Each is some genes in [-1, 1], so that any strategy can search it."""

from evojax_lab.core.variables.base import Variable
from evojax_lab.core.variables.keys import Choice, Permutation
from evojax_lab.core.variables.ranges import Integer, Real
from evojax_lab.core.variables.table import Variables

__all__ = ["Choice", "Integer", "Permutation", "Real", "Variable", "Variables"]
