"""Cuts a log into bundles: runs of consecutive pieces, each the work of one task."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from engine._plan.plan import Plan
from engine._ray.pool import Pool, Ref
from engine._run.outlook import Stops, with_lowest_after
from engine._run.prepare import Prepared, Preparer
from engine._run.reading import prepared_batches
from engine._sources.contract import BYTES_PER_ROW, Begun, Piece
from engine._sources.files.source import FileSource
from engine._sources.skipping import skipping

_FILES_AT_ONCE = 16


@dataclass(frozen=True)
class Bundle:
    pieces: list[Piece]

    def batches(self, plan: Plan, stops: Stops | None = None, part: int = 0) -> Iterator[Prepared]:
        """Prepare the rows. A bundle is one part of the log, and `stops` are for a job that looks ahead."""
        batches = prepared_batches(self.pieces, Preparer(plan), part)
        return batches if stops is None else with_lowest_after(batches, stops)


def bundles_of(pool: Pool, source: FileSource, taken: int, rows: int) -> Iterator[Ref]:
    """Yield bundles of about `rows` rows, in order. An earlier run has `taken` some rows of the first file.

    A Parquet file's footer says where its pieces are. Any other file has to be read to be cut, so a worker does that.
    """
    sizes = {mark.path: mark.size for mark in source.files}
    if taken:
        begun = next(iter(sizes))
        del sizes[begun]
        yield from pool.stream(cut, source.only([begun]), rows, taken)
    for indexed, names in groupby(sizes, source.is_indexed):
        if indexed:
            yield from map(pool.put, cut(source.only(names), rows))
            continue
        streams: deque[Iterator[Ref]] = deque()
        for run in _grouped_by_size(names, sizes, rows * BYTES_PER_ROW):
            streams.append(pool.stream(cut, source.only(run), rows))
            if len(streams) >= min(pool.cores, _FILES_AT_ONCE):
                yield from streams.popleft()
        while streams:
            yield from streams.popleft()


def _grouped_by_size(names: Iterable[str], sizes: dict[str, int], enough: int) -> Iterator[list[str]]:
    run, size = [], 0
    for name in names:
        run.append(name)
        size += sizes[name]
        if size >= enough:
            yield run
            run, size = [], 0
    if run:
        yield run


def cut(source: FileSource, enough: int, taken: int = 0) -> Iterator[Bundle]:
    pieces, rows = [], 0
    for piece in skipping(source.pieces(), taken):
        # What a checkpoint has left of a piece must be read in order to travel.
        pieces.append(Begun(list(piece.chunks()), piece) if isinstance(piece, Begun) else piece)
        rows += piece.likely_rows
        if rows >= enough:
            yield Bundle(pieces)
            pieces, rows = [], 0
    if pieces:
        yield Bundle(pieces)
