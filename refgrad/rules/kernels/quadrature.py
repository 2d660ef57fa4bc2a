"""Gauss and Legendre's quadrature, for `logm` and `hermitian_function`."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from refgrad.core import Array


def mean_along(f: Callable[[Array], Array], start: Array, step: Array, nodes: int) -> Array:
    """The mean of `f(start + s * step)` for `s` from 0 to 1. `f` gets all nodes as one batch.

    They are Python numbers, since under `shard_map` a linear solve cannot close over a constant.
    """
    points, weights = (x.tolist() for x in np.polynomial.legendre.leggauss(nodes))
    samples = f(jnp.stack([start + (point + 1) / 2 * step for point in points]))
    return jnp.stack([weight / 2 * y for weight, y in zip(weights, samples)]).sum(0)
