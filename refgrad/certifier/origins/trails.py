"""Follows one element back through a program, to where its NaN, infinity or zero began.

No operation needs a rule here. The operand that is to blame is found by experiment: all others
of its kind are replaced by an ordinary number, and the result is still marked.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from refgrad.certifier.origins import places
from refgrad.certifier.origins.replay import Loop, Run, evaluate, has_body
from refgrad.certifier.tracing.jaxprs import MATRIX_ROUTINES
from refgrad.certifier.tracing.opening import KERNEL
from refgrad.core.dtypes import is_inexact

type Mark = Callable[[np.ndarray], np.ndarray]

ORDINARY = 0.5  # inside the domain of nearly every function


@dataclass(frozen=True)
class Element:
    run: Run
    var: Any
    index: tuple[int, ...]

    @property
    def value(self) -> Any:
        return np.asarray(self.run.read(self.var))[self.index]

    @property
    def maker(self) -> JaxprEqn | None:
        """The operation that computed it, unless it was only handed on or given."""
        eqn = None if isinstance(self.var, Literal) else self.run.makers.get(self.var)
        return None if eqn and has_body(eqn) else eqn

    @property
    def eqns(self) -> list[JaxprEqn]:
        """Its maker, after the calls and loops that hold that."""
        return [*(entry.eqn for entry in self.run.entries), *filter(None, [self.maker])]

    def operands(self) -> list[Element]:
        """Those of an elementwise maker."""
        assert self.maker
        shapes = [(var, var.aval.shape) for var in self.maker.invars]  # type: ignore[attr-defined]
        return [Element(self.run, var, broadcast_index(self.index, shape)) for var, shape in shapes]


def broadcast_index(index: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(i % size for i, size in zip(index, shape))


def trail(element: Element | None, marked: Mark) -> Iterator[Element]:
    """From a marked element back to the first one."""
    while element:
        yield element
        element = _before(element, marked)


def _before(element: Element, marked: Mark) -> Element | None:
    run, var, index = element.run, element.var, element.index
    if isinstance(var, Literal):
        return None
    if not (eqn := run.makers.get(var)):
        given = run.entry and var in run.jaxpr.invars
        return _outside(run, run.jaxpr.invars.index(var), index, marked) if given else None
    slot = eqn.outvars.index(var)
    if not has_body(eqn):
        return _operand(element, eqn, slot, marked)
    if isinstance(loop := run.inside(eqn), Run):
        return Element(loop, loop.jaxpr.outvars[slot], index)
    if slot < loop.carried:
        return _carried(loop, loop.turns, slot, index, marked)
    return Element(loop.turn(loop.iteration(index[0])), loop.body.outvars[slot], index[1:])


def _outside(run: Run, position: int, index: tuple[int, ...], marked: Mark) -> Element:
    """What a body's argument is to the run around it."""
    assert run.entry
    outer, eqn, turn = run.entry.run, run.entry.eqn, run.entry.turn
    var = eqn.invars[position - len(run.jaxpr.invars)]
    loop = outer.inside(eqn)
    if turn is None or isinstance(loop, Run) or (slot := position - len(loop.constants)) < 0:
        return Element(outer, var, index)
    if slot < loop.carried:
        return _carried(loop, turn, slot, index, marked)
    return Element(outer, var, (loop.iteration(turn), *index))


def _carried(loop: Loop, turn: int, slot: int, index: tuple[int, ...], marked: Mark) -> Element:
    """The result of the turn since which a carried element has been marked."""

    def is_marked(turn: int) -> bool:
        return bool(marked(np.asarray(loop.carry(turn)[slot])[index]))

    reach = 1
    while reach <= turn and is_marked(turn - reach):
        reach *= 2
    first = bisect_left(range(turn), True, max(0, turn - reach), turn - reach // 2, key=is_marked)
    start = loop.eqn.invars[slot - loop.carried - len(loop.rows)]
    if first == 0 and not (turn and _is_a_fill(loop, start)):
        return Element(loop.run, start, index)
    first = first or turn  # a fill may have been overwritten since, so every turn is looked at
    return Element(loop.turn(first - 1), loop.body.outvars[slot], index)


def _is_a_fill(loop: Loop, var: Any) -> bool:
    """Whether a loop's first carry is a buffer of one value, as a kernel's results are."""
    maker = None if isinstance(var, Literal) else loop.run.makers.get(var)
    in_kernel = KERNEL in places.scopes([loop.eqn], "Transform")
    return in_kernel or all(isinstance(x, Literal) for x in (maker.invars if maker else [var]))


def _operand(element: Element, eqn: JaxprEqn, slot: int, marked: Mark) -> Element | None:
    """A marked element of the operands that is enough to mark this one, unless none is needed."""
    run, inputs = element.run, element.run.inputs(eqn)
    arrays = {i: np.asarray(x) for i, x in enumerate(inputs) if is_inexact(x)}
    suspects = {i: np.flatnonzero(marked(x)) for i, x in arrays.items()}
    # Those in the same place come first, since most operations are elementwise.
    alike = [
        (i, position)
        for i, x in arrays.items()
        if x.ndim in (0, len(element.index)) and x.size
        if marked(x[at := broadcast_index(element.index, x.shape)])
        for position in [np.ravel_multi_index(at, x.shape) if at else 0]
    ]
    groups = [(i, np.array([position])) for i, position in alike] + list(suspects.items())
    ends = np.cumsum([0, *(positions.size for _, positions in groups)])

    def spoils(count: int) -> bool:
        """Whether the first so many suspects are enough."""
        trial = {i: x.copy().reshape(-1) for i, x in arrays.items() if suspects[i].size}
        for i, x in trial.items():
            x[suspects[i]] = ORDINARY
        for (i, positions), start in zip(groups, ends):
            if (kept := positions[: max(0, count - start)]).size:
                trial[i][kept] = arrays[i].reshape(-1)[kept]
        given = [trial[i].reshape(x.shape) if i in trial else x for i, x in enumerate(inputs)]
        return bool(marked(np.asarray(evaluate(eqn, given)[slot])[element.index]))

    if not ends[-1]:
        return None
    if eqn.primitive.name in MATRIX_ROUTINES:  # a matrix of ordinary numbers would be singular
        count = 1
    elif spoils(0):
        return None
    else:
        quick = next((n for n in range(1, len(alike) + 1) if spoils(n)), None)
        count = quick or bisect_left(range(ends[-1]), True, len(alike) + 1, key=spoils)
    i, positions = groups[group := int(np.searchsorted(ends, count)) - 1]
    index = np.unravel_index(positions[count - 1 - ends[group]], arrays[i].shape)
    return Element(run, eqn.invars[i], tuple(map(int, index)))
