"""Reads a batch's columns in the types of the plan, and carries them into `late` and `rejected`."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, nulls_of
from engine._arrow.columns import column_type, find_column, read_column, search_fields
from engine._arrow.rows import plain, take
from engine._arrow.types import Array, Field, logical_type
from engine._errors import InputError
from engine._kernels.base.gather import gather
from engine._plan.values import Values
from engine._sources.contract import Needs
from engine._sources.schemas import cast_column, refuse_new_columns, widen

Getter = Callable[[pa.RecordBatch], Array]
ADDED_COLUMNS = ("_row", "_file", "_watermark", "_reason")


def carried_fields(needs: Needs, schema: pa.Schema) -> pa.Schema:
    """The input columns of `late` and `rejected`, in the input's order. A nested field becomes a column."""
    if needs.everything:
        fields = list(schema)
    else:
        paths = sorted((find_column(schema, name), name) for name in needs.columns)
        fields = [pa.field(name, column_type(schema, path)) for path, name in paths]
    return pa.schema([_roomy(field) for field in fields if field.name not in ADDED_COLUMNS])


def _roomy(field: Field) -> Field:
    """Later batches may hold nulls, or more categories than the first one's indices can count."""
    if pa.types.is_dictionary(field.type) and field.type.index_type.bit_width < 32:
        field = field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
    return field.with_nullable(True)


def _getter(schema: pa.Schema, name: str) -> tuple[Getter, pa.DataType]:
    path = find_column(schema, name)
    get: Getter = methodcaller("column", path[0]) if len(path) == 1 else partial(read_column, path=path)
    return get, column_type(schema, path)


def _check_change(name: str, planned: pa.DataType, given: pa.DataType) -> None:
    planned, given = logical_type(planned), logical_type(given)
    if planned != given and (pa.types.is_null(planned) or widen(planned, given) is None):
        raise InputError(
            f"The column {name!r} now has the type {given}, but the stream began with {planned}. "
            "Give every batch the same types, or state them with start(schema=...)."
        )


def _converted(name: str, array: Array, type: pa.DataType) -> Array:
    """A later batch may have another type, as long as each of its values fits the first."""
    if array.type == type:
        return array
    try:
        converted = plain(cast_column(array, logical_type(type)))
        return converted if converted.type == type else converted.cast(logical_type(type))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        cure = "State a type that holds them all, with start(schema=...)."
        if pa.types.is_integer(type) and pa.types.is_floating(array.type):
            cure = (
                "Its first batch had only whole numbers. Declare floats from the start, with "
                f"start(schema=pyarrow.schema([({name!r}, pyarrow.float64()), ...])), or write 1.0 for 1."
            )
        raise InputError(
            f"The column {name!r} now has the type {array.type}, with values that do not fit the {type} that the "
            f"stream began with: {error}. {cure}"
        ) from None


def value_getter(schema: pa.Schema, name: str, values: Values) -> Getter:
    """Reads a column of a batch with this schema as the kernels take it."""
    get, type = _getter(schema, name)
    if values.reads_in_place(type):
        return get
    _check_change(name, values.type, type)
    return lambda batch: values.adapt(_converted(name, get(batch), values.type))


def raw_getter(schema: pa.Schema, name: str) -> Getter:
    return _getter(schema, name)[0]


def typed_getter(schema: pa.Schema, name: str, type: pa.DataType) -> Getter:
    get, given = _getter(schema, name)
    if logical_type(given) == logical_type(type):
        return get
    _check_change(name, type, given)
    return lambda batch: _converted(name, get(batch), logical_type(type))


class Carrier:
    """Picks the carried columns out of batches of one schema."""

    def __init__(self, schema: pa.Schema, carried: pa.Schema, *, everything: bool = False) -> None:
        if everything:
            refuse_new_columns([field for field in schema if field.name not in ADDED_COLUMNS], carried)
        self._types = carried.types
        self._in_place = schema.names == carried.names and list(map(logical_type, schema.types)) == list(
            map(logical_type, self._types)
        )
        self._getters = [] if self._in_place else [self._getter(schema, field) for field in carried]

    @staticmethod
    def _getter(schema: pa.Schema, field: Field) -> Getter:
        if search_fields(schema, field.name) is None:
            return lambda batch: nulls_of(batch.num_rows, field.type)
        return typed_getter(schema, field.name, field.type)

    def columns(self, batch: pa.RecordBatch) -> pa.RecordBatch | list[Array]:
        """Raises for values that do not fit, so call it before any state changes."""
        return batch if self._in_place else [get(batch) for get in self._getters]


def take_carried(columns: pa.RecordBatch | list[Array], positions: Int64s, carried: pa.Schema) -> list[Array]:
    """`positions` rise."""
    arrays, count = columns if isinstance(columns, list) else columns.columns, len(positions)
    if count and arrays and positions[-1] - positions[0] == count - 1 and 2 * count > len(arrays[0]):
        # A slice needs no copy, but keeps its whole batch in memory.
        arrays = [array.slice(int(positions[0]), count) for array in arrays]
    else:
        arrays = [gather(array, positions) or take(array, int64_array(positions)) for array in arrays]
    return [_encoded_as(array, type) for array, type in zip(arrays, carried.types, strict=True)]


def _encoded_as(array: Array, type: pa.DataType) -> Array:
    if array.type == type:
        return array
    array = plain(array).cast(logical_type(type))
    if pa.types.is_run_end_encoded(type):
        return pa.RunEndEncodedArray.from_arrays(pa.array(range(1, len(array) + 1), type.run_end_type), array)
    return array.dictionary_encode().cast(type) if pa.types.is_dictionary(type) else array
