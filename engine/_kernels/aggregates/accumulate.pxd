# An accumulator is a column of states, indexed by group id. Those of a few words lie side by side in rows, so that a
# group costs one cache miss. All-zero bytes are the empty state.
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
    const Cell* partners        # set for lanes that have a partner


cdef class Accumulator:
    cdef Usage usage
    cdef uint64_t* states
    cdef Py_ssize_t width       # words per group
    cdef size_t stride          # words from one group's to the next's
    cdef bint shares_rows       # `states` points into the rows of `Groups`
    cdef Py_ssize_t capacity
    cdef tuple spools           # one for each word
    cdef void* borrowed[5]

    cdef inline void move_to(self, uint64_t* states, size_t stride, Py_ssize_t capacity) noexcept nogil:
        self.states, self.stride, self.capacity = states, stride, capacity

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil
    cdef int update(self, const Feed* feed) except -1 nogil
    # Where both hold a row of the same time, the source's arrived later.
    # This and `emit` give what they add to `Groups.effort`.
    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil
    # Makes an empty group give the result of another. It takes no more rows, and is merged into nothing.
    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil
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
