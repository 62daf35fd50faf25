"""Spills the future windows of one key group that is too large by itself. A shelf is the set that is on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import row_bytes, take_rows
from engine._graph.contract import Disk, KeyedRows, Losses, Message, Operator
from engine._graph.tables import TableRows
from engine._kernels.windows.operator import Role
from engine._operators.windows import Windows
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.counts import Size, past_limit
from engine._run.scratch import give_back_memory
from engine._run.steps import WATERMARK, Moment, moment_after, step_to

_BLOCKS_IN_ROOM = 64
_FEW_WINDOWS = 1 << 10


def in_blocks(state: pa.RecordBatch, order: Int64s, size: int) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """Yield the rows in this order, in blocks of about `size` bytes, each with its slice of `order`."""
    rows = max(size // max(row_bytes(state), 1), 1)
    for start in range(0, len(order), rows):
        yield slice(start, start + rows), take_rows(state, int64_array(order[start : start + rows]))


class _Shelved(NamedTuple):
    block: SavedBlock
    first_start: int
    """The block's rows that start before this have been loaded back."""
    last_start: int

    def rows(self, stop: int = END) -> pa.RecordBatch:
        state = self.block.batch()
        first, last = np.searchsorted(numbers_of(state["start"], np.int64), [self.first_start, stop]).tolist()
        return state[first:last]


class _Shelf:
    """Keeps on disk the panes and sessions that begin after the horizon. New rows start parts that merge later."""

    def __init__(self, disk: Disk) -> None:
        self._disk, self.shelved = disk, list[_Shelved]()

    @property
    def needed_at(self) -> int:
        """The earliest start on disk. `recall` must be called before the horizon reaches it."""
        return min((each.first_start for each in self.shelved), default=END)

    def shelve(self, state: pa.RecordBatch, horizon: int) -> pa.RecordBatch:
        """Write the windows that lie ahead to disk, and return those that must stay in memory."""
        starts, roles = (numbers_of(state[name], np.int64) for name in ("start", "role"))
        ahead = (starts > horizon) & (roles == Role.CHANGED)
        # A session that has yet to withdraw a firing began before the horizon, so it stays with that.
        order = np.flatnonzero(ahead)
        order = order[np.argsort(starts[order], kind="stable")]
        with self._disk.scratch.writer() as writer:
            for part, rows in in_blocks(state, order, self._disk.room // _BLOCKS_IN_ROOM):
                self.shelved.append(_Shelved(writer.add(rows), *starts[order[part][[0, -1]]].tolist()))
        return take_rows(state, int64_array(np.flatnonzero(~ahead)))

    def _stop_within_bytes(self, size: int) -> int:
        lowest = self.needed_at
        for each in sorted(self.shelved, key=attrgetter("first_start")):
            if each.first_start > lowest and (size := size - each.block.size) < 0:
                return each.first_start
        return END

    def _clean_stop(self) -> int:
        """Return a time to recall up to that no window spans, since rows of one time must merge in arrival order."""
        size = self._disk.room // 4 + 1
        while (stop := self._stop_within_bytes(size)) != END:
            parts = (each.rows(stop) for each in self.shelved if each.first_start < stop)
            bounds = [np.stack([numbers_of(each[name], np.int64) for name in ("start", "end")]) for each in parts]
            starts, ends = np.concatenate(bounds, axis=1)
            order = np.argsort(starts)
            following = np.append(starts[order][1:], stop)[: len(order)]
            if not len(order) or len(clean := following[np.maximum.accumulate(ends[order]) <= following]):
                return int(clean[-1]) if len(order) else stop
            size *= 2
        return END

    def recall(self) -> Iterator[pa.RecordBatch]:
        """Take back all the windows that begin before some time. Their rows came before those in memory."""
        stop = self._clean_stop()
        due = [each for each in self.shelved if each.first_start < stop]
        left = (each for each in self.shelved if each.last_start >= stop)
        self.shelved = [each._replace(first_start=max(each.first_start, stop)) for each in left]
        return (each.rows(stop) for each in due)


class ShelvingWindows(Operator[KeyedRows, pa.Table]):
    def __init__(self, plan: Plan, create: Callable[[Moment], Windows], reached: Moment, disk: Disk) -> None:
        self._plan, self._create, self._reached, self._disk = plan, create, reached, disk
        self._windows, self._shelf, self._losses = create(reached), _Shelf(disk), list[Losses]()
        self._dumped_from_shelf = self._unshelved_bytes = 0

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        """Process a message, splitting any step that passes a window on disk so that the window is loaded first."""
        timing, steps, done = self._plan.timing, message.steps, 0
        while (needed_at := self._shelf.needed_at) != END:
            if (passing := int(np.searchsorted(timing.horizon(steps[:, WATERMARK]), needed_at))) == len(steps):
                break
            position, watermark, clock = steps[passing].tolist()
            yield from self._run(Message(_between(message.rows, done, position), steps[:passing], False))
            steps, done = steps[passing:], position
            short = min(needed_at - 1 + timing.lateness * (self._plan.job.emit == "final"), END - 1)
            if short > self._reached[0]:
                for each in self._run(Message(None, step_to(short, clock), False)):
                    yield self._fired_at(watermark, each)
            self._rebuild(chain(self._shelf.recall(), [self._windows.state()]))
        yield from self._run(Message(_between(message.rows, done, END), steps, message.last))

    def _run(self, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        self._reached = moment_after(message.steps, self._reached)
        return self._windows.process(0, message)

    def _fired_at(self, watermark: int, message: Message[pa.Table]) -> Message[pa.Table]:
        """Show the watermark of the real step, and not that of the part of it which fired these windows."""
        if (windows := message.rows) is not None and self._plan.job.emit != "final":
            shown = self._plan.timing.timestamps(np.full(windows.num_rows, watermark))
            message.rows = windows.set_column(windows.schema.get_field_index("_watermark"), "_watermark", shown)
        return message

    def _rebuild(self, state: Iterable[pa.RecordBatch]) -> None:
        self._losses += self._windows.take_losses()
        self._windows = self._create(self._reached)
        give_back_memory()
        for rows in state:
            self._windows.load("", rows)

    def make_room(self) -> bool:
        if 2 * self._windows.size.state_bytes < 3 * self._unshelved_bytes:
            return True
        state = self._windows.state()
        if self._plan.job.early is None and not self._plan.is_by_key:
            state = self._shelf.shelve(state, int(self._plan.timing.horizon(self._reached[0])))
        self._rebuild([state])
        open_windows, self._unshelved_bytes, *_ = self._windows.size
        if self._unshelved_bytes > self._disk.limit and open_windows > _FEW_WINDOWS:
            cause = "the windows of one key, which early or late firings may change. Fire less, or use a finer key"
            raise past_limit(self._unshelved_bytes, self._disk.limit, cause, spills=True)
        return True

    def take_losses(self) -> Sequence[Losses]:
        losses, self._losses = [*self._losses, *self._windows.take_losses()], []
        return losses

    @property
    def size(self) -> Size:
        """The size in memory, plus the number of windows on disk once they have been dumped."""
        return self._windows.size + Size(self._dumped_from_shelf)

    def dump(self) -> Iterator[TableRows]:
        for each in self._shelf.shelved:
            rows = each.rows()
            self._dumped_from_shelf += rows.num_rows
            yield self._windows.table, rows
        yield from self._windows.dump()

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        self._windows.load(table, rows)


def _between(rows: KeyedRows | None, start: int, stop: int) -> KeyedRows | None:
    """Return those of the rows whose positions lie in a range."""
    if rows is None or (start == 0 and stop >= rows.batch.rows):
        return rows
    positions = np.arange(rows.batch.rows, dtype=np.int32) if rows.positions is None else rows.positions
    first, last = np.searchsorted(positions, [start, min(stop, rows.batch.rows)])
    return rows.only(positions[first:last]) if first < last else None
