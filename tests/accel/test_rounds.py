"""An accelerator's layouts, run on the CPU, against the plain loop."""

import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import evojax_lab as el
from evojax_lab.accel import plain
from evojax_lab.accel.episodes import lanes, rounds, tiles
from evojax_lab.accel.episodes.description import describe
from tests.accel.programs import deal
from tests.accel.test_differential import compare_rollouts
from tests.accel.test_rollout import LENGTHS, STARTS, collatz, rollouts
from tests.helpers import KEY, gaussian


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    monkeypatch.setattr(tiles, "play", rounds.play)


def walk(loop, mix, weights, start, key):
    def step(carry):
        x, steps = carry
        jump = jax.random.bits(jax.random.fold_in(key, steps)) % 3
        return mix(x @ weights + jump.astype(int)) % 11, steps + 1

    return loop(lambda carry: (carry[0][0] > 0) & (carry[1] < 21), step, (start, 0))


def walks(loop, mix=jnp.negative):
    by_key = jax.vmap(partial(walk, loop, mix), (None, None, 0))
    return jax.jit(jax.vmap(jax.vmap(by_key, (0, None, None)), (None, 0, None)))


def walkers(starts, members, keys):
    rng = np.random.default_rng(0)
    weights, start = rng.integers(9, size=(members, 3, 3)), rng.integers(4, size=(starts, 3))
    start[:, 0] = np.arange(starts)  # The first are over before they begin.
    return np.int32(weights), np.int32(start), jax.random.split(KEY, keys)


@pytest.mark.parametrize(
    ("mix", "grid", "tile", "words"),
    [
        (jnp.negative, (2, 9, 4), 99, "72 episodes run together in lanes"),
        (jnp.negative, (2, 4, 9), 99, "72 episodes run together in lanes"),
        (jnp.sort, (2, 9, 4), 99, "72 episodes run together under vmap"),
        (jnp.negative, (2, 9, 4), 4, "in tiles of 4 in lanes"),
        (jnp.sort, (2, 9, 4), 4, "in tiles of 4 under vmap"),
    ],
)
def test_a_grid_equals_the_plain_loop(mix, grid, tile, words, as_on_a_tpu, monkeypatch):
    monkeypatch.setattr(rounds, "_TILE", tile)
    args = walkers(*grid)
    (eqn,) = rollouts(walks(el.rollout, mix), *args)
    assert words in describe(eqn, "tpu")
    expected = walks(lax.while_loop, mix)(*args)
    assert {0, 21} < set(expected[1].ravel().tolist())
    chex.assert_trees_all_equal(walks(el.rollout, mix)(*args), expected)


def test_one_episode_and_none(as_on_a_tpu):
    assert jax.jit(lambda n: collatz(n))(27) == LENGTHS[27]
    assert jax.jit(jax.vmap(collatz))(STARTS[:0]).shape == (0,)


def test_an_environment_equals_the_plain_loop(as_on_a_tpu, monkeypatch):
    problem = el.GymnaxProblem("Pendulum-v1", el.GRU(hidden_sizes=(2,)), episodes=2, max_steps=17)
    shapes = jax.eval_shape(problem.init, KEY)
    params = jax.tree.map(lambda x: gaussian(5, *x.shape), shapes)

    def scores():
        return jax.jit(lambda: problem.score_batch(KEY, params, problem.init_stats()))()

    actual = scores()
    monkeypatch.setenv(plain.VARIABLE, "1")
    chex.assert_trees_all_close(actual, scores(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("limit", "steps"), [(1, 2), (5, 6), (20, 10), (200, 26), (500, 64), (600, 60), (10**6, 64)]
)
def test_rounds_end_close_to_the_time_limit(limit, steps):
    problem = el.GymnaxProblem("CartPole-v1", el.MLP(), max_steps=limit)
    params = jax.eval_shape(problem.init, KEY)
    (eqn,) = rollouts(lambda params: problem.score(KEY, params, problem.init_stats()), params)
    assert rounds.length(eqn.params["step"].jaxpr) == steps


def test_a_bound_on_what_counts_no_steps_is_no_time_limit():
    (eqn,) = rollouts(partial(el.rollout, lambda n: n < 3, lambda n: n * 2), 1)
    assert rounds.length(eqn.params["step"].jaxpr) == 64


@pytest.mark.parametrize("size", [16, 100])
def test_episodes_share_their_members_weights_and_nothing_branches(size):
    def one(weights, x):
        return el.rollout(lambda x: x[0] > 0, lambda x: jnp.sin(x @ weights), x)

    play = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))
    weights, starts = (jax.ShapeDtypeStruct(x, "float32") for x in [(2**15, size, size), (9, size)])
    text = play.trace(weights, starts).lower(lowering_platforms=("tpu",)).as_text()
    carried = "".join(re.findall(r"stablehlo.while.*", text))  # XLA fuses a step's own products.
    shapes = [shape.split("x") for shape in re.findall(r"<([\dx]+)xf32", carried)]
    assert max(np.prod(np.int64(shape)) for shape in shapes) == weights.size
    assert "stablehlo.case" not in text


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32"])
def test_products_in_an_accelerators_lanes(dtype):
    x, weights = ((3 * gaussian(*shape)).round().astype(dtype) for shape in [(5, 8), (5, 3, 8)])
    actual = jax.jit(lanes.map_lanes(jnp.dot, is_cpu=False))(x, weights)
    chex.assert_trees_all_equal(actual, jax.vmap(jnp.dot, -1, -1)(x, weights), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "parts"), [("small", 4), ("others", 2)])
def test_a_random_program_equals_the_plain_loop(kind, parts, as_on_a_tpu):
    compare_rollouts(0, deal(kind, 0, parts))
