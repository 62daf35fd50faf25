"""Inspects and builds Arrow types."""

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
    """Return the type of a dictionary's values, or the type itself if it is not a dictionary."""
    return type.value_type if pa.types.is_dictionary(type) else type


def is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type))


def is_bytes(type: pa.DataType) -> bool:
    return bool(pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_binary_view(type))


def logical_type(type: pa.DataType) -> pa.DataType:
    """Return the type with dictionary and run-end encoding removed at every depth."""
    return mapped_types(type, _decoded_type)


def _decoded_type(type: pa.DataType) -> pa.DataType:
    while pa.types.is_dictionary(type) or pa.types.is_run_end_encoded(type):
        type = type.value_type
    return type


def is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type))


def timestamp_type(unit: str, zone: str | None) -> pa.DataType:
    return cast(Callable[..., pa.DataType], pa.timestamp)(unit, zone)


def duration_type(unit: str) -> pa.DataType:
    return cast(Callable[..., pa.DataType], pa.duration)(unit)


def inner_fields(type: pa.DataType) -> list[Field]:
    """Return the fields of a struct or union, the item of a list, or the key and item of a map."""
    if not type.num_fields or pa.types.is_run_end_encoded(type):
        return []
    if pa.types.is_map(type):
        return [type.key_field, type.item_field]
    return [type.field(index) for index in range(type.num_fields)]


def with_inner_fields(type: pa.DataType, fields: list[Field]) -> pa.DataType:
    if not fields:
        return type
    if pa.types.is_struct(type):
        return pa.struct(fields)
    if pa.types.is_map(type):
        return cast(Callable[..., pa.DataType], pa.map_)(*fields, keys_sorted=type.keys_sorted)
    if isinstance(type, pa.UnionType):
        return cast(Callable[..., pa.DataType], pa.union)(fields, type.mode, type.type_codes)
    if pa.types.is_fixed_size_list(type):
        return cast(pa.DataType, pa.list_(fields[0], type.list_size))
    if is_list_view(type):
        return pa.list_view(fields[0]) if pa.types.is_list_view(type) else pa.large_list_view(fields[0])
    return pa.large_list(fields[0]) if pa.types.is_large_list(type) else pa.list_(fields[0])


def is_list(type: pa.DataType) -> bool:
    return bool(pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type))


def is_list_view(type: pa.DataType) -> bool:
    return bool(pa.types.is_list_view(type) or pa.types.is_large_list_view(type))


def decimal_type(precision: int, scale: int) -> pa.DataType:
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def as_decimal(type: pa.DataType) -> Any:
    """Return the smallest decimal type that holds every value of an integer type. Other types are unchanged."""
    if not pa.types.is_integer(type):
        return type
    return pa.decimal128(len(str(2 ** (type.bit_width - pa.types.is_signed_integer(type)))), 0)


def mapped_types(type: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Apply `change` to the type and to every type nested in it, outermost first."""
    type = change(type)
    if not (inner := inner_fields(type)):
        return type
    changed = [field.with_type(mapped_types(field.type, change)) for field in inner]
    return type if changed == inner else with_inner_fields(type, changed)


def narrowed(schema: pa.Schema, decimal: Callable[[int, int], pa.DataType] = pa.decimal128) -> pa.Schema:
    """Replace decimal256, which Polars and DuckDB cannot read, with decimals of at most 38 digits."""

    def narrow(type: pa.DataType) -> pa.DataType:
        is_wide = pa.types.is_decimal256(type) and 0 <= type.scale <= 38
        return decimal(min(type.precision, 38), type.scale) if is_wide else type  # type: ignore[attr-defined]

    return pa.schema([field.with_type(mapped_types(field.type, narrow)) for field in schema])
