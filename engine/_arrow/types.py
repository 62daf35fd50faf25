"""Arrow types, and questions about them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import pyarrow as pa

# The stubs make these generic, but the classes take no parameters, and a column's type is known only at run time.
if TYPE_CHECKING:
    Array: TypeAlias = pa.Array[Any]
    ChunkedArray: TypeAlias = pa.ChunkedArray[Any]
    Scalar: TypeAlias = pa.Scalar[Any]
    Field: TypeAlias = pa.Field[Any]
else:
    Array, ChunkedArray, Scalar, Field = pa.Array, pa.ChunkedArray, pa.Scalar, pa.Field

INT64: pa.DataType = pa.int64()
UINT64: pa.DataType = pa.uint64()
FLOAT64: pa.DataType = pa.float64()


def value_type(type: pa.DataType) -> pa.DataType:
    """The type of a column's values, whether or not it is dictionary-encoded."""
    return type.value_type if pa.types.is_dictionary(type) else type


def is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type))


def is_bytes(type: pa.DataType) -> bool:
    return bool(pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_binary_view(type))


def logical_type(type: pa.DataType) -> pa.DataType:
    """The type of a column's values, whatever their encoding."""
    while pa.types.is_dictionary(type) or pa.types.is_run_end_encoded(type):
        type = type.value_type
    return type


def is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type))


def timestamp_type(unit: str, zone: str | None) -> pa.DataType:
    return cast(Callable[..., pa.DataType], pa.timestamp)(unit, zone)


def duration_type(unit: str) -> pa.DataType:
    return cast(Callable[..., pa.DataType], pa.duration)(unit)
