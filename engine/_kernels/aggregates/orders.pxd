# The order in which aggregates compare the cells of one column, and the accumulator that keeps rows by that order.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from engine._kernels.aggregates.bags cimport Bag, BagAccumulator, compare_decimals, compare_text
from engine._kernels.base.arithmetic cimport real_to_rank
from engine._kernels.keys.cells cimport Cell, CellWriter


cpdef enum Ordering:
    AS_SIGNED
    AS_UNSIGNED
    AS_REAL
    # The orderings above compare words, and those below compare bytes.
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


# A value that is no word is stored as the address of a cell.
cdef struct ChosenRow:
    uint64_t by         # a word is stored as its rank, in which the higher wins
    int64_t time
    uint64_t value


cdef class ChosenBy(BagAccumulator):
    cdef Py_ssize_t by_size, size
    cdef Ordering ordering
    cdef bint highest, gives_lists
    cdef uint64_t flip          # turns a word into its rank
    cdef uint32_t n
    # A group's floor is 0 until its bag begins with n rows in order. From then on, a row with a lower rank cannot be
    # kept. Where `by` is no word, the floor is then 1.
    cdef uint64_t* floors
    cdef CellWriter results
    cdef Cell loaded_by         # while loading, the first item of a pair; otherwise empty

    # Sets `wanted` to 1 for each row that may be kept, given its `by` as a word. Leaves the others as they are.
    cdef void mark_contenders(
        self, const uint64_t* words, const uint32_t* groups, Py_ssize_t count, uint8_t* wanted
    ) noexcept nogil
    cdef int offer(self, uint32_t group, const ChosenRow* row) except -1 nogil
    cdef int offer_cells(self, uint32_t group, const Cell* by, const Cell* value, int64_t time) except -1 nogil
    cdef void drop_rows(self, Bag* bag, uint32_t kept) noexcept nogil
    cdef int keep_best(self, Bag* bag) except -1 nogil
