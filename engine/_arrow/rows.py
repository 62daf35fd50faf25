"""Takes and joins rows, in every layout that Arrow has."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc


def plain(array: pa.Array) -> pa.Array:
    """The same values in a layout that Arrow's compute functions all take: no dictionary, runs or views."""
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return plain(pc.run_end_decode(array))
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_binary_view(array.type):
        return array.cast(pa.large_binary())
    return array


def take_rows(batch: pa.RecordBatch, indices: pa.Array) -> pa.RecordBatch:
    """The rows at `indices`, with the batch's schema."""
    try:
        return batch.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.RecordBatch.from_arrays([take(column, indices) for column in batch.columns], schema=batch.schema)


def take(array: pa.Array, indices: pa.Array) -> pa.Array:
    """`array.take`, also for the types that Arrow has no kernel for."""
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:
        pass
    kind = array.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return plain(array).take(indices).cast(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, take(array.storage, indices))
    if pa.types.is_struct(kind):
        children = [take(array.field(index), indices) for index in range(kind.num_fields)]
        absent = array.is_null().take(indices).fill_null(True)
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=absent)
    # What is left is rare (lists of views, runs), and slices work for every type.
    rows = [pa.nulls(1, kind) if index is None else array.slice(index, 1) for index in indices.to_pylist()]
    return pa.concat_arrays(rows or [array.slice(0, 0)])


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """With no copy. Empty tables from before the times showed their zone may have another schema."""
    filled = [table for table in tables if table.num_rows] or [tables[-1]]
    if len(filled) == 1:
        return filled[0]
    schema = tables[-1].schema
    return pa.concat_tables([table if table.schema == schema else table.cast(schema) for table in filled])
