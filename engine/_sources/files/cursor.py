"""Tracks a checkpoint's position in an input of plain files and tables."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from engine._errors import AFRESH, InputError, StateError
from engine._sources.contract import Cursor, Needs
from engine._sources.description import Files
from engine._sources.files.file_list import FileList, new_input_error
from engine._sources.files.followed_list import FollowedFileList
from engine._sources.files.records import FileRecord, SavedPaths
from engine._sources.files.removed_files import RemovedFiles
from engine._sources.files.source import FileSource
from engine._sources.files.table_cursor import TableCursor, place_from_records
from engine._sources.files.table_records import check_unrelated, records_of_table
from engine._sources.locations import Location
from engine._sources.tables.history import reading_log
from engine._sources.tables.selection import TableInput


class FileCursor(Cursor):
    """A cursor in files and tables. `unread` lists this call's files in order, and only the first may be begun."""

    file_list: FileList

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
        growing: bool,
    ) -> None:
        """`status` is that of the last commit. See `resume` for `fixed` and `growing`."""
        self._files, self._needs, self._paths, self._fixed = files, needs, SavedPaths(checkpoint), fixed
        self._tables = {each.path: each for each in locations if each.table is not None}
        self._cursors: dict[str, TableCursor] = {}
        self._other_tables: list[dict[str, Any]] = []
        """The saved positions in tables that this call does not name."""
        plain = [each for each in locations if each.table is None]
        try:
            if files.follow or (saved and saved.get("follows")):
                removed = RemovedFiles(saved and saved.get("departed"))
                is_last = not (files.follow or growing)
                self.file_list = FollowedFileList(files, plain, self._paths, needs, removed, is_last_call=is_last)
            else:
                self.file_list = FileList(files, plain, self._paths, fixed=fixed)
            records = self._open_tables(saved)
            if saved is not None:
                self.file_list.restore(records, saved["sources"], interrupted=status == "running")
        except (LookupError, TypeError, ValueError) as error:
            raise StateError(f"The list of input in {checkpoint} is damaged. Bring it back, or {AFRESH}.") from error
        self._trackers: dict[str, FileList | TableCursor] = {}
        self.unread = self._in_order(locations)
        self._check_outside_tables()
        if status == "finished" and self.unread:
            raise StateError(
                f"The run in {checkpoint} has finished, and its windows are closed, so it cannot take the new file "
                f"{self.unread[0].name}. To add files later, use finish=False (--no-finish); for now, {AFRESH}."
            )
        self._passed = 0
        self.has_more = bool(self.unread) or any(each.has_moved for each in self._cursors.values())

    def _open_tables(self, saved: dict[str, Any] | None) -> list[FileRecord]:
        """Create a cursor for each table, and return the saved records of the files that belong to no table."""
        records = [FileRecord(**each) for each in saved["files"]] if saved else []
        self._other_tables = list(saved.get("tables", ())) if saved else []
        places = self._match_places()
        for path, location in self._tables.items():
            assert location.table is not None
            if path not in places and saved is not None:
                places[path], records = self._place_among(records, location, is_old="tables" not in saved)
            options = {"skip_changes": self._files.skip_changes, "fixed": self._fixed}
            place, order = places.get(path, {}), self._needs.time_order
            self._cursors[path] = TableCursor(location.table, self._paths.of(location), place, order, **options)
        if interrupted := [each["path"] for each in self._other_tables if each.get("is_behind")]:
            raise InputError(
                f"The last call was interrupted in the table {self._paths.shown(interrupted[0])}, which is missing "
                f"from the source. Name it again, or {AFRESH}."
            )
        return records

    def _match_places(self) -> dict[str, dict[str, Any]]:
        """Remove and return each named table's saved position. Paths match first, as copies share a table's id."""
        places = {}
        for by_path in True, False:
            for path, location in self._tables.items():
                assert location.table is not None
                log = location.table.log
                for place in self._other_tables:
                    has_id = (place["kind"], place["id"]) == (log.kind, log.identity)
                    has_path = place["path"] == self._paths.of(location)
                    if path not in places and has_id and (has_path if by_path else log.identity):
                        places[path] = place
                        self._other_tables.remove(place)
                        break
        for path, location in self._tables.items():
            if path not in places and any(each["path"] == self._paths.of(location) for each in self._other_tables):
                raise InputError(
                    f"{location.name} is another table than the checkpoint has read there. Its id differs, "
                    f"so it has been dropped and made again. Bring the old one back, or {AFRESH}."
                )
        return places

    def _place_among(
        self, records: list[FileRecord], location: Location, *, is_old: bool
    ) -> tuple[dict[str, Any], list[FileRecord]]:
        """Derive a table's position from any saved records of its files. Return it with the other records."""
        assert isinstance(location.table, TableInput)
        log, own, place = location.table.log, dict[str, FileRecord](), dict[str, Any]()
        listed = {each.path for each in self.file_list.records.values()}
        if unlisted := [each for each in records if each.path not in listed]:
            with reading_log(log, log.store):
                own, has_forgotten = records_of_table(log, self._paths.of(location), unlisted, self._paths)
                place = place_from_records(log, own)
            if is_old and has_forgotten and not own and len(self._tables) == 1:
                check_unrelated(log, unlisted, self._paths)
        if self._fixed and not own:
            raise new_input_error(location.name)
        adopted = {each.path for each in own.values()}
        return place, [each for each in records if each.path not in adopted]

    def _in_order(self, locations: Sequence[Location]) -> list[Location]:
        """Return the unread files in reading order, and note which list or table cursor tracks each."""
        plain, unread = self.file_list.unread(), list[Location]()
        for location in locations:
            if location.table is not None:
                parts = self._cursors[location.path].unread()
                self._trackers |= dict.fromkeys(parts, self._cursors[location.path])
                unread += parts.values()
            elif location.name in plain:
                self._trackers[location.name] = self.file_list
                unread.append(plain[location.name])
        if len(self._trackers) < len(unread):
            raise InputError("The source names a file twice: by itself or in one table, and in a table. Name it once.")

        def urgency(each: Location) -> tuple[bool, bool]:
            """Put a begun file first. The rest of a rotated file comes before the file that took its name."""
            return not self._trackers[each.name].is_begun(each.name), not (each.part and each.part.start)

        return sorted(unread, key=urgency)

    def _check_outside_tables(self) -> None:
        """Refuse a plain file within a table that was read earlier, because its rows may have been read."""
        folders = tuple(f"{each['path']}/" for each in self._other_tables)
        for each in self.unread:
            if folders and each.member is None and self._paths.of(each).startswith(folders):
                raise InputError(
                    f"{each.name} lies in a table that the checkpoint has read by its log, so its rows may count "
                    f"twice. Name the table's folder, or {AFRESH}."
                )

    @property
    def has_columns(self) -> bool:
        """Whether `source` can be opened."""
        return bool(self.unread or self._tables) or self._needs.schema is not None

    @cached_property
    def source(self) -> FileSource:  # type: ignore[override]
        idle = [
            each.table.log for path, each in self._tables.items() if each.table and not self._cursors[path].unread()
        ]
        return FileSource(self._files, self._needs, [*self.unread, *map(Location.of_table, idle)])

    def rows_to_skip(self, rows_taken: int) -> int:
        return self._trackers[self.unread[0].name].rows_taken(self.unread[0].name) if self.unread else 0

    def postpone(self, name: str) -> bool:
        """Leave a plain file for a later cursor unless it has been begun, and return whether it was left."""
        if self._trackers[name] is not self.file_list or self.file_list.is_begun(name):
            return False
        del self._trackers[name]
        return True

    def advance(self, file: str, rows: int, ends_file: bool = False) -> None:
        """Record that rows of `file` were consumed, which implies that all files before it are finished."""
        while self.unread[self._passed].name != file:
            self._finish(self.unread[self._passed].name)
            self._passed += 1
        self._trackers[file].advance(file, rows)
        if ends_file:
            self._finish(file)

    def _finish(self, name: str) -> None:
        if name in self._trackers:
            self._trackers[name].finish(name)

    def reach_end(self) -> None:
        for location in self.unread:
            self._finish(location.name)

    def to_json(self) -> dict[str, Any]:
        tables = [*self._other_tables, *(each.to_json() for each in self._cursors.values())]
        return self.file_list.to_json() | {"tables": tables}
