"""How each op is differentiated. The modules mirror those of `refgrad.ops`."""

from typing import TYPE_CHECKING

from refgrad import core as _core
from refgrad.rules.activation import *
from refgrad.rules.attention import *
from refgrad.rules.binary import *
from refgrad.rules.contraction import *
from refgrad.rules.creation import *
from refgrad.rules.cumulative import *
from refgrad.rules.fft import *
from refgrad.rules.indexing import *
from refgrad.rules.linalg import *
from refgrad.rules.loss import *
from refgrad.rules.normalization import *
from refgrad.rules.reduction import *
from refgrad.rules.shape import *
from refgrad.rules.spatial import *
from refgrad.rules.special import *
from refgrad.rules.unary import *

CATALOGUE: dict[str, _core.Rule] = {
    found.op.name: found for found in map(_core.rule_of, list(globals().values())) if found
}
"""Every rule, by the name of its op."""

if not TYPE_CHECKING:  # type checkers cannot evaluate this, and follow the imports above instead
    __all__ = list(CATALOGUE)
