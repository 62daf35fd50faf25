"""Prepares batches in a few compiled calls, if their columns need no conversion and all their times are valid.

This is a shortcut past `Preparer`, which takes every batch that is declined here and explains any fault.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Self, TypeAlias

import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.columns import search_fields
from engine._arrow.rows import take
from engine._arrow.types import Array, logical_type
from engine._errors import InputError
from engine._kernels.base.columns import Column, ColumnPicker
from engine._kernels.base.gather import gather_columns
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._plan.timing import gap_column, time_columns
from engine._run.checks import kept_by, time_limits

PlainRows: TypeAlias = tuple[_core.Batch, Int64s | None, tuple[Column, ...]]
"""The rows that `where` keeps, their positions in their batch unless it keeps all, and their columns."""


def _positions(schema: pa.Schema, names: Sequence[str]) -> list[int] | None:
    """Return the positions of these columns, or None unless all are at the top level."""
    paths = [search_fields(schema, name) or () for name in names]
    return [path[0] for path in paths] if all(len(path) == 1 for path in paths) else None


def _needs_conversions(plan: Plan) -> bool:
    job, text = plan.job, plan.text
    if not plan.decided or plan.undecided or text.converted or text.timed or job.ambiguous == "infer":
        return True
    if gap_column(job) or "mark" in time_columns(job) or job.align or plan.timing.calendar:
        return True
    return any(lane.convert for lane in plan.lanes)


class PlainReader:
    """Reads batches of one schema, whose types are those of the plan."""

    def __init__(self, plan: Plan, schema: pa.Schema, computed: pa.Schema, read: list[int], carried: list[int]) -> None:
        """The kernels take the columns at the positions `read` of the `computed` schema."""
        job, self._plan = plan.job, plan
        self._rules = plan.rules if plan.rules.computes or job.where or plan.rules.untyped else None
        self._computed, self._read, self._carried = computed, read, carried
        self._picker, self._types = ColumnPicker(computed, read), [computed.types[at] for at in read]
        self._maker = _core.BatchMaker(time_limits(plan), len(job.key), bool(job.arrival), bool(job.partition))
        self._carried_picker = ColumnPicker(schema, carried)
        self._has_carried_types = [schema.types[at] for at in carried] == plan.carried.types
        are_read = self._has_carried_types and self._rules is None and len(carried) > 1 and set(carried) <= set(read)
        self._carried_among_read: Callable[[tuple[Column, ...]], tuple[Column, ...]] | None = None
        if are_read:
            self._carried_among_read = itemgetter(*map(read.index, carried))

    @classmethod
    def of(cls, plan: Plan, schema: pa.Schema, computed: pa.Schema) -> Self | None:
        """Return a reader, if one can serve. `Preparer` must have made rows of the `computed` schema from such rows."""
        job, timing = plan.job, plan.timing
        if _needs_conversions(plan):
            return None
        values = [*filter(None, [job.partition]), *job.key, *(lane.columns[0] for lane in plan.lanes)]
        times = time_columns(job)
        read, carried = _positions(computed, [*times.values(), *values]), _positions(schema, plan.carried.names)
        if read is None or carried is None or not plan.values.keys() >= set(values):
            return None
        types = [computed.types[at] for at in read]
        tests = [timing.readers[role].holds_ticks(type, timing.unit) for role, type in zip(times, types, strict=False)]
        tests += [
            plan.values[name].reads_in_place(type) for name, type in zip(values, types[len(times) :], strict=True)
        ]
        tests += [
            logical_type(schema.types[at]) == logical_type(type)
            for at, type in zip(carried, plan.carried.types, strict=True)
        ]
        return cls(plan, schema, computed, read, carried) if all(tests) else None

    def read(self, batch: pa.RecordBatch) -> PlainRows | None:
        """Return None to decline the batch."""
        try:
            columns, kept = (self._picker.pick(batch), None) if self._rules is None else self._after_rules(batch)
        except (InputError, ValueError, MemoryError, pa.ArrowException):
            return None
        if columns is None or (rows := self._maker.make(columns)) is None:
            return None
        return rows, kept, columns

    def _after_rules(self, batch: pa.RecordBatch) -> tuple[tuple[Column, ...] | None, Int64s | None]:
        assert self._rules is not None
        rows = self._rules.computed(batch)
        wanted, broken = self._rules.wanted(rows)
        batch = rows.batch
        if broken or not batch.schema.equals(self._computed):
            return None, None
        columns, kept = self._picker.pick(batch), None if wanted is None else kept_by(wanted)
        if kept is None or len(kept) == batch.num_rows:
            return columns, None
        arrays = gather_columns(columns, self._types, kept)
        return tuple(map(Column, arrays or [take(batch.column(at), int64_array(kept)) for at in self._read])), kept

    def carried_columns(self, batch: pa.RecordBatch, read: PlainRows) -> tuple[Column, ...] | None:
        """Return the columns that `late` shows, if the batch has them in exactly those types."""
        if self._carried_among_read is not None:
            return self._carried_among_read(read[2])
        return self._carried_picker.pick(batch) if self._has_carried_types else None

    def carried(self, batch: pa.RecordBatch, positions: Int64s) -> list[Array]:
        """Return the columns that `late` shows of the rows at these positions."""
        return take_carried([batch.column(at) for at in self._carried], positions, self._plan.carried)
