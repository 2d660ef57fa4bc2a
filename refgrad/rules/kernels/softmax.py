"""`softmax` and `log_softmax`, by the formulas that the losses use too."""

from refgrad.core import Array, Axis, BoolArray
from refgrad.ops.formulas import exponentials


def softmax(x: Array, axis: Axis, where: BoolArray | None) -> tuple[Array, None]:
    return exponentials.softmax(x, axis, where), None


def log_softmax(x: Array, axis: Axis, where: BoolArray | None) -> tuple[Array, None]:
    return exponentials.log_softmax(x, axis, where), None
