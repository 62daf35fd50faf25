"""What a checkpoint saves of one file, and how it spells paths."""

import os
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from engine._sources.locations import Location, local_path, real
from engine._spec.redaction import split_uri


@dataclass
class FileRecord:
    path: str
    size: int
    modified_ns: int | None
    status: Literal["unread", "begun", "read", "retired"] = "unread"
    """A retired file was read, and the source has since stopped naming it."""
    rows: int = 0
    ends: int | None = None
    """The checksum of the ends of its first `length` bytes, once it has given rows. It tells a moved or copied file."""
    deleted: int = 0
    """How many of its rows its table had deleted. Only checkpoints before version 3 list the files of tables."""
    # The rest is for files that are followed, which may be read a part at a time.
    held_back: int = 0
    """The bytes at its end that are not whole yet."""
    start: int = 0
    """Where its latest part begins. `status` is that of this part."""
    rows_before: int = 0
    """The rows before `start`."""
    inode: int = 0
    origin: list[int | None] | None = None
    """Its first `size`, `modified_ns` and `ends`, once those have changed."""

    @property
    def stamp(self) -> tuple[int, int | None]:
        return self.size, self.modified_ns

    @property
    def length(self) -> int:
        return self.size - self.held_back

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != _OMITTED.get(name, MISSING)}


_OMITTED = {each.name: each.default for each in fields(FileRecord) if each.name not in ("status", "rows", "ends")}


class SavedPaths:
    """A saved path is a URI, or a path from the checkpoint's folder, so that the two can move together."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = real(checkpoint)

    def of_source(self, given: str) -> str:
        path, uri = local_path(given), split_uri(given)
        if path is not None or uri is None:
            return self._relative(path or given)
        return (uri.host + uri.path if uri.credentials else uri.name).rpartition("@")[2]

    def of(self, location: Location) -> str:
        return self._relative(location.path) if location.is_local else location.name

    def _relative(self, path: str | Path) -> str:
        return os.path.relpath(real(path), self._checkpoint)

    def shown(self, saved: str) -> str:
        return saved if "://" in saved else os.path.normpath(self._checkpoint / saved)
