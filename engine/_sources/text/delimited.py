"""Reads CSV: matches the header to the job's columns, and turns blocks into columns."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import python_values, view_of
from engine._arrow.rows import null_unless
from engine._arrow.types import Array
from engine._errors import InputError
from engine._kernels.text.csv import BACKSLASH_QUOTE, NONE, find_fields, gather_fields, whole_rows
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.text.blocks import ENCODING_CURE, Block
from engine._sources.text.cells import ColumnUse, Converted, TextColumn, cells_array, convert, without_words
from engine._sources.text.dropped_rows import convert_block
from engine._sources.text.headers import FIELDS_LINE, Header, find_header
from engine._sources.text.layouts import TextLayout, folded, same_name
from engine._spec.outcomes import Flags

_UNSET_IN_LOGS = "-"


class Delimited(TextLayout):
    def __init__(self, name: str, head: bytes, files: Files, needs: Needs) -> None:
        lines = head.splitlines(keepends=True)
        found = find_header(lines, files, needs)
        header, self._delimiter = found.names, found.delimiter
        needs = needs.given(lambda name: same_name(name, header))
        self.start = sum(map(len, lines[: found.lines]))
        self.names = [field.strip() for field in header if field.strip()]
        self._dialect, self._width = _dialect(found, files, needs), len(header)
        self._relevance = needs.relevance
        self._named_by = "the header" if files.column_names is None else "column_names"
        self._fields_line = found.comment if found.comment and FIELDS_LINE.match(found.comment) else None
        self._null_values = files.null_values or ((_UNSET_IN_LOGS,) if self._fields_line else ())
        # A file that pads its header with spaces pads its cells too.
        padded_line = found.comment or b"".join(lines[max(found.lines - 1, 0) :][:1])
        self._padded = self._delimiter not in " \t" and f"{self._delimiter} ".encode() in padded_line
        if files.column_names is not None:
            self._padded &= padded_line.count(f"{self._delimiter} ".encode()) == self._width - 1
        elif set(map(folded, needs.columns)).isdisjoint(map(folded, header)):
            self.advice = "If the file has no header, give column_names (--column-names)."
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
        return whole_rows(text, start, self._dialect)

    def parse(self, block: Block, columns: Mapping[str, TextColumn]) -> tuple[list[Converted], int, dict[int, str]]:
        if block.damaged and not (self._dialect["loose_quotes"] and self._has_width(block.data)):
            return [], 1, {0: f"The line opens a quote and does not close it: {self._shown(block.data)}"}
        if self._fields_line is not None:
            self._check_same_fields(block.data)
        text = view_of(block.data, np.uint8)
        positions = sorted(set(self._positions.values()))
        slots = np.full(self._width, -1, np.int32)
        slots[positions] = range(len(positions))
        spans, bad_rows = find_fields(text, self._dialect, slots)

        def convert_rows(column: TextColumn, rows: Flags | None) -> Converted:
            if column.use is ColumnUse.TIME and pa.types.is_null(column.type) and not column.may_count:
                column = replace(column, type=pa.string())
            cells = self._cells(text, spans[slots[self._positions[column.name]]])
            cells = cells if rows is None else null_unless(cells, pa.array(rows))
            return convert(column, cells, dots_may_group=self._delimiter == ";")

        converted = convert_block(
            map(columns.__getitem__, self._positions), convert_rows, spans.shape[1], self._relevance
        )
        broken = {row: self._why_bad(width, block.data[start:end]) for row, width, start, end in bad_rows.tolist()}
        return converted, spans.shape[1], broken

    def _has_width(self, line: pa.Buffer) -> bool:
        return line.to_pybytes().count(self._delimiter.encode()) + 1 == self._width

    def _check_same_fields(self, text: pa.Buffer) -> None:
        if others := [line for line in FIELDS_LINE.findall(text.to_pybytes()) if line != self._fields_line]:
            raise InputError(f"A later line names other fields: {others[0][:200]!r}. Split the file there.")

    def _why_bad(self, width: int, line: pa.Buffer) -> str:
        if width == BACKSLASH_QUOTE:
            return f"The line has a backslash before a quote: {self._shown(line)}"
        fields = "1 field" if width == 1 else f"{width} fields"
        return f"The line has {fields}, and {self._named_by} {self._width}: {self._shown(line)}"

    def _shown(self, line: pa.Buffer) -> str:
        text = line.to_pybytes()
        may_escape = b'\\"' in text and self._dialect["escape"] == NONE
        cure = " If a backslash escapes quotes, as in Spark's files, set escape='\\\\' (--escape '\\')."
        return f"{text[:80].decode(errors='replace')!r}.{cure if may_escape else ''}"

    def _cells(self, text: NDArray[np.uint8], spans: NDArray[np.int32]) -> Array:
        offsets, characters, is_ascii = gather_fields(text, self._dialect, spans)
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


def _dialect(header: Header, files: Files, needs: Needs) -> dict[str, int]:
    width, quote = len(header.names), '"' if files.quote is None else files.quote
    times = set(map(folded, needs.times))
    return {
        "time_field": next((position for position, name in enumerate(header.names) if folded(name) in times), -1),
        "delimiter": ord(header.delimiter),
        "quote": ord(quote) if quote else NONE,
        "escape": ord(files.escape) if files.escape else NONE,
        "comment": ord("#") if header.comment else NONE,
        "fewest": width - (width > 1 and not header.names[-1].strip()),
        "width": width,
        "most": width + header.spare_field,
        "loose_quotes": header.delimiter == "\t" and files.quote is None and width > 1,
    }
