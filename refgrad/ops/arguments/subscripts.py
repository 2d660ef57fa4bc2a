"""Einstein notation: its two forms, and one integer label for each axis."""

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

Labels = tuple[int, ...]


def in_letters(arguments: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `einsum(a, [0, 1], b, [1, 2], [0, 2])` as `einsum("AB,BC->AC", a, b)`."""
    if isinstance(arguments["subscripts"], str):
        return {}
    given = (arguments["subscripts"], *arguments.get("operands", ()))
    operands, inputs, output = given[:-1:2], given[1::2], given[-1:] if len(given) % 2 else ()
    labels = sorted({label for labels in inputs + output for label in labels} - {...})
    letters = {...: "...", **dict(zip(labels, sorted(string.ascii_letters)))}
    terms = ["".join(letters[label] for label in term) for term in inputs + output]
    subscripts = "->".join([",".join(terms[: len(inputs)]), *terms[len(inputs) :]])
    return {"subscripts": subscripts, "operands": operands}


def check_diagonals(subscripts: str, shapes: Sequence[Sequence[int]]) -> None:
    """NumPy refuses the diagonal of axes of sizes 1 and `n`, which JAX lets through."""
    for labels, shape in zip(parse(subscripts, shapes)[0], shapes):
        if len(set(zip(labels, shape))) > len(set(labels)):
            raise ValueError(f"an operand of shape {shape} repeats a letter on unequal axes")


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
