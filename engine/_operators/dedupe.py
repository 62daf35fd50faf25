"""The operator that drops a row if an earlier one with the same key and values is remembered."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array, numbers_of, view_of
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import take_rows
from engine._graph.contract import Context, KeyedRows, Losses, Message, Operator, late_among
from engine._graph.node import Deferral, Node, Read, Scope, StepUse
from engine._graph.tables import StateTable, TableRows
from engine._kernels.base.columns import Column
from engine._kernels.stages.dedupe import Remembered
from engine._operators.shelves import in_blocks
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.counts import Counts, Size
from engine._run.steps import NO_STEPS, POSITION, START, WATERMARK
from engine._run.widening import converting, widened_keys, widened_times
from engine._spec.options import STAGE_TIME
from engine._spec.windows import Session

_BLOCKS_IN_ROOM = 16


class DedupeNode(Node):
    scope, step_use = Scope.ONE_KEY, StepUse.AT_ROWS

    def __init__(self, source: Node | Read, plan: Plan, table: str) -> None:
        super().__init__(source)
        self.plan, self.table, self.gives = plan, table, self.edge()
        values = (plan.values[name] for name in plan.job.dedupe)
        self.saved_types = [each.as_saved() for each in (*plan.keys, *values)]
        self.goes_by_own_times = plan.job.time == STAGE_TIME
        """After windows or a join no row is late, so the rows' own times decide and the watermark only frees memory."""

    def operator(self, context: Context) -> "Dedupe":
        return Dedupe(self, context)

    def own_keys(self, rows: KeyedRows) -> Sequence[Column]:
        """Return the keys by which rows are remembered, in the types of its plan."""
        return rows.batch.keys

    def new_memory(self, watermark: int) -> Remembered:
        """Return an empty set of rows. A row that is late for the windows is not remembered, so it must know them."""
        timing, window, width = self.plan.timing, self.plan.job.window, len(self.edge().keys)
        grid, least_gap = None, 1
        if not (self.goes_by_own_times or self.edge().drops_late_rows):
            if not isinstance(window, Session):
                grid = timing.grid()
            elif window.within is None:
                least_gap = timing.span(window.gap, 1)
        sizes = [each.size for each in self.saved_types]
        settings = grid, least_gap, timing.lateness_rule, timing.dedupe_span(), watermark
        return Remembered(sizes[:width], sizes[width:], *settings)

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        schema = Dedupe(self, Context([START])).state().schema
        return {self.table: StateTable.with_keys(schema, len(self.edge().keys))}

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        old, new, width = earlier.plan, self.plan, len(self.edge().keys)
        with converting("the rows that dedupe remembers"):
            columns = list(map(widened_keys, rows.columns, old.keys, new.keys))
            for at, name in enumerate(new.job.dedupe, width):
                columns.append(widened_keys(rows.column(at), old.values[name], new.values[name]))
            return pa.record_batch([*columns, widened_times(rows["time"], old, new)], names=rows.schema.names)

    def cause_of_size(self, size: Size) -> str:
        return (
            "the rows that dedupe remembers. A watermark that moves lets it forget them: try bounded(...), "
            "or a shorter dedupe_for"
        )

    def may_emit(self, deferral: Deferral) -> bool:
        return False


class Dedupe(Operator[KeyedRows, KeyedRows]):
    """Drops duplicates. It also reports the next operator's losses, as it needs them to tell which rows were late."""

    def __init__(self, node: DedupeNode, context: Context) -> None:
        self._node, self._consumer, self._disk = node, context.consumer, context.disk
        self._watermark = context.reached[0][0]
        self._remembered = node.new_memory(self._watermark)
        self._losses: list[Losses] = []
        self._shelved: list[tuple[SavedBlock, SavedBlock, int]] | None = None
        """Blocks on disk, each sorted by a hash: the hashes, the rows and their highest time."""

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[KeyedRows]]:
        remembered, steps, rows = self._remembered, message.steps, message.rows
        if rows is not None:
            (batch, positions, _), done, total = rows, 0, rows.count_of_rows
            values, marks = (batch.lanes[lane] for lane in self._node.plan.dedupe_lanes), batch.marks
            columns = (*self._node.own_keys(rows), *values)
            if self._shelved:
                self._recall(columns, batch.rows)
            if self._node.goes_by_own_times:
                # Each row is its own watermark. The kernel then marks a duplicate with END, and does not drop it.
                marks = np.repeat(self._node.edge().times_of(rows.columns), 2).reshape(-1, 2)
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
        if len(message.steps):
            self._watermark = int(message.steps[-1, WATERMARK])
            remembered.advance(self._watermark)
        yield Message(rows, steps, message.last)

    def take_losses(self) -> Sequence[Losses]:
        losses, self._losses = self._losses, []
        return losses

    @property
    def size(self) -> Size:
        return Size(0, self._remembered.state_bytes)

    def state(self) -> pa.RecordBatch:
        """Return the rows that are remembered in memory."""
        (cells, times), width = self._remembered.dump(), len(self._node.edge().keys)
        names = [f"key{n}" if n < width else f"value{n - width}" for n in range(len(cells))]
        columns = [values.whole_from_cells(each) for values, each in zip(self._node.saved_types, cells, strict=True)]
        return pa.record_batch([*columns, int64_array(times)], names=[*names, "time"])

    def dump(self) -> Iterator[TableRows]:
        yield from ((self._node.table, block.batch()) for _, block, _ in self._shelved or ())
        yield self._node.table, self.state()

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        """Load remembered rows. Where a row has several copies, the highest time counts."""
        if self._shelved is None:
            self._remember(rows)
        else:
            self._shelve(rows)

    def _remember(self, rows: pa.RecordBatch) -> None:
        self._remembered.load(tuple(map(Column, rows.columns[:-1])), numbers_of(rows["time"], np.int64))

    def make_room(self) -> bool:
        assert self._disk is not None
        if 4 * self._remembered.state_bytes > self._disk.room:
            self._shelve(self.state())
            self._remembered = self._node.new_memory(self._watermark)
        return True

    def _shelve(self, state: pa.RecordBatch) -> None:
        assert self._disk is not None
        hashes, self._shelved = _core.key_hashes(tuple(state.columns[:-1]), state.num_rows), self._shelved or []
        order = np.argsort(hashes)
        with self._disk.scratch.writer() as writer:
            for part, rows in in_blocks(state, order, self._disk.room // _BLOCKS_IN_ROOM):
                highest = _core.extent(rows["time"])[1]
                self._shelved.append((writer.add(hashes[order[part]].tobytes()), writer.add(rows), highest))

    def _recall(self, columns: tuple[Column, ...], count: int) -> None:
        """Load from disk every remembered row that these keys and values may duplicate."""
        timing = self._node.plan.timing
        forgotten = int(timing.expiry(self._watermark)) - timing.dedupe_span()
        self._shelved = [each for each in self._shelved or () if each[2] > forgotten]
        wanted = np.sort(_core.key_hashes(columns, count))
        for index, block, _ in self._shelved:
            hashes = view_of(index.read(), np.uint64)
            near = wanted[np.searchsorted(wanted, hashes[0]) : np.searchsorted(wanted, hashes[-1], "right")]
            if len(found := near[hashes[np.searchsorted(hashes, near)] == near]):
                self._remember(
                    take_rows(block.batch(), int64_array(np.flatnonzero(np.isin(hashes, found, kind="sort"))))
                )
