"""Holds rows until the watermark has passed them, and gives them back in order of time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of, validity
from engine._arrow.blocks import SavedBlock
from engine._arrow.picks import ROW_BITS, HeldBatch, take_picks
from engine._arrow.rows import join_batches, take_rows
from engine._arrow.types import Array
from engine._graph import contract
from engine._graph.contract import Disk
from engine._kernels.stages.runs import Merge, sorted_run
from engine._operators.results import holds_int64s, order_by_words, order_of
from engine._plan.timing import END
from engine._plan.values import Values

_MOST_OVERLAPPING, _MOST_SHORT, _SHORT_ROWS = 8, 32, 4096
_BLOCKS_IN_ROOM = 256


class _Run:
    """Rows of one batch in order of time. Without `positions`, they are the batch's last rows as they lie.

    A batch that `is_borrowed` came from outside, and its owner may change it once the operator has returned.
    """

    def __init__(
        self, batch: HeldBatch, times: Int64s, positions: Int64s | None = None, *, is_borrowed: bool = False
    ) -> None:
        self.batch, self.times, self.positions, self.is_borrowed = batch, times, positions, is_borrowed
        self.lowest = int(times[0]) if len(times) else END

    @property
    def count(self) -> int:
        return len(self.times)

    @property
    def value_bytes(self) -> int:
        return self.batch.value_bytes * self.count // self.batch.count

    def first_rows(self, count: int) -> tuple[Int64s, Int64s | int]:
        """Return so many of its rows in the form that `Merge` takes."""
        return self.times[:count], self.batch.count - self.count if self.positions is None else self.positions

    def without(self, count: int) -> "_Run":
        positions = None if self.positions is None else self.positions[count:]
        return _Run(self.batch, self.times[count:], positions, is_borrowed=self.is_borrowed)


class _Shelved(NamedTuple):
    lowest: int
    block: SavedBlock


class TimeBuffer:
    """Keeps sorted runs of rows, so that a move of the watermark reads only the rows that it passes.

    `order` names the column of the time, and then those that order the rows of one time, with nulls last.
    """

    def __init__(self, schema: pa.Schema, order: Sequence[str]) -> None:
        self._schema, self._fields, self._time, self._ties = schema, list(schema), order[0], order[1:]
        self._runs: list[_Run] = []
        self._shelved: list[_Shelved] = []
        """The blocks on disk, with the earliest last."""
        self._bytes_to_recall = 0
        self.nbytes = 0

    @property
    def lowest(self) -> int:
        """The time of the earliest row, or END if there is none."""
        return min([END, *(each.lowest for each in self._runs), *(each.lowest for each in self._shelved[-1:])])

    def add(
        self, rows: pa.RecordBatch, positions: NDArray[np.int32] | None = None, *, is_borrowed: bool = True
    ) -> None:
        """Take the rows at `positions`, or all. If they are borrowed, the next `release` copies those that stay."""
        times, sources = sorted_run(numbers_of(rows.column(self._time), np.int64), positions)
        if len(times):
            self._runs.append(_Run(HeldBatch(rows), times, sources, is_borrowed=is_borrowed))
            self.nbytes += self._runs[-1].value_bytes

    def release(self, watermark: int, size: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows before the watermark in order, in batches of about `size` bytes that keep a time together."""
        while self._shelved and self._shelved[-1].lowest < watermark:
            recalled = 0
            while self._shelved and self._shelved[-1].lowest < watermark and recalled <= self._bytes_to_recall:
                block = self._shelved.pop().block
                self._runs.append(self._whole_run(block.batch()))
                recalled += block.size
            yield from self._release(min([watermark, *(each.lowest for each in self._shelved[-1:])]), size)
        yield from self._release(watermark, size)

    def _release(self, watermark: int, size: int) -> Iterator[pa.RecordBatch]:
        due = [each for each in self._runs if each.lowest < watermark]
        counts = [int(each.times.searchsorted(watermark)) for each in due]
        rest = [each.without(count) for each, count in zip(due, counts, strict=True) if count < each.count]
        self._runs = [each for each in self._runs if each.lowest >= watermark]
        self._tidy(rest)
        for rows, has_ties in self._merged(due, counts, size, _SHORT_ROWS):
            yield self._with_ties_in_order(rows) if has_ties and self._ties else rows

    def _tidy(self, begun: list[_Run]) -> None:
        """Put back the runs that a release has `begun`, and copy or merge those that would waste memory or time."""
        runs = [*self._runs, *begun]
        short = [each for each in runs if each.count < _SHORT_ROWS]
        merged = {
            *(_worth_merging(begun) if len(begun) > _MOST_OVERLAPPING else ()),
            *(_worth_merging(short) if len(short) > _MOST_SHORT else ()),
        }
        self._runs = []
        for each in runs:
            if each in merged:
                continue
            if each.is_borrowed or 4 * each.count < each.batch.count:
                self._keep_copy([each])
            else:
                self._runs.append(each)
        self._keep_copy([each for each in runs if each in merged])
        self.nbytes = sum(each.batch.nbytes for each in self._runs)

    def _keep_copy(self, runs: Sequence[_Run]) -> None:
        batches = self._merged(runs, [each.count for each in runs], contract.OUTPUT_BYTES)
        self._runs += (self._whole_run(rows) for rows, _ in batches)

    def _whole_run(self, rows: pa.RecordBatch) -> _Run:
        return _Run(HeldBatch(rows), numbers_of(rows.column(self._time), np.int64))

    def _merged(
        self, runs: Sequence[_Run], counts: Sequence[int], size: int, long_stretch: int = END
    ) -> Iterator[tuple[pa.RecordBatch, bool]]:
        """Yield so many of each run's first rows in order of time, in batches of about `size` bytes.

        Each comes with whether two of its rows have one time. At least `long_stretch` adjacent rows of a run, among
        whose times no other has any, are not gathered.
        """
        if not runs:
            return
        merge, left = Merge(list(map(_Run.first_rows, runs, counts))), sum(counts)
        value_bytes = sum(each.batch.value_bytes * n // each.batch.count for each, n in zip(runs, counts, strict=True))
        batches, most = [each.batch for each in runs], -(-left // ((value_bytes + size // 2) // size or 1))
        while left:
            picks, has_ties, are_adjacent = merge.take(most, long_stretch)
            left -= len(picks)
            if are_adjacent:
                number, first = divmod(int(picks[0]), 1 << ROW_BITS)
                rows = batches[number - 1].rows.slice(first, len(picks))
                yield join_batches([rows]) if runs[number - 1].is_borrowed else rows, has_ties
            else:
                yield self._taken(batches, picks), has_ties

    def _taken(self, batches: Sequence[HeldBatch], picks: Int64s) -> pa.RecordBatch:
        columns = take_picks(batches, picks, self._fields, are_checked=True)
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)

    def _with_ties_in_order(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        times, columns = numbers_of(rows.column(self._time), np.int64), [rows.column(name) for name in self._ties]
        if not all(map(holds_int64s, columns)):
            return take_rows(rows, order_of([int64_array(times), *(Values(each.type).adapt(each) for each in columns)]))
        keys = [numbers for column in columns for numbers in _sort_keys(column)]
        if _are_in_order(keys, times[1:] == times[:-1]):
            return rows
        return self._taken([HeldBatch(rows)], order_by_words([times, *keys]) + (1 << ROW_BITS))

    def dump(self) -> Iterator[pa.RecordBatch]:
        yield from (each.block.batch() for each in self._shelved)
        for each in self._runs:
            if each.positions is None:
                yield each.batch.rows[each.batch.count - each.count :]
            else:
                yield take_rows(each.batch.rows, int64_array(each.positions))

    def shelve(self, disk: Disk) -> None:
        """Move the rows to disk, as one sorted run in blocks. `release` reads each block when its time comes."""
        runs, self._runs, self.nbytes, self._bytes_to_recall = self._runs, [], 0, disk.room // 8
        with disk.scratch.writer() as writer:
            for rows, _ in self._merged(runs, [each.count for each in runs], max(disk.room // _BLOCKS_IN_ROOM, 1)):
                self._shelved.append(_Shelved(self._whole_run(rows).lowest, writer.add(rows)))
        self._shelved.sort(key=attrgetter("lowest"), reverse=True)


def _worth_merging(runs: Sequence[_Run]) -> list[_Run]:
    """Choose runs that are each at most half of all those chosen, so that no row is merged more than log(n) times."""
    runs = sorted(runs, key=attrgetter("count"))
    totals = accumulate(each.count for each in runs)
    fitting = [number for number, (each, total) in enumerate(zip(runs, totals, strict=True)) if 2 * each.count <= total]
    return runs[: max(fitting, default=-1) + 1]


def _sort_keys(column: Array) -> list[Int64s]:
    """Return numbers by which the values sort with their nulls last."""
    numbers = numbers_of(column, np.int64)
    if not column.null_count:
        return [numbers]
    valid = validity(column)
    return [(~valid).astype(np.int64), numbers * valid]


def _are_in_order(keys: Sequence[Int64s], tied: NDArray[np.bool_]) -> bool:
    """Return whether each row that is `tied` with the next has keys that are not higher."""
    for numbers in keys[:-1]:
        if (tied & (numbers[1:] < numbers[:-1])).any():
            return False
        tied = tied & (numbers[1:] == numbers[:-1])
    return not (tied & (keys[-1][1:] < keys[-1][:-1])).any()
