"""Each rule in a function is judged at its own site, and blamed only if its fault matters."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refgrad
from tests.corpus.cases import normal

f32 = np.float32


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def scaled_slope(x, factor):
    return x


scaled_slope.defvjp(lambda x, _: (x, None), lambda factor, _, g: (g * factor,))


@pytest.mark.parametrize(("dtype", "weight"), [("bfloat16", 1e-3), ("float32", 1e-6)])
def test_a_fault_that_the_whole_would_drown(dtype, weight):
    def loss(x, factor):
        return jnp.sum(jnp.sin(x + weight * jnp.tanh(scaled_slope(x, factor))))

    x = normal(0, 16, dtype=jnp.dtype(dtype))
    assert refgrad.certify(partial(loss, factor=1.02), (x,)).origin.name == "scaled_slope"
    assert refgrad.assert_certified(partial(loss, factor=1.0), (x,)).rules == ("scaled_slope",)


def test_a_certificate_counts_the_calls_that_it_covered():
    def loss(x, turns):
        x = refgrad.exp(jax.nn.relu(refgrad.exp(x)))
        return lax.scan(lambda h, _: (refgrad.sin(h + x), None), x, length=turns)[0]

    x = normal(0, 3) / 4
    assert refgrad.certify(loss, (x, 5)).rules == ("exp (2 calls)", "sin (5 calls)")
    assert "sin (64 of 100 calls)" in str(refgrad.certify(loss, (x, 100)))


def test_an_iteration_that_was_left_out_is_tried_to_explain_a_fault():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, x), lambda x, g: (jnp.where(x > 9, 1, 2) * g,))

    def loss(xs):
        return jnp.sum(jnp.sin(lax.map(double, xs)))

    assert refgrad.certify(loss, (f32(np.arange(500) == 3) * 10,)).origin.iteration == (3,)


def test_rules_that_undo_each_other():
    def loss(x):
        return jnp.sum(jnp.sin(scaled_slope(jnp.exp(scaled_slope(x, 1 / 8)), 8.0)))

    assert refgrad.assert_certified(loss, (normal(0, 4),)).rules == ("scaled_slope (0 of 2 calls)",)


def test_a_rule_whose_input_is_always_symmetric():
    @jax.custom_vjp
    def square(a):
        return a @ a

    square.defvjp(lambda a: (a @ a, a), lambda a, g: (g.T @ a + a @ g.T,))
    assert not refgrad.certify(square, (np.eye(3, dtype=f32),))
    assert refgrad.certify(lambda x: jnp.sin(square(x @ x.T)), (normal(0, 3, 3) / 2,))


def test_a_rule_that_a_surrogate_asks_for():
    def reversed_(x):
        return jnp.sin(scaled_slope(x, -1.0))

    assert refgrad.certify(reversed_, (normal(0, 4),), surrogate=lambda x: -jnp.sin(x))


def test_only_what_the_function_uses_is_judged():
    @jax.custom_vjp
    def weigh(x, mask):
        return x * mask, jnp.sum(x)

    weigh.defvjp(lambda x, mask: (weigh(x, mask), mask), lambda mask, g: (g[0] * mask, None))
    x, mask = normal(0, 4), f32([1, 0, 1, 1])
    found = refgrad.certify(lambda x: jnp.sin(weigh(x, mask)[0]), (x,))
    assert found and found.rules == ("weigh",)
    assert refgrad.certify(lambda x: jnp.sin(weigh(x, x)[0]), (x,)).origin.argument == "mask"


def test_a_second_point_is_judged_at_its_own_values():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, x), lambda x, g: (jnp.where(x > 9, 1, 2) * g,))
    certifier = refgrad.Certifier(lambda x: jnp.sin(double(x + 1)), (f32([1, 2]),))
    assert certifier((f32([1, 2]),))
    assert certifier((f32([1, 20]),)).origin.name == "double"
