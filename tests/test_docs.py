"""Every example and every code block of the docs runs, and prints what the page says it does."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from refgrad import cli
from refgrad.sweeps.config.files import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Commands that take minutes, or need another machine or framework, are parsed but not run.
ELSEWHERE = re.compile(r"\b(full|gpu|report|adapters)\b|(bench|certify)( --.*)?$")


def shape_of(output):
    """Text without JAX's lines, or its decimals, whose last digits differ between processors."""
    output = re.sub(r"jax/_src/.*", "jax", output)
    return re.sub(r"-?\d+(\.\d+|(\.\d+)?e-?\d+)", "#", output).split()


def run_command(line):
    words = shlex.split(line, comments=True)
    if words[:1] != ["refgrad"]:
        return
    cli.parse(words[1:])
    if not ELSEWHERE.search(" ".join(words)):
        done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
        assert done.returncode == ("pallas_tiles" in line), done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    text, names = page.read_text(encoding="utf-8"), {"__name__": "docs"}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            if file := re.match(r"# (\w+\.py)\n", block):
                Path(file[1]).write_text(block)
            exec(compile(block, file[1] if file else "<string>", "exec"), names)
        elif language == "text":
            assert shape_of(capsys.readouterr().out) == shape_of(block)
        elif language == "toml":
            Path("config.toml").write_text(block)
            assert read_config("config.toml")
        elif language in ("", "sh"):
            for line in re.findall(r"^refgrad .*", block, re.M):
                run_command(line)
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_the_reference_page_is_up_to_date():
    page = runpy.run_path(ROOT / "docs/generate_ops.py")["page"]()
    assert (ROOT / "docs/ops.md").read_text(encoding="utf-8") == page, "run `make docs`"


@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_example(example):
    """Each asserts that it matches its plain-JAX twin."""
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
