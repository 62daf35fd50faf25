"""An output folder and its checkpoint folder, changed only by commits.

    stage  ->  sync  ->  replace the manifest  ->  publish  ->  prune

Until the manifest is replaced, nothing that a reader or a later call can see has changed. After it, every step can
be repeated, and the next call repeats those that a crash cut off. With no checkpoint there is no manifest, and one
commit at the end.
"""

import json
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

from engine._errors import AFRESH, JobError, StateError
from engine._snapshot.checks import check_same_job
from engine._snapshot.pages import Pages, PageWriter
from engine._write.disk import locked, make_folder, names_in, sync
from engine._write.history import GoingOn, rewound, with_history
from engine._write.manifest import PART, STAGED, STATE, Manifest, Status
from engine._write.tables import TABLES, staged_path

STATS, MANIFEST, STAGING = "stats.json", "checkpoint.json", ".staging"
_MOST_LISTED = 16
SaveState: TypeAlias = Callable[[BinaryIO, PageWriter], None]


class Folder:
    """Entering takes the locks, and completes the last commit. `last` is then that commit, if there is one."""

    def __init__(
        self,
        job: dict[str, str],
        out: Path,
        checkpoint: Path | None,
        going_on: GoingOn,
        *,
        overwrite: bool,
        endless: bool,
    ) -> None:
        """`job` is the description of a job or a join. An `endless` run lists only its latest files."""
        self._endless, self._has_cleared = endless, False
        self.before: dict[str, Any] = {}
        """See `Manifest.before`."""
        self.out, self.checkpoint, self.staging = out, checkpoint, out / STAGING
        self.last: Manifest | None = None
        self._committed: Manifest | None = None
        """It differs from `last` only before `begin`."""
        self._going_on, self.has_leapt, self.has_changed = going_on, False, False
        self._job, self._overwrite = job, overwrite
        self._locks = ExitStack()
        # While it is set, staged files may have been committed, and must outlive this process.
        self._publishing = False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a failure of the file system."""
        try:
            yield
        except OSError as error:
            where = self.out if self.checkpoint is None else f"{self.out} or {self.checkpoint}"
            resume = "" if self.checkpoint is None else " The same call then goes on from the last checkpoint."
            raise StateError(
                f"Cannot write to {where}: {str(error).rstrip('.')}. "
                f"Check the free space, the path and its permissions.{resume}"
            ) from error

    @property
    def has_checkpoint(self) -> bool:
        return self.checkpoint is not None and os.path.lexists(self.checkpoint / MANIFEST)

    def __enter__(self) -> Self:
        with self.writing(), ExitStack() as locks:
            if self.checkpoint is not None:
                locks.enter_context(locked(self.checkpoint, ".checkpoint.lock"))
            locks.enter_context(locked(self.out, ".output.lock"))
            if self.checkpoint is not None and self.has_checkpoint:
                self._committed = Manifest.read(self.checkpoint / MANIFEST)
            self._take_up(self._committed)
            self.check_vacant()
            make_folder(self.staging)
            if self._committed is not None:
                self._publish(self._committed)
            self._prune()
            self._clear_staging()
            self._locks = locks.pop_all()
        return self

    def _take_up(self, last: Manifest | None) -> None:
        call = self._going_on.rewind_to
        if call is not None and self.checkpoint is not None:
            last = rewound(self.checkpoint, last, call)
        if last is not None:
            self.has_changed = bool(check_same_job(self._job, last.job, "checkpoint", upgrade=self._going_on.upgrade))
            self._check_committed(last)
            is_complete = last.has_ended and (last.is_rewound or (self.out / STATS).exists())
            self.before = _without_this_call(last.stats) if is_complete else last.before
        self.last = last

    def begin(self) -> None:
        """The inputs and the state have been found good, so a rewind can take effect."""
        if self.checkpoint is not None and self.last is not None and self.last is not self._committed:
            with self.writing():
                self._replace_manifest(self.checkpoint, self.last)
                self._take_effect(self.last)

    def __exit__(self, *failure: object) -> None:
        # Whatever cannot be removed now, the next call removes.
        with self._locks, suppress(OSError):
            if not self._publishing:
                self._prune()
                self._clear_staging()
                self.staging.rmdir()

    def _others(self, own: Manifest | None) -> list[str]:
        """What the tables' folders hold besides this run's files. Readers skip names that start with _ or a dot."""
        names = ((table, name) for table in TABLES for name in names_in(self.out / table))
        shown = (f"{table}/{name}" for table, name in names if name[0] not in "._")
        return [name for name in shown if own is None or not own.owns(name)]

    def check_vacant(self) -> None:
        last = self._committed
        others = [name for name in self._others(last) if not (last and last.is_rewound and last.is_of_run(name))]
        if last is None and os.path.lexists(self.out / STATS):
            others.append(STATS)
        if others and not self._overwrite and (last is None or any(map(_is_parquet, others))):
            raise JobError(
                f"{self.out} holds other output already ({others[0]}). "
                "Name another folder, or use overwrite=True (--overwrite)."
            )
        blocked = [name for name in TABLES if os.path.lexists(self.out / name) and not (self.out / name).is_dir()]
        for name in (*blocked, *(name for name in others if _is_parquet(name) and not _is_part(name))):
            raise JobError(
                f"{self.out / name} is in the way of the output, and Floodmark removes only what it wrote. "
                "Move it, or name another folder."
            )

    def _check_committed(self, manifest: Manifest) -> None:
        for name, size in manifest.output.items():
            path = self.out / name
            if name in manifest.staged and not path.exists():
                path = self.staging / manifest.staged[name]
            if not path.exists() or path.stat().st_size != size:
                raise StateError(
                    f"The checkpoint in {self.checkpoint} has written {self.out / name}, which is missing or has "
                    f"changed. Name the output folder that goes with it, or {AFRESH}."
                )

    def read_snapshot(self) -> tuple[bytes, Pages]:
        assert self.checkpoint is not None and self.last is not None
        path = self.checkpoint / self.last.snapshot
        try:
            return path.read_bytes(), Pages(self.checkpoint, self.last.pages)
        except OSError as error:
            raise StateError(f"Cannot read {path}: {error.strerror}. Bring it back, or {AFRESH}.") from error

    def commit(
        self,
        staged: Mapping[str, Sequence[Path]],
        stats: Any,
        status: Status = "finished",
        save_state: SaveState | None = None,
        input: dict[str, Any] | None = None,
    ) -> None:
        """Publish closed files, by table and in order, that `staged_path(self.staging)` named.

        A checkpoint needs the state and the `input` that go with exactly the output so far. After a failure, the
        folder must be left.
        """
        with self.writing():
            manifest = self._next_manifest(staged, stats, status, input or {})
            for name in manifest.staged.values():
                sync(self.staging / name)
            sync(self.staging)
            if self.checkpoint is not None:
                assert save_state is not None
                manifest = with_history(manifest, self.last, self._going_on, has_leapt=self.has_leapt)
                manifest = self._save(self.checkpoint, manifest, save_state)
            self._take_effect(manifest)

    def _take_effect(self, manifest: Manifest) -> None:
        self.last = self._committed = manifest
        self._publish(manifest)
        self._publishing = False
        self._prune()

    def _next_manifest(
        self, staged: Mapping[str, Sequence[Path]], stats: Any, status: Status, input: dict[str, Any]
    ) -> Manifest:
        last = self.last or Manifest(secrets.token_hex(4), 0, "running", {}, {}, {}, {}, {})
        output, added = dict(last.output), {}
        counts = Counter(name.partition("/")[0] for name in output) + Counter(last.unlisted)
        suffix = "" if self.checkpoint is None else f"-{last.run}"
        for table, paths in staged.items():
            for number, path in enumerate(paths, counts[table]):
                name = f"{table}/part-{number:06}{suffix}.parquet"
                output[name], added[name] = path.stat().st_size, path.name
        dropped = list(last.output)[:-_MOST_LISTED] if self._endless else []
        unlisted = Counter(last.unlisted) + Counter(name.partition("/")[0] for name in dropped)
        for name in dropped:
            del output[name]
        fields = asdict(stats, dict_factory=lambda pairs: {k: v for k, v in pairs if (k, v) != ("this_call", None)})
        account = json.loads(json.dumps(fields, default=_text), parse_constant=str)
        return Manifest(
            last.run, last.number + 1, status, self._job, input, account, output, added, self.before, dict(unlisted)
        )

    def _save(self, checkpoint: Path, manifest: Manifest, save_state: SaveState) -> Manifest:
        last, path = self.last, checkpoint / manifest.snapshot
        pages = PageWriter(path.with_suffix(".pages"), Pages(checkpoint, {} if last is None else last.pages))
        with path.open("wb") as file, closing(pages):
            save_state(file, pages)
        written = [path, *filter(Path.exists, [path.with_suffix(".pages")])]
        if last is not None and last.has_ended and str(last.calls) in manifest.kept:
            written.append(checkpoint / last.name_for(last.calls))
            written[-1].write_bytes(last.to_bytes())
        for each in written:
            sync(each)
        self._replace_manifest(checkpoint, manifest := replace(manifest, pages=pages.table))
        return manifest

    def _replace_manifest(self, checkpoint: Path, manifest: Manifest) -> None:
        draft = staged_path(checkpoint)
        draft.write_bytes(manifest.to_bytes())
        sync(draft)
        sync(checkpoint)
        self._publishing = True
        os.replace(draft, checkpoint / MANIFEST)

    def _publish(self, manifest: Manifest) -> None:
        """`stats.json` goes first and comes last, so it marks a folder whose files are all there."""
        if self.checkpoint is not None:
            sync(self.checkpoint)
        waiting = {name: staged for name, staged in manifest.staged.items() if (self.staging / staged).exists()}
        # Without a checkpoint, earlier output has the same names as ours.
        must_clear, self._has_cleared = self._overwrite and not self._has_cleared, True
        others = self._others(None if self.checkpoint is None else manifest) if must_clear else []
        others += filter(manifest.is_of_run, self._others(manifest)) if manifest.is_rewound and not must_clear else ()
        replaced = list(filter(_is_part, others))
        stats, account = self.out / STATS, json.dumps(manifest.stats, indent=2).encode() + b"\n"
        if stats.exists() and (waiting or replaced or manifest.status == "running" or stats.read_bytes() != account):
            stats.unlink()
            sync(self.out)
        for name in replaced:
            (self.out / name).unlink()
        tables = dict.fromkeys(name.partition("/")[0] for name in (*manifest.output, *replaced))
        for table in tables:
            make_folder(self.out / table)
        for name, staged in waiting.items():
            os.replace(self.staging / staged, self.out / name)
        for table in tables:
            sync(self.out / table)
        if manifest.status != "running" and not stats.exists():
            draft = staged_path(self.staging)
            draft.write_bytes(account)
            sync(draft)
            os.replace(draft, stats)
            sync(self.out)

    def _prune(self) -> None:
        if self.checkpoint is None:
            return
        last = self._committed
        needed = set() if last is None else set(chain(last.files, map(last.name_for, last.kept), *last.kept.values()))
        for name in names_in(self.checkpoint):
            if STAGED.fullmatch(name) or (STATE.fullmatch(name) and name not in needed):
                (self.checkpoint / name).unlink()

    def _clear_staging(self) -> None:
        for name in filter(STAGED.fullmatch, names_in(self.staging)):
            (self.staging / name).unlink()


def _without_this_call(stats: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_this_call(each) if isinstance(each, dict) else each
        for name, each in stats.items()
        if name != "this_call"
    }


def _is_part(name: str) -> bool:
    return PART.fullmatch(name.partition("/")[2]) is not None


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
