"""The output folder: checks what it holds, and moves the staged files of a commit into it."""

import json
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from engine._errors import JobError
from engine._write.appending import Appender
from engine._write.disk import make_folder, names_in, sync
from engine._write.manifest import PART, STAGED, Manifest
from engine._write.parts import PartFile
from engine._write.tables import TABLE, Staged, staged_path
from engine._write.unifying import TableUnifier

STATS, STAGING = "stats.json", ".staging"
_MOST_LISTED = 16
"""The manifest of a run that follows its input lists only this many of the latest output files."""
_USUAL_TABLES = ("windows", "late", "rejected", "joined", "left_late", "left_rejected", "right_late", "right_rejected")


def tables_in(out: Path, own: Sequence[str]) -> list[str]:
    """Name the folders in `out` that count as output: the query's `own`, any job's or join's, and an earlier flow's."""
    earlier = []
    with suppress(OSError, ValueError, LookupError, TypeError):
        logs = json.loads((out / STATS).read_bytes())["logs"]
        earlier = ["rows", *(f"{name}_{kind}" for name in logs for kind in ("late", "rejected"))]
    return list(dict.fromkeys([*own, *_USUAL_TABLES, *filter(TABLE.fullmatch, earlier)]))


class OutputFolder:
    def __init__(
        self, path: Path, own: Sequence[str], *, overwrite: bool, is_checkpointed: bool, follows: bool
    ) -> None:
        self.path, self.staging, self.tables = path, path / STAGING, tables_in(path, own)
        self._may_overwrite, self._is_checkpointed, self._follows = overwrite, is_checkpointed, follows
        self._unifiers = defaultdict[str, TableUnifier](partial(TableUnifier, self.staging))
        self._appenders = defaultdict[str, Appender](Appender)

    def close_files(self) -> None:
        """Append to none of the files so far, so that a rewind can go back to here by removing whole files."""
        for appender in self._appenders.values():
            appender.name = None

    def _visible(self) -> list[str]:
        """List the files in the tables' folders, except names that start with _ or a dot, which readers skip."""
        tables = self.tables
        return [f"{table}/{name}" for table in tables for name in names_in(self.path / table) if name[0] not in "._"]

    def check_no_other_output(self, last: Manifest | None) -> None:
        """Raise JobError if the folder holds output that is not this commit's and may not be overwritten."""
        others = [name for name in self._visible() if last is None or not (last.owns(name) or last.discards(name))]
        if last is None and os.path.lexists(self.path / STATS):
            others.append(STATS)
        if others and not self._may_overwrite and (last is None or any(map(_is_parquet, others))):
            raise JobError(
                f"{self.path} holds other output already ({others[0]}). "
                "Name another folder, or use overwrite=True (--overwrite)."
            )
        blocked = [
            name for name in self.tables if os.path.lexists(self.path / name) and not (self.path / name).is_dir()
        ]
        blocked += (name for name in others if _is_parquet(name) and not _is_part(name))
        if blocked:
            raise JobError(
                f"{self.path / blocked[0]} is in the way of the output, and Floodmark removes only what it wrote. "
                "Move it, or name another folder."
            )

    def first_missing(self, manifest: Manifest) -> Path | None:
        """Return a file of this commit that is gone or has changed, if there is one."""
        for name, size in manifest.output.items():
            path = self.path / name
            if name in manifest.staged and (self.staging / manifest.staged[name]).exists():
                path = self.staging / manifest.staged[name]
            if not path.exists() or path.stat().st_size != size:
                return self.path / name
            if name in manifest.output_rows and PartFile.read(path).rows != manifest.output_rows[name]:
                return self.path / name
        return None

    def is_complete(self, manifest: Manifest) -> bool:
        """Whether this commit ended a call, and its `stats.json` has been published."""
        stats = self.path / STATS
        is_due = manifest.has_ended and manifest.is_delivered
        return is_due and stats.exists() and stats.read_bytes() == _stats_json(manifest)

    def prepare(self, last: Manifest | None, staged: Staged, declared: Mapping[str, pa.Schema]) -> Manifest:
        """Give each table one schema, sync the staged files, and return `last` with those files listed in it."""
        last = last or Manifest(secrets.token_hex(4), 0, "running", {}, {}, {}, {}, {}, is_uniform=True)
        suffix, counts = f"-{last.run}" if self._is_checkpointed else "", last.counts
        added, rewritten = dict[str, Path](), dict[str, Path]()
        for table in dict.fromkeys([*staged, *declared, *counts]):
            paths, published = staged.get(table, []), partial(self._published_files, last, table)
            copies = self._unifiers[table].unify(paths, declared.get(table), published, is_uniform=last.is_uniform)
            for path in copies.keys() & paths:
                path.unlink()
            paths = [copies.pop(path, path) for path in paths]
            rewritten |= {f"{table}/{path.name}": copy for path, copy in copies.items()}
            appender = self._appenders[table]
            name = appender.name if paths and appender.name in last.output and appender.name not in rewritten else None
            if name is not None and (both := appender.appended(self.path / name, paths[0])) is not None:
                added[name], paths = both, paths[1:]
            for number, path in enumerate(paths, counts[table]):
                name = f"{table}/part-{number:06}{suffix}.parquet"
                # Some readers open a table's first file twice, for its schema and for its rows, so it must not change.
                added[name] = appender.opened(name, path) if self._follows and number else path
        files, unlisted = rewritten | added, Counter(last.unlisted)
        sizes = {name: path.stat().st_size for name, path in files.items() if name in added or name in last.output}
        earlier = {name: size for name, size in last.output.items() if name not in added}
        output = earlier | sizes
        if self._follows:
            # Only files of earlier commits are dropped, because a new file must stay listed until it is published.
            for name in list(earlier)[: max(len(output) - _MOST_LISTED, 0)]:
                unlisted[name.partition("/")[0]] += 1
                del output[name]
        rows = {name: count for name, count in last.output_rows.items() if name in output}
        if self._follows:
            rows |= {name: PartFile.read(path).rows for name, path in added.items()}
        for path in (*files.values(), self.staging):
            sync(path)
        waiting = {name: path.name for name, path in files.items()}
        return replace(last, output=output, output_rows=rows, staged=waiting, unlisted=dict(unlisted), is_uniform=True)

    def _published_files(self, last: Manifest, table: str) -> list[Path]:
        names = [name for name in names_in(self.path / table) if last.owns(f"{table}/{name}")]
        return [self.path / table / name for name in sorted(names, key=len)]  # A number may have over six digits.

    def publish(self, manifest: Manifest) -> None:
        """Move a commit's staged files into place, and delete those that it supersedes. This is idempotent.

        `stats.json` is removed first and written last, so that its presence marks a complete folder. It also waits
        for the sinks, so a commit that has deliveries is published again once those are done.
        """
        has_output = manifest.output or any(each.latest for each in manifest.deliveries.values())
        if not (has_output or manifest.has_ended or manifest.is_rewound):
            return  # Output that is to be overwritten stays until this run has written some.
        waiting = {name: self.staging / staged for name, staged in manifest.staged.items()}
        waiting = {name: path for name, path in waiting.items() if path.exists()}
        outdated, stats = self._outdated(manifest), self.path / STATS
        if stats.exists() and (waiting or outdated or not self.is_complete(manifest)):
            stats.unlink()
            sync(self.path)
        for name in outdated:
            (self.path / name).unlink(missing_ok=True)
        tables = dict.fromkeys(name.partition("/")[0] for name in (*manifest.output, *waiting, *outdated))
        for table in tables:
            make_folder(self.path / table)
        for name, path in waiting.items():
            if manifest.may_be_removed(name) and not (self.path / name).exists():
                path.unlink()  # A consumer has removed the original, and must not get its rows again.
            else:
                os.replace(path, self.path / name)
        for table in tables:
            sync(self.path / table)
        if manifest.has_ended and manifest.is_delivered and not stats.exists():
            draft = staged_path(self.staging)
            draft.write_bytes(_stats_json(manifest))
            sync(draft)
            os.replace(draft, stats)
            sync(self.path)

    def _outdated(self, manifest: Manifest) -> list[str]:
        """List the files that this commit overwrites, or that a rewind discards."""
        overwrites, self._may_overwrite = self._may_overwrite, False
        if not overwrites:
            return list(filter(manifest.discards, self._visible())) if manifest.is_rewound else []
        # Without a checkpoint, earlier output has the same names as ours.
        return [
            name for name in self._visible() if _is_part(name) and not (self._is_checkpointed and manifest.owns(name))
        ]

    def clear_staging(self) -> None:
        for name in filter(STAGED.fullmatch, names_in(self.staging)):
            (self.staging / name).unlink()


def _stats_json(manifest: Manifest) -> bytes:
    return json.dumps(manifest.stats, indent=2).encode() + b"\n"


def _is_part(name: str) -> bool:
    return PART.fullmatch(name.partition("/")[2]) is not None


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")
