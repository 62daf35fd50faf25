"""Arithmetic on times and durations. A result's type follows from the operands' types, as a plan may see no rows."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.rows import null_unless
from engine._arrow.types import INT64, duration_type, is_number, is_text, timestamp_type
from engine._spec.operands import READING, Names, OperandError, Value, mismatch, report
from engine._spec.quantities import read_instant
from engine._spec.time_comparisons import (
    as_durations,
    check_zones,
    duration_nanos,
    in_one_unit,
    is_moment,
    is_time_literal,
    literal_text,
    needs_reading,
)
from engine._times.ticks import DIGITS
from engine._times.values import NO_TIME, OTHER_KIND, bad_cells, read_moments, without_guessing
from engine._times.zones import arrow_name

OnNumbers = Callable[[str, Value, Value], Value]


def calculate_times(symbol: str, left: Value, right: Value, names: Names, on_numbers: OnNumbers) -> Value | None:
    """Return the result of an operator, or None if neither operand is a time, a duration or text."""
    types = (left.type, right.type)
    if not any(is_text(type) or pa.types.is_temporal(type) for type in types):
        return None
    if symbol in "+-":
        return _sum(symbol, _zero_under_nulls(left), _zero_under_nulls(right), names)
    if symbol == "**":
        raise mismatch("combined with **", left, right)
    left, right = as_durations(left, names[0]), as_durations(right, names[1])
    lengths = [each for each in (left, right) if pa.types.is_duration(each.type)]
    scales = (symbol == "*" and len(lengths) == 1) or (symbol in ("/", "//") and is_number(right.type))
    if not all(pa.types.is_duration(each.type) or is_number(each.type) for each in (left, right)) or not (
        scales or (len(lengths) == 2 and symbol in ("/", "//", "%"))
    ):
        raise mismatch(f"combined with {symbol}", left, right)
    is_exact = symbol != "/" and all(
        pa.types.is_duration(each.type) or pa.types.is_integer(each.type) for each in (left, right)
    )
    units = [each.type.unit for each in lengths]
    if scales and not (is_exact and symbol == "*"):
        units.append("us")
    type = duration_type(max(units, key=DIGITS.__getitem__))
    ticks = (each.cast(type).cast(INT64) if pa.types.is_duration(each.type) else each for each in (left, right))
    result = on_numbers(symbol, *ticks)
    if not scales and symbol != "%":
        return result
    return (result if is_exact else pc.round(result.cast(pa.float64(), safe=False))).cast(INT64).cast(type)


def _zero_under_nulls(value: Value) -> Value:
    """Zero the ticks under nulls. Arrow checks those for overflow too, and an empty `min` leaves an extreme there."""
    is_ticks = pa.types.is_timestamp(value.type) or pa.types.is_duration(value.type)
    if not (is_ticks and isinstance(value, pa.Array) and value.null_count):
        return value
    ticks: Value = value.view(INT64)
    return null_unless(ticks.fill_null(0), value.is_valid()).view(value.type)


def _is_length(value: Value) -> bool:
    return pa.types.is_duration(value.type) or duration_nanos(literal_text(value)) is not None


def _sum(symbol: str, left: Value, right: Value, names: Names) -> Value | None:
    spelling, function = READING.get().spelling, "add_checked" if symbol == "+" else "subtract_checked"
    operands = list(zip((left, right), names, strict=True))
    times = [is_moment(value.type) or spelling.type_of(name).is_time for value, name in operands]
    lengths = [_is_length(left), _is_length(right)]
    if symbol == "+":
        if is_text(left.type) and is_text(right.type) and not (all(lengths) or (any(times) and any(lengths))):
            return None
        if not times[0] and (times[1] or lengths[0]):
            left, right, names, lengths = right, left, (names[1], names[0]), lengths[::-1]
    if lengths[0] and not is_number(right.type) and not is_moment(right.type):
        return pc.call_function(function, [as_durations(left, names[0]), as_durations(right, names[1])])
    if lengths[1] or (symbol == "+" and is_moment(left.type) and is_text(right.type)):
        start = left if is_moment(left.type) else as_timestamps(left, right, names[0])
        return pc.call_function(function, [start, as_durations(right, names[1])])
    if symbol == "-" and needs_reading(left, right):
        return _difference(left, right, names)
    check_zones(left, right)
    try:
        return pc.call_function(function, [left, right])
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise mismatch(f"combined with {symbol}", left, right) from None


def as_timestamps(value: Value, other: Value, name: str, *, has_offsets: bool = False) -> Value:
    spelling = without_guessing(READING.get().spelling)
    if not (is_text(value.type) or (is_number(value.type) and spelling.unit)):
        raise mismatch("added", value, other)
    if isinstance(value, pa.Scalar):
        return literal_beside(value, other)
    ticks, unit, zoned = read_moments(value, spelling)
    report(bad_cells(name, value, ticks.valid, NO_TIME))
    is_zoned = bool(spelling.zone or is_number(value.type) or has_offsets)
    report(bad_cells(name, value, ~ticks.valid | (zoned == is_zoned), OTHER_KIND))
    return ticks.to_arrow().view(timestamp_type(unit, arrow_name(spelling.zone or "UTC") if is_zoned else None))


def _difference(left: Value, right: Value, names: Names) -> Value:
    spelling = without_guessing(READING.get().spelling)
    rows = next((len(each) for each in (left, right) if isinstance(each, pa.Array)), None)
    operands = []
    for value, other in ((left, right), (right, left)):
        if isinstance(value, pa.Scalar) and not is_moment(value.type):
            value = literal_beside(value, other)
        operands.append(pa.repeat(value, 1 if rows is None else rows) if isinstance(value, pa.Scalar) else value)  # type: ignore[call-overload]
    first, second, unit = in_one_unit(operands[0], operands[1], names, spelling, strict=True)
    result = pc.subtract_checked(first.to_arrow(), second.to_arrow()).view(duration_type(unit))
    return result[0] if rows is None else result


def literal_beside(literal: Value, other: Value) -> Value:
    """Read a time literal. Without an offset, it is wall time in `time_zone`, or else in the other operand's zone."""
    instant = read_instant(literal.as_py()) if is_time_literal(literal) else None
    if instant is None:
        raise OperandError(f"{literal.as_py()!r:.80} is neither a time nor a duration, such as '90s'")
    zone = READING.get().spelling.zone or getattr(other.type, "tz", None)
    if zone is None and isinstance(other, pa.Array) and not pa.types.is_temporal(other.type):
        moments = read_moments(other, READING.get().spelling)
        zone = "UTC" if moments.zoned[moments.ticks.valid][:1].any() else None
    return pa.scalar(instant.nanos_in(zone) // 1000, timestamp_type("us", "UTC" if zone or instant.zoned else None))
