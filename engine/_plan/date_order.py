"""Settles the order of day and month, for a log whose dates are written as 29.01.2025."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import TypeAlias

import pyarrow as pa

from engine._arrow.columns import find_column, read_column, search_fields
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_text, logical_type
from engine._errors import warn
from engine._kernels.text.times import DAY_FIRST, DAY_FIRST_ANY_YEAR, MONTH_FIRST, NO_ORDER
from engine._plan.rows import RowRules
from engine._plan.timing import time_columns
from engine._spec.options import Options
from engine._times.values import are_numbered_dates, fit_order

Batches: TypeAlias = Callable[[], Iterable[pa.RecordBatch]]
"""A function that gives a sample of the log and then, if the log can be read twice, all of it."""

_SAMPLE_VALUES = 1024


def date_order(job: Options, batches: Batches, rules: RowRules) -> int:
    """Return the one order that fits all dates such as 29.01.2025, if the first batch has any. Else give NO_ORDER."""
    needs, schema = rules.needs, next(iter(batches())).schema
    used = [name for name in needs.times | needs.numbers | needs.ranked | needs.worded if search_fields(schema, name)]

    def columns(batch: pa.RecordBatch) -> Iterator[Array]:
        for name in used:
            yield read_column(batch, find_column(batch.schema, name))
        for name in set(time_columns(job).values()) - needs.times:
            yield rules.column(name, batch)

    def is_numbered(column: Array) -> bool:
        if not is_text(logical_type(column.type)):
            return False
        present = plain(column).drop_null() if column.null_count else column
        return bool(are_numbered_dates(plain(present[:_SAMPLE_VALUES])).any())

    if job.time_format or not any(numbered := list(map(is_numbered, columns(next(iter(batches())))))):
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
