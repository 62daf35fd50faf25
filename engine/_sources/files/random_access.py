"""Opens a Parquet file for the page reader, and for pyarrow if that is needed too."""

import os

import pyarrow as pa

from engine._sources.locations import Location

_LOCAL_BUFFER, _REMOTE_BUFFER = 64 << 10, 8 << 20


class RandomAccess:
    """An open file. Kernels read a local one through its descriptor, without the GIL."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._native: pa.NativeFile | None = None
        self.buffer_size = _LOCAL_BUFFER if location.is_local else _REMOTE_BUFFER
        """A local file decodes fastest through a buffer that stays in cache; a remote one pays for each request."""
        # The `fileno` of pyarrow's own files does not work in every version.
        self.descriptor = os.open(location.path, os.O_RDONLY) if location.is_local and location.part is None else -1

    def for_pyarrow(self) -> pa.NativeFile:
        """Return the file as pyarrow reads it. That closes the descriptor, so no kernel may have been given it yet."""
        if self._native is None:
            self.close()  # `align` keeps many files open, so each may take only one descriptor.
            self._native = self.location.open()
        return self._native

    def size(self) -> int:
        return self.for_pyarrow().size() if self.descriptor < 0 else os.fstat(self.descriptor).st_size

    def read_at(self, size: int, start: int) -> bytes:
        if self.descriptor >= 0:
            return os.pread(self.descriptor, size, start)
        return self.for_pyarrow().read_at(size, start)  # type: ignore[call-arg]

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)
        if self._native is not None:
            self._native.close()
