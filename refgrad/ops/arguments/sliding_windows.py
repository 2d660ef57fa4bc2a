"""The options of the convolutions and pools, checked and given one entry for each spatial axis."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

type Ints = int | Sequence[int]
type Padding = str | int | Sequence[int | Sequence[int]]
type Pairs = tuple[tuple[int, int], ...]


class WindowOptions(NamedTuple):
    """A named padding stays a name, so that the specification and the kernel each work it out."""

    space: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | Pairs


def conv_options(
    x: Sequence[int], w: Sequence[int], strides: Ints, padding: Padding, dilation: Ints, groups: int
) -> tuple[WindowOptions, int]:
    """The windows and the number of groups, for arrays with the shapes `x` and `w`."""
    if len(x) < 3 or len(w) != len(x):
        raise ValueError(f"x must be [N, *space, C] and w [*window, C // groups, O], not {x}, {w}")
    groups = whole_number("groups", groups)
    if groups < 1 or x[-1] != groups * w[-2] or w[-1] % groups:
        raise ValueError(
            f"with groups={groups}, the {x[-1]} channels of x must be groups times the {w[-2]} "
            f"inputs of w, and its {w[-1]} outputs a multiple of groups"
        )
    return window_options(x[1:-1], w[:-2], strides, padding, dilation), groups


def conv_transpose_options(
    lhs: Sequence[int],
    rhs: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Ints | None,
) -> tuple[tuple[int, ...], str | Pairs, tuple[int, ...]]:
    """The strides, padding and dilation, for arrays with the shapes `lhs` and `rhs`."""
    rank = len(sequence("strides", strides))
    if len(lhs) != len(rhs) or len(lhs) != rank + 2:
        raise ValueError(
            f"lhs {lhs} and rhs {rhs} need two axes besides those of strides {strides}"
        )
    checked = _padding(padding, rank)
    return (
        per_axis("strides", strides, rank),
        padding if isinstance(padding, str) else checked,  # here JAX tells "same" from "SAME"
        per_axis("rhs_dilation", 1 if rhs_dilation is None else rhs_dilation, rank),
    )


def pool_options(
    x: Sequence[int], window_shape: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> WindowOptions:
    """The windows of a pool of an array with the shape `x`."""
    rank = len(sequence("window_shape", window_shape))
    if not 0 < rank < len(x):
        raise ValueError(f"x must be [*batch, *space, C] for the window {window_shape}, not {x}")
    space = x[-1 - rank : -1]
    return window_options(space, window_shape, 1 if strides is None else strides, padding)


def window_options(
    space: Sequence[int], shape: Ints, strides: Ints, padding: Padding, dilation: Ints = 1
) -> WindowOptions:
    rank = len(space)
    checked = _padding(padding, rank)
    if not isinstance(checked, str) and any(n + sum(pair) < 0 for n, pair in zip(space, checked)):
        raise ValueError(f"padding {checked} crops more than all of the sizes {tuple(space)}")
    return WindowOptions(
        tuple(space),
        per_axis("the window's shape", shape, rank),
        per_axis("strides", strides, rank),
        per_axis("dilation", dilation, rank),
        checked,
    )


def per_axis(name: str, option: Ints, rank: int) -> tuple[int, ...]:
    sizes = tuple(whole_number(name, size) for size in _repeated(option, rank))
    if len(sizes) != rank or any(size < 1 for size in sizes):
        raise ValueError(f"{name} must be positive, one for each of {rank} axes, not {option}")
    return sizes


def whole_number(name: str, value: Any) -> int:
    """`value` as a Python integer, which cannot wrap as NumPy's narrow ones do."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes only integers, not {value!r}") from None


def sequence(name: str, option: Sequence[int]) -> Sequence[int]:
    if not isinstance(option, Sequence):
        raise TypeError(f"{name} must have one size for each axis, not {option}")
    return option


def _padding(padding: Padding, rank: int) -> str | Pairs:
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "SAME_LOWER", "VALID"):
            raise ValueError(f"padding must be 'SAME', 'SAME_LOWER' or 'VALID', not {padding!r}")
        return padding.upper()
    pairs = [_repeated(entry, 2) for entry in _repeated(padding, rank)]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding needs (low, high) for each of {rank} axes, not {padding}")
    return tuple((whole_number("padding", lo), whole_number("padding", hi)) for lo, hi in pairs)


def _repeated(option: Any, count: int) -> Sequence[Any]:
    return option if isinstance(option, Sequence) else [option] * count
