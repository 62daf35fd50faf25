"""This module formats a tuning's table and prints its summary on a terminal."""

from collections.abc import Callable, Mapping
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine._api.wording import count, counted, share, size, span
from engine._lab.subjects import log_phrase
from engine._lab.tune import advice
from engine._lab.tune.comparison import Comparison, traces_of


def _speed(rows_per_second: float | None) -> str:
    return "-" if rows_per_second is None else f"{float(f'{rows_per_second / 1e6:.2g}'):g}M"


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "late": ("Late rows", count),
    "late_share": ("Late share", share),
    "wait_mean": ("Mean wait", span),
    "wait_median": ("Median wait", span),
    "wait_p99": ("p99 wait", span),
    "wrong_windows": ("Wrong windows", count),
    "missing_windows": ("Missing windows", count),
    "worst_error": ("Worst error", share),
    "refirings": ("Fired again", count),
    "peak_open_windows": ("Peak windows", count),
    "peak_state_bytes": ("Peak state", size),
    "rows_per_second": ("Rows /s", _speed),
}
_WITHOUT_WINDOWS = ("late", "late_share", "wait_mean", "wait_median", "wait_p99")


def columns_of(tuning: Comparison) -> list[str]:
    return list(_WITHOUT_WINDOWS if traces_of(tuning).by_row else COLUMNS)


def cells(tuning: Comparison, row: dict[str, Any]) -> list[str]:
    return [COLUMNS[name][1](row[name]) for name in columns_of(tuning)]


def scope(tuning: Comparison) -> str:
    if traces_of(tuning).by_row:
        return f"{counted(tuning.rows, 'row')}, each of which is late if the watermark has passed its time."
    return f"{counted(tuning.rows, 'row')} in {counted(tuning.windows, 'window')} of {traces_of(tuning).job.window}."


def clock_note(tuning: Comparison) -> str:
    wait = "A wait runs from a window's end to its on-time firing"
    if traces_of(tuning).by_row:
        wait = "A wait runs from a row's time until the watermark passes it"
    if tuning.clock == "arrival":
        return f"{wait}, on the arrival clock."
    return f"{wait}. The job has no arrival, so waits are in event time."


def _escaped(text: str, style: str = "") -> Text:
    """Escape unprintable characters, so that a user's name for a strategy or column cannot control the terminal."""
    return Text("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text), style)


def _tables(tuning: Comparison, width: int) -> list[Table]:
    """Split the columns over as many tables as it takes to show each in full within `width`."""
    rows = tuning.table.to_pylist()
    chosen = [row["strategy"] == str(tuning.recommended) for row in rows]
    names = [
        _escaped(advice.label(tuning, row["strategy"]) + (" *" if best else ""))
        for row, best in zip(rows, chosen, strict=True)
    ]
    values_by_column = zip(*(cells(tuning, row) for row in rows), strict=True)
    columns = [
        [COLUMNS[name][0].replace(" ", "\n"), *values]
        for name, values in zip(columns_of(tuning), values_by_column, strict=True)
    ]
    name_width = min(max(8, *(name.cell_len for name in names)), max(width // 2, 8))
    groups: list[list[list[str]]] = []
    room = 0
    for column in columns:
        needed = 2 + max(cell_len(line) for cell in column for line in cell.splitlines())
        if needed > room:
            groups.append([])
            room = width - name_width
        groups[-1].append(column)
        room -= needed
    tables = []
    for group in groups:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        table.add_column("Strategy", overflow="fold")
        for column in group:
            table.add_column(column[0], justify="right", no_wrap=True)
        for number, name in enumerate(names):
            style = "bold green" if chosen[number] else ""
            table.add_row(name, *(column[number + 1] for column in group), style=style)
        tables.append(table)
    return tables


def print_summaries(logs: Mapping[str, Comparison], console: Console) -> None:
    """Print the summary of each log. The only log of a job has no name."""
    for number, (name, tuning) in enumerate(logs.items()):
        if number:
            console.print()
        if name:
            console.print(_escaped(f"{log_phrase(name)}:", "bold"), end="\n\n")
        _print_summary(tuning, console)


def _print_summary(tuning: Comparison, console: Console) -> None:
    def say(text: str = "", style: str = "") -> None:
        console.print(_escaped(text, style), soft_wrap=True)

    for finding in tuning.findings:
        say(f"{'MENDED' if finding.options else 'NOTED'} {finding.code}", "bold yellow")
        say(f"  {finding.message}")
        say(f"  {finding.fix}")
        say()
    say(scope(tuning))
    say(clock_note(tuning))
    for table in _tables(tuning, console.width):
        say()
        console.print(table)
    say()
    say(advice.headline(tuning), "bold green" if tuning.recommended is not None else "bold yellow")
    for line in advice.text_to_paste(tuning).splitlines():
        say(f"  {line}", "bold")
    for notes in (advice.verdict(tuning), advice.confidence_notes(tuning), advice.other_notes(tuning)):
        if notes:
            say()
        for note in notes:
            say(note)
