"""Reads the tables of `lookup`, and gives each row its columns of them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import bitmap_of, buffer_of, is_true, nulls_of, python_texts
from engine._arrow.columns import column_names, find_column, read_column, search_fields
from engine._arrow.rows import null_unless, plain, take, with_large_offsets
from engine._arrow.types import Array, is_bytes, is_number, is_text, logical_type
from engine._errors import InputError, JobError, StateError
from engine._kernels.stages.lookup import KeyIndex
from engine._plan.needs import needs_of_tables
from engine._plan.values import Values
from engine._sources.contract import Needs
from engine._sources.opening import open_source
from engine._spec.lookups import Lookup
from engine._spec.operators import as_float
from engine._spec.options import Options

_WHOLE = r"^-?0*[0-9]{1,20}(\.0+)?$"
_AS_INTEGERS_ARE = "^(0|-?[1-9][0-9]{0,19})$"


def with_tables_read(job: Options) -> Options:
    """The same job, with each lookup's table in memory as it is now."""
    if all(isinstance(each.source, pa.RecordBatch) for each in job.lookup.values()):
        return job
    needs = needs_of_tables(job)
    return job.replace(
        lookup={name: Lookup(_read(name, each.source, needs[name]), each.on) for name, each in job.lookup.items()}
    )


def _read(name: str, given: object, needs: Needs) -> pa.RecordBatch:
    try:
        source = open_source(given, needs)
        if not source.rereadable:
            raise JobError(f"The table of the lookup {name!r} can be read only once. Save it to a file, or collect it.")
        if source.schema is not None and not all(search_fields(source.schema, each) for each in needs.columns):
            source = open_source(given, replace(needs, everything=True))  # A message may have to list its columns.
        if source.schema is None:
            raise InputError("It has no columns.")
        chunks = [chunk for piece in source.pieces() for chunk in piece.chunks()]
        for chunk in chunks:
            bad = (each.reason(text) for each in chunk.bad_cells for text in python_texts(each.texts.drop_null()))
            if reason := next(iter(chunk.broken.values()), None) or next(bad, None):
                raise InputError(reason)
    except InputError as error:
        cure = (
            ""
            if f"no column {needs.columns[0]!r}" not in str(error)
            else " To name its key, use Lookup(source, on=...)."
        )
        raise InputError(f"In the table of the lookup {name!r}: {error}{cure}") from None
    columns = (
        pa.concat_arrays([plain(chunk.batch.column(position)) for chunk in chunks] or [plain(nulls_of(0, field.type))])
        for position, field in enumerate(source.schema)
    )
    return pa.record_batch(list(columns), names=source.schema.names)


def check_same_types(then: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Saved sums count in the units of their columns."""
    for name in (name for name in then if now.get(name, then[name]) != then[name]):
        raise StateError(
            f"The looked-up column {name!r} had the type {then[name]} when this run began, and now has {now[name]}. "
            "Give its table the earlier type again: for a text file, with Files(..., column_types=...)."
        )


class LookupTable:
    """Threads may share it."""

    def __init__(self, name: str, lookup: Lookup, guesses_types: bool) -> None:
        """If the log `guesses_types`, its 7 may come as an integer or as text, and must match the same key."""
        self._guesses_types = guesses_types
        assert isinstance(lookup.source, pa.RecordBatch)
        self.name, self._rows, self._on = name, lookup.source, lookup.on or name
        if search_fields(self._rows.schema, self._on) is None:
            raise Needs(()).missing(self._on, column_names(self._rows.schema), f"The table of the lookup {name!r}")
        self._columns: dict[str, Array] = {}
        self._indices: dict[pa.DataType, tuple[Values, KeyIndex]] = {}
        self._column_type = self._column(self._on).type
        self._index_for(self._column_type)

    @property
    def types(self) -> dict[str, str]:
        """Of the columns that it gives."""
        types = {name: logical_type(column.type) for name, column in self._columns.items()}
        return {name: "text" if is_text(type) else str(type) for name, type in types.items()}

    def has(self, name: str) -> bool:
        return search_fields(self._rows.schema, name.removeprefix(f"{self.name}.")) is not None

    def _column(self, name: str) -> Array:
        return plain(read_column(self._rows, find_column(self._rows.schema, name)))

    def offer(self, names: Iterable[str], needs: Needs) -> None:
        """Choose the columns to give. Text is numbered, so that no row copies any."""
        for name in names:
            if not self.has(name):
                known = (f"{self.name}.{each}" for each in column_names(self._rows.schema))
                raise needs.missing(name, known, f"The table of the lookup {self.name!r}")
            column = self._column(name.removeprefix(f"{self.name}."))
            self._columns[name] = column.dictionary_encode() if is_text(column.type) and len(column) else column

    def columns_for(self, keys: Array) -> dict[str, Array]:
        values, index = self._index_for(logical_type(keys.type))
        rows, some_missed = index.find(keys if values.reads_in_place(keys.type) else values.adapt(keys))
        bitmap = bitmap_of(rows >= 0) if some_missed else None
        rows = rows >> 1 if self._has_twins(values.stored) else rows
        picks = pa.Array.from_buffers(pa.int32(), len(rows), [bitmap, buffer_of(rows)])
        return {name: take(column, picks, checked=False) for name, column in self._columns.items()}

    def _index_for(self, type: pa.DataType) -> tuple[Values, KeyIndex]:
        if type not in self._indices:
            keys, values = self._column(self._on), Values(type)
            if not values.supported:
                raise InputError(
                    f"The lookup {self.name!r} has a key of the type {type}. Use numbers, strings or times."
                )
            keys = _with_twins(keys) if (twins := self._has_twins(values.stored)) else keys
            index = KeyIndex(self._keys_as(keys, values))
            if index.repeated >= 0:
                raise InputError(
                    f"The table of the lookup {self.name!r} has the key {keys[index.repeated].as_py()!r:.80} twice in "
                    f"its column {self._on!r}, the second time in row {index.repeated >> twins} (counting from 0). "
                    "Keep one."
                )
            self._indices[type] = values, index
        return self._indices[type]

    def _has_twins(self, type: pa.DataType) -> bool:
        """pandas writes 7.0 for 7 in a column that has a null."""
        kinds = type, self._column_type
        return (
            self._guesses_types
            and all(is_text(each) or pa.types.is_integer(each) for each in kinds)
            and any(map(is_text, kinds))
        )

    def _keys_as(self, keys: Any, values: Values) -> Array:
        """A key that the log's type cannot hold is null, and so matches nothing."""
        own, type = keys.type, values.stored
        if pa.types.is_null(values.type) or keys.null_count == len(keys):
            return nulls_of(len(keys), pa.int64())
        if own == values.type or any(kind(own) and kind(type) for kind in (is_text, is_bytes)):
            return values.adapt(keys)
        try:
            if is_text(own) and pa.types.is_integer(type) and pc.match_substring_regex(keys, _WHOLE).true_count:
                digits = pc.match_substring_regex(keys, _AS_INTEGERS_ARE if self._guesses_types else _WHOLE)
                keys = pc.if_else(digits, keys, None).cast(pa.decimal128(20, 0))
            if is_number(keys.type) and is_number(type):
                cast = _cut_to(keys, type)
                same = is_true(pc.call_function("equal", [_cut_to(cast, keys.type), keys]))
                signs = [
                    is_true(pc.call_function("less", [each, pa.scalar(0)])) for each in (as_float(cast), as_float(keys))
                ]
                return null_unless(cast, pa.array(same & (signs[0] == signs[1])))
            are_alike = pa.types.is_temporal(own) and pa.types.is_temporal(type)
            if are_alike and _is_zoned(own) == _is_zoned(type):
                cast = _cut_to(keys, type)
                return null_unless(cast, pc.call_function("equal", [_cut_to(cast, own), keys]))
            if is_text(own):
                return keys.cast(type)  # type: ignore[no-any-return]
            if is_text(type) and (pa.types.is_integer(own) or pa.types.is_date(own)):
                return with_large_offsets(keys.cast(pa.string()))
        except pa.ArrowException:
            pass
        raise InputError(
            f"The lookup {self.name!r} cannot match the log's {values.type} with the {own} in its table's column "
            f"{self._on!r}. Convert the log's column in columns, with int(), str() or time()."
        )


def _cut_to(values: Any, type: Any) -> Any:
    """Arrow casts integers only to decimals that could hold any integer."""
    if pa.types.is_decimal(type) and pa.types.is_integer(values.type):
        values = values.cast(pa.decimal128(20, 0))
    return values.cast(type, safe=False)


def _with_twins(keys: Any) -> Array:
    """As text, each followed by its other spelling, 7.0 for 7 or 7 for 7.0, unless the table has that too."""
    texts: Any = keys.cast(pa.large_string())
    twins: Any = pc.replace_substring_regex(texts, r"^(-?[0-9]+)$", r"\1.0")
    twins = pc.if_else(pc.equal(twins, texts), pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0$", r"\1"), twins)
    both = pa.concat_arrays([texts, null_unless(twins, pc.invert(pc.is_in(twins, texts)))])
    return both.take(np.arange(len(both)).reshape(2, -1).T.ravel())


def _is_zoned(type: pa.DataType) -> bool:
    return getattr(type, "tz", None) is not None
