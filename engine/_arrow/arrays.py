"""Converts Arrow arrays to and from NumPy arrays and raw buffers, without copying where possible."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.types import INT64, Array, ChunkedArray
from engine._kernels.base.pooled import pooled

Int64s: TypeAlias = NDArray[np.int64]
Number = TypeVar("Number", bound=np.generic)


# pyarrow's stubs reject the buffer protocol and types chosen at run time, so a few wrappers here hide that.
buffer_of = cast(Callable[[Any], pa.Buffer], pa.py_buffer)


def view_of(buffer: Any, dtype: type[Number]) -> NDArray[Number]:
    return np.frombuffer(buffer, dtype)


def pooled_int64s(count: int) -> Int64s:
    return pooled(count, np.int64)


def nulls_of(count: int, type: pa.DataType | None = None) -> Array:
    return cast(Callable[..., Array], pa.nulls)(count, type)


def numbers_of(array: Array, dtype: type[Number]) -> NDArray[Number]:
    """Return a NumPy view of a fixed-width array. The values at null positions are arbitrary."""
    if not len(array):
        return np.empty(0, dtype)
    values: Any = array.buffers()[1]
    return np.frombuffer(values, dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def text_buffers(array: Array) -> tuple[Any, NDArray[np.uint8]]:
    """Return the offsets (32 or 64 bits) and the bytes of the array, cast to text if necessary."""
    if not pa.types.is_string(array.type):
        array = array.cast(pa.large_string())
    if not len(array):
        return np.zeros(1, np.int32), np.empty(0, np.uint8)
    buffers: list[Any] = array.buffers()
    width = np.dtype(np.int32 if pa.types.is_string(array.type) else np.int64)
    offsets = np.frombuffer(buffers[1], width, len(array) + 1, array.offset * width.itemsize)
    return offsets, np.frombuffer(buffers[2] or b"", np.uint8)[: offsets[-1]]


def validity(array: Array) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    valid: NDArray[np.bool_] = array.is_valid().to_numpy(zero_copy_only=False)
    return valid


def bitmap_of(valid: NDArray[Any]) -> pa.Buffer:
    return buffer_of(np.packbits(valid, bitorder="little"))


def words_array(type: pa.DataType, words: pa.Buffer, bitmap: pa.Buffer | None = None) -> Array:
    """Wrap a buffer of 64-bit values as an array of the given type."""
    return pa.Array.from_buffers(type, words.size // 8, [bitmap, words])


# The next two functions avoid `pa.array`, which imports pandas if it is installed. That costs 0.5 s and 40 MB.
def int64_array(numbers: NDArray[np.integer[Any]], type: pa.DataType = INT64) -> Array:
    return words_array(type, buffer_of(np.ascontiguousarray(numbers, np.int64)))


def text_array(*texts: str) -> Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(buffer_of, (offsets, b"".join(encoded)))])


def is_true(conditions: Array) -> NDArray[np.bool_]:
    """Return a mask of the values that are true. A null counts as false."""
    if isinstance(conditions, pa.BooleanArray) and len(conditions) and not conditions.null_count:
        skipped, first = divmod(conditions.offset, 8)
        packed = view_of(conditions.buffers()[1], np.uint8)[skipped:]
        return np.unpackbits(packed, count=first + len(conditions), bitorder="little")[first:].view(np.bool_)
    truths: NDArray[np.bool_] = conditions.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
    return truths


def python_values(array: Array | ChunkedArray) -> list[Any]:
    return array.to_pylist()


def repeated_text(text: str, count: int) -> Array:
    """Return `count` copies of a text. The text must not be empty, and the copies must total under 2 GiB."""
    encoded = text.encode(errors="replace")
    offsets = np.arange(0, len(encoded) * count + 1, len(encoded), dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), count, [None, buffer_of(offsets), buffer_of(encoded * count)])


def python_texts(texts: Array) -> list[str]:
    """Decode an array with no nulls into Python strings, replacing any invalid UTF-8."""
    return [value.decode(errors="replace") for value in python_values(texts.cast(pa.large_binary()))]
