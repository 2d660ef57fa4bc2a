"""Sums of products. Half types are multiplied as they are, and accumulate in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.lax import DotDimensionNumbers, PrecisionLike
from numpy.lib.array_utils import normalize_axis_index

from refgrad.core import INEXACT, REALS, Array, ArrayLike, DTypeLike, case, op
from refgrad.ops.arguments.subscripts import check_diagonals, in_letters

contraction = functools.partial(op, dtypes=INEXACT, widen=False)


@contraction(
    cases=[
        case(REALS("m k"), REALS("k n")).bench(m=512, k=768, n=1024),
        case(REALS("n n"), REALS("n n"), precision="highest"),
        case(REALS("b m k"), REALS("b k n")).bench("batched", b=32, m=128, k=64, n=128),
        case(REALS("b m k"), REALS("k n")),
        case(REALS("b 1 m k"), REALS("c k n")),
        case(REALS("k"), REALS("b k n")),
        case(REALS("m k"), REALS("k")).bench("vector", m=4096, k=1024),
        case(REALS("k"), REALS("k")),
        case(REALS("m 0"), REALS("0 n")),
        case(REALS("m k"), REALS("k 1"), preferred_element_type=jnp.float32).only("bfloat16"),
    ],
)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The matrix product `a @ b`. Leading axes broadcast, and either operand may be a vector."""
    return jnp.matmul(a, b, precision=precision, preferred_element_type=preferred_element_type)


@contraction(
    cases=[
        case(REALS("m k"), REALS("k n"), REALS("n")).bench("core", m=1024, k=768, n=1024),
        case(REALS("n n"), REALS("n n"), REALS("n"), precision="highest"),
        case(REALS("b m k"), REALS("k n")).bench("batched", b=8, m=128, k=256, n=1024),
        case(REALS("k"), REALS("k n"), REALS("n")),
        case(REALS("m k"), REALS("k n"), REALS("b 1 1")),
        case(REALS("m k"), REALS("k"), REALS("")),
        case(REALS("0 k"), REALS("k n"), REALS("n")),
    ],
)
def dense(
    x: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, precision: PrecisionLike = None
) -> Array:
    """`x @ w + b`. In a half type, the bias is added before the result is rounded."""
    y = jnp.matmul(x, w, precision=precision)
    return y if b is None else y + b


@contraction(
    cases=[
        case(REALS("m n"), REALS("n")).bench(m=4096, n=1024),
        case(REALS("n n"), REALS("n"), axis=0),
        case(REALS("b m n"), REALS("m"), axis=-2).bench("channels first", b=16, m=64, n=3136),
        case(REALS("n"), REALS("n")),
        case(REALS("0 1 n"), REALS("n")),
    ]
)
def bias_add(x: ArrayLike, b: ArrayLike, axis: int = -1) -> Array:
    """`x` plus the vector `b`, laid along one axis."""
    x, b = jnp.asarray(x), jnp.asarray(b)
    axis = normalize_axis_index(axis, x.ndim)
    if b.shape != (x.shape[axis],):
        raise ValueError(f"axis {axis} needs a bias of shape ({x.shape[axis]},), not {b.shape}")
    return x + lax.broadcast_in_dim(b, x.shape, [axis])


@contraction(
    cases=[
        case(REALS("b m k"), REALS("b k n"), (((2,), (1,)), ((0,), (0,)))).bench(
            b=8, m=256, k=256, n=256
        ),
        case(REALS("k m b"), REALS("n b k"), (((0,), (2,)), ((2,), (1,)))),
        case(REALS("n n n"), REALS("n n n"), (((2, 0), (0, 1)), ((), ())), "highest"),
        case(REALS("b m k"), REALS("m k b"), (((2,), (1,)), ((1, 0), (0, 2)))),
        case(REALS("m"), REALS("1 n"), (((), ()), ((), ()))),
        case(REALS(""), REALS(""), (((), ()), ((), ()))),
        case(REALS("m 0"), REALS("n 0"), (((1,), (1,)), ((), ()))),
    ],
    promote=False,
)
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The product over `((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch))`.

    The result has the batch axes, then the other axes of `lhs`, then those of `rhs`.
    """
    return lax.dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


@contraction(
    cases=[
        case("bmhk,bnhk->bhmn", REALS("b m h k"), REALS("b n h k")).bench(
            b=4, m=256, n=256, h=4, k=64
        ),
        case("ij,jk,kl->li", REALS("m n"), REALS("n k"), REALS("k b")).bench(
            "chain", m=512, n=512, k=512, b=512
        ),
        case("ij,j,jk,k,->i", REALS("m n"), REALS("n"), REALS("n n"), REALS("n"), REALS("")),
        case("kj,jA", REALS("n n"), REALS("n n"), precision="highest"),
        case("...ik, ...kj", REALS("b 1 m k"), REALS("c k n")),
        case("i...j,j->...i", REALS("m b c n"), REALS("n")),
        case("ij,ij->i", REALS("m 1"), REALS("1 n")),
        case("ij,kl->k", REALS("m n"), REALS("k b")),
        case("iji,jk->ik", REALS("n m n"), REALS("m k")),
        case("iii", REALS("n n n")),
        case("ij->ji", REALS("m n"), optimize=False),
        case("ij,jk->ik", REALS("m 0"), REALS("0 n")),
    ],
    prepare=in_letters,
)
def einsum(
    subscripts: str,
    /,
    *operands: ArrayLike,
    out: None = None,
    optimize: str | bool | Sequence[tuple[int, ...]] = "auto",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """A sum of products in Einstein notation, of any number of operands.

    A letter that an operand repeats takes its diagonal, and one that the result lacks is summed.
    Ellipses and axes of size 1 broadcast. Without `->`, the result has the ellipsis and then, in
    alphabetical order, the letters that occur once. NumPy's form with a list of integers after
    each operand works too.
    """
    options: dict[str, Any] = {"out": out, "optimize": optimize, "precision": precision}
    result = jnp.einsum(
        subscripts, *operands, preferred_element_type=preferred_element_type, **options
    )
    check_diagonals(subscripts, [jnp.shape(x) for x in operands])
    return result


@contraction(
    cases=[
        case(REALS("m b k"), REALS("b k n")).bench(m=512, b=8, k=64, n=512),
        case(REALS("n n"), REALS("n n"), 1, precision="highest"),
        case(REALS("k m b"), REALS("b n k"), ((0, -1), (2, 0))),
        case(REALS("n n n"), REALS("n n"), ((2, 0), (0, 1))),
        case(REALS("k m"), REALS("n k"), (0, -1)),
        case(REALS("m"), REALS(""), 0),
        case(REALS("m 0"), REALS("0 1"), 1),
    ],
)
def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The product over pairs of axes: those listed, or the last of `a` and the first of `b`."""
    return jnp.tensordot(
        a, b, axes, precision=precision, preferred_element_type=preferred_element_type
    )


@contraction(
    cases=[
        case(REALS("m"), REALS("n")).bench(m=4096, n=1024),
        case(REALS("n"), REALS("n")),
        case(REALS("b m"), REALS("n 1")),
        case(REALS(""), REALS("n")),
        case(REALS("m"), REALS("0")),
    ]
)
def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """The matrix `a[i] * b[j]`, with both operands flattened."""
    return jnp.outer(jnp.asarray(a), jnp.asarray(b), out)


@contraction(
    cases=[
        case(REALS("m n"), REALS("b k")).bench(m=64, n=32, b=32, k=64),
        case(REALS("n n"), REALS("n n")),
        case(REALS("n"), REALS("b 1 m")),
        case(REALS("m n"), REALS("")),
        case(REALS("0 n"), REALS("m")),
    ]
)
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a block `a[i, j] * b` for each entry of `a`, in any rank."""
    return jnp.kron(a, b)


@op(
    cases=[
        case(REALS("n 3"), REALS("n 3")).bench(n=524288),
        case(REALS("3"), REALS("3")),
        case(REALS("m 1 3"), REALS("n 3")),
        case(REALS("3 3"), REALS("3 3"), axis=0),
        case(REALS("3 n"), REALS("m 3 n"), axisa=0, axisb=1, axisc=-2),
        case(REALS("3"), REALS("0 3")),
    ],
    dtypes=INEXACT,
)
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """The cross product of 3-vectors, which lie along the given axes. Other axes broadcast."""
    for x, own_axis in (a, axisa), (b, axisb):
        if jnp.size(x, own_axis if axis is None else axis) != 3:
            raise ValueError(f"an operand of shape {jnp.shape(x)} has no 3-vectors on its axis")
    return jnp.cross(a, b, axisa, axisb, axisc, axis)
