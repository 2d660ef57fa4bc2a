"""The unary, special and binary ops, and the activations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refgrad.bench.pytorch.common import Functions, dtype_of, like, require

UNARY = """
    negative abs square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin
    arccos arctan sinh cosh tanh arcsinh arccosh arctanh sinc floor ceil trunc real conj sigmoid
"""
SPECIAL = "erf erfc erfinv ndtr log_ndtr ndtri gammaln digamma logit entr i0e i1e"
BINARY = """
    add subtract multiply divide maximum minimum remainder arctan2 hypot logaddexp logaddexp2
    copysign xlogy
"""
ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "selu": F.selu,
    "mish": F.mish,
    "softplus": F.softplus,
    "log_sigmoid": F.logsigmoid,
    "soft_sign": F.softsign,
    "hard_tanh": F.hardtanh,
    "hard_sigmoid": F.hardsigmoid,
    "hard_silu": F.hardswish,
}


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(like(x, y), like(y, x))


def _with_number(function: Callable[..., Tensor], x: Tensor, number: Any) -> Tensor:
    require(not isinstance(number, Tensor), "a gradient by this parameter")
    return function(x, number)


def _angle(z: Tensor, deg: bool = False) -> Tensor:
    return torch.rad2deg(torch.angle(z)) if deg else torch.angle(z)


def _clip(arr: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return torch.clamp(arr, min, max)


def _prelu(x: Tensor, alpha: Tensor, axis: int = -1) -> Tensor:
    if alpha.numel() == 1:
        return F.prelu(x, alpha.reshape(1))
    return F.prelu(x[None].movedim(axis % x.ndim + 1, 1), alpha).movedim(1, axis % x.ndim + 1)[0]


FUNCTIONS: Functions = {
    **{name: _unary(getattr(torch, name)) for name in UNARY.split()},
    **{name: _unary(getattr(torch.special, name)) for name in SPECIAL.split()},
    **{name: _binary(getattr(torch, name)) for name in BINARY.split()},
    **{name: _unary(function) for name, function in ACTIVATIONS.items()},
    "sign": _unary(torch.sgn),
    "copy": _unary(torch.clone),
    "imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    "angle": _angle,
    "round": lambda a, decimals=0: torch.round(a, decimals=decimals),
    "astype": lambda x, dtype, *, copy=False: x.to(dtype=dtype_of(dtype), copy=copy),
    "xlog1py": _binary(torch.special.xlog1py),
    "power": lambda x1, x2: torch.pow(x1, x2),
    "clip": _clip,
    "where": lambda condition, x, y: torch.where(condition, x, y),
    "leaky_relu": lambda x, negative_slope=0.01: _with_number(F.leaky_relu, x, negative_slope),
    "prelu": _prelu,
    "elu": lambda x, alpha=1.0: _with_number(F.elu, x, alpha),
    "celu": lambda x, alpha=1.0: _with_number(F.celu, x, alpha),
    "gelu": lambda x, approximate=True: F.gelu(x, approximate="tanh" if approximate else "none"),
    "glu": lambda x, axis=-1: F.glu(x, axis),
    "swiglu": lambda gate, value: F.silu(gate) * value,
}
