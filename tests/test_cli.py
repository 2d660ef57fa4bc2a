import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from refgrad.cli import COMMANDS, main
from refgrad.rules import CATALOGUE
from tests.sweeps.scripted import arrivals, eventually

ROOT = Path(__file__).parents[1]

KERNELS = """
import os, pathlib, time
import jax
import refgrad
from refgrad.core import REALS, Limitation, case

print("importing")

@refgrad.op(cases=[case(REALS("n"))], limitations=[Limitation("too coarse", dtype="bfloat16")])
def plain(x):
    return x * x

@refgrad.rule(plain)
def right(g, x):
    return 2 * g * x

@refgrad.rule(plain)
def wrong(g, x):
    return (2 * g * x).at[2:].set(0)

def gated(x):
    gate = pathlib.Path(__file__).with_name("gate")
    if len(x) == 2 and not gate.exists():
        with open(f"{gate}.arrived", "a") as file:
            print(os.getpid(), file=file)
        while not gate.exists():
            time.sleep(0.02)
    return right(x)
"""
GATED = """
target = "kernels.py:gated"
args = ["n"]
dims = { n = [1, 2, 3] }
dtypes = ["float32"]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kernels.py").write_text(KERNELS)
    Path("gated.toml").write_text(GATED)


@pytest.fixture
def refgrad(capsys):
    def run(command):
        try:
            status = main(shlex.split(command))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def launch():
    """Starts the command in a process group of its own, as a shell does."""
    processes = []

    def start(command):
        process = subprocess.Popen(
            [sys.executable, "-m", "refgrad", *command.split()],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


def stored(folder="out"):
    lines = Path(folder, "results.jsonl").read_text().splitlines()
    return [json.loads(line)["verdict"] for line in lines]


def test_certify_runs_once_and_then_says_that_it_reuses(refgrad):
    count = 2 * len(CATALOGUE["exp"].op.cases)
    status, out, err = refgrad("certify exp --jobs 1")
    assert (status, err) == (0, "")
    assert f"{count} cases: {count} certified, on cpu" in out
    assert "Reused" not in out
    status, out, _ = refgrad("certify exp")
    assert (status, "Ran" in out) == (0, False)
    assert f"Reused {count} stored verdicts" in out and "--rerun" in out


def test_a_users_rule_brings_its_cases_and_its_limitations(refgrad):
    status, out, _ = refgrad("certify kernels.py:right --jobs 1")
    assert status == 0
    assert "2 cases: 1 unsupported, 1 certified" in out and "too coarse" in out
    assert "importing" not in out
    assert refgrad("certify kernels.py:right --dtype bf16")[0] == 2


def test_a_refuted_case_is_shrunk_and_its_command_reruns_it(refgrad):
    status, out, _ = refgrad("certify kernels.py:wrong --dtype f32 --shrink")
    assert status == 1
    assert "every n that is above 2" in out and "Shrunk to n = 3" in out
    command = out.partition("Rerun: refgrad ")[2].partition("\n")[0]
    status, out, _ = refgrad(command)
    assert status == 1
    assert "At n = 3" in out and "1 case: 1 refuted" in out


def test_shards_merge_and_a_missing_one_is_noticed(refgrad):
    Path("gate").touch()
    for index in range(2):
        assert refgrad(f"sweep gated.toml --out s{index} --shard {index}/2 -j 1")[0] == 0
    status, out, _ = refgrad("report s0 --out all")
    assert status == 3 and "shard 1/2 is missing" in out
    assert refgrad("report s0 s1 --out all")[0] == 0
    assert stored("all") == ["certified"] * 3
    assert {"junit.xml", "report.html"} <= set(os.listdir("s0")) & set(os.listdir("all"))


@pytest.mark.parametrize("how", ["Ctrl-C", "kill -9"])
def test_a_stopped_sweep_leaves_no_worker_and_resumes(launch, how):
    command = "sweep gated.toml --out out --jobs 1"
    Path("out").mkdir()
    Path("out/junit.xml").write_text("of an earlier run")
    first = launch(command)
    (worker,) = eventually(lambda: arrivals("gate"))
    eventually(stored)
    if how == "Ctrl-C":
        os.killpg(first.pid, signal.SIGINT)
        assert "Traceback" not in first.communicate()[1]
        assert first.returncode == 130
    else:
        first.kill()
    eventually(lambda: not psutil.pid_exists(worker))
    assert not Path("out/junit.xml").exists()
    Path("gate").touch()
    second = launch(command)
    assert "Reused 1 stored verdict" in second.communicate()[0]
    assert (second.returncode, stored()) == (0, ["certified"] * 3)


@pytest.mark.parametrize("changed", [False, True])
def test_a_case_with_no_whole_digest_resumes_only_among_the_same_variables(
    launch, monkeypatch, changed
):
    Path("gated.toml").write_text(f'{GATED}checks = "eager"')
    first = launch("sweep gated.toml --out out --jobs 1")
    eventually(lambda: arrivals("gate"))
    eventually(stored)
    first.kill()
    first.wait()
    Path("gate").touch()
    if changed:
        monkeypatch.setenv("FAST_KERNELS", "1")
    out, _ = launch("sweep gated.toml --out out --jobs 1").communicate()
    assert ("Ran 3 cases" if changed else "Ran 2 cases") in out


def test_two_runs_on_one_folder_take_turns(launch):
    first = launch("sweep gated.toml --out out --jobs 1")
    eventually(lambda: arrivals("gate"))
    second = launch("sweep gated.toml --out out --jobs 1")
    assert any("Another run" in line for line in second.stderr)
    Path("gate").touch()
    assert "Reused 3" in second.stdout.read()
    assert (first.wait(), second.wait(), stored()) == (0, 0, ["certified"] * 3)


def test_list_gives_a_line_for_each_op(refgrad):
    status, out, _ = refgrad("list")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[1:]] == list(CATALOGUE)
    assert [line.split()[0] for line in refgrad("list 'arcs*'")[1].splitlines()[1:]] == [
        "arcsin",
        "arcsinh",
    ]
    assert "0  real[4]  (n=4)" in refgrad("list kernels.py:right --cases")[1]


@pytest.mark.parametrize("command", ["list", "list --cases"])
def test_a_closed_pipe_ends_the_output_quietly(launch, command):
    process = launch(command)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.parametrize(
    "source",
    [
        "raise BaseException('skipped')",
        "def __getattr__(name): raise RuntimeError(name)",
        "def __getattr__(name): raise SystemExit(1)",
    ],
)
def test_whatever_a_users_file_raises_the_status_is_not_that_of_a_refutation(refgrad, source):
    Path("odd.py").write_text(source)
    status, _, err = refgrad("certify odd.py:f --arg 2")
    assert status == 2 and "refgrad: error" in err


def test_a_config_that_breaks_the_reader_is_status_2(refgrad):
    Path("huge.toml").write_text(f'target = "exp"\nseed = 0x{"f" * 5000}')
    assert refgrad("sweep huge.toml --out out")[0] == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "usage: refgrad"),
        ("certfy", "Did you mean 'certify'?"),
        ("certify sofmax", "Did you mean 'softmax'?"),
        ("list normalisation", "Did you mean 'normalization'?"),
        ("certify gated.toml", "is a config"),
        ("certify kernels.py:gated", "it has no cases of its own"),
        ("certify no.such.module:f", "No module named 'no'"),
        ("certify exp --dtype float33", "Did you mean 'float32'?"),
        ("certify floor --dtype complex64", "no case is selected"),
        ("certify exp --case 99", "no case is selected"),
        ("certify exp --dim m", "is not NAME=VALUE"),
        ("certify sin --arg '{shape=3, range=[0, 1e5]}' --dtype f16", "does not fit in float16"),
        ("certify exp --jobs 0", "not a positive whole number"),
        ("certify exp --scheduler nonsense://", "no Dask scheduler"),
        ("sweep smok --out out", "Did you mean 'smoke'?"),
        ("sweep gated.toml", "required: --out"),
        ("sweep gated.toml --out kernels.py", "is a file"),
        ("sweep gated.toml --out kernels.py/out", "Not a directory"),
        ("sweep gated.toml --out out --shard 3/3", "0 <= I < N"),
        ("report nowhere --out out", "there is no nowhere"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(refgrad, command, message):
    status, out, err = refgrad(command)
    assert (status, out) == (2, "")
    assert message in err


def test_a_missing_backend_is_status_2_and_never_a_fallback(launch, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    process = launch("sweep gated.toml --backend gpu --out out")
    out, err = process.communicate()
    assert (process.returncode, out) == (2, "")
    assert "gpu" in err and "Traceback" not in err
    assert not Path("out/results.jsonl").exists()


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples(refgrad, command):
    status, out, _ = refgrad(f"{command} --help")
    assert status == 0
    assert f"examples:\n  refgrad {command}" in out


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("-m refgrad list", 2),
        ("-u -mrefgrad list", 2),
        ("-m refgrad.testing smoke", 2),
        ("bin/refgrad list", 2),
        ("bin/other refgrad", 1),
    ],
)
def test_a_command_that_cannot_import_jax_is_status_2(program, status):
    Path("bin").mkdir()
    for script in ("refgrad", "other"):
        Path("bin", script).write_text("from refgrad.cli import main")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_ENABLE_X64": "perhaps"}
    command = [sys.executable, *program.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == status and "perhaps" in done.stderr


def test_a_kernel_is_compared_with_its_op_even_in_one_argument(refgrad):
    kernel = "refgrad.rule(plain, forward=lambda x: (3 * x * x, None))(lambda g, x: 6 * g * x)"
    Path("kernels.py").write_text(f"{KERNELS}\ntripled = {kernel}")
    assert refgrad("certify kernels.py:tripled --argnum 0 --dtype f32")[0] == 1
