"""An op that JAX or optax has gives the same values, shapes, dtypes and weak types."""

import inspect
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_inexact
from refgrad.rules import CATALOGUE

NAMESPACES = (
    jnp, jax.nn, jax.scipy.special, jnp.linalg, jax.scipy.linalg, jnp.fft, jax.ops, jax.lax,
    jax.image, optax.losses,
)  # fmt: skip
NAMESAKES = {"conv"}  # jax.lax has another function by this name
REDRAWS = 3


def original(name):
    if name == "resize":  # jax.numpy's, which comes first, repeats an array rather than scale it
        return jax.image.resize
    return next(filter(callable, (getattr(space, name, None) for space in NAMESPACES)), None)


SHARED = [rule for name, rule in CATALOGUE.items() if original(name) and name not in NAMESAKES]
shared_rules = pytest.mark.parametrize(
    "rule", SHARED, ids=[f"{rule.op.family}.{rule.op.name}" for rule in SHARED]
)


def accepts(function, args, kwargs):
    """Whether JAX takes this call. refgrad takes some more, such as half types in linalg."""
    call = OnArrays(function, args, kwargs)
    try:
        jax.jit(call.flat).lower(*call.arrays)
    except Exception:
        return False
    return True


def types(function, args, kwargs):
    call = OnArrays(function, args, kwargs)
    results = jax.tree.leaves(jax.eval_shape(call.flat, *call.arrays))
    return [(y.shape, y.dtype, y.weak_type) for y in results]


def resized(rng, case):
    return case.at(**{name: int(rng.integers(1, 10)) for name in case.sizes})


@shared_rules
def test_values(rule):
    op, rng = rule.op, np.random.default_rng(zlib.crc32(rule.op.name.encode()))
    cases = op.cases_for("float32") or op.cases_for("complex64")
    for index in rng.permutation(len(cases))[:REDRAWS]:
        case = resized(rng, cases[index])
        args, kwargs = case.draw("float32" if "float32" in op.dtypes else "complex64")
        theirs = original(op.name) if accepts(original(op.name), args, kwargs) else op.twin

        def both(*args, **kwargs):
            return rule.function(*args, **kwargs), theirs(*args, **kwargs)  # noqa: B023

        call = OnArrays(both, args, kwargs)
        quick = {"xla_backend_optimization_level": 0}
        results = jax.jit(call.flat, compiler_options=quick)(*call.arrays)
        for got, expected in zip(*map(jax.tree.leaves, results), strict=True):
            got, expected = (np.asarray(y).astype(complex) for y in (got, expected))
            # Where JAX's formula overflows or cancels, ours is right; those are tested apart.
            sound = np.isfinite(expected) & (case.dtypes is None)
            atol = 1e-4 * np.max(np.abs(expected[sound]), initial=1e-2)
            np.testing.assert_allclose(got[sound], expected[sound], 1e-4, atol, err_msg=str(case))


def variations(rng, rule, case):
    """The case in its dtypes, and with operands swapped for other dtypes and Python scalars."""

    def swapped(x):
        if not is_inexact(x):
            return x
        kinds = ["float32", "bfloat16", "float16", "int32", "bool"] + [float, int] * (x.ndim == 0)
        kind = kinds[rng.integers(len(kinds))]
        return np.ones(x.shape, jnp.dtype(kind)) if isinstance(kind, str) else kind(1)

    for dtype in ("float32", "bfloat16", "complex64"):
        if dtype in rule.op.dtypes and dtype in (case.dtypes or [dtype]):
            yield case.draw(dtype)
    for _ in range(2):
        yield jax.tree.map(swapped, case.draw())
    yield jax.tree.map(lambda x: np.ones(x.shape, np.int32) if is_inexact(x) else x, case.draw())


@shared_rules
def test_types(rule):
    rng, theirs = np.random.default_rng(zlib.crc32(rule.op.name.encode())), original(rule.op.name)
    compared = 0
    for case in rule.op.cases:
        for args, kwargs in variations(rng, rule, resized(rng, case)):
            try:
                expected = types(theirs, args, kwargs)
            except Exception:  # JAX refuses this call, so no program depends on it
                continue
            if rule.op.name == "dot_product_attention" and expected[0][1].kind in "ib":
                continue  # JAX truncates the probabilities to integers there, and we do not
            if rule.op.name == "sqrtm" and not np.iscomplexobj(args[0]):  # JAX's is always complex
                expected = [
                    (shape, jnp.result_type(*args, 1.0), weak) for shape, _, weak in expected
                ]
            given = jax.tree.map(lambda x: getattr(x, "dtype", x), (args, kwargs))
            assert types(rule.function, args, kwargs) == expected, (str(case), given)
            compared += 1
    assert compared


@shared_rules
def test_signature(rule):
    """Arguments mean the same by position, and have the same defaults."""
    theirs = inspect.signature(original(rule.op.name)).parameters
    ours = rule.op.signature.parameters
    by_position = (
        [p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY]
        for parameters in (ours, theirs)
    )
    for our, their in zip(*by_position):
        if their.kind is their.POSITIONAL_OR_KEYWORD:
            assert (our.name, our.kind) == (their.name, their.kind)
    for name in ours.keys() & theirs.keys():
        if isinstance(theirs[name].default, bool | int | float | str | tuple | None):
            assert ours[name].default == theirs[name].default, name
