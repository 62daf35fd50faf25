# Each key keeps the rows of its bounded frame in a ring. The key's rows are numbered modulo 2**32, and row n is entry
# `n & mask` of the ring. An entry holds the row's time, its value in each lane, and scratch words for the aggregators.
#
# `Frames` works out how each row moves its key's frame. Each `Aggregator` then follows those moves in a loop of its
# own, while the entries are still in the cache.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.columns cimport Column
from engine._kernels.base.memory cimport Spool
from engine._kernels.keys.cells cimport Cell, word_cell


cdef enum:
    # The rows of one pass. Each touches a few cache lines, which must all stay in the first two levels.
    MOVES = 256


cdef extern from *:
    # An aggregator links to a row by its number with this bit set, so that 0 is no link. Every mask clears the bit.
    const uint32_t LINKED "0x80000000U"


# The frame of one row. It held the rows from `old_start` up to `old_end`, and now holds those from `start` up to `end`.
# An aggregator first adds the new rows and then removes the old ones, since `start` may lie past `old_end`.
cdef struct Move:
    uint64_t* record        # the key's record, which holds the aggregators' states
    uint64_t* entries
    uint32_t mask, old_start, start, old_end, end
    bint flips              # see `summaries.pyx`


# A lane's place in an entry. A null's value is zeros. If the lane may have nulls, a 32-bit mark holds the number of the
# key's earlier values that were not null, times two, plus 1 if this one is not.
cdef struct Place:
    int value               # in words
    int mark                # in 32-bit units, or 0 if the lane has no nulls
    bint is_cell            # whether the value is a cell, and not a word


cdef class FrameLane:
    cdef Place place
    cdef readonly int width             # the words of a value: 0 if only its presence counts, 1, or 2 for a cell
    cdef readonly bint has_nulls
    cdef bint is_canonical
    cdef Py_ssize_t size
    cdef int tally                      # where the record counts the values that were not null, in 32-bit units
    cdef Column column


cdef class Aggregator:
    cdef FrameLane lane, by             # `by` orders the rows, and is `lane` unless the aggregate takes two columns
    cdef Py_ssize_t scratch_words, state_words
    cdef uint64_t most_items            # the longest list that a result can be, or 0 if results are no lists
    cdef tuple spools
    cdef void* borrowed[5]
    # `Frames` sets the words in an entry, and where this aggregator's words lie in an entry and in a record.
    cdef Py_ssize_t stride, scratch, state

    cdef inline uint64_t* entry(self, const Move* move, uint32_t row) noexcept nogil:
        return move.entries + (row & move.mask) * self.stride

    cdef inline uint64_t* claim(self, Py_ssize_t column, Py_ssize_t count) except NULL nogil:
        """Append words to one of the output's columns, and return them for the caller to fill."""
        return <uint64_t*>(<Spool>self.borrowed[column]).claim(8 * count)

    # Follows at most MOVES moves, and appends a result for each to the output.
    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil
    # Is told that the ring of the key with this record has a new size.
    cdef void note_resize(self, uint64_t* record) noexcept nogil
    cdef int64_t output_bytes(self) noexcept nogil


cdef inline bint is_present(Place place, const uint64_t* entry) noexcept nogil:
    return not place.mark or (<const uint32_t*>entry)[place.mark] & 1


cdef inline Cell cell_in(Place place, const uint64_t* entry) noexcept nogil:
    """Return a value that is not null as a cell, which borrows any long text from the entry."""
    return (<const Cell*>(entry + place.value))[0] if place.is_cell else word_cell(entry[place.value])
