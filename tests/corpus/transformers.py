"""One transformer in flax and in equinox, with a fault that can be planted in one layer.

The line that ends in a fault's name is the one that a report must name.
"""

from dataclasses import dataclass
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

FAULTS = ("factor", "tile", "nan")
TILE = 8


@dataclass(frozen=True)
class Size:
    layers: int = 6
    width: int = 256
    heads: int = 4
    vocabulary: int = 1024
    batch: int = 2
    length: int = 64


def _normalized(x):
    x = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
    return x * scale, scale


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x, weight, faulty):
    return (_normalized(x)[0] * weight).astype(x.dtype)


def rms_norm_bwd(faulty, saved, g):
    x, weight = saved
    unit, scale = _normalized(x)
    pulled = g.astype(jnp.float32) * weight
    dx = scale * (pulled - unit * jnp.mean(pulled * unit, -1, keepdims=True))
    dw = jnp.sum(g * unit, range(x.ndim - 1)) * (1.02 if faulty else 1)  # factor
    return dx.astype(x.dtype), dw.astype(weight.dtype)


rms_norm.defvjp(lambda x, weight, faulty: (rms_norm(x, weight, faulty), (x, weight)), rms_norm_bwd)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def swish(x, faulty):
    return x * jax.nn.sigmoid(x)


def swish_bwd(faulty, x, g):
    gate = jax.nn.sigmoid(x.astype(jnp.float32))
    dx = (g * gate * (1 + x * (1 - gate))).astype(x.dtype)
    return (dx.at[..., -TILE:, -TILE:].set(0) if faulty else dx,)  # tile


swish.defvjp(lambda x, faulty: (swish(x, faulty), x), swish_bwd)


def attend(qkv, real, heads, faulty):
    """Causal attention on keys of unit length. Those of the padding are zero."""
    q, k, v = (x.reshape(*x.shape[:-1], heads, -1) for x in jnp.split(qkv, 3, -1))
    real = real[..., None, None]
    k = k * real
    squares = jnp.sum(k * k, -1, keepdims=True)
    length = jnp.sqrt(squares if faulty else jnp.where(real, squares, 1))  # nan
    k = k / jnp.where(real, length, 1)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*qkv.shape[:-1], -1)


class FlaxBlock(nn.Module):
    size: Size
    fault: str | None

    @nn.compact
    def __call__(self, x, real):
        width, dense = self.size.width, partial(nn.Dense, param_dtype=x.dtype)
        first, second = (self.param(n, nn.initializers.ones, width, x.dtype) for n in ("n1", "n2"))
        qkv = dense(3 * width)(rms_norm(x, first, False))
        x += dense(width)(attend(qkv, real, self.size.heads, self.fault == "nan"))
        hidden = dense(4 * width)(rms_norm(x, second, self.fault == "factor"))
        return x + dense(width)(swish(hidden, self.fault == "tile"))


class FlaxModel(nn.Module):
    size: Size
    faults: tuple
    dtype: str

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.size.vocabulary, self.size.width, param_dtype=self.dtype)
        x = embed(tokens)
        for layer, fault in enumerate(self.faults):
            x = FlaxBlock(self.size, fault, name=f"block{layer}")(x, tokens > 0)
        return embed.attend(x)


class EquinoxBlock(eqx.Module):
    norms: list
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    heads: int = eqx.field(static=True)
    fault: str | None = eqx.field(static=True)

    def __init__(self, size, fault, dtype, key):
        width, self.heads, self.fault = size.width, size.heads, fault
        shapes = np.array([(1, 3), (1, 1), (1, 4), (4, 1)]) * width
        self.norms = [jnp.ones(width, dtype) for _ in range(2)]
        self.qkv, self.out, self.up, self.down = (
            eqx.nn.Linear(*shape, dtype=dtype, key=key)
            for shape, key in zip(shapes.tolist(), jax.random.split(key, 4))
        )

    def __call__(self, x, real):
        qkv = jax.vmap(self.qkv)(rms_norm(x, self.norms[0], False))
        x += jax.vmap(self.out)(attend(qkv, real, self.heads, self.fault == "nan"))
        hidden = jax.vmap(self.up)(rms_norm(x, self.norms[1], self.fault == "factor"))
        return x + jax.vmap(self.down)(swish(hidden, self.fault == "tile"))


class EquinoxModel(eqx.Module):
    embedding: jax.Array
    blocks: list

    def __init__(self, size, faults, dtype, key):
        first, *keys = jax.random.split(key, size.layers + 1)
        shape = size.vocabulary, size.width
        self.embedding = jax.random.normal(first, shape, dtype) / size.width**0.5
        self.blocks = [EquinoxBlock(size, f, dtype, key) for f, key in zip(faults, keys)]

    def __call__(self, tokens):
        x = self.embedding[tokens]
        for block in self.blocks:
            x = block(x, tokens > 0)
        return x @ self.embedding.T


def transformer(library, dtype, fault=None, layer=3, size=Size()):
    """A loss, its arguments, and the name by which a report must know the faulty layer."""
    faults = tuple(fault if n == layer else None for n in range(size.layers))
    tokens = np.random.default_rng(0).integers(1, size.vocabulary, (size.batch, size.length))
    tokens[-1, -3:] = 0
    if library == "flax":
        module = FlaxModel(size, faults, dtype)
        model, apply = jax.jit(module.init)(jax.random.key(0), tokens), module.apply
    else:
        model = EquinoxModel(size, faults, jnp.dtype(dtype), jax.random.key(0))

        def apply(model, tokens):
            return jax.vmap(model)(tokens)

    def loss(model, tokens):
        scores = jax.nn.log_softmax(apply(model, tokens).astype(jnp.float32))
        chosen = jnp.take_along_axis(scores[:, :-1], tokens[:, 1:, None], -1)
        return -jnp.mean(chosen, where=tokens[:, 1:, None] > 0)

    return loss, (model, tokens), f"block{layer}" if library == "flax" else f"blocks[{layer}]"


def is_named(origin, fault, layer):
    lines = [line.text for line in (origin.line, origin.in_rule) if line] if origin else []
    return (
        any(text.endswith(f"# {fault}") for text in lines) and layer in origin.layer + origin.near
    )
