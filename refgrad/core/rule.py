"""A rule: how an op is differentiated, and the jitted function that users call."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from refgrad.core.engine import Call, Kernel
from refgrad.core.op import Op, Role, parts_of
from refgrad.core.types import Shaped

USER_ERRORS = (TypeError, ValueError, IndexError, NotImplementedError, ZeroDivisionError)


@dataclass(frozen=True, eq=False)
class Rule:
    op: Op
    backward: Callable[..., Any]
    forward: Kernel | None = None
    symbolic_zeros: bool = False

    @cached_property
    def needs(self) -> dict[str, bool]:
        """What `backward` asks for after the cotangent, and whether it needs more than a shape."""
        _, *parameters = inspect.signature(self.backward, eval_str=True).parameters.values()
        known = [*self.op.roles, "result", *(["saved"] if self.forward else [])]
        if unknown := [p.name for p in parameters if p.name not in known]:
            raise TypeError(f"the rule asks for {unknown[0]!r}, which is not one of {known}")
        return {p.name: Shaped not in parts_of(p.annotation) for p in parameters}

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The op, run by its kernel and with this rule as its gradient."""
        function = self._callable(
            lambda call: call.ruled(self.forward, self.backward, self.needs, self.symbolic_zeros)
        )
        function.rule = self  # type: ignore[attr-defined]
        function.__module__ = self.backward.__module__
        return function

    @cached_property
    def specification(self) -> Callable[..., Any]:
        """The op by its own forward, with neither kernel nor rule."""
        return self._callable(Call.specified)

    def _callable(self, run: Callable[[Call], Any]) -> Callable[..., Any]:
        jitted = None

        @functools.wraps(self.op.forward)
        def function(*args: Any, **kwargs: Any) -> Any:
            nonlocal jitted
            jitted = jitted or self._jit(run)
            if not self.op.prepare:
                try:
                    return jitted(*args, **kwargs)
                except USER_ERRORS:
                    pass  # jit cannot hash an option that is a list; other errors come again below
            try:
                args, kwargs = self._prepared(args, kwargs)
                return jitted(*args, **kwargs)
            except USER_ERRORS as error:
                kind = next(kind for kind in USER_ERRORS if isinstance(error, kind))
                raise kind(f"{self.op.name}: {error}") from error

        return function

    def _jit(self, run: Callable[[Call], Any]) -> Callable[..., Any]:
        @functools.wraps(self.op.forward)
        def traced(*args: Any, **kwargs: Any) -> Any:
            return run(Call(self.op, self.op.bind(*args, **kwargs)))

        options = [
            (position, p)
            for position, p in enumerate(self.op.signature.parameters.values())
            if self.op.roles[p.name] is Role.OPTION
        ]
        return jax.jit(
            traced,
            static_argnums=[i for i, p in options if p.kind is not p.KEYWORD_ONLY],
            static_argnames=[p.name for _, p in options if p.kind is not p.POSITIONAL_ONLY],
            inline=True,
        )

    def _prepared(self, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        bound = self.op.signature.bind(*args, **kwargs)
        if self.op.prepare:
            bound.arguments.update(self.op.prepare(dict(bound.arguments)))
        for name, value in bound.arguments.items():
            if self.op.roles[name] is Role.OPTION:
                bound.arguments[name] = _frozen(name, value)
        return bound.args, bound.kwargs


def _frozen(name: str, option: Any) -> Any:
    if isinstance(option, jax.core.Tracer):
        raise TypeError(f"{name} is a static option, so it cannot be a traced value")
    if isinstance(option, np.ndarray | jax.Array):
        option = option.tolist()
    if type(option) in (list, tuple):
        return tuple(_frozen(name, item) for item in option)
    return option


def rule[**P, R](
    op: Op[P, R], *, forward: Kernel | None = None, symbolic_zeros: bool = False
) -> Callable[[Callable[..., Any]], Callable[P, R]]:
    """Give `op` a hand-written gradient, and return it as a jitted `jax.custom_vjp`.

    The decorated function takes the result's cotangent, then by name whatever it needs of: the
    op's parameters, its `result`, and what `forward` has `saved`. Only that is kept for the
    backward pass, and an array annotated `Shaped` is not kept at all. It returns one cotangent
    for each operand, in a tuple if there are several, and `None` for zero. The engine sums or
    repeats each to its operand's shape, and casts it to its dtype.

    Args:
        op: the op that is differentiated.
        forward: a kernel, which runs in place of the op's forward. It takes by name what it needs
            of the op's parameters, and returns `(result, saved)`. Where saving costs work that the
            compiler cannot drop, it may take `differentiated`, which is false in inference.
        symbolic_zeros: whether a result that nothing uses has the cotangent `None`, which tells
            it from one whose cotangent happens to be zero.
    """
    if not isinstance(op, Op):
        raise TypeError(f"@rule takes a function decorated with @op, not {op!r}")
    return lambda backward: Rule(op, backward, forward, symbolic_zeros).function


def rule_of(function: Any) -> Rule | None:
    """The rule behind a function that `@rule` returned."""
    found = getattr(function, "rule", None)
    return found if isinstance(found, Rule) and found.function is function else None
