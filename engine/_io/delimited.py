"""CSV: finds the delimiter and the header, and parses blocks with Arrow."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from engine._errors import InputError
from engine._io.blocks import ENCODING_CURE, Block
from engine._io.cells import Column, Converted, Role, convert
from engine._io.files import Files
from engine._io.layouts import Layout, folded, same_name
from engine._io.pieces import Needs
from engine._kernels.csvrows import whole_rows

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50


def _first_rows(lines: Sequence[bytes], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Each row's fields, and the number of lines up to its end."""
    reader = csv.reader(
        (line.decode(errors="replace") for line in lines), delimiter=delimiter, skipinitialspace=delimiter != " "
    )
    try:
        rows = ((row, reader.line_num) for row in reader if "".join(row).strip())
        yield from itertools.islice(rows, HEADER_SEARCH_ROWS)
    except csv.Error:
        return


def _find_header(lines: Sequence[bytes], delimiters: str, wanted: Sequence[str]) -> tuple[str, list[str], int]:
    """The delimiter and row that show the most wanted names; among equals, the first row as wide as most."""
    names = set(map(folded, wanted))
    best: tuple[tuple[int, ...], str, list[str], int] = ((), delimiters[0], [], len(lines))
    for delimiter in delimiters:
        rows = list(_first_rows(lines, delimiter))
        widths = Counter(len(row) for row, _ in rows)
        for row, end in rows:
            filled = sum(bool(field.strip()) for field in row)
            score = (len(names & set(map(folded, row))), filled > 1, widths[len(row)], -end, len(row))
            if score > best[0]:
                best = (score, delimiter, row, end)
    return best[1:]


class Delimited(Layout):
    def __init__(self, name: str, head: bytes, files: Files, needs: Needs) -> None:
        lines = head.splitlines(keepends=True)
        self._delimiter, header, end = _find_header(lines, files.delimiter or DELIMITERS, needs.columns)
        self.start = sum(map(len, lines[:end]))
        self.names = [field.strip() for field in header if field.strip()]
        self._width = len(header)
        self._null_values = ["", *(files.null_values or ())]
        # A file that pads its header with spaces pads its cells too.
        self._padded = (
            bool(header) and self._delimiter not in " \t" and f"{self._delimiter} ".encode() in lines[end - 1]
        )
        self._positions: dict[str, int] = {}
        for wanted in needs.columns:
            matches = same_name(wanted, header)
            if len(matches) > 1:
                raise InputError(f"{name} has {len(matches)} columns named {wanted!r}. Rename all but one.")
            if matches:
                self._positions[wanted] = header.index(matches[0])
            elif any("\ufffd" in field for field in header) and not wanted.isascii():
                raise InputError(f"{name} has no column {wanted!r}, and its header is not UTF-8. {ENCODING_CURE}")
        if needs.everything:
            taken = set(self._positions.values())
            for position, field in enumerate(header):
                if position not in taken and field.strip():
                    repeated = field.strip() in self._positions
                    self._positions[f"{field.strip()}_{position + 1}" if repeated else field.strip()] = position
        self.found = {wanted: (wanted,) for wanted in sorted(self._positions, key=self._positions.__getitem__)}

    def cut(self, text: bytes, start: int) -> tuple[int, bool]:
        return whole_rows(text, start, ord(self._delimiter))

    def parse(self, block: Block, columns: Mapping[str, Column]) -> tuple[list[Converted], int, dict[int, str]]:
        if block.damaged:
            line = block.data.to_pybytes()[:80].decode(errors="replace")
            return [], 1, {0: f"The line opens a quote and does not close it: {line!r}."}
        cells, broken = self._split(block.data, sorted(set(self._positions.values())) or [0])
        converted = []
        for name, position in self._positions.items():
            column, texts = columns[name], cells.column(str(position))
            if self._padded:
                texts = pc.utf8_trim_whitespace(texts)
                texts = pc.if_else(pc.is_in(texts, pa.array(self._null_values)), None, texts)
            if column.role is Role.TIME and pa.types.is_null(column.type):
                column = replace(column, type=pa.string())
            converted.append(convert(column, texts, dots_may_group=self._delimiter == ";"))
        return converted, cells.num_rows, broken

    def _split(self, data: pa.Buffer, positions: list[int]) -> tuple[pa.RecordBatch, dict[int, str]]:
        """The cells as text. A row with the wrong number of fields is null, and a blank one is left out."""
        misfits: list[Any] = []
        try:
            cells = self._read(data, positions, None)
        except pa.ArrowInvalid:
            try:
                data.to_pybytes().decode()
            except UnicodeDecodeError as error:
                near = error.object[max(0, error.start - 20) : error.end + 20]
                raise InputError(f"The text near {near!r} is not UTF-8. {ENCODING_CURE}") from None
            cells = self._read(data, positions, misfits)
        blank = self._blank_rows(data, cells)
        if not misfits and blank is None:
            return cells, {}
        # Each row of the block, as its position in `cells`, or as -1 if it is a misfit.
        sources = np.zeros(cells.num_rows + len(misfits), np.int64)
        at = np.array([misfit.number - 1 for misfit in misfits], np.int64)
        sources[at] = -1
        fitting = sources == 0
        sources[fitting] = np.arange(cells.num_rows)
        kept = np.ones(len(sources), np.bool_)
        kept[fitting] = True if blank is None else ~blank
        kept[at] = [bool(misfit.text.strip(f'{self._delimiter} \t"\x1a')) for misfit in misfits]
        places = np.cumsum(kept) - 1
        broken = {
            int(places[row]): f"The line has {misfit.actual_columns} fields, and the header {self._width}: "
            f"{misfit.text[:80]!r}."
            for row, misfit in zip(at, misfits, strict=True)
            if kept[row]
        }
        return cells.take(pa.array(sources[kept], mask=sources[kept] < 0)), broken

    def _blank_rows(self, data: pa.Buffer, cells: pa.RecordBatch) -> Any:
        """Which rows hold nothing but delimiters, as a spreadsheet's empty rows do; None if there are none."""
        if not all(column.null_count for column in cells.columns):
            return None
        whole = self._read(data, list(range(self._width)), [], as_bytes=True)
        return np.all([column.is_null().to_numpy(zero_copy_only=False) for column in whole.columns], axis=0)

    def _read(
        self, data: pa.Buffer, positions: list[int], misfits: list[Any] | None, *, as_bytes: bool = False
    ) -> pa.RecordBatch:
        def note(row: Any) -> str:
            assert misfits is not None
            misfits.append(row)
            return "skip"

        names = [str(position) for position in positions]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=data.size + 1, column_names=list(map(str, range(self._width)))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=True,
                invalid_row_handler=None if misfits is None else note,
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=names,
                column_types=dict.fromkeys(names, pa.binary() if as_bytes else pa.string()),
                null_values=[""] if as_bytes else self._null_values,
                strings_can_be_null=True,
            ),
        )
        chunks = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays(chunks, names=names)
