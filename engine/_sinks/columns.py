"""Fits the columns of results to the tables of other systems, which have fewer types than Arrow."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from engine._arrow.layouts import laid_out
from engine._arrow.types import Array, inner_fields, is_bytes, is_list, is_text, timestamp_type
from engine._errors import JobError
from engine._sources.schemas import widen
from engine._write.parts import converted
from engine._write.sink import BuiltInSink

_HOLDERS: dict[pa.DataType, pa.DataType] = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}
_IN_MICROS = (
    "It keeps microseconds. Read the column as those, as in Files(..., column_types={'ts': 'timestamp[us]'}), "
    "or compute a coarser one in columns."
)


class Unstorable(Exception):
    """A sink has no type that holds a column's values. The argument is the cure."""


class Change(NamedTuple):
    """A column that a table lacks, or has with a type that cannot hold the new rows."""

    name: str
    stored: pa.DataType | None
    wanted: pa.DataType

    @property
    def widened(self) -> pa.DataType | None:
        """The type that holds both the stored values and the new ones, if there is one."""
        return self.wanted if self.stored is None else widen(self.stored, self.wanted, to_text=True)


def common_type(type: Any, of_leaf: Callable[[pa.DataType], pa.DataType] = lambda leaf: leaf) -> pa.DataType:
    """Return the type that databases use for these values: signed, in microseconds and UTC, and nullable throughout.

    `of_leaf` takes each such type that is not nested, and replaces it or raises `Unstorable`.
    """
    if isinstance(type, pa.BaseExtensionType) and type != pa.uuid():
        return common_type(type.storage_type, of_leaf)
    if pa.types.is_struct(type) and type.num_fields:
        return pa.struct([(field.name, common_type(field.type, of_leaf)) for field in type])
    if pa.types.is_map(type):
        return pa.map_(common_type(type.key_type, of_leaf), common_type(type.item_type, of_leaf))  # type: ignore[no-any-return, unused-ignore]
    if is_list(type):
        return pa.list_(common_type(type.value_type, of_leaf))
    if pa.types.is_nested(type) or pa.types.is_interval(type):
        raise Unstorable("Leave it out, or convert it.")
    return of_leaf(_common_leaf(type))


def _common_leaf(type: Any) -> pa.DataType:
    if getattr(type, "unit", None) == "ns":
        raise Unstorable(_IN_MICROS)
    if pa.types.is_timestamp(type):
        return timestamp_type("us", type.tz and "UTC")
    if pa.types.is_time(type):
        return pa.time64("us")
    if pa.types.is_duration(type):
        return pa.duration("us")
    if pa.types.is_decimal(type):
        scale = max(type.scale, 0)
        if (digits := max(type.precision - type.scale, 0) + scale) > 76:
            raise Unstorable("Convert it with float() or str().")
        return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    if is_bytes(type) or pa.types.is_fixed_size_binary(type):
        return pa.binary()
    return pa.string() if is_text(type) else _HOLDERS.get(type, type)


def lake_leaf(type: pa.DataType) -> pa.DataType:
    """Refuse the types that neither Delta nor Iceberg has."""
    if pa.types.is_duration(type):
        raise Unstorable("Convert it to a number with seconds().")
    if pa.types.is_decimal256(type):
        raise Unstorable("It keeps 38 digits. Convert the column with float() or str().")
    return type


def storable_schema(sink: BuiltInSink, schema: pa.Schema, of_type: Callable[[pa.DataType], pa.DataType]) -> pa.Schema:
    """Return the schema in which a sink stores such rows. Raise JobError that names a column which it cannot hold."""
    fields = []
    for field in schema:
        is_coarse = field.name in sink.layout.whole_micros and pa.types.is_timestamp(field.type)
        try:
            fields.append((field.name, of_type(timestamp_type("us", field.type.tz) if is_coarse else field.type)))
        except Unstorable as cure:
            raise JobError(
                f"The column {field.name!r} has the type {field.type}, which {sink!r} cannot hold. {cure}"
            ) from None
    return pa.schema(fields)


def holds(stored: Any, wanted: Any) -> bool:
    """Whether a column of the type `stored` takes values of the type `wanted` as they are."""
    if stored == wanted or pa.types.is_null(wanted):
        return True
    if pa.types.is_struct(stored) and pa.types.is_struct(wanted):
        known = {field.name: field.type for field in stored}
        return all(field.name in known and holds(known[field.name], field.type) for field in wanted)
    if pa.types.is_nested(stored) or pa.types.is_nested(wanted):
        inner = zip(inner_fields(stored), inner_fields(wanted), strict=False)
        return stored.id == wanted.id and all(holds(own.type, new.type) for own, new in inner)
    if pa.types.is_decimal(wanted) and not pa.types.is_decimal(stored):
        return False
    return bool(widen(stored, wanted) == stored)


def changes_for(sink: BuiltInSink, stored: pa.Schema, wanted: pa.Schema) -> list[Change]:
    """List what a table needs in order to take such rows. A run that is new to the table may change nothing."""
    known = dict(zip(stored.names, stored.types, strict=True))
    changes = [
        Change(field.name, known.get(field.name), field.type)
        for field in wanted
        if field.name not in known or not holds(known[field.name], field.type)
    ]
    differences = [
        f"it lacks {name!r}" if own is None else f"its {name!r} is {own} and not {new}" for name, own, new in changes
    ]
    differences += (f"it also has {name!r}" for name in stored.names if name not in wanted.names)
    if differences and sink.layout.is_new:
        raise JobError(
            f"The table of {sink!r} has other columns than these rows: {'; '.join(differences[:10])}. "
            "Change the table, or name one that does not exist yet."
        )
    return changes


def cannot_follow(sink: BuiltInSink, change: Change) -> JobError:
    return JobError(
        f"The column {change.name!r} is now {change.wanted}, and {sink!r} cannot widen its {change.stored} to that. "
        "Nothing is lost: give the table's column the new type, and call again. "
        "column_types declares a log's types from the start."
    )


def stored_column(column: Array, wanted: pa.DataType, stored: pa.DataType) -> Array:
    """Convert a column to its type from `storable_schema`, and then to the table's own. No value changes."""
    return converted(laid_out(column, wanted), stored)


def stored_batches(rows: pa.Table, wanted: pa.Schema, stored: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Convert the rows to a table's schema, a batch at a time. The columns that they lack are null."""
    types = dict(zip(wanted.names, wanted.types, strict=True))
    for batch in rows.to_batches():
        columns = [
            stored_column(batch[field.name], types[field.name], field.type)
            if field.name in types
            else pa.nulls(len(batch), field.type)
            for field in stored
        ]
        yield pa.RecordBatch.from_arrays(columns, schema=stored)
