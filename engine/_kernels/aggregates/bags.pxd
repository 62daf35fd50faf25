# Accumulators whose state grows: each group's one word points to a bag of items, or is NULL.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.aggregates.accumulate cimport Accumulator
from engine._kernels.base.arithmetic cimport leading_zeros
from engine._kernels.base.memory cimport Spool
from engine._kernels.keys.cells cimport Cell, CellWriter


cdef struct BagItem:
    Cell cell           # empty in unused places
    int64_t word        # a time or a count


# `capacity` items follow this header.
cdef struct Bag:
    uint32_t count
    uint32_t capacity


cdef inline BagItem* items_of(const Bag* bag) noexcept nogil:
    return <BagItem*>(bag + 1)


# A window that fires again and again keeps its values in order, so that a result need not read them all.
# Ordering them costs about as much as this many results, so it waits until it has given those.
cdef enum:
    RESULTS_BEFORE_INDEX = 24
    FEWEST_TO_INDEX = 64


cdef inline size_t first_run(size_t count) noexcept nogil:
    """Values in order lie in two sorted runs. This is the length of the first, which leaves about sqrt(count).

    A new value then moves only part of the short run, and the runs are merged whenever this length changes.
    """
    return count & -(<size_t>1 << (64 - leading_zeros(count | 1)) // 2 + 1)


cdef class BagAccumulator(Accumulator):
    cdef uint64_t salt
    cdef CellWriter cells
    cdef Spool words
    cdef public bint gives_states   # in place of results, for a later stage to merge

    cdef inline Bag** place(self, uint32_t group) noexcept nogil:
        return <Bag**>self.states + group

    cdef Bag* new_bag(self, uint64_t capacity) except NULL nogil
    cdef void free_bag(self, Bag** place) noexcept nogil
    cdef int write_item(self, const Cell* cell, int64_t word) except -1 nogil

    # What a subclass defines. `add` takes an item from a row, another bag or a snapshot.
    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil
    cdef int expect(self, Bag** place, uint64_t more) except -1 nogil
    cdef int write_state(self, Bag* bag) except -1 nogil
    # Gives the bytes that it had to read to work the result out.
    cdef int64_t write_result(self, Bag* bag) except -1 nogil


cdef class Distinct(BagAccumulator):
    cdef BagItem* find(self, Bag** place, const Cell* cell) except NULL nogil


cdef int compare_text(const Cell* a, const Cell* b) noexcept nogil
cdef int compare_decimals(const Cell* a, const Cell* b) noexcept nogil
# Orders by word, keeping the order of ties.
cdef void sort_items(BagItem* items, BagItem* spare, size_t count) noexcept nogil
