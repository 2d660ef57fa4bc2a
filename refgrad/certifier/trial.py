"""The subject at one point: every evaluation that the checks make, on plain vectors."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.certifier.layout import Leaf, Vector, Vectors, largest, quantile, scale_of
from refgrad.certifier.program import Program
from refgrad.certifier.subject import Subject, Traced, widened

LARGE = 2**17  # elements, above which fewer cotangents are tried
NUDGE = 2.0**-36  # a relative step that stays in one smooth piece, but that float64 resolves
OUTPUT_GROUPS = 8
DWARFED = 2.0**-10


class Trial:
    def __init__(self, subject: Subject, args: tuple, seed: int) -> None:
        self.subject, self.args, self.seed = subject, args, seed
        self.inputs, self.outputs = subject.inputs, subject.outputs
        self.x, self.constants = subject.arguments.split(args)
        self.variables = self.inputs.narrowed(self.x)
        self.wide_constants = [widened(c) for c in self.constants]
        self.rng = np.random.default_rng(seed)

    def run_rule(self, g: Vector) -> tuple[list, ...]:
        return self.subject.rule(self.variables, self.constants, self.cotangent_arrays(g))

    def cotangent_arrays(self, g: Vector) -> list[Any]:
        return self.outputs.narrowed(g, dual=True)

    def rule(self, cotangents: Vectors) -> Vectors:
        """The gradients that the rule gives."""
        return self._rows(lambda g: self.run_rule(g)[1], cotangents)

    def on_device(self, program: Program, cotangents: Vectors) -> Vectors:
        """The gradients that another pullback gives in the user's dtypes."""
        args = self.variables, self.constants
        return self._rows(lambda g: program(*args, self.cotangent_arrays(g))[1], cotangents)

    def gradients(self, program: Program, cotangents: Vectors, x: Vector | None = None) -> Vectors:
        """The gradients that a float64 pullback gives at `x`."""
        args = self.inputs.widened(self.x if x is None else x), self.wide_constants
        return self._rows(lambda g: program(*args, self.outputs.widened(g, True))[1], cotangents)

    def values(self, program: Program, x: Vector) -> Vector:
        """The results that a float64 pullback gives at `x`."""
        results, _ = program(self.inputs.widened(x), self.wide_constants, self._no_cotangents)
        return self.outputs.pack(results)

    def evaluate(self, function: Traced, x: Vector) -> Vector:
        """`function(x)`, in float64 if it can be widened."""
        if function.widened:
            return self.values(function.widened, x)
        variables = self.inputs.narrowed(x)
        if function.jaxpr is None:
            variables = [jax.device_put(v, self.subject.device) for v in variables]
        return self.outputs.pack(function.forward(variables, self.constants))

    @cached_property
    def true_values(self) -> Vector:
        return self.evaluate(self.subject.truth, self.x)

    @cached_property
    def at_zero_cotangent(self) -> tuple[list, ...]:
        return self.run_rule(np.zeros(self.outputs.size))

    @property
    def device(self) -> Any:
        """Where the rule really ran."""
        ran = vars(self).get("at_zero_cotangent")
        placed = [x for x in jax.tree.leaves(ran) if isinstance(x, jax.Array)]
        return min(placed[0].devices(), key=lambda d: d.id) if placed else self.subject.device

    @cached_property
    def typical(self) -> dict[Leaf, float]:
        """For each input array, the size of an ordinary element."""
        return {leaf: quantile(self.x[leaf.span], 0.5) for leaf in self.inputs}

    @cached_property
    def steps(self) -> Vector:
        """The unit in which each input is moved: its own size, and 0 if it is infinite."""
        steps = np.where(np.isfinite(self.x), np.abs(self.x), 0.0)
        for leaf, typical in self.typical.items():
            steps[leaf.span][self.x[leaf.span] == 0] = typical
        return steps

    def direction(self) -> Vector:
        """A random move of every input by about its own size."""
        return self.steps * self.signed(self.inputs.size)

    def signed(self, *shape: int) -> np.ndarray:
        """Random numbers of either sign, of magnitude 1/2 to 3/2: none hides what it multiplies."""
        uniform = self.rng.random(shape, np.float32)
        uniform = 2 * uniform - 1
        return (uniform + np.copysign(np.float32(0.5), uniform)).astype(np.float64)

    @cached_property
    def cotangents(self) -> Vectors:
        """Non-uniform cotangents, signed but for the last. An infinite result gets none."""
        large = max(self.inputs.size, self.outputs.size) > LARGE
        rows = self.signed(2 if large else 4, self.outputs.size)
        np.abs(rows[-1], out=rows[-1])
        rows[:, ~np.isfinite(self.true_values)] = 0
        for row in rows:
            row[:] = self.outputs.rounded(row)
        return rows

    @cached_property
    def got(self) -> Vectors:
        return self.rule(self.cotangents)

    @cached_property
    def unsteadiness(self) -> Vector:
        """How much the rule's gradient moves when the inputs move by an ulp, and ties stay ties."""
        _, tie = np.unique(np.abs(self.x), return_inverse=True)
        cotangents, change = self.cotangent_arrays(self.cotangents[0]), np.zeros(self.inputs.size)
        for _ in range(4):
            moved = self.inputs.narrowed(
                self.x * (1 + self.subject.eps * self.signed(tie.size)[tie])
            )
            try:
                _, gradient, _ = self.subject.rule(moved, self.constants, cotangents)
            except Exception:  # it ran at the point itself, so this move has left its domain
                continue
            moves = self.inputs.pack(gradient, dual=True) - self.got[0]
            change = np.maximum(change, scale_of(moves[None]))
        return change

    def output_groups(self) -> list[list[Leaf]]:
        """The results one at a time, so that a large one hides no other; by size if many."""
        leaves = sorted(self.outputs, key=lambda y: largest(self.true_values[y.span]))
        if len(leaves) < 2:
            return []
        parts = np.array_split(np.arange(len(leaves)), min(len(leaves), OUTPUT_GROUPS))
        return [[leaves[i] for i in part] for part in parts]

    def dwarfed_results(self) -> Vector | None:
        """The elements far below their array's largest, in arrays that have many of them."""
        limits = {y: DWARFED * largest(self.true_values[y.span]) for y in self.outputs}
        uneven = {y for y in limits if quantile(self.true_values[y.span], 0.25) < limits[y]}
        if not uneven:
            return None
        return np.abs(self.true_values) < self.outputs.spread(lambda y: limits[y] * (y in uneven))

    @cached_property
    def floor(self) -> Vector:
        """For each input, the error that underflow alone can put in its gradient."""
        return self.inputs.spread(underflow)

    @cached_property
    def _no_cotangents(self) -> list[np.ndarray]:
        return self.outputs.widened(np.zeros(self.outputs.size))

    def _rows(self, pull: Any, cotangents: Vectors) -> Vectors:
        rows = np.empty((len(cotangents), self.inputs.size))
        for row, g in zip(rows, cotangents):
            self.inputs.pack(pull(g), dual=True, out=row)
        return rows


def underflow(leaf: Leaf) -> float:
    """XLA flushes subnormal numbers to zero, except float16's, which it computes in float32."""
    info = jnp.finfo(leaf.dtype)
    return 4 * float(info.smallest_subnormal if leaf.dtype == np.float16 else info.tiny)
