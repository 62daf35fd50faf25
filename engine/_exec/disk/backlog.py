"""A segment whose state is on disk. Its rows wait there too, and give their results when the backlog is drained."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.rows import bytes_of, join_batches, plain
from engine._exec.disk.buckets import Bucket, Buckets, buffer_bytes, paths_of
from engine._exec.disk.episodes import CLOCK_NOTE, POSITION_NOTE, SUSPECT_NOTE, WATERMARK_NOTE, DeferredRows, Episode
from engine._exec.disk.merging import Queues
from engine._graph.contract import KeyedRows, LateRows, Losses
from engine._graph.edge import steps_among
from engine._graph.node import Deferral, StepUse
from engine._graph.order import ResultOrder
from engine._graph.segment import Segment
from engine._plan.inputs import take_carried
from engine._plan.timing import END
from engine._run.counts import EMPTY
from engine._run.scratch import Scratch
from engine._run.steps import CLOCK, NO_STEPS, POSITION, START, WATERMARK, Moment, Steps, moment_after, step_to

DescribeLate: TypeAlias = Callable[[LateRows], pa.Table]
"""Gives some rows of a batch as the table of late rows would show them."""
_MOST_HELD_BYTES, _MOST_PARTS = 16 << 20, 256
"""The limits on the steps and flags that stay in memory, and on the small batches that are gathered."""


class Drained(NamedTuple):
    """Part of what comes of draining a backlog. `late` has the number of its log."""

    rows: pa.Table | None = None
    late: tuple[int, pa.Table] | None = None
    losses: Sequence[Losses] = ()


class _Input:
    """Gathers the rows and the steps of one input until they are worth sharing out among the buckets."""

    def __init__(self, segment: Segment, port: int, reached: Moment) -> None:
        self._segment, self._port, self._edge, self._use = segment, port, segment.edges[port], segment.step_use(port)
        self.deferral, self._flushed_at = Deferral(reached, reached, END, False), reached
        self.has_own_watermarks = False
        self._late_schema: pa.Schema | None = None
        self._clear()

    def _clear(self) -> None:
        self._batches: list[pa.RecordBatch] = []
        self._steps: list[Steps] = []
        self._suspects: list[tuple[Int64s, pa.RecordBatch]] = []
        """The positions of the rows that may turn out late, and those rows as a result would show them."""
        self._rows = self.nbytes = 0

    @property
    def parts(self) -> int:
        return len(self._batches) + len(self._steps)

    def add(self, rows: pa.RecordBatch | None, steps: Steps, describe: DescribeLate | None) -> None:
        if rows is not None and rows.num_rows:
            self._find_suspects(rows, steps, describe)
            self._batches.append(rows)
            self.nbytes += bytes_of(rows)
        if len(steps):
            steps = steps[-2:] if self._use is StepUse.LAST else steps
            self._steps.append(steps + np.array([self._rows, 0, 0]))
            self.nbytes += steps.nbytes
            self.deferral = self.deferral._replace(after=moment_after(steps, START))
        self._rows += 0 if rows is None else rows.num_rows

    def _find_suspects(self, rows: pa.RecordBatch, steps: Steps, describe: DescribeLate | None) -> None:
        times, own, deferral = self._edge.times_of(rows), self._edge.own_watermarks(rows), self.deferral
        lowest, marks = int(times.min()), np.append(deferral.after[0], steps[:, WATERMARK])
        self.deferral = deferral._replace(lowest_time=min(deferral.lowest_time, lowest))
        self.has_own_watermarks = own is not None
        if describe is None or self._edge.drops_late_rows or (lowest >= marks[-1] and own is None):
            return
        watermarks = np.repeat(marks, np.diff(steps[:, POSITION], prepend=0, append=len(times)))
        if own is not None:
            watermarks = np.maximum(watermarks, own)
        if len(behind := np.flatnonzero(times < watermarks)):
            self.deferral = self.deferral._replace(has_rows_behind=True)
        if len(suspects := behind[times[behind] < self._edge.late_before(watermarks[behind])]):
            late = describe(LateRows(suspects, watermarks[suspects]))
            self._late_schema = late.schema
            self._suspects.append((suspects + self._rows, plain_batch(late)))
            self.nbytes += self._suspects[-1][1].get_total_buffer_size()

    def flush(self, scratch: Scratch) -> tuple[DeferredRows, pa.RecordBatch | None]:
        """Return what has been gathered. Each row notes the step in force, so that a bucket needs few of the steps."""
        steps = np.concatenate([step_to(*self._flushed_at), *self._steps])
        notes, lengths = dict[str, Int64s](), np.diff(steps[:, POSITION], append=self._rows)
        sees_all = self._use is StepUse.EVERY
        if sees_all or (self._use is StepUse.AT_ROWS and steps[0, WATERMARK] != steps[-1, WATERMARK]):
            notes[WATERMARK_NOTE] = np.repeat(steps[:, WATERMARK], lengths)
        if sees_all:
            notes[CLOCK_NOTE], notes[POSITION_NOTE] = np.repeat(steps[:, CLOCK], lengths), np.arange(self._rows)
        suspects, block = np.concatenate([NO_STEPS[:, 0], *(positions for positions, _ in self._suspects)]), None
        if len(suspects):
            notes[SUSPECT_NOTE] = np.zeros(self._rows, np.int64)
            notes[SUSPECT_NOTE][suspects] = np.arange(len(suspects))
            with scratch.writer() as writer:
                block = writer.add(join_batches([late for _, late in self._suspects]))
        rows = None
        if self._batches:
            rows = join_batches(self._batches)
            for name, values in notes.items():
                rows = rows.append_column(name, int64_array(values))
        self._clear()
        self._flushed_at, is_visible = self.deferral.after, self._segment.visible_steps(self._port, steps)
        is_visible[-2:] = True  # `fill` needs the step before the end of the input.
        return DeferredRows(steps[is_visible], sees_all, block, np.zeros(len(suspects), np.bool_)), rows

    def late_rows(self, deferred: DeferredRows) -> pa.Table:
        assert deferred.suspects is not None and self._late_schema is not None
        columns = take_carried(deferred.suspects.batch(), np.flatnonzero(deferred.is_late), self._late_schema)
        return pa.Table.from_arrays(columns, schema=self._late_schema)


def _described_among(positions: NDArray[np.int32], describe: DescribeLate, late: LateRows) -> pa.Table:
    return describe(late._replace(positions=positions[late.positions].astype(np.int64)))


def plain_batch(table: pa.Table) -> pa.RecordBatch:
    """Return a table of one chunk as a batch that can be joined with others."""
    return pa.record_batch([plain(column) for column in table.to_batches()[0].columns], names=table.column_names)


class Backlog:
    def __init__(
        self, segment: Segment, reached: Sequence[Moment], scratch: Scratch, limit: int, saved: Sequence[Bucket] = ()
    ) -> None:
        """Start at the times that the segment's inputs have `reached`, from any `saved` state."""
        self._segment, self._scratch = segment, scratch
        self.buckets = Buckets(segment, scratch, limit, saved)
        self.size = EMPTY
        """The size of the state when it was last drained."""
        self._inputs = [_Input(segment, port, each) for port, each in enumerate(reached)]
        self._episodes: list[Episode] = []
        self._held_bytes, self._has_drained, self._has_gathered = 0, False, False

    @property
    def reached(self) -> list[Moment]:
        return [each.deferral.after for each in self._inputs]

    def add(self, port: int, rows: KeyedRows | None, steps: Steps, describe: DescribeLate | None, room: int) -> None:
        """Let rows and their steps wait. `describe` is None if no row can be late."""
        portable = None if rows is None else self._segment.edges[port].portable(rows)
        positions = None if rows is None else rows.positions
        if describe is not None and positions is not None:
            describe = partial(_described_among, positions, describe)
        self.add_portable(port, portable, steps_among(positions, steps), describe, room)

    def add_portable(
        self, port: int, rows: pa.RecordBatch | None, steps: Steps, describe: DescribeLate | None, room: int
    ) -> None:
        self._inputs[port].add(rows, steps, describe)
        self._has_gathered, inputs = True, self._inputs
        if (
            sum(each.nbytes for each in inputs) >= buffer_bytes(room)
            or sum(each.parts for each in inputs) >= _MOST_PARTS
        ):
            self._flush()

    def _flush(self) -> None:
        if not self._has_gathered:
            return
        episode, rows = zip(*(each.flush(self._scratch) for each in self._inputs), strict=True)
        self.buckets.defer(episode, {port: each for port, each in enumerate(rows) if each is not None})
        self._episodes.append(episode)
        self._held_bytes += sum(each.visible.nbytes + len(each.is_late) for each in episode)
        self._has_gathered = False

    @property
    def is_empty(self) -> bool:
        return not (self._episodes or self._has_gathered)

    @property
    def has_just_drained(self) -> bool:
        return self._has_drained and self.is_empty

    @property
    def may_emit(self) -> bool:
        """Whether draining could give a result or a late row. If not, it changes only the counts."""
        return any(self._segment.may_emit(port, each.deferral) for port, each in enumerate(self._inputs))

    def is_overdue(self, room: int) -> bool:
        """Whether to drain now. That costs as much as the state is large, so rows wait until they outweigh it."""
        if self._held_bytes >= _MOST_HELD_BYTES or all(watermark == END for watermark, _ in self.reached):
            return True
        if not self.buckets.is_overdue(room, quiet=False):
            return False
        has_moved = any(
            each.deferral.before != each.deferral.after or each.deferral.has_rows_behind or each.has_own_watermarks
            if self._segment.step_use(port) is not StepUse.LAST
            else each.deferral.before[0] != each.deferral.after[0]
            for port, each in enumerate(self._inputs)
        )
        return (has_moved and self.may_emit) or self.buckets.is_overdue(room, quiet=True)

    def steps(self) -> Steps:
        """Return the steps that wait, as far as later segments need them."""
        self._flush()
        found = []
        for port, each in enumerate(self._inputs):
            steps = np.concatenate([NO_STEPS, *(episode[port].visible for episode in self._episodes)])
            found.append(steps[np.diff(steps[:, WATERMARK:], axis=0, prepend=[each.deferral.before]).any(axis=1)])
        return np.concatenate(found)

    def drain(self, room: int, threads: int, order: ResultOrder | None) -> Generator[Drained, None, None]:
        """Yield the results, in `order` if one is given. It yields empty ones too, so that Ctrl-C is noticed."""
        self._flush()
        size, before = EMPTY, [each.deferral.before for each in self._inputs]
        with ExitStack() as stack:
            queues = None if order is None else stack.enter_context(closing(Queues(order.are_final, self._scratch)))
            for queue, output in stack.enter_context(closing(self.buckets.drain(before, room, threads))):
                if output.rows is not None and queues is not None:
                    queues.add(queue, output.rows)
                size += output.size
                yield Drained(output.rows if queues is None else None, None, output.losses)
            if queues is not None:
                yield from map(Drained, queues.merged())
        for port, each in enumerate(self._inputs):
            for episode in self._episodes:
                if episode[port].is_late.any():
                    yield Drained(late=(port, each.late_rows(episode[port])))
            each.deferral = Deferral(each.deferral.after, each.deferral.after, END, False)
        self.size, self._episodes, self._held_bytes, self._has_drained = size._replace(state_bytes=0), [], 0, True
        self._scratch.keep_only(paths_of(self.buckets.all))
