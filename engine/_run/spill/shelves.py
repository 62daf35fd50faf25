"""For one key group that is too large by itself: the part of its state that can wait on disk while rows go on."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of, view_of
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import row_bytes, take_rows
from engine._arrow.types import Array
from engine._kernels.windows.operator import Role
from engine._plan.timing import END
from engine._run.spill.folder import Scratch

_BLOCKS_IN_ROOM = 64


def _in_blocks(state: pa.RecordBatch, order: Int64s, room: int) -> Iterator[tuple[slice, pa.RecordBatch]]:
    rows = max(room // _BLOCKS_IN_ROOM // max(row_bytes(state), 1), 1)
    for start in range(0, len(order), rows):
        yield slice(start, start + rows), take_rows(state, int64_array(order[start : start + rows]))


class _Shelved(NamedTuple):
    block: SavedBlock
    first_start: int
    """Any of its rows before this have been taken back."""
    last_start: int

    def rows(self, stop: int = END) -> pa.RecordBatch:
        state = self.block.batch()
        first, last = np.searchsorted(numbers_of(state["start"], np.int64), [self.first_start, stop]).tolist()
        return state[first:last]


class WindowShelf:
    """Panes and sessions that begin after the horizon. No row needs to see them: their parts merge later."""

    def __init__(self, scratch: Scratch, room: int) -> None:
        self._scratch, self._room = scratch, room
        self._shelved: list[_Shelved] = []

    @property
    def needed_at(self) -> int:
        """The horizon may not reach this before a `recall`."""
        return min((each.first_start for each in self._shelved), default=END)

    def shelve(self, state: pa.RecordBatch, horizon: int) -> pa.RecordBatch:
        """Gives what must stay in memory."""
        starts, roles = (numbers_of(state[name], np.int64) for name in ("start", "role"))
        ahead = (starts > horizon) & (roles == Role.CHANGED)
        # A session that has yet to withdraw a firing began before the horizon, so it stays with that.
        order = np.flatnonzero(ahead)
        order = order[np.argsort(starts[order], kind="stable")]
        with self._scratch.writer() as writer:
            for part, rows in _in_blocks(state, order, self._room):
                self._shelved.append(_Shelved(writer.add(rows), *starts[order[part][[0, -1]]].tolist()))
        return take_rows(state, int64_array(np.flatnonzero(~ahead)))

    def _stop_within(self, size: int) -> int:
        lowest = self.needed_at
        for each in sorted(self._shelved, key=attrgetter("first_start")):
            if each.first_start > lowest and (size := size - each.block.size) < 0:
                return each.first_start
        return END

    def _clean_stop(self) -> int:
        """No part reaches across it, since rows of one time must meet in the order of their coming."""
        size = self._room // 4 + 1
        while (stop := self._stop_within(size)) != END:
            parts = (each.rows(stop) for each in self._shelved if each.first_start < stop)
            bounds = [np.stack([numbers_of(each[name], np.int64) for name in ("start", "end")]) for each in parts]
            starts, ends = np.concatenate(bounds, axis=1)
            order = np.argsort(starts)
            following = np.append(starts[order][1:], stop)[: len(order)]
            if not len(order) or len(clean := following[np.maximum.accumulate(ends[order]) <= following]):
                return int(clean[-1]) if len(order) else stop
            size *= 2
        return END

    def recall(self) -> Iterator[pa.RecordBatch]:
        """All that begins before some time. It is older than what is in memory."""
        stop = self._clean_stop()
        due = [each for each in self._shelved if each.first_start < stop]
        left = (each for each in self._shelved if each.last_start >= stop)
        self._shelved = [each._replace(first_start=max(each.first_start, stop)) for each in left]
        return (each.rows(stop) for each in due)

    def dump(self) -> Iterator[pa.RecordBatch]:
        return (each.rows() for each in self._shelved)


class DedupeShelf:
    """What `dedupe` remembers, in runs that are sorted by a hash. Of several copies, the highest time counts."""

    def __init__(self, scratch: Scratch, room: int) -> None:
        self._scratch, self._room = scratch, room
        self._shelved: list[tuple[SavedBlock, SavedBlock, int]] = []
        """The hashes, the rows and their highest time."""

    def shelve(self, state: pa.RecordBatch) -> None:
        hashes = _core.key_hashes(tuple(state.columns[:-1]), state.num_rows)
        order = np.argsort(hashes)
        with self._scratch.writer() as writer:
            for part, rows in _in_blocks(state, order, 4 * self._room):
                highest = _core.extent(rows["time"])[1]
                self._shelved.append((writer.add(hashes[order[part]].tobytes()), writer.add(rows), highest))

    def recall(self, columns: tuple[Array, ...], count: int, forgotten: int) -> Iterator[pa.RecordBatch]:
        """Copies of all that rows with these keys and values may repeat."""
        self._shelved = [each for each in self._shelved if each[2] > forgotten]
        if not self._shelved:
            return
        wanted = np.sort(_core.key_hashes(columns, count))
        for index, block, _ in self._shelved:
            hashes = view_of(index.read(), np.uint64)
            near = wanted[np.searchsorted(wanted, hashes[0]) : np.searchsorted(wanted, hashes[-1], "right")]
            if len(found := near[hashes[np.searchsorted(hashes, near)] == near]):
                yield take_rows(block.batch(), int64_array(np.flatnonzero(np.isin(hashes, found, kind="sort"))))

    def dump(self) -> Iterator[pa.RecordBatch]:
        return (block.batch() for _, block, _ in self._shelved)
