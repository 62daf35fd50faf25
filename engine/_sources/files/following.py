"""Follows files and tables by listing them repeatedly. Each round of polling reads what is new."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep, time_ns
from typing import Any

import pyarrow as pa

from engine._errors import InputError, JobError, warn
from engine._sources.contract import Cursor, Needs, Piece, Source, SourceEvents, Waiting, piece_of_news
from engine._sources.description import Files
from engine._sources.files.cursor import FileCursor
from engine._sources.listing import NoSuchPath, list_files
from engine._sources.locations import Location

POLL_SECONDS = 0.1
HELD_SECONDS = 60
"""A file whose last row has been incomplete for this long gets a warning."""
_ATTEMPTS = 4


class FollowedFiles(Source, Cursor):
    """An endless source of files. It is its own cursor, as it must track its files even with no checkpoint."""

    waits = has_more = True

    def __init__(
        self,
        files: Files,
        needs: Needs,
        folder: Path = Path(),
        saved: dict[str, Any] | None = None,
        status: str | None = None,
    ) -> None:
        """If `needs` has no schema, this blocks until a file appears from which the types can be read."""
        self.source, self._files, self._needs, self._folder = self, files, needs, folder
        self._pause, self._is_behind = POLL_SECONDS, False
        self._listed: list[object] | None = None
        self._warned: set[str] = set()
        self._poll(lambda: saved, status)
        while not self._round.has_columns:
            self._warn_of_held_bytes()
            sleep(self._pause)
            self._poll(lambda: saved, status)
        first = self._round.source
        self.schema, self.files = first.schema, first.files
        self.guesses_types, self.declared_text = first.guesses_types, first.declared_text

    def widen(self, schema: pa.Schema) -> None:
        self._round.source.widen(schema)
        self.schema = self._round.source.schema

    def _poll(self, place: Callable[[], dict[str, Any] | None], status: str | None) -> bool:
        """List the files, begin a new round if anything has changed, and return whether it had.

        Errors are retried, because a file may move, or a table be in the middle of a commit, during the listing.
        """
        for attempt in range(1, _ATTEMPTS):
            try:
                return self._poll_once(place, status)
            except NoSuchPath:
                raise
            except InputError:
                sleep(attempt * POLL_SECONDS)
        return self._poll_once(place, status)

    def _poll_once(self, place: Callable[[], dict[str, Any] | None], status: str | None) -> bool:
        began = monotonic()
        locations = list_files(self._files)
        self._pause = max(POLL_SECONDS, monotonic() - began)  # Listing takes at most half of the time.
        if pipes := [each.name for each in locations if each.filesystem is None]:
            raise JobError(f"{pipes[0]} cannot be followed: a pipe is read as it comes. Remove follow (--follow).")
        versions = [each.table and (each.table.log.identity, each.table.log.version) for each in locations]
        listed: list[object] = [[each.mark for each in locations], versions]
        if listed == self._listed and not self._is_behind:
            return False
        cursor = FileCursor(
            self._files, locations, self._needs, self._folder, place(), status=status, fixed=False, growing=True
        )
        if cursor.has_columns:
            self.schema = cursor.source.schema
        self._round, self._listed = cursor, listed
        self._is_behind = any(each.size and each.name not in cursor.file_list.records for each in locations)
        return True

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        waiting, is_missing = Waiting(), False
        yield from self._pieces_of_round()
        while True:
            assert self.schema is not None
            if self._is_behind or is_missing:
                waiting.interrupt()
            # A reader looks at most one piece ahead, so it has consumed the round once it asks for the next piece.
            yield piece_of_news(self.schema, SourceEvents(waited=waiting.goes_on()))
            self._round.reach_end()
            self._warn_of_held_bytes()
            sleep(self._pause)
            self._needs = replace(self._needs, schema=self.schema)
            try:
                has_begun, is_missing = self._poll(self.to_json, None), False
            except NoSuchPath as error:
                if not is_missing:
                    warn(f"{error} The run waits for it to come back.", again=True)
                has_begun, is_missing = False, True
            if has_begun and self._round.unread:
                waiting.interrupt()
                yield from self._pieces_of_round()

    def _pieces_of_round(self) -> Iterator[Piece]:
        """Yield this round's pieces. A file that is removed before its turn is read if it comes back."""
        for location in self._round.unread:
            if location.part and location.is_local and not _can_open(location) and self._round.postpone(location.name):
                self._is_behind = True
            else:
                yield from self._round.source.pieces([location.name])

    def _warn_of_held_bytes(self) -> None:
        before = time_ns() - HELD_SECONDS * 10**9
        records = self._round.file_list.records
        held = {name for name, each in records.items() if each.held_back and (each.modified_ns or 0) <= before}
        for name in sorted(held - self._warned):
            warn(
                f"The last {records[name].held_back:,} bytes of {name} are left unread, because its last line or its "
                "footer is not whole. If files are finished though they end that way, set min_age (--min-age).",
                again=True,
            )
        self._warned = held

    def rows_to_skip(self, rows_taken: int) -> int:
        return self._round.rows_to_skip(rows_taken)

    def advance(self, file: str, rows: int, ends_file: bool = False) -> None:
        self._round.advance(file, rows, ends_file)

    def to_json(self) -> dict[str, Any]:
        return self._round.to_json()


def _can_open(location: Location) -> bool:
    try:
        location.open().close()
    except (OSError, InputError):
        return False
    return True
