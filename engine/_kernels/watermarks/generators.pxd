# A generator is the running side of a strategy: one object keeps the state of every partition.
# It proposes a watermark after each row. The scan keeps each partition's highest proposal, so proposals may fall.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.memory cimport Usage


# Consecutive rows, as a strategy sees them.
cdef struct Observation:
    Py_ssize_t count
    const uint32_t* partitions
    const int64_t* times        # after `confirm_rows`; UNSET where the strategy is to see nothing
    const int64_t* clocks       # UNSET until there is one
    const int64_t* given        # the batch's own number for each row, such as a punctuation; NULL if it has none


cdef class Generator:
    cdef Usage usage
    cdef public bint whole_batches      # observe a batch in one call, not a chunk at a time

    # Partition ids are below `partitions` from now on.
    cdef int reserve(self, Py_ssize_t partitions) except -1 nogil
    # Writes a proposal for each row; UNSET for none.
    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil
    # Whether rows up to this time can be passed over: seeing them changes no state, and proposes no more than this.
    cdef bint is_past(self, int64_t time, int64_t proposal) noexcept nogil
    # No partition's watermark is above this, whatever it proposed. It must not fall as the clock rises.
    cdef int64_t ceiling(self, int64_t clock) noexcept nogil
