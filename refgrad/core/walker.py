"""The one way in which refgrad runs a jaxpr again, so that a subclass can change what it does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call", "linear_call"}
CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_vmap_call", *CUSTOM_RULES}


@dataclass(eq=False)
class Cell:
    """A mutable array. Loops and branches carry the values of the cells that they are given."""

    value: Any


def live(jaxpr: Jaxpr, results: Sequence[Any] | None = None) -> list[JaxprEqn]:
    """The equations that have an effect or that the results, by default all, depend on."""
    needed, kept = set(map(id, jaxpr.outvars if results is None else results)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or needed.intersection(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every live equation, nested ones included."""
    for eqn in live(jaxpr):
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def value_of(literal: Literal) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)  # type: ignore[attr-defined]


class Walker:
    """Calls are inlined, and a custom rule gives way to its primal."""

    counts = False  # whether `in_turn` is told each iteration of a scan

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        """`args` may include the values of the jaxpr's constants, as `run_scoped`'s do."""
        variables = [*jaxpr.constvars, *jaxpr.invars]
        constants = map(self.constant, jaxpr.consts[: len(variables) - len(args)])
        values = dict(zip(variables, [*constants, *args], strict=True))

        def read(var: Any) -> Any:
            return self.constant(value_of(var)) if isinstance(var, Literal) else values[var]

        for eqn in live(jaxpr):
            values.update(zip(eqn.outvars, self.step(eqn, [read(var) for var in eqn.invars])))
        return [read(var) for var in jaxpr.outvars]

    def constant(self, x: Any) -> Any:
        return x

    def dtype(self, dtype: Any) -> Any:
        return dtype

    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        match eqn.primitive.name:
            case name if name in CALLS:
                return self.run(next(filter(_is_jaxpr, eqn.params.values())), inputs)
            case "scan":
                return self.scan(eqn, inputs)
            case "cond":
                return self.cond(eqn.params["branches"], *inputs)
            case "while":
                return self.loop(eqn, inputs)
        return self.primitive(eqn, inputs)

    def primitive(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        return bind(eqn, inputs, {key: self.parameter(key, x) for key, x in eqn.params.items()})

    def parameter(self, key: str, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return self.dtype(value)
        if isinstance(value, tuple) and any(map(_is_jaxpr, value)):
            items = [self.parameter(key, item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if not _is_jaxpr(value):
            return value
        types = [jax.ShapeDtypeStruct(x.aval.shape, self.dtype(x.aval.dtype)) for x in value.invars]
        return jax.make_jaxpr(lambda *args: self.body(value, args))(*types)

    def body(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        """Runs the jaxpr of a primitive such as `reduce`, which cannot close over anything."""
        return self.run(jaxpr, args)

    def scan(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        constants, start, rows = map(list, eqn.params["ft_in"].update(inputs).unpack())
        cells = cells_in(constants)
        numbers = lax.iota(np.int32, eqn.params["length"]) if self.counts else None

        def turn(carry: tuple[list, list], row: tuple) -> tuple[tuple[list, list], list]:
            _fill(cells, carry[1])
            walker = self.in_turn(row[1])
            outputs = walker.inside(eqn.params["jaxpr"], [*constants, *carry[0], *row[0]])
            return (outputs[: len(start)], _contents(cells)), outputs[len(start) :]

        options = {key: eqn.params[key] for key in ("length", "reverse")}
        first = start, _contents(cells)
        (end, contents), stacked = lax.scan(turn, first, (rows, numbers), **options)
        _fill(cells, contents)
        return [*end, *stacked]

    def in_turn(self, index: Any) -> Self:
        return self

    def cond(self, branches: Sequence[Jaxpr], index: Any, *operands: Any) -> list[Any]:
        cells = cells_in(operands)
        before = _contents(cells)

        def taking(branch: Jaxpr) -> Callable[[], tuple[list, list]]:
            def run() -> tuple[list, list]:
                _fill(cells, before)
                return self.inside(branch, operands), _contents(cells)

            return run

        outputs, contents = lax.switch(index, list(map(taking, branches)))
        _fill(cells, contents)
        return outputs

    def loop(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        cells = cells_in(inputs)
        tests, steps, start = loop_operands(eqn, inputs)

        def going(carry: tuple[list, list]) -> Any:
            _fill(cells, carry[1])
            return self.inside(eqn.params["cond_jaxpr"], [*tests, *carry[0]])[0]

        def turn(carry: tuple[list, list]) -> tuple[list, list]:
            flags = going(carry)
            after = self.inside(eqn.params["body_jaxpr"], [*steps, *carry[0]])
            return chosen(flags, after, carry[0]) if flags.ndim else after, _contents(cells)

        end, contents = lax.while_loop(lambda c: going(c).any(), turn, (start, _contents(cells)))
        _fill(cells, contents)
        return end

    def inside(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        """Runs the body of a loop or a branch."""
        return self.run(jaxpr, args)


def bind(eqn: JaxprEqn, inputs: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def loop_operands(eqn: JaxprEqn, inputs: Sequence[Any]) -> tuple[list, list, list]:
    """A `while`'s constants for its test and for its body, and its first carry."""
    tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    return list(inputs[:tests]), list(inputs[tests : tests + steps]), list(inputs[tests + steps :])


def chosen(flags: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """`new` where the flag is set. A loop under `vmap` has one flag for each member."""
    return [
        lax.select(lax.broadcast_in_dim(flags, jnp.shape(a), range(flags.ndim)), a, b)
        for a, b in zip(new, old)
    ]


def cells_in(values: Sequence[Any]) -> list[Cell]:
    return list(dict.fromkeys(x for x in values if isinstance(x, Cell)))


def _contents(cells: list[Cell]) -> list[Any]:
    return [cell.value for cell in cells]


def _fill(cells: list[Cell], values: list[Any]) -> None:
    for cell, value in zip(cells, values):
        cell.value = value


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr)
