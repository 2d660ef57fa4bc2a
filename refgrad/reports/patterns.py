"""Says what the failing shapes of a case share."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Condition:
    name: str
    text: str
    holds: Callable[[Sizes], bool]


def shared_pattern(failing: Sequence[Sizes], passing: Sequence[Sizes]) -> str | None:
    """The simplest description that fits each failing shape and no passing one, if there is any."""
    if not passing:
        return "every shape" if len(failing) > 1 else None
    conditions = [c for c in _conditions(failing, passing) if all(map(c.holds, failing))]
    admitted = [{i for i, sizes in enumerate(passing) if c.holds(sizes)} for c in conditions]
    for count in (1, 2, 3):
        for chosen in itertools.combinations(range(len(conditions)), count):
            if not set.intersection(*(admitted[i] for i in chosen)):
                return _sentence([conditions[i] for i in chosen])
    return None


def _conditions(failing: Sequence[Sizes], passing: Sequence[Sizes]) -> Iterator[Condition]:
    for name in failing[0]:
        yield from _of_one(name, {s[name] for s in failing}, {s[name] for s in passing})
    for a, b in itertools.permutations(failing[0], 2):
        yield from _of_two(a, b)


def _of_one(name: str, failing: set[int], passing: set[int]) -> Iterator[Condition]:
    low, high, divisor = min(failing), max(failing), math.gcd(*failing)

    def condition(text: str, holds: Callable[[int], bool]) -> Condition:
        return Condition(name, text, lambda sizes: holds(sizes[name]))

    def with_remainder(tile: int) -> Condition:
        return condition(f"not a multiple of {tile}", lambda size: size % tile != 0)

    if low == high:
        yield condition(str(low), lambda size: size == low)
    if below := [size for size in passing if size < low]:
        yield condition(f"above {max(below)}", lambda size: size >= low)
    if above := [size for size in passing if size > high]:
        yield condition(f"below {min(above)}", lambda size: size <= high)
    spared = passing - failing
    tiles = {math.gcd(*spared), math.gcd(*(size for size in spared if size >= low - 1))}
    yield from (with_remainder(tile) for tile in sorted(tiles, reverse=True) if tile > 1)
    if divisor > 1:
        yield condition(f"a multiple of {divisor}", lambda size: size % divisor == 0)


def _of_two(a: str, b: str) -> Iterator[Condition]:
    if a < b:
        yield Condition(a, f"equal to {b}", lambda sizes: sizes[a] == sizes[b])
        yield Condition(a, f"not equal to {b}", lambda sizes: sizes[a] != sizes[b])
    yield Condition(a, f"above {b}", lambda sizes: sizes[a] > sizes[b])


def _sentence(conditions: Sequence[Condition]) -> str:
    texts: dict[str, list[str]] = {}
    for condition in conditions:
        texts.setdefault(condition.name, []).append(condition.text)
    (name, first), *others = ((name, " and ".join(parts)) for name, parts in texts.items())
    rest = " and ".join(f"{other} is {text}" for other, text in others)
    opening = f"{name} = {first}" if first.isdigit() else f"every {name} that is {first}"
    return f"{opening}, when {rest}" if rest else opening
