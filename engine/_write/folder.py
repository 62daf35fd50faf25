"""The protocol by which an output folder and its checkpoint folder change together.

    stage  ->  unify  ->  sync  ->  replace the manifest  ->  publish  ->  deliver  ->  prune

Until the manifest is replaced, nothing that a reader or a later call can see has changed. That holds for a rewind, an
upgrade and an overwrite too. After it, every step can be repeated, and the next call repeats those that a crash cut
off. With no checkpoint there is no manifest, and one commit at the end. `delivery` has the step for sinks.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

import pyarrow as pa

from engine._errors import AFRESH, StateError
from engine._snapshot.checks import check_same_job
from engine._snapshot.pages import Pages
from engine._write.delivery import Deliveries
from engine._write.disk import locked, make_folder, sync
from engine._write.history import CallHistory, ResumeOptions, rewound
from engine._write.manifest import Manifest, Status, stats_to_json, without_this_call
from engine._write.output import OutputFolder
from engine._write.removed_input import ForgottenFiles
from engine._write.sink import Sink
from engine._write.store import CheckpointFolder, SaveState
from engine._write.tables import Staged

Value = TypeVar("Value")


class Folder:
    """Commits output and state together. Entering locks and checks both folders, and only `begin` changes them."""

    def __init__(
        self,
        job: dict[str, str],
        out: Path,
        checkpoint: Path | None,
        resume: ResumeOptions,
        *,
        overwrite: bool,
        follows: bool,
        tables: Sequence[str] = (),
        sinks: Mapping[str, Sink] | None = None,
    ) -> None:
        """`job` describes the query, which writes `tables`. `follows` is set if it follows an input."""
        self._job, self._resume, self._follows = job, resume, follows
        self._output = OutputFolder(
            out, tables, overwrite=overwrite, is_checkpointed=checkpoint is not None, follows=follows
        )
        self._store = None if checkpoint is None else CheckpointFolder(checkpoint)
        self._forgotten = None if self._store is None else ForgottenFiles(self._store)
        self.staging, self.history = self._output.staging, CallHistory(resume, follows=follows)
        self._sinks = sinks or {}
        self.deliveries = Deliveries(self._sinks, self.staging, follows=follows)
        self.committed: Manifest | None = None
        """The manifest that is on disk."""
        self.last: Manifest | None = None
        """The commit from which this call resumes. It differs from `committed` until a rewind has taken effect."""
        self.before: dict[str, Any] = {}
        """The stats at the end of the last call that completed, from which this call's own counts are derived."""
        self.has_changed = False
        """Whether the job, or the set of tables that have sinks, differs from that of `last`."""
        self._locks = ExitStack()
        # While this flag is set, staged files may have been committed, and must outlive this process.
        self._publishing = True

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an OSError into a StateError that names the folders and the cure."""
        try:
            yield
        except OSError as error:
            where = self._output.path if self._store is None else f"{self._output.path} or {self._store.path}"
            resume = "" if self._store is None else " The same call then goes on from the last checkpoint."
            raise StateError(
                f"Cannot write to {where}: {str(error).rstrip('.')}. "
                f"Check the free space, the path and its permissions.{resume}"
            ) from error

    @property
    def has_checkpoint(self) -> bool:
        return self._store is not None and self._store.exists

    @property
    def is_rewinding(self) -> bool:
        """Whether a rewind has yet to take effect."""
        return self.last is not self.committed

    def check(self) -> None:
        """Find the commit to resume from, and raise if the job or the output folder does not match it."""
        with self.writing():
            if self._store is not None:
                self.last = self.committed = self._store.read_manifest() if self._store.exists else None
                if self._resume.rewind_to is not None:
                    self.last = rewound(self._store, self.committed, self._resume.rewind_to)
                if self.last is not None:
                    self._check_resumable(self._store, self.last)
            self._output.check_no_other_output(self.committed)

    def _check_resumable(self, store: CheckpointFolder, last: Manifest) -> None:
        assert self.committed is not None
        # The sinks come first, because a forgotten one that upserts also changes the job's `emit`.
        self.has_changed = self.deliveries.check_same_tables(last, self.committed, upgrade=self._resume.upgrade)
        self.has_changed |= bool(check_same_job(self._job, last.job, "checkpoint", upgrade=self._resume.upgrade))
        if missing := self._output.first_missing(last) or self.deliveries.first_missing(self.committed):
            raise StateError(
                f"The checkpoint in {store.path} has written {missing}, which is missing or has changed. "
                f"Name the output folder that goes with it, or {AFRESH}."
            )
        is_complete = last.has_ended if self.is_rewinding else self._output.is_complete(last)
        self.before = without_this_call(last.stats) if is_complete else last.before

    def __enter__(self) -> Self:
        with self.writing(), ExitStack() as locks:
            if self._store is not None:
                locks.enter_context(locked(self._store.path, ".checkpoint.lock"))
            locks.enter_context(locked(self._output.path, ".output.lock"))
            self.check()
            self._locks = locks.pop_all()
        return self

    def begin(self) -> None:
        """Complete the last commit, and remove what a crash left behind."""
        with self.writing():
            make_folder(self.staging)
        if self.committed is not None:
            self._publish(self.committed)
        self._publishing = False
        with self.writing():
            self._remove_leftovers()

    def __exit__(self, *failure: object) -> None:
        # The next call removes whatever cannot be removed now.
        with self._locks, closing(self.deliveries), suppress(OSError):
            if not self._publishing:
                self._remove_leftovers()
                self.staging.rmdir()

    def _remove_leftovers(self) -> None:
        if self._store is not None:
            self._store.prune(self.committed)
        self._output.clear_staging()

    def read_snapshot(self) -> tuple[bytes, Pages]:
        """Return the snapshot and the pages of state of the commit to resume from."""
        assert self._store is not None and self.last is not None
        return self._store.read_state(self.last)

    def commit(
        self,
        staged: Staged,
        declared: Mapping[str, pa.Schema],
        stats: Any,
        status: Status = "finished",
        save_state: SaveState | None = None,
        input: dict[str, Any] | None = None,
    ) -> None:
        """Commit and publish the staged files. `declared` holds the schemas that the job now gives its tables.

        With a checkpoint, `save_state` and the cursors in `input` must match exactly the output so far. If this method
        fails, the caller must leave the `with` block.
        """
        last, committed = self.last, self.committed
        # This counts from `committed`, because after a rewind the numbers after `last` are still in use.
        number = 1 if committed is None else committed.number + 1
        deliveries = self.deliveries.planned(staged, number, last, committed)
        if begins_call := self.history.begins_call(last):
            self._output.close_files()
        with self.writing():
            if self._store is not None:
                for path in (path for table in deliveries for path in staged.get(table, ())):
                    sync(path)
            manifest = replace(
                self._output.prepare(last, self._without_sinks(staged), self._without_sinks(declared)),
                number=number,
                deliveries=deliveries,
                status=status,
                job=self._job,
                input=input or {},
                stats=stats_to_json(stats),
                before=self.before,
                is_rewound=self.is_rewinding,
                follows=self._follows,
                time=datetime.now(UTC).isoformat(timespec="seconds"),
            )
            if self._store is not None:
                assert save_state is not None and self._forgotten is not None
                manifest = self.history.added_to(manifest, last, begins_call=begins_call)
                manifest = replace(manifest, forgotten=self._forgotten.after(manifest, last))
                manifest = self._store.save_state(manifest, last, save_state)
                if committed is not None and str(committed.call) in manifest.kept:
                    self._store.keep_call(committed)
        self._install(manifest)

    def commit_without_rows(self, declared: Mapping[str, pa.Schema]) -> None:
        """Finish a call that has no input: apply its rewind, and give older output files one schema per table."""
        if self.last is not None and not self.last.is_uniform:
            deliveries = self.deliveries.planned({}, self.last.number, self.last, self.committed)
            with self.writing():
                manifest = self._output.prepare(self.last, {}, self._without_sinks(declared))
            if self.is_rewinding or manifest.staged:
                self._install(replace(manifest, is_rewound=self.is_rewinding, deliveries=deliveries))

    def _without_sinks(self, by_table: Mapping[str, Value]) -> dict[str, Value]:
        return {table: each for table, each in by_table.items() if table not in self._sinks}

    def _install(self, manifest: Manifest) -> None:
        """Replace the manifest on disk, then publish its files and prune the state that it no longer needs."""
        self._replace_manifest(manifest)
        self.last = manifest
        self._publish(manifest)
        self._publishing = False
        if self._store is not None:
            with self.writing():
                self._store.prune(manifest)

    def _replace_manifest(self, manifest: Manifest) -> None:
        if self._store is not None:
            with self.writing():
                draft = self._store.draft(manifest)
                self._publishing = True
                self._store.commit(draft)
        self.last, self.committed = self.last if self.is_rewinding else manifest, manifest

    def _publish(self, manifest: Manifest) -> None:
        """Publish the commit that is on disk, and deliver its rows. A sink's own errors pass through unchanged."""
        # Without a checkpoint a failed delivery cannot be resumed, so no file appears until all have succeeded.
        if self._store is not None or manifest.is_delivered:
            self._publish_files(manifest)
        if manifest.is_delivered:
            return
        for table, done in self.deliveries.deliver(manifest):
            paths = self.deliveries.paths_of(manifest.deliveries[table])
            self._replace_manifest(manifest := replace(manifest, deliveries=manifest.deliveries | {table: done}))
            with self.writing():
                if self._store is not None:
                    sync(self._store.path)
                for path in paths:
                    path.unlink()
        if manifest.has_ended:
            self._publish_files(manifest)

    def _publish_files(self, manifest: Manifest) -> None:
        with self.writing():
            if self._store is not None:
                sync(self._store.path)
            self._output.publish(manifest)
