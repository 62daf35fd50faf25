"""This module prints results to standard output as they come."""

import sys
from collections.abc import Iterable, Iterator
from enum import StrEnum

import pyarrow as pa
import pyarrow.compute as pc
from rich.cells import cell_len

from engine._arrow.arrays import python_values
from engine._arrow.types import Array, ChunkedArray, Field, is_number
from engine._cli.cells import csv_cells, json_cells, table_cells
from engine._cli.terminal import printable
from engine._sinks.texts import TEXT, joined
from engine._sources.memory import resized

_ROWS_AT_EACH_END = 20
"""A shortened table shows this many rows at each end."""


class Format(StrEnum):
    table = "table"
    csv = "csv"
    jsonl = "jsonl"


class LinePrinter:
    """Prints tables as CSV or JSON Lines, in UTF-8 whatever the locale. CSV has one header."""

    def __init__(self, format: Format) -> None:
        self._format, self._needs_header = format, format is Format.csv

    def print(self, table: pa.Table) -> None:
        names, on_terminal = pa.array(table.column_names, TEXT), sys.stdout.isatty()
        if self._needs_header and len(names):
            _write(",".join(python_values(csv_cells(names, on_terminal=on_terminal))).encode() + b"\n")
            self._needs_header = False
        for batch in resized(table.to_batches()):
            if self._format is Format.csv:
                cells = [csv_cells(column, on_terminal=on_terminal) for column in batch.columns]
                lines = joined(joined(*cells, separator=","), "\n")
            else:
                lines = joined(*_json_parts(python_values(json_cells(names)), batch))
            _write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])  # type: ignore[call-overload, index]
        sys.stdout.buffer.flush()


def _json_parts(names: list[str], batch: pa.RecordBatch) -> Iterator[Array | str]:
    for index, (name, column) in enumerate(zip(names, batch.columns, strict=True)):
        yield f"{',' if index else '{'}{name}:"
        yield json_cells(column)
    yield "}\n"


def _write(data: bytes | pa.Buffer) -> None:
    left = memoryview(data)
    while left:  # With unbuffered output, a write may be partial.
        left = left[sys.stdout.buffer.write(left) :]


def render_table(tables: Iterable[pa.Table], *, shorten: bool) -> str:
    """Format the tables as aligned columns. With `shorten`, the middle of a long result is neither kept nor shown."""
    parts: list[pa.Table] = []
    total = 0
    for table in tables:
        total += table.num_rows
        if table.num_rows:
            parts.append(table)
        if shorten and total > 2 * _ROWS_AT_EACH_END:
            whole = pa.concat_tables(parts)
            parts = [whole.slice(0, _ROWS_AT_EACH_END), whole.slice(whole.num_rows - _ROWS_AT_EACH_END)]
    if not total:
        return "No windows.\n"
    shown = pa.concat_tables(parts)
    lines = ["  ".join(row).rstrip() for row in zip(*map(_aligned, shown.schema, shown.columns), strict=True)]
    if total > shown.num_rows:
        hint = f"... {total - shown.num_rows:,} more rows; --format table, --format csv or --out gives them all ..."
        lines.insert(2 + _ROWS_AT_EACH_END, hint)
    return "\n".join(lines) + "\n"


def _aligned(field: Field, column: ChunkedArray) -> list[str]:
    cells = [printable(field.name), *(cell for chunk in column.chunks for cell in table_cells(chunk))]
    width = max(map(cell_len, cells))
    cells.insert(1, "-" * width)
    if is_number(field.type):
        return [" " * (width - cell_len(cell)) + cell for cell in cells]
    return [cell + " " * (width - cell_len(cell)) for cell in cells]


def print_text(text: str) -> None:
    _write(text.encode(sys.stdout.encoding, errors="backslashreplace"))
    sys.stdout.buffer.flush()
