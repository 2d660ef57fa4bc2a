"""Runs a program so that any value in it can be looked at, in any turn of its loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from refgrad.certifier.tracing.devices import to_host
from refgrad.certifier.tracing.doubles import QUICK_TO_COMPILE
from refgrad.core.walker import CALLS, Walker, bind, live, loop_operands, value_of

KEPT_BYTES = 2**27  # of one loop's carries; those between the kept ones are computed again


def evaluate(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    return _compiled(eqn.primitive, tuple(eqn.params.items()))(*inputs)


@lru_cache(1024)
def _compiled(primitive: Any, params: tuple) -> Any:
    def run(*inputs: Any) -> list[Any]:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
        return list(outputs) if primitive.multiple_results else [outputs]

    return jax.jit(run, compiler_options=QUICK_TO_COMPILE)


@dataclass(frozen=True)
class Entry:
    """How a body was entered: by which equation of which run, and in which turn of a loop."""

    run: Run
    eqn: JaxprEqn
    turn: int | None = None


class Run:
    """Every value of one jaxpr. The bodies in it are run this way only when asked for."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Any], entry: Entry | None = None) -> None:
        self.jaxpr, self.entry = jaxpr, entry
        self.makers = {var: eqn for eqn in live(jaxpr) for var in eqn.outvars}
        variables = [*jaxpr.constvars, *jaxpr.invars, *self.makers]
        self.values = dict(zip(variables, [*jaxpr.consts, *args, *_every_value(jaxpr)(*args)]))
        self.inside = cache(self._inside)

    def read(self, var: Any) -> Any:
        return value_of(var) if isinstance(var, Literal) else self.values[var]

    def inputs(self, eqn: JaxprEqn) -> list[Any]:
        return list(map(self.read, eqn.invars))

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        """The outermost first."""
        return (*self.entry.run.entries, self.entry) if self.entry else ()

    def _inside(self, eqn: JaxprEqn) -> Run | Loop:
        bodies, inputs = list(jaxprs_in_params(eqn.params)), self.inputs(eqn)
        if eqn.primitive.name == "cond":
            return Run(bodies[int(inputs[0])], inputs[1:], Entry(self, eqn))
        return (
            Run(bodies[0], inputs, Entry(self, eqn))
            if eqn.primitive.name in CALLS
            else Loop(self, eqn)
        )


def has_body(eqn: JaxprEqn) -> bool:
    """Whether a run can go inside. A `while` under `vmap` has no one number of turns."""
    if eqn.primitive.name == "while":
        return not eqn.params["cond_jaxpr"].out_avals[0].shape
    return eqn.primitive.name in (*CALLS, "cond", "scan")


class Loop:
    """A `scan` or a `while`. Turns are counted in the order in which they run."""

    def __init__(self, run: Run, eqn: JaxprEqn) -> None:
        self.run, self.eqn, inputs = run, eqn, run.inputs(eqn)
        if eqn.primitive.name == "scan":
            self.body = eqn.params["jaxpr"]
            self.constants, carry, rows = map(list, eqn.params["ft_in"].update(inputs).unpack())
        else:
            self.body, rows = eqn.params["body_jaxpr"], []
            self.tests, self.constants, carry = loop_operands(eqn, inputs)
        self.rows, self.carried = list(map(to_host, rows)), len(carry)
        self.turns, self.stride, self.kept = 0, 1, {0: carry}
        size = sum(x.size * x.dtype.itemsize for x in carry)
        while self._goes_on(carry):
            carry = self._after(self.turns, carry)
            self.turns += 1
            if self.turns % self.stride == 0:
                self.kept[self.turns] = carry
            if len(self.kept) > 2 and len(self.kept) * size > KEPT_BYTES:
                self.stride *= 2
                self.kept = {n: x for n, x in self.kept.items() if n % self.stride == 0}

    def iteration(self, turn: int) -> int:
        """The row that a turn reads, from the turn; and the turn, from the row."""
        return self.eqn.params["length"] - 1 - turn if self.eqn.params.get("reverse") else turn

    def carry(self, turn: int) -> list[Any]:
        """What goes into a turn."""
        first = turn - turn % self.stride
        carry = self.kept[first]
        for earlier in range(first, turn):
            carry = self._after(earlier, carry)
        return carry

    def turn(self, turn: int, carry: list[Any] | None = None) -> Run:
        rows = (x[self.iteration(turn)] for x in self.rows)
        args = [*self.constants, *(carry or self.carry(turn)), *rows]
        return Run(self.body, args, Entry(self.run, self.eqn, turn))

    def _after(self, turn: int, carry: list[Any]) -> list[Any]:
        return list(map(self.turn(turn, carry).read, self.body.outvars[: self.carried]))

    def _goes_on(self, carry: list[Any]) -> bool:
        if test := self.eqn.params.get("cond_jaxpr"):
            return bool(Run(test, [*self.tests, *carry]).read(test.outvars[0]))
        return self.turns < self.eqn.params["length"]


@lru_cache(64)
def _every_value(jaxpr: Jaxpr) -> Any:
    def run(*args: Any) -> list[Any]:
        made: list[Any] = []

        class Keeping(Walker):
            def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
                made.extend(outputs := bind(eqn, inputs, eqn.params))
                return outputs

        Keeping().run(jaxpr, args)
        return made

    return jax.jit(run, compiler_options=QUICK_TO_COMPILE)
