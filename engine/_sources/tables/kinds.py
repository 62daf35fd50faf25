"""Recognises a table's folder by its log, and opens the log or refuses the table."""

import re
from importlib import import_module
from types import ModuleType

from pyarrow import fs

from engine._errors import InputError
from engine._sources.tables.history import TableLog, reading_log
from engine._sources.tables.members import Storage, TableFolder
from engine._sources.tables.objects import TableObject

_MARKS = re.compile(
    r"(?P<Delta>_delta_log)|(?P<Spark>_spark_metadata)|(?P<Hudi>\.hoodie)|(?P<Lance>_versions)"
    r"|(?P<Databricks>_(committed|started)_[0-9]+)|(?P<Hive>(delete_)?delta_[0-9]{7}_[0-9]{7}.*|base_[0-9]{7}(_v.*)?)"
)
_READERS = {"Delta": "delta", "Iceberg": "iceberg"}
"""Maps each readable kind to its module, whose name is also that of the extra that installs its library."""


def kind_of(store: Storage, folder: str) -> str | None:
    """Return the table format whose log lies in a folder, or None for a plain folder."""
    names = {child.base_name for child in store.children(folder)}
    marks = {mark.lastgroup for mark in map(_MARKS.fullmatch, names) if mark}
    if "metadata" in names and any(".metadata.json" in each.base_name for each in store.children(f"{folder}/metadata")):
        marks.add("Iceberg")
    if {"snapshot", "manifest", "schema"} <= names:
        marks.add("Paimon")
    # A table may keep a second log for other readers. The format that writes it comes first here.
    kinds = ("Hudi", "Paimon", "Delta", "Iceberg", "Spark", "Lance", "Databricks", "Hive")
    return next((kind for kind in kinds if kind in marks), None)


def open_log(table: TableFolder, store: Storage, version: int | str | None, shown: str) -> TableLog:
    reader = _import_reader(table.kind, shown)
    with reading_log(f"the {table.kind} table {shown}", store, version):
        log: TableLog = reader.open_folder(table, store, shown, version)
    return log


def open_log_of(table: TableObject, version: int | str | None, *, latest: bool) -> TableLog:
    """Open a table object's log. Without `latest` or `version`, use the version that the object has loaded."""
    secrets = Storage(fs.LocalFileSystem(), getattr(table, "uri", None), table.secrets)
    with reading_log(f"the {table.kind} table {table.name}", secrets, version):
        log: TableLog = _import_reader(table.kind, table.name).open_object(table, version, latest=latest)
    return log


def _import_reader(kind: str, shown: str) -> ModuleType:
    if kind not in _READERS:
        raise InputError(
            f"{shown} is a {kind} table. Its files may hold rows that were replaced or never committed, and "
            "Floodmark cannot read its log. Export it to Parquet, or give the batches that its own library reads."
        )
    try:
        return import_module(f"engine._sources.tables.{_READERS[kind]}")
    except ImportError as error:
        raise InputError(
            f"{shown} is a table of {kind}, which needs {error.name}. "
            f"In the project's folder, run: pip install '.[{_READERS[kind]}]'"
        ) from None
