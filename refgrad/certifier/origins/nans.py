"""Names the op behind a NaN or an infinity. That needs no oracle, only the program's own values."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.origins import places, remedies
from refgrad.certifier.origins.replay import Run
from refgrad.certifier.origins.sites import Definition
from refgrad.certifier.origins.trails import MATRIX_ROUTINES, Element, broadcast_index, trail
from refgrad.certifier.origins.visiting import Recorder, Spot, Visitor, as_written, lengths
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.layout import Vector
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact
from refgrad.core.walker import equations

TAG = "refgrad spot "
# An operation with one of these parameters works across elements.
ACROSS = {"axes", "axis", "dimension", "dimension_numbers", "window_dimensions", "fft_type"}
SPELLED = {"select_n": "where", "integer_pow": "pow", "add_any": "add"}


def origin(trial: Trial, cotangent: Vector, result: int, index: tuple[int, ...]) -> Origin | None:
    """That of one element of the results and the gradients, which are numbered in that order."""
    subject = trial.subject
    if subject.function.jaxpr is None:
        return None
    tracer = _Tracer(trial)
    with subject.on_device():
        jaxpr = tracer.program()
        if any(
            not isinstance(v.aval, jax.core.ShapedArray) for e in equations(jaxpr) for v in e.invars
        ):
            return None  # a hidden program on refs, which a second run could disturb
        args = [*trial.variables, *trial.constants, *trial.cotangent_arrays(cotangent)]
        typed = [
            np.asarray(x, a.dtype) if is_inexact(a) else x for x, a in zip(args, jaxpr.in_avals)
        ]
        start = Element(Run(jaxpr, typed), jaxpr.outvars[result], index)
        if np.isfinite(start.value):  # the compiler's rounding differs from that of single steps
            return None
        return tracer.explain(list(trail(start, lambda x: ~np.isfinite(x))))


@dataclass(frozen=True)
class _Call:
    """What the user's op was given and gave, at the element in question."""

    iteration: tuple[int, ...]
    operands: list[Any]
    result: Any


class _Tracer:
    """Each step of the function is tagged, and JAX hands the tag on to that step's derivative."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.subject = trial, trial.subject
        self.spots: list[Spot] = []

    def program(self) -> Jaxpr:
        tagged = self.spots

        class Tagging(Visitor):
            def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
                tagged.append((*self.around, eqn))
                with jax.named_scope(f"{TAG}{len(tagged) - 1}"):
                    return super().step(eqn, inputs)

        function = Tagging.of(self.subject, lambda spot, _, inputs: as_written(spot[-1], inputs))
        jaxpr = jax.make_jaxpr(with_pullback(function))(*self.subject.pullback_example)
        return opened(jaxpr, self.subject.device, located=True) or jaxpr

    def spot(self, eqns: list[JaxprEqn]) -> Spot:
        tags = [name for name in places.scopes(eqns) if name.startswith(TAG)]
        return self.spots[int(tags[-1].removeprefix(TAG))] if tags else ()

    def explain(self, elements: list[Element]) -> Origin | None:
        """`elements` lead from the result back to the first that is not finite."""
        first = elements[-1]
        steps = [x for x in elements if x.maker and x.maker.primitive.name not in jaxprs.MOVES]
        steps = steps if first.maker is None or first in steps else [*steps, first]
        steps = [x for x in steps if self.spot(x.eqns)]
        if first.maker is None and np.isinf(first.value):  # a mask, harmless until it is a NaN
            steps = [x for x in steps if np.isnan(x.value)] or steps
        if not steps:
            return None
        culprit = steps[-1]
        spot, eqn = self.spot(culprit.eqns), culprit.eqns[-1]
        rule, holds_it = Definition.of(spot[-1]), _has_body(spot[-1])
        name = rule.name if rule else _name(eqn if holds_it else spot[-1])
        call = self._call(spot, culprit) if _is_elementwise(spot[-1], culprit) else None
        summary, is_slope = self._summary(culprit, spot, call, rule)
        around = places.jax_functions(spot)[:1]
        if around and around[0] != name:
            summary += f", inside {around[0]}"
        if given := self._argument(first):
            summary += f". That comes from {given}, which is {_number(first.value)}"
        cause = self._unstopped(steps)
        where = places.place([*spot, eqn] if holds_it and not rule else spot)
        inner = places.line_of(eqn) if rule else None
        assert self.subject.function.jaxpr
        return Origin(
            "nan",
            name,
            summary,
            cause,
            remedies.for_nan(
                [*around, name] if not rule or rule.is_jaxs else [_name(eqn)],
                masked=bool(cause),
                is_slope=is_slope,
                is_given=bool(given) and bool(np.isnan(first.value)),
            ),
            **where | {"layer": "/".join(places.scopes(spot))},
            in_rule=inner or rule.line if rule else None,
            near=places.nearest_parameter(self.subject.function.jaxpr, spot, self.trial.inputs),
            iteration=call.iteration if call else self._iteration(culprit, spot, holds_it),
        )

    def _summary(
        self, culprit: Element, spot: Spot, call: _Call | None, rule: Definition | None
    ) -> tuple[str, bool]:
        eqn, written = culprit.eqns[-1], spot[-1]
        if call and not rule:
            at = _applied(_name(written), call.operands, written)
            if np.isfinite(call.result):
                return f"the slope of {at} is not finite", True
            return f"{at} is {_number(call.result)}", False
        if not _has_body(written) and not rule:
            is_slope = eqn.primitive is not written.primitive or _is_backward(culprit)
            what = f"{'the slope of ' * is_slope}{_name(written)}"
            return f"{what} is {_number(culprit.value)} at {list(culprit.index)}", is_slope
        step = _name(eqn)
        if _is_elementwise(eqn, culprit):
            step = _applied(step, [x.value for x in culprit.operands()], eqn)
        summary = f"{step} is {_number(culprit.value)}"
        if rule:
            given = f", given {', '.join(map(_number, call.operands))}" if call else ""
            summary += f", in the rule {rule.name}{given}"
        return summary, False

    def _argument(self, first: Element) -> str:
        run = first.run
        if first.maker or run.entry or isinstance(first.var, Literal):
            return ""
        at = list(first.index) if first.index else ""
        if first.var not in run.jaxpr.invars:
            return f"a constant array's element {at}"
        return f"{self.subject.arguments.names[run.jaxpr.invars.index(first.var)]}{at}"

    def _iteration(self, element: Element, spot: Spot, inner_too: bool = False) -> tuple[int, ...]:
        """Of the function's loops, which autodiff may have hoisted the step out of, and of those
        inside its step."""
        outer = {spot[: n + 1]: 0 for n, eqn in enumerate(spot) if eqn.primitive.name == "scan"}
        inner, entries = [], element.run.entries
        for n, entry in enumerate(entries):
            if entry.turn is not None:
                iteration = entry.run.loops[entry.eqn].iteration(entry.turn)
                if (loop := self.spot([e.eqn for e in entries[: n + 1]])) in outer:
                    outer[loop] = iteration
                elif inner_too and spot[-1].primitive.name != "pallas_call":
                    inner.append(iteration)
        return *outer.values(), *inner

    def _call(self, spot: Spot, culprit: Element) -> _Call | None:
        """The first call with the operands of that in which the culprit was found."""

        def keep(inputs: list, outputs: list) -> list:
            return [
                x[broadcast_index(culprit.index, x.shape)]
                for x in map(jnp.asarray, [*inputs, outputs[0]])
            ]

        shape, trial = lengths(spot), self.trial
        recorder = Recorder(self.subject, {spot: np.arange(np.prod(shape, dtype=int))}, keep)
        numbers, (*operands, results) = recorder(trial.variables, trial.constants)[spot]
        found = np.ravel_multi_index(self._iteration(culprit, spot), shape) if shape else 0
        if found not in numbers:
            return None
        row = int(np.searchsorted(numbers, found))
        same = np.all([x == x[row] for x in operands], 0)
        first = numbers[same.argmax() if same.any() else row]
        iteration = tuple(map(int, np.unravel_index(first, shape)))
        return _Call(iteration, [x[row] for x in operands], results[row])

    def _unstopped(self, steps: list[Element]) -> str:
        """Why a zero on the way from the culprit did not stop it."""
        for step in reversed(steps):
            if np.isnan(step.value) and (zero := _zero_factor(step)):
                break
        else:
            return ""
        made = (x for x in trail(zero, lambda x: x == 0) if x.maker)
        backward = [step, *takewhile(_is_backward, made)]
        *_, stopper = (x for x in backward if x.eqns[-1].primitive.name not in SPREADING)
        spot, own = self.spot(stopper.eqns), self.spot(steps[-1].eqns)
        product = f"0 {'/ 0' if step.eqns[-1].primitive.name == 'div' and _is_finite(step) else '* ' + _spoiler(step, steps)} is NaN"
        if not spot or spot == own or (places.jax_functions(spot) and spot[:-1] == own[:-1]):
            return ""
        line = places.line_of(*spot)
        at = f" at {line.file}:{line.number}" if line else ""
        name = _name(spot[-1])
        if name == "where":
            return f"the where{at} takes the other branch, but that only makes this one's cotangent 0, and {product}"
        if name in ("mul", "dot_general", "div"):
            return f"a zero weight{at} does not stop it, since {product}"
        return f"the {name}{at} leaves this element out, but that only makes its cotangent 0, and {product}"


SPREADING = {"broadcast_in_dim", "convert_element_type"}


def _is_finite(step: Element) -> bool:
    return all(np.isfinite(x.value) for x in step.operands())


def _spoiler(step: Element, steps: list[Element]) -> str:
    earlier = steps[steps.index(step) + 1 :]
    return "inf" if earlier and np.isinf(earlier[0].value) else "NaN"


def _zero_factor(step: Element) -> Element | None:
    """The zero by which a product or a quotient was multiplied."""
    eqn = step.eqns[-1]
    if eqn.primitive.name in ("mul", "div"):
        factors = step.operands()[: 1 if eqn.primitive.name == "div" else 2]
    elif eqn.primitive.name == "dot_general":
        terms = _terms(step)
        spoilt = [~np.isfinite(terms[1][0]), ~np.isfinite(terms[0][0])]
        factors = [
            element(int(bad.argmax())) for (_, element), bad in zip(terms, spoilt) if bad.any()
        ]
    else:
        factors = []
    return next((x for x in factors if x.value == 0), None)


def _terms(step: Element) -> list[tuple[np.ndarray, Callable[[int], Element]]]:
    """For each operand of a matrix product, its factors in one element's sum, and their places."""
    eqn, sides = step.eqns[-1], []
    summed, batch = eqn.params["dimension_numbers"]
    free = iter(step.index[len(batch[0]) :])
    for var, own_summed, own_batch in zip(eqn.invars, summed, batch):
        x = np.asarray(step.run.read(var))
        index: list[Any] = [0] * x.ndim
        for axis in range(x.ndim):
            if axis in own_batch:
                index[axis] = step.index[own_batch.index(axis)]
            elif axis not in own_summed:
                index[axis] = next(free)
        grid = np.indices([x.shape[axis] for axis in own_summed]).reshape(len(own_summed), -1)
        for axis, positions in zip(own_summed, grid):
            index[axis] = positions
        places_ = np.stack(np.broadcast_arrays(*index, np.zeros(1, int))[:-1], -1)
        sides.append(
            (
                x[tuple(places_.T)],
                lambda n, v=var, p=places_: Element(step.run, v, tuple(p[n].tolist())),
            )
        )
    return sides


def _is_backward(element: Element) -> bool:
    return "transpose" in places.scopes(element.eqns, "Transform")


def _has_body(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("while", "pallas_call", "shard_map") or bool(Definition.of(eqn))


def _is_elementwise(eqn: JaxprEqn, like: Element) -> bool:
    """Whether the equation maps elements to elements, in the shape of `like`'s array."""
    shape, name = like.var.aval.shape, eqn.primitive.name
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if Definition.of(eqn):
        bodies = jax.extend.core.jaxprs_in_params(eqn.params)
        inner = [e for body in bodies for e in equations(body)]
        if not inner or any(
            ACROSS & set(e.params) or e.primitive.name in MATRIX_ROUTINES for e in inner
        ):
            return False
    elif ACROSS & set(eqn.params) or name in MATRIX_ROUTINES or _has_body(eqn):
        return False
    return avals[-1].shape == shape and all(
        x.ndim in (0, len(shape)) and all(n in (1, m) for n, m in zip(x.shape, shape))
        for x in avals
    )


def _name(eqn: JaxprEqn) -> str:
    return SPELLED.get(eqn.primitive.name, eqn.primitive.name)


def _applied(name: str, operands: list[Any], eqn: JaxprEqn) -> str:
    exponent = [eqn.params["y"]] if eqn.primitive.name == "integer_pow" else []
    return f"{name}({', '.join(map(_number, [*operands, *exponent]))})"


def _number(x: Any) -> str:
    x = np.asarray(x).item()
    return f"{x:.6g}".replace("nan", "NaN") if isinstance(x, float | complex) else str(x)
