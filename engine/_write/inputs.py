"""One log of a call of `write`: where its checkpoint left it, and what is yet to be read."""

from collections.abc import Iterator
from dataclasses import replace

from engine._errors import InputError
from engine._plan.needs import needs_of
from engine._plan.plan import Plan
from engine._plan.widening import with_awaited_columns
from engine._run.job_sources import option_that_looks_ahead
from engine._run.log import Log
from engine._run.log_state import LogState
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.unattended import LeapWatch, warn_if_nothing_fires
from engine._sources.contract import Cursor, Piece
from engine._sources.files.source import FileSource
from engine._sources.listing import NoFiles, list_files
from engine._sources.opening import is_followed, named_files, open_source
from engine._sources.resuming import SavedCursor, resume
from engine._sources.skipping import for_checkpoints, skipping
from engine._spec.options import Options


class Input:
    log: Log
    """The open log. With a checkpoint of files, it holds only those that are not finished."""
    cursor: Cursor | None = None
    """The place in the input, if there is a checkpoint. It must be told of the rows that are taken."""

    def __init__(self, job: Options, source: object, resources: Resources) -> None:
        self._job, self._needs, self._resources = job, needs_of(job, resources.threads), resources
        self.files, self._source = named_files(source)
        self._emptiness: NoFiles | None = None
        try:
            self.locations = [] if self.files is None else list_files(self.files)
        except NoFiles as error:
            self.locations, self._emptiness = [], error
        self.follows = is_followed(source)
        self._leaps: LeapWatch | None = None

    def open(self, saved_cursor: SavedCursor | None, saved: LogState | None, *, growing: bool) -> None:
        # The files of a folder that was followed may all have been removed.
        if self._emptiness and not (saved_cursor and saved_cursor.saved and saved_cursor.saved.get("follows")):
            raise InputError(str(self._emptiness))
        plan = saved.plan if saved is not None and saved.is_typed else None
        needs = with_awaited_columns(self._job, self._needs, is_growing=growing)
        if plan is not None:
            needs = replace(needs, schema=plan.schema, as_in_format_2=not plan.conventions.settles_text)
        source = self.files or self._source
        if saved_cursor is not None:
            fixed = option_that_looks_ahead(self._job) is not None
            self.cursor = resume(source, self.locations, needs, saved_cursor, fixed=fixed, growing=growing)
            source = self.cursor.source
        elif self.files is not None:
            source = FileSource(self.files, needs, self.locations)
        self.log = Log(self._job, open_source(source, needs), self._resources, plan)
        if growing or self.follows:
            warn_if_nothing_fires(self._job)
        if growing or self.follows or saved is not None:
            self._leaps = LeapWatch()
        self._taken = taken = 0 if saved is None else saved.counts.rows
        self.rows_to_skip = taken if self.cursor is None or self.log.reordered else self.cursor.rows_to_skip(taken)

    @property
    def file_start(self) -> tuple[str | None, int]:
        """The file in whose middle the call goes on, with the number of its first row in the whole log."""
        if not self.rows_to_skip or not self.log.source.files or self.log.reordered:
            return None, 0
        return self.log.source.files[0].path, self._taken - self.rows_to_skip

    def pieces(self) -> Iterator[Piece]:
        """Yield what is left to read."""
        return skipping(self.log.pieces(), self.rows_to_skip)

    def pieces_for_checkpoints(self, every: int | None) -> Iterator[Piece]:
        """Yield what is left to read, cut so that a checkpoint can fall after `every` so many rows."""
        return self.log.pieces() if self.cursor is None else for_checkpoints(self.pieces(), every)

    def note(self, prepared: Prepared, watermark: int) -> str | None:
        """Move the cursor past rows that have been taken. Return a message if the watermark has leapt."""
        if self.cursor is not None:
            self.cursor.take(prepared.chunk)
        return None if self._leaps is None else self._leaps.see(self.log.plan.timing, prepared, watermark)

    def probe(self) -> Plan | None:
        """Plan the job afresh on the log, for an upgrade that must learn what new columns hold."""
        if self._emptiness:
            return None
        source = self._source if self.files is None else FileSource(self.files, self._needs, self.locations)
        log = Log(
            self._job.replace(order="input", align=None),
            open_source(source, self._needs),
            Resources(),
            is_new_run=False,
        )
        return None if log.source.schema is None else log.plan
