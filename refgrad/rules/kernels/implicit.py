"""Steps of the linear algebra kernels that autodiff must not follow line by line."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array

Linear = Callable[[Array], Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_function_of(derivative: Callable[..., Array], a: Array, y: Array, factors: Any) -> Array:
    """`y`, which came from constant `factors` of `a`, changing as `derivative` says.

    Second derivatives thus avoid those of the factors, which have none at repeated values.
    """
    return y


@as_function_of.defjvp
def _(derivative: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, _, factors), y = primals, as_function_of(derivative, *primals)
    return y, derivative(a, y, factors, tangents[0])


def inverted(operator: Linear, inverse: Linear, b: Array) -> Array:
    """`inverse(b)`, differentiated through `operator`, which is a matrix function's derivative.

    The transpose of such an operator is `x -> operator(x.mT).mT`.
    """
    return lax.custom_linear_solve(
        operator, b, lambda _, x: inverse(x), lambda _, x: inverse(x.mT).mT
    )


def plus_vanishing(y: Any, term: Callable[[Any], Any], x: Any) -> Any:
    """`y + term(x)`, for a linear `term` that is zero here and is computed only for its slope."""

    def without(pair: tuple[Any, Any]) -> tuple[Any, Any]:
        return jax.tree.map(jnp.subtract, pair[0], term(pair[1])), pair[1]

    return lax.custom_linear_solve(without, (y, x), lambda _, b: b, lambda _, b: b)[0]


def checked(g: Array, check: Callable[..., Array], undefined: Array, *evidence: Array) -> Array:
    """`check(g, *evidence)`, which need not be linear, in a rule that can still be transposed.

    Forward mode has no cotangents to look at, and gives NaN at the `undefined` entries instead.
    """

    def backward(_: Any, xs: tuple[Array, ...]) -> tuple[Array, ...]:
        return check(*xs), *xs[1:]

    def forward(_: Any, xs: tuple[Array, ...]) -> tuple[Array, ...]:
        return jnp.where(undefined, jnp.nan, xs[0]), *xs[1:]

    return lax.custom_linear_solve(lambda xs: xs, (g, *evidence), backward, forward)[0]


def reciprocal(x: Array, where: Array) -> Array:
    """`1 / x` at these entries, and zero at the others."""
    return jnp.where(where, 1 / jnp.where(where, x, 1), 0)
