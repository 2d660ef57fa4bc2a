"""What the oracles found out about the rule's gradients under one set of cotangents."""

import jax.numpy as jnp
import numpy as np

from refgrad.certifier.layout import Vector, Vectors, scale_of
from refgrad.certifier.subject import EPS32
from refgrad.certifier.trial import Trial

AUTODIFF = "autodiff"
DIFFERENCES = "finite differences"

ULPS = 4  # what any sound formula may lose
GROSS = 1 / 16  # of an array's largest gradient: no mere rounding error


def array_ulps(eps: Vector | float) -> Vector | float:
    """What a long sum may lose, relative to its array's largest element; it runs in float32."""
    return ULPS * eps + 28 * np.minimum(eps, EPS32)


class Comparison:
    """Rows are cotangents, and columns are the elements of the inputs."""

    def __init__(self, trial: Trial, cotangents: Vectors, got: Vectors) -> None:
        self.trial, self.cotangents, self.got = trial, cotangents, got
        self.expected: Vectors = np.broadcast_to(np.nan, got.shape)
        self.tolerance: Vector = np.broadcast_to(np.inf, got.shape[1])
        self.wrong, self.undecided, self.kinked, self.imprecise = np.zeros((4, got.shape[1]), bool)
        self.oracles: set[str] = set()
        self.reason = ""

    def expect(self, expected: Vectors) -> None:
        self.expected = expected
        self.tolerance = self.rounding(scale_of(expected))

    def rounding(self, scale: Vector) -> Vector:
        return ULPS * self.trial.subject.eps * scale + self.trial.floor

    def error(self, got: Vectors | None = None) -> Vector:
        """Each element's largest distance from what is expected; infinite for a NaN."""
        error = np.zeros(self.got.shape[1])
        for row, expected in zip(self.got if got is None else got, self.expected):
            distance = np.abs(row - expected)
            if not np.isfinite(distance).all():
                limit = self.trial.inputs.spread(lambda x: float(jnp.finfo(x.dtype).max))
                overflows = np.isinf(row) & (np.sign(row) * expected >= limit)
                distance = np.where(overflows, 0, np.where(np.isnan(distance), np.inf, distance))
            np.maximum(error, distance, out=error)
        return error

    def give_up(self, elements: Vector, reason: str) -> None:
        if elements.any():
            self.undecided |= elements
            self.reason = self.reason or reason
