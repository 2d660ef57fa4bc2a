"""A function as an option, with the arrays that it closes over turned into operands.

Inside a custom rule they would be constants, and would get no gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from refgrad.core import Array, ArrayLike, DTypeLike, widened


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
            as_traced = (y.astype(like.dtype) for y, like in zip(inputs, self.program.in_avals))  # type: ignore[attr-defined]
            return jax.core.eval_jaxpr(self.program, [], *as_traced)[0]

        return jnp.vectorize(at)(x)


def elementwise(
    f: Callable[..., Any], dtype: DTypeLike, args: Sequence[ArrayLike]
) -> tuple[Elementwise, tuple[Array, ...]]:
    """`f(x, *args)` for `x` of this dtype, and all the arrays that it takes after `x`."""
    if not callable(f):
        raise TypeError(f"f must be a function, got a {type(f).__name__}")
    arrays = [widened(jnp.asarray(x)) for x in args]
    # A new lambda escapes JAX's cache of traces, which would keep what `f` closed over before.
    trace = jax.make_jaxpr(lambda *xs: f(*xs))
    program = trace(jax.ShapeDtypeStruct((), dtype), *arrays)
    if (shapes := [y.shape for y in program.out_avals]) != [()]:
        raise ValueError(f"f must map one number to one number, but gave the shapes {shapes}")
    bare = program.replace(constvars=program.constvars)  # takes the constants as inputs
    return Elementwise(f, str(bare), bare, len(program.consts)), (*program.consts, *arrays)


def in_precision_of(x: Array, y: Array) -> Array:
    """`y`, which may be complex or discrete, in floats as wide as those of `x`."""
    return y.astype(jnp.result_type(x, 1j) if jnp.iscomplexobj(y) else x.dtype)
