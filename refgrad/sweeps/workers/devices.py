"""What a process runs on, and how it is given one accelerator of several."""

import importlib.metadata
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from refgrad.certifier import device_for
from refgrad.certifier.tracing.devices import describe
from refgrad.sweeps.store.fingerprints import digest, settings

LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes")


@dataclass(frozen=True)
class Environment:
    device: str
    count: int  # of the accelerators that can each have a process of their own
    versions: dict[str, str]
    digest: str


def survey(backend: str) -> Environment:
    """This process's libraries and device. It starts JAX only for an accelerator."""
    installed = ((name, importlib.metadata.distributions(name=name)) for name in LIBRARIES)
    versions = {
        name: found.version for name, each in installed if (found := next(iter(each), None))
    }
    versions["python"] = platform.python_version()
    device, count = "cpu:0", 1
    if backend != "cpu":
        first = device_for(backend)
        device, versions["runtime"] = describe(first), first.client.platform_version
        chips = {str(getattr(d, "coords", d.id)) for d in jax.local_devices(backend=backend)}
        count = len(chips)
    processor = platform.machine(), np.show_config("dicts").get("SIMD Extensions")
    return Environment(device, count, versions, digest(device, versions, processor, settings()))


def pinning(backend: str, index: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that give a process the `index`th visible accelerator, or with `None` all."""

    def nth(variable: str) -> str:
        visible = environ.get(variable)
        return visible.split(",")[index or 0].strip() if visible else str(index)

    if backend == "gpu":
        frugal = "XLA_PYTHON_CLIENT_PREALLOCATE"
        cards = () if index is None else ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
        return {frugal: environ.get(frugal, "false")} | {name: nth(name) for name in cards}
    if backend == "tpu" and index is not None:
        return {
            "TPU_VISIBLE_CHIPS": nth("TPU_VISIBLE_CHIPS"),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
            "TPU_PROCESS_BOUNDS": "1,1,1",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
        }
    return {}


def choose_devices(backend: str, index: int | None, several: bool) -> None:
    """Set this process up for a backend. JAX must not have started."""
    os.environ.update(pinning(backend, index, os.environ))
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if backend == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif platforms and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # the oracles run on the host
    if several:
        jax.config.update("jax_num_cpu_devices", 4)
