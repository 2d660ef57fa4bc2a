"""Tests that every op passes. A new op needs no new code here."""

import pytest

from refgrad.rules import CATALOGUE

every_rule = pytest.mark.parametrize(
    "rule",
    CATALOGUE.values(),
    ids=[f"{rule.op.family}.{name}" for name, rule in CATALOGUE.items()],
)


def typical(rule):
    """The op's first case, and the narrowest full-precision dtype that it has."""
    case = rule.op.cases[0]
    return case, next(d for d in ("float32", "complex64") if case in rule.op.cases_for(d))
