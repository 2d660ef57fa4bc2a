"""Linear systems, solved by LU factors that the backward pass uses again."""

from jax import lax

from refgrad.core import Array
from refgrad.ops.arguments.matrices import linear_system
from refgrad.rules.kernels.elimination import lu_factors
from refgrad.rules.kernels.triangles import lu_solved, rows, substituted, undone


def forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    a, b = linear_system(a, b)
    factors, _, order = lu_factors(a)
    x = lu_solved(factors, order, b[:, None] if b.ndim == 1 else b)
    return x[..., 0] if b.ndim == 1 else x, (factors, order)


def transposed(factors: Array, order: Array, b: Array) -> Array:
    """The solution for the transpose of the matrix that has these factors."""
    b = substituted(factors, b, lower=False, transpose_a=True)
    b = substituted(factors, b, lower=True, transpose_a=True, unit_diagonal=True)
    return rows(b, undone(order))


def outer_sum(left: Array, right: Array, shape: tuple[int, ...]) -> Array:
    """`left @ right^T`, summed over the batch axes along which `shape` was broadcast."""
    batch = left.shape[:-2]
    sizes = (1,) * (left.ndim - len(shape)) + shape[:-2]
    kept = [axis for axis, size in enumerate(sizes) if size == batch[axis]]
    summed = [axis for axis in range(len(batch)) if axis not in kept] + [left.ndim - 1]
    dimensions = ((summed, summed), (kept, kept))
    return lax.dot_general(left, right, dimensions, precision="highest").reshape(shape)
