"""Keeps all the files of an output table to one schema, so that any reader takes the folder as one table.

The table has every column that any of its files was written with, in the order of the latest file. A column's type is
the widest that it has had; where two types have no common one, it is the later. Values that this type cannot hold
exactly are kept in an extra column of their own type, such as `total_int64`. No value is ever lost.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from engine._arrow.types import inner_fields, narrowed, with_inner_fields
from engine._sources.schemas import widen
from engine._write.parts import PartFile
from engine._write.tables import staged_path, stored_schema

_TypedColumn = tuple[str, pa.DataType]


@dataclass
class _Columns:
    """The schema chosen for an output table, with the conversions that bring each file to it."""

    schema: pa.Schema
    originals: set[pa.Schema]
    """The files' original schemas, from which `schema` was derived."""
    widened: dict[str, set[pa.DataType]] = field(default_factory=dict)
    """For each column whose type differs between files, the types that its chosen type can hold."""
    extras: dict[_TypedColumn, str] = field(default_factory=dict)
    """Maps a column's name and original type to the extra column that holds such values."""

    def overflows(self, part: PartFile) -> list[_TypedColumn]:
        """Return the file's original columns that need an extra column."""

        def fits(name: str, own: pa.DataType) -> bool:
            if own in self.widened[name]:
                return part.converts_exactly(name, self.schema.field(name).type)
            return not part.has_values(name)

        changed = ((each.name, each.type) for each in part.original if each.name in self.widened)
        return [column for column in changed if part.rows and not fits(*column)]

    def has_room_for(self, name: str, type: pa.DataType) -> bool:
        """Whether the schema already has an extra column for values of this type, and so need not change."""
        return type in self.widened[name] and (name, type) in self.extras

    def add_extra(self, name: str, type: pa.DataType) -> None:
        if (name, type) not in self.extras:
            extra = f"{name}_{re.split(r'[^a-z0-9_]', str(type))[0]}"
            while extra.casefold() in map(str.casefold, self.schema.names):
                extra += "_"
            self.extras[name, type] = extra
            self.schema = self.schema.append(pa.field(extra, _nullable(type)))


class TableUnifier:
    """Keeps one table's files to one schema during a call. While schemas agree, it reads only new files' footers."""

    def __init__(self, staging: Path) -> None:
        self._staging = staging
        self._columns: _Columns | None = None

    def unify(
        self, staged: list[Path], declared: pa.Schema | None, published: Callable[[], list[Path]], *, is_uniform: bool
    ) -> dict[Path, Path]:
        """Stage a converted copy of each file that lacks the table's schema, and return the copies by original path.

        `declared` is the schema that the job now gives the table, even if it has written no such row. `published`
        lists the committed files in order, and `is_uniform` says that those have one schema.
        """
        new = [PartFile.read(path) for path in staged]
        if declared is not None:
            new.append(PartFile.without_rows(stored_schema(declared)))
        if is_uniform and not new:
            return {}
        if is_uniform and self._columns is None:
            schema = next(_read_existing(published()[::-1]), new[0]).stored
            self._columns = _Columns(schema, {schema})
        columns = self._columns
        if columns is not None and all(part.original in columns.originals for part in new):
            overflows = {part: columns.overflows(part) for part in new}
            if all(columns.has_room_for(*column) for each in overflows.values() for column in each):
                return self._stage_copies(columns, overflows)
        return self._unify_all([*_read_existing(published()), *new])

    def _unify_all(self, parts: list[PartFile]) -> dict[Path, Path]:
        """Choose the schema anew from all the table's files, and return the converted copies."""
        if not parts:
            return {}
        try:
            columns = _choose_columns(parts)
            overflows = {part: columns.overflows(part) for part in parts}
        except FileNotFoundError:
            # The reader of a followed run's output may remove old files at any time.
            left = [part for part in parts if part.path is None or part.path.exists()]
            if len(left) == len(parts):
                raise
            return self._unify_all(left)
        for each in overflows.values():
            for column in each:
                columns.add_extra(*column)
        self._columns = columns
        return self._stage_copies(columns, overflows)

    def _stage_copies(self, columns: _Columns, overflows: dict[PartFile, list[_TypedColumn]]) -> dict[Path, Path]:
        copies = {}
        for part, own in overflows.items():
            moved = {name: columns.extras[name, type] for name, type in own}
            if part.path is None or (part.stored == columns.schema and part.moved == moved):
                continue
            try:
                part.rewrite(copy := staged_path(self._staging), columns.schema, moved)
            except FileNotFoundError:
                if part.path.exists():
                    raise
            else:
                copies[part.path] = copy
        return copies


def _read_existing(paths: Sequence[Path]) -> Iterator[PartFile]:
    for path in paths:
        with suppress(FileNotFoundError):
            yield PartFile.read(path)


def _choose_columns(parts: Sequence[PartFile]) -> _Columns:
    latest = parts[-1]
    by_schema = defaultdict[pa.Schema, list[PartFile]](list)
    for part in reversed(parts):
        if part.rows or part is latest:
            by_schema[part.original].append(part)
    fields, widened = [], {}
    for name in dict.fromkeys(name for schema in by_schema for name in schema.names):
        having = [schema for schema in by_schema if name in schema.names]
        first = having[0].field(name)
        if len(having) == len(by_schema) and all(schema.field(name) == first for schema in having):
            fields.append(first)
            continue
        by_type = defaultdict[pa.DataType, list[PartFile]](list)
        for schema in having:
            by_type[schema.field(name).type] += by_schema[schema]
        type, widened[name] = _choose_type(name, by_type)
        fields.append(pa.field(name, _nullable(type)))
    return _Columns(stored_schema(pa.schema(fields)), set(by_schema), widened)


def _choose_type(name: str, by_type: dict[pa.DataType, list[PartFile]]) -> tuple[pa.DataType, set[pa.DataType]]:
    """Return a column's type and the types that it widens, given its files by their type, the latest first.

    A type under which the column has only ever been null was a guess. Such a type counts only if it is the latest, and
    then only if it widens the others.
    """
    latest = next(iter(by_type))
    if len(by_type) == 1:
        return latest, {latest}
    with_values = [own for own, parts in by_type.items() if any(part.has_values(name) for part in parts)]
    type: pa.DataType = pa.null()
    widened = set()
    for own in with_values:
        if (wider := widen(type, own, to_text=True)) is not None:
            type = wider
            widened.add(own)
    if (wider := widen(latest, type, to_text=True)) is not None:
        type = wider
        widened.add(latest)
    # Polars and DuckDB cannot read decimals of over 38 digits, so those are only for values that need them.
    narrow = narrowed(pa.schema([(name, type)])).field(0).type
    if narrow != type and all(part.converts_exactly(name, narrow) for own in widened for part in by_type[own]):
        type = narrow
    return type, widened


def _nullable(type: pa.DataType) -> pa.DataType:
    """Make a type nullable at every depth. Parquet cannot hold a null fixed-size list or a null required field."""
    if pa.types.is_fixed_size_list(type):
        type = pa.list_(type.field(0))
    if pa.types.is_map(type) or not (inner := inner_fields(type)):
        return type
    return with_inner_fields(type, [each.with_type(_nullable(each.type)).with_nullable(True) for each in inner])
