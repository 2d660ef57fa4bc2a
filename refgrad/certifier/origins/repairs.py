"""Whether a rule that is wrong by itself makes the function's gradient wrong.

It need not: its input may always be symmetric, another rule may undo it, or a `surrogate` may ask
for it. So autodiff is put in its place, and it is to blame if that brings the gradient nearer.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.turn import Turn
from refgrad.certifier.origins.judging import Hearing
from refgrad.certifier.origins.sites import Definition
from refgrad.certifier.origins.visiting import Spot, Visitor, as_written, spots
from refgrad.certifier.tracing import devices
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import distance
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact


class Repairs:
    """One program, with a switch for each suspect."""

    def __init__(self, trial: Trial, suspects: Sequence[Hearing]) -> None:
        self.trial, self.turn = trial, Turn(trial, trial.cotangents[[0, -1]])
        self.suspects = {h.site.spot: h for h in suspects if h.doubles and h.doubles.oracle}

    def can_try(self, hearings: Collection[Hearing]) -> bool:
        """Where the rule exists because autodiff gives NaN, there is no truth to come nearer to."""
        return bool(
            self.trial.doubles.oracle
            and self.trial.doubles.formula
            and all(hearing.site.spot in self.suspects for hearing in hearings)
            and np.isfinite(self.truth).all()
        )

    @cached_property
    def truth(self) -> Vectors:
        oracle = self.trial.doubles.oracle
        assert oracle
        return self.trial.pull(oracle, self.turn.cotangents)

    def formula_harm(self, hearings: Collection[Hearing]) -> dict[Leaf, Vector]:
        """The elements that these make wrong in double precision, the worst array first."""
        if self._is_all_that_differs(hearings):
            before, after = self.turn.claim, self.truth
        else:
            repaired = Turn(self._repaired(hearings), self.turn.cotangents)
            before, after = self.turn.claim, repaired.claim
        effect = distance(before, after)
        shares = {
            leaf: largest(effect[leaf.span]) / top
            for leaf in self.trial.inputs
            if (top := largest(self.truth[:, leaf.span]) or largest(before[:, leaf.span]))
            and self._error(after, leaf) < self._error(before, leaf)
            and largest(effect[leaf.span]) > tol.NUDGE * largest(before)
        }
        # The rounding of a constant in a sound formula may be what the repair takes away.
        plain = {leaf: s for leaf, s in shares.items() if s > tol.array_ulps(tol.EPS32)}
        shares = plain or {
            leaf: share
            for leaf, share in shares.items()
            if largest(effect[leaf.span]) > largest(self.turn.doubt[leaf.span])
        }
        return {
            leaf: effect[leaf.span] > tol.NUDGE * largest(effect[leaf.span])
            for leaf in sorted(shares, key=shares.__getitem__, reverse=True)
        }

    def harms_rounding(self, hearings: Collection[Hearing]) -> bool:
        """Whether these cause most of some array's error, in the user's dtypes."""
        before, after = self.turn.got, self._repaired(hearings).rule(self.turn.cotangents)
        return any(
            distance(before[:, leaf.span], truth := self.truth[:, leaf.span]).max()
            > tol.SAFETY * distance(after[:, leaf.span], truth).max()
            + tol.array_ulps(leaf.eps) * largest(truth)
            for leaf in self.trial.inputs
        )

    def _is_all_that_differs(self, hearings: Collection[Hearing]) -> bool:
        """Whether the function with these repaired is the oracle, which needs no compiling."""
        subject, chosen = self.trial.subject, {hearing.site.spot for hearing in hearings}
        assert subject.function.jaxpr
        steps = spots(subject.function.jaxpr, devices.platform_name(subject.device))
        others = (spot[-1] for spot in steps if spot not in chosen)
        return subject.truth is subject.function and not any(
            eqn.primitive.name == "stop_gradient"
            or Definition.of(eqn)
            or any(jaxprs_in_params(eqn.params))
            for eqn in others
        )

    def _error(self, gradients: Vectors, leaf: Leaf) -> float:
        return float(np.linalg.norm(distance(gradients[:, leaf.span], self.truth[:, leaf.span])))

    def _repaired(self, hearings: Collection[Hearing]) -> Trial:
        chosen = {hearing.site.spot for hearing in hearings}
        switches = np.array([spot in chosen for spot in self.suspects])
        args = self.trial.variables, self.trial.constants, switches
        return Trial(self._doubles, args, self.trial.seed)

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
