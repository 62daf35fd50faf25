"""Stores bytes and record batches as checksummed blocks in append-only files."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from engine._errors import StateError


class SavedBlock(NamedTuple):
    """The location and checksum of a block. The file itself does not store the checksum."""

    path: str
    offset: int
    size: int
    checksum: int

    def read(self) -> pa.Buffer:
        try:
            with pa.OSFile(self.path, "rb") as file:
                is_there = 0 <= self.offset <= self.offset + self.size <= file.size()
                file.seek(self.offset if is_there else 0)
                data = file.read_buffer(self.size if is_there else 0)
        except OSError as error:
            raise self._damaged(f"cannot be read ({_cause(error)})") from error
        if data.size != self.size or zlib.crc32(data) != self.checksum:
            raise self._damaged("is damaged: it is cut short, or its checksum does not match")
        return data

    def _damaged(self, how: str) -> StateError:
        return StateError(
            f"{self.path} holds state, and {how}. Check the disk, and that nothing else changes the file."
        )

    def batch(self) -> pa.RecordBatch:
        return pa.ipc.open_stream(self.read(), options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()


def _cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)


@contextmanager
def storing_state(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(
            f"Cannot write state to {place}: {_cause(error)}. Check the free space, the path and its permissions."
        ) from error


class BlockWriter:
    """Creates a file with `mode`, less the umask, and appends blocks. A block is readable once `add` returns."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        self._path, self._size, self._checksum = path, 0, 0
        with storing_state(path.parent):
            self._file = open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):  # Each block has already been flushed, or has already raised.
            self._file.close()

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: Any) -> None:
        """Append bytes to the current block. Arrow's IPC writer calls this method."""
        self._file.write(data)
        self._size += len(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def add(self, content: pa.RecordBatch | bytes, *, compressed: bool = False) -> SavedBlock:
        start, self._checksum = self._size, 0
        with storing_state(self._path.parent):
            if isinstance(content, bytes):
                self.write(content)
            else:
                options = pa.ipc.IpcWriteOptions(use_threads=False, compression="zstd" if compressed else None)
                with pa.ipc.new_stream(self, content.schema, options=options) as writer:  # type: ignore[arg-type]
                    writer.write_batch(content)
            self._file.flush()
        return SavedBlock(str(self._path), start, self._size - start, self._checksum)
