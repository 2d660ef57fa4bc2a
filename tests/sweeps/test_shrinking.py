import itertools
from dataclasses import dataclass
from pathlib import Path

import pytest

from refgrad.reports.patterns import shared_pattern
from refgrad.reports.summary import Summary
from refgrad.sweeps.config.files import read_config
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.records import Finding, Outcome
from refgrad.sweeps.shrinking import MOST_ATTEMPTS, shrink, worth_shrinking
from tests.sweeps.scripted import Scripted

EXAMPLE = Path(__file__).parents[2] / "examples" / "pallas_tiles" / "sweep.toml"


@dataclass(frozen=True, kw_only=True)
class Sized(Scripted):
    @property
    def id(self):
        return str(self.sizes)

    @property
    def form(self):
        return self.name


def judge(fault):
    def attempt(job):
        check = fault(**job.sizes)
        if check == "error":
            return job.record(Outcome(verdict="error"))
        findings = [Finding(check=str(check), argnum=0)] if check else []
        return job.record(Outcome(verdict="refuted" if check else "certified", findings=findings))

    return attempt


@pytest.mark.parametrize(
    ("fault", "smallest", "pattern"),
    [
        (lambda t, d: t % 8 > 0, (1, 1), "every t that is not a multiple of 8"),
        (
            lambda t, d: t > 8 and t % 8 > 0,
            (9, 1),
            "every t that is above 8 and not a multiple of 8",
        ),
        (lambda t, d: t > 128 and t % 128 > 0, (129, 1), "not a multiple of 128"),
        (lambda t, d: t > 100, (101, 1), "every t that is above 100"),
        (lambda t, d: t == 1, (1, 1), "t = 1"),
        (lambda t, d: t > 20 and d > 16, (21, 17), "every t that is above 20, when d is above 16"),
        (lambda t, d: True, (1, 1), "every shape"),
        (lambda t, d: "error" if d % 16 else t % 8 > 0, (1, 16), "t that is not a multiple of 8"),
    ],
)
def test_the_smallest_shape_and_what_the_failures_share(fault, smallest, pattern):
    attempt, grid = judge(fault), itertools.product([1, 64, 127, 128, 300, 384], [16, 64])
    jobs = {job.id: job for job in (Sized(name="f", sizes={"t": t, "d": d}) for t, d in grid)}
    records = {case: attempt(job) for case, job in jobs.items()}
    (chosen,) = worth_shrinking(records.values())
    shrunk = shrink(jobs[chosen.case], chosen, attempt)
    records[chosen.case] = chosen.model_copy(update={"shrunk": shrunk})
    (failure,) = Summary([*records.values()]).failures
    assert tuple(failure.example.sizes.values()) == smallest
    assert pattern in failure.pattern
    assert not worth_shrinking(records.values())


def test_shrinking_does_not_slip_to_another_fault():
    attempt = judge(lambda t: "gradient" if t > 40 else "value")
    job = Sized(name="f", sizes={"t": 100})
    assert shrink(job, attempt(job), attempt).sizes == {"t": 41}


def test_shrinking_has_a_budget():
    sizes = dict.fromkeys("abcdefgh", 10**6)
    attempt, job = judge(lambda **tried: tried == sizes), Sized(name="f", sizes=sizes)
    assert len(shrink(job, attempt(job), attempt).tried) == MOST_ATTEMPTS + 1


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        (lambda m, n: m == n, "every m that is equal to n"),
        (lambda m, n: m > n, "every m that is above n"),
        (lambda m, n: n % 3 == 0, "every n that is a multiple of 3"),
        (lambda m, n: (m, n) in [(1, 2), (5, 1), (3, 6), (2, 5)], None),
    ],
)
def test_a_pattern_is_given_only_if_it_fits_every_shape(fault, pattern):
    shapes = [{"m": m, "n": n} for m in range(1, 8) for n in range(1, 8)]
    failing, passing = [s for s in shapes if fault(**s)], [s for s in shapes if not fault(**s)]
    assert shared_pattern(failing, passing) == pattern


def test_the_example_finds_and_shrinks_its_tile_remainder_fault(sweep):
    records = sweep(expand(read_config(EXAMPLE))).records
    (failure,) = Summary(records).failures
    assert (failure.verdict, failure.count) == ("refuted", 2)
    assert failure.form.startswith("kernels.py:scale(")
    assert failure.pattern == "every t that is not a multiple of 8"
    assert failure.example.sizes == {"t": 1, "d": 1}
    assert {finding.argnum for finding in failure.example.findings} == {1}
