"""Reads any number of files, of any formats, as one source."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Protocol, TypeGuard

import pyarrow as pa

from engine._arrow.columns import column_names, column_type, find_column, missing_column, names_along, search_fields
from engine._arrow.types import Scalar, is_text
from engine._errors import InputError
from engine._sources.contract import Begun, Chunk, Needs, Piece, Source
from engine._sources.description import Files
from engine._sources.files.flat_columns import SharedInterners
from engine._sources.files.hive import hive_types
from engine._sources.files.ipc import IpcFile
from engine._sources.files.merging import MergedFile, table_columns
from engine._sources.files.parquet import ParquetFile, pieces_of
from engine._sources.files.projection import NamePath, Projections
from engine._sources.files.statistics import Span, bounds_of, constant_span, has_bounds
from engine._sources.files.table_files import with_tables_opened
from engine._sources.listing import list_files
from engine._sources.locations import Location, reading
from engine._sources.schemas import awaited_columns, conform, merge_schemas, widened_schema
from engine._spec.sieve import Sieve

if TYPE_CHECKING:
    from engine._sources.text.file import TextFile

_EXTENSIONS = {
    "parquet": ("parquet", "pq", "parq"),
    "arrow": ("arrow", "arrows", "ipc", "feather"),
    "text": ("csv", "tsv", "jsonl", "ndjson", "json"),
}
_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_SIDE_BY_SIDE_ROWS, _LEAST_BATCH_ROWS = 1 << 21, 1 << 14
_MOST_JOINED_FILES = 64
"""Opening a file takes time however few rows it has, and threads share the work by pieces."""


class OpenFile(Protocol):
    """A file whose schema has been read. Each format implements this protocol."""

    location: Location
    schema: pa.Schema
    """The columns that the job needs and this file has."""
    names: list[str]
    """All of the file's columns."""
    advice: str
    """A hint to add to the error about a missing column."""

    def pieces(self) -> Iterator[Piece]: ...


class _EmptyTable:
    advice = ""

    def __init__(self, location: Location) -> None:
        self.location, self.schema, self.names = location, pa.schema([]), list[str]()

    def pieces(self) -> Iterator[Piece]:
        return iter(())


class FileSource(Source):
    schema: pa.Schema

    def __init__(self, files: Files, needs: Needs, locations: Sequence[Location] | None = None) -> None:
        locations = with_tables_opened(list_files(files) if locations is None else locations, needs)
        if needs.side_by_side:
            shared = _SIDE_BY_SIDE_ROWS // max(len(locations), 1)
            needs = replace(needs, batch_rows=min(max(shared, _LEAST_BATCH_ROWS), needs.batch_rows))
        self._files = _open_files(locations, files, needs)
        self._positions = _positions_by_name(self._files)
        self.rereadable = all(location.filesystem is not None for location in locations)
        self.files = [location.mark for location in locations if location.filesystem is not None]
        self.size = sum(location.size for location in locations) if self.rereadable else None

        self.guesses_types = any(map(_is_text_file, self._files))
        given = dict(files.column_types)
        self.declared_text = frozenset(name for name, type in given.items() if is_text(type))
        needs = needs.given(lambda name: any(_has_column(file, name) for file in self._files))
        self._hive = hive_types(locations, needs)
        schemas = [(file.location.name, _with_types(self._schema_of(file, needs), given)) for file in self._files]
        self.schema = self._schema_of_all(schemas, needs.schema)
        self._add_columns_yet_to_appear(needs, is_growing=needs.is_growing or files.follow)
        self._check_columns(needs, given)
        if needs.sieve is not None:
            self._exclude_row_groups(needs.sieve)

    def _schema_of_all(self, schemas: Sequence[tuple[str, pa.Schema]], earlier: pa.Schema | None) -> pa.Schema:
        if earlier is None:
            return merge_schemas(schemas)
        for file, (name, schema) in zip(self._files, schemas, strict=True):
            in_path = pa.schema([field for field in schema if field.name in self._hive])
            earlier = widened_schema(earlier, in_path, name, to_text=True)
            own = pa.schema([field for field in schema if field.name not in self._hive])
            earlier = widened_schema(earlier, own, name, to_text=_is_text_file(file))
        return earlier

    def _add_columns_yet_to_appear(self, needs: Needs, *, is_growing: bool) -> None:
        is_json_pipe = not self.rereadable and any(each.may_gain_columns for each in filter(_is_text_file, self._files))
        if is_growing or is_json_pipe:
            names = [name for file in self._files for name in _names_of(file)]
            if awaited := awaited_columns(needs, partial(search_fields, self.schema), names):
                self.widen(pa.schema([*self.schema, *((name, pa.null()) for name in awaited)]))

    def widen(self, schema: pa.Schema) -> None:
        self.schema = widened_schema(schema, self.schema, "the files at hand", to_text=True)
        for file in filter(_is_text_file, self._files):
            file.widen(self.schema)

    def only(self, names: Iterable[str]) -> "FileSource":
        """Return a picklable source of the named files, which keeps the schema of all the files."""
        part = copy.copy(self)
        part._files = [self._files[self._positions[name]] for name in names if name in self._positions]
        part._positions, part.files = _positions_by_name(part._files), ()
        return part

    def is_indexed(self, name: str) -> bool:
        """Whether the file's pieces can be listed without reading its rows."""
        return name in self._positions and isinstance(self._files[self._positions[name]], ParquetFile)

    def _schema_of(self, file: OpenFile, needs: Needs) -> pa.Schema:
        own = file.schema if file.location.member is None else table_columns(file.location, needs)
        in_path = [name for name in file.location.hive_values() if name in self._hive and name not in own.names]
        return pa.schema([*own, *((name, self._hive[name]) for name in in_path)]) if in_path else own

    def _check_columns(self, needs: Needs, given: Mapping[str, pa.DataType]) -> None:
        names = dict.fromkeys(name for file in self._files for name in [*_names_of(file), *file.location.hive_values()])
        advice = next((file.advice for file in self._files if file.advice), "")
        where = self._files[0].location.name if len(self._files) == 1 else "The input"
        for name in needs.required:
            if search_fields(self.schema, name) is None:
                if not names:
                    raise InputError(
                        f"{where} shows no columns: no header or JSON object opens it. {advice or 'Check its format.'}"
                    )
                later = "" if self.rereadable else " If it is a JSON field that comes later, list it in column_types."
                raise needs.missing(name, names, where, f"{later} {advice}".strip())
        folded = {name.strip().casefold() for name in names}
        for name in given:
            if name.strip().casefold() not in folded and name not in needs.columns:
                raise InputError(f"column_types is wrong. {missing_column(name, names, where)}")
        for file in self._files:
            has_some = len(file.schema) or file.location.member is not None
            if needs.columns and not has_some and not all(name in self._hive for name in needs.required):
                raise InputError(
                    f"{file.location.name} has none of the columns that the job reads. "
                    "If it is no part of the log, move it, or choose the files with a glob."
                )

    def _exclude_row_groups(self, sieve: Sieve) -> None:
        """Mark the row groups that the filter rules out. Only Parquet can count a part's rows without reading it."""
        files = [file for file in self._files if isinstance(file, ParquetFile) and file.group_rows]
        if not files:
            return
        bounds = {}
        for name in sieve.columns:
            path = find_column(self.schema, name)
            type, names = column_type(self.schema, path), names_along(self.schema, path)
            spans = [span for file in files for span in self._spans(file, names, type)]
            if has_bounds(type) and (found := bounds_of(spans, type)):
                bounds[name] = found
        excluded = iter(sieve.excludes(bounds, sum(len(file.group_rows) for file in files)).tolist())
        for file in files:
            file.exclude(list(islice(excluded, len(file.group_rows))))

    def _spans(self, file: ParquetFile, names: NamePath, type: pa.DataType) -> list[Span]:
        constant = None if names[1:] or names[0] in file.schema.names else self._constants(file).get(names[0])
        if constant is None:
            return file.spans(names, type)
        with contextlib.suppress(pa.ArrowException):
            return [constant_span(constant.cast(type).as_py())] * len(file.group_rows)
        return [Span()] * len(file.group_rows)

    def _constants(self, file: OpenFile) -> dict[str, Scalar]:
        """Return the values of the columns that a file's path or its table's log provides."""
        values = file.location.hive_values() if self._hive else {}
        in_path = {
            name: pa.scalar(values[name], pa.string()).cast(type) for name, type in self._hive.items() if name in values
        }
        return in_path if file.location.member is None else {**in_path, **file.location.member.constants}

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        chosen = self._files
        if files is not None:
            chosen = [chosen[at] for at in sorted({self._positions[name] for name in files if name in self._positions})]
        for file in chosen:
            constants = self._constants(file)
            for piece in file.pieces():
                yield _Conformed(piece, self.schema, constants, _is_text_file(file))

    def joined_pieces(self) -> Iterator[Piece]:
        """Join small Parquet files, and let all Parquet files share one interner for each column of keys.

        A piece has at most as many files as have been read before it. So a job is planned on the same first rows as
        from `pieces`, its first results come as early, and a short log is still shared among threads.
        """
        interners: SharedInterners = {}
        unread = deque(file for file in self._files if not isinstance(file, ParquetFile) or file.rows)
        files_read = 0
        while unread:
            first, has_read = unread.popleft(), False
            constants, run = self._constants(first), []
            if isinstance(first, ParquetFile):
                run = self._take_run(first, unread, min(files_read, _MOST_JOINED_FILES))
            for piece in pieces_of(run, interners) if run else first.pieces():
                has_read |= not piece.excluded
                yield _Conformed(piece, self.schema, constants, _is_text_file(first))
            if has_read:
                files_read += len(run) or 1

    def _take_run(self, first: ParquetFile, unread: deque[OpenFile], most: int) -> list[ParquetFile]:
        """Return a file with those that can share its piece, which are removed from the start of `unread`."""
        run, constants = [first], self._constants(first)
        while unread and len(run) < most and isinstance(file := unread[0], ParquetFile):
            if not file.can_follow(run) or self._constants(file) != constants:
                break
            run.append(file)
            unread.popleft()
        return run


def _is_text_file(file: OpenFile) -> TypeGuard["TextFile"]:
    return not isinstance(file, ParquetFile | IpcFile | MergedFile | _EmptyTable)


def _has_column(file: OpenFile, name: str) -> bool:
    return bool(search_fields(file.schema, name)) or name in _names_of(file) or name in file.location.hive_values()


def _names_of(file: OpenFile) -> Iterable[str]:
    return file.names if file.location.member is None else column_names(file.location.member.schema)


def _positions_by_name(files: Sequence[OpenFile]) -> dict[str, int]:
    return {file.location.name: position for position, file in enumerate(files)}


def _open_files(locations: Sequence[Location], files: Files, needs: Needs) -> list[OpenFile]:
    opened: dict[str, OpenFile] = {}
    texts, projections = [], Projections(needs)
    for location in locations:
        match _detect_format(location, files.format):
            case "merge":
                opened[location.path] = MergedFile(location, needs)
            case "empty table":
                opened[location.path] = _EmptyTable(location)
            case "parquet":
                opened[location.path] = ParquetFile(location, projections)
            case "arrow":
                opened[location.path] = IpcFile(location, needs)
            case _:
                texts.append(location)
    if texts:
        from engine._sources.text.file import open_text_files  # Jobs on Parquet need not wait for these imports.

        opened |= {file.location.path: file for file in open_text_files(texts, files, needs)}
    if not opened and needs.schema is None:
        subject = f"{locations[0].name} is" if len(locations) == 1 else f"All {len(locations)} files are"
        raise InputError(f"{subject} empty, without even the names of columns. Check the step that wrote the log.")
    return [opened[location.path] for location in locations if location.path in opened]


def _detect_format(location: Location, format: str | None) -> str:
    if location.merge is not None:
        return "merge"
    if location.member is not None:
        return "parquet" if location.size or location.path != location.member.table else "empty table"
    extension = location.path.rpartition(".")[2].lower()
    named = format or next((kind for kind, extensions in _EXTENSIONS.items() if extension in extensions), None)
    if location.filesystem is None:
        if named in ("parquet", "arrow"):
            raise InputError(f"Only CSV and JSON Lines can be read from {location.name}. Give the file's path instead.")
        return "text"
    if named in ("parquet", "arrow") and not location.size:
        raise InputError(f"{location.name} is empty. Remove it, or write it again.")
    if named is None:
        with reading(location.name), location.open() as file:
            start = file.read(6)
        named = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), None)
    return named or "text"


def _with_types(schema: pa.Schema, given: Mapping[str, pa.DataType]) -> pa.Schema:
    return pa.schema([(field.name, given.get(field.name, field.type)) for field in schema]) if given else schema


class _Conformed(Piece):
    """A piece that is cast to the source's schema, or to wider types if it `may_widen`."""

    def __init__(self, piece: Piece, schema: pa.Schema, constants: Mapping[str, Scalar], may_widen: bool) -> None:
        self._piece, self._schema, self._constants, self._may_widen = piece, schema, constants, may_widen
        self.stand_for(piece)

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> Piece:
        if sifted and self.excluded and self.rows:
            rows = pa.record_batch([pa.nulls(self.rows)], ["row"]).select([])
            return Begun([Chunk(rows, self.file, unread=self._schema)], self)
        if not columns:
            return self
        schema = pa.schema([field for field in self._schema if field.name not in columns])
        return _Conformed(self._piece.without(columns), schema, self._constants, self._may_widen)

    def drop_head(self, rows: int) -> int:
        dropped = self._piece.drop_head(rows)
        self.rows = self.rows and self.rows - dropped
        return dropped

    def chunks(self) -> Iterator[Chunk]:
        conforming = None
        for chunk in self._piece.chunks():
            schema = chunk.batch.schema
            if conforming is None or not schema.equals(conforming):
                wanted, file = self._schema, str(self.file)
                if self._may_widen:
                    wanted = widened_schema(wanted, schema, file, to_text=True)
                try:
                    chunk = replace(chunk, batch=conform(chunk.batch, wanted, self._constants, file))
                except InputError:
                    # The error must name the file whose values do not fit, after the rows of the files before it.
                    for part in chunk.by_file():
                        yield replace(part, batch=conform(part.batch, wanted, self._constants, part.file or file))
                    raise
                conforming = schema if chunk.batch.schema.equals(schema) else None
            yield chunk
