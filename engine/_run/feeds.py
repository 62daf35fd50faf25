"""A source as parts that threads can read and prepare side by side."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._kernels.watermarks.generators import below_later
from engine._plan.timing import END
from engine._run.prepare import Prepared
from engine._sources.contract import Chunk, Piece


class Position(NamedTuple):
    """Names a prepared batch. Every reading of the same source by the same job gives the same positions."""

    file: str | None
    piece: int
    batch: int
    size_before: int
    """The share of `Source.size` that lies in earlier pieces."""


Part: TypeAlias = Callable[[], Iterator[tuple[Position, Prepared]]]
Prepare: TypeAlias = Callable[[Chunk], list[Prepared]]


def parts_of(pieces: Iterable[Piece], prepare: Prepare) -> Iterator[Part]:
    def read(piece: Piece, size_before: int) -> Iterator[tuple[Position, Prepared]]:
        batches = (each for chunk in piece.chunks() if chunk.batch.num_rows for each in prepare(chunk))
        return ((Position(piece.file, piece.index, n, size_before), each) for n, each in enumerate(batches))

    size_before = 0
    for piece in pieces:
        yield partial(read, piece, size_before)
        size_before += piece.size


class Survey:
    """What a first pass over the log tells: its partitions, and for each batch the lowest time that comes after it."""

    def __init__(self) -> None:
        self._lowest: list[dict[int, int]] = []

    def note(self, part: int, position: Position, prepared: Prepared) -> None:
        self._lowest += [{} for _ in range(part + 1 - len(self._lowest))]
        self._lowest[part][position.batch] = _core.extent(prepared.times.events)[0]

    def with_hindsight(self, parts: Iterable[Part]) -> Iterator[Part]:
        after: list[dict[int, int]] = [{} for _ in self._lowest]
        lowest = END
        for number in reversed(range(len(self._lowest))):
            for batch in sorted(self._lowest[number], reverse=True):
                after[number][batch], lowest = lowest, min(lowest, self._lowest[number][batch])
        for number, part in enumerate(parts):
            yield partial(_looking_ahead, part, after[number] if number < len(after) else {})


def _looking_ahead(part: Part, after: dict[int, int]) -> Iterator[tuple[Position, Prepared]]:
    for position, prepared in part():
        prepared.give(hindsight_marks(prepared, after.get(position.batch, END)))
        yield position, prepared


def hindsight_marks(prepared: Prepared, lowest_after: int) -> pa.Array:
    return pa.array(below_later(numbers_of(prepared.times.events, np.int64), lowest_after))
