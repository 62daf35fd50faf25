"""Reads a batch's columns in the types of the plan, and carries them into `late` and `rejected`."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, nulls_of
from engine._arrow.columns import column_type, find_column, read_column, search_fields
from engine._arrow.layouts import laid_out, plain_type, roomy_type
from engine._arrow.rows import take
from engine._arrow.types import Array, Field, logical_type
from engine._errors import InputError
from engine._kernels.base.gather import gather, gather_arrays
from engine._plan.values import Values
from engine._sources.contract import Needs
from engine._sources.schemas import cast_column, widen

Getter = Callable[[pa.RecordBatch], Array]
ADDED_COLUMNS = ("_row", "_file", "_watermark", "_reason")


def carried_fields(needs: Needs, schema: pa.Schema) -> pa.Schema:
    """Return the input columns of `late` and `rejected`, in the input's order. A nested field becomes a column."""
    if needs.everything:
        # A null column that stood in for a nested field is left out once that field has come.
        fields = [each for each in schema if "." not in each.name or len(find_column(schema, each.name)) == 1]
    else:
        paths = sorted((find_column(schema, name), name) for name in needs.columns)
        fields = [pa.field(name, column_type(schema, path)) for path, name in paths]
    return pa.schema([(field.name, roomy_type(field.type)) for field in fields if field.name not in ADDED_COLUMNS])


def _getter(schema: pa.Schema, name: str) -> tuple[Getter, pa.DataType]:
    path = find_column(schema, name)
    get: Getter = methodcaller("column", path[0]) if len(path) == 1 else partial(read_column, path=path)
    return get, column_type(schema, path)


def _check_change(name: str, planned: pa.DataType, given: pa.DataType) -> None:
    planned, given = logical_type(planned), logical_type(given)
    if plain_type(planned) != plain_type(given) and (pa.types.is_null(planned) or widen(planned, given) is None):
        raise InputError(
            f"The column {name!r} now has the type {given}, but the stream began with {planned}. "
            "Give every batch the same types, or state them with start(schema=...)."
        )


def _converted(name: str, array: Array, type: pa.DataType) -> Array:
    """Cast to the planned type. A later batch may have another type, as long as each of its values fits."""
    if array.type == type:
        return array
    try:
        return laid_out(cast_column(array, logical_type(type)), logical_type(type))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InputError(
            f"The column {name!r} now has the type {array.type}, with values that do not fit the {type} that it has "
            f"had so far: {error}. State a type that holds them all, with start(schema=...) or column_types."
        ) from None


def value_getter(schema: pa.Schema, name: str, values: Values) -> Getter:
    """Return a function that reads a column from batches of this schema, as the kernels take it."""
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

    def __init__(self, schema: pa.Schema, carried: pa.Schema) -> None:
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
        """Return the carried columns. This raises for values that do not fit, so call it before any state changes."""
        return batch if self._in_place else [get(batch) for get in self._getters]


def take_carried(columns: pa.RecordBatch | list[Array], positions: Int64s, carried: pa.Schema) -> list[Array]:
    """Return the carried columns of the rows at these positions, which must be in rising order."""
    arrays, count = columns if isinstance(columns, list) else columns.columns, len(positions)
    if count and arrays and positions[-1] - positions[0] == count - 1 and 2 * count > len(arrays[0]):
        # A slice needs no copy, but keeps its whole batch in memory.
        arrays = [array.slice(int(positions[0]), count) for array in arrays]
    else:
        arrays = gather_arrays(arrays, positions) or [
            gather(array, positions) or take(array, int64_array(positions)) for array in arrays
        ]
    return [laid_out(array, type) for array, type in zip(arrays, carried.types, strict=True)]
