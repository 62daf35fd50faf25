"""Puts a flow's rows on the edge of a keyed operator, from a log or from an earlier step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import empty_batch, take_rows
from engine._errors import InputError, naming_step
from engine._graph.contract import Context, KeyedRows, LateRows, Message, Operator
from engine._graph.edge import Edge, Inlet, steps_among
from engine._graph.node import Source, Stateless
from engine._graph.row_type import RowType
from engine._graph.ticks import steps_in_ticks, times_in_ticks
from engine._operators.key_by import CarriedRows
from engine._operators.row_steps import RowStep, batches_of
from engine._plan.inputs import Carrier
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Counts
from engine._run.intake import Scanned
from engine._run.prepare import Prepared, Preparer
from engine._run.steps import CLOCK, NO_STEPS, POSITION, WATERMARK, Moment, Steps
from engine._sources.contract import Chunk
from engine._spec.windows import Session


class Entry(ABC):
    """Converts batches to the keyed rows of one edge. Threads share it."""

    edge: Edge

    def __init__(self, name: str, rows: RowType) -> None:
        """`name` is that of the flow's step, for messages."""
        self.name, self.input, self.tick = name, rows, rows.tick

    @abstractmethod
    def _keyed(self, rows: pa.RecordBatch) -> KeyedRows: ...

    def keyed(self, rows: pa.RecordBatch) -> KeyedRows:
        with naming_step(self.name):
            return self._keyed(rows)

    def own_steps(self, steps: Steps) -> Steps:
        """Convert steps to the ticks of the edge, which may be finer than those of its rows."""
        return steps_in_ticks(steps, self.input.tick, self.tick)

    def in_batches(self, rows: pa.RecordBatch, steps: Steps) -> Iterator[tuple[int, KeyedRows, Steps]]:
        """Yield keyed rows of bounded size, each with the position of its first row and its share of the steps."""
        for first, batch, own in self.edge.in_batches(rows, self.own_steps(steps)):
            assert batch is not None
            yield first, self.keyed(batch), own


class CarriedEntry(Entry):
    def __init__(self, name: str, rows: RowType, edge: CarriedRows) -> None:
        super().__init__(name, rows)
        self.edge = edge

    def _keyed(self, rows: pa.RecordBatch) -> KeyedRows:
        return self.edge.restored(self.input.conformed(rows))


class PreparedEntry(Entry):
    """Prepares the rows by the plan of a window or of a join's side, as if they were a log's."""

    def __init__(self, name: str, rows: RowType, plan: Plan, edge: Edge) -> None:
        super().__init__(name, rows)
        self.plan, self.edge, self.tick = plan, edge, plan.timing.tick
        self._preparer = Preparer(plan, most_rows=END)

    def _keyed(self, rows: pa.RecordBatch) -> KeyedRows:
        (prepared,) = self._preparer.prepare(Chunk(rows))
        if prepared.validation is not None and prepared.validation.fault is not None:
            raise InputError(f"In one of its rows, {prepared.validation.fault.cause}")
        return self.edge.rows_of(prepared)


class EntryNode(Stateless, Operator[pa.Table, KeyedRows]):
    """Converts the tables of an earlier step, among which no row is late."""

    def __init__(self, source: Source, entry: Entry) -> None:
        super().__init__(source)
        self._entry, self.gives = entry, entry.edge
        self._is_session = isinstance(entry, PreparedEntry) and isinstance(entry.plan.job.window, Session)

    def operator(self, context: Context) -> "EntryNode":
        return self

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        """The step before the end of the input matters to `fill`. The watermark stands in for a clock."""
        steps = self._entry.own_steps(steps[-2:]).copy()
        is_finite = (steps[:, WATERMARK] > UNSET) & (steps[:, WATERMARK] < END)
        steps[:, POSITION], steps[:, CLOCK] = 0, np.where(is_finite, steps[:, WATERMARK], UNSET)
        if self._is_session:  # A row at the very end of a session still joins it.
            steps[:, WATERMARK] -= is_finite
        return steps

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[KeyedRows]]:
        for batch in batches_of(message.rows):
            yield from (Message(rows, NO_STEPS, False) for _, rows, _ in self._entry.in_batches(batch, NO_STEPS))
        yield Message(None, self.output_steps(message.steps, (), END) if len(message.steps) else NO_STEPS, message.last)


class LogOrderEntryNode(EntryNode):
    """Converts the tables of the front for windows that judge rows as a job does, with each step in its place."""

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        return self._entry.own_steps(steps)

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[KeyedRows]]:
        for batch in batches_of(message.rows):
            yield from (Message(rows, steps, False) for _, rows, steps in self._entry.in_batches(batch, message.steps))
        yield Message(None, self._entry.own_steps(message.steps) if message.rows is None else NO_STEPS, message.last)


class _Entered(NamedTuple):
    """What `LogInlet.rows_of` hands to `admit`, in place of the rows' columns."""

    keyed: KeyedRows
    rows: pa.RecordBatch
    origins: Int64s | None


class LogInlet(Inlet):
    """Takes a log's rows through the steps before its first that keeps state, on any thread.

    A fault in these steps therefore changes nothing. None of them may give several rows for one.
    """

    def __init__(self, rows: RowType, steps: Sequence[RowStep], entry: Entry, flow_tick: int) -> None:
        """`rows` is the type of the log's own rows, whose one column of order, if any, is each row's number."""
        self._type, self._steps, self._entry, self._flow_tick = rows, steps, entry, flow_tick
        self.drops_late_rows = entry.edge.drops_late_rows
        self._carrier: tuple[pa.Schema, Carrier] | None = None

    def _rows(self, prepared: Prepared) -> pa.RecordBatch:
        given, known, type = prepared.rows, self._carrier, self._type
        assert given is not None
        if known is None or not given.schema.equals(known[0]):
            known = self._carrier = given.schema, Carrier(given.schema, type.columns)
        carried = known[1].columns(given)
        columns = carried if isinstance(carried, list) else carried.columns
        if columns and prepared.validation is not None and prepared.validation.passed is not None:
            columns = take_rows(
                pa.record_batch(columns, type.columns.names), int64_array(prepared.validation.passed)
            ).columns
        times = numbers_of(prepared.times.events, np.int64)
        times_in_ticks(times, type.tick, self._flow_tick)  # It raises for a time that later steps cannot count.
        # The times stand in for the rows' numbers, which are not known until the scan.
        hidden = [int64_array(times, type.time_type), *(int64_array(times) for _ in type.order)]
        return pa.record_batch([*columns, *hidden], names=type.schema.names)

    def rows_of(self, prepared: Prepared) -> KeyedRows:
        rows, origins = self._rows(prepared), None
        for step in self._steps:
            if not len(rows):
                break
            ((rows, kept, _),) = step.pieces(rows)
            if kept is not None:
                origins = kept if origins is None else origins[kept]
        rows = rows if len(rows) else empty_batch(self._entry.input.schema)
        keyed = self._entry.keyed(rows)
        return KeyedRows(keyed.batch, None, _Entered(keyed, rows, origins))

    def admit(self, rows: KeyedRows, scanned: Scanned, watermark: int) -> tuple[KeyedRows, LateRows | None]:
        keyed, batch, origins = rows.columns
        assert scanned.prepared is not None
        if origins is not None:
            scanned.counts += Counts(filtered=len(scanned.prepared.times.events) - len(origins))
            scanned.steps, scanned.origins = steps_among(origins, scanned.steps), origins
        if len(self._entry.input.order):
            numbers = np.arange(len(batch)) if origins is None else origins
            numbers = int64_array(scanned.prepared.in_chunk(numbers) + scanned.first_row)
            name = self._entry.input.order.names[0]
            keyed = self._entry.keyed(batch.set_column(batch.schema.get_field_index(name), name, numbers))
        return self._entry.edge.admit(keyed, scanned, watermark)
