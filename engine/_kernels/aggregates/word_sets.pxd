# word_sets.pyx explains the design. `Groups` and its lanes need these declarations to link the counters and feed them.
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from engine._kernels.aggregates.bags cimport BagAccumulator
from engine._kernels.base.arithmetic cimport CHUNK
from engine._kernels.base.columns cimport Column, Selection


cdef packed struct WordSlot:
    uint64_t word
    uint8_t counters    # a bit for each counter that has seen the word; 0 in an empty slot


# A 32-bit count for each counter follows this header.
cdef struct WordSet:
    WordSlot* slots
    uint32_t capacity   # 0 or a power of two
    uint32_t filled


cdef class DistinctWordCount(BagAccumulator):
    cdef readonly object source
    cdef void* owner            # the first of the linked counters, which holds the sets of all
    cdef Py_ssize_t number      # this counter's place among them

    # Only the owner uses the fields below.
    cdef Py_ssize_t counters
    cdef char* sets
    cdef size_t set_size
    cdef Py_ssize_t set_count
    # These arrays hold each row's word, and the counters that take the row, for the current chunk.
    cdef uint64_t row_words[CHUNK]
    cdef uint8_t row_counters[CHUNK]
    cdef bint has_all_words

    # Makes a counter that has no state yet share this one's sets. Returns False if too many do so already.
    cdef bint link(self, DistinctWordCount other) noexcept
    # Takes a chunk in place of `update`. `valid` may be NULL. Linked counters must each get every chunk, in order.
    cdef int take_rows(
        self, Column column, Selection positions, const uint8_t* valid, const uint32_t* groups
    ) except -1 nogil
    cdef int count_rows(self, const uint32_t* groups, Py_ssize_t count) except -1 nogil
    cdef int grow(self, WordSet* values, size_t more) except -1 nogil
    cdef int write_values(self, uint32_t group) except -1 nogil
