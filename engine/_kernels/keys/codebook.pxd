# The distinct keys of one batch, numbered. Where they are few, every later stage looks a small number up in an
# array, and the encoding and hashing are done once, on whichever thread prepares the batch.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from engine._kernels.base.columns cimport Buffers, Column
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell, KeyEncoder


cdef enum:
    MOST_CODES = 1 << 13


cdef class Codebook:
    cdef Usage usage
    cdef uint16_t* codes        # for each row; they start at 1
    cdef Cell* cells            # by code
    cdef Py_ssize_t count       # above every code
    cdef Py_ssize_t most

    cdef uint32_t add(self, const Cell* cell) except? 0 nogil
    cdef uint32_t find(self, const Cell* key, uint16_t* slots, uint64_t salt) except? 0 nogil
    cdef Py_ssize_t guess_even(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt,
    ) noexcept nogil
    cdef Py_ssize_t guess_uneven(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt, int64_t last_wide_read,
    ) noexcept nogil
    cdef Py_ssize_t guess_long(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt,
    ) noexcept nogil
    cdef bint number_by_int32(self, Column column, const Buffers* numbers, uint16_t* slots) except -1 nogil
    cdef void clear(self) noexcept nogil
    # Each of these gives whether every row got a code.
    cdef bint number(self, Column only, KeyEncoder encoder, Py_ssize_t rows, uint16_t* slots) except -1 nogil
    cdef bint number_strings(self, const Buffers* text, uint16_t* slots) except -1 nogil
    cdef bint number_by_hash(self, KeyEncoder encoder, Py_ssize_t rows, uint16_t* slots) except -1 nogil
    cdef bint number_by_position(self, Column column, uint16_t* slots) except -1 nogil


# None if the keys are too many for it to pay.
cdef Codebook make_codebook(tuple columns, Py_ssize_t rows)
