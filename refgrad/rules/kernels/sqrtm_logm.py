"""The square root and the logarithm of a matrix, from those of its Schur triangle.

No step divides by a gap between eigenvalues. The methods are those of Higham's Functions of
Matrices: Björck and Hammarling's recurrence, and inverse scaling and squaring.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.arguments.matrices import check_blocksize, square_matrices
from refgrad.ops.formulas.matrices import adjoint, diagonal_of, identity_like, on_diagonal, product
from refgrad.rules.kernels import expm
from refgrad.rules.kernels.implicit import as_function_of, inverted
from refgrad.rules.kernels.quadrature import mean_along
from refgrad.rules.kernels.triangles import over, substituted

NOISE = 16  # ulps of the norm, within which an eigenvalue that should be zero is computed
NEAR = 0.25  # the distance from the identity at which the quadrature takes over from the roots
NODES = {32: 4, 64: 8}  # by a float's bits: enough for the logarithm and its slope there
MOST_ROOTS = 1100  # each about halves that distance, which may start at the largest float64
SQUARINGS = 32  # for the exponential of a logarithm, whose norm is modest

Schur = tuple[Array, Array]  # a triangle, and the unitary basis in which it stands


def sqrtm_forward(A: Array, blocksize: int) -> tuple[Array, Schur]:
    check_blocksize(blocksize)
    t, z = _schur(square_matrices(A))
    root = _each(_root)(t)
    x = _restored(root, z, A) * _nan_where(_negative(t, NOISE) & jnp.isrealobj(A))
    saved = root * _nan_where(_without_slope(t, A)), z
    return as_function_of(sqrtm_derivative, A, x, saved), saved


def sqrtm_derivative(a: Any, x: Array, saved: Schur, change: Array) -> Array:
    """The `y` with `x @ y + y @ x = change`."""
    solve = functools.partial(_in_basis, _sylvester, saved)
    return inverted(lambda y: product(x, y) + product(y, x), solve, change)


def logm_forward(A: Array) -> tuple[Array, Schur]:
    t, z = _schur(square_matrices(A))
    t = t * _nan_where(_without_slope(t, A))
    return as_function_of(logm_derivative, A, _restored(_each(_log)(t), z, A), (t, z)), (t, z)


def logm_derivative(a: Any, x: Array, saved: Schur, change: Array) -> Array:
    """The inverse of the exponential's derivative at the logarithm `x`."""
    solve = functools.partial(_in_basis, _log_derivative, saved)
    return inverted(lambda y: expm.derivative(x, y, SQUARINGS), solve, change)


def _schur(a: Array) -> Schur:
    """The complex form. A real matrix goes by its real form, so its real eigenvalues stay real."""
    a = lax.stop_gradient(a)
    t, z = lax.linalg.schur(a) if a.size else (a, a)
    t, z = (t, z) if jnp.iscomplexobj(a) else _without_blocks(t, z)
    # Rounding must not choose the branch: the principal one is above the cut.
    on_cut = on_diagonal(t) & _negative(t, 0)[..., None]
    return jnp.where(on_cut, lax.complex(t.real, abs(t.imag)), t), z


def _without_blocks(t: Array, z: Array) -> Schur:
    """A block `[[x, b], [c, x]]` has the eigenvector `(sign(b) |b|**.5, i |c|**.5)`."""
    c = jnp.tril(t, -1)
    b = jnp.where(c != 0, t.mT, 0)
    total = jnp.where(c != 0, abs(b) + abs(c), 1)
    cosine, sine = jnp.sign(b) * jnp.sqrt(abs(b) / total), jnp.sqrt(abs(c) / total)
    paired = (c != 0).any(-1) | (c != 0).any(-2)
    cosines = jnp.where(paired, cosine.sum(-1) + cosine.sum(-2), 1)
    turn = cosines[..., None] * identity_like(t) + 1j * (sine + sine.mT)
    return jnp.triu(product(adjoint(turn), t, turn)), product(z, turn)


def _negative(t: Array, ulps: int) -> Array:
    """The eigenvalues that are real up to rounding, and negative by over `ulps` of the norm."""
    w, eps = diagonal_of(t), jnp.finfo(t.dtype).eps
    ulp = eps * _norm(t)[..., None]
    return (abs(w.imag) <= jnp.minimum(NOISE * ulp, eps**0.5 * abs(w))) & (w.real < -ulps * ulp)


def _without_slope(t: Array, a: Array) -> Array:
    """The eigenvalues at which neither function has a derivative of `a`'s dtype."""
    return (diagonal_of(t) == 0) | (_negative(t, 0) & jnp.isrealobj(a))


def _nan_where(eigenvalues: Array) -> Array:
    """A factor for each matrix: NaN if any of its eigenvalues is marked, and otherwise 1."""
    return jnp.where(eigenvalues.any(-1)[..., None, None], jnp.nan, 1)


def _restored(t: Array, z: Array, like: Array) -> Array:
    x = product(z, t, adjoint(z))
    return x if jnp.iscomplexobj(like) else x.real


def _in_basis(operator: Callable[[Array, Array], Array], saved: Schur, x: Array) -> Array:
    t, z = saved
    return _restored(_each(operator)(t, product(adjoint(z), x, z)), z, x)


def _each(function: Callable[..., Array]) -> Callable[..., Array]:
    """A function of single matrices, mapped over batches of them."""

    def mapped(t: Array, *rest: Array) -> Array:
        signature = ",".join(["(n,n)"] * (1 + len(rest))) + "->(n,n)"
        return jnp.vectorize(function, signature=signature)(t, *rest) if t.size else t

    return mapped


def _root(t: Array) -> Array:
    """Column by column. Between two zero eigenvalues the root is zero, if there is one."""
    roots, places = jnp.sqrt(diagonal_of(t)), jnp.arange(len(t))
    sums, unit = roots[:, None] + roots, jnp.sqrt(jnp.where(t.any(), _norm(t), 1))
    divisors, above = jnp.where(sums == 0, unit, sums), jnp.triu(t, 1)

    def column(u: Array, j: Array) -> tuple[Array, None]:
        shifted = jnp.where(on_diagonal(u), jnp.where(places < j, divisors[j], 1), u)
        return u.at[:, j].set(substituted(shifted, above[:, j, None], lower=False)[:, 0]), None

    u, _ = lax.scan(column, jnp.zeros_like(t), places)
    rootless = (sums == 0) & (abs(u) > NOISE * jnp.finfo(t.dtype).eps * unit)
    return jnp.where(rootless.any(), jnp.nan, jnp.where(sums == 0, 0, u) + jnp.diag(roots))


def _sylvester(u: Array, c: Array) -> Array:
    """The `y` with `u @ y + y @ u = c`, column by column."""

    def column(y: Array, j: Array) -> tuple[Array, None]:
        remaining = c[:, j, None] - product(y, u[:, j, None])
        solved = substituted(u + u[j, j] * identity_like(u), remaining, lower=False)
        return y.at[:, j].set(solved[:, 0]), None

    return lax.scan(column, jnp.zeros_like(c), jnp.arange(len(u)))[0]


def _log(t: Array) -> Array:
    """`log(I + x)` is the integral of `x / (I + s x)` for `s` from 0 to 1."""
    count, x, _ = _near_identity(t, None)
    y = 2**count * _integral(lambda shifted: substituted(shifted, x, lower=False), x)
    return jnp.where(on_diagonal(t), jnp.log(diagonal_of(t)), y)


def _log_derivative(t: Array, change: Array) -> Array:
    def slope(shifted: Array) -> Array:
        return over(substituted(shifted, scaled, lower=False), shifted, lower=False)

    _, x, scaled = _near_identity(t, change)
    return _integral(slope, x)


def _near_identity(t: Array, change: Array | None) -> tuple[Array, Array, Any]:
    """The `count` of roots taken, the last one less `I`, and `2**count` times its change."""

    def far(state: tuple[Array, Array, Any]) -> Array:
        count, t, _ = state
        return (_norm(t - identity_like(t)) > NEAR) & (count < MOST_ROOTS)

    def rooted(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        count, t, change = state
        root = _root(t)
        return count + 1, root, None if change is None else 2 * _sylvester(root, change)

    count, t, change = lax.while_loop(far, rooted, (jnp.zeros_like(t[0, 0].real), t, change))
    return count, t - identity_like(t), change


def _integral(integrand: Callable[[Array], Array], x: Array) -> Array:
    """Of `integrand(I + s x)` for `s` from 0 to 1."""
    return mean_along(jax.vmap(integrand), identity_like(x), x, NODES[jnp.finfo(x.dtype).bits])


def _norm(t: Array) -> Array:
    return abs(t).sum(-2).max(-1, initial=0)
