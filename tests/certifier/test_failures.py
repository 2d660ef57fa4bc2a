"""The certifier's own failures are never a verdict, and the user's settings cause none."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from refgrad import assert_certified, certify
from refgrad.certifier.checks import batches
from refgrad.certifier.oracles.differences import Differences
from refgrad.certifier.tracing import widening
from tests.corpus.cases import normal, on_host, pointwise, unary

X = normal(1, 4, 4)
SINE = pointwise(jnp.sin, jnp.cos)


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


@pytest.mark.parametrize(
    ("owner", "name"),
    [(widening.Widening, "primitive"), (Differences, "quotient"), (batches, "agreement")],
)
@pytest.mark.parametrize("error", [KeyError("ours"), ValueError("ours"), MemoryError("ours")])
def test_an_error_of_ours_is_raised(owner, name, error, monkeypatch):
    monkeypatch.setattr(owner, name, raising(error))
    with pytest.raises(type(error), match="ours"):
        certify(SINE, (X,), checks="vmap")


def test_running_out_of_memory_refutes_nothing():
    with pytest.raises(MemoryError):
        certify(unary(jnp.sin, raising(MemoryError())), (X,))
    exhausted = on_host(lambda xp, g: g if xp is jnp else np.empty(2**60, np.uint8))
    with pytest.raises(Exception, match="Unable to allocate"):
        certify(unary(lambda x: x, lambda g, x: exhausted(g)), (X,))


def test_an_oracle_that_jax_refuses_is_named():
    sine = Primitive("my_sine")
    sine.def_abstract_eval(lambda x: x)
    mlir.register_lowering(sine, mlir.lower_fun(jnp.sin, multiple_results=False))
    certificate = assert_certified(pointwise(sine.bind, jnp.cos), (X,))
    assert certificate.oracles == ("finite differences",) and "my_sine" in certificate.hidden[0]


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.default_matmul_precision("BF16_BF16_F32"),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))),
        lambda: jax.set_mesh(jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))),
        lambda: jax.default_device(jax.devices()[2]),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.transfer_guard("disallow"),
        jax.disable_jit,
        jax.checking_leaks,
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_oracles_run_under_any_setting(setting, dtype):
    args, off = (X.astype(jnp.dtype(dtype)),), pointwise(jnp.sin, lambda x: 1.5 * jnp.cos(x))
    with setting():
        certificate = assert_certified(lambda x: SINE(x) @ x, args)
        assert certify(lambda x: off(x) @ x, args).verdict == "refuted"
    assert certificate.oracles == ("autodiff", "finite differences")


def test_arrays_that_are_sharded_explicitly():
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        w = jax.device_put(X, jax.P("i"))
        fn = lambda x: jnp.tanh(jax.reshard(x, jax.P("i")) * w).sum(0)
        assert len(assert_certified(fn, (w,)).oracles) == 2


def test_a_key_that_is_committed_to_another_device():
    key = jax.device_put(jax.random.key(0), jax.devices()[3])
    noisy = lambda x, key: x * jax.random.normal(key, x.shape)
    assert len(assert_certified(noisy, (X, key)).oracles) == 2
    assert len(assert_certified(lambda x: noisy(x, key), (X,)).oracles) == 2


def test_platforms_without_the_host_are_named():
    script = "import jax, refgrad; refgrad.certifier.tracing.devices.host()"
    environment = os.environ | {"JAX_PLATFORMS": "absent"}
    ran = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"Add cpu to JAX_PLATFORMS" in ran.stderr


def test_the_compiler_starts_before_any_program_compiles_in_the_background():
    """Two first uses at once can crash XLA."""
    script = (
        "import threading, jax, refgrad\n"
        "def note(event, *_, **__):\n"
        "    if 'backend_compile' in event: print(threading.current_thread().name)\n"
        "jax.monitoring.register_event_duration_secs_listener(note)\n"
        "refgrad.certify(jax.numpy.sin, (1.0,))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    first, *others = done.stdout.split()
    assert first == "MainThread" and set(others) - {first}
