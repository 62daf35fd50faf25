"""The steps of a flow that keep no state. They run at a log's inlet, in the front, or as a node of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, int64_array, is_true, numbers_of
from engine._arrow.columns import find_column, read_column
from engine._arrow.layouts import laid_out
from engine._arrow.rows import long_batches, row_bytes, take_rows
from engine._arrow.types import INT64, Array
from engine._errors import InputError, naming_step
from engine._graph.contract import Context, Message, Operator
from engine._graph.node import Scope, Source, Stateless
from engine._graph.row_type import RowType
from engine._plan.plan import Plan
from engine._run.steps import NO_STEPS
from engine._sources.contract import BATCH_ROWS, rows_that_fit

Maker: TypeAlias = Callable[[pa.RecordBatch], Mapping[str, Array]]
"""Computes some columns for a batch."""


class Piece(NamedTuple):
    """Consecutive rows of what a step has made of one batch."""

    rows: pa.RecordBatch
    origins: Int64s | None = None
    """The position in that batch of the row that each comes from, unless every row gives exactly one."""
    is_last: bool = True


class RowStep(ABC):
    """A step that is fitted to the type of its input. Threads share it."""

    def __init__(self, name: str, output: RowType) -> None:
        """`name` is that of the flow's step, for messages."""
        self.name, self.output, self._names = name, output, output.schema.names

    @abstractmethod
    def _pieces(self, rows: pa.RecordBatch) -> Iterator[Piece]: ...

    def pieces(self, rows: pa.RecordBatch) -> Iterator[Piece]:
        """Yield one or more pieces of bounded size, with the output's columns. Only `Exploding` gives several."""
        with naming_step(self.name):
            yield from self._pieces(rows)

    def _with(self, rows: pa.RecordBatch, made: Mapping[str, Array]) -> pa.RecordBatch:
        """Return the output's columns, from among those that were made and those of the rows."""
        if not made:
            return rows.select(self._names)
        return pa.record_batch([made[name] if name in made else rows[name] for name in self._names], names=self._names)


def computed_by(plan: Plan, rows: pa.RecordBatch) -> tuple[pa.RecordBatch, Array | None]:
    """Return the rows with a plan's computed columns, and the value of its `where`."""
    computed = plan.rules.computed(rows)
    wanted, broken = plan.rules.wanted(computed)
    if broken:
        raise InputError(broken[min(broken)])
    return computed.batch, wanted


class Filtering(RowStep):
    def __init__(self, name: str, output: RowType, plan: Plan) -> None:
        super().__init__(name, output)
        self._plan = plan

    def _pieces(self, rows: pa.RecordBatch) -> Iterator[Piece]:
        wanted, rows = computed_by(self._plan, rows)[1], rows.select(self._names)
        assert wanted is not None
        kept = np.flatnonzero(is_true(wanted))
        yield Piece(rows) if len(kept) == len(rows) else Piece(take_rows(rows, int64_array(kept)), kept)


class Computing(RowStep):
    """Adds, replaces, reorders and drops columns. A maker sees the input, and the new columns of earlier makers."""

    def __init__(self, name: str, output: RowType, makers: Sequence[Maker] = ()) -> None:
        super().__init__(name, output)
        self._makers = makers

    def _pieces(self, rows: pa.RecordBatch) -> Iterator[Piece]:
        made, seen = dict[str, Array](), rows
        for maker in self._makers:
            seen = with_new_columns(seen, made)
            made |= maker(seen)
        yield Piece(self._with(rows, made))


def with_new_columns(rows: pa.RecordBatch, columns: Mapping[str, Array]) -> pa.RecordBatch:
    """Add those of the columns that the rows lack."""
    for name, values in columns.items():
        if rows.schema.get_field_index(name) < 0:
            rows = rows.append_column(name, values)
    return rows


class Conforming(RowStep):
    """Gives exactly the output's types."""

    def _pieces(self, rows: pa.RecordBatch) -> Iterator[Piece]:
        yield Piece(self.output.conformed(rows))


class Exploding(RowStep):
    def __init__(self, name: str, output: RowType, column: str, as_lists: Callable[[Array], Array], order: str) -> None:
        """`order` is the hidden column for each item's position in its list."""
        super().__init__(name, output)
        self._column, self._as_lists, self._order = column, as_lists, order

    def _pieces(self, rows: pa.RecordBatch) -> Iterator[Piece]:
        lists: Any = self._as_lists(read_column(rows, find_column(rows.schema, self._column)))
        lengths, items = numbers_of(pc.list_value_length(lists).cast(INT64).fill_null(0), np.int64), lists.flatten()
        origins, starts = np.repeat(np.arange(len(rows)), lengths), np.cumsum(lengths) - lengths
        repeated = rows.select([name for name in self._names if name not in (self._column, self._order)])
        most = rows_that_fit(row_bytes(repeated), BATCH_ROWS)
        for first in range(0, max(len(items), 1), most):
            own = origins[first : first + most]
            made = {self._column: items[first : first + most]}
            if self._order in self._names:
                made[self._order] = int64_array(np.arange(first, first + len(own)) - starts[own])
            yield Piece(self._with(take_rows(repeated, int64_array(own)), made), own, first + most >= len(items))


def lists_of(item: pa.DataType) -> Callable[[Array], Array]:
    """Return a function that converts any kind of list of such items, or a column of nulls, to one kind."""
    type = pa.large_list(item)
    return lambda lists: laid_out(lists, type)


def through(steps: Sequence[RowStep], rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield what some steps make of a batch, in pieces that have rows."""
    if not steps:
        yield rows
        return
    for piece in steps[0].pieces(rows):
        if len(piece.rows):
            yield from through(steps[1:], piece.rows)


def batches_of(rows: pa.Table | None) -> list[pa.RecordBatch]:
    """Return a table as few batches, since each costs some calls for every step."""
    return [] if rows is None else long_batches(rows)


class RowStepsNode(Stateless, Operator[pa.Table, pa.Table]):
    """Takes tables through some steps, after every row has been judged."""

    scope = Scope.ANY_ROWS

    def __init__(self, source: Source, steps: Sequence[RowStep]) -> None:
        super().__init__(source)
        self._steps = steps

    def operator(self, context: Context) -> "RowStepsNode":
        return self

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[pa.Table]]:
        latest = None
        for batch in batches_of(message.rows):
            for rows in through(self._steps, batch):
                if latest is not None:
                    yield Message(latest, NO_STEPS, False)
                latest = pa.Table.from_batches([rows])
        yield Message(latest, message.steps, message.last)
