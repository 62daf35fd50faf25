"""Tells a table's folder by its log, and has the log read or refuses it."""

import re
from importlib import import_module

from engine._errors import FloodmarkError, InputError
from engine._sources.tables.members import LiveFiles, Storage, TableFolder

_MARKS = re.compile(
    r"(?P<Delta>_delta_log)|(?P<Spark>_spark_metadata)|(?P<Hudi>\.hoodie)|(?P<Lance>_versions)"
    r"|(?P<Databricks>_(committed|started)_[0-9]+)|(?P<Hive>(delete_)?delta_[0-9]{7}_[0-9]{7}.*|base_[0-9]{7}(_v.*)?)"
)
_READERS = {"Delta": "delta", "Iceberg": "iceberg", "Spark": "spark"}
"""The name of each one's module, and of the extra that installs its library."""


def kind_of(store: Storage, folder: str) -> str | None:
    names = {child.base_name for child in store.children(folder)}
    marks = {mark.lastgroup for mark in map(_MARKS.fullmatch, names) if mark}
    if "metadata" in names and any(".metadata.json" in each.base_name for each in store.children(f"{folder}/metadata")):
        marks.add("Iceberg")
    if {"snapshot", "manifest", "schema"} <= names:
        marks.add("Paimon")
    # A table may keep a second log for other readers. The one that it is written by comes first.
    kinds = ("Hudi", "Paimon", "Delta", "Iceberg", "Spark", "Lance", "Databricks", "Hive")
    return next((kind for kind in kinds if kind in marks), None)


def live_files(table: TableFolder, store: Storage, version: int | str | None, shown: str) -> LiveFiles:
    if table.kind not in _READERS:
        raise InputError(
            f"{shown} is a {table.kind} table. Its files may hold rows that were replaced or never committed, and "
            "Floodmark cannot read its log. Export it to Parquet, or give the batches that its own library reads."
        )
    try:
        reader = import_module(f"engine._sources.tables.{_READERS[table.kind]}")
    except ImportError as error:
        raise InputError(
            f"{shown} is a table of {table.kind}, which needs {error.name}. "
            f"In the project's folder, run: pip install '.[{_READERS[table.kind]}]'"
        ) from None
    try:
        contents: LiveFiles = reader.read_log(table, store, version)
    except (FloodmarkError, MemoryError):
        raise
    except Exception as error:  # Each library has errors of its own, and passes on those of its parsers.
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
        at = "" if version is None else f" at version {version}"
        raise InputError(f"The log of the {table.kind} table {shown} cannot be read{at}: {cause}.") from error
    return contents
