"""Remembers the files that were removed from a followed folder, in case they come back."""

import base64
import os
import time
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from engine._sources.files.records import FileRecord

LEAST_CAPACITY = 1024
_SLOT = np.dtype(
    [
        *((name, "<u4") for name in ("path", "inode", "ends")),
        *((name, "<i8") for name in ("modified_ns", "length", "read", "rows")),
    ]
)
"""The stored form of one file. `path` is a CRC, `read` counts bytes, and an empty slot has a `length` of 0."""


class RemovedFiles:
    """A ring buffer of the files that were removed last. It grows to twice the most files in the folder at once.

    `horizon` is the latest modification time among the files that the ring has dropped. An unknown file that is newer
    cannot be one of them.
    """

    def __init__(self, saved: dict[str, Any] | None) -> None:
        self._slots: Any = np.frombuffer(base64.b64decode(saved["ring"]) if saved else b"", _SLOT).copy()
        self._next: int = saved["next"] if saved else 0
        self.horizon: int | None = saved["horizon"] if saved else None

    def add(self, record: FileRecord, files_in_folder: int) -> None:
        if len(self._slots) < (wanted := max(LEAST_CAPACITY, 2 * files_in_folder)):
            more = np.zeros(max(wanted - len(self._slots), len(self._slots)), _SLOT)
            self._slots = np.concatenate([self._slots[: self._next], more, self._slots[self._next :]])
        if (dropped := self._slots[self._next])["length"]:
            # A file that is dated in the future must not put every new file behind the horizon.
            modified = min(int(dropped["modified_ns"]), time.time_ns())
            self.horizon = modified if self.horizon is None else max(self.horizon, modified)
        read = record.start if record.status == "unread" else record.length
        identity = _crc(record.path), record.inode, record.ends or 0, record.modified_ns or 0
        self._slots[self._next] = *identity, record.length, read, record.rows
        self._next = (self._next + 1) % len(self._slots)

    def candidates_for(self, file: FileRecord) -> Iterator[tuple[int, FileRecord]]:
        """Yield the slot and record of each file that `file` may be, longest first. The caller must compare bytes."""
        slots = self._slots
        has_path = slots["path"] == _crc(file.path)
        is_alike = has_path | (slots["modified_ns"] == file.modified_ns) | (slots["inode"] == (file.inode or -1))
        found = np.flatnonzero(is_alike & (slots["length"] > 0) & (slots["length"] <= file.size))
        for at in sorted(found.tolist(), key=lambda at: -slots["length"][at]):
            _, inode, ends, modified_ns, length, read, rows = slots[at].tolist()
            record = FileRecord(file.path if has_path[at] else "", length, modified_ns, "read", rows, ends, inode=inode)
            if read < length:
                record.status, record.start, record.rows_before = "unread", read, rows
            yield at, record

    def remove(self, slot: int) -> None:
        self._slots[slot] = 0

    def to_json(self) -> dict[str, Any] | None:
        if not len(self._slots):
            return None
        return {"ring": base64.b64encode(self._slots.tobytes()).decode(), "next": self._next, "horizon": self.horizon}


def _crc(path: str) -> int:
    return zlib.crc32(os.fsencode(path))
