"""One self-contained page. The results are data in it, and its script draws what is asked for."""

import math
from typing import Any

import jinja2

from refgrad.reports.summary import Summary
from refgrad.reports.text import visible
from refgrad.sweeps.records import Finding, Record, Shrunk, Verdict


def html_page(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("refgrad.reports"), autoescape=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["visible"] = visible
    failures = [
        {
            "verdict": failure.verdict,
            "title": visible(failure.form),
            "facts": visible(" ".join(failure.facts)),
            **_explanation(failure.example),
        }
        for failure in summary.failures
    ]
    numbers = {(f.form, f.verdict): number for number, f in enumerate(summary.failures)}
    cases = [
        _case(r) | {"failure": numbers.get((r.form or r.case, r.verdict))} for r in summary.records
    ]
    data = {"verdicts": list(Verdict), "cases": cases, "failures": failures}
    return environment.get_template("report.html").render(summary=summary, data=data)


def _case(record: Record) -> dict[str, Any]:
    facts = [record.device and f"Ran on {record.device} in {record.seconds:.2f} s."]
    if record.oracles:
        facts.append(f"Oracles: {', '.join(record.oracles)}.")
    if record.resolution is not None and record.verdict is Verdict.CERTIFIED:
        facts.append(f"A relative error of {record.resolution:.1e} would have been seen.")
    if record.reason and not record.report:
        facts.append(record.reason)
    return {
        "verdict": record.verdict,
        "title": visible(record.case),
        "target": visible(record.target),
        "family": visible(record.family),
        "dtype": visible(record.dtype),
        "facts": visible(" ".join(facts).strip()),
        **(_explanation(record) if record.verdict.failed else {}),
    }


def _explanation(example: Record | Shrunk) -> dict[str, Any]:
    return {
        "report": visible(example.report),
        "command": visible(example.command),
        "pictures": [_picture(finding) for finding in example.findings if finding.picture],
    }


def _picture(finding: Finding) -> dict[str, Any]:
    """Each share of wrong elements as a digit, which is 0 only where none is wrong."""
    rows = [
        "".join(str(math.ceil(9 * min(max(share, 0), 1))) for share in row)
        for row in finding.picture or []
    ]
    name = finding.name or f"argument {finding.argnum}"
    return {"caption": visible(f"{name}: {finding.where}" if finding.where else name), "rows": rows}
