import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pymoo.algorithms.moo.nsga3 import associate_to_niches
from pymoo.util.ref_dirs import get_reference_directions

import evojax_lab as el
from evojax_lab.strategies.operators import niches
from tests.helpers import KEY


@pytest.mark.parametrize(("m", "most", "layers"), [(3, 92, [12]), (5, 212, [6]), (8, 156, [3, 2])])
def test_the_default_directions_are_the_papers(m, most, layers):
    expected = np.vstack(
        [
            get_reference_directions("das-dennis", m, n_partitions=x, scaling=scaling)
            for x, scaling in zip(layers, (1, 0.5), strict=False)
        ]
    )
    found, expected = (
        np.unique(x.round(9), axis=0) for x in (niches.directions(m, most), expected)
    )
    np.testing.assert_allclose(found, expected)


def test_members_join_the_niches_that_pymoo_gives_them():
    points, lines = np.random.default_rng(0).random((50, 3)), niches.directions(3, 15)
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    expected, *_ = associate_to_niches(points, lines, np.zeros(3), np.ones(3))
    np.testing.assert_array_equal(jax.jit(niches.associate)(points, lines)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_fenced", [False, True])
def test_a_front_of_any_scale_is_covered_evenly(is_fenced):
    scales = np.float32([1, 1e3, 1e-3, 1])

    def on_sphere(x):
        point = x[:4] + 1e-6
        return scales * point / jnp.linalg.norm(point) * (1 + jnp.sum((x[4:] - 0.5) ** 2))

    fence = {"constraints": lambda x: 0.7 - x[4]} if is_fenced else {}
    problem = el.FunctionProblem(
        on_sphere, [0.2] * 7, direction=("minimize",) * 4, bounds=(0, 1), **fence
    )
    front = el.evolve(el.NSGA3(pop_size=56), problem, generations=300).elites
    lines = niches.directions(4, 56)
    targets = (1.04 if is_fenced else 1) * lines / np.linalg.norm(lines, axis=1, keepdims=True)
    assert np.linalg.norm(targets[:, None] - front.value / scales, axis=2).min(axis=1).mean() < 0.03
    assert not is_fenced or front.params[:, 4].min() >= 0.7


def test_wrong_directions_are_refused():
    for lines, complaint in ([[1, -1]], "no negative"), (np.ones((5, 2)), "pop_size=5"):
        with pytest.raises(ValueError, match=complaint):
            el.NSGA3(pop_size=4, reference_directions=lines)
    with pytest.raises(ValueError, match="has 2 columns, but the problem has 3"):
        el.NSGA3(reference_directions=np.eye(2)).init(KEY, el.Space([0], num_objectives=3))
