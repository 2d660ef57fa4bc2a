"""A function compiled once, in the background, for one set of argument types."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


class Program:
    """Tracing happens at once and raises what the function raises.

    A function that needs concrete values is not compiled but called as it is, and has no `jaxpr`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple,
        context: Callable[[], AbstractContextManager],
        options: dict[str, Any] | None = None,
    ) -> None:
        self.function, self.context = function, context
        self.jaxpr: ClosedJaxpr | None = None
        with context():
            try:
                traced = jax.jit(function).trace(*args)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                return
            self.jaxpr = traced.jaxpr
            lowered = traced.lower()
        pool = ThreadPoolExecutor(1)
        self.compiled = pool.submit(lowered.compile, options)
        pool.shutdown(wait=False)

    def __call__(self, *args: Any) -> Any:
        with self.context():
            run = self.function if self.jaxpr is None else self.compiled.result()
            return jax.block_until_ready(run(*args))
