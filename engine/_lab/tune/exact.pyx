"""This hash table finds the trials' firings among the exact windows. Both have the layout of `Firings`."""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint64_t

from engine._kernels.base.arithmetic cimport fold, prefetch


cdef enum:
    KEY, ENDS, ROWS
cdef enum:
    AHEAD = 16


@cython.final
cdef class ExactWindows:
    cdef const int64_t[:, :] windows
    cdef int64_t[::1] slots     # Each slot is a position in `windows`, or -1. At most a quarter are taken.
    cdef uint64_t mask

    def __cinit__(self, const int64_t[:, :] windows not None):
        cdef Py_ssize_t i
        self.windows, self.mask = windows, (4 << int(windows.shape[1]).bit_length()) - 1
        self.slots = np.full(self.mask + 1, -1, np.int64)
        with nogil:
            for i in range(windows.shape[1]):
                self.slots[self.slot_of(windows[KEY, i], windows[ENDS, i])] = i

    cdef inline uint64_t home_of(self, int64_t key, int64_t end) noexcept nogil:
        return (key + fold(end, 0x9E3779B97F4A7C15ULL)) & self.mask

    cdef inline uint64_t slot_of(self, int64_t key, int64_t end) noexcept nogil:
        cdef uint64_t at = self.home_of(key, end)
        while self.slots[at] >= 0:
            if self.windows[KEY, self.slots[at]] == key and self.windows[ENDS, self.slots[at]] == end:
                break
            at = (at + 1) & self.mask
        return at

    def credit(self, const int64_t[:, :] firings not None, int64_t[::1] found not None):
        """Raise each window's entry in `found` to the row count of its firings. Return the unmatched firings."""
        cdef Py_ssize_t i, owner, left = 0, count = firings.shape[1]
        cdef int64_t[::1] unmatched = np.empty(count, np.int64)
        if found.shape[0] < self.windows.shape[1]:
            raise TypeError("every window needs a place")
        with nogil:
            for i in range(count):
                if i + AHEAD < count:
                    prefetch(&self.slots[self.home_of(firings[KEY, i + AHEAD], firings[ENDS, i + AHEAD])])
                owner = self.slots[self.slot_of(firings[KEY, i], firings[ENDS, i])]
                if owner >= 0:
                    found[owner] = max(found[owner], firings[ROWS, i])
                else:
                    unmatched[left] = i
                    left += 1
        return np.asarray(firings).take(unmatched[:left], axis=1)
