"""Names the likely cause of a wrong gradient, where the numbers show one."""

from fractions import Fraction

import numpy as np

from refgrad.certifier import jaxprs
from refgrad.certifier.comparison import AUTODIFF, GROSS, Comparison
from refgrad.certifier.differences import Differences
from refgrad.certifier.layout import Leaf, Vectors, largest
from refgrad.core.dtypes import is_complex


def cause(comparison: Comparison, leaf: Leaf) -> str:
    symptoms = _Symptoms(comparison, leaf)
    tests = (
        symptoms.not_finite,
        symptoms.precision_loss,
        symptoms.stop_gradient,
        symptoms.ignored_result,
        symptoms.bad_subgradient,
        symptoms.zero,
        symptoms.overwritten_repeats,
        symptoms.constant_factor,
        symptoms.conjugate,
        symptoms.swapped,
        symptoms.ignored_cotangent,
        symptoms.transposed,
        symptoms.broadcast,
        symptoms.uniform_only,
    )
    return next(filter(None, (test() for test in tests)), None) or symptoms.unknown()


class _Symptoms:
    def __init__(self, comparison: Comparison, leaf: Leaf) -> None:
        self.comparison, self.leaf, self.trial = comparison, leaf, comparison.trial
        self.wrong = comparison.wrong[leaf.span]
        self.got = comparison.got[:, leaf.span]
        self.expected = comparison.expected[:, leaf.span]
        self.known = np.isfinite(self.expected).all(0)
        self.tolerance = comparison.tolerance[leaf.span]
        self.eps = float(self.trial.subject.eps[leaf.start])

    def is_expected(self, candidate: Vectors, expected: Vectors | None = None) -> bool:
        expected = self.expected if expected is None else expected
        slack = 4 * self.tolerance + 8 * self.eps * largest(expected)
        slack = np.minimum(slack, largest(self.got - self.expected) / 4)
        return bool(np.all((np.abs(candidate - expected) <= slack)[:, self.known]))

    def not_finite(self) -> str | None:
        got = self.got[:, self.wrong]
        if np.isnan(got).any():
            return "NaN where the gradient is defined: look for 0/0, 0 * inf or inf - inf"
        return "overflow: infinite where the gradient is finite" if np.isinf(got).any() else None

    def precision_loss(self) -> str | None:
        if not self.comparison.imprecise[self.leaf.span][self.wrong].all():
            return None
        return (
            "precision loss: the formula is right in float64, but cancels, underflows or "
            "accumulates too coarsely in this dtype"
        )

    def stop_gradient(self) -> str | None:
        truth = self.trial.subject.function
        if AUTODIFF not in self.comparison.oracles:
            return None
        if not (truth.jaxpr and jaxprs.stops_gradient(truth.jaxpr) and truth.autodiff_with_stops):
            return None
        stopped = self.trial.gradients(truth.autodiff_with_stops, self.comparison.cotangents)
        if not self.is_expected(self.got, stopped[:, self.leaf.span]):
            return None
        if self.is_expected(stopped[:, self.leaf.span]):
            return None
        return "a stop_gradient changes the derivative. If that is meant, declare a surrogate="

    def ignored_result(self) -> str | None:
        if len(list(self.trial.outputs)) < 2:
            return None
        for result in self.trial.outputs:
            alone = np.zeros((1, self.trial.outputs.size))
            alone[:, result.span] = self.comparison.cotangents[0, result.span]
            if alone.any() and not self.trial.rule(alone).any():
                return f"ignored cotangent: that of result{result.path} has no effect"
        return None

    def bad_subgradient(self) -> str | None:
        wrong = self.comparison.wrong
        if not self.comparison.kinked[wrong].all():
            return None
        return (
            "not a subgradient: the function has a kink or a tie here, and no mix of the "
            "gradients around it gives this"
        )

    def zero(self) -> str | None:
        if self.got[:, self.wrong].any():
            return None
        if self.got.any():
            return "zero where the gradient is not: these elements are dropped, or underflow"
        return "the gradient is all zero"

    def overwritten_repeats(self) -> str | None:
        mask = self.leaf.mask(self.comparison.wrong)
        for indices in self.trial.constants:
            if indices.dtype not in (np.int32, np.int64, np.uint32, np.int16, np.uint8):
                continue
            for axis, size in enumerate(mask.shape):
                repeated = np.bincount(np.ravel(indices).astype(int) % size, minlength=size) > 1
                hit = np.moveaxis(mask, axis, 0).reshape(size, -1).any(1)
                if not hit.all() and np.array_equal(hit, repeated):
                    return "overwritten repeats: a repeated index must add its cotangents up"
        return None

    def constant_factor(self) -> str | None:
        got, expected = self.got[:, self.wrong], self.expected[:, self.wrong]
        factor = float(np.sum(got * expected) / np.sum(expected * expected))
        slack = 4 * self.tolerance[self.wrong] * max(1, abs(factor))
        residual = np.abs(got - factor * expected)
        if not np.all(residual <= np.minimum(slack, largest(got - expected) / 4)):
            return None
        if self.wrong.sum() < self.known.sum() and self.leaf.width == 2:
            return None
        close = max(16 * self.eps, float(np.min(slack / np.abs(expected).max(0))) / 4)
        if abs(factor + 1) <= close:
            return "wrong sign"
        repeats = self.repeats()
        if repeats > 1 and abs(factor * repeats - 1) <= close:
            return f"broadcast not summed: averaged instead, a constant factor of 1/{repeats}"
        simple = Fraction(factor).limit_denominator(100)
        named = simple.denominator > 1 and abs(simple / factor - 1) <= min(close, 1e-5)
        return (
            f"constant factor: {factor:.8g}{f' ({simple})' * bool(named)} times the true gradient"
        )

    def conjugate(self) -> str | None:
        def conjugated(rows: Vectors, leaves: list[Leaf]) -> Vectors:
            rows = rows.copy()
            for leaf in filter(is_complex, leaves):
                rows[:, leaf.span][:, 1::2] *= -1
            return rows

        trial, got, cotangents = self.trial, self.comparison.got, self.comparison.cotangents
        if not any(map(is_complex, [self.leaf, *trial.outputs])):
            return None
        other = trial.rule(conjugated(cotangents, list(trial.outputs)))
        candidates = conjugated(got, [self.leaf]), conjugated(other, [self.leaf]), other
        if not any(self.is_expected(rows[:, self.leaf.span]) for rows in candidates):
            return None
        return "missing or extra conjugate: JAX's cotangents take the transpose, not the adjoint"

    def swapped(self) -> str | None:
        for other in self.trial.inputs:
            alike = (other.shape, other.width) == (self.leaf.shape, self.leaf.width)
            if (
                alike
                and other != self.leaf
                and self.is_expected(self.comparison.got[:, other.span])
            ):
                return f"swapped cotangents: this one went to {other.name}{other.path}"
        return None

    def ignored_cotangent(self) -> str | None:
        if (self.got == self.got[0]).all():
            return "ignored cotangent: the rule returns the same whatever it is given"
        return None

    def transposed(self) -> str | None:
        leaf, trial = self.leaf, self.trial
        if leaf.width == 1 and len(leaf.shape) > 1 and leaf.shape[-1] == leaf.shape[-2]:
            flipped = leaf.array(self.comparison.got).swapaxes(-1, -2).reshape(self.got.shape)
            if self.is_expected(flipped):
                return "transposed: the last two axes are swapped"
        if self.known.all() and self.is_expected(np.sort(self.got), np.sort(self.expected)):
            return "transposed or permuted: the right values in the wrong places"
        if trial.outputs.size != self.got.shape[1]:
            return None
        # If the rule is J rather than its transpose, then g1 . rule(g0) = g1 . J g0.
        cotangents, direction = self.comparison.cotangents, np.zeros(trial.inputs.size)
        direction[leaf.span] = cotangents[0] * trial.typical[leaf]
        claim = cotangents @ self.got[0] * trial.typical[leaf]
        wanted = min(64 * self.eps, GROSS) * largest(claim)
        if largest(claim - self.got @ direction[leaf.span]) <= wanted:  # it is its own transpose
            return None
        slope = Differences(trial, cotangents).slope(direction, claim, wanted)
        if largest(claim) > 64 * slope.bound.max() and not slope.contradicts(claim, wanted).any():
            return "missing transpose: the rule applies the Jacobian, not its transpose"
        return None

    def repeats(self) -> int:
        """How many times this argument is repeated, if it broadcasts against a larger array."""
        shape = self.leaf.shape
        for other in (*self.trial.outputs, *self.trial.inputs):
            fits = all(a in (1, b) for a, b in zip(shape[::-1], other.shape[::-1]))
            if fits and len(shape) <= len(other.shape) and self.leaf.size < other.size:
                return other.size // self.leaf.size
        return 1

    def broadcast(self) -> str | None:
        trial, span = self.trial, self.leaf.span
        if self.repeats() == 1:
            return None
        advice = "its cotangent must be the sum over exactly the broadcast axes"
        totals = np.abs(self.got.sum(1) - self.expected.sum(1))
        if self.leaf.size > 1 and np.all(totals <= self.tolerance.sum()):
            return f"broadcast not summed over the right axes: {advice}"
        ends = np.zeros((2, trial.outputs.size))
        ends[0, 0] = ends[1, -1] = 1
        oracle = trial.subject.truth.autodiff
        matters = trial.gradients(oracle, ends)[:, span].any(1) if oracle else True
        if self.uniform_only() or np.any(matters & ~trial.rule(ends)[:, span].any(1)):
            return (
                f"broadcast not summed: this argument is used {self.repeats()} times, so {advice}"
            )
        return None

    def uniform_only(self) -> str | None:
        trial, oracle = self.trial, self.trial.subject.truth.autodiff
        if oracle is None:
            return None
        ones = (self.comparison.cotangents[:1] != 0) * 1.0
        got, expected = trial.rule(ones), trial.gradients(oracle, ones)
        got, expected = got[:, self.leaf.span], expected[:, self.leaf.span]
        if largest(expected) < largest(self.expected) / 64 or not self.is_expected(got, expected):
            return None
        return "ignored cotangent: right for all ones, as in jax.grad of a sum, but for no other"

    def unknown(self) -> str:
        error = largest((self.got - self.expected)[:, self.wrong])
        share = error / (largest(self.expected) or error or 1)
        return f"a wrong or missing term, of up to {share:.2g} times the largest gradient"
