"""This module shows a diagnosis in a notebook: the findings, the tables and, with matplotlib, the watermarks."""

from collections.abc import Iterable, Iterator, Mapping

from engine._display import can_draw
from engine._display.tables import figures_html, heading_html, lines_html, text_html, without_math
from engine._lab.doctor import text
from engine._lab.doctor.findings import Finding
from engine._lab.subjects import log_phrase


def html_of(reports: Mapping[str, text.Report]) -> str:
    """Return a section for each log. The only log of a job has no name."""
    return without_math(part for name, report in reports.items() for part in _section(name, report))


def _section(name: str, report: text.Report) -> Iterator[str]:
    if name:
        yield heading_html(log_phrase(name), 3)
    yield lines_html([text.opening(report)])
    yield from _findings(report.findings)
    if report.uncovered:
        yield lines_html([text.UNCOVERED])
        yield from _findings(report.uncovered)
    if report.prescription:
        first, *others = report.prescription
        yield heading_html("Prescription") + text_html(first) + lines_html(others)
    yield heading_html("The log")
    yield lines_html([report.why.message, *text.about_the_log(report.profile, report.history)])
    if can_draw():
        from engine._lab.doctor.page import watermark_chart

        yield watermark_chart(report)
    yield figures_html(text.VITAL_HEADINGS, text.vital_rows(report.vitals))
    if report.history.partitioned:
        yield figures_html(text.PARTITION_HEADINGS, text.partition_rows(report.profile, text.PARTITIONS_PRINTED))
        yield lines_html(text.unprinted_partitions(report.profile))


def _findings(findings: Iterable[Finding]) -> Iterator[str]:
    for each in findings:
        yield heading_html(f"{each.severity.capitalize()}: {each.code}")
        yield lines_html([each.message, f"Fix: {each.fix}"])
