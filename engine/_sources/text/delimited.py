"""CSV: finds the delimiter and the header, and turns blocks into columns."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import python_values, view_of
from engine._arrow.types import Array
from engine._errors import InputError
from engine._kernels.text.csv import find_fields, gather_fields, whole_rows
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.text.blocks import ENCODING_CURE, Block
from engine._sources.text.cells import ColumnUse, Converted, TextColumn, cells_array, convert, without_words
from engine._sources.text.layouts import TextLayout, folded, same_name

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
    for delimiter in delimiters:  # Most files leave no doubt, and a folder may hold thousands.
        match list(itertools.islice(_first_rows(lines, delimiter), 2)):
            case [(first, end), (second, _)] if len(first) == len(second) > 1 and all(first):
                if names and names <= set(map(folded, first)):
                    return delimiter, first, end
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


class Delimited(TextLayout):
    def __init__(self, name: str, head: bytes, files: Files, needs: Needs) -> None:
        lines = head.splitlines(keepends=True)
        self._delimiter, header, end = _find_header(lines, files.delimiter or DELIMITERS, needs.columns)
        self.start = sum(map(len, lines[:end]))
        self.names = [field.strip() for field in header if field.strip()]
        self._width = len(header)
        self._null_values = files.null_values or ()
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

    def parse(self, block: Block, columns: Mapping[str, TextColumn]) -> tuple[list[Converted], int, dict[int, str]]:
        if block.damaged:
            return [], 1, {0: f"The line opens a quote and does not close it: {_shown(block.data)}."}
        text = view_of(block.data, np.uint8)
        positions = sorted(set(self._positions.values()))
        slots = np.full(self._width, -1, np.int32)
        slots[positions] = range(len(positions))
        spans, misfits = find_fields(text, ord(self._delimiter), slots)
        converted = []
        for name, position in self._positions.items():
            column = columns[name]
            if column.use is ColumnUse.TIME and pa.types.is_null(column.type):
                column = replace(column, type=pa.string())
            cells = self._cells(text, spans[slots[position]])
            converted.append(convert(column, cells, dots_may_group=self._delimiter == ";"))
        broken = {
            row: f"The line has {width} field{'s' * (width != 1)}, and the header {self._width}: "
            f"{_shown(block.data[start:end])}."
            for row, width, start, end in misfits.tolist()
        }
        return converted, spans.shape[1], broken

    def _cells(self, text: NDArray[np.uint8], spans: NDArray[np.int32]) -> Array:
        offsets, characters, is_ascii = gather_fields(text, spans)
        cells = cells_array(offsets, characters, offsets[1:] != offsets[:-1])
        if not is_ascii:
            try:
                cells.validate(full=True)
            except pa.ArrowInvalid:
                values = python_values(cells.view(pa.binary()).drop_null())
                bad = next(value for value in values if value.decode(errors="ignore").encode() != value)
                raise InputError(f"The field {bad[:80]!r} is not UTF-8. {ENCODING_CURE}") from None
        if self._padded:
            return without_words(pc.utf8_trim_whitespace(cells), ("", *self._null_values))
        return without_words(cells, self._null_values) if self._null_values else cells


def _shown(line: pa.Buffer) -> str:
    return repr(line[:80].to_pybytes().decode(errors="replace"))
