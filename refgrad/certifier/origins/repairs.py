"""Whether a rule that is wrong by itself makes the function's gradient wrong.

It need not: its input may always be symmetric, another rule may undo it, or a `surrogate` may ask
for it. So autodiff is put in its place, and it is to blame if that brings the gradient nearer.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.turn import Turn
from refgrad.certifier.origins.definitions import Definition
from refgrad.certifier.origins.judging import Hearing
from refgrad.certifier.origins.visiting import Spot, Visitor, as_written, spots
from refgrad.certifier.tracing import devices
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.failures import Raised
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import distance, scale_of
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact


@dataclass(frozen=True)
class Harm:
    """What some sites do to the gradient of one array."""

    wrong: Vector
    share: float  # of the array's largest element
    is_all: bool  # whether the array is right without them


class Repairs:
    """One program, with a switch for each suspect."""

    def __init__(self, trial: Trial, suspects: Sequence[Hearing]) -> None:
        self.trial, self.turn = trial, Turn(trial, trial.cotangents[[0, -1]])
        self.suspects = {h.site.spot: h for h in suspects if h.doubles and h.doubles.oracle}
        self.harms: dict[frozenset[Hearing], dict[Leaf, Harm]] = {}

    def can_try(self, hearings: Collection[Hearing]) -> bool:
        known = all(hearing.site.spot in self.suspects for hearing in hearings)
        try:
            return known and bool(self.trial.doubles.formula) and self._is_rebuilt(hearings)
        except Raised:
            return False

    @cached_property
    def truth(self) -> Vectors:
        """The oracle's gradient. Where that is NaN, as it often is beside a rule that exists for
        that reason, the gradient with every suspect repaired; and NaN where neither will do."""
        trial, oracle = self.trial, self.trial.doubles.oracle
        unknown = np.full((len(self.turn.cotangents), trial.inputs.size), np.nan)
        truth = trial.pull(oracle, self.turn.cotangents) if oracle else unknown
        if np.isfinite(truth).all() or trial.subject.truth is not trial.subject.function:
            return truth
        return np.where(np.isfinite(truth), truth, self._repaired(self.suspects.values()).claim)

    def formula_harm(self, hearings: Collection[Hearing]) -> dict[Leaf, Harm]:
        """The arrays that these make wrong in double precision, the worst first."""
        if (key := frozenset(hearings)) not in self.harms:
            self.harms[key] = self._formula_harm(hearings)
        return self.harms[key]

    def _formula_harm(self, hearings: Collection[Hearing]) -> dict[Leaf, Harm]:
        is_oracle = self._is_all_that_differs(hearings)
        before, after = self.turn.claim, self.truth if is_oracle else self._repaired(hearings).claim
        effect, was, left = (
            scale_of(a - b) for a, b in [(before, after), (before, self.truth), (after, self.truth)]
        )
        harms, noise = {}, tol.NUDGE * largest(before)
        for leaf in self.trial.inputs:
            old, new = (np.linalg.norm(error[leaf.span]) for error in (was, left))
            if new < old and (most := largest(effect[leaf.span])) > noise:
                share = most / max(most, largest(self.truth[:, leaf.span]))
                wrong = effect[leaf.span] > tol.AGREEMENT * most
                harms[leaf] = Harm(wrong, share, bool(new <= tol.GROSS * old))
        if not any(harm.share > tol.array_ulps(tol.EPS32) for harm in harms.values()):
            # So little may be the rounding of a constant, in a formula that is sound here.
            doubt = self.turn.doubt if harms else effect
            harms = {
                x: h for x, h in harms.items() if largest(effect[x.span]) > largest(doubt[x.span])
            }
        return dict(sorted(harms.items(), key=lambda item: -item[1].share))

    def harms_rounding(self, hearings: Collection[Hearing]) -> bool:
        """Whether these cause most of some array's error, in the user's dtypes."""
        known = np.isfinite(self.truth).all(0)
        before, after = (
            np.where(known, distance(turn.got, self.truth), 0)
            for turn in (self.turn, self._repaired(hearings))
        )
        return any(
            before[leaf.span].max()
            > tol.SAFETY * after[leaf.span].max()
            + tol.array_ulps(leaf.eps) * largest(self.truth[:, leaf.span])
            for leaf in self.trial.inputs
        )

    def _is_rebuilt(self, hearings: Collection[Hearing]) -> bool:
        return self._is_all_that_differs(hearings) or bool(self._doubles.formula)

    def _is_all_that_differs(self, hearings: Collection[Hearing]) -> bool:
        """Whether the function with these repaired is the oracle, which needs no compiling."""
        subject, chosen = self.trial.subject, {hearing.site.spot for hearing in hearings}
        assert subject.function.jaxpr
        steps = spots(subject.function.jaxpr, devices.platform_name(subject.device))
        return subject.truth is subject.function and not any(
            eqn.primitive.name == "stop_gradient"
            or Definition.of(eqn)
            or any(jaxprs_in_params(eqn.params))
            for eqn in (spot[-1] for spot in steps if spot not in chosen)
        )

    def _repaired(self, hearings: Collection[Hearing]) -> Turn:
        chosen = {hearing.site.spot for hearing in hearings}
        switches = np.array([spot in chosen for spot in self.suspects])
        args = self.trial.variables, self.trial.constants, switches
        return Turn(Trial(self._doubles, args, self.trial.seed), self.turn.cotangents)

    @cached_property
    def _doubles(self) -> Doubles:
        trial = self.trial
        args = trial.variables, trial.constants, np.zeros(len(self.suspects), bool)
        backend = trial.subject.device.platform
        return Doubles(Subject(self._switched, args, argnums=0, backend=backend))

    def _switched(self, variables: list, constants: list, switches: Any) -> list:
        def visit(spot: Spot, _: Any, inputs: list) -> list:
            if spot not in self.suspects:
                return as_written(spot[-1], inputs)
            site, doubles = self.suspects[spot].site, self.suspects[spot].doubles
            plain = doubles and doubles.plain(doubles.subject.function)
            assert plain
            on = switches[list(self.suspects).index(spot)]
            outputs = as_written(site.eqn, [_only_if(~on, x) for x in inputs])
            moving = [_only_if(on, inputs[i]) for i in site.moving]
            others = [lax.stop_gradient(x) for i, x in enumerate(inputs) if i not in site.moving]
            for i, y in zip(site.used, plain(moving, others)):
                outputs[i] = jnp.where(on, y, outputs[i])
            return outputs

        return Visitor.of(self.trial.subject, visit)(variables, constants)


def _only_if(flag: Any, x: Any) -> Any:
    """`x`, which takes a cotangent only if the flag is set, since 0 would not stop a NaN."""
    return jnp.where(flag, x, lax.stop_gradient(x)) if is_inexact(x) else x
