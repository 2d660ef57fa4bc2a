"""`resize` as a band for each axis, with exact positions."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jax import Array, lax
from jax.image import ResizeMethod

from refgrad.ops.arguments.resampling import resize_method, resized_shape
from refgrad.rules.kernels.resampling import Band, resample, take

KEYS_SLOPE = -0.5
OPENCV_SLOPE = -0.75  # PyTorch's too, unless it antialiases


def forward(
    image: Array,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool,
    precision: lax.PrecisionLike,
) -> tuple[Array, None]:
    by_axis = bands(image.shape, resized_shape(image.shape, shape), method, antialias)
    if resize_method(method) is not ResizeMethod.NEAREST:
        return resample(image, by_axis, precision), None
    for axis, band in by_axis.items():
        image = take(image, band.sources[:, 0], axis)
    return image, None


def bands(
    old: Sequence[int], new: Sequence[int], method: str | ResizeMethod, antialias: bool
) -> dict[int, Band]:
    """The band of each axis whose size changes."""
    changed = ((axis, m, n) for axis, (m, n) in enumerate(zip(old, new)) if m != n)
    return {axis: _band(m, n, resize_method(method).name, antialias) for axis, m, n in changed}


def _band(size: int, count: int, method: str, antialias: bool) -> Band:
    rows = np.arange(count)[:, None]
    if method == "NEAREST" or not count:
        return Band((2 * rows + 1) * size // max(2 * count, 1), np.ones((count, 1)), size)
    # Positions are whole numbers, in units of 1 / (2 * count) of an old pixel.
    centres, pixel, new_pixel = (2 * rows + 1) * size, 2 * count, 2 * size
    unit = max(pixel, new_pixel) if antialias or method == "AREA" else pixel
    repeats_edges = method == "CUBIC_PYTORCH" and not antialias
    radius, weight_at = (2, partial(_cubic, OPENCV_SLOPE)) if repeats_edges else _FILTERS[method]
    reach = radius * unit // pixel + 1
    sources = centres // pixel + np.arange(-reach, reach + 1)
    distances = abs((2 * sources + 1) * count - centres)
    if method == "AREA":
        weights = np.clip(size + count - distances, 0, min(pixel, new_pixel))
    else:
        weights = np.where(distances < radius * unit, weight_at(distances / unit), 0)
    return Band.averaging(sources.clip(0, size - 1) if repeats_edges else sources, weights, size)


def _cubic(slope: float, d: np.ndarray) -> np.ndarray:
    """The interpolating cubic with this slope at distance 1."""
    return (d - 1) * np.where(d < 1, (slope + 2) * d**2 - d - 1, slope * (d - 2) ** 2)


def _lanczos(radius: int, d: np.ndarray) -> np.ndarray:
    return np.sinc(d) * np.sinc(d / radius)


# Each method's radius, and its weight as a function of distance.
_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "LINEAR": (1, lambda d: 1 - d),
    "AREA": (1, np.ones_like),
    "CUBIC": (2, partial(_cubic, KEYS_SLOPE)),
    "CUBIC_PYTORCH": (2, partial(_cubic, KEYS_SLOPE)),
    "LANCZOS3": (3, partial(_lanczos, 3)),
    "LANCZOS5": (5, partial(_lanczos, 5)),
}
