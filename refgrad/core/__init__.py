"""What ops and rules are written with."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from refgrad.core.broadcasting import sum_to
from refgrad.core.cases import (
    KEY,
    MASK,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Case,
    Domain,
    between,
    broadcasts,
    case,
    dim,
    dims,
    integers,
    pointwise,
    values,
)
from refgrad.core.dtypes import COMPLEX, FLOATS, HALF, INEXACT, accumulator, inexact, widened
from refgrad.core.forward_mode import with_jvp
from refgrad.core.op import Limitation, Op, op
from refgrad.core.rule import Rule, rule, rule_of
from refgrad.core.types import Axis, BoolArray, IntArray, KeyArray, Shaped, Static

__all__ = [
    "COMPLEX", "FLOATS", "HALF", "INEXACT", "KEY", "MASK", "NONZERO", "POSITIVE", "REALS", "TIES",
    "Array", "ArrayLike", "Axis", "BoolArray", "Case", "DTypeLike", "Domain", "IntArray",
    "KeyArray", "Limitation", "Op", "Rule", "Shaped", "Static", "accumulator", "between",
    "broadcasts", "case", "dim", "dims", "inexact", "integers", "op", "pointwise", "rule",
    "rule_of", "sum_to", "values", "widened", "with_jvp",
]  # fmt: skip
