"""Describes the rows that pass between the steps of a flow."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import read_column, search_fields
from engine._arrow.layouts import laid_out
from engine._arrow.rows import plain
from engine._arrow.types import is_text
from engine._errors import InputError
from engine._plan.plan import Plan
from engine._spec.lookups import lookup_of
from engine._spec.options import STAGE_TIME, Options
from engine._spec.quantities import NANOS
from engine._times.spelling import ColumnType

Sample: TypeAlias = Callable[[], pa.RecordBatch | None]
"""Returns some rows that resemble those to come, or None if the run has seen none."""


def no_sample() -> None:
    return None


class FromLog(NamedTuple):
    """Tells how the rows at some step follow from those of their log, where that takes no state."""

    log: int
    sample: Sample
    """Some rows of the log."""
    rows: Callable[[pa.RecordBatch], Iterable[pa.RecordBatch]]
    """Takes rows of the log to this step. The result includes any that an earlier step drops as late or repeated."""


@dataclass(frozen=True)
class RowType:
    """The type of the rows after one step. Only an operator with state can count on batches without dictionaries."""

    columns: pa.Schema
    """The columns that users see."""
    time_type: Any
    """The type of the event time. Its unit is the flow's tick, in which steps of time are counted too."""
    has_time: bool = True
    """Whether the rows carry their event time, as the hidden column STAGE_TIME. They do if a later step needs it."""
    order: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """Hidden columns that order the rows of one time, ascending and with nulls last, if a later step needs that."""
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    """What each column means beyond its Arrow type, with the rules of its log for times."""
    guessed: frozenset[str] = frozenset()
    """The columns whose types a text source has guessed."""
    is_open: bool = False
    """Whether the rows come from a log that has shown no types, so that any column which they lack counts as null."""
    sample: Sample = no_sample
    """Only planning reads the sample, to learn what text holds. Its values that take state to compute are null."""
    from_log: FromLog | None = None
    """If this is set, a step can wait for the first values of a text before it settles that text's type."""

    @cached_property
    def schema(self) -> pa.Schema:
        time = [pa.field(STAGE_TIME, self.time_type)] if self.has_time else []
        return pa.schema([*self.columns, *time, *self.order])

    @property
    def tick(self) -> int:
        """The nanoseconds in a tick."""
        return NANOS[self.time_type.unit]

    def conformed(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return the columns of `schema`, in exactly its types."""
        if rows.schema.equals(self.schema):
            return rows
        try:
            arrays = [laid_out(rows.column(each.name), each.type) for each in self.schema]
        except pa.ArrowInvalid as error:
            raise InputError(f"A value does not fit the type of its column: {error}. Convert it to a float.") from None
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def without_hidden(self) -> Self:
        return replace(self, has_time=False, order=pa.schema([]))

    def only(self, names: Collection[str]) -> Self:
        """Return the type without the visible columns that are not named."""
        return replace(self, columns=pa.schema([each for each in self.columns if each.name in names]))

    def derived(self, columns: pa.Schema, copied: Mapping[str, str], types: Mapping[str, ColumnType] = {}) -> Self:
        """Return the type of rows that a step makes from these, with the same hidden columns.

        `copied` maps each of the new `columns` whose values come from one of these rows' columns to that column.
        `types` are those of the others.
        """
        inherited = {name: self.types[source] for name, source in copied.items() if source in self.types}
        for path, type in self.types.items():
            if holder := "." in path and lookup_of(path, copied.values()):
                inherited |= {name + path[len(holder) :]: type for name, source in copied.items() if source == holder}
        guessed = frozenset(name for name, source in copied.items() if source in self.guessed)
        sample = cache(lambda: _copied_sample(self.sample(), columns, copied))
        inherited |= types
        return replace(self, columns=columns, types=inherited, guessed=guessed, sample=sample, from_log=None)


def _copied_sample(rows: pa.RecordBatch | None, columns: pa.Schema, copied: Mapping[str, str]) -> pa.RecordBatch | None:
    if rows is None:
        return None
    arrays = {each.name: nulls_of(len(rows), each.type) for each in columns}
    for name, source in copied.items():
        if name in arrays and (path := search_fields(rows.schema, source)) is not None:
            values = plain(read_column(rows, path))
            if values.type == arrays[name].type or (is_text(values.type) and is_text(arrays[name].type)):
                arrays[name] = values
    return pa.record_batch(arrays)


StagePlanner: TypeAlias = Callable[[Options, RowType], Plan]
"""Fits options whose time is STAGE_TIME to some rows. What the plan learns is saved with the run.

Each step has its own planner, and must make the same calls in the same order whenever it is planned.
"""
