"""Reads the column statistics of Parquet row groups, so that groups which a filter rules out can be skipped."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from engine._arrow.types import Array, is_bytes, is_text
from engine._spec.sieve import Ranges

_ColumnName = TypeVar("_ColumnName")
_NEXT_FIELD_IS_A_LIST = b"\x19"


class Span(NamedTuple):
    """The statistics of one column in one row group. The defaults mean that nothing is known."""

    low: Any = None
    high: Any = None
    may_have_nulls: bool = True
    may_have_values: bool = True


def spans_of(
    footer: pq.FileMetaData, leaves: Mapping[_ColumnName, tuple[int, pa.DataType]]
) -> dict[_ColumnName, list[Span]]:
    """Return each column's statistics in every row group. `leaves` maps a column to its leaf's index and its type."""
    groups, spans = list(map(footer.row_group, range(footer.num_row_groups))), {}
    has_defined_order = cache(partial(_has_defined_order, footer))
    for name, (leaf, type) in leaves.items():
        spans[name] = [_span_of(group.column(leaf), type) for group in groups]
        as_bytes = "BYTE_ARRAY" in footer.schema.column(leaf).physical_type
        if (as_bytes or pa.types.is_unsigned_integer(type)) and not has_defined_order(pa.types.is_decimal(type)):
            spans[name] = [span._replace(low=None, high=None) for span in spans[name]]
    return spans


def _has_defined_order(footer: pq.FileMetaData, of_decimals: bool) -> bool:
    """Whether the file's bounds of byte arrays and unsigned integers are in the order of their values.

    Parquet's first statistics compared bytes and integers as signed. A footer whose bounds follow each type's own
    order says so in its field `column_orders`. Arrow passes on the old bounds of decimals, and all old bounds of a
    writer that it does not know.
    """
    try:
        writer = footer.created_by or ""
    except UnicodeError:
        return False
    if known := re.match(r"(parquet-mr|parquet-cpp(?:-arrow)?) version ([0-9]{1,9})\.([0-9]{1,9})", writer):
        first_right = (1, 10) if known[1] == "parquet-mr" else (4, 0) if of_decimals else (1, 3)
        if (int(known[2]), int(known[3])) < first_right:
            return False
    # pyarrow does not show `column_orders`. In Thrift's encoding, it directly follows the writer's name.
    footer.write_metadata_file(encoded := pa.BufferOutputStream())
    return bool(writer) and encoded.getvalue().to_pybytes().rfind(writer.encode() + _NEXT_FIELD_IS_A_LIST) >= 0


def _span_of(chunk: pq.ColumnChunkMetaData, type: pa.DataType) -> Span:
    """Read a column chunk's statistics. Times stay integers and text stays bytes, so none is rounded or refused."""
    statistics: Any = chunk.statistics
    if statistics is None or chunk.physical_type == "INT96":
        return Span()
    nulls = statistics.null_count
    presence = (True, True) if nulls is None else (nulls > 0, nulls < chunk.num_values)
    if not statistics.has_min_max or not presence[1]:
        return Span(None, None, *presence)
    if pa.types.is_decimal(type) and chunk.physical_type in ("INT32", "INT64"):  # Older pyarrow fails on their `min`.
        low, high = (Decimal(f"{raw}e{-type.scale}") for raw in (statistics.min_raw, statistics.max_raw))
        return Span(low, high, *presence)
    if pa.types.is_decimal(type) or pa.types.is_unsigned_integer(type):
        return Span(statistics.min, statistics.max, *presence)
    return Span(statistics.min_raw, statistics.max_raw, *presence)


def constant_span(value: object) -> Span:
    return Span(value, value, value is None, value is not None)


def has_bounds(type: pa.DataType) -> bool:
    """Whether Parquet orders values of this type as an expression does."""
    kinds = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_timestamp, is_text, is_bytes)
    return type in (pa.float32(), pa.float64(), pa.date32()) or any(kind(type) for kind in kinds)


def keeps_its_bounds(stored: pa.DataType, read_as: pa.DataType) -> bool:
    """Whether bounds of the `stored` type still hold once the column is cast to `read_as`."""
    return stored == read_as or any(kind(stored) and kind(read_as) for kind in (is_text, pa.types.is_integer))


def bounds_of(spans: Sequence[Span], type: pa.DataType) -> Ranges | None:
    """Convert spans to arrays of `type`. Return None if a bound is invalid, such as text cut within a character."""
    lows, highs, may_have_nulls, may_have_values = zip(*spans, strict=True)
    with contextlib.suppress(pa.ArrowException, OverflowError):
        low, high = _array(lows, type), _array(highs, type)
        # Old writers let NaN stand as a bound.
        usable = pc.call_function("less_equal", [low, high])
        low, high = (pc.call_function("if_else", [usable, end, pa.scalar(None, end.type)]) for end in (low, high))
        return Ranges(low, high, np.array(may_have_nulls), np.array(may_have_values))
    return None


def _array(values: Sequence[Any], type: pa.DataType) -> Array:
    if is_text(type):
        return pa.array(values, pa.large_binary()).cast(pa.large_string())
    return pa.array(values, pa.large_binary() if is_bytes(type) else type)
