# Tracks each partition's watermark, and finds the lowest.
#
# Partitions are numbered from 0 in order of appearance. Active partitions are in a heap, keyed by a watermark that
# may be stale. Watermarks only rise, so only the top must be up to date. Only the top is refreshed and checked for
# idleness, so no row needs a pass over all partitions.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.arithmetic cimport END, UNSET, later, prefetch
from engine._kernels.base.columns cimport Selection
from engine._kernels.base.heap cimport CACHED_ENTRIES, Entry, Heap, pop, push, replace_top, sift_up
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell, CellWriter, KeyEncoder
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.keys.table cimport Table


cdef struct Partition:
    int64_t proposal        # the highest that its generator has made
    int64_t rows
    int64_t last_clock      # the clock at its last row; UNSET if there was no row or no clock
    bint waiting            # whether it is in the heap
    bint retired            # it will have no more rows


cdef class Partitions:
    cdef Usage usage
    cdef Partition* all
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t capacity
    cdef Heap active
    cdef int64_t highest        # the highest proposal of any partition
    cdef int64_t idle_after     # END for never
    cdef int64_t first_clock
    cdef KeyEncoder encoder
    cdef CellWriter writer
    cdef Table numbers          # name to number + 1
    cdef Cell* names            # indexed by number + 1

    cdef int reserve(self, Py_ssize_t count) except -1 nogil
    # Writes each row's partition number. A new partition gets a number, but is not yet active.
    cdef int identify(self, Selection rows, uint32_t* numbers) except -1 nogil
    # Writes the partition number of each code from 1 on. Both count in order of first appearance.
    cdef int identify_codes(self, Codebook codebook, uint32_t* numbers) except -1 nogil
    cdef int number(self, const Cell* cells, Py_ssize_t count, uint32_t* numbers) except -1 nogil
    # Drops all partitions but `kept`, which must ascend, and renumbers those. All become inactive.
    cdef int keep(self, const int64_t[::1] kept) except -1
    cdef Partitions copy(self)
    # Makes the heap of active partitions equal to that of a copy.
    cdef int copy_active(self, Partitions other) except -1

    cdef inline int activate(self, uint32_t number) except -1 nogil:
        self.all[number].waiting = True
        return push(&self.usage, &self.active, self.all[number].proposal, number)

    cdef inline int64_t idle_from(self, const Partition* partition) noexcept nogil:
        """Return the last clock value at which the partition is still active."""
        if self.first_clock == UNSET:
            return END
        return later(max(partition.last_clock, self.first_clock), self.idle_after)

    cdef inline void refresh_all(self) noexcept nogil:
        """Rebuild the heap from current proposals, which beats repeated repairs of the top if most are stale."""
        cdef Py_ssize_t at
        cdef uint32_t number
        for at in range(self.active.count):
            number = self.active.entries[at].item
            sift_up(&self.active, at, Entry(self.all[number].proposal, number))

    cdef inline int64_t holder(self, int64_t clock) noexcept nogil:
        """Return the active partition with the lowest watermark, or -1 if all are idle."""
        cdef Partition* top
        cdef uint32_t number, next
        cdef Py_ssize_t repairs_left = 3 + self.active.count // 8
        while self.active.count:
            number = self.active.entries[0].item
            top = &self.all[number]
            if self.active.count > CACHED_ENTRIES:
                for next in range(1, 7):
                    prefetch(&self.all[self.active.entries[next].item])
            if top.retired or clock > self.idle_from(top):
                top.waiting = False
                pop(&self.active)
            elif top.proposal == self.active.entries[0].time:
                return number
            elif repairs_left:
                replace_top(&self.active, Entry(top.proposal, number))
                repairs_left -= 1
            else:
                self.refresh_all()
        return -1
