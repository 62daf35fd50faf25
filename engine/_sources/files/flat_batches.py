"""Cuts the flat Parquet columns that the page reader decodes into batches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import pyarrow as pa

from engine._kernels.parquet.footer import ColumnChunk
from engine._sources.contract import Chunk, rows_that_fit, scale_of
from engine._sources.files.flat_columns import FlatReader, SharedInterners
from engine._sources.files.projection import Projection
from engine._sources.files.random_access import RandomAccess

GroupChunks: TypeAlias = Mapping[int, ColumnChunk]
"""One row group's column chunk for each flat leaf."""


def _rows_of(chunks: GroupChunks) -> int:
    return next(iter(chunks.values())).rows


class FlatBatches:
    """Decodes row groups whose needed columns are all flat. A batch may span row groups and files."""

    def __init__(self, projection: Projection, leaves: list[int], interners: SharedInterners | None, rows: int) -> None:
        """Batches have the columns of `leaves`, and `rows` rows in all."""
        self._projection, self._unread = projection, rows
        self._readers = {leaf: FlatReader(column, interners) for leaf, column in projection.flat.items()}
        self._wanted = [self._readers[leaf] for leaf in leaves]
        self._rows = self._most_rows = self._rows_of_ended_files = 0
        self._files: list[tuple[int, str]] = []
        """The position in the batch of each file's first row, with its name."""

    def read(self, name: str, file: RandomAccess, groups: Sequence[GroupChunks]) -> Iterator[Chunk]:
        """Decode these row groups of a file, and yield each batch that has no room for their next rows.

        A file that fits in one batch is not split, so that no checkpoint falls within it.
        """
        file_rows = sum(map(_rows_of, groups))
        for chunks in groups:
            # Omitted columns count too, so that every reading is cut alike.
            row_bytes = sum(reader.begin(file, chunks[leaf]) for leaf, reader in self._readers.items())
            most = self._projection.batch_rows
            fitting, left = rows_that_fit(row_bytes / scale_of(most), most), _rows_of(chunks)
            self._most_rows = min(self._most_rows, fitting)
            if chunks is groups[0] and self._rows and self._rows + file_rows > self._most_rows:
                yield self.take()
            while left:
                if self._rows >= self._most_rows:
                    if self._rows:
                        yield self.take()
                    self._start_batch(fitting, file_rows)
                if not self._files or self._files[-1][1] != name:
                    self._files.append((self._rows, name))
                rows = min(left, self._most_rows - self._rows)
                for reader in self._wanted:
                    reader.read(rows)
                self._rows, self._unread, left = self._rows + rows, self._unread - rows, left - rows

    def _start_batch(self, fitting: int, file_rows: int) -> None:
        """Share the unread rows evenly among as few batches as can hold them, so that the last is not a tiny one."""
        self._most_rows = math.ceil(self._unread / math.ceil(self._unread / fitting))
        if file_rows <= fitting:
            self._most_rows = max(self._most_rows, file_rows)
        for reader in self._wanted:
            reader.start_array(self._most_rows)

    def end_file(self) -> None:
        """Record that the rows so far end a file."""
        self._rows_of_ended_files = self._rows

    def take_ended_files(self) -> Iterator[Chunk]:
        """After a failure, yield the batch's rows of the files before the one that failed, if there are any."""
        if self._rows_of_ended_files:
            self._rows = self._rows_of_ended_files
            yield self.take()

    def take(self) -> Chunk:
        """End the batch, which must have rows."""
        arrays = [reader.take(self._rows) for reader in self._wanted]
        schema = pa.schema([reader.field_of(array) for reader, array in zip(self._wanted, arrays, strict=True)])
        batch = self._projection.viewed(pa.RecordBatch.from_arrays(arrays, schema=schema))
        (_, name), *later_files = (each for each in self._files if each[0] < self._rows)
        chunk = Chunk(batch, name, ends_file=self._rows == self._rows_of_ended_files, later_files=later_files)
        self._rows = self._most_rows = self._rows_of_ended_files = 0
        self._files = []
        return chunk


def with_flat_columns(
    batches: Iterator[pa.RecordBatch],
    projection: Projection,
    leaves: list[int],
    flat: list[int],
    interners: SharedInterners | None,
    file: RandomAccess,
    groups: Sequence[GroupChunks],
) -> Iterator[pa.RecordBatch]:
    """Insert the `flat` leaves into pyarrow's batches of the other `leaves`, for the same row groups."""
    readers = {leaf: FlatReader(projection.flat[leaf], interners) for leaf in flat}
    roots = list(dict.fromkeys(projection.roots[leaf] for leaf in leaves))
    later_groups, left = iter(groups), 0
    for batch in filter(len, batches):
        missing = len(batch)
        while missing:
            if not left:
                if (chunks := next(later_groups, None)) is None:
                    raise OSError("A column has more values than its footer gives")
                left = _rows_of(chunks)
                for leaf, reader in readers.items():
                    reader.begin(file, chunks[leaf])
            rows = min(missing, left)
            for reader in readers.values():
                if missing == len(batch):  # The array's encoding depends on the chunk, so it starts after `begin`.
                    reader.start_array(len(batch))
                reader.read(rows)
            missing, left = missing - rows, left - rows
        for leaf, reader in readers.items():
            array = reader.take(len(batch))
            batch = batch.add_column(roots.index(projection.roots[leaf]), reader.field_of(array), array)
        yield batch
    if left or next(later_groups, None) is not None:
        raise OSError("A column has fewer values than its footer gives")
