"""Takes and joins rows, in every layout that Arrow has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true, nulls_of, view_of
from engine._arrow.layouts import laid_out, plain_type, takeable_type
from engine._arrow.types import Array, is_bytes, is_text, narrowed

_SAMPLES, _SAMPLE_ROWS = 4, 64
_PLAIN_IDS = {each.id for each in (pa.int64(), pa.int32(), pa.float64(), pa.bool_(), pa.string(), pa.timestamp("s"))}
"""Most columns have one of these types, and are known to be plain at once."""


def plain(array: Array) -> Array:
    """The same values in a layout that Arrow's compute functions all take: see `plain_type`."""
    type = array.type
    return array if type.id in _PLAIN_IDS else laid_out(array, plain_type(type))


def take_rows(batch: pa.RecordBatch, indices: Array) -> pa.RecordBatch:
    """The rows at `indices`, with the batch's schema."""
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
    """`array.take`, also for the types that Arrow has no kernel for."""
    try:
        return pc.take(array, indices, boundscheck=checked)
    except pa.ArrowNotImplementedError:
        return laid_out(pc.take(laid_out(array, takeable_type(array.type)), indices), array.type)


def null_unless(array: Array, condition: Array) -> Array:
    """The values where the condition is true. Those of the commonest layouts are not copied."""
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
    """With no copy. Empty tables from before the times showed their zone may have another schema."""
    filled = [table for table in tables if table.num_rows] or [tables[-1]]
    if len(filled) == 1:
        return filled[0]
    schema = tables[-1].schema
    if any(table.schema != schema for table in filled):  # Some may have needed wider decimals.
        schema = next((table.schema for table in filled if narrowed(table.schema) != table.schema), schema)
    return pa.concat_tables([table if table.schema == schema else table.cast(schema) for table in filled])


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([nulls_of(0, type) for type in schema.types], schema=schema)


def bytes_of(rows: pa.RecordBatch | pa.Table) -> int:
    """As `nbytes`, which not every version of Arrow has for views."""
    try:
        return rows.nbytes
    except pa.ArrowException:
        batches = rows.to_batches() if isinstance(rows, pa.Table) else [rows]
        return sum(row_bytes(batch) * batch.num_rows for batch in batches)


def row_bytes(batch: pa.RecordBatch) -> int:
    """About what a row takes on average, once any dictionary has been looked up."""
    return math.ceil(sum(map(_value_bytes, batch.columns)))


def _value_bytes(array: Array) -> float:
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary
    if not len(array):
        return 0
    if isinstance(array, pa.StructArray):
        return sum(map(_value_bytes, array.flatten()))
    if array.type.num_fields and plain_type(array.type) != array.type:
        # Arrow would count the buffers that the items share with other rows, and not what they refer to.
        starts = range(0, len(array), max(len(array) // _SAMPLES, _SAMPLE_ROWS))
        samples = [plain(array.slice(start, _SAMPLE_ROWS)) for start in starts]
        return sum(_value_bytes(each) * len(each) for each in samples) / sum(map(len, samples))
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        # A slice keeps all of its parent's characters, so the lengths in some of its views are asked.
        lengths = view_of(array.buffers()[1], np.uint8)[16 * array.offset :][: 16 * len(array)].view(np.int32)[::4]
        sample = lengths[:: len(array) // 256 + 1].clip(0, array.get_total_buffer_size())
        return 16 + float(sample.mean())
    try:
        return array.nbytes / len(array)
    except pa.ArrowException:  # Not every version of Arrow can measure every nested type.
        return array.get_total_buffer_size() / len(array)


def with_large_offsets(array: Array) -> Array:
    """In one layout, whichever it came in, and one that holds any amount of text."""
    array = plain(array)
    if is_text(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if is_bytes(array.type) else array


def join_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """A copy, which holds no more of any buffer than its rows."""
    schema = batches[0].schema
    types = {at: takeable_type(type) for at, type in enumerate(schema.types) if type.id not in _PLAIN_IDS}
    if all(type == schema.field(at).type for at, type in types.items()):
        return pa.concat_batches(batches)  # type: ignore[attr-defined, no-any-return]
    # Views that Arrow joins keep every buffer of every batch.
    columns = [
        laid_out(pa.concat_arrays([laid_out(each.column(at), types.get(at, type)) for each in batches]), type)
        for at, type in enumerate(schema.types)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def one_batch(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """`join_batches`, with no copy of one that is alone."""
    return batches[0] if len(batches) == 1 else join_batches(batches)
