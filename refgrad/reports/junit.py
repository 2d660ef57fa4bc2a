"""JUnit XML: a suite for each target, and a test for each case."""

from collections import Counter, defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from refgrad.reports.summary import Summary
from refgrad.reports.text import visible
from refgrad.sweeps.records import Record, Verdict

TAGS = {
    Verdict.REFUTED: "failure",
    Verdict.ERROR: "error",
    Verdict.INCONCLUSIVE: "error",
    Verdict.UNSUPPORTED: "skipped",
}


def junit_xml(summary: Summary) -> str:
    gaps = [
        Record(case=gap, target="sweep", verdict=Verdict.ERROR, reason=gap) for gap in summary.gaps
    ]
    records = [*summary.records, *gaps]
    facts = {failure.form: failure.facts for failure in reversed(summary.failures)}
    targets = defaultdict(list)
    for record in records:
        targets[record.target].append(record)
    root = Element("testsuites", _totals("refgrad", records))
    for target, alike in targets.items():
        suite = SubElement(root, "testsuite", _totals(target, alike))
        suite.extend(_testcase(record, facts.get(record.form, [])) for record in alike)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _totals(name: str, records: list[Record]) -> dict[str, str]:
    tags = Counter(TAGS.get(record.verdict) for record in records)
    return {
        "name": visible(name),
        "tests": str(len(records)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(record.seconds for record in records):.3f}",
    }


def _testcase(record: Record, facts: list[str]) -> Element:
    names = {"classname": visible(record.target), "name": visible(record.case)}
    case = Element("testcase", names, time=f"{record.seconds:.3f}")
    if tag := TAGS.get(record.verdict):
        message = visible(record.reason or record.report.partition("\n")[0] or record.verdict)
        parts = [record.report, record.command]
        if record.shrunk:
            parts += [" ".join(facts), record.shrunk.command]
        detail = SubElement(case, tag, type=record.verdict.value, message=message)
        detail.text = visible("\n\n".join(filter(None, parts)))
    return case
