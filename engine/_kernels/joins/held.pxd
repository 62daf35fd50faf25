# `Held` buffers the rows of one side of a join in arrival order, and lists each key's rows in time order.
#
# Rows are not removed one by one. A finished row is marked `done` and stays in its key's list, outside the time range
# of any later row. Once most rows are done, `sweep` rebuilds everything from the rest.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.heap cimport Entry, Heap
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.ledger cimport KeyMap


cdef enum:
    NEAR = 32


cdef struct HeldRow:
    int64_t time
    uint32_t key            # its id in `keys`; 0 if no later row can match it
    uint32_t chunk          # the Arrow batch that holds its columns
    uint32_t position
    char matched
    char done


# A key's list has an entry for each of its rows, with the row's time and number.
cdef struct KeyList:
    const Entry* entries
    Py_ssize_t count


cdef class Held:
    cdef Usage usage
    cdef HeldRow* rows
    cdef Py_ssize_t capacity
    cdef readonly Py_ssize_t count, done
    # A key's word packs its list's start in `entries` (high half) and length. A full list moves to twice the space.
    cdef KeyMap keys
    cdef Entry* entries
    cdef Py_ssize_t entries_used, entries_capacity
    cdef Heap disordered    # keys whose lists are only partly sorted, with the length of the sorted part

    cdef inline KeyList listing(self, uint32_t key) noexcept nogil:
        cdef int64_t word = max(self.keys.words[key], 0)
        return KeyList(self.entries + (word >> 32), word & 0x7FFFFFFF)

    cdef int reserve(self, Py_ssize_t more) except -1 nogil
    cdef int add_to_lists(self, Py_ssize_t first) except -1 nogil
    cdef int append(self, uint32_t key, Entry entry) except -1 nogil
    cdef int put_in_order(self, uint32_t key, Py_ssize_t ordered) except -1 nogil
    cdef int sweep(self) except -1 nogil


cdef inline Py_ssize_t first_from(KeyList listing, int64_t time) noexcept nogil:
    """Return the index of the first entry at or after `time`, by branchless binary search."""
    cdef const Entry* low = listing.entries
    cdef Py_ssize_t half, count = listing.count
    if count == 0:
        return 0
    while count > 1:
        half = count >> 1
        low += half & -<Py_ssize_t>(low[half - 1].time < time)
        count -= half
    return low - listing.entries + (low.time < time)


cdef inline Py_ssize_t first_near(KeyList listing, int64_t time, Py_ssize_t guess) noexcept nogil:
    """Return `first_from`, searching the entries around `guess` first."""
    cdef Py_ssize_t first = min(max(guess - NEAR // 2, 0), listing.count - NEAR)
    cdef Py_ssize_t before = 0 if first < 0 else first_from(KeyList(listing.entries + first, NEAR), time)
    return first + before if 0 < before < NEAR else first_from(listing, time)
