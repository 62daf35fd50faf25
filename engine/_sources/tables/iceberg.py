"""Apache Iceberg, through `pyiceberg`, with no catalog: the folder's own metadata is read."""

import json
import re
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFile, schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform

from engine._arrow.arrays import Int64s, python_values
from engine._arrow.types import Field, Scalar, inner_fields, with_inner_fields
from engine._sources.tables.members import FIELD_ID, STORED_NAMES, LiveFiles, Member, Storage, TableFolder


class _MovedFiles(FileIO):  # type: ignore[misc]
    """Metadata has whole URIs. These are found through our file system, within the folder if the table has moved."""

    def __init__(self, store: Storage, folder: str) -> None:
        super().__init__()
        self._store, self._folder, self.written_at = store, folder, folder

    def path(self, uri: str) -> str:
        path, root = (re.sub(r"^file:/*(?=/)|^[a-z0-9]+://", "", each) for each in (uri, self.written_at.rstrip("/")))
        return self._folder + path[len(root) :] if path.startswith(f"{root}/") else path

    def new_input(self, location: str) -> PyArrowFile:
        return PyArrowFile(location, self.path(location), self._store.filesystem)

    def new_output(self, location: str) -> Any:
        raise NotImplementedError

    def delete(self, location: Any) -> None:
        raise NotImplementedError


def read_log(table: TableFolder, store: Storage, version: int | str | None) -> LiveFiles:
    io, path = _MovedFiles(store, table.path), table.metadata or _latest_metadata(table.path, store)
    metadata = FromInputFile.table_metadata(io.new_input(path))
    io.written_at = metadata.location
    log = StaticTable(("table",), metadata, path, io, NoopCatalog("none"))
    snapshot = log.current_snapshot()
    if version is not None:
        snapshot = log.snapshot_by_name(version) if isinstance(version, str) else log.snapshot_by_id(version)
        if snapshot is None:
            known = [*metadata.refs, *(str(each.snapshot_id) for each in metadata.snapshots[-5:])]
            raise ValueError(
                f"a version is a snapshot's id, a branch or a tag, and it has {', '.join(known) or 'none'}"
            )
    scan = log.scan(snapshot_id=None if version is None or snapshot is None else snapshot.snapshot_id)
    columns = scan.projection()
    names = _stored_names(log.name_mapping() or ())
    schema = pa.schema([_mapped(field, names) for field in schema_to_pyarrow(columns)])
    if snapshot is None:
        return LiveFiles({}, Member(table.path, schema))
    committed = {
        entry.data_file.file_path: (entry.sequence_number or 0, _time_of(log, entry.snapshot_id))
        for manifest in snapshot.manifests(io)
        for entry in manifest.fetch_manifest_entry(io)
    }
    deletes, files = cache(lambda file: _deleted_rows(file, io, store)), {}
    for task in sorted(scan.plan_files(), key=lambda task: (committed[task.file.file_path], task.file.file_path)):
        uri = task.file.file_path
        if task.file.file_format != FileFormat.PARQUET:
            raise ValueError(f"it has files of {task.file.file_format.name}, and only Parquet can be read")
        gone = [rows for file in task.delete_files if (rows := deletes(file).get(uri)) is not None]
        constants = _constants(columns, schema, metadata.specs()[task.file.spec_id], task.file.partition)
        files[io.path(uri)] = Member(table.path, schema, constants, np.unique(np.concatenate([_NO_ROWS, *gone])))
    return LiveFiles(files, Member(table.path, schema))


_NO_ROWS = np.empty(0, np.int64)


def _latest_metadata(folder: str, store: Storage) -> str:
    """The one with the highest number. A `version-hint.text` is written after the commit, and may lag."""
    numbered: dict[int, list[str]] = {}
    for each in store.children(f"{folder}/metadata"):
        if name := re.fullmatch(r"v?([0-9]+)(-[^.]*)?(\.gz)?\.metadata\.json", each.base_name):
            numbered.setdefault(int(name[1]), []).append(each.path)
    latest = numbered.get(max(numbered, default=0), [])
    # A table that was dropped and made again in the same folder counts from the start a second time.
    if len(latest) != 1 or len(numbered.get(0, ())) > 1:
        raise ValueError(
            "only its catalog knows which of its metadata files is current. "
            "Give that file's path (table.metadata_location) in place of the folder"
        )
    return latest[0]


def _time_of(log: StaticTable, snapshot_id: int | None) -> int:
    """The first version of the format has no sequence numbers."""
    snapshot = None if snapshot_id is None or log.format_version > 1 else log.snapshot_by_id(snapshot_id)
    return 0 if snapshot is None else snapshot.timestamp_ms


def _stored_names(mapping: Any) -> dict[bytes, list[str]]:
    """By id, for files that were added as they were, with no ids."""
    names: dict[bytes, list[str]] = {}
    for each in mapping:
        names |= {str(each.field_id).encode(): each.names, **_stored_names(each.fields)}
    return names


def _mapped(field: Field, names: dict[bytes, list[str]]) -> Field:
    number = (field.metadata or {}).get(FIELD_ID, b"")
    metadata = {FIELD_ID: number, STORED_NAMES: json.dumps(names.get(number, [field.name])).encode()}
    type = with_inner_fields(field.type, [_mapped(inner, names) for inner in inner_fields(field.type)])
    return field.with_type(type).with_metadata(metadata)  # type: ignore[arg-type]


def _constants(columns: Any, schema: pa.Schema, spec: Any, partition: Any) -> dict[str, Scalar]:
    values = {each.field_id: each.initial_default for each in columns.fields}
    for position, each in enumerate(spec.fields):
        if isinstance(each.transform, IdentityTransform):
            values[each.source_id] = partition[position]
    return {
        each.name: pa.scalar(values[each.field_id], schema.field(each.name).type)
        for each in columns.fields
        if values[each.field_id] is not None
    }


def _deleted_rows(file: Any, io: _MovedFiles, store: Storage) -> dict[str, Int64s]:
    """By the data file's URI."""
    data = store.read(io.path(file.file_path))
    if file.file_format == FileFormat.PUFFIN:
        vectors = deletion_vectors_from_puffin_file(PuffinFile(data))
        return {each.referenced_data_file: each.to_vector().to_numpy() for each in vectors}
    rows = pq.read_table(pa.BufferReader(data), columns=["file_path", "pos"], use_threads=False)
    uris = python_values(pc.unique(rows["file_path"]))
    return {uri: rows["pos"].filter(pc.equal(rows["file_path"], uri)).to_numpy() for uri in uris}
