"""One call of `write`: its folders, its logs, and what it resumes from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Generic, Self, TypeVar

import numpy as np
import pyarrow as pa

from engine._errors import AFRESH, FloodmarkError, JobError, warn
from engine._plan.needs import needs_of
from engine._plan.timing import END, UNSET
from engine._run.log import options_that_look_ahead
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.results import Stats, with_this_call
from engine._run.runtime import State
from engine._run.unattended import warn_of_late_rows
from engine._snapshot.checks import MOST_COUNT
from engine._snapshot.pages import Pages, PageWriter
from engine._snapshot.state import Snapshot, write_snapshot
from engine._sources.locations import parse_folder
from engine._sources.resuming import Bookmark
from engine._spec.changes import note_upgrade
from engine._spec.options import Options, describe
from engine._spec.quantities import Duration, parse_count, parse_span
from engine._write.folder import Folder
from engine._write.history import GoingOn
from engine._write.inputs import Input
from engine._write.manifest import Status
from engine._write.places import check_apart
from engine._write.removed_input import check_rereadable
from engine._write.tables import Staged, check_writable, write_empty

Kept = TypeVar("Kept")
Account = TypeVar("Account")


@dataclass(frozen=True)
class Request:
    out: Path
    overwrite: bool
    checkpoint: Path | None
    checkpoint_every: int | None
    """In rows."""
    finish: bool
    checkpoint_seconds: float | None = None
    wishes: GoingOn = field(default_factory=GoingOn)

    def going_on(self, upgrade: bool, keep: object, rewind_to: object) -> Self:
        given = {"upgrade": upgrade or None, "keep_checkpoints": keep, "rewind_to": rewind_to}
        name = next((name for name, value in given.items() if value is not None), None)
        if name is not None and self.checkpoint is None:
            raise JobError(
                f"{name} (--{name.replace('_', '-')}) applies to a checkpoint. Add checkpoint=DIR (--checkpoint)."
            )
        counts = (
            None if given[name] is None else parse_count(given[name], name, MOST_COUNT) for name in list(given)[1:]
        )
        return replace(self, wishes=GoingOn(upgrade, *counts))

    @classmethod
    def parse(
        cls, jobs: Sequence[Options], out: object, overwrite: bool, checkpoint: object, every: object, finish: bool
    ) -> Self:
        if checkpoint is None and (every is not None or not finish):
            name = "checkpoint_every" if finish else "finish=False (--no-finish)"
            raise JobError(f"{name} needs a folder to keep the open windows in. Add checkpoint=DIR (--checkpoint).")
        if not finish and (name := next(chain.from_iterable(map(options_that_look_ahead, jobs)), "")):
            raise JobError(
                f"{name} looks ahead through the whole log, and with finish=False some of the log is yet to come. "
                "Remove one of the two."
            )
        is_time = isinstance(every, timedelta | np.timedelta64 | Duration) or (
            isinstance(every, str) and every.strip()[-1:].isalpha()
        )
        return cls(
            parse_folder(out, "out"),
            overwrite,
            None if checkpoint is None else parse_folder(checkpoint, "checkpoint"),
            None if every is None or is_time else parse_count(every, "checkpoint_every", MOST_COUNT),
            finish,
            parse_span(every, "checkpoint_every").nanos / 1e9 if is_time else None,
        )


class Call(ABC, Generic[Kept, Account]):
    """Within `with`, the folders are locked and the inputs open. `Kept` is a run's state, and `Account` its stats."""

    def __init__(self, job: dict[str, str], inputs: Sequence[Input], request: Request, resources: Resources) -> None:
        self.inputs, self.request, self.resources = inputs, request, resources
        self.follows = any(each.follows for each in inputs)
        if self.follows and request.checkpoint is None:
            raise JobError("A log that is followed has no end at which to publish. Add checkpoint=DIR (--checkpoint).")
        self.folder = Folder(
            job, request.out, request.checkpoint, request.wishes, overwrite=request.overwrite, follows=self.follows
        )
        for each in inputs:
            check_apart(request.out, request.checkpoint, each.files, each.locations)

    @abstractmethod
    def open(self, saved: tuple[bytes, Pages] | None, places: Any) -> None:
        """Open the inputs, from the last checkpoint's snapshot and what `places` gave for it."""

    @abstractmethod
    def places(self) -> dict[str, Any]:
        """Where the cursors stand, as JSON."""

    @abstractmethod
    def no_results(self) -> Mapping[str, pa.Table]:
        """Each table of the output, empty."""

    @abstractmethod
    def save(self, file: BinaryIO, pages: PageWriter, state: Kept) -> None: ...

    @abstractmethod
    def saved_stats(self) -> Account: ...

    @abstractmethod
    def judge(self, stats: Account) -> None:
        """Warn of what the call's last account shows."""

    def account(self, stats: Account) -> Account:
        return stats if self.request.checkpoint is None else with_this_call(stats, self.folder.before)

    def idle_stats(self) -> Account:
        """Carry out a call that `is_done`. Its rewind takes effect only once the saved state has been loaded."""
        declared = {name: table.schema for name, table in self.no_results().items()}
        stats = self.account(self.saved_stats())
        self.folder.commit_without_rows(declared)
        return stats

    def bookmark(self, place: dict[str, Any] | None) -> Bookmark | None:
        folder, last = self.request.checkpoint, self.folder.last
        return None if folder is None else Bookmark(folder, place, None if last is None else last.status)

    def __enter__(self) -> Self:
        # A mistake in a new run leaves no folder behind.
        fresh = not self.folder.has_checkpoint
        if fresh:
            self.folder.check()
            self._open()
        self.folder.__enter__()
        try:
            if self.folder.last is not None or not fresh:
                self._open()
            self.folder.begin()
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, *trace: object) -> None:
        if isinstance(error, FloodmarkError) and self.folder.last is not None and self.request.checkpoint is not None:
            note_upgrade(error)
        self.folder.__exit__()

    def take(self, read: Input, prepared: Prepared, watermark: int) -> None:
        """These rows have been taken, and have brought the log's watermark there."""
        number, history = self.inputs.index(read), self.folder.history
        history.see(number, len(prepared.times.events), _in_nanos(read, watermark))
        if (leap := read.note(prepared, watermark)) is None:
            return
        call = history.note_leap(number, self.folder.last)
        back = f"go back to before it with rewind_to={call} and upgrade=True (--rewind-to {call} --upgrade)"
        afresh = f"rewind to a call before it with upgrade=True (--upgrade), if floodmark state shows one, or {AFRESH}"
        warn(
            f"{leap} If a wrong time moved it, guard the job with valid_range, max_future or confirm_rows, "
            f"and {back if call else afresh}.",
            again=True,
        )

    def _open(self) -> None:
        last = self.folder.last
        self.open(None if last is None else self.folder.read_snapshot(), None if last is None else last.input)
        check_writable(self.no_results())
        for number, each in enumerate(self.inputs):
            self.folder.history.see(number, 0, _in_nanos(each, each.first_watermark))
        if self.folder.is_rewinding:
            checkpoint, committed = self.request.checkpoint, self.folder.committed
            assert checkpoint is not None and committed is not None and last is not None
            for side, each in zip(last.places, self.inputs, strict=True):
                check_rereadable(checkpoint, committed, last, side, each)

    @property
    def is_done(self) -> bool:
        """Whether an earlier call has left this one nothing to do."""
        status = None if self.folder.last is None else self.folder.last.status
        more = self.request.finish or any(each.cursor is not None and each.cursor.has_more for each in self.inputs)
        return status == "finished" or (status == "waiting" and not more and not self.folder.has_changed)

    def commit(self, staged: Staged, stats: Account, state: Kept | None, *, end: bool) -> None:
        """With `end`, all the input has been read and, if `request.finish`, all windows have fired."""
        status: Status = "running" if not end else "finished" if self.request.finish else "waiting"
        stats = self.account(stats)
        tables, last = self.no_results() if end else {}, self.folder.last
        with self.folder.writing():
            for name, table in tables.items():
                # A table with no files gets an empty one, so that its readers find the columns.
                if not staged.get(name) and not (last and last.counts[name]):
                    staged[name] = [write_empty(self.folder.staging, table)]
        declared = {name: table.schema for name, table in tables.items()}
        if state is None:
            self.folder.commit(staged, declared, stats)
            return
        for cursor in (each.cursor for each in self.inputs if end and each.cursor is not None):
            cursor.reach_end()
        self.folder.commit(staged, declared, stats, status, partial(self.save, state=state), self.places())


def _in_nanos(read: Input, watermark: int | None) -> int | None:
    return None if watermark is None or watermark in (UNSET, END) else watermark * read.log.plan.timing.tick


class JobCall(Call[State, Stats]):
    snapshot: Snapshot | None = None
    """The state to go on from."""

    def __init__(self, job: Options, source: object, request: Request, resources: Resources) -> None:
        self._job, self.input = job, Input(job, source, needs_of(job, resources.threads), resources)
        super().__init__(describe(job), [self.input], request, resources)

    def open(self, saved: tuple[bytes, Pages] | None, places: Any) -> None:
        upgrade = self.request.wishes.upgrade
        self.snapshot = None if saved is None else Snapshot(self._job, *saved, upgrade=upgrade, probe=self.input.probe)
        self.input.open(self.bookmark(places), self.snapshot, growing=not self.request.finish)

    def places(self) -> dict[str, Any]:
        assert self.input.cursor is not None
        return self.input.cursor.to_json()

    def no_results(self) -> Mapping[str, pa.Table]:
        plan = self.input.log.plan
        return {"windows": plan.no_windows, "late": plan.no_late, "rejected": plan.no_rejected}

    def save(self, file: BinaryIO, pages: PageWriter, state: State) -> None:
        write_snapshot(file, self.input.log.plan, state, pages=pages)

    def judge(self, stats: Stats) -> None:
        warn_of_late_rows(self._job.watermark, stats)

    def saved_stats(self) -> Stats:
        assert self.snapshot is not None and self.folder.last is not None
        runtime = self.snapshot.restore(Resources() if self.resources.spill is None else self.resources)
        runtime.close()
        return replace(runtime.stats, state_bytes=self.folder.last.stats.get("state_bytes", 0))
