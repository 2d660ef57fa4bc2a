import inspect
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad
from refgrad.certifier import certify_case
from refgrad.core import REALS, Array, Axis, IntArray, Shaped, case, op, rule, with_jvp


@op(cases=[])
def plain_scale(x: Array, factor: Array = 2.0, bias: Array | None = None) -> Array:
    return x * factor if bias is None else x * factor + bias


@rule(plain_scale)
def scale(g, x, factor):
    return g * factor, g * x, g


@op(cases=[])
def plain_total(x: Array, axis: Axis = None) -> Array:
    return jnp.sum(x, axis, keepdims=True)


@rule(plain_total)
def total(g, x: Shaped):
    return jnp.broadcast_to(g, x.shape)


@op(cases=[])
def plain_pick(arrays: Sequence[Array], index: IntArray) -> tuple[Array, Array]:
    return jnp.stack(arrays)[index], jnp.asarray(index) + 1


@rule(plain_pick, forward=lambda arrays, index: (plain_pick(arrays, index), index))
def pick(g, arrays: Sequence[Shaped], saved):
    return [jnp.where(saved == i, g[0], 0) for i in range(len(arrays))]


X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_the_signature_is_kept():
    assert inspect.signature(scale) == inspect.signature(plain_scale.forward)


def test_broadcast_cotangents_are_summed():
    _, pull = jax.vjp(scale, X, jnp.ones((2, 1)), jnp.ones(3))
    dx, dfactor, dbias = pull(X)
    np.testing.assert_array_equal(dx, X)
    np.testing.assert_array_equal(dfactor, [[5], [50]])
    np.testing.assert_array_equal(dbias, [3, 5, 7])


def test_half_types_accumulate_in_float32():
    x = jnp.ones(1000, jnp.bfloat16)
    y, pull = jax.vjp(scale, x, x[0])
    assert y.dtype == pull(x)[1].dtype == jnp.bfloat16
    assert pull(x)[1] == 1000


@pytest.mark.parametrize("x", [1.0, 1, X, X.astype(np.int32), X.astype(np.float16)])
@pytest.mark.parametrize("factor", [2, 2.0, 2j, np.float32(2), jnp.bfloat16(2)])
def test_promotion_is_jaxs(x, factor):
    assert jax.typeof(scale(x, factor)) == jax.typeof(jnp.multiply(x, factor))


def test_a_real_operand_gets_a_real_cotangent():
    assert jax.grad(lambda x: scale(x, 2 + 3j).imag)(1.0) == 3


def test_only_what_the_rule_names_is_saved():
    _, pull = jax.vjp(total, jnp.ones(1000))
    assert sum(x.size for x in jax.tree.leaves(pull)) == 0


def test_misused_decorators_say_so():
    with pytest.raises(TypeError, match="needs its cases"):
        op(jnp.sin)
    with pytest.raises(TypeError, match="decorated with @op"):
        rule(jnp.sin)
    with pytest.raises(TypeError, match="asks for 'y'"):
        rule(plain_total)(lambda g, y: g)(X)


def test_options_may_be_lists():
    assert total(X, [0, 1]) == total(X, axis=np.array([0, 1])) == 15


def test_errors_name_the_op():
    with pytest.raises(ValueError, match=r"plain_total: axis 2 is out of bounds"):
        total(X, 2)
    with pytest.raises(TypeError, match="axis is a static option"):
        jax.jit(total)(X, 0)


def test_sequences_indices_and_a_tuned_forward():
    gradient = jax.vmap(jax.grad(lambda xs, i: pick(xs, i)[0]), (None, 0))
    np.testing.assert_array_equal(gradient([1.0, 2.0], jnp.array([1, 0])), [[0, 1], [1, 0]])


def test_forward_mode_and_second_order():
    np.testing.assert_array_equal(jax.jacfwd(with_jvp(scale))(X[0], 3.0), 3 * np.eye(3))
    assert jax.jit(jax.jacfwd(lambda x, i: with_jvp(pick)([x, 2 * x], i)[0]))(1.0, 1) == 2
    assert jax.jvp(with_jvp(scale), (2.0, 3.0), (1.0, 1.0)) == (6, 5)
    assert jax.hessian(lambda x: scale(x, x))(1.0) == 2
    assert jax.grad(jax.grad(jax.checkpoint(lambda x: scale(x, x))))(1.0) == 2


def test_a_tuned_forward_may_leave_the_batch_on_another_axis():
    @op(cases=[])
    def running(x):
        return jax.lax.scan(lambda total, item: (total + item,) * 2, 0.0, x)[1]

    tuned = rule(running, forward=lambda x: (jnp.cumsum(x), None))(
        lambda g: jnp.cumsum(g[::-1])[::-1]
    )
    square = np.arange(9, dtype=np.float32).reshape(3, 3)
    np.testing.assert_array_equal(jax.vjp(jax.vmap(tuned), square)[0], square.cumsum(1))


def test_a_rule_may_tell_an_unused_result_from_a_zero_cotangent():
    @op(cases=[])
    def plain_pair(x):
        return x**2, x**3

    @rule(plain_pair, symbolic_zeros=True)
    def pair(g, x):
        unused.append([part is None for part in g])
        return sum(part * slope for part, slope in zip(g, (2 * x, 3 * x**2)) if part is not None)

    unused = []
    square = lambda x: pair(x)[0]
    assert jax.grad(square)(3.0) == jax.grad(jax.jit(square))(3.0) == 6
    np.testing.assert_array_equal(jax.vmap(jax.grad(square))(np.float16([1, 2])), [2, 4])
    assert jax.hessian(square)(3.0) == jax.grad(jax.grad(square))(3.0) == 2
    assert unused and all(flags == [False, True] for flags in unused)
    assert jax.grad(lambda x: square(x) + 0 * pair(x)[1] + sum(pair(x)))(1.0) == 7
    assert [False, False] in unused
    assert jax.jvp(with_jvp(pair), (2.0,), (1.0,))[1] == (4, 12)


def test_a_kernel_may_save_nothing_in_inference():
    @op(cases=[])
    def plain_sine(x):
        return jnp.sin(x)

    def kernel(x, differentiated):
        return jnp.sin(x), jnp.cos(x) if differentiated else None

    sine = rule(plain_sine, forward=kernel)(lambda g, saved: g * saved)
    assert " cos " not in str(jax.make_jaxpr(sine)(0.0))
    assert jax.grad(sine)(0.0) == jax.grad(jax.jit(sine))(0.0) == 1


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert jax.jit(jax.grad(lambda x: scale(x, x)))(np.float16(3)) == 6


def test_a_type_alias_keeps_its_role():
    type Operand = jax.Array

    @op(cases=[])
    def scaled(x: Operand, factor: int):
        return factor * x

    wrong_on_purpose = rule(scaled)(lambda g, factor: -factor * g)
    assert jax.grad(wrong_on_purpose)(1.0, 3) == -3


def test_forward_mode_leaves_a_fixed_argument_out():
    """The slope by the exponent is NaN at a negative base."""
    assert jax.jit(jax.jacfwd(with_jvp(refgrad.power)))(-2.0, 2.0) == -4


def test_a_kernel_serves_inference_and_is_certified_against_the_forward():
    @op(cases=[case(REALS("n"))])
    def plain_double(x: Array) -> Array:
        return 2 * x

    triple = rule(plain_double, forward=lambda x: (3 * x, None))(lambda g: 3 * g)
    assert triple(1.0) == 3 and triple.rule.specification(1.0) == 2
    assert refgrad.certify(triple, (1.0,)).findings[0].check == "value"
    assert certify_case(triple.rule, plain_double.cases[0], "float32").verdict == "refuted"


def test_a_narrow_numpy_option_does_not_overflow():
    assert refgrad.diag(jnp.ones((130, 130)), np.int8(100)).shape == (30,)
