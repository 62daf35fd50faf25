"""Finds the values that a sink cannot store. Once a checkpoint has committed one, no call could ever deliver it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.types import inner_fields, is_text
from engine._errors import JobError
from engine._times.ticks import DIGITS
from engine._write.sink import BuiltInSink


class TimeRange(NamedTuple):
    """The times and dates that a sink can store, in microseconds since 1970 and in words."""

    first: int
    last: int
    words: str


MOST_MICROS = 2**63 - 1
_DAY_NANOS = 86_400 * 10**9


def check_times(sink: BuiltInSink, rows: pa.Table, limits: TimeRange) -> None:
    """Raise JobError if a time or a date is outside `limits`, or if a duration overflows as microseconds."""
    for name, values in _leaves_by_column(rows):
        type = values.type
        is_duration = pa.types.is_duration(type)
        if not (is_duration or pa.types.is_timestamp(type) or pa.types.is_date(type)):
            continue
        tick = _DAY_NANOS if type == pa.date32() else 10 ** (9 - DIGITS[getattr(type, "unit", "ms")])
        ends: Any = pc.min_max(values.view(pa.int32() if type == pa.date32() else pa.int64())).as_py()
        first, last = (-MOST_MICROS, MOST_MICROS) if is_duration else (limits.first, limits.last)
        if any(end is not None and not first <= end * tick // 1000 <= last for end in ends.values()):
            what = "duration that is not below 292,000 years" if is_duration else f"time that is not {limits.words}"
            raise JobError(
                f"The column {name!r} has a {what}, which {sink!r} cannot hold. Leave out the column or such rows, "
                "or give this table no sink, so that its rows go to the output folder."
            )


def check_no_nul(sink: BuiltInSink, rows: pa.Table) -> None:
    """Raise JobError if any text has the character NUL."""
    for name, values in _leaves_by_column(rows):
        if is_text(values.type) and pc.any(pc.match_substring(values, "\0")).as_py():
            raise JobError(
                f"The column {name!r} has text with the character NUL, which {sink!r} cannot hold. "
                "Remove it with replace(), or leave out such rows with where or having."
            )


def _leaves_by_column(rows: pa.Table) -> Iterator[tuple[str, Any]]:
    return ((name, leaf) for name in rows.column_names for chunk in rows[name].chunks for leaf in _leaves(chunk))


def _leaves(array: Any) -> Iterator[Any]:
    """Yield the array itself or, if it is nested, the arrays of plain values within it."""
    array = getattr(array, "storage", array)
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaves(field)
    elif pa.types.is_map(array.type):
        yield from _leaves(array.cast(pa.list_(array.type.field(0))).flatten())
    elif inner_fields(array.type):
        yield from _leaves(array.flatten())
    else:
        yield array
