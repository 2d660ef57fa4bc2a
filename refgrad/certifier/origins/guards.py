"""Names the `stop_gradient`, comparison or guard at which autodiff and finite differences part.

Autodiff sees each step as its tangent at the point. So finite differences are taken with single
steps replaced by their tangents, and a step is to blame if that leads them to the wrong gradient.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.origins import places
from refgrad.certifier.origins.visiting import Spot, lengths, spots
from refgrad.certifier.tracing import devices
from refgrad.certifier.tracing.doubles import QUICK_TO_COMPILE, SMALL
from refgrad.certifier.tracing.layout import Leaf, Vector
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import Program
from refgrad.certifier.tracing.widening import Widening
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact

STEP = 2.0**-18  # of an input's size
SHARE = 1 / 16  # of the error, which a step must account for to be named
MOST_NAMED = 3
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
KINKS = {"max", "min", "abs", "clamp", "reduce_max", "reduce_min", "sign", "floor", "ceil", "round"}
# A `where` is a better name for a guard than the comparison that feeds it.
TIERS = ({"stop_gradient", "select_n"}, KINKS, set(COMPARISONS))


class Guards:
    def __init__(self, trial: Trial) -> None:
        self.trial, subject = trial, trial.subject
        jaxpr = subject.function.jaxpr
        self.jaxpr = jaxpr and opened(jaxpr, subject.device, keep_stops=True, located=True)
        self.suspects = [
            spot
            for spot in (spots(self.jaxpr, "") if self.jaxpr else ())
            if any(spot[-1].primitive.name in tier for tier in TIERS)
            and any(is_inexact(var.aval) for var in spot[-1].invars)
        ]
        self.depth = max((len(lengths(spot)) for spot in self.suspects), default=0)

    def origin(
        self, cotangent: Vector, position: int, got: float, expected: float
    ) -> tuple[Origin, set[Leaf]] | None:
        """For one wrong element of the gradient; and the input arrays that lie upstream."""
        if not (self.jaxpr and self.suspects):
            return None
        # A surrogate may ask for some stops, so there the search starts with all and lifts them.
        stops = {spot for spot in self.suspects if spot[-1].primitive.name == "stop_gradient"}
        start, goal = (stops, expected) if self.trial.subject.surrogate else (set(), got)
        search = _Search(self, cotangent, position, start, goal)
        for tier in TIERS:
            among = [spot for spot in self.suspects if spot[-1].primitive.name in tier]
            if guilty := [spot for spot, _ in zip(search.guilty(among), range(MOST_NAMED))]:
                break
        else:
            return None
        spot = max(guilty, key=lambda spot: search.share([spot]))
        where = places.place(spot)
        others = dict.fromkeys(places.line_of(*other) for other in guilty)
        inputs = self.trial.inputs
        return Origin(
            **_words(spot),
            **where,
            others=tuple(line for line in others if line and line != where["line"]),
            near=places.nearest_parameter(self.jaxpr, spot, inputs),
            iteration=search.iteration(spot),
        ), places.upstream(self.jaxpr, guilty, inputs)

    @cached_property
    def program(self) -> Program:
        """The results at the point and to either side, with the chosen steps as their tangents."""
        trial, jaxpr = self.trial, self.jaxpr
        assert jaxpr

        def run(
            switches: Array, spans: Array, variables: list, constants: list, sides: list
        ) -> list:
            def at(side: Array) -> list:
                numbers = {spot: n for n, spot in enumerate(self.suspects)}
                walker = _Tangents.of(jaxpr, numbers=numbers, switches=switches, spans=spans)
                moved = [x + side * dx for x, dx in zip(variables, sides)]
                return walker.run(jaxpr, [*moved, *constants])

            return jax.vmap(at)(jnp.array([0.0, 1.0, -1.0]))

        x = trial.inputs.widened(trial.x)
        args = np.zeros(len(self.suspects), bool), np.zeros((self.depth, 2), int)
        options = QUICK_TO_COMPILE if trial.doubles.size < SMALL else None
        return Program(run, (*args, x, trial.wide_constants, x), devices.on_host, options)


class _Search:
    """Which switches, thrown from their `start`, lead the slope towards a `goal`."""

    def __init__(
        self, guards: Guards, cotangent: Vector, position: int, start: set[Spot], goal: float
    ) -> None:
        self.guards, self.cotangent, self.start, self.goal = guards, cotangent, start, goal
        trial = guards.trial
        self.step = STEP * (trial.steps[position] or 1.0)
        move = np.zeros(trial.inputs.size)
        move[position] = self.step
        self.point = trial.inputs.widened(trial.x), trial.wide_constants, trial.inputs.widened(move)
        self.first = self._slopes([])
        self.error = np.abs(goal - self.first).max()

    def guilty(self, among: Sequence[Spot]) -> Iterator[Spot]:
        """By bisection, since a group that changes nothing holds none."""
        if len(among) == 1:
            yield from among if self.share(among) >= SHARE else ()
        elif among and not np.abs(self._slopes(among) - self.first).max() < SHARE * self.error:
            yield from self.guilty(among[len(among) // 2 :])
            yield from self.guilty(among[: len(among) // 2])

    def share(self, chosen: Sequence[Spot], spans: Sequence[tuple[int, int]] = ()) -> float:
        """How much of the error these account for. None, if they make the function jump."""
        gains = np.abs(self.goal - self.first) - np.abs(self.goal - self._slopes(chosen, spans))
        return float(gains.max() / self.error) if np.all(gains > -self.error) else 0.0

    def iteration(self, spot: Spot) -> tuple[int, ...]:
        """That of each loop, if in one of them the step does most of its harm."""
        spans = [(0, length) for length in lengths(spot)]
        for n in range(len(spans)):
            while (span := spans[n])[1] - span[0] > 1:
                middle = sum(span) // 2
                spans[n] = max(
                    [(span[0], middle), (middle, span[1])],
                    key=lambda half: self.share([spot], [*spans[:n], half, *spans[n + 1 :]]),
                )
        most = bool(spans) and self.share([spot], spans) > self.share([spot]) / 2
        return tuple(start for start, _ in spans) if most else ()

    def _slopes(self, chosen: Sequence[Spot], spans: Sequence[tuple[int, int]] = ()) -> Vector:
        guards, outputs, on = self.guards, self.guards.trial.outputs, self.start ^ set(chosen)
        limits = np.array([*spans, *[(0, 2**31)] * (guards.depth - len(spans))], int).reshape(-1, 2)
        results = guards.program(np.array([s in on for s in guards.suspects]), limits, *self.point)
        centre, *sides = (outputs.pack([np.asarray(y)[n] for y in results]) for n in range(3))
        rises = np.where(self.cotangent == 0, 0, sides - centre) @ self.cotangent
        return rises / [self.step, -self.step]


@dataclass(frozen=True)
class _Tangents(Widening):
    """Runs under `vmap`, whose first member is the point itself."""

    numbers: dict[Spot, int] = field(default_factory=dict)
    switches: Any = None
    spans: Any = None  # for each depth of loops, the iterations in which the switches hold
    around: Spot = ()
    iteration: tuple[Array, ...] = ()

    counts = True

    def in_turn(self, index: Array) -> Self:
        return replace(self, iteration=(*self.iteration, index))

    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        spot = *self.around, eqn
        outputs = Widening.step(replace(self, around=spot), eqn, inputs)
        if spot not in self.numbers:
            return outputs
        on = self.switches[self.numbers[spot]]
        for index, (start, stop) in zip(self.iteration, self.spans):
            on &= (start <= index) & (index < stop)
        centre = [_at_the_point(jnp.asarray(x)) for x in inputs]
        moves = [
            jnp.where(x == c, 0, x - c) if is_inexact(c) else np.zeros(c.shape, jax.dtypes.float0)
            for x, c in zip(inputs, centre)
        ]
        (y,), (dy,) = jax.jvp(lambda *xs: self.primitive(eqn, list(xs)), centre, moves)
        return [jnp.where(on, y + dy if is_inexact(y) else y, outputs[0])]


@jax.custom_batching.custom_vmap
def _at_the_point(x: Array) -> Array:
    return x


@_at_the_point.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return x[0] if batched[0] else x, False


def _words(spot: Spot) -> dict[str, Any]:
    name = spot[-1].primitive.name
    around = "".join(f", inside {function}" for function in places.jax_functions(spot)[:1])
    if name == "stop_gradient":
        return {
            "kind": "stop_gradient",
            "name": name,
            "summary": f"stop_gradient drops a term of the derivative{around}",
            "remedy": "remove it, or if it is meant, give the intended function as surrogate=",
        }
    if name in KINKS:
        summary = (
            f"{name} is exactly at its kink{around}, and its slope there does not fit the rest"
        )
        remedy = "write the function without the kink, or give it a custom rule"
    else:
        name = "where" if name == "select_n" else COMPARISONS[name]
        guard = "where" if name == "where" else f"the comparison {name}"
        summary = f"{guard} switches exactly here{around}, to a branch that has another slope"
        remedy = "give that branch the right slope too, as with the first terms of a series"
    return {"kind": "guard", "name": name, "summary": summary, "remedy": remedy}
