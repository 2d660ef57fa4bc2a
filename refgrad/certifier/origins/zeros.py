"""Why the `where` or the zero weight that the user relied on did not stop a NaN."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from refgrad.certifier.findings.origin import Line
from refgrad.certifier.origins import places
from refgrad.certifier.origins.tagging import Tagged, is_backward
from refgrad.certifier.origins.trails import Element, trail

SELECTIONS = {"gather", "slice", "dynamic_slice", "scatter", "dynamic_update_slice", "max", "min"}
PRODUCTS = {"mul", "div", "dot_general"}


@dataclass(frozen=True)
class Unstopped:
    op: str  # that made the zero
    line: Line | None
    product: str  # that is NaN

    def __str__(self) -> str:
        at = f" at {self.line.file}:{self.line.number}" if self.line else ""
        only = f"but that only makes its cotangent 0, and {self.product} is NaN"
        if self.op == "select_n":
            return f"the where{at} discards this value, {only}"
        if self.op in SELECTIONS:
            return f"the {self.op}{at} leaves this element out, {only}"
        return f"a factor of 0{at} does not stop it, since {self.product} is NaN"


def unstopped(tagged: Tagged, steps: list[Element]) -> Unstopped | None:
    """`steps` lead back from the result to the culprit. The first zero that it meets counts."""
    meetings = ((n, _zero_factor(x)) for n, x in enumerate(steps[::-1]) if np.isnan(x.value))
    n, zero = next((meeting for meeting in meetings if meeting[1]), (0, None))
    if not zero:
        return None
    step = steps[-1 - n]
    # A zero beside an infinity is followed too, as in 0 / inf.
    behind = (x for x in trail(zero, lambda x: (x == 0) | np.isinf(x)) if x.maker)
    cotangents = takewhile(lambda x: x.value == 0 and is_backward(x.eqns), behind)
    own = tagged.spot(steps[-1].eqns)
    makers = [
        spot
        for x in (step, *cotangents)
        if (spot := tagged.spot(x.eqns)) and spot != own
        if spot[-1].primitive.name in {"select_n", *SELECTIONS, *PRODUCTS}
        if not places.jax_functions(spot)  # the user relies on none inside JAX's formulas
    ]
    if not makers:
        return None
    spoiler = "inf" if n and np.isinf(steps[-n].value) else "NaN"
    is_quotient = step.eqns[-1].primitive.name == "div" and step.operands()[1].value == 0
    product = "0 / 0" if is_quotient else f"0 * {spoiler}"
    return Unstopped(makers[-1][-1].primitive.name, places.line_of(*makers[-1]), product)


def _zero_factor(step: Element) -> Element | None:
    match step.eqns[-1].primitive.name:
        case "mul":
            factors = step.operands()
        case "div":
            factors = step.operands()[:1]
        case "dot_general":
            factors = _spoilt_term(step)
        case _:
            factors = []
    return next((x for x in factors if x.value == 0), None)


def _spoilt_term(step: Element) -> list[Element]:
    """The two factors of the first term of a matrix product's sum that is not finite."""
    eqn, indices = step.eqns[-1], []
    summed, batch = eqn.params["dimension_numbers"]
    arrays, free = list(map(np.asarray, step.run.inputs(eqn))), iter(step.index[len(batch[0]) :])
    grid = np.indices([1, *(arrays[0].shape[axis] for axis in summed[0])])
    zero, *terms = grid.reshape(len(grid), -1)
    for x, own_summed, own_batch in zip(arrays, summed, batch):
        known: dict[int, Any] = dict(zip(own_summed, terms)) | dict(zip(own_batch, step.index))
        indices.append(
            tuple(zero + (known[n] if n in known else next(free)) for n in range(x.ndim))
        )
    term = np.argmin(np.isfinite(arrays[0][indices[0]]) & np.isfinite(arrays[1][indices[1]]))
    return [
        Element(step.run, var, tuple(int(i[term]) for i in index))
        for var, index in zip(eqn.invars, indices)
    ]
