"""The error model knows how GPUs and TPUs multiply matrices. Their rounding is emulated here."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import refgrad
from refgrad.certifier import supports
from refgrad.certifier.tracing import devices
from refgrad.core.calls import OnArrays
from refgrad.core.walker import Walker, equations
from refgrad.rules import CATALOGUE
from tests.corpus.cases import normal, rule

MANTISSA = {"gpu": 10, "tpu": 7}
CONTRACTIONS = ("dot_general", "conv_general_dilated")
HIGHEST = lax.Precision.HIGHEST


@dataclass(frozen=True)
class Rounding(Walker):
    bits: int

    def step(self, eqn, inputs):
        if eqn.primitive.name in CONTRACTIONS and eqn.params["precision"] != (HIGHEST, HIGHEST):
            inputs = [
                lax.reduce_precision(x, 8, self.bits) if x.dtype == "float32" else x for x in inputs
            ]
        if eqn.primitive.name == "platform_index":  # take the accelerators' formulation
            return [jnp.int32(len(eqn.params["platforms"]) - 1)]
        return super().step(eqn, inputs)


def emulated(fn, platform):
    """`fn`, with the contractions of its rule rounded as on `platform`.

    The function shows no rounding, so only the error model's knowledge of the device excuses it.
    """

    def rounded(f, *args):
        jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
        outputs = Rounding(MANTISSA[platform]).run(jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def pull_back(g, *args):
        return jax.vjp(fn, *args)[1](g)

    return rule(lambda *args: fn(*args), lambda *given: rounded(pull_back, *given))


@pytest.fixture(params=MANTISSA)
def platform(request, monkeypatch):
    """Makes the error model take the CPU for an accelerator."""
    for precision in (lax.Precision.DEFAULT, lax.Precision.HIGH):
        eps = devices.CONTRACTION_EPS[request.param, precision]
        monkeypatch.setitem(devices.CONTRACTION_EPS, ("cpu", precision), eps)
    return request.param


def matmul(forward=None, backward=None, factor=1.0):
    return rule(
        lambda a, b: jnp.matmul(a, b, precision=forward),
        lambda g, a, b: (
            jnp.matmul(g, b.T, precision=backward),
            factor * jnp.matmul(a.T, g, precision=backward),
        ),
    )


ARGS = normal(1, 32, 48), normal(2, 48, 16)


def test_the_cpu_does_not_allow_for_it():
    assert refgrad.certify(emulated(matmul(HIGHEST), "gpu"), ARGS).verdict == "refuted"


def test_right_rules_pass_and_wrong_ones_fail(platform):
    refgrad.assert_certified(emulated(matmul(), platform), ARGS)
    wrong = matmul(factor=1 + 16 * 2.0 ** -MANTISSA[platform])
    assert refgrad.certify(emulated(wrong, platform), ARGS).findings[0].argnum == 1


def test_precision_must_reach_the_backward_pass(platform):
    refgrad.assert_certified(emulated(matmul(HIGHEST, HIGHEST), platform), ARGS)
    assert refgrad.certify(emulated(matmul(HIGHEST), platform), ARGS).verdict == "refuted"


@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "dense",
        "einsum",
        "conv",
        "dot_product_attention",
        "layer_norm",
        "cumsum",
        "solve",
        "resize",
    ],
)
def test_catalogue_rules_pass(name, platform):
    op = CATALOGUE[name].op
    fn = OnArrays(CATALOGUE[name].function, *op.cases[0].draw(), op)
    refgrad.assert_certified(emulated(fn, platform), fn.args)


@pytest.mark.parametrize("name", [n for n, r in CATALOGUE.items() if "precision" in r.op.roles])
def test_catalogue_rules_pass_precision_on(name):
    op = CATALOGUE[name].op
    args, kwargs = op.cases[0].draw()
    fn = OnArrays(CATALOGUE[name].function, args, kwargs | {"precision": HIGHEST}, op)
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fn, *args)[1](fn(*args)))(*fn.args)
    contractions = [e for e in equations(jaxpr) if e.primitive.name in CONTRACTIONS]
    assert all(eqn.params["precision"] == (HIGHEST, HIGHEST) for eqn in contractions)


def test_a_tpu_has_no_double_precision():
    assert supports("gpu", "float64") and supports("tpu", "bfloat16")
    assert not supports("tpu", "float64") and not supports("tpu", "complex128")
