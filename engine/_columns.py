"""Finds columns by name, nested ones too, and takes rows of any type."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from engine._errors import InputError, suggest


def find_column(schema: pa.Schema, name: str) -> tuple[int, ...]:
    """The field positions that lead to `name`, which is tried whole and then as a path into structs."""
    path = search_fields(schema, name)
    if path is None:
        raise missing_column(name, column_names(schema))
    return path


def search_fields(fields: Iterable[pa.Field], name: str) -> tuple[int, ...] | None:
    """As `find_column`, but None for a name that is absent."""
    listed = list(fields)
    found: list[tuple[int, ...]] = [(index,) for index, field in enumerate(listed) if field.name == name]
    if not found:
        for index, field in enumerate(listed):
            if pa.types.is_struct(field.type) and name.startswith(field.name + "."):
                rest = search_fields(field.type, name[len(field.name) + 1 :])
                if rest is not None:
                    found.append((index, *rest))
    if len(found) > 1:
        raise InputError(f"The input has {len(found)} columns named {name!r}. Rename all but one.")
    return found[0] if found else None


def missing_column(name: str, choices: Iterable[str], where: str = "The input") -> InputError:
    return InputError(f"{where} has no column {name!r}. {suggest(name, choices)}")


def column_names(fields: Iterable[pa.Field]) -> Iterator[str]:
    """Every name that `find_column` accepts."""
    for field in fields:
        yield field.name
        if pa.types.is_struct(field.type):
            yield from (f"{field.name}.{inner}" for inner in column_names(field.type))


def column_type(schema: pa.Schema, path: tuple[int, ...]) -> pa.DataType:
    found = schema.field(path[0]).type
    for index in path[1:]:
        found = found.field(index).type
    return found


def read_column(batch: pa.RecordBatch, path: tuple[int, ...]) -> pa.Array:
    """The column at `path`. A field of a null struct is null."""
    column = batch.column(path[0])
    return column if len(path) == 1 else pc.struct_field(column, list(path[1:]))


def value_type(type: pa.DataType) -> pa.DataType:
    """The type of a column's values, whether or not it is dictionary-encoded."""
    return type.value_type if pa.types.is_dictionary(type) else type


def is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type))


def is_bytes(type: pa.DataType) -> bool:
    return bool(pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_binary_view(type))


def plain(array: pa.Array) -> pa.Array:
    """The same values in a layout that Arrow's compute functions all take: no dictionary, runs or views."""
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return plain(pc.run_end_decode(array))
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_binary_view(array.type):
        return array.cast(pa.large_binary())
    return array


def take_rows(batch: pa.RecordBatch, indices: pa.Array) -> pa.RecordBatch:
    """The rows at `indices`, with the batch's schema."""
    try:
        return batch.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.RecordBatch.from_arrays([take(column, indices) for column in batch.columns], schema=batch.schema)


def take(array: pa.Array, indices: pa.Array) -> pa.Array:
    """`array.take`, also for the types that Arrow has no kernel for."""
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:
        pass
    kind = array.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return plain(array).take(indices).cast(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, take(array.storage, indices))
    if pa.types.is_struct(kind):
        children = [take(array.field(index), indices) for index in range(kind.num_fields)]
        absent = array.is_null().take(indices).fill_null(True)
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=absent)
    # What is left is rare (lists of views, runs), and slices work for every type.
    rows = [pa.nulls(1, kind) if index is None else array.slice(index, 1) for index in indices.to_pylist()]
    return pa.concat_arrays(rows or [array.slice(0, 0)])
