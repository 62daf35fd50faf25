"""Compares a column of text with one short text. Arrow's kernel calls `memcmp` for each row, after a branch."""
import pyarrow as pa

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport load_word
from engine._kernels.base.columns cimport OFFSETS, Column
from engine._kernels.keys.cells cimport HIGH_MASKS, LOW_MASKS, Cell, text_cell


ctypedef fused Offset:
    int32_t
    int64_t


cdef void compare(const Offset* offsets, const uint8_t* data, Py_ssize_t count, Cell text, uint8_t* out) noexcept nogil:
    cdef int64_t length = (text.high >> 56) - 1, last_wide_read = offsets[count] - 16
    cdef uint64_t low_mask = LOW_MASKS[length], high_mask = HIGH_MASKS[length], high = text.high & high_mask, differs
    cdef uint8_t[16] copy
    cdef const uint8_t* value
    cdef Py_ssize_t i
    cdef unsigned bits = 0
    for i in range(count):
        value = data + offsets[i]
        if offsets[i] > last_wide_read:
            value = copy
            if offsets[i] < offsets[count]:
                memcpy(copy, data + offsets[i], offsets[count] - offsets[i])
        differs = (load_word(value) & low_mask ^ text.low) | (load_word(value + 8) & high_mask ^ high)
        bits = bits >> 1 | ((differs | (offsets[i + 1] - offsets[i] ^ length)) == 0) << 7
        out[i >> 3] = bits
    out[(count - 1) >> 3] = bits >> (-count & 7)


def equal_to(array, bytes text not None):
    """Return whether each value is this text, or None if the caller must use Arrow's kernel."""
    if len(text) > 15 or not len(array) or array.null_count:
        return None
    cdef Column column = Column(array)
    if column.encoded or column.values.layout != OFFSETS:
        return None
    cdef Cell cell = text_cell(text, len(text))
    cdef const uint8_t* offsets = column.values.values + column.values.offset * column.values.width
    bits = pa.allocate_buffer((column.length + 7) // 8)
    cdef uint8_t* out = <uint8_t*><uintptr_t>bits.address
    with nogil:
        if column.values.width == 4:
            compare(<const int32_t*>offsets, column.values.data[0], column.length, cell, out)
        else:
            compare(<const int64_t*>offsets, column.values.data[0], column.length, cell, out)
    return pa.Array.from_buffers(pa.bool_(), column.length, [None, bits])
