import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import evojax_lab as el
from evojax_lab.accel import plain
from evojax_lab.accel.episodes.description import describe
from evojax_lab.accel.episodes.grid import is_rollout
from evojax_lab.accel.replay import equations
from tests.helpers import KEY, gaussian

pytestmark = pytest.mark.default_flags


def collatz(n, factor=3, loop=el.rollout):
    """Count the steps to 1, or to 150: episodes of very different lengths, in exact numbers."""

    def step(carry):
        n, steps = carry
        return jnp.where(n % 2 == 0, n // 2, factor * n + 1), steps + 1

    return loop(lambda carry: (carry[0] > 1) & (carry[1] < 150), step, (n, 0))[1]


def in_python(n):
    return 0 if n <= 1 else 1 + in_python(3 * n + 1 if n % 2 else n // 2)


STARTS = np.arange(130, dtype=np.int32)
LENGTHS = np.array([in_python(n) for n in range(130)])


def rollouts(fn, *args):
    return list(filter(is_rollout, equations(jax.make_jaxpr(fn)(*args).jaxpr)))


def names(eqn):
    return {inner.primitive.name for inner in equations(eqn.params["step"].jaxpr)}


def test_eagerly_and_with_jit_disabled():
    assert collatz(27) == 111
    np.testing.assert_array_equal(jax.vmap(collatz)(STARTS), LENGTHS)
    assert jax.vmap(collatz)(STARTS[:0]).shape == (0,)
    with jax.disable_jit():
        assert el.rollout(lambda n: n < 3, lambda n: n + 1 if n else 2, 0) == 3


def test_inside_scan_cond_and_another_rollout():
    def total(n):
        return el.rollout(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + collatz(n + c[0])), (0, 0)
        )

    def step(_, n):
        return None, lax.cond(n[0] > 0, lambda: jax.vmap(total)(n)[1], lambda: 0 * n)

    actual = jax.jit(lambda n: lax.scan(step, None, n)[1])(STARTS[:128].reshape(2, 64))
    np.testing.assert_array_equal(actual[1], LENGTHS[64:128] + LENGTHS[65:129] + LENGTHS[66:])
    assert not actual[0].any()


@pytest.mark.parametrize("check_vma", [False, True])
def test_inside_shard_map(check_vma):
    rows, mesh = PartitionSpec("rows"), Mesh(jax.devices("cpu"), ("rows",))
    split = jax.shard_map(
        jax.vmap(collatz), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=check_vma
    )
    np.testing.assert_array_equal(jax.jit(split)(STARTS), LENGTHS)


def test_nested_vmaps_make_one_grid_and_copy_nothing():
    def grid(loop):
        inner = jax.vmap(jax.vmap(partial(collatz, loop=loop), (0, None)), (None, 0))
        return jax.jit(jax.vmap(inner, (1, 0), 2))

    args = STARTS[:40].reshape(20, 2), np.int32([[1, 3, 5], [3, 3, 1]])
    (eqn,) = rollouts(grid(el.rollout), *args)
    assert eqn.params["shape"] == (2, 3, 20)
    assert [x.aval.shape for x in eqn.invars] == [(2, 20), (2, 20), (), (2, 3)]
    np.testing.assert_array_equal(grid(el.rollout)(*args), grid(lax.while_loop)(*args))


def test_typed_keys_in_the_carry_and_the_closure():
    def walk(loop, key, other):
        def step(carry):
            key, draw = jax.random.split(carry[0])
            jump = jax.random.bits(jax.random.fold_in(other, carry[1])) + jax.random.bits(draw)
            return key, carry[1] + jump % 5

        return loop(lambda carry: carry[1] < 40, step, (key, jnp.uint32(0)))

    def walks(loop):
        both = jax.vmap(jax.vmap(partial(walk, loop), (0, None)), (None, 0))
        key, position = jax.jit(lambda: both(jax.random.split(KEY, 20), jax.random.split(KEY, 3)))()
        return jax.random.key_data(key), position

    chex.assert_trees_all_equal(walks(el.rollout), walks(lax.while_loop))


@pytest.mark.parametrize("is_plain", ["", "1"])
def test_the_first_carry_takes_the_types_that_steps_give(is_plain, monkeypatch):
    monkeypatch.setenv(plain.VARIABLE, is_plain)

    def step(c):
        total = c["total"] + np.float32([0.5, 2])
        return {
            "total": total,
            "last": c["total"],
            "done": total[1] > 3,
            "n": c["n"] + jnp.int32(1),
        }

    first = {"total": 0, "last": 0, "done": False, "n": np.int8(0)}
    play = jax.jit(lambda: el.rollout(lambda c: ~c["done"], step, first))
    expected = {"total": np.float32([1, 4]), "last": np.float32([0.5, 2]), "done": True, "n": 2}
    chex.assert_trees_all_equal(play(), expected)
    assert len(rollouts(play)) == (not is_plain)
    swapped = jax.eval_shape(lambda: el.rollout(lambda c: c[0] < 1, lambda c: c[::-1], (0, 1.5)))
    assert [x.dtype for x in swapped] == [np.float32] * 2


@pytest.mark.parametrize(
    ("is_running", "step", "message"),
    [
        (lambda c: True, lambda c: [c["x"]], "a carry like its own"),
        (lambda c: c["x"] > 0, lambda c: c, r"one boolean, got .*bool\[2\]"),
        (lambda c: c["x"][0], lambda c: c, "one boolean"),
        (lambda c: True, lambda c: {"x": jnp.tile(c["x"], 2)}, r"carry\['x'\] from float32\[2\]"),
        (lambda c: True, lambda c: {"x": c["x"][None]}, "must keep one shape"),
    ],
)
def test_refusals(is_running, step, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(lambda x: el.rollout(is_running, step, {"x": x}), np.ones(2, np.float32))


def test_a_step_with_effects_takes_the_plain_loop():
    seen = []

    def step(n):
        jax.debug.callback(seen.append, n, ordered=True)
        return n + 1

    el.rollout(lambda n: n < 3, step, 0).block_until_ready()
    jax.effects_barrier()
    assert seen == [0, 1, 2]

    def pooled(n):
        return el.rollout(lambda n: n < 9, lambda n: n + lax.psum(n, "all"), n)

    assert jax.vmap(pooled, axis_name="all")(np.int32([1, 2])).tolist() == [13, 14]


def test_forward_derivatives():
    def power(x, n):
        return el.rollout(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))[1]

    slopes = jax.jit(jax.jacfwd(jax.vmap(power, (None, 0))))(2.0, np.arange(4))
    assert slopes.tolist() == [0, 1, 4, 12]


def test_each_call_traces_the_step_once_as_it_is_then():
    calls, target = [], [3]

    def step(n):
        calls.append(n)
        return n + target[0]

    def is_running(n):
        return n < 10

    def text():
        return str(jax.make_jaxpr(jax.vmap(lambda n: el.rollout(is_running, step, n)))(STARTS))

    first, second = text(), text()
    target[0] = 4
    assert first == second != text() and len(calls) == 3


def test_fixed_work_is_done_once_for_each_member_even_inside_a_jit():
    @jax.jit
    def move(x, weights, handed_on):
        return x + jnp.sort(weights)[x % 7] + jnp.cumsum(handed_on)[x % 2] + jnp.full(9, 1).sum()

    def one(loop, weights, x):
        return loop(lambda c: c[0] < 99, lambda c: (move(c[0], weights, c[1]), c[1]), (x, weights))

    def grid(loop):
        return jax.vmap(jax.vmap(partial(one, loop), (None, 0)), (0, None))

    args = STARTS[:21].reshape(3, 7)[:, ::-1], STARTS[:5]
    (eqn,) = rollouts(grid(el.rollout), *args)
    assert not names(eqn) & {"sort", "cumsum"}
    assert [x.aval.shape for x in eqn.invars] == [(5,), (5,), (3, 7), (3, 7)]
    chex.assert_trees_all_equal(*(jax.jit(grid(f))(*args) for f in (el.rollout, lax.while_loop)))


def test_leaves_that_nothing_reads_cost_nothing():
    def play(x):
        def step(c):
            return c[0] + 1, c[1] + c[2], 2 * c[2], jnp.exp(c[3])

        return el.rollout(lambda c: c[0] < 3, step, (0, x, x, x))

    assert "exponential" in jax.jit(play).lower(1.0).as_text()
    second = jax.jit(lambda x: play(x)[1]).lower(1.0)
    assert "exponential" not in second.as_text() and second.compile()(1.0) == 8


def test_runs_do_not_copy_the_large_constants_that_their_members_share():
    def one(loop, table, n):
        return loop(lambda c: c < 10 * n, lambda c: c + table[c % 7, n], 0)

    def runs(loop):
        return jax.jit(jax.vmap(jax.vmap(partial(one, loop), (None, 0))))

    args = 1 + np.arange(2 * 7 * 2000).reshape(2, 7, 2000) % 11, STARTS[:20].reshape(2, 10)
    for platform in "cpu", "cuda":
        text = runs(el.rollout).trace(*args).lower(lowering_platforms=(platform,)).as_text()
        shapes = [shape.split("x") for shape in re.findall(r"<([\dx]+)xi32", text)]
        assert max(np.prod(np.int64(shape)) for shape in shapes) == args[0].size
    np.testing.assert_array_equal(runs(el.rollout)(*args), runs(lax.while_loop)(*args))


def test_the_platform_of_the_program_chooses_the_layout():
    traced = jax.jit(jax.vmap(collatz)).trace(STARTS)
    for platform in "cpu", "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("xla_cpu_small_call" in text) == (platform == "cpu")


@pytest.mark.parametrize(
    ("step", "platform", "words"),
    [
        (jnp.tanh, "cpu", "300 episodes run in lanes, 48 at a time"),
        (jnp.sort, "cpu", "tiles of 100 under vmap, as the step uses `sort`"),
        (lambda x: x @ gaussian(70, 70), "cpu", "with the network's units in the lanes"),
        (lambda x: x @ gaussian(70, 70), "tpu", "`dot_general` of float32[70] and float32[70,70]"),
        (jnp.tanh, "tpu", "300 episodes run together in lanes. The host tests them every 64"),
    ],
)
def test_describe(step, platform, words):
    play = jax.vmap(partial(el.rollout, lambda x: x[0] > 0, step))
    (eqn,) = rollouts(play, gaussian(300, 70))
    assert words in describe(eqn, platform)


def test_neat_runs_in_lanes():
    problem = el.GymnaxProblem("CartPole-v1", el.NEATNetwork(), normalize_obs=True)
    (eqn,) = rollouts(lambda key: problem.score(key, problem.init(key), problem.init_stats()), KEY)
    assert "in lanes," in describe(eqn, "cpu") and "pow" not in names(eqn)
