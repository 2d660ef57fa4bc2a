"""A verdict explains itself."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad
from refgrad.certifier.findings.witness import location
from tests.corpus import cases, further
from tests.corpus.cases import normal, pointwise, rule, unary

BY_NAME = {case.name: case for case in cases.CASES + further.CASES}


def certify(name):
    return refgrad.certify(*BY_NAME[name].build())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mean_off_by_one_percent", "constant factor: 1.0101"),
        ("tiny_output_wrong_sign", "wrong sign"),
        ("fft_uses_adjoint", "conjugate"),
        ("power_spectrum_not_conjugated", "conjugate"),
        ("matmul_not_transposed", "transpose"),
        ("shuffle_not_inverted", "permuted"),
        ("cotangents_swapped", "swapped cotangents"),
        ("bias_collapsed_by_mean", "broadcast not summed"),
        ("gain_collapsed_on_wrong_axis", "broadcast not summed"),
        ("cotangent_in_wrong_shape", "broadcast not summed"),
        ("embedding_overwrites", "overwritten repeats"),
        ("loss_ignores_cotangent", "ignored cotangent"),
        ("cotangent_averaged", "ignored cotangent"),
        ("second_output_dropped", "ignored cotangent"),
        ("sinc_nan_at_zero", "NaN"),
        ("bf16_running_sum", "precision loss"),
        ("stray_stop_gradient", "stop_gradient"),
        ("max_rewards_every_tie", "not a subgradient"),
        ("dense_bias_skips_activation", "a wrong or missing term"),
    ],
)
def test_the_cause_is_named(name, cause):
    certificate = certify(name)
    assert cause in certificate.findings[0].cause
    assert len(str(certificate).splitlines()) <= 24
    json.dumps(certificate.to_dict(), allow_nan=False)


@pytest.mark.parametrize(("forward", "sign"), [(jnp.add, 1), (jnp.subtract, -1)])
def test_a_broadcast_fault_that_all_ones_would_hide(forward, sign):
    fn = rule(lambda x, b: forward(x, b), lambda g, x, b: (g, sign * len(g) * g[0]))
    x, b = normal(1, 4, 3), normal(2, 3)
    np.testing.assert_array_equal(jax.grad(lambda b: fn(x, b).sum())(b), np.full(3, 4 * sign))
    (finding,) = refgrad.certify(fn, (x, b)).findings
    assert (finding.argnum, finding.name) == (1, "b")
    assert "broadcast not summed" in finding.cause


def test_a_finding_locates_the_fault():
    (finding,) = certify("dense_bias_skips_activation").findings
    assert (finding.check, finding.name, finding.path) == ("gradient", "params", "['b']")
    fn = unary(lambda x: 3 * x, lambda g, x: (3 * g).at[1, 2].multiply(2))
    certificate = refgrad.certify(fn, (normal(1, 2, 4),), seed=5)
    (finding,) = certificate.findings
    assert (finding.index, finding.wrong, finding.size) == ((1, 2), 1, 8)
    assert finding.got == pytest.approx(2 * finding.expected)
    assert finding.oracles["autodiff"] == finding.expected
    assert "finite differences" in str(certificate) and "seed=5" in str(certificate)


@pytest.mark.parametrize(
    ("region", "words"),
    [
        (np.s_[:], "all"),
        (np.s_[-1], "the last row, [15, :]"),
        (np.s_[:, 13:], "the last 3 columns, [:, 13:16]"),
        (np.s_[8:, :8], "all of [8:16, 0:8]"),
        (np.s_[::2, ::3], "scattered"),
    ],
)
def test_location(region, words):
    mask = np.zeros((16, 16), bool)
    mask[region] = True
    assert location(mask) == words


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_stated_resolution_is_honest(dtype):
    x = normal(1, 50, dtype=jnp.dtype(dtype))
    resolution = refgrad.certify(pointwise(jnp.sin, jnp.cos), (x,)).resolution
    assert resolution <= max(16 * jnp.finfo(dtype).eps, 1e-5)
    off = pointwise(jnp.sin, lambda x: jnp.cos(x) * (1 + 1.5 * resolution))
    assert refgrad.certify(off, (x,)).verdict == "refuted"


def test_what_cannot_be_decided_is_inconclusive():
    hidden = pointwise(cases.on_host(lambda xp, x: 1e7 + xp.sin(x)), jnp.cos)
    certificate = refgrad.certify(hidden, (normal(1, 4),))
    assert certificate.verdict == "inconclusive" and not certificate
    assert "pure_callback" in certificate.reason and "reference=" in certificate.reason
    assert refgrad.certify(hidden, (normal(1, 4),), reference=lambda x: 1e7 + jnp.sin(x))
    with pytest.raises(AssertionError, match="inconclusive"):
        refgrad.assert_certified(hidden, (normal(1, 4),))


def test_a_point_outside_the_domain_is_inconclusive():
    certificate = refgrad.certify(jnp.log, (np.float32([1, -1]),))
    assert certificate.verdict == "inconclusive" and "domain" in certificate.reason


def test_control_characters_stay_text():
    certificate = refgrad.certify(type("\x1b[2J", (), {"__call__": lambda _, x: x})(), (1.0,))
    assert "\x1b" not in str(certificate)
