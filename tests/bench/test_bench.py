"""What `refgrad bench` reports. How fast anything is belongs to the benchmarks."""

import json

from refgrad.bench.race import large_cases
from refgrad.cli import main
from refgrad.rules import CATALOGUE


def test_table_json_and_plot(tmp_path, capsys):
    files = ["--json", str(tmp_path / "speed.json"), "--plot", str(tmp_path / "speed.png")]
    assert main(["bench", "unary.exp", "--small", "--no-torch", "--dtype", "bf16", *files]) == 0
    assert "Against autodiff" in capsys.readouterr().out
    (result,) = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert (result["op"], result["dtype"]) == ("exp", "bfloat16")
    assert result["seconds"].keys() == result["residual_bytes"].keys() == {"refgrad", "autodiff"}
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_reported_before_anything_runs(capsys):
    assert main(["bench", "sofmax"]) == main(["bench", "exp", "--plot", "speed.txt"]) == 2
    assert "softmax" in capsys.readouterr().err


def test_every_op_has_a_large_case_and_forty_are_the_core():
    labels = {
        name: [
            label
            for dtype in rule.op.dtypes
            if dtype == "float32" or "float32" not in rule.op.dtypes
            for label, _ in large_cases(rule, dtype)
        ]
        for name, rule in CATALOGUE.items()
    }
    assert all(labels.values())
    assert sum(label.startswith("core") for each in labels.values() for label in each) == 40
