"""The oracle's answer for one cotangent, with how far from it a sound rule may be."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refgrad.certifier.oracles import autodiff, by_differences
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.turn import Turn
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.failures import Hidden
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import distance, scale_of
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact


@dataclass(frozen=True)
class Expectation:
    """Lists follow the float leaves of the result or of the arguments."""

    cotangents: list[np.ndarray]  # in the results' dtypes; the rest is in double precision
    outputs: list[np.ndarray]
    gradients: list[np.ndarray]
    tolerances: list[np.ndarray]
    at_kink: bool
    function: Callable[..., Any]  # that of which `jax.vjp` gives these gradients


def expectation(
    specification: Callable[..., Any],
    args: tuple,
    seed: int,
    convention: Callable[..., Any] | None = None,
) -> Expectation:
    """The specification's value and gradient at these arrays. NaN is what no oracle could find.

    `convention` is a function that is certified against it here, and chooses among subgradients.
    """
    with np.errstate(all="ignore"):
        function = convention or _without_rules(specification, args)
        reference = specification if convention else None
        subject = Subject(function, args, reference=reference, backend="cpu")
        trial = Trial(Doubles(subject), args, seed)
        turn = Turn(trial, trial.cotangents)
        truth = autodiff.consult(turn, thorough=True)
        expected, tolerance = np.array(truth.expected), np.zeros(trial.inputs.size)
        for leaf in trial.inputs:
            rows, blind = expected[:, leaf.span], truth.blind[leaf.span]
            if blind.any():
                ruling = by_differences.judge(turn, leaf, blind, "")
                rows[:, blind] = ruling.expected[:, blind]
                tolerance[leaf.span] = np.where(blind & np.isfinite(ruling.blur), ruling.blur, 0)
                if convention or not (ruling.wrong.any() or np.any(ruling.undecided)):
                    # Where only directions were differenced, the formula is what they vouched for.
                    np.copyto(rows, turn.claim[:, leaf.span], where=np.isnan(rows))
            tolerance[leaf.span] += _rounding(turn, leaf, rows, truth.kinked(leaf))
    return Expectation(
        trial.cotangent_arrays(trial.cotangents[0]),
        trial.outputs.widened(trial.true_values()),
        trial.inputs.widened(expected[0], dual=True),
        [np.abs(x) for x in trial.inputs.widened(tolerance)],
        bool(truth.hull and truth.hull.kinked.any()),
        function,
    )


def _without_rules(function: Callable[..., Any], arrays: tuple) -> Callable[..., Any]:
    """As the oracle sees it, if it can be differentiated so. Even a rule of JAX's may fail."""
    doubles = Doubles(Subject(function, arrays, backend="cpu"))
    plain = doubles.plain(doubles.subject.function)
    if isinstance(plain, Hidden) or not doubles.yardsticks:
        return function
    return lambda *xs: plain(list(filter(is_inexact, xs)), [x for x in xs if not is_inexact(x)])


def _rounding(turn: Turn, leaf: Leaf, expected: Vectors, kinked: Vector) -> Vector:
    """The error that a sound rule might make, by what the dtypes do to this function."""
    own, top = scale_of(expected), largest(expected)
    basic = tol.ULPS * turn.trial.coarsest(leaf) * own + tol.negligible(leaf.eps, own, top)
    simulated = np.where(kinked, 0, turn.autodiff_error[leaf.span])
    # Long sums and library routines round more often than the simulation counts.
    actual = tol.ULPS * np.nan_to_num(distance(turn.got[:, leaf.span], expected), posinf=0)
    lost = np.minimum(np.maximum(simulated, actual), tol.GROSS * top)
    conditioning = np.where(kinked, 0, turn.conditioning[leaf.span])
    return basic + lost + np.minimum(conditioning, tol.APPROXIMATION * top) + tol.floor(leaf.dtype)
