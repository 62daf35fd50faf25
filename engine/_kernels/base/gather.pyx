"""Implements `take` for the most common column types. Arrow's costs far more per call and per string."""
import pyarrow as pa

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, widen_extent
from engine._kernels.base.columns cimport OFFSETS, REAL, Buffers, Column

ctypedef fused Word:
    uint32_t
    uint64_t


cdef inline char* address_of(buffer) except? NULL:
    return <char*><uintptr_t>buffer.address


cdef void gather_words(const Word* values, const int64_t* rows, Py_ssize_t count, Word* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = values[rows[i]]


cdef object gather_text(type, const Buffers* text, const uint32_t* codes, const int64_t* rows, Py_ssize_t count):
    cdef const int32_t* offsets = <const int32_t*>text.values + text.offset
    cdef const uint8_t* data = text.data[0]
    cdef int64_t row, length, size = 0, last_wide_read = offsets[text.length] - 16
    cdef Py_ssize_t i
    new_offsets = pa.allocate_buffer(4 * count + 4)
    cdef int32_t* ends = <int32_t*>address_of(new_offsets)
    with nogil:
        ends[0] = 0
        for i in range(count):
            row = rows[i] if codes == NULL else codes[rows[i]]
            size += offsets[row + 1] - offsets[row]
            ends[i + 1] = size
    if size > INT32_MAX:
        return None
    new_data = pa.allocate_buffer(size + 16)
    cdef char* out = address_of(new_data)
    with nogil:
        for i in range(count):
            row, length = rows[i] if codes == NULL else codes[rows[i]], ends[i + 1] - ends[i]
            if length <= 16 and offsets[row] <= last_wide_read:
                memcpy(out + ends[i], data + offsets[row], 16)
            elif length:
                memcpy(out + ends[i], data + offsets[row], length)
    return pa.Array.from_buffers(type, count, [None, new_offsets, new_data], 0)


def gather(array, const int64_t[::1] positions not None):
    """Return the values at `positions`, decoding any dictionary, or None if the caller must use Arrow's `take`."""
    cdef Py_ssize_t count = positions.shape[0]
    type = array.type
    if not count or array.null_count or isinstance(getattr(type, "value_type", type), pa.BaseExtensionType):
        return None
    cdef Column column = Column(array)
    cdef const Buffers* values = &column.values
    cdef const int64_t* rows = &positions[0]
    cdef int64_t lowest = END, highest = UNSET
    widen_extent(rows, count, &lowest, &highest)
    if lowest < 0 or highest >= column.length:
        raise IndexError(lowest if lowest < 0 else highest)
    if column.nullable or column.encoded and column.codes.width != 4:
        return None
    if values.layout == OFFSETS and values.width == 4 and column.encoded:
        return gather_text(
            type.value_type, values, <const uint32_t*>column.codes.values + column.codes.offset, rows, count
        )
    if values.layout == OFFSETS and values.width == 4:
        return gather_text(type, values, NULL, rows, count)
    if values.layout > REAL or values.width < 4 or column.encoded:
        return None
    taken = pa.allocate_buffer(values.width * count)
    cdef char* out = address_of(taken)
    with nogil:
        if values.width == 4:
            gather_words(<const uint32_t*>values.values + values.offset, rows, count, <uint32_t*>out)
        else:
            gather_words(<const uint64_t*>values.values + values.offset, rows, count, <uint64_t*>out)
    return pa.Array.from_buffers(type, count, [None, taken], 0)
