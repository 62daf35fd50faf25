# The order in which aggregates compare the cells of one column.
from libc.stdint cimport int64_t

from engine._kernels.aggregates.bags cimport compare_decimals, compare_text
from engine._kernels.base.arithmetic cimport real_to_rank
from engine._kernels.keys.cells cimport Cell


cpdef enum Ordering:
    AS_SIGNED
    AS_UNSIGNED
    AS_REAL
    AS_DECIMAL
    AS_TEXT


cdef inline int compare_cells(Ordering ordering, const Cell* a, const Cell* b) noexcept nogil:
    if ordering >= AS_DECIMAL:
        return compare_decimals(a, b) if ordering == AS_DECIMAL else compare_text(a, b)
    if ordering == AS_SIGNED:
        return (<int64_t>a.low > <int64_t>b.low) - (<int64_t>a.low < <int64_t>b.low)
    if ordering == AS_UNSIGNED:
        return (a.low > b.low) - (a.low < b.low)
    return (real_to_rank(a.low) > real_to_rank(b.low)) - (real_to_rank(a.low) < real_to_rank(b.low))
