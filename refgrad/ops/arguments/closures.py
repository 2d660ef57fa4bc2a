"""A function as an option, with the arrays that it closes over turned into operands.

Inside a custom rule they would be constants, and would get no gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from refgrad.core import Array, ArrayLike, accumulator, widened
from refgrad.core.dtypes import is_inexact
from refgrad.core.sharding import varying_alike


@dataclass(frozen=True)
class Elementwise:
    """A traced function of one number and of other arrays. It compiles once while it is equal."""

    source: Callable[..., Any]
    text: str
    program: Jaxpr = field(compare=False)
    place: int  # of the number among the program's inputs: after what the function closed over

    def __call__(self, x: Array, *arrays: Array) -> Array:
        def at(x: Array) -> Array:
            inputs = (*arrays[: self.place], x, *arrays[self.place :])
            typed = map(_as_traced, inputs, self.program.in_avals)
            return jax.core.eval_jaxpr(self.program, [], *typed)[0]

        return jnp.vectorize(at)(x)


def elementwise(
    f: Callable[..., Any], a: Array, args: Sequence[ArrayLike]
) -> tuple[Elementwise, tuple[Array, ...]]:
    """`f(x, *args)` for an eigenvalue `x` of `a`, and all the arrays that it takes after `x`."""
    if not callable(f):
        raise TypeError(f"f must be a function, got a {type(f).__name__}")
    arrays = [widened(jnp.asarray(x)) for x in args]

    def traced(*others: Any) -> Jaxpr:
        x, _ = varying_alike((jnp.zeros((), jnp.finfo(accumulator(a.dtype)).dtype), others))
        # A new lambda escapes JAX's cache of traces, which would keep what `f` closed over before.
        return jax.make_jaxpr(lambda *xs: f(*xs))(x, *arrays)

    # Under `shard_map`, `x` will vary over every axis that any array does, the closure's included.
    program = traced(a, arrays, traced(a, arrays).consts)
    if (shapes := [y.shape for y in program.out_avals]) != [()]:
        raise ValueError(f"f must map one number to one number, but gave the shapes {shapes}")
    bare = program.replace(constvars=program.constvars)  # takes the constants as inputs
    return Elementwise(f, str(bare), bare, len(program.consts)), (*program.consts, *arrays)


def _as_traced(x: Array, like: Any) -> Array:
    """Undoes the engine's casts: to float32, and from replicated to varying under `shard_map`."""
    if replicated := tuple(jax.typeof(x).mat.varying - like.mat.varying):
        x = jax.lax.pmean(x, replicated) if is_inexact(x) else jax.lax.pmax(x, replicated)
    return x.astype(like.dtype)


def in_precision_of(x: Array, y: Array) -> Array:
    """`y`, which may be complex or discrete, in floats as wide as those of `x`."""
    return y.astype(jnp.result_type(x, 1j) if jnp.iscomplexobj(y) else x.dtype)
