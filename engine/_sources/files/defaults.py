"""Gives nested fields their table's default, in files that were written before the fields were added."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.types import Array, Field, Scalar, inner_fields
from engine._sources.contract import Needs
from engine._sources.schemas import needed_paths
from engine._sources.tables.members import FIELD_ID, Member


def roots_with_defaults(member: Member, stored: pa.Schema, needs: Needs) -> set[str]:
    """Return the needed columns in which a file lacks a nested field with a default. `stored` uses table names."""
    if not member.defaults:
        return set()
    needed = (member.schema.field(path[0]) for path in needed_paths(member.schema, needs))
    present = (each for each in needed if each.name in stored.names)
    return {each.name for each in present if _lacks_default(stored.field(each.name).type, each.type, member.defaults)}


def _default_of(field: Field, defaults: Mapping[bytes, Scalar]) -> Scalar | None:
    return defaults.get((field.metadata or {}).get(FIELD_ID, b""))


def _lacks_default(stored: pa.DataType, wanted: pa.DataType, defaults: Mapping[bytes, Scalar]) -> bool:
    if not pa.types.is_struct(stored):
        pairs = zip(inner_fields(stored), inner_fields(wanted), strict=False)
        return any(_lacks_default(own.type, each.type, defaults) for own, each in pairs)
    types = {each.name: each.type for each in inner_fields(stored)}
    return any(
        _lacks_default(types[each.name], each.type, defaults)
        if each.name in types
        else _default_of(each, defaults) is not None
        for each in inner_fields(wanted)
    )


def with_defaults(array: Any, wanted: pa.DataType, defaults: Mapping[bytes, Scalar]) -> Array:
    """Return the array with the fields of `wanted` added to every struct that lacks a field with a default."""
    if not _lacks_default(array.type, wanted, defaults):
        return array  # type: ignore[no-any-return]
    fields, nulls = inner_fields(wanted), array.is_null()
    if pa.types.is_struct(array.type):
        children = [_field_or_default(array, each, defaults) for each in fields]
        return pa.StructArray.from_arrays(children, [each.name for each in fields], mask=nulls)
    offsets = pa.array(array.offsets.to_numpy())  # Arrow takes no mask with offsets that are a slice.
    if pa.types.is_map(array.type):
        keys, items = (with_defaults(array.values.field(at), fields[at].type, defaults) for at in (0, 1))
        return pa.MapArray.from_arrays(offsets, keys, items, mask=nulls)
    items = with_defaults(array.values, fields[0].type, defaults)
    return type(array).from_arrays(offsets, items, mask=nulls)  # type: ignore[no-any-return]


def _field_or_default(struct: Any, field: Field, defaults: Mapping[bytes, Scalar]) -> Array:
    if struct.type.get_field_index(field.name) >= 0:
        return with_defaults(struct.field(field.name), field.type, defaults)
    default = _default_of(field, defaults)
    return nulls_of(len(struct), field.type) if default is None else pa.repeat(default, len(struct))  # type: ignore[call-overload]
