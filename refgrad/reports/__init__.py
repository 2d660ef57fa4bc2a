"""Shows results: in the terminal, as JUnit XML, and as one HTML page."""

from pathlib import Path

from refgrad.reports.html import html_page
from refgrad.reports.junit import junit_xml
from refgrad.reports.summary import Summary
from refgrad.sweeps.store.results import write_atomically

WRITERS = {"junit.xml": junit_xml, "report.html": html_page}


def write_reports(summary: Summary, folder: Path) -> None:
    for name, writer in WRITERS.items():
        write_atomically(folder / name, [writer(summary)])
