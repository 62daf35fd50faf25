"""Goes on from the middle of a log. Places are counted in rows, which no release or reader counts otherwise."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from engine._run.prepare import slice_of
from engine._run.replay import Begun
from engine._sources.contract import Chunk, Piece

Item = TypeVar("Item")


def skipping(pieces: Iterable[Piece], rows: int) -> Iterator[Piece]:
    """The pieces without their first `rows`, which are not read where the format can count them."""
    for piece in pieces:
        if rows and piece.rows is not None and piece.rows <= rows:
            rows -= piece.rows
        elif rows:
            rows -= piece.drop_head(rows)
            chunks = piece.chunks()
            for chunk in chunks:
                length = chunk.batch.num_rows
                if rows < length:
                    rest = Begun(piece, itertools.chain([slice_of(chunk, rows, length)], chunks))
                    rest.rows, rows = None, 0
                    yield rest
                    break
                rows -= length
        else:
            yield piece


def _with_next(items: Iterable[Item]) -> Iterator[tuple[Item, Item | None]]:
    """Each item with the one after it. A failure to read that one waits its turn, and the item stands in for it."""
    rest = iter(items)
    item = next(rest, None)
    while item is not None:
        try:
            following = next(rest, None)
        except Exception:
            yield item, item
            raise
        yield item, following
        item = following


class Cutter:
    """Cuts chunks so that a checkpoint can fall every `most` rows, and finds where files end."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self.last_pieces: dict[tuple[str | None, int], int] = {}
        """The rows of each file's last piece, by file and index, from before its last chunk is given."""

    def pieces(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece, following in _with_next(pieces):
            last = piece.file is not None and (following is None or following.file != piece.file)
            yield Begun(piece, self._cut(self._measured(piece) if last else piece.chunks()))

    def _measured(self, piece: Piece) -> Iterator[Chunk]:
        rows = 0
        for chunk, following in _with_next(piece.chunks()):
            rows += chunk.batch.num_rows
            if following is None:
                self.last_pieces[piece.file, piece.index] = rows
            yield chunk

    def _cut(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            if self._most is None or chunk.batch.num_rows <= self._most:
                yield chunk
            else:
                starts = range(0, chunk.batch.num_rows, self._most)
                yield from (slice_of(chunk, start, start + self._most) for start in starts)
