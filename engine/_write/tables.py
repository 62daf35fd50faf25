"""Streams results to Parquet files that wait, under hidden names, for a commit."""

import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.arrays import nulls_of
from engine._arrow.rows import join_tables, plain
from engine._arrow.types import Array, logical_type, mapped_types
from engine._errors import InputError

TABLES = ("windows", "late", "rejected", "joined", "left_late", "left_rejected", "right_late", "right_rejected")
"""All that any job or join writes."""
Staged: TypeAlias = dict[str, list[Path]]
"""Closed Parquet files, by table and in order."""
_GROUP_ROWS, _GROUP_BYTES, _GROUP_PARTS = 1 << 18, 32 << 20, 256
_FILE_GROUPS = 256
"""A writer keeps each row group's description in memory until its file is closed."""
_DICTIONARY_BYTES = 64 << 10
"""A column with more distinct values than fit is written plainly, several times faster."""


def staged_path(folder: Path) -> Path:
    """A name that no other thread, process or machine picks, and that no search for Parquet files finds."""
    return folder / f"{uuid.uuid4().hex}.staged"


def _decoded(table: pa.Table) -> pa.Table:
    """Parquet takes neither runs nor dictionaries that hold a null, and has a dictionary of its own."""
    for position, column in enumerate(table.columns):
        if logical_type(column.type) != column.type:
            chunks = [plain(chunk) for chunk in column.chunks or [nulls_of(0, column.type)]]
            column = pa.chunked_array(chunks)
            table = table.set_column(position, table.schema.names[position], column)
        if pa.types.is_nested(column.type) and (type := mapped_types(column.type, _plain_type)) != column.type:
            chunks = [_rebuilt(chunk, type) for chunk in column.chunks] or [nulls_of(0, type)]
            table = table.set_column(position, table.schema.names[position], pa.chunked_array(chunks))
    return table


def _plain_type(type: pa.DataType) -> pa.DataType:
    type = logical_type(type)
    if pa.types.is_string_view(type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(type) else type


def _rebuilt(array: Any, type: pa.DataType) -> Array:
    """Parquet's writer cannot slice views within a struct, and Arrow cannot cast a dictionary of them."""
    array = plain(array)
    if array.type == type:
        return array  # type: ignore[no-any-return]
    if pa.types.is_struct(type):
        children = [_rebuilt(array.field(index), field.type) for index, field in enumerate(type)]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=array.is_null())
    values = _rebuilt(array.values, type.field(0).type)
    return pa.Array.from_buffers(type, len(array), array.buffers()[: type.num_buffers], -1, array.offset, [values])


def check_writable(tables: Mapping[str, pa.Table]) -> None:
    for field in dict.fromkeys(field for table in tables.values() for field in table.schema):
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field.with_type(logical_type(field.type))])).close()
        except pa.ArrowException:
            raise InputError(
                f"The column {field.name!r} has the type {field.type}, which Parquet cannot hold. "
                "Leave it out of the job and of keep, or convert it."
            ) from None


class _TableWriter:
    """Writes one table as a series of files, in row groups of a good size."""

    def __init__(self, staging: Path) -> None:
        self._staging = staging
        self._waiting: list[pa.Table] = []
        self._rows = self._bytes = self._groups = 0
        self._file: pq.ParquetWriter | None = None
        self._schema: pa.Schema | None = None
        self._paths: list[Path] = []

    def add(self, table: pa.Table) -> None:
        self._waiting.append(table)
        self._rows += table.num_rows
        self._bytes += table.get_total_buffer_size()
        if self._rows >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES or len(self._waiting) >= _GROUP_PARTS:
            self._flush()

    def _flush(self) -> None:
        table = _decoded(join_tables(self._waiting))
        self._waiting, self._rows, self._bytes = [], 0, 0
        if self._file is not None and (self._groups >= _FILE_GROUPS or self._schema != table.schema):
            self.close_file()
        if self._file is None:
            self._paths.append(staged_path(self._staging))
            self._file = pq.ParquetWriter(self._paths[-1], table.schema, dictionary_pagesize_limit=_DICTIONARY_BYTES)
            self._groups, self._schema = 0, table.schema
        self._file.write_table(table, 2 * _GROUP_ROWS)
        self._groups += 1

    def close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            try:
                file.close()
            finally:
                file.is_open = False  # Or its destructor would try again, and print the failure.

    def take(self) -> list[Path]:
        if self._waiting:
            self._flush()
        self.close_file()
        paths, self._paths = self._paths, []
        return paths


class ResultWriter:
    """Raises OSError. It needs nothing but the staging folder, so any process that sees that folder can use one."""

    def __init__(self, staging: Path) -> None:
        self._tables = defaultdict[str, _TableWriter](lambda: _TableWriter(staging))

    def add(self, tables: Mapping[str, pa.Table]) -> None:
        for name, table in tables.items():
            self.add_table(name, table)

    def add_table(self, name: str, table: pa.Table) -> None:
        if table.num_rows:
            self._tables[name].add(table)

    def take(self) -> Staged:
        """Close the files, and give those made since the last call."""
        return {name: writer.take() for name, writer in self._tables.items()}

    def abandon(self) -> None:
        for writer in self._tables.values():
            with suppress(OSError):
                writer.close_file()


def write_empty(staging: Path, table: pa.Table) -> Path:
    writer = _TableWriter(staging)
    writer.add(table)
    return writer.take()[0]
