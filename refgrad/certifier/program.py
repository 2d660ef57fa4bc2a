"""A function compiled once, in the background, for one set of argument types."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from refgrad.certifier.interpreter import interpreted

QUICK_TO_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # later versions have only the slower emitters
    QUICK_TO_COMPILE |= {"xla_cpu_use_fusion_emitters": False}


class Program:
    """Tracing happens at once and raises what the function raises.

    A function that needs concrete values is not compiled but called as it is, and has no `jaxpr`.
    A `small` one, which must be an oracle, is run in whatever way gets it started soonest.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple,
        context: Callable[[], AbstractContextManager],
        small: bool = False,
    ) -> None:
        self.function, self.context = function, context
        self.jaxpr: ClosedJaxpr | None = None
        self.interpreter = None
        with context():
            try:
                traced = jax.jit(function).trace(*args)
            except jax.errors.JAXTypeError, jax.errors.JAXIndexError:
                return
            self.jaxpr, self.structure = traced.jaxpr, traced.out_tree
            if small and (interpreter := interpreted(traced.jaxpr)):
                self.interpreter = interpreter
                return
            lowered = traced.lower()
        pool = ThreadPoolExecutor(1)
        self.compiled = pool.submit(lowered.compile, QUICK_TO_COMPILE if small else None)
        pool.shutdown(wait=False)

    def __call__(self, *args: Any) -> Any:
        if self.interpreter:
            return jax.tree.unflatten(self.structure, self.interpreter(*jax.tree.leaves(args)))
        with self.context():
            run = self.function if self.jaxpr is None else self.compiled.result()
            return jax.block_until_ready(run(*args))
