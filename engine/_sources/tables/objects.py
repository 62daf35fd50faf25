"""Wraps the table objects of `deltalake` and `pyiceberg` for `Files`, without importing either library."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import unquote

from engine._spec.redaction import split_uri

_SECRET = re.compile("key|secret|token|password|credential|sas|signature", re.IGNORECASE)


@dataclass(frozen=True)
class DeltaObject:
    """The arguments that reopen a `DeltaTable`, which itself can be neither pickled nor usefully compared."""

    name: str
    version: int
    uri: str = field(repr=False)
    options: tuple[tuple[str, str], ...] = field(repr=False)
    kind = "Delta"

    @property
    def secrets(self) -> list[str]:
        return secrets_among(dict(self.options))


@dataclass(frozen=True)
class IcebergObject:
    name: str
    table: Any = field(repr=False, hash=False)
    kind = "Iceberg"

    @property
    def secrets(self) -> list[str]:
        return secrets_among({**getattr(self.table.catalog, "properties", {}), **self.table.io.properties})


TableObject: TypeAlias = DeltaObject | IcebergObject


class TablePath(str):
    """A table object among the paths of `Files`. Its text is the table's location, without any credentials."""

    table: TableObject

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TablePath) and self.table == other.table

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def table_path(given: Any) -> TablePath | None:
    """Wrap a `deltalake` or `pyiceberg` table in a TablePath. Return None for any other object."""
    if (table := _table_object(given)) is None:
        return None
    path = TablePath(table.name)
    path.table = table
    return path


def _table_object(given: Any) -> TableObject | None:
    if isinstance(given, _class("deltalake", "DeltaTable")):
        options = vars(given).get("_storage_options") or {}  # The library has no public way to ask for them.
        return DeltaObject(_name(unquote(given.table_uri)), given.version(), given.table_uri, tuple(options.items()))
    if isinstance(given, _class("pyiceberg.table", "Table")):
        return IcebergObject(_name(given.location()), given)
    return None


def _class(module: str, name: str) -> Any:
    """Return a library's class for `isinstance`, or an empty tuple if the library has not been imported."""
    return getattr(sys.modules.get(module), name, ())


def _name(location: str) -> str:
    if location.startswith("file:"):
        return re.sub("^file:/*", "/", location).rstrip("/")
    uri = split_uri(location)
    return (location if uri is None else uri.name).rstrip("/")


def secrets_among(options: Mapping[str, object]) -> list[str]:
    return [str(value) for name, value in options.items() if _SECRET.search(name)]
