"""Lists of dicts and dicts of columns, as tables."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from operator import methodcaller
from typing import Any

import pyarrow as pa

from engine._sources.contract import BATCH_ROWS, Needs
from engine._sources.schemas import likely_columns


def is_python_table(data: object) -> bool:
    if isinstance(data, Mapping):
        return all(hasattr(each, "__len__") and not isinstance(each, str | bytes | Mapping) for each in data.values())
    return isinstance(data, list | tuple) and (not data or _is_row(data[0]))


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and not (item and is_python_table(item))


def with_rows_gathered(items: Iterable[object]) -> Iterator[object]:
    """Items that are single rows come in lists. Others stay."""
    rest = iter(items)
    for item in rest:
        yield [item, *itertools.islice(rest, BATCH_ROWS - 1)] if _is_row(item) and item else item


def from_python(data: Any, needs: Needs | None) -> pa.Table:
    """A row may lack a key, as a JSON object may. Columns that the job does not read need not be of one type."""
    if isinstance(data, Mapping):
        names = list(data) if needs is None or not any(map(len, data.values())) else likely_columns(list(data), needs)
        return pa.table({name: _column(data[name]) for name in names})
    if not all(map(isinstance, data, itertools.repeat(Mapping))):
        raise TypeError("not all of its items are dicts")
    names = list(dict.fromkeys(itertools.chain.from_iterable(data)))
    if needs is not None and data:
        names = likely_columns(list(dict.fromkeys([*names, *(needs.schema.names if needs.schema else ())])), needs)
    return pa.table({name: _column(list(map(methodcaller("get", name), data))) for name in names})


def _column(values: Any) -> Any:
    if not isinstance(values, list | tuple):
        return values
    kinds = set(map(type, values)) - {type(None)}
    if kinds and all(issubclass(kind, date) for kind in kinds) and _mixes_times(values, kinds):
        # Arrow would give them all the kind of the first. As text, they meet the job's rules for such a mixture.
        return [value.isoformat() if value is not None and value == value else None for value in values]
    # Among other values, pandas writes NaN or NaT for null.
    return pa.array(values, from_pandas=not all(issubclass(kind, int | float) for kind in kinds))


def _mixes_times(values: Iterable[Any], kinds: set[type]) -> bool:
    if date in kinds:
        return len(kinds) > 1
    return len({value.tzinfo is None for value in values if value is not None and value == value}) > 1
