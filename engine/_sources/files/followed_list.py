"""Tracks which files of a followed folder have been read, and how far."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from engine._errors import InputError
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.file_parts import FilePart, checksum_of_ends
from engine._sources.files.file_list import FileList
from engine._sources.files.records import FileRecord, SavedPaths
from engine._sources.files.removed_files import RemovedFiles
from engine._sources.listing import is_young
from engine._sources.locations import Location, reading

_OBJECT_STORES = ("s3", "gcs", "abfs")
"""The file systems that list a file only once it is complete."""


class FollowedFileList(FileList):
    """The files of an input that is or was followed. They may be half written, grow, be removed and come back."""

    def __init__(
        self,
        files: Files,
        locations: Sequence[Location],
        paths: SavedPaths,
        needs: Needs,
        removed: RemovedFiles,
        *,
        is_last_call: bool,
    ) -> None:
        super().__init__(files, _without_old_names(locations), paths, fixed=False)
        self._needs, self._removed, self._is_last_call = needs, removed, is_last_call

    def restore(self, saved: Sequence[FileRecord], sources: Sequence[str], *, interrupted: bool) -> None:
        absent = self._match_unchanged(saved)
        known = {each.path for each in absent}
        absent = [each for each in absent if each.length and (each.status != "unread" or each.start)]
        for name, record in self._new.items():
            record.inode = _inode(self._locations[name])
        absent = self._match_grown(absent)
        new_paths = {record.path for record in self._new.values()}
        for record in absent:
            if record.path in new_paths and record.status != "retired":
                raise self._changed_error(record)
            if record.status == "begun":
                raise self._missing_error(record, interrupted=True)
            if record.status != "unread" and record.path not in new_paths and self._may_exist(record, sources):
                self._retired.append(replace(record, status="retired"))
            else:
                self._removed.add(record, len(saved))
        for name in list(self._new):
            if not self._match_returned(name) and self._new[name].path not in known:
                self._check_horizon(name)
        if not self._files.follow:
            self._check_copies()

    def _may_exist(self, record: FileRecord, earlier_sources: Sequence[str]) -> bool:
        """Whether a file that is not listed may be named again by a later call."""
        if "://" in record.path:
            return list(earlier_sources) != self._sources
        return os.path.lexists(self._paths.shown(record.path))

    def _match_grown(self, records: Iterable[FileRecord]) -> list[FileRecord]:
        """Match records to files that have grown, by path or, after a rotation, by inode. Return the rest."""
        by_path = {each.path: name for name, each in self._new.items()}
        by_inode = {each.inode: name for name, each in self._new.items() if each.inode}
        left = []
        for record in records:
            names = (name for name in (by_path.get(record.path), by_inode.get(record.inode)) if name in self._new)
            if not any(name and self._match_prefix(name, record) for name in names):
                left.append(record)
        return left

    def _match_returned(self, name: str) -> bool:
        """Match a new file to one that was removed earlier, and return whether there was one."""
        for slot, record in self._removed.candidates_for(self._new[name]):
            if self._match_prefix(name, record):
                self._removed.remove(slot)
                return True
        return False

    def _match_prefix(self, name: str, record: FileRecord) -> bool:
        """Give a file this record if it begins with the bytes that the record describes, and return whether so."""
        now = self._new[name]
        # A new file may be given the inode of a removed one, so the inode alone counts only for a file that has grown.
        is_linked = now.path == record.path or now.modified_ns == record.modified_ns or now.size > record.length
        if not is_linked or now.size < record.length or self._checksum(name, record.length) != record.ends:
            return False
        if self._files.min_age is not None and now.size > record.size:  # With min_age, it counted as finished.
            raise self._changed_error(now)
        origin = record.origin or [record.size, record.modified_ns, record.ends]
        stamp = {"size": now.size, "modified_ns": now.modified_ns, "held_back": now.size - record.length}
        self._assign_record(name, replace(record, **stamp, inode=now.inode, origin=origin))  # type: ignore[arg-type]
        return True

    def _check_horizon(self, name: str) -> None:
        """Refuse an unknown file that is old enough to be a removed one that is no longer remembered."""
        horizon, modified = self._removed.horizon, self._new[name].modified_ns
        if horizon is not None and modified is not None and modified <= horizon:
            raise InputError(
                f"{name} may have been read before: it is no newer than files that left the folder too long ago for "
                "the checkpoint to remember them. If it is new, touch it. Otherwise remove it."
            )

    def unread(self) -> dict[str, Location]:
        """Return the complete, unread part of each file. Files that are too young are dropped from `records`."""
        parts = {}
        for name, location in self._locations.items():
            record = self.records[name]
            if record.status == "unread" and not record.start and is_young(location, self._files):
                del self.records[name]
            elif (record.status != "read" or record.held_back) and (part := self._next_part(location, record)):
                parts[name] = replace(location, size=part.size, part=part)
        return parts

    def _next_part(self, location: Location, record: FileRecord) -> FilePart | None:
        """Return a file's next complete part, if any, and record its checksum now, as the file may soon move."""
        from engine._sources.files.growth import GrowingFile  # Jobs on Parquet need not wait for the text readers.

        assert location.filesystem is not None
        start = record.length if record.status == "read" else record.start
        is_atomic = location.filesystem.type_name in _OBJECT_STORES
        is_finished = self._is_last_call or self._files.min_age is not None or is_atomic
        with reading(location.name), location.open() as opened:
            file = GrowingFile(location, opened, self._files, self._needs)
            if start and not (file.has_lines and file.is_line_boundary(start)):
                raise self._changed_error(record)
            header, end = file.extent(start, is_finished=is_finished)
            if record.status == "begun":  # The saved row count refers to the part as it was, so it must not shrink.
                end = max(end, record.length)
            if record.status == "read" and end > start:
                record.origin = record.origin or [record.size, record.modified_ns, record.ends]
                record.status, record.start, record.rows_before = "unread", start, record.rows
            record.held_back, record.ends = record.size - end, checksum_of_ends(opened, end)
        record.inode = record.inode or _inode(location)
        if end == start:
            record.status = "read"
            return None
        return FilePart(header if start else 0, start, end, record.ends)

    def to_json(self) -> dict[str, Any]:
        removed = self._removed.to_json()
        return super().to_json() | {"follows": True} | ({"departed": removed} if removed else {})


def _inode(location: Location) -> int:
    """Return the low 32 bits of a local file's inode, or 0 for any other file."""
    if not location.is_local:
        return 0
    with reading(location.name):
        return os.stat(location.path).st_ino % 2**32


def _without_old_names(locations: Sequence[Location]) -> list[Location]:
    """Drop the old name of a file that was renamed during the listing, and so appears twice."""
    stamps = Counter((each.size, each.modified_ns) for each in locations)
    return [
        each
        for each in locations
        if stamps[each.size, each.modified_ns] == 1 or not each.is_local or os.path.lexists(each.path)
    ]
