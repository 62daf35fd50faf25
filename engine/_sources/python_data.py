"""Converts lists of dicts and dicts of columns to Arrow tables."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from functools import partial
from numbers import Number
from operator import methodcaller
from typing import Any

import pyarrow as pa

from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import column_names, search_fields
from engine._arrow.types import is_number
from engine._sources.contract import BATCH_ROWS, Chunk, Needs
from engine._sources.schemas import awaited_columns, cast_column, likely_columns, widen
from engine._times.spelling import NULL_WORDS
from engine._times.text import NUMBER

_BAD_CELLS = "\0bad cells of "


def is_python_table(data: object) -> bool:
    if isinstance(data, Mapping):
        return all(hasattr(each, "__len__") and not isinstance(each, str | bytes | Mapping) for each in data.values())
    return isinstance(data, list | tuple) and (not data or _is_row(data[0]))


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and not (item and is_python_table(item))


def with_rows_gathered(items: Iterable[object]) -> Iterator[object]:
    """Gather single rows into lists of up to BATCH_ROWS, and pass other items through."""
    rest = iter(items)
    for item in rest:
        yield [item, *itertools.islice(rest, BATCH_ROWS - 1)] if _is_row(item) and item else item


def from_python(data: Any, needs: Needs | None) -> pa.Table:
    """Convert rows or columns. A row may lack a key, as a JSON object may, and only the needed columns are read.

    A column of numbers that has bad cells is followed, at the table's end, by a column of them: see `chunk_of`.
    """
    if isinstance(data, Mapping):
        names = list(data) if needs is None or not any(map(len, data.values())) else likely_columns(list(data), needs)
        return _table_of_columns({name: data[name] for name in names}, needs)
    if not all(map(isinstance, data, itertools.repeat(Mapping))):
        raise TypeError("not all of its items are dicts")
    names = list(dict.fromkeys(itertools.chain.from_iterable(data)))
    if needs is not None and data:
        names = list(dict.fromkeys([*names, *(needs.schema.names if needs.schema else ())]))
        if needs.is_growing:
            roots = set(map(str, names))

            def has(name: str) -> bool:
                return name in roots or name.partition(".")[0] in roots

            names += awaited_columns(needs.given(has), has, roots)
        names = likely_columns(names, needs)
    table = _table_of_columns({name: list(map(methodcaller("get", name), data)) for name in names}, needs)
    return table if needs is None or not data else _with_absent_fields(table, needs)


def _with_absent_fields(table: pa.Table, needs: Needs) -> pa.Table:
    """Add, as nulls, the nested fields that these rows lack and that earlier rows had or later ones may have."""
    has = partial(search_fields, table.schema)
    absent = [name for name in needs.required if "." in name and not has(name)]
    known = [name for name in absent if needs.schema is not None and search_fields(needs.schema, name)]
    if needs.is_growing and len(known) < len(absent):
        known += awaited_columns(needs.given(has), lambda name: name in known or has(name), column_names(table.schema))
    for name in known:
        root, *rest = name.split(".")
        if (index := table.schema.get_field_index(root)) < 0:
            continue
        nested: pa.DataType = pa.null()
        for part in reversed(rest):
            nested = pa.struct([(part, nested)])
        if (type := widen(table.field(index).type, nested)) is not None:
            table = table.set_column(index, root, cast_column(table[root].combine_chunks(), type))
    return table


def is_of_bad_cells(name: str) -> bool:
    """Tell whether `from_python` added the column of this name for the bad cells of another."""
    return name.startswith(_BAD_CELLS)


def chunk_of(batch: pa.RecordBatch, file: str | None = None) -> Chunk:
    """Make a chunk of a batch, with any columns of bad cells that `from_python` added as its `bad_cells`."""
    if not batch.num_columns or not is_of_bad_cells(batch.field(batch.num_columns - 1).name):
        return Chunk(batch, file)
    names = list(filter(is_of_bad_cells, batch.schema.names))
    bad_cells = [BadCells(name.removeprefix(_BAD_CELLS), batch[name], "which is not a number.") for name in names]
    return Chunk(batch.drop_columns(names), file, bad_cells=bad_cells)


def _table_of_columns(columns: Mapping[str, Any], needs: Needs | None) -> pa.Table:
    arrays, bad_cells = {}, {}
    for name, values in columns.items():
        arrays[name] = _column(values)
        if arrays[name] is not None and not (needs and _is_text_among_numbers(name, arrays[name], needs)):
            continue
        if needs is not None and name in needs.numbers | needs.ranked | needs.times:
            numbers, bad_cells[_BAD_CELLS + name] = zip(*map(_number_or_word, values), strict=True)
            arrays[name] = pa.array(numbers)
        else:
            arrays[name] = pa.array([None if value is None or value != value else str(value) for value in values])
    return pa.table(arrays | {name: pa.array(words, pa.string()) for name, words in bad_cells.items()})


def _is_text_among_numbers(name: str, array: Any, needs: Needs) -> bool:
    """Tell whether these rows have only text in a column that has held numbers so far."""
    if needs.schema is None or not isinstance(array, pa.StringArray) or name not in needs.schema.names:
        return False
    return is_number(needs.schema.field(name).type)


def _number_or_word(value: Any) -> tuple[Any, str | None]:
    """Return the number in a cell, or else the text of a cell that is bad."""
    if value is None or (isinstance(value, Number) and not isinstance(value, bool)):
        return value, None
    text = str(value).strip()
    if NUMBER.fullmatch(text) and "," not in text:
        return int(text) if text.lstrip("+-").isdigit() else float(text), None
    return None, None if text in NULL_WORDS else text


def _column(values: Any) -> Any:
    """Convert one column. Return None for one that mixes text with numbers, which no Arrow type holds."""
    if not isinstance(values, list | tuple):
        return values
    kinds = set(map(type, values)) - {type(None)}
    if kinds and all(issubclass(kind, date) for kind in kinds) and _mixes_times(values, kinds):
        # Arrow would coerce all values to the first one's kind. Text is parsed by the job's rules for mixed times.
        return [value.isoformat() if value is not None and value == value else None for value in values]
    try:
        # Among other values, pandas writes NaN or NaT for null.
        return pa.array(values, from_pandas=not all(issubclass(kind, int | float) for kind in kinds))
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        if str in kinds and all(issubclass(kind, str | Number) for kind in kinds):
            return None
        raise


def _mixes_times(values: Iterable[Any], kinds: set[type]) -> bool:
    """Whether the values mix dates with datetimes, or naive datetimes with aware ones."""
    if date in kinds:
        return len(kinds) > 1
    return len({value.tzinfo is None for value in values if value is not None and value == value}) > 1
