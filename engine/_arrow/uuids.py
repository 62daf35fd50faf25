"""Writes UUIDs as text."""

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import bitmap_of, buffer_of, nulls_of, validity, view_of
from engine._arrow.types import Array

_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_DIGIT_PLACES = np.array([place for place in range(36) if place not in (8, 13, 18, 23)])


def uuid_texts(uuids: Array) -> Array:
    """Format each 16-byte value as a lower-case, hyphenated UUID."""
    count = len(uuids)
    if not count:
        return nulls_of(0, pa.large_string())
    raw = view_of(uuids.buffers()[1], np.uint8)[16 * uuids.offset :][: 16 * count].reshape(count, 16)
    letters = np.full((count, 36), ord("-"), np.uint8)
    letters[:, _DIGIT_PLACES[::2]], letters[:, _DIGIT_PLACES[1::2]] = _HEX_DIGITS[raw >> 4], _HEX_DIGITS[raw & 15]
    offsets = np.arange(count + 1, dtype=np.int64) * 36
    buffers: list[pa.Buffer | None] = [bitmap_of(validity(uuids)), buffer_of(offsets), buffer_of(letters)]
    return pa.Array.from_buffers(pa.large_string(), count, buffers)
