"""Members that each multiply a few rows by a large matrix `[out, in]`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import low_rank
from evojax_lab.core.genome import Layout
from tests.helpers import gaussian

pytestmark = [pytest.mark.default_flags, pytest.mark.usefixtures("exact_products")]

OUT, IN = 320, 256
LAYOUT = Layout.of([np.zeros((OUT, IN), np.float32), np.zeros(IN, np.float32)])
CENTER = el.Center.of(el.Space(gaussian(LAYOUT.dim) / 16, shapes=LAYOUT.shapes))


def outputs(params, x):
    matrix, scale = params
    return jnp.einsum("ti,oi->to", x * scale, matrix)


def of_members(mean, rows, x):
    def one(row):
        offsets = CENTER.factoring.offsets(row)
        return low_rank.call_factored(lambda params: outputs(params, x), mean, LAYOUT, offsets)

    return jax.vmap(one)(rows)


def built(mean, rows, x):
    genomes = map(CENTER._replace(mean=mean).genome, rows)
    return np.array([outputs(LAYOUT.unflatten(genome), x) for genome in genomes])


@pytest.mark.cpu_only
@pytest.mark.parametrize(("members", "count"), [(1, 1), (32, 1), (5, 3), (5, 13), (2, 65)])
def test_the_matrix_comes_first_for_few_rows_and_the_product_is_the_same(members, count):
    rows = gaussian(members, CENTER.width, seed=1) / 4
    x = gaussian(count, IN, seed=2)
    lowered = jax.jit(of_members).lower(CENTER.mean, rows, x)
    is_matrix_first = f"(tensor<{OUT}x{IN}xf32>, tensor<{IN}x" in lowered.as_text()
    assert is_matrix_first == (members * count <= 64)
    found = lowered.compile()(CENTER.mean, rows, x)
    np.testing.assert_allclose(found, built(CENTER.mean, rows, x), atol=1e-4)


def test_runs_may_each_have_their_own_matrix():
    means = jnp.stack([CENTER.mean, -2 * CENTER.mean])
    rows = gaussian(3, CENTER.width, seed=1) / 4
    x = gaussian(2, IN, seed=2)
    found = jax.jit(jax.vmap(of_members, (0, None, None)))(means, rows, x)
    np.testing.assert_allclose(found, [built(mean, rows, x) for mean in means], atol=1e-4)
