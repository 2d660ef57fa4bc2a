import importlib
import inspect
from pathlib import Path

import pytest

import refgrad
from refgrad.core import rule_of
from refgrad.rules import CATALOGUE
from refgrad.sweeps.config.files import Sweep
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.jobs import modules_of
from refgrad.sweeps.store import fingerprints


@pytest.fixture
def edit(monkeypatch):
    def append(module, text):
        name = f"refgrad.{module}"
        source = fingerprints._OWN_SOURCE.get(name, "")
        monkeypatch.setitem(fingerprints._OWN_SOURCE, name, source + text)
        forget()

    def forget():
        fingerprints.own_code.cache_clear()
        fingerprints._imports.cache_clear()

    yield append
    forget()


@pytest.mark.parametrize(
    ("module", "counts"),
    [
        ("rules.normalization", True),
        ("ops.normalization", True),
        ("rules.kernels.used", True),
        ("rules.numerics.used", True),
        ("ops.arguments.used", True),
        ("rules.kernels.__init__", True),
        ("rules.__init__", True),
        ("core.engine", True),
        ("certifier.__init__", True),
        ("sweeps.kinds.certification", True),
        ("rules.kernels.unused", False),
        ("rules.fft", False),
    ],
)
def test_a_built_in_rests_on_its_modules_their_helpers_and_the_certifier(edit, module, counts):
    edit("rules.normalization", "from refgrad.rules.kernels import used\n")
    edit("rules.kernels.used", "from ..numerics.used import helper\n")
    edit("rules.numerics.used", "def helper():\n    import refgrad.ops.arguments.used\n")
    edit("ops.arguments.used", "")
    job = expand([Sweep(Settings.read({"target": "softmax"}))])[0]
    before = job.code()
    edit(module, "# edit")
    assert (job.code() != before) == counts


def test_every_file_of_the_package_is_read():
    files = list(Path(refgrad.__file__).parent.rglob("[!.]*.py"))
    assert len(fingerprints.covered()) == len(files)
    assert {"refgrad.core.engine", "refgrad.sweeps.store.fingerprints"} <= fingerprints.covered()


def test_every_rule_is_declared_in_its_family_and_its_parts_are_covered():
    for name, rule in CATALOGUE.items():
        family = importlib.import_module(f"refgrad.rules.{rule.op.family}")
        assert rule_of(getattr(family, name)) is rule
        parts = filter(inspect.isfunction, (rule.op.forward, rule.backward, rule.forward))
        ours = {part.__module__ for part in parts if part.__module__.startswith("refgrad.")}
        assert ours | {family.__name__} <= fingerprints.covered(*modules_of(rule)), name
