"""Reads the tables of `lookup`, and gives each row its columns of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import bitmap_of, buffer_of, nulls_of, python_texts
from engine._arrow.columns import column_names, find_column, read_column, search_fields
from engine._arrow.rows import null_unless, plain, take
from engine._arrow.types import Array, is_number, is_text, logical_type
from engine._errors import InputError, JobError, StateError
from engine._kernels.stages.lookup import KeyIndex
from engine._plan.key_values import without_leading_zeros
from engine._plan.keys import IncomparableError, KeyMatch
from engine._plan.needs import needs_of_tables
from engine._plan.values import Values
from engine._sources.contract import Needs
from engine._sources.opening import open_source
from engine._sources.relations import is_relation
from engine._spec.lookups import Lookup
from engine._spec.options import Options, stages_after


def with_tables_read(job: Options) -> Options:
    """Return the job with the tables of its lookups, in every stage, read into memory."""
    later = stages_after(job)
    if any(not isinstance(each.source, pa.RecordBatch) for stage in later for each in stage.lookup.values()):
        job = job.replace(then=stages_with_tables_read(later))
    if all(isinstance(each.source, pa.RecordBatch) for each in job.lookup.values()):
        return job
    needs = needs_of_tables(job)
    return job.replace(
        lookup={name: Lookup(_read(name, each.source, needs[name]), each.on) for name, each in job.lookup.items()}
    )


def stages_with_tables_read(stages: Sequence[Any]) -> list[Any]:
    """Return these stages of `then` with their tables read. How a table is read depends on the later stages too."""
    first = with_tables_read(stages[0].replace(then=stages[1:]))
    return [first.replace(then=None), *stages_after(first)]


def _read(name: str, given: object, needs: Needs) -> pa.RecordBatch:
    try:
        source = open_source(given, needs)
        if not (source.rereadable or is_relation(given)):  # A relation runs again each time it is opened.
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
    """Refuse a looked-up column whose type has changed, because saved sums count in the units of their columns."""
    if name := next((name for name in then if now.get(name, then[name]) != then[name]), None):
        raise StateError(
            f"The looked-up column {name!r} had the type {then[name]} when this run began, and now has {now[name]}. "
            "Give its table the earlier type again: for a text file, with Files(..., column_types=...)."
        )


class LookupTable:
    """One lookup's table, with an index for each type of key that it meets. Threads may share it."""

    def __init__(self, name: str, lookup: Lookup, guesses_types: bool) -> None:
        """With `guesses_types`, the log's key 7 may come as an integer or as text, and both must find the same row."""
        self._guesses_types = guesses_types
        assert isinstance(lookup.source, pa.RecordBatch)
        self.name, self._rows, self._on = name, lookup.source, lookup.on or name
        if search_fields(self._rows.schema, self._on) is None:
            raise Needs(()).missing(self._on, column_names(self._rows.schema), f"The table of the lookup {name!r}")
        self._columns: dict[str, Array] = {}
        self._indices: dict[pa.DataType, _Index] = {}
        self._index_for(self._column(self._on).type)

    @property
    def types(self) -> dict[str, str]:
        """The types of the columns that the table gives, as snapshots store them."""
        types = {name: logical_type(column.type) for name, column in self._columns.items()}
        return {name: "text" if is_text(type) else str(type) for name, type in types.items()}

    @property
    def names(self) -> list[str]:
        """The names under which a job can read the table's columns, except for its key."""
        return [f"{self.name}.{name}" for name in self._rows.schema.names if name != self._on]

    def has(self, name: str) -> bool:
        return search_fields(self._rows.schema, name.removeprefix(f"{self.name}.")) is not None

    def _column(self, name: str) -> Array:
        return plain(read_column(self._rows, find_column(self._rows.schema, name)))

    def offer(self, names: Iterable[str], needs: Needs) -> None:
        """Choose the columns to give. Text is dictionary-encoded, so that no row copies any."""
        for name in names:
            if not self.has(name):
                known = (f"{self.name}.{each}" for each in column_names(self._rows.schema))
                raise needs.missing(name, known, f"The table of the lookup {self.name!r}")
            column = self._column(name.removeprefix(f"{self.name}."))
            self._columns[name] = column.dictionary_encode() if is_text(column.type) and len(column) else column

    def columns_for(self, keys: Array) -> dict[str, Array]:
        try:
            rows, some_missed = self._index_for(logical_type(keys.type)).find(keys)
        except pa.ArrowInvalid as error:
            raise self._cannot_match(keys.type, error) from None
        picks = pa.Array.from_buffers(
            pa.int32(), len(rows), [bitmap_of(rows >= 0) if some_missed else None, buffer_of(rows)]
        )
        return {name: take(column, picks, checked=False) for name, column in self._columns.items()}

    def _index_for(self, type: pa.DataType) -> "_Index":
        """Return the index for log keys of this type, building it on first use."""
        if type in self._indices:
            return self._indices[type]
        if not Values(type).supported:
            raise InputError(f"The lookup {self.name!r} has a key of the type {type}. Use numbers, strings or times.")
        given = keys = self._column(self._on)
        if pa.types.is_null(type) or keys.null_count == len(keys):
            keys = plain(nulls_of(len(keys), type))
        elif is_text(keys.type) and is_number(type) and not self._guesses_types:
            keys = without_leading_zeros(keys)  # A log with types of its own has no other way to write 007.
        try:
            index = _Index(KeyMatch(type, keys.type, guessed=self._guesses_types, in_first=True), keys)
        except (IncomparableError, pa.ArrowException) as error:
            raise self._cannot_match(type, error) from None
        if index.is_empty and is_text(keys.type) and keys.null_count < len(keys) and not _has_numbers(keys):
            raise self._cannot_match(type)
        if (row := index.repeated) >= 0:
            raise InputError(
                f"The table of the lookup {self.name!r} has the key {given[row].as_py()!r:.80} twice in its column "
                f"{self._on!r}, the second time in row {row} (counting from 0). Keep one."
            )
        self._indices[type] = index
        return index

    def _cannot_match(self, type: pa.DataType, cause: object = "") -> InputError:
        return InputError(
            f"The lookup {self.name!r} cannot match the log's {logical_type(type)} with the "
            f"{self._column(self._on).type} in its table's column {self._on!r}{f': {cause}' if str(cause) else ''}. "
            "Convert the log's column in columns, with int(), str() or time()."
        )


def _has_numbers(texts: Array) -> bool:
    """Return whether any key is a number. One that the log's type cannot hold matches nothing, but is no mistake."""
    return bool(pc.call_function("match_substring_regex", [texts], pc.MatchSubstringOptions("^-?[0-9.]+$")).true_count)


class _Index:
    """Finds the table's row for each key of one type. If the table has both `7` and `7.0`, each finds its own row."""

    def __init__(self, match: KeyMatch, keys: Array) -> None:
        self._match, exact = match, match.comparable(keys, exact=True)
        self._exact, self._by_value = KeyIndex(exact), None
        self.repeated, self.is_empty = self._exact.repeated, exact.null_count == len(exact)
        if match.strips_fractions:
            self._by_value = self._exact
            if (stripped := match.comparable(keys)) is not keys:
                firsts = pc.index_in(stripped, stripped).fill_null(-1).to_numpy()
                self._by_value = KeyIndex(null_unless(stripped, pa.array(firsts == np.arange(len(keys)))))

    def find(self, keys: Array) -> tuple[NDArray[np.int32], bool]:
        """Return each key's row, or a negative number where there is none, and whether any may be negative."""
        rows, some_missed = self._exact.find(self._match.comparable(keys, exact=True))
        if some_missed and self._by_value is not None:
            stripped = self._match.comparable(keys)
            if stripped is not keys or self._by_value is not self._exact:
                rows = np.where(rows >= 0, rows, self._by_value.find(stripped)[0])
        return rows, some_missed
