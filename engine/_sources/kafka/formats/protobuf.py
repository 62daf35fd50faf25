"""Decodes batches of Protobuf into Arrow, and gives the fields the names and the defaults of the reader."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor as Field

from engine._arrow.arrays import bitmap_of, int64_array, nulls_of, numbers_of, text_array, view_of
from engine._arrow.types import Array
from engine._sources.kafka.formats import protobuf_wire as wire
from engine._sources.kafka.formats.decoding import indices_of
from engine._sources.kafka.formats.programs import Buffers, Build, Program, array_of, binary_from, offsets_from
from engine._sources.kafka.formats.protobuf_schemas import message_at, parse

__all__ = ["decoder", "parse"]

_SCALARS: dict[int, tuple[int, pa.DataType]] = {
    Field.TYPE_BOOL: (wire.VARINT, pa.bool_()),
    Field.TYPE_ENUM: (wire.VARINT, pa.int32()),
    Field.TYPE_INT32: (wire.VARINT, pa.int32()),
    Field.TYPE_INT64: (wire.VARINT, pa.int64()),
    Field.TYPE_SINT32: (wire.VARINT, pa.int32()),
    Field.TYPE_SINT64: (wire.VARINT, pa.int64()),
    Field.TYPE_UINT32: (wire.VARINT, pa.uint32()),
    Field.TYPE_UINT64: (wire.VARINT, pa.uint64()),
    Field.TYPE_FIXED32: (wire.FIXED32, pa.uint32()),
    Field.TYPE_SFIXED32: (wire.FIXED32, pa.int32()),
    Field.TYPE_FLOAT: (wire.FIXED32, pa.float32()),
    Field.TYPE_FIXED64: (wire.FIXED64, pa.uint64()),
    Field.TYPE_SFIXED64: (wire.FIXED64, pa.int64()),
    Field.TYPE_DOUBLE: (wire.FIXED64, pa.float64()),
    Field.TYPE_STRING: (wire.BYTES, pa.string()),
    Field.TYPE_BYTES: (wire.BYTES, pa.binary()),
}
_TEMPORAL: dict[str, pa.DataType] = {
    "google.protobuf.Timestamp": pa.timestamp("us", "UTC"),
    "google.protobuf.Duration": pa.duration("us"),
}
"""Nanoseconds could not hold the years 1 and 9999, which often stand for no time."""
_MOST_SECONDS = 315_576_000_000


class _Column(NamedTuple):
    node: int
    build: Build


def decoder(
    writer: Any, indexes: Sequence[int], readers: Sequence[Any], wanted: Collection[str], everything: bool
) -> Callable[[Array], pa.RecordBatch]:
    message, matching, roots = message_at(writer, indexes), [], {name.partition(".")[0] for name in wanted}
    for reader in readers:
        with suppress(KeyError):
            matching.append(reader.pool.FindMessageTypeByName(message.full_name))
    fields = _paired_fields(message, matching[0] if matching else message)
    # A job may still read a field by a name that only another schema has.
    for other in (*matching[1:], message):
        fields |= {name: pair for name, pair in _paired_fields(message, other).items() if name in roots - fields.keys()}
    program = _Program()
    children, builds = program.fields(
        {name: fields[name] for name in fields if everything or name in roots}, (message.full_name,)
    )
    root = program.add(0, wire.BYTES, False, children)

    def decode(payloads: Array) -> pa.RecordBatch:
        buffers, count = program.run(root, payloads), len(payloads)
        columns = {name: builds[name](buffers, count) if name in builds else nulls_of(count) for name in fields}
        return pa.record_batch(columns)

    return decode


def _paired_fields(writer: Any, reader: Any) -> dict[str, tuple[Any, Any]]:
    """Map each column to the writer's field, if it has one, and the reader's. Fields that the reader lacks are kept."""
    pairs = {}
    for field in reader.fields:
        source, numbered = writer.fields_by_name.get(field.name), writer.fields_by_number.get(field.number)
        if source is None and numbered is not None and numbered.name not in reader.fields_by_name:
            is_renamed = (numbered.cpp_type, numbered.is_repeated) == (field.cpp_type, field.is_repeated)
            source = numbered if is_renamed else None
        pairs[field.name] = source, field
    read = {source.name for source, _ in pairs.values() if source is not None}
    return pairs | {each.name: (each, each) for each in writer.fields if each.name not in read}


class _Program(Program):
    """The nodes with which `protobuf_wire.split` walks one writer's messages."""

    def __init__(self) -> None:
        super().__init__(wire.split)

    def add(self, number: int, wire_type: int, is_repeated: bool, children: Sequence[int] | None) -> int:
        return self._add_node(number, wire_type, is_repeated, children is not None, *self._linked(children or []))

    def fields(
        self, pairs: Mapping[str, tuple[Any, Any]], within: tuple[str, ...]
    ) -> tuple[list[int], dict[str, Build]]:
        """Return the nodes of a message's fields, and a builder for each column. `within` names the types around it."""
        children, builds = list[int](), dict[str, Build]()
        by_number, oneofs = dict[int, Build](), dict[str, list[int]]()
        for name, (source, field) in pairs.items():
            if source is None:  # The node is no child, so it finds nothing, and gives the default.
                builds[name] = self._field(field, field, [], within).build
            elif source.number in by_number:
                builds[name] = by_number[source.number]
            else:
                rivals = [] if source.containing_oneof is None else self._rivals(source, pairs, oneofs, children)
                node, builds[name] = self._field(source, field, rivals, within)
                by_number[source.number] = builds[name]
                children.append(node)
                rivals.append(node)
        return children, builds

    def _rivals(
        self, source: Any, pairs: Mapping[str, tuple[Any, Any]], oneofs: dict[str, list[int]], children: list[int]
    ) -> list[int]:
        """Return the list of the nodes of a field's oneof. Its members that are not read still displace the others."""
        oneof, read = source.containing_oneof, {each.number for each, _ in pairs.values() if each is not None}
        if oneof.name not in oneofs:
            unread = (each for each in oneof.fields if each.number not in read)
            oneofs[oneof.name] = [self.add(each.number, _wire_type(each), False, None) for each in unread]
            children += oneofs[oneof.name]
        return oneofs[oneof.name]

    def _field(self, writer: Any, reader: Any, rivals: Sequence[int], within: tuple[str, ...]) -> _Column:
        message, children = writer.message_type, None
        # Arrow has no recursive types, so a message within itself stays encoded.
        if message is None or message.full_name in within:
            occurrences = partial(_scalars, writer, reader)
        else:
            is_well_known = message.file.name.startswith("google/protobuf/")
            pairs = _paired_fields(message, message if is_well_known else reader.message_type or message)
            children, builds = self.fields(pairs, (*within, message.full_name))
            occurrences = partial(_messages, message, builds)
        if children is None and writer.type == Field.TYPE_GROUP:
            raise ValueError(f"its group {writer.name} holds itself.")
        node = self.add(writer.number, _wire_type(writer), writer.is_repeated, children)

        def build(buffers: Buffers, count: int) -> Array:
            values: Any = occurrences(buffers, node)
            parents, positions = view_of(buffers[node][1], np.int32).reshape(-1, 2).T
            if writer.is_repeated:
                offsets = offsets_from(np.cumsum(np.bincount(parents, minlength=count), dtype=np.int32))
                if message is not None and message.GetOptions().map_entry:
                    return pa.MapArray.from_arrays(offsets, *values.flatten())
                return pa.ListArray.from_arrays(offsets, values)
            places = np.full(count, -1)
            np.maximum.at(places, parents, np.arange(len(parents)))
            for rival in (each for each in rivals if each != node and len(parents)):
                its_parents, its_positions = view_of(buffers[rival][1], np.int32).reshape(-1, 2).T
                places[its_parents[its_positions > positions[places[its_parents]]]] = -1
            is_set = places >= 0
            if len(values) == count and is_set.all():
                return values  # type: ignore[no-any-return]
            if _may_be_null(writer):
                return values.take(indices_of(places, is_set))  # type: ignore[no-any-return]
            with_default = pa.concat_arrays([_default(writer, reader, values.type), values])
            return with_default.take(int64_array(places + 1))

        return _Column(node, build)


def _wire_type(field: Any) -> int:
    if field.type == Field.TYPE_GROUP:
        return wire.GROUP
    return wire.BYTES if field.message_type is not None else _SCALARS[field.type][0]


def _may_be_null(field: Any) -> bool:
    """Whether a field that is not set is null, and not its default."""
    if field.containing_type.GetOptions().map_entry:
        return field.message_type is not None
    return bool(field.has_presence and (field.containing_oneof is not None or not field.has_default_value))


def _default(writer: Any, reader: Any, type: pa.DataType) -> Array:
    if writer.enum_type is not None:
        return text_array(_enum_name(writer, reader, writer.default_value))
    return pa.array([writer.default_value], type)


def _enum_name(writer: Any, reader: Any, number: int) -> str:
    known = (each.enum_type.values_by_number.get(number) for each in (reader, writer) if each.enum_type is not None)
    return next((value.name for value in known if value is not None), str(number))


def _scalars(writer: Any, reader: Any, buffers: Buffers, node: int) -> Array:
    """Return a value for each occurrence of a field that is no message, or whose message stays encoded."""
    (wire_type, type), (data, _, ends) = _SCALARS.get(writer.type, (wire.BYTES, pa.binary())), buffers[node]
    if wire_type == wire.BYTES:
        return binary_from(data, ends).cast(type)
    if wire_type != wire.VARINT:
        return array_of(data, type)
    if type == pa.bool_():
        return pa.Array.from_buffers(type, data.size // 8, [None, bitmap_of(view_of(data, np.uint64) != 0)])
    words: Any = view_of(data, np.uint64).astype(np.uint32 if type.byte_width == 4 else np.uint64, copy=False)
    if writer.type in (Field.TYPE_SINT32, Field.TYPE_SINT64):
        words = (words >> 1) ^ -(words & 1)
    if writer.enum_type is None:
        return array_of(words, type)
    encoded: Any = array_of(words, type).dictionary_encode()
    return text_array(*(_enum_name(writer, reader, each) for each in encoded.dictionary.to_pylist())).take(
        encoded.indices
    )


def _messages(message: Any, builds: Mapping[str, Build], buffers: Buffers, node: int) -> Array:
    """Return a value for each occurrence of a message: a struct, or what a well-known type stands for."""
    count = buffers[node][1].size // 8
    columns = {name: build(buffers, count) for name, build in builds.items()}
    if message.file.name == "google/protobuf/wrappers.proto":
        return columns["value"]
    if (temporal := _TEMPORAL.get(message.full_name)) is not None:
        seconds, nanos = numbers_of(columns["seconds"], np.int64), numbers_of(columns["nanos"], np.int32)
        if count and not -_MOST_SECONDS <= seconds.min() <= seconds.max() <= _MOST_SECONDS:
            raise ValueError(f"a {message.name} is out of its range")
        return array_of(seconds * 10**6 + nanos // 1000, temporal)
    if not columns:  # Parquet cannot hold a struct with no fields.
        return nulls_of(count).is_null()
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))
