"""Streams DuckDB relations, though a connection can have only one open result.

When a second relation of a connection must be read, as in a join or a lookup, the rest of the first moves to a
temporary file. DuckDB 2 refuses the second query, which shows when that is needed. Earlier versions may end the first
result early and raise nothing, so there every result goes to its file at once.
"""

import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from engine._errors import InputError
from engine._sources.contract import Needs
from engine._sources.schemas import likely_columns

_lock = threading.Lock()
_streaming: "weakref.WeakSet[RelationReader]" = weakref.WeakSet()
"""The readers whose result is still open on a connection."""


def is_relation(source: object) -> bool:
    return "duckdb" in sys.modules and isinstance(source, sys.modules["duckdb"].DuckDBPyRelation)


class RelationReader:
    """Runs a relation's query for the columns that are needed, and iterates over its batches."""

    def __init__(self, relation: Any, needs: Needs) -> None:
        duckdb = sys.modules["duckdb"]
        in_use = getattr(duckdb, "ResourceInUseException", None)
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        with _lock:
            try:
                self._reader = _start_query(relation, needs, in_use)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise InputError(f"The DuckDB relation cannot be read: {error}") from error
            self.schema = self._reader.schema
            self._batches: Iterator[pa.RecordBatch] = iter(self._reader)
            _streaming.add(self)
            if in_use is None:
                self.release_connection()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        try:
            while (batch := self._next()) is not None:
                yield batch
        finally:
            with self._lock:
                self._batches = iter(())
                self._reader.close()

    def _next(self) -> pa.RecordBatch | None:
        with self._lock:
            try:
                if self._failure is None:
                    return next(self._batches, None)
            except (pa.ArrowException, OSError) as error:
                self._failure = error
            raise InputError(f"The DuckDB relation failed: {self._failure}") from self._failure

    def release_connection(self) -> None:
        """Move the unread rows to a file. If that fails, the reader's own job gets the error."""
        with self._lock:
            _streaming.discard(self)
            try:
                file: Any = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, file.close)
                with pa.ipc.new_stream(file, self.schema) as writer:
                    for batch in self._batches:
                        writer.write_batch(batch)
                file.seek(0)
                self._batches = iter(pa.ipc.open_stream(file))
            except (pa.ArrowException, OSError) as error:
                self._failure = error
            except BaseException:
                self._failure = InterruptedError("the reading of its rows was interrupted")
                raise
            finally:
                self._reader.close()


def _start_query(relation: Any, needs: Needs, in_use: type[Exception] | None) -> pa.RecordBatchReader:
    names = likely_columns(relation.columns, needs)
    query = relation.project(", ".join('"' + name.replace('"', '""') + '"' for name in names))
    # A relation does not tell its connection, so the readers give theirs up in turn until the query can start.
    for other in list(_streaming):
        with suppress(in_use or ()):  # type: ignore[arg-type]
            return pa.RecordBatchReader.from_stream(query)
        other.release_connection()
    return pa.RecordBatchReader.from_stream(query)
