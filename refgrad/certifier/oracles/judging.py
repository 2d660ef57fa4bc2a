"""Puts each array of the arguments before the judges that can speak to it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from refgrad.certifier.oracles import by_differences, formula, hidden, rounding
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling, Turn, differs
from refgrad.certifier.tracing.layout import Leaf

TOO_MANY_TIES = "too many entries tie here to tell which subgradients are valid. Try fewer ties"


def rulings(turn: Turn, truth: Truth, leaf: Leaf, with_rounding: bool) -> Iterator[Ruling]:
    """The formula first. Its rounding is worth asking about only if that is right."""
    got, expected = turn.got[:, leaf.span], truth.expected[:, leaf.span]
    blind = truth.blind[leaf.span]
    judged = ~blind
    if truth.hull and (unsampled := truth.hull.unsampled[leaf.span]).any():
        judged &= ~unsampled
        yield Ruling(leaf, "formula", blind & False, expected, 0, 0, unsampled, TOO_MANY_TIES)
    # At an infinite input there is no slope to be right about: autodiff's limit will do, or 0.
    judged &= ~(np.isinf(turn.trial.x[leaf.span]) & ~got.any(0))
    if not blind.any() and not (wrong := judged & differs(leaf, got, expected)).any():
        yield Ruling(leaf, "formula", wrong, expected, resolution=formula.resolution(turn, leaf))
        return

    shown = bool(turn.doubles.formula)
    if shown and judged.any():
        ruling = formula.judge(turn, truth, leaf, judged)
        if shown := not ruling.wrong.any() or formula.is_faithful(turn, ruling):
            yield ruling
    if not shown and judged.any():
        yield hidden.judge(turn, truth, leaf, judged)
    if blind.any():
        yield by_differences.judge(turn, leaf, blind, truth.why_blind)
    if shown and with_rounding:
        ruling = rounding.judge(turn, truth, leaf)
        asked = judged | blind
        yield replace(ruling, wrong=ruling.wrong & asked, undecided=ruling.undecided & asked)
