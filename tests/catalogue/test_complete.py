"""The catalogue is gathered by star imports, in which one name could shadow another."""

import importlib
import pkgutil

from refgrad import ops
from refgrad.core import Op
from refgrad.rules import CATALOGUE


def test_every_op_has_its_rule():
    modules = pkgutil.iter_modules(ops.__path__, "refgrad.ops.")
    members = [x for m in modules for x in vars(importlib.import_module(m.name)).values()]
    assert {x for x in members if isinstance(x, Op)} == {rule.op for rule in CATALOGUE.values()}
