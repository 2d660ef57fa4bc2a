"""Einstein notation as one integer label for each axis."""

from collections import Counter
from collections.abc import Sequence

Labels = tuple[int, ...]


def parse(subscripts: str, shapes: Sequence[Sequence[int]]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result, for subscripts that `einsum` accepts.

    A letter's label is its code point. The axes of an ellipsis count up to -1, so that they line
    up from the right, as they broadcast.
    """
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes)]
    if not arrow:
        counts = Counter(left.replace("...", "").replace(",", ""))
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return list(map(_labels, terms, spans)), _labels(right, max(spans))


def _labels(term: str, span: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return (*map(ord, before), *range(-span if ellipsis else 0, 0), *map(ord, after))
