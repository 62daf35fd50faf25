"""One Parquet file of an output table, and its rewriting with other columns and types.

A rewritten file records the schema with which it was first written, and the column that holds each of those columns'
exact values. Every later rewriting starts from these, so conversions never add up, and a rewind can undo them.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.arrays import nulls_of
from engine._arrow.layouts import laid_out
from engine._arrow.types import Array, as_decimal, is_list, is_number, with_inner_fields
from engine._errors import AFRESH, StateError
from engine._write.tables import ParquetWriter

_ORIGIN = b"floodmark.origin"
_BATCH_BYTES, _MOST_BATCH_ROWS, _READ_BUFFER_BYTES = 8 << 20, 1 << 17, 1 << 20
_NOT_CONVERTIBLE = pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError


@dataclass(frozen=True, eq=False)
class PartFile:
    path: Path | None
    """The path is None for a placeholder that contributes only a schema."""
    rows: int
    stored: pa.Schema
    original: pa.Schema
    """The schema with which the job wrote these rows."""
    moved: Mapping[str, str]
    """Maps each original column whose values do not fit the stored type to the extra column that holds them."""

    @classmethod
    def read(cls, path: Path) -> Self:
        with _reading(path), pq.ParquetFile(path) as file:
            stored, rows = _interned(file.schema_arrow.remove_metadata()), file.metadata.num_rows
            origin = (file.metadata.metadata or {}).get(_ORIGIN)
            return cls(path, rows, stored, *((stored, {}) if origin is None else _decoded_origin(origin)))

    @classmethod
    def without_rows(cls, schema: pa.Schema) -> Self:
        return cls(None, 0, schema, schema, {})

    def has_values(self, name: str) -> bool:
        """Whether any row has a value in this original column."""
        return any(column.null_count < len(column) for column in self._column(name))

    def converts_exactly(self, name: str, type: pa.DataType) -> bool:
        """Whether this original column can be converted to a wider `type`, and back."""
        own = self.original.field(name).type
        if own == type or (name not in self.moved and self.stored.field(name).type == type):
            return True
        try:
            for column in self._column(name):
                converted(converted(column, type), own)
        except _NOT_CONVERTIBLE:
            return False
        return True

    def rewrite(self, target: Path, schema: pa.Schema, moved: Mapping[str, str]) -> None:
        """Copy the rows to `target` with `schema`, putting the columns in `moved` into their extra columns."""
        sources = {name: name for name in self.original.names} | {aside: name for name, aside in moved.items()}
        if schema != self.original:
            origin = {"schema": base64.b64encode(self.original.serialize()).decode(), "moved": dict(moved)}
            schema = schema.with_metadata({_ORIGIN: json.dumps(origin)})
        with ParquetWriter(target, schema) as writer:
            for count, columns in self._batches(self.original.names):
                arrays = []
                for field in schema:
                    if field.name not in sources:
                        arrays.append(nulls_of(count, field.type))
                    elif field.name in moved:
                        arrays.append(_rounded(columns[field.name], field.type))
                    else:
                        arrays.append(converted(columns[sources[field.name]], field.type))
                writer.write_table(pa.Table.from_arrays(arrays, schema=schema))

    def _column(self, name: str) -> Iterator[Array]:
        return (columns[name] for _, columns in self._batches([name]))

    def _batches(self, names: list[str]) -> Iterator[tuple[int, dict[str, Array]]]:
        """Yield each batch's row count and its named columns, converted back to their original types."""
        if self.path is None or not self.rows:
            return
        stored = {name: self.moved.get(name, name) for name in names}
        with _reading(self.path), pq.ParquetFile(self.path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MOST_BATCH_ROWS)
                for batch in file.iter_batches(rows, [number], list(stored.values()), use_threads=False):
                    columns = {
                        name: converted(batch[at], self.original.field(name).type) for name, at in stored.items()
                    }
                    yield batch.num_rows, columns


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn a failure to read an output file into a StateError, unless the file is gone."""
    try:
        yield
    except (FileNotFoundError, MemoryError):
        raise
    except (OSError, ValueError, LookupError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StateError(f"The output file {path} cannot be read: {cause}. Bring it back, or {AFRESH}.") from error


@lru_cache(maxsize=16)
def _interned(schema: pa.Schema) -> pa.Schema:
    """Return one object for equal schemas, because a table may have very many files."""
    return schema


@lru_cache(maxsize=16)
def _decoded_origin(text: bytes) -> tuple[pa.Schema, Mapping[str, str]]:
    origin = json.loads(text)
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(origin["schema"]))), origin["moved"]


def converted(array: Any, type: Any) -> Array:
    """Cast in either direction between a type and a wider one. The fields of structs are matched by name."""
    own = array.type
    if own == type:
        return array  # type: ignore[no-any-return]
    if array.null_count == len(array):
        return nulls_of(len(array), type)
    if pa.types.is_struct(own) and pa.types.is_struct(type):
        known = {field.name: array.field(index) for index, field in enumerate(own)}
        children = [converted(known.get(field.name, nulls_of(len(array))), field.type) for field in type]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=array.is_null())
    if is_list(own) and is_list(type):
        items = converted(array.values, type.field(0).type)
        outer = with_inner_fields(own, [type.field(0)])
        buffers = array.buffers()[: own.num_buffers]
        return laid_out(pa.Array.from_buffers(outer, len(array), buffers, -1, array.offset, [items]), type)
    if pa.types.is_decimal(type):
        array = array.cast(as_decimal(own))  # Arrow checks a cast from an integer by type, but from a decimal by value.
    return array.cast(type)  # type: ignore[no-any-return]


def _rounded(array: Array, type: pa.DataType) -> Array:
    """Convert numbers to the nearest floats. If that is not the conversion asked for, return nulls."""
    if is_number(array.type) and pa.types.is_floating(type):
        return array.cast(type, safe=False)
    return nulls_of(len(array), type)
