"""Measures the float32 slopes of elementwise functions against mpmath.

One bound holds for every op, wherever its value does not overflow: the slope is within 4 ulps
times max(1, the slope's condition number), and is not NaN, infinite or zero where the true slope is
a normal number. A true slope below that range may come out as zero, and one above it as infinity.

To add a family, write `truths/FAMILY.py` with a list `TRUTHS`, which `test_accuracy.py` and
`benchmarks/accuracy.py` find on their own:

    TRUTHS = [
        Truth("arcsin", mp.asin, [lambda x: 1 / mp.sqrt(1 - x * x)], lambda x: abs(x) < 1),
        Truth("divide", lambda x, y: x / y, [lambda x, y: 1 / y, lambda x, y: -x / y**2],
              lambda x, y: y != 0),
        Truth("gelu", exact_gelu, [exact_gelu_slope], near=[-0.75], options={"approximate": False}),
    ]

The functions take `mpf`s at `BITS` bits, from 1e-38 to 3e38, so they must not cancel there. An op
may have several entries. `pytest tests/ops/test_accuracy.py -k OP` lists its worst points.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

ULPS = 4
BITS = 160
TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Truth:
    op: str
    value: Callable
    slopes: Sequence[Callable]  # one for each operand
    domain: Callable = lambda *point: True  # where the op is differentiable
    near: Sequence[float] = ()  # zeros, poles, edges and seams to crowd around, besides 0 and ±1
    options: Mapping = field(default_factory=dict)

    def __str__(self):
        return self.op + "".join(f",{name}={value}" for name, value in self.options.items())


def all_truths():
    families = sorted(path.stem for path in Path(__file__).with_name("truths").glob("*.py"))
    modules = (importlib.import_module(f"tests.ops.truths.{family}") for family in families)
    return [truth for module in modules for truth in module.TRUTHS]


def coordinates(rng, near, density):
    """Normal float32 numbers: from every binade, at everyday sizes, and around each landmark."""

    def signed(x):
        return x * rng.choice([-1, 1], x.shape)

    def binades(low, high, each):
        exponents = np.repeat(np.arange(low, high), each * density)
        return signed(2.0**exponents * rng.uniform(1, 2, exponents.shape))

    landmarks = [0, 1, -1, *near]
    parts = [landmarks, [TINY, -TINY, HUGE, -HUGE], binades(-126, 128, 2)]
    parts += [
        binades(-126, -122, 8),
        binades(124, 128, 8),
        binades(-66, -62, 4),
        binades(62, 66, 4),
    ]
    parts += [rng.uniform(-size, size, 200 * density) for size in (1, 4, 16, 128)]
    parts += [x + (abs(x) or 1) * binades(-24, -1, 3) for x in landmarks]
    x = np.clip(np.concatenate(parts), -HUGE, HUGE).astype(np.float32)
    return x[(np.abs(x) >= TINY) | (x == 0)]


def points(truth, density):
    """One row a point. Several operands are paired at random, and also close to each other."""
    rng = np.random.default_rng(0)
    x = coordinates(rng, truth.near, density).astype(float)
    rows = np.stack([rng.permutation(x) for _ in truth.slopes], axis=1)
    if len(truth.slopes) > 1:
        base = rows[::3, :1]
        noise = partial(rng.normal, size=(len(base), len(truth.slopes)))
        scaled = base * (1 + noise() * 2.0 ** rng.integers(-24, 4, base.shape))
        rows = np.concatenate([rows, scaled, base + 20 * noise()])
    rows = np.unique(np.clip(rows, -HUGE, HUGE).astype(np.float32), axis=0)
    return rows[((np.abs(rows) >= TINY) | (rows == 0)).all(axis=1)]


def condition_number(slope, point):
    """The sum over the operands of |d log slope / d log operand|, from the calmer side."""
    step, centre = mp.mpf(2) ** (-BITS // 3), slope(*point)

    def change(i, factor):
        return abs(slope(*point[:i], point[i] * factor, *point[i + 1 :]) / centre - 1)

    return sum(min(change(i, 1 + step), change(i, 1 - step)) for i in range(len(point))) / step


def ulps(got, exact):
    """The error in units of the last place of `exact`, or infinity if the slope is lost."""
    normal = np.abs(exact) >= TINY
    overflowed = np.isinf(got) & (np.abs(exact) < HUGE)
    error = np.abs(np.clip(got, -HUGE, HUGE) - exact) - np.where(normal, 0, TINY)
    unit = 2.0 ** (np.frexp(np.maximum(np.abs(exact), TINY))[1] - 24)
    lost = np.isnan(got) | overflowed | (normal & (got == 0))
    return np.where(lost, np.inf, np.maximum(error, 0) / unit)


class Sweep:
    """An op's points and its exact slopes there, one column an operand."""

    def __init__(self, truth, density=1):
        with mp.workprec(BITS):
            rows = ([mp.mpf(x) for x in row] for row in points(truth, density).tolist())
            rows = [row for row in rows if truth.domain(*row) and abs(truth.value(*row)) <= HUGE]
            exact = [[float(slope(*row)) for slope in truth.slopes] for row in rows]
        self.truth, self.points = truth, np.array(rows, np.float32)
        self.exact = np.clip(exact, -HUGE, HUGE)

    def errors(self, got, above=ULPS):
        """Ulps over max(1, condition number). Errors up to `above` are left undivided."""
        errors = ulps(np.asarray(got, float), self.exact)
        divisible = (errors > above) & np.isfinite(errors) & (self.exact != 0)
        with mp.workprec(BITS):
            for row, operand in np.argwhere(divisible):
                point = [mp.mpf(x) for x in self.points[row].tolist()]
                condition = condition_number(self.truth.slopes[operand], point)
                errors[row, operand] /= max(1.0, float(condition))
        return errors

    def slopes_of(self, function, constant=False):
        """A JAX function's slopes under `jit`. XLA rearranges more if the cotangent is constant."""

        @jax.jit
        def slopes(operands, cotangent):
            _, pull_back = jax.vjp(partial(function, **self.truth.options), *operands)
            return jnp.stack(pull_back(jnp.ones_like(cotangent) if constant else cotangent), axis=1)

        return np.asarray(slopes(list(self.points.T), np.ones_like(self.points[:, 0])))

    def failures(self, got):
        """A line for each slope outside the bound, worst first."""
        errors = self.errors(got)
        return [
            f"at {self.points[row].tolist()}, operand {operand}: got {got[row, operand]:.9g}, "
            f"exact {self.exact[row, operand]:.9g} ({errors[row, operand]:.1f} scaled ulps)"
            for row, operand in sorted(np.argwhere(errors > ULPS), key=lambda i: -errors[*i])
        ]
