"""Which input a checkpoint has read, and whether that is still the input at hand."""

import os
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pyarrow import fs

from engine._arrow.rows import plain
from engine._errors import InputError
from engine._sources.contract import BATCH_ROWS
from engine._sources.description import Files
from engine._sources.listing import Location, reading
from engine._write.folder import AFRESH
from engine._write.places import local_path, real

_END_BYTES = 4096


@dataclass
class _Entry:
    path: str
    """A URI, or a path from the checkpoint's folder, so that the two can move together."""
    size: int
    modified_ns: int | None
    status: Literal["unread", "begun", "read", "retired"] = "unread"
    """A retired file was read, and the source has since stopped naming it."""
    rows: int = 0
    ends: int | None = None
    """The checksum of its first and last bytes, once it has given rows. It tells a moved or copied file."""


class Ledger:
    """`unread` are the files that this call must read, in order. Only the first may have been begun."""

    def __init__(
        self,
        files: Files,
        locations: Sequence[Location],
        checkpoint: Path,
        saved: dict[str, Any] | None,
        *,
        interrupted: bool,
        fixed: bool,
    ) -> None:
        """A job that looks ahead has seen every file, so for it they are `fixed`."""
        self._checkpoint, self._fixed = real(checkpoint), fixed
        self._sources = [self._source_path(given) for given in files.paths]
        self._locations = {location.name: location for location in locations}
        if len(self._locations) < len(locations):
            raise InputError("Two of the source's files have the same name. Name each by a path of its own.")
        self._entries = {each.name: _Entry(self._path_of(each), each.size, each.modified_ns) for each in locations}
        self._retired: list[_Entry] = []
        if saved is not None:
            self._recall(saved, interrupted)
        unread = [each for each in locations if self._entries[each.name].status != "read"]
        self.unread = sorted(unread, key=lambda each: self._entries[each.name].status != "begun")
        self._passed = 0

    def _source_path(self, given: str) -> str:
        path = local_path(given)
        # A URI may hold credentials.
        return given.rpartition("@")[2].partition("?")[0] if path is None else self._relative(path)

    def _path_of(self, location: Location) -> str:
        return self._relative(location.path) if isinstance(location.filesystem, fs.LocalFileSystem) else location.name

    def _relative(self, path: str | Path) -> str:
        return os.path.relpath(real(path), self._checkpoint)

    def _shown(self, entry: _Entry) -> str:
        return entry.path if "://" in entry.path else os.path.normpath(self._checkpoint / entry.path)

    def _recall(self, saved: dict[str, Any], interrupted: bool) -> None:
        new = dict(self._entries)
        absent = self._take_moved(self._take_unchanged([_Entry(**each) for each in saved["files"]], new), new)
        # A call that names only new files makes no claim about the old ones.
        same_source = (
            interrupted or len(new) < len(self._entries) or not set(saved["sources"]).isdisjoint(self._sources)
        )
        new_paths = {entry.path for entry in new.values()}
        for entry in absent:
            if entry.path in new_paths:
                if entry.rows or self._fixed:
                    raise InputError(
                        f"{self._shown(entry)} has changed since the checkpoint read it: its size or its time of "
                        f"modification differs. Put new rows in new files. Bring this one back as it was, or {AFRESH}."
                    )
            elif same_source and entry.status != "retired":
                hint = (
                    "The last call was interrupted, and must be repeated with all its files."
                    if interrupted
                    else "To let old files go, name only the new ones as the source."
                )
                raise InputError(
                    f"{self._shown(entry)} is part of the checkpoint's input, and is missing from the source. "
                    f"Bring it back, or {AFRESH}. {hint}"
                )
            elif entry.rows:
                self._retired.append(replace(entry, status="retired"))
        for name in new if self._fixed else ():
            raise InputError(
                f"{name} is new since the checkpoint, whose job has looked ahead through the whole log. "
                f"Leave it out, or {AFRESH}."
            )
        self._check_copies(new)

    def _take_unchanged(self, entries: list[_Entry], new: dict[str, _Entry]) -> list[_Entry]:
        """Takes the files that `entries` describe out of `new`, and gives the entries that are left."""
        names = {(each.path, each.size, each.modified_ns): name for name, each in new.items()}
        left = []
        for entry in entries:
            if name := names.pop((entry.path, entry.size, entry.modified_ns), None):
                self._adopt(name, entry, new)
            else:
                left.append(entry)
        return left

    def _take_moved(self, entries: list[_Entry], new: dict[str, _Entry]) -> list[_Entry]:
        alike = defaultdict(list)
        for name, each in new.items():
            alike[each.size, each.modified_ns].append(name)
        left = []
        for entry in entries:
            names = (name for name in alike[entry.size, entry.modified_ns] if name in new and self._is(name, entry))
            if name := next(names, ""):
                self._adopt(name, entry, new)
            else:
                left.append(entry)
        return left

    def _is(self, name: str, entry: _Entry) -> bool:
        if entry.ends is None:
            return os.path.basename(name) == os.path.basename(entry.path)
        return self._ends_of(name) == entry.ends

    def _adopt(self, name: str, entry: _Entry, new: dict[str, _Entry]) -> None:
        status = "read" if entry.status == "retired" else entry.status
        self._entries[name] = replace(entry, path=new.pop(name).path, status=status)

    def _check_copies(self, new: dict[str, _Entry]) -> None:
        """Naming a copy of the log in place of the log would count every row twice."""
        sizes = {entry.size for entry in self._retired}
        originals = {(entry.size, entry.ends): entry for entry in self._retired}
        for name, entry in new.items():
            if entry.size in sizes and (original := originals.get((entry.size, self._ends_of(name)))):
                raise InputError(
                    f"{name} looks like a copy of {self._shown(original)}, which the checkpoint has read. "
                    "Leave it out, or copy it with its time of modification (cp -p) so that it is recognised."
                )

    def _ends_of(self, name: str) -> int:
        entry = self._entries[name]
        if entry.ends is None:
            length = min(entry.size, _END_BYTES)
            with reading(name), self._locations[name].open() as file:
                entry.ends = zlib.crc32(file.read_at(length, 0) + file.read_at(length, entry.size - length))
        return entry.ends

    def rows_read(self, name: str) -> int:
        return self._entries[name].rows

    def note(self, name: str, rows: int, *, last: bool = False) -> None:
        """More rows of this file were taken, so the files before it have been read."""
        while self.unread[self._passed].name != name:
            self._entries[self.unread[self._passed].name].status = "read"
            self._passed += 1
        self._ends_of(name)
        self._entries[name].rows += rows
        self._entries[name].status = "read" if last else "begun"

    def note_end(self) -> None:
        for location in self.unread:
            self._entries[location.name].status = "read"

    def to_json(self) -> dict[str, Any]:
        entries = [*self._retired, *self._entries.values()]
        return {"sources": self._sources, "files": [dict(vars(entry)) for entry in entries]}


def table_checksum(table: pa.Table) -> int:
    """Of its values, however they are cut into chunks or coded."""
    checksum = 0
    for column in table.columns:
        for start in range(0, len(column), BATCH_ROWS):
            values = pa.concat_arrays([plain(chunk) for chunk in column[start : start + BATCH_ROWS].chunks])
            if values.null_count:  # What lies under a null is arbitrary.
                checksum = zlib.crc32(values.is_valid().cast(pa.uint8()).buffers()[1][: len(values)], checksum)
                values = values.drop_null()
            checksum = zlib.crc32(pa.record_batch([values], [""]).serialize(), checksum)
    return checksum
