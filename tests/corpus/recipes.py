"""Faults beside narrow casts, hidden code, ties and long sums, each with its mended twin, and some
sound library code. The labels are model-labelled, each confirmed against float64 or closed form."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax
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
    softmax_bwd,
    standardise,
    standardise_bwd,
    unary,
    uniform,
)
from tests.corpus.registry import Registry

E5M2 = jnp.float8_e5m2
CASES = Registry()
sound, pair = CASES.sound, CASES.pair


def foreign(f, like, *args):
    """`f` of float32 NumPy arrays behind a callback, with a result typed as `like`."""
    dtype = like.dtype

    def call(*xs):
        return np.asarray(f(*(np.asarray(x, np.float32) for x in xs))).astype(dtype)

    return jax.pure_callback(call, jax.ShapeDtypeStruct(like.shape, dtype), *args)


def foreign_backward(forward, backward):
    """A plain forward pass in float32, and `backward(g, x)` in NumPy."""
    return unary(
        lambda x: forward(wide(x)).astype(x.dtype), lambda g, x: foreign(backward, x, g, x)
    )


def narrow_layer(dtype, prepare):
    """A float32 layer whose activations are stored in `dtype`; `prepare` treats its cotangent."""
    w = normal(1, 16, 8, scale=0.25)
    return unary(lambda x: stored(x, dtype) @ w, lambda g, x: prepare(g) @ w.T), (normal(0, 8, 16),)


# ---------------------------------------------------------------- the cotangent's range


@pair(np.inf, 448.0)
def float8_activations_clip_the_cotangent(limit):
    """A layer with float8 activations saturates its float32 cotangent at 448."""
    return narrow_layer(F8, lambda g: jnp.clip(g, -limit, limit))


@pair(np.inf, 1000.0)
def float16_activations_clip_the_norm(limit):
    """A layer with float16 activations clips its cotangent's norm, which loss scaling exceeds."""
    return narrow_layer(F16, lambda g: g * jnp.minimum(1, limit / (jnp.linalg.norm(g) + 1e-30)))


@pair(0.0, 1e-4)
def foreign_threshold_beside_float16(least):
    """A foreign backward drops cotangents below 1e-4, in a layer with float16 activations."""
    return narrow_layer(F16, lambda g: foreign(lambda g: g * (np.abs(g) >= least), g, g))


@pair(0.0, 1e-4)
def float16_cotangent_threshold(least):
    """A float16 rule treats cotangents below 1e-4 as padding, though they are normal numbers."""
    fn = mixed(jnp.sin, lambda g, x: jnp.where(jnp.abs(g) < least, 0, g) * jnp.cos(x))
    return fn, (normal(0, 8, 8, dtype=F16),)


@pair(np.inf, 65504.0)
def float16_gradient_saturates(limit):
    """A float16 rule saturates where it should overflow, so the loss scaler never backs off."""
    fn = mixed(jnp.square, lambda g, x: jnp.clip(2 * g * x, -limit, limit))
    return fn, (normal(0, 8, 8, scale=4, dtype=F16),)


@pair(0.0, 2e-3)
def foreign_float16_prunes_rows(share):
    """A foreign float16 backward skips rows below 0.002 of the largest cotangent."""

    def backward(g, x):
        sizes = np.abs(g).max(-1, keepdims=True)
        return g * np.cos(x) * (sizes >= share * sizes.max())

    return foreign_backward(jnp.sin, backward), (normal(0, 8, 16, dtype=F16),)


@pair(F32, F16)
def mean_taken_before_the_gain(dtype):
    """A float16 rule divides by 1024 and then applies a gain, losing cotangents near 1e-4."""
    fn = mixed(jnp.sin, lambda g, x: stored(g / 1024, dtype) * (1024 * jnp.cos(x)))
    return fn, (normal(0, 8, 8, dtype=F16),)


# ---------------------------------------------------------------- the cotangent's pattern


@pair(True, False)
def columns_that_sum_to_zero_skipped(absolute):
    """A feature counts as dead if its cotangent sums to zero, as under a pairwise ranking loss."""

    def backward(g, x):
        return g * jnp.cos(x) * (jnp.sum(jnp.abs(g) if absolute else g, 0) != 0)

    return unary(jnp.sin, backward), (normal(0, 16, 8),)


@pair(16, 17)
def compacted_rows_off_by_one(most):
    """Up to 17 live rows take a compact path, whose buffer holds 16."""

    def backward(g, x):
        live = jnp.any(g != 0, -1)
        kept = (live.sum() > most) | (jnp.cumsum(live) <= 16)
        return g * jnp.cos(x) * kept[:, None]

    return unary(jnp.sin, backward), (normal(0, 128, 8),)


@pair(True, False)
def broadcast_path_checks_the_ends(every):
    """A cotangent counts as a broadcast if its first and last rows are equal and not zero."""

    def backward(g, x):
        same = jnp.all(g == g[0]) if every else jnp.all(g[0] == g[-1]) & jnp.any(g[0] != 0)
        return jnp.where(same, g[0], g) * jnp.cos(x)

    return unary(jnp.sin, backward), (normal(0, 16, 8),)


# ---------------------------------------------------------------- one term of a long sum


def shared_gain(x, weights):
    """`gain * x`, whose rule for the gain weights each row."""
    return unary(lambda gain: gain * x, lambda g, _: jnp.sum(g * x * weights, 0))


@pair(1.0, 1.02)
def float32_step_weighted_wrongly(factor):
    """A float32 gain is shared by 16,384 steps, and the last enters its gradient 2% too large."""
    weights = np.ones((16384, 1), F32)
    weights[-1] = factor
    return shared_gain(uniform(0, 0.5, 1.5, 16384, 2), weights), (np.float32([1, 2]),)


@pair(0.0, 0.01)
def float32_quiet_frame_skipped(least):
    """A float32 gain's gradient skips a quiet frame as padding, though a log loss weights it up."""
    x = uniform(0, 0.5, 1.5, 4096, 2)
    x[1000] *= 0.004
    return shared_gain(x, (x.max(-1, keepdims=True) >= least).astype(F32)), (np.float32([1, 2]),)


@pair(False, True)
def foreign_bias_gradient_skips_a_row(skip):
    """A foreign bfloat16 bias gradient misses the row at the seam of its two halves."""
    x = normal(0, 1024, 4, dtype=BF16)

    def total(g):
        return g[:512].sum(0) + g[512 + skip :].sum(0)

    return unary(lambda b: x + b, lambda g, b: foreign(total, b, g)), (normal(1, 4, dtype=BF16),)


@pair(1.0, 1.05)
def wrong_step_beside_an_approximation(factor):
    """One step's weight is 5% off, in a bfloat16 rule that also has the tanh form's GELU slope."""
    x, weights = uniform(0, 0.5, 1.5, 512, 2), np.ones((512, 1), F32)
    weights[100] = factor

    def forward(gain, z):
        rest = jax.nn.gelu(wide(z), approximate=False)
        return jnp.concatenate([wide(gain) * x, rest]).astype(z.dtype)

    def backward(g, gain, z):
        (dz,) = jax.vjp(jax.nn.gelu, wide(z))[1](wide(g[512:]))
        return jnp.sum(wide(g[:512]) * x * weights, 0).astype(gain.dtype), dz.astype(z.dtype)

    return rule(forward, backward), (np.ones(2, BF16), normal(1, 512, 2, dtype=BF16))


# ---------------------------------------------------------------- hidden rules


@pair(1.0, 1.02)
def foreign_last_lane_off(factor):
    """A foreign bfloat16 backward is 2% too large in the last of 16 lanes."""
    lanes = np.where(np.arange(16) == 15, factor, 1)
    fn = foreign_backward(jnp.sin, lambda g, x: g * np.cos(x) * lanes)
    return fn, (normal(0, 32, 16, dtype=BF16),)


@pair(0.0, 0.02)
def foreign_heads_swap_their_scales(gap):
    """A foreign bfloat16 backward swaps the scales of two heads, which differ by 2%."""
    scales = np.float32([1, 1.02, 1, 1.02])
    used = scales + gap * np.float32([1, -1, 1, -1])
    fn = foreign_backward(lambda x: scales * jnp.sin(x), lambda g, x: g * used * np.cos(x))
    return fn, (normal(0, 128, 4, dtype=BF16),)


@pair(48, 47)
def foreign_short_sequence_miscounted(count):
    """A foreign bfloat16 mean of squares divides one sequence of 32 by 47 and not by 48."""
    counts = np.where(np.arange(32) == 13, count, 48)[:, None]
    fn = foreign_backward(lambda x: row_mean(x * x), lambda g, x: 2 * g * x / counts)
    return fn, (normal(0, 32, 48, dtype=BF16),)


@pair(1.0, 1.02, culprit=None)
def foreign_value_scaled(factor):
    """A foreign bfloat16 forward is 2% above its reference, whose gradient the rule returns."""

    def forward(x):
        return foreign(lambda x: factor * np.sin(x), x, x)

    fn = unary(forward, lambda g, x: (wide(g) * jnp.cos(wide(x))).astype(x.dtype))
    return fn, (normal(0, 64, dtype=BF16),), {"reference": jnp.sin}


@pair(F32, BF16)
def foreign_forward_rounded_phase(dtype):
    """Around a foreign sine layer, the rule forms its phase of up to 90 radians in bfloat16."""

    def backward(g, x):
        return (30 * wide(g) * jnp.cos(stored(30 * wide(x), dtype))).astype(x.dtype)

    def reference(x):
        return jnp.sin(30 * wide(x)).astype(x.dtype)

    fn = unary(lambda x: foreign(lambda x: np.sin(30 * x), x, x), backward)
    return fn, (uniform(0, 1, 3, 64, dtype=BF16),), {"reference": reference}


@pair(0.0, 1e-3)
def foreign_logsumexp_prunes_its_tail(least):
    """Around a foreign logsumexp, classes with a probability below 0.001 get no gradient."""

    def backward(g, x):
        p = jax.nn.softmax(x)
        return g * jnp.where(p < least, 0, p)

    def forward(x):
        return foreign(lambda x: np.log(np.exp(x).sum()), x[0], x)

    x = normal(0, 64, scale=0.5)
    x[40] = -3
    return unary(forward, backward), (x,)


# ---------------------------------------------------------------- a forward pass that rounds too


def layer_norm_with(variance):
    def parts(x):
        r = lax.rsqrt(variance(x) + 1e-5)
        return (x - row_mean(x)) * r, r

    def backward(g, x):
        y, r = parts(x)
        return r * (g - row_mean(g) - y * row_mean(g * y))

    return unary(lambda x: parts(x)[0], backward)


def two_passes(x):
    return row_mean(jnp.square(x - row_mean(x)))


def one_pass(x):
    return row_mean(x * x) - jnp.square(row_mean(x))


@pair(two_passes, one_pass, culprit=None)
def one_pass_variance_against_a_reference(variance):
    """A fused layer norm's variance cancels both ways at a mean of 1,000; its reference's holds."""

    def reference(x):
        return (x - row_mean(x)) * lax.rsqrt(two_passes(x) + 1e-5)

    return layer_norm_with(variance), (1000 + normal(0, 8, 32),), {"reference": reference}


@pair(F32, BF16, culprit=None)
def rotary_phase_rounded_both_ways(dtype):
    """A sinusoidal embedding rounds its phase to bfloat16 both ways, unlike its reference."""
    rates = np.float32(0.7 ** np.arange(8))

    def backward(g, t):
        return row_sum(g * rates * jnp.cos(stored(t * rates, dtype)))

    fn = unary(lambda t: jnp.sin(stored(t * rates, dtype)), backward)
    return fn, (uniform(0, 100, 500, 16, 1),), {"reference": lambda t: jnp.sin(t * rates)}


@pair(False, True, culprit=None)
def distances_by_expansion(expanded):
    """Distances of near points come from |a|^2 + |b|^2 - 2ab, unlike the reference's."""
    centres = 100 + normal(1, 8, 4, scale=0.1)

    def reference(x):
        return jnp.sqrt(row_sum(jnp.square(x - centres)))

    def expansion(x):
        return jnp.sqrt(row_sum(x * x) + row_sum(centres * centres) - 2 * row_sum(x * centres))

    forward = expansion if expanded else reference
    fn = unary(forward, lambda g, x: g * (x - centres) / forward(x))
    return fn, (100 + normal(0, 8, 4, scale=0.15),), {"reference": reference}


@pair(F32, BF16, culprit=None)
def logits_rounded_both_ways(dtype):
    """A fused softmax rounds logits near 100 to bfloat16 both ways, unlike its reference."""

    def forward(x):
        return jax.nn.softmax(stored(x, dtype))

    fn = unary(forward, lambda g, x: softmax_bwd(g, forward(x)))
    return fn, (100 + normal(0, 8, 8),), {"reference": lambda x: jax.nn.softmax(x)}


@pair(F32, BF16)
def float8_layer_with_a_stalling_sum(dtype):
    """A float8 layer adds 448 rows of its gain's gradient in bfloat16, and falls well short."""
    x = uniform(0, 0.6, 0.95, 448, 4)

    def backward(g, gain):
        terms = (g * x).astype(dtype)
        return lax.scan(lambda s, t: (s + t, None), jnp.zeros(4, dtype), terms)[0].astype(F32)

    return unary(lambda gain: stored(gain * x, F8), backward), (uniform(1, 1, 2, 4),)


@pair(F32, E5M2)
def input_saved_in_float8_beside_a_rounded_phase(dtype):
    """A bfloat16 sine layer saves its input with two bits of mantissa."""
    fn = unary(lambda x: jnp.sin(3 * x), lambda g, x: 3 * g * jnp.cos(3 * stored(x, dtype)))
    return fn, (uniform(0, 1, 4, 32, dtype=BF16),)


@pair(True, False)
def ties_made_by_rounding_all_paid(shared):
    """A max of bfloat16 scores pays each winner in full, and rounding makes two in many rows."""

    def backward(g, x):
        scores = stored(x, BF16)
        wins = (scores == scores.max(-1, keepdims=True)).astype(F32)
        return g[:, None] * wins / (row_sum(wins) if shared else 1)

    x = uniform(0, 0, 1, 8, 6)
    x[:, 1], x[:4, 4] = 2.001, 2.002
    return unary(lambda x: stored(x, BF16).max(-1), backward), (x,)


@pair(True, False)
def rounded_ties_go_unpaid(first):
    """A max of bfloat16 scores pays only a strict winner, so rows that round to a tie get none."""

    def backward(g, x):
        scores = stored(x, BF16)
        wins = jax.nn.one_hot(scores.argmax(-1), 6)
        alone = row_sum(scores == scores.max(-1, keepdims=True)) == 1
        return g[:, None] * wins * (first | alone)

    x = uniform(0, 0, 1, 8, 6) * 1e-4
    x[:, 1], x[:4, 4] = 2.001, 2.002
    return unary(lambda x: stored(x, BF16).max(-1), backward), (x,)


@pair(True, False, culprit=1)
def small_argument_loses_its_digits(stable):
    """Beside a large gradient, that of a bin's edge is a difference of equal bfloat16 slopes."""

    def backward(g, x, a):
        if stable:
            slope = -1 / (wide(a) * (wide(a) + 1))
            return g, (wide(g) * slope).astype(a.dtype)
        return g, g * (stored(wide(1 / (a + 1)), BF16) - stored(wide(1 / a), BF16)).astype(a.dtype)

    fn = rule(lambda x, a: x + (jnp.log(a + 1) - jnp.log(a)), backward)
    return fn, (normal(0, 32, dtype=BF16), uniform(1, 60, 120, 32, dtype=BF16))


# ---------------------------------------------------------------- constants that look rounded


@pair(1.0, 0.98)
def slow_decay_clamped_going_back(most):
    """The backward table of bfloat16 decays is clamped at 0.98, though one channel has 0.988."""
    decays = np.append(np.linspace(0.3, 0.6, 15), 0.988).astype(BF16)
    clamped = np.minimum(decays.astype(F32), most).astype(BF16)

    def leaky(x, table, reverse):
        def step(h, row):
            return (h * wide(jnp.asarray(table)) + row,) * 2

        return lax.scan(step, jnp.zeros_like(x[0]), x, reverse=reverse)[1]

    fn = mixed(lambda x: leaky(x, decays, False), lambda g, x: leaky(g, clamped, True))
    return fn, (normal(0, 48, 16, dtype=BF16),)


@pair(0, 1)
def phase_table_off_by_one(shift):
    """The backward table of bfloat16 phases starts one position late, which is 0.11 radians."""

    def phases(start):
        return (0.11 * (np.arange(256) + start)).astype(BF16)

    ahead, back = phases(0), phases(shift)
    back[:128] = ahead[:128]  # only the second tile has the wrong offset
    fn = mixed(
        lambda x: jnp.sin(x + wide(jnp.asarray(ahead))),
        lambda g, x: g * jnp.cos(x + wide(jnp.asarray(back))),
    )
    return fn, (normal(0, 256, dtype=BF16),)


# ---------------------------------------------------------------- solvers


@pair(True, False)
def transpose_solve_wrong_for_a_resting_system(transposed):
    """One of eight systems is not symmetric and is nearly unloaded; its adjoint is untransposed."""
    a = np.tile(np.float32([[2, 1], [1, 3]]), (8, 1, 1))
    a[5] = [[2, 1.5], [-1, 3]]
    inverse = np.linalg.inv(a)
    adjoint = inverse.swapaxes(1, 2) if transposed else inverse

    def times(m):
        return lambda *v: jnp.einsum("bij,bj->bi", m, v[-1])

    def fn(b):
        return lax.custom_linear_solve(times(a), b, times(inverse), times(adjoint))

    b = normal(0, 8, 2)
    b[5] *= 1e-8
    return fn, (b,)


@pair(True, False)
def adjoint_stops_on_the_largest_member(each):
    """A batched adjoint stops on its largest member, and leaves a small slow one 20% short."""
    rates, gains = np.float32([0.1] * 7 + [0.8]), np.float32([1] * 7 + [0.003])

    def backward(g, b):
        source = gains * g
        unit = jnp.abs(source) if each else jnp.abs(source).max()
        unit = jnp.where(unit > 0, unit, 1)
        return unit * iterate(lambda u: rates * u + source / unit, 0 * g, 1e-6 if each else 1e-3)

    return unary(lambda b: gains * b / (1 - rates), backward), (normal(0, 8),)


@pair(np.inf, 1e7)
def adjoint_guard_against_divergence(limit):
    """An adjoint solve clamps its iterate at 1e7, which a loss scale of 2^24 exceeds."""

    def backward(g, b):
        return iterate(lambda u: jnp.clip(0.5 * u + g, -limit, limit), g, 1e-6 * jnp.abs(g).max())

    return unary(lambda b: 2 * b, backward), (normal(0, 8),)


# ---------------------------------------------------------------- kinks


@pair(0.0, 0.9)
def group_lasso_outside_its_discs(slope):
    """Forty zero pairs get the slope (0.9, 0.9), which is longer than any subgradient."""

    def backward(g, x):
        norm = jnp.sqrt(row_sum(x * x))
        return g * jnp.where(norm > 0, x / jnp.where(norm > 0, norm, 1), slope)

    x = normal(0, 48, 2)
    x[:40] = 0
    return unary(lambda x: jnp.sqrt(row_sum(x * x)).sum(), backward), (x,)


@pair(0.5, 1.0, culprit=None)
def last_tie_between_unequal_inputs(share):
    """max(a, 3 b) has 600 ties, and the kernel's remainder pays the last to both sides."""
    shares = np.where(np.arange(600) == 599, share, 0.5).astype(F32)
    b = np.float32(1 + np.arange(600) / 1024)
    fn = rule(lambda a, b: jnp.maximum(a, 3 * b), lambda g, a, b: (g * shares, 3 * g * shares))
    return fn, (3 * b, b)


@pair(2, 3)
def bfloat16_tie_miscounted_in_one_row(count):
    """Among 4,096 tied bfloat16 rows, the last counts a padded lane and gets a third too little."""
    counts = np.where(np.arange(4096) == 4095, count, 2).astype(F32)[:, None]
    fn = mixed(lambda x: x.max(-1), lambda g, x: g[:, None] / counts * jnp.ones_like(x))
    return fn, (np.repeat(normal(0, 4096, 1), 2, 1).astype(BF16),)


@pair(0.5, 0.4875)
def foreign_tie_shares_fall_short(share):
    """A foreign bfloat16 backward pays 2.5% too little in all to each row's two tied entries."""
    fn = foreign_backward(lambda x: x.max(-1), lambda g, x: share * g[:, None] + 0 * x)
    return fn, (np.repeat(normal(0, 16, 1), 2, 1).astype(BF16),)


# ---------------------------------------------------------------- sound code


def applied(module, *inputs):
    return module.apply, (module.init(jax.random.key(0), *inputs), *inputs)


@sound()
def attention_saves_its_rounded_output():
    """Flash attention in bfloat16, whose row term comes from the rounded output."""

    def fwd(q, k, v):
        scores = wide(q) @ wide(k).T / 4
        lse = jax.nn.logsumexp(scores, -1, keepdims=True)
        p = jnp.exp(scores - lse).astype(v.dtype)
        out = jnp.dot(p, v, preferred_element_type=F32).astype(v.dtype)
        return out, (q, k, v, out, lse)

    def bwd(saved, g):
        q, k, v, out, lse = map(wide, saved)
        p = jnp.exp(q @ k.T / 4 - lse)
        ds = stored(p * (wide(g) @ v.T - row_sum(wide(g) * out)), BF16) / 4
        return tuple(d.astype(BF16) for d in (ds @ k, ds.T @ q, stored(p, BF16).T @ wide(g)))

    args = tuple(normal(seed, 24, 16, dtype=BF16) for seed in range(3))
    return rule_with(lambda *a: fwd(*a)[0], fwd, bwd), args


@sound()
def layer_norm_inverted_from_its_output():
    """A bfloat16 layer norm recovers its normalised input from the rounded output."""

    def fwd(x, gain, bias):
        z, r = standardise(wide(x))
        y = (z * wide(gain) + wide(bias)).astype(x.dtype)
        return y, (y, r, gain, bias)

    def bwd(saved, g):
        y, r, gain, bias = map(wide, saved)
        z, h = (y - bias) / gain, wide(g) * gain
        dx = r * (h - row_mean(h) - z * row_mean(h * z))
        return tuple(d.astype(BF16) for d in (dx, jnp.sum(wide(g) * z, 0), wide(g).sum(0)))

    args = normal(0, 16, 32), uniform(1, 0.7, 1.3, 32), normal(2, 32, scale=0.2)
    return rule_with(lambda *a: fwd(*a)[0], fwd, bwd), tuple(x.astype(BF16) for x in args)


@sound()
def native_float16_swiglu():
    """SwiGLU with every operation of both passes in float16."""

    def backward(g, a, b):
        s = jax.nn.sigmoid(a)
        return g * b * s * (1 + a * (1 - s)), g * a * s

    args = normal(0, 16, 32, scale=3, dtype=F16), normal(1, 16, 32, dtype=F16)
    return rule(lambda a, b: a * jax.nn.sigmoid(a) * b, backward), args


@sound()
def float8_recipe_with_current_scaling():
    """Operands in e4m3 and the cotangent in e5m2, each scaled by its largest element."""

    def quantised(x, dtype):
        top = lax.stop_gradient(jnp.abs(x).max())
        scale = jnp.where(top > 0, top, 1) / float(jnp.finfo(dtype).max)
        return stored(x / scale, dtype) * scale

    def backward(g, x, w):
        g = quantised(g, E5M2)
        return g @ quantised(w, F8).T, quantised(x, F8).T @ g

    fn = rule(lambda x, w: quantised(x, F8) @ quantised(w, F8), backward)
    return fn, (normal(0, 16, 32), normal(1, 32, 8, scale=0.2))


@sound()
def flax_lstm_in_bfloat16():
    """A Flax LSTM with float32 parameters that computes in bfloat16."""
    return applied(linen.RNN(linen.OptimizedLSTMCell(4, dtype=BF16)), normal(0, 2, 6, 3))


@sound()
def flax_pooled_convolution_in_float16():
    """A float16 convolution, ReLU and max pool of an image with a blank half."""
    pool = lambda x: linen.max_pool(x, (2, 2), (2, 2))
    image = normal(0, 1, 8, 8, 2, dtype=F16)
    image[:, 4:] = 0
    return applied(linen.Sequential([linen.Conv(3, (3, 3), dtype=F16), linen.relu, pool]), image)


@sound()
def equinox_attention_with_a_mask():
    """Equinox's causal attention, with the module as an argument."""
    module = equinox.nn.MultiheadAttention(2, 8, key=jax.random.key(0))
    return lambda m, x: m(x, x, x, mask=np.tri(5, dtype=bool)), (module, normal(0, 5, 8))


@sound()
def optax_cross_entropy_in_float16():
    """Optax's mean cross entropy over confident float16 logits."""
    labels = integers(1, 50, 16)
    logits = normal(0, 16, 50, scale=2) + 9 * np.eye(50, dtype=F32)[labels]
    loss = optax.softmax_cross_entropy_with_integer_labels
    return lambda z: loss(z, labels).mean(), (logits.astype(F16),)


@sound()
def gaussian_process_likelihood():
    """A Cholesky factor and a triangular solve of a smooth kernel with a small nugget."""
    t = ramp(0, 3, 12)

    def fn(length, y):
        k = jnp.exp(-jnp.square((t[:, None] - t) / length)) + 1e-3 * jnp.eye(12)
        return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros(12), k)

    return fn, (np.float32(0.9), np.sin(2 * t))


@sound()
def pallas_layer_norm_in_bfloat16():
    """Both passes of a bfloat16 layer norm are tiled Pallas kernels."""

    def tiled(f, *xs):
        def kernel(*refs):
            refs[-1][...] = f(*(wide(r[...]) for r in refs[:-1])).astype(BF16)

        block = pl.BlockSpec((8, 32), lambda i: (i, 0))
        shape, specs = jax.ShapeDtypeStruct((20, 32), BF16), [block] * len(xs)
        options = {"grid": (3,), "in_specs": specs, "out_specs": block, "interpret": True}
        return pl.pallas_call(kernel, shape, **options)(*xs)

    fn = unary(
        lambda x: tiled(lambda x: standardise(x)[0], x), lambda g, x: tiled(standardise_bwd, g, x)
    )
    return fn, (normal(0, 20, 32, dtype=BF16),)


@sound()
def foreign_softmax_from_its_output():
    """Both passes of a bfloat16 softmax are callbacks, and the rounded output is saved."""

    def forward(x):
        return foreign(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), x, x)

    def bwd(p, g):
        return (foreign(lambda g, p: p * (g - (g * p).sum(-1, keepdims=True)), p, g, p),)

    def reference(x):
        return jax.nn.softmax(wide(x)).astype(x.dtype)

    fn = rule_with(forward, lambda x: (forward(x),) * 2, bwd)
    return fn, (normal(0, 16, 32, scale=2, dtype=BF16),), {"reference": reference}


@sound()
def foreign_tanh_from_its_output():
    """A foreign float32 tanh takes its slope from the saved output."""

    def forward(x):
        return foreign(np.tanh, x, x)

    def bwd(y, g):
        return (foreign(lambda g, y: g * (1 - y * y), y, g, y),)

    fn = rule_with(forward, lambda x: (forward(x),) * 2, bwd)
    return fn, (normal(0, 256, scale=3),), {"reference": jnp.tanh}


@sound()
def gmres_of_a_complex_system():
    """JAX's GMRES on a small complex system."""
    a = normal(0, 5, 5, dtype=np.complex64) + 6 * np.eye(5, dtype=F32)
    b = normal(1, 5, dtype=np.complex64)
    return lambda a, b: jax.scipy.sparse.linalg.gmres(a, b)[0], (a, b)


@sound()
def spectral_loss_of_a_padded_signal():
    """The log magnitudes of a short-time Fourier transform of a signal that ends in silence."""

    def fn(x):
        z = jax.scipy.signal.stft(x, nperseg=16)[2]
        return jnp.log(z.real**2 + z.imag**2 + 1e-6)

    return fn, (np.append(normal(0, 40), np.zeros(24, F32)),)


@sound()
def reversible_blocks_in_float16():
    """Three float16 reversible blocks rebuild their inputs from their outputs going back."""
    w = normal(2, 8, 8, scale=0.3, dtype=F16)

    def branch(x):
        return jnp.tanh(x @ w)

    def forward(a, b):
        for _ in range(3):
            a, b = b, a + branch(b)
        return a, b

    def bwd(ends, gs):
        (a, b), (da, db) = ends, gs
        for _ in range(3):
            y, pull = jax.vjp(branch, a)
            a, b, da, db = b - y, a, db, da + pull(db)[0]
        return da, db

    fn = rule_with(forward, lambda a, b: (forward(a, b),) * 2, bwd)
    return fn, (normal(0, 8, 8, dtype=F16), normal(1, 8, 8, dtype=F16))
