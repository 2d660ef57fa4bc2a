"""Means and variances that survive a large mean, and squares that overflow or underflow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from refgrad.core import BoolArray
from refgrad.ops.arguments.axes import Axes
from refgrad.ops.formulas.exponentials import masked, nonzero
from refgrad.rules.numerics.fallbacks import repaired
from refgrad.rules.numerics.scaling import log_magnitude, moderate, power_of_two
from refgrad.rules.numerics.sums import LARGE, count

CANCELLATION = 4  # the largest mean**2 / variance at which raw sums keep enough digits


@dataclass(frozen=True)
class Sample:
    """Which entries share a statistic: those along `axes` that `where` admits.

    With `group`, that many neighbours on the last axis also share it, and each holds a copy.
    """

    axes: Axes
    where: BoolArray | None = None
    group: int = 1

    def size(self, x: Array) -> Array:
        return count(x, self.axes, self.where) * self.group

    def sum(self, x: Array) -> Array:
        return self.pooled(jnp.sum(x, self.axes, keepdims=True, where=self.where))

    def largest(self, magnitudes: Array) -> Array:
        largest = jnp.max(magnitudes, self.axes, keepdims=True, initial=0, where=self.where)
        return self.pooled(largest, jnp.max)

    def pooled(self, x: Array, reduce: Callable[..., Array] = jnp.sum) -> Array:
        """A statistic of each channel, combined within each group."""
        if self.group <= 1:
            return x
        groups = x.reshape(*x.shape[:-1], x.shape[-1] // self.group, self.group)
        return jnp.repeat(reduce(groups, axis=-1), self.group, axis=-1)


class Moments(NamedTuple):
    """The moments of `x * zoom`, where `zoom` is a power of two that keeps them within range.

    The mean is held as `pivot + offset`, because rounding it would cost digits of the deviations.
    """

    zoom: Array
    pivot: Array
    offset: Array
    squares: Array  # the sum of the squared deviations

    def deviations(self, x: Array) -> Array:
        return x * self.zoom - self.pivot - self.offset

    def mean(self) -> Array:
        return (self.pivot + self.offset) / self.zoom

    def variance(self, divisor: ArrayLike) -> Array:
        unit = 1 / self.zoom
        return (self.squares / divisor * unit) * unit

    def deviation(self, divisor: ArrayLike) -> Array:
        root = jnp.sqrt(nonzero(self.squares) / divisor)
        return jnp.where(self.squares == 0, 0, root) / self.zoom

    def gain(self, divisor: ArrayLike, epsilon: ArrayLike) -> Array:
        """What turns the deviations into `(x - mean) / sqrt(variance + epsilon)`."""
        return lax.rsqrt(self.squares / divisor + (epsilon * self.zoom) * self.zoom)


def moments(x: Array, sample: Sample, *, centered: bool, epsilon: ArrayLike = 0.0) -> Moments:
    """The moments about the mean if `centered`, otherwise about zero.

    `epsilon` is what will be added to the variance, so that smaller variances need no care.
    """
    if x.size < LARGE:
        return _careful(x, sample, centered, epsilon)
    quick, accurate = _quick(x, sample, centered, epsilon)
    found = repaired(accurate, quick, lambda: _careful(x, sample, centered, epsilon))
    # Zeros that XLA can see are never subtracted.
    return found if centered else found._replace(pivot=quick.pivot, offset=quick.offset)


def _quick(x: Array, sample: Sample, centered: bool, epsilon: ArrayLike) -> tuple[Moments, Array]:
    """The moments from raw sums in one pass, and the samples for which they are accurate."""
    size = nonzero(sample.size(x))
    raw = sample.sum(_squared(x))
    mean = sample.sum(x) / size if centered else jnp.zeros_like(raw, x.dtype)
    squares = raw - size * _squared(mean)
    accurate = moderate(jnp.sqrt(raw / size + epsilon)) & (raw <= (1 + CANCELLATION) * squares)
    return Moments(jnp.ones_like(raw), mean, jnp.zeros_like(mean), squares), accurate


def _careful(x: Array, sample: Sample, centered: bool, epsilon: ArrayLike) -> Moments:
    largest = jnp.maximum(sample.largest(jnp.abs(x)), jnp.sqrt(jnp.abs(epsilon)))
    zoom = power_of_two(-jnp.floor(log_magnitude(largest)), x.dtype)
    z = masked(x, sample.where, 0) * zoom

    def mean(z: Array) -> Array:
        return sample.sum(z) / nonzero(sample.size(x))

    pivot = offset = jnp.zeros_like(zoom, x.dtype)
    if centered:
        # The second step lands exactly on the value of a constant sample.
        pivot = mean(z)
        pivot = lax.stop_gradient(pivot + mean(z - pivot))
        offset = mean(z - pivot)
    squares = sample.sum(_squared(z - pivot - offset))
    # A constant sample is not zoomed, or epsilon could underflow beside its variance of zero.
    undo = jnp.where(squares == 0, 1 / zoom, 1)
    return Moments(zoom * undo, pivot * undo, offset * undo, squares * undo * undo)


def _squared(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x
