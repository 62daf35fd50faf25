"""The types that readers of table logs take and return, and the mapping of a file's columns to its table's."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import fs

from engine._arrow.arrays import Int64s
from engine._arrow.types import Field, Scalar, inner_fields, with_inner_fields

FIELD_ID, STORED_NAMES = b"PARQUET:field_id", b"stored names"
GONE = "\0"
"""The prefix given to the name of a file's column that the table no longer has."""


class Storage:
    """A file system with a cache of folder listings."""

    def __init__(self, filesystem: fs.FileSystem, uri: str | None = None, secrets: Sequence[str] = ()) -> None:
        """`uri` may hold credentials. No message may quote those, or any of `secrets`."""
        self.filesystem, self.uri, self.secrets = filesystem, uri, secrets
        self._listed: dict[str, list[fs.FileInfo]] = {}

    def children(self, folder: str) -> list[fs.FileInfo]:
        if folder not in self._listed:
            self._listed[folder] = list(self.filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True)))
        return self._listed[folder]

    def has_listed(self, folder: str) -> bool:
        return folder in self._listed

    def read(self, path: str) -> bytes:
        with self.filesystem.open_input_file(path) as file:
            return file.read()


class TableFolder(NamedTuple):
    kind: str
    path: str
    metadata: str | None = None
    """The Iceberg metadata file to read, if the user named one."""


@dataclass(frozen=True)
class Member:
    """What a table's log says of one of its files."""

    table: str
    """The path of the table's folder."""
    schema: pa.Schema
    """The table's schema. A field's metadata may give its FIELD_ID, and its STORED_NAMES in JSON."""
    constants: Mapping[str, Scalar] = field(default_factory=dict)
    """The values of columns that the file leaves out, such as those of its partition."""
    deleted: Int64s = field(default_factory=lambda: np.empty(0, np.int64))
    """The positions of the file's deleted rows, in ascending order."""
    defaults: Mapping[bytes, Scalar] = field(default_factory=dict)
    """Maps a FIELD_ID to the value that the field has in files that were written before it was added."""

    def renamed(self, stored: pa.Schema) -> pa.Schema:
        """Return a file's schema with the names that its columns have in the table."""
        return pa.schema(_renamed(stored, list(self.schema)))


def _renamed(stored: Iterable[Field], wanted: Sequence[Field]) -> list[Field]:
    """Match fields by id where there are ids, because a column that was dropped and added again keeps its name."""
    by_id = {number: each for each in wanted if (number := _id_of(each))}
    by_name = {name.casefold(): each for each in wanted for name in _stored_names(each)}
    by_name |= {name: each for each in wanted for name in _stored_names(each)}
    renamed = []
    for each in stored:
        if by_id and (number := _id_of(each)):
            match = by_id.get(number)
        else:
            match = by_name.get(each.name) or by_name.get(each.name.casefold())
        renamed.append(
            each.with_name(GONE + each.name) if match is None else _renamed_inside(each, match).with_name(match.name)
        )
    return renamed


def _id_of(column: Field) -> bytes | None:
    return (column.metadata or {}).get(FIELD_ID)


def _renamed_inside(stored: Field, wanted: Field) -> Field:
    inner, wanted_inner = inner_fields(stored.type), inner_fields(wanted.type)
    if pa.types.is_struct(stored.type):
        return stored.with_type(pa.struct(_renamed(inner, wanted_inner)))
    if inner and len(inner) == len(wanted_inner):
        return stored.with_type(with_inner_fields(stored.type, list(map(_renamed_inside, inner, wanted_inner))))
    return stored


def _stored_names(wanted: Field) -> list[str]:
    names = (wanted.metadata or {}).get(STORED_NAMES)
    return [wanted.name] if names is None else json.loads(names)
