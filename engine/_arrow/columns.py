"""Finds columns by name, nested ones too."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.types import Array, Field
from engine._errors import InputError, suggest


def find_column(schema: pa.Schema, name: str) -> tuple[int, ...]:
    """The field positions that lead to `name`, which is tried whole and then as a path into structs."""
    path = search_fields(schema, name)
    if path is None:
        raise missing_column(name, column_names(schema))
    return path


def search_fields(fields: pa.Schema | pa.StructType, name: str) -> tuple[int, ...] | None:
    """As `find_column`, but None for a name that is absent. Its cost does not grow with the number of columns."""
    found: list[tuple[int, ...]] = [(index,) for index in _positions(fields, name)]
    for dot in () if found else (at for at, letter in enumerate(name) if letter == "."):
        for index in _positions(fields, name[:dot]):
            inner = fields.field(index).type
            if pa.types.is_struct(inner) and (rest := search_fields(inner, name[dot + 1 :])) is not None:
                found.append((index, *rest))
    if len(found) > 1:
        raise InputError(f"The input has {len(found)} columns named {name!r}. Rename all but one.")
    return found[0] if found else None


def _positions(fields: pa.Schema | pa.StructType, name: str) -> list[int]:
    try:
        return fields.get_all_field_indices(name)
    except UnicodeError:  # No column's name holds half of a surrogate pair.
        return []


def missing_column(name: str, choices: Iterable[str], where: str = "The input") -> InputError:
    return InputError(f"{where} has no column {name!r}. {suggest(name, choices)}")


def column_names(fields: Iterable[Field]) -> Iterator[str]:
    """Every name that `find_column` accepts."""
    for field in fields:
        yield field.name
        if pa.types.is_struct(field.type):
            yield from (f"{field.name}.{inner}" for inner in column_names(field.type))


def column_type(schema: pa.Schema, path: tuple[int, ...]) -> pa.DataType:
    found: pa.DataType = schema.field(path[0]).type
    for index in path[1:]:
        found = found.field(index).type
    return found


def read_column(batch: pa.RecordBatch, path: tuple[int, ...]) -> Array:
    """The column at `path`. A field of a null struct is null."""
    column = batch.column(path[0])
    return column if len(path) == 1 else pc.struct_field(column, list(path[1:]))
