"""Softmax, and the layers that scale to unit variance or length.

Variances are right at a large mean, and where the squares would overflow or underflow.
"""

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import (
    MASK,
    POSITIVE,
    REALS,
    Array,
    ArrayLike,
    Axis,
    BoolArray,
    Case,
    between,
    case,
    inexact,
    op,
    values,
)
from refgrad.ops.arguments import normalizers as arguments
from refgrad.ops.arguments.axes import Axes, axes_of, axis_index, other_axes
from refgrad.ops.domains.rows import ONE_FAR

FAR = between(20, 24)  # a mean too large for a variance from raw sums
FIRST_ROW_MASKED = values([[False, False, False], [True, False, True]])

LOGITS: list[Case] = [
    case(REALS("m n")).bench("core", m=4096, n=1024),
    case(REALS("m n"), axis=0).bench("leading axis", m=1024, n=4096),
    case(REALS("b n n"), axis=(0, -1)),
    case(REALS("m n"), axis=None),
    case(REALS("m 1")),
    case(REALS("0 n")),
    case(values([[6.0, 0.0, -1.0], [0.5, 0.0, 3.0]])),
]


@op(
    cases=[
        *LOGITS,
        case(REALS("m n"), where=MASK("n")).bench("masked", m=4096, n=1024),
        case(REALS("2 3"), where=FIRST_ROW_MASKED),
    ],
    twin=jax.nn.softmax,
)
def softmax(x: ArrayLike, axis: Axis = -1, where: BoolArray | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`.

    An entry that is `-inf`, or that `where` leaves out, has value and gradient 0. So has a whole
    row of them. Entries that are `+inf` share the whole probability evenly. The gradient of a
    dominant entry keeps its digits, although `1 - p` cancels.
    """
    return jax.nn.softmax(inexact(x), axis, unmasked(x, where))


@op(cases=[*LOGITS, case(REALS("m 3"), where=values([True, False, True]))], twin=jax.nn.log_softmax)
def log_softmax(x: ArrayLike, axis: Axis = -1, where: BoolArray | None = None) -> Array:
    """`x - logsumexp(x)` along `axis`.

    An entry that `where` leaves out is `-inf` with gradient 0, and so is a whole row of `-inf`.
    Entries that are `+inf` share the whole probability evenly. The gradient of a dominant entry
    keeps its digits, although `1 - p` cancels.
    """
    return jax.nn.log_softmax(inexact(x), axis, unmasked(x, where))


@op(
    cases=[
        case(REALS("m n+2")).bench(m=4096, n=1022),
        case(FAR("n+2 m"), axis=0, epsilon=POSITIVE("")),
        case(REALS("b n+1 n+1"), axis=(1, 2), algorithm="stable"),
        case(REALS("m 4"), where=values([True, True, False, True])),
        case(REALS("m n"), mean=REALS("m 1"), variance=POSITIVE("n")),
        case(REALS("m n"), variance=POSITIVE("m 1")),
        case(REALS("m n+2"), mean=REALS("m 1"), algorithm="stable"),
        case(between(1, 3)("m n"), mean=between(-0.5, 0.5)("m 1")),
        case(REALS("0 n")),
        case(REALS("2 3"), epsilon=POSITIVE(""), where=FIRST_ROW_MASKED),
    ],
    twin=jax.nn.standardize,
    promote=False,
)
def standardize(
    x: ArrayLike,
    axis: Axis = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: BoolArray | None = None,
    *,
    algorithm: str = "fast",
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon)`, with statistics that are not given taken from `x`.

    Both algorithms are accurate. They differ only if `mean` alone is given: the variance is then
    `max(mean(x**2) - mean**2, 0)` for "fast", and `mean((x - mean)**2)` for "stable". `where`
    leaves entries out of the statistics but not out of the result. A row with none left in has
    value and gradient 0. `epsilon` must be a scalar.
    """
    arguments.check_standardize(x, mean, variance, epsilon, algorithm)
    x = arguments.subtractable(x, mean, variance)
    algorithm = "stable" if mean is None else algorithm
    if where is None:
        return jax.nn.standardize(x, axis, mean, variance, epsilon, algorithm=algorithm)  # type: ignore[call-arg]
    empty = ~jnp.any(jnp.broadcast_to(where, x.shape), axis, keepdims=True)
    where = jnp.logical_or(where, empty)
    y = jax.nn.standardize(x, axis, mean, variance, epsilon, where, algorithm=algorithm)  # type: ignore[call-arg]
    return jnp.where(empty, 0, y)


@op(
    cases=[
        case(REALS("m n+2"), REALS("n+2"), REALS("n+2")).bench("core", m=4096, n=766),
        case(REALS("n+2 n+2"), REALS("n+2"), axis=0).bench("leading axis", n=1790),
        case(FAR("b m+1 n+1"), None, REALS("m+1 n+1"), axis=(-2, -1), epsilon=0.1),
        case(REALS("n+2")),
        case(REALS("m 1"), REALS("1"), REALS("1")),
        case(REALS("0 n"), REALS("n"), REALS("n")),
        case(REALS("67 67"), REALS("67"), REALS("67")),
        case(FAR("64 64"), REALS("64"), REALS("64")),
        case(ONE_FAR("64 64"), epsilon=0.1),
    ],
)
def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics along `axis`.

    `scale` and `bias` have the shape of those axes, in the order in which `x` has them.
    """
    x, axes = inexact(x), axes_of(axis, x.ndim)
    arguments.check_layer(x, axes, scale, bias)
    return affine(standardized(x, axes, epsilon)[0], scale, bias, axes)


@op(
    cases=[
        case(REALS("m n+1"), REALS("n+1")).bench("core", m=4096, n=767),
        case(REALS("n+1 n+1"), REALS("n+1"), axis=0),
        case(REALS("b m n"), REALS("m n"), axis=(-2, -1), epsilon=0.1),
        case(REALS("n+1")),
        case(REALS("0 n"), REALS("n")),
        case(REALS("67 67"), REALS("67")),
        case(FAR("m n+1"), epsilon=100.0),
    ],
)
def rms_norm(
    x: Array, scale: Array | None = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> Array:
    """`x / sqrt(mean(x**2) + epsilon) * scale`, with the mean along `axis`.

    `scale` has the shape of those axes, in the order in which `x` has them.
    """
    x, axes = inexact(x), axes_of(axis, x.ndim)
    arguments.check_layer(x, axes, scale)
    return affine(x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon), scale, None, axes)


@op(
    cases=[
        case(REALS("b h+1 w+1 c"), REALS("c"), REALS("c")).bench("core", b=16, h=55, w=55, c=64),
        case(REALS("b c n+2"), REALS("c"), REALS("c"), axis=1).bench(
            "channels first", b=16, c=64, n=3134
        ),
        case(FAR("n+2 n+2"), REALS("n+2"), REALS("n+2"), epsilon=0.1),
        case(REALS("1 c"), REALS("c"), REALS("c")),
        case(REALS("m 0"), REALS("0"), REALS("0")),
        case(REALS("263 16"), REALS("16"), REALS("16")),
    ],
)
def batch_norm(
    x: Array, scale: Array, bias: Array, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    """Training-mode batch normalization: `(y, mean, variance)` for each channel along `axis`.

    `y = (x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over all other
    axes. The variance is the biased one. All three results are differentiable.
    """
    x, channels = inexact(x), (axis_index(axis, x.ndim),)
    arguments.check_layer(x, channels, scale, bias)
    y, mean, variance = standardized(x, other_axes(channels, x.ndim), epsilon)
    return affine(y, scale, bias, channels), mean.ravel(), variance.ravel()


@op(
    cases=[
        case(REALS("b h+1 w 32*c"), REALS("32*c"), REALS("32*c"), num_groups=32)
        .at(h=1, w=2, c=2)
        .bench("core", b=16, h=31, w=32, c=4),
        case(FAR("b n+2 2*c"), REALS("2*c"), REALS("2*c"), num_groups=2, epsilon=0.1),
        case(REALS("b c+2"), REALS("c+2"), REALS("c+2"), num_groups=1),
        case(REALS("1 n+2 3"), REALS("3"), REALS("3"), num_groups=3),
        case(REALS("0 n 4"), REALS("4"), REALS("4"), num_groups=2),
        case(REALS("2 130 16"), REALS("16"), REALS("16"), num_groups=4),
    ],
)
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-6
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` for `x` of shape `[N, *space, C]`.

    Each example has its own statistics for each of `num_groups` runs of neighbouring channels.
    """
    arguments.check_groups(x, scale, bias, num_groups)
    groups = inexact(x).reshape(*x.shape[:-1], num_groups, x.shape[-1] // num_groups)
    y = standardized(groups, (*range(1, x.ndim - 1), x.ndim), epsilon)[0]
    return affine(y.reshape(x.shape), scale, bias, (x.ndim - 1,))


@op(
    cases=[
        case(REALS("m n+1")).bench(m=4096, n=1023),
        case(REALS("n+1 n+1"), axis=0),
        case(REALS("m n"), axis=None, epsilon=0.1),
        case(values([0.0, 0.0]), epsilon=0.25),
        case(REALS("m 0")),
        case(FAR("m n+1"), epsilon=100.0),
    ],
)
def l2_normalize(x: Array, *, axis: Axis = -1, epsilon: float = 1e-12) -> Array:
    """`x / sqrt(sum(x**2) + epsilon)` along `axis`, which is smooth at 0."""
    arguments.check_real(x)
    x = inexact(x)
    return x * lax.rsqrt(jnp.sum(x * x, axes_of(axis, x.ndim), keepdims=True) + epsilon)


def unmasked(x: ArrayLike, where: BoolArray | None) -> Array:
    """The entries that take part in a softmax. JAX gives NaN for a row of `-inf` unless told."""
    return jnp.logical_and(inexact(x) != -jnp.inf, True if where is None else where)


def standardized(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """`x` at mean 0 and variance 1, and the mean and variance that it had."""
    mean = jnp.mean(x, axes, keepdims=True)
    variance = jnp.mean(jnp.square(x - mean), axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + epsilon), mean, variance


def affine(y: Array, scale: Array | None, bias: Array | None, features: Axes) -> Array:
    """`y * scale + bias`, where both lie along the `features` axes or are absent."""
    rest = other_axes(features, y.ndim)
    y = y if scale is None else y * jnp.expand_dims(scale, rest)
    return y if bias is None else y + jnp.expand_dims(bias, rest)
