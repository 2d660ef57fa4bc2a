"""Cases: recipes for an op's arguments, which tests, sweeps, benchmarks and exports all share.

Shapes are written with named dimensions, as in `REALS("m n")`, so that one case can be drawn at
any size. A dimension is a name, a number, or a sum of products of them, such as `2*n+1`.
"""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from refgrad.core.dtypes import needs_x64

Shape = tuple[int, ...]
Sizes = Mapping[str, int]

DEFAULT_SIZES = {"b": 2, "m": 3, "n": 4, "k": 5}
OTHER_SIZE = 3


def size_of(dimension: str | int, sizes: Sizes) -> int:
    """The value of a dimension such as `n`, `4`, `-n` or `2*n+1`."""
    terms = re.findall(r"([+-]?)([^+-]+)", str(dimension))
    return sum(
        int(f"{sign}1") * math.prod(int(f) if f.isdigit() else sizes[f] for f in term.split("*"))
        for sign, term in terms
    )


@dataclass(frozen=True)
class Domain:
    """Where an argument's values come from. Calling it with a shape gives an `Input`.

    `draw(rng, shape, *bounds)` returns a NumPy array; a bound that names a dimension arrives as
    its size. Floats are then cast to the case's dtype, and other arrays keep theirs. For a complex
    dtype, a second draw gives the imaginary part, unless the first is complex already; for a real
    dtype, a complex draw loses its imaginary part.
    """

    name: str
    draw: Callable[..., Any]
    bounds: tuple[float | str, ...] = ()
    smooth: bool = True  # false if the values sit on kinks, ties or the edge of the domain

    def __call__(self, shape: str = "") -> Input:
        return Input(self, tuple(shape.split()))


@dataclass(frozen=True)
class Input:
    """One array argument of a case."""

    domain: Domain
    dimensions: tuple[str, ...]
    dtype: str | None = None

    def astype(self, dtype: str) -> Input:
        """Fix the dtype. "complex" and "real" mean that kind, at the precision of the case."""
        return replace(self, dtype=dtype)

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(size_of(dimension, sizes) for dimension in self.dimensions)

    def bounds(self, sizes: Sizes) -> list[float]:
        return [size_of(b, sizes) if isinstance(b, str) else b for b in self.domain.bounds]

    def describe(self, sizes: Sizes) -> str:
        bounds = ",".join(f"{bound:g}" for bound in self.bounds(sizes))
        shape = ",".join(map(str, self.shape(sizes)))
        name = f"{self.domain.name}({bounds})" if bounds else self.domain.name
        return f"{name}[{shape}]" + (f":{self.dtype}" if self.dtype else "")

    def draw(self, rng: np.random.Generator, sizes: Sizes, dtype: DTypeLike) -> np.ndarray:
        def sample() -> np.ndarray:
            return np.asarray(self.domain.draw(rng, self.shape(sizes), *self.bounds(sizes)))

        x = sample()
        if x.dtype.kind not in "fc":
            return x.astype(self.dtype or x.dtype)
        if self.dtype == "complex":
            dtype = jnp.complex128 if needs_x64(dtype) else jnp.complex64
        else:
            dtype = jnp.finfo(dtype).dtype if self.dtype == "real" else self.dtype or dtype
        if not jnp.issubdtype(dtype, jnp.complexfloating):
            x = x.real
        elif x.dtype.kind == "f":
            x = np.array(x, complex)
            x.imag = sample()
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(dtype)


@dataclass(frozen=True)
class Size:
    """A static option that follows the case's sizes."""

    dimension: str


@dataclass(frozen=True)
class Case:
    """One call of an op. Arguments are `Input`s, lists of them, or plain values passed as is."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    chosen_sizes: Sizes = field(default_factory=dict)
    dtypes: tuple[str, ...] | None = None
    benchmarks: Mapping[str, Sizes] = field(default_factory=dict)
    at_kink: bool = False

    def at(self, **sizes: int) -> Case:
        """The case with these sizes for its dimensions."""
        return replace(self, chosen_sizes={**self.chosen_sizes, **sizes})

    def only(self, *dtypes: str) -> Case:
        """The case for these dtypes alone, as when its values do not fit the others."""
        return replace(self, dtypes=dtypes)

    def bench(self, label: str = "", /, **sizes: int) -> Case:
        """The case, also timed at these large sizes."""
        return replace(self, benchmarks={**self.benchmarks, label: sizes})

    def kinked(self) -> Case:
        """The case, marked as a point where the op is not twice differentiable."""
        return replace(self, at_kink=True)

    @property
    def inputs(self) -> list[Input]:
        return [x for x in jax.tree.leaves((self.args, dict(self.kwargs))) if isinstance(x, Input)]

    @property
    def smooth(self) -> bool:
        return not self.at_kink and all(x.domain.smooth for x in self.inputs)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of every named dimension."""
        leaves = jax.tree.leaves((self.args, dict(self.kwargs)))
        words = [w for x in self.inputs for w in (*x.dimensions, *x.domain.bounds)]
        words += [x.dimension for x in leaves if isinstance(x, Size)]
        names = re.findall(r"[^\W\d]\w*", " ".join(w for w in words if isinstance(w, str)))
        sizes = {**DEFAULT_SIZES, **self.chosen_sizes}
        return {name: sizes.get(name, OTHER_SIZE) for name in names}

    def draw(self, dtype: DTypeLike = "float32", seed: int = 0) -> tuple[tuple, dict[str, Any]]:
        """NumPy arguments and keywords, which depend only on the case's text and the seed."""
        rng = np.random.default_rng([seed, zlib.crc32(str(self).encode())])
        sizes = self.sizes

        def drawn(x: Any) -> Any:
            if isinstance(x, Size):
                return size_of(x.dimension, sizes)
            return x.draw(rng, sizes, dtype) if isinstance(x, Input) else x

        return jax.tree.map(drawn, (self.args, dict(self.kwargs)))

    def __str__(self) -> str:
        sizes = self.sizes

        def text(x: Any) -> str:
            if isinstance(x, Input):
                return x.describe(sizes)
            if isinstance(x, Size):
                return str(size_of(x.dimension, sizes))
            if isinstance(x, list | tuple):
                return ("[{}]" if isinstance(x, list) else "({})").format(",".join(map(text, x)))
            return getattr(x, "__name__", None) or repr(x)

        keywords = (f"{name}={text(x)}" for name, x in self.kwargs.items())
        return ", ".join([*map(text, self.args), *keywords])


def case(*args: Any, **kwargs: Any) -> Case:
    """A case, written as the op would be called."""
    return Case(args, kwargs)


def dim(dimension: str) -> Size:
    """An option that is the size of a dimension."""
    return Size(dimension)


def dims(shape: str) -> tuple[Size, ...]:
    """An option that is a shape, such as `dims("b m n")`."""
    return tuple(map(Size, shape.split()))


def between(low: float | str, high: float | str) -> Domain:
    """Uniform on an interval."""
    return Domain("between", lambda rng, shape, a, b: rng.uniform(a, b, shape), (low, high))


def integers(low: int | str, high: int | str) -> Domain:
    """int32 from `low` up to but not including `high`, with repeats."""
    return Domain(
        "integers", lambda rng, shape, a, b: rng.integers(a, b, shape, np.int32), (low, high)
    )


def values(array: Sequence[Any] | float, *, smooth: bool = True) -> Input:
    """Exactly these values: floats in the case's dtype, integers as int32."""
    x = np.array(array)
    x = x.astype(np.int32) if x.dtype.kind == "i" else x
    domain = Domain(str(array).replace(" ", ""), lambda rng, shape: x, smooth=smooth)
    return Input(domain, tuple(map(str, x.shape)))


REALS = Domain("real", lambda rng, shape: rng.standard_normal(shape))
POSITIVE = Domain("positive", lambda rng, shape: np.exp(rng.uniform(-1.5, 1.5, shape)))
NONZERO = Domain("nonzero", lambda rng, s: POSITIVE.draw(rng, s) * rng.choice([-1, 1], s))
TIES = Domain("ties", lambda rng, shape: rng.choice([-1.0, 0.0, 1.0], shape), smooth=False)
MASK = Domain("mask", lambda rng, shape: rng.random(shape) < 0.7)
KEY = Domain("key", lambda rng, shape: rng.integers(0, 2**32, shape, np.uint32))("2")


def pointwise(domain: Domain, *more: Case, **options: Any) -> list[Case]:
    """The cases of an elementwise op of one array, followed by `more`."""
    matrix = case(domain("m n"), **options).bench(m=4096, n=1024)
    return [matrix, case(domain(""), **options), case(domain("0 1 n"), **options), *more]


def broadcasts(left: Domain, right: Domain, *more: Case) -> list[Case]:
    """The cases of an elementwise op of two arrays: each way to broadcast, followed by `more`."""
    shapes = [
        ("m n", "m n"),
        ("", "m n"),
        ("m n", ""),
        ("n", "n n"),
        ("n n", "n 1"),
        ("b 1 n", "m 1"),
        ("1 n", "0 1"),
    ]
    return [
        case(left("m n"), right("n")).bench(m=4096, n=1024),
        *(case(left(a), right(b)) for a, b in shapes),
        *more,
    ]
