"""The columns of the rows that one side holds. They stay in the batches that they came in, for as long as that pays."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.rows import join_batches, row_bytes, take, take_rows
from engine._arrow.types import Array
from engine._arrow.weights import varying_bytes
from engine._graph import contract
from engine._kernels.base.gather import gather
from engine._kernels.joins.held import Held

_SMALL_BYTES, _SMALL_ROWS = 1 << 20, 1 << 14
_LONG_VALUE = 1 << 7


class Stored:
    """The columns of one chunk of held rows."""

    def __init__(self, columns: pa.RecordBatch, first: int) -> None:
        self.columns, self.first = columns, first
        """`first` is the number of the first held row that lies in it."""
        self.row_bytes = row_bytes(columns)
        self.nbytes = self.row_bytes * columns.num_rows
        self.extra: Int64s | None = None
        """Where some values are far longer than most: each row's bytes in those columns."""
        for column in columns.columns:
            sizes = varying_bytes(column)
            if sizes is not None and len(sizes) and sizes.max() > sizes.mean() + _LONG_VALUE:
                self.extra = sizes if self.extra is None else self.extra + sizes

    @property
    def is_small(self) -> bool:
        return self.nbytes < _SMALL_BYTES and self.columns.num_rows < _SMALL_ROWS

    def take(self, column: int, positions: Int64s) -> Array:
        values = self.columns.column(column)
        return gather(values, positions) or take(values, int64_array(positions), checked=False)


class Chunks:
    def __init__(self, held: Held, schema: pa.Schema) -> None:
        self.held, self._schema = held, schema
        self.all: list[Stored] = []

    @property
    def nbytes(self) -> int:
        return self.held.state_bytes + sum(chunk.nbytes for chunk in self.all)

    def add(self, columns: pa.RecordBatch) -> int:
        """Add a chunk for the rows that are to be held next, and return its number."""
        while len(self.all) > 1 and self._can_merge(*self.all[-2:]):
            last, before = self.all.pop(), self.all.pop()
            self.held.move(last.first, self.held.count, len(self.all), before.columns.num_rows)
            self.all.append(Stored(_joined([before.columns, last.columns]), before.first))
        self.all.append(Stored(columns, self.held.count))
        return len(self.all) - 1

    @staticmethod
    def _can_merge(before: Stored, last: Stored) -> bool:
        """Whether two small chunks are of like size. Merging only those copies each row just a few times."""
        return before.is_small and last.is_small and before.columns.num_rows <= 2 * last.columns.num_rows

    @property
    def wants_sweep(self) -> bool:
        return self.held.done > 2 * (self.held.count - self.held.done) or (bool(self.all) and not self.held.count)

    def repack(self) -> None:
        """After a sweep, drop empty chunks, and replace each that is less than half used with a copy of its rows."""
        counts, chunks, self.all = self.held.counts_by_chunk(len(self.all)), self.all, []
        for chunk, (first, stop) in zip(chunks, pairwise([0, *np.cumsum(counts).tolist()]), strict=True):
            if first == stop:
                continue
            if 2 * (stop - first) < chunk.columns.num_rows:
                chunk = Stored(rows_at(chunk.columns, self.held.pack(first, stop)), first)
            chunk.first = first
            self.held.move(first, stop, len(self.all), 0)
            self.all.append(chunk)

    def dump(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows that are still held, in order, each with its `time` and whether it has `matched`."""
        chunks, positions, times, matched = self.held.describe()
        starts = np.searchsorted(chunks, np.arange(len(self.all) + 1))
        for chunk, (first, stop) in zip(self.all, pairwise(starts.tolist()), strict=True):
            # A row of a window join is saved once for each of its windows.
            most = max(2 * contract.OUTPUT_BYTES // max(chunk.row_bytes, 1), chunk.columns.num_rows)
            for part in (slice(at, min(at + most, stop)) for at in range(first, stop, most)):
                columns = rows_at(chunk.columns, positions[part]).columns
                words = int64_array(times[part]), int64_array(matched[part])
                yield pa.RecordBatch.from_arrays([*columns, *words], schema=saved_schema(self._schema))


def saved_schema(stored: pa.Schema) -> pa.Schema:
    return pa.schema([*stored, ("time", pa.int64()), ("matched", pa.int64())])


def rows_at(columns: pa.RecordBatch, positions: Int64s) -> pa.RecordBatch:
    """Take the rows at these positions, even from a batch that has no columns."""
    return take_rows(columns, int64_array(positions)) if columns.num_columns else _no_columns(len(positions))


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return join_batches(batches) if batches[0].num_columns else _no_columns(sum(map(len, batches)))


def _no_columns(rows: int) -> pa.RecordBatch:
    return pa.record_batch({"row": pa.nulls(rows)}).select([])
