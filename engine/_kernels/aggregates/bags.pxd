# A bag accumulator has state of variable size. Each group's single word points to a bag of items, or is NULL.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.aggregates.accumulate cimport Accumulator
from engine._kernels.base.arithmetic cimport leading_zeros
from engine._kernels.base.memory cimport Spool
from engine._kernels.keys.cells cimport Cell, CellWriter


cdef struct BagItem:
    Cell cell           # zeroed in unused items
    int64_t word        # a time or a count


# `capacity` items follow this header.
cdef struct Bag:
    uint32_t count
    uint32_t capacity


cdef inline BagItem* items_of(const Bag* bag) noexcept nogil:
    return <BagItem*>(bag + 1)


# A window that fires repeatedly keeps its values sorted, so that a result need not read them all. Sorting costs about
# as much as RESULTS_BEFORE_INDEX results, so it starts only after that many.
cdef enum:
    RESULTS_BEFORE_INDEX = 24
    FEWEST_TO_INDEX = 64


cdef inline size_t first_run(size_t count) noexcept nogil:
    """Return the length of the first of the two sorted runs that hold `count` values.

    The second run has about sqrt(count) values, so inserting is cheap. The runs are merged when this length changes.
    """
    return count & -(<size_t>1 << (64 - leading_zeros(count | 1)) // 2 + 1)


cdef class BagAccumulator(Accumulator):
    cdef uint64_t salt
    cdef CellWriter cells
    cdef Spool words
    cdef public bint gives_states   # emit states instead of results, for a later stage to merge

    cdef inline Bag** bag_at(self, uint32_t group) noexcept nogil:
        return <Bag**>self.states + group

    cdef Bag* new_bag(self, uint64_t capacity) except NULL nogil
    cdef void free_bag(self, Bag** slot) noexcept nogil
    cdef int write_item(self, const Cell* cell, int64_t word) except -1 nogil
    cdef int sort_by_word(self, Bag* bag) except -1 nogil

    # Subclasses define the methods below. `add` takes an item from a row, another bag or a snapshot.
    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil
    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil
    cdef int write_state(self, Bag* bag) except -1 nogil
    # Writes the result, and returns the number of bytes that it read to compute it.
    cdef int64_t write_result(self, Bag* bag) except -1 nogil


cdef class Distinct(BagAccumulator):
    cdef BagItem* find(self, Bag** slot, const Cell* cell) except NULL nogil


cdef int compare_text(const Cell* a, const Cell* b) noexcept nogil
cdef int compare_decimals(const Cell* a, const Cell* b) noexcept nogil
# Sorts items by word, stably. `spare` must have room for half of them.
cdef void sort_items(BagItem* items, BagItem* spare, size_t count) noexcept nogil
