"""Fitting data with a genetic algorithm."""

import numpy as np

import evojax_lab as el
from evojax_lab.experiments import datasets
from evojax_lab.experiments.recipe import Recipe


def regression(degree: int = 1) -> Recipe:
    """Fit a line to noisy points with a small GA."""
    x = np.linspace(0, 10, 100)
    y = x + np.random.default_rng(0).standard_normal(100)
    problem = el.SupervisedProblem(el.Polynomial(degree), x, y, loss="mse")
    optimum = np.mean((np.polynomial.Polynomial.fit(x, y, degree)(x) - y) ** 2)
    return Recipe(
        el.GA(pop_size=20, parent_fraction=0.5, crossover="one_point", sigma=0.01),
        problem,
        {"generations": 50, "validate_every": 2},
        reference=("least squares", float(optimum)),
        figures=("fit.png", "fit.gif"),
    )


def circles() -> Recipe:
    """Separate two circles with a 2-16-1 network, by mutation alone."""
    x, y = datasets.optional("sklearn.datasets").make_circles(100, random_state=0)
    return Recipe(
        el.GA(
            pop_size=100,
            parent_fraction=0.1,
            crossover="none",
            sigma=0.1,
            num_elites=0,
            initializer="normal",
        ),
        el.SupervisedProblem(el.MLP(hidden_sizes=(16,)), x, y, loss="binary_cross_entropy"),
        {"generations": 300},
        reference=("published", 0.0289),
        figures=("boundary.png", "boundary.gif"),
    )
