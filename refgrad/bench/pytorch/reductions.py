"""The reductions and the cumulative ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from refgrad.bench.pytorch.common import Axis, Functions, axes_of, merged, require


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        require(axis != (), "a reduction over no axis")
        return function(a, dim=axes_of(a, axis), keepdim=keepdims)

    return reduced


def _along_one_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a reduction that takes no tuple of axes."""

    def reduced(a: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
        if len(dim) == 1:
            return function(a, dim=dim[0], keepdim=keepdim)
        y = function(merged(a, dim), dim=-1)
        return y.reshape([1 if i in dim else n for i, n in enumerate(a.shape)]) if keepdim else y

    return _reduction(reduced)


def _spread(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def spread(a: Tensor, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        return function(a, axis, correction=ddof, keepdim=keepdims)

    return spread


def _median(a: Tensor, **options: Any) -> Tensor:
    """`torch.median` gives the lower of the middle two."""
    require(a.dtype in (torch.float32, torch.float64), "quantiles in this dtype")
    return torch.quantile(a, 0.5, **options)


def _norm(x: Tensor, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return torch.linalg.norm(x, ord, axis, keepdims)


def _trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return torch.diagonal(a, int(offset), axis1, axis2).sum(-1)


def _running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, axis=None: function(a.flatten(), 0) if axis is None else function(a, axis)


def _reversible(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scanned(operand: Tensor, axis: int = 0, reverse: bool = False) -> Tensor:
        return function(operand.flip(axis), axis).flip(axis) if reverse else function(operand, axis)

    return scanned


def _diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    edge = list(a.shape)
    edge[axis] = 1
    ends = (x if x is None or x.ndim else x.expand(edge) for x in (prepend, append))
    return torch.diff(a, n, axis, *ends)


def _linear_recurrence(a: Tensor, b: Tensor) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    require(len(b), "a stack of nothing")
    states = [torch.zeros_like(b[0])]
    for decay, step in zip(a.unbind(), b.unbind()):
        states.append(torch.addcmul(step, decay, states[-1]))
    return torch.stack(states[1:])


FUNCTIONS: Functions = {
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "logsumexp": _reduction(torch.logsumexp),
    "prod": _along_one_axis(torch.prod),
    "median": _along_one_axis(functools.partial(_median, interpolation="midpoint")),
    "var": _spread(torch.var),
    "std": _spread(torch.std),
    "norm": _norm,
    "trace": _trace,
    "cumsum": _running(torch.cumsum),
    "cumprod": _running(torch.cumprod),
    "cummax": _reversible(lambda x, axis: torch.cummax(x, axis).values),
    "cummin": _reversible(lambda x, axis: torch.cummin(x, axis).values),
    "cumlogsumexp": _reversible(torch.logcumsumexp),
    "diff": _diff,
    "linear_recurrence": _linear_recurrence,
}
