"""The polar decomposition. Its derivative divides by sums of singular values, never by gaps."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.arguments.matrices import check_polar, matrices
from refgrad.ops.formulas.matrices import adjoint, hermitian_part, identity_like, product, skew_part
from refgrad.rules.kernels.implicit import as_function_of, inverted

Stretch = tuple[Array, Array]  # the singular values, and the vectors on the matrix's shorter side


def forward(
    a: Array, side: str, method: str, eps: float | None, max_iterations: int | None
) -> tuple[tuple[Array, Array], tuple[Array, Stretch]]:
    check_polar(side, method, eps, max_iterations)
    w, s, vh = jnp.linalg.svd(lax.stop_gradient(matrices(a)), full_matrices=False)
    stretch = s, jnp.conj(w) if a.shape[-2] < a.shape[-1] else adjoint(vh)
    u = as_function_of(unitary_derivative, a, product(w, vh), stretch)
    p = product(a, adjoint(u)) if side == "left" else product(adjoint(u), a)
    return (u, hermitian_part(p)), (u, stretch)


def unitary_derivative(a: Array, u: Array, stretch: Stretch, change: Array) -> Any:
    """The change in `u` for a change in `a`. As the nuclear norm's Hessian, it is self-adjoint."""
    if a.shape[-2] < a.shape[-1]:
        return unitary_derivative(a.mT, u.mT, stretch, change.mT).mT
    (s, v), p = stretch, hermitian_part(product(adjoint(u), a))
    singular = (s == 0).any(-1)[..., None, None]
    sums = jnp.where(singular, jnp.nan, s[..., :, None] + s[..., None, :])

    def divided(c: Array) -> Array:
        """The `y` with `p @ y + y @ p = c`."""
        return inverted(
            lambda y: product(p, y) + product(y, p),
            lambda c: product(v, product(adjoint(v), c, v) / sums, adjoint(v)),
            c,
        )

    inside = product(adjoint(u), change)
    turn = product(u, skew_part(divided(2 * skew_part(inside))))
    if a.shape[-2] == a.shape[-1]:
        return turn
    return turn + product(change - product(u, inside), divided(2 * identity_like(p)))
