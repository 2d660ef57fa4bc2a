"""Faults in hidden kernels, in rare paths, beside kinks and at touchy points, each with its mended
twin, and some sound library code. The labels are model-labelled, each confirmed against float64 or
closed form."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import pallas as pl

from tests.corpus.allowances import F8, F16, iterate, mixed, ramp, stored, wide
from tests.corpus.cases import (
    BF16,
    F32,
    integers,
    normal,
    row_mean,
    row_sum,
    rule,
    rule_with,
    unary,
    uniform,
)
from tests.corpus.programs import applied
from tests.corpus.recipes import foreign, foreign_backward
from tests.corpus.registry import Registry

CASES = Registry()
sound, pair = CASES.sound, CASES.pair


def silu_slope(x):
    s = 1 / (1 + np.exp(-x))
    return s * (1 + x * (1 - s))


def host_softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def marked(shape, index, factor):
    factors = np.ones(shape, np.float32)
    factors[index] = factor
    return factors


def with_symbolic_zeros(forward, backward):
    """`backward(g, moving, *args)` is told which arguments are differentiated."""
    fn = jax.custom_vjp(forward)

    def fwd(*args):
        values = [x.value for x in args]
        return forward(*values), (values, [() if x.perturbed else None for x in args])

    def bwd(saved, g):
        return backward(g, [flag is not None for flag in saved[1]], *saved[0])

    fn.defvjp(fwd, bwd, symbolic_zeros=True)
    return fn


def dense_zeros(g):
    return jnp.zeros(g.shape, g.dtype) if isinstance(g, SymbolicZero) else g


# ---------------------------------------------------------------- hidden rules


@pair(1.0, 1.05)
def foreign_channel_has_a_stale_scale(factor):
    """A foreign bfloat16 SiLU backward scales one channel of 32 by 5% too much."""
    scale = marked(32, -1, factor)
    fn = foreign_backward(jax.nn.silu, lambda g, x: g * silu_slope(x) * scale)
    return fn, (uniform(0, 0, 3, 16, 32, dtype=BF16),)


@pair(1.0, 1.06)
def foreign_head_has_another_temperature(factor):
    """A foreign bfloat16 softmax backward is 6% too large in one head of 32."""

    def backward(g, x):
        p = host_softmax(x)
        return p * (g - (g * p).sum(-1, keepdims=True)) * marked((32, 1, 1), 5, factor)

    return foreign_backward(jax.nn.softmax, backward), (normal(0, 32, 2, 16, dtype=BF16),)


@pair(24, 23)
def foreign_norm_miscounts_its_last_row(count):
    """A foreign bfloat16 norm's backward scales its last row by 24 / 23."""

    def backward(g, x):
        r = 1 / np.sqrt((x * x).mean(-1, keepdims=True))
        dx = r * (g - x * r * (g * x * r).mean(-1, keepdims=True))
        return dx * marked((32, 1), -1, 24 / count)

    fn = foreign_backward(lambda x: x * lax.rsqrt(row_mean(x * x)), backward)
    return fn, (normal(0, 32, 24, dtype=BF16),)


@pair(1.0, 1.01)
def foreign_float16_lane_is_one_percent_off(factor):
    """A foreign float16 backward is 1% too large in one lane."""
    fn = foreign_backward(jnp.exp, lambda g, x: g * np.exp(x) * marked(16, 0, factor))
    return fn, (normal(0, 16, 16, dtype=F16),)


@pair(1.0, 1.025)
def foreign_diagonal_is_off(factor):
    """A foreign bfloat16 backward handles the diagonal apart, and makes it 2.5% too large."""
    scale = 1 + (factor - 1) * np.eye(32)
    fn = foreign_backward(jnp.sin, lambda g, x: g * np.cos(x) * scale)
    return fn, (normal(0, 32, 32, dtype=BF16),)


@pair(1.0, 1.05)
def foreign_corner_tile_is_off(factor):
    """A foreign bfloat16 backward is 5% too large in its ragged corner tile."""
    scale = marked((36, 36), np.s_[32:, 32:], factor)
    fn = foreign_backward(jax.nn.silu, lambda g, x: g * silu_slope(x) * scale)
    return fn, (uniform(0, 0, 3, 36, 36, dtype=BF16),)


@pair(1.0, 0.8)
def foreign_outliers_beside_float8(factor):
    """Behind a float8 store, a foreign backward is 20% short on its path for outliers."""

    def backward(g, x):
        return g * np.where(np.abs(x) > 2.4, factor, 1)

    return foreign_backward(lambda x: stored(x, F8), backward), (normal(0, 16, 32),)


@pair(0.01, 0.0, culprit=None)
def foreign_forward_forgets_its_leak(leak):
    """A foreign bfloat16 forward is a plain ReLU, while its rule and reference are leaky."""
    fn = unary(
        lambda x: foreign(lambda x: np.where(x > 0, x, leak * x), x, x),
        lambda g, x: (wide(g) * jnp.where(x > 0, 1, 0.01)).astype(x.dtype),
    )
    options = {"reference": lambda x: jax.nn.leaky_relu(wide(x)).astype(x.dtype)}
    return fn, (normal(0, 8, 16, dtype=BF16),), options


@pair(0.0, 1e-4)
def foreign_float16_skips_small_cotangents(least):
    """A foreign float16 backward takes cotangents below 1e-4 for padding."""
    fn = foreign_backward(jnp.sin, lambda g, x: g * (np.abs(g) >= least) * np.cos(x))
    return fn, (normal(0, 8, 16, dtype=F16),)


@pair(1.0, 0.95)
def foreign_padded_path_forgets_a_scale(factor):
    """A foreign bfloat16 backward is 5% short on its path for batches with zero rows."""

    def backward(g, x):
        return g * np.cos(x) * (1 if g.any(-1).all() else factor)

    return foreign_backward(jnp.sin, backward), (normal(0, 8, 16, dtype=BF16),)


@pair(1.0, 1.05)
def foreign_bias_hides_a_visible_fault(factor):
    """The bias goes through a callback, while plain code makes one row of dx 5% too large."""

    def forward(x, b):
        return (jax.nn.silu(wide(x)) + wide(b)).astype(x.dtype)

    def backward(g, x, b):
        s = jax.nn.sigmoid(wide(x))
        dx = wide(g) * s * (1 + wide(x) * (1 - s)) * marked((32, 1), 0, factor)
        return dx.astype(x.dtype), foreign(lambda g: g.sum(0), b, g)

    args = uniform(0, 0, 3, 32, 16, dtype=BF16), normal(1, 16, dtype=BF16)
    return rule(forward, backward), args


@pair(1.0, 1.02)
def rounding_trick_beside_a_wrong_element(factor):
    """A bfloat16 backward reduces its angle by adding 1.5 * 2**23, and is 2% off in one column."""

    def backward(g, x):
        turns = x / (2 * np.pi)
        whole = lax.optimization_barrier(turns + 1.5 * 2**23) - 1.5 * 2**23
        return g * jnp.cos(2 * np.pi * (turns - whole)) * marked(32, 3, factor)

    return mixed(jnp.sin, backward), (normal(0, 4, 32, dtype=BF16),)


# ---------------------------------------------------------------- symbolic zeros


@pair(1.0, 1.02)
def frozen_gain_path_is_two_percent_off(factor):
    """With its gain frozen, a bfloat16 rule takes a path that is 2% too large."""

    def backward(g, moving, x, w):
        return (wide(g) * wide(w) * (1 if moving[1] else factor)).astype(BF16), g * x

    args = normal(0, 8, 8, dtype=BF16), normal(1, 8, 8, dtype=BF16)
    return with_symbolic_zeros(lambda x, w: x * w, backward), args


@pair(1.0, 0.0)
def unused_statistic_path_drops_a_result(kept):
    """Where two results of three are used, a fused path forgets the second."""

    def backward(gs, moving, x):
        a, b, c = map(dense_zeros, gs)
        fused = [isinstance(g, SymbolicZero) for g in gs] == [False, False, True]
        return (a * jnp.cos(x) + (kept if fused else 1) * 2 * b * x + c,)

    return with_symbolic_zeros(lambda x: (jnp.sin(x), x * x, x + 1), backward), (normal(0, 8),)


@pair(1.0, 0.0)
def frozen_experts_path_drops_the_skip(kept):
    """With both weights frozen and both inputs moving, a rule forgets the skip connection."""

    def backward(g, moving, x, y, v, w):
        skip = kept if moving == [True, True, False, False] else 1
        return g * (v + skip), g * w, g * x, g * y

    fn = with_symbolic_zeros(lambda x, y, v, w: x + x * v + y * w, backward)
    return fn, tuple(normal(i, 8) for i in range(4))


@pair(0.01, 0.0)
def frozen_slope_path_is_a_plain_relu(leak):
    """With its bias frozen, a bfloat16 leaky ReLU passes nothing to negative inputs."""

    def forward(x, b):
        return (jax.nn.leaky_relu(wide(x)) + wide(b)).astype(BF16)

    def backward(g, moving, x, b):
        slope = jnp.where(x > 0, 1, 0.01 if moving[1] else leak)
        return (wide(g) * slope).astype(BF16), g

    args = normal(0, 8, 8, dtype=BF16), normal(1, 8, 8, dtype=BF16)
    return with_symbolic_zeros(forward, backward), args


# ---------------------------------------------------------------- cotangents


@pair(jnp.abs, jnp.positive)
def scale_from_a_signed_maximum(size):
    """A backward scales by its cotangent's maximum, and is NaN if that is negative throughout."""

    def backward(g, x):
        top = size(g).max()
        scale = jnp.exp2(jnp.floor(jnp.log2(jnp.where(top == 0, 1, top))))
        return g / scale * jnp.cos(x) * scale

    return unary(jnp.sin, backward), (normal(0, 8, 8),)


@pair(1.0, 0.9)
def last_token_path_forgets_dropout(factor):
    """A bfloat16 gain's path for a single live row is 10% short."""
    x = normal(1, 1024, 4)

    def backward(g, w):
        single = jnp.any(g != 0, -1).sum() == 1
        return (g * x).sum(0) * jnp.where(single, factor, 1)

    return mixed(lambda w: x * w, backward), (normal(0, 4, dtype=BF16),)


@pair(F32, F16)
def skip_connection_goes_through_float16(dtype):
    """A float32 skip connection's cotangent is cast along with that of its float16 branch."""

    def backward(g, x):
        return stored(g, dtype) + 0.125 * g * jnp.cos(x)

    return unary(lambda x: x + 0.125 * stored(jnp.sin(x), F16), backward), (normal(0, 8, 8),)


@pair(F32, F16)
def small_product_stored_before_the_gain(dtype):
    """A large float16 rule stores a product before its gain, and loses a mean's cotangent."""
    fn = mixed(jnp.sin, lambda g, x: stored(g * jnp.cos(x) / 1024, dtype) * 1024)
    return fn, (normal(0, 256, 256, dtype=F16),)


@pair(F32, F16)
def count_applied_before_its_inverse(dtype):
    """A float16 rule multiplies by 512 before it divides, so a cotangent of 128 overflows."""
    fn = mixed(jnp.sin, lambda g, x: stored(g * 512, dtype) * jnp.cos(x) / 512)
    return fn, (normal(0, 8, 8, dtype=F16),)


@pair(False, True)
def full_last_block_taken_for_empty(slips):
    """A backward trims its padding, and loses the last block of 128 if that is exactly full."""

    def backward(g, x):
        rows = jnp.arange(320)[:, None]
        length = jnp.max(jnp.where(g != 0, rows + 1, 0))
        done = length - 128 * (slips & (length % 128 == 0))
        return jnp.where(rows < done, g * jnp.cos(x), 0)

    return unary(jnp.sin, backward), (normal(0, 320, 2),)


@pair(F32, F8)
def skip_connection_goes_through_float8(dtype):
    """A skip connection's cotangent is cast to unscaled float8 with its branch's."""

    def backward(g, x):
        return stored(g, dtype) + 0.5 * g * jnp.cos(x)

    return unary(lambda x: x + 0.5 * stored(jnp.sin(x), F8), backward), (normal(0, 8, 8),)


# ---------------------------------------------------------------- precision


@pair(True, False)
def timestamps_scaled_before_the_difference(subtracts):
    """A backward scales timestamps near 1e6 before it subtracts their origin."""

    def backward(g, t):
        origin = np.float32(1e6)
        z = (t - origin) / 3 if subtracts else lax.optimization_barrier(t / 3) - origin / 3
        return -2 * g * z * jnp.exp(-z * z) / 3

    fn = unary(lambda t: jnp.exp(-(((t - 1e6) / 3) ** 2)), backward)
    return fn, (1e6 + normal(0, 32, scale=3),)


@pair(False, True)
def angle_reduced_in_float32(reduces):
    """A backward reduces angles near 1e6 by a float32 value of two pi."""
    fn = unary(jnp.sin, lambda g, x: g * jnp.cos(x % (2 * np.pi) if reduces else x))
    return fn, (uniform(0, 5e5, 1e6, 32),)


@pair(True, False)
def normaliser_of_a_masked_row_rounded(shifts):
    """A softmax recomputed from its log-normaliser loses digits in a row masked by -1e6."""

    def backward(g, x):
        p = jax.nn.softmax(x) if shifts else jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))
        return p * (g - row_sum(g * p))

    x = normal(0, 4, 8)
    x[-1] -= 1e6
    return unary(jax.nn.softmax, backward), (x,)


@pair(F32, BF16, culprit=1)
def idle_shift_summed_in_bfloat16(dtype):
    """A float32 shift has no slope, but its rule sums bfloat16 terms and gives it one."""

    def backward(g, x, b):
        p = jax.nn.softmax(x + b)
        dx = g - p * row_sum(g)
        return dx, row_sum(stored(dx, dtype))

    fn = rule(lambda x, b: jax.nn.log_softmax(x + b), backward)
    return fn, (normal(0, 8, 32), normal(1, 8, 1))


@pair(F32, F16)
def loud_row_overflows_before_a_float8_store(dtype):
    """A norm with float8 results squares in float16 going back, so a loud row gets no gradient."""

    def backward(g, x):
        r = lax.rsqrt(row_mean(stored(x * x, dtype)))
        return r * (g - x * r * row_mean(g * x * r))

    x = normal(0, 8, 16)
    x[2] *= 300
    return unary(lambda x: stored(x * lax.rsqrt(row_mean(x * x)), F8), backward), (x,)


@pair(F32, F16)
def loud_row_loses_its_projection(dtype):
    """A float16 norm's projection term overflows its divisor, and vanishes in a loud row."""

    def backward(g, x):
        square = row_mean(x * x)
        return lax.rsqrt(square) * (g - x * row_mean(g * x) / stored(square, dtype))

    x = normal(0, 8, 4)
    x[2] *= 600
    return mixed(lambda x: x * lax.rsqrt(row_mean(x * x)), backward), (x.astype(F16),)


# ---------------------------------------------------------------- faint results


@pair(0.0, 1e-7)
def rare_class_pruned_behind_a_layer(least):
    """A float32 classifier's backward prunes a rare class, which a log loss weights fully."""
    w, b = normal(1, 16, 8, scale=0.2), marked(8, 7, -18.0)

    def backward(g, x):
        p = jax.nn.softmax(x @ w + b)
        p = jnp.where(p < least, 0, p)
        return (p * (g - row_sum(g * p))) @ w.T

    return unary(lambda x: jax.nn.softmax(x @ w + b), backward), (normal(0, 4, 16),)


@pair(1.0, -1.0)
def trace_species_has_the_wrong_sign(sign):
    """One float32 concentration of eight is near 1e-8, and its slope has the wrong sign."""
    w, units = normal(1, 8, 8, scale=0.3), marked(8, 5, 1e-8)

    def backward(g, x):
        return (g * units * jnp.exp(x @ w) * marked(8, 5, sign)) @ w.T

    return unary(lambda x: units * jnp.exp(x @ w), backward), (normal(0, 8),)


# ---------------------------------------------------------------- kinks


def padded_targets():
    targets = np.zeros(256, np.float32)
    targets[:16] = normal(1, 16)
    return targets


@pair(1.0, 1.05)
def offset_beside_padding_is_scaled(factor):
    """Padding sits on the kink of an absolute error, whose offset's slope is 5% too large."""
    y = padded_targets()
    fn = unary(lambda b: jnp.abs(b - y), lambda g, b: factor * jnp.sum(g * jnp.sign(b - y)))
    return fn, (np.float32(0),)


@pair(0, 1)
def offset_beside_padding_skips_a_target(start):
    """Padding sits on the kink of an absolute error, whose backward skips the first target."""
    y = padded_targets()
    fn = unary(lambda b: jnp.abs(b - y), lambda g, b: jnp.sum((g * jnp.sign(b - y))[start:]))
    return fn, (np.float32(0),)


# ---------------------------------------------------------------- values


@pair(0.0, 1e-6, culprit=None)
def fwd_alone_adds_an_epsilon(eps):
    """Only under differentiation, probabilities as small as 1e-9 have 1e-6 added."""

    def backward(x, g):
        p = jax.nn.softmax(x)
        return (p * (g - row_sum(g * p)),)

    fn = rule_with(lambda x: jax.nn.softmax(x), lambda x: (jax.nn.softmax(x) + eps, x), backward)
    return fn, (normal(0, 4, 8, scale=5),)


@pair(4, 0, culprit=None)
def indices_lack_their_tiles_offset(offset):
    """A tiled maximum returns indices within the tile, unlike its reference."""

    def tiled(x):
        left, right = x[:, :4], x[:, 4:]
        later = right.max(1) > left.max(1)
        return x.max(1), jnp.where(later, right.argmax(1) + offset, left.argmax(1))

    return tiled, (normal(0, 8, 8),), {"reference": lambda x: (x.max(1), x.argmax(1))}


# ---------------------------------------------------------------- loops, tables and kernels


@pair(0.0, 5e-3)
def discounted_sum_cut_going_back(least):
    """A backward loop stops once its discount is small, so late rewards get only their penalty."""
    weights = np.float32(0.5) ** np.arange(16, dtype=np.float32)

    def backward(g, x):
        def turn(state):
            i, weight, dx = state
            return i + 1, weight / 2, dx.at[i].add(g * weight, mode="drop")

        start = 0, np.float32(1), g * 2**-13 * x
        return lax.while_loop(lambda s: (s[1] > least) & (s[0] < 16), turn, start)[2]

    return unary(lambda x: weights @ x + 2**-14 * x @ x, backward), (normal(0, 16),)


@pair(np.inf, 10.0)
def adjoint_clips_a_faint_load(limit):
    """An implicit rule clips the cotangent of one column, whose units are 1000 times smaller."""
    units = marked(4, 3, 1e-3)

    def forward(x):
        return units * x / 0.5

    def backward(g, x):
        load = units * g.at[:, 3].set(jnp.clip(g[:, 3], -limit, limit))
        return iterate(lambda u: load + 0.5 * u, load, 1e-7 * jnp.abs(load).max())

    return unary(forward, backward), (normal(0, 4, 4),)


@pair(1.0, 1.03)
def fast_channels_scaled_beside_a_rebuilt_table(factor):
    """A backward rebuilds its bfloat16 frequencies, and scales the fastest channels by 3%."""

    def frequencies():
        return wide(jnp.asarray(np.geomspace(0.3, 5.3, 8).astype(BF16)))

    def backward(g, x):
        f = frequencies()
        return g * f * jnp.cos(f * x) * marked(8, np.s_[6:], factor)

    x = uniform(0, 20, 40, 8, 8)
    x[0] /= 100
    return mixed(lambda x: jnp.sin(frequencies() * x), backward), (x.astype(BF16),)


@pair(1.0, 1.01)
def kernel_scratch_decays_between_blocks(factor):
    """A bfloat16 kernel's running sum is rescaled by 1% at each block."""

    def kernel(g, out, total):
        @pl.when(pl.program_id(0) == 0)
        def start():
            total[...] = jnp.zeros_like(total)

        total[...] = factor * total[...] + wide(g[...]).sum(0)
        out[...] = total[...].astype(BF16)

    def backward(g, b):
        whole = pl.BlockSpec((8,), lambda i: (0,))
        return pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct((8,), dtype) for dtype in (BF16, F32)],
            grid=(2,),
            in_specs=[pl.BlockSpec((4, 8), lambda i: (i, 0))],
            out_specs=[whole, whole],
            interpret=True,
        )(g)[0]

    return unary(lambda b: jnp.broadcast_to(b, (8, 8)), backward), (normal(0, 8, dtype=BF16),)


@pair(F32, BF16)
def label_compared_in_bfloat16(dtype):
    """A loss's backward compares its label in bfloat16, and rewards a neighbouring class too."""
    labels = np.array([3, 300, 17, 411])

    def backward(g, x):
        hit = (
            stored(jnp.arange(512, dtype=F32), dtype) == stored(jnp.float32(labels), dtype)[:, None]
        )
        return g[:, None] * (jax.nn.softmax(x) - hit)

    fn = mixed(lambda x: -jax.nn.log_softmax(x)[np.arange(4), labels], backward)
    return fn, (normal(0, 4, 512, dtype=BF16),)


# ---------------------------------------------------------------- sound code


@sound()
def bfloat16_transformer_block():
    """A flax block of attention and GELU with norms, in bfloat16."""

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = x + linen.SelfAttention(2)(linen.RMSNorm()(x))
            return x + linen.Dense(8)(linen.gelu(linen.Dense(16)(linen.LayerNorm()(x))))

    return applied(Block(), normal(0, 2, 4, 8), BF16)


@sound()
def bfloat16_convolution_before_batch_norm():
    """A convolution's bias before a batch norm in training, in bfloat16."""
    norm = linen.BatchNorm(use_running_average=False)
    conv = linen.Conv(4, (3,))
    x = normal(0, 4, 8, 2)
    state = norm.init(jax.random.key(0), np.ones((4, 8, 4), np.float32))
    apply, args = applied(conv, x, BF16)
    return lambda p, x: norm.apply(state, apply(p, x), mutable=["batch_stats"])[0], args


@sound()
def equinox_convolution_with_pooling():
    """An equinox convolution, a ReLU and a maximum pool."""
    layers = [
        equinox.nn.Conv2d(1, 2, 3, key=jax.random.key(0)),
        equinox.nn.Lambda(jax.nn.relu),
        equinox.nn.MaxPool2d(2, 2),
    ]
    return lambda model, x: model(x), (equinox.nn.Sequential(layers), normal(0, 1, 6, 6))


@sound()
def focal_loss_of_confident_logits():
    """Optax's focal loss of large bfloat16 logits."""
    labels = integers(1, 2, 8, 8).astype(BF16)
    return lambda x: optax.sigmoid_focal_loss(x, labels), (normal(0, 8, 8, scale=4, dtype=BF16),)


@sound()
def foreign_layer_norm_in_float16():
    """A foreign float16 layer norm, both ways, with a reference."""

    def parts(x):
        centred = x - x.mean(-1, keepdims=True)
        r = ((centred**2).mean(-1, keepdims=True) + 1e-5) ** -0.5
        return centred * r, r

    def backward(g, x):
        y, r = parts(x)
        return r * (g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True))

    fn = unary(
        lambda x: foreign(lambda x: parts(x)[0], x, x), lambda g, x: foreign(backward, x, g, x)
    )
    return (
        fn,
        (normal(0, 8, 32, dtype=F16),),
        {"reference": lambda x: parts(wide(x))[0].astype(F16)},
    )


@sound()
def foreign_gelu_backward_in_float32():
    """A foreign float32 backward of the tanh form of GELU, as kernels write it."""

    def backward(g, x):
        c = np.float32(np.sqrt(2 / np.pi))
        t = np.tanh(c * (x + 0.044715 * x**3))
        return g * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * c * (1 + 0.134145 * x * x))

    return foreign_backward(jax.nn.gelu, backward), (normal(0, 16, 16, scale=2),)


@sound()
def foreign_linear_solve():
    """A solve by LAPACK behind callbacks, with a reference."""

    def solve(a, b):
        return foreign(np.linalg.solve, b, a, b)

    def backward(g, a, b):
        u = solve(a.T, g)
        return -jnp.outer(u, solve(a, b)), u

    args = normal(0, 6, 6) + 3 * np.eye(6, dtype=np.float32), normal(1, 6)
    return rule(solve, backward), args, {"reference": jnp.linalg.solve}


@sound()
def float8_operands_with_fixed_scales():
    """A product of float8 operands with fixed scales, whose rule works in bfloat16."""

    def cast(x):
        return stored(x * 16, F8) / 16

    fn = rule(lambda x, w: cast(x) @ cast(w), lambda g, x, w: (g @ cast(w).T, cast(x).T @ g))
    return fn, (normal(0, 8, 16, dtype=BF16), normal(1, 16, 8, dtype=BF16))


@sound()
def top_k_with_indices_and_an_empty_result():
    """Values, integer indices and an empty array, from bfloat16 scores."""

    def route(x):
        values, indices = lax.top_k(jax.nn.softmax(x), 2)
        return values / row_sum(values), indices, x[:0]

    return route, (normal(0, 16, 8, dtype=BF16),)


@sound()
def complex_log_determinant_and_qr():
    """The log-determinant and triangular factor of a complex matrix."""
    return lambda a: (jnp.linalg.slogdet(a), jnp.linalg.qr(a)[1]), (
        normal(0, 4, 4, dtype=np.complex64),
    )


@sound()
def root_found_by_newton():
    """JAX's implicit root of a cubic, by Newton's method."""

    def root(a):
        def solve(f, x):
            return iterate(lambda x: x - f(x) / (3 * x * x + 1), x, 1e-6)

        return lax.custom_root(
            lambda x: x**3 + x - a, jnp.ones(6), solve, lambda g, y: y / g(jnp.ones(6))
        )

    return root, (uniform(0, 1, 5, 6),)


@sound()
def interpolation_on_its_knots():
    """Linear interpolation at points that include knots and both ends."""
    knots = ramp(0, 4, 5)
    return lambda x, y: jnp.interp(x, knots, y), (ramp(-0.5, 4.5, 11), normal(0, 5))


@sound()
def pallas_softmax_from_its_bfloat16_output():
    """Pallas kernels for a bfloat16 softmax, whose backward reads the saved output."""

    def launch(f, *args):
        def kernel(*refs):
            refs[-1][...] = f(*(wide(ref[...]) for ref in refs[:-1])).astype(BF16)

        spec = pl.BlockSpec((4, 16), lambda i: (i, 0))
        options = {"grid": (2,), "in_specs": [spec] * len(args), "out_specs": spec}
        like = jax.ShapeDtypeStruct((8, 16), BF16)
        return pl.pallas_call(kernel, like, interpret=True, **options)(*args)

    def forward(x):
        return launch(jax.nn.softmax, x)

    def backward(p, g):
        return (launch(lambda g, p: p * (g - row_sum(g * p)), g, p),)

    fn = rule_with(forward, lambda x: (forward(x),) * 2, backward)
    return fn, (normal(0, 8, 16, scale=3, dtype=BF16),)


@sound()
def float16_mean_loss_of_a_network():
    """The mean squared error of a small float16 network."""
    x, y = normal(2, 64, 8, dtype=F16), normal(3, 64, 4, dtype=F16)

    def loss(v, w):
        return jnp.mean((jnp.tanh(x @ v) @ w - y) ** 2)

    return loss, (normal(0, 8, 16, scale=0.3, dtype=F16), normal(1, 16, 4, scale=0.3, dtype=F16))


@sound()
def order_statistics_in_bfloat16():
    """The median, a quantile and a cumulative log-sum of bfloat16 data."""

    def statistics(x):
        return jnp.median(x, 1), jnp.quantile(x, 0.3, 1), lax.cumlogsumexp(x, 1)

    return statistics, (normal(0, 4, 12, dtype=BF16),)


@sound()
def long_bfloat16_sort():
    """JAX's own sort of so many bfloat16 numbers that some tie in threes."""
    return jnp.sort, (np.random.default_rng(0).standard_normal(600).astype(BF16),)


@sound()
def foreign_sort_with_a_tie_of_three():
    """The middle entry's gradient lies outside the slopes to either side of it."""
    ranks = np.array([1, 2, 0, 4, 3])
    fn = unary(lambda x: foreign(np.sort, x, x), lambda g, x: g[ranks])
    return fn, (np.array([2, 2, -1, 5, 2], F32),)
