"""A function compiled once, in the background, for one set of argument types."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from refgrad.certifier.tracing.devices import on_host
from refgrad.certifier.tracing.failures import users_code

type Flat = Callable[[list[Any], list[Any]], list[Any]]  # from variables and constants to results
type Context = Callable[[], AbstractContextManager]

NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class Program:
    """Tracing happens at once and raises what the function raises."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple,
        context: Context,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        with context():
            self.x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
            traced = jax.jit(function).trace(*args)
            lowered = traced.lower()
        self.jaxpr: Jaxpr = traced.jaxpr
        _start_compiler()
        pool = ThreadPoolExecutor(1)
        self.compiled = pool.submit(lowered.compile, compiler_options)
        pool.shutdown(wait=False)

    def __call__(self, *args: Any) -> Any:
        with jax.enable_x64(self.x64):
            return jax.block_until_ready(self.compiled.result()(*args))


@cache
def _start_compiler() -> None:
    """XLA registers the CPU with LLVM on first use. When it does so to load a cached program it
    holds no lock, and another thread that compiles just then can crash."""
    with on_host():
        jax.jit(lambda: 0).lower().compile()


class UsersProgram:
    """The user's code, whose exceptions become `Raised`.

    If it needs concrete values it is not compiled but called as it is, and has no `jaxpr`.
    """

    def __init__(self, function: Callable[..., Any], args: tuple, context: Context) -> None:
        self.function, self.context = function, context
        self.program: Program | None = None
        with users_code(), suppress(*NEEDS_VALUES):
            self.program = Program(function, args, context)
        self.jaxpr = self.program.jaxpr if self.program else None

    def __call__(self, *args: Any) -> Any:
        with users_code():
            if self.program:
                return self.program(*args)
            with self.context():
                return jax.block_until_ready(self.function(*jax.tree.map(jnp.asarray, args)))


def with_pullback(function: Flat) -> Callable[..., tuple[list, list]]:
    """From variables, constants and cotangents to the results and the variables' cotangents."""

    def pullback(variables: list, constants: list, cotangents: list) -> tuple[list, list]:
        results, pull = jax.vjp(lambda xs: function(xs, constants), variables)
        return results, pull([jnp.asarray(g) for g in cotangents])[0]

    return pullback


def residual_bytes(function: Flat, variables: list, constants: list) -> int:
    """The size of what the forward pass keeps for the backward one."""

    def residuals(variables: list, constants: list) -> list:
        return jax.tree.leaves(jax.vjp(lambda xs: function(xs, constants), variables)[1])

    return sum(x.size * x.dtype.itemsize for x in jax.eval_shape(residuals, variables, constants))
