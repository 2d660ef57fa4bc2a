"""Names the op behind a NaN or an infinity. That needs no oracle, only the program's own values."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.origins import places, remedies, zeros
from refgrad.certifier.origins.definitions import Definition
from refgrad.certifier.origins.replay import Loop, Run
from refgrad.certifier.origins.tagging import Tagged, is_backward
from refgrad.certifier.origins.trails import Element, broadcast_index, trail
from refgrad.certifier.origins.visiting import Recorder, lengths
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.failures import Raised
from refgrad.certifier.tracing.layout import Leaf, Vector
from refgrad.certifier.tracing.opening import KERNEL
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact

WITH_THE_USERS_CODE = {"while", "pallas_call", "shard_map"}
SPELLED = {"select_n": "where", "integer_pow": "pow", "add_any": "add"}


def origin(
    trial: Trial, cotangent: Vector, result: int, index: tuple[int, ...], eager: bool = False
) -> tuple[Origin, set[Leaf]] | None:
    """That of one element of the results and the gradients, which are numbered in that order; and
    the arrays whose gradients it can reach. `eager` is for a NaN that only such a run has."""
    if trial.subject.function.jaxpr is None:
        return None
    with trial.subject.on_device():
        try:
            tagged = Tagged(trial.subject, eager)
        except Raised:  # a rule that can be differentiated only where it was called
            return None
        if not all(map(jaxprs.is_on_arrays, (jaxpr := tagged.jaxpr).eqns)):
            return None  # a second run could disturb a ref
        given = [*trial.variables, *trial.constants, *trial.cotangent_arrays(cotangent)]
        args = [
            np.asarray(x, t.dtype) if is_inexact(t) else x for x, t in zip(given, jaxpr.in_avals)
        ]
        start = Element(Run(jaxpr, args), jaxpr.outvars[result], index)
        if np.isfinite(start.value):  # the compiler fuses operations, and then rounds less often
            return None
        *_, source = elements = list(trail(start, lambda x: ~np.isfinite(x)))
        steps = [x for x in elements if _computes(x, source) and tagged.spot(x.eqns)]
        if source.maker is None and np.isinf(source.value):  # a mask, harmless until it is a NaN
            steps = [x for x in steps if np.isnan(x.value)] or steps
        if not steps:
            return None
        reached = jaxprs.downstream(jaxpr, steps[-1].eqns[0])
        gradients = zip(trial.inputs.leaves, jaxpr.outvars[len(trial.outputs.leaves) :])
        spoilt = {leaf for leaf, var in gradients if id(var) in reached}
        return _Culprit(trial, tagged, steps, source).origin(), spoilt


def _computes(element: Element, source: Element) -> bool:
    """A cast only hands a value on, unless it is what overflows."""
    eqn = element.maker
    return eqn is not None and (element is source or eqn.primitive.name not in jaxprs.MOVES)


@dataclass(frozen=True)
class _Call:
    """What the user's op was given and what it gave, at the element in question."""

    iteration: tuple[int, ...]
    operands: list[Any]
    result: Any


class _Culprit:
    """The last of `steps`, which lead back from the result. `source` is where their trail ends."""

    def __init__(self, trial: Trial, tagged: Tagged, steps: list[Element], source: Element) -> None:
        self.trial, self.tagged, self.steps, self.source = trial, tagged, steps, source
        self.element = steps[-1]
        self.eqn = self.element.eqns[-1]  # what ran
        self.spot = tagged.spot(self.element.eqns)
        self.written = self.spot[-1]  # what the user wrote, of which `eqn` may be the slope
        self.rule = Definition.of(self.written)
        self.is_within = bool(self.rule) or self.written.primitive.name in WITH_THE_USERS_CODE

    def origin(self) -> Origin:
        rule, spot, jaxpr = self.rule, self.spot, self.trial.subject.function.jaxpr
        assert jaxpr
        custom = rule if rule and not rule.is_jaxs else None
        op = _name(self.eqn if self.is_within else self.written)
        around = [*places.jax_functions(spot), *([rule.name] if rule and not custom else [])][:1]
        summary = self._summary() + "".join(f", inside {f}" for f in around if f != op)
        if custom:
            given = f", given {_numbers(self.call.operands)}" if self.call else ""
            summary += f", in the rule {custom.name}{given}"
        if argument := self._argument():
            summary += f". That comes from {argument}, which is {_numbers([self.source.value])}"
        if self._is_unwritten():
            summary += ". That comes from unwritten memory, or from beyond an array's edge"
        unstopped = zeros.unstopped(self.tagged, self.steps)
        where = places.place([*spot, self.eqn] if self.is_within and not rule else spot)
        where["layer"] = places.place(spot)["layer"]  # without the tags
        return Origin(
            "nan",
            custom.name if custom else op,
            summary,
            str(unstopped or ""),
            self._remedy([*around, op], unstopped),
            **where,
            in_rule=custom.line(self.element.eqns[::-1], spot) if custom else None,
            near=places.nearest_parameter(jaxpr, spot, self.trial.inputs),
            iteration=(*(self.call.iteration if self.call else self.iteration), *self._within()),
        )

    @cached_property
    def is_slope(self) -> bool:
        if self.is_within:
            return False
        if self.call:
            return bool(np.isfinite(self.call.result))
        return self.eqn.primitive is not self.written.primitive or is_backward(self.element.eqns)

    def _summary(self) -> str:
        element, value = self.element, _numbers([self.element.value])
        if self.is_within and _works_on(self.eqn, element):
            return f"{_applied(self.eqn, [x.value for x in element.operands()])} is {value}"
        if self.is_within:
            return f"{_name(self.eqn)} gives {value}"
        if not self.call:
            what = f"{'the slope of ' * self.is_slope}{_name(self.written)}"
            return f"{what} is {value}" + f" at {list(element.index)}" * bool(element.index)
        applied = _applied(self.written, self.call.operands)
        if self.is_slope:
            return f"the slope of {applied} is not finite"
        return f"{applied} is {_numbers([self.call.result])}"

    def _is_unwritten(self) -> bool:
        """Whether the trail ends at what a kernel was given in place of data."""
        maker = self.source.maker
        filled = maker is None or maker.primitive.name == "gather"
        in_kernel = KERNEL in places.scopes(self.element.eqns, "Transform")
        return in_kernel and filled and bool(np.isnan(self.source.value)) and not self._argument()

    def _remedy(self, names: list[str], unstopped: zeros.Unstopped | None) -> str:
        if self._is_unwritten():
            return remedies.FOR_UNWRITTEN
        if self._argument() and np.isnan(self.source.value):
            return remedies.FOR_PADDING
        return remedies.for_nan(names, unstopped, self.is_slope)

    def _argument(self) -> str:
        """The given element that was already not finite, if there is one."""
        source, run = self.source, self.source.run
        if source.maker or run.entry or isinstance(source.var, Literal) or not source.index:
            return ""
        names = dict(zip(run.jaxpr.invars, self.trial.subject.arguments.names))
        return f"{names.get(source.var, 'a constant at ')}{list(source.index)}"

    @cached_property
    def loops(self) -> list[tuple[JaxprEqn, Any, int]]:
        """Each loop around the culprit, the spot that it stands for, and its iteration."""
        eqns = self.element.eqns
        return [
            (entry.eqn, self.tagged.spot(eqns[: n + 1]), loop.iteration(entry.turn))
            for n, entry in enumerate(self.element.run.entries)
            if entry.turn is not None and isinstance(loop := entry.run.inside(entry.eqn), Loop)
        ]

    @cached_property
    def iteration(self) -> tuple[int, ...]:
        """Of each of the function's scans. Autodiff hoists what is the same in every iteration."""
        found = {spot: iteration for _, spot, iteration in self.loops}
        scans = (n for n, eqn in enumerate(self.spot, 1) if eqn.primitive.name == "scan")
        return tuple(found.get(self.spot[:n], 0) for n in scans)

    def _within(self) -> list[int]:
        """The iterations of the loops inside the spot. A kernel's grid is none of the user's."""
        inner = ((eqn, n) for eqn, spot, n in self.loops if spot == self.spot and self.is_within)
        return [n for eqn, n in inner if KERNEL not in places.scopes([eqn], "Transform")]

    @cached_property
    def call(self) -> _Call | None:
        """The first call that has the operands of the one in which the culprit was found."""
        if not _works_on(self.written, self.element):
            return None

        def keep(inputs: list, outputs: list) -> list:
            arrays = map(jnp.asarray, [*inputs, outputs[0]])
            return [x[broadcast_index(self.element.index, x.shape)] for x in arrays]

        trial, spot, shape = self.trial, self.spot, lengths(self.spot)
        recorder = Recorder(trial.subject, {spot: np.arange(math.prod(shape))}, keep)
        numbers, (*operands, results) = recorder(trial.variables, trial.constants)[spot]
        rows = np.flatnonzero(
            numbers == (np.ravel_multi_index(self.iteration, shape) if shape else 0)
        )
        if not rows.size:
            return None
        row = rows[0]
        same = np.all([x == x[row] for x in operands], 0)
        first = np.unravel_index(numbers[same.argmax() if same.any() else row], shape)
        return _Call(tuple(map(int, first)), [x[row] for x in operands], results[row])


def _works_on(eqn: JaxprEqn, element: Element) -> bool:
    """Whether the equation is elementwise, on arrays of the shape of this element's."""
    result: Any = eqn.outvars[0].aval
    return jaxprs.is_elementwise(eqn) and result.shape == element.var.aval.shape


def _name(eqn: JaxprEqn) -> str:
    return SPELLED.get(eqn.primitive.name, eqn.primitive.name)


def _applied(eqn: JaxprEqn, operands: list[Any]) -> str:
    if eqn.primitive.name == "convert_element_type":
        return f"{eqn.params['new_dtype']}({_numbers(operands)})"
    exponent = [eqn.params["y"]] if eqn.primitive.name == "integer_pow" else []
    return f"{_name(eqn)}({_numbers([*operands, *exponent])})"


def _numbers(values: list[Any]) -> str:
    numbers = (np.asarray(x).item() for x in values)
    spelled = (f"{x:.6g}" if isinstance(x, float | complex) else str(x) for x in numbers)
    return ", ".join(spelled).replace("nan", "NaN")
