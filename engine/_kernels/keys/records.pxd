# `KeyRecords` gives each key a record of a fixed number of words, which start as zeros. Ids count from 1, and
# `remove_before` reassigns them.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport ensure
from engine._kernels.base.columns cimport Selection
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport KeyEncoder
from engine._kernels.keys.ledger cimport KeyMap


cdef class KeyRecords:
    cdef Usage usage
    cdef KeyMap keys
    cdef KeyEncoder encoder
    cdef list sizes
    cdef uint64_t* words
    cdef Py_ssize_t stride, capacity
    cdef int64_t last_check     # the time at which `is_removal_due` last began a period
    cdef int64_t rows           # the rows since then

    cdef inline Py_ssize_t count(self) noexcept nogil:
        return self.keys.table.count

    cdef inline uint64_t* record(self, uint32_t key) noexcept nogil:
        ensure(key < self.capacity)
        return self.words + key * self.stride

    cdef inline int64_t bytes(self) noexcept nogil:
        return self.usage.bytes + self.keys.usage.bytes

    # Writes the id of each row's key, and adds the keys that are new. The key's columns must be bound to `encoder`.
    # If the caller `reads_records` next, they are prefetched.
    cdef int find(self, Selection rows, uint32_t* ids, bint reads_records) except -1 nogil
    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil
    # Returns whether to remove the keys that have had no row for longer than `span` at the time `now`. The caller's
    # whole state takes `state_bytes`, and its latest row had the time `latest`.
    cdef bint is_removal_due(self, int64_t now, int64_t span, int64_t latest, int64_t state_bytes) noexcept nogil
    # Removes the keys whose record's first word is a time before this one.
    cdef int remove_before(self, int64_t time) except -1 nogil
    # Returns the keys with these ids, in the form of `CellWriter.take`.
    cdef list written(self, const uint32_t[::1] ids)
