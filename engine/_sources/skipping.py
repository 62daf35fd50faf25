"""Skips the consumed rows of an input, and cuts the rest for checkpoints.

Positions count rows, so they do not depend on how a release or a reader forms its batches.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from engine._sources.contract import Altered, Begun, Chunk, Piece

Element = TypeVar("Element")


def skipping(pieces: Iterable[Piece], rows: int) -> Iterator[Piece]:
    """Yield the pieces without their first `rows` rows. Pieces with a known row count are skipped unread."""
    for piece in pieces:
        if rows and piece.rows is not None and piece.rows <= rows:
            rows -= piece.rows
        elif rows and (rows := rows - piece.drop_head(rows)):
            chunks = piece.chunks()
            for chunk in chunks:
                length = chunk.batch.num_rows
                if rows < length:
                    rest = Begun(itertools.chain([chunk.slice(rows, length)], chunks), piece)
                    rest.rows, rows = None, 0
                    yield rest
                    break
                rows -= length
        else:
            yield piece


def _with_next(items: Iterable[Element]) -> Iterator[tuple[Element, Element | None]]:
    """Pair each item with the next one, or the last item with None.

    If reading the next item fails, the current one is first yielded paired with itself.
    """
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


def for_checkpoints(pieces: Iterable[Piece], most: int | None) -> Iterator[Piece]:
    """Cut chunks to at most `most` rows, so that a checkpoint can follow each, and mark the last of each file."""
    for is_of_files, run in itertools.groupby(pieces, lambda piece: piece.file is not None):
        for piece, following in _with_next(run) if is_of_files else ((piece, piece) for piece in run):
            yield Altered(piece, partial(_cut, most, following is None or following.file != piece.file))


def _cut(most: int | None, ends_file: bool, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    if ends_file:
        chunks = (replace(each, ends_file=each.ends_file or after is None) for each, after in _with_next(chunks))
    return (part for chunk in chunks for part in chunk.cut(most))
