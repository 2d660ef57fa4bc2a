"""The forward and backward passes lower for every accelerator. They are not run there."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.tracing.subject import UNTRACEABLE
from refgrad.certifier.trial import Trial
from refgrad.core.walker import Walker, bind, equations

PLATFORMS = ("cuda", "rocm", "tpu")
CALLBACKS = {"pure_callback", "io_callback", "debug_callback", "debug_print"}


class _WithoutCallbacks(Walker):
    """Every platform can call back to Python, but JAX lowers that only where it has the device."""

    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name in CALLBACKS:
            return [jnp.zeros_like(var.aval) for var in eqn.outvars]  # type: ignore[arg-type]
        inner = (part for body in jaxprs_in_params(eqn.params) for part in equations(body))
        if CALLBACKS.intersection(part.primitive.name for part in inner):
            return super().step(eqn, inputs)
        return bind(eqn, inputs, eqn.params)


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    if (jaxpr := subject.rule.jaxpr) is None:
        return Certificate((Finding("lowering", UNTRACEABLE.reason),))
    pullback = jax.jit(lambda *args: _WithoutCallbacks().run(jaxpr, jax.tree.leaves(args)))
    traced, findings = pullback.trace(*subject.pullback_example), []
    for platform in PLATFORMS:
        try:
            with users_code():
                traced.lower(lowering_platforms=(platform,))
        except Raised as error:
            findings.append(Finding("lowering", f"it does not lower for {platform}: {error}"))
    return Certificate(tuple(findings))
