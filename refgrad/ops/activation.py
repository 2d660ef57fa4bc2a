"""Activation functions."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.core import (
    FLOATS,
    INEXACT,
    KEY,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Case,
    Domain,
    KeyArray,
    between,
    case,
    inexact,
    op,
    pointwise,
    values,
)
from refgrad.ops.arguments.ordered import real_only
from refgrad.ops.formulas import sigmoids

WIDE = between(-8, 8)
TAILS = case(values([-30.0, -9.0, 0.0, 9.0, 30.0])).only(*FLOATS)


def _kinks(*points: float) -> Case:
    return case(values(list(points), smooth=False))


def _smooth(label: str = "core", /, **options: bool) -> list[Case]:
    """The cases of a smooth activation that is one of the core benchmarks."""
    _, *rest = pointwise(REALS, **options)
    return [case(REALS("m n"), **options).bench(label, m=4096, n=1024), *rest, TAILS]


def _with_parameter(parameter: Domain) -> list[Case]:
    """The cases of an activation that bends at 0 and has one differentiable parameter."""
    return [
        case(NONZERO("m n"), parameter("n")),
        case(NONZERO("m n")).bench(m=4096, n=1024),
        case(NONZERO(""), parameter("n")),
        case(NONZERO("0 1 n"), parameter("")),
        case(TIES("m n"), parameter("m 1")),
    ]


@op(pointwise(NONZERO, _kinks(0.0, 1.0)), twin=jax.nn.relu, widen=False)
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. The slope at 0 is 0."""
    x = real_only(x)
    return jnp.where(x <= 0, 0, x)


@op(pointwise(REALS, TAILS), dtypes=INEXACT, twin=jax.nn.sigmoid)
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`. The slope keeps its digits in both tails."""
    return sigmoids.sigmoid(inexact(x))


@op(_smooth(), dtypes=INEXACT, twin=jax.nn.silu)
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`, also called swish. It is 0 at `-inf`."""
    return jax.nn.silu(_zero_for_minus_infinity(inexact(x)))


@op(pointwise(WIDE, _kinks(0.0, 6.0)), twin=jax.nn.relu6, widen=False)
def relu6(x: ArrayLike) -> Array:
    """`min(max(x, 0), 6)`. The slope at 0 and at 6 is 0."""
    x = real_only(x)
    return jnp.where(x <= 0, 0, jnp.where(x >= 6, 6.0, x))


@op(_with_parameter(REALS))
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` above 0, and `negative_slope * x` below.

    The slope at 0 is the number between `negative_slope` and 1 that is nearest to 0.
    """
    return jax.nn.leaky_relu(real_only(x), negative_slope)


@op(
    [
        case(NONZERO("m n"), REALS("n")).bench(m=4096, n=1024),
        case(NONZERO("b n n"), REALS("n"), axis=1),
        case(NONZERO("m n"), REALS("")),
        case(NONZERO("n 0"), REALS("1"), axis=-2),
        case(TIES("m n"), REALS("m"), axis=0),
    ]
)
def prelu(x: ArrayLike, alpha: ArrayLike, axis: int = -1) -> Array:
    """`leaky_relu` with a learned slope `alpha`: a scalar, or one for each channel along `axis`.

    The slope at 0 is the number between `alpha` and 1 that is nearest to 0.
    """
    return jax.nn.leaky_relu(real_only(x), _per_channel(jnp.asarray(alpha), jnp.shape(x), axis))


@op(_with_parameter(POSITIVE))
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x) - 1)` below.

    The slope at 0 is the number between `alpha` and 1 that is nearest to 0.
    """
    return jax.nn.elu(real_only(x), alpha)


@op(_with_parameter(POSITIVE))
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below. The slope at 0 is 1."""
    return jax.nn.celu(real_only(x), alpha)


@op(pointwise(NONZERO, _kinks(0.0, -1.0)))
def selu(x: ArrayLike) -> Array:
    """`1.0507 * elu(x, 1.6733)`. The slope at 0 is 1.0507, the smaller of the two sides'."""
    return jax.nn.selu(real_only(x))


@op(
    [
        *_smooth("core: tanh"),
        case(REALS("m n"), approximate=False).bench("core: erf", m=4096, n=1024).only(*FLOATS),
        case(*TAILS.args, approximate=False).only(*FLOATS),
    ],
    dtypes=INEXACT,
    twin=jax.nn.gelu,
)
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the standard normal distribution function of `x`.

    With `approximate`, that function is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.
    Neither form cancels in the left tail, and both are 0 at `-inf`.
    """
    if approximate not in (True, False):
        raise ValueError(f"approximate must be True or False, not {approximate!r}")
    x = _zero_for_minus_infinity(inexact(x))
    if not approximate:
        return jax.nn.gelu(real_only(x), approximate=False)
    x = jnp.asarray(x, x.dtype)  # strongly typed, as in JAX
    return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@op(pointwise(REALS, TAILS), dtypes=INEXACT, twin=jax.nn.mish)
def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`. It is 0 at `-inf`."""
    x = _zero_for_minus_infinity(inexact(jnp.add(x, 0)))  # promotes as `softplus` does
    return x * jnp.tanh(sigmoids.softplus(x))


@op(pointwise(REALS, TAILS), dtypes=INEXACT, twin=jax.nn.log_sigmoid)
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`, which is `-softplus(-x)`."""
    return -sigmoids.softplus(-inexact(x))


@op(pointwise(REALS, TAILS), dtypes=INEXACT, twin=jax.nn.softplus)
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return sigmoids.softplus(inexact(jnp.add(x, 0)))  # promotes as `logaddexp(x, 0)` does


@op(pointwise(NONZERO, _kinks(0.0, 30.0)), dtypes=INEXACT, twin=jax.nn.soft_sign)
def soft_sign(x: ArrayLike) -> Array:
    """`x / (1 + |x|)`. It is ±1 at ±inf."""
    x = jnp.asarray(x)
    if x.dtype == bool:  # whether the result is weakly typed depends on the version of JAX
        return jax.nn.soft_sign(x)
    x = inexact(x)
    return jnp.where(jnp.isinf(x), jnp.sign(x), x / (1 + jnp.abs(x)))


@op(pointwise(REALS, _kinks(-1.0, 1.0)), widen=False)
def hard_tanh(x: ArrayLike) -> Array:
    """`min(max(x, -1), 1)`. The slope at ±1 is 0."""
    return jax.nn.hard_tanh(real_only(x))


@op(pointwise(between(-5, 5), _kinks(-3.0, 3.0)))
def hard_sigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`. The slope at ±3 is 0."""
    return jax.nn.hard_sigmoid(real_only(x))


@op(pointwise(between(-5, 5), _kinks(-3.0, 3.0)), twin=jax.nn.hard_silu)
def hard_silu(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`, also called hard swish. The slope is 0 at -3, and 1 at 3."""
    return jax.nn.hard_silu(_zero_for_minus_infinity(real_only(x)))


@op(
    [
        case(REALS("m 2*n")).bench(m=4096, n=512),
        case(REALS("2*m n"), axis=0),
        case(REALS("b 2 n"), axis=-2),
        case(REALS("n 0")),
    ],
    dtypes=INEXACT,
    twin=jax.nn.glu,
)
def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    x = inexact(x)
    if x.shape[np.lib.array_utils.normalize_axis_index(axis, x.ndim)] % 2:
        raise ValueError(f"axis {axis} of shape {x.shape} must have an even size")
    value, gate = jnp.split(x, 2, axis)
    return value * sigmoids.sigmoid(gate)


@op(
    [
        case(REALS("m n"), REALS("m n")).bench("core", m=4096, n=1024),
        case(REALS("b 1 n"), REALS("m 1")),
        case(REALS(""), REALS("0 n")),
        case(*TAILS.args, REALS("5")).only(*FLOATS),
    ],
    dtypes=INEXACT,
    twin=lambda gate, value: jax.nn.silu(gate) * value,
)
def swiglu(gate: ArrayLike, value: ArrayLike) -> Array:
    """`silu(gate) * value`."""
    return silu(gate) * value


@op(
    [
        case(REALS("m n"), KEY, 0.25).bench(m=1024, n=1024),
        case(REALS("b m n"), KEY, broadcast_dims=(0, -1)),
        case(REALS(""), KEY, 0.0),
        case(REALS("n"), KEY, 1.0),
        case(REALS("0 n"), KEY),
    ],
    dtypes=INEXACT,
)
def dropout(
    x: ArrayLike, key: KeyArray, rate: float = 0.5, *, broadcast_dims: tuple[int, ...] = ()
) -> Array:
    """Zeroes each entry with probability `rate`, and divides the others by `1 - rate`.

    One draw is shared along the axes in `broadcast_dims`. The mask is the one that
    `jax.random.bernoulli` draws from `key` in float32, whether or not x64 is enabled. A dropped
    entry gets gradient 0.
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"rate must be between 0 and 1, not {rate}")
    x = inexact(x)
    shared = np.lib.array_utils.normalize_axis_tuple(broadcast_dims, x.ndim)
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    kept = jax.random.bernoulli(key, np.float32(1 - rate), shape)
    return jnp.where(kept, x / ((1 - rate) or 1), 0)


def _zero_for_minus_infinity(x: Array) -> Array:
    """`x` times a gate tends to 0 at `-inf`, where the product itself is NaN."""
    return jnp.where(x == -jnp.inf, jnp.zeros_like(x), x)


def _per_channel(alpha: Array, shape: tuple[int, ...], axis: int) -> Array:
    """`alpha`, shaped to broadcast along `axis` of `shape`."""
    if alpha.ndim == 0 and not shape:
        return alpha
    axis = np.lib.array_utils.normalize_axis_index(axis, len(shape))
    if alpha.shape not in [(), (1,), (shape[axis],)]:
        raise ValueError(
            f"alpha must be a scalar or have shape {(shape[axis],)}, not {alpha.shape}"
        )
    return alpha.reshape(alpha.shape + (1,) * (len(shape) - axis - 1))
