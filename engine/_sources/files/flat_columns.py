"""Reads flat Parquet columns with Floodmark's own page reader, and says which columns those are."""

import json
import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.layouts import plain_type
from engine._arrow.rows import row_bytes
from engine._arrow.types import Array, Field, is_bytes, is_text
from engine._kernels.parquet.footer import Codec, ColumnChunk, PhysicalType
from engine._kernels.parquet.reader import ColumnReader
from engine._sources.files.codecs import decompressor
from engine._sources.files.interners import Interners
from engine._sources.files.random_access import RandomAccess

SAMPLE_ROWS = 64
_FAULTY_WRITERS = re.compile(r"parquet-mr($| \(| version (0|1\.[0-2])\.)|parquet-cpp version [01]\.")
"""These writers gave column chunks wrong sizes, or marked compressed pages as plain. pyarrow makes up for both."""
_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_LONGEST_OVER_MEAN = 32
"""Rows count as at least this fraction of their dictionary's longest entry, so that no batch can reach 2 GiB."""


class FlatColumn(NamedTuple):
    """A column that is not nested, and whose type the page reader knows."""

    field: Field
    """The column as pyarrow reads it."""
    physical_type: PhysicalType
    nullable: bool
    is_label: bool
    """Whether it holds byte arrays that are best dictionary-encoded."""


def has_faulty_writer(metadata: pq.FileMetaData) -> bool:
    try:
        return bool(_FAULTY_WRITERS.match(metadata.created_by or ""))
    except UnicodeError:
        return False


def flat_column(stored: pq.ColumnSchema, field: Field, is_label: bool) -> FlatColumn | None:
    """Describe a top-level leaf, unless pyarrow must read it because its values need converting."""
    physical, type = PhysicalType.__members__.get(stored.physical_type), plain_type(field.type)
    if physical is None or stored.max_repetition_level or not _is_stored_as_read(physical, type):
        return None
    has_unit = pa.types.is_timestamp(type) or pa.types.is_time(type)
    if has_unit and json.loads(stored.logical_type.to_json()).get("timeUnit") != _UNITS.get(type.unit, ""):  # type: ignore[attr-defined]
        return None
    is_label = physical == PhysicalType.BYTE_ARRAY and (is_label or pa.types.is_dictionary(field.type))
    return FlatColumn(field, physical, stored.max_definition_level > 0, is_label)


def _is_stored_as_read(physical: PhysicalType, type: pa.DataType) -> bool:
    if physical == PhysicalType.BYTE_ARRAY:
        return is_text(type) or is_bytes(type)
    if physical == PhysicalType.INT32:
        return (pa.types.is_integer(type) or pa.types.is_temporal(type)) and type.bit_width <= 32
    if physical == PhysicalType.INT64:
        return (pa.types.is_integer(type) or pa.types.is_temporal(type)) and type.bit_width == 64
    others = {PhysicalType.BOOLEAN: pa.bool_(), PhysicalType.FLOAT: pa.float32(), PhysicalType.DOUBLE: pa.float64()}
    return type == others[physical]


def is_dictionary_coded(has_dictionary: bool, uncompressed_size: int, rows: int) -> bool:
    """Whether a column chunk is mostly dictionary indices. A plain string takes over four bytes, and an index less."""
    return has_dictionary and uncompressed_size < 4 * rows


SharedInterners = dict[tuple[str, pa.DataType], Interners]
"""The interners of one reading of a log, by the name and the type of their column."""


class FlatReader:
    """Reads one flat column of a piece, a column chunk after another."""

    def __init__(self, column: FlatColumn, shared: SharedInterners | None) -> None:
        """Without `shared` interners, only dictionary-coded labels stay encoded, in a dictionary of their own."""
        self._column, self._type, self._shares = column, plain_type(column.field.type), shared is not None
        self._is_text = column.physical_type == PhysicalType.BYTE_ARRAY
        self._is_narrow = not self._is_text and self._type.bit_width < 32
        self._kernel = self._new_kernel()
        self._codec: int = Codec.UNCOMPRESSED
        self._decompress = decompressor(self._codec)
        self._interners, self._is_coded = None, False
        if column.is_label:
            own = Interners(self._type)
            self._interners = own if shared is None else shared.setdefault((column.field.name, self._type), own)
        self.read = self._kernel.read

    def _new_kernel(self) -> ColumnReader:
        column = self._column
        return ColumnReader(column.physical_type, column.nullable, pa.int32() if self._is_narrow else self._type)

    def begin(self, file: RandomAccess, chunk: ColumnChunk) -> float:
        """Go on with this column chunk, and return about how many bytes each of its values takes once decoded."""
        self._point(self._kernel, file, chunk)
        if not self._is_text:
            return max(self._type.bit_width // 8, 4)
        self._is_coded = is_dictionary_coded(chunk.has_dictionary, chunk.uncompressed_size, chunk.rows)
        mean, longest = self._kernel.dictionary_lengths()
        width = max(chunk.uncompressed_size / chunk.rows, 4 + mean, longest / _LONGEST_OVER_MEAN)
        if not chunk.shares_prefixes:
            return width
        sample, rows = self._new_kernel(), min(SAMPLE_ROWS, chunk.rows)
        self._point(sample, file, chunk)
        sample.start_array(rows)
        sample.read(rows)
        return max(width, row_bytes(pa.record_batch([sample.take(rows)], [""])))

    def _point(self, kernel: ColumnReader, file: RandomAccess, chunk: ColumnChunk) -> None:
        if chunk.codec != self._codec:
            self._codec, self._decompress = chunk.codec, decompressor(chunk.codec)
        kernel.begin(file, file.descriptor, file.buffer_size, chunk, self._decompress)

    def start_array(self, rows: int) -> None:
        interner = None
        if self._interners is not None and (self._shares or self._is_coded):
            interner = self._interners.for_batch(is_required=self._is_coded)
        self._kernel.start_array(rows, interner)

    def take(self, rows: int) -> Array:
        array = self._kernel.take(rows)
        return array.cast(self._type, safe=False) if self._is_narrow else array

    def field_of(self, array: Array) -> Field:
        """Return the column's field, which has its id in a table, with the type of this array."""
        return self._column.field.with_type(array.type)
