import importlib.util
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import refgrad
from refgrad.certifier import certify_external
from refgrad.cli import main
from refgrad.core import REALS, case

ADAPTER = """
import numpy as np

def first_copy(g, x):
    '''The cotangent of one copy of a broadcast operand, where the sum over all is due.'''
    g = g[(0,) * (g.ndim - x.ndim)]
    return g[tuple(slice(0, n) for n in x.shape)]

def add(x, y):
    return [x + y], lambda gs: [first_copy(gs[0], x), first_copy(gs[0], y)]

def tanh(x):
    if not x.size:
        raise NotImplementedError("no empty arrays")
    return [np.tanh(x)], lambda gs: [gs[0] / np.cosh(x) ** 2]

def transpose(a):
    return [a.T], lambda gs: [gs[0].T]

def sin(x):
    return [np.cos(x)], lambda gs: [-gs[0] * np.sin(x)]

def exp(x):
    raise RuntimeError("no kernel image")

OPS = {"add": add, "tanh": tanh, "transpose": transpose, "sin": sin, "exp": exp}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("adapter.py").write_text(ADAPTER)


def conform(*arguments):
    status = main(["conform", "adapter.py", *arguments, "--jobs=1", "--out=out"])
    return status, [json.loads(line) for line in Path("out/results.jsonl").read_text().splitlines()]


def test_an_add_that_does_not_sum_its_broadcast_operand_is_refuted(capsys):
    status, (broadcast, same_shape) = conform("add", "--case=0", "--case=1")
    assert (status, broadcast["verdict"], same_shape["verdict"]) == (1, "refuted", "certified")
    (finding,) = broadcast["findings"]
    assert finding["name"] == "y"
    assert "sum" in finding["cause"] and "broadcast" in finding["cause"]
    assert finding["cause"] in " ".join(capsys.readouterr().out.split())
    assert Path("out/report.html").exists()
    assert main([*shlex.split(broadcast["command"])[1:], "--jobs=1"]) == 1


def test_an_adapters_verdict_is_not_reused(capsys):
    assert [conform("tanh", "--case=0")[0] for _ in range(2)] == [0, 0]
    assert "Reused" not in capsys.readouterr().out


def test_what_the_adapter_lacks_is_unsupported_and_not_passed():
    status, records = conform("tanh", "transpose", "cos")
    assert status == 0
    assert {(r["target"], r["verdict"], r["reason"]) for r in records} == {
        ("tanh", "certified", ""),
        ("tanh", "unsupported", "no empty arrays"),
        ("transpose", "certified", ""),
        ("transpose", "unsupported", "an option is missing"),
        ("cos", "unsupported", "the adapter lacks the op"),
    }


def test_a_wrong_value_is_refuted_and_an_exception_is_an_error():
    _, (sin, exp) = conform("sin", "exp", "--case=0")
    assert (sin["verdict"], sin["findings"][0]["check"]) == ("refuted", "value")
    assert exp["verdict"] == "error" and "no kernel image" in exp["reason"]


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("", ["absent.py"], "there is no file"),
        ("", ["softmax"], "the adapter comes first"),
        ("", ["other.py"], "must define OPS"),
        ("import absent", ["other.py"], "raised ModuleNotFoundError"),
        ("OPS = {'sofmax': print}", ["other.py"], "Did you mean 'softmax'?"),
        ("OPS = {'softmax': 1}", ["other.py"], "is not a function"),
    ],
)
def test_a_bad_adapter_is_a_usage_error(source, arguments, message, capsys):
    Path("other.py").write_text(source)
    assert main(["conform", *arguments, "add"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("framework", ["torch", "tvm", "keras"])
def test_the_example_adapters_certify_an_ordinary_convolution(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is optional, and not installed")
    adapter = Path(__file__).parents[3] / f"examples/adapters/{framework}_adapter.py"
    command = [sys.executable, "-m", "refgrad", "conform", adapter, "conv", "--case=1", "--jobs=1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=adapter.parents[2])
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("factor", "verdict"), [(1, "certified"), (3, "refuted")])
def test_a_framework_is_judged_by_the_specification_and_not_by_a_faulty_kernel(factor, verdict):
    square = refgrad.op(cases=[case(REALS("n"))])(lambda x: x * x)
    tripled = refgrad.rule(square, forward=lambda x: (3 * x * x, None))(lambda g, x: 6 * g * x)

    def vjp(x):
        return [factor * x * x], lambda gs: [factor * 2 * x * gs[0]]

    assert certify_external(tripled.rule, square.cases[0], "float32", vjp).verdict == verdict
