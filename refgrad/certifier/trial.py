"""The subject at one point: every evaluation that the checks make, on plain vectors."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.doubles import Double, Doubles
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, aligned
from refgrad.certifier.tracing.measures import quantile
from refgrad.certifier.tracing.subject import Traced
from refgrad.certifier.tracing.widening import widened


class Trial:
    def __init__(self, doubles: Doubles, args: tuple, seed: int) -> None:
        self.doubles, self.args, self.seed = doubles, args, seed
        self.subject = subject = doubles.subject
        self.inputs, self.outputs = subject.inputs, subject.outputs
        self.variables, self.constants = subject.arguments.split(args)
        self.x = self.inputs.pack(self.variables)
        self.wide_constants = list(map(widened, self.constants))
        self.rng = np.random.default_rng(seed)

    # ------------------------------------------------------------ in the user's dtypes

    def cotangent_arrays(self, g: Vector) -> list[Any]:
        return self.outputs.narrowed(g, dual=True)

    def run_rule(self, g: Vector | None = None, x: Vector | None = None) -> tuple[list, ...]:
        """The value under differentiation, the gradients, and the plain value."""
        g = np.zeros(self.outputs.size, self.outputs.compact) if g is None else g
        variables = self.variables if x is None else self.inputs.narrowed(x)
        return self.subject.rule(variables, self.constants, self.cotangent_arrays(g))

    def rule(self, cotangents: Vectors, x: Vector | None = None) -> Vectors:
        """The gradients that the rule gives."""
        return self._rows(lambda g: self.run_rule(g, x)[1], cotangents, self.inputs.compact)

    def on_device(self, pullback: Callable[..., Any], cotangents: Vectors) -> Vectors:
        """The gradients that another pullback gives."""
        args, dtype = (self.variables, self.constants), self.inputs.compact
        return self._rows(lambda g: pullback(*args, self.cotangent_arrays(g))[1], cotangents, dtype)

    # ------------------------------------------------------------ in double precision

    def pull(
        self, double: Double, cotangents: Vectors, x: Vector | None = None, **how: Any
    ) -> Vectors:
        """The gradients that a program gives at `x`."""
        args = self.inputs.widened(self.x if x is None else x), self.wide_constants
        count = len(self.inputs.leaves)
        return self._rows(
            lambda g: double(*args, self.outputs.widened(g, dual=True), **how)[-count:],
            cotangents,
            np.float64,
        )

    def values(self, double: Double, x: Vector | None = None, **how: Any) -> Vector:
        """The results that a program gives at `x`."""
        args = self.inputs.widened(self.x if x is None else x), self.wide_constants
        unused = self.outputs.widened(aligned(self.outputs.size))
        results = double(*args, unused, **how)[: len(self.outputs.leaves)]
        del args, x
        return self.outputs.pack(results)

    def evaluate(self, function: Traced, x: Vector | None = None) -> Vector:
        """`function(x)`, in double precision unless it is hidden."""
        is_truth = function is self.subject.truth
        if double := self.doubles.truth if is_truth else self.doubles.values(function):
            return self.values(double, x)
        variables = self.variables if x is None else self.inputs.narrowed(x)
        return self.outputs.pack(function.forward(variables, self.constants))

    def true_values(self) -> Vector:
        with self.subject.truth.must_run():
            return self.evaluate(self.subject.truth)

    # ------------------------------------------------------------ the point

    def coarsest(self, leaf: Leaf) -> float:
        """The spacing of the coarsest format that an argument's gradient might go through."""
        return max(leaf.eps, self.subject.function.coarsest)

    @cached_property
    def typical(self) -> dict[Leaf, float]:
        """For each input array, the size of an ordinary element."""
        return {leaf: quantile(self.x[leaf.span], 1 / 2) or 1.0 for leaf in self.inputs}

    @property
    def steps(self) -> Vector:
        """The unit in which each input is moved: its own size, and 0 if it is infinite.

        A zero moves as its neighbours do, unless they are large, as in a mask of -1e9.
        """
        steps = np.abs(self.x)
        for leaf, typical in self.typical.items():
            steps[leaf.span][self.x[leaf.span] == 0] = min(typical, 1)
        steps[np.isinf(steps)] = 0
        return steps

    def direction(self, rng: np.random.Generator | None = None) -> Vector:
        """A random move of every input by about its own size."""
        steps = self.steps
        return np.multiply(steps, self.signed(steps.size, rng=rng), out=steps)

    def moved(self, direction: Vector, step: float) -> Vector:
        x = np.multiply(direction, step, out=aligned(self.x.size))
        return np.add(x, self.x, out=x)

    def signed(self, *shape: int, rng: np.random.Generator | None = None) -> np.ndarray:
        """Random numbers of either sign, of magnitude 1/2 to 3/2: none hides what it multiplies."""
        uniform = (rng or self.rng).random(shape, np.float32)
        uniform *= 2
        uniform -= 1
        uniform += np.copysign(np.float32(0.5), uniform)
        return uniform

    @cached_property
    def actual_nans(self) -> Vector:
        """Which results are NaN as the user runs the function, whatever they are in truth."""
        return np.isnan(self.outputs.pack(self.run_rule()[2]))

    @cached_property
    def has_nan_gradient(self) -> bool:
        return bool(np.isnan(self.rule(self.cotangents[:1])).any())

    @cached_property
    def cotangents(self) -> Vectors:
        """The first is signed and the last positive. A NaN or infinite result gets none."""
        large = max(self.inputs.size, self.outputs.size) > tol.LARGE
        dead = self.actual_nans | ~np.isfinite(self.true_values())
        # As under a mean, where the rounding errors of half precision all lean one way.
        coarse = any(self.coarsest(leaf) > tol.EPS32 for leaf in self.inputs)
        uniform = tol.UNIFORM if coarse and not large else ()
        count = 2 if large else 4 + len(uniform) // 2
        rows = np.asarray(self.signed(count, self.outputs.size), self.outputs.compact)
        np.abs(rows[-1], out=rows[-1])
        for row, value in zip(rows[2:], uniform):
            row[:] = value
        if self.outputs.size == 1:
            rows[-1] = 1  # as under `jax.grad`
        rows[:, dead] = 0
        for row in rows:
            row[:] = self.outputs.rounded(row)
        return rows

    def _rows(self, pull: Callable[[Vector], list], cotangents: Vectors, dtype: Any) -> Vectors:
        rows = np.empty((len(cotangents), self.inputs.size), dtype)
        for row, g in zip(rows, cotangents):
            self.inputs.pack(pull(g), dual=True, out=row)
        return rows
