from libc.stdint cimport int64_t, uint64_t

from engine._kernels.base.arithmetic cimport END


cdef inline int64_t gap(int64_t start, int64_t end) noexcept nogil:
    """Return `end - start`, clamped to the range from 0 to END."""
    return <int64_t>min(<uint64_t>max(start, end) - <uint64_t>start, <uint64_t>END)
