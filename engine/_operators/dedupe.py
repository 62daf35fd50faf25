"""The operator that drops a row if an earlier one with the same key and values is remembered."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import take_rows
from engine._graph.contract import Context, In, KeyedRows, Losses, Message, Operator, late_among
from engine._graph.node import Deferral, Node, Scope, Source, StepUse
from engine._graph.tables import StateTable, TableRows
from engine._kernels.base.columns import Column
from engine._operators.dedupe_memory import CAUSE_OF_SIZE, DedupeMemory, DedupeRules
from engine._plan.inputs import value_getter
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.counts import Counts, Size
from engine._run.steps import NO_STEPS, POSITION, WATERMARK, Steps
from engine._spec.options import STAGE_TIME


class RememberingNode(Node):
    scope, step_use = Scope.ONE_KEY, StepUse.AT_ROWS

    def __init__(self, source: Source, rules: DedupeRules, table: str) -> None:
        super().__init__(source)
        self.rules, self.plan, self.table = rules, rules.plan, table

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        return {self.table: self.rules.state_table()}

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        return self.rules.converted(rows, earlier.rules)

    def cause_of_size(self, size: Size) -> str:
        return CAUSE_OF_SIZE

    def may_emit(self, deferral: Deferral) -> bool:
        return False


class Remembering(Operator[In, In], Generic[In]):
    def __init__(self, node: RememberingNode, context: Context) -> None:
        self._table, self._memory = node.table, DedupeMemory(node.rules, context.reached[0][0], context.disk)
        self._losses: list[Losses] = []

    def _advance(self, steps: Steps) -> None:
        if len(steps):
            self._memory.advance(int(steps[-1, WATERMARK]))

    def take_losses(self) -> Sequence[Losses]:
        losses, self._losses = self._losses, []
        return losses

    @property
    def size(self) -> Size:
        return Size(0, self._memory.kernel.state_bytes)

    def dump(self) -> Iterator[TableRows]:
        return ((self._table, rows) for rows in self._memory.dump())

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        self._memory.load(rows)

    def make_room(self) -> bool:
        self._memory.make_room()
        return True


def _own_marks(times: Int64s) -> Int64s:
    """Make each row its own watermark. The kernel then marks a duplicate with END, and does not drop it."""
    return np.repeat(times, 2).reshape(-1, 2)


class DedupeNode(RememberingNode):
    """Dedupes the rows on their way into a job's windows."""

    def __init__(self, source: Source, plan: Plan, table: str) -> None:
        self.goes_by_own_times = plan.job.time == STAGE_TIME
        """After windows or a join no row is late, so the rows' own times decide and the watermark only frees memory."""
        super().__init__(source, DedupeRules(plan, knows_windows=not self.goes_by_own_times), table)
        self.gives = source.gives

    def operator(self, context: Context) -> "Dedupe":
        return Dedupe(self, context)


class Dedupe(Remembering[KeyedRows]):
    """Drops duplicates. It also reports the next operator's losses, as it needs them to tell which rows were late."""

    def __init__(self, node: DedupeNode, context: Context) -> None:
        super().__init__(node, context)
        self._node, self._consumer = node, context.consumer

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[KeyedRows]]:
        remembered, steps, rows = self._memory.kernel, message.steps, message.rows
        if rows is not None:
            (batch, positions, _), done, total = rows, 0, rows.count_of_rows
            values, marks = (batch.lanes[lane] for lane in self._node.plan.dedupe_lanes), batch.marks
            columns = (*batch.keys, *values)
            self._memory.recall(columns, batch.rows)
            if self._node.goes_by_own_times:
                marks = _own_marks(self._node.edge().times_of(rows.columns))
            while done < total:
                kept, done = remembered.sift(columns, batch.times, batch.edges, positions, steps, done, marks)
                if marks is not None and self._node.goes_by_own_times:
                    kept = kept[marks[kept, 0] != END]
                if duplicates := remembered.duplicates:
                    self._losses.append(Losses(self._node.log, Counts(filtered=duplicates, duplicates=duplicates)))
                    remembered.duplicates = 0
                if not remembered.in_doubt:
                    rows = rows.only(kept)
                    break
                reached = np.searchsorted(steps[:, POSITION], kept[-1], "right")
                yield Message(rows.only(kept), steps[:reached], False)
                assert self._consumer is not None
                steps, losses = steps[reached:], self._consumer.take_losses()
                self._losses += losses
                late = late_among(losses)
                remembered.settle(columns, batch.times, NO_STEPS[:, 0] if late is None else late.positions)
            else:
                rows = None
        self._advance(message.steps)
        yield Message(rows, steps, message.last)


def identities_of(plan: Plan, rows: pa.RecordBatch) -> tuple[Column, ...]:
    """Return the columns that identify each row, for a plan that has `dedupe` and no key."""
    return tuple(Column(value_getter(rows.schema, name, plan.values[name])(rows)) for name in plan.job.dedupe)


class SortedDedupeNode(RememberingNode):
    """Dedupes the tables that a sort gives, by the rows' own times. That sort's key must be what identifies a row."""

    step_use = StepUse.LAST

    def operator(self, context: Context) -> "SortedDedupe":
        return SortedDedupe(self, context)

    def edge(self, port: int = 0) -> Any:
        (sort,) = self.inputs
        assert isinstance(sort, Node)
        return sort.edge()


class SortedDedupe(Remembering[pa.Table]):
    def __init__(self, node: SortedDedupeNode, context: Context) -> None:
        super().__init__(node, context)
        self._plan = node.plan

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[pa.Table]]:
        batches = (
            [] if message.rows is None else [self._sifted(each) for each in message.rows.to_batches() if len(each)]
        )
        self._advance(message.steps)
        yield Message(pa.Table.from_batches(batches) if any(map(len, batches)) else None, message.steps, message.last)

    def _sifted(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        columns, times = identities_of(self._plan, rows), numbers_of(rows[STAGE_TIME], np.int64)
        self._memory.recall(columns, len(rows))
        self._memory.kernel.sift(
            columns, Column(int64_array(times)), None, None, NO_STEPS, 0, marks := _own_marks(times)
        )
        kept = np.flatnonzero(marks[:, 0] != END)
        return rows if len(kept) == len(rows) else take_rows(rows, int64_array(kept))
