"""A NaN or infinity whose cotangent is zero gives gradient zero wherever it does in JAX."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refgrad.core.op import Role
from refgrad.rules import CATALOGUE

POINTS = [np.nan, np.inf, -np.inf, 0.0, 0.5, -2.0]
FAMILIES = ("unary", "binary", "activation", "special")
OPTIONS = {
    "astype": (None, "float32"),
    "dropout": (None, np.uint32([0, 1])),
    "where": (True, None, None),
}
KNOTS = np.float32([-3, -1, 0, 1, 2, 4])
OTHERS = {
    "glu": ("glu", None),
    "sort": ("sort", None),
    "segment_max": ("segment_max", None, np.int32([0, 0, 1, 2, 2, 3]), 4),
    "interp-points": ("interp", None, KNOTS, KNOTS**2),
    "interp-values": ("interp", KNOTS + 0.5, KNOTS, None),
    "linspace": ("linspace", None, None, 3),
    **{f"pad-{mode}": ("pad", None, 2, mode) for mode in ("median", "maximum", "linear_ramp")},
}


def calls():
    """For each op, the arguments of a call, with `None` in the place of each operand."""
    for name, rule in CATALOGUE.items():
        if rule.op.family in FAMILIES and name not in OTHERS:
            operands = [None for role in rule.op.roles.values() if role is Role.OPERAND]
            yield pytest.param(rule, OPTIONS.get(name, operands), id=f"{rule.op.family}.{name}")
    for label, (name, *arguments) in OTHERS.items():
        yield pytest.param(CATALOGUE[name], arguments, id=f"{CATALOGUE[name].op.family}.{label}")
    yield pytest.param(CATALOGUE["gelu"], (None, False), id="activation.gelu-exact")
    yield pytest.param(CATALOGUE["clip"], (None, -1.0, 1.0), id="binary.clip-constant")
    for exponent in (0, 1, 2, 1.0, 1.7):
        yield pytest.param(CATALOGUE["power"], (None, exponent), id=f"binary.power-{exponent}")


def gradients(function, arguments, operands, g):
    def call(*operands):
        remaining = iter(operands)
        return function(*(next(remaining) if a is None else a for a in arguments))

    y, pull_back = jax.vjp(call, *operands)
    return pull_back(jnp.full_like(y, g))


@pytest.mark.parametrize(("rule", "arguments"), list(calls()))
def test_a_masked_entry_is_no_worse_than_in_jax(rule, arguments):
    points = np.array(list(itertools.product(POINTS, repeat=sum(a is None for a in arguments))))
    operands = list(points.T.astype(np.float32))
    ours, theirs = (
        np.array(jax.jit(partial(gradients, function, arguments))(operands, 0.0), float).T
        for function in (rule.function, rule.op.twin)
    )
    leaks = np.argwhere((theirs == 0) & (ours != 0))
    assert not [f"operand {operand} at {points[row]}" for row, operand in leaks]
