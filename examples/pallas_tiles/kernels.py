"""A Pallas kernel with a planted fault that shows only when the last tile is not full.

    refgrad sweep examples/pallas_tiles/sweep.toml --out out/pallas

`scale` multiplies each column of `x` by a weight. The weights' gradient is a sum over rows, which
the backward kernel adds up a tile at a time. The last tile may reach past the last row, and only
`fixed_scale` leaves that part out.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

TILE = 8


def plain_scale(x, w):
    return x * w


def forward_kernel(x, w, y):
    y[...] = x[...] * w[...]


def backward_kernel(g, x, w, dx, dw, *, rows, masked):
    tile = pl.program_id(0)

    @pl.when(tile == 0)
    def _():
        dw[...] = jnp.zeros_like(dw)

    dx[...] = g[...] * w[...]
    products = g[...] * x[...]
    if masked:
        row = tile * TILE + jnp.arange(TILE)[:, None]
        products = jnp.where(row < rows, products, 0)
    dw[...] += products.sum(0)


def tiled(kernel, inputs, outputs):
    """Runs a kernel on each tile of rows. Every tile sees the whole of a vector."""
    rows, columns = inputs[0].shape
    blocks = {
        1: pl.BlockSpec((columns,), lambda tile: (0,)),
        2: pl.BlockSpec((TILE, columns), lambda tile: (tile, 0)),
    }
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs],
        grid=(pl.cdiv(rows, TILE),),
        in_specs=[blocks[x.ndim] for x in inputs],
        out_specs=[blocks[y.ndim] for y in outputs],
        interpret=True,
    )(*inputs)


def make_scale(masked):
    @jax.custom_vjp
    def scale(x, w):
        return tiled(forward_kernel, [x, w], [x])[0]

    def backward(saved, g):
        x, w = saved
        kernel = functools.partial(backward_kernel, rows=len(x), masked=masked)
        return tuple(tiled(kernel, [g, x, w], [x, w]))

    scale.defvjp(lambda x, w: (scale(x, w), (x, w)), backward)
    return scale


scale = make_scale(masked=False)
fixed_scale = make_scale(masked=True)
