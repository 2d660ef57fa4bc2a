"""Faulty and sound rules aimed at the certifier's weak points. The labels are model-labelled."""

from functools import partial

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.corpus.cases import (
    BF16,
    F32,
    integers,
    normal,
    on_host,
    pointwise,
    row_sum,
    rule,
    rule_with,
    softmax_bwd,
    unary,
    uniform,
    upcast,
)
from tests.corpus.registry import Registry

CASES = Registry()
sound, faulty, pair = CASES.sound, CASES.faulty, CASES.pair


def sine(factor):
    return pointwise(jnp.sin, lambda x: factor * jnp.cos(x))


def square_root(a):
    unsettled = lambda r: jnp.any(jnp.abs(r * r - a) > 8 * jnp.finfo(a.dtype).eps * a)
    return lax.while_loop(unsettled, lambda r: (r + a / r) / 2, a + 1)


def column_max(share):
    def backward(g, x):
        hit = (x == x.max(0)).astype(g.dtype)
        return g * hit / hit.sum(0) ** share

    return unary(lambda x: x.max(0), backward)


# ---------------------------------------------------------------- scales


@pair(2, 1)
def small_row_of_one_result(factor):
    """Two results, 1e9 apart in size, are stacked in one array."""
    fn = unary(
        lambda x: jnp.stack([1e5 * jnp.sin(x), 1e-4 * x * x]),
        lambda g, x: 1e5 * g[0] * jnp.cos(x) + 1e-4 * factor * g[1] * x,
    )
    return fn, (normal(1, 6),)


@pair(0.0, 0.7, culprit=None)
def value_beside_a_mask(offset):
    """Masked results are -1e9, and the fwd rule may shift the others."""
    masked = lambda x: jnp.where(np.tri(6, dtype=bool), jnp.sin(x), -1e9)
    fn = rule_with(
        masked, lambda x: (masked(x) + offset, x), lambda x, g: (jnp.tril(g) * jnp.cos(x),)
    )
    return fn, (normal(1, 6, 6),)


@pair(1, 1.01)
def extreme_magnitudes(factor):
    """Inputs from 1e-30 to 1e30."""
    fn = pointwise(jnp.cbrt, lambda x: factor / (3 * jnp.cbrt(x) ** 2))
    return fn, (np.float32([1e-30, -1e-12, 1, 1e15, -1e30]),)


@sound()
def peaked_softmax():
    """Most probabilities are below 1e-10."""
    fn = unary(jax.nn.softmax, lambda g, x: softmax_bwd(g, jax.nn.softmax(x)))
    return fn, (normal(1, 8, 16, scale=15),)


@sound()
def softmax_cancels_in_float64():
    """Some slopes are below 1e-12, where even the widened formula keeps few digits."""
    fn = unary(jax.nn.softmax, lambda g, x: softmax_bwd(g, jax.nn.softmax(x)))
    return fn, (normal(1, 8, 16, scale=40),)


@sound()
def gelu_far_into_its_tails():
    """JAX's own gradient, whose 1 + tanh cancels."""
    return jax.nn.gelu, (normal(1, 200, scale=8),)


@sound()
def confident_log_softmax():
    """JAX's own gradient, where some results are within 1e-14 of 0."""
    return jax.nn.log_softmax, (normal(1, 30, 2, scale=15),)


@pair(1, 0)
def log_softmax_with_masks(weight):
    """Results are -inf where the logits are."""
    x = np.where(np.tri(4, 6, 1, dtype=bool), normal(1, 4, 6), np.float32(-np.inf))
    return unary(jax.nn.log_softmax, lambda g, x: g - weight * jax.nn.softmax(x) * row_sum(g)), (x,)


# ---------------------------------------------------------------- mixed precision


@pair(1, 1.01)
def mask_held_in_bfloat16(factor):
    """Only zeros and ones are ever in bfloat16, so the function has float32's accuracy."""
    return lambda x, keep: sine(factor)(x) * keep.astype(BF16), (normal(1, 9), np.arange(9) > 2)


@pair(1, 1.01)
def weights_stored_in_bfloat16(factor):
    """They are transposed, and widened before any arithmetic."""
    w = normal(2, 4, 9, dtype=BF16)
    return lambda x: sine(factor)(x) @ jnp.transpose(w).astype(F32), (normal(1, 9),)


@pair(1, 1.01)
def unused_bfloat16_statistic(factor):
    """A bfloat16 value is computed and dropped."""
    return lambda x: (sine(factor)(x), x.astype(BF16).sum())[0], (normal(1, 9),)


@pair(1, 1 + 1e-7, x64=True)
def float32_table_in_float64(factor):
    """A float32 table is indexed in a float64 function."""
    table = normal(2, 5)
    fn = lambda x, ids: sine(factor)(x) * jnp.take(table, ids)
    return fn, (normal(1, 9, dtype=np.float64), integers(3, 5, 9))


@pair(0.5, 0.9)
def long_bfloat16_scan(decay):
    """A leaky sum over 500 steps, with the adjoint run backwards in bfloat16."""

    def leak(rate, xs, reverse=False):
        return lax.scan(lambda h, x: (rate * h + x,) * 2, 0 * xs[0], xs, reverse=reverse)[1]

    fn = unary(partial(leak, 0.5), lambda g, x: leak(decay, g, reverse=True))
    return fn, (normal(1, 500, 4, dtype=BF16),)


# ---------------------------------------------------------------- bit tricks


@pair(1, 0)
def sign_bit_cleared(factor):
    """abs by a bit mask, whose derivative autodiff takes to be 0."""

    def forward(x):
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32) & 0x7FFFFFFF, F32)

    return pointwise(forward, lambda x: factor * jnp.sign(x)), (normal(1, 8),)


@sound()
def mantissa():
    """JAX's own frexp has a custom rule over bit tricks."""
    return lambda x: jnp.frexp(x)[0], (normal(1, 8),)


@sound()
def scaled_by_powers_of_two():
    """JAX's own ldexp is built on frexp."""
    return jnp.ldexp, (normal(1, 8), integers(2, 5, 8))


# ---------------------------------------------------------------- opaque forwards


@faulty(1)
def opaque_penalty_forgotten():
    """The penalty is below the rounding of the loss, and its gradient is left out."""
    loss = on_host(lambda xp, r, w: xp.sum(r * r) + 1e-8 * xp.sum(w * w))
    return rule(loss, lambda g, r, w: (2 * g * r, 0 * w)), (normal(1, 20), normal(2, 3))


@sound()
def opaque_unused_argument():
    """The callback ignores its second argument."""
    fn = rule(on_host(lambda xp, x, w: xp.sin(x)), lambda g, x, w: (g * jnp.cos(x), 0 * w))
    return fn, (normal(1, 8), normal(2, 3))


@pair(1, 1.02)
def opaque_tiny_inputs(factor):
    """Inputs near 1e-12."""
    fn = pointwise(on_host(lambda xp, x: xp.sqrt(x)), lambda x: factor * 0.5 * lax.rsqrt(x))
    return fn, (uniform(1, 1e-12, 9e-12, 40),)


@pair(1, 1.05)
def opaque_large_angles(factor):
    """The function varies on a scale 1,000 times below its inputs."""
    fn = pointwise(on_host(lambda xp, x: xp.sin(x)), lambda x: factor * jnp.cos(x))
    return fn, (uniform(1, 800, 1600, 12),)


@pair(1, 0)
def opaque_periodic(factor):
    """Every coarse power-of-two step is a whole number of periods."""
    wave = on_host(lambda xp, x: xp.sin(2 * np.pi * (x % 1)))
    fn = pointwise(wave, lambda x: factor * 2 * np.pi * jnp.cos(2 * np.pi * (x % 1)))
    return fn, (uniform(1, 64, 120, 6),)


@pair(1, 2)
def opaque_float16(factor):
    """A float16 callback."""
    forward = upcast(on_host(lambda xp, x: xp.tanh(x)))
    fn = unary(forward, upcast(lambda g, x: factor * g / jnp.cosh(x) ** 2))
    return fn, (normal(1, 16, dtype=np.float16),)


@pair(1, 2)
def opaque_bfloat16(factor):
    """A bfloat16 callback."""
    fn = unary(upcast(on_host(lambda xp, x: x * x)), upcast(lambda g, x: factor * 2 * g * x))
    return fn, (normal(1, 16, dtype=BF16),)


@sound()
def opaque_cancellation():
    """The callback adds and removes 1,000, so its results are coarser than they look."""
    fn = pointwise(on_host(lambda xp, x: (xp.sin(x) + 1000) - 1000), jnp.cos)
    return fn, (uniform(1, 0.5, 1.2, 12),)


@pair(1, 1.1)
def opaque_with_masks(factor):
    """logsumexp in a callback, with -inf among its inputs."""
    x = np.where(np.tri(4, 6, 1, dtype=bool), normal(1, 4, 6), np.float32(-np.inf))
    forward = on_host(lambda xp, x: xp.log(xp.exp(x).sum(-1)))
    return unary(forward, lambda g, x: factor * g[:, None] * jax.nn.softmax(x)), (x,)


@pair(0, 1)
def opaque_backward_in_bfloat16(leak):
    """The backward pass is a callback, and may pass cotangents below ReLU's kink."""
    backward = upcast(on_host(lambda xp, g, x: g * xp.where(x > 1, 1.0, leak)))
    x = np.array([0.9921875, 0.99609375, 2, 3], BF16)
    return unary(lambda x: jnp.maximum(x, 1), backward), (x,)


# ---------------------------------------------------------------- loops


@pair(np.inf, 1e3)
def clipped_after_a_loop(limit):
    """The loop is in the forward pass only, so it excuses no clipping of the cotangent."""
    fn = unary(square_root, lambda g, a: jnp.clip(g, -limit, limit) * 0.5 * lax.rsqrt(a))
    return fn, (uniform(1, 0.5, 9, 6),)


@pair(1, 1 + 1e-7, x64=True)
def float64_loop(factor):
    """The loop converges to float64's accuracy."""
    fn = pointwise(square_root, lambda a: factor * 0.5 * lax.rsqrt(a))
    return fn, (uniform(1, 0.5, 9, 6, dtype=np.float64),)


@pair(1, 1.05)
def one_element_of_a_large_loop(factor):
    """One of 2,000 slopes may be off."""
    fn = pointwise(square_root, lambda a: (0.5 * lax.rsqrt(a)).at[777].mul(factor))
    return fn, (uniform(1, 1, 4, 2000),)


@pair(1, 1.02)
def root_by_bisection(factor):
    """custom_root around 30 halvings, of which autodiff sees only comparisons."""

    def halve(f, start):
        def step(i, low):
            middle = low + 4 * 0.5 ** (i + 1)
            return jnp.where(f(middle) < 0, middle, low)

        return lax.fori_loop(0, 30, step, start)

    def root(a):
        solve = lambda g, y: factor * y / g(jnp.ones_like(y))
        return lax.custom_root(lambda r: r**3 + r - a, jnp.zeros_like(a), halve, solve)

    return root, (uniform(1, 1, 9, 5),)


@sound()
def conjugate_gradients():
    """JAX's own solver at its default tolerance."""
    s = normal(1, 12, 12, scale=0.2)
    a = s @ s.T + np.eye(12, dtype=np.float32)
    return lambda b: jax.scipy.sparse.linalg.cg(lambda x: a @ x, b)[0], (normal(2, 12),)


# ---------------------------------------------------------------- kinks


@pair(1, 0)
def far_apart_ties_after_relu(share):
    """The tied entries are 200 apart, among ReLU's own kinks at 0."""
    x = np.tile(uniform(1, 1, 2, 200) * (np.arange(200) % 2).astype(np.float32), (2, 1))
    x[1, ::2] = -1
    return lambda x: column_max(share)(jax.nn.relu(x)), (x,)


@pair(1, 0, culprit=None)
def ties_between_scaled_arguments(share):
    """max(a, 2 b) with 100 ties, none of them between equal inputs."""
    b = normal(1, 100)
    return lambda a, b: column_max(share)(jnp.stack([a, 2 * b])), (2 * b, b)


@pair(0.6, 0.9)
def complex_modulus_at_zero(part):
    """The subgradients at 0 are the unit disc."""

    def backward(g, z):
        return g * jnp.where(z == 0, part * (1 + 1j), jnp.conj(jnp.sign(z)))

    return unary(jnp.abs, backward), (np.complex64([0, 1 + 2j, -3j]),)


@pair(1, 0)
def identity_made_of_kinks(slope):
    """relu(x) - relu(-x) is x, so only 1 is right at 0."""
    fn = pointwise(
        lambda x: jnp.where(x > 0, x, 0) + jnp.where(x < 0, x, 0),
        lambda x: jnp.where(x == 0, slope, 1),
    )
    return fn, (np.float32([-1, 0, 2]),)


@pair(1, 0)
def special_case_beside_large_slopes(slope):
    """Autodiff is wrong at the guarded 0, where the slope is a billionth of the largest."""
    fn = pointwise(
        lambda x: jnp.where(x == 0, 0, jnp.expm1(x)), lambda x: jnp.where(x == 0, slope, jnp.exp(x))
    )
    return fn, (np.float32([0, 1, 21]),)


@pair(1, 1.01)
def nan_reference_in_every_element(factor):
    """The branch that is not taken makes autodiff NaN in all 2,000 elements."""
    fn = pointwise(
        lambda x: jnp.where(x < 0, x * x, jnp.sqrt(x)), lambda x: (2 * x).at[5].mul(factor)
    )
    return fn, (uniform(1, -2, -1, 2000),)


# ---------------------------------------------------------------- what authors write


@pair(-1, 1)
def convolution(step):
    """The backward pass must flip the kernel."""
    same = partial(jnp.convolve, mode="same")
    taps = np.float32([0.25, 0.5, 0.251])
    return unary(lambda x: same(x, taps), lambda g, x: same(g, taps[::step])), (normal(1, 50),)


@pair(1, 0)
def symbolic_zeros(weight):
    """The path for an unused second result may drop the first one's cotangent."""
    fn = jax.custom_vjp(lambda x: (jnp.sin(x), jnp.cos(x)))

    def bwd(x, gs):
        if isinstance(gs[1], jax.custom_derivatives.SymbolicZero):
            return (weight * gs[0] * jnp.cos(x),)
        if isinstance(gs[0], jax.custom_derivatives.SymbolicZero):
            return (-gs[1] * jnp.sin(x),)
        return (gs[0] * jnp.cos(x) - gs[1] * jnp.sin(x),)

    fn.defvjp(lambda x: (fn(x.value), x.value), bwd, symbolic_zeros=True)
    return fn, (normal(1, 5),)


@pair(1, 2)
def symbolic_zero_tangent(factor):
    """The path for a constant second argument may be wrong."""
    fn = jax.custom_jvp(lambda a, b: a * b)

    def jvp(primals, tangents):
        (a, b), (da, db) = primals, tangents
        if isinstance(db, jax.custom_derivatives.SymbolicZero):
            return a * b, factor * da * b
        if isinstance(da, jax.custom_derivatives.SymbolicZero):
            return a * b, a * db
        return a * b, da * b + a * db

    fn.defjvp(jvp, symbolic_zeros=True)
    return fn, (normal(1, 5), normal(2, 5))


@pair(1, 1.001)
def inside_shard_map(factor):
    """A rule under shard_map."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
    spec = jax.P("i")
    return jax.shard_map(sine(factor), mesh=mesh, in_specs=spec, out_specs=spec), (normal(1, 8),)


@pair(1, 1.001)
def inside_map_and_remat(factor):
    """A rule under lax.map in batches, with a remainder."""
    return lambda x: lax.map(jax.checkpoint(sine(factor)), x, batch_size=2), (normal(1, 5, 3),)


@pair(1, 1.001, culprit=1)
def python_scalar(factor):
    """A weakly typed scale beside an array."""
    fn = rule(lambda x, s: x * s, lambda g, x, s: (g * s, factor * jnp.sum(g * x)))
    return fn, (normal(1, 8), 0.1)


@sound()
def equinox_dropout():
    """The key is typed, and the module stops the gradient of its rate."""
    layer = equinox.nn.Dropout(0.25)
    return lambda x, key: layer(x, key=key), (normal(1, 16), jax.random.key(1))


@sound()
def gamma_samples():
    """JAX's own rejection sampler is scaled by a differentiable rate."""
    return lambda rate, key: jax.random.gamma(key, 2.0, (4,)) / rate, (
        uniform(1, 1, 2, 4),
        jax.random.key(0),
    )
