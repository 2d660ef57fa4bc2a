from xml.etree import ElementTree

import pytest

from refgrad.reports.junit import junit_xml
from refgrad.reports.summary import Summary
from refgrad.reports.terminal import print_summary
from refgrad.sweeps.records import Record

SPELT_OUT = r"</script>[bold]:smile: {{7*7}} \x1b[2J\x00\udc80"


@pytest.mark.parametrize(
    ("verdicts", "gaps", "status"),
    [
        ("certified unsupported", [], 0),
        ("certified error refuted", ["a gap"], 1),
        ("unsupported", [], 2),
        ("certified inconclusive", [], 3),
        ("certified error", [], 3),
        ("certified", ["a gap"], 3),
    ],
)
def test_exit_status(verdicts, gaps, status):
    records = [Record(case=v, target="f", verdict=v) for v in verdicts.split()]
    assert Summary(records, gaps).status == status


def test_the_terminal_explains_each_form_once_and_counts_by_family(records, capsys):
    print_summary(Summary(records, ["shard 1/3 is missing"]))
    out = capsys.readouterr().out
    assert out.count("x is wrong") == 1
    assert "2 of 3 shapes fail" in out and "Rerun: again 9" in out
    assert "unary 4 8 3 1 1 1 2".split() in [line.split() for line in out.splitlines()]  # noqa: SIM905
    assert "Unsupported, 1 case: tpu has no float64" in out
    assert "INCOMPLETE: shard 1/3 is missing" in out
    assert out.isascii() and "\x1b" not in out and " \n" not in out


def test_junit_has_a_test_for_each_case_and_an_error_for_each_gap(records):
    root = ElementTree.fromstring(junit_xml(Summary(records, ["shard 1/3 is missing"])))
    totals = [root.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert totals == ["9", "2", "3", "1"]
    assert [len(root.findall(f".//{tag}")) for tag in ("testcase", "failure")] == [9, 2]
    failure = root.find(".//testcase[@name='tanh(real[9]) float32']/failure")
    assert failure.text == "x is wrong\n\nagain 9"


def test_a_users_text_stays_text(hostile, capsys):
    summary = Summary([hostile], [hostile.case])
    print_summary(summary)
    out = capsys.readouterr().out
    assert SPELT_OUT in out
    assert out.replace("\n", "").isprintable()
    root = ElementTree.fromstring(junit_xml(summary).encode())
    assert root.find(".//testcase").get("name").endswith(SPELT_OUT)
    assert root.find(".//img") is None
