"""The options of `certify`, the arguments that it takes, and wrong use."""

import subprocess
import sys
import tracemalloc

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import refgrad
from refgrad import Certifier, assert_certified, certify
from refgrad.certifier import certify_case
from tests.corpus.cases import normal, pointwise, rule

X = normal(1, 6)


def test_a_reference_catches_a_consistent_but_wrong_kernel():
    kernel = pointwise(jnp.sin, jnp.cos)
    assert_certified(kernel, (X,), reference=lambda x: jnp.cos(x - np.pi / 2))
    (finding,) = certify(kernel, (X,), reference=lambda x: jnp.sin(x) + 1e-3).findings
    assert finding.check == "value"


def test_a_surrogate_declares_the_intended_gradient():
    def straight_through(x):
        return x + jax.lax.stop_gradient(jnp.round(x) - x)

    assert "stop_gradient" in certify(straight_through, (X,)).findings[0].cause
    assert_certified(straight_through, (X,), surrogate=lambda x: x, reference=jnp.round)
    assert certify(straight_through, (X,), surrogate=jnp.tanh).verdict == "refuted"


def test_argnums():
    fn = rule(lambda a, b: a * b, lambda g, a, b: (g * b, g))
    assert_certified(fn, (X, X + 1), argnums=0)
    assert certify(fn, (X, X + 1), argnums=(-1,)).findings[0].argnum == 1


def test_scalars_strings_and_float64_arrays():
    def fn(x, scale, count, mode):
        return {"y": getattr(jnp, mode)(x * scale)[:count], "n": count}

    assert_certified(fn, (np.linspace(0, 1, 5), 2.0, 3, "sin"))
    assert_certified(
        lambda p: jnp.sin(p["x"]) if p["rate"] > 0 else p["x"], ({"x": X, "rate": 0.5},)
    )


def test_modules():
    mlp = equinox.nn.MLP(6, 2, 8, 2, jax.nn.gelu, key=jax.random.key(0))
    assert_certified(lambda model, x: model(x), (mlp, X))
    block = flax.linen.Sequential([flax.linen.Dense(4), flax.linen.LayerNorm(), flax.linen.relu])
    assert_certified(block.apply, (block.init(jax.random.key(0), X), X))


def test_a_maximum_that_the_compiler_recomputes():
    rule = refgrad.dot_product_attention.rule
    (case,) = (c for c in rule.op.cases if "real[132,2,1]" in str(c))
    assert certify_case(rule, case, "float64")


def test_odeint():
    def pendulum(start, times, damping):
        field = lambda y, t, c: jnp.stack([y[1], -jnp.sin(y[0]) - c * y[1]])
        return odeint(field, start, times, damping)

    assert_certified(pendulum, (np.float32([1, 0.3]), np.float32([0, 0.7, 2]), np.float32(0.2)))


@pytest.mark.parametrize(
    ("fn", "args", "options", "error", "words"),
    [
        (jnp.sin, X, {}, TypeError, "must be a tuple"),
        (3, (X,), {}, TypeError, "must be callable"),
        (jnp.sin, (np.arange(3),), {}, ValueError, "nothing to differentiate"),
        (jnp.argmax, (X,), {}, ValueError, "returns no float"),
        (lambda x: x @ x[:2], (X,), {}, ValueError, "the function raised TypeError"),
        (jnp.sin, (np.float32([1, np.nan]),), {}, ValueError, r"x is NaN at \(1,\)"),
        (jnp.sin, (X,), {"argnums": 1}, ValueError, "out of range"),
        (jnp.sin, (X,), {"order": 3}, ValueError, "order must be"),
        (jnp.sin, (X,), {"checks": ["vmpa"]}, ValueError, "unknown check"),
        (jnp.sin, (X,), {"reference": jnp.sum}, ValueError, "the reference returns"),
        (jnp.sin, (X,), {"backend": "tpu"}, ValueError, "tpu backend is not available"),
    ],
)
def test_wrong_use(fn, args, options, error, words):
    with pytest.raises(error, match=words):
        certify(fn, args, **options)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((X, "cos"), r"args\[1\] is cos, but .* sin"),
        ((X.reshape(2, 3), "sin"), r"is float32\[2, 3\], but .* float32\[6\]"),
        ((X.astype(np.float16), "sin"), "is float16"),
        (([X], "sin"), "must have the structure"),
    ],
)
def test_a_certifier_takes_only_the_call_that_it_traced(args, words):
    certifier = Certifier(lambda x, name: getattr(jnp, name)(x), (X, "sin"))
    with pytest.raises(TypeError, match=words):
        certifier(args)


def test_a_small_error_in_a_symmetric_rule_is_no_missing_transpose():
    fn = pointwise(jnp.exp, lambda x: jnp.exp(x) + 1e-3 * jnp.sin(x) * (x < -5))
    (finding,) = certify(fn, (np.float32([-7, -6, 5, 4]),)).findings
    assert "transpose" not in finding.cause


def test_settings_are_left_as_found():
    before = dict(jax.config.values)
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        assert_certified(jnp.sqrt, (np.float32([0, 1]),))
    assert jax.config.values == before and jnp.ones(1).dtype == jnp.float32


def test_memory_is_a_multiple_of_the_input():
    x = normal(1, 4 * 10**6)
    tracemalloc.start()
    assert_certified(refgrad.tanh, (x,))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * x.nbytes


def test_importing_starts_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import refgrad
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"rich", "pydantic", "pebble", "jinja2", "torch"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises if a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)
