"""Prepares the pieces of a log, and takes the reading up again after the plan has had to widen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from engine._plan.plan import Plan
from engine._plan.widening import TypeCheck, WiderTypes
from engine._run.prepare import Prepared, Preparer
from engine._sources.contract import Altered, Begun, Chunk, Piece, Source
from engine._sources.skipping import skipping

Outcome = TypeVar("Outcome")


class StoppedInPiece(WiderTypes):
    """A `WiderTypes` that tells where in the log it was met."""

    part: int
    rows_taken: int
    """The rows of that part that came before."""
    rest: Piece


def _fitted(check: TypeCheck, plan: Plan, chunk: Chunk) -> Chunk:
    if chunk.unread is not None:
        return replace(chunk, unread=plan.schema)
    batch = check.fitted(chunk.batch)
    return chunk if batch is chunk.batch else replace(chunk, batch=batch)


def type_check_for(plan: Plan) -> TypeCheck:
    """Return the check for a source's chunks. A source turns numbers into text only where that is their spelling."""
    return TypeCheck(plan, to_text=True)


def prepared_batches(
    pieces: Iterable[Piece], preparer: Preparer, part: int = 0, fraction: float | None = None
) -> Iterator[Prepared]:
    """Yield the rows of these pieces. Raises `WiderTypes` before the first chunk that the plan cannot hold."""
    plan, rows_taken = preparer.plan, 0
    check = type_check_for(plan)
    for piece in pieces:
        # Even rows that `where` drops can show whether text times have offsets.
        chunks = piece.without(plan.unused, sifted=plan.decided).chunks()
        for chunk in chunks:
            if not chunk.batch.num_rows and not chunk.news:
                continue
            try:
                fitted = _fitted(check, plan, chunk)
            except WiderTypes as wider:
                stop = StoppedInPiece(wider.schema, wider.sample)
                stop.part, stop.rows_taken, stop.rest = part, rows_taken, Begun(chain([chunk], chunks), piece)
                raise stop from None
            for prepared in preparer.prepare(fitted):
                prepared.part, prepared.fraction = part, fraction
                yield prepared
            rows_taken += chunk.batch.num_rows


class FittedSource(Source):
    """A source whose chunks all have the types of one plan, for a reader that joins them."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self._source, self._plan, self._check = source, plan, type_check_for(plan)
        self.schema, self.files, self.size = plan.schema, source.files, source.size

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        return (Altered(piece, self._fitted) for piece in self._source.pieces(files))

    def _fitted(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        return (_fitted(self._check, self._plan, chunk) for chunk in chunks)


class Remaining:
    """The pieces of a log that a run has yet to take."""

    def __init__(self, source: Source, pieces: Callable[[], Iterator[Piece]]) -> None:
        self._pieces, self._latest = pieces, iter(list[Piece]())
        # Threads read ahead only in such a source, and what they read before the widening has the old types.
        self._reads_again = source.rereadable and not source.waits

    def pieces(self) -> Iterator[Piece]:
        self._latest = self._pieces()
        return self._latest

    def resume_at(self, wider: WiderTypes, rows_taken: int) -> None:
        """Leave out what came before `wider`, which is `rows_taken` rows of the latest reading."""
        earlier, latest = self._pieces, self._latest
        if not isinstance(wider, StoppedInPiece):
            self._pieces = lambda: skipping(earlier(), rows_taken)
        elif self._reads_again:
            part, rows_in_part = wider.part, wider.rows_taken
            self._pieces = lambda: _from_part(earlier(), part, rows_in_part)
        else:
            rest = chain([wider.rest], latest)
            self._pieces = lambda: rest


def _from_part(pieces: Iterable[Piece], part: int, rows_taken: int) -> Iterator[Piece]:
    """Pass over the earlier pieces unread. Empty ones take their places, so that the progress stays right."""
    for number, piece in enumerate(pieces):
        if number < part:
            yield Begun((), piece)
        elif number == part:
            yield from skipping([piece], rows_taken)
        else:
            yield piece


def in_widest_types(source: Source, attempt: Callable[[], Outcome]) -> Outcome:
    """Repeat an attempt, which plans afresh and reads the source, until its types hold every row."""
    while True:
        try:
            return attempt()
        except WiderTypes as wider:
            if not source.rereadable or wider.schema == source.schema:
                raise
            source.widen(wider.schema)
