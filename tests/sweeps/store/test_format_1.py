"""A config, and the results of its two shards, as the first release wrote them."""

import json
from pathlib import Path

from refgrad.cli import main
from refgrad.sweeps.config.files import read_config
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.store.results import read_results

SAMPLE = Path(__file__).parents[2] / "data/sweep-format-1"
SHARDS = sorted(SAMPLE.glob("*.jsonl"))


def lines(*paths):
    parsed = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return {fields["case"]: fields for fields in parsed}


def test_the_shards_merge_with_every_field(tmp_path, capsys):
    assert main(["report", *map(str, SHARDS), "--out", str(tmp_path)]) == 1
    out = capsys.readouterr().out
    assert "5 cases: 1 refuted, 1 error, 3 certified" in out and "INCOMPLETE" not in out
    merged = lines(tmp_path / "results.jsonl")
    for case, fields in lines(*SHARDS).items():
        assert fields.items() <= merged[case].items()


def test_the_config_gives_the_same_cases():
    stored = {record.case for shard in SHARDS for record in read_results(shard)[0]}
    assert {job.id for job in expand(read_config(SAMPLE / "sweep.toml"))} == stored
