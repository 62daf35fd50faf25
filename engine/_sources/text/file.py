"""Opens CSV and JSON files, infers their columns' types, and cuts them into pieces."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import pyarrow as pa

from engine._arrow.arrays import buffer_of
from engine._errors import InputError
from engine._sources.contract import Needs, Piece
from engine._sources.description import Files
from engine._sources.locations import Location
from engine._sources.text.blocks import Block, TextStream
from engine._sources.text.cells import TextColumn
from engine._sources.text.delimited import Delimited
from engine._sources.text.documents import AsLines, is_document
from engine._sources.text.json_lines import JsonLines
from engine._sources.text.layouts import FieldPath, TextLayout
from engine._sources.text.rows import ParsedBlock, TextPiece, finalize_columns, schema_of, widened_columns
from engine._sources.text.uses import new_column

SURVEY_BYTES = 32 << 20
"""This much text is read ahead to infer types. The parsed rows are kept, so nothing is parsed twice."""


class TextFile:
    """Reads the columns that a job needs from one text file."""

    schema: pa.Schema

    def __init__(self, location: Location, files: Files, needs: Needs) -> None:
        self.location, self._options, self._needs = location, files, needs
        stream = TextStream(location, files.encoding, needs.batch_rows)
        self._open = partial(TextStream, location, files.encoding, needs.batch_rows, stream.ends)
        try:
            first_bytes = stream.first_bytes()
            is_json = _is_json(location, first_bytes, files)
            needs_splitting = (
                is_json and bool(first_bytes.strip()) and (files.records is not None or is_document(first_bytes))
            )
            self._rewriter = partial(AsLines, location.name, files.records) if needs_splitting else None
            head = self._head_of(stream)
            self.is_empty = not head.strip()
            self.layout: TextLayout = (JsonLines if is_json else Delimited)(location.name, head, files, needs)
        finally:
            if location.filesystem is not None:
                stream.close()
        self.names, self.advice = self.layout.names, self.layout.advice
        end = self.layout.cut(head, self.layout.start)[0]
        self.first_rows = Block(buffer_of(head)[self.layout.start : end])
        self.sampled: dict[tuple[int, int], ParsedBlock] = {}
        """The blocks parsed ahead, by number and size. The size counts, since the file's last block may grow."""
        self._pipe = self._blocks_of(stream) if location.filesystem is None else None
        self._read_ahead: list[Block] = []
        self._used_up = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "sampled": {}}

    def _head_of(self, stream: TextStream) -> bytes:
        return stream.head(None if self._rewriter is None else self._rewriter())

    def _blocks_of(self, stream: TextStream) -> Iterator[Block]:
        with closing(stream):
            yield from stream.blocks(self.layout.start, self.layout.cut)

    def preview(self) -> Iterator[Block]:
        """Yield the blocks. The blocks of a pipe are also kept, so that `pieces` can read them again."""
        if self._pipe is None:
            with closing(self._open()) as stream:
                stream.first_bytes()
                self._head_of(stream)
                yield from self._blocks_of(stream)
        else:
            for block in self._pipe:
                self._read_ahead.append(block)
                yield block

    def set_columns(self, columns: Mapping[str, TextColumn], places: Mapping[str, FieldPath]) -> None:
        open_ended = isinstance(self.layout, JsonLines) and (self.layout.found or not self.names)
        self._columns = {name: column for name, column in columns.items() if open_ended or name in self.layout.found}
        self._places = {name: places[name] for name in self._columns}
        self.schema = schema_of(self._columns, self._places)
        self.sampled = {place: rows for place, rows in self.sampled.items() if rows.has_types_of(columns)}

    @property
    def may_gain_columns(self) -> bool:
        """Whether later rows may have columns that the first ones lack."""
        return isinstance(self.layout, JsonLines)

    def widen(self, schema: pa.Schema) -> None:
        """Read later rows in the types of this schema, including its fields that no row has had yet."""
        self._columns, self._places = widened_columns(
            self._columns, self._places, self._options, replace(self._needs, schema=schema), self.may_gain_columns
        )

    def pieces(self) -> Iterator[Piece]:
        if self._used_up:
            raise InputError(f"{self.location.name} can be read only once. Save it to a file.")
        self._used_up = self._pipe is not None
        blocks = self.preview() if self._pipe is None else itertools.chain(self._read_ahead, self._pipe)
        for index, block in enumerate(blocks):
            parsed = self.sampled.pop((index, block.data.size), None)
            piece = TextPiece(self.layout, block, self._columns, self._places, parsed)
            piece.file, piece.size, piece.held = self.location.name, block.size, block.data.size
            yield piece


def _is_json(location: Location, head: bytes, files: Files) -> bool:
    if files.format is not None or files.records is not None:
        return files.format != "csv"
    if extension := re.search(r"\.(csv|tsv|jsonl|ndjson|json)(\.\w+)?$", location.path.lower()):
        return "json" in extension[1]
    return bool(re.match(rb"[\s\x1e]*(\{|\[\s*[{\]])", head))


def open_text_files(locations: Sequence[Location], files: Files, needs: Needs) -> list[TextFile]:
    """Open the files that are not empty, and give each column one type across all of them."""
    opened: list[TextFile] = []
    columns: dict[str, TextColumn] = {}
    places: dict[str, FieldPath] = {}
    for location in locations:
        file = TextFile(location, files, needs)
        if file.is_empty:
            continue
        if not opened:
            needs = needs.given(file.layout.found.__contains__)
            columns = {name: new_column(name, files, needs) for name in needs.columns}
        opened.append(file)
        for name, place in file.layout.found.items():
            places.setdefault(name, place)
            columns.setdefault(name, new_column(name, files, needs))
        if file.first_rows.data.size:
            columns |= ParsedBlock.parse(location.name, file.layout, file.first_rows, columns).columns
        del file.first_rows

    seen_all = _sample_types(opened, columns)
    if not seen_all:
        _search_for_fields(opened, columns, [name for name in needs.required if name not in places], needs)
    has_csv = any(isinstance(file.layout, Delimited) for file in opened)
    has_pipe = any(file.location.filesystem is None for file in opened)
    finalize_columns(columns, places, needs, seen_all=seen_all, has_csv=has_csv, read_once=has_pipe)
    for file in opened:
        file.set_columns(columns, places)
    return opened


def _sample_types(files: Sequence[TextFile], columns: dict[str, TextColumn]) -> bool:
    """Widen `columns` to hold the first SURVEY_BYTES, and return whether that was the whole input."""
    budget = SURVEY_BYTES
    for file in files:
        for index, block in enumerate(file.preview()):
            if budget <= 0 or all(column.is_final for column in columns.values()):
                return False
            rows = ParsedBlock.parse(file.location.name, file.layout, block, columns)
            file.sampled[index, block.data.size] = rows
            columns |= rows.columns
            budget -= block.data.size
            if block.waited or block.too_long:
                return False
    return True


def _search_for_fields(
    files: Sequence[TextFile], columns: dict[str, TextColumn], names: list[str], needs: Needs
) -> None:
    """Read on through the JSON files until each of these fields has shown a value, as a rare one may come late.

    A name that is close to another field's is likely a mistake, which should not take the whole log to report.
    """
    others = {name.casefold() for file in files for name in file.names if name not in needs.columns}
    if needs.schema is not None or any(get_close_matches(name.casefold(), others, 1, 0.8) for name in names):
        return
    for file in files:
        if not file.may_gain_columns or file.location.filesystem is None:
            continue
        for block in file.preview():
            unseen = {name: columns[name] for name in names if pa.types.is_null(columns[name].type)}
            if not unseen:
                return
            columns |= ParsedBlock.parse(file.location.name, file.layout, block, unseen).columns
