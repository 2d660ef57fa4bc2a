"""Each rule in a function is judged at its own site, and blamed only if its fault matters."""

from functools import partial

import equinox as eqx
import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refgrad
from tests.corpus.cases import normal, on_host, pointwise, unary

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


def test_a_rule_that_is_right_where_autodiff_is_nan():
    @jax.custom_jvp
    def safe_sqrt(x):
        return jnp.sqrt(x)

    safe_sqrt.defjvps(lambda dx, y, x: jnp.where(x > 0, dx / (2 * jnp.where(x > 0, y, 1)), 0))

    def distances(x):
        return safe_sqrt(jnp.sum((x[:, None] - x) ** 2, -1))

    refgrad.assert_certified(distances, (normal(0, 3, 2),))


def test_a_masked_nan_hides_no_fault():
    data, real = f32([1, 2, np.nan]), np.arange(3) < 2

    def loss(x, factor):
        rows = jnp.where(real, scaled_slope(x + data, factor), 0)
        return jnp.sum(jnp.sin(x + 1e-6 * rows))

    assert refgrad.certify(partial(loss, factor=1.5), (normal(0, 3),)).origin.name == "scaled_slope"
    refgrad.assert_certified(partial(loss, factor=1.0), (normal(0, 3),))


def test_a_fault_whose_harm_is_hidden_is_inconclusive():
    hidden = pointwise(on_host(lambda xp, x: xp.sin(x)), jnp.cos)

    def loss(x):
        return scaled_slope(jnp.exp(scaled_slope(hidden(x), 1 / 8)), 8.0)

    args = (normal(0, 4) / 2,)
    certificate = refgrad.certify(loss, args)
    assert certificate.verdict == "inconclusive" and certificate.origin.name == "scaled_slope"
    assert refgrad.certify(loss, args, reference=lambda x: jnp.exp(jnp.sin(x)))


def test_a_sum_does_not_vouch_for_the_rule_inside_it():
    flipped = unary(jnp.sin, lambda g, x: g[::-1] * jnp.cos(x))
    certificate = refgrad.assert_certified(lambda x: flipped(x).sum(), (normal(0, 4),))
    assert certificate.rules[0].endswith("(0 of 1 call)")


@pytest.mark.parametrize("size", [3, 2**17])
def test_two_rules_are_both_named(size):
    def loss(a, b):
        return jnp.sum(jnp.sin(scaled_slope(a, 1.5)) + jnp.sin(pointwise(jnp.sin, jnp.sin)(b)))

    findings = refgrad.certify(loss, (normal(0, size), normal(1, size))).findings
    assert [f.name for f in findings] == ["a", "b"] and not findings[1].upstream
    assert findings[0].origin.name == "scaled_slope" != findings[1].origin.name


@jax.custom_vjp
def times(x, factor):
    return x * factor


times.defvjp(lambda x, factor: (x * factor, factor), lambda factor, g: (g * factor, None))


@jax.custom_vjp
def logged(ref, x):
    return x


logged.defvjp(lambda ref, x: (x, ref), lambda ref, g: (jax.ref.set(ref, ..., g), g))

SOUND = {
    "a weak scalar": lambda x: times(x.astype(jnp.bfloat16), 0.5),
    "an empty array": lambda x: x + times(x[:0], 2.0).sum(),
    "an empty loop": lambda x: lax.scan(lambda h, _: (times(h, 2.0), None), x, length=0)[0],
    "a rule that writes a ref": lambda x: logged(jax.new_ref(jnp.zeros(3)), x),
    "a root": lambda y: lax.custom_root(
        lambda x: x**3 - jnp.exp(y), y, lambda *_: jnp.exp(y / 3), lambda g, v: v / g(jnp.ones(3))
    ),
    "a checkpointed loop": lambda x: eqx.internal.scan(
        lambda h, _: (jnp.sin(h) + x, None), x, None, length=4, kind="checkpointed"
    )[0],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_site_raises_no_alarm(name):
    refgrad.assert_certified(lambda x: jnp.sin(SOUND[name](x)), (normal(0, 3),))
