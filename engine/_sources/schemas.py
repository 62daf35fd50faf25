"""Chooses the columns to read, and converts files whose columns differ to one schema."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import ColumnPath, column_names, search_fields
from engine._arrow.layouts import laid_out, plain_type
from engine._arrow.rows import plain
from engine._arrow.types import (
    Array,
    Scalar,
    as_decimal,
    decimal_type,
    is_bytes,
    is_number,
    is_text,
    logical_type,
    value_type,
)
from engine._errors import InputError, warn
from engine._sources.contract import Needs


def needed_positions(schema: pa.Schema, needs: Needs) -> list[int]:
    """Return the positions of the top-level columns to read. Raise InputError if a required one is missing."""
    needs = needs.given(partial(search_fields, schema))
    if absent := [name for name in needs.required if search_fields(schema, name) is None]:
        raise needs.missing(absent[0], column_names(schema))
    return sorted({path[0] for path in needed_paths(schema, needs)})


def needed_paths(schema: pa.Schema, needs: Needs) -> list[ColumnPath]:
    """Return the paths of the needed columns and nested fields that this schema has, ignoring absent ones."""
    needs = needs.given(partial(search_fields, schema))
    named = {path for name in needs.columns if (path := search_fields(schema, name)) is not None}
    return [(index,) for index in range(len(schema))] if needs.everything else sorted(named)


def merge_schemas(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """Return a schema that holds every column of the given (file name, schema) pairs without loss."""
    types: dict[str, pa.DataType] = {}
    origins: dict[str, str] = {}
    latest = None
    for file, schema in schemas:
        if schema is latest:  # The files of a folder mostly share one schema.
            continue
        latest = schema
        for field in schema:
            if len(schema.get_all_field_indices(field.name)) > 1:
                raise InputError(f"{file} has several columns named {field.name!r}. Rename all but one.")
            known = types.get(field.name, pa.null())
            wider = widen(known, logical_type(field.type))
            if wider is None:
                raise InputError(
                    f"The column {field.name!r} is {known} in {origins[field.name]} and {field.type} in {file}, "
                    "and neither type holds the other. Give both one type, with column_types or by rewriting one."
                )
            if wider != known:
                origins[field.name] = file
            types[field.name] = wider
    return pa.schema(types.items())


def widened_schema(first: pa.Schema, second: pa.Schema, file: str, *, to_text: bool = False) -> pa.Schema:
    """Return a schema with the columns of the rows so far and then those that `file` adds, in types that hold both."""
    types = dict(zip(first.names, first.types, strict=True))
    for field in merge_schemas([(file, second)]):
        known = types.get(field.name, pa.null())
        wider = widen(logical_type(known), field.type, to_text=to_text)
        if wider is None:
            raise InputError(
                f"The column {field.name!r} is {field.type} in {file}, but has been {known} so far, and neither type "
                "holds the other. Convert it there, or start afresh with one type, given in column_types."
            )
        types[field.name] = known if wider == logical_type(known) else wider
    return pa.schema(types.items())


def widen(first: pa.DataType, second: pa.DataType, *, to_text: bool = False) -> pa.DataType | None:
    """Return a type that holds the values of both, if there is one.

    With `to_text`, text also holds numbers and booleans. That suits columns whose types were told from their text.
    """
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    first, second = plain_type(first), plain_type(second)
    if first == second:
        return first
    if is_text(first) and is_text(second):
        return pa.large_string()
    for text, other in ((first, second), (second, first)):
        if to_text and is_text(text) and (is_number(other) or pa.types.is_boolean(other)):
            return text
    if is_bytes(first) and is_bytes(second):
        return pa.large_binary()
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            fields[field.name] = widen(fields.get(field.name, pa.null()), field.type, to_text=to_text)
        return None if any(type is None for type in fields.values()) else pa.struct(fields.items())
    if to_text and all(pa.types.is_list(each) or pa.types.is_large_list(each) for each in (first, second)):
        if (item := widen(first.field(0).type, second.field(0).type, to_text=True)) is None:
            return None
        return pa.list_(item) if pa.types.is_list(first) and pa.types.is_list(second) else pa.large_list(item)
    if pa.types.is_timestamp(first) and pa.types.is_timestamp(second) and first.tz and second.tz:
        second = pa.timestamp(second.unit, first.tz)
    if any(map(pa.types.is_decimal, (first, second))):
        return _widen_decimals(as_decimal(first), as_decimal(second))
    try:
        both = [pa.schema([("column", first)]), pa.schema([("column", second)])]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type  # type: ignore[no-any-return]
    except pa.ArrowException:
        return None


def _widen_decimals(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if not (pa.types.is_decimal(first) and pa.types.is_decimal(second)):
        return None
    scale = max(first.scale, second.scale)
    precision = scale + max(first.precision - first.scale, second.precision - second.scale)
    return decimal_type(precision, scale) if precision <= 76 else None


def conform(batch: pa.RecordBatch, schema: pa.Schema, constants: Mapping[str, Scalar], file: str) -> pa.RecordBatch:
    """Cast a batch to `schema`, keeping dictionaries. Absent columns get their value in `constants`, or null."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for field in schema:
        column = columns.get(field.name)
        if column is None:
            constant = constants.get(field.name)
            column = nulls_of(len(batch), field.type) if constant is None else pa.repeat(constant, len(batch))  # type: ignore[call-overload]
        try:
            arrays.append(cast_column(column, field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise InputError(
                f"The column {field.name!r} of {file} is {column.type}, and cannot be read as the {field.type} that "
                f"the rest of the log or column_types ask for: {error}. Give the whole log one type that holds it."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, names=schema.names) if arrays else batch.select([])


def cast_column(array: Array, type: pa.DataType) -> Array:
    """Cast an array without loss, or raise an Arrow error. Struct fields match by name, and dictionaries may stay."""
    if value_type(array.type) == type:
        return array
    if pa.types.is_null(type) and array.null_count == len(array):
        return nulls_of(len(array))
    if isinstance(array, pa.DictionaryArray) and is_text(array.type.value_type) and is_text(type):
        return pa.DictionaryArray.from_arrays(array.indices, array.dictionary.cast(type), safe=False)
    if pa.types.is_struct(array.type) and pa.types.is_struct(type):
        children = [
            nulls_of(len(array), field.type)
            if array.type.get_field_index(field.name) < 0
            else laid_out(cast_column(pc.struct_field(array, [field.name]), field.type), field.type)
            for field in type
        ]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=array.is_null())
    array = plain(array)
    if pa.types.is_decimal(type):
        array = array.cast(as_decimal(array.type))  # Arrow judges a cast from an integer by type, not by value.
    converted = laid_out(array, type)
    narrowed = pa.types.is_floating(array.type) and pa.types.is_floating(type) and type.bit_width < array.type.bit_width
    if narrowed and pc.any(pc.and_not(pc.not_equal(converted.cast(array.type), array), pc.is_nan(array))).as_py():
        raise pa.ArrowInvalid("digits would be lost")
    return converted


def awaited_columns(needs: Needs, has: Callable[[str], object], names: Iterable[str]) -> list[str]:
    """Return the columns that the log lacks so far and that count as null until they come, with a warning for each.

    A name that is close to one of the log's `names` is taken for a mistake, and is not among them.
    """
    others = [name.casefold() for name in names if name not in needs.columns]
    absent = (name for name in needs.required if name in needs.awaited and not has(name))
    awaited = [name for name in absent if not get_close_matches(name.casefold(), others, 1, 0.8)]
    for name in awaited:
        warn(f"No row has the column {name!r} so far, so it is null until one does. Check its name.")
    return awaited


def likely_columns(names: list[Any], needs: Needs, others: Sequence[Any] = ()) -> list[Any]:
    """Return the `names` of an unconverted frame that may hold needed columns, or raise if a required one is absent.

    `others` are names that the frame also provides, such as those of a pandas index.
    """

    def prefixes(name: str) -> set[str]:
        return {name, *(name[:at] for at, letter in enumerate(name) if letter == ".")}

    known = dict.fromkeys(str(column) for column in [*names, *others] if column is not None)
    # The fields of structs are not known yet, so a path into a struct may still need its fallback's columns.
    likely = needs.given(lambda name: not prefixes(name).isdisjoint(known))
    if absent := [name for name in likely.required if prefixes(name).isdisjoint(known)]:
        raise likely.missing(absent[0], known)
    needs = needs.given(known.__contains__)
    if needs.everything or not needs.columns:
        return names
    wanted = set[str]().union(*map(prefixes, needs.columns))
    return [column for column in dict.fromkeys(names) if str(column) in wanted]
