"""Reads Apache Iceberg logs through `pyiceberg`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.conversions import from_bytes
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO, schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestContent, ManifestEntryStatus
from pyiceberg.schema import index_by_id
from pyiceberg.table import StaticTable
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadataUtil
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform

from engine._arrow.arrays import Int64s, python_values
from engine._arrow.types import Field, Scalar, inner_fields, is_text, with_inner_fields
from engine._errors import JobError
from engine._sources.tables.history import ColumnBounds, Commit, DataFile, TableLog
from engine._sources.tables.iceberg_folder import current_metadata, read_metadata
from engine._sources.tables.members import FIELD_ID, STORED_NAMES, Member, Storage, TableFolder
from engine._sources.tables.objects import IcebergObject

_NO_ROWS = np.empty(0, np.int64)


def open_folder(table: TableFolder, store: Storage, name: str, version: int | str | None) -> TableLog:
    text = read_metadata(table.metadata or current_metadata(table.path, store), store).decode()
    return IcebergLog(store, table.path, name, TableMetadataUtil.parse_raw(text), version)


def open_object(given: IcebergObject, version: int | str | None, *, latest: bool) -> TableLog:
    table = given.table
    if latest:
        if isinstance(table, StaticTable):
            raise JobError(
                f"A StaticTable never changes, so {given.name} cannot be followed. Load it from its catalog."
            )
        table = table.catalog.load_table(table.name())
    scheme, host, folder = PyArrowFileIO.parse_location(table.location().rstrip("/"), table.io.properties)
    if scheme == "file":
        filesystem: fs.FileSystem = fs.LocalFileSystem()
    elif hasattr(table.io, "get_fs"):  # A catalog that signs each request needs the table's own fsspec client.
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(table.io.get_fs(scheme)))  # type: ignore[abstract]
    else:
        io = table.io if isinstance(table.io, PyArrowFileIO) else PyArrowFileIO(table.io.properties)
        filesystem = io.fs_by_scheme(scheme, host)
    return IcebergLog(Storage(filesystem, table.location(), given.secrets), folder, given.name, table.metadata, version)


class _MovedFiles(FileIO):  # type: ignore[misc]
    """Resolves the absolute URIs in metadata through `store`, and within the folder if the table has moved."""

    def __init__(self, store: Storage, folder: str, written_at: str) -> None:
        super().__init__()
        self._store, self._folder, self._root = store, folder, _without_scheme(written_at.rstrip("/"))

    def path(self, uri: str) -> str:
        path = _without_scheme(uri)
        return self._folder + path[len(self._root) :] if path.startswith(f"{self._root}/") else path

    def new_input(self, location: str) -> PyArrowFile:
        return PyArrowFile(location, self.path(location), self._store.filesystem)

    def new_output(self, location: str) -> Any:
        raise NotImplementedError

    def delete(self, location: Any) -> None:
        raise NotImplementedError


def _without_scheme(uri: str) -> str:
    return urlsplit(uri).path if uri.startswith("hdfs:") else re.sub(r"^file:/*(?=/)|^[a-z0-9]+://", "", uri)


class _Record(NamedTuple):
    """A manifest's entry for a data file."""

    entry: Any
    position: int
    """The position among the snapshot's entries, which writers list newest first."""


class IcebergLog(TableLog):
    kind = "Iceberg"

    def __init__(self, store: Storage, folder: str, name: str, metadata: Any, version: int | str | None) -> None:
        super().__init__(store, folder, name)
        self._metadata, self._io = metadata, _MovedFiles(store, folder, metadata.location)
        table = StaticTable(("table",), metadata, "", self._io, NoopCatalog("none"))
        self._snapshots = {each.snapshot_id: each for each in metadata.snapshots}
        snapshot = table.current_snapshot()
        if version is not None:
            snapshot = table.snapshot_by_name(version) if isinstance(version, str) else self._snapshots.get(version)
            if snapshot is None:
                known = [*metadata.refs, *(str(each.snapshot_id) for each in metadata.snapshots[-5:])]
                raise ValueError(
                    f"a version is a snapshot's id, a branch or a tag, and it has {', '.join(known) or 'none'}"
                )
        self._snapshot = snapshot
        self._scan = table.scan(snapshot_id=None if version is None else snapshot.snapshot_id)
        self._columns = self._scan.projection()
        names = _stored_names(table.name_mapping() or ())
        schema = pa.schema([_mapped(field, names) for field in schema_to_pyarrow(self._columns)])
        self.empty = Member(folder, schema, defaults=_defaults(self._columns, list(schema)))
        # The library makes up an id for a table that has none.
        self.identity = str(metadata.table_uuid) if "table_uuid" in metadata.model_fields_set else ""
        self.version = None if snapshot is None else snapshot.snapshot_id
        self.sequence = 0 if snapshot is None else snapshot.timestamp_ms
        self._deletes: dict[str, dict[str, Int64s]] = {}

    def at(self, version: int | None) -> TableLog:
        metadata = self._metadata
        if version is None:
            metadata = metadata.model_copy(update={"current_snapshot_id": None})
        return IcebergLog(self.store, self.folder, self.name, metadata, version)

    def _key(self, uri: str) -> str:
        return self.key_of(self._io.path(uri))

    def _data_file(self, entry: Any, position: int) -> DataFile:
        file = entry.data_file
        partition = (file.spec_id, *(file.partition[at] for at in range(len(file.partition))))
        return DataFile(self._key(file.file_path), partition, _Record(entry, position))

    @cached_property
    def _live_files(self) -> dict[str, DataFile]:
        manifests = [] if self._snapshot is None else self._snapshot.manifests(self._io)
        entries = (entry for manifest in manifests for entry in manifest.fetch_manifest_entry(self._io))
        files = (self._data_file(entry, position) for position, entry in enumerate(entries) if _is_data(entry))
        return {file.key: file for file in files}

    def read_live_files(self) -> Mapping[str, tuple[DataFile, Member]]:
        if self._snapshot is None:
            return {}
        files = {}
        for task in self._scan.plan_files():
            key = self._key(task.file.file_path)
            gone = [rows for each in task.delete_files if (rows := self._deleted_rows(each).get(key)) is not None]
            file = self._live_files[key]
            files[key] = file, replace(self.member_of(file), deleted=np.unique(np.concatenate([_NO_ROWS, *gone])))
        return files

    def _deleted_rows(self, file: Any) -> dict[str, Int64s]:
        """Return the row positions that a delete file lists, by the key of their data file."""
        if file.file_path not in self._deletes:
            by_uri = _read_deletes(self.store.read(self._io.path(file.file_path)), file.file_format)
            self._deletes[file.file_path] = {self._key(uri): rows for uri, rows in by_uri.items()}
        return self._deletes[file.file_path]

    def commits(self) -> Iterator[Commit]:
        still_live = defaultdict(list)
        for file in self._live_files.values():
            still_live[file.record.entry.snapshot_id].append(file)
        snapshot = self._snapshot
        while snapshot is not None:
            parent = self._snapshots.get(snapshot.parent_snapshot_id)
            try:
                commit = self._read_commit(snapshot, still_live[snapshot.snapshot_id])
                if parent is not None and self._is_one_overwrite(parent, snapshot):
                    first = self._read_commit(parent, [])
                    commit = replace(first, version=commit.version, added=[*first.added, *commit.added])
                    parent = self._snapshots.get(parent.parent_snapshot_id)
            except FileNotFoundError:  # The snapshot has expired since this metadata was written.
                return
            yield commit
            snapshot = parent

    def _is_one_overwrite(self, first: Any, second: Any) -> bool:
        """Whether a delete and an append are one pyiceberg overwrite, with no metadata file between them."""
        if _operation(first) not in ("delete", "overwrite") or _operation(second) != "append":
            return False
        written = [each.timestamp_ms for each in self._metadata.metadata_log]
        is_on_record = bool(written) and min(written) <= first.timestamp_ms < second.timestamp_ms
        return is_on_record and not any(first.timestamp_ms <= time < second.timestamp_ms for time in written)

    def _read_commit(self, snapshot: Any, still_live: Sequence[DataFile]) -> Commit:
        operation = _operation(snapshot)
        name = f"Snapshot {snapshot.snapshot_id} ({operation})"
        commit = Commit(snapshot.snapshot_id, snapshot.parent_snapshot_id, name, is_compaction=operation == "replace")
        # Most snapshots are appends whose files are all still there, and their manifests need no second reading.
        if operation == "append" and snapshot.summary.get("added-data-files") == str(len(still_live)):
            return replace(commit, added=still_live)
        manifests = snapshot.manifests(self._io)
        has_deletes = any(each.content == ManifestContent.DELETES for each in manifests)
        own = (each for each in manifests if each.added_snapshot_id == snapshot.snapshot_id)
        added, removed, deletes = [], [], []
        for entry in (entry for each in own for entry in each.fetch_manifest_entry(self._io, discard_deleted=False)):
            if entry.status == ManifestEntryStatus.ADDED and entry.snapshot_id == snapshot.snapshot_id:
                if _is_data(entry):
                    added.append(self._data_file(entry, 0))
                else:
                    deletes.append(entry.data_file)
            elif entry.status == ManifestEntryStatus.DELETED and _is_data(entry) and operation != "append":
                removed.append(replace(self._data_file(entry, 2**62), may_have_deletes=has_deletes))
        if not commit.is_compaction:
            commit = replace(commit, deletes_from=partial(self._targets_of, deletes))
        return replace(commit, added=added, removed=removed)

    def _targets_of(self, deletes: Sequence[Any]) -> set[str] | None:
        """Return the keys of the files that these delete files affect, or None if one deletes by equality."""
        if any(each.content == DataFileContent.EQUALITY_DELETES for each in deletes):
            return None
        return {key for each in deletes for key in self._deleted_rows(each)}

    def member_of(self, file: DataFile) -> Member:
        data = file.record.entry.data_file
        if data.file_format != FileFormat.PARQUET:
            raise ValueError(f"it has files of {data.file_format.name}, and only Parquet can be read")
        schema, constants = self.empty.schema, {}
        partitions = enumerate(self._specs[data.spec_id].fields)
        values = {each.source_id: at for at, each in partitions if isinstance(each.transform, IdentityTransform)}
        for column, field in zip(self._columns.fields, schema, strict=True):
            if column.field_id in values:
                constants[field.name] = pa.scalar(data.partition[values[column.field_id]], field.type)
            elif (default := self.empty.defaults.get(str(column.field_id).encode())) is not None:
                constants[field.name] = default
        return replace(self.empty, constants=constants)

    @cached_property
    def _specs(self) -> Any:
        return self._metadata.specs()

    def age_of(self, file: DataFile) -> tuple[int, int]:
        entry, position = file.record
        return entry.file_sequence_number or entry.sequence_number or 0, -position

    def statistics_of(self, file: DataFile) -> tuple[int | None, dict[str, ColumnBounds]]:
        data, bounds = file.record.entry.data_file, {}
        lows, highs, nulls = (
            dict(each or {}) for each in (data.lower_bounds, data.upper_bounds, data.null_value_counts)
        )
        for column, field in zip(self._columns.fields, self.empty.schema, strict=True):
            number, type = column.field_id, field.type
            is_ordered = pa.types.is_integer(type) or pa.types.is_temporal(type) or pa.types.is_floating(type)
            if number in lows and number in highs and (is_ordered or is_text(type)):
                low, high = (from_bytes(column.field_type, each[number]) for each in (lows, highs))
                bounds[field.name] = ColumnBounds(low, high, nulls.get(number) != 0)
        return data.record_count, bounds


def _operation(snapshot: Any) -> str:
    """Return a snapshot's operation, which Iceberg's first format version may leave out."""
    return "unknown" if snapshot.summary is None else str(snapshot.summary.operation.value)


def _is_data(entry: Any) -> bool:
    return bool(entry.data_file.content == DataFileContent.DATA)


def _stored_names(mapping: Any) -> dict[bytes, list[str]]:
    """Return the name mapping by field id. It resolves the columns of imported files, which have no ids."""
    names: dict[bytes, list[str]] = {}
    for each in mapping:
        names |= {str(each.field_id).encode(): each.names, **_stored_names(each.fields)}
    return names


def _mapped(field: Field, names: dict[bytes, list[str]]) -> Field:
    """Add the field id and the names from the name mapping to a field's metadata, at every depth."""
    number = (field.metadata or {}).get(FIELD_ID, b"")
    metadata = {FIELD_ID: number, STORED_NAMES: json.dumps(names.get(number, [field.name])).encode()}
    type = with_inner_fields(field.type, [_mapped(inner, names) for inner in inner_fields(field.type)])
    return field.with_type(type).with_metadata(metadata)  # type: ignore[arg-type]


def _defaults(columns: Any, fields: Sequence[Field]) -> dict[bytes, Scalar]:
    """Return the `initial-default` of each field that has one, at any depth, by field id."""
    declared = {str(number).encode(): each.initial_default for number, each in index_by_id(columns).items()}
    defaults: dict[bytes, Scalar] = {}

    def visit(field: Field) -> Scalar:
        inner = {each.name: visit(each) for each in inner_fields(field.type)}
        number = (field.metadata or {})[FIELD_ID]
        if (value := declared.get(number)) is None:
            return pa.scalar(None, pa.null())
        # A struct's default is spelled {}, and stands for the defaults of its fields.
        if pa.types.is_struct(field.type):
            value = {name: each.as_py() for name, each in inner.items()}
        defaults[number] = pa.scalar(value, field.type)
        return defaults[number]

    for field in fields:
        visit(field)
    return defaults


def _read_deletes(data: bytes, format: Any) -> dict[str, Int64s]:
    """Parse a file of position deletes or deletion vectors into row positions by the data file's URI."""
    if format == FileFormat.PUFFIN:
        vectors = deletion_vectors_from_puffin_file(PuffinFile(data))
        return {each.referenced_data_file: each.to_vector().to_numpy() for each in vectors}
    rows = pq.read_table(pa.BufferReader(data), columns=["file_path", "pos"], use_threads=False)
    uris = python_values(pc.unique(rows["file_path"]))
    return {uri: rows["pos"].filter(pc.equal(rows["file_path"], uri)).to_numpy() for uri in uris}
