"""The protocol by which an output folder and its checkpoint folder change together.

    stage  ->  unify  ->  sync  ->  replace the manifest  ->  publish  ->  prune

Until the manifest is replaced, nothing that a reader or a later call can see has changed. That holds for a rewind, an
upgrade and an overwrite too. After it, every step can be repeated, and the next call repeats those that a crash cut
off. With no checkpoint there is no manifest, and one commit at the end.
"""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from engine._errors import AFRESH, StateError
from engine._snapshot.checks import check_same_job
from engine._snapshot.pages import Pages
from engine._write.disk import locked, make_folder, sync
from engine._write.history import CallHistory, GoingOn, rewound
from engine._write.manifest import Manifest, Status
from engine._write.output import OutputFolder
from engine._write.removed_input import ForgottenFiles
from engine._write.store import CheckpointFolder, SaveState
from engine._write.tables import Staged

_MOST_LISTED = 16
"""A run that follows lists only so many of its latest files."""


class Folder:
    """Entering takes the locks and checks the last commit. Nothing in the folders changes before `begin`."""

    def __init__(
        self,
        job: dict[str, str],
        out: Path,
        checkpoint: Path | None,
        going_on: GoingOn,
        *,
        overwrite: bool,
        follows: bool,
    ) -> None:
        """`job` is the description of a job or a join."""
        self._job, self._going_on, self._follows = job, going_on, follows
        self._output = OutputFolder(out, overwrite=overwrite, is_checkpointed=checkpoint is not None)
        self._store = None if checkpoint is None else CheckpointFolder(checkpoint)
        self._forgotten = None if self._store is None else ForgottenFiles(self._store)
        self.staging, self.history = self._output.staging, CallHistory(going_on, follows=follows)
        self.committed: Manifest | None = None
        """The manifest on disk."""
        self.last: Manifest | None = None
        """The commit from which the call goes on. It differs from `committed` until a rewind has taken effect."""
        self.before: dict[str, Any] = {}
        """See `Manifest.before`."""
        self.has_changed = False
        """Whether the job differs from that of `last`."""
        self._locks = ExitStack()
        # While it is set, staged files may have been committed, and must outlive this process.
        self._publishing = True

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a failure of the file system."""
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
        """Find the commit to go on from, and refuse folders that do not go with it."""
        with self.writing():
            if self._store is not None:
                self.last = self.committed = self._store.read_manifest() if self._store.exists else None
                if self._going_on.rewind_to is not None:
                    self.last = rewound(self._store, self.committed, self._going_on.rewind_to)
                if self.last is not None:
                    self._take_up(self._store, self.last)
            self._output.check_vacant(self.committed)

    def _take_up(self, store: CheckpointFolder, last: Manifest) -> None:
        self.has_changed = bool(check_same_job(self._job, last.job, "checkpoint", upgrade=self._going_on.upgrade))
        if (missing := self._output.first_missing(last)) is not None:
            raise StateError(
                f"The checkpoint in {store.path} has written {missing}, which is missing or has changed. "
                f"Name the output folder that goes with it, or {AFRESH}."
            )
        is_complete = last.has_ended if self.is_rewinding else self._output.is_complete(last)
        self.before = _without_this_call(last.stats) if is_complete else last.before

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
            self._tidy()

    def __exit__(self, *failure: object) -> None:
        # Whatever cannot be removed now, the next call removes.
        with self._locks, suppress(OSError):
            if not self._publishing:
                self._tidy()
                self.staging.rmdir()

    def _tidy(self) -> None:
        if self._store is not None:
            self._store.prune(self.committed)
        self._output.clear_staging()

    def read_snapshot(self) -> tuple[bytes, Pages]:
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
        """Publish closed files that `staged_path(self.staging)` named, in tables that have the `declared` columns.

        A checkpoint needs the state and the `input` that go with exactly the output so far. After a failure, the
        folder must be left.
        """
        last, committed = self.last, self.committed
        with self.writing():
            manifest = replace(
                self._with_output(staged, declared),
                # After a rewind, the numbers that follow the last one's still name files of later state.
                number=1 if committed is None else committed.number + 1,
                status=status,
                job=self._job,
                input=input or {},
                stats=_as_json(stats),
                before=self.before,
                follows=self._follows,
                time=datetime.now(UTC).isoformat(timespec="seconds"),
            )
            if self._store is not None:
                assert save_state is not None and self._forgotten is not None
                manifest = self.history.added_to(manifest, last)
                manifest = replace(manifest, forgotten=self._forgotten.after(manifest, last))
                manifest = self._store.save_state(manifest, last, save_state)
                if committed is not None and str(committed.call) in manifest.kept:
                    self._store.keep_call(committed)
            self._take_effect(manifest)

    def commit_without_rows(self, declared: Mapping[str, pa.Schema]) -> None:
        """For a call with nothing to read: let its rewind take effect, and unify the files of an earlier version."""
        if self.last is not None and not self.last.is_uniform:
            with self.writing():
                manifest = self._with_output({}, declared)
                if self.is_rewinding or manifest.staged:
                    self._take_effect(manifest)

    def _with_output(self, staged: Staged, declared: Mapping[str, pa.Schema]) -> Manifest:
        """Return the last manifest with the files that are to be added or replaced, once those are durable."""
        last = self.last or Manifest(secrets.token_hex(4), 0, "running", {}, {}, {}, {}, {})
        staged, files = self._output.unified(self.last, staged, declared)
        output = {name: files[name].stat().st_size if name in files else size for name, size in last.output.items()}
        suffix, counts, unlisted = "" if self._store is None else f"-{last.run}", last.counts, dict(last.unlisted)
        for table, paths in staged.items():
            for number, path in enumerate(paths, counts[table]):
                name = f"{table}/part-{number:06}{suffix}.parquet"
                output[name], files[name] = path.stat().st_size, path
        if self._follows:
            # A new file stays listed until it has been published, however many there are.
            for name in list(last.output)[: max(len(output) - _MOST_LISTED, 0)]:
                table = name.partition("/")[0]
                unlisted[table] = unlisted.get(table, 0) + 1
                del output[name]
        for path in (*files.values(), self.staging):
            sync(path)
        waiting = {name: path.name for name, path in files.items()}
        return replace(
            last, output=output, staged=waiting, unlisted=unlisted, is_uniform=True, is_rewound=self.is_rewinding
        )

    def _take_effect(self, manifest: Manifest) -> None:
        if self._store is not None:
            draft = self._store.draft(manifest)
            self._publishing = True
            self._store.commit(draft)
        self.last = self.committed = manifest
        self._publish(manifest)
        self._publishing = False
        if self._store is not None:
            self._store.prune(manifest)

    def _publish(self, manifest: Manifest) -> None:
        if self._store is not None:
            sync(self._store.path)
        self._output.publish(manifest)


def _as_json(stats: Any) -> dict[str, Any]:
    fields = asdict(stats, dict_factory=lambda pairs: {k: v for k, v in pairs if (k, v) != ("this_call", None)})
    return json.loads(json.dumps(fields, default=_text), parse_constant=str)  # type: ignore[no-any-return]


def _text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _without_this_call(stats: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_this_call(each) if isinstance(each, dict) else each
        for name, each in stats.items()
        if name != "this_call"
    }
