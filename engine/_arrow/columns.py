"""Finds columns by name, including fields of structs and keys of maps."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true, validity
from engine._arrow.rows import plain, take
from engine._arrow.types import Array, Field, inner_fields, is_text, value_type
from engine._errors import InputError, suggest

ColumnPath: TypeAlias = tuple[Any, ...]
"""A path has an integer position for each field and a string for each map key."""
STAGE_TIME = "window_end - 1 tick"
"""The hidden column with the event time of the rows that a stage of `then`, or a step of a flow, takes."""


def find_column(schema: pa.Schema, name: str) -> ColumnPath:
    """Return the path of the column `name`. An exact match wins over a dotted path into structs and maps."""
    path = search_fields(schema, name)
    if path is None:
        raise missing_column(name, column_names(schema))
    return path


def search_fields(fields: pa.Schema | pa.StructType, name: str) -> ColumnPath | None:
    """Return the path of the column `name`, or None if it is absent. The cost does not grow with the schema."""
    found: list[ColumnPath] = [(index,) for index in _positions(fields, name)]
    # A column of the null type may only stand in for a nested field that no row had at first.
    if not found or ("." in name and len(found) == 1 and pa.types.is_null(fields.field(found[0][0]).type)):
        found = list(_nested_paths(fields, name)) or found
    if len(found) > 1:
        raise InputError(f"The input has {len(found)} columns named {name!r}. Rename all but one.")
    return found[0] if found else None


def _nested_paths(fields: pa.Schema | pa.StructType, name: str) -> Iterator[ColumnPath]:
    for dot in _dots(name):
        for index in _positions(fields, name[:dot]):
            if (rest := _search_within(fields.field(index).type, name[dot + 1 :])) is not None:
                yield index, *rest


def _dots(name: str) -> Iterator[int]:
    return (at for at, letter in enumerate(name) if letter == ".")


def _search_within(type: pa.DataType, name: str) -> ColumnPath | None:
    if pa.types.is_struct(type):
        return search_fields(type, name)
    if (item := _item_type(type)) is None:
        return None
    deeper = ((name[:dot], *rest) for dot in _dots(name) if (rest := _search_within(item, name[dot + 1 :])))
    return next(deeper, (name,))


def _item_type(type: pa.DataType) -> pa.DataType | None:
    """Return the value type of a map with text keys, or of Polars' list form of one. Return None for other types."""
    entry = inner_fields(type)
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        entry = inner_fields(entry[0].type)
    is_map = pa.types.is_map(type) or [field.name for field in entry] == ["key", "value"]
    return entry[1].type if is_map and is_text(value_type(entry[0].type)) else None


def _positions(fields: pa.Schema | pa.StructType, name: str) -> list[int]:
    try:
        return fields.get_all_field_indices(name)
    except UnicodeError:  # The name has a lone surrogate, which no column name can contain.
        return []


def missing_column(name: str, choices: Iterable[str], where: str = "The input") -> InputError:
    shown = (each for each in choices if each != STAGE_TIME and "\0" not in each)
    return InputError(f"{where} has no column {name!r}. {suggest(name, shown)}")


def column_names(fields: Iterable[Field]) -> Iterator[str]:
    """Yield every name that `find_column` accepts, except for the keys of maps."""
    for field in fields:
        yield field.name
        if pa.types.is_struct(field.type):
            yield from (f"{field.name}.{inner}" for inner in column_names(field.type))


def column_type(schema: pa.Schema, path: ColumnPath) -> pa.DataType:
    found: Any = schema.field(path[0]).type
    for step in path[1:]:
        found = _item_type(found) if isinstance(step, str) else found.field(step).type
    return found  # type: ignore[no-any-return]


def names_along(schema: pa.Schema, path: ColumnPath) -> tuple[str, ...]:
    """Return the names of the fields on the path, up to and including the first map."""
    fields = [schema.field(path[0])]
    for step in path[1:]:
        if isinstance(step, str):
            break
        fields.append(fields[-1].type.field(step))
    return tuple(each.name for each in fields)


def read_column(batch: pa.RecordBatch, path: ColumnPath) -> Array:
    """Return the column at `path`. A value is null if its struct is null or its map lacks the key."""
    column = batch.column(path[0])
    for step in path[1:]:
        column = _values_of_key(column, step) if isinstance(step, str) else pc.struct_field(column, [step])
    return column


def _values_of_key(maps: Any, key: str) -> Array:
    """Return each map's value for `key`. If a map repeats the key, the last value wins."""
    offsets = maps.offsets.to_numpy() if len(maps) else np.zeros(1, np.int64)
    keys, items = maps.values[offsets[0] : offsets[-1]].flatten()
    entries = np.flatnonzero(is_true(pc.call_function("equal", [plain(keys), pa.scalar(key)])))
    picks = np.full(len(maps), -1)
    picks[np.searchsorted(offsets - offsets[0], entries, "right") - 1] = entries
    return take(items, pa.array(picks, mask=(picks < 0) | ~validity(maps)))
