"""This module formats a tuning's table and prints its summary on a terminal."""

from collections.abc import Callable
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine._api.wording import count, share, size, span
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
ENGINES = {"floodmark": "Floodmark", "flink": "Flink", "spark": "Spark"}


def cells(row: dict[str, Any]) -> list[str]:
    return [wording(row[name]) for name, (_, wording) in COLUMNS.items()]


def scope(tuning: Comparison) -> str:
    return f"{count(tuning.rows)} rows in {count(tuning.windows)} windows of {traces_of(tuning).job.window}."


def clock_note(tuning: Comparison) -> str:
    if tuning.clock == "arrival":
        return "A wait runs from a window's end to its on-time firing, on the arrival clock."
    return "A wait runs from a window's end to its on-time firing. The job has no arrival, so waits are in event time."


def _escaped(text: str, style: str = "") -> Text:
    """Escape unprintable characters, so that a user's name for a strategy or column cannot control the terminal."""
    return Text("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text), style)


def _tables(tuning: Comparison, width: int) -> list[Table]:
    """Split the columns over as many tables as it takes to show each in full within `width`."""
    rows = tuning.table.to_pylist()
    chosen = [row["strategy"] == str(tuning.recommended) for row in rows]
    names = [_escaped(row["strategy"] + (" *" if best else "")) for row, best in zip(rows, chosen, strict=True)]
    columns = [
        [heading.replace(" ", "\n"), *values]
        for (heading, _), values in zip(COLUMNS.values(), zip(*map(cells, rows), strict=True), strict=True)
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


def print_summary(tuning: Comparison, console: Console) -> None:
    def say(text: str = "", style: str = "") -> None:
        console.print(_escaped(text, style), soft_wrap=True)

    say(scope(tuning))
    say(clock_note(tuning))
    for table in _tables(tuning, console.width):
        say()
        console.print(table)
    say()
    say(advice.headline(tuning), "bold green" if tuning.recommended is not None else "bold yellow")
    say(advice.verdict(tuning))
    say(advice.bound_note(tuning))
    for engine, line in tuning.settings.items():
        say(f"  {ENGINES[engine]:<10} {line}")
    say()
    for note in [*advice.other_notes(tuning), *advice.holdout_notes(tuning)]:
        say(note)
