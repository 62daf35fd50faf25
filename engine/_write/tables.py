"""Streams results to Parquet files."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from engine._results import Result, join_tables

TABLES = ("windows", "late", "rejected")
_GROUP_ROWS, _GROUP_BYTES, _GROUP_PARTS = 1 << 18, 32 << 20, 256
_FILE_GROUPS = 256
"""A writer keeps each row group's description in memory until its file is closed."""


class TableWriter:
    """Writes one table as a series of files, in row groups of a good size."""

    def __init__(self, next_path: Callable[[], Path]) -> None:
        self._next_path = next_path
        self._waiting: list[pa.Table] = []
        self._rows = self._bytes = self._groups = 0
        self._file: pq.ParquetWriter | None = None
        self._empty: pa.Table | None = None
        self.paths: list[Path] = []

    def add(self, table: pa.Table) -> None:
        if not table.num_rows:
            self._empty = table
            return
        self._waiting.append(table)
        self._rows += table.num_rows
        self._bytes += table.get_total_buffer_size()
        if self._rows >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES or len(self._waiting) >= _GROUP_PARTS:
            self._flush()

    def _flush(self) -> None:
        table = join_tables(self._waiting)
        self._waiting, self._rows, self._bytes = [], 0, 0
        if self._file is not None and (self._groups >= _FILE_GROUPS or self._file.schema != table.schema):
            self.close_file()
        if self._file is None:
            self.paths.append(self._next_path())
            self._file, self._groups = pq.ParquetWriter(self.paths[-1], table.schema), 0
        self._file.write_table(table, 2 * _GROUP_ROWS)
        self._groups += 1

    def close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def close(self, *, even_if_empty: bool) -> None:
        """Finish the current file. A table with no rows gets one file all the same, for its schema."""
        if even_if_empty and not self._waiting and not self.paths and self._empty is not None:
            self._waiting.append(self._empty)
        if self._waiting:
            self._flush()
        self.close_file()


class ResultWriter:
    """`path_of(table, n)` names a table's nth file."""

    def __init__(self, path_of: Callable[[str, int], Path]) -> None:
        def writer(name: str) -> TableWriter:
            return TableWriter(lambda: path_of(name, len(self.tables[name].paths)))

        self.tables: dict[str, TableWriter] = {name: writer(name) for name in TABLES}

    def add(self, result: Result) -> None:
        for name, writer in self.tables.items():
            writer.add(getattr(result, name))

    def close(self, *, even_if_empty: bool = True) -> None:
        for writer in self.tables.values():
            writer.close(even_if_empty=even_if_empty)

    def abandon(self) -> None:
        for writer in self.tables.values():
            try:
                writer.close_file()
            except OSError:
                continue
