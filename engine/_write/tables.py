"""Writes results to files that are staged under temporary names until a commit publishes them.

A table that has a sink is staged as Arrow IPC, which needs no encoding and is mapped into memory for its delivery.
"""

import re
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.arrays import nulls_of
from engine._arrow.layouts import plain_type
from engine._arrow.rows import plain
from engine._errors import InputError
from engine._run.widened_tables import as_one_table

TABLE = re.compile(r"windows|joined|rows|([\w-]+_)?(late|rejected)")
"""Matches the name of every table that a job, a join or a flow can write."""
Staged: TypeAlias = dict[str, list[Path]]
"""Maps each table to its closed, staged files, in order."""
_GROUP_ROWS, _GROUP_BYTES, _GROUP_PARTS = 1 << 18, 32 << 20, 256
_SMALL_BATCH_ROWS = 1 << 12
_FILE_GROUPS = 256
"""A file gets at most this many row groups, because their metadata stays in memory until it is closed."""
_DICTIONARY_BYTES = 64 << 10
"""A column whose dictionary outgrows this size is written without one, which is several times faster."""


def staged_path(folder: Path) -> Path:
    """Return a unique path in `folder` that no search for Parquet files matches."""
    return folder / f"{uuid.uuid4().hex}.staged"


def decoded(table: pa.Table) -> pa.Table:
    """Decode run-end, view and dictionary columns, which Parquet cannot always take, and drop schema metadata."""
    for position, column in enumerate(table.columns):
        if (type := plain_type(column.type)) != column.type:
            chunks = pa.chunked_array([plain(chunk) for chunk in column.chunks] or [nulls_of(0, type)])
            table = table.set_column(position, table.schema.names[position], chunks)
    # If the input is another run's output, its metadata describes that run's files and must not be copied.
    return table.replace_schema_metadata() if table.schema.metadata else table


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema that rows have after a round trip through Parquet."""
    buffer = pa.BufferOutputStream()
    pq.ParquetWriter(buffer, pa.schema([field.with_type(plain_type(field.type)) for field in schema])).close()
    return pq.ParquetFile(pa.BufferReader(buffer.getvalue())).schema_arrow


class ParquetWriter(pq.ParquetWriter):
    """A Parquet writer with the output's settings."""

    def __init__(self, path: Path | pa.NativeFile, schema: pa.Schema) -> None:
        super().__init__(path, schema, dictionary_pagesize_limit=_DICTIONARY_BYTES)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.is_open = False  # Otherwise the destructor would try again, and print the failure.


class _ArrowWriter:
    """Writes an Arrow IPC file, with the methods of `ParquetWriter`."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._file = pa.OSFile(str(path), "wb")
        self._writer = pa.ipc.new_file(self._file, schema)

    def write_table(self, table: pa.Table, most_rows: int | None = None) -> None:
        has_small_batches = table.num_rows < table.column(0).num_chunks * _SMALL_BATCH_ROWS
        self._writer.write_table(table.combine_chunks() if has_small_batches else table, most_rows)

    def close(self) -> None:
        with self._file:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def mapped_rows(paths: Sequence[Path]) -> pa.Table:
    """Map the staged files of a sink's table as one table. Their rows stay on disk until they are read."""
    tables = []
    for path in paths:
        with pa.memory_map(str(path)) as file:
            tables.append(pa.ipc.open_file(file).read_all())
    return as_one_table(tables)


def opened_rows(paths: Sequence[Path], *, for_sink: bool) -> Iterator[pa.Table]:
    """Open a table's staged files now, and return their rows, which can still be read once the files are gone."""
    if for_sink:
        return iter([mapped_rows(paths)] if paths else [])
    files = [pq.ParquetFile(path) for path in paths]
    return (file.read_row_group(group) for file in files for group in range(file.num_row_groups))


def check_writable(tables: Mapping[str, pa.Table]) -> None:
    """Raise InputError if a table has a column that Parquet cannot hold."""
    for field in dict.fromkeys(field for table in tables.values() for field in table.schema):
        try:
            stored_schema(pa.schema([field]))
        except pa.ArrowException:
            raise InputError(
                f"The column {field.name!r} has the type {field.type}, which Parquet cannot hold. "
                "Leave it out of the job and of keep, or convert it."
            ) from None


class _TableWriter:
    """Writes one table as a series of files, in row groups of a good size. Rows of another schema begin a new file."""

    def __init__(self, staging: Path, *, for_sink: bool) -> None:
        self._staging, self._open = staging, _ArrowWriter if for_sink else ParquetWriter
        self._waiting: list[pa.Table] = []
        self._rows = self._bytes = self._groups = 0
        self._file: ParquetWriter | _ArrowWriter | None = None
        self._schema: pa.Schema | None = None
        self._paths: list[Path] = []

    def add(self, table: pa.Table) -> None:
        self._waiting.append(table := decoded(table))
        self._rows += table.num_rows
        self._bytes += table.get_total_buffer_size()
        if self._rows >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES or len(self._waiting) >= _GROUP_PARTS:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, self._rows, self._bytes = self._waiting, [], 0, 0
        for _, alike in groupby(waiting, attrgetter("schema")):
            self._write(pa.concat_tables(alike))

    def _write(self, table: pa.Table) -> None:
        if self._file is not None and (self._groups >= _FILE_GROUPS or self._schema != table.schema):
            self.close_file()
        if self._file is None:
            self._paths.append(staged_path(self._staging))
            self._file = self._open(self._paths[-1], table.schema)
            self._groups, self._schema = 0, table.schema
        self._file.write_table(table, 2 * _GROUP_ROWS)
        self._groups += 1

    def close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def take(self) -> list[Path]:
        self._flush()
        self.close_file()
        paths, self._paths = self._paths, []
        return paths


class ResultWriter:
    """Stages result tables, from any process that sees the staging folder. Its methods may raise OSError."""

    def __init__(self, staging: Path, for_sinks: Collection[str] = ()) -> None:
        """`for_sinks` names the tables that have sinks."""
        self._staging, self._for_sinks, self._tables = staging, for_sinks, dict[str, _TableWriter]()

    def add(self, tables: Mapping[str, pa.Table]) -> None:
        for name, table in tables.items():
            self.add_table(name, table)

    def add_table(self, name: str, table: pa.Table) -> None:
        if not table.num_rows:
            return
        if name not in self._tables:
            self._tables[name] = _TableWriter(self._staging, for_sink=name in self._for_sinks)
        self._tables[name].add(table)

    def take(self) -> Staged:
        """Close the open files, and return the files that were staged since the last call."""
        return {name: writer.take() for name, writer in self._tables.items()}

    def abandon(self) -> None:
        for writer in self._tables.values():
            with suppress(OSError):
                writer.close_file()


def write_empty(staging: Path, table: pa.Table, *, for_sink: bool) -> Path:
    """Stage a file with this table's columns, so that readers of a table without rows find its schema."""
    table, path = decoded(table), staged_path(staging)
    with (_ArrowWriter if for_sink else ParquetWriter)(path, table.schema) as file:
        file.write_table(table)
    return path
