# An accumulator is a column of states, indexed by group id. All-zero bytes are the empty state.
# Group 0 is a sink for rows that join no window; it is never merged or emitted.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell


# The non-null values of one input column, for up to CHUNK rows in arrival order.
cdef struct Feed:
    Py_ssize_t count
    const uint32_t* groups
    const int64_t* times
    const uint64_t* words       # set for columns read as numbers
    const Cell* cells           # set for columns read as cells


cdef class Accumulator:
    cdef Usage usage
    cdef uint64_t* states
    cdef Py_ssize_t width       # words per group
    cdef Py_ssize_t capacity
    cdef tuple spools           # one for each word
    cdef void* borrowed[5]

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil
    cdef int update(self, const Feed* feed) except -1 nogil
    # Where both hold a row of the same time, the source's arrived later.
    # This and `emit` give what they add to `Groups.effort`.
    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil
    cdef void clear(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil
    # Spools results or, when `whole`, states that `load` accepts.
    cdef int64_t emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil
    cdef object take(self)
    # Fills empty groups with the saved states from position `first` on.
    cdef int load(self, const uint32_t* groups, Py_ssize_t count, object saved, Py_ssize_t first) except -1
    # The word that is stored for a logical value, and back.
    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil
    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil


cdef class RowCount(Accumulator):
    pass
