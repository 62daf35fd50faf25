"""Implements `order="arrival"`, which sorts the input in memory or, with `spill`, by an external merge sort."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._arrow.blocks import SavedBlock
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import row_bytes
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.aligned import chunks_of, joinable
from engine._run.resources import Resources
from engine._run.scratch import Scratch
from engine._sources.contract import BATCH_ROWS, BYTES_PER_ROW, Begun, Chunk, Piece, Source, rows_that_fit
from engine._times.ticks import Ticks

_MOST_RUNS, _MERGING_BYTES = 64, 16 << 20
"""One merge reads at most this many sorted runs, and holds about this many bytes of their blocks."""
_SORTING_BYTES_PER_ROW = 32


class _Rows(NamedTuple):
    """Rows, with their times of arrival and their positions in the log."""

    chunk: Chunk
    arrivals: Int64s
    numbers: Int64s

    def take(self, rows: Int64s) -> "_Rows":
        return _Rows(joinable(self.chunk.take(rows)), self.arrivals[rows], self.numbers[rows])


class _Sorted:
    """A stable sort of several parts by arrival time. `read` gathers a range of the sorted rows."""

    def __init__(self, parts: Sequence[_Rows]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *(len(part.arrivals) for part in parts)])
        self.order = np.argsort(
            np.concatenate([np.empty(0, np.int64), *(part.arrivals for part in parts)]), kind="stable"
        )

    def read(self, start: int, stop: int) -> _Rows:
        wanted = self.order[start:stop]
        by_place = np.argsort(wanted)
        ascending, picks = wanted[by_place], np.empty_like(by_place)
        picks[by_place] = np.arange(len(wanted))
        edges = np.searchsorted(ascending, self._starts)
        parts = [
            self._parts[owner].take(ascending[edges[owner] : edges[owner + 1]] - self._starts[owner])
            for owner in np.flatnonzero(np.diff(edges)).tolist()
        ]
        chunks, arrivals, numbers = zip(*parts, strict=True)
        return _Rows(Chunk.joined(chunks), np.concatenate(arrivals), np.concatenate(numbers)).take(picks)

    def in_parts(self, rows: int) -> Iterator[_Rows]:
        return (self.read(start, start + rows) for start in range(0, len(self.order), rows))


class _RunBlock(NamedTuple):
    first_arrival: int
    run: int
    block: SavedBlock


class ByArrival:
    """Reads a whole source and yields its rows sorted by arrival time. Rows with no arrival time come first."""

    def __init__(self, plan: Plan, source: Source, resources: Resources) -> None:
        self._plan, self._size, self._rows, self._row_bytes = plan, source.size or 0, 0, 0
        self._file_starts: list[tuple[int, str | None]] = []
        self._runs: list[list[_RunBlock]] = []
        self._scratch = None if resources.spill is None else Scratch(resources.spill.new_path)
        room = END if self._scratch is None else max(resources.room_beside(0), Scratch.LEAST_ROOM)
        held, size = list[_Rows](), 0
        for part in map(self._with_arrivals, chunks_of(source)):
            held.append(part)
            size += (row_bytes(part.chunk.batch) + _SORTING_BYTES_PER_ROW) * len(part.arrivals)
            if size > room:
                self._spill(held)
                size = 0
        # What stays in memory must leave room for the job's state.
        if held and (self._runs or size > min(room, _MERGING_BYTES if self._scratch else END)):
            self._spill(held)
        while len(self._runs) > _MOST_RUNS:
            groups = (self._runs[first : first + _MOST_RUNS] for first in range(0, len(self._runs), _MOST_RUNS))
            self._runs = [self._write_run(number, self._merged(runs)) for number, runs in enumerate(groups)]
            assert self._scratch is not None
            self._scratch.keep_only({each.block.path for run in self._runs for each in run})
        self._held = _Sorted(held)
        self._files = pa.array([file for _, file in self._file_starts], pa.string())

    def _with_arrivals(self, chunk: Chunk) -> _Rows:
        plan, first = self._plan, self._rows
        assert plan.job.arrival is not None
        batch = plan.rules.computed(chunk.batch).batch
        column = read_column(batch, find_column(batch.schema, plan.job.arrival))
        ticks = Ticks.of_integers(plan.timing.readers["arrival"].read(column, plan.timing.unit))
        if not self._file_starts or self._file_starts[-1][1] != chunk.file:
            self._file_starts.append((first, chunk.file))
        self._rows, self._row_bytes = first + len(batch), max(self._row_bytes, row_bytes(chunk.batch))
        return _Rows(chunk, np.where(ticks.valid, ticks.values, UNSET), np.arange(first, self._rows))

    @property
    def _batch_rows(self) -> int:
        return rows_that_fit(self._row_bytes, BATCH_ROWS)

    def _spill(self, held: list[_Rows]) -> None:
        self._runs.append(self._write_run(len(self._runs), [_Sorted(held)]))
        held.clear()

    def _write_run(self, number: int, sections: Iterable[_Sorted]) -> list[_RunBlock]:
        """Write sorted rows to disk as a run. Pickle is safe, as the file is private and checksummed in memory."""
        assert self._scratch is not None
        rows, run = max(_MERGING_BYTES // _MOST_RUNS // (self._row_bytes + 16), 1), []
        with self._scratch.writer() as writer:
            for batch in (batch for each in sections for batch in each.in_parts(self._batch_rows)):
                for start in range(0, len(batch.arrivals), rows):
                    part = batch.take(np.arange(start, min(start + rows, len(batch.arrivals))))
                    run.append(_RunBlock(int(part.arrivals[0]), number, writer.add(pickle.dumps(part))))
        return run

    def _merged(self, runs: Sequence[Sequence[_RunBlock]]) -> Iterator[_Sorted]:
        """Merge runs into sorted sections. Blocks load in order of first arrival, so all earlier rows are loaded."""
        held, size = list[tuple[int, _Rows]](), 0
        for first_arrival, run, block in sorted(chain.from_iterable(runs), key=lambda each: each[:2]):
            if 2 * size >= _MERGING_BYTES:
                due, held, size = *_split(held, first_arrival, run), 0
                yield due
            held.append((run, pickle.loads(block.read())))
            size += block.size
        yield _split(held, END, END)[0]

    def pieces(self) -> Iterator[Piece]:
        rows = self._batch_rows
        for section in self._merged(self._runs) if self._runs else [self._held]:
            for start in range(0, len(section.order), rows):
                piece = Begun(map(self._chunk, [section], [start]))
                piece.size = self._size * min(rows, len(section.order) - start) // self._rows
                piece.held = rows * BYTES_PER_ROW
                yield piece

    def _chunk(self, section: _Sorted, start: int) -> Chunk:
        chunk, _, numbers = section.read(start, start + self._batch_rows)
        if not self._plan.from_files:
            return replace(chunk, numbers=numbers)
        owners = np.searchsorted([first for first, _ in self._file_starts], numbers, "right") - 1
        return replace(chunk, files=pa.DictionaryArray.from_arrays(owners, self._files), numbers=numbers)


def _split(held: list[tuple[int, _Rows]], arrival: int, run: int) -> tuple[_Sorted, list[tuple[int, _Rows]]]:
    """Split held rows into those that sort before a row of this arrival and run, and the rest. Ties go by run."""
    due, rest = list[_Rows](), list[tuple[int, _Rows]]()
    for own, part in sorted(held, key=lambda each: each[0]):
        (chunk, arrivals, numbers), total = part, len(part.arrivals)
        count = int(np.searchsorted(arrivals, arrival, "right" if own <= run else "left"))
        if count:
            due.append(_Rows(chunk.slice(0, count), arrivals[:count], numbers[:count]))
        if count < total:
            rest.append((own, _Rows(chunk.slice(count, total), arrivals[count:], numbers[count:])))
    return _Sorted(due), rest
