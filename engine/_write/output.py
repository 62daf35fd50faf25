"""The output folder: what may lie in it, and how the files of a commit get there."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import pyarrow as pa

from engine._errors import JobError
from engine._write.disk import make_folder, names_in, sync
from engine._write.manifest import PART, STAGED, Manifest
from engine._write.tables import TABLES, Staged, staged_path
from engine._write.unifying import TableUnifier

STATS, STAGING = "stats.json", ".staging"


class OutputFolder:
    def __init__(self, path: Path, *, overwrite: bool, is_checkpointed: bool) -> None:
        self.path, self.staging = path, path / STAGING
        self._may_overwrite, self._is_checkpointed = overwrite, is_checkpointed
        self._unifiers: dict[str, TableUnifier] = {}
        self._published: Manifest | None = None
        """The commit whose files the unifiers see."""

    def _shown(self) -> list[str]:
        """List what the tables' folders hold. Readers skip names that start with _ or a dot."""
        return [f"{table}/{name}" for table in TABLES for name in names_in(self.path / table) if name[0] not in "._"]

    def check_vacant(self, last: Manifest | None) -> None:
        """Refuse a folder that holds anything but the files of this commit, unless they may be overwritten."""
        others = [name for name in self._shown() if last is None or not (last.owns(name) or last.discards(name))]
        if last is None and os.path.lexists(self.path / STATS):
            others.append(STATS)
        if others and not self._may_overwrite and (last is None or any(map(_is_parquet, others))):
            raise JobError(
                f"{self.path} holds other output already ({others[0]}). "
                "Name another folder, or use overwrite=True (--overwrite)."
            )
        blocked = [name for name in TABLES if os.path.lexists(self.path / name) and not (self.path / name).is_dir()]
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
        return None

    def is_complete(self, manifest: Manifest) -> bool:
        """Whether `publish` has come to its last step for this commit."""
        stats = self.path / STATS
        return manifest.has_ended and stats.exists() and stats.read_bytes() == _account(manifest)

    def unified(
        self, last: Manifest | None, staged: Staged, declared: Mapping[str, pa.Schema]
    ) -> tuple[Staged, dict[str, Path]]:
        """Give each table one schema. Return its new files, and by name the staged copies that replace earlier ones."""
        self._published, is_uniform = last, last is None or last.is_uniform
        added, replacements = {}, {}
        for table in TABLES:
            if table not in self._unifiers:
                self._unifiers[table] = TableUnifier(self.staging, partial(self._files, table), is_uniform=is_uniform)
            copies = self._unifiers[table].unify(paths := staged.get(table, []), declared.get(table))
            added[table] = [copies.get(path, path) for path in paths]
            for path, copy in copies.items():
                if path.parent == self.staging:
                    path.unlink()
                else:
                    replacements[f"{table}/{path.name}"] = copy
        return added, replacements

    def _files(self, table: str) -> list[Path]:
        if (last := self._published) is None:
            return []
        names = [name for name in names_in(self.path / table) if last.owns(f"{table}/{name}")]
        return [self.path / table / name for name in sorted(names, key=len)]  # Numbers may pass six digits.

    def publish(self, manifest: Manifest) -> None:
        """Every step can be repeated. `stats.json` goes first and comes last, so it marks a folder that is whole."""
        if not (manifest.output or manifest.has_ended or manifest.is_rewound):
            return  # Output that is to be overwritten stays until this run has some to show.
        waiting = {name: self.staging / staged for name, staged in manifest.staged.items()}
        waiting = {name: path for name, path in waiting.items() if path.exists()}
        outdated, stats, account = self._outdated(manifest), self.path / STATS, _account(manifest)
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
                path.unlink()  # Its reader has taken the file away, and must not get those rows again.
            else:
                os.replace(path, self.path / name)
        for table in tables:
            sync(self.path / table)
        if manifest.has_ended and not stats.exists():
            draft = staged_path(self.staging)
            draft.write_bytes(account)
            sync(draft)
            os.replace(draft, stats)
            sync(self.path)

    def _outdated(self, manifest: Manifest) -> list[str]:
        """List the files that this commit overwrites, or that a rewind discards."""
        overwrites, self._may_overwrite = self._may_overwrite, False
        if not overwrites:
            return list(filter(manifest.discards, self._shown())) if manifest.is_rewound else []
        # Without a checkpoint, earlier output has the same names as ours.
        return [
            name for name in self._shown() if _is_part(name) and not (self._is_checkpointed and manifest.owns(name))
        ]

    def clear_staging(self) -> None:
        for name in filter(STAGED.fullmatch, names_in(self.staging)):
            (self.staging / name).unlink()


def _account(manifest: Manifest) -> bytes:
    return json.dumps(manifest.stats, indent=2).encode() + b"\n"


def _is_part(name: str) -> bool:
    return PART.fullmatch(name.partition("/")[2]) is not None


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")
