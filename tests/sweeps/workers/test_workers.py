import itertools

import psutil
import pytest

from refgrad.sweeps.records import Verdict
from refgrad.sweeps.workers import worker
from tests.sweeps.scripted import Scripted

MISHAPS = {
    "raises": ({"action": ("raise", "bad tile")}, "raised", "RuntimeError: bad tile"),
    "segfaults": ({"action": ("segfault",)}, "crashed", "SIGSEGV"),
    "aborts": ({"action": ("abort",)}, "crashed", "SIGABRT"),
    "is killed": ({"action": ("kill",)}, "crashed", "SIGKILL, which the system sends when memory"),
    "calls sys.exit": ({"action": ("sys.exit", 0)}, "raised", "SystemExit"),
    "exits with 7": ({"action": ("os._exit", 7)}, "crashed", "exit status 7"),
    "exits with 0": ({"action": ("os._exit", 0)}, "crashed", "exit status 0"),
    "hangs": ({"action": ("hang",), "timeout": 1}, "timeout", "timed out after 1 s"),
    "fills memory": ({"action": ("exhaust",), "memory": 0.5}, "memory", "passed 0.5 GiB"),
    "asks too much": ({"action": ("hoard", 2**40)}, "memory", "MemoryError"),
}


@pytest.mark.parametrize(("options", "kind", "reason"), MISHAPS.values(), ids=MISHAPS)
def test_a_mishap_is_an_error_with_its_cause_and_the_rest_go_on(sweep, options, kind, reason):
    jobs = [Scripted(name="before"), Scripted(name="bad", **options), Scripted(name="after")]
    before, bad, after = sweep(jobs).records
    assert (before.verdict, bad.verdict, after.verdict) == ("certified", "error", "certified")
    assert bad.error == kind
    assert reason in bad.reason
    assert not any(psutil.pid_exists(int(record.device)) for record in (before, after))


def test_a_crash_and_a_hang_show_their_own_stack_and_no_earlier_output(sweep, capfd):
    jobs = [
        Scripted(name="chatty", action=("print", "noise" * 10_000)),
        Scripted(name="crash", action=("segfault",)),
        Scripted(name="hang", action=("hang",), timeout=1),
    ]
    for record in sweep(jobs).records[1:]:
        assert "scripted.py" in record.report
        assert "noise" not in record.report
    assert "noise" not in "".join(capfd.readouterr())


def test_memory_stays_flat_although_every_job_leaves_some_behind(sweep, monkeypatch):
    monkeypatch.setattr(worker, "MOST_GROWTH", 50 * 2**20)
    jobs = [Scripted(name=str(i), action=("hoard", 20), memory=0.5) for i in range(30)]
    records = sweep(jobs).records
    assert {record.verdict for record in records} == {Verdict.CERTIFIED}
    lives = [len([*alike]) for _, alike in itertools.groupby(r.device for r in records)]
    assert 1 < max(lives) <= 5


def test_a_worker_is_replaced_after_so_many_jobs(sweep, monkeypatch):
    monkeypatch.setattr(worker, "MOST_JOBS", 4)
    records = sweep([Scripted(name=str(i)) for i in range(12)]).records
    assert len({record.device for record in records}) == 3


def test_only_a_job_that_needs_several_devices_gets_four(sweep):
    jobs = [Scripted(name=name, action=("devices",)) for name in ("several", "one")]
    several, one = sweep(jobs).records
    assert several.reason == "4"
    assert one.device != several.device
