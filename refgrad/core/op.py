"""An op: what a function computes, and the cases that exercise it."""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import jax

from refgrad.core.cases import Case
from refgrad.core.dtypes import FLOATS
from refgrad.core.types import DISCRETE


class Role(Enum):
    OPERAND = auto()  # traced, promoted and differentiated
    DISCRETE = auto()  # traced only
    OPTION = auto()  # static


@dataclass(frozen=True)
class Limitation:
    """A backend and dtype on which an op cannot run. `None` stands for all of them."""

    reason: str
    backend: str | None = None
    dtype: str | None = None


@dataclass(frozen=True, eq=False)
class Op[**P, R]:
    forward: Callable[P, R]
    cases: Sequence[Case]
    dtypes: tuple[str, ...]
    limitations: Sequence[Limitation]
    twin: Callable[..., Any]
    promote: bool
    widen: bool
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.forward(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.forward.__name__

    @property
    def family(self) -> str:
        return self.forward.__module__.rpartition(".")[2]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.forward, eval_str=True)

    @cached_property
    def roles(self) -> dict[str, Role]:
        return {name: role_of(p) for name, p in self.signature.parameters.items()}

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every parameter's value by name, defaults included."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def evaluate(self, arguments: dict[str, Any]) -> R:
        """The plain forward on what `bind` returned."""
        bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
        return self.forward(*bound.args, **bound.kwargs)

    def cases_for(self, dtype: str) -> list[Case]:
        return [c for c in self.cases if dtype in self.dtypes and dtype in (c.dtypes or [dtype])]

    def limitation(self, backend: str, dtype: str) -> Limitation | None:
        applies = (
            limitation
            for limitation in self.limitations
            if limitation.backend in (None, backend) and limitation.dtype in (None, dtype)
        )
        return next(applies, None)


def op[**P, R](
    cases: Sequence[Case],
    *,
    dtypes: tuple[str, ...] = FLOATS,
    limitations: Sequence[Limitation] = (),
    twin: Callable[..., Any] | None = None,
    promote: bool = True,
    widen: bool = True,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Declare an op by its plain forward.

    Annotations give each parameter its role. `Array` and `ArrayLike` (or a sequence of them, or
    `None`) are differentiable operands; `IntArray`, `BoolArray` and `KeyArray` are traced but not
    differentiated; anything else is a static option. Without an annotation, a positional
    parameter with no default is an operand.

    Args:
        cases: the calls on which the op is tested, certified, timed and exported.
        dtypes: the dtypes in which the cases are drawn.
        limitations: where the op cannot run, and why.
        twin: what a JAX user would write instead, if not the forward. Benchmarks race against it.
        promote: whether operands reach the forward and the rule in their common dtype.
        widen: whether half-precision operands and cotangents reach them as float32.
        prepare: sees the given arguments by name before they are traced, and returns replacements
            for some. It can read concrete values, and keep one out of the trace as `Static`.
    """
    if callable(cases):
        raise TypeError("@op needs its cases: write @op(cases=[...])")
    return lambda forward: Op(
        forward, cases, dtypes, limitations, twin or forward, promote, widen, prepare
    )


def role_of(parameter: inspect.Parameter) -> Role:
    if parameter.annotation is parameter.empty:
        optional = parameter.default is not parameter.empty
        return Role.OPTION if optional or parameter.kind is parameter.KEYWORD_ONLY else Role.OPERAND
    parts = list(parts_of(parameter.annotation))
    if DISCRETE in parts:
        return Role.DISCRETE
    return Role.OPERAND if jax.Array in parts else Role.OPTION


def parts_of(annotation: Any) -> Iterator[Any]:
    """An annotation and all that is nested in it."""
    yield annotation
    if isinstance(annotation, typing.TypeAliasType):
        yield from parts_of(annotation.__value__)
    for part in typing.get_args(annotation):
        yield from parts_of(part)
