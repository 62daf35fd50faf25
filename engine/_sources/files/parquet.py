"""Reads Parquet files in pieces of one or a few row groups."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.arrays import Int64s
from engine._arrow.rows import row_bytes
from engine._errors import InputError
from engine._sources.contract import BATCH_ROWS, Chunk, Piece, rows_that_fit
from engine._sources.files.int96 import Int96Check
from engine._sources.files.projection import NamePath, Projection, Projections
from engine._sources.files.statistics import Span, bounds_of, keeps_its_bounds, spans_of
from engine._sources.locations import Location, reading
from engine._spec.sieve import Ranges

_CURE = "Check that it is a whole Parquet file: one that is cut short, or still being written, has no footer."
# A local file decodes fastest through a buffer that stays in cache; a remote one pays for each request.
_LOCAL_BUFFER, _REMOTE_BUFFER = 64 << 10, 8 << 20
_SAMPLE_ROWS = 64
_EXCLUDED_ROWS = 16 * BATCH_ROWS
"""The most rows in an excluded piece. A reader that must decode them anyway can still use several threads."""
_LONG_VALUE = 64
"""Writers leave out bounds that are long, or cut them to this length."""


def _open(file: pa.NativeFile, int96_unit: str = "us", **options: Any) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    # Pre-buffering keeps every byte that was read. INT96 in nanoseconds wraps after the year 2262.
    options |= {"arrow_extensions_enabled": True, "page_checksum_verification": True}
    reader.open(file, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit, **options)
    return reader


class ParquetFile:
    """An `OpenFile` in Parquet. The footer is not kept in memory, because a folder may have very many files."""

    advice = ""

    def __init__(self, location: Location, projections: Projections) -> None:
        self.location = location
        with reading(location.name, _CURE), location.open() as file:
            parquet = _open(file)
            projection = self._projection = projections.of(parquet, location.member)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            self._spans = spans_of(parquet.metadata, projection.bounded)
        self.names, self.schema = projection.names, projection.schema
        self.group_rows = [group.num_rows for group in groups]
        self._excluded = [False] * len(groups)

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

    def pieces_with_groups(self) -> Iterator[tuple[list[int], Piece]]:
        """Yield each piece that has undeleted rows, with the numbers of its row groups."""
        total, done, footer = sum(self.group_rows), 0, _Footer(self.location, self.group_rows)
        deleted = np.empty(0, np.int64) if self.location.member is None else self.location.member.deleted
        for groups, rows in _runs_of_groups(self.group_rows, self._excluded):
            piece = _RowGroups(footer, groups, self._projection, list(self._projection.roots))
            piece.file, piece.rows, piece.excluded = self.location.name, rows, self._excluded[groups[0]]
            piece.size = self.location.size * (done + rows) // total - self.location.size * done // total
            gone = deleted[slice(*np.searchsorted(deleted, [done, done + rows]))] - done if len(deleted) else deleted
            done += rows
            if len(gone) < rows:
                yield groups, _WithoutRows(piece, gone) if len(gone) else piece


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


def _is_dictionary_coded(metadata: pq.FileMetaData, groups: Sequence[int], leaf: int) -> bool:
    """Whether a column's pages are mostly dictionary codes. If not, reading it as a dictionary is far slower.

    The footer does not say so directly, but a plain string takes over four bytes, and a code takes less.
    """
    chunks = [metadata.row_group(group).column(leaf) for group in groups]
    return all(
        any("DICTIONARY" in encoding for encoding in chunk.encodings)
        and chunk.total_uncompressed_size < 4 * chunk.num_values
        for chunk in chunks
    )


@dataclass
class _Footer:
    """A file's footer, which its pieces share. It is parsed on first use, and pickled unparsed."""

    location: Location
    group_rows: list[int]
    """The row count of each row group when the source was opened, by which a changed file is detected."""
    metadata: pq.FileMetaData | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_footer, (self.location, self.group_rows)

    def parsed(self, file: pa.NativeFile) -> pq.FileMetaData:
        if self.metadata is None:
            metadata = _open(file).metadata
            rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            if rows != self.group_rows:
                raise InputError(f"{self.location.name} changed while the log was read. Run again once it is whole.")
            self.metadata = metadata
        return self.metadata


_latest_footer: list[_Footer] = []


def _unpickle_footer(location: Location, group_rows: list[int]) -> _Footer:
    """Reuse this process's last footer if it is of the same file, as parsing can take longer than a piece."""
    for known in _latest_footer[:]:
        if (known.location, known.group_rows) == (location, group_rows) and location.modified_ns is not None:
            return known
    _latest_footer[:] = [footer := _Footer(location, group_rows)]
    return footer


@dataclass
class _RowGroups(Piece):
    footer: _Footer
    groups: list[int]
    projection: Projection
    leaves: list[int]

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> Piece:
        piece = copy.copy(self)
        piece.leaves = [leaf for leaf in self.leaves if self.projection.roots[leaf] not in columns] or self.leaves
        return piece

    def drop_head(self, rows: int) -> int:
        dropped, group_rows = 0, self.footer.group_rows
        while self.groups[1:] and dropped + group_rows[self.groups[0]] <= rows:
            dropped += group_rows[self.groups.pop(0)]
        return dropped

    def chunks(self) -> Iterator[Chunk]:
        location, int96 = self.footer.location, self.projection.int96
        with reading(location.name, _CURE), location.unchanged() as file:
            metadata = self.footer.parsed(file)
            coded = [leaf for leaf in self.projection.labels if _is_dictionary_coded(metadata, self.groups, leaf)]
            read = partial(self._batches, file, coded, self._rows_in_a_batch(file, coded))
            batches = map(self.projection.viewed, read(self.leaves, "us"))
            if not int96:
                yield from (Chunk(batch, self.file) for batch in batches)
                return
            check = Int96Check(read(int96, "us"), read(int96, "ms"))
            for batch in batches:
                yield check.apply(batch, self.file)

    def _batches(
        self, file: pa.NativeFile, coded: list[int], rows: int, leaves: list[int], int96_unit: str
    ) -> Iterator[pa.RecordBatch]:
        buffer = _LOCAL_BUFFER if self.footer.location.is_local else _REMOTE_BUFFER
        metadata = self.footer.parsed(file)
        parquet = _open(file, int96_unit, metadata=metadata, read_dictionary=coded or None, buffer_size=buffer)
        for groups in [[group] for group in self.groups] if self.projection.nests_dictionaries else [self.groups]:
            yield from parquet.iter_batches(rows, groups, leaves, use_threads=False)

    def _rows_in_a_batch(self, file: pa.NativeFile, stay_coded: list[int]) -> int:
        """Size batches by the widest row group. Omitted columns count too, so that every reading is cut alike."""
        widest, metadata = 0.0, self.footer.parsed(file)
        for number in self.groups:
            group = metadata.row_group(number)
            chunks = {leaf: group.column(leaf) for leaf in self.projection.roots}
            width = sum(map(_least_decoded_bytes, chunks.values())) / group.num_rows
            if doubtful := [leaf for leaf, chunk in chunks.items() if _may_expand(chunk, leaf in stay_coded)]:
                # Reading a few rows loads the whole dictionary, which shows the length of its values.
                coded = [leaf for leaf in doubtful if chunks[leaf].has_dictionary_page]
                parquet = _open(file, metadata=metadata, read_dictionary=coded or None, buffer_size=_LOCAL_BUFFER)
                sample = parquet.iter_batches(_SAMPLE_ROWS, [number], doubtful, use_threads=False)
                width += sum(map(row_bytes, islice(sample, 1)))
            widest = max(widest, width)
        return rows_that_fit(widest, self.projection.batch_rows)


def _least_decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return max(chunk.total_uncompressed_size, 4 * chunk.num_values)


def _may_expand(chunk: pq.ColumnChunkMetaData, stays_coded: bool) -> bool:
    """Whether a column chunk's values may be far larger once decoded than they are in the file."""
    if "BYTE_ARRAY" not in chunk.physical_type or not (
        chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
    ):
        return False
    bounds = chunk.statistics
    if bounds is None or not bounds.has_min_max or max(len(bounds.min_raw), len(bounds.max_raw)) >= _LONG_VALUE:  # type: ignore[arg-type]
        return True
    return not stays_coded and chunk.total_uncompressed_size < 16 * chunk.num_values
