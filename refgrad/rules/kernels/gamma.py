"""`digamma`, `betaln` and their slopes, by recurrence up to where asymptotic series converge."""

import math

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core.dtypes import needs_x64
from refgrad.rules.numerics.half_turns import fraction, pi_cot_pi, sin_pi_over_pi
from refgrad.rules.numerics.polynomials import divided_difference, horner

# `scripts/constants.py` makes these three.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
ROOT = 1.4616321325302124  # the float32 nearest to digamma's positive zero
DIGAMMA_AT_ROOT = -1.203605254910667e-08

STIRLING_FROM = 10  # from here on, eight terms of the series are exact in float64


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
    """`boost` where both numbers are so small that their sum could underflow, and elsewhere 1.

    There the beta function is `1 / a + 1 / b`, so scaling both only shifts its logarithm.
    """
    return jnp.where(jnp.abs(a) + jnp.abs(b) < boost(a) ** -2, boost(a), jnp.ones_like(a))


def betaln(a: Array, b: Array) -> Array:
    """Log-gammas of large arguments are expanded, and their leading terms cancelled by hand."""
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


def trigamma(x: Array) -> Array:
    """`1 / x**2 + trigamma(1 + x)`, or below 0, `(pi / sin(pi * x))**2 - trigamma(1 - x)`."""
    negative = x < 0
    size = jnp.where(negative, -x, x)
    shift, series = asymptotics(x)
    u = 1 / (size + (shift + 0.5))
    correction = u * horner([-2 * k * coefficient for k, coefficient in enumerate(series)], u * u)
    recurrence = sum(jnp.square(1 / (size + k)) for k in range(shift, 0, -1))
    rest = correction + recurrence + u
    pole = 1 / jnp.where(negative, sin_pi_over_pi(x), x)
    return pole * pole + jnp.where(negative, -rest, rest)


def digamma_rise(x: Array, step: Array) -> Array:
    """`digamma(x + step) - digamma(x)`, however small the step, and on either side of 0."""
    start, end = reflected(x), reflected(x + step)
    starts_below, ends_below = x < 0, x + step < 0
    distance = jnp.where(starts_below, -step, step)
    distance = jnp.where(starts_below == ends_below, distance, end - start)
    # The rise is linear in a minute step, so that is scaled up until no term can underflow.
    scale = jnp.where(jnp.abs(step) * boost(x) ** 2 < jnp.abs(x), boost(x), jnp.ones_like(x))
    reflections = _reflections(x, step, starts_below, ends_below)
    rise = (digamma_gap(start, end, scale * distance) + scale * reflections) / scale
    return jnp.where((step == jnp.inf) & (x > 0) & (x < step), step, rise)


def _reflections(x: Array, step: Array, starts_below: Array, ends_below: Array) -> Array:
    """`pi * cot(pi * x)` at a start below 0, less the same at an end below 0."""
    turn = fraction(step)
    first = jnp.where(starts_below, fraction(x), 0.5)
    last = jnp.where(ends_below, fraction(x) + turn, 0.5)
    one = pi_cot_pi(jnp.where(starts_below, first, -last))
    # The difference of two is a quotient of sines. The `where` keeps XLA from merging the divisors.
    ratio = jnp.where(starts_below & ends_below, sin_pi_over_pi(turn) / sin_pi_over_pi(first), 0)
    both = ratio / sin_pi_over_pi(last)
    return jnp.where(starts_below == ends_below, both, one)
