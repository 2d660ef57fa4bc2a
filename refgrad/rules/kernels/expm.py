"""The matrix exponential, by scaling, a Taylor polynomial and squaring.

It takes products and sums alone, so it runs in any algebra over matrices. An element of one is a
tuple of matrices, of which the first decides the scaling.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.arguments.matrices import check_count, square_matrices
from refgrad.ops.formulas.matrices import identity_like, product

Element = tuple[Array, ...]
Times = Callable[[Element, Element], Element]

EXTRA_SQUARINGS = 4  # JAX's count is for Padé approximants, which reach 2**4 times further
MOST_SAVED = 24  # keeps the fourth power of 2**saved within float32
TERMS = {32: 12, 64: 20}  # by a float's bits: the first term left out is below its rounding


def forward(A: Array, upper_triangular: bool, max_squarings: int) -> tuple[Array, None]:
    check_count("max_squarings", max_squarings)
    A = square_matrices(A)
    return _exponential((jnp.triu(A) if upper_triangular else A,), _times, max_squarings)[0], None


def derivative(a: Array, change: Array, max_squarings: int) -> Array:
    """The coefficient of `e` in `exp(a + e * change)`, where `e**2 = 0`."""
    return _exponential((a, change), _dual_times, max_squarings)[1]


def _times(x: Element, y: Element) -> Element:
    return (product(*x, *y),)


def _dual_times(x: Element, y: Element) -> Element:
    return product(x[0], y[0]), product(x[0], y[1]) + product(x[1], y[0])


def _exponential(x: Element, times: Times, max_squarings: int) -> Element:
    """`exp(x)` under the product `times`, or NaN where it needs too many squarings."""
    halvings = jnp.maximum(jnp.ceil(_log_norm(x)), 0)
    x = _scaled(x, 2.0**-halvings)
    square = times(x, x)
    powers = [x, square, times(square, x), times(square, square)]

    # The norms of the powers bound the series more tightly than the norm itself does, and each
    # squaring that this saves would have doubled the rounding error (Al-Mohy and Higham, 2009).
    growth = jnp.maximum(_log_norm(powers[2]) / 3, _log_norm(powers[3]) / 4)
    saved = jnp.clip(jnp.floor(-growth), 0, jnp.minimum(halvings, MOST_SAVED))
    powers = [_scaled(power, 2.0 ** (k * saved)) for k, power in enumerate(powers, 1)]

    count, limit = halvings - saved, max_squarings + EXTRA_SQUARINGS
    y = _squared(_taylor(powers, times), times, count, limit)
    return _scaled(y, jnp.where(count > limit, jnp.nan, jnp.ones_like(count)))


def _log_norm(x: Element) -> Array:
    column_sums = abs(x[0]).sum(-2, keepdims=True)
    return jnp.log2(column_sums.max(-1, keepdims=True, initial=0))


def _scaled(x: Element, factor: Array) -> Element:
    return tuple(part * factor for part in x)


def _taylor(powers: list[Element], times: Times) -> Element:
    """Horner's scheme in the fourth power, to the degree that the dtype needs at norm 1."""
    *lower, fourth = powers
    terms = TERMS[jnp.finfo(fourth[0].dtype).bits]

    def four_terms(first: int) -> Element:
        c0, c1, c2, c3 = (1 / math.factorial(first + k) for k in range(4))
        value, *rest = (c3 * x3 + c2 * x2 + c1 * x1 for x1, x2, x3 in zip(*lower))
        return (value + c0 * identity_like(value), *rest)

    y = four_terms(terms - 4)
    for first in reversed(range(0, terms - 4, 4)):
        y = jax.tree.map(jnp.add, four_terms(first), times(y, fourth))
    return y


def _squared(y: Element, times: Times, count: Array, limit: int) -> Element:
    def step(y: Element, done: Array) -> tuple[Element, None]:
        def square(y: Element) -> Element:
            return tuple(jnp.where(done < count, new, old) for new, old in zip(times(y, y), y))

        return lax.cond(jnp.any(done < count), square, lambda y: y, y), None

    return lax.scan(step, y, jnp.arange(limit))[0]
