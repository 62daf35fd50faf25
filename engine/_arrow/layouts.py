"""Converts between Arrow's layouts of the same values, at every depth of a nested column.

Dictionaries, run-end encoding and views do not suit rows that are buffered or stored. Arrow has few kernels for them,
merging two dictionaries can overflow the index type, and a slice of a view keeps all its parent's buffers.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, int64_array, nulls_of, validity, view_of
from engine._arrow.types import Array, inner_fields, is_list_view, mapped_types

_OF_VIEWS: dict[int, pa.DataType] = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def plain_type(type: pa.DataType) -> pa.DataType:
    """Return the type that holds the same values without dictionaries, run-end encoding or views at any depth."""
    return mapped_types(type, _plain_outer_type)


def _plain_outer_type(type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(type) or pa.types.is_run_end_encoded(type):
        return _plain_outer_type(type.value_type)
    if is_list_view(type):
        return pa.large_list(type.field(0))
    if isinstance(type, pa.BaseExtensionType) and plain_type(type.storage_type) != type.storage_type:
        return _plain_outer_type(type.storage_type)  # An extension type's storage type cannot be replaced.
    return _OF_VIEWS.get(type.id, type)


def takeable_type(type: pa.DataType) -> pa.DataType:
    """Return `plain_type`, but keep dictionaries, since Arrow can `take` from those by their indices alone."""
    return mapped_types(type, lambda each: each if pa.types.is_dictionary(each) else _plain_outer_type(each))


def roomy_type(type: pa.DataType) -> pa.DataType:
    """Widen every dictionary's indices to at least 32 bits, so that the categories of later batches fit."""

    def roomy(each: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(each) and each.index_type.bit_width < 32:
            return pa.dictionary(pa.int32(), each.value_type, each.ordered)
        return each

    return mapped_types(type, roomy)


def laid_out(array: Any, type: Any) -> Array:
    """Convert the array to `type`, which must have the same nesting. Leaves of a different type are cast.

    The cost is proportional to the array's own rows, even if it is a slice of a long array.
    """
    own = array.type
    if own == type:
        return array  # type: ignore[no-any-return]
    if pa.types.is_null(own) or not len(array):
        return nulls_of(len(array), type)
    if isinstance(own, pa.BaseExtensionType):
        return laid_out(array.storage, type)
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, laid_out(array, type.storage_type))
    if pa.types.is_dictionary(type):
        return _encoded(array, type)
    if pa.types.is_run_end_encoded(type):
        ends = int64_array(np.arange(1, len(array) + 1)).cast(type.run_end_type)
        return pa.RunEndEncodedArray.from_arrays(ends, laid_out(array, type.value_type), type)  # type: ignore[call-overload, no-any-return]
    if pa.types.is_dictionary(own):
        return _looked_up(array.dictionary, array.indices, type)
    if pa.types.is_run_end_encoded(own):
        rows = np.arange(array.offset, array.offset + len(array))
        return _looked_up(array.values, int64_array(np.searchsorted(array.run_ends.to_numpy(), rows, "right")), type)
    if not (inner_fields(own) and inner_fields(type)):
        return array.cast(type)  # type: ignore[no-any-return]
    if pa.types.is_union(own):
        return _union(array, type)
    bitmap = bitmap_of(validity(array)) if array.null_count else None
    if pa.types.is_struct(own):
        children = [laid_out(array.field(index), field.type) for index, field in enumerate(type)]
        return pa.Array.from_buffers(type, len(array), [bitmap], children=children)
    offsets, items = _items(array)
    buffers = [bitmap, *_list_buffers(offsets, type)]
    return pa.Array.from_buffers(type, len(array), buffers, children=[laid_out(items, type.field(0).type)])


def _looked_up(values: Array, indices: Array, type: pa.DataType) -> Array:
    return laid_out(laid_out(values, takeable_type(type)).take(indices), type)


def _encoded(array: Any, type: Any) -> Array:
    if not pa.types.is_dictionary(array.type):
        array = laid_out(array, plain_type(array.type))
        try:
            array = array.dictionary_encode()
        except pa.ArrowNotImplementedError:  # Arrow cannot hash nested values, so each gets an entry of its own.
            rows: Any = pa.array(np.arange(len(array)), mask=~validity(array))
            array = pa.DictionaryArray.from_arrays(rows, array)
    indices, dictionary = array.indices.cast(type.index_type), laid_out(array.dictionary, type.value_type)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=type.ordered, safe=False)


def _items(lists: Any) -> tuple[Int64s, Array]:
    """Return zero-based offsets and, in order, only the items that these lists or maps refer to."""
    if pa.types.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        return np.arange(len(lists) + 1) * size, lists.values.slice(lists.offset * size, len(lists) * size)
    starts = lists.offsets.to_numpy().astype(np.int64)
    if not is_list_view(lists.type):
        return starts - starts[0], lists.values[starts[0] : starts[-1]]
    sizes = np.where(validity(lists), lists.sizes.to_numpy(), 0)
    offsets = np.append(0, np.cumsum(sizes, dtype=np.int64))
    positions = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
    first, stop = (int(positions.min()), int(positions.max()) + 1) if len(positions) else (0, 0)
    items = laid_out(lists.values[first:stop], takeable_type(lists.type.value_type))
    return offsets, pc.take(items, int64_array(positions - first))


def _list_buffers(offsets: Int64s, type: pa.DataType) -> list[pa.Buffer]:
    if pa.types.is_fixed_size_list(type):
        if (np.diff(offsets) != type.list_size).any():
            raise pa.ArrowInvalid(f"not every list has {type.list_size} items")
        return []
    width = np.int64 if pa.types.is_large_list(type) or pa.types.is_large_list_view(type) else np.int32
    if offsets[-1] > np.iinfo(width).max:
        raise pa.ArrowInvalid(f"the lists have too many items for {type}")
    parts = (offsets[:-1], np.diff(offsets)) if is_list_view(type) else (offsets,)
    return [buffer_of(part.astype(width)) for part in parts]


def _union(array: Any, type: Any) -> Array:
    rows, buffers = slice(array.offset, array.offset + len(array)), array.buffers()
    own = [None, buffer_of(view_of(buffers[1], np.int8)[rows])]
    if type.mode == "dense":
        own.append(buffer_of(view_of(buffers[2], np.int32)[rows]))
    children = [laid_out(array.field(index), field.type) for index, field in enumerate(type)]
    return pa.Array.from_buffers(type, len(array), own, children=children)
