# The rows that one side of a join holds, in the order of their coming, and each key's in the order of time.
#
# Nothing is removed one at a time. A row that is done with is marked, and stays in its key's list, where no later row
# can reach it. Once most are marked, `sweep` builds all afresh from the rest.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.heap cimport Entry, Heap
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.ledger cimport Ledger


cdef enum:
    NEAR = 32


cdef struct HeldRow:
    int64_t time
    uint32_t key            # its id in `keys`; 0 for a row that no later one can match
    uint32_t chunk          # where its columns are
    uint32_t position
    char matched
    char done


# A key's entries: the time and the number of each of its rows.
cdef struct Listing:
    const Entry* entries
    Py_ssize_t count


cdef class Held:
    cdef Usage usage
    cdef HeldRow* rows
    cdef Py_ssize_t capacity
    cdef readonly Py_ssize_t count, done
    # A key's word is where its list starts in `entries`, above its length. A full list moves, to twice the room.
    cdef Ledger keys
    cdef Entry* entries
    cdef Py_ssize_t entries_used, entries_capacity
    cdef Heap disordered    # keys whose lists are in order only up to some length, by that length

    cdef inline Listing listing(self, uint32_t key) noexcept nogil:
        cdef int64_t word = max(self.keys.words[key], 0)
        return Listing(self.entries + (word >> 32), word & 0x7FFFFFFF)

    cdef int reserve(self, Py_ssize_t more) except -1 nogil
    cdef int enlist(self, Py_ssize_t first) except -1 nogil
    cdef int append(self, uint32_t key, Entry entry) except -1 nogil
    cdef int put_in_order(self, uint32_t key, Py_ssize_t ordered) except -1 nogil
    cdef int sweep(self) except -1 nogil


cdef inline Py_ssize_t first_from(Listing listing, int64_t time) noexcept nogil:
    """The place of the first entry at or after this time, with no branch to mispredict."""
    cdef const Entry* low = listing.entries
    cdef Py_ssize_t half, count = listing.count
    if count == 0:
        return 0
    while count > 1:
        half = count >> 1
        low += half & -<Py_ssize_t>(low[half - 1].time < time)
        count -= half
    return low - listing.entries + (low.time < time)


cdef inline Py_ssize_t first_near(Listing listing, int64_t time, Py_ssize_t guess) noexcept nogil:
    """`first_from`, which looks only at a few entries if the place is near the guess."""
    cdef Py_ssize_t first = min(max(guess - NEAR // 2, 0), listing.count - NEAR)
    cdef Py_ssize_t before = 0 if first < 0 else first_from(Listing(listing.entries + first, NEAR), time)
    return first + before if 0 < before < NEAR else first_from(listing, time)
