"""Selects, concatenates and measures rows in any Arrow layout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true, nulls_of, view_of
from engine._arrow.layouts import laid_out, plain_type, takeable_type
from engine._arrow.types import Array, is_bytes, is_text, narrowed

_SAMPLES, _SAMPLE_ROWS, _LONG_BATCH = 4, 64, 1 << 14
_PLAIN_IDS = {each.id for each in (pa.int64(), pa.int32(), pa.float64(), pa.bool_(), pa.string(), pa.timestamp("s"))}
"""Most columns have one of these types, which need no conversion to be plain."""
_WIDTHS = {each.id: each.byte_width for each in (pa.int64(), pa.int32(), pa.float64(), pa.timestamp("s"))}


def plain(array: Array) -> Array:
    """Convert the array to its `plain_type`, which all of Arrow's compute functions accept."""
    type = array.type
    return array if type.id in _PLAIN_IDS else laid_out(array, plain_type(type))


def take_rows(batch: pa.RecordBatch, indices: Array) -> pa.RecordBatch:
    """Return the rows at `indices`, also for types that Arrow's `take` does not support."""
    try:
        return batch.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.RecordBatch.from_arrays([take(column, indices) for column in batch.columns], schema=batch.schema)


def whole_column(table: pa.Table, name: str) -> Array:
    chunks: list[Any] = table[name].chunks
    whole: Array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(map(with_large_offsets, chunks))
    return whole


def take_table(table: pa.Table, indices: Array) -> pa.Table:
    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.Table.from_batches(
            [take_rows(join_batches(table.to_batches() or [empty_batch(table.schema)]), indices)]
        )


def take(array: Array, indices: Array, *, checked: bool = True) -> Array:
    """Return the values at `indices`, also for types that Arrow's `take` does not support."""
    try:
        return pc.take(array, indices, boundscheck=checked)
    except pa.ArrowNotImplementedError:
        return laid_out(pc.take(laid_out(array, takeable_type(array.type)), indices), array.type)


def null_unless(array: Array, condition: Array) -> Array:
    """Set the values to null wherever the condition is not true. The common layouts are not copied."""
    type = array.type
    if not (pa.types.is_primitive(type) or is_text(type) or pa.types.is_decimal(type)) or "view" in str(type):
        return take(array, pa.array(np.arange(len(array)), mask=~is_true(condition)))
    if pa.types.is_null(type) or not len(array):
        return array
    shown: Any = condition.cast(pa.bool_())
    if shown.null_count or shown.offset or array.null_count:
        shown = pc.and_(shown.fill_null(False), array.is_valid())
    first, *rest = array.buffers()[1:]
    assert first is not None
    if pa.types.is_boolean(type):
        first = pc.and_(array, shown).buffers()[1] if array.offset else first
    else:
        first = first.slice(array.offset * (4 if type == pa.string() else 8 if is_text(type) else type.byte_width))
    return pa.Array.from_buffers(type, len(array), [shown.buffers()[1], first, *rest])


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables, skipping empty ones, whose schema may date from before the time zone was known."""
    filled = [table for table in tables if table.num_rows] or [tables[-1]]
    if len(filled) == 1:
        return filled[0]
    schema = tables[-1].schema
    if any(table.schema != schema for table in filled):  # Some tables may have needed wider decimals.
        schema = next((table.schema for table in filled if narrowed(table.schema) != table.schema), schema)
    return pa.concat_tables([table if table.schema == schema else table.cast(schema) for table in filled])


def long_batches(table: pa.Table) -> list[pa.RecordBatch]:
    """Return the table's batches, concatenated unless they are so long that a copy would cost more than the calls."""
    batches = table.to_batches()
    if table.num_rows < _LONG_BATCH * len(batches):
        batches = table.combine_chunks().to_batches()
    return [each for each in batches if each.num_rows]


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([nulls_of(0, type) for type in schema.types], schema=schema)


def bytes_of(rows: pa.RecordBatch | pa.Table) -> int:
    """Return `nbytes`, or an estimate if this version of Arrow cannot measure the layout."""
    try:
        return rows.nbytes
    except pa.ArrowException:
        batches = rows.to_batches() if isinstance(rows, pa.Table) else [rows]
        return sum(row_bytes(batch) * batch.num_rows for batch in batches)


def row_bytes(batch: pa.RecordBatch) -> int:
    """Estimate the mean size of a row in bytes, with dictionaries decoded."""
    return math.ceil(sum(map(_value_bytes, batch.columns)))


def _value_bytes(array: Array) -> float:
    if (width := _WIDTHS.get(array.type.id)) is not None:
        return width + bool(array.null_count) / 8 if len(array) else 0
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary
    if not len(array):
        return 0
    if isinstance(array, pa.StructArray):
        return sum(map(_value_bytes, array.flatten()))
    if array.type.num_fields and plain_type(array.type) != array.type:
        # Arrow would count buffers shared with other rows, not the decoded values, so measure decoded samples.
        starts = range(0, len(array), max(len(array) // _SAMPLES, _SAMPLE_ROWS))
        samples = [plain(array.slice(start, _SAMPLE_ROWS)) for start in starts]
        return sum(_value_bytes(each) * len(each) for each in samples) / sum(map(len, samples))
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        # A slice keeps all its parent's character data, so sample the lengths in its views instead.
        lengths = view_of(array.buffers()[1], np.uint8)[16 * array.offset :][: 16 * len(array)].view(np.int32)[::4]
        sample = lengths[:: len(array) // 256 + 1].clip(0, array.get_total_buffer_size())
        return 16 + float(sample.mean())
    try:
        return array.nbytes / len(array)
    except pa.ArrowException:  # Not every version of Arrow can measure every nested type.
        return array.get_total_buffer_size() / len(array)


def with_large_offsets(array: Array) -> Array:
    """Convert the array to its plain type, with 64-bit offsets if it holds text or bytes."""
    array = plain(array)
    if is_text(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if is_bytes(array.type) else array


def join_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate batches into a copy that keeps no buffer space beyond its own rows."""
    schema = batches[0].schema
    types = {at: takeable_type(type) for at, type in enumerate(schema.types) if type.id not in _PLAIN_IDS}
    if all(type == schema.field(at).type for at, type in types.items()):
        return pa.concat_batches(batches)  # type: ignore[attr-defined, no-any-return]
    # Concatenated views would keep every buffer of every batch alive, so convert them first.
    columns = [
        laid_out(pa.concat_arrays([laid_out(each.column(at), types.get(at, type)) for each in batches]), type)
        for at, type in enumerate(schema.types)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def one_batch(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate batches like `join_batches`, but return a single batch without copying it."""
    return batches[0] if len(batches) == 1 else join_batches(batches)
