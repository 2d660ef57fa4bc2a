"""Linear algebra on the last two axes. Half types are computed in float32 and rounded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from refgrad.core import (
    INEXACT,
    POSITIVE,
    REALS,
    Array,
    ArrayLike,
    Limitation,
    case,
    op,
    values,
    widened,
)
from refgrad.ops.arguments.closures import elementwise, in_precision_of
from refgrad.ops.arguments.matrices import (
    check_blocksize,
    check_choice,
    check_count,
    check_polar,
    given_rtol,
    in_floats,
    linear_system,
    matrices,
    square_matrices,
)
from refgrad.ops.domains.matrices import (
    CONDITIONED,
    DEFINITE,
    DOMINANT,
    GRADED,
    IDENTITY,
    INDEFINITE,
    ISOMETRIC,
    PIVOTED,
    REPEATED,
    RIGHT_HALF_PLANE,
    UPPER,
    nearly_singular,
)
from refgrad.ops.formulas.matrices import (
    adjoint,
    hermitian_part,
    in_float32,
    product,
    read_hermitian,
)
from refgrad.ops.formulas.matrix_functions import (
    exponential,
    logarithm,
    of_eigenvalues,
    square_root,
    unitary_factor,
)
from refgrad.ops.formulas.spectra import canonical_svd, phases, pseudo_inverse

SINGLE_OR_DOUBLE = ("float32", "float64", "complex64", "complex128")
NEEDS_SCHUR = [Limitation("JAX has `schur` on the CPU alone", name) for name in ("gpu", "tpu")]
JORDAN_BLOCK = values([[2.0, 1.0, 0.0], [0.0, 2.0, 1.0], [0.0, 0.0, 2.0]])


def _scipy(name: str) -> Callable[..., Any]:
    """A twin that is looked up when it is called, since `jax.scipy.linalg` is slow to import."""
    return in_float32(lambda *args, **options: getattr(jax.scipy.linalg, name)(*args, **options))


@op(
    cases=[
        case(CONDITIONED("n n")).bench(n=512),
        case(PIVOTED("b m n n")).bench("batch", b=16, m=64, n=8),
        case(CONDITIONED("1 1")),
        case(CONDITIONED("161 161")).only("float32"),
        case(REALS("0 n n")),
    ],
    dtypes=INEXACT,
)
@in_float32
def inv(a: ArrayLike) -> Array:
    """The inverse of each matrix. It is not finite at a singular one."""
    return jnp.linalg.inv(square_matrices(a))


@op(
    cases=[
        case(CONDITIONED("n n"), REALS("n k")).bench("core", n=512, k=64),
        case(PIVOTED("n n"), REALS("n")),
        case(CONDITIONED("b n n"), REALS("n")),
        case(CONDITIONED("b n n"), REALS("b n n")).bench("batch", b=256, n=16),
        case(CONDITIONED("n n"), REALS("b n k")),
        case(PIVOTED("b 1 n n"), REALS("1 m n k")),
        case(CONDITIONED("b m n n"), REALS("n k")),
        case(CONDITIONED("n n"), REALS("n 0")),
        case(CONDITIONED("161 161"), REALS("161")).only("float32"),
    ],
    dtypes=INEXACT,
)
@in_float32
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` with `a @ x = b`.

    A one-dimensional `b` is a vector, and any other is a batch of matrices that broadcasts with
    the batch of `a`. The result is not finite where `a` is singular.
    """
    return jnp.linalg.solve(*linear_system(a, b))


@op(
    cases=[
        case(DOMINANT("n n"), REALS("n k")).bench(n=512, k=256),
        case(DOMINANT("n n"), REALS("n"), lower=True),
        case(DOMINANT("b n n"), REALS("b n k"), trans="T"),
        case(DOMINANT("b n n"), REALS("n"), trans=2, lower=True),
        case(DOMINANT("n n"), REALS("b n k"), lower=True, unit_diagonal=True),
        case(DOMINANT("b 1 n n"), REALS("1 m n k"), trans="C", unit_diagonal=True),
        case(DOMINANT("n n"), REALS("n 0")),
    ],
    dtypes=INEXACT,
)
@in_float32
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """The `x` with `t @ x = b`, where `t` is a triangle of `a`, transposed as `trans` says.

    The entries that are not read have gradient 0: the other triangle, and the diagonal under
    `unit_diagonal`. As in JAX, the last three options exist for SciPy's sake and have no effect.
    """
    return jax.scipy.linalg.solve_triangular(square_matrices(a), b, trans, lower, unit_diagonal)


@op(
    cases=[
        case(DEFINITE("n n")).bench("core", n=512),
        case(DEFINITE("b n n"), upper=True).bench("batch", b=256, n=16),
        case(DEFINITE("n n"), symmetrize_input=False),
        case(DEFINITE("b 1 1"), upper=True, symmetrize_input=False),
        case(DEFINITE("161 161")).only("float32"),
        case(REALS("0 0")),
    ],
    dtypes=INEXACT,
    twin=in_float32(jnp.linalg.cholesky),
)
@in_float32
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower triangle `L` with `L @ L^H = a`, or `L^H` if `upper`.

    The Hermitian part of `a` is factored, so the gradient is Hermitian. Without
    `symmetrize_input` only the lower triangle is read, and it gets the whole gradient. The
    result is NaN where the matrix is not positive definite.
    """
    a = read_hermitian(square_matrices(a), "L", symmetrize_input)
    return jnp.linalg.cholesky(a, upper=upper, symmetrize_input=False)


@op(
    cases=[
        case(CONDITIONED("n+3 n+3")).bench("core", n=509),
        case(PIVOTED("b 5 5")).bench("batch", b=4096),
        case(CONDITIONED("b 3 3")).bench("3x3", b=65536),
        case(CONDITIONED("b m 2 2")),
        case(CONDITIONED("1 1")),
        case(values([[1.0, 2.0], [2.0, 4.0]])),
        case(REALS("b 0 0")),
        case(CONDITIONED("161 161")).only("float32"),
        case(GRADED("161 161")).only("float32"),
    ],
    dtypes=INEXACT,
)
@in_float32
def det(a: ArrayLike) -> Array:
    """The determinant.

    Its gradient is the cofactor matrix, at singular matrices too and where the determinant
    underflows. Second derivatives of a singular matrix larger than 3 x 3 are not supported.
    """
    return jnp.linalg.det(square_matrices(a))


@op(
    cases=[
        case(CONDITIONED("n n")).bench("core", n=512),
        case(PIVOTED("b n n"), method="lu").bench("batch", b=256, n=16),
        case(CONDITIONED("b m 2 2")),
        case(CONDITIONED("1 1")),
        case(REALS("0 n n")),
        case(CONDITIONED("161 161")).only("float32"),
    ],
    dtypes=INEXACT,
)
@in_float32
def slogdet(a: ArrayLike, *, method: str | None = None) -> tuple[Array, Array]:
    """`(sign, logabsdet)`, with `det(a) = sign * exp(logabsdet)`.

    A singular matrix gives `(0, -inf)` and has no finite gradient.
    """
    return jnp.linalg.slogdet(square_matrices(a), method=method)


@op(
    cases=[
        case(CONDITIONED("n+m n")).bench(m=768, n=256),
        case(CONDITIONED("b n n")).bench("batch", b=256, n=16),
        case(CONDITIONED("n n+m")),
        case(CONDITIONED("b n+m n"), mode="r"),
        case(CONDITIONED("b n+m n"), mode="complete"),
        case(CONDITIONED("n n+m"), mode="complete"),
        case(CONDITIONED("n 1")),
        case(REALS("0 m n")),
    ],
    dtypes=INEXACT,
)
@in_float32
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """`(Q, R)` with `a = Q @ R`, orthonormal columns in `Q` and `R` upper triangular.

    `mode` is "reduced", "complete" for a square `Q`, or "r" for `R` alone. The gradient needs
    the leading `min(m, n)` columns to be independent, but for the last of them in a real matrix
    that is not tall. It holds still the signs on the diagonal of `R`, which may jump.
    """
    if mode == "raw":
        raise NotImplementedError("mode 'raw' has no gradient")
    return jnp.linalg.qr(matrices(a), mode)


@op(
    cases=[
        case(PIVOTED("n n")).bench(n=512),
        case(PIVOTED("n+m n")),
        case(PIVOTED("n n+m"), permute_l=True),
        case(PIVOTED("1 n")),
        case(PIVOTED("161 170"), permute_l=True).only("float32"),
    ],
    dtypes=INEXACT,
)
@in_float32
def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """`(P, L, U)` with `a = P @ L @ U` by partial pivoting, or `(P @ L, U)` if `permute_l`.

    The permutation is a constant to the gradient, which needs every pivot that is divided by to
    be nonzero. As in JAX, the last two options exist for SciPy's sake and have no effect.
    """
    return jax.scipy.linalg.lu(matrices(a), permute_l)


@op(
    cases=[
        case(INDEFINITE("n n"), canonical=True).bench(n=256),
        case(DEFINITE("b n n"), canonical=True).bench("batch", b=256, n=8),
        case(INDEFINITE("n n"), symmetrize_input=False, canonical=True),
        case(INDEFINITE("b n n"), UPLO="U", symmetrize_input=False, canonical=True),
        case(INDEFINITE("1 1")),
        case(REALS("0 n n")),
    ],
    dtypes=INEXACT,
)
@in_float32
def eigh(
    a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True, *, canonical: bool = False
) -> tuple[Array, Array]:
    """`(eigenvalues, eigenvectors)` of the Hermitian part of `a`, in ascending order.

    Without `symmetrize_input`, the triangle that `UPLO` names is read instead. Each vector's sign
    or phase is JAX's, which varies with the dtype and the device, and the gradient holds it
    still. `canonical` makes each vector's largest entry real and positive instead.

    At eigenvalues that repeat, exactly or within 32 ulps, the gradient is right for a function of
    the eigenvalues alone. One that uses any vector has a gradient that the cotangents do not
    determine, and gets NaN, unless it leaves out the repeated vectors and rounding has parted their
    values. `hermitian_function` is right there: write `V f(w) V^H` as `hermitian_function(f, a)`,
    and a projector as `hermitian_function(lambda w: w > cut, a)`. In forward mode, the repeated
    vectors have NaN tangents.
    """
    check_choice("UPLO", UPLO, None, "L", "U")
    a = read_hermitian(square_matrices(a), UPLO, symmetrize_input)
    result = jnp.linalg.eigh(a, UPLO, symmetrize_input=False)
    v = result.eigenvectors
    return result._replace(eigenvectors=v * jnp.conj(phases(v))) if canonical else result


@op(
    cases=[
        case(INDEFINITE("n n")).bench(n=256),
        case(DEFINITE("b n n"), symmetrize_input=False),
        case(INDEFINITE("n n"), UPLO="U", symmetrize_input=False),
        case(INDEFINITE("b 1 1")),
        case(REALS("0 n n")),
    ],
    dtypes=INEXACT,
    twin=in_float32(jnp.linalg.eigvalsh),
)
@in_float32
def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The eigenvalues of the Hermitian part of `a`, in ascending order.

    Without `symmetrize_input`, the triangle that `UPLO` names is read instead. Each copy of a
    repeated eigenvalue gives its cotangent to one eigenvector, as `sort` does to one entry.
    """
    return eigh(a, UPLO, symmetrize_input)[0]


@op(
    cases=[
        case(CONDITIONED("n+m n"), full_matrices=False, canonical=True).bench(m=384, n=128),
        case(CONDITIONED("b n n"), canonical=True).bench("batch", b=256, n=8),
        case(CONDITIONED("b n n+m"), full_matrices=False, canonical=True),
        case(CONDITIONED("n+m n"), canonical=True),
        case(CONDITIONED("n n+m"), canonical=True),
        case(CONDITIONED("m n"), compute_uv=False),
        case(INDEFINITE("b n n"), hermitian=True, canonical=True),
        case(INDEFINITE("n n"), compute_uv=False, hermitian=True),
        case(REALS("0 m n"), full_matrices=False),
    ],
    dtypes=INEXACT,
)
@in_float32
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
    *,
    canonical: bool = False,
) -> Any:
    """`(U, S, Vh)` with `a = U @ diag(S) @ Vh` and `S` descending, or `S` alone.

    Signs, phases and the basis of the extra vectors of `full_matrices` are JAX's, which vary with
    the dtype and the device. The gradient holds signs and phases still, and is NaN for a function
    that depends on that basis. `canonical` makes the largest entry of each column of `U` real and
    positive, and takes the extra vectors from `qr`, so that they have a gradient.

    At repeated singular values the gradient is as `eigh` states: right for a function of `S` alone,
    and NaN for one that uses vectors. `polar` gives `U @ Vh`, and is right there. A zero singular
    value counts as repeated unless the matrix is real and square.
    """
    a = square_matrices(a) if hermitian else matrices(a)
    if subset_by_index not in (None, (0, min(a.shape[-2:]))):
        raise NotImplementedError("subset_by_index must select every singular value")
    if canonical and compute_uv:
        return canonical_svd(a, full_matrices, hermitian)
    return jnp.linalg.svd(a, full_matrices, compute_uv, hermitian)


@op(
    cases=[
        case(CONDITIONED("n+m n")).bench(m=384, n=128),
        case(CONDITIONED("b n n+m")),
        case(CONDITIONED("n n")),
        case(CONDITIONED("1 n")),
        case(REALS("0 m n")),
    ],
    dtypes=INEXACT,
)
@in_float32
def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, in descending order. One that is exactly zero has slope 0."""
    return jnp.linalg.svdvals(matrices(x))


@op(
    cases=[
        case(CONDITIONED("n+m n")).bench(m=384, n=128),
        case(CONDITIONED("b n n+m")),
        case(CONDITIONED("n n")),
        case(INDEFINITE("b n n"), hermitian=True),
        case(nearly_singular(0.1)("b n+m+1 n+1"), rtol=0.15),
        case(nearly_singular(0)("n+1 n+m"), rcond=0.15),
        case(REALS("m 0")),
    ],
    dtypes=INEXACT,
    twin=in_float32(jnp.linalg.pinv),
    promote=False,
)
@in_float32
def pinv(
    a: ArrayLike,
    rtol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rcond: ArrayLike | None = None,
) -> Array:
    """The pseudo-inverse, which inverts the singular values above `rtol` times the largest.

    The default `rtol` is `10 * max(m, n) * eps`. The gradient holds the rank constant, and
    accounts for the singular values that are cut off, however large.
    """
    a = square_matrices(a) if hermitian else matrices(a)
    return pseudo_inverse(a, given_rtol(rtol, rcond), hermitian)


@op(
    cases=[
        case(CONDITIONED("n n")).bench(n=256),
        case(REALS("b 4 4")).only(*SINGLE_OR_DOUBLE).bench("batch", b=1024),
        case(UPPER("n n"), upper_triangular=True),
        case(DOMINANT("b 1 1"), max_squarings=2),
        case(values([[0.0, 0.0], [0.0, 0.0]])),
        case(REALS("0 n n")),
    ],
    dtypes=INEXACT,
    twin=_scipy("expm"),
    prepare=in_floats("A"),
)
@in_float32
def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """The matrix exponential, `I + A + A @ A / 2 + ...`.

    Under `upper_triangular` only that triangle is read. The result may be NaN where the 1-norm
    exceeds `2**(max_squarings + 4)`.
    """
    check_count("max_squarings", max_squarings)
    A = square_matrices(A)
    return exponential(jnp.triu(A) if upper_triangular else A, max_squarings + 4)


PRINCIPAL_BRANCH_CASES = [
    case(RIGHT_HALF_PLANE("n n")).bench(n=128),
    case(DEFINITE("b n n")).bench("batch", b=256, n=8),
    case(REPEATED("n n")),
    case(IDENTITY("b n n")),
    case(JORDAN_BLOCK),
    case(values([[-1.0, 2.0], [-2.0, -1.0]])).only("float32", "float64"),
    case(RIGHT_HALF_PLANE("1 1")),
    case(REALS("0 n n")),
]


@op(
    cases=PRINCIPAL_BRANCH_CASES,
    dtypes=INEXACT,
    limitations=NEEDS_SCHUR,
    prepare=in_floats("A"),
)
@in_float32
def sqrtm(A: ArrayLike, blocksize: int = 1) -> Array:
    """The principal square root: the `X` with `X @ X = A` whose eigenvalues have `real >= 0`.

    Unlike JAX's, it is real for a real matrix, and NaN where that has a negative eigenvalue; pass
    a complex matrix for the complex root. An eigenvalue that only rounding makes negative counts
    as zero. The gradient is right at repeated eigenvalues, and not finite at one that is zero.
    """
    check_blocksize(blocksize)
    return square_root(square_matrices(A))


@op(
    cases=PRINCIPAL_BRANCH_CASES,
    dtypes=INEXACT,
    limitations=NEEDS_SCHUR,
    prepare=in_floats("A"),
)
@in_float32
def logm(A: ArrayLike) -> Array:
    """The principal logarithm: the `X` with `expm(X) = A` whose eigenvalues have `abs(imag) <= pi`.

    It is real for a real matrix, and NaN where that has a negative eigenvalue; pass a complex
    matrix for the complex logarithm. It is NaN at a singular matrix. The gradient is right at
    repeated eigenvalues.
    """
    return logarithm(square_matrices(A))


def _decay(w: Array, time: Array) -> Array:
    return jnp.exp(-time * w)


def _phase(w: Array, time: Array) -> Array:
    return jnp.exp(1j * time * w)


def _with_closure_as_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    a = square_matrices(arguments["a"])
    f, args = elementwise(arguments["f"], a, arguments.get("args", ()))
    return {"f": f, "a": a, "args": args}


@op(
    cases=[
        case(jnp.log, DEFINITE("n n")).bench(n=256),
        case(jnp.sqrt, DEFINITE("b n n")).bench("batch", b=256, n=8),
        case(jnp.abs, INDEFINITE("n n")),
        case(jnp.log, IDENTITY("n n")),
        case(jnp.sqrt, REPEATED("b n n")),
        case(_decay, REPEATED("n n"), POSITIVE("").astype("real")),
        case(_phase, INDEFINITE("b n n"), POSITIVE("").astype("real")).only(*SINGLE_OR_DOUBLE),
        case(jnp.exp, INDEFINITE("1 1")),
        case(jnp.exp, REALS("0 n n")),
    ],
    dtypes=INEXACT,
    promote=False,
    prepare=_with_closure_as_arguments,
)
def hermitian_function(f: Callable[..., Any], a: ArrayLike, *args: ArrayLike) -> Array:
    """`V @ diag(f(w, *args)) @ V^H`, where `w, V = eigh(a)` is of the Hermitian part of `a`.

    `f` maps one real number to one number, which may be complex. Its slope comes from autodiff.
    First and second derivatives are right at close and repeated eigenvalues, and reach `args` and
    whatever `f` closes over. Third derivatives by `a` raise an error.
    """
    a = square_matrices(a)
    result = of_eigenvalues(lambda w: in_precision_of(w, f(w, *args)), hermitian_part(widened(a)))
    return result if jnp.iscomplexobj(result) else result.astype(a.dtype)


@op(
    cases=[
        case(CONDITIONED("n+m n")).bench(m=384, n=128),
        case(CONDITIONED("b n n"), side="left").bench("batch", b=4096, n=3),
        case(CONDITIONED("n n+m"), method="svd"),
        case(CONDITIONED("b n+m n"), side="left"),
        case(ISOMETRIC("n n+m"), side="left"),
        case(REPEATED("n n")),
        case(IDENTITY("b n n")),
        case(CONDITIONED("1 1")),
        case(REALS("0 m n")),
    ],
    dtypes=INEXACT,
    twin=in_float32(lambda a, side="right", **_: jax.scipy.linalg.polar(a, side, method="svd")),
    prepare=in_floats("a"),
)
@in_float32
def polar(
    a: ArrayLike,
    side: str = "right",
    *,
    method: str = "qdwh",
    eps: float | None = None,
    max_iterations: int | None = None,
) -> tuple[Array, Array]:
    """`(U, P)` with `a = U @ P`, or `P @ U` if `side` is "left".

    `U` has orthonormal columns or rows, and `P` is positive semidefinite. Both of JAX's methods
    give these factors, which come from `svd` here, so `eps` and `max_iterations` must be `None`.
    The gradient is right at repeated singular values. At one that is zero `U` jumps, and the
    gradient is NaN.
    """
    check_polar(side, method, eps, max_iterations)
    a = matrices(a)
    u = unitary_factor(a)
    return u, hermitian_part(product(adjoint(u), a) if side == "right" else product(a, adjoint(u)))
