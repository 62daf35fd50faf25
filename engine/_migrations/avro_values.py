"""Keeps the types that a run on an Avro topic got in format 2, which took them from Python's values."""

import uuid
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from engine._arrow.types import Array


def as_in_format_2(decode: Callable[[Array], pa.RecordBatch], schema: pa.Schema, payloads: Array) -> pa.RecordBatch:
    """Decode, and convert to `schema` the columns in which a map was then a struct, or a UUID's text its bytes."""
    batch = decode(payloads)
    for at, field in enumerate(batch.schema):
        if field.name in schema.names and _differs(field.type, earlier := schema.field(field.name).type):
            values = [_converted(each, earlier) for each in batch.column(at).to_pylist()]
            batch = batch.set_column(at, field.name, pa.array(values, earlier))
    return batch


def _differs(now: Any, earlier: Any) -> bool:
    if pa.types.is_struct(now) and pa.types.is_struct(earlier):
        return any(_differs(each.type, earlier[each.name].type) for each in now if each.name in earlier.names)
    if pa.types.is_list(now) and pa.types.is_list(earlier):
        return _differs(now.value_type, earlier.value_type)
    return (pa.types.is_map(now) and pa.types.is_struct(earlier)) or (now == pa.string() and earlier == pa.uuid())


def _converted(value: Any, type: Any) -> Any:
    if value is not None and pa.types.is_struct(type):
        fields = dict(value)
        return {each.name: _converted(fields.get(each.name), each.type) for each in type}
    if value is not None and pa.types.is_list(type):
        return [_converted(each, type.value_type) for each in value]
    return uuid.UUID(value).bytes if isinstance(value, str) and type == pa.uuid() else value
