"""The envelope of a snapshot: a version, a JSON header, Arrow IPC streams, and a checksum of them all."""

import json
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import buffer_of, int64_array
from engine._arrow.rows import take_rows
from engine._errors import StateError

VERSION = 3
MAGIC = b"FLOODMRK"
_HEAD = struct.Struct("<8sII")
"""The magic, the version, and the header's length."""
_TAIL = struct.Struct("<QI")
"""The number of bytes before the tail, and their CRC-32."""


class Section(NamedTuple):
    schema: pa.Schema
    batches: Iterable[pa.RecordBatch]
    key_groups: Callable[[pa.RecordBatch], NDArray[np.uint16]] | None = None
    """A function that gives each row's key group. With it, the rows are written in that order."""


class _Summing:
    """Passes bytes on to a file, keeping their number and checksum."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = self.checksum = 0

    def write(self, data: Any) -> None:
        self.size += len(data)
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.write(data)


def pack(file: BinaryIO, header: dict[str, Any], sections: Iterable[Section]) -> None:
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # Arrow's buffers are read in place, so they must be aligned.
    summing = _Summing(file)
    summing.write(_HEAD.pack(MAGIC, VERSION, len(text)) + text)
    for schema, batches, key_groups in sections:
        with pa.ipc.new_stream(summing, schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer:  # type: ignore[arg-type]
            for batch in batches:
                if key_groups is None:
                    writer.write_batch(batch)
                elif batch.num_rows:
                    # The sort is stable, because a key's rows must be loaded in the order in which they were dumped.
                    writer.write_batch(take_rows(batch, int64_array(np.argsort(key_groups(batch), kind="stable"))))
    file.write(_TAIL.pack(summing.size, summing.checksum))


def damaged(cause: object) -> StateError:
    return StateError(f"The snapshot is damaged: {str(cause).rstrip('.')}. Use another copy, or an earlier snapshot.")


def unpack(data: bytes) -> tuple[int, Any, list[Section]]:
    """Return the version, the header and the sections.

    Raises StateError for a fault in the envelope, and ValueError or Arrow's errors for one inside it.
    """
    if not data or not data.startswith(MAGIC[: len(data)]):
        raise StateError("This is not a Floodmark snapshot, or its start is damaged. Give the bytes of snapshot().")
    end = len(data) - _TAIL.size
    if end < _HEAD.size:
        raise damaged("it is cut short")
    _, version, header_size = _HEAD.unpack_from(data)
    if version > VERSION:
        raise StateError(
            f"The snapshot has the format version {version}, which is newer than this Floodmark's {VERSION}. "
            "Upgrade Floodmark."
        )
    size, checksum = _TAIL.unpack_from(data, end)
    if size != end:
        raise damaged("it is cut short, or its end has changed")
    if version < 1 or checksum != zlib.crc32(memoryview(data)[:end]):
        raise damaged("its checksum does not match")
    start = _HEAD.size + header_size
    if start > end or start % 8:
        raise damaged("its header has a wrong length")
    header, sections = json.loads(data[_HEAD.size : start]), []
    body = pa.BufferReader(buffer_of(data)[start:end])
    while body.tell() < body.size():
        reader = pa.ipc.open_stream(body, options=pa.ipc.IpcReadOptions(use_threads=False))
        sections.append(Section(reader.schema, list(reader)))
    return version, header, sections
