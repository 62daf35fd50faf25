"""Reads files of a table that overlap in time as one file, in the order of their times.

This is an external merge sort. A piece, which is about a row group, is read and sorted when the merge reaches its
earliest time, and then waits in blocks, in memory or in a temporary file. Ties go by the order of the files and of
their rows, so the order never depends on sizes of batches or on the columns read, and a checkpoint can count rows.
"""

import heapq
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._arrow.columns import find_column, names_along, read_column
from engine._arrow.rows import row_bytes, with_large_offsets
from engine._sources.contract import BATCH_ROWS, Chunk, Needs, Piece, rows_that_fit
from engine._sources.files.parquet import ParquetFile
from engine._sources.files.projection import Projections
from engine._sources.locations import Location, reading
from engine._sources.schemas import cast_column, conform, needed_paths
from engine._sources.time_order import NO_TIME, TimeOrder

MEMORY_BYTES = 64 << 20
"""Sorted blocks beyond this many bytes are spilled to disk."""
BLOCKS_IN_BATCH = 16
_LEAST_BLOCK_ROWS = 256


def table_columns(location: Location, needs: Needs) -> pa.Schema:
    """Return the needed columns in the schema of a file's table."""
    assert location.member is not None
    schema = location.member.schema
    return pa.schema([schema.field(root) for root in sorted({path[0] for path in needed_paths(schema, needs)})])


def conformed(piece: Piece, location: Location, schema: pa.Schema) -> Iterator[Chunk]:
    """Yield a piece's rows with the table's columns, in layouts that can be concatenated across files."""
    assert location.member is not None
    for chunk in piece.chunks():
        batch = conform(chunk.batch, schema, location.member.constants, location.name)
        if batch.num_columns:
            batch = pa.RecordBatch.from_arrays(list(map(with_large_offsets, batch.columns)), schema.names)
        yield replace(chunk, batch=batch)


def _sort_keys(chunk: Chunk, order: TimeOrder | None) -> Int64s:
    if order is None:
        return np.full(chunk.batch.num_rows, NO_TIME)
    return order.sort_keys(read_column(chunk.batch, find_column(chunk.batch.schema, order.column)))


class TimeBounds:
    """Finds the earliest and the latest time in each piece of a file: in its footer or, failing that, in its rows."""

    def __init__(self, order: TimeOrder) -> None:
        self._order, self._needs = order, Needs((order.column,), time_order=order)
        self._projections = Projections(self._needs)

    def of(self, location: Location) -> list[tuple[int, int]]:
        file, schema = ParquetFile(location, self._projections), table_columns(location, self._needs)
        in_footer, bounds = self._bounds_in_footer(file, schema), []
        for groups, piece in file.pieces_with_groups():
            keys = None if in_footer is None else in_footer[:, groups].ravel()
            if keys is None or NO_TIME in keys:
                keys = _sort_keys(Chunk.joined(list(conformed(piece, location, schema))), self._order)
                keys = keys[keys != NO_TIME]
            bounds.append((int(keys.min()), int(keys.max())) if len(keys) else (NO_TIME, NO_TIME))
        return bounds

    def _bounds_in_footer(self, file: ParquetFile, schema: pa.Schema) -> Int64s | None:
        path = find_column(schema, self._order.column)
        ranges = file.ranges(names_along(schema, path))
        if ranges is None or not self._order.agrees_with_statistics(ranges.low.type):
            return None
        type = read_column(pa.RecordBatch.from_pylist([], schema), path).type
        with reading(file.location.name):
            return np.stack([self._order.sort_keys(cast_column(each, type)) for each in (ranges.low, ranges.high)])


@dataclass
class _Block:
    """Sorted rows of one piece."""

    file: int
    rank: tuple[int, int]
    """The numbers of the piece and of the block within it, which break ties between equal times."""
    chunk: Chunk
    keys: Int64s

    def cut(self, rows: int) -> tuple["_Block", "_Block"]:
        head = replace(self, chunk=self.chunk.slice(0, rows), keys=self.keys[:rows])
        return head, replace(self, chunk=self.chunk.slice(rows, len(self.keys)), keys=self.keys[rows:])


class _WaitingBlocks:
    """Stores sorted blocks, in memory or in a temporary file, until the merge reaches them."""

    def __init__(self) -> None:
        self._in_memory: dict[tuple[int, int], tuple[_Block, int]] = {}
        self._on_disk: dict[tuple[int, int], tuple[int, pa.Schema, int, int]] = {}
        self._bytes = 0
        # With this size, the file is created on disk only when it is first written.
        self._file = tempfile.SpooledTemporaryFile(max_size=1, prefix="floodmark-")  # noqa: SIM115

    def put(self, block: _Block, size: int, *, in_memory: bool) -> None:
        if in_memory or block.chunk.broken:  # The file has no place for the reasons of broken rows.
            self._in_memory[block.rank] = block, size
            self._bytes += size
            return
        batch = block.chunk.batch.append_column("", pa.array(block.keys))
        with reading("A temporary file of sorted rows", "Make room in the temporary folder, or set TMPDIR."):
            start = self._file.seek(0, 2 if self._on_disk else 0)
            if not self._on_disk:
                self._file.truncate()
            self._on_disk[block.rank] = block.file, batch.schema, start, self._file.write(batch.serialize())

    def has_room(self, size: int) -> bool:
        """Whether a piece may stay in memory. A piece always may if nothing else is stored."""
        return self._bytes + size <= MEMORY_BYTES or not (self._in_memory or self._on_disk)

    def take(self, rank: tuple[int, int]) -> _Block:
        if rank in self._in_memory:
            block, size = self._in_memory.pop(rank)
            self._bytes -= size
            return block
        file, schema, start, size = self._on_disk.pop(rank)
        self._file.seek(start)
        batch = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), schema)
        last = batch.num_columns - 1
        return _Block(file, rank, Chunk(batch.remove_column(last)), np.asarray(batch.column(last)))

    def close(self) -> None:
        self._file.close()


class _MergedRows(Piece):
    """A piece of the merged output. Its blocks are concatenated and sorted on the thread that reads it."""

    def __init__(self, blocks: Sequence[_Block], names: Sequence[str]) -> None:
        self._blocks, self._names = blocks, names
        self._merged: Chunk | None = None
        self.rows = sum(len(each.keys) for each in blocks)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the merged rows, because each block is a slice that would be pickled with its whole piece."""
        return {**self.__dict__, "_blocks": (), "_merged": next(self.chunks())}

    def chunks(self) -> Iterator[Chunk]:
        if self._merged is not None:
            yield self._merged
            return
        order = np.argsort(np.concatenate([each.keys for each in self._blocks]), kind="stable")
        chunk = Chunk.joined([each.chunk for each in self._blocks]).take(order)
        owners = np.repeat(np.arange(len(self._blocks), dtype=np.int32), [len(each.keys) for each in self._blocks])
        names = pa.array([self._names[each.file] for each in self._blocks], pa.string())
        yield replace(chunk, file=self.file, files=pa.DictionaryArray.from_arrays(owners[order], names))


class MergedFile:
    """An `OpenFile` for a location that has a `merge`."""

    advice = ""

    def __init__(self, location: Location, needs: Needs) -> None:
        assert location.merge is not None
        self.location, self._merge = location, location.merge
        if (order := self._merge.order) is not None:
            needs = replace(needs, columns=tuple(dict.fromkeys([*needs.columns, order.column])))
        projections = Projections(replace(needs, labels=frozenset(), sieve=None, time_order=None))
        self._files = [ParquetFile(each, projections) for each in self._merge.files]
        self.schema = table_columns(location, needs)
        self.names = self.schema.names

    def pieces(self) -> Iterator[Piece]:
        unopened = [
            (number, piece, low)
            for number, (file, lows) in enumerate(zip(self._files, self._merge.lows, strict=True))
            for piece, low in zip(file.pieces(), lows, strict=True)
        ]
        total, given = sum(piece.rows or 0 for _, piece, _ in unopened), 0
        names = [each.name for each in self._merge.files]
        with closing(_WaitingBlocks()) as waiting:
            for blocks in self._in_order(unopened, waiting):
                piece = _MergedRows(blocks, names)
                before, given = given, given + (piece.rows or 0)
                piece.file = self.location.name
                piece.size = self.location.size * given // total - self.location.size * before // total
                piece.held = sum(row_bytes(each.chunk.batch) * len(each.keys) for each in blocks)
                yield piece

    def _in_order(self, unopened: Sequence[tuple[int, Piece, int]], waiting: _WaitingBlocks) -> Iterator[list[_Block]]:
        """Yield lists of blocks, such that all rows of one list sort before all rows of the next."""
        # The heap holds the first key and the rank of each stored block. An unread piece has the block number -1.
        heap = [(low, (number, -1)) for number, (_, _, low) in enumerate(unopened)]
        heapq.heapify(heap)
        active: list[_Block] = []
        while heap:
            # Each pass visits every active block, so it loads at least as many new blocks, and a batch of rows.
            blocks, rows, enough = len(active), 0, BATCH_ROWS
            while heap and (blocks > 0 or rows < enough):
                _, rank = heapq.heappop(heap)
                if rank[1] < 0:
                    for entry in self._open(rank[0], *unopened[rank[0]], waiting, len(unopened)):
                        heapq.heappush(heap, entry)
                    continue
                active.append(block := waiting.take(rank))
                blocks, rows = blocks - 1, rows + len(block.keys)
                enough = rows_that_fit(row_bytes(block.chunk.batch), enough)
            active.sort(key=lambda each: each.rank)
            cuts = [each.cut(_rows_before(each, *heap[0]) if heap else len(each.keys)) for each in active]
            active = [rest for _, rest in cuts if len(rest.keys)]
            if ready := [head for head, _ in cuts if len(head.keys)]:
                yield ready

    def _open(
        self, number: int, file: int, piece: Piece, low: int, waiting: _WaitingBlocks, pieces: int
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        """Read and sort a piece, store it as blocks, and yield the heap's entry for each block."""
        chunk = Chunk.joined(list(conformed(piece, self._merge.files[file], self.schema)))
        keys = np.maximum(_sort_keys(chunk, self._merge.order), low)
        if (keys[1:] < keys[:-1]).any():
            order = np.argsort(keys, kind="stable")
            chunk, keys = chunk.take(order), keys[order]
        width = row_bytes(chunk.batch) + keys.itemsize
        # A block of every piece may be active at once.
        step = rows_that_fit(width * BLOCKS_IN_BATCH, max(8 * BATCH_ROWS // pieces, _LEAST_BLOCK_ROWS))
        step = min(step, max(BATCH_ROWS // BLOCKS_IN_BATCH, 1))
        fits = waiting.has_room(width * len(keys))
        for index, start in enumerate(range(0, len(keys), step)):
            block = _Block(file, (number, index), chunk.slice(start, start + step), keys[start : start + step])
            waiting.put(block, width * len(block.keys), in_memory=fits)
            yield int(block.keys[0]), block.rank


def _rows_before(block: _Block, key: int, rank: tuple[int, int]) -> int:
    return int(np.searchsorted(block.keys, key, "right" if block.rank < rank else "left"))
