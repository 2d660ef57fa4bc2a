"""Faults that fit inside the certifier's allowances, each with its mended twin, and some sound
library code. The labels are model-labelled, each confirmed against float64 or a closed form."""

from functools import partial

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax
from jax.experimental import pallas as pl

from tests.corpus.cases import (
    BF16,
    F32,
    integers,
    normal,
    on_host,
    pointwise,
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

F16, F8 = jnp.float16, jnp.float8_e4m3fn
CASES = Registry()
sound, pair = CASES.sound, CASES.pair


def wide(x):
    return x.astype(F32) if x.dtype.itemsize < 4 else x


def stored(x, dtype):
    """`x` after a trip through memory in `dtype`, which the compiler cannot skip."""
    return lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


def mixed(forward, backward):
    """A rule for one argument that computes in float32 and returns the argument's dtype."""
    return unary(
        lambda x: forward(wide(x)).astype(x.dtype),
        lambda g, x: backward(wide(g), wide(x)).astype(x.dtype),
    )


def ramp(low, high, size, dtype=F32):
    return np.linspace(low, high, size).astype(dtype)


def rms_norm(x):
    return x * lax.rsqrt(row_mean(x * x) + 1e-6)


def rms_norm_bwd(g, x, mean_square):
    r = lax.rsqrt(mean_square + 1e-6)
    return r * (g - x * r * row_mean(g * x * r))


def iterate(step, start, tolerance, most=500):
    """Applies `step` until no element changes by more than `tolerance`."""

    def turn(state):
        return step(state[0]), state[0], state[2] + 1

    def going(state):
        return (jnp.abs(state[0] - state[1]).max() > tolerance) & (state[2] < most)

    return lax.while_loop(going, turn, (step(start), start, 1))[0]


# ---------------------------------------------------------------- precision in small elements


@pair(F32, F16)
def probabilities_saved_in_float16(dtype):
    """A bfloat16 exponential saves its result in float16, where the small ones flush to zero."""
    fn = mixed(jnp.exp, lambda g, x: g * stored(jnp.exp(x), dtype))
    return fn, (ramp(-24, 0, 64, BF16),)


@pair(F32, F16)
def outlier_row_overflows(dtype):
    """A float16 RMS norm squares in float16 going back, so a row with an outlier gets zeros."""
    x = normal(0, 6, 16)
    x[2] *= 150
    fn = mixed(rms_norm, lambda g, x: rms_norm_bwd(g, x, row_mean(stored(x * x, dtype))))
    return fn, (x.astype(F16),)


@pair(F32, F16)
def cauchy_loss_of_outliers(dtype):
    """The denominator overflows float16 for large residuals, which then get no gradient."""
    x = np.concatenate([ramp(-3, 3, 24), ramp(300, 900, 8)]).astype(F16)
    return mixed(lambda x: jnp.log1p(x * x), lambda g, x: 2 * g * x / stored(1 + x * x, dtype)), (
        x,
    )


# ---------------------------------------------------------------- precision at touchy points


@pair(F32, BF16)
def log_normaliser_saved_in_bfloat16(dtype):
    """Softmax is recomputed from a rounded logsumexp, so whole rows are 10% off."""

    def backward(g, x):
        return g[:, None] * jnp.exp(x - stored(jax.nn.logsumexp(x, -1, keepdims=True), dtype))

    return mixed(lambda x: jax.nn.logsumexp(x, -1), backward), (
        (40 + normal(0, 8, 16)).astype(BF16),
    )


@pair(F32, BF16)
def phase_recomputed_in_bfloat16(dtype):
    """A sine layer forms its phase in float32 going forward, but in bfloat16 going back."""
    fn = mixed(lambda x: jnp.sin(30 * x), lambda g, x: 30 * g * jnp.cos(stored(30 * x, dtype)))
    return fn, (uniform(0, -4, 4, 64, dtype=BF16),)


@pair(F32, BF16)
def mean_saved_in_bfloat16(dtype):
    """A layer norm of inputs with an offset saves its mean in bfloat16."""

    def backward(g, x):
        r = standardise(x)[1]
        y = (x - stored(row_mean(x), dtype)) * r
        return r * (g - row_mean(g) - y * row_mean(g * y))

    return mixed(lambda x: standardise(x)[0], backward), ((70 + normal(0, 8, 16)).astype(BF16),)


@pair(F32, BF16)
def winners_found_after_rounding(dtype):
    """A scaled max finds its winners among rounded scores, and pays the runner-up in full too."""
    x = uniform(0, 0, 1, 4, 8)

    def backward(g, x):
        scores = stored(x * 0.5625, dtype)
        return 0.5625 * g[:, None] * (scores == scores.max(-1, keepdims=True))

    x[:, 2], x[:, 5] = 1.9609375, 1.953125
    return mixed(lambda x: (x * 0.5625).max(-1), backward), (x.astype(BF16),)


@pair(F32, BF16)
def clip_mask_from_the_rounded_ratio(dtype):
    """A clipped ratio tests its bound in bfloat16, so ratios just inside it get no gradient."""
    x = np.concatenate([ramp(-0.5, 0.1, 16), ramp(0.2205, 0.2222, 3)]).astype(BF16)

    def backward(g, x):
        return g * jnp.exp(x) * (stored(jnp.exp(x), dtype) < 1.25)

    return mixed(lambda x: jnp.minimum(jnp.exp(x), 1.25), backward), (x,)


@pair(F32, jnp.float8_e5m2)
def activation_saved_in_float8(dtype):
    """A bfloat16 square saves its input in float8, which is up to 12% off."""
    fn = mixed(jnp.square, lambda g, x: 2 * g * stored(x, dtype))
    return fn, (normal(0, 8, 16, dtype=BF16),)


@pair(F32, BF16)
def kernel_accumulates_in_its_output(dtype):
    """A Pallas bias gradient adds 256 tiles up in a bfloat16 output block."""

    def kernel(g, total):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += g[...].astype(dtype)

    def backward(g, b):
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((1, 8), dtype),
            grid=(256,),
            in_specs=[pl.BlockSpec((1, 8), lambda i: (i, 0))],
            out_specs=pl.BlockSpec((1, 8), lambda i: (0, 0)),
            interpret=True,
        )(g)

    return mixed(lambda b: jnp.broadcast_to(b, (256, 8)), backward), (normal(0, 1, 8, dtype=BF16),)


# ---------------------------------------------------------------- rounded constants


@pair(F32, BF16)
def rotary_frequencies_in_bfloat16(dtype):
    """The backward rotation takes its frequencies from a bfloat16 table, so far positions drift."""
    frequencies = (1000.0 ** -(np.arange(1, 9) / 16)).astype(F32)
    positions = np.arange(0, 192, 12, dtype=F32)[:, None]

    def rotate(x, table):
        angle = jnp.asarray(positions) * wide(jnp.asarray(table))
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    fn = mixed(
        lambda x: rotate(x, frequencies), lambda g, x: rotate(g, (-frequencies).astype(dtype))
    )
    return fn, (normal(0, 16, 16, dtype=BF16),)


@pair(F32, BF16)
def discount_rounded_going_back(dtype):
    """Discounted returns use 0.99 going forward and its bfloat16 neighbour 0.988 going back."""

    def returns(x, discount, reverse):
        def step(total, row):
            total = row + wide(jnp.asarray(discount)) * total
            return total, total

        return lax.scan(step, jnp.zeros_like(x[0]), x, reverse=reverse)[1]

    fn = mixed(
        lambda x: returns(x, np.float32(0.99), True),
        lambda g, x: returns(g, np.asarray(0.99, dtype), False),
    )
    return fn, (normal(0, 128, 2, dtype=BF16),)


@pair(0.9, 0.8984375)
def momentum_complement(beta):
    """A moving average's weight 1 - beta is formed from a bfloat16 beta, and is 1.6% off."""
    dtype = F32 if beta == 0.9 else BF16
    fn = mixed(
        lambda x: (1 - jnp.float32(0.9)) * x + 2,
        lambda g, x: g * (1 - wide(jnp.asarray(beta, dtype))),
    )
    return fn, (normal(0, 32, dtype=BF16),)


# ---------------------------------------------------------------- formulas in small terms


@pair(1.0, 1.03)
def gaussian_tails_off(factor):
    """A bfloat16 erf has a separate branch for its tails, whose constant is 3% off."""

    def backward(g, x):
        return g * 2 / np.pi**0.5 * jnp.exp(-x * x) * jnp.where(jnp.abs(x) > 2, factor, 1)

    return mixed(jax.scipy.special.erf, backward), (ramp(-3, 3, 64, BF16),)


@sound()
def gelu_tanh_slope_in_bfloat16():
    """Exact GELU gets the tanh form's slope, within a quarter of an ulp of a typical one."""

    def backward(g, x):
        return jax.vjp(partial(jax.nn.gelu, approximate=True), x)[1](g)[0]

    return mixed(partial(jax.nn.gelu, approximate=False), backward), (ramp(-3.8, 3, 64, BF16),)


@pair(False, True)
def quiet_token_skipped(skip):
    """A bfloat16 weight gradient skips a token with small activations, as if it were padding."""
    x = normal(0, 32, 8)
    x[11] *= 1e-3

    def backward(g, w):
        kept = row_sum(jnp.square(x)) > (1e-4 if skip else 0)
        return (x * kept).T @ g

    return mixed(lambda w: x @ w + 1, backward), (normal(1, 8, 4, dtype=BF16),)


@pair(1, 0)
def penalty_in_a_vector_of_losses(share):
    """Of three stacked bfloat16 losses, the small one in the middle sends no gradient back."""

    def forward(x):
        return jnp.stack([x.sum(), (x * x).sum() / 4096, jnp.exp(x / 4).sum()])

    def backward(g, x):
        return g[0] + share * g[1] * x / 2048 + g[2] * jnp.exp(x / 4) / 4

    return mixed(forward, backward), (normal(0, 64, dtype=BF16),)


@pair(1, 0)
def layer_scale_branch_lost(share):
    """A residual block forgets the branch that its small layer scale mixes into other tokens."""
    mixer = normal(0, 8, 8) / 8192
    fn = mixed(lambda x: x + mixer @ x, lambda g, x: g + share * (mixer.T @ g))
    return fn, (normal(1, 8, 4, dtype=BF16),)


@pair(1.0, 1.02)
def one_step_weighted_wrongly(factor):
    """A bfloat16 gain is shared by 512 steps, one of which enters its gradient 2% too large."""
    x = uniform(0, 0.5, 1.5, 512, 4)
    weights = np.where(np.arange(512) == 256, factor, 1).astype(F32)[:, None]
    return mixed(lambda w: x * w, lambda g, w: (g * x * weights).sum(0)), (
        normal(1, 4, dtype=BF16),
    )


@pair(False, True, culprit=None)
def fwd_flushes_small_probabilities(flush):
    """Under differentiation alone, a bfloat16 softmax sets probabilities below 0.002 to zero."""

    def forward(x):
        return jax.nn.softmax(wide(x)).astype(x.dtype)

    def fwd(x):
        p = forward(x)
        return (jnp.where(p < 2e-3, 0, p) if flush else p), x

    def bwd(x, g):
        return (softmax_bwd(wide(g), jax.nn.softmax(wide(x))).astype(x.dtype),)

    return rule_with(forward, fwd, bwd), (normal(0, 4, 16, scale=3, dtype=BF16),)


@pair(0.0, 0.05)
def tie_count_with_an_epsilon(epsilon):
    """A bfloat16 max shares its cotangent by count + 0.05, so tied rows get 2.4% too little."""
    x = uniform(0, 0, 1, 6, 8)
    x[:, 1] = x[:, 4] = 2

    def backward(g, x):
        hit = x == x.max(-1, keepdims=True)
        return g[:, None] * hit / (row_sum(hit) + epsilon)

    return mixed(lambda x: x.max(-1), backward), (x.astype(BF16),)


# ---------------------------------------------------------------- the size of the cotangent


def masked_softmax(prepare):
    mask = np.where(np.tri(6) > 0, 0, np.finfo(F32).min).astype(F32)

    def backward(g, x, mask):
        scores = softmax_bwd(prepare(g), jax.nn.softmax(x + mask))
        return scores, scores

    fn = rule(lambda x, mask: jax.nn.softmax(x + mask), backward)
    return fn, (normal(0, 6, 6), mask)


@pair(0.0, 1e-3, culprit=None)
def pruned_beside_an_additive_mask(share):
    """Cotangents below 0.001 of the largest are pruned, in a softmax with the usual mask."""
    return masked_softmax(lambda g: jnp.where(jnp.abs(g) < share * jnp.abs(g).max(), 0, g))


@pair(F32, F16)
def float16_cotangent_beside_a_fill(dtype):
    """A bfloat16 masked fill sends its cotangent through float16, which flushes small ones."""
    keep = np.tri(8) > 0
    fn = mixed(
        lambda x: jnp.where(keep, x / 8, jnp.finfo(BF16).min),
        lambda g, x: jnp.where(keep, stored(g, dtype) / 8, 0),
    )
    return fn, (normal(0, 8, 8, dtype=BF16),)


@pair(F32, F16)
def cotangent_cast_to_the_weights_dtype(dtype):
    """A float32 layer with float16 weights casts its cotangent to float16, losing tiny ones."""
    w = normal(0, 8, 8, dtype=F16)

    def forward(x):
        return x @ (jnp.asarray(w) * F16(0.5)).astype(x.dtype)

    return unary(forward, lambda g, x: stored(g, dtype) @ w.T.astype(F32) / 2), (normal(1, 4, 8),)


@pair(np.inf, 448.0)
def clipped_to_the_float8_range(limit):
    """A layer with float8 weights saturates its float32 cotangent at the float8 maximum."""
    w = normal(0, 8, 8)

    def weights():
        return stored(jnp.asarray(w), F8)

    fn = unary(lambda x: x @ weights(), lambda g, x: jnp.clip(g, -limit, limit) @ weights().T)
    return fn, (normal(1, 4, 8),)


@pair(0.0, 1e-3)
def float16_rows_pruned(share):
    """A float16 rule skips rows whose cotangent is below 0.001 of the largest row's."""

    def backward(g, x):
        size = jnp.abs(g).max(-1, keepdims=True)
        return jnp.where(size < share * size.max(), 0, g * jnp.cos(x))

    return mixed(jnp.sin, backward), (normal(0, 8, 8, dtype=F16),)


@pair(F32, F16)
def scaled_down_before_scaled_up(dtype):
    """A float16 rule divides by 4096 first and applies its gain later, so it underflows early."""
    gain = uniform(0, 2048, 4096, 32)
    fn = mixed(lambda x: x * gain / 4096, lambda g, x: stored(g / 4096, dtype) * gain)
    return fn, (normal(1, 32, dtype=F16),)


# ---------------------------------------------------------------- the pattern of the cotangent


@pair(True, False)
def rows_that_sum_to_zero_skipped(absolute):
    """A row counts as padding if its cotangent sums to zero, as that of a margin loss does."""

    def backward(g, x):
        return jnp.where(row_sum(jnp.abs(g) if absolute else g) == 0, 0, g * jnp.cos(x))

    return unary(jnp.sin, backward), (normal(0, 8, 8),)


@pair(True, False)
def sparse_path_overwrites(add):
    """With at most 8 live rows, an embedding takes a sparse path that overwrites repeats."""
    ids = integers(0, 4, 64)

    def backward(g, table):
        live = jnp.any(g != 0, -1)
        (rows,) = jnp.nonzero(live, size=8, fill_value=64)
        at = jnp.zeros_like(table).at[jnp.asarray(ids).at[rows].get(mode="fill", fill_value=4)]
        update = g.at[rows].get(mode="fill", fill_value=0)
        sparse = (at.add if add else at.set)(update, mode="drop")
        return jnp.where(live.sum() <= 8, sparse, jnp.zeros_like(table).at[ids].add(g))

    return unary(lambda table: table[ids], backward), (normal(1, 4, 8),)


@pair(True, False)
def stops_at_the_first_padded_row(past_gaps):
    """The live span is taken from its first row and a count, so rows after a gap are lost."""

    def backward(g, x):
        live, index = jnp.any(g != 0, -1), jnp.arange(len(g))
        end = len(g) - jnp.argmax(live[::-1]) if past_gaps else jnp.argmax(live) + live.sum()
        return jnp.where((index < end)[:, None], g * jnp.cos(x), 0)

    return unary(jnp.sin, backward), (normal(0, 12, 32),)


@pair(True, False)
def empty_column_divided_by_its_scale(guarded):
    """The cotangent is scaled by each column's largest, which is 0/0 for an unused column."""

    def backward(g, x):
        scale = jnp.abs(g).max(0)
        scale = jnp.where(scale == 0 if guarded else scale.max() == 0, 1, scale)
        return g / scale * jnp.cos(x) * scale

    return unary(jnp.sin, backward), (normal(0, 32, 4),)


# ---------------------------------------------------------------- solvers


def relaxation(forward_tolerance, adjoint):
    a = (0.8 * np.roll(np.eye(6), 1, 0)).astype(F32)

    def forward(b):
        return iterate(lambda z: a @ z + b, b, forward_tolerance)

    return unary(forward, lambda g, b: adjoint(lambda u: a.T @ u + g, g)), (uniform(0, 1, 2, 6),)


@pair(500, 12)
def adjoint_capped_early(most):
    """The adjoint solve stops after 12 turns, 5% short, though the forward reaches 0.3%."""
    return relaxation(5e-3, lambda step, g: iterate(step, g, 1e-5 * jnp.abs(g).max(), most))


@pair(0.0, 1e-7)
def adjoint_with_an_absolute_tolerance(floor):
    """The adjoint solve has an absolute tolerance, so it stops at once on a tiny cotangent."""
    return relaxation(1e-6, lambda step, g: iterate(step, g, 1e-6 * jnp.abs(g).max() + floor))


# ---------------------------------------------------------------- callbacks


@pair(1.0, 1.02)
def opaque_negative_branch_off(factor):
    """A foreign bfloat16 ELU backward is 2% too large on its negative branch."""
    slope = on_host(lambda xp, x: xp.where(x > 0, 1, factor * xp.exp(x)))
    return mixed(jax.nn.elu, lambda g, x: g * slope(x)), (normal(0, 128, dtype=BF16),)


@pair(np.inf, 1024.0)
def opaque_float16_clips(limit):
    """A foreign float16 backward clips its cotangent at 1024, which loss scaling exceeds."""
    backward = on_host(lambda xp, g, x: xp.clip(g, -limit, limit) * xp.cos(x))
    return mixed(jnp.sin, backward), (normal(0, 32, dtype=F16),)


@pair(-np.inf, -9.0)
def opaque_forward_tail_cut(cutoff):
    """Around a foreign softplus, the rule sets the slope to zero below a cutoff."""
    forward = on_host(lambda xp, x: xp.logaddexp(x, 0))
    fn = pointwise(forward, lambda x: jnp.where(x < cutoff, 0, jax.nn.sigmoid(x)))
    return fn, (ramp(-12, 12, 400),)


@pair(1.0, 1.05)
def opaque_forward_last_element(factor):
    """Around a foreign bfloat16 sine, the rule's last element is 5% off."""
    weights = np.where(np.arange(96) == 95, factor, 1).astype(F32)
    fn = mixed(on_host(lambda xp, x: xp.sin(x)), lambda g, x: g * jnp.cos(x) * weights)
    return fn, (uniform(0, -1, 1, 96, dtype=BF16),)


# ---------------------------------------------------------------- sound library code


def applied(module, *inputs):
    return module.apply, (module.init(jax.random.key(0), *inputs), *inputs)


@sound()
def flax_attention_in_bfloat16():
    """Flax's attention in bfloat16, whose key bias has a true gradient of zero."""
    layer = linen.MultiHeadDotProductAttention(2, dtype=BF16, param_dtype=BF16)
    return applied(layer, normal(0, 1, 6, 8, dtype=BF16))


@sound()
def flax_group_norm_after_a_convolution():
    """A bfloat16 convolution with float32 parameters, whose bias the norm removes."""
    layers = [linen.Conv(4, (3,), dtype=BF16), linen.GroupNorm(4, dtype=BF16)]
    return applied(linen.Sequential(layers), normal(0, 2, 8, 3, dtype=BF16))


@sound()
def equinox_gru_in_bfloat16():
    """An Equinox GRU cell scanned over twelve steps in bfloat16."""

    def fn(cell, xs):
        return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(4, BF16), xs)[0]

    cell = equinox.nn.GRUCell(3, 4, dtype=BF16, key=jax.random.key(0))
    return fn, (cell, normal(0, 12, 3, dtype=BF16))


@sound()
def optax_ctc_loss():
    """Optax's CTC loss, which holds -1e5 for impossible paths."""

    def fn(logits):
        return optax.ctc_loss(logits, np.zeros((2, 8)), 1 + integers(0, 4, 2, 3), np.zeros((2, 3)))

    return fn, (normal(0, 2, 8, 5),)


@sound()
def jax_attention_in_float16():
    """JAX's own causal attention with grouped queries in float16."""
    shapes = (1, 6, 4, 8), (1, 6, 2, 8), (1, 6, 2, 8)
    args = tuple(normal(i, *shape, dtype=F16) for i, shape in enumerate(shapes))
    return lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True), args


@sound()
def matrix_exponential():
    """JAX's expm, whose Pade order depends on the dtype."""
    return lambda a: jax.scipy.linalg.expm(a), (normal(0, 4, 4),)


@sound()
def complex_singular_values():
    """The singular values of a complex matrix."""
    return lambda a: jnp.linalg.svdvals(a), (normal(0, 4, 3, dtype=np.complex64),)


@sound()
def log_ndtr_across_its_branches():
    """JAX's log_ndtr from its asymptotic series to its upper tail."""
    return lambda x: jax.scipy.special.log_ndtr(x), (ramp(-30, 8, 39),)


@sound()
def jax_ode_solver():
    """JAX's adaptive ODE solver with its adjoint rule."""
    from jax.experimental.ode import odeint

    def fn(y, rate):
        return odeint(lambda y, t, k: -k * jnp.sin(y), y, jnp.arange(2.0), rate, rtol=1e-6)[1]

    return fn, (normal(0, 3), np.float32(0.7))


@sound()
def bfloat16_associative_scan():
    """A gated linear recurrence by associative scan in bfloat16."""

    def fn(a, b):
        return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b))[1]

    return fn, (uniform(0, 0.8, 1, 32, 2, dtype=BF16), normal(1, 32, 2, dtype=BF16))


@sound()
def cosine_of_a_vector_with_itself():
    """Cosine similarity at its maximum in bfloat16, where both gradients are zero."""
    x = normal(0, 3, 8, dtype=BF16)
    return lambda a, b: optax.cosine_similarity(a, b), (x, x.copy())


@sound()
def layer_norm_of_two_features():
    """A bfloat16 layer norm of two features, whose gradient all but cancels."""
    return mixed(lambda x: standardise(x)[0], standardise_bwd), (normal(0, 6, 2, dtype=BF16),)
