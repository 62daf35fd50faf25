"""The bytes that a schema registry's serializers put before a payload, and guesses at a message's format.

A frame is a zero byte and a schema's 4-byte id, or a byte of 1 and its 16-byte GUID. For Protobuf, a list of indexes
follows, which leads to the message's type within its schema.
"""

import uuid
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, is_true, numbers_of, view_of
from engine._arrow.types import Array
from engine._sources.kafka.fetching import value_starts

_ID_BYTES = {0: 5, 1: 17}
"""The size of a schema's id, counting the first byte, which tells its kind."""
_MOST_PASSES = 8
"""The first frames of a batch each take a pass over it. In the wrong format, every message may have its own."""
_SIGNATURES = {
    b"Obj\x01": "a whole Avro file",
    b"\xc3\x01": "Avro's single-object encoding",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1": "a Parquet file",
    b"<": "XML",
}
_OWN_DECODER = "Give a function that reads it as decode"


class Frame(NamedTuple):
    schema: bytes
    """The id or the GUID, with its first byte."""
    indexes: tuple[int, ...] = ()


class Framed(NamedTuple):
    """The messages of one batch that have the same frame."""

    frame: Frame
    rows: Int64s
    payloads: Array


def schema_name(schema: bytes) -> str:
    return str(uuid.UUID(bytes=schema[1:]) if schema[0] else int.from_bytes(schema[1:]))


def id_sizes(values: Array) -> Int64s:
    """Return the size of the schema's id with which each message starts, or 0."""
    starts, data = value_starts(values), view_of(values.buffers()[2] or b"\xff", np.uint8)
    firsts, lengths = data.take(starts[:-1], mode="clip"), np.diff(starts)
    sizes = np.zeros(len(values), np.int64)
    for first, size in _ID_BYTES.items():
        sizes[(firsts == first) & (lengths >= size)] = size
    return sizes


def without_prefix(values: Array, size: int) -> Array:
    return pc.binary_slice(values, size, max(values.get_total_buffer_size(), size))


def by_frame(values: Array, *, has_indexes: bool = False) -> Iterator[Framed]:
    """Group the messages by their frames. Messages that have no whole frame are left out."""
    rows = np.flatnonzero(id_sizes(values))
    for _ in range(_MOST_PASSES):
        if not len(rows):
            return
        rest: Any = values if len(rows) == len(values) else values.take(int64_array(rows))
        if (found := _frame_of(rest[0].as_py(), has_indexes)) is None:
            rows = rows[1:]
            continue
        frame, prefix = found
        is_alike = pc.starts_with(rest, prefix)  # type: ignore[call-overload]
        mask: NDArray[np.bool_] = is_true(is_alike)
        yield Framed(frame, rows[mask], without_prefix(rest if mask.all() else rest.filter(is_alike), len(prefix)))
        rows = rows[~mask]
    yield from _by_sorting(values, rows, has_indexes)


def _by_sorting(values: Array, rows: Int64s, has_indexes: bool) -> Iterator[Framed]:
    """Group these rows in the order of their bytes, in which the messages of each frame are adjacent."""

    def lacks(prefix: bytes, row: int) -> bool:
        return not values[row].as_py().startswith(prefix)

    rows, start = rows[numbers_of(pc.sort_indices(values.take(int64_array(rows))), np.int64)], 0
    while start < len(rows):
        if (found := _frame_of(values[rows[start]].as_py(), has_indexes)) is None:
            start += 1
            continue
        frame, prefix = found
        end = bisect_left(rows, True, start, key=partial(lacks, prefix))
        alike, start = np.sort(rows[start:end]), end
        yield Framed(frame, alike, without_prefix(values.take(int64_array(alike)), len(prefix)))


def _frame_of(message: bytes, has_indexes: bool) -> tuple[Frame, bytes] | None:
    """Return the frame of a message that starts with an id, and the frame's bytes. Return None if it is cut off."""
    size = _ID_BYTES[message[0]]
    try:
        indexes, end = _message_indexes(message, size) if has_indexes else ((), size)
    except ValueError:
        return None
    return Frame(message[:size], indexes), message[:end]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the unsigned number that starts at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError


def _message_indexes(data: bytes, at: int) -> tuple[tuple[int, ...], int]:
    """Read a count and that many indexes, all doubled by zigzag encoding. A count of 0 stands for the first type."""
    count, at = _varint(data, at)
    indexes = []
    for _ in range(count // 2):
        index, at = _varint(data, at)
        indexes.append(index // 2)
    return tuple(indexes) or (0,), at


def _is_protobuf(data: bytes) -> bool:
    """Whether the bytes are a whole series of Protobuf's fields."""
    at = 0
    try:
        while at < len(data):
            tag, at = _varint(data, at)
            if tag < 8 or tag & 7 not in (0, 1, 2, 5):
                return False
            if tag & 7 in (0, 2):
                value, at = _varint(data, at)
                at += value if tag & 7 == 2 else 0
            else:
                at += 8 if tag & 7 == 1 else 4
    except ValueError:
        return False
    return at == len(data) > 0


def _is_text(data: bytes) -> bool:
    """Whether the first bytes are UTF-8 without control characters. The last character may be cut off."""
    start = data[:200].decode(errors="replace").rstrip("\ufffd")
    return "\ufffd" not in start and not any(letter < " " and not letter.isspace() for letter in start)


def use_format(name: str) -> str:
    registry = "" if name == "json" else ", with schema.registry.url in config"
    return f"Use format={name!r} (--input-format {name}){registry}"


def likely_format(message: bytes, expected: str) -> str | None:
    """Return sentences that name the message's likely format and the cure, if that is not the `expected` one."""
    size = _ID_BYTES.get(message[0], 0) if message else 0
    is_framed = 0 < size <= len(message)
    payload = message[size:] if is_framed else message
    if payload.lstrip()[:1] in (b"{", b"[") and _is_text(payload):
        return None if expected == "json" else f"It looks like JSON. {use_format('json')}."
    if is_framed:
        name = "protobuf" if payload[:1] == b"\0" and _is_protobuf(payload[1:]) else "avro"
        return None if expected == name else f"It looks like {name.title()} from a schema registry. {use_format(name)}."
    if signed := next((name for start, name in _SIGNATURES.items() if message.startswith(start)), None):
        return f"It looks like it is {signed}. {_OWN_DECODER}."
    if _is_text(message):
        return f"It looks like plain text or CSV. {_OWN_DECODER}." if message and expected != "json" else None
    name = "protobuf" if _is_protobuf(message) else "avro"
    in_header = f"If a header has its schema's id: {use_format(name)}. Otherwise: " if expected == "json" else ""
    return f"It looks like {name.title()} with no schema's id before it. {in_header}{_OWN_DECODER}."


def large_binary(*values: bytes) -> Array:
    return pa.array(values, pa.large_binary())
