"""Translates the settings of object stores between the clients of `deltalake` and pyarrow."""

import os
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from deltalake.fs import DeltaStorageHandler
from pyarrow import fs

from engine._sources.tables.members import Storage
from engine._sources.tables.objects import DeltaObject

_S3_ARGUMENTS = {
    "access_key_id": "access_key",
    "secret_access_key": "secret_key",
    "session_token": "session_token",
    "token": "session_token",
    "default_region": "region",
    "region": "region",
    "endpoint": "endpoint_override",
    "endpoint_url": "endpoint_override",
}
"""Maps `deltalake` options, without `aws_`, to pyarrow's arguments. Of two spellings, the later one wins."""
_NOT_FOR_READING = {
    "allow_http",
    "s3_allow_unsafe_rename",
    "conditional_put",
    "copy_if_not_exists",
    "s3_locking_provider",
}


def storage_of(table: DeltaObject) -> tuple[Storage, str]:
    """Return the file system of a table object, and the table's folder in it."""
    uri = urlsplit(table.uri)
    if uri.scheme == "file":
        return Storage(fs.LocalFileSystem()), unquote(uri.path).rstrip("/")
    options = {name.lower().removeprefix("aws_"): value for name, value in table.options}
    if uri.scheme in ("s3", "s3a") and options.keys() <= {*_S3_ARGUMENTS, *_NOT_FOR_READING}:
        return Storage(_s3(options), table.uri, table.secrets), uri.netloc + unquote(uri.path).rstrip("/")
    # The library's own client knows every option, but it holds the GIL while it waits. Its root is the table's folder.
    handler = DeltaStorageHandler(table.uri, dict(table.options))
    return Storage(fs.PyFileSystem(handler), table.uri, table.secrets), ""


def _s3(options: dict[str, str]) -> fs.FileSystem:
    """Create pyarrow's S3 client. Credentials that are not in `options` come from the environment."""
    arguments: dict[str, Any] = {"region": "us-east-1"}
    for name, argument in _S3_ARGUMENTS.items():
        if argument in ("region", "endpoint_override") and (value := os.environ.get(f"AWS_{name.upper()}")):
            arguments[argument] = value
    arguments |= {argument: options[name] for name, argument in _S3_ARGUMENTS.items() if name in options}
    return fs.S3FileSystem(**arguments)


def address_of(path: str, store: Storage) -> tuple[str, dict[str, str]] | None:
    """Return the URI and the storage options with which `deltalake` reaches a table, or None if it is local."""
    if store.uri is None or isinstance(store.filesystem, fs.LocalFileSystem):
        return None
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
