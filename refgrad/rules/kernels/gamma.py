"""Slopes of the gamma function's relatives."""

import jax.numpy as jnp
from jax import Array

from refgrad.ops.formulas.gamma import asymptotics, boost, digamma_gap, reflected
from refgrad.ops.formulas.half_turns import fraction, pi_cot_pi, sin_pi_over_pi
from refgrad.ops.formulas.polynomials import horner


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
    return (digamma_gap(start, end, scale * distance) + scale * reflections) / scale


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
