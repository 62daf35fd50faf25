"""One log of a call of `write`: where its checkpoint left it, and what is yet to be read."""

from collections.abc import Iterator
from dataclasses import replace

from engine._errors import InputError
from engine._plan.plan import Plan
from engine._plan.widening import with_awaited_columns
from engine._run.log import Log, options_that_look_ahead
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.unattended import LeapWatch, warn_if_nothing_fires
from engine._snapshot.state import Snapshot
from engine._sources.contract import Cursor, Needs, Piece
from engine._sources.files.source import FileSource
from engine._sources.listing import NoFiles, list_files
from engine._sources.opening import is_followed, named_files, open_source
from engine._sources.resuming import Bookmark, resume
from engine._sources.skipping import skipping
from engine._spec.options import Options


class Input:
    log: Log
    """Once it is open. With a checkpoint of files, it holds only those that are not finished."""
    cursor: Cursor | None = None
    """With a checkpoint. Tell it of the rows taken."""

    def __init__(self, job: Options, source: object, needs: Needs, resources: Resources) -> None:
        self._job, self._needs, self._resources = job, needs, resources
        self.files, self._source = named_files(source)
        self._emptiness: NoFiles | None = None
        try:
            self.locations = [] if self.files is None else list_files(self.files)
        except NoFiles as error:
            self.locations, self._emptiness = [], error
        self.follows = is_followed(source)
        self._leaps: LeapWatch | None = None

    def open(self, bookmark: Bookmark | None, snapshot: Snapshot | None, *, growing: bool) -> None:
        # The files of a folder that was followed may all have been removed.
        if self._emptiness and not (bookmark and bookmark.saved and bookmark.saved.get("follows")):
            raise InputError(str(self._emptiness))
        plan = None if snapshot is None else snapshot.plan
        needs = with_awaited_columns(self._job, self._needs, is_growing=growing)
        if plan is not None:
            needs = replace(needs, schema=plan.schema, as_in_format_2=not plan.conventions.settles_text)
        source = self.files or self._source
        if bookmark is not None:
            fixed = bool(options_that_look_ahead(self._job))
            self.cursor = resume(source, self.locations, needs, bookmark, fixed=fixed, growing=growing)
            source = self.cursor.source
        elif self.files is not None:
            source = FileSource(self.files, needs, self.locations)
        self.log = Log(self._job, open_source(source, needs), self._resources, plan)
        if growing or self.follows:
            warn_if_nothing_fires(self._job)
        if growing or self.follows or snapshot is not None:
            self._leaps = LeapWatch()
        self.first_watermark = None if snapshot is None or plan is None else snapshot.watermark
        self._taken = taken = 0 if snapshot is None or plan is None else snapshot.counts.rows
        self.rows_to_skip = taken if self.cursor is None or self.log.reordered else self.cursor.rows_to_skip(taken)

    @property
    def file_start(self) -> tuple[str | None, int]:
        """The file in whose middle the call goes on, with the number of its first row in the whole log."""
        if not self.rows_to_skip or not self.log.source.files or self.log.reordered:
            return None, 0
        return self.log.source.files[0].path, self._taken - self.rows_to_skip

    def pieces(self) -> Iterator[Piece]:
        """What is left to read."""
        return skipping(self.log.pieces(), self.rows_to_skip)

    def note(self, prepared: Prepared, watermark: int) -> str | None:
        """Of rows that have been taken. See `LeapWatch.see`."""
        if self.cursor is not None:
            self.cursor.take(prepared.chunk)
        return None if self._leaps is None else self._leaps.see(self.log.plan.timing, prepared, watermark)

    def probe(self) -> Plan | None:
        """See `Probe`."""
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
