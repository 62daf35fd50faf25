"""Tracks which plain files a checkpoint has read, and matches its records to the files that are listed now."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from engine._errors import AFRESH, InputError
from engine._sources.description import Files
from engine._sources.file_parts import checksum_of_ends
from engine._sources.files.records import FileRecord, SavedPaths
from engine._sources.locations import Location, reading


class FileList:
    """The files of an input that is not followed. A file must not change once rows were read from it."""

    def __init__(self, files: Files, locations: Sequence[Location], paths: SavedPaths, *, fixed: bool) -> None:
        """`fixed` forbids any new or changed file, because a job that looks ahead has already seen them all."""
        self._files, self._paths, self._fixed = files, paths, fixed
        self._sources = [paths.of_source(given) for given in files.paths]
        self._locations = {location.name: location for location in locations}
        if len(self._locations) < len(locations):
            raise InputError("Two of the source's files have the same name. Name each by a path of its own.")
        self.records = {each.name: FileRecord(paths.of(each), each.size, each.modified_ns) for each in locations}
        self._new = dict(self.records)
        """The listed files that no saved record has matched so far."""
        self._retired: list[FileRecord] = []

    def restore(self, saved: Sequence[FileRecord], sources: Sequence[str], *, interrupted: bool) -> None:
        """Match saved records to the listed files. Raise InputError if a file is missing, changed or duplicated."""
        absent = self._match_unchanged(saved)
        # A call that names only new files makes no claim about the old ones.
        same_source = interrupted or len(self._new) < len(self.records) or not set(sources).isdisjoint(self._sources)
        new_paths = {record.path for record in self._new.values()}
        for record in absent:
            if record.path in new_paths:
                if record.rows or self._fixed:
                    raise self._changed_error(record)
            elif same_source and record.size and record.status != "retired":
                raise self._missing_error(record, interrupted=interrupted)
            elif record.rows:
                self._retired.append(replace(record, status="retired"))
        if self._fixed and self._new:
            raise new_input_error(next(iter(self._new)))
        self._check_copies()

    def unread(self) -> dict[str, Location]:
        return {name: each for name, each in self._locations.items() if self.records[name].status != "read"}

    def _changed_error(self, record: FileRecord) -> InputError:
        return InputError(
            f"{self._paths.shown(record.path)} has changed since the checkpoint read it: its size or its time of "
            f"modification differs. Put new rows in new files. Bring this one back as it was, or {AFRESH}."
        )

    def _missing_error(self, record: FileRecord, *, interrupted: bool) -> InputError:
        hint = (
            "The last call was interrupted, and must be repeated with all its files."
            if interrupted
            else "To let old files go, name only the new ones as the source."
        )
        return InputError(
            f"{self._paths.shown(record.path)} is part of the checkpoint's input, and is missing from the source. "
            f"Bring it back, or {AFRESH}. {hint}"
        )

    def _match_unchanged(self, records: Iterable[FileRecord]) -> list[FileRecord]:
        """Match records to unchanged files, first at the same path and then at any other. Return the unmatched ones."""
        in_place = {(each.path, each.stamp): name for name, each in self._new.items()}
        elsewhere, unmatched, by_stamp = [], [], defaultdict(list)
        for record in records:
            if name := in_place.pop((record.path, record.stamp), None):
                self._assign_record(name, record)
            else:
                elsewhere.append(record)
        for name, each in self._new.items():
            by_stamp[each.stamp].append(name)
        for record in elsewhere:
            names = (name for name in by_stamp[record.stamp] if name in self._new and self._is_same_file(name, record))
            if name := next(names, ""):
                self._assign_record(name, record)
            else:
                unmatched.append(record)
        return unmatched

    def _is_same_file(self, name: str, record: FileRecord) -> bool:
        if record.ends is None:
            return os.path.basename(name) == os.path.basename(record.path)
        return self._checksum(name, record.length) == record.ends

    def _assign_record(self, name: str, record: FileRecord) -> None:
        status = "read" if record.status == "retired" else record.status
        self.records[name] = replace(record, path=self._new.pop(name).path, status=status)

    def _check_copies(self) -> None:
        """Refuse a new file that is a copy of a retired one, because its rows would count twice."""
        sizes = {record.size for record in self._retired}
        originals = {(record.size, record.ends): record for record in self._retired}
        for name, record in self._new.items():
            if record.size in sizes and (original := originals.get((record.size, self._checksum(name, record.size)))):
                raise InputError(
                    f"{name} looks like a copy of {self._paths.shown(original.path)}, which the checkpoint has read. "
                    "Leave it out, or copy it with its time of modification (cp -p) so that it is recognised."
                )

    def _checksum(self, name: str, length: int) -> int:
        with reading(name), self._locations[name].open() as file:
            return checksum_of_ends(file, length)

    def is_begun(self, name: str) -> bool:
        return self.records[name].status == "begun"

    def rows_taken(self, name: str) -> int:
        return self.records[name].rows - self.records[name].rows_before

    def advance(self, name: str, rows: int) -> None:
        record = self.records[name]
        if record.ends is None:
            record.ends = self._checksum(name, record.length)
        record.rows, record.status = record.rows + rows, "begun"

    def finish(self, name: str) -> None:
        self.records[name].status = "read"

    def to_json(self) -> dict[str, Any]:
        return {
            "sources": self._sources,
            "files": [each.to_json() for each in (*self._retired, *self.records.values())],
        }


def new_input_error(name: str) -> InputError:
    return InputError(
        f"{name} is new since the checkpoint, whose job has looked ahead through the whole log. "
        f"Leave it out, or {AFRESH}."
    )
