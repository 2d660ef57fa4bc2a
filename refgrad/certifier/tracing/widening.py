"""Runs an opened program in double precision: exactly, or with simulated rounding errors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from refgrad.certifier.tracing import devices, jaxprs, slopes
from refgrad.certifier.tracing.loops import Looping
from refgrad.core.dtypes import is_inexact
from refgrad.core.walker import Walker

BITWISE = ("bitcast_convert_type", "nextafter", "random_")  # other functions if widened


def wide(dtype: Any) -> Any:
    """float64 for a float, complex128 for a complex dtype, and any other as it is."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def widened(x: Any) -> Any:
    return x.astype(wide(x.dtype)) if is_inexact(x) else x


def key_of(constant: Any) -> Any:
    """What tells a program's constants apart."""
    return id(constant) if np.ndim(constant) else (constant.dtype, np.asarray(constant).tobytes())


def scrambled(x: Any, salt: Any) -> Any:
    """For each element, a number of size 1/2 to 1 and either sign that its size alone decides.

    Like a real rounding error, it keeps equal values equal. `x` is NumPy's or JAX's.
    """
    bits = abs(x).view(np.uint64) + salt * np.uint64(0xD1342543DE82EF95)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    uniform = (bits >> np.uint64(40)).astype(np.float64) / 2**24 - 0.5
    return uniform + (uniform >= 0) - 0.5


@dataclass(frozen=True)
class Widening(Looping):
    """Needs x64. A sampler keeps its own dtypes, so that it draws what the user's run draws."""

    draws: frozenset[int]
    run_on: bool = False
    given: Mapping[Any, Any] = field(default_factory=dict)  # stand-ins for constants, by `key_of`

    @classmethod
    def of(cls, jaxpr: Jaxpr, **options: Any) -> Any:
        return cls(frozenset(map(id, jaxprs.draws(jaxpr))), **options)

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype)

    def constant(self, x: Any) -> Any:
        if not is_inexact(x):
            return x
        return self.given[key_of(x)] if key_of(x) in self.given else widened(np.asarray(x))

    def parameter(self, key: str, value: Any) -> Any:
        return None if key == "precision" else super().parameter(key, value)

    def body(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        return Widening(self.draws, self.run_on).run(jaxpr, args)

    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if id(eqn) not in self.draws and not eqn.primitive.name.startswith(BITWISE):
            return super().step(eqn, inputs)
        originals: list[Any] = [var.aval for var in eqn.invars]
        narrow = [
            lax.convert_element_type(x, like.dtype) if is_inexact(like) else x
            for x, like in zip(inputs, originals)
        ]
        return list(map(widened, Walker().step(eqn, narrow)))

    def primitive(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        return (
            inputs if eqn.primitive.name == "reduce_precision" else super().primitive(eqn, inputs)
        )


class Differentiable(Widening):
    """`Widening`, for autodiff to reverse. Its masks multiply, as they do without `jit`."""

    def primitive(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name in slopes.ON_REALS and inputs[0].dtype == np.float64:
            return [slopes.ON_REALS[eqn.primitive.name](*inputs, **eqn.params)]
        outputs = super().primitive(eqn, inputs)
        return lax.optimization_barrier(outputs) if jaxprs.is_mask(eqn) else outputs


class Noise(NamedTuple):
    """How much simulated rounding a run has."""

    salt: Any = np.uint64(0)
    rounding: Any = 0.0  # in spacings of the format that each operation rounds to
    uniform: Any = 0.0  # a relative error in every result, whatever its dtype


@dataclass(frozen=True)
class Jittering(Widening):
    """`Widening`, with a rounding error wherever the program makes one on `platform`."""

    noise: Noise = field(default_factory=Noise)
    platform: str = "cpu"
    # The compiler may fuse one operation and not its twin, so each has errors of its own.
    sites: Iterator[int] = field(default_factory=count)

    def primitive(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        noise = self.noise
        if coarse := devices.operand_spacing(eqn, self.platform):
            inputs = [self._rounded(x, noise.rounding * coarse) for x in inputs]
        spacings = [jaxprs.rounding(eqn, var.aval) for var in eqn.outvars]
        return [
            self._rounded(y, noise.rounding * spacing + noise.uniform) if spacing else y
            for y, spacing in zip(super().primitive(eqn, inputs), spacings)
        ]

    def _rounded(self, x: Any, amplitude: Any) -> Any:
        salt = self.noise.salt + np.uint64(next(self.sites) << 32)
        share = scrambled(jnp.asarray(x), salt)
        if jnp.iscomplexobj(x):  # a product's parts cancel, so its rounding turns it too
            share = (share + 1j * scrambled(jnp.asarray(x), ~salt)) / np.sqrt(2)
        return x + lax.stop_gradient(jnp.where(jnp.isinf(x), 0, x) * amplitude * share)


class JitteringForward(Jittering, Differentiable):
    """Reversed, it gives the exact gradient along a forward pass that rounds."""
