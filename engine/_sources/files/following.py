"""Files that are followed: the folder is listed again and again, and each round reads what is new."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from engine._errors import JobError
from engine._sources.contract import Cursor, Needs, News, Piece, Source, Waiting, piece_of_news
from engine._sources.description import Files
from engine._sources.files.cursor import FileCursor
from engine._sources.listing import is_young, list_files
from engine._sources.locations import Location

POLL_SECONDS = 0.1


class FollowedFiles(Source, Cursor):
    """It must know which files it has read even with no checkpoint, so it is its own cursor."""

    waits = has_more = True

    def __init__(
        self,
        files: Files,
        needs: Needs,
        folder: Path = Path(),
        saved: dict[str, Any] | None = None,
        status: str | None = None,
    ) -> None:
        """Unless `needs` has the types, it waits for a file to tell them."""
        self.source, self._files, self._folder, self._pause = self, files, folder, POLL_SECONDS
        locations = self._list()
        while needs.schema is None and not any(each.size and not is_young(each, files) for each in locations):
            sleep(self._pause)
            locations = self._list()
        self._round = FileCursor(files, locations, needs, folder, saved, status=status, fixed=False)
        first, self._listed = self._round.source, locations
        self.schema, self.files = first.schema, first.files
        self.guesses_types, self.declared_text = first.guesses_types, first.declared_text
        self._needs = replace(needs, schema=first.schema)

    def _list(self) -> list[Location]:
        """Listing takes at most half of the time."""
        began = monotonic()
        locations = list_files(self._files)
        self._pause = max(POLL_SECONDS, monotonic() - began)
        for location in (each for each in locations if each.member is not None or each.filesystem is None):
            raise JobError(
                f"{location.name} cannot be followed: a table rewrites its files, and a pipe is read as it comes. "
                "Remove follow (--follow)."
            )
        return locations

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        assert self.schema is not None
        waiting = Waiting()
        yield from self._round.source.pieces()
        while True:
            # A reader looks at most one piece ahead, so when it asks for the one after this, it has taken the round.
            is_behind = any(
                each.size and each.name not in known for known in [self._round.names] for each in self._listed
            )
            if is_behind:
                waiting.interrupt()
            yield piece_of_news(self.schema, News(waited=waiting.goes_on()))
            self._round.reach_end()
            sleep(self._pause)
            before, self._listed = self._listed, self._list()
            if is_behind or [each.mark for each in before] != [each.mark for each in self._listed]:
                saved = self._round.to_json()
                self._round = FileCursor(
                    self._files, self._listed, self._needs, self._folder, saved, status=None, fixed=False
                )
                if self._round.has_more:
                    waiting.interrupt()
                    yield from self._round.source.pieces()

    def rows_to_skip(self, rows_taken: int) -> int:
        return self._round.rows_to_skip(rows_taken)

    def advance(self, file: str, rows: int, ends_file: bool = False) -> None:
        self._round.advance(file, rows, ends_file)

    def to_json(self) -> dict[str, Any]:
        return self._round.to_json()
