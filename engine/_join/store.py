"""The columns of the rows that one side holds. They stay in the batches that they came in, for as long as that pays."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, nulls_of
from engine._arrow.picks import ROW_BITS, take_with_arrow
from engine._arrow.rows import join_batches, row_bytes, take_rows
from engine._arrow.types import Array
from engine._arrow.weights import varying_bytes
from engine._graph import contract
from engine._join.candidates import RowNumbers
from engine._kernels.joins.chunks import Chunk, Picked
from engine._kernels.joins.held import Held

_SMALL_BYTES, _SMALL_ROWS = 1 << 20, 1 << 14
_LONG_VALUE = 1 << 7
_TEXT_TYPES = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
_Contents: TypeAlias = tuple[pa.RecordBatch, int, NDArray[np.int32] | None]
"""The arguments of a `Chunk`."""


class Store:
    """The chunks of one side. They cover its rows, from the ring's tail or before it to its head, without a gap."""

    def __init__(self, held: Held, schema: pa.Schema) -> None:
        self.held, self._schema, self._types = held, schema, schema.types
        self._chunk = _Measurer(self._types).chunk
        self._chunks: list[Chunk] = []
        self._unchecked = 0
        """The number of chunks at the end that `release` has not seen."""
        self.nbytes = 0

    def add(self, columns: pa.RecordBatch, positions: NDArray[np.int32] | None) -> None:
        """Add the columns of the rows that the ring is to take next: those at `positions`, or all if that is None."""
        self._append(self._chunk(columns, self.held.head, positions))
        self._unchecked += 1

    def _append(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self.nbytes += _bytes_of(chunk)

    def _pop(self) -> Chunk:
        self.nbytes -= _bytes_of(self._chunks[-1])
        return self._chunks.pop()

    def release(self, spare: int) -> bool:
        """Drop the chunks behind the ring's tail. Return whether so many of the rest are finished that a sweep pays.

        A small store may keep `spare` more finished rows, since the tail will probably pass their chunk soon.
        """
        dropped = bisect_right(self._chunks, self.held.tail, key=lambda chunk: chunk.first + chunk.count)
        self.nbytes -= sum(map(_bytes_of, self._chunks[:dropped]))
        del self._chunks[:dropped]
        most = 3 * self.held.live + (spare if self.nbytes <= 2 * contract.OUTPUT_BYTES else 0)
        if self._chunks and self.held.head - self._chunks[0].first > most:
            return True
        fresh = [self._pop() for _ in range(min(self._unchecked, len(self._chunks)))]
        for chunk in reversed(fresh):
            self._append_compactly(chunk)
        self._unchecked = 0
        return False

    def renumber(self, kept: RowNumbers) -> None:
        """Follow a sweep of the ring, which has kept these rows."""
        chunks, self._chunks, self._unchecked, self.nbytes = self._chunks, [], 0, 0
        starts = np.searchsorted(kept, np.array([chunk.first for chunk in chunks], np.int32)).tolist()
        for chunk, (start, stop) in zip(chunks, pairwise([*starts, len(kept)]), strict=True):
            if stop - start == chunk.count:
                chunk.first = self.held.tail + start
                self._append_compactly(chunk)
            elif start < stop:
                among = kept[start:stop] - chunk.first
                positions = among if chunk.positions is None else chunk.positions[among]
                self._append_compactly(self._chunk(chunk.columns, self.held.tail + start, positions))

    def _append_compactly(self, chunk: Chunk) -> None:
        """Append a chunk, or a copy of its rows if they are only a part of its batch, and merge small chunks."""
        if chunk.positions is not None and 3 * _rows_in_use(chunk.positions) < 2 * chunk.columns.num_rows:
            chunk = self._chunk(*_packed(chunk))
        while self._chunks and _can_merge(self._chunks[-1], chunk):
            chunk = self._chunk(*_merged(self._pop(), chunk))
        self._append(chunk)

    def pick(self, rows: RowNumbers) -> Picked:
        return Picked(self._chunks, rows)

    def column(self, rows: Picked, column: int) -> Array:
        """Return one column of the picked rows. A large part of a batch, in its own order, is not copied."""
        if rows.start >= 0 and 8 * rows.count > (columns := rows.chunks[0].columns).num_rows:
            return columns.column(column).slice(rows.start, rows.count)
        return _copied(rows, column, self._types[column])

    def dump(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows that are still held, in order, each with its `time` and whether it has `matched`."""
        live, schema = self.held.live_rows(), saved_schema(self._schema)
        starts = np.searchsorted(live, np.array([chunk.first for chunk in self._chunks], np.int32)).tolist()
        for chunk, (first, stop) in zip(self._chunks, pairwise([*starts, len(live)]), strict=True):
            # A row of a window join is saved once for each of its windows.
            most = max(2 * contract.OUTPUT_BYTES // max(chunk.row_bytes, 1), chunk.columns.num_rows)
            for rows in (live[at : min(at + most, stop)] for at in range(first, stop, most)):
                picked = self.pick(rows)
                columns = [_copied(picked, column, type) for column, type in enumerate(self._types)]
                words = int64_array(self.held.times_of(rows)), int64_array(self.held.are_matched(rows).view(np.uint8))
                yield pa.RecordBatch.from_arrays([*columns, *words], schema=schema)


def extra_bytes(rows: Picked) -> Int64s:
    """Return each row's bytes in the columns in which some values are far longer than most."""
    extra, (chunk_numbers, positions) = np.zeros(rows.count, np.int64), np.divmod(rows.picks(), 1 << ROW_BITS)
    for number, chunk in enumerate(rows.chunks, 1):
        if chunk.extra is not None:
            is_own = chunk_numbers == number
            extra[is_own] = chunk.extra[positions[is_own]]
    return extra


class _Measurer:
    """Makes chunks of one schema, with the sizes of their rows."""

    def __init__(self, types: Sequence[pa.DataType]) -> None:
        self._fixed_bytes, self._texts, self._others = 0.0, list[int](), list[int]()
        for column, type in enumerate(types):
            if type in _TEXT_TYPES:
                self._texts.append(column)
            elif pa.types.is_primitive(type) and type != pa.null():
                self._fixed_bytes += type.bit_width / 8
            else:
                self._others.append(column)

    def chunk(self, columns: pa.RecordBatch, first: int, positions: NDArray[np.int32] | None) -> Chunk:
        chunk, uneven = Chunk(columns, first, positions), list(self._others)
        size = self._fixed_bytes + (row_bytes(columns.select(self._others)) if self._others else 0)
        for column in self._texts:
            mean, longest = chunk.measure_text(column)
            size += mean
            if longest > mean + _LONG_VALUE:
                uneven.append(column)
        chunk.row_bytes = math.ceil(size)
        for column in uneven:
            sizes = varying_bytes(columns.column(column))
            if sizes is not None and sizes.max() > sizes.mean() + _LONG_VALUE:
                chunk.extra = sizes if chunk.extra is None else chunk.extra + sizes
        return chunk


def _bytes_of(chunk: Chunk) -> int:
    return chunk.row_bytes * chunk.columns.num_rows + (0 if chunk.positions is None else 4 * chunk.count)


def _rows_in_use(positions: NDArray[np.int32]) -> int:
    return 1 + int(np.count_nonzero(positions[1:] != positions[:-1]))


def _packed(chunk: Chunk) -> _Contents:
    """Return a chunk with only the values that this one's rows use. The rows of a window join may share theirs."""
    assert chunk.positions is not None
    is_new = np.append(True, chunk.positions[1:] != chunk.positions[:-1])
    if is_new.all():
        rows, positions = np.arange(chunk.first, chunk.first + chunk.count, dtype=np.int32), None
    else:
        rows, positions = (np.flatnonzero(is_new) + chunk.first).astype(np.int32), is_new.cumsum(dtype=np.int32) - 1
    picked, schema = Picked([chunk], rows), chunk.columns.schema
    arrays = [_copied(picked, column, type) for column, type in enumerate(schema.types)]
    columns = pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else no_columns(len(rows))
    return columns, chunk.first, positions


def _can_merge(before: Chunk, last: Chunk) -> bool:
    """Whether two small chunks are of like size. Merging only those copies each row just a few times."""
    are_small = all(_bytes_of(each) < _SMALL_BYTES and each.count < _SMALL_ROWS for each in (before, last))
    return are_small and before.count <= 2 * last.count


def _merged(before: Chunk, last: Chunk) -> _Contents:
    offset, positions = before.columns.num_rows, None
    if before.positions is not None or last.positions is not None:
        early, late = (
            np.arange(each.count, dtype=np.int32) if each.positions is None else each.positions
            for each in (before, last)
        )
        positions = np.concatenate([early, late + offset])
    if not before.columns.num_columns:
        return no_columns(offset + last.columns.num_rows), before.first, positions
    return join_batches([before.columns, last.columns]), before.first, positions


def _copied(rows: Picked, column: int, type: pa.DataType) -> Array:
    if not rows.chunks:
        return nulls_of(rows.count, type)
    if not type.num_fields and (values := rows.take(column, type)) is not None:
        return values
    return take_with_arrow([chunk.columns.select([column]) for chunk in rows.chunks], rows.picks())[0]


def saved_schema(stored: pa.Schema) -> pa.Schema:
    return pa.schema([*stored, ("time", pa.int64()), ("matched", pa.int64())])


def rows_at(columns: pa.RecordBatch, positions: Int64s) -> pa.RecordBatch:
    """Take the rows at these positions, even from a batch that has no columns."""
    return take_rows(columns, int64_array(positions)) if columns.num_columns else no_columns(len(positions))


def no_columns(rows: int) -> pa.RecordBatch:
    return pa.record_batch({"row": pa.nulls(rows)}).select([])
