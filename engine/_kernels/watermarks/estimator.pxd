# An estimator is a strategy that keeps a record for each partition, and saves it as a list of 64-bit words. A record is
# all zeros until its partition's first row. Large parts are allocated separately, when they are needed.
from libc.stdint cimport int64_t

from engine._kernels.base.arithmetic cimport END, subtract_overflows
from engine._kernels.base.memory cimport Spool
from engine._kernels.watermarks.generators cimport Generator


cdef class Estimator(Generator):
    cdef char* records
    cdef Py_ssize_t record_size
    cdef Py_ssize_t capacity

    # By default, `write` and `read` copy a record's bytes, and `check` says whether a loaded record is valid.
    cdef int write(self, const void* record, Spool words) except -1
    cdef int read(self, void* record, const int64_t* words, Py_ssize_t count) except -1
    cdef bint check(self, const void* record) noexcept

    cdef inline bint is_alone(self) noexcept nogil:
        """Return whether there is one partition, so that a loop can keep a copy of its record in registers."""
        return self.capacity == 1


cdef inline int64_t distance(int64_t high, int64_t low) noexcept nogil:
    """Return high - low, saturating at END. `high` must not be below `low`."""
    cdef int64_t difference = 0
    return END if subtract_overflows(high, low, &difference) else difference


cdef inline int64_t whole_ticks(double span) noexcept nogil:
    """Round a non-negative span down to ticks, saturating at END."""
    return <int64_t>span if span < 9.2e18 else END
