# A codebook dictionary-encodes the keys of one batch. If few keys are distinct, later stages index arrays by a small
# code. Keys are then encoded and hashed only once, on whichever thread prepares the batch.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from engine._kernels.base.columns cimport Buffers, Column
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell


cdef enum:
    MOST_CODES = 1 << 13


cdef class Codebook:
    cdef Usage usage
    cdef uint16_t* codes        # each row's code, from 1
    cdef Cell* cells            # each code's key
    cdef Py_ssize_t count       # the highest code + 1
    cdef Py_ssize_t most
    # A long cell borrows its bytes from the only column or, for keys of several columns, from `text`.
    cdef tuple columns
    cdef uint8_t* text

    cdef uint32_t add(self, const Cell* cell) noexcept nogil
    cdef uint32_t find(self, const Cell* key, uint16_t* slots, uint64_t salt) noexcept nogil
    cdef Py_ssize_t guess_same_length(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt,
    ) noexcept nogil
    cdef Py_ssize_t guess_short(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt, int64_t last_wide_read,
    ) noexcept nogil
    cdef Py_ssize_t guess_long(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt,
    ) noexcept nogil
    # Each of these methods assigns codes, and returns whether every row got one. `slots` is scratch space.
    cdef bint number(self, Column column, uint16_t* slots) noexcept nogil
    cdef bint number_strings(self, const Buffers* text, uint16_t* slots) noexcept nogil
    cdef bint number_by_hash(self, Column column, uint16_t* slots) noexcept nogil
    cdef bint number_by_position(self, Column column, uint16_t* slots) noexcept nogil
    cdef bint number_by_int32(self, Column column, const Buffers* numbers, uint16_t* slots) noexcept nogil


# Returns None if too many keys are distinct for a codebook to help.
cdef Codebook make_codebook(tuple columns, Py_ssize_t rows)
