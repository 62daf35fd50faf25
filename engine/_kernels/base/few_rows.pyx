"""Copies a few rows into a record batch that is one block of memory, which pyarrow takes over in a single call.

Building each array through pyarrow costs several times as much, and about half of all short pushes have a late row.
"""
import pyarrow as pa

from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport ensure
from engine._kernels.base.columns cimport BITS, OFFSETS, Buffers, Column


# This is the struct of Arrow's C data interface.
cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept nogil
    void* private_data


cdef struct Child:
    ArrowArray array
    const void* buffers[3]


cdef enum:
    MOST_BYTES = 1 << 16

cdef object import_batch = pa.RecordBatch._import_from_c
cdef const void* NO_VALIDITY = NULL


cdef void release(ArrowArray* array) noexcept nogil:
    """Free the block, which only the batch itself points to. pyarrow never moves a child out of its batch."""
    free(array.private_data)
    array.release = NULL


cdef inline int64_t padded(int64_t size) noexcept:
    return (size + 15) & -16


cdef int64_t size_of(Column column, const int64_t* rows, Py_ssize_t count) noexcept:
    """Return the bytes that these rows of the column need, or more than MOST_BYTES if `copy_rows` cannot take them."""
    cdef const Buffers* values = &column.values
    cdef const int32_t* offsets
    cdef int64_t i, text = 0
    if column.nullable or column.encoded or values.layout == BITS or values.layout > OFFSETS:
        return MOST_BYTES + 1
    if values.layout != OFFSETS:
        return padded(count * values.width)
    if values.width != 4:
        return MOST_BYTES + 1
    offsets = <const int32_t*>values.values + values.offset
    for i in range(count):
        text += offsets[rows[i] + 1] - offsets[rows[i]]
    return padded(4 * count + 4) + padded(text)


cdef void copy_rows(const Buffers* values, const int64_t* rows, Py_ssize_t count, Child* child) noexcept:
    cdef uint8_t* out = <uint8_t*>child.buffers[1]
    cdef int32_t* ends = <int32_t*>out
    cdef const int32_t* offsets
    cdef Py_ssize_t i
    if values.layout != OFFSETS:
        for i in range(count):
            memcpy(out + i * values.width, values.values + (values.offset + rows[i]) * values.width, values.width)
        return
    offsets, out = <const int32_t*>values.values + values.offset, out + padded(4 * count + 4)
    child.array.n_buffers, child.buffers[2] = 3, out
    for i in range(count):
        ends[i + 1] = ends[i] + offsets[rows[i] + 1] - offsets[rows[i]]
        if ends[i + 1] > ends[i]:
            memcpy(out + ends[i], values.data[0] + offsets[rows[i]], ends[i + 1] - ends[i])


cdef object numbered_rows(
    tuple columns, const int64_t* rows, Py_ssize_t count, int64_t first_number, const int64_t* extra, schema
):
    cdef Py_ssize_t i, at, width = len(columns) + 2
    cdef int64_t head = padded(width * (sizeof(Child) + sizeof(void*))), size = 2 * padded(8 * count)
    cdef Column column
    for column in columns:
        for i in range(count):
            ensure(0 <= rows[i] < column.length)
        size += size_of(column, rows, count)
    if size > MOST_BYTES:
        return None
    cdef Child* children = <Child*>calloc(head + size, 1)
    if children == NULL:
        raise MemoryError()
    cdef ArrowArray** pointers = <ArrowArray**>(children + width)
    cdef uint8_t* out = <uint8_t*>children + head
    for at in range(width):
        children[at].array = ArrowArray(count, 0, 0, 2, 0, &children[at].buffers[0], NULL, NULL, release, NULL)
        children[at].buffers[1], pointers[at] = out, &children[at].array
        if at < width - 2:
            column = columns[at]
            copy_rows(&column.values, rows, count, &children[at])
            out += size_of(column, rows, count)
        else:
            for i in range(count):
                (<int64_t*>out)[i] = first_number + rows[i] if at == width - 2 else extra[i]
            out += padded(8 * count)
    cdef ArrowArray batch = ArrowArray(count, 0, 0, 1, width, &NO_VALIDITY, pointers, NULL, release, children)
    try:
        return import_batch(<uintptr_t>&batch, schema)
    finally:
        if batch.release != NULL:  # pyarrow has not taken it.
            release(&batch)
