"""Implements `align`, which reads several files at once and interleaves their rows by event time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import starmap

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, numbers_of
from engine._arrow.rows import row_bytes, with_large_offsets
from engine._kernels.watermarks.align import Interleaver
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.prepare import Preparer
from engine._sources.contract import BATCH_ROWS, Begun, Chunk, Piece, Source, rows_that_fit

_SMALL_FILE_BYTES = 256 << 10


def chunks_of(source: Source, files: Sequence[str] | None = None) -> Iterator[Chunk]:
    """Yield the non-empty chunks of a source, or of some of its files."""
    return (chunk for piece in source.pieces(files) for chunk in piece.chunks() if chunk.batch.num_rows)


def joinable(chunk: Chunk) -> Chunk:
    """Return a chunk whose columns have 64-bit offsets, so that concatenating chunks cannot overflow."""
    columns = list(map(with_large_offsets, chunk.batch.columns))
    return replace(chunk, batch=pa.RecordBatch.from_arrays(columns, chunk.batch.schema.names))


def _event_times(chunk: Chunk, preparer: Preparer) -> Int64s:
    """Return the event time of each row, with UNSET for rows that are rejected or filtered."""
    parts = []
    for prepared in preparer.prepare(chunk):
        parts.append(np.full(prepared.chunk.batch.num_rows, UNSET, np.int64))
        passed = None if prepared.validation is None else prepared.validation.passed
        parts[-1][slice(None) if passed is None else passed] = numbers_of(prepared.times.events, np.int64)
    return np.concatenate(parts)


def _first_time(chunks: Iterable[Chunk], preparer: Preparer) -> int | None:
    """Return the first valid event time, UNSET if every row is rejected or filtered, or None if there are no rows."""
    first = None
    for chunk in chunks:
        times = _event_times(chunk, preparer)
        first = int(times[np.argmax(times != UNSET)])
        if first != UNSET:
            break
    return first


class _FileBuffer:
    """Buffers the rows of one file that have been read but not emitted. The first `load` opens the file."""

    def __init__(self, plan: Plan, source: Source, path: str, is_small: bool) -> None:
        self._preparer = Preparer(plan)
        self._unread = self._read(source, path, is_small)
        self._loaded: deque[Chunk] = deque()
        self._start = self.row_bytes = 0

    @staticmethod
    def _read(source: Source, path: str, is_small: bool) -> Iterator[Chunk]:
        chunks = chunks_of(source, [path])
        # A small file is read whole, which closes it, because there may be more of them than can be open at once.
        yield from list(chunks) if is_small else chunks

    def load(self) -> Int64s:
        """Read the next chunk and return its event times, or an empty array at the end of the file."""
        chunk = next(self._unread, None)
        if chunk is None:
            return np.empty(0, np.int64)
        self._loaded.append(joinable(chunk))
        self.row_bytes = row_bytes(self._loaded[-1].batch)
        return _event_times(chunk, self._preparer)

    def pop(self, count: int) -> Iterator[Chunk]:
        while count:
            chunk, start = self._loaded[0], self._start
            self._start = stop = min(start + count, chunk.batch.num_rows)
            count -= stop - start
            if stop == chunk.batch.num_rows:
                self._loaded.popleft()
                self._start = 0
            yield chunk.slice(start, stop)


class Aligned:
    """Interleaves the files of a source by event time, holding one batch of each file that is open.

    `files` lists the files that have rows, sorted by path. That order breaks ties.
    """

    def __init__(self, plan: Plan, source: Source) -> None:
        self._plan, self._source = plan, source
        self._sizes = {file.path: file.size for file in source.files}
        firsts = ((path, _first_time(chunks_of(source, [path]), Preparer(plan))) for path in sorted(self._sizes))
        self._first_times = {path: time for path, time in firsts if time is not None}
        self.files = pa.array(list(self._first_times), pa.string())

    def pieces(self) -> Iterator[Piece]:
        """Yield the interleaved rows. Each piece is a full batch, or ends with the last row of a file."""
        queues = [
            _FileBuffer(self._plan, self._source, path, self._sizes[path] <= _SMALL_FILE_BYTES)
            for path in self._first_times
        ]
        order = Interleaver(list(self._first_times.values()), self._plan.timing.span(self._plan.job.align, END))
        unfinished, most = len(queues), BATCH_ROWS
        while unfinished:
            owners, ranks = np.empty((2, BATCH_ROWS), np.int32)
            counts = np.zeros(len(queues), np.int32)
            rows, finished = 0, None
            while rows < most and finished is None:
                taken, used_up = order.take(owners[rows:most], ranks[rows:most], counts)
                rows += taken
                if used_up is not None:
                    times = queues[used_up].load()
                    order.load(used_up, times)
                    most = rows_that_fit(queues[used_up].row_bytes, most)
                    finished = None if len(times) else used_up
            parts = [part for file in np.flatnonzero(counts).tolist() for part in queues[file].pop(int(counts[file]))]
            if parts:  # There are none if a file has been emptied since it was opened.
                starts = np.cumsum(counts) - counts
                piece = Begun(starmap(self._join, [(parts, owners[:rows], starts, ranks[:rows], finished)]))
                piece.rows = rows
                yield piece
            unfinished -= finished is not None

    def _join(
        self,
        parts: Sequence[Chunk],
        owners: NDArray[np.int32],
        starts: NDArray[np.intp],
        ranks: NDArray[np.int32],
        finished: int | None,
    ) -> Chunk:
        """Interleave `parts`. Output row i is row `ranks[i]` of file `owners[i]`, whose rows begin at `starts`."""
        files = pa.DictionaryArray.from_arrays(owners, self.files)
        return replace(Chunk.joined(parts).take(starts[owners] + ranks), files=files, finished=finished)
