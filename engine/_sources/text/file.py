"""CSV and JSON Lines files: settles the types of their columns, and cuts them into pieces."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import buffer_of, nulls_of
from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import column_type, search_fields
from engine._arrow.rows import take_rows
from engine._arrow.types import Array, is_number, is_text
from engine._errors import InputError
from engine._sources.contract import BATCH_ROWS, Chunk, Needs, Piece
from engine._sources.description import Files
from engine._sources.locations import Location
from engine._sources.text.blocks import MAX_ROW_BYTES, Block, TextStream
from engine._sources.text.cells import ColumnUse, TextColumn
from engine._sources.text.delimited import Delimited
from engine._sources.text.documents import AsLines, is_document
from engine._sources.text.json_lines import JsonLines
from engine._sources.text.layouts import FieldPath, TextLayout, same_name
from engine._times.spelling import NULL_WORDS

SURVEY_BYTES = 32 << 20
"""How much text is read ahead to settle types. The rows are kept, so nothing is parsed twice."""


@dataclass(frozen=True)
class _ParsedBlock:
    """A parsed block."""

    columns: dict[str, TextColumn]
    """As the block shows them to be."""
    values: dict[str, Array]
    count: int
    broken: dict[int, str]
    bad_cells: Sequence[BadCells] = ()

    @classmethod
    def parse(cls, file: str, layout: TextLayout, block: Block, columns: Mapping[str, TextColumn]) -> "_ParsedBlock":
        if block.too_long:
            start = block.data.to_pybytes().decode(errors="replace")
            return cls({}, {}, 1, {0: f"The line is longer than the limit of {MAX_ROW_BYTES >> 20} MiB: {start!r}."})
        try:
            converted, count, broken = layout.parse(block, columns)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        except pa.ArrowException as error:
            raise InputError(f"{file} cannot be read: {error}. Check its format and delimiter.") from None
        return cls(
            {each.column.name: each.column for each in converted},
            {each.column.name: each.values for each in converted},
            count,
            broken,
            [cells for each in converted for cells in each.bad_cells],
        )

    def misfit(self, columns: Mapping[str, TextColumn]) -> TextColumn | None:
        """A column whose values here are not of the type in `columns`."""
        for name, values in self.values.items():
            if not pa.types.is_null(values.type) and values.type != columns[name].type:
                return self.columns[name]
        return None


class TextFile:
    """What a job needs of one text file."""

    schema: pa.Schema

    def __init__(self, location: Location, files: Files, needs: Needs) -> None:
        self.location = location
        stream = TextStream(location, files.encoding, needs.batch_rows)
        self._open = partial(TextStream, location, files.encoding, needs.batch_rows, stream.ends)
        try:
            opening = stream.opening()
            is_json = _is_json(location, opening, files)
            is_relined = is_json and bool(opening.strip()) and (files.records is not None or is_document(opening))
            self._rewriter = partial(AsLines, location.name, files.records) if is_relined else None
            head = self._head_of(stream)
            self.is_empty = not head.strip()
            self.layout: TextLayout = (
                JsonLines(location.name, head, needs) if is_json else Delimited(location.name, head, files, needs)
            )
        finally:
            if location.filesystem is not None:
                stream.close()
        self.names, self.advice = self.layout.names, self.layout.advice
        end = self.layout.cut(head, self.layout.start)[0]
        self.first_rows = Block(buffer_of(head)[self.layout.start : end])
        self.surveyed: dict[tuple[int, int], _ParsedBlock] = {}
        """By the number and the size of the block: the last may have grown by the next pass."""
        self._pipe = self._blocks_of(stream) if location.filesystem is None else None
        self._read_ahead: list[Block] = []
        self._used_up = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "surveyed": {}}

    def _head_of(self, stream: TextStream) -> bytes:
        return stream.head(None if self._rewriter is None else self._rewriter())

    def _blocks_of(self, stream: TextStream) -> Iterator[Block]:
        with closing(stream):
            yield from stream.blocks(self.layout.start, self.layout.cut)

    def preview(self) -> Iterator[Block]:
        """The blocks, without using up those of a pipe."""
        if self._pipe is None:
            with closing(self._open()) as stream:
                stream.opening()
                self._head_of(stream)
                yield from self._blocks_of(stream)
        else:
            for block in self._pipe:
                self._read_ahead.append(block)
                yield block

    def settle(self, columns: Mapping[str, TextColumn], places: Mapping[str, FieldPath]) -> None:
        open_ended = isinstance(self.layout, JsonLines) and (self.layout.found or not self.names)
        self._columns = {name: column for name, column in columns.items() if open_ended or name in self.layout.found}
        self._places = {name: places[name] for name in self._columns}
        self.schema = _assemble(
            {self._places[name]: nulls_of(0, self._columns[name].type) for name in self._columns}
        ).schema
        self.surveyed = {place: rows for place, rows in self.surveyed.items() if not rows.misfit(columns)}

    def pieces(self) -> Iterator[Piece]:
        if self._used_up:
            raise InputError(f"{self.location.name} can be read only once. Save it to a file.")
        self._used_up = self._pipe is not None
        blocks = self.preview() if self._pipe is None else itertools.chain(self._read_ahead, self._pipe)
        for index, block in enumerate(blocks):
            parsed = self.surveyed.pop((index, block.data.size), None)
            piece = _TextPiece(self.layout, block, self._columns, self._places, parsed)
            piece.file, piece.size, piece.held = self.location.name, block.size, block.data.size
            yield piece


def _is_json(location: Location, head: bytes, files: Files) -> bool:
    if files.format is not None or files.records is not None:
        return files.format != "csv"
    if extension := re.search(r"\.(csv|tsv|jsonl|ndjson|json)(\.\w+)?$", location.path.lower()):
        return "json" in extension[1]
    return bool(re.match(rb"[\s\x1e]*(\{|\[\s*[{\]])", head))


def _assemble(values: Mapping[FieldPath, Array]) -> pa.RecordBatch:
    """Puts nested fields back into their structs."""
    groups: dict[str, dict[FieldPath, Array]] = {}
    for path, array in values.items():
        groups.setdefault(path[0], {})[path[1:]] = array
    arrays = [group[()] if () in group else _assemble(group).to_struct_array() for group in groups.values()]
    return pa.RecordBatch.from_arrays(arrays, names=list(groups))


@dataclass
class _TextPiece(Piece):
    layout: TextLayout
    block: Block
    columns: Mapping[str, TextColumn]
    places: Mapping[str, FieldPath]
    parsed: _ParsedBlock | None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "parsed": None}

    def chunks(self) -> Iterator[Chunk]:
        rows = self.parsed or _ParsedBlock.parse(str(self.file), self.layout, self.block, self.columns)
        if wider := rows.misfit(self.columns):
            wanted = "float64" if is_number(wider.type) else "string"
            raise InputError(
                f"The column {wider.name!r} of {self.file} began as {self.columns[wider.name].type}, and later holds "
                f"values that need {wanted}. Say so from the start: --column-type '{wider.name}={wanted}', "
                f"or Files(..., column_types={{{wider.name!r}: {wanted!r}}})."
            )
        values = {}
        for name, column in self.columns.items():
            array = rows.values.get(name)
            if array is None or pa.types.is_null(array.type):
                array = nulls_of(rows.count, column.type)
            values[self.places[name]] = array
        batch = _assemble(values) if values else pa.record_batch({"": nulls_of(rows.count)}).select([])
        if rows.broken:
            unreadable = np.zeros(rows.count, np.bool_)
            unreadable[list(rows.broken)] = True
            batch = take_rows(batch, pa.array(np.arange(rows.count), mask=unreadable))
        if batch.num_rows:
            broken = dict(sorted(rows.broken.items()))
            yield from Chunk(batch, self.file, broken, bad_cells=rows.bad_cells).cut(2 * BATCH_ROWS)


def open_text_files(locations: Sequence[Location], files: Files, needs: Needs) -> list[TextFile]:
    """Opens those that are not empty, with one type for each column."""
    opened: list[TextFile] = []
    columns: dict[str, TextColumn] = {}
    places: dict[str, FieldPath] = {}
    for location in locations:
        file = TextFile(location, files, needs)
        if file.is_empty:
            continue
        if not opened:
            needs = needs.given(file.layout.found.__contains__)
            columns = {name: _new_column(name, files, needs) for name in needs.columns}
        opened.append(file)
        for name, place in file.layout.found.items():
            places.setdefault(name, place)
            columns.setdefault(name, _new_column(name, files, needs))
        if file.first_rows.data.size:
            columns |= _ParsedBlock.parse(location.name, file.layout, file.first_rows, columns).columns
        del file.first_rows

    seen_all = _survey(opened, columns)
    for name, column in list(columns.items()):
        if name not in places and pa.types.is_null(column.type):
            del columns[name]
            continue
        places.setdefault(name, tuple(name.split(".")))
        columns[name] = _final(column, opened, seen_all) if _settled_type(name, needs) is None else column
    for name, place in list(places.items()):
        if any(place[:length] in places.values() for length in range(1, len(place))):
            places[name] = (name,)  # Its parent is wanted whole, as text.
    for file in opened:
        file.settle(columns, places)
    return opened


def _new_column(name: str, files: Files, needs: Needs) -> TextColumn:
    if name in needs.times:
        use = ColumnUse.TIME
    elif name in needs.numbers and name not in needs.labels:
        use = ColumnUse.NUMBER
    elif name in needs.ranked:
        use = ColumnUse.RANKED
    elif name in needs.labels:
        use = ColumnUse.VALUE if name in needs.numbers else ColumnUse.LABEL
    else:
        use = ColumnUse.VALUE if name in needs.columns else ColumnUse.CARRIED
    null_words = NULL_WORDS if files.null_values is None else ("", *files.null_values)
    computes = name in needs.numbers or name in needs.ranked
    may_count = computes and use is ColumnUse.TIME
    column = TextColumn(name, use, decimal_mark=files.decimal_mark, null_words=null_words)
    column = replace(column, is_paired=name in needs.paired, may_count=may_count)
    given = dict(files.column_types)
    pinned = same_name(name, given)
    if pinned:
        return replace(column, type=given[pinned[0]], pinned=True)
    if (settled := _settled_type(name, needs)) is not None:
        return replace(column, type=settled)
    is_worded = name in needs.worded and not computes and use is not ColumnUse.TIME
    return replace(column, type=pa.string()) if is_worded else column


def _settled_type(name: str, needs: Needs) -> pa.DataType | None:
    """The type that earlier files gave the column, if it is one that text is read as."""
    if needs.schema is None or (path := search_fields(needs.schema, name)) is None:
        return None
    type = column_type(needs.schema, path)
    return pa.string() if is_text(type) else type if type in (pa.bool_(), pa.int64(), pa.float64()) else None


def _survey(files: Sequence[TextFile], columns: dict[str, TextColumn]) -> bool:
    """Widens `columns` to hold the first SURVEY_BYTES. Returns whether that was all there is."""
    budget = SURVEY_BYTES
    for file in files:
        for index, block in enumerate(file.preview()):
            if budget <= 0 or all(column.settled for column in columns.values()):
                return False
            rows = _ParsedBlock.parse(file.location.name, file.layout, block, columns)
            file.surveyed[index, block.data.size] = rows
            columns |= rows.columns
            budget -= block.data.size
            if block.waited or block.too_long:
                return False
    return True


def _final(column: TextColumn, files: Sequence[TextFile], seen_all: bool) -> TextColumn:
    """The type to hold a column to. Where rows are yet unseen, it is the one least likely to prove too narrow."""
    if pa.types.is_null(column.type):
        # Text among numbers is reported, whereas numbers taken for text would be ranked wrongly in silence.
        return replace(column, type=pa.float64() if column.use in (ColumnUse.NUMBER, ColumnUse.RANKED) else pa.string())
    if seen_all or column.settled:
        return column
    if column.use is ColumnUse.LABEL and any(isinstance(file.layout, Delimited) for file in files):
        return replace(column, type=pa.string())
    # A file can be read again with the type given, but a pipe's rows would be gone.
    if column.use is ColumnUse.NUMBER and any(file.location.filesystem is None for file in files):
        return replace(column, type=pa.float64())
    return column
