"""One call of `Job.write`: its folders, what it resumes from, and what it has yet to read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from engine._errors import InputError, JobError, StateError
from engine._plan.inputs import needs_of
from engine._run.replay import Log, options_that_look_ahead
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._snapshot.checks import MOST_COUNT
from engine._snapshot.state import Capture, Snapshot
from engine._sources.contract import Piece
from engine._sources.files.cursor import Ledger, table_checksum
from engine._sources.files.source import FileSource
from engine._sources.listing import Location, list_files
from engine._sources.memory import TableSource
from engine._sources.opening import named_files, open_source
from engine._spec.options import Options
from engine._spec.quantities import parse_count
from engine._write.cursor import skipping
from engine._write.folder import AFRESH, Folder
from engine._write.manifest import Status
from engine._write.places import check_apart, parse_folder
from engine._write.tables import TABLES, check_writable

DEFAULT_ROWS, DEFAULT_ROWS_PER_WINDOW = 25_000_000, 100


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
    ledger: Ledger | None = None
    """With a checkpoint of files. Tell it of the rows taken, unless `log.reordered`."""

    def __init__(self, job: Options, source: object, request: Request, resources: Resources) -> None:
        self.job, self.request, self.resources = job, request, resources
        self.folder = Folder(job, request.out, request.checkpoint, overwrite=request.overwrite)
        self._files, self._source = named_files(source)
        self._locations = [] if self._files is None else list_files(self._files.paths)
        self._table: dict[str, Any] = {}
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
        job, last, checkpoint = self.job, self.folder.last, self.request.checkpoint
        plan = None if self.snapshot is None else self.snapshot.plan
        needs = needs_of(job, self.resources.threads)
        if last is not None and ("files" in last.input) != (self._files is not None):
            was = "files" if "files" in last.input else "a table"
            raise InputError(f"The checkpoint in {checkpoint} was made from {was}. Give the same source, or {AFRESH}.")
        if self._files is None:
            source = open_source(self._source, needs)
            if checkpoint is not None:
                self._identify_table(source)
        else:
            locations = self._locations if checkpoint is None else self._unread_files(checkpoint)
            source = FileSource(self._files, replace(needs, schema=None if plan is None else plan.schema), locations)
        self.log = Log(job, source, self.resources.threads, plan)
        check_writable(self.log.plan)

    def _identify_table(self, source: object) -> None:
        if not self.request.finish:
            raise JobError(
                "finish=False goes on with new files, and this source is not files. "
                "Save each increment as a file, or use job.start() and stream.snapshot()."
            )
        if not isinstance(source, TableSource):
            raise _read_once()
        self._table = {"rows": source.size, "crc32": table_checksum(source.table)}
        if self.folder.last is not None and self.folder.last.input != self._table:
            raise InputError(f"The table has changed since the checkpoint read it. Give the same table, or {AFRESH}.")

    def _unread_files(self, checkpoint: Path) -> Sequence[Location]:
        assert self._files is not None
        if any(location.filesystem is None for location in self._locations):
            raise _read_once()
        last = self.folder.last
        try:
            self.ledger = Ledger(
                self._files,
                self._locations,
                checkpoint,
                None if last is None else last.input,
                interrupted=last is not None and last.status == "running",
                fixed=bool(options_that_look_ahead(self.job)),
            )
        except (LookupError, TypeError) as error:
            raise StateError(f"The list of input in {checkpoint} is damaged. Bring it back, or {AFRESH}.") from error
        if last is not None and last.status == "finished" and self.ledger.unread:
            raise StateError(
                f"The run in {checkpoint} has finished, and its windows are closed, so it cannot take the new file "
                f"{self.ledger.unread[0].name}. To add files later, use finish=False (--no-finish); for now, {AFRESH}."
            )
        return self.ledger.unread

    @property
    def is_done(self) -> bool:
        """Whether an earlier call has left this one nothing to do."""
        status = None if self.folder.last is None else self.folder.last.status
        more = self.request.finish or (self.ledger is not None and bool(self.ledger.unread))
        return status == "finished" or (status == "waiting" and not more)

    def saved_stats(self) -> Stats:
        assert self.snapshot is not None and self.folder.last is not None
        runtime = self.snapshot.restore(Resources())
        runtime.close()
        return replace(runtime.stats, state_bytes=self.folder.last.stats.get("state_bytes", 0))

    def pieces(self) -> Iterator[Piece]:
        """What is left to read, as of the last checkpoint. Call it before telling the ledger anything."""
        rows = self.snapshot.counts["rows"] if self.snapshot else 0
        if self.ledger is not None and self.log.reordered is None:
            rows = self.ledger.rows_read(self.ledger.unread[0].name) if self.ledger.unread else 0
        return skipping(self.log.pieces(), rows)

    def interval(self, open_windows: int) -> int:
        """The rows between checkpoints. A checkpoint's cost follows the size of the state, and so does the default."""
        return self.request.checkpoint_every or max(DEFAULT_ROWS, DEFAULT_ROWS_PER_WINDOW * open_windows)

    @property
    def tables_without_files(self) -> set[str]:
        """At the end of a call each gets an empty file, so that its readers find the columns."""
        written = self.folder.last.output if self.folder.last else ()
        return set(TABLES) - {name.partition("/")[0] for name in written}

    def commit(self, staged: Mapping[str, Sequence[Path]], stats: Stats, state: Capture | None, *, end: bool) -> None:
        """With `end`, all the input has been read and, if `request.finish`, all windows have fired."""
        status: Status = "running" if not end else "finished" if self.request.finish else "waiting"
        if end and self.ledger is not None:
            self.ledger.note_end()
        self.folder.commit(staged, stats, status, state, self._table if self.ledger is None else self.ledger.to_json())


def _read_once() -> JobError:
    return JobError(
        "A checkpoint resumes by reading the source again, and this source can be read only once. "
        "Save it to files, or use job.start() and stream.snapshot()."
    )
