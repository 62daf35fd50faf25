"""Finds the rows of a batch among those of an earlier one."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import take_rows
from engine._arrow.types import mapped_types
from engine._plan.values import Values

_MIX = np.uint64(0x9E3779B97F4A7C15)


def _scramble_bits(prints: NDArray[np.uint64]) -> NDArray[np.uint64]:
    prints = prints * _MIX
    return prints ^ (prints >> np.uint64(29))


def _fingerprints(array: Any) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each value. Equal values hash alike, and different values may collide."""
    type = array.type
    if pa.types.is_struct(type):
        return _row_fingerprints(array.flatten(), len(array))
    if pa.types.is_large_list(type) or pa.types.is_list(type):
        totals = np.append(np.uint64(0), np.cumsum(_scramble_bits(_fingerprints(array.values)), dtype=np.uint64))
        return np.diff(totals[np.asarray(array.offsets, np.int64)])
    if pa.types.is_fixed_size_list(type) and not array.null_count:
        return _scramble_bits(_fingerprints(array.flatten())).reshape(len(array), -1).sum(axis=1, dtype=np.uint64)  # type: ignore[no-any-return]
    if (values := Values(type)).word and type.bit_width == 64 and not array.null_count:
        return numbers_of(array, np.uint64)
    return _core.key_hashes((values.adapt(array),), len(array)) if values.supported else np.zeros(len(array), np.uint64)


def _row_fingerprints(columns: list[Any], count: int) -> NDArray[np.uint64]:
    prints = np.zeros(count, np.uint64)
    for column in columns:
        prints = _scramble_bits(prints + _fingerprints(column))
    return prints


def _as_bits(type: pa.DataType) -> pa.DataType:
    """Map a float type to raw bytes, so that NaN equals itself and 0 differs from -0."""
    return pa.binary(type.byte_width) if pa.types.is_floating(type) else type


def places_in(earlier: pa.RecordBatch, rows: pa.RecordBatch) -> Int64s:
    """Return for each row the position of a bitwise equal row in `earlier`, or -1. A collision makes all -1."""
    known, wanted = (pa.array(_row_fingerprints(each.columns, each.num_rows)) for each in (earlier, rows))
    places = numbers_of(pc.index_in(wanted, known).cast(pa.int64()).fill_null(-1), np.int64)
    found = np.flatnonzero(places >= 0)
    pairs = take_rows(earlier, int64_array(places[found])), take_rows(rows, int64_array(found))
    for one, other in zip(*(each.columns for each in pairs), strict=True):
        bits = mapped_types(one.type, _as_bits)
        if not (one.equals(other) if bits == one.type else one.view(bits).equals(other.view(bits))):
            return np.full(rows.num_rows, -1)
    return places
