"""One call of `Job.write`: its folders, what it resumes from, and what it has yet to read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from engine._errors import JobError
from engine._plan.needs import needs_of
from engine._run.log import Log, options_that_look_ahead
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.runtime import State
from engine._snapshot.checks import MOST_COUNT
from engine._snapshot.state import Snapshot, write_snapshot
from engine._sources.contract import Cursor, Piece
from engine._sources.files.source import FileSource
from engine._sources.listing import list_files
from engine._sources.opening import named_files
from engine._sources.resuming import Bookmark, resume
from engine._sources.skipping import skipping
from engine._spec.options import Options
from engine._spec.quantities import parse_count
from engine._write.folder import Folder
from engine._write.manifest import Status
from engine._write.places import check_apart, parse_folder
from engine._write.tables import TABLES, Staged, check_writable, write_empty


@dataclass(frozen=True)
class Request:
    out: Path
    overwrite: bool
    checkpoint: Path | None
    checkpoint_every: int | None
    finish: bool

    @classmethod
    def parse(cls, job: Options, out: object, overwrite: bool, checkpoint: object, every: object, finish: bool) -> Self:
        if checkpoint is None and (every is not None or not finish):
            name = "checkpoint_every" if finish else "finish=False (--no-finish)"
            raise JobError(f"{name} needs a folder to keep the open windows in. Add checkpoint=DIR (--checkpoint).")
        for name in () if finish else options_that_look_ahead(job):
            raise JobError(
                f"{name} looks ahead through the whole log, and with finish=False some of the log is yet to come. "
                "Remove one of the two."
            )
        return cls(
            parse_folder(out, "out"),
            overwrite,
            None if checkpoint is None else parse_folder(checkpoint, "checkpoint"),
            None if every is None else parse_count(every, "checkpoint_every", MOST_COUNT),
            finish,
        )


class Call:
    """Within `with`, the folders are locked and every attribute is set."""

    log: Log
    """With a checkpoint of files, it holds only those that are not finished."""
    snapshot: Snapshot | None = None
    """The state to go on from."""
    cursor: Cursor | None = None
    """With a checkpoint. Tell it of the rows taken."""

    def __init__(self, job: Options, source: object, request: Request, resources: Resources) -> None:
        self.job, self.request, self.resources = job, request, resources
        self.folder = Folder(job, request.out, request.checkpoint, overwrite=request.overwrite)
        self._files, self._source = named_files(source)
        self._locations = [] if self._files is None else list_files(self._files)
        check_apart(request.out, request.checkpoint, self._files, self._locations)

    def __enter__(self) -> Self:
        # A mistake in a new run leaves no folder behind.
        fresh = not self.folder.has_checkpoint
        if fresh:
            with self.folder.writing():
                self.folder.check_vacant()
            self._open()
        self.folder.__enter__()
        try:
            if self.folder.last is not None:
                self.snapshot = Snapshot(self.job, self.folder.read_snapshot())
            if self.snapshot is not None or not fresh:
                self._open()
        except BaseException:
            self.folder.__exit__()
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        self.folder.__exit__()

    def _open(self) -> None:
        job, last, request = self.job, self.folder.last, self.request
        plan = None if self.snapshot is None else self.snapshot.plan
        needs = replace(needs_of(job, self.resources.threads), schema=None if plan is None else plan.schema)
        source = self._files or self._source
        if request.checkpoint is not None:
            bookmark = Bookmark(request.checkpoint, *((None, None) if last is None else (last.input, last.status)))
            fixed = bool(options_that_look_ahead(job))
            self.cursor = resume(source, self._locations, needs, bookmark, fixed=fixed, growing=not request.finish)
            source = self.cursor.source
        elif self._files is not None:
            source = FileSource(self._files, needs, self._locations)
        self.log = Log(job, source, self.resources.threads, plan)
        check_writable(self.log.plan)
        taken = 0 if self.snapshot is None else self.snapshot.counts.rows
        self.rows_to_skip = taken if self.cursor is None or self.log.reordered else self.cursor.rows_to_skip(taken)

    @property
    def is_done(self) -> bool:
        """Whether an earlier call has left this one nothing to do."""
        status = None if self.folder.last is None else self.folder.last.status
        more = self.request.finish or (self.cursor is not None and self.cursor.has_more)
        return status == "finished" or (status == "waiting" and not more)

    def saved_stats(self) -> Stats:
        assert self.snapshot is not None and self.folder.last is not None
        runtime = self.snapshot.restore(Resources())
        runtime.close()
        return replace(runtime.stats, state_bytes=self.folder.last.stats.get("state_bytes", 0))

    @property
    def file_start(self) -> tuple[str | None, int]:
        """The file in whose middle the call goes on, with the number of its first row in the whole log."""
        if self.snapshot is None or not self.rows_to_skip or not self.log.source.files or self.log.reordered:
            return None, 0
        return self.log.source.files[0].path, self.snapshot.counts.rows - self.rows_to_skip

    def pieces(self) -> Iterator[Piece]:
        """What is left to read."""
        return skipping(self.log.pieces(), self.rows_to_skip)

    def commit(self, staged: Staged, stats: Stats, state: State | None, *, end: bool) -> None:
        """With `end`, all the input has been read and, if `request.finish`, all windows have fired."""
        status: Status = "running" if not end else "finished" if self.request.finish else "waiting"
        if end:
            # A table with no files gets an empty one, so that its readers find the columns.
            written = {name.partition("/")[0] for name in (self.folder.last.output if self.folder.last else ())}
            with self.folder.writing():
                for table in set(TABLES) - written:
                    staged[table] = staged[table] or [write_empty(self.folder.staging, self.log.plan, table)]
        if self.cursor is None or state is None:
            self.folder.commit(staged, stats)
            return
        if end:
            self.cursor.reach_end()
        save = partial(write_snapshot, plan=self.log.plan, state=state)
        self.folder.commit(staged, stats, status, save, self.cursor.to_json())
