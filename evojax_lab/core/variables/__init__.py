"""Typed leaves of `x0`. Each is some genes in [-1, 1], so that any strategy can search it."""

from evojax_lab.core.variables.base import Variable
from evojax_lab.core.variables.binary import Binary
from evojax_lab.core.variables.choice import Choice
from evojax_lab.core.variables.options import Fixed
from evojax_lab.core.variables.permutation import Permutation
from evojax_lab.core.variables.ranges import Integer, Real
from evojax_lab.core.variables.table import Variables

__all__ = ["Binary", "Choice", "Fixed", "Integer", "Permutation", "Real", "Variable", "Variables"]
