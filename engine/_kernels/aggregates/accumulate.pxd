# An accumulator holds one aggregate's state for every group, indexed by group id. Small accumulators are interleaved in
# rows, so that a group costs one cache miss. All-zero bytes are the empty state. Group 0 absorbs the rows that belong
# to no window, and is never merged or emitted.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell


# This struct holds the non-null values of one input column, for up to CHUNK rows in arrival order.
cdef struct ValueChunk:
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
    cdef size_t stride          # words from one group's state to the next
    cdef bint shares_rows       # `states` points into the rows of `Groups`
    cdef Py_ssize_t capacity
    cdef tuple spools           # one output column for each word
    cdef void* borrowed[5]

    cdef inline void move_to(self, uint64_t* states, size_t stride, Py_ssize_t capacity) noexcept nogil:
        self.states, self.stride, self.capacity = states, stride, capacity

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil
    cdef int update(self, const ValueChunk* chunk) except -1 nogil
    # Merges each source into its target. If both hold a row with the same time, the source's row arrived later. This
    # method, `copy_result` and `emit` return the amount to add to `Groups.effort`.
    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil
    # Makes the empty group `target` give the result of `source`. The copy must not be updated or merged afterwards.
    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil
    cdef void clear(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil
    # Appends the groups' results to the output or, if `whole`, their states in the form that `load` accepts.
    cdef int64_t emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil
    cdef object take(self)
    # Fills empty groups with the saved states from position `first` on.
    cdef int load(self, const uint32_t* groups, Py_ssize_t count, object saved, Py_ssize_t first) except -1
    # These methods convert one word of the state between its saved value and its in-memory encoding.
    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil
    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil


cdef class RowCount(Accumulator):
    pass
