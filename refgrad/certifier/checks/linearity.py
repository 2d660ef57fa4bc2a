"""The third question: is the rule linear, under cotangents as training makes them?

They are huge or tiny, have exact zeros and zero rows, are one-hot or all ones, and have rows of
very different sizes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import jax.numpy as jnp
import numpy as np

from refgrad.certifier.checks.agreement import apart, unsteadiness, usual_rounding
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise
from refgrad.certifier.trial import Trial

type Pull = Callable[[Vectors], Vectors]
type Findings = tuple[Finding, ...]


def check(trial: Trial) -> Certificate:
    probe = _Probe(trial)
    return Certificate(next(filter(None, chain(probe.scaled(), probe.split(), probe.uneven())), ()))


class _Probe:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.g = trial, trial.cotangents[0]
        self.whole = trial.rule(trial.cotangents[:1])[0]
        self.iterates = trial.subject.backward_has_solver
        share = tol.SOLVER_ERROR if self.iterates else 0.0
        self.solver_error = trial.inputs.spread(lambda x: share * largest(self.whole[x.span]))
        self.headroom = _headroom(trial, self.whole)

    def scaled(self) -> Iterator[Findings]:
        """Powers of two commute with rounding, so only the range of the dtypes limits this."""
        trial = self.trial
        furthest = (
            (tol.SOLVER_SCALE,) * 2 if self.iterates else (tol.LARGEST_SCALE, tol.SMALLEST_SCALE)
        )
        for sign, orders in zip((1, -1), furthest):
            factor = sign * 2.0 ** (sign * min(orders, self.headroom))
            underflow = trial.inputs.spread(lambda x: tol.floor(x.dtype)) / min(1, abs(factor))
            allowed = usual_rounding(trial, self.whole) + np.sqrt(trial.outputs.size) * underflow
            yield self._scaled(trial.rule, self.whole, factor, allowed)
        # The formula can be taken further: as far as the cotangent itself can go.
        if self.headroom < max(furthest) and (formula := trial.doubles.formula):
            pull = partial(trial.pull, formula)
            (whole,) = pull(self.g[None])
            for sign, orders, room in zip((1, -1), furthest, _range(trial, whole)):
                factor = sign * 2.0 ** (sign * min(orders, room))
                yield self._scaled(pull, whole, factor, usual_rounding(trial, self.whole))

    def _scaled(self, pull: Pull, whole: Vector, factor: float, allowed: Vector) -> Findings:
        got = pull(factor * self.g[None])[0] / factor
        wrong = apart(got, whole, allowed + self.solver_error)
        if wrong.any() and self.trial.subject.device.platform != "cpu":
            wrong = apart(got, whole, allowed + self.solver_error + unsteadiness(self.trial))
        cause = (
            f"scaling that by {factor:.3g} does not scale the gradient alike. Look for clipping, a "
            "threshold, or a cast to a narrow dtype"
        )
        return self._findings(wrong, got, whole, cause)

    def split(self) -> Iterator[Findings]:
        """The gradients under two parts of a cotangent add up to that under the whole."""
        trial = self.trial
        for kind, part, whole in self._parts():
            got, expected = _sum_and_whole(trial.rule, part, whole)
            fine = trial.inputs.spread(
                lambda x, rows=expected: (
                    tol.array_ulps(min(x.eps, tol.EPS32)) * largest(rows[x.span])
                )
            )
            if not apart(got, expected, fine).any():
                continue
            rounded, formula = got - expected, trial.doubles.formula
            if formula and trial.subject.function.coarsest > tol.EPS64:
                nan = np.isnan(got)
                got, expected = _sum_and_whole(partial(trial.pull, formula), part, whole)
                got[nan] = np.nan
                # Where the gradient is nothing but rounding, float64 shrinks the discrepancy.
                allowed = trial.inputs.spread(
                    lambda x, rows=expected, rounded=rounded: max(
                        tol.formula_slack(trial.coarsest(x)) * largest(rows[x.span]),
                        tol.AGREEMENT * largest(rounded[x.span]),
                    )
                )
            else:
                allowed = tol.SAFETY * usual_rounding(trial, expected) + unsteadiness(trial)
            wrong = apart(got, expected, allowed + self.solver_error) & np.isfinite(self.whole)
            cause = (
                f"split in two, one part with {kind}, its gradients do not add up. Look for work "
                "that is skipped, or for a test or a scale that depends on the cotangent"
            )
            yield self._findings(wrong, got, expected, cause)

    def uneven(self) -> Iterator[Findings]:
        """An element that only the small part of a cotangent reaches does not feel the large."""
        trial, small = self.trial, 2.0 ** -min(tol.UNEVEN, self.headroom)
        for mask in (self._rows(), self._one_hot()):
            large, rest = self.g * mask, self.g * ~mask
            untouched = trial.rule(large[None])[0] == 0
            (expected,) = trial.rule(rest[None])
            got = trial.rule((large + small * rest)[None])[0] / small
            wrong = untouched & self._far(got, expected, small)
            if wrong.any() and (double := trial.doubles.formula or trial.doubles.oracle):
                # Both the zero and the expected value could be accidents of rounding.
                felt, exact = trial.pull(double, np.array([large, rest]))
                wrong &= (felt == 0) & ~self._far(expected, exact, tol.ULPS)
            cause = (
                f"where some of it is {1 / small:.3g} times smaller than the rest, that part's "
                "gradient is lost. Look for quantising, or a threshold relative to the largest"
            )
            yield self._findings(wrong, got, expected, cause)

    def _far(self, got: Vector, expected: Vector, scale: float) -> Vector:
        inputs = self.trial.inputs
        share = inputs.spread(
            lambda x: max(tol.GROSS, tol.ULPS * self.trial.coarsest(x)) / max(1, scale)
        )
        least = usual_rounding(self.trial, expected) + self.solver_error
        least = least + inputs.spread(
            lambda x: np.sqrt(self.g.size) * tol.floor(x.dtype) / min(1, scale)
        )
        return blockwise(
            lambda a, b, share, least: (
                np.isfinite(b) & ~(np.abs(a - b) <= share * np.abs(b) + least)
            ),
            got,
            expected,
            share,
            least,
        )

    def _parts(self) -> Iterator[tuple[str, Vector, Vector]]:
        g, positive = self.g, self.trial.cotangents[-1]
        yield "exact zeros", g * (self.trial.signed(g.size) > 0), g
        yield "zero rows", g * self._rows(), g
        yield "one sign", g * (g > 0), g
        yield "a single element", g * self._one_hot(), g
        yield "all ones", np.sign(positive), positive

    def _rows(self) -> Vector:
        """The first half of each result along its first axis that is long enough, as padding is."""

        def kept(result: Leaf) -> Vector:
            rows = next((n for n in result.shape if n > 1), 1)
            return np.repeat(np.arange(rows) < (rows + 1) // 2, result.width * result.size // rows)

        return np.concatenate([np.zeros(0, bool), *map(kept, self.trial.outputs)])

    def _one_hot(self) -> Vector:
        mask, live = np.zeros(self.g.size, bool), np.flatnonzero(self.g[:: 1 + self.g.size // 1000])
        mask[self.trial.rng.permutation(live)[:1] * (1 + self.g.size // 1000)] = True
        return mask

    def _findings(self, wrong: Vector, got: Vector, expected: Vector, cause: str) -> Findings:
        cause = f"not linear in the cotangent: {cause}"
        return tuple(witness.findings("linearity", self.trial.inputs, wrong, got, expected, cause))


def _sum_and_whole(pull: Pull, part: Vector, whole: Vector) -> tuple[Vector, Vector]:
    (total,) = pull(part[None])
    total += pull((whole - part)[None])[0]
    return total, pull(whole[None])[0]


def _headroom(trial: Trial, gradient: Vector) -> int:
    """Half the binary orders between the data and the limits of its dtypes, so that squares fit."""
    limit = min(jnp.finfo(dtype).maxexp for dtype in trial.subject.function.dtypes)
    data = (trial.inputs, trial.x), (trial.inputs, gradient), (trial.outputs, trial.true_values())
    sizes = [size for layout, x in data for leaf in layout if (size := largest(x[leaf.span]))]
    return int(max(0, (limit - np.abs(np.log2(sizes or [1])).max()) / 2))


def _range(trial: Trial, gradient: Vector) -> tuple[int, int]:
    """The binary orders by which the cotangent can grow with the gradient finite, and shrink."""
    top = min(jnp.finfo(dtype).maxexp for dtype in trial.subject.function.dtypes)
    bottom = min(-jnp.finfo(y.dtype).minexp for y in trial.outputs.leaves)
    return max(0, int(top - np.log2(max(1, largest(gradient)))) - tol.MARGIN), bottom - tol.MARGIN
