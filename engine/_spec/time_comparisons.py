"""Compares times and durations, whether they come typed, as text or as epoch numbers."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import text_array, validity
from engine._arrow.types import INT64, Array, duration_type, is_number, is_text
from engine._errors import JobError
from engine._spec.operands import READING, Names, OperandError, Value, report
from engine._spec.quantities import INT64_MAX, NANOS, parse_duration, read_instant
from engine._times.spelling import Spelling
from engine._times.text import NUMBER, parse_lengths
from engine._times.ticks import DIGITS, Ticks
from engine._times.values import NO_DURATION, NO_TIME, OTHER_KIND, are_numbered_dates, bad_cells, read_moments

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d)")
_MIRRORED = {"less": "greater", "greater": "less", "less_equal": "greater_equal", "greater_equal": "less_equal"}
"""The comparisons that put values in order, each with the one that takes its operands the other way round."""


def literal_text(value: Value) -> str | None:
    return value.as_py() if isinstance(value, pa.Scalar) and is_text(value.type) else None


def is_time_literal(value: Value) -> bool:
    text = literal_text(value)
    return text is not None and bool(_ISO_DATE.match(text) or (not NUMBER.fullmatch(text) and read_instant(text)))


@lru_cache(maxsize=256)
def duration_nanos(text: str | None) -> int | None:
    """Return the nanoseconds in a literal that spells a duration as an option or a column would, or else None."""
    if text is None or NUMBER.fullmatch(text):
        return None
    with suppress(JobError):
        return parse_duration(text).nanos
    micros, valid = parse_lengths(text_array(text))
    return int(micros[0]) * 1000 if valid[0] else None


def is_moment(type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(type) or pa.types.is_date(type))


def compare_times(function: str, left: Value, right: Value, names: Names) -> Value | None:
    """Compare times or durations. Return None for other values, and where Arrow's own comparison is right."""
    if isinstance(left, pa.Scalar):
        if isinstance(right, pa.Scalar):
            return None
        function, left, right, names = _MIRRORED.get(function, function), right, left, (names[1], names[0])
    if isinstance(right, pa.Array):
        return _of_columns(function, left, right, names)
    if (text := literal_text(right)) is None:
        return None
    spelling, type = READING.get().spelling, left.type
    is_time_column = spelling.type_of(names[0]).is_time
    if is_moment(type) or (
        (is_text(type) or (is_number(type) and (spelling.unit or spelling.format)))
        and (is_time_literal(right) or (is_time_column and read_instant(text)))
    ):
        return _with_instant(function, left, text, names[0])
    if (nanos := duration_nanos(text)) is None:
        return None
    if pa.types.is_duration(type) or pa.types.is_time(type):
        ticks = left.view(INT64 if type.bit_width == 64 else pa.int32())
        return _against(function, ticks, nanos, type.unit)
    if not is_text(type) or function not in _MIRRORED:  # As labels, 1h and 60m are not equal.
        return None
    lengths = parse_lengths(left)
    if ":" not in text:  # A time of day may lack its seconds, and is then in the right order as text.
        report(bad_cells(names[0], left, lengths.valid, NO_DURATION))
        return _against(function, lengths.to_arrow(), nanos, "us")
    return _with_text_fallback(function, _against(function, lengths.to_arrow(), nanos, "us"), left, right)


def _against(function: str, ticks: Array, nanos: int, unit: str) -> Value:
    """Compare ticks with a literal, which may be finer than their unit or lie outside their range."""
    floor, rest = divmod(nanos, NANOS[unit])
    bound = floor + (rest > 0 and function in ("less", "greater_equal"))
    if abs(bound) > INT64_MAX or (rest and function not in _MIRRORED):
        holds = function == "not_equal" or (function in _MIRRORED and function.startswith("less") == (bound > 0))
        return pc.call_function("equal" if holds else "not_equal", [ticks, ticks])
    return pc.call_function(function, [ticks, pa.scalar(bound, INT64)])


def _with_text_fallback(function: str, by_value: Value, left: Value, right: Value) -> Value:
    return pc.coalesce(by_value, pc.call_function(function, [left, right])) if by_value.null_count else by_value


def _with_instant(function: str, column: Array, text: str, name: str) -> Value:
    """Compare with a time literal. Without an offset, it is wall time in `time_zone`, or else in the column's zone."""
    spelling, type, instant = READING.get().spelling, column.type, read_instant(text)
    any_text_will_do = is_text(type) and function not in _MIRRORED
    if instant is None:
        if any_text_will_do:
            return None
        raise OperandError(f"{text[:80]!r} is not a time in ISO 8601, such as '2025-01-29T13:05:00Z'")
    if pa.types.is_timestamp(type) and (type.tz or not (instant.zoned or spelling.zone)):
        return _against(function, column.view(INT64), instant.nanos_in(spelling.zone or type.tz), type.unit)
    ticks, unit, zoned = read_moments(column, spelling)
    if instant.zoned and spelling.zone is None and (is_moment(type) or (ticks.valid & ~zoned).any()):
        if not any_text_will_do:
            raise OperandError(f"{text!r} has an offset from UTC, and the column has no zone. Leave the offset out")
        ticks = Ticks(ticks.values, ticks.valid & zoned)
    by_time = _against(function, ticks.to_arrow(), instant.nanos_in(spelling.zone), unit)
    if any_text_will_do:
        return _with_text_fallback(function, by_time, column, pa.scalar(text))
    report(bad_cells(name, column, ticks.valid, NO_TIME))
    return by_time


def _of_columns(function: str, left: Array, right: Array, names: Names) -> Value | None:
    texts, types = is_text(left.type) + is_text(right.type), (left.type, right.type)
    spelling = READING.get().spelling
    known = [spelling.type_of(name) for name in names]
    if texts == 2 and not any(each.is_time for each in known):
        are_words = all(each.meaning == "text" or each.ordered_as_text for each in known)
        if function not in _MIRRORED or are_words or not spelling.guesses_order:
            return None
        by_time = in_one_unit(left, right, names, replace(spelling, unit=None), strict=False)
        by_length = map(parse_lengths, (left, right))
        tests = (pc.call_function(function, [each.to_arrow() for each in pair]) for pair in (by_time[:2], by_length))
        by_value = pc.coalesce(*tests)
        if (in_doubt := are_numbered_dates(left) & ~validity(by_value)).any():
            report(bad_cells(names[0], left, ~(in_doubt & are_numbered_dates(right)), NO_TIME))
        return _with_text_fallback(function, by_value, left, right)
    if texts == 1 and any(map(pa.types.is_duration, types)):
        return pc.call_function(function, [as_durations(*each) for each in zip((left, right), names, strict=True)])
    if not needs_reading(left, right):
        check_zones(left, right)
        return None
    first, second, _ = in_one_unit(left, right, names, spelling, strict=True)
    return pc.call_function(function, [first.to_arrow(), second.to_arrow()])


def check_zones(left: Value, right: Value) -> None:
    if all(pa.types.is_timestamp(each.type) for each in (left, right)) and bool(left.type.tz) != bool(right.type.tz):
        raise OperandError("only one of the two times has a zone. Set time_zone to the zone of the other")


def needs_reading(left: Value, right: Value) -> bool:
    """Return whether both can be times, and one is text, an epoch number or a wall time that `time_zone` places."""
    spelling, types = READING.get().spelling, (left.type, right.type)
    if all(map(is_moment, types)):
        return spelling.zone is not None and any(pa.types.is_timestamp(type) and not type.tz for type in types)
    if any(map(is_number, types)):
        return spelling.unit is not None and any(is_moment(type) or is_text(type) for type in types)
    return all(is_moment(type) or is_text(type) for type in types)


def as_durations(value: Value, name: str) -> Value:
    if not is_text(value.type):
        return value
    if isinstance(value, pa.Array):
        lengths = parse_lengths(value)
        report(bad_cells(name, value, lengths.valid, NO_DURATION))
        return lengths.to_arrow().view(pa.duration("us"))
    if (nanos := duration_nanos(value.as_py())) is None:
        raise OperandError(f"{name[:80]} is not a duration, such as '90s' or '1h30m'")
    unit = next(unit for unit in DIGITS if nanos % NANOS[unit] == 0)
    return pa.scalar(nanos // NANOS[unit], duration_type(unit))


def in_one_unit(
    left: Array, right: Array, names: Names, spelling: Spelling, *, strict: bool
) -> tuple[Ticks, Ticks, str]:
    """Read two columns of times in one unit. A wall time beside an instant is invalid, and `strict` reports that."""
    first, second = read_moments(left, spelling), read_moments(right, spelling)
    unit = max(first.unit, second.unit, key=DIGITS.__getitem__)
    one, other = (each.ticks.times(NANOS[each.unit] // NANOS[unit]) for each in (first, second))
    alike = (first.zoned == second.zoned) | ~one.valid | ~other.valid
    if strict:
        report(bad_cells(names[0], left, one.valid, NO_TIME) + bad_cells(names[1], right, other.valid, NO_TIME))
        report(bad_cells(names[0], left, alike, OTHER_KIND))
    return Ticks(one.values, one.valid & alike), other, unit
