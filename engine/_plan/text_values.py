"""Text that aggregates take as times or durations, and the order of day and month."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true
from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import column_type, find_column, read_column
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_text, logical_type, timestamp_type
from engine._errors import warn
from engine._kernels.text.times import DAY_FIRST, DAY_FIRST_ANY_YEAR, MONTH_FIRST, NO_ORDER
from engine._plan.derivation import ColumnCall
from engine._plan.measures import NUMERIC, ordered_by
from engine._plan.rows import RowRules
from engine._plan.timing import gap_column
from engine._spec.options import Options
from engine._times import Spelling
from engine._times.spelling import NULL_WORDS
from engine._times.text import parse_lengths
from engine._times.ticks import Ticks
from engine._times.values import (
    NO_DURATION,
    NO_TIME,
    OTHER_KIND,
    are_numbered_dates,
    bad_cells,
    count_durations,
    count_times,
    fit_order,
    read_moments,
    without_guessing,
)
from engine._times.zones import arrow_name

Meaning: TypeAlias = Literal["time column", "instant", "wall time", "duration"]
Batches: TypeAlias = Callable[[], Iterable[pa.RecordBatch]]
"""Gives a sample of the log and then, if it can be read twice, all of it."""

_SAMPLE_VALUES = 1024
_ISO_DAY = "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"


def taken_as_values(call: ColumnCall) -> tuple[str, ...]:
    """Its other columns keep or count text as it is."""
    return call.columns if isinstance(call.aggregate, NUMERIC) else ordered_by(*call)


def value_name(column: str) -> str:
    return f"{column} as a value"


def _is_text(batch: pa.RecordBatch, name: str) -> bool:
    return is_text(logical_type(column_type(batch.schema, find_column(batch.schema, name))))


def _first_texts(names: Iterable[str], batches: Iterable[pa.RecordBatch]) -> dict[str, Array]:
    """Some values of each of these columns that has any. No more batches are read than that takes."""
    found, wanted = {}, set(names)
    for batch in batches if wanted else ():
        for name in wanted:
            if len(texts := plain(read_column(batch, find_column(batch.schema, name))).drop_null()[:_SAMPLE_VALUES]):
                found[name] = texts
        if not (wanted := wanted - found.keys()):
            break
    return found


def _meaning(texts: Array, spelling: Spelling, *, may_be_words: bool) -> Meaning | None:
    """Where words will do, a few that look like dates or durations, such as 3d, decide nothing."""
    texts = texts.filter(~is_true(pc.is_in(texts, pa.array(NULL_WORDS, texts.type))))
    least = len(texts) // 2 * may_be_words
    counts = (count_times(texts, each) for each in (spelling, replace(spelling, format=None)))
    if max(*counts, int(are_numbered_dates(texts).sum())) > least:
        ticks, _, zoned = read_moments(texts, spelling)
        return "instant" if spelling.zone or zoned[ticks.valid][:1].any() else "wall time"
    return "duration" if count_durations(texts) > least else None


def operands_of(job: Options, batches: Batches, rules: RowRules) -> dict[str, Meaning]:
    """Of the columns of text that expressions add or subtract, by their first values."""
    added = {name for each in rules.derived for name in each.uses.added}
    added |= job.where.uses.added - job.columns.keys() if job.where else set()
    sample = next(iter(batches()))
    found = _first_texts((name for name in added if name in rules.needs.columns and _is_text(sample, name)), batches())
    meanings = {name: _meaning(found[name], rules.spelling, may_be_words=True) for name in sorted(found)}
    return {name: meaning for name, meaning in meanings.items() if meaning in ("instant", "duration")}


def meanings_of(job: Options, batches: Batches, rules: RowRules, declared_text: frozenset[str]) -> dict[str, Meaning]:
    """Of the columns of text that aggregates read, by their first values in rows that `where` keeps."""
    calls, sources = rules.arguments.calls.values(), rules.arguments.sources
    summed = {name for call in calls if isinstance(call.aggregate, NUMERIC) for name in call.columns}
    summed.update(filter(None, [gap_column(job)]))
    taken = {name for call in calls for name in taken_as_values(call) if sources.get(name, name) not in declared_text}
    sample = rules.computed(next(iter(batches()))[:0]).batch if summed or taken else None
    names = sorted(name for name in summed | taken if sample is not None and _is_text(sample, name))
    # The rows that a call's own `where` lets through may come much later.
    stand_ins = {name: sources[name] if sources.get(name) in rules.spelling.columns else name for name in names}
    wanted = (stand_ins[name] for name in names if name not in rules.spelling.columns)
    found = _first_texts(wanted, map(rules.kept_rows, batches()))
    meanings: dict[str, Meaning | None] = {}
    for name in names:
        if name in rules.spelling.columns:
            meanings[name] = "time column"
        elif (texts := found.get(stand_ins[name])) is None:
            meanings[name] = "duration" if name in summed else None
        elif name in summed or pc.match_substring_regex(texts, _ISO_DAY).false_count:
            meanings[name] = _meaning(texts, rules.spelling, may_be_words=name not in summed)
    return {name: meaning for name, meaning in meanings.items() if meaning}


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


def date_order(job: Options, batches: Batches, rules: RowRules) -> int:
    """If the first batch has dates such as 29.01.2025: the one order that fits all of them in every batch."""
    needs, spelling = rules.needs, rules.spelling

    def columns(batch: pa.RecordBatch) -> Iterator[Array]:
        for name in needs.times | needs.numbers | needs.ranked | needs.worded:
            yield read_column(batch, find_column(batch.schema, name))
        for name in spelling.columns - needs.times:
            yield rules.column(name, batch)

    def is_numbered(column: Array) -> bool:
        if not is_text(logical_type(column.type)):
            return False
        present = plain(column).drop_null() if column.null_count else column
        return bool(are_numbered_dates(plain(present[:_SAMPLE_VALUES])).any())

    numbered = [] if job.time_format else list(map(is_numbered, columns(next(iter(batches())))))
    if not any(numbered):
        return NO_ORDER
    fitting = {DAY_FIRST: True, MONTH_FIRST: True}
    for batch in batches():
        for texts in map(plain, compress(columns(batch), numbered)):
            day_first, month_first = fit_order(texts, DAY_FIRST_ANY_YEAR), fit_order(texts, MONTH_FIRST)
            fitting[DAY_FIRST] &= not (month_first > day_first).any()
            fitting[MONTH_FIRST] &= not (day_first > month_first).any()
    if sum(fitting.values()) == 1:
        return next(filter(fitting.get, fitting))
    if job.on_invalid != "raise":
        warn("The log leaves the order of day and month in doubt, so its dates are invalid. Set time_format.")
    return NO_ORDER
