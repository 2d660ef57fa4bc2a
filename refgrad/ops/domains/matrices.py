"""Domains of matrices whose factorisations are smooth and well conditioned at any size.

Each draw is complex, and its real part has the same properties as the whole.
"""

import numpy as np

from refgrad.core import Domain

Shape = tuple[int, ...]


def _orthonormal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.linalg.qr(rng.standard_normal(shape)).Q


def _noise(rng: np.random.Generator, shape: Shape, norm: float) -> np.ndarray:
    """Complex matrices of about this spectral norm."""
    real, imaginary = rng.uniform(-1, 1, (2, *shape))
    return (real + 1j * imaginary) * norm / np.sqrt(2 * max(*shape[-2:], 1))


def _spread(count: int) -> np.ndarray:
    """Distinct values from 2 down to 1/2, whose product is 1 so that no determinant overflows."""
    return np.geomspace(2, 0.5, count)


def _with_singular_values(rng: np.random.Generator, shape: Shape, s: np.ndarray) -> np.ndarray:
    *batch, m, n = shape
    u, v, q = (_orthonormal(rng, (*batch, size, len(s))) for size in (m, n, len(s)))
    reflection = (q * rng.choice([-1, 1], len(s))) @ q.mT
    return (u * s) @ (np.eye(len(s)) + 0.5j * reflection) @ v.mT  # the middle is a scaled unitary


def _conditioned(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return _with_singular_values(rng, shape, _spread(min(shape[-2:])))


def _nearly_singular(rng: np.random.Generator, shape: Shape, smallest: float) -> np.ndarray:
    return _with_singular_values(rng, shape, np.append(_spread(min(shape[-2:]) - 1), smallest))


def _nearly_hermitian(rng: np.random.Generator, shape: Shape, alternation: int) -> np.ndarray:
    n = shape[-1]
    v, w = _orthonormal(rng, shape), _spread(n) * alternation ** np.arange(n)
    return (v * w) @ v.mT + _noise(rng, shape, 0.2 / max(n, 1))


def _dominant(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    diagonal = rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape) * np.eye(shape[-2], shape[-1])
    return diagonal + _noise(rng, shape, 0.6)


def _right_half_plane(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    spin = _noise(rng, shape, 2).real
    return _nearly_hermitian(rng, shape, 1) + spin - spin.mT


def _repeated(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    n = shape[-1]
    v = _orthonormal(rng, shape)
    return (v * _spread(n)[np.arange(n) // 2 * 2]) @ v.mT + 0j


def _graded(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return _conditioned(rng, shape) * np.where(np.arange(shape[-1]) == 0, 1e-5, 1)


CONDITIONED = Domain("conditioned", _conditioned)
"""Well-separated singular values between 1/2 and 2."""

GRADED = Domain("graded", _graded)
"""As `CONDITIONED`, but with a tiny first column, which makes the inverse huge."""

DEFINITE = Domain("definite", lambda rng, shape: _nearly_hermitian(rng, shape, 1))
"""Close to positive definite, so that it matters which triangle is read."""

INDEFINITE = Domain("indefinite", lambda rng, shape: _nearly_hermitian(rng, shape, -1))
"""Close to Hermitian, with eigenvalues of both signs whose magnitudes are well separated."""

RIGHT_HALF_PLANE = Domain("right_half_plane", _right_half_plane)
"""Far from normal, with eigenvalues that have a positive real part and are mostly complex."""

REPEATED = Domain("repeated", _repeated)
"""Positive definite, with eigenvalues in pairs that are equal up to rounding."""

ISOMETRIC = Domain("isometric", lambda rng, s: _with_singular_values(rng, s, np.ones(min(s[-2:]))))
"""All singular values are equal up to rounding."""

IDENTITY = Domain("identity", lambda rng, shape: np.broadcast_to(np.eye(*shape[-2:]) + 0j, shape))

DOMINANT = Domain("dominant", _dominant)
"""Either triangle is well conditioned."""

UPPER = Domain("upper", lambda rng, shape: np.triu(_dominant(rng, shape)))

PIVOTED = Domain("pivoted", lambda rng, shape: rng.permutation(_dominant(rng, shape), axis=-2))
"""Partial pivoting reorders the rows, and has a clear choice at each step."""


def nearly_singular(smallest: float) -> Domain:
    """As `CONDITIONED`, but for the smallest singular value."""
    return Domain("nearly_singular", _nearly_singular, (smallest,))
