"""Parquet files, a row group or a few at a time."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from engine._arrow.columns import column_names
from engine._arrow.rows import row_bytes, take_rows
from engine._arrow.types import is_text, value_type
from engine._sources.contract import BATCH_ROWS, Chunk, Needs, Piece, rows_that_fit
from engine._sources.listing import Location, reading
from engine._sources.schemas import needed_paths

_CURE = "Check that it is a whole Parquet file: one that is cut short, or still being written, has no footer."
# A local file decodes fastest through a buffer that stays in cache; a remote one pays for each request.
_LOCAL_BUFFER, _REMOTE_BUFFER = 64 << 10, 8 << 20
_SAMPLE_ROWS = 64
_LONG_VALUE = 64
"""Writers leave out bounds that are long, or cut them to this length."""


def _open(file: pa.NativeFile, int96_unit: str = "us", **options: Any) -> pq.ParquetFile:
    # Pre-buffering keeps every byte that was read. INT96 in nanoseconds wraps after the year 2262.
    return pq.ParquetFile(file, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit, **options)


class ParquetFile:
    """What a job needs of one Parquet file."""

    def __init__(self, location: Location, needs: Needs) -> None:
        self.location, self._batch_rows = location, needs.batch_rows
        with reading(location.name, _CURE), location.open() as file:
            parquet = _open(file)
            whole = parquet.schema_arrow
            self.names = list(column_names(whole))
            wanted = [_names_along(whole, path) for path in needed_paths(whole, needs)]
            paths = parquet.reader.column_paths
            self._leaves = [
                leaf
                for leaf, path in enumerate(paths)
                if any(path[: len(names)] == names for names in wanted)  # type: ignore[comparison-overlap]
            ]
            self.schema = parquet.reader.read_row_groups([], self._leaves, use_threads=False).schema
            self._roots = {leaf: paths[leaf][0] for leaf in self._leaves}
            self._labels = [
                leaf
                for leaf in self._leaves
                if len(paths[leaf]) == 1
                and paths[leaf][0] in needs.labels
                and _is_bytes(value_type(whole.field(paths[leaf][0]).type))
            ]
            self._int96 = [leaf for leaf in self._leaves if parquet.schema.column(leaf).physical_type == "INT96"]

    def pieces(self) -> Iterator[Piece]:
        # The footer is read again, so that a folder of many files does not keep them all in memory.
        with reading(self.location.name, _CURE), self.location.open() as file:
            metadata = _open(file).metadata
        total, done = sum(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)), 0
        for groups, rows in _runs_of_groups(metadata):
            coded = [leaf for leaf in self._labels if _is_dictionary_coded(metadata, groups, leaf)]
            piece = _RowGroups(
                self.location, groups, self._leaves, coded, self._int96, self._roots, self._batch_rows, metadata
            )
            piece.file, piece.rows = self.location.name, rows
            piece.size = self.location.size * (done + rows) // total - self.location.size * done // total
            done += rows
            yield piece


def _is_bytes(type: pa.DataType) -> bool:
    return bool(is_text(type) or pa.types.is_binary(type) or pa.types.is_large_binary(type))


def _names_along(schema: pa.Schema, path: Sequence[int]) -> list[str]:
    fields = [schema.field(path[0])]
    for index in path[1:]:
        fields.append(fields[-1].type.field(index))
    return [each.name for each in fields]


def _runs_of_groups(metadata: pq.FileMetaData) -> Iterator[tuple[list[int], int]]:
    """Consecutive row groups that together fill about a batch, or one that is larger, and their rows."""
    groups: list[int] = []
    rows = 0
    for group in range(metadata.num_row_groups):
        count = metadata.row_group(group).num_rows
        if groups and rows + count > BATCH_ROWS:
            yield groups, rows
            groups, rows = [], 0
        if count:
            groups.append(group)
            rows += count
    if groups:
        yield groups, rows


def _is_dictionary_coded(metadata: pq.FileMetaData, groups: Sequence[int], leaf: int) -> bool:
    """Asking for a dictionary is many times slower where the writer gave up on it and wrote the strings out.

    The footer does not say so directly, but a written-out string takes over four bytes, and a code takes less.
    """
    chunks = [metadata.row_group(group).column(leaf) for group in groups]
    return all(
        any("DICTIONARY" in encoding for encoding in chunk.encodings)
        and chunk.total_uncompressed_size < 4 * chunk.num_values
        for chunk in chunks
    )


_latest_footer: list[tuple[Location, pq.FileMetaData]] = []


def _footer(location: Location, file: pa.NativeFile) -> pq.FileMetaData:
    """A piece travels without its file's footer, which can take longer to parse than the piece."""
    for known, metadata in _latest_footer[:]:
        if known == location and location.modified_ns is not None:
            return metadata
    metadata = _open(file).metadata
    _latest_footer[:] = [(location, metadata)]
    return metadata


@dataclass
class _RowGroups(Piece):
    location: Location
    groups: list[int]
    leaves: list[int]
    coded: list[int]
    int96: list[int]
    roots: dict[int, str]
    """The column that each leaf is part of."""
    batch_rows: int
    metadata: pq.FileMetaData | None = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "metadata": None}

    def without(self, columns: frozenset[str]) -> Piece:
        piece = copy.copy(self)
        piece.leaves = [leaf for leaf in self.leaves if self.roots[leaf] not in columns] or self.leaves
        return piece

    def drop_head(self, rows: int) -> int:
        dropped = 0
        while self.metadata and self.groups[1:] and dropped + self.metadata.row_group(self.groups[0]).num_rows <= rows:
            dropped += self.metadata.row_group(self.groups.pop(0)).num_rows
        return dropped

    def chunks(self) -> Iterator[Chunk]:
        with reading(self.location.name, _CURE), self.location.open() as file:
            metadata = self.metadata or _footer(self.location, file)
            read = partial(self._batches, file, metadata, self._rows_in_a_batch(file, metadata))
            batches = read(self.leaves, "us")
            if not self.int96:
                yield from (Chunk(batch, self.file) for batch in batches)
                return
            check = _Int96Check(read(self.int96, "us"), read(self.int96, "ms"))
            for batch in batches:
                yield check.apply(batch, self.file)

    def _batches(
        self, file: pa.NativeFile, metadata: pq.FileMetaData, rows: int, leaves: list[int], int96_unit: str
    ) -> Iterator[pa.RecordBatch]:
        buffer = _LOCAL_BUFFER if isinstance(self.location.filesystem, fs.LocalFileSystem) else _REMOTE_BUFFER
        parquet = _open(file, int96_unit, metadata=metadata, read_dictionary=self.coded or None, buffer_size=buffer)
        yield from parquet.reader.iter_batches(rows, self.groups, leaves, use_threads=False)

    def _rows_in_a_batch(self, file: pa.NativeFile, metadata: pq.FileMetaData) -> int:
        """By the widest row group. Columns that `without` left out count too, so every reading is cut alike."""
        widest = 0.0
        for number in self.groups:
            group = metadata.row_group(number)
            chunks = {leaf: group.column(leaf) for leaf in self.roots}
            width = sum(map(_least_decoded_bytes, chunks.values())) / group.num_rows
            if doubtful := [leaf for leaf, chunk in chunks.items() if _may_swell(chunk, leaf in self.coded)]:
                # A few rows bring the whole dictionary, and so the length of its values.
                coded = [leaf for leaf in doubtful if chunks[leaf].has_dictionary_page]
                parquet = _open(file, metadata=metadata, read_dictionary=coded or None, buffer_size=_LOCAL_BUFFER)
                sample = parquet.reader.iter_batches(_SAMPLE_ROWS, [number], doubtful, use_threads=False)
                width += sum(map(row_bytes, islice(sample, 1)))
            widest = max(widest, width)
        return rows_that_fit(widest, self.batch_rows)


def _least_decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return max(chunk.total_uncompressed_size, 4 * chunk.num_values)


def _may_swell(chunk: pq.ColumnChunkMetaData, stays_coded: bool) -> bool:
    """Whether its values may be far longer than the room that they take in the file."""
    if "BYTE_ARRAY" not in chunk.physical_type or not (
        chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
    ):
        return False
    bounds = chunk.statistics
    if bounds is None or not bounds.has_min_max or max(len(bounds.min_raw), len(bounds.max_raw)) >= _LONG_VALUE:  # type: ignore[arg-type]
        return True
    return not stays_coded and chunk.total_uncompressed_size < 16 * chunk.num_values


class _Int96Check:
    """Finds INT96 times that wrap even in microseconds, by reading them in milliseconds too."""

    def __init__(self, fine: Iterator[pa.RecordBatch], coarse: Iterator[pa.RecordBatch]) -> None:
        self._pairs = zip(fine, coarse, strict=True)
        self._wrapped = np.zeros(0, np.bool_)

    def apply(self, batch: pa.RecordBatch, file: str | None) -> Chunk:
        while len(self._wrapped) < len(batch):
            self._wrapped = np.concatenate([self._wrapped, self._disagree(*next(self._pairs))])
        wrapped, self._wrapped = np.split(self._wrapped, [len(batch)])
        if wrapped.any():
            batch = take_rows(batch, pa.array(np.arange(len(batch)), mask=wrapped))
        reason = "An INT96 time lies outside the range of a timestamp."
        return Chunk(batch, file, dict.fromkeys(np.flatnonzero(wrapped).tolist(), reason))

    def _disagree(self, fine: Any, coarse: Any) -> Any:
        if isinstance(fine, pa.RecordBatch):
            fine, coarse = fine.to_struct_array(), coarse.to_struct_array()
        if pa.types.is_struct(fine.type):
            return np.any(
                [self._disagree(*pair) for pair in zip(fine.flatten(), coarse.flatten(), strict=True)], axis=0
            )
        if not pa.types.is_timestamp(fine.type):
            return np.zeros(len(fine), np.bool_)
        as_ms = [
            pc.fill_null(times.view(pa.int64()), 0).to_numpy() / (1000 if times.type.unit == "us" else 1)  # type: ignore[type-var, union-attr]
            for times in (fine, coarse)
        ]
        return np.abs(as_ms[0] - as_ms[1]) > 1000
