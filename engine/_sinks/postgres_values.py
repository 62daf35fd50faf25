"""Maps types between Arrow and PostgreSQL, and encodes columns in PostgreSQL's binary format."""

import re
import struct
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import bitmap_of, buffer_of, validity, view_of
from engine._arrow.types import Array, decimal_type, is_list, is_text
from engine._sinks.columns import common_type
from engine._sinks.json_rows import json_type, json_values
from engine._sinks.texts import decimal_texts, joined

JSONB: pa.DataType = pa.json_()
"""Stands for a `jsonb` column, which takes structs, maps, and lists of anything nested."""
ANY_NUMBER: pa.DataType = pa.decimal256(76, 38)
"""Stands for a `numeric` column with no limit on its digits."""
COPY_HEADER, COPY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_BYTES, _NULL = pa.large_binary(), b"\xff" * 4
_DAYS_TO_2000 = 10_957
_NUMERIC_OID = 1700
_TYPES: dict[pa.DataType, tuple[str, int]] = {
    pa.bool_(): ("boolean", 16),
    pa.int16(): ("smallint", 21),
    pa.int32(): ("integer", 23),
    pa.int64(): ("bigint", 20),
    pa.float32(): ("real", 700),
    pa.float64(): ("double precision", 701),
    pa.string(): ("text", 25),
    pa.binary(): ("bytea", 17),
    pa.uuid(): ("uuid", 2950),
    pa.date32(): ("date", 1082),
    pa.time64("us"): ("time without time zone", 1083),
    pa.timestamp("us"): ("timestamp without time zone", 1114),
    pa.timestamp("us", "UTC"): ("timestamp with time zone", 1184),
    pa.duration("us"): ("interval", 1186),
    JSONB: ("jsonb", 3802),
}
"""Each type's name in SQL, and its object id, which an array states for its elements."""
_BY_NAME = {name: type for type, (name, _) in _TYPES.items()} | {"numeric": ANY_NUMBER}


def postgres_type(type: Any) -> pa.DataType:
    """Return the Arrow type that stands for the column in which PostgreSQL keeps such values."""
    own = getattr(type, "storage_type", type)
    if _is_nested(own) and not (is_list(own) and not _is_nested(own.value_type)):
        json_type(type)
        return JSONB
    return common_type(type, lambda leaf: pa.int16() if leaf == pa.int8() else leaf)


def _is_nested(type: Any) -> bool:
    return bool(pa.types.is_nested(getattr(type, "storage_type", type)))


def sql_name(type: Any) -> str:
    """Spell a type from `postgres_type` in SQL. A column that has only been null is text until it has a value."""
    if is_list(type):
        return f"{sql_name(type.value_type)}[]"
    if pa.types.is_decimal(type):
        return "numeric" if type == ANY_NUMBER else f"numeric({type.precision},{type.scale})"
    return "text" if pa.types.is_null(type) or is_text(type) else _TYPES[type][0]


def type_named(name: str) -> pa.DataType | None:
    """Return the type for a name that `format_type` gives, or None if the sink cannot write that type."""
    if name.endswith("[]"):
        item = None if name.startswith("character") else type_named(name[:-2])
        return None if item is None or item == JSONB else pa.list_(item)
    if re.fullmatch(r"character varying(\([0-9]+\))?", name):
        return pa.string()
    if (digits := re.fullmatch(r"numeric\(([0-9]+),([0-9]+)\)", name)) and int(digits[2]) <= int(digits[1]) <= 76:
        return decimal_type(int(digits[1]), int(digits[2]))
    return _BY_NAME.get(name.replace("(6)", ""))


def as_jsonb(array: Array) -> Array:
    """Return the binary form of `jsonb`, which is a version byte and then the text."""
    return joined("\x01", json_values(array))


def copy_rows(columns: list[Array]) -> pa.Buffer:
    """Encode rows for `COPY ... (FORMAT binary)`. The columns have the table's types."""
    return _data_of(_concatenated(struct.pack(">h", len(columns)), *map(_cells, columns)))


def array_parameter(column: Array) -> bytes:
    """Encode a whole column as one array."""
    return struct.pack(">5i", 1, 1, _oid_of(column.type), len(column), 1) + _data_of(_cells(column)).to_pybytes()


def _oid_of(type: pa.DataType) -> int:
    return _NUMERIC_OID if pa.types.is_decimal(type) else _TYPES[type][1]


def _data_of(values: Any) -> pa.Buffer:
    offsets = view_of(values.buffers()[1], np.int64)
    start, stop = int(offsets[values.offset]), int(offsets[values.offset + len(values)])
    return values.buffers()[2].slice(start, stop - start)  # type: ignore[no-any-return]


def _concatenated(*parts: Array | bytes) -> Array:
    values = (pa.scalar(part, _BYTES) if isinstance(part, bytes) else part for part in (*parts, b""))
    return pc.binary_join_element_wise(*values)  # type: ignore[return-value, type-var]


def _records(*fields: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> Array:
    """Return each row's fields end to end, in network byte order. A field may have several numbers for each row."""
    layout = np.dtype([("", each.dtype.newbyteorder(">"), each.shape[1:]) for each in fields])
    records = np.empty(len(fields[0]), layout)
    for name, each in zip(layout.names or (), fields, strict=True):
        records[name] = each
    offsets = np.arange(len(records) + 1, dtype=np.int64) * layout.itemsize
    buffers = [None if valid is None else bitmap_of(valid), buffer_of(offsets), buffer_of(records.view(np.uint8))]
    return pa.Array.from_buffers(_BYTES, len(records), buffers)


def _cells(array: Any) -> Array:
    """Encode each value after its length. The length of null is -1."""
    array, count = getattr(array, "storage", array), len(array)
    if is_list(array.type) or pa.types.is_fixed_size_binary(array.type) or not _is_fixed(array.type):
        values: Any = _arrays(array) if is_list(array.type) else array.cast(_BYTES)
        lengths = np.diff(view_of(values.buffers()[1], np.int64)[values.offset :][: count + 1]).astype(np.int32)
        cells = _concatenated(_records(lengths), values)
    else:
        fields = _fields(array)
        length = sum(each.dtype.itemsize * int(np.prod(each.shape[1:])) for each in fields)
        cells = _records(np.full(count, length, np.int32), *fields, valid=validity(array) if array.null_count else None)
    return cells.fill_null(_NULL) if cells.null_count else cells


def _is_fixed(type: pa.DataType) -> bool:
    return bool(pa.types.is_primitive(type) or pa.types.is_decimal(type))


def _fields(array: Any) -> list[NDArray[Any]]:
    """Return the numbers of which each value of a fixed width consists. Times count from the year 2000."""
    type = array.type
    if pa.types.is_decimal(type):
        return _numerics(array)
    if pa.types.is_boolean(type):
        return [array.fill_null(False).to_numpy(zero_copy_only=False).astype(np.uint8)]
    numbers = array.view(pa.from_numpy_dtype(np.dtype(f"i{type.byte_width}"))).fill_null(0).to_numpy()
    if pa.types.is_timestamp(type) or pa.types.is_date(type):
        epoch = _DAYS_TO_2000 if pa.types.is_date(type) else _DAYS_TO_2000 * 86_400 * 10**6
        return [pc.subtract_checked(pa.array(numbers), pa.scalar(numbers.dtype.type(epoch))).to_numpy()]
    return [numbers, np.zeros(len(numbers), np.int64)] if pa.types.is_duration(type) else [numbers]


def _numerics(array: Any) -> list[NDArray[Any]]:
    """Return the count of digits, the first one's weight, the sign, the scale, and the digits in base 10,000."""
    texts: Any = decimal_texts(array).fill_null("0")
    scale = array.type.scale
    whole, fraction = -(-(array.type.precision - scale + 1) // 4), -(-scale // 4)
    digits = joined(pc.replace_substring(pc.utf8_ltrim(texts, "-"), ".", ""), "0" * (4 * fraction - scale))
    letters = np.frombuffer(_data_of(pc.utf8_lpad(digits, 4 * (whole + fraction), "0")), np.uint8)  # type: ignore[call-overload]
    groups = (letters.reshape(len(array), whole + fraction, 4) - ord("0")) @ np.array([1000, 100, 10, 1], np.int16)
    header = np.tile(np.array([whole + fraction, whole - 1, 0, scale], np.int16), (len(array), 1))
    header[pc.starts_with(texts, "-").to_numpy(zero_copy_only=False), 2] = 0x4000
    return [header, groups.astype(np.int16)]


def _arrays(lists: Any) -> Array:
    """Encode lists as arrays of one dimension that count from 1."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    header = np.tile(np.array([1, 1, _oid_of(lists.type.value_type), 0, 1], np.int32), (len(lists), 1))
    header[:, 3] = lengths
    offsets: Any = np.append(0, np.cumsum(lengths, dtype=np.int64))
    items = pa.LargeListArray.from_arrays(offsets, _cells(lists.flatten()))
    return _concatenated(_records(header, valid=validity(lists)), pc.binary_join(items, pa.scalar(b"", _BYTES)))  # type: ignore[arg-type]
