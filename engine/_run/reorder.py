"""Reads a log in another order than it is stored in: `order="arrival"` and `align`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._columns import find_column, plain, read_column, take_rows
from engine._io.pieces import BATCH_ROWS, Chunk, Piece, Source
from engine._kernels.align import interleave
from engine._plan.inputs import with_computed
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.prepare import Preparer, Shuffled
from engine._times.ticks import Ticks, numbers_of


class _Lazy(Piece):
    def __init__(self, chunks: Callable[[], Iterator[Chunk]], index: int = 0, size: int = 0) -> None:
        self._chunks, self.index, self.size = chunks, index, size

    def chunks(self) -> Iterator[Chunk]:
        return self._chunks()


def _chunks(source: Source, files: Sequence[str] | None = None) -> Iterator[Chunk]:
    return (chunk for piece in source.pieces(files) for chunk in piece.chunks() if chunk.batch.num_rows)


def _gather(
    chunks: Sequence[Chunk], owners: NDArray[np.intp], rows: NDArray[np.int64]
) -> tuple[pa.RecordBatch, dict[int, str]]:
    """Row `rows[i]` of chunk `owners[i]`, for each i, and the reasons of those that are broken."""
    by_owner = np.argsort(owners, kind="stable")
    parts, broken = [], {}
    for places in np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1):
        chunk = chunks[owners[places[0]]]
        part = take_rows(chunk.batch, pa.array(rows[places]))
        parts.append(pa.RecordBatch.from_arrays([plain(column) for column in part.columns], part.schema.names))
        for place in places[np.isin(rows[places], list(chunk.broken))].tolist() if chunk.broken else ():
            broken[place] = chunk.broken[int(rows[place])]
    if len(parts) == 1:
        return parts[0], broken
    joined = pa.concat_tables(map(pa.table, parts), promote_options="permissive").combine_chunks().to_batches()[0]
    return take_rows(joined, pa.array(np.argsort(by_owner))), broken


class ByArrival:
    """Holds the needed columns of the whole log in memory. Rows with no arrival time come first."""

    def __init__(self, plan: Plan, source: Source) -> None:
        assert plan.job.arrival is not None
        self._chunks, self._size, self._from_files = list(_chunks(source)), source.size or 0, plan.from_files
        arrivals = [np.empty(0, np.int64)]
        for chunk in self._chunks:
            batch = with_computed(plan.job, chunk.batch)
            column = read_column(batch, find_column(batch.schema, plan.job.arrival))
            ticks = Ticks.of_integers(plan.timing.readers["arrival"].read(column, plan.timing.unit))
            arrivals.append(np.where(ticks.valid, ticks.values, UNSET))
        self._starts = np.cumsum([len(each) for each in arrivals])
        self._order = np.argsort(np.concatenate(arrivals), kind="stable")
        self._files = pa.array([chunk.file for chunk in self._chunks], pa.string())

    def pieces(self) -> Iterator[Piece]:
        starts = range(0, len(self._order), BATCH_ROWS)
        for index, start in enumerate(starts):
            yield _Lazy(lambda start=start: self._read(start), index, self._size // len(starts))  # type: ignore[misc]

    def _read(self, start: int) -> Iterator[Chunk]:
        numbers = self._order[start : start + BATCH_ROWS]
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        batch, broken = _gather(self._chunks, owners, numbers - self._starts[owners])
        files = pa.DictionaryArray.from_arrays(owners, self._files) if self._from_files else None
        yield Shuffled(batch, None, broken, files, numbers)


@dataclass
class _Head:
    """The part of one file that is in memory."""

    rest: Iterator[Chunk]
    chunk: Chunk | None = None
    times: NDArray[np.int64] | None = None


class Aligned:
    """Holds a batch of each file in memory. `files` are in the order of their paths, which breaks ties."""

    def __init__(self, plan: Plan, source: Source) -> None:
        self._plan, self._source = plan, source
        paths = sorted({file.path for file in source.files})
        self.files = pa.array([path for path in paths if next(_chunks(source, [path]), None)], pa.string())

    def pieces(self) -> Iterator[Piece]:
        return (_Lazy(lambda chunk=chunk: iter([chunk]), index) for index, chunk in enumerate(self._merge()))  # type: ignore[misc]

    def _refill(self, head: _Head, preparer: Preparer) -> None:
        """A rejected or filtered row has no time to wait for: it goes as soon as its file is next looked at."""
        head.chunk, head.times = next(head.rest, None), None
        if head.chunk is not None:
            parts = []
            for prepared in preparer.prepare(head.chunk):
                parts.append(np.full(prepared.chunk.batch.num_rows, UNSET, np.int64))
                passed = None if prepared.verdict is None else prepared.verdict.passed
                parts[-1][slice(None) if passed is None else passed] = numbers_of(prepared.times.events, np.int64)
            head.times = np.concatenate(parts)

    def _merge(self) -> Iterator[Chunk]:
        preparer = Preparer(self._plan)
        heads = [_Head(_chunks(self._source, [path])) for path in self.files.to_pylist()]
        for head in heads:
            self._refill(head, preparer)
        cursors = np.zeros(len(heads), np.int64)
        current, slack = -1, self._plan.timing.span(self._plan.job.align, END)
        while any(head.chunk is not None for head in heads):
            owners, rows, current = interleave([head.times for head in heads], cursors, current, slack, BATCH_ROWS)
            batch, broken = _gather([head.chunk for head in heads], owners, rows)  # type: ignore[misc]
            last, finished = int(owners[-1]), None
            if cursors[last] == len(heads[last].times):  # type: ignore[arg-type]
                self._refill(heads[last], preparer)
                cursors[last] = 0
                finished = last if heads[last].chunk is None else None
            yield Shuffled(batch, None, broken, pa.DictionaryArray.from_arrays(owners, self.files), None, finished)
