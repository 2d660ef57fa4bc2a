"""The backward pass that all normalizations share. Each keeps only its input and statistics."""

from jax import Array
from jax.typing import ArrayLike

from refgrad.ops.arguments.axes import Axes, other_axes, sums
from refgrad.ops.formulas.exponentials import masked
from refgrad.rules.kernels.normalizers import Normalizer, along
from refgrad.rules.numerics.moments import Sample

Cotangents = tuple[Array, Array | None, Array | None]


def projected(
    h: Array, y: Array, normalize: Normalizer, means: tuple[ArrayLike, Array], sample: Sample
) -> Array:
    """`(h - mean(h) - y * mean(h * y)) / deviation`, given the two means."""
    shift, stretch = means
    through_statistics = masked(shift + y * stretch, sample.where, 0)
    return (h - through_statistics) * (normalize.gain * normalize.moments.zoom)


def per_example(
    g: Array, x: Array, scale: Array | None, normalize: Normalizer, axes: Axes, *, centered: bool
) -> Cotangents:
    """The cotangents of x, scale and bias, where the statistics run over the features."""
    y, sample = normalize(x), Sample(axes)
    h = g if scale is None else g * along(scale, x, axes)
    terms = [h * y, h] if centered else [h * y]
    stretch, *shift = (total / sample.size(x) for total in sums(terms, axes))
    dx = projected(h, y, normalize, (shift[0] if centered else 0, stretch), sample)
    examples = other_axes(axes, x.ndim)
    dscale, *dbias = (t.squeeze(examples) for t in sums([g * y, g][: len(terms)], examples))
    return dx, dscale, dbias[0] if centered else None


def per_channel(
    g: Array, x: Array, scale: Array | None, normalize: Normalizer, sample: Sample, axis: int
) -> Cotangents:
    """The same where the statistics run across the features, so that two sums serve all three."""
    y = normalize(x)
    dbias, dscale = sums([g, g * y], sample.axes)
    weight = 1 if scale is None else along(scale, x, (axis,))
    shift, stretch = (sample.pooled(t * weight) / sample.size(x) for t in (dbias, dscale))
    dx = projected(g * weight, y, normalize, (shift, stretch), sample)
    rest = other_axes((axis,), x.ndim)
    return dx, dscale.sum(rest), dbias.sum(rest)
