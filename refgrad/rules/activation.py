"""Rules of the activation functions."""

import jax.numpy as jnp

from refgrad.core import Array, rule, sum_to
from refgrad.ops import activation as ops
from refgrad.ops.formulas import sigmoids
from refgrad.rules.kernels import dropout as dropping
from refgrad.rules.kernels import gated_activations as gates
from refgrad.rules.kernels.celu import celu_alpha_slope
from refgrad.rules.numerics.kernel_types import as_specified
from refgrad.rules.numerics.piecewise import hinged, passed
from refgrad.rules.numerics.poles import nan_where

Pair = tuple[Array, Array]

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805


@rule(ops.relu)
def relu(g: Array, result: Array) -> Array:
    """From the result, which the next layer keeps anyway."""
    return passed(g, result == 0, result)


@rule(ops.sigmoid)
def sigmoid(g: Array, x: Array) -> Array:
    """From `x`: `y * (1 - y)` loses every digit in the right tail."""
    e = sigmoids.decay(x)
    return g * (e / jnp.square(1 + e))


@rule(ops.silu, forward=lambda x: as_specified(gates.gated, ops.silu, x))
def silu(g: Array, x: Array) -> Array:
    return g * gates.silu_slope(x)


@rule(ops.relu6)
def relu6(g: Array, result: Array) -> Array:
    return passed(g, (result == 0) | (result == 6), result)


@rule(ops.leaky_relu)
def leaky_relu(g: Array, x: Array, negative_slope: Array) -> Pair:
    return _leaky(g, x, negative_slope)


@rule(ops.prelu)
def prelu(g: Array, x: Array, alpha: Array, axis: int) -> Pair:
    others = [i for i in range(x.ndim) if i != axis % x.ndim]
    slopes = jnp.expand_dims(alpha, others) if alpha.ndim else alpha
    by_x, by_slopes = _leaky(g, x, slopes)
    return by_x, sum_to(by_slopes, slopes.shape).reshape(alpha.shape)


@rule(ops.elu)
def elu(g: Array, x: Array, alpha: Array) -> Pair:
    return g * _elu_slope(x, alpha, 1), g * jnp.expm1(_left_of_zero(x))


@rule(ops.celu)
def celu(g: Array, x: Array, alpha: Array) -> Pair:
    u = _left_of_zero(x) / alpha
    return g * jnp.exp(u), g * celu_alpha_slope(u)


@rule(ops.selu)
def selu(g: Array, x: Array) -> Array:
    return g * _elu_slope(x, SELU_SCALE * SELU_ALPHA, SELU_SCALE)


def _gelu_kernel(x: Array, approximate: bool) -> tuple[Array, None]:
    kernel = gates.tanh_gelu if approximate else gates.exact_gelu
    return as_specified(kernel, ops.gelu, x, approximate=approximate)


@rule(ops.gelu, forward=_gelu_kernel)
def gelu(g: Array, x: Array, approximate: bool) -> Array:
    return g * (gates.tanh_gelu_slope(x) if approximate else gates.exact_gelu_slope(x))


@rule(ops.mish, forward=lambda x: as_specified(gates.mish, ops.mish, x))
def mish(g: Array, x: Array) -> Array:
    return g * gates.mish_slope(x)


@rule(ops.log_sigmoid)
def log_sigmoid(g: Array, x: Array) -> Array:
    return g * sigmoids.sigmoid(-x)


@rule(ops.softplus)
def softplus(g: Array, x: Array) -> Array:
    return g * sigmoids.sigmoid(x)


@rule(ops.soft_sign)
def soft_sign(g: Array, x: Array) -> Array:
    shrink = 1 / (1 + jnp.abs(x))
    if jnp.iscomplexobj(x):
        return (g - (g * x * shrink).real * jnp.sign(x).conj()) * shrink
    return g * shrink * shrink


@rule(ops.hard_tanh)
def hard_tanh(g: Array, result: Array) -> Array:
    return passed(g, jnp.abs(result) == 1, result)


@rule(ops.hard_sigmoid)
def hard_sigmoid(g: Array, x: Array) -> Array:
    return passed(g / 6, jnp.abs(x) >= 3, x)


@rule(ops.hard_silu)
def hard_silu(g: Array, x: Array) -> Array:
    return passed(g * jnp.where(jnp.abs(x) < 3, (x + 1.5) / 3, 1), x <= -3, x)


def _glu_kernel(x: Array, axis: int) -> tuple[Array, None]:
    return as_specified(
        lambda x: gates.times_sigmoid(*jnp.split(x, 2, axis)), ops.glu, x, axis=axis
    )


@rule(ops.glu, forward=_glu_kernel)
def glu(g: Array, x: Array, axis: int) -> Array:
    value, gate = jnp.split(x, 2, axis)
    by_gate = g * gates.sigmoid_slope(gate, value)
    return jnp.concatenate([gates.times_sigmoid(g, gate), by_gate], axis)


def _swiglu_kernel(gate: Array, value: Array) -> tuple[Array, None]:
    return gates.gated(gate, factor=value), None


@rule(ops.swiglu, forward=_swiglu_kernel)
def swiglu(g: Array, gate: Array, value: Array) -> Pair:
    return g * gates.silu_slope(gate, value), gates.gated(gate, factor=g)


@rule(ops.dropout, forward=dropping.forward)
def dropout(g: Array, saved: Array, rate: float) -> Array:
    return dropping.rescaled(g, saved, rate)


def _left_of_zero(x: Array) -> Array:
    return jnp.where(x > 0, 0, x)


def _leaky(g: Array, x: Array, slope: Array) -> Pair:
    return nan_where(jnp.isnan(x), g) * hinged(x, slope, 1), g * _left_of_zero(x)


def _elu_slope(x: Array, left: Array | float, right: float) -> Array:
    root = jnp.exp(_left_of_zero(x) / 2)  # exp(x) may underflow where its product does not
    return hinged(x, left, right) * root * root
