"""Reads Delta Lake logs. `deltalake` gives the state of a version, and commits are parsed from their JSON files."""

import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from pyarrow import fs

from engine._arrow.arrays import Int64s, is_true, python_values
from engine._arrow.types import Field, Scalar, inner_fields, is_text, with_inner_fields
from engine._sources.tables.delta_storage import address_of, storage_of
from engine._sources.tables.history import ColumnBounds, Commit, DataFile, TableLog
from engine._sources.tables.members import FIELD_ID, STORED_NAMES, Member, Storage, TableFolder
from engine._sources.tables.objects import DeltaObject

_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
"""The protocol forbids reading a table that asks for a feature which the reader does not know."""
_ACTION = re.compile(rb'"(add|remove|commitInfo)"')


def open_folder(table: TableFolder, store: Storage, name: str, version: int | str | None) -> TableLog:
    return DeltaLog(store, table.path, name, address_of(table.path, store), version)


def open_object(table: DeltaObject, version: int | str | None, *, latest: bool) -> TableLog:
    if version is None and not latest:
        version = table.version
    store, folder = storage_of(table)
    address = None if isinstance(store.filesystem, fs.LocalFileSystem) else (table.uri, dict(table.options))
    return DeltaLog(store, folder, table.name, address, version)


class DeltaLog(TableLog):
    kind = "Delta"
    version: int

    def __init__(
        self,
        store: Storage,
        folder: str,
        name: str,
        address: tuple[str, dict[str, str]] | None,
        version: int | str | None,
    ) -> None:
        """`address` holds the URI and the storage options for `deltalake`, and is None for a local table."""
        super().__init__(store, folder, name)
        if isinstance(version, str):
            raise ValueError("the versions of a Delta table are numbers")
        self._address = address
        uri, options = address or (self._local_uri(), {})
        self._table = table = DeltaTable(uri, version=version, storage_options=options)
        self._features = set(table.protocol().reader_features or ())
        if unknown := self._features - _KNOWN_FEATURES:
            raise ValueError(f"it uses the feature {min(unknown)}, which Floodmark does not know")
        metadata = table.metadata()
        mapping = metadata.configuration.get("delta.columnMapping.mode", "none")
        schema = pa.schema([_mapped(field, mapping) for field in pa.schema(table.schema().to_arrow())])
        self.identity, self.empty = str(metadata.id), Member(folder or name, schema)
        self.version = self.sequence = table.version()
        self._fields = {_stored_name(field): field for field in schema}

    def _local_uri(self) -> str:
        """Return the folder's URI. `deltalake` decodes % twice, so a path with one is replaced by a folder of links."""
        folder = Path(self.folder).resolve()
        if "%" not in str(folder):
            return folder.as_uri()
        links = tempfile.mkdtemp(prefix="floodmark-")
        weakref.finalize(self, shutil.rmtree, links, ignore_errors=True)
        for child in os.listdir(folder):
            os.symlink(folder / child, Path(links, child))
        return Path(links).as_uri()

    def at(self, version: int | None) -> TableLog:
        return DeltaLog(self.store, self.folder, self.name, self._address, version)

    def _key(self, logged: str) -> str:
        path = unquote(logged)
        return self.key_of(self._whole_path(path)) if re.match(r"[a-z0-9]+:/", path) else path

    def _whole_path(self, uri: str) -> str:
        if self._address is None:
            return re.sub(r"^file:/*", "/", uri)
        return uri.rpartition("://")[2]

    def read_live_files(self) -> Mapping[str, tuple[DataFile, Member]]:
        deleted = self._deleted_rows() if "deletionVectors" in self._features else {}
        added = pa.table(self._table.get_add_actions(flatten=False))
        if not added.num_rows:
            return {}
        keys = list(map(self._key, python_values(added["path"])))
        times = python_values(added["modification_time"].cast(pa.int64()))
        partitions: Any = added["partition"] if "partition" in added.column_names else [{}] * len(keys)
        files = {}
        for key, time, partition in zip(keys, times, partitions, strict=True):
            constants, gone = dict(partition.items()), np.empty(0, np.int64)
            if deleted:
                gone = deleted.pop(self._resolved(key), gone)
            file = DataFile(key, tuple(map(str, constants.values())), {"modificationTime": time})
            files[key] = file, Member(self.empty.table, self.empty.schema, constants, gone)
        if deleted:
            raise ValueError(f"it deletes rows of {min(deleted)}, which it does not list")
        return files

    def _resolved(self, key: str) -> str:
        """Return the name under which a file matches its deletion vector. `deltalake` resolves local links."""
        return os.path.realpath(self.path_of(key)) if self._address is None else key

    def _deleted_rows(self) -> dict[str, Int64s]:
        root, deleted = self._whole_path(unquote(self._table.table_uri)).rstrip("/") + "/", {}
        for batch in pa.RecordBatchReader.from_stream(self._table.deletion_vectors()):
            for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
                path = self._whole_path(unquote(uri.as_py()))
                key = path[len(root) :] if path.startswith(root) else self.key_of(path)
                deleted[self._resolved(key)] = np.flatnonzero(~is_true(kept.values))
        return deleted

    def commits(self) -> Iterator[Commit]:
        for version in range(self.version, -1, -1):
            try:
                lines = self.store.read(self.path_of(f"_delta_log/{version:020}.json")).splitlines()
            except FileNotFoundError:
                return
            yield self._parse_commit(version, [json.loads(line) for line in lines if _ACTION.search(line)])

    def _parse_commit(self, version: int, actions: list[dict[str, Any]]) -> Commit:
        added, removed = (
            {file.key: file for file in (self._parse_file(each[kind]) for each in actions if each.get(kind))}
            for kind in ("add", "remove")
        )
        operation = next((each["commitInfo"].get("operation") for each in actions if each.get("commitInfo")), None)
        name = f"Version {version}" + (f" ({operation})" if operation else "")
        changes_data = any(each.record.get("dataChange", True) for each in (*added.values(), *removed.values()))
        # A file is added again to give it a new deletion vector or, with no change of data, new statistics.
        staying = added.keys() & removed.keys() if removed or changes_data else set(added)
        return Commit(
            version,
            version - 1 if version else None,
            name,
            [file for key, file in added.items() if key not in staying],
            [file for key, file in removed.items() if key not in staying],
            is_compaction=not changes_data,
            is_restore=operation == "RESTORE",
            deletes_from=lambda: staying if changes_data else (),
        )

    def _parse_file(self, action: dict[str, Any]) -> DataFile:
        partition = tuple(value for _, value in sorted((action.get("partitionValues") or {}).items()))
        return DataFile(self._key(action["path"]), partition, action, bool(action.get("deletionVector")))

    def member_of(self, file: DataFile) -> Member:
        values = file.record.get("partitionValues")
        if values is None and self._table.metadata().partition_columns:
            raise ValueError(f"it no longer has the partition values of {file.key}")
        fields = ((self._fields[name], text) for name, text in (values or {}).items() if name in self._fields)
        constants = {field.name: _partition_value(text, field.type) for field, text in fields}
        return Member(self.empty.table, self.empty.schema, constants)

    def age_of(self, file: DataFile) -> tuple[int, int]:
        if (time := file.record.get("modificationTime")) is None:  # A remove action has no such time.
            time = (self.store.filesystem.get_file_info(self.path_of(file.key)).mtime_ns or 0) // 10**6
        return time, 0

    def statistics_of(self, file: DataFile) -> tuple[int | None, dict[str, ColumnBounds]]:
        statistics = json.loads(file.record.get("stats") or "{}")
        lows, highs, nulls = (statistics.get(name) or {} for name in ("minValues", "maxValues", "nullCount"))
        bounds = {}
        for name, field in self._fields.items():
            is_known = lows.get(name) is not None and highs.get(name) is not None
            if is_known and (found := _bounds(lows[name], highs[name], field.type)):
                bounds[field.name] = ColumnBounds(*found, nulls.get(name) != 0)
        return statistics.get("numRecords"), bounds


def _mapped(field: Field, mapping: str) -> Field:
    """Add the physical names and field ids of Delta's column mapping to a field's metadata, at every depth."""
    given, metadata = field.metadata or {}, {}
    if mapping != "none" and (stored := given.get(b"delta.columnMapping.physicalName")):
        metadata[STORED_NAMES] = json.dumps([stored.decode()]).encode()
    if mapping == "id" and (number := given.get(b"delta.columnMapping.id")):
        metadata[FIELD_ID] = number
    type = with_inner_fields(field.type, [_mapped(inner, mapping) for inner in inner_fields(field.type)])
    return field.with_type(type).with_metadata(metadata)  # type: ignore[arg-type]


def _stored_name(field: Field) -> str:
    names = (field.metadata or {}).get(STORED_NAMES)
    return field.name if names is None else str(json.loads(names)[0])


def _partition_value(text: str | None, type: pa.DataType) -> Scalar:
    if not text:
        return pa.scalar(None, type)
    if pa.types.is_timestamp(type):
        return pa.scalar(datetime.fromisoformat(text), type)  # type: ignore[no-any-return]
    return pa.scalar(text).cast(type)


def _bounds(low: Any, high: Any, type: pa.DataType) -> tuple[Any, Any] | None:
    """Parse a column's bounds from JSON statistics. Return None for types that writers round in unknown ways."""
    if pa.types.is_timestamp(type):  # Writers cut these to milliseconds.
        slack = timedelta(microseconds=999)
        return datetime.fromisoformat(low), datetime.fromisoformat(high) + slack
    if pa.types.is_date(type):
        return date.fromisoformat(low), date.fromisoformat(high)
    if type == pa.float64():
        return float(low), float(high)
    return (low, high) if pa.types.is_integer(type) or is_text(type) else None
