"""Infers the types of Hive partition columns, whose values come from `name=value` folders."""

import re
from collections.abc import Sequence

import pyarrow as pa

from engine._arrow.types import is_text
from engine._errors import InputError
from engine._sources.contract import Needs
from engine._sources.locations import Location

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_REAL = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


def hive_types(locations: Sequence[Location], needs: Needs) -> dict[str, pa.DataType]:
    """Return the type of each needed partition column. A column that has been text so far stays text."""
    values: dict[str, set[str]] = {}
    for location in locations:
        for name, value in location.hive_values().items():
            if needs.everything or name in needs.columns:
                values.setdefault(name, set()).update(() if value is None else [value])
    types = {name: _type_of(name, texts, needs) for name, texts in values.items()}
    return types | {
        field.name: pa.string() for field in needs.schema or () if field.name in types and is_text(field.type)
    }


def _type_of(name: str, texts: set[str], needs: Needs) -> pa.DataType:
    if all(map(_PLAIN_INTEGER.fullmatch, texts)):
        return pa.string() if texts and name in needs.worded - needs.numbers - needs.ranked else pa.int64()
    numbers = set(filter(_REAL.fullmatch, texts))
    # Digits of one width, such as `month=03`, are in the same order as text.
    is_ranked = name in needs.ranked and not (all(map(str.isdigit, texts)) and len(set(map(len, texts))) == 1)
    if not numbers or not (is_ranked or name in needs.numbers):
        return pa.string()
    if numbers != texts:
        raise InputError(
            f"The job takes {name!r} for a number, and one folder has {name}={min(texts - numbers)}. "
            "Rename the folder, or leave it out with a glob."
        )
    return pa.int64() if all(map(_INTEGER.fullmatch, texts)) else pa.float64()
