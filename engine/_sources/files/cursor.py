"""Which input a checkpoint has read, and whether that is still the input at hand."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from engine._errors import AFRESH, InputError, StateError
from engine._sources.contract import Cursor, Needs
from engine._sources.description import Files
from engine._sources.files.source import FileSource
from engine._sources.listing import is_young
from engine._sources.locations import Location, local_path, reading, real


@dataclass
class _FileRecord:
    path: str
    """A URI, or a path from the checkpoint's folder, so that the two can move together."""
    size: int
    modified_ns: int | None
    status: Literal["unread", "begun", "read", "retired"] = "unread"
    """A retired file was read, and the source has since stopped naming it."""
    rows: int = 0
    ends: int | None = None
    """The checksum of its first and last bytes, once it has given rows. It tells a moved or copied file."""
    deleted: int = 0
    """How many of its rows its table has deleted."""

    @classmethod
    def of(cls, path: str, file: Location) -> Self:
        return cls(path, file.size, file.modified_ns, deleted=0 if file.member is None else len(file.member.deleted))

    @property
    def stamp(self) -> tuple[int, int | None, int]:
        return self.size, self.modified_ns, self.deleted


def _without_old_names(locations: Sequence[Location]) -> list[Location]:
    """A listing can show a file that is being moved under both its names."""
    stamps = Counter((each.size, each.modified_ns) for each in locations)
    return [
        each
        for each in locations
        if stamps[each.size, each.modified_ns] == 1 or not each.is_local or os.path.lexists(each.path)
    ]


class FileCursor(Cursor):
    """`unread` are the files that this call must read, in order. Only the first may have been begun."""

    def __init__(
        self,
        files: Files,
        locations: Sequence[Location],
        needs: Needs,
        checkpoint: Path,
        saved: dict[str, Any] | None,
        *,
        status: str | None,
        fixed: bool,
    ) -> None:
        """`status` is the checkpoint's. A job that looks ahead has seen every file, so for it they are `fixed`."""
        self._checkpoint, self._fixed = real(checkpoint), fixed
        locations = _without_old_names(locations) if files.follow else locations
        self._sources = [self._source_path(given) for given in files.paths]
        self._locations = {location.name: location for location in locations}
        if len(self._locations) < len(locations):
            raise InputError("Two of the source's files have the same name. Name each by a path of its own.")
        self._entries = {each.name: _FileRecord.of(self._path_of(each), each) for each in locations}
        self._retired: list[_FileRecord] = []
        self._follows = files.follow
        self._has_followed = files.follow or bool(saved and saved.get("follows"))
        try:
            if saved is not None:
                self._recall(saved, status == "running")
        except (LookupError, TypeError) as error:
            raise StateError(f"The list of input in {checkpoint} is damaged. Bring it back, or {AFRESH}.") from error
        if files.follow:
            self._leave_unripe(files)
        unread = [each for each in self._locations.values() if self._entries[each.name].status != "read"]
        self.unread = sorted(unread, key=lambda each: self._entries[each.name].status != "begun")
        if status == "finished" and self.unread:
            raise StateError(
                f"The run in {checkpoint} has finished, and its windows are closed, so it cannot take the new file "
                f"{self.unread[0].name}. To add files later, use finish=False (--no-finish); for now, {AFRESH}."
            )
        self._passed, self.has_more = 0, bool(self.unread)
        self.source = FileSource(files, needs, self.unread)

    def _leave_unripe(self, files: Files) -> None:
        """Any other may be moved or removed as soon as it has been read, so its ends are noted now."""
        for name, location in list(self._locations.items()):
            if self._entries[name].status == "unread" and (not location.size or is_young(location, files)):
                del self._entries[name], self._locations[name]
            else:
                self._ends_of(name)

    @property
    def names(self) -> set[str]:
        """Of all the files that it has taken on."""
        return set(self._entries)

    def _source_path(self, given: str) -> str:
        path = local_path(given)
        # A URI may hold credentials.
        return given.rpartition("@")[2].partition("?")[0] if path is None else self._relative(path)

    def _path_of(self, location: Location) -> str:
        return self._relative(location.path) if location.is_local else location.name

    def _relative(self, path: str | Path) -> str:
        return os.path.relpath(real(path), self._checkpoint)

    def _shown(self, entry: _FileRecord) -> str:
        return entry.path if "://" in entry.path else os.path.normpath(self._checkpoint / entry.path)

    def _recall(self, saved: dict[str, Any], interrupted: bool) -> None:
        new = dict(self._entries)
        absent = self._take_moved(self._take_unchanged([_FileRecord(**each) for each in saved["files"]], new), new)
        # A call that names only new files makes no claim about the old ones.
        same_source = (
            interrupted or len(new) < len(self._entries) or not set(saved["sources"]).isdisjoint(self._sources)
        )
        new_paths = {entry.path for entry in new.values()}
        for entry in absent:
            if entry.path in new_paths:
                if (entry.status in ("read", "begun")) if self._follows else (entry.rows or self._fixed):
                    raise InputError(
                        f"{self._shown(entry)} has changed since the checkpoint read it: its size, its time of "
                        "modification or its deleted rows differ. Put new rows in new files. "
                        f"Bring this one back as it was, or {AFRESH}."
                    )
            elif entry.status in ("read", "retired") and self._has_followed:
                # A listing can miss a file that is being moved, so it is forgotten only at the second.
                if entry.status == "read" or self._may_exist(entry, saved["sources"]):
                    self._retired.append(replace(entry, status="retired"))
            elif same_source and entry.size and entry.status != "retired":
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
        if not self._follows:
            self._check_copies(new)

    def _may_exist(self, entry: _FileRecord, earlier_sources: list[str]) -> bool:
        """Of one that is not listed. A later call may name it again."""
        return earlier_sources != self._sources if "://" in entry.path else os.path.lexists(self._shown(entry))

    def _take_unchanged(self, entries: list[_FileRecord], new: dict[str, _FileRecord]) -> list[_FileRecord]:
        """Takes the files that `entries` describe out of `new`, and gives the entries that are left."""
        names = {(each.path, each.stamp): name for name, each in new.items()}
        left = []
        for entry in entries:
            if name := names.pop((entry.path, entry.stamp), None):
                self._adopt(name, entry, new)
            else:
                left.append(entry)
        return left

    def _take_moved(self, entries: list[_FileRecord], new: dict[str, _FileRecord]) -> list[_FileRecord]:
        alike = defaultdict(list)
        for name, each in new.items():
            alike[each.stamp].append(name)
        left = []
        for entry in entries:
            names = (name for name in alike[entry.stamp] if name in new and self._is(name, entry))
            if name := next(names, ""):
                self._adopt(name, entry, new)
            else:
                left.append(entry)
        return left

    def _is(self, name: str, entry: _FileRecord) -> bool:
        if entry.ends is None:
            return os.path.basename(name) == os.path.basename(entry.path)
        return self._ends_of(name) == entry.ends

    def _adopt(self, name: str, entry: _FileRecord, new: dict[str, _FileRecord]) -> None:
        status = "read" if entry.status == "retired" else entry.status
        self._entries[name] = replace(entry, path=new.pop(name).path, status=status)

    def _check_copies(self, new: dict[str, _FileRecord]) -> None:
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
            with reading(name), self._locations[name].open() as file:
                entry.ends = self._locations[name].checksum_of_ends(file)
        return entry.ends

    def rows_to_skip(self, rows_taken: int) -> int:
        return self._entries[self.unread[0].name].rows if self.unread else 0

    def advance(self, file: str, rows: int, ends_file: bool = False) -> None:
        """The files before this one have been read."""
        while self.unread[self._passed].name != file:
            self._entries[self.unread[self._passed].name].status = "read"
            self._passed += 1
        self._ends_of(file)
        self._entries[file].rows += rows
        self._entries[file].status = "read" if ends_file else "begun"

    def reach_end(self) -> None:
        for location in self.unread:
            self._entries[location.name].status = "read"

    def to_json(self) -> dict[str, Any]:
        entries = [*self._retired, *self._entries.values()]
        return {"sources": self._sources, "files": [dict(vars(entry)) for entry in entries]} | (
            {"follows": True} if self._has_followed else {}
        )
