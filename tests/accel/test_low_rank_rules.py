"""Each way to use a matrix gives what the built member gives, and builds it or says so."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import evojax_lab as el
from evojax_lab.accel import low_rank, placement, programs
from evojax_lab.accel.replay import equations
from evojax_lab.core.factors import Factoring
from evojax_lab.core.genome import Layout
from tests.helpers import KEY, gaussian

pytestmark = pytest.mark.default_flags

MEMBERS, X = 7, gaussian(24)
SHAPES = {"w": (24, 24), "stack": (3, 24, 24), "heads": (3, 24, 4, 6), "merge": (3, 4, 6, 24)}


def layers(x, stack):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def attention(x, pair):
    return jnp.einsum("hs,hsd->d", jnp.tanh(jnp.einsum("d,dhs->hs", x, pair[0])), pair[1]), None


def own(p):
    """Return an index that differs between members."""
    return jnp.argmax(X @ p["w"]) % 3


USES = {
    "stacked": lambda p: layers(X, p["stack"]),
    "stacked heads": lambda p: lax.scan(attention, X, (p["heads"], p["merge"]))[0],
    "stacked and transposed": lambda p: layers(X, p["stack"].swapaxes(1, 2)),
    "a layer by index": lambda p: lax.fori_loop(0, 3, lambda i, x: x @ p["stack"][i], X),
    "a fixed layer": lambda p: X @ p["stack"][1] + layers(X, p["stack"][::2]),
    "a row by a scalar": lambda p: p["w"][own(p)] + p["w"][:, own(p)],
    "rows": lambda p: p["w"].at[jnp.array([[1, 99], [own(p), 3]])].get(mode="fill", fill_value=2),
    "columns": lambda p: p["w"][:, jnp.array([own(p), 3])],
    "experts": lambda p: jnp.einsum("ei,eio->eo", X[:2, None] * X, p["stack"][np.array([2, 0])]),
    "all experts": lambda p: jnp.einsum("i,eio->oe", X, p["stack"]),
    "while": lambda p: lax.while_loop(
        lambda c: c[0] <= own(p), lambda c: (c[0] + 1, jnp.tanh(c[1] @ p["w"])), (0, X)
    )[1],
    "cond": lambda p: lax.cond(own(p) > 0, lambda: X @ p["w"], lambda: p["w"] @ X),
    "reshaped": lambda p: X @ p["heads"][0].reshape(24, -1) + (X @ p["w"][None])[0],
    "split": lambda p: jnp.stack([X @ x for x in jnp.split(p["w"], 2, axis=1)]),
    "scaled": lambda p: X @ (X * lax.stop_gradient(p["w"]) / 3) + X @ (X[:, None] * p["w"]),
    "bfloat16": lambda p: layers(X.astype(jnp.bfloat16), p["stack"].astype(jnp.bfloat16)),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.slow
def test_a_use_builds_nothing(name):
    layout = Layout.of({key: np.zeros(x, np.float32) for key, x in SHAPES.items()})
    factoring = Factoring(layout.shapes, rank=1 + len(name) % 2)
    center = el.Center(jnp.asarray(gaussian(layout.dim) / 5), factoring)
    rows = gaussian(MEMBERS, center.width, seed=1) / 3

    def thin(row):
        return low_rank.call_factored(USES[name], center.mean, layout, factoring.offsets(row))

    with low_rank.watch() as built:
        traced = jax.jit(jax.vmap(thin)).trace(rows)
    made = [x.aval.shape for eqn in equations(traced.jaxpr.jaxpr) for x in eqn.outvars]
    assert not built and not [x for x in made if MEMBERS in x and x.count(24) > 1]
    whole = jax.jit(jax.vmap(lambda row: USES[name](layout.unflatten(center.genome(row)))))(rows)
    found = np.float32(traced.lower().compile()(rows))
    tolerance = 0.06 if name == "bfloat16" else 1e-4
    np.testing.assert_allclose(found, np.float32(whole), atol=tolerance, rtol=1e-4)
    assert np.ptp(found, axis=0).max() > 0.5


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
        return x + nn.MultiHeadDotProductAttention(4, **dtypes)(nn.Dense(64, **dtypes)(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return stack()(x, None)[0].sum()


def from_nnx():
    from flax import nnx  # It cannot be imported on jax 0.12, where the other tests here run.

    class Stack(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), 3)
            )

        def __call__(self, x):
            run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return run(x, self.layers).sum()

    return el.from_nnx(Stack(nnx.Rngs(0)))


@pytest.mark.parametrize("network", [Linen, from_nnx], ids=["linen", "nnx"])
@pytest.mark.slow
def test_the_stacks_of_flax_are_low_rank(network):
    problem = el.SupervisedProblem(network(), gaussian(2, 5, 64), [0, 1], loss="mse")
    assert re.search(r"a member is [\d,]+ numbers\.\n", el.explain(el.LowRankES(), problem))


@pytest.mark.parametrize(
    ("shape", "fn", "bounds", "cause"),
    [
        ((64, 64), lambda w: jnp.tanh(w).sum(), None, "no low-rank rule for tanh"),
        ((64, 64), lambda w: w[0, 0], (-1, 1), "mirrored at the bounds"),
        ((2, 2, 32, 32), jnp.sum, None, "has no factors"),
    ],
)
def test_what_is_left_is_told_with_its_path_and_cost(shape, fn, bounds, cause):
    x0 = {"small": np.zeros((8, 8)), "large": np.zeros(shape)}
    problem = el.FunctionProblem(
        lambda p: fn(p["large"]) + jnp.abs(p["small"]).sum(),
        x0,
        direction="minimize",
        bounds=bounds,
    )
    words = rf"64 KiB for 4 .* params\['large'\], 16 KiB a member: [^;]*{cause}[^;]*$"
    for _ in range(2):  # The second finds its program in the cache.
        with pytest.warns(RuntimeWarning, match=words):
            el.evolve(el.LowRankES(pop_size=4), problem, generations=1)


def total(params, by):
    return (by @ params).sum() + jnp.abs(params[0]).sum()


class Mapped(el.Problem, el.Scorer):
    direction, stochastic, maps_members = "minimize", False, True

    def init(self, key):
        return jnp.asarray(gaussian(24, 24))

    def scorer(self):
        return self

    def __call__(self, key, members, stats):
        self.widths = members.rows.shape[1]
        return el.Evaluation(members.map(total, X))


def test_a_users_scorer_on_the_host_maps_over_factors():
    problem, strategy = Mapped(), el.LowRankES(pop_size=5)
    evaluator = el.Evaluator(problem)
    rows, state = strategy.ask(strategy.init(KEY, evaluator.space))
    found = evaluator(KEY, rows, asked=(strategy, state)).fitness
    expected = [-total(strategy.genome(state, row).reshape(24, 24), X) for row in rows]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert problem.widths == 48


def test_a_program_passes_a_large_array_on_without_a_copy():
    def pass_on(x, y):
        doubled = 2 * x
        return jax.jit(lambda x, y: (x, y + 1))(x, y), doubled, doubled

    mesh = placement.make_mesh(1)
    x = placement.replicate(np.ones(2**20, np.float32), mesh)
    (same, y), doubled, again = programs.Programs(mesh)(pass_on, x, np.float32(1))
    assert same is x and again is doubled and (y, doubled[0]) == (2, 2)
