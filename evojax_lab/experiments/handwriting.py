"""MNIST from few images: more of them by distortion, and fewer weights to evolve.

An evolution strategy's gradient gets noisier with every weight. So two fixed steps, which use no
labels, bring an image down to a few dozen numbers, and only the layers after them evolve.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates

import evojax_lab as el
from evojax_lab.core import random

_COMPONENTS = 40
_DISTORTION = 1.2  # pixels


class Reader(nn.Module):
    """Sets a digit upright, takes its principal components, and classifies those."""

    @nn.compact
    def __call__(self, image: Array) -> Array:
        components = nn.Dense(_COMPONENTS, name="components")(upright(image).ravel())
        return el.MLP((128,), activation="relu", out_features=10)(components)


def reader(images: np.ndarray) -> nn.Module:
    """Return a `Reader` whose first layer is frozen at the whitened components of `images`."""
    rows = np.asarray(jax.jit(jax.vmap(upright))(images)).reshape(len(images), -1)
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    kernel = (axes[:, -_COMPONENTS:] / np.sqrt(variances[-_COMPONENTS:])).astype(np.float32)
    kernel *= np.sign(kernel.sum(axis=0))  # LAPACK may give either sign.
    weights = jax.jit(Reader().init)(jax.random.key(0), images[0])["params"]
    weights["components"] = {"kernel": kernel, "bias": -rows.mean(axis=0) @ kernel}
    return el.from_linen(Reader(), weights, trainable=lambda path: "components" not in path)


def upright(image: Array) -> Array:
    """Centre the ink, and shear it until it does not lean (LeCun et al. 1998)."""
    grid = jnp.indices(image.shape, image.dtype)
    ink = image / jnp.maximum(image.sum(), 1e-6)
    centre = (grid * ink).sum(axis=(1, 2), keepdims=True)
    down, right = grid - centre
    lean = (down * right * ink).sum() / jnp.maximum((down * down * ink).sum(), 1e-6)
    rows, columns = grid - grid.mean(axis=(1, 2), keepdims=True)
    return map_coordinates(image, [centre[0] + rows, centre[1] + columns + lean * rows], order=1)


def distorted(images: np.ndarray, copies: int) -> np.ndarray:
    """Return so many copies of each image, each bent by a smooth field (Simard et al. 2003)."""

    def bent(image: Array, knots: Array) -> Array:
        field = jax.image.resize(knots, (2, *image.shape), "cubic")
        return map_coordinates(image, list(jnp.indices(image.shape) + field), order=1)

    knots = _DISTORTION * random.normal(jax.random.key(0), (copies, len(images), 2, 4, 4))
    bend = jax.jit(jax.vmap(bent))
    return np.concatenate([bend(images, own) for own in knots])
