"""The places at which a function calls a custom rule."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn

from refgrad.certifier.findings.origin import Line, Origin
from refgrad.certifier.origins import places
from refgrad.certifier.origins.definitions import Definition
from refgrad.certifier.origins.visiting import Spot, Visitor, as_written, lengths, spots
from refgrad.certifier.tracing import devices, jaxprs
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.tracing.subject import Subject
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from refgrad.core.walker import CUSTOM_RULES

# These neither make a fault nor hide one.
WRAPPING = {
    "convert_element_type", "copy", "reduce_precision", "reshape", "rev", "sharding_constraint",
    "squeeze", "transpose",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Site:
    spot: Spot
    rule: Definition
    call: int  # counted from 1, among the function's calls of this rule
    calls: int
    moving: tuple[int, ...]  # the inputs that depend on what is differentiated
    used: tuple[int, ...]  # the outputs that get a cotangent

    @property
    def eqn(self) -> JaxprEqn:
        return self.spot[-1]

    @property
    def iterations(self) -> int:
        return math.prod(lengths(self.spot))

    def function(self, *inputs: Any) -> list[Any]:
        outputs = as_written(self.eqn, [inputs[i] for i in _sources(self.eqn)])
        return [outputs[i] for i in self.used]

    def _argument(self, position: int) -> str:
        """The name of an input, as the rule's author knows it."""
        params = self.eqn.params
        signed = params.get("fwd_jaxpr_thunk") or params.get("call_jaxpr")
        names = list(signed.debug_info.arg_names or ()) if signed else []
        if all(keys := [re.fullmatch(r"arrays\['(\w+)'\](.*)", name) for name in names]):
            names = [key[1] + key[2] for key in keys if key]  # as the engine passes them
        closed_over = params.get("num_consts", 0)
        if len(names) + closed_over == len(self.eqn.invars) and names[position - closed_over]:
            return names[position - closed_over]
        return str(position - closed_over) if signed else ""

    @cached_property
    def pullback(self) -> Jaxpr:
        """From the inputs and the cotangents to the results and the moving inputs' cotangents."""

        def pullback(inputs: list, cotangents: list) -> tuple[list, list]:
            def call(moved: list, _: list) -> list:
                given = dict(enumerate(inputs)) | dict(zip(self.moving, moved))
                return self.function(*given.values())

            return with_pullback(call)([inputs[i] for i in self.moving], [], cotangents)

        outputs = [self.eqn.outvars[i].aval for i in self.used]
        with users_code():
            return jax.make_jaxpr(pullback)([var.aval for var in self.eqn.invars], outputs)

    def origin(self, subject: Subject, positions: Sequence[int]) -> Origin:
        """This call as the origin of a fault, in the cotangents of these inputs."""
        assert subject.function.jaxpr
        position = next(iter(positions), None)
        names = list(filter(None, map(self._argument, positions)))
        arguments = f", for its argument{'s' * (len(names) > 1)} {' and '.join(names)}"
        with subject.on_device():
            source = self._source(position, subject.device)
        return Origin(
            "rule",
            self.rule.name,
            f"the rule {self.rule.name}" + arguments * bool(names),
            argument=next(iter(names), ""),
            call=self.call,
            in_rule=source if self.rule.file else None,
            near=places.nearest_parameter(subject.function.jaxpr, self.spot, subject.inputs),
            **places.place(self.spot),
        )

    def _source(self, position: int | None, device: Any) -> Line | None:
        """The line of the rule that last computes an input's cotangent, or else its first."""
        steps: Iterable[JaxprEqn] = ()
        if position in self.moving:
            result = len(self.used) + self.moving.index(position)
            with suppress(Raised):
                jaxpr = opened(self.pullback, device, located=True) or self.pullback
                steps = jaxprs.leading_to(jaxpr, [result])
        computing = (
            eqn
            for eqn in steps
            if eqn.primitive.name not in jaxprs.MOVES
            and any(is_inexact(var.aval) for var in eqn.outvars)
        )
        return self.rule.line(computing, self.spot)


class Sites:
    """Those of a subject."""

    def __init__(self, subject: Subject) -> None:
        self.subject, jaxpr = subject, subject.function.jaxpr
        self.steps = list(spots(jaxpr, devices.platform_name(subject.device))) if jaxpr else []
        self.rules = {
            spot: rule
            for spot in self.steps
            if (rule := Definition.of(spot[-1])) and jaxprs.is_on_arrays(spot[-1])
        }
        # JAX traces a rule once, and under a derivative of jit it would lose its lines.
        for eqn in {spot[-1] for spot, rule in self.rules.items() if not rule.is_jaxs}:
            with suppress(Raised), users_code(), subject.on_device():
                jax.eval_shape(partial(_forward, eqn), [var.aval for var in eqn.invars])

    @cached_property
    def is_one_rule(self) -> bool:
        """Whether the function is no more than one call, so that to judge it is to judge that."""
        others = (spot for spot in self.steps if spot not in self.rules)
        return (
            len(self.rules) == 1
            and not lengths(*self.rules)
            and self._returns_all(*self.rules)
            and all(
                spot[-1].primitive.name in WRAPPING
                or not any(is_inexact(var.aval) for var in spot[-1].invars)
                for spot in others
            )
        )

    def _returns_all(self, spot: Spot) -> bool:
        return sum(is_inexact(y.aval) for y in spot[-1].outvars) == len(self.subject.outputs.leaves)

    @property
    def only_rule(self) -> list[str]:
        return [rule.name for rule in self.rules.values() if self.is_one_rule and not rule.is_jaxs]

    @cached_property
    def custom(self) -> list[Site]:
        """Those to be judged by themselves. JAX's own rules are part of autodiff, and are looked
        at only to explain a refutation."""
        if self.is_one_rule or all(rule.is_jaxs for rule in self.rules.values()):
            return []
        return [site for site in self.all if not site.rule.is_jaxs]

    @cached_property
    def all(self) -> list[Site]:
        """Those that the gradient goes through."""
        calls = defaultdict(list)
        for spot, rule in self.rules.items():
            calls[rule].append(spot)
        numbers = {spot: n for group in calls.values() for n, spot in enumerate(group, 1)}
        moving, used = self._traffic()
        for spot in self.rules:
            moving[spot] &= {i for i in _sources(spot[-1]) if np.size(spot[-1].invars[i].aval)}
        return [
            Site(spot, rule, numbers[spot], len(calls[rule]), *map(tuple, ends))
            for spot, rule in self.rules.items()
            if all(ends := (sorted(moving[spot]), sorted(used[spot])))
        ]

    def _traffic(self) -> tuple[dict[Spot, set[int]], dict[Spot, set[int]]]:
        """Which inputs JAX perturbs and which outputs it gives a cotangent; all, if it raises."""
        moving: dict[Spot, set[int]] = defaultdict(set)
        used: dict[Spot, set[int]] = defaultdict(set)

        def visit(spot: Spot, _: Any, inputs: list) -> list:
            if spot not in self.rules:
                return as_written(spot[-1], inputs)
            inputs = [_watched(x, partial(moving[spot].add, i)) for i, x in enumerate(inputs)]
            outputs = enumerate(as_written(spot[-1], inputs))
            return [_watched(y, pulled=partial(used[spot].add, i)) for i, y in outputs]

        def floats(atoms: list) -> set[int]:
            return {i for i, var in enumerate(atoms) if is_inexact(var.aval)}

        if not self.is_one_rule:
            try:
                with users_code(), self.subject.on_device():
                    watching = with_pullback(Visitor.of(self.subject, visit))
                    jax.eval_shape(watching, *self.subject.pullback_example)
                return moving, used
            except Raised:
                pass
        return (
            {spot: floats(spot[-1].invars) for spot in self.rules},
            {spot: floats(spot[-1].outvars) for spot in self.rules},
        )


def _sources(eqn: JaxprEqn) -> list[int]:
    """Which input each one is. A solver gets a value once for each function that closes over it,
    and its rule is right only for all of those together."""
    if eqn.primitive.name in CUSTOM_RULES:
        return list(range(len(eqn.invars)))
    ids = list(map(id, eqn.invars))
    return list(map(ids.index, ids))


def _forward(eqn: JaxprEqn, inputs: list) -> None:
    floats, rebuild = partition(inputs, is_inexact)
    jax.vjp(lambda floats: as_written(eqn, rebuild(floats)), floats)


def _watched(x: Any, moved: Callable = lambda: None, pulled: Callable = lambda: None) -> Any:
    """`x`, which tells as it is traced whether it is perturbed, and whether it has a cotangent."""

    def forward(x: Any) -> tuple[Any, None]:
        if x.perturbed:
            moved()
        return x.value, None

    def backward(_: None, g: Any) -> tuple[Any]:
        if not isinstance(g, SymbolicZero):
            pulled()
        return (g,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(jnp.asarray(x)) if is_inexact(x) else x
