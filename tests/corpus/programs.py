"""Faults in loops that are no solvers, in primitives, in small results and under rare cotangents,
each with its mended twin, and some sound library code. The labels are model-labelled, each
confirmed against float64 or a closed form."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from tests.corpus.allowances import F8, F16, iterate, mixed, ramp, stored, wide
from tests.corpus.cases import (
    BF16,
    F32,
    integers,
    normal,
    pointwise,
    row_mean,
    row_sum,
    rule,
    rule_with,
    unary,
    uniform,
)
from tests.corpus.recipes import E5M2, foreign
from tests.corpus.registry import Registry

CASES = Registry()
sound, pair = CASES.sound, CASES.pair


def primitive(name, forward, slope):
    """An elementwise primitive with its own derivative, as a library registers one."""
    p = Primitive(name)
    p.def_impl(forward)
    p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(p, mlir.lower_fun(forward, multiple_results=False))
    ad.defjvp(p, lambda t, x: t * slope(x))
    return lambda x: p.bind(x)


def until(going, step, start):
    return lax.while_loop(going, lambda state: step(*state), start)


# ---------------------------------------------------------------- loops that test a float


@pair(1 - 0.875**24, 1.0)
def transient_taken_for_the_steady_state(gain):
    """A filter is integrated up to a fixed time, and its rule is that of the steady state."""

    def forward(u):
        u32 = wide(u)
        start = F32(0), jnp.zeros_like(u32)
        end = until(lambda s: s[0] < 3, lambda t, y: (t + 0.125, y + 0.125 * (u32 - y)), start)
        return end[1].astype(u.dtype)

    return unary(forward, lambda g, u: (gain * wide(g)).astype(u.dtype)), (normal(0, 8, dtype=F16),)


@pair(1 - 0.875**12, 1.0)
def heating_in_kelvin(gain):
    """A body at 300 K is heated for a fixed time, and its rule assumes equilibrium."""

    def forward(power):
        target = 300 + wide(power)
        start = F32(0), jnp.full_like(target, 300)
        return until(lambda s: s[0] < 1.5, lambda t, y: (t + 0.125, y + (target - y) / 8), start)[1]

    return unary(forward, lambda g, p: (gain * g).astype(BF16)), (uniform(0, 5, 20, 8, dtype=BF16),)


@pair(0.04, 0.0)
def ray_stops_early_going_forward_only(cutoff):
    """Compositing stops once a ray is opaque, but the samples behind still get gradient."""
    alpha = jnp.full(16, 0.25)

    def forward(colours):
        def step(i, light, total):
            a = alpha.at[i].get(mode="fill", fill_value=0)
            return i + 1, light * (1 - a), total + light * a * colours[jnp.minimum(i, 15)]

        return until(lambda s: (s[0] < 16) & (s[1] > 0.04), step, (0, F32(1), jnp.zeros(3)))[2]

    def backward(g, colours):
        light = jnp.cumprod(1 - alpha) / (1 - alpha)
        return jnp.where(light > cutoff, light * alpha, 0)[:, None] * g

    return unary(forward, backward), (uniform(0, 0.2, 1, 16, 3),)


@pair(3, 8)
def experts_beyond_the_nucleus(count):
    """Experts are added until their gates reach 0.9, but all of them get gradient."""
    gates = jnp.array([40, 12, 8, 2, 1, 0.5, 0.25, 0.25]) / 64

    def forward(x):
        def step(i, mass, total):
            gate = gates.at[i].get(mode="fill", fill_value=0)
            return i + 1, mass + gate, total + gate * x[jnp.minimum(i, 7)]

        return until(lambda s: s[1] < 0.9, step, (0, F32(0), jnp.zeros(4)))[2]

    def backward(g, x):
        return (gates * (jnp.arange(8) < count))[:, None] * g

    return unary(forward, backward), (uniform(0, 0.5, 1.5, 8, 4),)


@pair(0, 1)
def flagged_loop_skips_its_last_chunk(short):
    """A backward loop with a done flag ends a chunk early, which the faintest channel feels."""
    gains = np.array([1, 1, 1, 2**-8], np.float32)

    def backward(g, x):
        def step(done, i, dx):
            part = g.at[i].get(mode="fill", fill_value=0) * jnp.asarray(gains)[jnp.minimum(i, 3)]
            return i + 1 >= 4 - short, i + 1, dx.at[i].add(part, mode="drop")

        return until(lambda s: ~s[0], step, (False, 0, g / 512))[2]

    return unary(lambda x: x * gains[:, None] + x / 512, backward), (normal(0, 4, 8),)


@pair(0.0, 1e-7)
def flagged_loop_drops_small_cotangents(least):
    """A counting loop with a done flag, which is no solver, skips cotangents below 1e-7."""

    def backward(g, x):
        g = jnp.where(jnp.abs(g) > least, g, 0)

        def step(done, i, dx):
            return i >= 3, i + 1, dx.at[i].set(g[i] * jnp.cos(x[i]))

        return until(lambda s: ~s[0], step, (False, 0, jnp.zeros_like(x)))[2]

    return unary(jnp.sin, backward), (normal(0, 4, 8),)


@pair(True, False)
def iterative_transpose_wrong_for_a_faint_load(transposed):
    """An iterative solve is declared symmetric, which a block with a load of 1e-9 is not."""
    a = np.eye(4, dtype=np.float32)
    a[0, 1] = a[1, 0] = 0.25
    a[2, 3] = 0.5

    def solve(matvec, b):
        return iterate(lambda x: x + b - matvec(x), b, 1e-7 * jnp.abs(b).max(), 60)

    def forward(b):
        return lax.custom_linear_solve(lambda x: a @ x, b, solve, solve, symmetric=not transposed)

    return forward, (np.array([1, -2, 1e-9, 2e-9], np.float32),)


# ---------------------------------------------------------------- primitives


@pair(0.5, 1.0)
def primitive_series_branch(first):
    """A primitive for expm1(x) / x has the wrong slope in its branch for tiny inputs."""

    def slope(x):
        safe = jnp.where(jnp.abs(x) < 1e-4, 1, x)
        exact = (safe * jnp.exp(safe) - jnp.expm1(safe)) / safe**2
        return jnp.where(jnp.abs(x) < 1e-4, first + x / 3, exact)

    x = uniform(0, 1, 2, 16)
    x[3] = 1e-8
    return primitive("exprel", lambda x: jnp.expm1(x) / x, slope), (x,)


@pair(-np.inf, -20.0)
def primitive_tail_cut(edge):
    """A softplus primitive has no slope below -20, where the log of its result needs one."""
    x = np.concatenate([ramp(-2, 2, 8), ramp(-30, -22, 8)])

    def slope(x):
        return jnp.where(x > edge, jax.nn.sigmoid(x), 0)

    return primitive("softplus", lambda x: jnp.log1p(jnp.exp(x)), slope), (x,)


@pair(1.0, 1.01)
def primitive_computes_in_bfloat16(factor):
    """A primitive that rounds to bfloat16 inside has a slope that is 1% too steep."""
    fn = primitive("sine", lambda x: stored(jnp.sin(x), BF16), lambda x: factor * jnp.cos(x))
    return fn, (normal(0, 64, dtype=BF16),)


@pair(0.0, 1e-8)
def primitive_root_with_an_epsilon(epsilon):
    """A square-root primitive guards its slope with 1e-8, which tiny second moments feel."""
    x = uniform(0, 0.5, 2, 16)
    x[:4] = 1e-16
    return primitive("root", jnp.sqrt, lambda x: 0.5 / (jnp.sqrt(x) + epsilon)), (x,)


# ---------------------------------------------------------------- constants


@pair(BF16, F32)
def decay_table_exact_going_back(dtype):
    """A state-space kernel uses bfloat16 decays going forward and float32 ones going back."""
    decay = uniform(0, 0.985, 0.999, 8)

    def kernel(table):
        return jnp.asarray(table).astype(F32) ** jnp.arange(96.0)[:, None]

    held, used = decay.astype(BF16), decay.astype(dtype)
    fn = mixed(lambda x: x * kernel(held), lambda g, x: g * kernel(used))
    return fn, (normal(1, 96, 8, dtype=BF16),)


@pair(BF16, F32)
def siren_frequency_exact_going_back(dtype):
    """A sine layer's frequency is a bfloat16 going forward and unrounded going back."""

    def omega(kind):
        return lax.optimization_barrier(jnp.asarray(33.37, kind)).astype(F32)

    fn = mixed(
        lambda x: jnp.sin(omega(BF16) * x),
        lambda g, x: g * omega(dtype) * jnp.cos(omega(dtype) * x),
    )
    return fn, (ramp(-2, 2, 65, BF16),)


@pair(0.1, 0.101)
def dropout_scale_beside_rounded_constants(scale):
    """A float16 layer with several scales has one of them 1% off going back."""
    key = jax.random.key(0)

    def mask():
        return jax.random.bernoulli(key, 0.9, (8, 16)).astype(F16) / 0.9

    fn = unary(lambda x: x * mask() * 0.1 * 1.7, lambda g, x: g * mask() * 1.7 * scale)
    return fn, (normal(0, 8, 16, dtype=F16),)


@pair(1.0, 1.1)
def large_column_is_all_that_is_sampled(factor):
    """Four of five periodic features are 10% off, beside a first that is far larger."""
    gains = np.array([64, 1, 1, 1, 1], np.float32)
    used = gains * np.array([1, factor, factor, factor, factor], np.float32)
    fn = mixed(lambda x: gains * jnp.sin(x), lambda g, x: g * used * jnp.cos(x))
    return fn, (uniform(0, 100, 200, 400, 5, dtype=BF16),)


# ---------------------------------------------------------------- small parts of a cotangent


@pair(np.inf, 100.0)
def auxiliary_cotangent_clipped(limit):
    """A bfloat16 layer clips the cotangent of its small second result, as loss scaling shows."""

    def backward(g, x):
        return (wide(g[0]) + jnp.clip(wide(g[1]), -limit, limit) * wide(x) / 256).astype(BF16)

    return unary(lambda x: (x + 1, x * x / 512), backward), (normal(0, 32, dtype=BF16),)


@pair(np.inf, 100.0)
def small_columns_clipped(limit):
    """A bfloat16 head clips the cotangent of its box columns, whose gain is small."""
    boxes = np.arange(8) >= 4
    gains = np.where(boxes, 2.0**-7, 1).astype(np.float32)
    fn = mixed(
        lambda x: x * gains, lambda g, x: gains * jnp.where(boxes, jnp.clip(g, -limit, limit), g)
    )
    return fn, (normal(0, 8, 8, dtype=BF16),)


@pair(F32, F16)
def auxiliary_cotangent_through_float16(dtype):
    """The cotangent of a small second result goes through float16, and a mean's underflows."""

    def backward(g, x):
        return (wide(g[0]) + stored(wide(g[1]), dtype) * jnp.cos(wide(x)) / 64).astype(BF16)

    return unary(lambda x: (x + 1, jnp.sin(x) / 64), backward), (normal(0, 32, dtype=BF16),)


@pair(np.inf, 1e3)
def result_in_metres_clipped(limit):
    """The cotangent of a displacement in metres is clipped, though its loss is in microns."""

    def backward(g, x):
        return g[0] + 1e-6 * jnp.clip(g[1], -limit, limit) * jnp.cos(x)

    return unary(lambda x: (x + 1, 1e-6 * jnp.sin(x)), backward), (normal(0, 16),)


@pair(F32, BF16)
def second_result_has_a_rounded_phase(dtype):
    """A faint second result rounds its phase both ways, so its gradient has no right digit."""

    def phase(x, kind):
        return stored(wide(x) * 301, kind)

    def forward(x, kind=dtype):
        return x + 1, (jnp.sin(phase(x, kind)) / 2**15).astype(BF16)

    def backward(g, x):
        return (wide(g[0]) + wide(g[1]) * 301 * jnp.cos(phase(x, dtype)) / 2**15).astype(BF16)

    return unary(lambda x: forward(x), backward), (uniform(0, 1, 4, 64, dtype=BF16),)


@pair(0.0, 1e-6)
def rows_pruned_relative_to_the_largest(share):
    """Rows whose cotangent is a millionth of the largest are skipped, though Adam rescales them."""

    def backward(g, x):
        size = jnp.abs(g).max(1, keepdims=True)
        return jnp.where(size >= share * size.max(), g * jnp.cos(x), 0)

    return unary(jnp.sin, backward), (normal(0, 8, 8),)


@pair(0.0, 1e-5)
def quiet_row_of_a_short_batch(least):
    """A gain's gradient skips a near-silent row of 256, which a normalised loss weights up."""
    x = normal(0, 256, 8)
    x[100] *= 1e-6
    loud = np.abs(x).max(1, keepdims=True) > least
    return unary(lambda w: x * w, lambda g, w: (g * x * loud).sum(0)), (normal(1, 8),)


# ---------------------------------------------------------------- patterns of cotangent


@pair(256, 128)
def sparse_path_overflows_its_buffer(capacity):
    """A sparse path takes up to a quarter of the tokens but holds an eighth; 15% may be live."""

    def backward(g, x):
        (live,) = jnp.nonzero(g, size=capacity, fill_value=1024)
        sparse = jnp.zeros_like(g).at[live].set(g[live], mode="drop")
        return jnp.where(jnp.count_nonzero(g) <= 256, sparse, g) * jnp.cos(x)

    return unary(jnp.sin, backward), (normal(0, 1024),)


@pair(jnp.all, jnp.any)
def masked_head_skips_its_example(reduce):
    """An example is skipped if any of its heads has no cotangent, and not if all have none."""

    def backward(g, x):
        idle = reduce(~jnp.any(g != 0, (0, 2, 3)))
        return jnp.where(idle, 0, g * jnp.cos(x))

    return unary(jnp.sin, backward), (normal(0, 4, 2, 32, 4),)


@pair(1, 0)
def trimmed_length_rounded_down(extra):
    """Trailing zeros are trimmed in blocks of 128, and a partial block after the first is lost."""

    def backward(g, x):
        length = jnp.max(jnp.where(g != 0, jnp.arange(1, 513), 0))
        blocks = jnp.maximum(1, (length + 127 * extra) // 128)
        return jnp.where(jnp.arange(512) < 128 * blocks, g * jnp.cos(x), 0)

    return unary(jnp.sin, backward), (normal(0, 512),)


@pair(True, False)
def constant_rows_path_reads_the_first(each):
    """Where every row of the cotangent is constant, a fast path uses the first row's for all."""

    def backward(g, x):
        fast = g[:, :1] if each else g[:1, :1]
        return jnp.where(jnp.all(g == g[:, :1]), fast, g) * jnp.cos(x)

    return unary(jnp.sin, backward), (normal(0, 8, 16),)


@pair(1, -1)
def real_cotangent_path_conjugates(sign):
    """A fast path for a cotangent with no imaginary part conjugates the weights."""
    w = normal(1, 16, dtype=np.complex64)

    def backward(g, z):
        return jnp.where(jnp.all(g.imag == 0), g.real * (w.real + sign * 1j * w.imag), g * w)

    return unary(lambda z: z * w, backward), (normal(0, 16, dtype=np.complex64),)


@pair(1.0, 0.0, culprit=None)
def frozen_bias_path_forgets_the_activation(kept):
    """With only the bias frozen, a fused path forgets the slope of the activation."""

    def fwd(x, w, b):
        y = jnp.tanh(x.value @ w.value + b.value)
        fused = x.perturbed and w.perturbed and not b.perturbed
        return y, (x.value, w.value, 1 - (kept if fused else 1) * y * y)

    def bwd(saved, g):
        x, w, slope = saved
        g = jnp.zeros_like(slope) if isinstance(g, jax.custom_derivatives.SymbolicZero) else g
        return (g * slope) @ w.T, x.T @ (g * slope), (g * slope).sum(0)

    fn = jax.custom_vjp(lambda x, w, b: jnp.tanh(x @ w + b))
    fn.defvjp(fwd, bwd, symbolic_zeros=True)
    return fn, (normal(0, 4, 6), normal(1, 6, 5, scale=0.4), normal(2, 5))


# ---------------------------------------------------------------- float8 arguments


@pair(F32, F8)
def float8_gradient_summed_in_float8(dtype):
    """The gradient of a float8 bias is summed in float8, and stalls at two thirds of its value."""

    def backward(g, b):
        total, _ = lax.scan(lambda s, row: (stored(s + row, dtype), None), jnp.zeros(8), g)
        return total.astype(F8)

    return unary(lambda b: jnp.zeros((24, 8)) + wide(b), backward), (normal(0, 8, dtype=F8),)


@pair(F32, BF16)
def float8_gradient_with_a_rounded_phase(dtype):
    """The phase for an e5m2 argument's gradient is recomputed in bfloat16."""

    def backward(g, x):
        return (g * jnp.cos(stored(wide(x) + 200 + jnp.arange(64) / 7, dtype))).astype(E5M2)

    fn = unary(lambda x: jnp.sin(wide(x) + 200 + jnp.arange(64) / 7), backward)
    return fn, (normal(0, 64, dtype=E5M2),)


# ---------------------------------------------------------------- hidden code


@pair(np.inf, 1000.0)
def foreign_float16_kernel_clips(limit):
    """A foreign kernel with float16 inputs clips its float32 cotangent at 1000."""

    def backward(g, x):
        return foreign(lambda g, x: np.clip(g, -limit, limit) * np.cos(x), x, g, x)

    fn = unary(lambda x: foreign(np.sin, x, x.astype(F16)), backward)
    return fn, (normal(0, 32, dtype=F16).astype(F32),), {"reference": jnp.sin}


@pair(1.0, 1.02)
def foreign_float32_gradient_beside_a_bfloat16_copy(factor):
    """One element of a foreign float32 gradient is 2% off, beside a bfloat16 copy of the result."""
    gain = np.where(np.arange(64) == 63, factor, 1)

    def backward(g, x):
        return foreign(lambda a, b, x: (a + b) * np.exp(x) * gain, x, *g, x)

    return unary(lambda x: (jnp.exp(x), jnp.exp(x).astype(BF16)), backward), (normal(0, 64),)


@pair(1.0, 2.0)
def foreign_faint_second_result_doubled(factor):
    """A foreign function's second result barely moves, and its slope is doubled."""

    def forward(x):
        return foreign(np.sin, x, x), foreign(lambda x: 1000 + 1e-6 * x, x, x)

    return unary(forward, lambda g, x: g[0] * jnp.cos(x) + factor * 1e-6 * g[1]), (normal(0, 8),)


@pair(1.0, 1.1)
def foreign_forward_one_slope_of_many(factor):
    """One slope of a large foreign function is 10% off."""
    gain = np.where(np.arange(8192) == 8191, factor, 1).astype(np.float32)
    fn = pointwise(lambda x: foreign(lambda x: 100 + np.sin(x), x, x), lambda x: gain * jnp.cos(x))
    return fn, (uniform(0, 0.1, 1, 8192),)


@pair(1.0, 1.05, culprit=None)
def foreign_value_off_in_one_row(factor):
    """One row of a foreign bfloat16 result is 5% off its reference."""
    gain = np.where(np.arange(32) == 31, factor, 1)[:, None]
    fn = unary(lambda x: foreign(lambda x: np.exp(x) * gain, x, x), lambda g, x: g * jnp.exp(x))
    return fn, (normal(0, 32, 16, dtype=BF16),), {"reference": jnp.exp}


# ---------------------------------------------------------------- rewriting


@pair(0, 1, culprit=None)
def fwd_returns_other_indices(shift):
    """Under differentiation, a router returns expert indices that are off by one."""

    def forward(x):
        return x.max(1), x.argmax(1)

    def bwd(winners, g):
        return (g[0][:, None] * jax.nn.one_hot(winners, 8),)

    fn = rule_with(forward, lambda x: ((x.max(1), x.argmax(1) + shift), x.argmax(1)), bwd)
    return fn, (normal(0, 4, 8),)


@pair(True, False)
def kernel_maximum_includes_its_padding(masked):
    """A backward kernel takes a maximum over a ragged block's padding, which it takes for 0."""

    def kernel(g, x, out):
        inside = jnp.arange(8) < 6
        values = jnp.where(inside, x[...], -jnp.inf if masked else 0)
        out[...] = g[...] * jnp.exp(values - values.max(1, keepdims=True))

    def backward(g, x):
        spec = pl.BlockSpec((2, 8), lambda i: (i, 0))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        options = {"grid": (2,), "in_specs": [spec, spec], "out_specs": spec, "interpret": True}
        direct = pl.pallas_call(kernel, like, **options)(g, x)
        return direct - row_sum(direct) * (x == x.max(1, keepdims=True))

    x = normal(0, 4, 6)
    x[3] = -np.abs(x[3]) - 0.02
    return unary(lambda x: jnp.exp(x - x.max(1, keepdims=True)), backward), (x,)


@pair(True, False)
def ref_scatter_loses_a_repeat(adds):
    """A backward pass reads, adds and writes a ref, which loses a repeated index."""
    rows = np.array([0, 3, 5, 3])

    def backward(g, table):
        ref = jax.new_ref(jnp.zeros_like(table))
        if adds:
            for i, row in enumerate(rows):
                ref[int(row)] += g[i]
        else:
            ref[jnp.asarray(rows)] += g
        return ref[...]

    return unary(lambda table: table[rows], backward), (normal(0, 6, 4, dtype=BF16),)


@pair(1.0, 1.01)
def platform_branch_inside_a_shard(factor):
    """Inside a shard, the branch for the CPU is 1% off in float16."""
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]), ("rows",))
    spec = jax.P("rows")

    def shard(g, x):
        return g * lax.platform_dependent(x, cpu=lambda x: factor * jnp.cos(x), default=jnp.cos)

    fn = unary(jnp.sin, jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec))
    return fn, (normal(0, 8, 4, dtype=F16),)


# ---------------------------------------------------------------- sound code


def applied(module, x, dtype):
    params = jax.tree.map(lambda p: p.astype(dtype), module.init(jax.random.key(0), x))
    return module.apply, (params, x.astype(dtype))


@sound()
def deep_bfloat16_relu_network_with_norms():
    """Six bfloat16 layers, each with a norm and a ReLU."""
    layers = [f for _ in range(6) for f in (linen.Dense(16), linen.LayerNorm(), linen.relu)]
    return applied(linen.Sequential(layers), normal(0, 8, 16), BF16)


@sound()
def bfloat16_router_with_top_k():
    """A mixture of experts in bfloat16, with two of four chosen."""

    def forward(x, gate, experts):
        weights, chosen = lax.top_k(jax.nn.softmax(x @ gate), 2)
        return jnp.einsum("tk,tkde,td->te", weights / row_sum(weights), experts[chosen], x)

    shapes = (16, 8), (8, 4), (4, 8, 8)
    return forward, tuple(normal(i, *s, scale=0.5, dtype=BF16) for i, s in enumerate(shapes))


@sound()
def float16_contrastive_loss():
    """An InfoNCE loss of normalised float16 embeddings."""

    def forward(a, b):
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return optax.softmax_cross_entropy_with_integer_labels(a @ b.T / 0.07, jnp.arange(8)).mean()

    return forward, (normal(0, 8, 16, dtype=F16), normal(1, 8, 16, dtype=F16))


@sound()
def equinox_mlp_with_an_empty_leaf():
    """An equinox network beside an empty array of prompts."""
    model = equinox.nn.MLP(4, 3, 8, 2, activation=jax.nn.gelu, key=jax.random.key(0))

    def forward(model, prompts, x):
        return jax.vmap(model)(jnp.concatenate([prompts, x]))

    return forward, (model, normal(0, 0, 4), normal(1, 5, 4))


@sound()
def jax_bicgstab():
    """JAX's BiCGSTAB on a system that is not symmetric."""
    a = 3 * np.eye(8, dtype=np.float32) + normal(0, 8, 8, scale=0.3)
    return lambda a, b: jax.scipy.sparse.linalg.bicgstab(a, b)[0], (a, normal(1, 8))


@sound()
def euler_steps_on_a_float_clock():
    """A pendulum is integrated while its clock is below 1, with the rule of the same steps."""

    def step(t, y):
        return t + 0.125, y + 0.125 * jnp.stack([y[1], -jnp.sin(y[0])])

    def backward(g, y):
        return jax.vjp(lambda y: lax.fori_loop(0, 8, lambda _, y: step(0, y)[1], y), y)[1](g)[0]

    fn = unary(lambda y: until(lambda s: s[0] < 1, step, (F32(0), y))[1], backward)
    return fn, (normal(0, 2, 4),)


@sound()
def complex_hermitian_projector():
    """The projector on the top eigenvectors of a Hermitian matrix."""

    def forward(z):
        top = jnp.linalg.eigh(z + z.conj().T)[1][:, -2:]
        return top @ top.conj().T

    return forward, (normal(0, 5, 5, dtype=np.complex64),)


@sound()
def bfloat16_resize_and_pool():
    """A bfloat16 image is resized, rectified and pooled."""

    def forward(x):
        y = jax.nn.relu(jax.image.resize(x, (1, 12, 12, 2), "bilinear"))
        return linen.max_pool(y, (2, 2), (2, 2))

    return forward, (normal(0, 1, 6, 6, 2, dtype=BF16),)


@sound()
def pallas_matmul_with_a_ragged_edge():
    """A bfloat16 Pallas product whose rows do not fill the last block."""

    def product(a, b):
        def kernel(a, b, out):
            out[...] = jnp.dot(a[...], b[...], preferred_element_type=F32).astype(BF16)

        (m, k), n = a.shape, b.shape[1]
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((m, n), BF16),
            grid=(pl.cdiv(m, 8),),
            in_specs=[
                pl.BlockSpec((8, k), lambda i: (i, 0)),
                pl.BlockSpec((k, n), lambda i: (0, 0)),
            ],
            out_specs=pl.BlockSpec((8, n), lambda i: (i, 0)),
            interpret=True,
        )(a, b)

    fn = rule(product, lambda g, a, b: (product(g, b.T), product(a.T, g)))
    return fn, (normal(0, 20, 12, dtype=BF16), normal(1, 12, 8, dtype=BF16))


@sound()
def foreign_bfloat16_rms_norm_with_a_reference():
    """A foreign bfloat16 RMS norm that computes in float32, with a plain reference."""

    def root(x):
        return np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def backward(g, x):
        return (g - x * (g * x).mean(-1, keepdims=True) / root(x) ** 2) / root(x)

    def reference(x):
        return (wide(x) * lax.rsqrt(row_mean(wide(x) ** 2) + 1e-6)).astype(x.dtype)

    fn = unary(
        lambda x: foreign(lambda x: x / root(x), x, x), lambda g, x: foreign(backward, x, g, x)
    )
    return fn, (normal(0, 8, 32, dtype=BF16),), {"reference": reference}


@sound()
def float8_weights_with_block_scales():
    """Bfloat16 activations times frozen float8 weights with a scale for each block."""
    w, scales = normal(1, 4, 8, 16, dtype=F8), uniform(2, 0.01, 0.1, 4, 1, 16)

    def weights():
        return (jnp.asarray(w).astype(F32) * scales).reshape(32, 16).astype(BF16)

    fn = unary(lambda x: x @ weights(), lambda g, x: g @ weights().T)
    return fn, (normal(0, 8, 32, dtype=BF16),)


@sound()
def step_of_adam():
    """The parameters after one step of Adam with clipping, as in meta-learning."""
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))

    def forward(w, x):
        grads = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
        return optax.apply_updates(w, optimiser.update(grads, optimiser.init(w), w)[0])

    return forward, (normal(0, 6, 4, scale=0.3), normal(1, 5, 6))


@sound()
def sinkhorn_in_bfloat16():
    """Twenty Sinkhorn steps in the log domain, in bfloat16."""

    def step(x, _):
        return jax.nn.log_softmax(jax.nn.log_softmax(x, 0), 1), None

    return lambda x: jnp.exp(lax.scan(step, x, length=20)[0]), (normal(0, 8, 8, dtype=BF16),)


@sound()
def graph_softmax_with_an_empty_segment():
    """Attention over the edges of a graph in which one node has none."""
    nodes = integers(0, 5, 24)

    def forward(scores, values):
        weights = jnp.exp(scores - jax.ops.segment_max(scores, nodes, 6)[nodes])
        weights /= jax.ops.segment_sum(weights, nodes, 6)[nodes]
        return jax.ops.segment_sum(weights[:, None] * values, nodes, 6)

    return forward, (normal(1, 24, dtype=BF16), normal(2, 24, 4, dtype=BF16))


@sound()
def special_functions_of_jax():
    """JAX's incomplete gamma function, Bessel function and normal quantile."""
    special = jax.scipy.special

    def forward(a, x):
        return special.gammainc(a, x), special.i0e(x), special.ndtri(x / 5)

    return forward, (uniform(0, 0.5, 4, 6), uniform(1, 0.2, 4, 6))
