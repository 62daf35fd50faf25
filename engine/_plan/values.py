"""Converts the values of each Arrow type to the form that the kernels hold, and back."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import bitmap_of, buffer_of, nulls_of, view_of, words_array
from engine._arrow.rows import plain
from engine._arrow.types import FLOAT64, INT64, Array, ChunkedArray, is_bytes, is_text, logical_type, value_type

Written: TypeAlias = tuple[pa.Buffer, int, pa.Buffer, pa.Buffer]
"""A column from a kernel: a validity byte for each value, the number of nulls, the values, and offsets for text."""

TEXT = -1
_NO_OFFSETS = buffer_of(bytes(8))
_MOST_SMALL_TEXT = 2**31 - 1


class Values:
    """One column's type. The kernels hold a value as a word, as `size` bytes, or as text."""

    def __init__(self, type: pa.DataType) -> None:
        self.type = logical_type(type)
        stored = self.type.storage_type if isinstance(self.type, pa.BaseExtensionType) else self.type
        self._unwrapped = stored
        if pa.types.is_float16(stored):
            stored = pa.float32()
        elif pa.types.is_decimal(stored) and stored.byte_width < 16:
            stored = pa.decimal128(stored.precision, stored.scale)
        elif pa.types.is_null(stored):
            stored = INT64
        self.stored: Any = stored
        self.real = bool(pa.types.is_floating(stored))
        self.decimal = bool(pa.types.is_decimal(stored))
        self.signed = not pa.types.is_unsigned_integer(stored) and not pa.types.is_boolean(stored)
        self.word = bool(
            self.real
            or pa.types.is_integer(stored)
            or pa.types.is_boolean(stored)
            or (pa.types.is_temporal(stored) and not pa.types.is_interval(stored))
        )
        text = is_text(stored) or is_bytes(stored)
        self.supported = bool(self.word or text or self.decimal or pa.types.is_fixed_size_binary(stored))
        self.size: int = 8 if self.word or not self.supported else TEXT if text else stored.byte_width
        self._whole_word = self.word and stored.bit_width == 64

    def as_saved(self) -> "Values":
        """Return the type in which a key is saved, of which one array holds any number of keys."""
        return Values(pa.large_binary() if self.size == TEXT else self.stored)

    def reads_in_place(self, type: pa.DataType) -> bool:
        """Return whether the kernels can take an array of this type as it is."""
        type = value_type(type)
        return bool(type == self.stored or any(kind(type) and kind(self.stored) for kind in (is_text, is_bytes)))

    def adapt(self, array: Array) -> Array:
        """Return an array of this column's type in a layout that the kernels read."""
        array = plain(array)
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        return array if self.reads_in_place(array.type) else array.cast(self.stored)

    def from_words(self, words: pa.Buffer, bitmap: pa.Buffer | None) -> Array:
        if self._whole_word:
            return self._restore(words_array(self.stored, words, bitmap))
        if self.real or pa.types.is_boolean(self.stored):
            return self._restore(words_array(FLOAT64 if self.real else INT64, words, bitmap).cast(self.stored))
        narrow = view_of(words, np.int64).astype(f"i{self.stored.byte_width}")
        return self._restore(pa.Array.from_buffers(self.stored, len(narrow), [bitmap, buffer_of(narrow)]))

    def from_cells(self, written: Written) -> Array | ChunkedArray:
        """Return a kernel's column as Arrow. It is chunked only where the text is too long for one array of `type`."""
        valid, nulls, values, offsets = written
        bitmap = bitmap_of(view_of(valid, np.uint8)) if nulls else None
        if self.word:
            return self.from_words(values, bitmap)
        if self.size != TEXT:
            return self._restore(pa.Array.from_buffers(self.stored, valid.size, [bitmap, values]))
        if not valid.size:
            offsets = _NO_OFFSETS
        if values.size <= _MOST_SMALL_TEXT and self.stored in (pa.string(), pa.binary()):
            small = buffer_of(view_of(offsets, np.int64).astype(np.int32))
            return self._restore(pa.Array.from_buffers(self.stored, valid.size, [bitmap, small, values]))
        large = pa.large_string() if is_text(self.stored) else pa.large_binary()
        parts = self._narrowed(pa.Array.from_buffers(large, valid.size, [bitmap, offsets, values]))
        return parts[0] if len(parts) == 1 else pa.chunked_array(parts)

    def whole_from_cells(self, written: Written) -> Array:
        """Return a kernel's column as one array. The values must be few, or of a type that holds any amount."""
        values = self.from_cells(written)
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values

    def _narrowed(self, text: Array) -> list[Array]:
        if text.type == self.stored or text.buffers()[2].size <= _MOST_SMALL_TEXT or len(text) == 1:  # type: ignore[union-attr]
            return [self._restore(text.cast(self.stored))]
        halves = text[: len(text) // 2], text[len(text) // 2 :]
        return [part for half in halves for part in self._narrowed(pa.concat_arrays([half]))]

    def _restore(self, array: Array) -> Array:
        if self.stored is self.type:
            return array
        if pa.types.is_null(self.type):
            return nulls_of(len(array))
        array = array.cast(self._unwrapped)
        return array if self._unwrapped is self.type else pa.ExtensionArray.from_storage(self.type, array)  # type: ignore[arg-type]
