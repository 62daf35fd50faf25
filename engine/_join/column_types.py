"""Gives the columns of joined rows the types that their own sides have settled, with each side's rules for times."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import pyarrow as pa

from engine._arrow.types import is_text
from engine._join.sides import JoinSide
from engine._plan.lineage import bound_types, exported_type
from engine._spec.joins import LEFT
from engine._spec.windows import Window
from engine._times.spelling import UNTYPED, ColumnType, Spelling

Origins: TypeAlias = Mapping[str, tuple[str, int, int]]
"""For each name, the fields of its `Origin`."""


def condition_spelling(sides: Sequence[JoinSide], origins: Origins, zone: str | None) -> Spelling:
    """Return the types of the columns that a join's condition reads. `zone` is that of the join's times."""
    left, match = sides[LEFT].plan.spelling, sides[LEFT].join.match
    bounds = bound_types(match if isinstance(match, Window) else None, zone, left)
    types = {
        name: bounds.get(name, UNTYPED) if kind == "bound" else _side_type(sides[side], position)
        for name, (kind, position, side) in origins.items()
    }
    return left.with_types(types)


def types_for_then(sides: Sequence[JoinSide], origins: Origins, zone: str | None) -> Mapping[str, ColumnType]:
    """Return the column types that `then` inherits: none for a join from format 2, which accumulated raw text."""
    if not all(side.plan.conventions.settles_text for side in sides):
        return {}
    return condition_spelling(sides, origins, zone).types


def is_compared_as_it_is(type: pa.DataType, columns: Iterable[str], spelling: Spelling) -> bool:
    """Whether a condition leaves alone the values of this type that it computes from these columns of one side."""
    known = [spelling.type_of(name) for name in columns]
    if is_text(type):
        return not any(each.is_time or each.is_converted for each in known)
    if pa.types.is_timestamp(type):
        return bool(type.tz) or not any((each.rules or spelling.rules).zone for each in known)
    return not (spelling.has_other_rules and any(each.is_time for each in known))


def _side_type(side: JoinSide, position: int) -> ColumnType:
    plan, name = side.plan, side.projection.schema.field(position).name
    type = exported_type(name, plan.spelling)
    reader = next((each for each in plan.timing.readers.values() if each.name == name), None)
    if reader is None or type.meaning is not None or not reader.decided:
        return type
    return type._replace(meaning="instant" if reader.shown_zone else "wall time")
