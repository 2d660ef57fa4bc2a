"""The contractions, linear algebra and Fourier transforms."""

import functools
import string
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, linalg

from refgrad.bench.pytorch.common import Functions, listed, require


def _dense(x: Tensor, w: Tensor, b: Tensor | None = None, *, precision: Any = None) -> Tensor:
    if w.ndim == 2 and (b is None or b.ndim == 1):
        return F.linear(x, w.T, b)
    return x @ w if b is None else x @ w + b


def _bias_add(x: Tensor, b: Tensor, axis: int = -1) -> Tensor:
    return x + b.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _dot_general(lhs: Tensor, rhs: Tensor, numbers: Any, precision: Any = None) -> Tensor:
    left, right = list(string.ascii_lowercase[: lhs.ndim]), list(string.ascii_uppercase[: rhs.ndim])
    for pairs in numbers:
        for i, j in zip(*pairs):
            right[j] = left[i]
    batch = [left[i] for i in numbers[1][0]]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    return torch.einsum("{},{}->{}".format(*map("".join, (left, right, batch + free))), lhs, rhs)


def _tensordot(a: Tensor, b: Tensor, axes: Any = 2, *, precision: Any = None) -> Tensor:
    return torch.tensordot(a, b, axes if isinstance(axes, int) else [*map(listed, axes)])


def _cross(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    return linalg.cross(*torch.broadcast_tensors(a, b), dim=axis)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch may take a matrix `b` for a batch of vectors, unless it has as many axes as `a`."""
    return linalg.solve(a, b if b.ndim == 1 else b[(None,) * (a.ndim - b.ndim)])


def _solve_triangular(
    a: Tensor, b: Tensor, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else a.mH, not lower
    columns = b[:, None] if b.ndim == 1 else b
    x = linalg.solve_triangular(a, columns, upper=not lower, unitriangular=unit_diagonal)
    return x[..., 0] if b.ndim == 1 else x


def _hermitian(a: Tensor) -> Tensor:
    return (a + a.mH) / 2


def _phases(vectors: Tensor) -> Tensor:
    return torch.sgn(vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)))


def _qr(a: Tensor, mode: str = "reduced") -> Any:
    require(mode != "complete" or a.shape[-2] <= a.shape[-1], "a gradient of the complete QR")
    return linalg.qr(a).R if mode == "r" else tuple(linalg.qr(a))


def _lu(a: Tensor, permute_l: bool = False) -> tuple[Tensor, ...]:
    p, lower, upper = linalg.lu(a)
    return (p @ lower, upper) if permute_l else (p.real, lower, upper)


def _eigh(a: Tensor, *, canonical: bool = False) -> tuple[Tensor, Tensor]:
    w, v = linalg.eigh(_hermitian(a))
    return w, v * _phases(v).conj() if canonical else v


def _svd(
    a: Tensor, full_matrices: bool = True, *, compute_uv: bool = True, canonical: bool = False
) -> Any:
    if not compute_uv:
        return linalg.svdvals(a)
    require(not full_matrices or a.shape[-2] == a.shape[-1], "a gradient of the extra vectors")
    u, s, vh = linalg.svd(a, full_matrices=False)
    return (u * _phases(u).conj(), s, vh * _phases(u).mT) if canonical else (u, s, vh)


def _pinv(a: Tensor, rtol: Any = None, *, hermitian: bool = False, rcond: Any = None) -> Tensor:
    a = _hermitian(a) if hermitian else a
    return linalg.pinv(a, rtol=rcond if rtol is None else rtol, hermitian=hermitian)


def _along_one_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, n=None, axis=-1, norm=None: function(_filled(a), n, axis, norm)


def _along_several_axes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, s=None, axes=None, norm=None: function(_filled(a), s, axes, norm)


def _filled(a: Tensor) -> Tensor:
    require(a.numel(), "transforms of an empty batch")
    return a


def _not_in_half(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(a: Tensor, *args: Any, **kwargs: Any) -> Any:
        require(a.dtype not in (torch.float16, torch.bfloat16), "this op in half precision")
        return function(a, *args, **kwargs)

    return checked


IN_FULL_PRECISION: Functions = {
    "inv": lambda a: linalg.inv(a),
    "solve": _solve,
    "solve_triangular": _solve_triangular,
    "cholesky": lambda a, *, upper=False: linalg.cholesky(_hermitian(a), upper=upper),
    "det": lambda a: linalg.det(a),
    "slogdet": lambda a, *, method=None: tuple(linalg.slogdet(a)),
    "qr": _qr,
    "lu": _lu,
    "eigh": _eigh,
    "eigvalsh": lambda a: linalg.eigvalsh(_hermitian(a)),
    "svd": _svd,
    "svdvals": lambda x: linalg.svdvals(x),
    "pinv": _pinv,
    "expm": lambda A: linalg.matrix_exp(A),
    **{n: _along_one_axis(getattr(torch.fft, n)) for n in ("fft", "ifft", "rfft", "irfft")},
    **{n: _along_several_axes(getattr(torch.fft, n)) for n in ("fftn", "ifftn", "rfftn", "irfftn")},
}

# On the CPU, every `precision` is the highest.
FUNCTIONS: Functions = {
    "matmul": lambda a, b, *, precision=None: a @ b,
    "dense": _dense,
    "bias_add": _bias_add,
    "dot_general": _dot_general,
    "einsum": lambda subscripts, *operands, precision=None: torch.einsum(subscripts, *operands),
    "tensordot": _tensordot,
    "outer": lambda a, b: torch.outer(a.flatten(), b.flatten()),
    "kron": lambda a, b: torch.kron(a, b),
    "cross": _cross,
    **{name: _not_in_half(function) for name, function in IN_FULL_PRECISION.items()},
}
