"""Delta Lake, through `deltalake`."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from pyarrow import fs

from engine._arrow.arrays import Int64s, is_true, python_values
from engine._arrow.types import Field, inner_fields, with_inner_fields
from engine._sources.tables.members import FIELD_ID, STORED_NAMES, LiveFiles, Member, Storage, TableFolder

_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
"""The protocol forbids reading a table that asks for a feature which the reader does not know."""


def read_log(table: TableFolder, store: Storage, version: int | str | None) -> LiveFiles:
    if isinstance(version, str):
        raise ValueError("the versions of a Delta table are numbers")
    uri, options = _address(table.path, store)
    log = DeltaTable(uri, version=version, storage_options=options)
    features = set(log.protocol().reader_features or ())
    if unknown := features - _KNOWN_FEATURES:
        raise ValueError(f"it uses the feature {min(unknown)}, which Floodmark does not know")
    mapping = log.metadata().configuration.get("delta.columnMapping.mode", "none")
    schema = pa.schema([_mapped(field, mapping) for field in pa.schema(log.schema().to_arrow())])
    deleted = _deleted_rows(log, store) if "deletionVectors" in features else {}
    added = pa.table(log.get_add_actions(flatten=False))
    if not added.num_rows:
        return LiveFiles({}, Member(table.path, schema))
    names, times = python_values(added["path"]), python_values(added["modification_time"].cast(pa.int64()))
    partitions: Any = added["partition"] if "partition" in added.column_names else [{}] * len(names)
    commits = _commits(table.path, store, log.version())
    files = {}
    # Commits that a checkpoint has replaced are older than those that are left.
    for row in sorted(
        range(len(names)), key=lambda row: (commits.get(unquote(names[row]), -1), times[row], names[row])
    ):
        name = unquote(names[row])
        path = _whole_path(name, store) if re.match(r"[a-z0-9]+:/", name) else f"{table.path}/{name}"
        gone = deleted.pop(_whole_path(path, store) if deleted else "", np.empty(0, np.int64))
        files[path] = Member(table.path, schema, dict(partitions[row].items()), gone)
    if deleted:
        raise ValueError(f"it deletes rows of {min(deleted)}, which it does not list")
    return LiveFiles(files, Member(table.path, schema))


def _address(path: str, store: Storage) -> tuple[str, dict[str, str]]:
    """The library has a client of its own, which is told what the URI told ours."""
    if store.uri is None or isinstance(store.filesystem, fs.LocalFileSystem):
        return Path(path).as_uri(), {}
    uri = urlsplit(store.uri)
    if not isinstance(store.filesystem, fs.S3FileSystem):
        return f"{uri.scheme}://{uri.netloc}/{quote(path.partition('/')[2])}", {}
    given, options = dict(parse_qsl(uri.query)), {"aws_region": store.filesystem.region}
    if uri.username:
        options |= {"aws_access_key_id": unquote(uri.username), "aws_secret_access_key": unquote(uri.password or "")}
    if endpoint := given.get("endpoint_override"):
        endpoint = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint": endpoint, "aws_allow_http": str(endpoint.startswith("http:")).lower()}
    return f"s3://{quote(path)}", options


def _whole_path(uri: str, store: Storage) -> str:
    """As our file system spells it. The library resolves links."""
    if isinstance(store.filesystem, fs.LocalFileSystem):
        return Path(re.sub(r"^file:/*", "/", uri)).resolve().as_posix()
    return uri.rpartition("://")[2]


def _mapped(field: Field, mapping: str) -> Field:
    given, metadata = field.metadata or {}, {}
    if mapping != "none" and (stored := given.get(b"delta.columnMapping.physicalName")):
        metadata[STORED_NAMES] = json.dumps([stored.decode()]).encode()
    if mapping == "id" and (number := given.get(b"delta.columnMapping.id")):
        metadata[FIELD_ID] = number
    type = with_inner_fields(field.type, [_mapped(inner, mapping) for inner in inner_fields(field.type)])
    return field.with_type(type).with_metadata(metadata)  # type: ignore[arg-type]


def _deleted_rows(log: DeltaTable, store: Storage) -> dict[str, Int64s]:
    return {
        _whole_path(unquote(uri.as_py()), store): np.flatnonzero(~is_true(kept.values))
        for batch in pa.RecordBatchReader.from_stream(log.deletion_vectors())
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _commits(folder: str, store: Storage, version: int) -> dict[str, int]:
    """A rank for each file that a commit added. The library gives no order, and a delete adds its file again."""
    ranks: dict[str, int] = {}
    for path in sorted(each.path for each in store.children(f"{folder}/_delta_log")):
        if (name := re.search(r"/([0-9]{20})\.json$", path)) and int(name[1]) <= version:
            for line in store.read(path).splitlines():
                if b'"add"' in line and (added := json.loads(line).get("add")):
                    ranks.setdefault(unquote(added["path"]), len(ranks))
    return ranks
