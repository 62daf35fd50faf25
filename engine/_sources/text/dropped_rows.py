"""Converts a block's columns so that the rows which the job drops choose neither a type nor a decimal mark."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np
import pyarrow as pa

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
    trials: dict[str, Converted] = {}
    for column in columns:
        with suppress(InputError):
            trials[column.name] = convert(column, None)

    def turn(column: TextColumn) -> tuple[bool, ...]:
        """Tested columns come first, and among them those that the dropped rows are least likely to have swayed."""
        trial = trials.get(column.name)
        is_faulty, is_changed = trial is None or bool(trial.bad_cells), trial is None or trial.column != column
        is_whole = trial is not None and pa.types.is_integer(trial.column.type)
        return column.name not in relevance.stored, is_changed, is_faulty, not is_whole, column.use is ColumnUse.NUMBER

    for column in sorted(columns, key=turn):
        converted = trials.get(column.name)
        # Most blocks change nothing about a column, and then no condition has to be computed.
        if column.use is ColumnUse.TIME or not tested:
            converted = converted or convert(column, None)
        elif converted is None or converted.column != column:
            converted = _convert_kept_rows(column, convert, count, relevance, tested)
        done[column.name] = converted
        if column.name in relevance.stored and column.use is not ColumnUse.TIME:
            unknown = reduce(
                np.logical_or, (validity(each.texts) for each in converted.bad_cells), np.zeros(count, np.bool_)
            )
            tested[column.name] = Tested(converted.values, unknown)
    return [done[column.name] for column in columns]


def _convert_kept_rows(
    column: TextColumn, convert: Converter, count: int, relevance: Relevance, tested: dict[str, Tested]
) -> Converted:
    kept = relevance.kept(tested, count)
    if column.name not in relevance.guards or column.decimal_mark is not None:
        return convert(column, kept)
    voted = convert(column, kept & relevance.read(column.name, tested, count)).column
    if not is_number(voted.type):
        return convert(voted, kept)
    # A row that no aggregate reads may still be late, and the table of late rows then shows its cell.
    converted = convert(replace(voted, decimal_mark=voted.decimal_mark or "."), kept)
    return converted._replace(column=replace(converted.column, decimal_mark=voted.decimal_mark))
