"""The gamma function's relatives, by recurrence up to where their asymptotic series converge."""

import math

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core.dtypes import needs_x64
from refgrad.ops.formulas.half_turns import fraction, pi_cot_pi
from refgrad.ops.formulas.polynomials import divided_difference, horner

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
STIRLING_FROM = 10
ROOT = 1.4616321325302124  # the float32 nearest to digamma's positive zero
DIGAMMA_AT_ROOT = -1.203605254910667e-08


def asymptotics(x: Array) -> tuple[int, list[float]]:
    """A shift `n` and coefficients `c` that are enough for the dtype of `x`.

    With `z = x + n - 1/2`, `digamma(x + n) = log(z) + sum(c[k] / z**(2 * k))`.
    """
    shift, terms = (10, 8) if needs_x64(x.dtype) else (4, 5)
    numbered = enumerate(BERNOULLI[:terms], 1)
    return shift, [0.0, *((1 - 2 / 4**k) * b / (2 * k) for k, b in numbered)]


def digamma_gap(start: Array, end: Array, step: Array) -> Array:
    """`digamma(end) - digamma(start)` for positive ends `step` apart, without cancellation."""
    shift, series = asymptotics(end)
    near, far = start + (shift - 0.5), end + (shift - 0.5)
    u, v = 1 / near, 1 / far
    correction = -(step / far) * u * (u + v) * divided_difference(series, u * u, v * v)
    recurrence = sum(step / (end + k) * (1 / (start + k)) for k in reversed(range(1, shift)))
    falling = step < 0
    logarithm = jnp.log1p(jnp.where(falling, -step, step) / jnp.where(falling, far, near))
    rest = correction + recurrence + jnp.where(falling, -logarithm, logarithm)
    return rest + step / end * (1 / start)  # XLA would multiply two divisors, which may underflow


def reflected(x: Array) -> Array:
    return jnp.where(x < 0, 1 - x, x)


def digamma(x: Array) -> Array:
    positive = reflected(x)
    value = digamma_gap(jnp.full_like(x, ROOT), positive, positive - ROOT) + DIGAMMA_AT_ROOT
    reflection = jnp.where(fraction(x) == 0, jnp.nan, pi_cot_pi(jnp.where(x < 0, x, 0.5)))
    value = jnp.where(x < 0, value - reflection, value)
    return jnp.where(x == jnp.inf, x, value)


def boost(x: Array) -> float:
    """A power of 2 that lifts a number clear of underflow, yet leaves `1 / boost**2` negligible."""
    return 2.0 ** (-jnp.finfo(x.dtype).minexp // 4)


def lift(a: Array, b: Array) -> Array:
    """A factor for two minute numbers, whose sum could underflow, and 1 for others.

    Their beta function is `1 / a + 1 / b`, which the factor merely divides.
    """
    return jnp.where(jnp.abs(a) + jnp.abs(b) < boost(a) ** -2, boost(a), jnp.ones_like(a))


def betaln(a: Array, b: Array) -> Array:
    """Log-gammas of large arguments are expanded, so that their leading terms cancel on paper."""
    factor = lift(a, b)
    a, b = a * factor, b * factor
    low, high = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    both_large = low >= STIRLING_FROM
    one_large = (high >= STIRLING_FROM) & (low + high >= STIRLING_FROM)

    small = jnp.where(both_large, 1, low)
    moderate = jnp.where(one_large, 1, high)
    direct = lax.lgamma(moderate) - lax.lgamma(jnp.where(one_large, 1, low + high))

    x, y = jnp.where(one_large, low, 0), jnp.where(one_large, high, STIRLING_FROM)
    log_growth = jnp.log1p(x / y)  # log((x + y) / y)
    shared = _stirling(y) - _stirling(x + y) - (y - 0.5) * log_growth
    log_total = jnp.log(y) + log_growth
    expanded_one = shared + x * (1 - log_total)

    x = jnp.where(both_large, x, STIRLING_FROM)
    own = _stirling(x) - (x - 0.5) * jnp.log1p(y / x) + (math.log(2 * math.pi) - log_total) / 2
    rest = lax.lgamma(small) + jnp.where(one_large, expanded_one, direct)
    value = jnp.where(both_large, shared + own, rest)
    value = jnp.where(factor > 1, value + math.log(boost(a)), value)
    return jnp.where((high == jnp.inf) & (low > 0), -jnp.inf, value)


def _stirling(x: Array) -> Array:
    """What `(x - 1/2) * log(x) - x + log(2 * pi) / 2` lacks of `gammaln(x)`."""
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    u = 1 / x
    return u * horner(series, u * u)
