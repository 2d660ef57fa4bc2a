"""Special functions, as in `jax.scipy.special`.

Where a slope is infinite, as that of `logit` at 0, a zero cotangent still gives zero.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from refgrad.core import (
    FLOATS,
    INEXACT,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Case,
    Domain,
    between,
    case,
    inexact,
    op,
    pointwise,
    values,
    widened,
)
from refgrad.core.dtypes import converted
from refgrad.ops.formulas import entropy

PROBABILITIES = between(0.05, 0.95)
BETWEEN_POLES = Domain(
    "between_poles", lambda rng, s: rng.integers(-6, 0, s) + rng.uniform(0.2, 0.8, s)
)


def _pairs(left: Domain, right: Domain, *more: Case) -> list[Case]:
    matrices = case(left("m n"), right("m n")).bench(m=2048, n=1024)
    return [matrices, case(left("b 1 n"), right("m 1")), case(left(""), right("0 n")), *more]


def _jax(name: str) -> Callable[..., Array]:
    """JAX's function of this name, looked up late because importing it is slow."""
    return lambda *args, **kwargs: getattr(jax.scipy.special, name)(*args, **kwargs)


def _jax_in_float32(name: str) -> Callable[..., Array]:
    """The same for a function that rejects half types."""

    def function(x: ArrayLike, *args: Any, **kwargs: Any) -> Array:
        x = jnp.asarray(x)
        return _jax(name)(widened(x), *args, **kwargs).astype(x.dtype)

    return function


def _real(x: ArrayLike) -> Array:
    if jnp.iscomplexobj(x):
        raise TypeError("complex arguments are not supported")
    return inexact(x)


def _in_common_type(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    dtype, weak = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
    x, y = (inexact(converted(jnp.asarray(operand), dtype, weak)) for operand in (x, y))
    return x, y


@op(cases=pointwise(REALS))
def erf(x: ArrayLike) -> Array:
    """The error function, `2 / sqrt(pi)` times the integral of `exp(-t**2)` from 0 to `x`."""
    return jax.scipy.special.erf(x)


@op(cases=pointwise(REALS))
def erfc(x: ArrayLike) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return jax.scipy.special.erfc(x)


@op(cases=pointwise(between(-0.95, 0.95)), widen=False)
def erfinv(x: ArrayLike) -> Array:
    """The inverse of `erf`. The slope at -1 and 1 is `inf`."""
    return jax.scipy.special.erfinv(x)


@op(cases=pointwise(REALS))
def ndtr(x: ArrayLike) -> Array:
    """The standard normal distribution function. Unlike JAX's, it also takes half types."""
    return _jax_in_float32("ndtr")(x)


@op(cases=pointwise(REALS, case(between(-60, -30)("n"))))
def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """`log(ndtr(x))`, accurate in both tails. Unlike JAX's, it also takes half types.

    The lower tail is summed to full precision, which meets any `series_order` from 0 to 30.
    """
    if not isinstance(series_order, int) or not 0 <= series_order <= 30:
        raise ValueError(f"series_order must be an integer from 0 to 30, not {series_order!r}")
    return _jax_in_float32("log_ndtr")(_real(x))


@op(cases=pointwise(PROBABILITIES))
def ndtri(p: ArrayLike) -> Array:
    """The inverse of `ndtr`. The slope at 0 and 1 is `inf`.

    Unlike JAX's, it also takes half types.
    """
    return _jax_in_float32("ndtri")(p)


@op(cases=pointwise(POSITIVE, case(BETWEEN_POLES("n k"))))
def gammaln(x: ArrayLike) -> Array:
    """`log(|gamma(x)|)`. The slope is `-inf` at 0 and NaN at the negative integers."""
    return jax.scipy.special.gammaln(x)


@op(cases=pointwise(POSITIVE, case(BETWEEN_POLES("n k"))))
def digamma(x: ArrayLike) -> Array:
    """The slope of `gammaln`. Its own slope is `inf` at 0 and the negative integers."""
    return jax.scipy.special.digamma(_real(x))


@op(
    cases=_pairs(
        POSITIVE,
        POSITIVE,
        case(values([0.5, 30.0, 12.0]), values([20.0, 2.0, 45.0])).only(*FLOATS[:3]),
        case(values([-2.25, -0.75, 1.5, -3.5]), values([-1.25, 2.5, -4.25, 1.25])),
    ),
)
def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, without their cancellation at large arguments."""
    return jax.scipy.special.betaln(*_in_common_type(_real(a), _real(b)))


@op(cases=pointwise(PROBABILITIES), dtypes=INEXACT)
def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`. The slope at 0 and 1 is `inf`."""
    return jax.scipy.special.logit(x)


@op(
    cases=_pairs(REALS, POSITIVE, case(values([0.0, 0.0, 2.0]), POSITIVE("3"))),
    dtypes=INEXACT,
    twin=_jax("xlogy"),
)
def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log(y)`, and 0 where `x` is 0, unless `y` is NaN.

    Where `x` is 0 and the logarithm is not finite, the entry is masked: both partials are 0.
    """
    x, y = _in_common_type(x, y)
    return x * jnp.log(entropy.unless_masked(x, y, pole=0))


@op(
    cases=_pairs(REALS, between(-0.8, 3), case(values([0.0, 0.0, 2.0]), POSITIVE("3"))),
    dtypes=INEXACT,
    twin=_jax("xlog1py"),
)
def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log1p(y)`, and 0 where `x` is 0, unless `y` is NaN.

    Where `x` is 0 and the logarithm is not finite, the entry is masked: both partials are 0.
    """
    x, y = _in_common_type(x, y)
    return x * jnp.log1p(entropy.unless_masked(x, y, pole=-1))


@op(cases=pointwise(POSITIVE))
def entr(x: ArrayLike) -> Array:
    """`-x * log(x)`. At 0 it is 0, with slope `inf`; below 0 it is `-inf`, with slope 0."""
    return jax.scipy.special.entr(x)


@op(
    cases=_pairs(POSITIVE, POSITIVE, case(values([2e-3, 40.0]), values([30.0, 4e-3]))),
    twin=_jax("rel_entr"),
)
def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """`p * log(p / q)` for positive arguments, 0 where `p == 0 <= q`, and otherwise `inf`.

    Unless both are positive, the entry is masked: both partials are 0.
    """
    p, q = _in_common_type(_real(p), _real(q))
    inside, safe_p, safe_q = entropy.positive_pair(p, q)
    outside = jnp.where((p == 0) & (q >= 0), jnp.zeros_like(p), jnp.inf)
    return jnp.where(inside, safe_p * entropy.log_ratio(safe_p, safe_q), outside)


@op(cases=pointwise(NONZERO, case(between(5, 50)("n")), case(TIES("m n"))))
def i0e(x: ArrayLike) -> Array:
    """`exp(-|x|) * I0(x)`, a scaled modified Bessel function. The slope at 0 is 0."""
    return jax.scipy.special.i0e(x)


@op(cases=pointwise(NONZERO, case(between(5, 50)("n")), case(TIES("m n"))))
def i1e(x: ArrayLike) -> Array:
    """`exp(-|x|) * I1(x)`, a scaled modified Bessel function. The slope at 0 is 1/2."""
    return jax.scipy.special.i1e(x)
