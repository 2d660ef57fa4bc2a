from pathlib import Path

import pytest

from refgrad.cli import main
from refgrad.sweeps.store.results import read_results

OUT = Path("out")


@pytest.fixture(autouse=True)
def used_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("exp", "sin"):
        Path(f"{name}.toml").write_text(f'target = "{name}"\ncases = 0\ndtypes = "float32"')
    assert refgrad("sweep exp.toml --out out") == 0


def refgrad(command):
    return main(command.split())


def contents():
    return {path: path.read_bytes() for path in OUT.rglob("[!.]*") if path.is_file()}


def loses_nothing(command, status=0):
    before = contents()
    assert refgrad(command) == status
    return {*before.values()} <= {*contents().values()}


def test_another_config_keeps_the_results_and_reports_only_its_own_cases():
    for name in ("sin", "exp", "sin"):
        assert loses_nothing(f"sweep {name}.toml --out out")
    assert "exp(" not in (OUT / "junit.xml").read_text()
    assert refgrad("report out/earlier/results.jsonl.1 --out back") == 0
    assert [record.target for record in read_results(Path("back/results.jsonl"))[0]] == ["exp"]


def test_a_merge_keeps_what_was_in_its_folder():
    refgrad("sweep sin.toml --out other")
    assert loses_nothing("report other --out out")


def test_a_rerun_and_other_compiler_flags_keep_the_results(monkeypatch):
    assert loses_nothing("sweep exp.toml --out out --rerun")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    assert loses_nothing("sweep exp.toml --out out")


@pytest.mark.parametrize("name", ["results.jsonl", "junit.xml", "report.html"])
def test_what_another_program_added_is_kept(name):
    with (OUT / name).open("a") as file:
        file.write('{"loss": 1}\nepoch 2\n')
    assert loses_nothing("sweep exp.toml --out out")


@pytest.mark.parametrize("text", [b'{"loss": 1}\n', b"step,loss\n1,2\n", b"{\n}\n", b"\x89PNG\0"])
@pytest.mark.parametrize("command", ["sweep exp.toml", "report out"])
def test_another_programs_results_are_refused_and_left_alone(command, text):
    (OUT / "results.jsonl").write_bytes(text)
    before = contents()
    assert refgrad(f"{command} --out out") == 2
    assert contents() == before


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("", 0),
        ("--rerun --backend tpu", 2),
        ("--shard 1/2", 2),
        ("--scheduler nonsense://", 2),
    ],
)
def test_a_usage_error_or_a_run_with_nothing_to_do_changes_no_file(options, status):
    before = contents()
    assert refgrad(f"sweep exp.toml --out out {options}") == status
    assert contents() == before
