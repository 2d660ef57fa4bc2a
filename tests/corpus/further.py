"""More faulty and sound rules, of kinds that `cases` lacks. The labels are model-labelled."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.corpus.cases import (
    BF16,
    in_kernel,
    integers,
    normal,
    on_host,
    pointwise,
    pointwise_jvp,
    row_max,
    row_mean,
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
sound, faulty = CASES.sound, CASES.faulty


def norm_with(at_zero):
    def backward(g, x):
        length = jnp.sqrt(jnp.sum(x * x))
        return g * jnp.where(length > 0, x / jnp.where(length > 0, length, 1), at_zero)

    return unary(lambda x: jnp.sqrt(jnp.sum(x * x)), backward), (np.zeros(3, np.float32),)


def relu_network(dtype, slope_below=0.0):
    relu = pointwise(
        lambda x: jnp.maximum(x, 0), lambda x: jnp.where(x > 0, 1, slope_below).astype(x.dtype)
    )
    weights = [normal(i, 48, 48, scale=0.2, dtype=dtype) for i in (1, 2, 3)]
    return lambda ws, x: relu(relu(x @ ws[0]) @ ws[1]) @ ws[2], (
        weights,
        normal(4, 64, 48, dtype=dtype),
    )


def newton_root(slope):
    def root(a):
        unsettled = lambda r: jnp.any(jnp.abs(r * r - a) > 1e-6 * a)
        return lax.while_loop(unsettled, lambda r: (r + a / r) / 2, a + 1)

    return pointwise(root, slope), (uniform(1, 0.5, 9, 300),)


def host_max(share):
    def backward(g, x):
        return g[:, None] * share((x == x.max(-1, keepdims=True)).astype(g.dtype))

    x = np.float32([[1, 3, 3], [2, 2, 2], [0, 5, 4]])
    return unary(on_host(lambda xp, x: xp.max(x, -1)), backward), (x,)


def rms_kernel(spoil):
    def backward(g, x):
        r = lax.rsqrt(row_mean(x * x))
        return spoil(r * (g - x * r * r * row_mean(g * x)))

    forward = in_kernel(lambda x: x * lax.rsqrt(row_mean(x * x)), 32)
    return unary(forward, backward), (normal(1, 128, 128),)


def abs_max(share):
    def backward(g, x):
        hit = (jnp.abs(x) == jnp.abs(x).max(-1, keepdims=True)).astype(g.dtype)
        return g[:, None] * share(hit) * jnp.sign(x)

    x = np.float32([[1, -3, 3, 0.5], [-2, 2, 1, 2]])
    return unary(lambda x: jnp.abs(x).max(-1), backward), (x,)


def max_of_sums(share):
    """The tied quantities are sums, so no two inputs are equal."""

    def backward(g, a, b):
        weights = g * share((a + b == jnp.max(a + b)).astype(g.dtype))
        return weights, weights

    return rule(lambda a, b: jnp.max(a + b), backward), (
        np.float32([1, 2.5, 0.25]),
        np.float32([3, 1.5, 0.75]),
    )


def scaled_rows(accumulate):
    def backward(g, table, ids):
        return jnp.zeros(table.shape, accumulate).at[ids].add(g.astype(accumulate)).astype(
            BF16
        ), None

    lookup = rule(lambda table, ids: table[ids], backward)
    return lambda t, ids: lookup(t, ids).astype(jnp.float32).sum(0), (
        normal(1, 3, 4, dtype=BF16),
        np.zeros(1000, np.int32),
    )


def mixed_matmul(factor):
    def dot(a, b):
        return jnp.matmul(a.astype(BF16), b.astype(BF16), preferred_element_type=jnp.float32)

    fn = rule(dot, lambda g, a, b: (dot(g, b.T), factor * dot(a.T, g)))
    return fn, (normal(1, 16, 32), normal(2, 32, 8))


def custom_solve(transposed):
    a = normal(1, 4, 4) + 4 * np.eye(4, dtype=np.float32)

    def fn(b):
        return lax.custom_linear_solve(
            lambda x: a @ x,
            b,
            lambda _, b: jnp.linalg.solve(a, b),
            lambda _, b: jnp.linalg.solve(transposed(a), b),
        )

    return fn, (normal(2, 4),)


def sigmoid_slope(x):
    return jax.nn.sigmoid(x) * jax.nn.sigmoid(-x)


def one_pass_norm(variance):
    def backward(g, x):
        r = lax.rsqrt(variance(x))
        y = (x - row_mean(x)) * r
        return r * (g - row_mean(g) - y * row_mean(g * y))

    forward = lambda x: (x - row_mean(x)) * lax.rsqrt(jnp.var(x, -1, keepdims=True))
    return unary(forward, backward), (normal(1, 4, 32) + np.float32(1000),)


@faulty(0)
def norm_outside_its_ball():
    """Each entry is a possible slope at 0, but together they are longer than 1."""
    return norm_with(1.0)


@sound()
def norm_at_zero():
    """0 is inside the unit ball, where autodiff gives NaN."""
    return norm_with(0.0)


@sound()
def norm_on_its_ball():
    """A unit vector is the edge of the ball."""
    return norm_with(3**-0.5)


@sound()
def bf16_relu_network():
    """Rounding puts many pre-activations on the other side of the kink."""
    return relu_network(BF16)


@faulty()
def relu_network_leaks():
    """The slope below zero is 0.001."""
    return relu_network(np.float32, 1e-3)


@sound()
def newton_square_root():
    """A while_loop over 300 elements."""
    return newton_root(lambda a: 0.5 * lax.rsqrt(a))


@faulty(0)
def newton_square_root_off():
    """The same, 0.5% off."""
    return newton_root(lambda a: 0.5025 * lax.rsqrt(a))


@sound()
def opaque_ties_shared():
    """Ties inside a callback."""
    return host_max(lambda hit: hit / row_sum(hit))


@faulty(0)
def opaque_ties_all_rewarded():
    """Every tie inside a callback gets the whole cotangent."""
    return host_max(lambda hit: hit)


@sound()
def opaque_rms_norm():
    """16,384 coupled elements behind a kernel."""
    return rms_kernel(lambda dx: dx)


@faulty(0)
def opaque_one_element():
    """One of them gets no gradient."""
    return rms_kernel(lambda dx: dx.at[77, 5].set(0))


@sound()
def opaque_relu():
    """Some of 4,096 inputs are nearer to the kink than any usable step."""
    fn = pointwise(in_kernel(lambda x: jnp.maximum(x, 0), 32), lambda x: x > 0)
    return fn, (normal(1, 64, 64),)


@sound()
def ties_of_opposite_sign():
    """-3 ties with 3."""
    return abs_max(lambda hit: hit / row_sum(hit))


@faulty(0)
def ties_of_opposite_sign_all_rewarded():
    """Both get the whole cotangent."""
    return abs_max(lambda hit: hit)


@sound()
def tied_sums():
    """An uneven but valid share."""
    return max_of_sums(lambda hit: hit * jnp.float32([0.9, 0.1, 0]))


@faulty()
def tied_sums_shortchanged():
    """The shares add up to 0.8."""
    return max_of_sums(lambda hit: 0.4 * hit)


@sound()
def thousand_way_tie():
    """Too many vertices to sample."""
    return row_max(lambda hit: hit / row_sum(hit)), (np.zeros((3, 1000), np.float32),)


@sound()
def many_ties_first_wins():
    """5,000 rows with ties."""
    first = row_max(lambda hit: hit * (jnp.cumsum(hit, -1) == 1))
    return first, (integers(1, 3, 5000, 4).astype(np.float32),)


@sound()
def ties_of_very_different_sizes():
    """Twenty tied pairs, from 1e-3 to 1e3."""
    first = row_max(lambda hit: hit * (jnp.cumsum(hit, -1) == 1))
    return first, (np.float32(np.logspace(-3, 3, 20)[:, None] * [1, 1, 0.5]),)


@faulty(0)
def one_tie_among_many():
    """One of 5,000 rows rewards both of its ties."""
    x = normal(1, 5000, 4)
    x[1234, :2] = 9
    return row_max(lambda hit: hit), (x,)


@sound()
def wins_only_from_the_middle():
    """With both bounds on x, moving x alone either way changes nothing."""
    fn = rule(lambda x, low, high: jnp.clip(x, low, high), lambda g, *_: (g / 3,) * 3)
    return fn, (np.ones(40, np.float32),) * 3


@faulty(0)
def slope_outside_the_kink():
    """ReLU's slope at 0 is 1.1."""
    fn = pointwise(jax.nn.relu, lambda x: jnp.where(x == 0, 1.1, x > 0))
    return fn, (np.float32([-1, 0, 2]),)


@faulty(0)
def softplus_flat_at_zero():
    """No custom rule: autodiff of the stable formula gives 0 at 0, where the slope is 1/2."""
    fn = lambda x: jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))
    return fn, (np.float32([-1, 0, 2]),)


@sound()
def softplus_at_many_zeros():
    """Without its rule, JAX's softplus would have the fault above."""
    return jax.nn.softplus, (normal(1, 4000) * (np.arange(4000) % 2).astype(np.float32),)


@sound()
def saturated_tanh():
    """Even in float64, 1 - y**2 is 0 here."""
    return pointwise(jnp.tanh, lambda x: 4 * sigmoid_slope(2 * x)), (uniform(1, 20, 35, 8),)


@faulty(0)
def saturated_sigmoid_doubled():
    """Slopes near 1e-20 that are twice too large."""
    return pointwise(jax.nn.sigmoid, lambda x: 2 * sigmoid_slope(x)), (uniform(1, 40, 50, 8),)


@faulty(0)
def saturated_slopes_lost():
    """1 - y**2 keeps no digit of any of these."""
    return pointwise(jnp.tanh, lambda x: 1 - jnp.tanh(x) ** 2), (uniform(1, 9, 12, 8),)


@sound()
def slope_from_the_output():
    """y (1 - y) loses digits only where the slope is negligible."""
    sigmoid = lambda x: 1 / (1 + jnp.exp(-x))
    return pointwise(sigmoid, lambda x: sigmoid(x) * (1 - sigmoid(x))), (normal(1, 500, scale=5),)


@faulty(0)
def square_overflows():
    """x * x overflows in one element, whose slope is tiny but normal."""
    return pointwise(jnp.arcsinh, lambda x: lax.rsqrt(1 + x * x)), (np.float32([1, 3e25]),)


@faulty(0)
def wrong_only_where_small():
    """The wrong slope is a billionth of its neighbour."""
    return pointwise(jnp.log, lambda x: 1 / jnp.minimum(x, 0.9)), (np.float32([1e-9, 1]),)


@faulty(0)
def stable_formula_wrong():
    """1% off, which is less than plain autodiff's own error."""
    slope = lambda x: -0.505 / (jnp.sqrt(x + 1) * jnp.sqrt(x) * (jnp.sqrt(x + 1) + jnp.sqrt(x)))
    return pointwise(lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x), slope), (uniform(1, 1e5, 1e6, 8),)


@faulty(0)
def bf16_scatter_stalls():
    """1,000 hits on one row are added in bfloat16, as plain autodiff also does."""
    return scaled_rows(BF16)


@sound()
def bf16_scatter_in_float32():
    """The same, added in float32."""
    return scaled_rows(jnp.float32)


@sound()
def mixed_precision_matmul():
    """float32 outside, bfloat16 inside."""
    return mixed_matmul(1.0)


@faulty(1)
def mixed_precision_matmul_off():
    """The same, 15% off."""
    return mixed_matmul(1.15)


@faulty(0)
def residual_in_bfloat16():
    """A float32 function saves a rounded residual."""
    fn = rule_with(
        lambda x: jnp.exp(x), lambda x: (jnp.exp(x), jnp.exp(x).astype(BF16)), lambda y, g: (g * y,)
    )
    return fn, (normal(1, 64),)


@faulty(0)
def cotangent_in_wrong_dtype():
    """A float32 cotangent for a bfloat16 argument."""
    return unary(jnp.sin, lambda g, x: g * jnp.cos(x.astype(jnp.float32))), (
        normal(1, 8, dtype=BF16),
    )


@faulty(1)
def cotangent_in_wrong_shape():
    """The bias cotangent is not summed at all."""
    return rule(lambda x, b: jnp.add(x, b), lambda g, x, b: (g, g)), (normal(1, 4, 3), normal(2, 3))


@faulty(0)
def small_cotangents_dropped():
    """A sparsity trick ignores cotangents under 1e-7."""
    return unary(jnp.sin, lambda g, x: jnp.where(jnp.abs(g) < 1e-7, 0, g) * jnp.cos(x)), (
        normal(1, 8),
    )


@faulty(0)
def cotangent_through_float16():
    """The cotangent of a bfloat16 function overflows on its way."""
    fn = unary(jnp.sin, lambda g, x: g.astype(jnp.float16).astype(BF16) * jnp.cos(x))
    return fn, (normal(1, 8, dtype=BF16),)


@faulty(0)
def divides_by_the_cotangent():
    """The cotangent is normalised and restored, which is NaN for a zero one."""
    fn = unary(jnp.sin, lambda g, x: g / jnp.abs(g).max() * jnp.cos(x) * jnp.abs(g).max())
    return fn, (normal(1, 8),)


@faulty(0)
def stray_stop_gradient():
    """The mean is stopped by mistake."""
    return lambda x: (x - lax.stop_gradient(x.mean())) ** 2, (normal(1, 6),)


@sound()
def harmless_stop_gradient():
    """The shift cancels."""
    shifted = lambda x: jnp.exp(x - lax.stop_gradient(x.max()))
    return lambda x: shifted(x) / shifted(x).sum(), (np.float32([1, 4, 4, -2]),)


@faulty(0)
def inside_checkpoint_and_vmap():
    """A wrong custom_jvp, three transformations deep."""
    cell = pointwise_jvp(jnp.sin, lambda x: jnp.cos(1.001 * x))
    return jax.jit(jax.vmap(jax.checkpoint(lambda x: cell(x).sum()))), (normal(1, 3, 5),)


@faulty(0)
def transpose_solve_not_transposed():
    """custom_linear_solve is given the forward solver for its transpose."""
    return custom_solve(lambda a: a)


@sound()
def transpose_solve():
    """custom_linear_solve, used as meant."""
    return custom_solve(np.transpose)


@faulty(0)
def dropout_with_another_key():
    """The backward pass draws a different mask."""
    drop = lambda x, key: x * jax.random.bernoulli(key, 0.5, x.shape)
    fn = rule(drop, lambda g, x, key: (drop(g, jax.random.fold_in(key, 1)), None))
    return fn, (normal(1, 32), jax.random.key(0))


@sound()
def python_control_flow():
    """It cannot be compiled, but jax.grad takes it."""
    return lambda x: jnp.sin(x) if x.sum() > 0 else x, (uniform(1, 0.5, 2, 5),)


@faulty(0)
def numpy_backward():
    """A backward rule in NumPy, which only runs eagerly, has the wrong sign."""
    return unary(jnp.cos, lambda g, x: np.asarray(g) * np.sin(np.asarray(x))), (normal(1, 5),)


@sound()
def numpy_backward_right():
    """The same, with the right sign."""
    return unary(jnp.sin, lambda g, x: np.asarray(g) * np.cos(np.asarray(x))), (normal(1, 5),)


@sound()
def gradient_is_zero():
    """The true gradient vanishes, and the rule returns rounding noise."""
    softmax = unary(jax.nn.softmax, lambda g, x: softmax_bwd(g, jax.nn.softmax(x)))
    return lambda x: softmax(x).sum(-1), (normal(1, 4, 9),)


@sound()
def offset_inside():
    """Adding 1,000 rounds away three digits that no conditioning explains."""
    return pointwise(lambda x: jnp.sin(x + 1000), lambda x: jnp.cos(x + 1000)), (normal(1, 50),)


@faulty(0)
def one_pass_variance():
    """The rule's variance cancels at a mean of 1,000."""
    return one_pass_norm(lambda x: row_mean(x * x) - row_mean(x) ** 2)


@sound()
def two_pass_variance():
    """The same, done well."""
    return one_pass_norm(lambda x: jnp.var(x, -1, keepdims=True))


@faulty(0)
def tiny_second_output():
    """The rule is wrong only for a result that is 1e-12 of the other."""
    fn = unary(
        lambda x: (jnp.sin(x), 1e-12 * x * x), lambda g, x: g[0] * jnp.cos(x) + 1e-12 * g[1] * x
    )
    return fn, (normal(1, 6),)


@sound()
def infinite_slope():
    """The square root at 0."""
    return pointwise(jnp.sqrt, lambda x: 0.5 / jnp.sqrt(x)), (np.float32([0, 1, 4]),)


@sound()
def steps_at_integers():
    """floor jumps exactly here, and has slope 0 on both sides."""
    return jnp.floor, (np.float32([-1, 0, 2, 2.5]),)


@sound(x64=True)
def float64_cancellation():
    """In float64 the oracle rounds as much as the rule."""
    slope = lambda x: (x * jnp.cos(x) - jnp.sin(x)) / (x * x)
    return pointwise(lambda x: jnp.sin(x) / x, slope), (uniform(1, 0.01, 2, 200, dtype=np.float64),)


@faulty(0, x64=True)
def float64_rule_in_float32():
    """A float64 rule rounds its slope to float32."""
    fn = pointwise(jnp.sin, lambda x: jnp.cos(x).astype(jnp.float32))
    return fn, (normal(1, 9, dtype=np.float64),)


@sound()
def sorted_with_ties():
    """Groups of ten equal entries."""
    return jnp.sort, (integers(1, 4, 40).astype(np.float32),)


@sound()
def bf16_sine_of_large_angles():
    """One ulp of the input is a quarter of a radian."""
    fn = unary(upcast(jnp.sin), upcast(lambda g, x: g * jnp.cos(x)))
    return fn, (normal(1, 32, scale=50, dtype=BF16),)


@faulty(0)
def bf16_sine_of_large_angles_off():
    """The same, with a wrong phase."""
    fn = unary(upcast(jnp.sin), upcast(lambda g, x: g * jnp.cos(x + 0.3)))
    return fn, (normal(1, 32, scale=50, dtype=BF16),)
