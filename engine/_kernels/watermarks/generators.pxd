# A generator runs a watermark strategy, and keeps its state for every partition. It proposes a watermark after each
# row. Proposals may fall, since the scan keeps each partition's highest.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.memory cimport Usage


# An observation is a run of consecutive rows, as a strategy sees them.
cdef struct Observation:
    Py_ssize_t count
    const uint32_t* partitions
    const int64_t* times        # after `confirm_rows` is applied; UNSET for rows that the strategy must ignore
    const int64_t* clocks       # UNSET until there is one
    const int64_t* given        # an extra value for each row, such as a punctuation, or NULL


cdef class Generator:
    cdef Usage usage
    cdef public bint whole_batches      # observe a batch in one call, not a chunk at a time

    # Makes room for partition ids below `partitions`.
    cdef int reserve(self, Py_ssize_t partitions) except -1 nogil
    # Writes a proposal for each row, or UNSET for no proposal.
    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil
    # Returns whether rows up to `time` can be skipped, because they change no state and propose at most `proposal`.
    cdef bint is_past(self, int64_t time, int64_t proposal) noexcept nogil
    # Returns an upper limit on every partition's watermark. The limit must not fall as the clock rises.
    cdef int64_t ceiling(self, int64_t clock) noexcept nogil
