"""Random small environments and networks, made of many of JAX's primitives.

All that steers an episode is a small whole number, which every layout must get exactly. What is
rounded is only recorded, so that no difference in rounding can grow.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = [jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16]
INTEGERS = [jnp.int32, jnp.int8, jnp.uint8, jnp.uint32]
NUMBERS = FLOATS + INTEGERS
SHAPES = {"matrix": (6, 5), "heads": (6, 2, 3), "bias": (5,)}


class Draw:
    """Picks sizes, options, and arrays made of earlier values, the same in each trace."""

    def __init__(self, seed, values, params, keys):
        self.rng, self.values, self.params, self.keys = (
            np.random.default_rng(seed),
            values,
            params,
            keys,
        )

    def __call__(self, shape=None, dtype=jnp.float32):
        shape = self.shape() if shape is None else shape
        x, size = self.pick(*self.values).ravel(), math.prod(shape)
        return jnp.concatenate([x] * (size // len(x) + 1))[:size].reshape(shape).astype(dtype)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, ndim=None):
        ndim = self.pick(0, 1, 1, 2, 3) if ndim is None else ndim
        return tuple(self.pick(1, 2, 3, 4) for _ in range(ndim))

    def index(self, shape=()):
        return self(shape, jnp.int32) * self.pick(1, 1, 3)  # Some are negative, some too large.

    def key(self):
        return self.pick(*self.keys)

    def pair(self, dtypes):
        """Return two arrays that broadcast."""
        shape, dtype = self.shape(), self.pick(*dtypes)
        other = tuple(self.pick(1, size) for size in shape)[self.pick(0, 0, 1, 3) :]
        return self(shape, dtype), self(other, dtype)

    def along_axis(self, fn, dtypes=NUMBERS, has_nan=False):
        x = self(self.shape(self.pick(1, 2, 3)), self.pick(*dtypes))
        x = jnp.where(x == 2, jnp.nan, jnp.where(x == -3, -jnp.inf, x)) if has_nan else x
        return fn(x, axis=self.pick(*range(x.ndim)))


@jax.custom_jvp
def doubled(x):
    return 2 * x


doubled.defjvp(lambda primals, tangents: (doubled(*primals), 3 * tangents[0]))


@jax.custom_vjp
def shifted(x):
    return x + 1


shifted.defvjp(lambda x: (x + 1, None), lambda _, g: (5 * g,))


def dense(d, dtypes):
    n, dtype = d.pick(1, 3, 7), d.pick(*dtypes)
    return jnp.tensordot(d((n,), dtype), d((n, *d.shape(d.pick(0, 1, 2))), dtype), 1)


def long_narrow_dense(d):
    dtype = d.pick(jnp.bfloat16, jnp.float16)
    return (d((40,), dtype) ** 2 + 13) @ (d((40, 2), dtype) + 10)


def scan(d):
    w, reverse, unroll = d((3, 3)), d.pick(False, True), d.pick(1, 2)

    def step(carry, x):
        return ((carry[0] @ w + x) % 5, carry[1] + 1), carry[0].max() * carry[1]

    start = d.pick(d((3,)), jnp.zeros(3)), d.pick(d(()), 0.0)
    (last, _), ys = lax.scan(step, start, d((3, 3)), reverse=reverse, unroll=unroll)
    return last + ys


def scan_of_keys(d):
    def step(key, _):
        key, other = jax.random.split(key)
        return key, jax.random.bits(other, dtype=jnp.uint8)

    return lax.scan(step, d.key(), length=2)[1]


def while_loop(d, loop=lax.while_loop):
    limit, w = d(()), d((2, 2))
    return loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1] @ w % 5), (d(()), d((2,))))[1]


def switch(d):
    w = d((3, 3))
    return lax.switch(d.index(), [jnp.negative, lambda x: x @ w, lambda x: x + x.sum()], d((3,)))


def contraction(d):
    spec, dtype = (
        d.pick("ij,jk->ik", "ij,j->i", "bij,bj->bi", "i,j->ij", "ijk,kj->i"),
        d.pick(*NUMBERS),
    )
    sizes = dict(zip("bijk", d.shape(4), strict=True))
    shapes = [tuple(sizes[axis] for axis in side) for side in spec.split("->")[0].split(",")]
    return jnp.einsum(spec, *(d(shape, dtype) for shape in shapes))


def recurrent(d, loop):
    def step(x):
        return (d.params["matrix"] @ (x @ d.params["matrix"] + d.params["bias"])) % 5

    def play(x, n):
        return loop(lambda c: c[0] < n, lambda c: (c[0] + 1, step(c[1])), (0, x))[1]

    last = lax.scan(lambda x, _: (step(x), None), d((6,)), length=2)[0]
    return jax.vmap(play, (None, 0))(last, d.index((2,)))


def operations(loop):
    """Return those that suit lanes, others, and those on the matrices, with `loop` inside some."""
    small = {
        "arithmetic": lambda d: d.pick(jnp.add, jnp.subtract, jnp.multiply)(*d.pair(NUMBERS)),
        "extremes": lambda d: d.pick(jnp.maximum, jnp.minimum)(*d.pair([*NUMBERS, bool])),
        "division": lambda d: d.pick(jnp.floor_divide, jnp.remainder)(*d.pair(INTEGERS)),
        "comparison": lambda d: d.pick(jnp.less, jnp.equal, jnp.greater_equal)(*d.pair(NUMBERS)),
        "logic": lambda d: ~d.pick(jnp.bitwise_and, jnp.bitwise_xor)(*d.pair([*INTEGERS, bool])),
        "shift": lambda d: d.pick(lax.shift_left, lax.shift_right_logical)(
            d.index((3,)), d.index((3,))
        ),
        "rounding": lambda d: d.pick(jnp.floor, jnp.ceil, jnp.round, jnp.sign)(d() / 2),
        "clamp": lambda d: lax.clamp(d(()), d(), d(()) + 3) ** 3,
        "select": lambda d: lax.select_n(d.index() % 3, d((2,)), d((2,)), jnp.ones(2)),
        "bitcast": lambda d: lax.bitcast_convert_type(d.index((2,)), d.pick(jnp.uint8, jnp.uint32)),
        "sum": lambda d: d.along_axis(jnp.sum, [*NUMBERS, bool]) + d().sum(),
        "max": lambda d: d.along_axis(d.pick(jnp.max, jnp.min), FLOATS, has_nan=True),
        "any": lambda d: d.along_axis(d.pick(jnp.any, jnp.all, jnp.max), [bool]),
        "argmax": lambda d: d.along_axis(jnp.argmax, [*NUMBERS, bool]),
        "argmax of nan": lambda d: d.along_axis(jnp.argmax, FLOATS, has_nan=True),
        "transpose": lambda d: d(d.shape(3)).transpose(d.rng.permutation(3)),
        "reshape": lambda d: lax.reshape(d((2, 3, 2)), (4, 3), tuple(d.rng.permutation(3))),
        "stack": lambda d: jnp.stack(jnp.unstack(d((2, 3)), axis=d.pick(0, 1)), d.pick(0, 1)),
        "split": lambda d: jnp.concatenate(jnp.split(d((2, 4)), [1], axis=1)[::-1], axis=1),
        "pad": lambda d: lax.pad(jnp.flip(d((3, 2)), 0), d(()), [(1, -1, 1), (0, 2, 0)])[::2],
        "empty": lambda d: jnp.concatenate([d((0,)), d((2,))]),
        "gather": lambda d: d((4, 2)).at[d.index(d.shape())].get(mode=d.pick("clip", "fill")),
        "dynamic slice": lambda d: lax.dynamic_slice(d((4, 3)), (d.index(), d.index()), (2, 2)),
        "one hot": lambda d: jax.nn.one_hot(d.index(d.shape()), 3),
        "dense": lambda d: dense(d, NUMBERS),
        "dense of booleans": lambda d: dense(d, [bool]),
        "long narrow dense": long_narrow_dense,
        "widening dense": lambda d: jnp.dot(
            d((4,), jnp.int8) * 40, d((4, 2), jnp.int8), preferred_element_type=jnp.int32
        ),
        "complex": lambda d: (d((2,), jnp.complex64) * 1j) @ d((2, 2), jnp.complex64),
        "cond": lambda d: lax.cond(d(()) > 0, jnp.square, jnp.abs, d()),
        "switch": switch,
        "scan": scan,
        "scan of keys": scan_of_keys,
        "while": while_loop,
        "custom jvp": lambda d: jax.grad(lambda x: (doubled(x) * jax.nn.relu(x)).sum())(d()),
        "custom vjp": lambda d: jax.checkpoint(shifted)(d()),
        "jit": lambda d: jax.jit(lambda x, y: (x * 2 + np.float32([1, 2])) * y)(d((2,)), d(())),
        "randint": lambda d: jax.random.randint(d.key(), d.shape(), -3, 4),
        "bernoulli": lambda d: jax.random.bernoulli(
            jax.random.fold_in(d.key(), d.index()), 0.5, (3,)
        ),
        "~normal": lambda d: jax.random.normal(d.key(), d.shape()),
        "~angle": lambda d: d.pick(jnp.sin, jnp.cos)(d() * d.pick(0.25, 1024, 2048, 2.0**30)),
        "~narrow angle": lambda d: jnp.sin(d(None, d.pick(*FLOATS)) / 2).astype(jnp.float16),
        "~smooth": lambda d: d.pick(jnp.tanh, jnp.exp, jnp.log1p, jnp.sqrt, jax.nn.gelu)(d()),
        "~ratio": lambda d: d.pick(jnp.divide, jnp.arctan2, jnp.power)(*d.pair([jnp.float32])),
        "~softmax": lambda d: d.along_axis(jax.nn.softmax, [jnp.float32]),
    }
    others = {
        "cumsum": lambda d: d.along_axis(d.pick(jnp.cumsum, lax.cummax)),
        "sort": lambda d: d.along_axis(d.pick(jnp.sort, jnp.argsort, jnp.argmin, jnp.prod)),
        "top k": lambda d: lax.top_k(d((2, 4)), 2)[1],
        "scatter": lambda d: d((4, 2)).at[d.index((3,))].add(d((3, 2))),
        "update slice": lambda d: lax.dynamic_update_slice(d((4,)), d((2,)), (d.index(),)),
        "long sum": lambda d: d((70,)).sum() + d((70,)) @ d((70, 2)),
        "empty sum": lambda d: d((0, 2)).sum(axis=0) + d((0,)) @ d((0, 2)),
        "contraction": contraction,
        "convolution": lambda d: jnp.convolve(d((5,)), d((2,))),
        "window": lambda d: lax.reduce_window(d((4,)), -jnp.inf, lax.max, (2,), (1,), "VALID"),
        "inner loop": lambda d: while_loop(d, loop),
        "~solve": lambda d: jnp.linalg.solve(d((2, 3, 3)) + 12 * jnp.eye(3), d((2, 3, 1))),
    }
    on_matrices = {
        "layer": lambda d: d((*d.shape(), 6), d.pick(*FLOATS)) @ d.params["matrix"],
        "from the left": lambda d: d.params["matrix"] @ d(d.pick((5,), (5, 2), (2, 5, 3))),
        "transposed": lambda d: d((2, 5)) @ d.params["matrix"].T + d.params["matrix"][0, 0],
        "with itself": lambda d: d.params["matrix"].T @ d.params["matrix"],
        "into heads": lambda d: jnp.einsum(
            d.pick("ai,ijk->ajk", "ia,ijk->kaj"), d((6, 6)), d.params["heads"]
        ),
        "from heads": lambda d: jnp.einsum("ijk,kaj->ia", d.params["heads"], d((3, 4, 2))),
        "one head": lambda d: jnp.einsum(
            d.pick("ijk,aj->aik", "ijk,ij->ik"), d.params["heads"], d((6, 2))
        ),
        "rows": lambda d: (
            d.params["matrix"].at[d.index(d.shape())].get(mode=d.pick("clip", "fill"))
        ),
        "columns": lambda d: d.params["matrix"][:, d.index((2,))],
        "narrowed": lambda d: d((6,), jnp.bfloat16) @ d.params["matrix"].astype(jnp.bfloat16),
        "in a branch": lambda d: lax.cond(d(()) > 0, jnp.abs, jnp.negative, d.params["matrix"]),
        "recurrent": lambda d: recurrent(d, loop),
    }
    return {"small": small, "others": others, "on matrices": on_matrices}


def deal(kind, seed, hands):
    """Return names of operations. Any `hands` seeds from a multiple of that hold each name once."""
    names = np.random.default_rng(seed // hands).permutation(list(operations(None)[kind]))
    return names[seed % hands :: hands].tolist()


def whole_numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape)


def make_step(seed, names, loop=lax.while_loop):
    """Return `step(params, start, seed_key, state, key)`: the next state, and each result."""
    table = {name: fn for group in operations(loop).values() for name, fn in group.items()}

    def step(params, start, episode_key, state, key):
        values = [state, state, params["bias"], start, jnp.asarray(whole_numbers(seed, 7))]
        draw, results = Draw(seed, values, params, [key, key, episode_key]), {}
        for name in names:
            results[name] = y = table[name](draw)
            if not name.startswith("~") and y.dtype != jnp.complex64:
                y = jnp.where(jnp.abs(y.astype(jnp.float32)) < 1e4, y, 1)
                values.append(y.astype(jnp.int32) % 7 - 3)
        return (state + sum(draw((5,), jnp.int32) for _ in range(3)) + 1) % 7 - 3, results

    return step


def make_episode(seed, names, loop):
    """Return `play(params, start, key)`, which takes from 0 to 45 steps, by `loop`."""
    step = make_step(seed, names, loop)

    def play(params, start, episode_key):
        def advance(carry):
            steps, state, key, _ = carry
            key, now = jax.random.split(key)
            state, results = step(params, start, episode_key, state, now)
            return steps + 1, state, key, results

        def is_running(carry):
            return (carry[0] < 5 * start[0] ** 2) & (carry[1].sum() != 9)

        first = 0, start, episode_key
        results = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, (*first, None))[3])
        steps, state, key, results = loop(is_running, advance, (*first, results))
        return {"steps": steps, "state": state, "key": jax.random.key_data(key)} | results

    return play
