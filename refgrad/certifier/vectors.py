"""The oracle's answer for one cotangent, with how far from it a sound rule may be."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refgrad.certifier import rounding
from refgrad.certifier.by_autodiff import judge
from refgrad.certifier.comparison import Comparison
from refgrad.certifier.subject import Subject
from refgrad.certifier.trial import Trial


@dataclass(frozen=True)
class Expectation:
    """Lists follow the float leaves of the result or of the arguments."""

    cotangents: list[np.ndarray]  # in the results' dtypes; the rest is in double precision
    outputs: list[np.ndarray]
    gradients: list[np.ndarray]
    tolerances: list[np.ndarray]
    at_kink: bool


def expectation(fn: Callable[..., Any], args: tuple, argnums: list[int], seed: int) -> Expectation:
    """For a function that is certified at `args` with this seed."""
    with np.errstate(all="ignore"):
        trial = Trial(Subject(fn, args, argnums=argnums, backend="cpu"), args, seed)
        comparison = Comparison(trial, trial.cotangents, trial.got)
        judge(comparison, thorough=True)
        # Where only directions were differenced, the rule is what they vouched for.
        comparison.expected = np.where(
            np.isnan(comparison.expected), trial.got, comparison.expected
        )
        tolerance = rounding.allowance(comparison)
    return Expectation(
        trial.cotangent_arrays(trial.cotangents[0]),
        trial.outputs.widened(trial.true_values),
        trial.inputs.widened(comparison.expected[0], dual=True),
        [np.abs(x) for x in trial.inputs.widened(tolerance)],
        bool(comparison.kinked.any()),
    )
