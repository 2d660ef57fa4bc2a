import os
import subprocess
import sys
from pathlib import Path

import pytest

from refgrad.sweeps.config.files import Sweep
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.runner import Progress, Shard
from refgrad.sweeps.store.merging import merge
from refgrad.sweeps.workers import reuse

ROOT = Path(__file__).parents[3]

KERNELS = """
import os, pathlib
import jax
import helper_of_kernels

try:
    from faster_kernels import SLOPE
except ImportError:
    SLOPE = helper_of_kernels.SLOPE

def slope(x):
    patched = pathlib.Path(__file__).with_name("patch").exists()
    return (SLOPE + patched + ("FAST_KERNELS" in os.environ)) * x

def square(slope):
    function = jax.custom_vjp(lambda x: x * x)
    function.defvjp(lambda x: (x * x, x), lambda x, g: (g * slope(x),))
    return function

traced = square(slope)
opaque = square(lambda x: jax.pure_callback(slope, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
"""
BREAKAGES = {
    "patch": "",
    "faster_kernels.py": "SLOPE = 3",
    "helper_of_kernels.py": "SLOPE = 30",
    "kernels.py": KERNELS.replace("g * slope", "-g * slope"),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("kernels.py").write_text(KERNELS)
    Path("helper_of_kernels.py").write_text("SLOPE = 2")


def jobs(name):
    table = {"args": ["n"], "dims": {"n": [2, 3]}, "dtypes": "float32", "shrink": False}
    return expand([Sweep(Settings.read({"target": f"kernels.py:{name}", **table}))])


def summary(run):
    return run.reused, {record.verdict for record in run.records}


class Interrupter(Progress):
    def advance(self, record):
        raise KeyboardInterrupt


@pytest.fixture
def interrupt(sweep):
    def run(jobs):
        with pytest.raises(KeyboardInterrupt):
            sweep(jobs, progress=Interrupter())

    return run


@pytest.mark.parametrize("file", BREAKAGES)
def test_a_verdict_is_reused_until_a_file_changes_the_program(sweep, file):
    sweep(jobs("traced"))
    Path("unrelated.py").touch()
    assert summary(sweep(jobs("traced"))) == (2, {"certified"})
    Path(file).write_text(BREAKAGES[file])
    assert summary(sweep(jobs("traced"))) == (0, {"refuted"})


def test_a_variable_that_switches_the_kernel_is_noticed():
    def certify(**variables):
        arguments = ["certify", "kernels.py:traced", "--arg=3", "--dtype=float32"]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
        command = [sys.executable, "-m", "refgrad", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, "Reused" in done.stdout

    assert certify() == (0, False)
    assert certify(UNRELATED="1") == (0, True)
    assert certify(FAST_KERNELS="1") == (1, False)


def test_a_function_that_calls_out_resumes_but_is_not_reused_once_finished(sweep, interrupt):
    interrupt(jobs("opaque"))
    assert summary(sweep(jobs("opaque"))) == (1, {"certified"})
    Path("patch").touch()
    assert summary(sweep(jobs("opaque"))) == (0, {"refuted"})


@pytest.mark.parametrize(
    ("name", "file"), [("traced", "patch"), *(("opaque", f) for f in BREAKAGES if f != "patch")]
)
def test_a_run_does_not_resume_across_a_change(sweep, interrupt, name, file):
    interrupt(jobs(name))
    Path(file).write_text(BREAKAGES[file])
    assert summary(sweep(jobs(name))) == (0, {"refuted"})


def test_variables_and_packages_count_for_resuming_but_the_terminal_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr(reuse, "SITES", [tmp_path])
    first = reuse.surroundings()
    monkeypatch.setenv("SSH_TTY", "/dev/pts/99")
    assert reuse.surroundings() == first
    Path("torch-3.0.dist-info").mkdir()
    second = reuse.surroundings()
    monkeypatch.setenv("FAST_KERNELS", "1")
    assert len({first, second, reuse.surroundings()}) == 3


def test_a_merge_does_not_count_what_an_interrupted_run_has_yet_to_confirm(sweep, interrupt):
    sweep(jobs("traced"))
    Path("patch").touch()
    interrupt(jobs("traced"))
    records, gaps = merge([Path("out")])
    assert [record.verdict for record in records] == ["refuted"]
    assert "unfinished" in gaps[0]


def test_a_shard_reports_its_siblings_but_not_what_a_whole_run_left(sweep):
    sweep(jobs("traced"))
    Path("patch").touch()
    for index in range(2):
        stored = sweep(jobs("traced"), shard=Shard(index, 2)).stored
        assert [record.verdict for record in stored] == ["refuted"] * (index + 1)
