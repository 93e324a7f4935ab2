"""The small functions that strategies are made of. Any of them can be swapped for your own."""

from evojax_lab.strategies.operators.crossover import (
    line,
    no_crossover,
    one_point,
    simulated_binary,
    uniform,
)
from evojax_lab.strategies.operators.discrete import (
    creep,
    inversion,
    order_crossover,
    random_reset,
    swap,
)
from evojax_lab.strategies.operators.mutation import gaussian, polynomial
from evojax_lab.strategies.operators.neighbors import novelty
from evojax_lab.strategies.operators.optimizers import clipup
from evojax_lab.strategies.operators.selection import tournament, truncation
from evojax_lab.strategies.operators.shaping import centered_ranks, raw, standardized

__all__ = [
    "centered_ranks",
    "clipup",
    "creep",
    "gaussian",
    "inversion",
    "line",
    "no_crossover",
    "novelty",
    "one_point",
    "order_crossover",
    "polynomial",
    "random_reset",
    "raw",
    "simulated_binary",
    "standardized",
    "swap",
    "tournament",
    "truncation",
    "uniform",
]
