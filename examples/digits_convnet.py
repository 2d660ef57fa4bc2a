"""Trains a depthwise convolutional network on scikit-learn's digits, beside its plain-JAX twin.

The model takes its ops from a namespace, which is `refgrad` or `PLAIN`.
"""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn.datasets import load_digits

import refgrad


def plain_conv(x, w, groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def plain_max_pool(x, window_shape, strides):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, *window_shape, 1), (1, *strides, 1), "VALID")


PLAIN = SimpleNamespace(
    conv=plain_conv,
    max_pool=plain_max_pool,
    global_avg_pool=lambda x: x.mean((1, 2)),
    dense=lambda x, w, b: x @ w + b,
    silu=jax.nn.silu,
    mean=jnp.mean,
    softmax_cross_entropy_with_integer_labels=optax.softmax_cross_entropy_with_integer_labels,
)


def initial_parameters(rng, channels=1, widths=(16, 32, 64), classes=10):
    def weights(*shape):
        return rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype(np.float32)

    def affine(inputs, outputs):
        return weights(inputs, outputs), np.zeros(outputs, np.float32)

    return {
        "stem": weights(3, 3, channels, widths[0]),
        "blocks": [(weights(3, 3, 1, m), affine(m, n)) for m, n in pairwise(widths)],
        "head": affine(widths[-1], classes),
    }


def logits(ops, parameters, images):
    x = ops.silu(ops.conv(images, parameters["stem"]))
    for depthwise, pointwise in parameters["blocks"]:
        x = ops.conv(x, depthwise, groups=x.shape[-1])
        x = ops.silu(ops.dense(x, *pointwise))
        x = ops.max_pool(x, (2, 2), (2, 2))
    return ops.dense(ops.global_avg_pool(x), *parameters["head"])


def loss(ops, parameters, images, labels):
    predicted = logits(ops, parameters, images)
    return ops.mean(ops.softmax_cross_entropy_with_integer_labels(predicted, labels))


def train(ops, parameters, batches):
    """The trained parameters, and the loss at each step."""
    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(parameters, state, batch):
        value, gradients = jax.value_and_grad(partial(loss, ops))(parameters, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    state, curve = optimizer.init(parameters), []
    for batch in batches:
        parameters, state, value = step(parameters, state, batch)
        curve.append(value)
    return parameters, np.array(curve)


def main():
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = (digits.images[..., None] / 8 - 1).astype(np.float32), digits.target
    held_out, training = np.split(rng.permutation(len(images)), [300])
    batches = [(images[rows], labels[rows]) for rows in rng.choice(training, (300, 32))]
    parameters = initial_parameters(rng)

    trained, curve = train(refgrad, parameters, batches)
    _, plain_curve = train(PLAIN, parameters, batches)

    print("step  refgrad  plain JAX")
    for step in range(0, len(batches), 30):
        print(f"{step:4}  {curve[step]:7.4f}  {plain_curve[step]:9.4f}")
    guesses = jax.jit(partial(logits, refgrad))(trained, images[held_out]).argmax(-1)
    accuracy = np.mean(guesses == labels[held_out])
    print(
        f"held-out accuracy {accuracy:.1%}; curves differ by {abs(curve - plain_curve).max():.0e}"
    )
    np.testing.assert_allclose(curve[:20], plain_curve[:20], atol=1e-3)
    # Rounding now and then changes a pool's winner, so the two runs slowly drift apart.
    np.testing.assert_allclose(curve, plain_curve, atol=3e-2)
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
