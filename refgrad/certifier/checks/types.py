"""The rule runs, and each cotangent has its argument's shape and dtype."""

import re

from refgrad.certifier.certificate import Certificate, Finding
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    try:
        subject.rule  # noqa: B018 (starts the compiler, which then works beside the oracle's)
        subject.truth.autodiff  # noqa: B018
        _, cotangents, _ = trial.at_zero_cotangent
    except Exception as error:
        trial.evaluate(subject.function, trial.x)
        return Certificate((_raised(trial, error),))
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
        )
    )


def _raised(trial: Trial, error: Exception) -> Finding:
    message = " ".join(str(error).split("\n-----")[0].split())
    cause = f"differentiating raised {type(error).__name__}: {message[:500]}"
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
