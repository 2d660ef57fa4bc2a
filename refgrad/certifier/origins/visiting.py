"""Runs the user's function again with its rules intact, and lets a visitor at each step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from refgrad.certifier.tracing import devices
from refgrad.certifier.tracing.opening import taken
from refgrad.certifier.tracing.program import Flat, Program
from refgrad.certifier.tracing.subject import Subject
from refgrad.core.dtypes import converted
from refgrad.core.walker import CALLS, CUSTOM_RULES, Walker, bind, live

type Spot = tuple[JaxprEqn, ...]  # a step of the function, after the calls and loops that hold it
type Visit = Callable[[Spot, tuple[Array, ...], list], list]  # the spot, its iteration, its inputs

TRANSPARENT = CALLS - CUSTOM_RULES | {"scan", "cond"}


def spots(jaxpr: Jaxpr, platform: str, around: Spot = ()) -> Iterator[Spot]:
    """In the program's order."""
    for eqn in live(jaxpr):
        if eqn.primitive.name not in TRANSPARENT:
            yield *around, eqn
            continue
        if eqn.params.get("length") == 0:
            continue
        bodies = list(jaxprs_in_params(eqn.params))
        if platforms := eqn.params.get("branches_platforms"):
            bodies = [bodies[taken(platform, platforms)]]
        for body in bodies[:1] if eqn.primitive.name in CALLS else bodies:
            yield from spots(body, platform, (*around, eqn))


def lengths(spot: Spot) -> tuple[int, ...]:
    """Of the loops around a spot."""
    return tuple(eqn.params["length"] for eqn in spot[:-1] if eqn.primitive.name == "scan")


def as_written(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """A rule may rely on a weak type, which an array that has been stored has lost."""
    types: list[Any] = [var.aval for var in eqn.invars]
    if eqn.primitive.name in CUSTOM_RULES:
        inputs = [
            converted(jnp.asarray(x), like.dtype, True) if getattr(like, "weak_type", False) else x
            for x, like in zip(inputs, types)
        ]
    with eqn.ctx.manager:
        return bind(eqn, inputs, eqn.params)


@dataclass(frozen=True)
class Visitor(Walker):
    visit: Visit
    platform: str
    around: Spot = ()
    iteration: tuple[Array, ...] = ()

    counts = True

    @classmethod
    def of(cls, subject: Subject, visit: Visit) -> Flat:
        """The subject's function, with each step replaced by a visit."""
        visitor, jaxpr = cls(visit, devices.platform_name(subject.device)), subject.function.jaxpr
        assert jaxpr is not None
        return lambda variables, constants: visitor.run(jaxpr, [*variables, *constants])

    def in_turn(self, index: Array) -> Self:
        return replace(self, iteration=(*self.iteration, index))

    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        inner = replace(self, around=(*self.around, eqn))
        if platforms := eqn.params.get("branches_platforms"):
            return inner.run(eqn.params["branches"][taken(self.platform, platforms)], inputs[1:])
        if eqn.primitive.name in TRANSPARENT:
            return Walker.step(inner, eqn, inputs)
        return self.visit(inner.around, self.iteration, inputs)


class Recorder:
    """A compiled forward pass that keeps values at some spots, in some of their iterations.

    Iterations are numbered through all the loops around a spot, as `np.ravel_multi_index` does.
    """

    def __init__(
        self,
        subject: Subject,
        wanted: Mapping[Spot, np.ndarray],
        keep: Callable[[list, list], list] = lambda inputs, outputs: inputs,
    ) -> None:
        self.subject, self.wanted, self.keep = subject, wanted, keep
        self.program = Program(self._run, subject.example, subject.on_device)

    def __call__(self, variables: list, constants: list) -> dict[Spot, tuple[np.ndarray, list]]:
        """For each spot, the wanted iterations that reached it, and the values stacked by those."""
        tables = jax.tree.map(devices.to_host, self.program(variables, constants))
        return {
            spot: (numbers[reached], [column[np.flatnonzero(reached)] for column in columns])
            for (spot, numbers), (reached, *columns) in zip(self.wanted.items(), tables)
        }

    def _run(self, variables: list, constants: list) -> list[list]:
        tables = {
            spot: self._table(spot, len(numbers) + 1) for spot, numbers in self.wanted.items()
        }

        def visit(spot: Spot, iteration: tuple[Array, ...], inputs: list) -> list:
            outputs = as_written(spot[-1], inputs)
            if spot in tables:
                rows = np.full(math.prod(lengths(spot)), len(self.wanted[spot]))  # a spare row
                rows[self.wanted[spot]] = range(len(self.wanted[spot]))
                row = jnp.asarray(rows.reshape(lengths(spot)))[iteration] if iteration else 0
                for column, x in zip(tables[spot], [True, *self.keep(inputs, outputs)]):
                    if column.size:
                        column[row] = jnp.asarray(x)
            return outputs

        Visitor.of(self.subject, visit)(variables, constants)
        return [[jax.freeze(column)[:-1] for column in table] for table in tables.values()]

    def _table(self, spot: Spot, rows: int) -> list[Any]:
        inputs, outputs = ([x.aval for x in xs] for xs in (spot[-1].invars, spot[-1].outvars))
        types = [np.True_, *jax.eval_shape(self.keep, inputs, outputs)]
        return [jax.new_ref(jnp.zeros((rows, *x.shape), x.dtype)) for x in types]
