"""100-D Rastrigin with its optimum at the all-10 vector, from a start at 0.

The published values are David Ha's, from one run each of his estool.
"""

import numpy as np

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe

_MEMBERS = 101
_GENERATIONS = 4000
_SIGMA = 0.5


def cma_es() -> Recipe:
    """Minimise 100-D Rastrigin with CMA-ES."""
    return _recipe(el.CMAES(pop_size=_MEMBERS, sigma=_SIGMA), ("published", 53.7))


def pgpe() -> Recipe:
    """Minimise 100-D Rastrigin with PGPE."""
    strategy = el.PGPE(pop_size=_MEMBERS, sigma=_SIGMA, learning_rate=0.1, shaping="raw")
    return _recipe(strategy, ("published", 140.2))


def open_es() -> Recipe:
    """Minimise 100-D Rastrigin with OpenES."""
    strategy = el.OpenES(
        pop_size=_MEMBERS, sigma=_SIGMA, sigma_decay=0.999, learning_rate=0.1, shaping="raw"
    )
    return _recipe(strategy, ("published", 158.9))


def ga() -> Recipe:
    """Minimise 100-D Rastrigin with a GA."""
    # An elite that is never mutated holds the population in its local minimum.
    strategy = el.GA(pop_size=_MEMBERS, sigma=_SIGMA, sigma_decay=0.999, num_elites=0)
    return _recipe(strategy, ("published", 103.8))


def simple_es() -> Recipe:
    """Minimise 100-D Rastrigin with a fixed Gaussian around the best member."""
    return _recipe(el.SimpleES(pop_size=_MEMBERS, sigma=_SIGMA), None)


def annealed() -> Recipe:
    """Find the global optimum of 100-D Rastrigin, by annealing mirrored noise."""
    width = 20.0  # of the region, [-10, 10] on each axis, that holds the optimum
    strategy = el.PGPE(
        pop_size=_MEMBERS,
        sigma=width,
        sigma_decay=(1e-3 / width) ** (1 / _GENERATIONS),
        sigma_learning_rate=0,
        optimizer="sgd",
        learning_rate=0.2,
    )
    return _recipe(strategy, ("global below", 0.01))


def _recipe(strategy: el.Strategy, reference: tuple[str, float] | None) -> Recipe:
    shifted = el.functions.transform(el.functions.rastrigin, shift=10)
    problem = el.FunctionProblem(shifted, np.zeros(100), direction="minimize")
    return Recipe(strategy, problem, {"generations": _GENERATIONS}, reference)
