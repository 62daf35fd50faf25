"""The checkpoint folder: the manifest, and the files of state that it names."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeAlias

from engine._errors import AFRESH, StateError
from engine._snapshot.pages import Pages, PageWriter
from engine._write.disk import names_in, sync
from engine._write.manifest import STAGED, STATE, Manifest
from engine._write.tables import staged_path

MANIFEST = "checkpoint.json"
SaveState: TypeAlias = Callable[[BinaryIO, PageWriter], None]


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.path / MANIFEST)

    def read_manifest(self) -> Manifest:
        return Manifest.read(self.path / MANIFEST)

    def manifest_of_call(self, last: Manifest, call: int) -> Manifest:
        return last if call == last.call else Manifest.read(self.path / last.name_for(call))

    def read_state(self, manifest: Manifest) -> tuple[bytes, Pages]:
        path = self.path / manifest.snapshot
        try:
            return path.read_bytes(), Pages(self.path, manifest.pages)
        except OSError as error:
            raise StateError(f"Cannot read {path}: {error.strerror}. Bring it back, or {AFRESH}.") from error

    def save_state(self, manifest: Manifest, last: Manifest | None, save: SaveState) -> Manifest:
        """Write the state for a manifest that is not yet committed, and return that manifest with its pages."""
        path = self.path / manifest.snapshot
        pages = PageWriter(path.with_suffix(".pages"), Pages(self.path, {} if last is None else last.pages))
        with path.open("wb") as file, closing(pages):
            save(file, pages)
        for written in filter(Path.exists, (path, path.with_suffix(".pages"))):
            sync(written)
        return replace(manifest, pages=pages.table)

    def keep_call(self, manifest: Manifest) -> None:
        """Save a copy of the manifest with which a call ended, so that a rewind can return to it."""
        assert manifest.call is not None
        path = self.path / manifest.name_for(manifest.call)
        path.write_bytes(manifest.to_bytes())
        sync(path)

    def draft(self, manifest: Manifest) -> Path:
        """Write a manifest durably under a temporary name, and return that path for `commit`."""
        draft = staged_path(self.path)
        draft.write_bytes(manifest.to_bytes())
        sync(draft)
        sync(self.path)
        return draft

    def commit(self, draft: Path) -> None:
        os.replace(draft, self.path / MANIFEST)

    def prune(self, last: Manifest | None) -> None:
        """Remove the state that neither this commit nor one of its kept calls needs."""
        needed = set() if last is None else set(chain(last.files, map(last.name_for, last.kept), *last.kept.values()))
        for name in names_in(self.path):
            if STAGED.fullmatch(name) or (STATE.fullmatch(name) and name not in needed):
                (self.path / name).unlink()
