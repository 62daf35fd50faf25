"""Reads times and durations for expressions and aggregates, and reports unreadable values as bad cells."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import is_true, text_buffers, validity
from engine._arrow.bad_cells import BadCells
from engine._arrow.types import INT64, Array, is_text
from engine._kernels.text.times import DAY_FIRST_ANY_YEAR, INSTANT, MONTH_FIRST, NO_ORDER, UNREADABLE
from engine._times.spelling import NULL_WORDS, Spelling
from engine._times.text import parse_lengths, parse_text
from engine._times.ticks import DIGITS, Ticks
from engine._times.zones import to_instants, zone_info

NO_TIME = (
    "which is not a time that can be read. Set time_format for its spelling, time_unit for epoch numbers, "
    "or time_zone and ambiguous for local times. For min and max, column_types can declare it text."
)
NO_DURATION = (
    "which is not a duration, such as 0:01:30, PT90S or 1m30s. For min and max, column_types can declare it text."
)
OTHER_KIND = (
    "and only some of the times that it meets have an offset from UTC. Set time_zone to the zone of the others."
)


class TimeValues(NamedTuple):
    ticks: Ticks
    unit: str
    zoned: NDArray[np.bool_]
    """This mask marks the instants. The others are wall-clock times, and there are none if `time_zone` is set."""


def read_moments(array: Array, spelling: Spelling, unit: str = "us") -> TimeValues:
    """Convert timestamps, dates, text or epoch numbers to ticks. `unit` applies only to text and floats."""
    type = array.type
    if pa.types.is_temporal(type):
        array = array if pa.types.is_timestamp(type) else array.cast(pa.timestamp("s"), safe=False)
        ticks, unit = Ticks.of_integers(array.view(INT64)), array.type.unit
        zoned = np.full(len(array), array.type.tz is not None)
    elif spelling.unit and pa.types.is_integer(type):
        ticks, unit, zoned = Ticks.of_integers(array), spelling.unit, np.ones(len(array), np.bool_)
    else:
        unit = "ns" if spelling.unit == "ns" else unit
        if spelling.unit and pa.types.is_floating(type):
            ticks = Ticks.of_floats(array, 10 ** (DIGITS[unit] - DIGITS[spelling.unit]))
            return TimeValues(ticks, unit, np.ones(len(array), np.bool_))
        values, kinds = parse_text(array, spelling, unit)
        if spelling.format is not None and not kinds.all():  # The format is the event time's, so others may differ.
            others, their_kinds = parse_text(array, replace(spelling, format=None), unit)
            values, kinds = np.where(kinds, values, others), np.where(kinds, kinds, their_kinds)
        ticks, zoned = Ticks(values, kinds != UNREADABLE), kinds == INSTANT
    if spelling.zone is None or zoned.all():
        return TimeValues(ticks, unit, zoned)
    wall = Ticks(ticks.values, ticks.valid & ~zoned)
    local = to_instants(wall, zone_info(spelling.zone), 10 ** DIGITS[unit], spelling.ambiguous)
    ticks = Ticks(np.where(zoned, ticks.values, local.values), np.where(zoned, ticks.valid, local.valid))
    return TimeValues(ticks, unit, np.ones(len(array), np.bool_))


def without_guessing(spelling: Spelling) -> Spelling:
    """Replace ambiguous="infer" with "invalid", since row order says nothing about times other than event time."""
    return replace(spelling, ambiguous="invalid") if spelling.ambiguous == "infer" else spelling


def bad_cells(name: str, array: Array, good: NDArray[np.bool_], why: str) -> list[BadCells]:
    """Report the values that are not `good`, except for nulls and words that mean null."""
    bad = ~good & validity(array)
    if bad.any() and is_text(array.type):
        bad &= ~is_true(pc.is_in(pc.ascii_trim_whitespace(array), pa.array(NULL_WORDS, array.type)))
    if not bad.any():
        return []
    texts = array.cast(pa.timestamp(array.type.unit)) if pa.types.is_timestamp(array.type) else array
    return [BadCells(name, pc.if_else(bad, texts.cast(pa.large_string()), None), why)]


def count_times(texts: Array, spelling: Spelling) -> int:
    """Count the texts that parse as times, not counting epoch numbers."""
    return int(np.count_nonzero(parse_text(texts, replace(spelling, unit=None), "s")[1]))


def are_numbered_dates(texts: Array) -> NDArray[np.bool_]:
    """Return a mask of the texts that parse only once day and month are given an order, such as 01/02/2025."""
    if not (text_buffers(texts)[1] - np.uint8(ord("0")) < 10).any():  # Words are slow to rule out by parsing.
        return np.zeros(len(texts), np.bool_)
    day_first, month_first, others = (fit_order(texts, order) for order in (DAY_FIRST_ANY_YEAR, MONTH_FIRST, NO_ORDER))
    return (day_first | month_first) & ~others


def fit_order(texts: Array, order: int) -> NDArray[np.bool_]:
    """Return a mask of the texts that parse as times with this order of day and month."""
    return np.not_equal(parse_text(texts, Spelling(order=order), "s")[1], UNREADABLE)


def count_durations(texts: Array) -> int:
    return int(np.count_nonzero(parse_lengths(texts).valid))
