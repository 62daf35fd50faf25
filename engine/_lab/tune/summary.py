"""A tuning in words, for the terminal and the report."""

from collections.abc import Callable
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine._api.wording import count, share, size, span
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


def _outcome(late_share: float, wait: float | None) -> str:
    return f"loses {share(late_share)}" + ("" if wait is None else f" and waits {span(wait)}")


def verdict(tuning: Comparison) -> str:
    row = traces_of(tuning).rows[str(tuning.recommended)]
    return (
        f"It {_outcome(row['late_share'], row['wait_mean'])}: "
        f"no strategy tried waits less on average within a loss of {share(tuning.max_loss)}."
    )


def bound_note(tuning: Comparison) -> str:
    if tuning.smallest_bound is None:
        return "No fixed bound is long enough: some rows are centuries old. Reject them with valid_range."
    row, job = traces_of(tuning).rows[str(tuning.smallest_bound)], traces_of(tuning).job
    note = (
        f"The smallest fixed bound is {tuning.smallest_bound}, which {_outcome(row['late_share'], row['wait_mean'])}."
    )
    if job.partition is not None or job.align is not None:
        note += " Spark has no watermark for each partition, so tune again without partitions for it."
    return note


def holdout_notes(tuning: Comparison) -> list[str]:
    rows = tuning.holdout.to_pylist()
    return [
        f"{opening} {row['strategy']}, which {_outcome(row['first_late_share'], row['first_wait_mean'])} there. "
        f"On the second half it {_outcome(row['second_late_share'], row['second_wait_mean'])}"
        + (", which is over the limit." if row["second_late_share"] > tuning.max_loss else ".")
        for opening, row in zip(("The first half of the log picks", "Its smallest bound is"), rows, strict=False)
    ]


def _plain(text: str, style: str = "") -> Text:
    """Users name their own strategies and columns: nothing in the text acts on a terminal."""
    return Text("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text), style)


def _tables(tuning: Comparison, width: int) -> list[Table]:
    """As many as it takes to show every column in full."""
    rows = tuning.table.to_pylist()
    chosen = [row["strategy"] == str(tuning.recommended) for row in rows]
    names = [_plain(row["strategy"] + " *" * is_chosen) for row, is_chosen in zip(rows, chosen, strict=True)]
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
            table.add_row(name, *(column[number + 1] for column in group), style="bold green" * chosen[number])
        tables.append(table)
    return tables


def print_summary(tuning: Comparison, console: Console) -> None:
    def say(text: str = "", style: str = "") -> None:
        console.print(_plain(text, style), soft_wrap=True)

    say(scope(tuning))
    say(clock_note(tuning))
    for table in _tables(tuning, console.width):
        say()
        console.print(table)
    say()
    say(f"Recommended: {tuning.recommended}", "bold green")
    say(verdict(tuning))
    for engine, line in tuning.settings.items():
        say(f"  {ENGINES[engine]:<10} {line}")
        if engine == "floodmark":
            say(bound_note(tuning))
    say()
    for note in holdout_notes(tuning):
        say(note)
