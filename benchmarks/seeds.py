"""What the checks share: running a recipe over seeds, a blind selection, and a moved optimum."""

import jax
import numpy as np

import evojax_lab as el


def runs(recipe, seeds, strategy=None, **changes):
    options = recipe.options | changes | {"show_progress": False}
    return [
        el.evolve(strategy or recipe.strategy, recipe.problem, seed=s, **options) for s in seeds
    ]


def at_random(key, fitness):
    """A selection that looks at nothing."""
    return jax.random.permutation(key, len(fitness))


def placed(fn, x0, seed, *, reach, rotated=True, **options):
    """Return a problem whose optimum is drawn from `[-reach, reach]` on each axis."""
    shift = np.random.default_rng([seed, 1]).uniform(-reach, reach, len(x0))
    rotation = el.functions.random_rotation(len(x0), seed) if rotated else None
    moved = el.functions.transform(fn, shift=shift, rotation=rotation)
    return el.FunctionProblem(moved, x0, direction="minimize", **options)
