"""Decodes batches of Avro into Arrow, resolving the writer's schema against the reader's.

Avro's own resolution drops a field that the reader lacks, and fails on one that the writer lacks if it has no default.
Here the first is kept and the second is null, as with files whose columns differ.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import bitmap_of, int64_array, nulls_of, text_array, view_of, words_array
from engine._arrow.layouts import laid_out
from engine._arrow.types import INT64, Array, decimal_type
from engine._sources.kafka.formats import avro_wire as wire
from engine._sources.kafka.formats.avro_schemas import AvroField, AvroType, encoded_default, parse
from engine._sources.kafka.formats.decoding import indices_of
from engine._sources.kafka.formats.framing import large_binary
from engine._sources.kafka.formats.programs import Buffers, Build, Program, binary_from, offsets_from
from engine._sources.schemas import cast_column, widen

__all__ = ["decoder", "parse"]

_NUMBERS: dict[str, pa.DataType] = {
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
}
_UNITS: dict[str, Any] = {"millis": "ms", "micros": "us", "nanos": "ns"}
_TEMPORAL: dict[tuple[str, str], pa.DataType] = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{("long", f"timestamp-{name}"): pa.timestamp(unit, "UTC") for name, unit in _UNITS.items()},
    **{("long", f"local-timestamp-{name}"): pa.timestamp(unit) for name, unit in _UNITS.items()},
}


class _Column(NamedTuple):
    node: int
    build: Build


def decoder(
    writer: AvroType, indexes: Sequence[int], readers: Sequence[AvroType], wanted: Collection[str], everything: bool
) -> Callable[[Array], pa.RecordBatch]:
    program = _Program(wanted, everything)
    root = program.column(writer, _merged_reader(writer, readers, wanted), "", ())

    def decode(payloads: Array) -> pa.RecordBatch:
        rows: Any = program.values(root, payloads)
        if isinstance(rows, pa.StructArray):
            return pa.RecordBatch.from_arrays(rows.flatten(), [each.name for each in rows.type])
        return pa.record_batch({"value": rows})

    return decode


def _merged_reader(writer: AvroType, readers: Sequence[AvroType], wanted: Collection[str]) -> AvroType | None:
    """Return the newest reader for this type of record, with the wanted fields that only older ones have."""
    if writer.kind == "union":
        return readers[0]
    matching = [match for each in readers if (match := each.reader_of(writer)) is not None]
    if not matching:
        return None
    fields, roots = list(matching[0].fields), {name.partition(".")[0] for name in wanted}
    for each in (each for older in matching[1:] for each in older.fields if each.name in roots):
        if not any(each.name in (known.name, *known.aliases) for known in fields):
            fields.append(each)
    return replace(matching[0], fields=fields)


def _no_values(buffers: Buffers, count: int) -> Array:
    return nulls_of(count)


class _Program(Program):
    """The nodes with which `avro_wire.split` walks one writer's messages."""

    def __init__(self, wanted: Collection[str], everything: bool) -> None:
        super().__init__(wire.split)
        self._wanted, self._everything = wanted, everything
        self._skipped: dict[AvroType, int] = {}

    def values(self, root: _Column, payloads: Array) -> Array:
        return root.build(self.run(root.node, payloads), len(payloads))

    def _add(self, kind: int, first: int = 0, second: int = 0, *, is_kept: bool = True) -> int:
        return self._add_node(kind, is_kept, first, second)

    def _linked_fields(self, fields: Sequence[int]) -> tuple[int, int]:
        """Link the fields that take any bytes. A schema may hold so many others that a walk over them never ends."""
        return self._linked([each for each in fields if self._nodes[each][0] != wire.RECORD or self._nodes[each][3]])

    def _skip(self, type: AvroType) -> int:
        """Return a node that checks a value and keeps nothing. Such nodes are shared, and so may form cycles."""
        if type in self._skipped:
            return self._skipped[type]
        self._skipped[type] = node = self._add(wire.UNION)  # Until it is complete, it must not seem an empty record.
        if type.kind == "record":
            layout = wire.RECORD, *self._linked_fields([self._skip(each.type) for each in type.fields])
        elif type.kind == "union":
            layout = wire.UNION, *self._linked(list(map(self._skip, type.inner)))
        elif type.kind == "array":
            layout = wire.ARRAY, self._skip(type.inner[0]), 0
        elif type.kind == "map":
            entry = self._linked([self._skip(AvroType("string")), self._skip(type.inner[0])])
            layout = wire.ARRAY, self._add(wire.RECORD, *entry), 0
        else:
            layout = _leaf_layout(type)
        self._nodes[node] = layout[0], False, layout[1], layout[2]
        return node

    def column(self, writer: AvroType, reader: AvroType | None, path: str, within: tuple[str, ...]) -> _Column:
        """`path` is the dotted name of the value with a dot after it, and `within` names the records around it."""
        if writer.kind == "union":
            return self._union(writer, reader, path, within)
        reader = None if reader is None else reader.reader_of(writer)
        # Arrow has no recursive types, so a record within itself stays encoded.
        if writer.kind == "record" and writer.attributes["name"] in within:
            node = self._add(wire.ENCODED, self._skip(writer))
            return _Column(node, lambda buffers, count: binary_from(*buffers[node]))
        if writer.kind == "record":
            reader = reader or writer
            return self._record(writer, reader, path, (*within, writer.attributes["name"], reader.attributes["name"]))
        if writer.kind in ("array", "map"):
            return self._collection(writer, None if reader is None else reader.inner[0], path, within)
        return self._leaf(writer, reader or writer)

    def _record(self, writer: AvroType, reader: AvroType, path: str, within: tuple[str, ...]) -> _Column:
        written, read_names = {each.name: each for each in writer.fields}, {each.name for each in reader.fields}
        nodes, builds = dict[str, int](), dict[str, Build]()

        def is_named(name: str) -> bool:
            return any(f"{each}.".startswith(f"{path}{name}.") for each in self._wanted)

        def add(field: AvroField, source: AvroField | None) -> None:
            names = [field.name, *(each for each in field.aliases if each not in read_names and is_named(each))]
            if not (path or self._everything or any(map(is_named, names))):
                build: Build = _no_values
            elif source is None:
                build = self._default(field, f"{path}{field.name}.", within)
            else:
                nodes[source.name], build = self.column(source.type, field.type, f"{path}{field.name}.", within)
            builds.update(dict.fromkeys(names, build))

        for field in reader.fields:
            names = [field.name, *(each for each in field.aliases if each not in read_names)]
            add(field, next((written.pop(name) for name in names if name in written), None))
        for field in written.values():
            add(field, field)
        children = [nodes[each.name] if each.name in nodes else self._skip(each.type) for each in writer.fields]

        def build(buffers: Buffers, count: int) -> Array:
            if not builds:
                return nulls_of(count)
            return pa.StructArray.from_arrays([each(buffers, count) for each in builds.values()], list(builds))

        return _Column(self._add(wire.RECORD, *self._linked_fields(children)), build)

    def _default(self, field: AvroField, path: str, within: tuple[str, ...]) -> Build:
        """Return a builder that repeats the field's default, or a null of its type if it has no valid one."""
        program = _Program(self._wanted, True)
        column = program.column(field.type, field.type, path, within)
        try:
            value = program.values(column, large_binary(encoded_default(field.type, field.default)))
        except ValueError:
            type = program.values(column, large_binary()).type
            return lambda buffers, count: nulls_of(count, type)
        return lambda buffers, count: value.take(int64_array(np.zeros(count, np.int64)))

    def _collection(self, writer: AvroType, reader: AvroType | None, path: str, within: tuple[str, ...]) -> _Column:
        items = self.column(writer.inner[0], reader, f"{path}.", within)
        keys = self._leaf(AvroType("string"), AvroType("string")) if writer.kind == "map" else None
        entry = items.node if keys is None else self._add(wire.RECORD, *self._linked([keys.node, items.node]))
        node = self._add(wire.ARRAY, entry)

        def build(buffers: Buffers, count: int) -> Array:
            offsets = offsets_from(buffers[node][1])
            total = offsets[-1].as_py()
            if keys is None:
                return pa.ListArray.from_arrays(offsets, items.build(buffers, total))
            return pa.MapArray.from_arrays(offsets, keys.build(buffers, total), items.build(buffers, total))

        return _Column(node, build)

    def _union(self, writer: AvroType, reader: AvroType | None, path: str, within: tuple[str, ...]) -> _Column:
        columns = [self.column(each, reader, path, within) for each in writer.inner]
        node = self._add(wire.UNION, *self._linked([each.node for each in columns]))

        def build(buffers: Buffers, count: int) -> Array:
            taken, branches = view_of(buffers[node][1], np.int32), []
            for number, (type, column) in enumerate(zip(writer.inner, columns, strict=True)):
                if type.kind != "null":
                    is_taken = taken == number
                    branches.append((type.name, is_taken, column.build(buffers, int(np.count_nonzero(is_taken)))))
            return _united(branches, count)

        return _Column(node, build)

    def _leaf(self, writer: AvroType, reader: AvroType) -> _Column:
        # A logical type that only the reader has says what the writer's numbers or bytes meant.
        meaning = writer if "logicalType" in writer.attributes else reader
        logical, kind = meaning.attributes.get("logicalType"), writer.kind
        if (decimal := _decimal_type(meaning)) is not None and kind == meaning.kind:
            node = self._add(wire.DECIMAL, writer.attributes["size"] if kind == "fixed" else -1, decimal.byte_width)
            return _Column(node, lambda buffers, count: _checked(_fixed_width(decimal, buffers[node], count)))
        node = self._add(*_leaf_layout(writer))
        temporal = _TEMPORAL.get((meaning.kind, logical)) if isinstance(logical, str) else None
        if kind == "enum":
            known, fallback = reader.attributes["symbols"], reader.attributes.get("default")
            symbols = text_array(
                *(each if each in known else fallback or each for each in writer.attributes["symbols"])
            )

        def build(buffers: Buffers, count: int) -> Array:
            own = buffers[node]
            if kind == "null":
                return nulls_of(count)
            if kind == "boolean":
                return pa.Array.from_buffers(pa.bool_(), count, [None, bitmap_of(view_of(own[0], np.uint8))])
            if kind == "enum":
                return symbols.take(words_array(INT64, own[0]))
            if kind in ("bytes", "string"):
                return binary_from(*own).cast(pa.string() if reader.kind == "string" else pa.binary())
            if kind == "fixed":
                values = _fixed_width(pa.binary(writer.attributes["size"]), own, count)
                is_uuid = logical == "uuid" and writer.attributes["size"] == 16
                return pa.ExtensionArray.from_storage(pa.uuid(), values) if is_uuid else values
            numbers = _fixed_width(INT64 if kind in ("int", "long") else _NUMBERS[kind], own, count)
            if temporal is not None:
                return _checked(numbers.cast(_NUMBERS[meaning.kind]).view(temporal))
            return numbers.cast(_NUMBERS[reader.kind], safe=False)

        return _Column(node, build)


def _leaf_layout(type: AvroType) -> tuple[int, int, int]:
    """Return the kind, `first` and `second` of the node for a type that has no other inside it."""
    match type.kind:
        case "null":
            return wire.RECORD, 0, 0
        case "boolean":
            return wire.BOOLEAN, 1, 0
        case "int":
            return wire.INTEGER, -(2**31), 2**31 - 1
        case "long":
            return wire.INTEGER, -(2**63), 2**63 - 1
        case "enum":
            return wire.INTEGER, 0, len(type.attributes["symbols"]) - 1
        case "float" | "double":
            return wire.FIXED, _NUMBERS[type.kind].byte_width, 0
        case "fixed":
            return wire.FIXED, type.attributes["size"], 0
    return wire.BYTES, 0, 0


def _decimal_type(type: AvroType) -> pa.DataType | None:
    """Return None for a type that is no decimal that Arrow can hold. Avro says to ignore an invalid logical type."""
    precision, scale = type.attributes.get("precision"), type.attributes.get("scale", 0)
    if type.attributes.get("logicalType") != "decimal" or type.kind not in ("bytes", "fixed"):
        return None
    is_valid = isinstance(precision, int) and isinstance(scale, int) and 0 <= scale <= precision <= 76
    return decimal_type(precision, scale) if is_valid and precision else None


def _fixed_width(type: pa.DataType, buffers: Sequence[pa.Buffer], count: int) -> Array:
    return pa.Array.from_buffers(type, count, [None, buffers[0]])


def _checked(array: Array) -> Array:
    """Raise ValueError for a decimal with too many digits, or a time outside the day."""
    array.validate(full=True)
    return array


def _united(branches: Sequence[tuple[str, Any, Array]], count: int) -> Array:
    """Join a union's branches, each with its name and a mask of its rows, in a type that holds them all.

    If there is no such type, the result is a struct with a field for each branch.
    """

    def wider(first: pa.DataType | None, second: pa.DataType) -> pa.DataType | None:
        return None if first is None else widen(first, second, to_text=True)

    if not branches:
        return nulls_of(count)
    types: list[Any] = [values.type for *_, values in branches]
    type = reduce(wider, types)
    if type is None:
        fields = [_united([branch], count) for branch in branches]
        is_null = ~np.logical_or.reduce([is_taken for _, is_taken, _ in branches])
        return pa.StructArray.from_arrays(fields, [name for name, *_ in branches], mask=pa.array(is_null))
    places, start = np.full(count, -1), 0
    for _, is_taken, values in branches:
        places[is_taken] = np.arange(start, start := start + len(values))
    joined = pa.concat_arrays([laid_out(cast_column(values, type), type) for *_, values in branches])
    return joined.take(indices_of(places, places >= 0))
