"""The options of `resize`, `adaptive_avg_pool` and `grid_sample`."""

from collections.abc import Sequence
from typing import Any

from jax.image import ResizeMethod

from refgrad.core.dtypes import inexact, is_inexact
from refgrad.ops.arguments.sliding_windows import per_axis, sequence, whole_number


def resized_shape(image: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """`shape`, checked against the shape of the image."""
    shape = tuple(whole_number("shape", size) for size in sequence("shape", shape))
    if len(image) != len(shape) or any(size < 0 for size in shape):
        raise ValueError(f"shape must have a size for each axis of the image {image}, not {shape}")
    if any(new and not old for old, new in zip(image, shape)):
        raise ValueError(f"an empty axis of the image {image} cannot be resized to {shape}")
    return shape


def resize_method(method: str | ResizeMethod) -> ResizeMethod:
    return ResizeMethod.from_string(method) if isinstance(method, str) else ResizeMethod(method)


def float_image_if_interpolated(arguments: dict[str, Any]) -> dict[str, Any]:
    """An image of integers would give floats anyway, and as floats it reaches the kernel."""
    image = arguments["image"]
    if is_inexact(image) or resize_method(arguments["method"]) is ResizeMethod.NEAREST:
        return {}
    return {"image": inexact(image)}


def bin_counts(x: Sequence[int], output_shape: Sequence[int]) -> dict[int, int]:
    """The number of bins along each spatial axis of an array with the shape `x`."""
    rank = len(sequence("output_shape", output_shape))
    first = len(x) - 1 - rank
    if first < 0 or 0 in x[first:-1]:
        raise ValueError(
            f"x must be [*batch, *space, C], with pixels to pool to {output_shape}, not {x}"
        )
    return dict(enumerate(per_axis("output_shape", output_shape, rank), first))


def check_grid(x: Sequence[int], grid: Sequence[int], mode: str, padding_mode: str) -> None:
    if len(x) < 3 or len(grid) < 2 or grid[0] != x[0] or grid[-1] != len(x) - 2 or 0 in x[1:-1]:
        raise ValueError(
            f"x must be [N, *space, C] with some pixels, and grid [N, *points, len(space)], "
            f"not {x} and {grid}"
        )
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f"mode must be 'bilinear' or 'nearest', not {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f"padding_mode must be 'zeros', 'border' or 'reflection', not {padding_mode!r}"
        )
