"""Reads Parquet files in pieces: a large row group, a few small ones, or a few small files.

The footer decides who decodes each column: the page reader if it knows the type, the codec and the encodings, and
pyarrow otherwise.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._sources.contract import BATCH_ROWS, Chunk, Piece
from engine._sources.files.flat_batches import FlatBatches, GroupChunks, with_flat_columns
from engine._sources.files.flat_columns import SharedInterners
from engine._sources.files.footers import CURE, SharedFooter, open_with_pyarrow, read_footer
from engine._sources.files.int96 import Int96Check
from engine._sources.files.projection import NamePath, Projection, Projections
from engine._sources.files.pyarrow_batches import PyarrowBatches
from engine._sources.files.random_access import RandomAccess
from engine._sources.files.statistics import Span, bounds_of, keeps_its_bounds, spans_of
from engine._sources.locations import Location, reading
from engine._spec.sieve import Ranges

_EXCLUDED_ROWS = 16 * BATCH_ROWS
"""The most rows in an excluded piece. A reader that must decode them anyway can still use several threads."""


class ParquetFile:
    """An `OpenFile` in Parquet. The footer is not kept in memory, because a folder may have very many files."""

    advice = ""

    def __init__(self, location: Location, projections: Projections) -> None:
        self.location = location
        with reading(location.name, CURE), closing(RandomAccess(location)) as file:
            footer = read_footer(file)
            projection = self._projection = projections.of(file, footer.description, location.member)
            self._spans = spans_of(open_with_pyarrow(file).metadata, projection.bounded) if projection.bounded else {}
            self.group_rows, self.rows = footer.group_rows, sum(footer.group_rows)
            # Each request for a remote file waits, so those are better spread over threads.
            self._is_small_and_flat = location.is_local and self.rows < BATCH_ROWS
            if self._is_small_and_flat:
                groups = [footer.chunks(at, projection.flat) for at, rows in enumerate(self.group_rows) if rows]
                self._is_small_and_flat = _are_all(_readable_leaves(projection, groups), projection)
        self.names, self.schema = projection.names, projection.schema
        self._excluded = [False] * len(self.group_rows)

    def spans(self, name: NamePath, type: pa.DataType) -> list[Span]:
        """Return each row group's statistics for a column of the filter, if they hold when it is read as `type`."""
        if name in self._spans and keeps_its_bounds(self._projection.bounded[name][1], type):
            return self._spans[name]
        return [Span()] * len(self.group_rows)

    def exclude(self, groups: list[bool]) -> None:
        """Record for each row group whether the filter rules it out, and release the statistics."""
        self._spans, self._excluded = {}, groups

    def ranges(self, name: NamePath) -> Ranges | None:
        """Return the bounds of the time column in each row group, in the file's own type."""
        if not self._spans.get(name):
            return None
        return bounds_of(self._spans[name], self._projection.bounded[name][1])

    def pieces(self) -> Iterator[Piece]:
        return (piece for _, piece in self.pieces_with_groups())

    def pieces_with_groups(self, interners: SharedInterners | None = None) -> Iterator[tuple[list[int], Piece]]:
        """Yield each piece that has undeleted rows, with the numbers of its row groups."""
        total, done, footer = self.rows, 0, SharedFooter(self.location, self.group_rows)
        deleted = np.empty(0, np.int64) if self.location.member is None else self.location.member.deleted
        for groups, rows in _runs_of_groups(self.group_rows, self._excluded):
            piece = _RowGroups(footer, groups, self._projection, list(self._projection.roots), interners)
            piece.file, piece.rows, piece.excluded = self.location.name, rows, self._excluded[groups[0]]
            piece.size = self.location.size * (done + rows) // total - self.location.size * done // total
            gone = deleted[slice(*np.searchsorted(deleted, [done, done + rows]))] - done if len(deleted) else deleted
            done += rows
            if len(gone) < rows:
                yield groups, _WithoutRows(piece, gone) if len(gone) else piece

    @property
    def _is_joinable(self) -> bool:
        member = self.location.member
        return self._is_small_and_flat and not any(self._excluded) and (member is None or not len(member.deleted))

    def can_follow(self, files: Sequence["ParquetFile"]) -> bool:
        """Whether this file can be read in one piece with these, which can be with each other."""
        return (
            self._is_joinable
            and files[0]._is_joinable
            and self.rows + sum(each.rows for each in files) <= BATCH_ROWS
            and self._projection.reads_like(files[0]._projection)
        )


def pieces_of(files: Sequence[ParquetFile], interners: SharedInterners) -> Iterator[Piece]:
    """Yield the pieces of one file, or the one piece of several of which each `can_follow` those before it."""
    pieces = (piece for file in files for _, piece in file.pieces_with_groups(interners))
    return pieces if len(files) == 1 else iter([_JoinedFiles(cast(list[_RowGroups], list(pieces)))])


class _WithoutRows(Piece):
    """A piece of a table's file, from which the table has deleted the rows at some positions."""

    def __init__(self, piece: Piece, deleted: Int64s) -> None:
        self.stand_for(piece)
        self._piece, self._deleted, self.rows = piece, deleted, (piece.rows or 0) - len(deleted)

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> Piece:
        return _WithoutRows(self._piece.without(columns), self._deleted)

    def chunks(self) -> Iterator[Chunk]:
        start = 0
        for chunk in self._piece.chunks():
            rows = chunk.batch.num_rows
            deleted = self._deleted[slice(*np.searchsorted(self._deleted, [start, start + rows]))] - start
            start += rows
            if len(deleted) < rows:
                kept = np.delete(np.arange(rows), deleted)
                yield chunk.take(kept) if chunk.batch.num_columns else chunk.slice(0, len(kept))


def _runs_of_groups(group_rows: Sequence[int], excluded: Sequence[bool]) -> Iterator[tuple[list[int], int]]:
    """Gather consecutive row groups into pieces of about a batch, and yield each one's groups and row count."""
    groups: list[int] = []
    rows = 0
    for group, count in enumerate(group_rows):
        if not count:
            continue
        most = _EXCLUDED_ROWS if excluded[group] else BATCH_ROWS
        if groups and (excluded[group] != excluded[groups[0]] or rows + count > most):
            yield groups, rows
            groups, rows = [], 0
        groups.append(group)
        rows += count
    if groups:
        yield groups, rows


def _readable_leaves(projection: Projection, groups: Sequence[GroupChunks]) -> list[int]:
    """Return the leaves that the page reader can read in all these row groups."""
    flat = projection.flat.items()
    return [leaf for leaf, column in flat if all(chunks[leaf].is_readable(column.nullable) for chunks in groups)]


def _are_all(leaves: list[int], projection: Projection) -> bool:
    return 0 < len(leaves) == len(projection.roots)


@dataclass
class _RowGroups(Piece):
    footer: SharedFooter
    groups: list[int]
    projection: Projection
    leaves: list[int]
    interners: SharedInterners | None

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> "_RowGroups":
        piece = copy.copy(self)
        piece.leaves = [leaf for leaf in self.leaves if self.projection.roots[leaf] not in columns] or self.leaves
        return piece

    def drop_head(self, rows: int) -> int:
        dropped, group_rows = 0, self.footer.group_rows
        while self.groups[1:] and dropped + group_rows[self.groups[0]] <= rows:
            dropped += group_rows[self.groups.pop(0)]
        return dropped

    @contextmanager
    def opened(self) -> Iterator[tuple[RandomAccess, list[GroupChunks]]]:
        """Open the file, and give each row group's chunks of the flat columns. Any failure within names the file."""
        location = self.footer.location
        with reading(location.name, CURE), closing(RandomAccess(location)) as file, location.watched():
            footer = self.footer.parsed(file)
            yield file, [footer.chunks(group, self.projection.flat) for group in self.groups]

    def chunks(self) -> Iterator[Chunk]:
        with self.opened() as (file, groups):
            readable = _readable_leaves(self.projection, groups)
            if _are_all(readable, self.projection):
                rows = sum(self.footer.group_rows[group] for group in self.groups)
                batches = FlatBatches(self.projection, self.leaves, self.interners, rows)
                yield from batches.read(str(self.file), file, groups)
                yield batches.take()
            else:
                yield from self._with_pyarrow(file, groups, [leaf for leaf in readable if leaf in self.leaves])

    def _with_pyarrow(self, file: RandomAccess, groups: list[GroupChunks], flat: list[int]) -> Iterator[Chunk]:
        """Let pyarrow cut the batches and read the other leaves, and add the `flat` ones to each batch."""
        projection, pyarrow = self.projection, PyarrowBatches(self.footer, file, self.groups, self.projection)
        if flat == self.leaves:  # With no column to read, pyarrow would cut its batches elsewhere.
            flat = flat[1:]
        batches = pyarrow.read([leaf for leaf in self.leaves if leaf not in flat])
        if flat:
            batches = with_flat_columns(batches, projection, self.leaves, flat, self.interners, file, groups)
        batches = map(projection.viewed, batches)
        if not projection.int96:
            return (Chunk(batch, self.file) for batch in batches)
        check = Int96Check(pyarrow.read(projection.int96), pyarrow.read(projection.int96, "ms"))
        return (check.apply(batch, self.file) for batch in batches)


class _JoinedFiles(Piece):
    """Small files that are decoded straight into shared batches, since each batch costs many Python calls."""

    def __init__(self, parts: list[_RowGroups]) -> None:
        self._parts, self.file = parts, parts[0].file
        self.rows, self.size = sum(part.likely_rows for part in parts), sum(part.size for part in parts)

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> Piece:
        return _JoinedFiles([part.without(columns) for part in self._parts])

    def chunks(self) -> Iterator[Chunk]:
        first = self._parts[0]
        batches = FlatBatches(first.projection, first.leaves, first.interners, self.likely_rows)
        try:
            for part in self._parts:
                with part.opened() as (file, groups):
                    yield from batches.read(str(part.file), file, groups)
                batches.end_file()
        except Exception:
            yield from batches.take_ended_files()  # A fault waits its turn, as it would if each file were read alone.
            raise
        yield batches.take()
