"""Turns a call into a function of its arrays, for the certifier or for JAX's transformations."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from refgrad.core.dtypes import is_inexact
from refgrad.core.op import Op, Role
from refgrad.core.partition import partition


class OnArrays:
    """`function(*args, **kwargs)` as `call(*call.args)`, whose parameters keep their names.

    If the function takes the arguments of an `op`, its options are bound, and `call.args` are the
    others in the order of the op's signature. Otherwise every positional argument keeps its place,
    the keywords that hold floats follow, and the other keywords are bound.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        op: Op | None = None,
    ) -> None:
        self._function, self._op, self._count = function, op, len(args)
        self._given: dict[Any, Any]  # by name, or by position where there is no op
        self._free: list[Any]
        if op:
            self._given = op.signature.bind(*args, **kwargs).arguments
            self._free = names = [n for n in self._given if op.roles[n] is not Role.OPTION]
        else:
            self._given = {**dict(enumerate(args)), **kwargs}
            keywords = [name for name, x in kwargs.items() if partition(x, is_inexact)[0]]
            self._free = [*range(len(args)), *keywords]
            names = _positional_names(function)[: len(args)]
            names += keywords if len(names) == len(args) else []
        self.args = tuple(self._given[key] for key in self._free)
        self.arrays, self._rebuild = partition(self.args)
        self.__name__ = op.name if op else getattr(function, "__name__", type(function).__name__)
        self.__signature__ = _signature(names)

    def __call__(self, *args: Any) -> Any:
        given = self._given | dict(zip(self._free, args, strict=True))
        if self._op:
            bound = inspect.BoundArguments(self._op.signature, given)  # type: ignore[arg-type]
            return self._function(*bound.args, **bound.kwargs)
        by_position = [given.pop(position) for position in range(self._count)]
        return self._function(*by_position, **given)

    def flat(self, *arrays: Any) -> Any:
        """The call with others in place of `self.arrays`, which are the array leaves of `args`."""
        return self(*self._rebuild(arrays))

    def split(
        self, argnums: Collection[int] | None = None
    ) -> tuple[Callable[[list, list], list], list, list]:
        """A function from variables and constants to the float results, and those two lists.

        The variables are the float arrays in `argnums`, or in all of `args`.
        """
        varies = [
            is_inexact(x) and (argnums is None or argnum in argnums)
            for argnum, argument in enumerate(self.args)
            for x in partition(argument)[0]
        ]

        def function(variables: list, constants: list) -> list:
            supply = {True: iter(variables), False: iter(constants)}
            return partition(self.flat(*(next(supply[v]) for v in varies)), is_inexact)[0]

        variables = [x for x, v in zip(self.arrays, varies) if v]
        return function, variables, [x for x, v in zip(self.arrays, varies) if not v]


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """`None` if there is none, as in an extension, or if an annotation's name is undefined."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError, NameError):  # fmt: skip
        return None


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = (signature_of(function) or inspect.Signature()).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _signature(names: Iterable[str]) -> inspect.Signature:
    """Up to the first name that cannot be a parameter's, since `**kwargs` takes any string."""
    parameters: dict[str, inspect.Parameter] = {}
    for name in names:
        if name in parameters or not name.isidentifier():
            break
        parameters[name] = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
    return inspect.Signature(list(parameters.values()))
