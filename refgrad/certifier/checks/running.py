"""Which checks there are, and their order."""

from collections.abc import Callable, Mapping

from refgrad.certifier.checks import (
    cost,
    eager,
    gradient,
    linearity,
    lowering,
    repeatability,
    second_order,
    sharding,
    types,
    value,
    vmap,
    zero,
)
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.tracing.failures import Raised
from refgrad.certifier.trial import Trial

type Check = Callable[[Trial], Certificate]

ALWAYS: dict[str, Check] = {
    "type": types.check,
    "value": value.check,
    "repeatability": repeatability.check,
    "gradient": gradient.check,
    "zero": zero.check,
    "linearity": linearity.check,
}
ON_REQUEST: dict[str, Check] = {
    "vmap": vmap.check,
    "eager": eager.check,
    "cost": cost.check,
    "sharding": sharding.check,
    "lowering": lowering.check,
}
ALL = ALWAYS | ON_REQUEST | {"second order": second_order.check}


def run(
    checks: Mapping[str, Check], trial: Trial, announce: Callable[[str], None] = lambda name: None
) -> dict[str, Certificate]:
    """The results, as far as the first that has findings."""
    results = {}
    for name, check in checks.items():
        announce(name)
        try:
            results[name] = check(trial)
        except Raised as error:  # the user's code may, under another cotangent or transformation
            results[name] = Certificate((Finding(name, f"it raised {error}"),))
        if results[name].findings:
            break
    return results
