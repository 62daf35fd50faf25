"""Presents a range of a growing file, together with the file's header, as a file of its own."""

import io
import zlib
from typing import NamedTuple

import pyarrow as pa

_END_BYTES = 4096
"""The bytes checksummed at each end of a file. Checkpoints store the result, so this must not change."""


class FilePart(NamedTuple):
    """The first `header` bytes of a file, followed by those from `start` to `end`."""

    header: int
    start: int
    end: int
    ends: int
    """The result of `checksum_of_ends` for the file's first `end` bytes."""

    @property
    def size(self) -> int:
        return self.header + self.end - self.start


def checksum_of_ends(file: pa.NativeFile, size: int) -> int:
    """Return the CRC of both ends of the file's first `size` bytes, without moving the file's position."""
    length, position = min(size, _END_BYTES), file.tell()
    ends = file.read_at(length, 0) + file.read_at(length, size - length)  # type: ignore[call-arg]
    file.seek(position)
    return zlib.crc32(ends)


class PartReader(io.IOBase):
    def __init__(self, file: pa.NativeFile, part: FilePart) -> None:
        self._file, self._part, self._position = file, part, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._part.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        header, start, _, _ = self._part
        first, stop = self._position, self._part.size if size < 0 else min(self._position + size, self._part.size)
        shift = start - header
        data = self._bytes(first, min(stop, header)) + self._bytes(max(first, header) + shift, stop + shift)
        self._position += len(data)
        return data

    def _bytes(self, start: int, stop: int) -> bytes:
        if stop <= start:
            return b""
        data: bytes = self._file.read_at(stop - start, start)  # type: ignore[call-arg]
        if len(data) < stop - start:
            raise OSError("it has been cut short")
        return data

    def close(self) -> None:
        self._file.close()
        super().close()
