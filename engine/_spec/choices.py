"""Chooses among values of one common type, for `if`, `coalesce`, `least` and `greatest`."""

from collections.abc import Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.types import Array, as_decimal, decimal_type, duration_type, is_number, is_text, timestamp_type
from engine._spec import operators
from engine._spec.operands import Value, mismatch
from engine._spec.time_arithmetic import literal_beside
from engine._spec.time_comparisons import as_durations, is_moment
from engine._times.ticks import DIGITS


def broadcast(value: Value, rows: int) -> Array:
    if not isinstance(value, pa.Scalar):
        return value  # type: ignore[no-any-return]
    if value.type == pa.bool_() and value.as_py():  # Arrow sets these bits one at a time.
        return pa.Array.from_buffers(value.type, rows, [None, pa.py_buffer(b"\xff" * (rows // 8 + 1))])
    return pa.repeat(value, rows)  # type: ignore[call-overload, no-any-return]


def coalesce(values: Sequence[Value]) -> Value:
    values = alike(values)
    return values[0] if pa.types.is_null(values[0].type) else pc.coalesce(*values)


def extreme(function: str, values: Sequence[Value]) -> Value:
    """Return the least or the greatest value. Nulls are skipped and NaN is above all numbers, as in `min` and `max`."""

    def better(best: Value, other: Value) -> Value:
        wins = operators.compare(function, other, best)
        if pa.types.is_floating(best.type):
            wins = pc.or_(wins, pc.is_nan(other if function == "greater" else best))
        return pc.coalesce(pc.if_else(wins, other, best), best, other)

    values = alike(values)
    return values[0] if pa.types.is_null(values[0].type) else reduce(better, values)


def alike(values: Sequence[Value]) -> list[Value]:
    """Cast the values to one type, which follows from their types alone."""
    typed = [each for each in values if not pa.types.is_null(each.type)]
    if temporal := [each for each in typed if pa.types.is_temporal(each.type)]:
        values = [_read_like(each, temporal[0]) for each in values]
        typed = [each for each in values if not pa.types.is_null(each.type)]
    type = typed[0].type if typed else pa.null()
    for each in typed[1:]:
        if (wider := _common_type(type, each.type)) is None:
            raise mismatch("the values of one column", typed[0], each)
        type = wider
    return [each if each.type == type else each.cast(type, safe=not pa.types.is_floating(type)) for each in values]


def _read_like(value: Value, other: Value) -> Value:
    if not is_text(value.type):
        return value
    if pa.types.is_duration(other.type):
        return as_durations(value, "text beside a duration")
    return literal_beside(value, other) if isinstance(value, pa.Scalar) and is_moment(other.type) else value


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    both = first, second
    if first == second:
        return first
    if all(map(is_text, both)):
        return pa.large_string()
    if all(is_number(each) or pa.types.is_boolean(each) for each in both):
        if any(map(pa.types.is_floating, both)):
            return pa.float64()
        if not any(map(pa.types.is_decimal, both)):
            return pa.uint64() if pa.uint64() in both else pa.int64()
        decimals = [as_decimal(pa.int8() if each == pa.bool_() else each) for each in both]
        scale = max(each.scale for each in decimals)
        return decimal_type(min(max(each.precision - each.scale for each in decimals) + scale, 76), scale)
    if all(map(pa.types.is_duration, both)) or (
        all(map(pa.types.is_timestamp, both)) and len({getattr(each, "tz", None) is None for each in both}) == 1
    ):
        unit = max((getattr(each, "unit", "s") for each in both), key=DIGITS.__getitem__)
        return duration_type(unit) if pa.types.is_duration(first) else timestamp_type(unit, getattr(first, "tz", None))
    return next(filter(pa.types.is_timestamp, both), None) if all(map(is_moment, both)) else None
