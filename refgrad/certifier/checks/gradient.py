"""The rule's gradient is the function's, in every element, for all results and for each alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refgrad.certifier import by_autodiff, diagnosis, witness
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.comparison import AUTODIFF, DIFFERENCES, ULPS, Comparison
from refgrad.certifier.layout import scale_of
from refgrad.certifier.rounding import negligible, slope_at
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    reason, oracles, resolution = _outside_the_domain(trial) or _too_coarse(trial), None, None
    for comparison in comparisons(trial):
        if comparison.wrong.any():
            return Certificate(_findings(comparison), oracles=tuple(sorted(comparison.oracles)))
        reason = reason or _undecided(comparison)
        if oracles is None:
            oracles, resolution = comparison.oracles, _resolution(comparison)
    return Certificate(reason=reason, oracles=tuple(sorted(oracles or ())), resolution=resolution)


def comparisons(trial: Trial) -> Iterator[Comparison]:
    yield _judged(Comparison(trial, trial.cotangents, trial.got))
    for group in trial.output_groups():
        cotangents = trial.cotangents * trial.outputs.spread(group.__contains__)
        comparison = _judged(Comparison(trial, cotangents, trial.rule(cotangents)))
        if AUTODIFF not in comparison.oracles:  # a result may depend on an input too little to see
            comparison.undecided[:] = False
        yield comparison
    dwarfed = trial.dwarfed_results()
    if dwarfed is not None and trial.subject.truth.autodiff and trial.subject.widened_rule:
        # Beside the large ones these need few digits, so only the formula is judged.
        cotangents = trial.cotangents * dwarfed
        formula = trial.gradients(trial.subject.widened_rule, cotangents)
        comparison = _judged(Comparison(trial, cotangents, formula))
        comparison.wrong &= ~comparison.imprecise
        comparison.undecided[:] = False
        yield comparison


def _judged(comparison: Comparison) -> Comparison:
    by_autodiff.judge(comparison)
    return comparison


def _findings(comparison: Comparison) -> tuple:
    def opinions(row: int, position: int) -> dict[str, Any]:
        said: dict[str, Any] = dict.fromkeys([AUTODIFF, DIFFERENCES], "abstains")
        trial = comparison.trial
        if oracle := trial.subject.truth.autodiff:
            said[AUTODIFF] = trial.gradients(oracle, comparison.cotangents[row, None])[
                0, position
            ].item()
        slope = slope_at(comparison, position)
        if slope.error[row] < max(
            abs(slope.value[row]), abs(comparison.got[row, position]), slope.gap[row]
        ):
            said[DIFFERENCES] = f"{slope.value[row]:.8g} ± {slope.bound[row]:.1g}"
        return said if trial.inputs.leaf_at(position).width == 1 else {}

    return tuple(
        witness.findings(
            "gradient",
            comparison.trial.inputs,
            comparison.wrong,
            comparison.got,
            comparison.expected,
            partial(diagnosis.cause, comparison),
            opinions,
        )
    )


def _undecided(comparison: Comparison) -> str:
    if not comparison.undecided.any():
        return ""
    position = int(comparison.undecided.argmax())
    leaf = comparison.trial.inputs.leaf_at(position)
    where = f"{leaf.name}{leaf.path} at {list(leaf.index(position))}"
    more = int(comparison.undecided.sum()) - 1
    return f"for {where}{f' and {more:,} more' * bool(more)}, {comparison.reason}."


def _outside_the_domain(trial: Trial) -> str:
    """Results that are not finite get no cotangent. That must not leave a gradient untested."""
    values = trial.true_values
    missing = np.isnan(values)
    untested = values.size and not np.isfinite(values).any() and np.isfinite(trial.x).any()
    if not (missing.any() or untested):
        return ""
    missing |= bool(untested)
    cotangent = missing[None] * 1.0
    oracle = trial.subject.truth.autodiff
    if not (trial.rule(cotangent).any() or (oracle and trial.gradients(oracle, cotangent).any())):
        return ""
    position = int(missing.argmax())
    leaf = trial.outputs.leaf_at(position)
    return (
        f"result{leaf.path} is {values[position]} at {list(leaf.index(position))}. "
        "Choose arguments inside the function's domain."
    )


def _too_coarse(trial: Trial) -> str:
    if ULPS * np.max(trial.subject.eps, initial=0) < 1 / 2:
        return ""
    return "rounding this coarse could hide a gradient that is half wrong. Try a wider dtype."


def _resolution(comparison: Comparison) -> float | None:
    """The smallest factor off 1 that would have shown, in the argument where that is largest."""
    trial, scale, tolerance = comparison.trial, scale_of(comparison.got), comparison.tolerance
    if AUTODIFF in comparison.oracles:  # a wrong rule would also be allowed these
        tolerance = np.maximum(
            tolerance + by_autodiff.sensitivity(comparison), negligible(trial, scale)
        )
    relative = np.where((scale > 0) & ~comparison.kinked, tolerance / scale, np.inf)
    finest = (float(relative[leaf.span].min()) for leaf in comparison.trial.inputs)
    return max((share for share in finest if share < 1), default=None)
