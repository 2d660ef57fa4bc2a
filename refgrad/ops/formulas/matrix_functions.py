"""Functions of matrices from products and inverses alone, which autodiff can follow anywhere.

JAX's own go through `schur`, which has no derivative, through `eigh` and `svd`, which have none at
repeated values, or through loops of unknown length. Its `expm` loses digits at some norms.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.matrices import adjoint, identity_like, product

TAYLOR_TERMS = 20  # enough for float64 at norm 1
ROOT_STEPS = 40  # each of the first steps halves a root, and the last few double its digits
LOG_ROOTS = 4  # bring eigenvalues between 1e-16 and 1e16 to between 0.1 and 10
LOG_TERMS = 100  # enough for float64 there
POLAR_STEPS = 100  # each multiplies a small singular value by 1.5, from as little as 1e-16
CHEBYSHEV_NODES = 64
CLOSE = 1e-3  # a relative gap between eigenvalues, below which autodiff of `eigh` loses digits


def exponential(a: Array, most_squarings: int) -> Array:
    """`exp(a / 2**k)` by its series, squared `k` times."""
    k = jnp.maximum(jnp.ceil(jnp.log2(_norm(a))), 0)
    one, x = identity_like(a), a / 2**k
    y = _folded(lambda y, n: one + product(x, y) / n, one, np.arange(TAYLOR_TERMS, 0, -1))
    y = _folded(lambda y, n: product(y, jnp.where(n < k, y, one)), y, np.arange(most_squarings))
    return jnp.where(k <= most_squarings, y, jnp.nan)


def square_root(a: Array) -> Array:
    """Denman and Beavers' iteration. It is NaN at an eigenvalue that is zero or negative."""

    def step(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        y, z = pair
        return ((y + jnp.linalg.inv(z)) / 2, (z + jnp.linalg.inv(y)) / 2), None

    size = _norm(a)
    (y, _), _ = lax.scan(step, (a / size, identity_like(a)), length=ROOT_STEPS)
    converged = _norm(product(y, y) - a / size) < jnp.finfo(a.dtype).eps ** 0.5
    return jnp.where(converged, y * jnp.sqrt(size), jnp.nan)


def logarithm(a: Array) -> Array:
    """`2**k * log(b)` for `b = a**(1 / 2**k)`, by the series of `2 * atanh((b - 1) / (b + 1))`."""
    b, one = _folded(lambda b, _: square_root(b), a, np.arange(LOG_ROOTS)), identity_like(a)
    z, odd = jnp.linalg.solve(b + one, b - one), 2 * np.arange(LOG_TERMS)[::-1] + 1
    return 2 ** (LOG_ROOTS + 1) * _folded(lambda y, n: z / n + product(z, z, y), 0 * z, odd)


def unitary_factor(a: Array) -> Array:
    """Newton and Schulz's iteration, which takes each singular value in (0, 1] to 1."""
    start = a / lax.stop_gradient(jnp.linalg.matrix_norm(a, keepdims=True))
    return _folded(
        lambda u, _: (3 * u - product(u, adjoint(u), u)) / 2, start, np.arange(POLAR_STEPS)
    )


def of_eigenvalues(f: Callable[[Array], Array], a: Array) -> Array:
    """`V f(w) V^H`. Where eigenvalues are close it is a polynomial in `a`, if one fits `f`."""

    def by_vectors(a: Array) -> Array:
        w, v = jnp.linalg.eigh(a)
        return product(v * f(w)[..., None, :], adjoint(v))

    def fits() -> Array:
        value = by_vectors(fixed)
        allowed = jnp.finfo(w.dtype).eps ** 0.5 * jnp.maximum(_norm(value), 1)
        return jnp.all(_norm(_by_interpolation(f, fixed, w) - value) <= allowed)

    if not a.size:
        return by_vectors(a)
    w = jnp.linalg.eigvalsh(fixed := lax.stop_gradient(a))
    close = jnp.any(jnp.diff(w) <= CLOSE * abs(w).max(-1, keepdims=True))
    polynomial = lax.cond(close, fits, lambda: jnp.array(False))
    return lax.cond(polynomial, lambda: _by_interpolation(f, a, w), lambda: by_vectors(a))


def _by_interpolation(f: Callable[[Array], Array], a: Array, w: Array) -> Array:
    """The polynomial in `a` that is `f` at Chebyshev's nodes, on an interval around `w`."""
    low, high, least = (x[..., None, None] for x in (w.min(-1), w.max(-1), abs(w).min(-1)))
    middle = (low + high) / 2
    radius = (high - low + jnp.where(least > 0, least, 1)) / 2  # stops short of a pole at zero
    degrees = np.arange(CHEBYSHEV_NODES)
    multiples = np.outer(degrees, 2 * degrees + 1) % (4 * CHEBYSHEV_NODES)
    cosines = jnp.asarray(np.cos(multiples * np.pi / (2 * CHEBYSHEV_NODES)), w.dtype)
    samples = f(middle[..., None] + radius[..., None] * cosines[1])
    weights = jnp.moveaxis(product(samples, cosines.T) * 2 / CHEBYSHEV_NODES, -1, 0)
    one = identity_like(a)
    x = (a - middle * one) / radius

    def next_degree(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        return (pair[1], 2 * product(x, pair[1]) - pair[0]), pair[0]

    _, polynomials = lax.scan(next_degree, (one, x), length=CHEBYSHEV_NODES)
    return (weights * polynomials).sum(0) - weights[0] / 2 * one


def _folded(step: Callable[[Array, Array], Array], start: Array, numbers: np.ndarray) -> Array:
    return lax.scan(lambda y, n: (step(y, n), None), start, jnp.asarray(numbers, start.real.dtype))[
        0
    ]


def _norm(a: Array) -> Array:
    """The 1-norm of each matrix, as a constant."""
    column_sums = abs(lax.stop_gradient(a)).sum(-2, keepdims=True)
    return column_sums.max(-1, keepdims=True, initial=0)
