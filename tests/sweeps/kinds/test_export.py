"""Vectors are read with NumPy and safetensors alone, and checked against closed forms."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import refgrad
from refgrad import core
from refgrad.sweeps.kinds.export import Export
from refgrad.sweeps.targets import Target

SAMPLE = Path(__file__).parents[2] / "data/vectors-format-1"
OPS = ["unary.tanh", "add", "unary.abs", "concatenate"]


def command(folder, *words):
    return [sys.executable, "-m", "refgrad", "export", "--out", str(folder), "-j", "1", *words]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    subprocess.run(command(folder, *OPS, "--stablehlo"), check=True)
    return folder


def summed_to(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def closed_form(case, xs, g):
    if case["op"] == "tanh":
        return np.tanh(xs[0]), [g / np.cosh(xs[0]) ** 2]
    if case["op"] == "abs":
        return np.abs(xs[0]), [g * np.sign(xs[0])]
    if case["op"] == "add":
        return xs[0] + xs[1], [summed_to(g, x.shape) for x in xs]
    axis = case["kwargs"].get("axis", 0)
    if len(xs) == 1 and "input.0" in case["inputs"]:
        return closed_form(case | {"inputs": {}}, list(xs[0]), g)[0], None
    ends = np.cumsum([x.size if axis is None else x.shape[axis] for x in xs])
    parts = np.split(g, ends[:-1], axis or 0)
    return np.concatenate(xs, axis), [part.reshape(x.shape) for part, x in zip(parts, xs)]


def check(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format"] == 1 and manifest["cases"]
    for case in manifest["cases"]:
        tensors = load_file(folder / case["file"])
        assert tensors["cotangent.0"].dtype == case["dtype"]
        xs = [tensors[name].astype(np.float64) for name in case["inputs"]]
        output, gradients = closed_form(case, xs, tensors["cotangent.0"].astype(np.float64))
        np.testing.assert_allclose(tensors["output.0"], output, rtol=1e-12, strict=True)
        for name, gradient in zip(case["inputs"], gradients or []):
            stored, tolerance = (
                tensors[name.replace("input", k)] for k in ("gradient", "tolerance")
            )
            np.testing.assert_allclose(stored, gradient, rtol=1e-10, atol=1e-14, strict=True)
            assert np.all(tolerance > 0) and np.all(tolerance < 1e-4)
    return manifest["cases"]


def test_vectors_match_closed_forms(exported):
    cases = check(exported)
    assert {case["kink"] for case in cases if case["op"] == "abs"} == {False, True}
    assert "stablehlo.tanh" in (exported / cases[0]["stablehlo"]["forward"]).read_text()


def test_a_stored_sample_of_format_1_still_reads():
    assert {case["op"] for case in check(SAMPLE)} == {"tanh"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_two_exports_are_identical_and_replace_an_older_one(exported, tmp_path):
    subprocess.run(command(tmp_path, "unary.sin"), check=True)
    subprocess.run(command(tmp_path, *OPS, "--stablehlo"), check=True)
    assert contents(tmp_path) == contents(exported)


def test_an_interrupted_export_leaves_no_manifest(tmp_path):
    with subprocess.Popen(command(tmp_path)) as process:
        while process.poll() is None and not any(tmp_path.glob("*/*.safetensors")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert not (tmp_path / "manifest.json").exists()


def test_only_certified_cases_are_written(tmp_path):
    (tmp_path / "mine.py").write_text("""
import refgrad
from refgrad.core import POSITIVE, REALS, case

@refgrad.op(cases=[case(POSITIVE("n")), case(REALS("20"))])
def plain(x):
    return abs(x)

@refgrad.rule(plain)
def magnitude(g):
    return g
""")
    assert subprocess.run(command(tmp_path, f"{tmp_path}/mine.py:magnitude")).returncode == 1
    (case,) = json.loads((tmp_path / "manifest.json").read_text())["cases"]
    assert case["case"] == "positive[4]"


def test_another_programs_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    assert subprocess.run(command(tmp_path, "add")).returncode == 2
    assert contents(tmp_path) == {"manifest.json": b'{"name": "my app"}'}


def export_of(function, folder, dtype="float32"):
    folder.mkdir(exist_ok=True)
    target = Target("mine", "", given=function)
    return Export(target=target, dtype=dtype, folder=folder, stablehlo=True)


def sine_with(slope=jnp.cos, kernel=jnp.sin):
    @refgrad.op(cases=[core.case(core.REALS("n"))])
    def sine(x):
        return jnp.sin(x)

    return refgrad.rule(sine, forward=lambda x: (kernel(x), None))(lambda g, x: g * slope(x))


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ({"slope": lambda x: jnp.cos(x) * (1 + 2**-21)}, "certified"),
        ({"kernel": lambda x: jnp.sin(x) * (1 + 2**-22)}, "certified"),
        ({"slope": jnp.sin}, "refuted"),
        ({"slope": lambda x: jnp.cos(x.astype("bfloat16"))}, "refuted"),
        ({"kernel": jnp.tanh}, "refuted"),
    ],
)
def test_a_fault_in_a_rule_or_kernel_changes_no_byte_of_a_smooth_case(tmp_path, fault, verdict):
    sound = export_of(sine_with(), tmp_path / "sound")
    faulty = export_of(sine_with(**fault), tmp_path / "faulty")
    assert (sound.run().verdict, faulty.run().verdict) == ("certified", verdict)
    if verdict == "refuted":
        assert not contents(faulty.folder)
        faulty.write()
    assert len(contents(sound.folder)) == 4
    assert contents(faulty.folder) == contents(sound.folder)


@pytest.mark.parametrize("marked", [True, False])
def test_only_at_a_marked_kink_is_the_subgradient_the_rules(tmp_path, marked):
    @refgrad.op(cases=[core.case(core.values([-1.0, 0.0, 2.0], smooth=not marked))])
    def ramp(x):
        return jnp.maximum(x, 0)

    ruled = refgrad.rule(ramp)(lambda g, x: g * jnp.where(x == 0, 0.25, x > 0))
    assert export_of(ruled, tmp_path).run().verdict == "certified"
    tensors = load_file(tmp_path / "ramp.0.float32.safetensors")
    slopes = [0, 0.25 if marked else 0.5, 1]
    np.testing.assert_allclose(tensors["gradient.0"], tensors["cotangent.0"] * slopes)
    assert json.loads((tmp_path / "ramp.0.float32.json").read_text())["kink"]


def test_a_case_is_written_even_if_jaxs_own_rule_raises_at_it(tmp_path):
    @refgrad.op(cases=[core.case(core.REALS("2 0 0"))])
    def det(a):
        return jnp.linalg.det(a)

    assert export_of(refgrad.rule(det)(lambda g, a: a), tmp_path).run().verdict == "certified"
    assert load_file(tmp_path / "det.0.float32.safetensors")["output.0"].tolist() == [1, 1]


def guarded_sine(zeros):
    """Autodiff of its forward gives NaN at 0, where the slope is 1."""

    @refgrad.op(cases=[core.case(core.values([0.0] * zeros + [1.0]))])
    def sine(x):
        return jnp.where(x == 0, 0, jnp.sin(x) ** 2 / jnp.sin(x))

    return refgrad.rule(sine)(lambda g, x: g * jnp.cos(x))


def test_finite_differences_stand_in_where_autodiff_fails(tmp_path):
    assert export_of(guarded_sine(1), tmp_path).run().verdict == "certified"
    tensors = load_file(tmp_path / "sine.0.float32.safetensors")
    error = np.abs(tensors["gradient.0"] - tensors["cotangent.0"] * np.cos([0, 1]))
    assert np.all(error <= tensors["tolerance.0"]) and np.all(tensors["tolerance.0"] < 1e-4)


def test_the_rule_never_stands_in_for_the_oracles(tmp_path):
    assert export_of(guarded_sine(40), tmp_path).run().verdict == "unsupported"
    assert not contents(tmp_path)
