"""The record that a checkpoint keeps of each input file, and the form in which it stores paths."""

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
    """The result of `checksum_of_ends` for `length`, once rows were read. It identifies a moved or copied file."""
    deleted: int = 0
    """The number of rows that the file's table had deleted. Only formats 1 and 2 list the files of tables."""
    # The remaining fields are for followed files, which may be read a part at a time.
    held_back: int = 0
    """The bytes at the end of the file that do not yet form a complete row."""
    start: int = 0
    """The offset at which the latest part begins. `status` describes that part."""
    rows_before: int = 0
    """The rows before `start`."""
    inode: int = 0
    origin: list[int | None] | None = None
    """The file's first `size`, `modified_ns` and `ends`, once those have changed."""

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
    """Stores a local path relative to the checkpoint folder, so that the two can move together. URIs stay whole."""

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
        """Convert a stored path back to an absolute path or a URI."""
        return saved if "://" in saved else os.path.normpath(self._checkpoint / saved)
