"""Every allowance has a sound rule that needs it. One that no rule needs should go."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from refgrad import Certifier
from refgrad.certifier.oracles import tolerances
from refgrad.certifier.oracles.turn import Turn
from tests.certifier.test_corpus import CASES
from tests.corpus.allowances import iterate
from tests.corpus.cases import BF16, F32, normal, on_host, pointwise, unary, uniform


def from_the_corpus(name):
    return next(case.build for case in CASES if case.name == name)


def summed_in_order(rows):
    def backward(g, b):
        return lax.scan(lambda total, row: (total + row, None), 0 * b, g)[0]

    return lambda: (unary(lambda b: b + jnp.zeros((rows, 1)), backward), (normal(1, 16),))


def one_row_taken_often():
    return lambda table: table[np.zeros(2**16, np.int32)], (normal(1, 1, 8),)


def hidden_third():
    third = on_host(lambda xp, g: g * 0.333984375)
    fn = unary(lambda x: (x.astype(F32) / 3).astype(BF16), lambda g, x: third(g).astype(BF16))
    return fn, (normal(1, 4096, dtype=BF16),)


def loose_solvers():
    def solve(b, tolerance):
        return iterate(lambda z: 0.8 * z + b, b, tolerance * jnp.abs(b).max())

    return unary(lambda b: solve(b, 0.02), lambda g, b: solve(g, 0.04)), (uniform(1, 1, 2, 4),)


def cancelling_oracle():
    slope = lambda x: -0.5 / (jnp.sqrt(x + 1) * jnp.sqrt(x) * (jnp.sqrt(x + 1) + jnp.sqrt(x)))
    return pointwise(lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x), slope), (uniform(1, 1e11, 2e11, 8),)


def phase_in_another_order():
    return pointwise(lambda x: jnp.sin(x), lambda x: jnp.cos(x * 3 / 7 + x * 4 / 7)), (
        normal(1, 16, scale=900),
    )


def cancelling_in_bfloat16():
    return jax.nn.sigmoid, (uniform(1, 2.5, 3, 256, dtype=BF16),)


def hidden_and_touchy():
    """Both passes are hidden, and the rule's terms cancel."""
    forward = on_host(lambda xp, x: xp.square(x - 1000))
    backward = on_host(lambda xp, g, x: 2 * g * x - 2000 * g)
    return unary(forward, backward), (uniform(1, 1001, 1002, 8),)


CONSTANTS = {
    "ULPS": from_the_corpus("gradient_is_zero"),
    "SUM_ULPS": summed_in_order(2**12),
    "LONG_SUM_ULPS": one_row_taken_often,
    "APPROXIMATION": from_the_corpus("gelu_tanh_slope_in_bfloat16"),
    "FLUSHED": from_the_corpus("softmax_cancels_in_float64"),
    "SAFETY": from_the_corpus("float64_cancellation"),
    "ESTIMATE_SAFETY": from_the_corpus("opaque_float16"),
    "BIAS": hidden_third,
    "SOLVER_ERROR": from_the_corpus("conjugate_gradients"),
    "SOLVER_GAIN": loose_solvers,
}
MEASURED = {
    "doubt": from_the_corpus("bias_before_batch_norm"),
    "oracle_amplification": cancelling_oracle,
    "formula_amplification": from_the_corpus("gelu_far_into_its_tails"),
    "conditioning": phase_in_another_order,
    "drift": from_the_corpus("bf16_relu_network"),
    "autodiff_error": cancelling_in_bfloat16,
    "own_error": from_the_corpus("softmax_cancels_in_float64"),
    "truncation": from_the_corpus("adjoint_capped_early"),
    "touchiness": from_the_corpus("foreign_forward_rounded_phase_wrong"),
    "unsteadiness": hidden_and_touchy,
}


def assert_needed(build, remove):
    """Without the allowance, the verdict is worse."""
    fn, args, *options = build()
    ranks = ["certified", "inconclusive", "refuted"]
    with jax.enable_x64(any(x.dtype == np.float64 for x in jax.tree.leaves(args))):
        certifier = Certifier(fn, args, **dict(*options))
        usual = certifier(args)
        remove()
        assert ranks.index(certifier(args).verdict) > ranks.index(usual.verdict), usual


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_is_needed(name, monkeypatch):
    assert_needed(CONSTANTS[name], lambda: monkeypatch.setattr(tolerances, name, 2.0**-40))


@pytest.mark.parametrize("name", MEASURED)
def test_a_measurement_is_needed(name, monkeypatch):
    nothing = property(lambda turn: np.zeros(turn.trial.inputs.size))
    assert_needed(MEASURED[name], lambda: monkeypatch.setattr(Turn, name, nothing))


def test_every_allowance_is_listed():
    section = Path(tolerances.__file__).read_text().split("- allowances")[1].split("# ---")[0]
    assert set(re.findall(r"^(\w+) =", section, re.MULTILINE)) == set(CONSTANTS)
