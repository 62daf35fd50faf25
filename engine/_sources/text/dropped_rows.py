"""Converts a block's columns so that the rows which the job drops choose neither a type nor a decimal mark."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from engine._arrow.arrays import validity
from engine._arrow.types import is_number
from engine._errors import InputError
from engine._sources.text.cells import ColumnUse, Converted, TextColumn
from engine._spec.outcomes import Flags
from engine._spec.relevance import Relevance, Tested

Converter: TypeAlias = Callable[[TextColumn, Flags | None], Converted]
"""A converter converts a column's cells in the given rows, or in all rows, and makes the other cells null."""


def convert_block(
    columns: Iterable[TextColumn], convert: Converter, count: int, relevance: Relevance | None
) -> list[Converted]:
    """Convert the columns of a block of `count` rows, and return them in the order given."""
    columns = list(columns)
    if relevance is None:
        return [convert(column, None) for column in columns]
    done: dict[str, Converted] = {}
    tested: dict[str, Tested] = {}
    # Columns that conditions test come first. Among them text precedes numbers, since it may rule out their rows.
    for column in sorted(columns, key=lambda each: (each.name not in relevance.stored, each.use is ColumnUse.NUMBER)):
        done[column.name] = converted = _convert_kept_rows(column, convert, count, relevance, tested)
        if column.name in relevance.stored and column.use is not ColumnUse.TIME:
            unknown = reduce(
                np.logical_or, (validity(each.texts) for each in converted.bad_cells), np.zeros(count, np.bool_)
            )
            tested[column.name] = Tested(converted.values, unknown)
    return [done[column.name] for column in columns]


def _convert_kept_rows(
    column: TextColumn, convert: Converter, count: int, relevance: Relevance, tested: dict[str, Tested]
) -> Converted:
    if column.use is ColumnUse.TIME or not tested:
        return convert(column, None)
    # Most blocks change nothing about a column, and then no condition has to be computed.
    with suppress(InputError):
        if (converted := convert(column, None)).column == column:
            return converted
    kept = relevance.kept(tested, count)
    if column.name not in relevance.guards or column.decimal_mark is not None:
        return convert(column, kept)
    voted = convert(column, kept & relevance.read(column.name, tested, count)).column
    if not is_number(voted.type):
        return convert(voted, kept)
    # A row that no aggregate reads may still be late, and the table of late rows then shows its cell.
    converted = convert(replace(voted, decimal_mark=voted.decimal_mark or "."), kept)
    return converted._replace(column=replace(converted.column, decimal_mark=voted.decimal_mark))
