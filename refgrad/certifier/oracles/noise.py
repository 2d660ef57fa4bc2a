"""Measures how far rounding can move a result, by simulating it in double precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.doubles import Double, looks_rounded
from refgrad.certifier.tracing.failures import Raised
from refgrad.certifier.tracing.jaxprs import spacing
from refgrad.certifier.tracing.layout import Vector, Vectors
from refgrad.certifier.tracing.measures import blockwise, envelope
from refgrad.certifier.tracing.widening import Noise, scrambled, widened
from refgrad.certifier.trial import Trial

SALTS = np.arange(1, tol.SAMPLES + 1, dtype=np.uint64)


def shaken(rows: Vectors, size: Vector | float, salt: Any) -> Vectors:
    """Each entry off by a relative error of about `size`. Equal entries stay equal."""
    if rows.ndim > 1:
        return np.array([shaken(row, size, salt) for row in rows])
    return blockwise(lambda x, size: x * (1 + size * scrambled(x.astype(float), salt)), rows, size)


def errors(
    trial: Trial,
    double: Double,
    cotangents: Vectors | None,
    *,
    inputs: float = 0.0,
    results: float = 0.0,
    **levels: float,
) -> Iterator[Vectors]:
    """Samples of the error in a program's gradients, or with no `cotangents` in its values.

    The `inputs` are off by so much, or by their own ulp if that is less. The cotangents are off by
    `results` of their ulps, and `levels` are a `Noise`'s.
    """
    uniform = levels.get("uniform", 0.0)

    def sample(strength: float, salt: Any) -> Vectors:
        size = trial.inputs.spread(lambda x: strength * (tol.SAFETY * min(inputs, x.eps) + uniform))
        x = shaken(trial.x, size, salt)
        noise = Noise(salt, **{k: strength * v for k, v in levels.items()}) if levels else None
        if cotangents is None:
            return trial.values(double, x, noise=noise)[None]
        size = trial.outputs.spread(lambda y: strength * (results * y.eps + uniform))
        return trial.pull(double, shaken(cotangents, size, salt), x, noise=noise)

    exact = sample(0.0, SALTS[0])
    for salt in SALTS:
        noisy = sample(1.0, salt)
        yield np.subtract(noisy, exact, out=noisy)


def amplification(trial: Trial, double: Double, cotangents: Vectors | None) -> Vector:
    """The error in each result, for each unit of relative error in the inputs and operations."""
    return tol.SAFETY * envelope(errors(trial, double, cotangents, uniform=tol.JITTER)) / tol.JITTER


def doubt(doubles: Sequence[Double], evaluate: Callable[..., Vectors]) -> Vector | float:
    """How far apart two programs could be because their constants were rounded; for one program,
    how far from its meaning. A constant that they share is taken for the same number in both.

    `evaluate(double, constants=...)` runs one.
    """
    if not any(looks_rounded(x).any() for double in doubles for x in double.constants):
        return 0.0

    def gap(step: float, salt: Any) -> Vectors:
        first, *others = (
            evaluate(double, constants=[_unrounded(x, step, salt) for x in double.constants])
            for double in doubles
        )
        return first - sum(others)

    # Two small steps along one ray, so that a constant that is a threshold is not crossed.
    step = tol.JITTER / tol.EPS32
    return envelope((gap(2 * step, salt) - gap(step, salt)) / step for salt in SALTS)


def _unrounded(constant: np.ndarray, step: float, salt: Any) -> np.ndarray:
    """The constant, moved by `step` of the most that rounding may have moved it."""
    x = widened(np.atleast_1d(constant))
    eps = spacing(constant.dtype)
    most = min(tol.ULPS * eps, tol.formula_slack(eps))
    # An ulp is relative to the power of two below.
    share = np.copysign(most / (2 * np.frexp(np.abs(x))[0]), scrambled(x, salt))
    return np.where(looks_rounded(constant), x * (1 + step * share), x).reshape(np.shape(constant))


def response(trial: Trial, evaluate: Callable[[Vector], Vectors], size: Vector) -> Vector:
    """How much the user's code moves when the inputs move by a relative `size`."""
    centre = evaluate(trial.x)

    def changes() -> Iterator[Vectors]:
        yield np.zeros_like(centre)
        for salt in SALTS:
            with suppress(Raised):  # it ran at the point itself, so this move has left its domain
                yield evaluate(shaken(trial.x, size, salt)) - centre

    return envelope(changes())


def unsteadiness(trial: Trial, cotangents: Vectors) -> Vector:
    """How much the rule's gradient moves when its inputs move by an ulp, and ties stay ties."""
    return response(trial, partial(trial.rule, cotangents[:1]), trial.inputs.spread(trial.coarsest))
