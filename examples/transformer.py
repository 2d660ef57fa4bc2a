"""A small causal transformer on refgrad's ops, whose gradients match its plain-JAX twin's.

The model takes its ops from a namespace, which is `refgrad` or `PLAIN`.
"""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import refgrad

HEAD_SIZE = 64


def plain_layer_norm(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-6) * scale + bias


def plain_rotary_embedding(x):
    frequencies = 10000.0 ** (-jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    angles = jnp.arange(x.shape[-3])[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def plain_linear_cross_entropy(x, w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)


PLAIN = SimpleNamespace(
    take=jnp.take,
    layer_norm=plain_layer_norm,
    dense=lambda x, w, b: x @ w + b,
    rotary_embedding=plain_rotary_embedding,
    dot_product_attention=jax.nn.dot_product_attention,
    gelu=jax.nn.gelu,
    linear_cross_entropy=plain_linear_cross_entropy,
)


def initial_parameters(rng, vocabulary=256, width=128, depth=2):
    def weights(inputs, outputs):
        return rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)

    def affine(inputs, outputs):
        return weights(inputs, outputs), np.zeros(outputs, np.float32)

    def norm():
        return np.ones(width, np.float32), np.zeros(width, np.float32)

    def block():
        projections = {name: affine(width, width) for name in ("query", "key", "value", "output")}
        mlp = {"up": affine(width, 4 * width), "down": affine(4 * width, width)}
        return {"attention norm": norm(), "mlp norm": norm(), **projections, **mlp}

    return {
        "embedding": rng.standard_normal((vocabulary, width), np.float32),
        "blocks": [block() for _ in range(depth)],
        "norm": norm(),
        "head": weights(width, vocabulary),
    }


def attention(ops, block, x):
    heads = (*x.shape[:-1], -1, HEAD_SIZE)
    q, k, v = (ops.dense(x, *block[name]).reshape(heads) for name in ("query", "key", "value"))
    q, k = ops.rotary_embedding(q), ops.rotary_embedding(k)
    mixed = ops.dot_product_attention(q, k, v, is_causal=True)
    return ops.dense(mixed.reshape(x.shape), *block["output"])


def mlp(ops, block, x):
    return ops.dense(ops.gelu(ops.dense(x, *block["up"])), *block["down"])


def loss(ops, parameters, tokens):
    """The mean cross entropy of predicting each token from those before it."""
    x = ops.take(parameters["embedding"], tokens[:, :-1], axis=0)
    for block in parameters["blocks"]:
        x += attention(ops, block, ops.layer_norm(x, *block["attention norm"]))
        x += mlp(ops, block, ops.layer_norm(x, *block["mlp norm"]))
    x = ops.layer_norm(x, *parameters["norm"])
    return ops.linear_cross_entropy(x, parameters["head"], tokens[:, 1:]).mean()


def main():
    rng = np.random.default_rng(0)
    parameters, tokens = initial_parameters(rng), rng.integers(256, size=(2, 201))
    (value, gradients), (plain_value, plain_gradients) = (
        jax.jit(jax.value_and_grad(partial(loss, ops)))(parameters, tokens)
        for ops in (refgrad, PLAIN)
    )
    errors = jax.tree.map(lambda a, b: abs(a - b).max() / abs(b).max(), gradients, plain_gradients)
    worst = np.max(jax.tree.leaves(errors))
    print(f"loss: refgrad {value:.6f}, plain JAX {plain_value:.6f}")
    print(f"each gradient matches within {worst:.0e} of its largest entry")
    np.testing.assert_allclose(value, plain_value, rtol=1e-5)
    assert worst < 1e-4


if __name__ == "__main__":
    main()
