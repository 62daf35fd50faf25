"""Arrow arrays to and from NumPy and raw buffers, with no copy."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.types import INT64

Int64s: TypeAlias = NDArray[np.int64]
Number = TypeVar("Number", bound=np.generic)


def numbers_of(array: pa.Array, dtype: type[Number]) -> NDArray[Number]:
    """A view of a fixed-width array's values. Those under nulls are arbitrary."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def validity(array: pa.Array) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    valid: NDArray[np.bool_] = array.is_valid().to_numpy(zero_copy_only=False)
    return valid


def bitmap_of(valid: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(valid, bitorder="little"))


def words_array(type: pa.DataType, words: pa.Buffer, bitmap: pa.Buffer | None = None) -> pa.Array:
    return pa.Array.from_buffers(type, words.size // 8, [bitmap, words])


# `pa.array` would do what these two do, but it imports pandas where that is installed: half a second and 40 MB.
def int64_array(numbers: NDArray[np.int64], type: pa.DataType = INT64) -> pa.Array:
    return words_array(type, pa.py_buffer(np.ascontiguousarray(numbers, np.int64)))


def text_array(*texts: str) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(pa.py_buffer, (offsets, b"".join(encoded)))])
