# The rows that one side of a join holds, in the order of their coming, and each key's in the order of time.
#
# Nothing is removed one at a time. A row that is done with is marked, and stays in its key's list, where no later row
# can reach it. Once most are marked, `sweep` builds all afresh from the rest.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.heap cimport Entry, Heap
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.ledger cimport Ledger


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
    """The place of the first entry at or after this time. It is usually near the end."""
    cdef Py_ssize_t half, stride = 1, high = listing.count
    while stride <= high and listing.entries[high - stride].time >= time:
        high, stride = high - stride, 4 * stride
    cdef Py_ssize_t low = max(high - stride + 1, 0), count = high - low
    while count:
        half = count // 2
        if listing.entries[low + half].time < time:
            low, count = low + half + 1, count - half - 1
        else:
            count = half
    return low
