"""Tracks a checkpoint's position in a table: the versions that were read, and the progress of an interrupted call."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine._arrow.arrays import Int64s
from engine._errors import AFRESH, InputError
from engine._sources.files.file_list import new_input_error
from engine._sources.files.records import FileRecord
from engine._sources.files.table_files import TableRead, as_one, existing_files, reads_of
from engine._sources.locations import Location
from engine._sources.tables.history import TableLog, reading_log
from engine._sources.tables.increments import History, ReadVersion, increment_of
from engine._sources.tables.selection import Selection, TableInput
from engine._sources.time_order import TimeOrder


class TableCursor:
    def __init__(
        self,
        table: TableInput,
        path: str,
        saved: Mapping[str, Any],
        order: TimeOrder | None,
        *,
        skip_changes: bool,
        fixed: bool,
    ) -> None:
        """`path` is the table's saved path. With `fixed`, every call reads the version that the first call saw."""
        self._path = path
        self._read = [_read_version(each) for each in saved.get("read", ())]
        self._taken: dict[str, int] = dict(saved.get("taken", {}))
        self._listed: list[str] = saved.get("listed", [])
        self._begun: dict[str, Any] | None = saved.get("begun")
        with reading_log(table.log, table.log.store):
            if fixed and saved.get("version", table.log.version) != table.log.version:
                table = table._replace(log=_as_it_was(table.log, saved["version"]))
            self._table = table
            increment = increment_of(table, self._read, self._taken, skip_changes=skip_changes)
            if fixed and self._listed and (new := increment.unread.keys() - self._listed):
                raise new_input_error(table.log.name_of(min(new)))
            reads = [self._reopened(self._begun)] if self._begun else []
            reads += reads_of(table.log, increment, order, self._listed)
        self._reads = {each.location.name: each for each in reads}
        self._current = reads[0].location.name if self._begun else None
        self._note_end()
        self.has_moved = self.to_json() != saved
        """Whether the position must be saved. Even with no new rows, an old one would in time expire."""

    def _reopened(self, begun: Mapping[str, Any]) -> TableRead:
        """Rebuild the read that was interrupted, with the same files, rows and order, whatever has changed since."""
        log, members = self._table.log, {}
        commits = [] if begun["files"].keys() <= log.live.keys() else History(log).commits
        removed = {file.key: file for commit in commits for file in commit.removed}
        for key, deleted in begun["files"].items():
            if key not in log.live and key not in removed:
                raise InputError(f"The history of {log} no longer has {log.name_of(key)}. {_CANNOT_RESUME}")
            member = log.live[key][1] if key in log.live else log.member_of(removed[key])
            members[key] = replace(member, deleted=_from_bitmap(deleted))
        order = begun["order"] and TimeOrder(*begun["order"])
        return as_one(log, existing_files(log, members, _CANNOT_RESUME), {}, order)

    def unread(self) -> dict[str, Location]:
        return {name: each.location for name, each in self._reads.items()}

    def is_begun(self, name: str) -> bool:
        return name == self._current

    def rows_taken(self, name: str) -> int:
        return int(self._begun["rows"]) if self._begun and self.is_begun(name) else 0

    def advance(self, name: str, rows: int) -> None:
        if self._begun is None:
            location, files, covers = self._reads[name]
            deleted = {key: _to_bitmap(each.member.deleted) for key, each in files.items() if each.member}
            self._begun = {"files": deleted, "order": location.merge and location.merge.order, "rows": 0}
            self._taken |= covers
            self._current = name
        self._begun = self._begun | {"rows": self._begun["rows"] + rows}

    def finish(self, name: str) -> None:
        if (read := self._reads.pop(name, None)) is not None:
            self._taken |= read.covers
            self._begun = self._current = None
            self._note_end()

    def _note_end(self) -> None:
        """If nothing is left to read, replace the progress through files by the version that has now been read."""
        if not self._reads:
            selection = self._table.selection
            self._read = [each for each in self._read if not selection.covers(each.selection)]
            self._read.append(ReadVersion.of(self._table))
            self._taken = {key: deleted for key, deleted in self._taken.items() if not selection.has(key)}
            self._listed = []

    def to_json(self) -> dict[str, Any]:
        log = self._table.log
        read = [each._asdict() | {"selection": list(map(list, each.selection))} for each in self._read]
        begun = self._begun and self._begun | {"order": self._begun["order"] and list(self._begun["order"])}
        progress = {"taken": dict(self._taken), "begun": begun, "listed": self._listed, "is_behind": bool(self._reads)}
        place = {"kind": log.kind, "id": log.identity, "path": self._path, "version": log.version, "read": read}
        return place | {name: value for name, value in progress.items() if value}


_CANNOT_RESUME = f"The last call was interrupted in the middle of that file. Bring it back, or {AFRESH}."


def place_from_records(log: TableLog, records: Mapping[str, FileRecord]) -> dict[str, Any]:
    """Convert the records of a table's files, by key, to the saved form of a `TableCursor`."""
    records = {key: each for key, each in records.items() if each.size}
    place: dict[str, Any] = {
        "taken": {key: each.deleted for key, each in records.items() if each.status != "unread"},
        "listed": [key for key, each in records.items() if each.status in ("unread", "begun")],
    }
    for key, record in records.items():
        if record.status == "begun":
            deleted = log.live[key][1].deleted if key in log.live and record.deleted else np.empty(0, np.int64)
            if len(deleted) != record.deleted:
                raise InputError(f"Other rows of {log.name_of(key)} are deleted than before. {_CANNOT_RESUME}")
            place["begun"] = {"files": {key: _to_bitmap(deleted)}, "order": None, "rows": record.rows}
    return place


def _as_it_was(log: TableLog, version: int | None) -> TableLog:
    """Return the table at an earlier version. Raise InputError if a later commit has added or removed rows."""
    for commit in History(log, version).commits:
        if not commit.is_compaction and (commit.added or commit.removed):
            raise new_input_error(f"{commit.name} of {log}")
    return log.at(version)


def _read_version(saved: Mapping[str, Any]) -> ReadVersion:
    return ReadVersion(**{**saved, "selection": Selection(*map(tuple, saved["selection"]))})


def _to_bitmap(positions: Int64s) -> str:
    if not len(positions):
        return ""
    mask = np.zeros(positions[-1] + 1, bool)
    mask[positions] = True
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def _from_bitmap(text: str) -> Int64s:
    bits = zlib.decompress(base64.b64decode(text)) if text else b""
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))
