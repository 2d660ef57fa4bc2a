"""Runs a program one operation at a time, so that any value in it can be looked at."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from refgrad.certifier.tracing.doubles import QUICK_TO_COMPILE
from refgrad.core.walker import CALLS, live, loop_operands, value_of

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
    """Every value of one jaxpr. Of a loop in it, a turn is run this way only when asked for."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Any], entry: Entry | None = None) -> None:
        self.jaxpr, self.entry = jaxpr, entry
        self.values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args]))
        self.makers: dict[Any, JaxprEqn] = {}
        self.bodies: dict[JaxprEqn, Run] = {}
        self.loops: dict[JaxprEqn, Loop] = {}
        for eqn in live(jaxpr):
            self.values.update(zip(eqn.outvars, self._step(eqn, self.inputs(eqn))))
            self.makers.update(dict.fromkeys(eqn.outvars, eqn))

    def read(self, var: Any) -> Any:
        return value_of(var) if isinstance(var, Literal) else self.values[var]

    def inputs(self, eqn: JaxprEqn) -> list[Any]:
        return list(map(self.read, eqn.invars))

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        """The outermost first."""
        return (*self.entry.run.entries, self.entry) if self.entry else ()

    def _step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        if name == "scan" or (name == "while" and not eqn.params["cond_jaxpr"].out_avals[0].shape):
            self.loops[eqn] = Loop(self, eqn)
            return self.loops[eqn].outputs
        if name == "cond":
            body, inputs = bodies[int(inputs[0])], inputs[1:]
        elif name in CALLS:
            body = bodies[0]
        else:
            return evaluate(eqn, inputs)
        run = self.bodies[eqn] = Run(body, inputs, Entry(self, eqn))
        return list(map(run.read, body.outvars))


class Loop:
    """A `scan` or a `while`, with a compiled body. Turns are counted in the order they run."""

    def __init__(self, run: Run, eqn: JaxprEqn) -> None:
        self.run, self.eqn, inputs = run, eqn, run.inputs(eqn)
        if eqn.primitive.name == "scan":
            self.body = eqn.params["jaxpr"]
            self.constants, start, rows = map(list, eqn.params["ft_in"].update(inputs).unpack())
        else:
            self.body, rows = eqn.params["body_jaxpr"], []
            self.tests, self.constants, start = loop_operands(eqn, inputs)
        self.rows = [np.asarray(x) if isinstance(x.dtype, np.dtype) else x for x in rows]
        self.carried, self.stride, self.kept = len(start), 1, {0: start}
        self.outputs = self._run(start)

    def iteration(self, turn: int) -> int:
        """The row that a turn reads, from the turn; and the turn, from the row."""
        return self.turns - 1 - turn if self.eqn.params.get("reverse") else turn

    def carry(self, turn: int) -> list[Any]:
        """What goes into a turn."""
        first = turn - turn % self.stride
        carry = self.kept[first]
        for earlier in range(first, turn):
            carry = self._step(*self._args(earlier, carry))[: self.carried]
        return carry

    def inside(self, turn: int) -> Run:
        return Run(self.body, self._args(turn, self.carry(turn)), Entry(self.run, self.eqn, turn))

    def _run(self, carry: list[Any]) -> list[Any]:
        self.turns, results = self.eqn.params.get("length"), []
        size = sum(x.size * x.dtype.itemsize for x in carry)
        for turn in count():
            if turn == self.turns or (
                self.turns is None and not self._test(*self.tests, *carry)[0]
            ):
                break
            outputs = self._step(*self._args(turn, carry))
            carry = outputs[: self.carried]
            results.append(outputs[self.carried :])
            if (turn + 1) % self.stride == 0:
                self.kept[turn + 1] = carry
            if len(self.kept) > 2 and len(self.kept) * size > KEPT_BYTES:
                self.stride *= 2
                self.kept = {t: x for t, x in self.kept.items() if t % self.stride == 0}
        self.turns = turn
        results = results[::-1] if self.eqn.params.get("reverse") else results
        if not results:
            return evaluate(self.eqn, self.run.inputs(self.eqn))
        return [*carry, *(_stacked(column) for column in zip(*results))]

    def _args(self, turn: int, carry: list[Any]) -> list[Any]:
        return [*self.constants, *carry, *(x[self.iteration(turn)] for x in self.rows)]

    @cached_property
    def _step(self) -> Any:
        return _jitted(self.body)

    @cached_property
    def _test(self) -> Any:
        return _jitted(self.eqn.params["cond_jaxpr"])


@lru_cache(64)
def _jitted(jaxpr: Jaxpr) -> Any:
    return jax.jit(partial(jax.core.eval_jaxpr, jaxpr, jaxpr.consts))


def _stacked(rows: Sequence[Any]) -> Any:
    return np.stack(rows) if isinstance(rows[0].dtype, np.dtype) else jax.numpy.stack(rows)
