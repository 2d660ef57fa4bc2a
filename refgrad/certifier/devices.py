"""Backends, and how finely they compute."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.typing import DTypeLike

from refgrad.certifier import jaxprs
from refgrad.core.dtypes import needs_x64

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


@contextmanager
def on_host() -> Iterator[None]:
    """Where the oracles run: in double precision on the CPU, with NaNs allowed."""
    with (
        jax.enable_x64(True),
        jax.default_device(device_for("cpu")),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def coarsest_eps(dtypes: Iterable[DTypeLike]) -> float:
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=0.0)


def working_eps(jaxpr: ClosedJaxpr, platform: str) -> float:
    """The coarsest rounding that a function undergoes on a platform."""
    contractions = (_contraction_eps(eqn, platform) for eqn in jaxprs.equations(jaxpr))
    return max([coarsest_eps(jaxprs.produced_dtypes(jaxpr, jaxprs.roundings)), *contractions])


def _contraction_eps(eqn: JaxprEqn, platform: str) -> float:
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0.0
    precision = eqn.params["precision"] or (lax.Precision.DEFAULT,)
    if isinstance(precision, lax.DotAlgorithmPreset):
        bits = {"TF32": 10, "BF16": 7, "F16": 10}.get(precision.name.split("_")[0])
        return 2.0**-bits if bits and "_X" not in precision.name else 0.0
    result: Any = eqn.outvars[0].aval
    if not isinstance(precision, tuple) or result.dtype not in (jnp.float32, jnp.complex64):
        return 0.0
    return max(CONTRACTION_EPS.get((platform, level), 0.0) for level in precision)
