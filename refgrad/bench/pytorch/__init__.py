"""What a PyTorch user would write for each op of the catalogue that PyTorch has.

Each function takes refgrad's arguments, with tensors for arrays, and calls PyTorch's own kernels.
It raises `NotImplementedError` for an option or a case that PyTorch lacks.
"""

from collections.abc import Callable
from typing import Any

from refgrad.bench.pytorch import algebra, arrays, elementwise, layers, reductions, spatial
from refgrad.sweeps.kinds.conformance import strict

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: strict(function)
    for module in (elementwise, reductions, arrays, algebra, spatial, layers)
    for name, function in module.FUNCTIONS.items()
}
