"""Decodes messages a batch at a time. Each message gives one row, which is a bad row if it cannot be read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import buffer_of
from engine._arrow.columns import column_names
from engine._arrow.rows import empty_batch, join_batches, plain, take_rows
from engine._arrow.types import Array, logical_type
from engine._errors import FloodmarkError, InputError, JobError
from engine._sources.contract import Chunk, Needs
from engine._sources.description import Files
from engine._sources.kafka.description import REGISTRY, Kafka, registry_settings, without_secrets
from engine._sources.memory import as_table
from engine._sources.schemas import conform, merge_schemas, needed_positions
from engine._sources.text.blocks import Block
from engine._sources.text.json_lines import JsonLines
from engine._sources.text.rows import ParsedBlock, TextPiece, finalize_columns, schema_of, widened_columns
from engine._sources.text.uses import new_column

_HEAD_MESSAGES = 1024


class Decoder(ABC):
    """A decoder takes its schema from the first messages that have values, or from `needs.schema` on a restore."""

    schema: pa.Schema

    @abstractmethod
    def rows(self, values: Array) -> Chunk:
        """Decode messages, none of which is null."""

    def widen(self, schema: pa.Schema) -> None:  # noqa: B027
        """Read later messages in these types, if the messages do not declare their own."""


def decoder_for(kafka: Kafka, needs: Needs, sample: Array, *, seen_all: bool) -> Decoder:
    if kafka.decode is not None:
        return _ByFunction(kafka, needs, sample, kafka.decode)
    if kafka.format == "avro":
        return _ByFunction(kafka, needs, sample, _Avro(kafka, needs))
    return _Json(kafka, needs, sample, seen_all)


def _lines(values: Any) -> Block:
    """Join messages as lines. A line end within one becomes a tab, which JSON allows in the same places."""
    lines: Any = pc.binary_join_element_wise(values, pa.scalar(b"", values.type), pa.scalar(b"\n", values.type))
    ends = np.frombuffer(lines.buffers()[1], np.int64, len(lines) + 1)
    text = np.frombuffer(lines.buffers()[2], np.uint8, ends[-1])
    if np.count_nonzero(text <= ord("\r")) != len(lines):
        text = np.where((text == ord("\n")) | (text == ord("\r")), np.uint8(ord("\t")), text)
        text[ends[1:] - 1] = ord("\n")
    return Block(buffer_of(text))


class _Json(Decoder):
    def __init__(self, kafka: Kafka, needs: Needs, sample: Array, seen_all: bool) -> None:
        self._name, options = f"the topic {kafka.topic!r}", Files(kafka.topic, column_types=kafka.column_types)
        if needs.schema is not None:
            names = list(column_names(needs.schema))
            leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
            needs = replace(needs.given(bool), columns=tuple(leaves))
        self._layout = layout = JsonLines(self._name, _lines(sample[:_HEAD_MESSAGES]).data.to_pybytes(), options, needs)
        layout.one_row_a_line = True
        needs = needs.given(layout.found.__contains__)
        columns = {name: new_column(name, options, needs) for name in (*needs.columns, *layout.found)}
        if needs.schema is None:
            columns |= ParsedBlock.parse(self._name, layout, _lines(sample), columns).columns
        # If no message is readable, report each as a bad row instead of reporting a missing column.
        is_trusted = needs.schema is not None or not layout.names
        places = {name: tuple(name.split(".")) for name in needs.required if is_trusted} | layout.found
        finalize_columns(columns, places, needs, seen_all=seen_all, has_csv=False, read_once=kafka.end is None)
        if missing := [name for name in needs.required if name not in columns]:
            raise needs.missing(
                missing[0], layout.names, self._name.capitalize(), "If it comes later, list it in column_types."
            )
        self._columns, self._places, self.schema = columns, places, schema_of(columns, places)
        self._options, self._needs = options, needs

    def widen(self, schema: pa.Schema) -> None:
        needs = replace(self._needs, schema=schema)
        self._columns, self._places = widened_columns(self._columns, self._places, self._options, needs, True)

    def rows(self, values: Array) -> Chunk:
        piece = TextPiece(self._layout, _lines(values), self._columns, self._places, None)
        piece.file = self._name
        (chunk,) = piece.chunks()
        broken = {row: reason.replace("The line", "The message", 1) for row, reason in chunk.broken.items()}
        return replace(chunk, file=None, broken=broken)


class _ByFunction(Decoder):
    """Decodes with a function. If the function fails on a batch, bisection finds the messages at fault."""

    def __init__(self, kafka: Kafka, needs: Needs, sample: Array, decode: Callable[[Any], Any]) -> None:
        self._kafka, self._decode, self._is_typed = kafka, decode, needs.schema is not None
        if needs.schema is not None:
            self.schema = needs.schema
            return
        broken: dict[int, str] = {}
        tables = self._tables(sample, 0, broken)
        if not tables:
            raise InputError(f"None of the first messages of the topic {kafka.topic!r} can be read. {broken[0]}")
        found, given = merge_schemas(("a message", each.schema) for each in tables), dict(kafka.column_types)
        fields = map(found.field, needed_positions(found, needs))
        types = {each.name: given.get(each.name, logical_type(each.type)) for each in fields}
        for name in (name for name, type in types.items() if pa.types.is_null(type)):
            types[name] = pa.float64() if name in needs.numbers | needs.ranked else pa.string()
        self.schema, self._is_typed = pa.schema(types), True

    def _as_table(self, decoded: object) -> pa.Table:
        """Convert to the schema. A value that does not fit raises ValueError, which makes its message a bad row."""
        try:
            table = as_table(decoded)
            if not (self._is_typed and self.schema.names):
                return table
            batch = join_batches(table.to_batches() or [empty_batch(table.schema)])
            return pa.Table.from_batches([conform(batch, self.schema, {}, "the message")])
        except InputError as error:
            raise ValueError(error) from None

    def _tables(self, values: Array, first: int, broken: dict[int, str]) -> list[pa.Table]:
        try:
            table = self._as_table(self._decode(values.cast(pa.binary())))
        except (FloodmarkError, MemoryError):
            raise
        except Exception as error:
            if len(values) > 1:
                half = len(values) // 2
                return self._tables(values[:half], first, broken) + self._tables(values[half:], first + half, broken)
            cause = without_secrets(error, self._kafka)[:200]
            broken[first] = f"The message cannot be decoded: {type(error).__name__}: {cause}."
            return []
        if len(table) != len(values):
            raise JobError(f"decode gave {len(table):,} rows for {len(values):,} messages. It must give one for each.")
        return [table]

    def rows(self, values: Array) -> Chunk:
        broken: dict[int, str] = {}
        batches = [batch for table in self._tables(values, 0, broken) for batch in table.to_batches()]
        if not self.schema.names:
            return Chunk(pa.record_batch({"": pa.nulls(len(values))}).select([]), None, broken)
        columns = [
            pa.concat_arrays(
                [pa.nulls(0, field.type), *(plain(batch[field.name]).cast(field.type) for batch in batches)]
            )
            for field in self.schema
        ]
        is_read = np.ones(len(values), np.bool_)
        is_read[list(broken)] = False
        batch = pa.record_batch(columns, schema=self.schema)
        return Chunk(take_rows(batch, spread(is_read)) if broken else batch, None, broken)


def spread(is_there: NDArray[np.bool_]) -> Array:
    """Return indices for `take` that move consecutive rows to the true places of a mask, with nulls between."""
    indices: Array = pa.array(np.cumsum(is_there) - 1, mask=~is_there)
    return indices


class _Avro:
    """Decodes Avro in the schema registry's framing, one message at a time."""

    def __init__(self, kafka: Kafka, needs: Needs) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient
            from confluent_kafka.schema_registry.avro import AvroDeserializer
        except ImportError:
            raise JobError("Avro needs more packages. In the project's folder, run: pip install '.[kafka]'") from None
        try:
            self._registry: Any = SchemaRegistryClient(registry_settings(kafka))
        except (TypeError, ValueError) as error:
            raise JobError(
                f"The settings for the schema registry are wrong: {without_secrets(error, kafka)}."
            ) from None
        self._kafka, self._deserializer = kafka, AvroDeserializer
        self._roots = (
            None if needs.everything else {name.partition(".")[0] for name in needs.given(lambda name: False).columns}
        )
        self._readers: dict[bytes, Any] = {}

    def _reader(self, header: bytes) -> Any:
        """Return the deserializer for a schema's id. A failing registry stops the run, and makes no row bad."""
        if len(header) < 5 or header[0]:
            raise ValueError("it does not start with a zero byte and a schema's id")
        if header not in self._readers:
            try:
                self._registry.get_schema(int.from_bytes(header[1:]))
                self._readers[header] = self._deserializer(self._registry)
            except Exception as error:
                if getattr(error, "error_code", None) != 40403:  # The registry's code for an unknown schema.
                    cause = without_secrets(error, self._kafka)
                    raise InputError(f"The schema registry cannot be read: {cause}. Check {REGISTRY}url.") from None
                self._readers[header] = None
        if self._readers[header] is None:
            raise ValueError(f"the registry has no schema {int.from_bytes(header[1:])}")
        return self._readers[header]

    def __call__(self, values: Array) -> pa.Table:
        records = [self._reader(value[:5])(value, None) for value in values.to_pylist() if value is not None]
        names = dict.fromkeys(name for record in records for name in record)
        # A field that the job does not read may mix types, so only its name is kept, for error messages.
        read = names.keys() & (names if self._roots is None else self._roots)
        return pa.table(
            {name: [each.get(name) for each in records] if name in read else pa.nulls(len(records)) for name in names}
        )
