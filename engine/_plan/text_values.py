"""Text that aggregates take as times or durations, and the order of day and month."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Literal, TypeAlias

import pyarrow as pa

from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_text, timestamp_type
from engine._kernels.text.times import DAY_FIRST, DAY_FIRST_ANY_YEAR, MONTH_FIRST, NO_ORDER
from engine._plan.inputs import needs_of, spelling_of
from engine._plan.measures import NUMERIC
from engine._plan.timing import gap_column
from engine._spec.aggregates import Aggregate, Max, Mean, Min
from engine._spec.options import Options
from engine._spec.outcomes import Flags
from engine._times import Spelling
from engine._times.text import parse_lengths, parse_text
from engine._times.ticks import Ticks
from engine._times.values import (
    NO_DURATION,
    NO_TIME,
    OTHER_KIND,
    bad_cells,
    count_durations,
    count_times,
    read_moments,
    without_guessing,
)
from engine._times.zones import arrow_name

Meaning: TypeAlias = Literal["time column", "instant", "wall time", "duration"]

_SAMPLE_VALUES = 1024
_ISO_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def takes_values(aggregate: Aggregate) -> bool:
    """The others keep or count text as it is."""
    return isinstance(aggregate, (Min, Max, *NUMERIC))


def value_name(column: str) -> str:
    return f"{column} as a value"


def _first_texts(batch: pa.RecordBatch, name: str) -> Array | None:
    column = read_column(batch, find_column(batch.schema, name))
    return plain(column).drop_null()[:_SAMPLE_VALUES] if is_text(plain(column[:0]).type) else None


def meanings_of(job: Options, sample: pa.RecordBatch, spelling: Spelling, skip: frozenset[str]) -> dict[str, Meaning]:
    """Of the columns of text that hold something else, by their first values."""
    meanings: dict[str, Meaning] = {}
    readers = [(each.column or "", each) for each in job.aggregates.values() if takes_values(each)]
    for name, aggregate in [*readers, *([(gap, None)] if (gap := gap_column(job)) else [])]:
        if name in skip or name in meanings or (texts := _first_texts(sample, name)) is None:
            continue
        is_ranked = isinstance(aggregate, Min | Max)
        if name in spelling.columns:
            meanings[name] = "time column"
        elif (is_ranked or isinstance(aggregate, Mean)) and (
            count_times(texts, spelling) or count_times(texts, replace(spelling, format=None))
        ):
            if not (is_ranked and all(map(_ISO_DAY.fullmatch, texts.to_pylist()))):  # type: ignore[arg-type]
                ticks, _, zoned = read_moments(texts, spelling)
                meanings[name] = "instant" if spelling.zone or zoned[ticks.valid][:1].any() else "wall time"
        elif count_durations(texts) > len(texts) // 2 * is_ranked:  # Some names, such as 3d, look like durations.
            meanings[name] = "duration"
    return meanings


def type_of(meaning: Meaning, spelling: Spelling) -> pa.DataType:
    if meaning == "duration":
        return pa.duration("us")
    zone = arrow_name(spelling.zone or "UTC") if meaning == "instant" else None
    return timestamp_type("ns" if spelling.unit == "ns" else "us", zone)


def read_values(name: str, texts: Array, meaning: Meaning, spelling: Spelling) -> tuple[Array, list[BadCells]]:
    texts = plain(texts).cast(pa.large_string())
    if meaning == "duration":
        ticks = parse_lengths(texts)
        bad = bad_cells(name, texts, ticks.valid, NO_DURATION)
    else:
        ticks, _, zoned = read_moments(texts, without_guessing(spelling))
        alike = zoned == (meaning == "instant")
        bad = bad_cells(name, texts, ticks.valid, NO_TIME) + bad_cells(name, texts, alike | ~ticks.valid, OTHER_KIND)
        ticks = Ticks(ticks.values, ticks.valid & alike)
    return ticks.to_arrow().view(type_of(meaning, spelling)), bad


def date_order(job: Options, sample: pa.RecordBatch, whole: Callable[[], Iterable[pa.RecordBatch]] | None) -> int:
    """If the sample has dates such as 29.01.2025: the one order that fits all of them in the `whole` log."""
    needs, spelling = needs_of(job), spelling_of(job)
    names = needs.times | needs.numbers | needs.ranked | needs.worded

    def columns(batch: pa.RecordBatch) -> Iterator[Array]:
        for name in names:
            yield read_column(batch, find_column(batch.schema, name))
        for name in spelling.columns.intersection(job.columns):
            yield job.columns[name].evaluate(batch, spelling, [])

    def fits(texts: Array, order: int) -> Flags:
        return parse_text(texts, Spelling(order=order), "s")[1] != 0  # type: ignore[no-any-return]

    def is_numbered(column: Array) -> bool:
        if not is_text(plain(column[:0]).type):
            return False
        texts = plain(column).drop_null()[:_SAMPLE_VALUES]
        return bool(((fits(texts, MONTH_FIRST) | fits(texts, DAY_FIRST)) & ~fits(texts, NO_ORDER)).any())

    numbered = [] if job.time_format else list(map(is_numbered, columns(sample)))
    orders = set[int]()
    for batch in () if not any(numbered) else [sample] if whole is None else whole():
        for texts in map(plain, compress(columns(batch), numbered)):
            day_first, month_first = fits(texts, DAY_FIRST_ANY_YEAR), fits(texts, MONTH_FIRST)
            orders.update(
                compress([DAY_FIRST, MONTH_FIRST], [(day_first > month_first).any(), (month_first > day_first).any()])
            )
    return orders.pop() if len(orders) == 1 else NO_ORDER
