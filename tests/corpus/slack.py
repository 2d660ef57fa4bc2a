"""Faults below the coarsest rounding, each with its mended twin. The labels are model-labelled."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from tests.corpus.cases import BF16, F32, integers, normal, on_host, rule_with
from tests.corpus.registry import Registry

F8 = jnp.float8_e4m3fn
CASES = Registry()
sound, faulty, pair = CASES.sound, CASES.faulty, CASES.pair


def up(*xs):
    return [jnp.asarray(x).astype(F32) for x in xs]


def rule(forward, backward):
    """Saves its arguments; `backward(g, *args)` returns their cotangents, cast to their dtypes."""

    def bwd(args, g):
        ds = backward(g, *args)
        return tuple(None if d is None else d.astype(x.dtype) for d, x in zip(ds, args))

    return rule_with(forward, lambda *a: (forward(*a), a), bwd)


def unary(forward, backward):
    return rule(lambda x: forward(x), lambda g, x: (backward(g, x),))


def in_kernel(f):
    """Run `f` as one block of a Pallas kernel in interpret mode."""

    def call(*args):
        likes, tree = jax.tree.flatten(jax.eval_shape(f, *args))

        def kernel(*refs):
            ys = jax.tree.leaves(f(*(ref[...] for ref in refs[: len(args)])))
            for ref, y in zip(refs[len(args) :], ys):
                ref[...] = y

        likes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in likes]
        return tree.unflatten(pl.pallas_call(kernel, likes, interpret=True)(*args))

    return call


def plain_cross_entropy(z, labels, smoothing=0.0):
    (z,) = up(z)
    hot = lax.broadcasted_iota(jnp.int32, z.shape, 1) == labels[:, None]
    target = hot.astype(z.dtype) * (1 - smoothing) + smoothing / z.shape[1]
    return jax.nn.logsumexp(z, -1) - (target * z).sum(-1)


def fused_cross_entropy(dtype, covered=1000, smoothing=0.0, uniform_term=True):
    """1,000 classes; the backward kernel writes the first `covered` columns."""

    def backward(g, z, labels):
        column = lax.broadcasted_iota(jnp.int32, z.shape, 1)
        target = (column == labels[:, None]) * (1 - smoothing) + uniform_term * smoothing / 1000
        dz = g[:, None] * (jax.nn.softmax(z.astype(F32)) - target)
        return jnp.where(column < covered, dz, 0).astype(z.dtype)

    forward = lambda z, labels: plain_cross_entropy(z, labels, smoothing)
    fn = rule(forward, lambda *a: (in_kernel(backward)(*a), None))
    return fn, (normal(0, 8, 1000, dtype=dtype), integers(1, 512, 8))


def deq(stop):
    w = normal(4, 8, 8, scale=0.2)

    def forward(b):
        return lax.fori_loop(0, 200, lambda _, z: jnp.tanh(w @ z + b), jnp.zeros_like(b))

    def backward(g, b):
        slope = 1 - forward(b) ** 2
        step = lambda s: (g + w.T @ (slope * s[0]), s[0], s[2] + 1)
        going = lambda s: (jnp.abs(s[0] - s[1]).max() > stop(g)) & (s[2] < 200)
        return slope * lax.while_loop(going, step, (g, jnp.zeros_like(g), 0))[0]

    return unary(forward, backward), (normal(0, 8, scale=0.5),)


@pair(False, True, culprit=0)
def f32_loss_beside_bf16_output(bug):
    """The float32 loss is a mean over 125 real tokens; its rule divides by all 128."""
    mask = (np.arange(128) < 125).astype(np.float32)[:, None]
    loss = unary(
        lambda x: jnp.sum(mask * x * x) / 125, lambda g, x: g * mask * 2 * x / (128 if bug else 125)
    )
    return lambda x, h: (loss(x), jnp.tanh(h).astype(BF16)), (normal(0, 128, 4), normal(1, 16))


@pair(False, True, culprit=0)
def f16_mse_missing_factor_two(bug):
    """Half the true gradient, as every step with the usual loss scale of 2^15 would show."""
    target = normal(1, 512, 512, scale=0.003, dtype=np.float16)
    forward = lambda x: jnp.mean((x.astype(F32) - target) ** 2)
    backward = lambda g, x: g * (1 if bug else 2) * (x.astype(F32) - target) / x.size
    return unary(forward, backward), (normal(0, 512, 512, scale=0.003, dtype=np.float16),)


@pair(False, True, culprit=0)
def bf16_aux_loss_among_many_outputs(bug):
    """Twelve heads and a balancing loss; the rule ignores the loss's cotangent."""

    def forward(x):
        heads = [x * (1 + i / 8) for i in range(12)]
        return heads, 0.1 * jnp.mean(x.astype(F32) ** 2)

    def backward(g, x):
        dx = sum(h.astype(F32) * (1 + i / 8) for i, h in enumerate(g[0]))
        return dx if bug else dx + g[1] * 0.2 * x.astype(F32) / x.size

    return unary(forward, backward), (normal(0, 16, 8, dtype=BF16),)


@pair(False, True, culprit=0)
def bf16_kernel_drops_vocabulary_remainder(bug):
    """Tiles of 512 over 1,000 classes: 488 of every row's logits get no gradient."""
    return fused_cross_entropy(BF16, covered=512 if bug else 1000)


@pair(False, True, culprit=0)
def host_adjoint_wrong_sign_in_si_units(bug):
    """A beam's deflection by (load, length, Young's modulus). The modulus gets the wrong sign."""
    span = np.linspace(0.1, 1, 6).astype(np.float32)

    def forward(p):
        return p[0] * (p[1] * span) ** 3 / (3e-6 * p[2])

    def adjoint(xp, g, p):
        total = xp.sum(g * p[0] * (p[1] * span) ** 3 / (3e-6 * p[2]))
        return total * xp.asarray([1, 3, 1 if bug else -1], p.dtype) / p

    return unary(forward, on_host(adjoint)), (np.array([1e3, 2.0, 2e11], np.float32),)


@pair(False, True, culprit=None)
def tile_skipped_if_any_cotangent_is_zero(bug):
    """Means to skip rows of padding, but tests `all` for `any`. After a ReLU, all is skipped."""

    def backward(g, x, w):
        live = (jnp.all if bug else jnp.any)(g != 0, -1, keepdims=True)
        g = jnp.where(live, g, 0)
        return g @ w.T, x.T @ g

    return rule(lambda x, w: x @ w, backward), (normal(0, 8, 16), normal(1, 16, 12))


@pair(False, True, culprit=0)
def adjoint_stops_at_absolute_tolerance(bug):
    """Stops at a change of 1e-6, so under a mean over a million terms it hardly iterates."""
    return deq((lambda g: 1e-6) if bug else (lambda g: 2e-7 * jnp.abs(g).max()))


def fp8_linear(unscale):
    def forward(x, w):
        return (x * 16).astype(F8).astype(F32) @ (w * 16).astype(F8).astype(F32) / 256

    def backward(g, x, w):
        xq, wq = ((a * 16).astype(F8).astype(F32) for a in (x, w))
        return g @ wq.T / 16, xq.T @ g / unscale

    return rule(forward, backward), (normal(0, 8, 16), normal(1, 16, 8))


@pair(False, True, culprit=1)
def fp8_weight_gradient_uses_stale_scale(bug):
    """The weight's gradient is unscaled by 8 and not by 16."""
    return fp8_linear(8 if bug else 16)


def batch_norm(dtype, kernel=lambda f: f):
    def forward(z):
        c = up(z)[0] - up(z)[0].mean(0)
        return (c * lax.rsqrt((c * c).mean(0) + 1e-5)).astype(z.dtype)

    def backward(g, z):
        g, c = up(g, z)
        c, inv_n = c - c.mean(0), 1.0 / len(z)
        r = lax.rsqrt((c * c).mean(0) + 1e-5)
        return r * (g - inv_n * g.sum(0) - c * r * inv_n * (g * c * r).sum(0))

    norm = unary(forward, kernel(backward))
    args = normal(0, 24, 6, dtype=dtype), normal(1, 6, 5, dtype=dtype), normal(2, 5, dtype=dtype)
    return lambda x, w, b: norm(x @ w + b), args


@sound()
def bias_before_batch_norm():
    """The textbook rule, with `inv_n = 1.0 / 24`. The bias's true gradient is 0."""
    return batch_norm(np.float32)


@sound()
def bf16_kernel_cross_entropy():
    """A fused backward kernel with label smoothing."""
    return fused_cross_entropy(BF16, smoothing=0.1)


@faulty(0)
def bf16_kernel_forgets_the_smoothing():
    """Each of 1,000 classes is off by 1e-4, which is nothing beside the label's slope."""
    return fused_cross_entropy(BF16, smoothing=0.1, uniform_term=False)
