"""Backends, and how finely they compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.typing import DTypeLike

from refgrad.certifier.tracing import jaxprs
from refgrad.core.dtypes import needs_x64
from refgrad.core.walker import equations

BACKENDS = ("cpu", "gpu", "tpu")

# The relative spacing that a float32 contraction's operands are rounded to: TF32 on a GPU, and
# one or three bfloat16 passes on a TPU.
CONTRACTION_EPS = {
    ("gpu", lax.Precision.DEFAULT): 2.0**-10,
    ("gpu", lax.Precision.HIGH): 2.0**-10,
    ("tpu", lax.Precision.DEFAULT): 2.0**-7,
    ("tpu", lax.Precision.HIGH): 2.0**-15,
}


class MissingBackend(ValueError):
    """The backend that was asked for is not there. Nothing falls back to another."""


def device_for(backend: str | None) -> Any:
    """The first device of `backend`, or JAX's default device."""
    if backend is None:
        with jax.set_mesh(None), unguarded():
            return next(iter(jax.device_put(False).devices()))
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: choose from {', '.join(BACKENDS)}")
    try:
        return jax.local_devices(backend=backend)[0]
    except RuntimeError as error:
        raise MissingBackend(f"the {backend} backend is not available: {error}") from None


def supports(backend: str, dtype: DTypeLike) -> bool:
    return not (backend == "tpu" and needs_x64(dtype))


def describe(device: Any) -> str:
    name = f"{device.platform}:{device.id}"
    return name if device.device_kind == device.platform else f"{name} ({device.device_kind})"


def platform_name(device: Any) -> str:
    """The name by which `lax.platform_dependent` knows the device."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def host() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise MissingBackend(
            "the oracles run on the CPU, which this JAX may not use. Add cpu to JAX_PLATFORMS, "
            f"as in JAX_PLATFORMS=cuda,cpu. ({error})"
        ) from None


@contextmanager
def on_host(x64: bool = True) -> Iterator[None]:
    """Where the oracles run: in double precision on the CPU, whatever the user's settings are."""
    with (
        jax.set_mesh(None),
        jax.enable_x64(x64),
        jax.default_device(host()),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        unguarded(),
    ):
        yield


@contextmanager
def unguarded() -> Iterator[None]:
    """The certifier must see NaNs, move arrays and compile."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
    ):
        yield


def to_host(x: Any) -> Any:
    """An array that is committed to no device or mesh."""
    if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return np.asarray(x)
    bits = jax.device_get(jax.random.key_data(x))
    with jax.default_device(host()):
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))


def coarsest_spacing(jaxpr: Jaxpr, platform: str) -> float:
    """The coarsest rounding that a program undergoes on a platform."""
    return max(
        (
            max(operand_spacing(eqn, platform), jaxprs.rounding(eqn, var.aval))
            for eqn in equations(jaxpr)
            for var in eqn.outvars
            if not getattr(var.aval, "weak_type", False)
        ),
        default=0.0,
    )


def operand_spacing(eqn: JaxprEqn, platform: str) -> float:
    """What a matrix unit rounds a contraction's operands to; 0 if it takes them as they are."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        return 0.0
    precision = eqn.params["precision"] or (lax.Precision.DEFAULT,)
    if isinstance(precision, lax.DotAlgorithmPreset):
        bits = {"TF32": 10, "BF16": 7, "F16": 10}.get(precision.name.split("_")[0])
        passes = {"X3": 2, "X6": 3, "X9": 3}.get(precision.name.rpartition("_")[2], 1)
        return 2.0 ** -(bits * passes) if bits else 0.0
    operand: Any = eqn.invars[0].aval
    if not isinstance(precision, tuple) or operand.dtype not in (jnp.float32, jnp.complex64):
        return 0.0
    return max(CONTRACTION_EPS.get((platform, level), 0.0) for level in precision)
