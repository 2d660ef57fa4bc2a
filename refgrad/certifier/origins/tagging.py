"""The function's gradient as a program in which each step knows what the user wrote."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from refgrad.certifier.origins import places
from refgrad.certifier.origins.visiting import Spot, Visitor, as_written
from refgrad.certifier.tracing import jaxprs, refs
from refgrad.certifier.tracing.failures import users_code
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.tracing.subject import Subject

TAG = "refgrad spot "


class Tagged:
    """Each spot's number goes on the name stack, which JAX hands on to that spot's derivative."""

    def __init__(self, subject: Subject, eager: bool) -> None:
        spots: list[Spot] = []

        class Tagging(Visitor):
            def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
                spots.append((*self.around, eqn))
                with jax.named_scope(f"{TAG}{len(spots) - 1}"):
                    return super().step(eqn, inputs)

        def visit(spot: Spot, _: Any, inputs: list) -> list:
            outputs = as_written(spot[-1], inputs)
            return (
                lax.optimization_barrier(outputs) if eager and jaxprs.is_mask(spot[-1]) else outputs
            )

        function = Tagging.of(subject, visit)
        with users_code():
            jaxpr = jax.make_jaxpr(with_pullback(function))(*subject.pullback_example)
        with refs.poisoned():
            self.spots, self.jaxpr = spots, opened(jaxpr, subject.device, located=True) or jaxpr

    def spot(self, eqns: Sequence[JaxprEqn]) -> Spot:
        """That of an equation of the gradient, which comes after those that hold it."""
        tags = [name for name in places.scopes(eqns) if name.startswith(TAG)]
        return self.spots[int(tags[-1].removeprefix(TAG))] if tags else ()


def is_backward(eqns: Sequence[JaxprEqn]) -> bool:
    return "transpose" in places.scopes(eqns, "Transform")
