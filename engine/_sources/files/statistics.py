"""What footers and folder names say of the values in each row group."""

import contextlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from engine._arrow.types import Array, is_bytes, is_text
from engine._spec.sieve import Ranges


class Span(NamedTuple):
    """One column of one row group. The default says nothing."""

    low: Any = None
    high: Any = None
    may_have_nulls: bool = True
    may_have_values: bool = True


def span_of(chunk: pq.ColumnChunkMetaData, type: pa.DataType) -> Span:
    """Times stay integers and text stays bytes, as Python's own types would round or refuse some."""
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
    return stored == read_as or any(kind(stored) and kind(read_as) for kind in (is_text, pa.types.is_integer))


def bounds_of(spans: Sequence[Span], type: pa.DataType) -> Ranges | None:
    """None if some bound is no value of the type, such as text that a writer cut in the middle of a letter."""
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
