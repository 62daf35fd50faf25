"""The operators that turn results, or joined rows, into the events of a further stage of windows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, nulls_of, numbers_of
from engine._arrow.rows import long_batches, take_table
from engine._errors import InputError
from engine._graph import contract
from engine._graph.contract import Context, KeyedRows, Message, Operator
from engine._graph.node import Node, Source
from engine._graph.order import ResultOrder
from engine._graph.tables import StateTable, TableRows
from engine._join.plan import JoinPlan
from engine._operators.results import comparable, order_of
from engine._operators.window_rows import WindowRows
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.prepare import Preparer
from engine._run.steps import CLOCK, NO_STEPS, WATERMARK, Moment, Steps
from engine._run.widening import widened_times
from engine._sources.contract import BATCH_ROWS, Chunk
from engine._spec.joins import sees_order
from engine._spec.options import STAGE_TIME
from engine._spec.quantities import NANOS
from engine._spec.windows import Session

_TABLE_BYTES = 1 << 14
"""About what a table costs besides its values."""


class _AsEventsNode(Node):
    """A node whose watermark trails that of its input, so that none of its rows is late for the `later` stage."""

    def __init__(self, source: Source, later: Plan) -> None:
        super().__init__(source)
        self.later = later
        self.gives: WindowRows = WindowRows(later)

    def events(self, batch: pa.RecordBatch, preparer: Preparer) -> Iterator[KeyedRows]:
        for first in range(0, batch.num_rows, BATCH_ROWS):
            for prepared in preparer.prepare(Chunk(batch[first : first + BATCH_ROWS])):
                if prepared.validation is not None and prepared.validation.fault is not None:
                    raise InputError(f"In a row that then takes, {prepared.validation.fault.cause}")
                yield self.gives.rows_of(prepared)

    def _in_later_ticks(self, steps: Steps, times: Int64s, tick: int) -> Steps:
        """Return steps for the later stage, given its watermark and clock for each in ticks of so many nanoseconds."""
        if (factor := tick // self.later.timing.tick) > 1:
            times = times.clip(-(END // factor), (END - 1) // factor) * factor
        # A row at the very end of a session still joins it.
        times[:, 0] -= isinstance(self.later.job.window, Session) & (times[:, 0] > UNSET)
        given = steps[:, WATERMARK:]
        times = np.where((given == UNSET) | (given == END), given, times)
        return np.column_stack([np.zeros(len(steps), np.int64), times])


class WindowsAsEventsNode(_AsEventsNode):
    """Each window becomes an event one tick before its end."""

    def __init__(self, source: Source, plan: Plan) -> None:
        assert plan.next is not None
        super().__init__(source, plan.next)
        self.plan, self.order = plan, ResultOrder(plan.job.emit == "final", sees_order(plan.next.job))

    def operator(self, context: Context) -> "WindowsAsEvents":
        return WindowsAsEvents(self, context)

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        timing, times = self.plan.timing, steps[:, WATERMARK:].copy()
        times[:, 0], tick = timing.expiry(times[:, 0]), NANOS[timing.bound_unit]
        return self._in_later_ticks(steps, times // (tick // timing.tick), tick)

    def next_due(self, watermark: int) -> int:
        """Return the watermark of its input before which no window ends, given that of the later stage."""
        later, timing = self.later, self.plan.timing
        if later.next is not None or isinstance(later.job.window, Session) or watermark == UNSET:
            return UNSET
        ends = later.timing.windows_after(watermark)[1]
        return timing.expires_at(int(ends[0]) * later.timing.tick // timing.tick) if len(ends) else END


class WindowsAsEvents(Operator[pa.Table, KeyedRows]):
    """Holds results back while no later window is due, since a batch of ten rows costs much as one of a thousand."""

    def __init__(self, node: WindowsAsEventsNode, context: Context) -> None:
        self._node, self._due, self._preparer = node, UNSET, Preparer(node.later, has_limit=context.has_limit)
        self._held, self._held_bytes = list[pa.Table](), 0

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[KeyedRows]]:
        node, steps = self._node, NO_STEPS
        if message.rows is not None:
            self._held.append(message.rows)
            self._held_bytes += message.rows.get_total_buffer_size() + _TABLE_BYTES
        if len(message.steps) and message.steps[-1, WATERMARK] >= self._due:
            # The step before the end of the input matters to `fill`.
            steps = node.output_steps(message.steps if node.later.shows_steps else message.steps[-2:], (), END)
            self._due = node.next_due(int(steps[-1, WATERMARK]))
        if len(steps) or self._held_bytes >= contract.OUTPUT_BYTES:
            yield from self.flush()
        yield Message(None, steps, message.last)

    def flush(self) -> Iterator[Message[KeyedRows]]:
        if not self._held:
            return
        results, self._held, self._held_bytes = pa.concat_tables(self._held), [], 0
        if key := self._node.plan.job.key:
            results = take_table(results, order_of([comparable(results, name) for name in ("window_end", *key)]))
        for batch in results.combine_chunks().to_batches():
            ends = batch["window_end"]
            batch = batch.append_column(STAGE_TIME, int64_array(numbers_of(ends, np.int64) - 1, ends.type))
            yield from (Message(rows, NO_STEPS, False) for rows in self._node.events(batch, self._preparer))


class JoinedAsEventsNode(_AsEventsNode):
    """Joined rows have no clock, so the highest of their times stands in for it."""

    def __init__(self, source: Source, plan: JoinPlan, table: str) -> None:
        assert plan.later is not None
        super().__init__(source, plan.later)
        self.plan, self.table = plan, table
        self.fills = any(job.fill is not None for job in (plan.later.job, *plan.later.later))

    def operator(self, context: Context) -> "JoinedAsEvents":
        return JoinedAsEvents(self, context)

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        return self._in_later_ticks(steps, steps[:, WATERMARK:].copy(), self.plan.timing.tick)

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        return {self.table: StateTable(pa.schema({"time": pa.int64()}))}

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        return pa.record_batch({"time": widened_times(rows["time"], earlier.later, self.later)})


class JoinedAsEvents(Operator[pa.Table, KeyedRows]):
    def __init__(self, node: JoinedAsEventsNode, context: Context) -> None:
        self._node, self._watermark, self._clock = node, context.reached[0][0], UNSET
        self._preparer = Preparer(node.later, has_limit=context.has_limit)

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[KeyedRows]]:
        node, steps = self._node, NO_STEPS
        for batch in () if message.rows is None else long_batches(message.rows):
            for field in node.later.schema:
                if field.name not in node.plan.columns and field.name != STAGE_TIME:  # Its side has never come.
                    batch = batch.append_column(field, nulls_of(batch.num_rows, field.type))
            for rows in node.events(batch, self._preparer):
                self._clock = max(self._clock, _core.extent(rows.columns.times.events)[1])
                yield Message(rows, NO_STEPS, False)
        if len(later := message.steps[message.steps[:, WATERMARK] > self._watermark]):
            # The step before the end of the input matters to `fill`.
            self._watermark = int(later[-1, WATERMARK])
            steps = node.output_steps(later[-2:] if node.fills else later[-1:], (), END)
            steps[:, CLOCK] = self._clock
        yield Message(None, steps, message.last)

    def dump(self) -> Iterator[TableRows]:
        if self._clock != UNSET:
            yield self._node.table, pa.record_batch({"time": int64_array(np.array([self._clock]))})

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        self._clock = _core.extent(rows["time"])[1]
