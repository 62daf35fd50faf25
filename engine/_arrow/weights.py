"""Measures each row by itself, for cases in which a mean would hide a long value that is repeated."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, numbers_of, validity
from engine._arrow.rows import plain
from engine._arrow.types import INT64, Array, is_bytes, is_text


def varying_bytes(array: Array) -> Int64s | None:
    """Return about the bytes of each value once it is decoded, or None if the type gives all values one size."""
    if pa.types.is_primitive(array.type):
        return None
    if isinstance(array, pa.DictionaryArray):
        sizes = varying_bytes(array.dictionary) if len(array.dictionary) else None
        return None if sizes is None else sizes[_filled(array.indices)]
    values: Any = plain(array.storage if isinstance(array, pa.ExtensionArray) else array)
    if is_text(values.type) or is_bytes(values.type):
        return _filled(pc.call_function("binary_length", [values]))
    if isinstance(values, pa.StructArray):
        fields = [sizes for sizes in map(varying_bytes, values.flatten()) if sizes is not None]
        return np.sum(fields, axis=0) if fields else None
    if not isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) or not len(values):
        return None
    if isinstance(values, pa.FixedSizeListArray):
        offsets = (values.offset + np.arange(len(values) + 1)) * values.type.list_size
    else:
        offsets = _filled(values.offsets)
    items = varying_bytes(values.values[offsets[0] : offsets[-1]])
    own = 0 if items is None else np.diff(np.append(0, np.cumsum(items))[offsets - offsets[0]])
    return np.asarray(8 * np.diff(offsets) + own, np.int64)


def _filled(numbers: Any) -> Int64s:
    """Arrow's own `fill_null` and `to_numpy` would import pandas."""
    words = numbers_of(numbers.cast(INT64), np.int64)
    return np.where(validity(numbers), words, 0) if numbers.null_count else words
