"""This module shows a tuning in a notebook: the recommendation, the table and, with matplotlib, the chart."""

from collections.abc import Iterator, Mapping

from engine._display import can_draw
from engine._display.tables import figures_html, heading_html, lines_html, text_html, without_math
from engine._lab.subjects import log_phrase
from engine._lab.tune import advice, summary
from engine._lab.tune.comparison import Comparison


def html_of(logs: Mapping[str, Comparison]) -> str:
    """Return a section for each log. The only log of a job has no name."""
    return without_math(part for name, tuning in logs.items() for part in _section(name, tuning))


def _section(name: str, tuning: Comparison) -> Iterator[str]:
    if name:
        yield heading_html(log_phrase(name), 3)
    yield heading_html(advice.headline(tuning))
    if text := advice.text_to_paste(tuning):
        yield text_html(text)
    yield lines_html([*advice.verdict(tuning), *advice.confidence_notes(tuning), *advice.other_notes(tuning)])
    for finding in tuning.findings:
        yield heading_html(f"{'Mended' if finding.options else 'Noted'}: {finding.code}")
        yield lines_html([finding.message, finding.fix])
    yield heading_html("The strategies")
    yield lines_html([f"{summary.scope(tuning)} {summary.clock_note(tuning)}"])
    rows = tuning.table.to_pylist()
    yield figures_html(
        ["Strategy", *(summary.COLUMNS[each][0] for each in summary.columns_of(tuning))],
        ([advice.label(tuning, row["strategy"]), *summary.cells(tuning, row)] for row in rows),
        marked=next((at for at, row in enumerate(rows) if row["strategy"] == str(tuning.recommended)), None),
    )
    if can_draw():
        from engine._lab.tune.page import trade_off_chart

        yield trade_off_chart(tuning)
