# A stable radix sort of int64 times, which is fastest when they are nearly in order.
from libc.stdint cimport int64_t


# Writes the positions of `times` to `order`, by time and then by position. `order` and `spare` each have room for
# `count` items, which must be below 2**31.
cdef void order_by_time(const int64_t* times, Py_ssize_t count, int64_t* order, int64_t* spare) noexcept nogil
