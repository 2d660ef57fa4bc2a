"""The rule runs, and each cotangent has its argument's shape and dtype."""

import re

import jax

from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.devices import describe
from refgrad.certifier.tracing.failures import Raised
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    try:
        subject.rule  # noqa: B018 (starts the compiler, which then works beside the oracle's)
        trial.doubles.oracle  # noqa: B018
        if subject.function.coarsest > tol.EPS32:  # then its formula is always asked for
            trial.doubles.formula  # noqa: B018
        _, cotangents, _ = trial.run_rule()
    except Raised as error:
        with subject.function.must_run():
            subject.function.forward(trial.variables, trial.constants)
        return Certificate((_raised(trial, error),))
    placed = [min(x.devices(), key=lambda d: d.id) for x in cotangents if isinstance(x, jax.Array)]
    return Certificate(
        tuple(
            Finding(
                "type",
                f"the cotangent must have its argument's {what}",
                leaf.argnum,
                leaf.name,
                leaf.path,
                got=str(getattr(cotangent, what)),
                expected=str(getattr(leaf, what)),
            )
            for leaf, cotangent in zip(trial.inputs.leaves, cotangents)
            for what in ("shape", "dtype")
            if getattr(cotangent, what) != getattr(leaf, what)
        ),
        device=describe(placed[0] if placed else subject.device),  # where it really ran
    )


def _raised(trial: Trial, error: Raised) -> Finding:
    message, cause = " ".join(str(error.__cause__).split()), f"differentiating raised {error}"
    # JAX rejects a cotangent of the wrong shape itself, and gives the two types last.
    types = re.findall(
        r"\w+\[([\d,]*)\]",
        message.partition("bwd rule")[2].rpartition(" of ")[0] + message.rpartition(" of ")[2],
    )
    if "bwd" not in message or len(types) < 2:
        return Finding("type", cause)
    got, expected = (tuple(map(int, filter(None, shape.split(",")))) for shape in types[-2:])
    owners = [leaf for leaf in trial.inputs.leaves if leaf.shape == expected]
    if got == expected or len(owners) != 1:
        return Finding("type", cause)
    leaf = owners[0]
    summed = len(got) >= len(expected) and all(
        a in (1, b) for a, b in zip(expected[::-1], got[::-1])
    )
    cause = "broadcast not summed: " * summed + "the cotangent must have its argument's shape"
    return Finding("type", cause, leaf.argnum, leaf.name, leaf.path, None, got, expected)
