"""Implements `take` for the most common column types. Arrow's costs far more per call and per string."""
import numpy as np
import pyarrow as pa

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, widen_extent
from engine._kernels.base.columns cimport BITS, OFFSETS, REAL, Buffers, Column

ctypedef fused Word:
    uint32_t
    uint64_t

cdef object allocate_buffer = pa.allocate_buffer, from_buffers = pa.Array.from_buffers, EXTENSION = pa.BaseExtensionType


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
    if codes != NULL:
        for i in range(count):
            if codes[rows[i]] >= text.length:
                raise ValueError("a dictionary code points outside its dictionary")
    new_offsets = allocate_buffer(4 * count + 4)
    cdef int32_t* ends = <int32_t*>address_of(new_offsets)
    with nogil:
        ends[0] = 0
        for i in range(count):
            row = rows[i] if codes == NULL else codes[rows[i]]
            size += offsets[row + 1] - offsets[row]
            ends[i + 1] = size
    if size > INT32_MAX:
        return None
    new_data = allocate_buffer(size + 16)
    cdef char* out = address_of(new_data)
    with nogil:
        for i in range(count):
            row, length = rows[i] if codes == NULL else codes[rows[i]], ends[i + 1] - ends[i]
            if length <= 16 and offsets[row] <= last_wide_read:
                memcpy(out + ends[i], data + offsets[row], 16)
            elif length:
                memcpy(out + ends[i], data + offsets[row], length)
    return from_buffers(type, count, [None, new_offsets, new_data], 0)


cdef inline bint can_gather(Column column, type) except -1:
    cdef const Buffers* values = &column.values
    if column.nullable or isinstance(type.value_type if column.encoded else type, EXTENSION):
        return False
    if values.layout == OFFSETS:
        return values.width == 4 and (not column.encoded or column.codes.width == 4)
    return values.layout <= REAL and values.width >= 4 and not column.encoded


cdef object gather_column(Column column, type, const int64_t* rows, Py_ssize_t count):
    cdef const Buffers* values = &column.values
    if column.encoded:
        return gather_text(
            type.value_type, values, <const uint32_t*>column.codes.values + column.codes.offset, rows, count
        )
    if values.layout == OFFSETS:
        return gather_text(type, values, NULL, rows, count)
    taken = allocate_buffer(values.width * count)
    cdef char* out = address_of(taken)
    with nogil:
        if values.width == 4:
            gather_words(<const uint32_t*>values.values + values.offset, rows, count, <uint32_t*>out)
        else:
            gather_words(<const uint64_t*>values.values + values.offset, rows, count, <uint64_t*>out)
    return from_buffers(type, count, [None, taken], 0)


def gather_columns(tuple columns not None, types, const int64_t[::1] positions not None):
    """Do `gather` for each `Column`, given the types of their arrays. Return None unless that works for all."""
    cdef Py_ssize_t count = positions.shape[0]
    cdef int64_t lowest = END, highest = UNSET
    cdef Column column
    if not count:
        return None
    widen_extent(&positions[0], count, &lowest, &highest)
    for number, column in enumerate(columns):
        if lowest < 0 or highest >= column.length:
            raise IndexError(lowest if lowest < 0 else highest)
        if not can_gather(column, types[number]):
            return None
    arrays = []
    for number, column in enumerate(columns):
        array = gather_column(column, types[number], &positions[0], count)
        if array is None:
            return None
        arrays.append(array)
    return arrays


def gather_arrays(arrays, positions):
    """Do `gather` for each array, checking the positions only once. Return None unless that works for all."""
    types = [array.type for array in arrays]
    for array, type in zip(arrays, types):
        if array.null_count or isinstance(getattr(type, "value_type", type), EXTENSION):
            return None
    return gather_columns(tuple([Column(array) for array in arrays]), types, positions)


def gather(array, positions):
    """Return the values at `positions`, decoding any dictionary, or None if the caller must use Arrow's `take`."""
    arrays = gather_arrays((array,), positions)
    return None if arrays is None else arrays[0]


def true_positions(conditions):
    """Return the positions at which an array of booleans, or of the null type, is true."""
    cdef Column column = Column(conditions)
    cdef const Buffers* bits = &column.values
    cdef Py_ssize_t row, at, count = 0
    if column.encoded or not (bits.all_null or bits.layout == BITS):
        raise TypeError("the conditions must be plain booleans")
    positions = np.empty(column.length + 1, np.int64)
    cdef int64_t[::1] found = positions
    cdef const uint8_t* validity = bits.values if bits.validity == NULL else bits.validity
    with nogil:
        for row in range(0 if bits.all_null else column.length):
            at, found[count] = bits.offset + row, row
            count += (bits.values[at >> 3] & validity[at >> 3]) >> (at & 7) & 1
    return positions[:count]
