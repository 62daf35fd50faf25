"""Converts a few pushed rows to one batch quickly, where the types that a stream has had leave nothing to work out.

The result holds the same values as that of `as_batches`, which takes whatever is declined here.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from engine._sources.contract import BATCH_ROWS, Needs
from engine._sources.memory import is_instance

_MOST_ROWS, _FEW_ROWS = 1 << 10, 1 << 5
"""Past these many rows, and past these many of a dict of lists, the usual conversion is as fast."""
_MOST_FRAME_COLUMNS = 32
_MICROSECONDS = {"s": 10**6, "ms": 10**3, "us": 1, "ns": 1}
_FLAT_TYPES = ("String", "Boolean", "Binary", "Categorical", "Enum")


def _python_types(type: pa.DataType) -> set[type] | None:
    """Return the classes whose values Arrow converts to this type exactly or else refuses, or None for other types."""
    kinds: dict[bool, set[Any]] = {
        pa.types.is_integer(type): {int},
        pa.types.is_float64(type): {float, int},
        pa.types.is_boolean(type): {bool},
        pa.types.is_string(type) or pa.types.is_large_string(type): {str},
        pa.types.is_timestamp(type): {datetime},
    }
    return {*kinds[True], None.__class__} if True in kinds else None


class KnownTypes:
    def __init__(self, schema: pa.Schema, needs: Needs) -> None:
        """`schema` has the types of the rows so far, for which `needs` has been resolved."""
        fields = [field for field in schema if field.name in needs.columns]
        self._kinds = [_python_types(field.type) or set() for field in fields]
        self._times = [
            (position, field.type.tz is None, _MICROSECONDS[field.type.unit])
            for position, field in enumerate(fields)
            if pa.types.is_timestamp(field.type)
        ]
        has_all = not needs.everything and 0 < len(fields) == len(needs.columns)
        self._takes_python = has_all and all(self._kinds)
        self._names = [field.name for field in fields]
        self._row_type = pa.struct([(field.name, field.type) for field in fields])
        self._frame_class: type | None = None
        self._flat_frame: list[Any] | None = None
        """The classes of the types of the last Polars frame whose columns were all flat."""

    def batch_of(self, data: Any) -> pa.RecordBatch | None:
        """Return the rows as one batch that is not empty, or None to decline."""
        kind = type(data)
        try:
            if kind is list:
                return self._of_rows(data) if self._takes_python and 0 < len(data) <= _MOST_ROWS else None
            if kind is dict:
                return self._of_columns(data) if self._takes_python else None
            if kind is pa.Table:
                return _only_batch(data)
            if kind is self._frame_class or is_instance(data, "polars", "DataFrame"):
                self._frame_class = kind
                return self._of_frame(data)
            return None
        except (pa.ArrowException, ValueError, TypeError, OverflowError, OSError, MemoryError):
            return None

    def _of_rows(self, rows: list[Any]) -> pa.RecordBatch | None:
        if set(map(type, rows)) != {dict}:
            return None
        return self._of_lists([[row.get(name) for row in rows] for name in self._names])

    def _of_columns(self, columns: dict[Any, Any]) -> pa.RecordBatch | None:
        lists: list[Any] = [columns.get(name) for name in self._names]
        if set(map(type, columns.values())) != {list} or None in lists or not 0 < len(lists[0]) <= _FEW_ROWS:
            return None
        return self._of_lists(lists)

    def _of_lists(self, lists: list[list[Any]]) -> pa.RecordBatch | None:
        for values, kinds in zip(lists, self._kinds, strict=True):
            if not kinds.issuperset(map(type, values)):
                return None
        for position, is_naive, unit in self._times:
            if not _are_exact(lists[position], is_naive, unit):
                return None
        # Arrow is given tuples. In dicts it would look for the names as bytes, once it has met one key of bytes.
        rows = list(zip(*lists, strict=True))
        return pa.RecordBatch.from_struct_array(pa.array(rows, self._row_type))  # type: ignore[arg-type]

    def _of_frame(self, frame: Any) -> pa.RecordBatch | None:
        """Export a small frame whole, since selecting its columns would cost more."""
        rows, width = frame.shape
        if not 0 < rows <= _MOST_ROWS or width > _MOST_FRAME_COLUMNS:
            return None
        if (kinds := list(map(type, types := frame.dtypes))) != self._flat_frame:
            if not all(each.is_numeric() or each.is_temporal() or type(each).__name__ in _FLAT_TYPES for each in types):
                return None
            self._flat_frame = kinds
        batch = pa.RecordBatchReader.from_stream(frame).read_next_batch()
        return batch if batch.num_rows == rows else None


def _are_exact(times: Sequence[datetime | None], is_naive: bool, unit: int) -> bool:
    """Whether the times fit a column whose unit has so many microseconds. Arrow would round them, or drop zones."""
    for time in times:
        if time is not None and (time.microsecond % unit or (time.utcoffset() is None) != is_naive):
            return False
    return True


def _only_batch(table: pa.Table) -> pa.RecordBatch | None:
    batches = table.to_batches()
    return batches[0] if len(batches) == 1 and 0 < batches[0].num_rows <= BATCH_ROWS else None
