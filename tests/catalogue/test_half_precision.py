"""In half precision, no op's value or gradient is less accurate than plain JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_inexact, widened
from refgrad.core.partition import partition
from refgrad.rules import CATALOGUE

MARGIN = 1.5  # of two equally careful formulas, either may round more luckily on a small case
FLOAT32_ERROR = 1e-5  # the relative error that is free in a result wider than a half type
QUICK = {"xla_backend_optimization_level": 0}


def first_cases():
    for name, rule in CATALOGUE.items():
        for dtype in ("bfloat16", "float16"):
            if rule.op.cases_for(dtype) and not rule.op.limitation("cpu", dtype):
                label = f"{rule.op.family}.{name}-{dtype}"
                yield pytest.param(rule, rule.op.cases_for(dtype)[0], dtype, id=label)


def cotangent(y):
    """Multiples of 1/32, which every float type holds exactly."""
    steps = np.random.default_rng(0).integers(-64, 64, y.shape)
    return jnp.asarray(steps / 32, y.dtype)


def results_and_gradients(op, function, args, kwargs, cast=lambda x: x):
    call = OnArrays(function, args, kwargs, op)
    floats, rebuild = partition(call.args, is_inexact)

    def results(floats):
        return [y for y in jax.tree.leaves(call(*rebuild([*map(cast, floats)]))) if is_inexact(y)]

    def run(floats):
        ys, pull_back = jax.vjp(results, floats)
        return ys, pull_back([cotangent(y) for y in ys])[0]

    ys, gradients = jax.jit(run, compiler_options=QUICK)(floats)
    named = {f"result {i}": y for i, y in enumerate(ys)}
    return named | {f"gradient {i}": g for i, g in enumerate(gradients)}


def doubled(x):
    return x.astype(np.result_type(np.float64, widened(x))) if is_inexact(x) else x


def error(got, exact):
    """The distance between them, which is infinite if `got` has a NaN or infinity of its own."""
    got, exact = (np.asarray(x).astype(complex) for x in (got, exact))
    distance = np.linalg.norm(got[got != exact] - exact[got != exact])
    return np.inf if np.isnan(distance) else distance


@pytest.mark.parametrize(("rule", "case", "dtype"), list(first_cases()))
def test_no_less_accurate_than_jax(rule, case, dtype):
    op, drawn = rule.op, case.draw(dtype)
    ours = results_and_gradients(op, rule.function, *drawn)
    try:
        theirs = results_and_gradients(op, op.twin, *drawn)
    except TypeError, ValueError, NotImplementedError:  # JAX refuses half types, so a user casts
        theirs = results_and_gradients(op, op.twin, *drawn, cast=widened)
    with jax.enable_x64(True):
        exact = results_and_gradients(op, rule.specification, *jax.tree.map(doubled, drawn))

    for name, got in ours.items():
        truth = np.asarray(exact[name])
        unavoidable = error(truth.astype(got.dtype), truth)
        free = FLOAT32_ERROR * np.linalg.norm(truth[np.isfinite(truth)])
        assert np.isfinite(error(got, truth)), name
        assert error(got, truth) <= MARGIN * max(error(theirs[name], truth), unavoidable, free), (
            name
        )
