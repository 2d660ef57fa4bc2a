"""A refutation names its line."""

import json
import os
import pty
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refgrad
from refgrad.certifier.origins import remedies, replay
from refgrad.cli import main
from tests.corpus import transformers
from tests.corpus.cases import normal, pointwise
from tests.corpus.origins import FAULTS

f32 = np.float32
SMALL = transformers.Size(layers=2, width=8, heads=2, vocabulary=16, length=12)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_the_faulty_line_is_named(fault):
    certificate = refgrad.certify(*fault.build(True))
    assert certificate.verdict == "refuted"
    assert fault.is_named(certificate.origin), certificate
    assert str(certificate).splitlines()[1].startswith("  origin")
    json.dumps(certificate.to_dict(), allow_nan=False)
    refgrad.assert_certified(*fault.build(False))


@pytest.mark.parametrize("fault", transformers.FAULTS)
@pytest.mark.parametrize(("library", "dtype"), [("flax", "bfloat16"), ("equinox", "float32")])
def test_the_layer_of_a_transformer_is_named(library, dtype, fault):
    loss, args, layer = transformers.transformer(library, dtype, fault, layer=1, size=SMALL)
    certificate = refgrad.certify(loss, args)
    assert transformers.is_named(certificate.origin, fault, layer), certificate
    assert sum(not finding.upstream for finding in certificate.findings) == 1
    assert len(str(certificate).splitlines()) <= 18


def test_a_nan_in_the_result_is_located_too():
    def loss(x):
        return jnp.sum(jnp.log(x - 2))

    certificate = refgrad.certify(loss, (f32([3, 1]),))
    assert certificate.verdict == "inconclusive"
    assert certificate.origin.summary == "log(-1) is NaN"
    assert "return jnp.sum(jnp.log(x - 2))" in str(certificate)
    assert refgrad.certify(loss, (f32([3, 2]),)).origin.summary == "log(0) is -inf"


def test_a_nan_that_persists_is_named_at_its_first_iteration(monkeypatch):
    monkeypatch.setattr(replay, "KEPT_BYTES", 64)  # so that most carries are computed again

    def loss(x):
        def step(total, time):
            return total + jnp.sqrt(x * (time < 70)), None

        return lax.scan(step, x, jnp.arange(100))[0].sum()

    assert refgrad.certify(loss, (f32([1, 2]),)).origin.iteration == (70,)


@pytest.mark.parametrize(
    ("name", "function", "x"),
    [
        ("norm", lambda ops, x: ops.norm(x), [0, 0]),
        ("std", lambda ops, x: ops.std(x), [1, 1]),
        ("atan2", lambda ops, x: ops.arctan2(*x), [0, 0]),
        ("softmax", lambda ops, x: ops.softmax(x - np.inf), [0, 1]),
        ("log_softmax", lambda ops, x: ops.log_softmax(x - np.inf), [0, 1]),
        ("logsumexp", lambda ops, x: ops.logsumexp(x - np.inf), [0, 1]),
    ],
)
def test_the_op_that_a_remedy_names_is_right_there(name, function, x):
    class Plain:
        norm, std, arctan2 = map(staticmethod, (jnp.linalg.norm, jnp.std, jnp.arctan2))
        softmax, log_softmax = map(staticmethod, (jax.nn.softmax, jax.nn.log_softmax))
        logsumexp = staticmethod(jax.nn.logsumexp)

    def loss(ops, x):
        return jnp.sum(x * x) + jnp.sum(jnp.where(False, function(ops, x), 0))

    found = refgrad.certify(partial(loss, Plain), (f32(x),))
    assert f"refgrad.{remedies.REPLACEMENTS[name][0]}," in found.origin.remedy, found
    np.testing.assert_array_equal(jax.grad(partial(loss, refgrad))(f32(x)), 2 * f32(x))


def test_padded_data_is_not_differentiated():
    def loss(w, y):
        return jnp.sum((w - jnp.nan_to_num(y)) ** 2)

    args = f32([1, 2]), f32([3, np.nan])
    certificate = refgrad.assert_certified(loss, args)
    assert certificate.data == ("y",) and "as data" in str(certificate)
    with pytest.raises(ValueError, match=r"y is NaN.*argnums"):
        refgrad.certify(loss, args, argnums=(0, 1))


@pytest.mark.parametrize("size", [3, 2**17 + 1])
def test_a_scalars_numbers_are_those_of_grad(size):
    def loss(x):
        return jnp.sum(2 * x + lax.stop_gradient(x))

    certificate = refgrad.certify(loss, (normal(0, size),))
    assert (certificate.findings[0].got, certificate.findings[0].expected) == (2, 3)
    assert "cotangent" not in str(certificate)


def test_other_numbers_come_with_their_cotangent():
    fn, x = pointwise(jnp.sin, jnp.sin), normal(0, 7)
    certificate = refgrad.certify(fn, (x,))
    (finding,) = certificate.findings
    (gradient,) = jax.vjp(fn, x)[1](*finding.cotangent)
    assert finding.got == pytest.approx(gradient[finding.index]) and ".cotangent" in str(
        certificate
    )
    assert finding.expected == pytest.approx((finding.cotangent[0] * np.cos(x))[finding.index])


def test_a_partial_keeps_its_name():
    def scaled(x, by):
        return x * by

    assert refgrad.certify(partial(scaled, by=2), (1.0,)).subject.startswith("scaled(x: ")


def test_the_origin_reaches_every_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "return x + jax.lax.stop_gradient(x) * (1 < 2)"
    (tmp_path / "mine.py").write_text(f"import jax\ndef double(x):\n    {line}\n")
    (tmp_path / "sweep.toml").write_text(
        'target = "mine.py:double"\nargs = ["3"]\ndtypes = ["float32"]\n'
    )
    assert main(["sweep", "sweep.toml", "--out", "out", "--jobs", "1"]) == 1
    record = json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[0])
    assert record["findings"][0]["origin"]["line"] == {"file": "mine.py", "number": 3, "text": line}
    for report in ("junit.xml", "report.html"):
        text = (tmp_path / "out" / report).read_text()
        assert "mine.py:3" in text and "1 < 2" not in text


def test_a_terminal_sees_progress():
    script = (
        "import time, refgrad, refgrad.certifier.progress as p\n"
        "import refgrad.certifier.checks.running as r\n"
        "p.PATIENCE, check = 0, r.ALWAYS['zero']\n"
        "r.ALWAYS['zero'] = lambda trial: time.sleep(0.5) or check(trial)\n"
        "refgrad.certify(refgrad.sin, (1.0,))"
    )
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stderr=terminal, env=env, check=True)
    assert b"certifying sin" in os.read(screen, 2**16)
    os.close(screen), os.close(terminal)


def test_a_nan_that_jit_would_hide():
    def loss(x, mask):
        return jnp.sum(jnp.sqrt(x * x * mask))

    args = normal(0, 4), np.arange(4) % 2 == 0
    assert np.isnan(jax.grad(loss)(*args)).any()
    certificate = refgrad.certify(loss, args)
    assert (certificate.findings[0].check, certificate.origin.name) == ("eager", "sqrt")


def test_two_nans_have_two_origins():
    def loss(a, b):
        return jnp.sum(jnp.where(a > 0, jnp.sqrt(a), 0) + jnp.where(b > 0, jnp.log(b), 0))

    findings = refgrad.certify(loss, (f32([-1, 1]), f32([0, 1]))).findings
    assert [(f.origin.name, f.upstream) for f in findings] == [("sqrt", False), ("log", False)]


def test_a_nan_at_second_order():
    certificate = refgrad.certify(lambda x: (x * x) ** 1.5 + x, (f32([0, 1]),), order=2)
    assert (certificate.findings[0].check, certificate.origin.name) == ("second order", "pow")


def test_a_stop_that_the_surrogate_asks_for_is_innocent():
    def loss(x):
        rounded = x + lax.stop_gradient(jnp.round(x) - x)
        return jnp.sum(rounded + 0.1 * lax.stop_gradient(x) * x)

    certificate = refgrad.certify(
        loss, (normal(0, 3),), surrogate=lambda x: (x + 0.1 * x * x).sum()
    )
    assert certificate.origin.line.text.startswith("return")


def test_a_nan_from_beyond_a_kernels_last_block():
    kernels = runpy.run_path(Path(__file__).parents[2] / "examples/pallas_tiles/kernels.py")
    origin = refgrad.certify(kernels["scale"], (normal(0, 11, 2), normal(1, 2))).origin
    assert origin.in_rule.text == "products = g[...] * x[...]" and "edge" in origin.summary


def test_a_buffer_that_starts_as_nan_is_innocent():
    def loss(x):
        def write(buffer, n):
            return buffer.at[n].set(jnp.sqrt(x[n])), None

        return lax.scan(write, jnp.full(3, np.nan), jnp.arange(3))[0].sum()

    origin = refgrad.certify(loss, (f32([1, -4, 1]),)).origin
    assert (origin.summary, origin.iteration) == ("sqrt(-4) is NaN", (1,))


def test_code_that_cannot_be_traced_gets_a_verdict_without_an_origin():
    def loss(x):
        return jnp.sum(x + lax.stop_gradient(x)) if x[0] > 0 else x[0]

    certificate = refgrad.certify(loss, (f32([1, 2]),))
    assert (certificate.verdict, certificate.origin) == ("refuted", None)


def test_a_stop_among_many_arrays_takes_one_finding():
    def loss(weights):
        x = normal(0, 3)
        for n, w in enumerate(weights):
            x = x + jnp.tanh((lax.stop_gradient(x) if n == 9 else x) @ w)
        return jnp.sum(x)

    first, *others = refgrad.certify(loss, ([normal(n, 3, 3) / 4 for n in range(12)],)).findings
    assert first.origin.kind == "stop_gradient"
    assert [f.path for f in others if f.upstream] == [f"[{n}]" for n in range(1, 9)]
