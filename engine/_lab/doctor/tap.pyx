"""A tap shows the doctor what the watermark scan sees, so that the scan's rules need no second copy."""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from engine._kernels.watermarks.generators cimport Generator, Observation

from engine._arrow.arrays import pooled_int64s


@cython.final
cdef class Tap(Generator):
    """A tap wraps a watermark generator, and copies out each row's partition, clock and proposed watermark."""
    cdef Generator inner
    cdef uint32_t[::1] partitions
    cdef int64_t[::1] clocks, proposals
    cdef Py_ssize_t filled

    def __cinit__(self, Generator inner not None):
        self.inner, self.whole_batches = inner, inner.whole_batches
        self.expect(0)

    def expect(self, Py_ssize_t rows):
        """Allocate and return the arrays of partitions, clocks and proposals that the next batch's scan will fill."""
        block = pooled_int64s(3 * rows)
        arrays = block[2 * rows:].view(np.uint32)[:rows], block[:rows], block[rows:2 * rows]
        self.partitions, self.clocks, self.proposals = arrays
        self.filled = 0
        return arrays

    cdef int reserve(self, Py_ssize_t partitions) except -1 nogil:
        return self.inner.reserve(partitions)

    cdef int64_t ceiling(self, int64_t clock) noexcept nogil:
        return self.inner.ceiling(clock)

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        if self.filled + observation.count > self.clocks.shape[0]:
            raise ValueError("the scan has more rows than were expected")
        self.inner.observe(observation, proposals)
        self.usage.bytes = self.inner.usage.bytes
        if observation.count:
            memcpy(&self.partitions[self.filled], observation.partitions, 4 * observation.count)
            memcpy(&self.clocks[self.filled], observation.clocks, 8 * observation.count)
            memcpy(&self.proposals[self.filled], proposals, 8 * observation.count)
        self.filled += observation.count
        return 0
