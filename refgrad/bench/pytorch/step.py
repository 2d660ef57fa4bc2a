"""PyTorch's forward plus backward pass for an op of the catalogue, on JAX's default device."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from refgrad.bench.pytorch import FUNCTIONS
from refgrad.certifier import device_for
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition


def training_step(name: str, args: tuple, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """`None` if PyTorch lacks the op, an option, the dtype or the device."""
    on_gpu = device_for(None).platform == "gpu" and torch.cuda.is_available()
    if name not in FUNCTIONS or not (on_gpu or device_for(None).platform == "cpu"):
        return None
    if on_gpu:
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
    arrays, rebuild = partition((args, kwargs))
    tensors = [_tensor(x) for x in arrays]
    args, kwargs = rebuild(tensors)

    def forward() -> list[Any]:
        results = FUNCTIONS[name](*args, **kwargs)
        results = results if isinstance(results, list | tuple) else [results]
        return [y for y in results if y.requires_grad]

    def step() -> Any:
        variables = [x for x in tensors if x.requires_grad]
        gradients = torch.autograd.grad(forward(), variables, cotangents, allow_unused=True)
        return SimpleNamespace(block_until_ready=torch.cuda.synchronize) if on_gpu else gradients

    try:
        cotangents = [torch.randn_like(y) for y in forward()]
        step()
    except RuntimeError:  # NotImplementedError is one
        return None
    return step if cotangents else None


def _tensor(x: np.ndarray) -> Any:
    if x.dtype.name == "bfloat16":  # which NumPy knows only as an extension
        return torch.tensor(x.astype(np.float32), dtype=torch.bfloat16, requires_grad=True)
    return torch.tensor(x, requires_grad=is_inexact(x))
