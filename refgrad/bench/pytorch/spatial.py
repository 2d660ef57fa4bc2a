"""The spatial ops. Permuting `[N, *space, C]` gives PyTorch's channels-last format with no copy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from refgrad.bench.pytorch.common import Functions, listed, require

Margins = list[tuple[int, int]]

INTERPOLATIONS = {
    "nearest": "nearest-exact",
    "linear": "bilinear",
    "bilinear": "bilinear",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}


def _kernel(name: str, rank: int) -> Callable[..., Tensor]:
    """The function of this name and spatial rank, on arrays with channels last and any batch."""
    require(1 <= rank <= 3, "this many spatial axes")

    def call(x: Tensor, *args: Any, **options: Any) -> Tensor:
        batch = x.shape[: -rank - 1]
        x = x.reshape(math.prod(batch), *x.shape[-rank - 1 :]).movedim(-1, 1)
        y = getattr(F, f"{name}{rank}d")(x, *args, **options).movedim(1, -1)
        return y.reshape(*batch, *y.shape[1:])

    return call


def _margins(x: Tensor, padding: Any, spans: Sequence[int], strides: Sequence[int]) -> Margins:
    if not isinstance(padding, str):
        return [listed(pair, 2) for pair in listed(padding, len(spans))]
    if padding == "VALID":
        return [(0, 0)] * len(spans)
    sizes = x.shape[-len(spans) - 1 : -1]
    totals = [max(span - 1 - (n - 1) % s, 0) for n, span, s in zip(sizes, spans, strides)]
    lows = [(total + (padding == "SAME_LOWER")) // 2 for total in totals]
    return [(low, total - low) for low, total in zip(lows, totals)]


def _padded(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    return F.pad(x, [0, 0, *(n for pair in reversed(margins) for n in pair)], value=value)


def _own_padding(margins: Margins, limits: Sequence[float]) -> list[int] | None:
    """The margins as a kernel's `padding`, if it can take them: even, and within its limits."""
    fits = all(0 <= low == high <= limit for (low, high), limit in zip(margins, limits))
    return [low for low, _ in margins] if fits else None


def _conv(
    x: Tensor,
    w: Tensor,
    *,
    strides: Any = 1,
    padding: Any = "SAME",
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    rank = w.ndim - 2
    strides, dilation = listed(strides, rank), listed(dilation, rank)
    margins = _margins(x, padding, [(k - 1) * d + 1 for k, d in zip(w.shape, dilation)], strides)
    own = _own_padding(margins, [math.inf] * rank)
    x, w = x if own else _padded(x, margins), w.movedim((-1, -2), (0, 1))
    return _kernel("conv", rank)(x, w, None, strides, own or 0, dilation, groups)


def _conv_transpose(
    lhs: Tensor,
    rhs: Tensor,
    strides: Sequence[int],
    padding: Any,
    rhs_dilation: Sequence[int] | None = None,
    *,
    transpose_kernel: bool = False,
) -> Tensor:
    rank = len(strides)
    dilation = rhs_dilation or [1] * rank
    reaches = [(k - 1) * d for k, d in zip(rhs.shape, dilation)]
    if isinstance(padding, str):
        padding = [_transposed_margin(padding, *pair) for pair in zip(reaches, strides)]
    w = rhs.mT if transpose_kernel else rhs.flip(list(range(rank)))
    full = _kernel("conv_transpose", rank)(
        lhs, w.movedim((-2, -1), (0, 1)), stride=strides, dilation=dilation
    )
    return _padded(full, [(low - r, high - r) for (low, high), r in zip(padding, reaches)])


def _transposed_margin(padding: str, reach: int, stride: int) -> tuple[int, int]:
    if padding == "VALID":
        return reach, max(reach, stride - 1)
    low = min(reach, (reach + stride) // 2)
    return low, reach + stride - 1 - low


def _pool(
    name: str, x: Tensor, window: Sequence[int], strides: Any, padding: Any, **options: bool
) -> Tensor:
    strides = strides or [1] * len(window)
    margins = _margins(x, padding, window, strides)
    own = _own_padding(margins, [k / 2 for k in window])
    require(own or options.get("count_include_pad", True), "uneven padding that does not count")
    x = x if own else _padded(x, margins, -math.inf if name == "max_pool" else 0)
    return _kernel(name, len(window))(x, window, strides, own or 0, **options)


def _max_pool(
    x: Tensor, window_shape: Sequence[int], strides: Any = None, padding: Any = "VALID"
) -> Tensor:
    return _pool("max_pool", x, window_shape, strides, padding)


def _avg_pool(
    x: Tensor,
    window_shape: Sequence[int],
    strides: Any = None,
    padding: Any = "VALID",
    count_include_pad: bool = True,
) -> Tensor:
    return _pool("avg_pool", x, window_shape, strides, padding, count_include_pad=count_include_pad)


def _adaptive_avg_pool(x: Tensor, output_shape: Sequence[int]) -> Tensor:
    return _kernel("adaptive_avg_pool", len(output_shape))(x, output_shape)


def _resize(image: Tensor, shape: Sequence[int], method: Any, antialias: bool = True) -> Tensor:
    if image.ndim == 2:
        return _resize(image[None, ..., None], (1, *shape, 1), method, antialias)[0, ..., 0]
    require(image.ndim == 4 and image.shape[::3] == tuple(shape[::3]), "resizing these axes")
    require(method in INTERPOLATIONS and all(shape), "this method, or an empty image")
    mode, shrinks = INTERPOLATIONS[method], any(new < old for new, old in zip(shape, image.shape))
    require(mode != "bicubic" or antialias, "this cubic filter without antialiasing")
    smooth = mode == "bicubic" or (mode == "bilinear" and antialias and shrinks)
    x = image.movedim(-1, 1)
    return F.interpolate(x, shape[1:3], mode=mode, antialias=smooth).movedim(1, -1)


def _grid_sample(x: Tensor, grid: Tensor, **options: Any) -> Tensor:
    require(x.ndim == grid.ndim and x.ndim in (4, 5), "grids of this rank")
    options = {"align_corners": False} | options
    return F.grid_sample(x.movedim(-1, 1), grid, **options).movedim(1, -1)


FUNCTIONS: Functions = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "global_avg_pool": lambda x: x.mean(tuple(range(1, x.ndim - 1))),
    "adaptive_avg_pool": _adaptive_avg_pool,
    "resize": _resize,
    "grid_sample": _grid_sample,
}
