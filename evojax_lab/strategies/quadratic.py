"""Linear and quadratic models of several outputs, by weighted least squares."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from evojax_lab.core.algebra import dot
from evojax_lab.core.bounds import Bounds
from evojax_lab.core.lapack import unbatched_on_cpu

MAX_FULL_DIM = 50  # A fit's time grows with the sixth power of the dimension.

_FAR = 100.0  # spreads of the data; how far the minimum may lie along an axis that curves up
_NEAR = 2.0  # along one that does not
_STEPS = 8  # of the search for the minimum under limits
_MARGIN = 1e-3  # spreads; how far inside a constraint it stays

_eigh = unbatched_on_cpu(lambda a: tuple(jnp.linalg.eigh(a)))


def sizes(dim: int) -> tuple[int, int, int]:
    """Return the number of terms of the linear model, the diagonal one, and the largest."""
    full = (dim + 1) * (dim + 2) // 2
    return dim + 1, 2 * dim + 1, full if dim <= MAX_FULL_DIM else 2 * dim + 1


class Quadratic(NamedTuple):
    """`offset + unit * terms(u) @ coefficients`, where `x = center + u @ axes`.

    In `u` the data have unit spread, however small and thin their cloud has become.
    """

    center: Array  # [dim]
    axes: Array  # [dim, dim]; a row is zero if the data do not vary along it
    inverse: Array  # [dim, dim], their pseudo-inverse
    coefficients: Array  # [terms, outputs]
    error: Array  # [outputs], the root mean square of the residuals, in units
    offset: Array  # [outputs]
    unit: Array  # [outputs]

    @classmethod
    def zero(cls, dim: int, outputs: int, dtype: np.dtype) -> "Quadratic":
        """Return the model that is 0 everywhere."""
        no_axes = jnp.zeros((dim, dim), dtype)
        coefficients = jnp.zeros((sizes(dim)[2], outputs), dtype)
        zeros = jnp.zeros(outputs, dtype)
        return cls(jnp.zeros(dim, dtype), no_axes, no_axes, coefficients, zeros, zeros, zeros + 1)

    @classmethod
    def fit(cls, x: Array, y: Array, weights: Array, num_terms: Array) -> "Quadratic":
        """Fit `y` `[n, outputs]` around the first row of `x` `[n, dim]`, with one of the `sizes`.

        `weights` `[n]` multiply the residuals.
        """
        info = jnp.finfo(y.dtype)
        dim = x.shape[1]
        center = x[0]
        offset = y[0]
        weights = weights[:, None] / jnp.maximum(jnp.linalg.norm(weights), info.tiny)
        x, y = (jnp.where(weights > 0, a, 0) for a in (x - center, y - offset))
        axes, inverse = _frame(weights * x, is_rotated=num_terms > sizes(dim)[1])
        unit = jnp.maximum(jnp.abs(y).max(axis=0), info.tiny / info.eps)
        terms = _terms(dot(x, inverse))
        terms = jnp.where(jnp.arange(terms.shape[1]) < num_terms, terms, 0)
        a = weights * terms
        b = weights * (y / unit)
        coefficients = _least_squares(a, b)
        error = jnp.linalg.norm(dot(a, coefficients) - b, axis=0)
        return cls(center, axes, inverse, coefficients, error, offset, unit)

    def __call__(self, x: Array) -> Array:
        """Return the outputs `[n, outputs]` at `x` `[n, dim]`; they are finite."""
        terms = _terms(dot(x - self.center, self.inverse))
        return jnp.nan_to_num(self.offset + self.unit * dot(terms, self.coefficients))

    def only(self, output: int) -> "Quadratic":
        """Return the model of one of the outputs."""
        return Quadratic(*self[:3], *(x[..., output, None] for x in self[3:]))

    def minimum(self, box: Bounds | None) -> Array:
        """Return where in the box the first output is least, with all others at most 0.

        Each step linearises the limits, guesses which are active, and solves for those as
        equalities (Hintermüller et al. 2002). The result is a proposal: it may miss them.
        """
        constant, gradient, hessian = self._derivatives()
        dim = len(self.center)
        count = len(constant) - 1
        if box is None and not count:
            u = -dot(_inverse(hessian[0], gradient[0]), gradient[0])
            return self.center + dot(u, self.axes)
        slack = self.error + _MARGIN * jnp.linalg.norm(gradient, axis=1)
        constant += self.offset / self.unit + slack

        def step(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
            u, multipliers = last
            bend = dot(hessian, u)
            # The limits are `normals @ u + levels <= 0`.
            normals = (gradient + bend)[1:]
            levels = (constant - dot(bend, u) / 2)[1:]
            if box is not None:
                normals = jnp.concatenate([normals, -self.axes.T, self.axes.T])
                levels = jnp.concatenate([levels, box[0] - self.center, self.center - box[1]])
            shares = jnp.append(1, jnp.maximum(multipliers[:count], 0))  # in the Lagrangian
            slope = gradient[0] - dot(shares[1:], bend[1:])
            inverse = _inverse(jnp.tensordot(shares, hessian, 1, precision="highest"), slope)
            free = -dot(inverse, slope)
            pushes = dot(normals, inverse)
            is_active = (multipliers > 0) | ((multipliers == 0) & (dot(normals, u) + levels > 0))
            excess = dot(normals, free) + levels
            multipliers = _solve_among(is_active, dot(pushes, normals.T), excess)
            return free - dot(multipliers, pushes), multipliers

        size = count + 2 * dim * (box is not None)
        zeros = jnp.zeros(dim, constant.dtype), jnp.zeros(size, constant.dtype)
        x = self.center + dot(lax.fori_loop(0, _STEPS, step, zeros)[0], self.axes)
        return x if box is None else jnp.clip(x, *box)

    def _derivatives(self) -> tuple[Array, Array, Array]:
        """Return each output's value, gradient and Hessian at `u = 0`, in units."""
        dim = len(self.center)
        each = self.coefficients.T
        half = jnp.zeros((len(each), dim, dim), each.dtype)
        half = half.at[:, *_pairs(dim)].set(each[:, dim + 1 :])
        return each[:, 0], each[:, 1 : dim + 1], half + half.mT


def _pairs(dim: int) -> np.ndarray:
    """Return the two factors `[2, products]` of each term of second order, the squares first."""
    squares = np.diag_indices(dim)
    return np.hstack([squares, np.triu_indices(dim, 1)])[:, : sizes(dim)[2] - dim - 1]


def _terms(u: Array) -> Array:
    i, j = _pairs(u.shape[1])
    return jnp.hstack([jnp.ones_like(u[:, :1]), u, u[:, i] * u[:, j]])


def _frame(x: Array, is_rotated: Array) -> tuple[Array, Array]:
    """Return axes along which the columns of `x` have length 1, and their pseudo-inverse.

    Only a full model is the same in any frame; a diagonal one keeps the parameters' own axes.
    """
    eps = jnp.finfo(x.dtype).eps
    largest = jnp.abs(x).max(axis=0)
    x /= jnp.where(largest > 0, largest, 1)
    gram = dot(x.T, x)
    variances = jnp.diag(gram)
    vectors = jnp.eye(len(gram), dtype=x.dtype)
    if len(gram) <= MAX_FULL_DIM:
        rotated = _eigh(gram)
        variances = jnp.where(is_rotated, rotated[0], variances)
        vectors = jnp.where(is_rotated, rotated[1], vectors)
    varies = variances > 16 * eps * variances.max()
    spread = jnp.sqrt(jnp.where(varies, variances, 1))
    vectors *= varies
    return (vectors * spread).T * largest, vectors / spread / jnp.where(largest, largest, 1)[
        :, None
    ]


@unbatched_on_cpu
def _least_squares(a: Array, b: Array) -> Array:
    """Solve by QR. A slight ridge sets what the data leave open to zero."""
    size = a.shape[1]
    ridge = jnp.finfo(a.dtype).eps ** 0.5 * jnp.eye(size, size + b.shape[1], dtype=a.dtype)
    r = jnp.linalg.qr(jnp.vstack([jnp.hstack([a, b]), ridge]), mode="r")
    return solve_triangular(r[:size, :size], r[:size, size:])


def _inverse(hessian: Array, gradient: Array) -> Array:
    """Invert a Hessian, curved up enough that Newton's step descends and stays within reach."""
    curvatures, vectors = _eigh(hessian)
    least = jnp.abs(dot(gradient, vectors)) / jnp.where(curvatures > 0, _FAR, _NEAR)
    curvatures = jnp.maximum(jnp.abs(curvatures), least)
    floor = jnp.finfo(hessian.dtype).eps ** 0.75 * curvatures.max()
    return dot(vectors / jnp.maximum(curvatures, jnp.where(floor > 0, floor, 1)), vectors.T)


@unbatched_on_cpu
def _solve_among(is_active: Array, matrix: Array, vector: Array) -> Array:
    """Solve the active equations of a positive semi-definite system; other unknowns are zero."""
    diagonal = jnp.diag(matrix)
    scale = jnp.where(is_active & (diagonal > 0), lax.rsqrt(diagonal), 0)
    ridge = jnp.finfo(matrix.dtype).eps ** 0.75 * jnp.eye(len(matrix), dtype=matrix.dtype)
    scaled = scale[:, None] * matrix * scale + ridge
    return scale * jnp.linalg.solve(scaled, jnp.where(is_active, scale * vector, 0))
