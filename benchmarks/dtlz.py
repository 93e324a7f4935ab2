"""DTLZ1 to DTLZ4 (Deb et al. 2002), and how near a set is to their fronts."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from pymoo.problems import get_problem
from pymoo.util.ref_dirs import get_reference_directions

import evojax_lab as el


def objectives(number, m, x):
    place, rest = x[: m - 1], x[m - 1 :] - 0.5
    rugged = 100 * jnp.sum(1 + rest**2 - jnp.cos(20 * jnp.pi * rest))
    radius = 1 + (rugged if number in (1, 3) else jnp.sum(rest**2))
    if number == 1:
        along, across, radius = place, 1 - place, radius / 2
    else:
        angle = place ** (100 if number == 4 else 1) * jnp.pi / 2
        along, across = jnp.cos(angle), jnp.sin(angle)
    return radius * (jnp.cumprod(jnp.append(1.0, along)) * jnp.append(across, 1.0))[::-1]


def of_pymoo(number, m):
    return get_problem(f"dtlz{number}", n_var=m + (4 if number == 1 else 9), n_obj=m)


def problem(number, m):
    # The centre of the box is on the front, so the start is a random point.
    x0 = np.random.default_rng(0).random(of_pymoo(number, m).n_var)
    fn = partial(objectives, number, m)
    return el.FunctionProblem(fn, x0, direction=("minimize",) * m, bounds=(0, 1))


def measures(number, values):
    """Return the mean distance from `values` to the front, and from the front to them (IGD)."""
    m = values.shape[1]
    front = get_reference_directions("das-dennis", m, n_partitions=12 if m == 3 else 5)
    if number == 1:
        front, distance = front / 2, np.abs(values.sum(axis=1) - 0.5) / np.sqrt(m)
    else:
        front = front / np.linalg.norm(front, axis=1, keepdims=True)
        distance = np.abs(np.linalg.norm(values, axis=1) - 1)
    return distance.mean(), np.linalg.norm(front[:, None] - values, axis=2).min(axis=1).mean()
