"""Holds rows until the watermark has passed them, and gives them back in order of time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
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
from engine._kernels.base.sorting import time_order
from engine._operators.results import order_of
from engine._plan.timing import END, UNSET
from engine._plan.values import Values

_MOST_OVERLAPPING, _MOST_SHORT, _SHORT_ROWS = 8, 32, 4096
_BLOCKS_IN_ROOM = 256


class _Run:
    """Rows of one batch in order of time. Without `positions`, they are the batch's last rows as they lie."""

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

    def picks(self, number: int, count: int) -> Int64s:
        """Return the picks of the first rows, given the batch's number."""
        if self.positions is not None:
            return self.positions[:count] + (number << ROW_BITS)
        first = (number << ROW_BITS) + self.batch.count - self.count
        return np.arange(first, first + count)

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

    def add(self, rows: pa.RecordBatch, positions: NDArray[np.int32] | None = None) -> None:
        """Take the rows at `positions`, or all. They are not copied until `release` has been called."""
        times = numbers_of(rows.column(self._time), np.int64)
        if positions is not None:
            times = times.take(positions)
        if positions is None and len(times) >= _SHORT_ROWS and (times[1:] >= times[:-1]).all():
            self._runs.append(_Run(HeldBatch(rows), times, is_borrowed=True))
        elif len(times):
            order = time_order(times)
            sources = order if positions is None else positions.take(order).astype(np.int64)
            self._runs.append(_Run(HeldBatch(rows), times.take(order), sources, is_borrowed=True))
        self.nbytes += self._runs[-1].value_bytes if len(times) else 0

    def release(self, watermark: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows before the watermark in order. All the rows of one time are in one batch."""
        while self._shelved and self._shelved[-1].lowest < watermark:
            size = 0
            while self._shelved and self._shelved[-1].lowest < watermark and size <= self._bytes_to_recall:
                block = self._shelved.pop().block
                self._runs.append(self._whole_run(block.batch()))
                size += block.size
            yield from self._release(min([watermark, *(each.lowest for each in self._shelved[-1:])]))
        yield from self._release(watermark)

    def _release(self, watermark: int) -> Iterator[pa.RecordBatch]:
        due = [each for each in self._runs if each.lowest < watermark]
        counts = [int(each.times.searchsorted(watermark)) for each in due]
        rest = [each.without(count) for each, count in zip(due, counts, strict=True) if count < each.count]
        self._runs = [each for each in self._runs if each.lowest >= watermark]
        self._tidy(rest)
        yield from map(self._with_ties_in_order, self._in_order(due, counts))

    def _in_order(self, runs: list[_Run], counts: list[int]) -> Iterator[pa.RecordBatch]:
        """Yield so many of each run's first rows. A long stretch of one run that no other overlaps needs no merging."""
        while len(runs) <= _MOST_OVERLAPPING and (stretch := _lone_stretch(runs, counts)) is not None:
            number, start, stop = stretch
            alone = runs[number]
            before = [
                min(int(each.times.searchsorted(alone.times[start])), n) for each, n in zip(runs, counts, strict=True)
            ]
            yield from self._merged(*_with_rows(runs, before), contract.OUTPUT_BYTES)
            yield from _sliced(alone, start, stop)
            before[number] = stop
            runs, counts = _with_rows(
                [each.without(count) for each, count in zip(runs, before, strict=True)],
                [count - taken for count, taken in zip(counts, before, strict=True)],
            )
        yield from self._merged(runs, counts, contract.OUTPUT_BYTES)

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
            # A batch that came from outside may be changed by its owner, or be far larger than its rows here.
            if each.is_borrowed or 4 * each.count < each.batch.count:
                self._keep_copy([each])
            else:
                self._runs.append(each)
        self._keep_copy([each for each in runs if each in merged])
        self.nbytes = sum(each.batch.nbytes for each in self._runs)

    def _keep_copy(self, runs: Sequence[_Run]) -> None:
        batches = self._merged(runs, [each.count for each in runs], contract.OUTPUT_BYTES)
        self._runs += map(self._whole_run, batches)

    def _whole_run(self, rows: pa.RecordBatch) -> _Run:
        return _Run(HeldBatch(rows), numbers_of(rows.column(self._time), np.int64))

    def _merged(self, runs: Sequence[_Run], counts: Sequence[int], size: int) -> Iterator[pa.RecordBatch]:
        """Yield so many of each run's first rows in order of time, in batches of about `size` bytes."""
        if not runs:
            return
        parts = list(enumerate(zip(runs, counts, strict=True), 1))
        times, picks, order = runs[0].times[: counts[0]], runs[0].picks(1, counts[0]), None
        if len(runs) > 1:
            times = np.concatenate([each.times[:count] for _, (each, count) in parts])
            # NumPy's stable sort finds the runs, and merges them.
            order = times.argsort(kind="stable")
            picks = np.concatenate([picks, *(each.picks(number, count) for number, (each, count) in parts[1:])])
            picks = picks.take(order)
        value_bytes = sum(each.batch.value_bytes * count // each.batch.count for _, (each, count) in parts)
        pieces = (value_bytes + size // 2) // size or 1
        batches, most, start = [each.batch for each in runs], -(-len(picks) // pieces), 0
        while start < len(picks):
            stop = start + most
            if stop < len(picks):
                stop = int(times.searchsorted(times[stop - 1 if order is None else order[stop - 1]], "right", order))
            yield pa.RecordBatch.from_arrays(take_picks(batches, picks[start:stop], self._fields), schema=self._schema)
            start = stop

    def _with_ties_in_order(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        times = numbers_of(rows.column(self._time), np.int64)
        if not self._ties or not (tied := times[1:] == times[:-1]).any():
            return rows
        columns = [rows.column(name) for name in self._ties]
        if not all(map(_holds_int64s, columns)):
            return take_rows(rows, order_of([int64_array(times), *(Values(each.type).adapt(each) for each in columns)]))
        keys = [numbers for column in columns for numbers in _sort_keys(column)]
        if _are_in_order(keys, tied):
            return rows
        order = time_order(keys[-1])
        for numbers in reversed([times, *keys[:-1]]):
            order = order.take(time_order(numbers.take(order)))
        return pa.RecordBatch.from_arrays(
            take_picks([HeldBatch(rows)], order + (1 << ROW_BITS), self._fields), schema=self._schema
        )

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
            for rows in self._merged(runs, [each.count for each in runs], max(disk.room // _BLOCKS_IN_ROOM, 1)):
                self._shelved.append(_Shelved(self._whole_run(rows).lowest, writer.add(rows)))
        self._shelved.sort(key=attrgetter("lowest"), reverse=True)


def _with_rows(runs: Sequence[_Run], counts: Sequence[int]) -> tuple[list[_Run], list[int]]:
    return list(compress(runs, counts)), list(filter(None, counts))


def _lone_stretch(runs: Sequence[_Run], counts: Sequence[int]) -> tuple[int, int, int] | None:
    """Find the earliest long stretch of adjacent rows among whose times no other run has any of its first `counts`.

    Return the run's number, and the stretch's start and stop in it.
    """
    for number in sorted(range(len(runs)), key=lambda number: runs[number].lowest):
        own, times = runs[number], runs[number].times[: counts[number]]
        if own.positions is not None or len(times) < _SHORT_ROWS:
            continue
        others = [
            (each.lowest, int(each.times[n - 1])) for each, n in zip(runs, counts, strict=True) if each is not own
        ]
        start = int(
            times.searchsorted(max((last for first, last in others if first <= own.lowest), default=UNSET), "right")
        )
        stop = int(times.searchsorted(min((first for first, _ in others if first > own.lowest), default=END)))
        if stop - start >= _SHORT_ROWS:
            return number, start, stop
    return None


def _sliced(run: _Run, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    """Yield these adjacent rows, in batches of about OUTPUT_BYTES that keep each time together."""
    most = max(contract.OUTPUT_BYTES * run.batch.count // max(run.batch.value_bytes, 1), 1)
    while start < stop:
        end = int(run.times.searchsorted(run.times[min(start + most, stop) - 1], "right"))
        rows = run.batch.rows.slice(run.batch.count - run.count + start, end - start)
        yield join_batches([rows]) if run.is_borrowed else rows
        start = end


def _worth_merging(runs: Sequence[_Run]) -> list[_Run]:
    """Choose runs that are each at most half of all those chosen, so that no row is merged more than log(n) times."""
    runs = sorted(runs, key=attrgetter("count"))
    totals = accumulate(each.count for each in runs)
    fitting = [number for number, (each, total) in enumerate(zip(runs, totals, strict=True)) if 2 * each.count <= total]
    return runs[: max(fitting, default=-1) + 1]


def _holds_int64s(column: Array) -> bool:
    return bool(pa.types.is_int64(column.type) or pa.types.is_timestamp(column.type))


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
