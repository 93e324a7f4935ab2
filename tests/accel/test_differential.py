"""Each fast path against its plain one, on random programs. `FUZZ_SEEDS=100` tries more."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import evojax_lab as el
from evojax_lab.accel.episodes import lanes
from evojax_lab.accel.episodes.description import describe
from evojax_lab.accel.episodes.grid import is_rollout
from evojax_lab.accel.low_rank import call_factored
from evojax_lab.accel.replay import equations
from evojax_lab.core.factors import Factoring
from evojax_lab.core.genome import Layout
from tests.accel.programs import SHAPES, deal, make_episode, make_step, whole_numbers
from tests.helpers import KEY

pytestmark = [pytest.mark.default_flags, pytest.mark.slow]


def seeds(count):
    return pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", count))))


def members(seed, *shape):
    return {name: np.float32(whole_numbers(seed, *shape, *own)) for name, own in SHAPES.items()}


def assert_same(actual, expected):
    def is_same(name):
        a, b = actual[name], expected[name]
        tolerance = 20 * float(jnp.finfo(b.dtype).eps) if name.startswith("~") else 0
        wide = (np.asarray(x).astype(complex) for x in (a, b))
        is_close = np.allclose(*wide, tolerance, tolerance, equal_nan=True)
        return is_close and (a.shape, a.dtype) == (b.shape, b.dtype)

    assert [name for name in expected if not is_same(name)] == []


def compare_rollouts(seed, names):
    """Play a grid in which each argument varies along some axes, and return its description."""
    rng, grid = np.random.default_rng(seed), np.array([7, 2, 11])
    varies = rng.permutation(np.eye(3, dtype=bool)) | (rng.random((3, 3)) < 0.3)
    params, starts = members(seed, *grid[varies[0]]), whole_numbers(seed, *grid[varies[1]], 5)
    args = params, np.int32(starts), jax.random.split(KEY, tuple(grid[varies[2]].tolist()))

    def traced(loop):
        play = make_episode(seed, names, loop)
        for axis in 2, 1, 0:
            play = jax.vmap(play, [0 if x else None for x in varies[:, axis]])
        return jax.jit(play).trace(*args)

    tuned = traced(el.rollout)
    assert_same(*(x.lower().compile()(*args) for x in (tuned, traced(lax.while_loop))))
    return [describe(eqn, "cpu") for eqn in equations(tuned.jaxpr.jaxpr) if is_rollout(eqn)]


@seeds(4)
def test_a_rollout_in_lanes_equals_the_plain_loop(seed):
    (text,) = compare_rollouts(seed, deal("small", seed, 4))
    assert "run in lanes," in text


@seeds(2)
def test_a_rollout_in_tiles_equals_the_plain_loop(seed):
    names = [*deal("others", seed, 2), *deal("small", seed, 12), *deal("on matrices", seed, 6)]
    assert any("in tiles" in text for text in compare_rollouts(seed + 100, names))


@seeds(3)
def test_lanes_equal_vmap(seed):
    step = make_step(seed + 200, [*deal("small", seed + 300, 3), *deal("others", seed, 3)])

    def results(params, start, state, key):
        key = jax.random.wrap_key_data(key)
        state, results = step(params, start, jax.random.fold_in(key, 1), state, key)
        return results | {"state": state}

    start, state = np.int32(whole_numbers(seed, 2, 5, 16))
    params = jax.tree.map(lambda x: np.moveaxis(x, 0, -1), members(seed, 16))
    args = params, start, state, np.arange(32, dtype=np.uint32).reshape(2, 16)
    assert_same(jax.jit(lanes.map_lanes(results))(*args), jax.jit(jax.vmap(results, -1, -1))(*args))


@seeds(2)
def test_low_rank_equals_built_matrices(seed):
    names = [*deal("on matrices", seed, 2), *deal("small", seed, 22)]
    layout = Layout.of(members(seed))
    factoring = Factoring(layout.shapes, rank=1 + seed // 2 % 2)
    mean = np.float32(whole_numbers(seed, layout.dim))
    rows = np.float32(whole_numbers(seed, 9, factoring.width) // 2)
    starts = np.int32(whole_numbers(seed, 4, 5))

    def score(loop, params):
        return jax.vmap(make_episode(seed, names, loop), (None, 0, None))(params, starts, KEY)

    def factored(row):
        return call_factored(partial(score, el.rollout), mean, layout, factoring.offsets(row))

    def built(row):
        offset = el.Center(mean, factoring).combine(jnp.ones(1), row[None])
        return score(lax.while_loop, layout.unflatten(mean + offset))

    assert factoring.width < layout.dim
    assert_same(jax.jit(jax.vmap(factored))(rows), jax.jit(jax.vmap(built))(rows))
