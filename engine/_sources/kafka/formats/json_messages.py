"""Decodes messages that are JSON objects, with or without a schema registry's frame, as the lines of a file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import buffer_of, view_of
from engine._arrow.columns import column_names
from engine._arrow.types import Array
from engine._errors import InputError
from engine._sources.contract import Chunk, Needs
from engine._sources.description import Files
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.formats.decoding import Decoder
from engine._sources.kafka.formats.framing import by_frame, id_sizes, likely_format, without_prefix
from engine._sources.kafka.formats.json_schema import declared_type
from engine._sources.kafka.formats.registry import Registry
from engine._sources.text.blocks import Block
from engine._sources.text.cells import ColumnUse, TextColumn
from engine._sources.text.json_lines import JsonLines
from engine._sources.text.rows import ParsedBlock, TextPiece, finalize_columns, schema_of, widened_columns
from engine._sources.text.uses import new_column

_HEAD_MESSAGES = 1024
_PARSED_FROM_TEXT = (ColumnUse.TIME, ColumnUse.NUMBER, ColumnUse.RANKED)


def _payloads(values: Array) -> Array:
    """Remove the frames. No JSON text starts as a frame does."""
    sizes, payloads = id_sizes(values), values
    for size in np.flatnonzero(np.bincount(sizes)[1:]) + 1:
        stripped, has_size = without_prefix(values, int(size)), sizes == size
        payloads = stripped if has_size.all() else pc.if_else(pa.array(has_size), stripped, payloads)
    return payloads


def _lines(values: Array) -> Block:
    """Join messages as lines. A line end within one becomes a tab, which JSON allows in the same places."""
    # Replacing an empty slice past the end of each value appends to it, with one pass over the bytes.
    end = values.get_total_buffer_size()
    lines: Any = pc.binary_replace_slice(_payloads(values), end, end, b"\n")
    ends = view_of(lines.buffers()[1], np.int64)[: len(lines) + 1]
    text = view_of(lines.buffers()[2], np.uint8)[: ends[-1]]
    if np.count_nonzero(text <= ord("\r")) != len(lines):
        text = np.where((text == ord("\n")) | (text == ord("\r")), np.uint8(ord("\t")), text)
        text[ends[1:] - 1] = ord("\n")
    return Block(buffer_of(text))


class JsonDecoder(Decoder):
    def __init__(self, kafka: Kafka, needs: Needs, sample: Array, *, seen_all: bool) -> None:
        self._name, options = f"the topic {kafka.topic!r}", Files(kafka.topic, column_types=kafka.column_types)
        if needs.schema is not None:
            names = list(column_names(needs.schema))
            leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
            needs = replace(needs.given(bool), columns=tuple(leaves))
        self._layout = layout = JsonLines(self._name, _lines(sample[:_HEAD_MESSAGES]).data.to_pybytes(), options, needs)
        layout.one_row_a_line = True
        needs = needs.given(layout.found.__contains__)
        columns = {name: new_column(name, options, needs) for name in (*needs.columns, *layout.found)}
        # If no message is readable, report each as a bad row instead of reporting a missing column.
        certain = needs.required if needs.schema is not None or not layout.names else []
        if needs.schema is None:
            declared = _declared_columns(kafka, sample, columns) if kafka.uses_registry else {}
            columns |= declared
            columns |= ParsedBlock.parse(self._name, layout, _lines(sample), columns).columns
            certain = [*certain, *declared]
        places = {name: tuple(name.split(".")) for name in certain} | layout.found
        self._circumstances = {"seen_all": seen_all, "has_csv": False, "read_once": kafka.end is None}
        finalize_columns(columns, places, needs, **self._circumstances)
        self._columns, self._places, self.schema = columns, places, schema_of(columns, places)
        self._options, self._needs = options, needs

    @property
    def names(self) -> Sequence[str]:
        return self._layout.names

    def look_for(self, names: Sequence[str], values: Array) -> None:
        if len(values):
            unseen = {name: new_column(name, self._options, self._needs) for name in names}
            found = ParsedBlock.parse(self._name, self._layout, _lines(values), unseen).columns
            self._columns |= {name: found[name] for name in names}
            finalize_columns(self._columns, self._places, self._needs, **self._circumstances)
            self.schema = schema_of(self._columns, self._places)

    def widen(self, schema: pa.Schema) -> None:
        needs = replace(self._needs, schema=schema)
        self._columns, self._places = widened_columns(self._columns, self._places, self._options, needs, True)
        self.schema = schema_of(self._columns, self._places)

    def rows(self, values: Array) -> Chunk:
        piece = TextPiece(self._layout, _lines(values), self._columns, self._places, None)
        piece.file = self._name
        (chunk,) = piece.chunks()
        broken = {row: _why_bad(values[row].as_py(), reason) for row, reason in chunk.broken.items()}
        return replace(chunk, file=None, broken=broken)


def _why_bad(message: bytes, reason: str) -> str:
    if (guess := likely_format(message, "json")) is not None:
        return f"The message is not JSON: {message[:40]!r}. {guess}"
    return reason.replace("The line", "The message", 1)


def _declared_columns(kafka: Kafka, sample: Array, columns: dict[str, TextColumn]) -> dict[str, TextColumn]:
    """Return the columns that the JSON Schemas of these messages declare, in the declared types."""
    registry, declared = Registry(kafka), {}
    fetched = (registry.schema(group.frame.schema) for group in by_frame(sample))
    schemas = [each for each in fetched if each is not None and each.format == "json"]
    for name, column in columns.items():
        try:
            type = declared_type(schemas, name.split("."))
        except ValueError as error:
            raise InputError(f"A schema of the topic {kafka.topic!r} in the registry is not JSON: {error}.") from None
        if type is not None:
            is_open = pa.types.is_null(column.type) and not (type == pa.string() and column.use in _PARSED_FROM_TEXT)
            declared[name] = replace(column, type=type) if is_open else column
    return declared
