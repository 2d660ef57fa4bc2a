import json
import os

import pytest

from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Verdict
from refgrad.sweeps.runner import Progress, Shard
from refgrad.sweeps.store import cache
from refgrad.sweeps.targets import find_targets
from tests.sweeps.scripted import Scripted

JOBS = [Scripted(name=name) for name in "abcde"]


def lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_each_result_is_on_disk_when_it_arrives(sweep, tmp_path):
    seen = []

    class Watcher(Progress):
        def advance(self, record):
            seen.append(len(lines(tmp_path / "out")))

    sweep(JOBS, progress=Watcher())
    assert seen == [1, 2, 3, 4, 5]
    first = lines(tmp_path / "out")[0]
    assert (first["format"], first["case"], first["target"]) == (1, "a", "scripted")
    assert first["versions"].keys() >= {"jax", "jaxlib", "numpy", "python"}


def test_a_torn_line_is_run_again_and_leaves_a_clean_file(sweep, tmp_path):
    sweep(JOBS)
    results = tmp_path / "out" / "results.jsonl"
    results.write_bytes(results.read_bytes()[:-40])
    assert sweep(JOBS).reused == 4
    assert [record["case"] for record in lines(tmp_path / "out")] == list("abcde")


def test_errors_are_run_again_and_rerun_runs_everything(sweep):
    jobs = [Scripted(name=verdict, verdict=verdict) for verdict in Verdict]
    assert [sweep(jobs).reused, sweep(jobs).reused, sweep(jobs, rerun=True).reused] == [0, 4, 0]


def test_cases_that_left_the_config_leave_the_file(sweep, tmp_path):
    sweep(JOBS)
    assert sweep(JOBS[1:3]).reused == 2
    assert [record["case"] for record in lines(tmp_path / "out")] == ["b", "c"]


def test_shards_in_one_folder_keep_each_others_results(sweep, tmp_path):
    for index in range(2):
        sweep(JOBS, shard=Shard(index, 2))
    assert [record["case"] for record in lines(tmp_path / "out")] == list("abcde")


def test_an_empty_shard_is_a_mistake(sweep):
    with pytest.raises(UsageError, match="none in shard 5/6"):
        sweep(JOBS, shard=Shard(5, 6))


def test_code_that_changes_during_a_run_gives_no_verdict(sweep, tmp_path):
    kernel = tmp_path / "kernel.py"
    kernel.write_text("kernel = print")
    (target,) = find_targets(["kernel.py:kernel"], tmp_path)

    class Editor(Progress):
        def begin(self, total, reused):
            kernel.write_text("kernel = print  # edited")

    (record,) = sweep([Scripted(name="a", target=target)], progress=Editor()).records
    assert record.verdict == "error"
    assert "code differs" in record.reason


def test_other_compiler_flags_rerun_everything(sweep, monkeypatch):
    sweep(JOBS)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert sweep(JOBS).reused == 0


def test_pruning_keeps_the_newest_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("REFGRAD_CACHE_DIR", str(tmp_path))
    (tmp_path / "compiled").mkdir()
    for age in range(5):
        path = tmp_path / "compiled" / f"{age}-cache"
        path.write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    cache.prune(limit=250)
    assert sorted(os.listdir(tmp_path / "compiled")) == ["0-cache", "1-cache"]
