"""Questions about Arrow types."""

import pyarrow as pa

INT64, UINT64, FLOAT64 = pa.int64(), pa.uint64(), pa.float64()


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
