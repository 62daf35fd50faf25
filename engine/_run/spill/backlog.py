"""A job's shards while their state is on disk: it puts rows off, and gives their results when it is settled."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import bytes_of, join_batches, plain
from engine._arrow.types import Array
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import EMPTY, NOTHING, Counts
from engine._run.portable import visible_steps
from engine._run.spill.buckets import Bucket, Buckets, Keyed, KeyGroups, buffer_bytes
from engine._run.spill.folder import Scratch
from engine._run.spill.merging import Queues
from engine._run.spill.tenant import ROWS, Episode, Settled, ShardTenant
from engine._run.stages.shard import has_tail, keys_of
from engine._run.steps import CLOCK, NO_STEPS, POSITION, WATERMARK, Steps, step_to
from engine._spec.windows import Session, Sliding

_MOST_HELD_BYTES, _MOST_PARTS = 16 << 20, 256
"""Of steps and of marks for late rows, which stay in memory; and of small batches."""


class Caught(NamedTuple):
    """Part of what a settling gives. With a tail, `windows` come in the order of `emit_order`."""

    windows: pa.Table | None = None
    late: pa.Table | None = None
    counts: Counts = NOTHING


class _Gathered(NamedTuple):
    rows: pa.RecordBatch
    suspects: Int64s
    late: pa.RecordBatch | None


class Backlog(Keyed[Episode, Settled]):
    def __init__(
        self, plan: Plan, reached: tuple[int, int], scratch: Scratch, limit: int, saved: Sequence[Bucket] = ()
    ) -> None:
        self._plan, self._scratch, self._limit = plan, scratch, limit
        self.buckets = Buckets(self, scratch, saved)
        self.size = EMPTY
        """As of the last settling, were it all in memory."""
        self.reached = self._settled_at = self._flushed_at = reached
        self._gathered: list[_Gathered] = []
        self._steps: list[Steps] = []
        self._episodes: list[Episode] = []
        self._gathered_rows = self._gathered_bytes = self._held_bytes = 0
        self._lowest_time, self._has_rows_behind = END, False
        self._tenants, self._has_settled = count(), False

    def key_groups(self, section: str, rows: pa.RecordBatch) -> KeyGroups:
        return _core.key_groups(
            keys_of(rows.select(range(1, rows.num_columns)) if section == ROWS else rows, self._plan)
        )

    def tenant(self, after: Episode | None, room: int) -> ShardTenant:
        watermark, clock = self._settled_at if after is None else after.steps[-1, WATERMARK:].tolist()
        return ShardTenant(next(self._tenants), self._plan, (watermark, clock), self._scratch, room, self._limit)

    def add(
        self, rows: pa.RecordBatch | None, steps: Steps, origins: Callable[[Int64s], Sequence[Array]], room: int
    ) -> None:
        """`rows` are as `columns_of` gives them, and `origins` gives some of them as `late` would show them."""
        if rows is not None and rows.num_rows:
            self._gather(rows, steps, origins)
        if len(steps):
            self._steps.append(steps + np.array([self._gathered_rows, 0, 0]))
            self._gathered_bytes += steps.nbytes
            self.reached = int(steps[-1, WATERMARK]), int(steps[-1, CLOCK])
        self._gathered_rows += 0 if rows is None else rows.num_rows
        if self._gathered_bytes >= buffer_bytes(room) or len(self._gathered) + len(self._steps) >= _MOST_PARTS:
            self._flush()

    def _gather(self, rows: pa.RecordBatch, steps: Steps, origins: Callable[[Int64s], Sequence[Array]]) -> None:
        timing, times = self._plan.timing, numbers_of(rows.column(0), np.int64)
        lowest, marks = int(times.min()), np.append(self.reached[0], steps[:, WATERMARK])
        self._lowest_time, suspects, late = min(self._lowest_time, lowest), NO_STEPS[:, 0], None
        if lowest < marks[-1] or self._plan.is_by_key:
            watermarks = np.repeat(marks, np.diff(steps[:, POSITION], prepend=0, append=len(times)))
            if self._plan.is_by_key:
                watermarks = np.maximum(watermarks, numbers_of(rows.column(rows.num_columns - 2), np.int64))
            behind = np.flatnonzero(times < watermarks)
            self._has_rows_behind |= len(behind) > 0
            suspects = behind[times[behind] < timing.expiry(watermarks[behind])]
        if len(suspects):
            columns = [*map(plain, origins(suspects)), int64_array(watermarks[suspects], timing.type)]
            late = pa.record_batch(columns, names=self._plan.late_schema.names)
            self._gathered_bytes += late.get_total_buffer_size()
        self._gathered.append(_Gathered(rows, suspects + self._gathered_rows, late))
        self._gathered_bytes += bytes_of(rows)

    def _flush(self) -> None:
        if not self._gathered and not self._steps:
            return
        steps = np.concatenate([step_to(*self._flushed_at), *self._steps])
        notes, total = dict[str, Int64s](), self._gathered_rows
        lengths, is_final = np.diff(steps[:, POSITION], append=total), self._plan.job.emit == "final"
        if not is_final or steps[0, WATERMARK] != steps[-1, WATERMARK]:
            notes["watermark"] = np.repeat(steps[:, WATERMARK], lengths)
        if not is_final:
            notes["clock"], notes["position"] = np.repeat(steps[:, CLOCK], lengths), np.arange(total)
        suspects, block = np.concatenate([NO_STEPS[:, 0], *(each.suspects for each in self._gathered)]), None
        if len(suspects):
            notes["suspect"] = np.zeros(total, np.int64)
            notes["suspect"][suspects] = np.arange(len(suspects))
            with self._scratch.writer() as writer:
                block = writer.add(join_batches([each.late for each in self._gathered if each.late is not None]))
        rows = [join_batches([each.rows for each in self._gathered])] if self._gathered else []
        for name, values in notes.items() if rows else ():
            rows[0] = rows[0].append_column(name, int64_array(values))
        self._gathered, self._steps, self._gathered_rows, self._gathered_bytes = [], [], 0, 0
        is_visible = visible_steps(self._plan, steps)
        is_visible[-2:] = True  # `fill` needs the step before the end of the input.
        visible = steps[is_visible]
        episode = Episode(visible[-1:] if is_final else visible, block, np.zeros(len(suspects), np.bool_), visible)
        self.buckets.put_off(episode, {ROWS: rows})
        self._episodes.append(episode)
        self._flushed_at, self._held_bytes = self.reached, self._held_bytes + visible.nbytes + len(suspects)

    @property
    def is_empty(self) -> bool:
        return not (self._episodes or self._gathered or self._steps)

    @property
    def has_just_settled(self) -> bool:
        return self._has_settled and self.is_empty

    @property
    def may_have_results(self) -> bool:
        """If not, a settling changes only the counts."""
        job, timing, window = self._plan.job, self._plan.timing, self._plan.job.window
        has_moved = self.reached[0] != self._settled_at[0]
        if (
            self.reached[0] == END
            or self._plan.is_by_key
            or (job.early is not None and self.reached[1] != self._settled_at[1])
        ):
            return not self.is_empty
        if not (has_moved or self._has_rows_behind):
            return False
        has_gaps = isinstance(window, Sliding) and window.slide.nanos > window.size.nanos
        if isinstance(window, Session) or has_gaps or self._plan.next is not None or self._settled_at[0] == UNSET:
            return True
        ends = timing.windows_after(min(self._lowest_time, int(timing.horizon(self._settled_at[0]))))[1]
        return not len(ends) or bool(ends[0] <= timing.horizon(self.reached[0]))

    def is_overdue(self, room: int) -> bool:
        if self._held_bytes >= _MOST_HELD_BYTES:
            return True
        is_due = self.buckets.is_overdue
        return is_due(room, quiet=False) and (self.may_have_results or is_due(room, quiet=True))

    def steps_for_tail(self) -> Steps:
        """Of the next settling."""
        self._flush()
        steps = np.concatenate([NO_STEPS, *(each.for_tail for each in self._episodes)])
        is_new = np.diff(steps[:, WATERMARK:], axis=0, prepend=[self._settled_at]).any(axis=1)
        return steps[is_new] if self._plan.shows_steps else steps[is_new][-2:]

    def settle(self, room: int, threads: int) -> Generator[Caught, None, None]:
        """It yields often, if only an empty one."""
        self._flush()
        size = EMPTY
        with ExitStack() as stack:
            queues = stack.enter_context(closing(Queues(self._plan, self._scratch))) if has_tail(self._plan) else None
            for settled in stack.enter_context(closing(self.buckets.settle(room, threads))):
                tenant, windows, counts, own = settled or Settled(0)
                if windows is not None and queues is not None:
                    queues.add(tenant, windows)
                size += own
                yield Caught(windows if queues is None else None, None, counts)
            yield from () if queues is None else map(Caught, queues.merged())
        for episode in self._episodes:
            if episode.suspects is not None and episode.is_late.any():
                yield Caught(late=self._late_rows(episode.suspects, np.flatnonzero(episode.is_late)))
        self.size, self._episodes, self._settled_at, self._held_bytes = size, [], self.reached, 0
        self._lowest_time, self._has_rows_behind, self._has_settled = END, False, True
        self._scratch.keep_only(self.buckets.paths)

    def _late_rows(self, suspects: SavedBlock, positions: Int64s) -> pa.Table:
        schema = self._plan.late_schema
        return pa.Table.from_arrays(take_carried(suspects.batch(), positions, schema), schema=schema)
