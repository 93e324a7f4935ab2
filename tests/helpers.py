"""Problems and checks that many tests share. Equal shapes let tests share compiled programs too."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import evojax_lab as el
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Entry
from evojax_lab.engine.evolve import default_arguments
from evojax_lab.engine.runs import loop

DIM = 10
KEY = jax.random.key(0)


class Landscape(el.Problem):
    """`bowl |x - 1|^2 + slope sum(x)`, which is `bad` where `x[0] > bad_above`.

    The numbers are arrays, so that all landscapes of one direction run the same program.
    """

    stochastic = False

    def __init__(self, bowl=1.0, slope=0.0, bad=np.nan, bad_above=np.inf, direction="minimize"):
        self.direction = direction
        self.numbers = jax.device_put(np.float32([bowl, slope, bad, bad_above]))

    def init(self, key):
        return jnp.zeros(DIM)

    def score(self, key, params, stats):
        bowl, slope, bad, bad_above = self.numbers
        value = bowl * jnp.sum((params - 1) ** 2) + slope * jnp.sum(params)
        return el.Evaluation(jnp.where(params[0] > bad_above, bad, value), behavior=params[:2])


class Memory(nn.Module):
    """A user's recurrent policy."""

    out_features: int | None = None

    @nn.compact
    def __call__(self, carry, x):
        carry = jnp.tanh(nn.Dense(3)(jnp.concatenate([carry, x])))
        return carry, nn.Dense(self.out_features)(carry)

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros(3)


def arguments(**changes):
    return Arguments(**default_arguments() | {"generations": 1} | changes)


def new_run(strategy, problem, **changes):
    """Return the engine's driver, and its record before the first generation."""
    driver = loop.new_driver([Entry(strategy, 0, {})], problem, arguments(**changes))
    return driver, driver.start()


def sphere(x):
    return sum(jnp.sum((leaf.astype(jnp.float32) - 1) ** 2) for leaf in jax.tree.leaves(x))


def numbers(tree):
    """Return the leaves of a pytree in NumPy, keys included."""
    return [
        np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)
        for x in jax.tree.leaves(tree)
    ]


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in numbers(tree))


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(numbers(a), numbers(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def random_params(init, *args):
    """Return params of the shapes that `init` gives, with no leaf zero and no two alike."""
    leaves, treedef = jax.tree.flatten(jax.eval_shape(init, KEY, *args))
    return treedef.unflatten([0.5 * gaussian(*x.shape, seed=i + 1) for i, x in enumerate(leaves)])


def dense(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
