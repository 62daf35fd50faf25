# `KeyIndex` finds the rows of one side of an interval join by their keys.
#
# It starts as a chained hash table over the ring: each row's record links to the previous row with the same slot. A
# chain ends at the first row below the ring's tail, so rows expire at no cost. A key with many rows makes a long chain,
# of which a search needs only a part. The index then changes to a sorted list for each key.
#
# Finished rows stay in the chains and lists, since they lie outside the time range of any later row.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.memory cimport Spool, Usage
from engine._kernels.joins.held cimport Held
from engine._kernels.joins.lists cimport KeyLists
from engine._kernels.joins.matchers cimport NewRows
from engine._kernels.keys.cells cimport Cell
from engine._kernels.keys.ledger cimport KeyMap


# A row's record in the ring. Two fill a cache line.
cdef struct Link:
    Cell key
    int64_t time
    uint32_t previous
    uint32_t hash


# The bytes of long keys follow this header. Slabs form a queue, in the order of their rows.
cdef struct Slab:
    Slab* next
    Py_ssize_t last_row
    size_t size, used       # both include the header


cdef class KeyIndex:
    cdef Usage usage
    cdef Held held
    cdef int64_t highest        # no row has a later time
    cdef uint32_t* heads        # the last row of each slot; NULL until a row is chained
    cdef size_t head_count
    cdef int shift              # a hash's slot is its top bits
    cdef Slab* oldest
    cdef Slab* newest
    cdef bint is_listed
    cdef KeyMap keys
    cdef KeyLists lists

    cdef inline Link* link_of(self, Py_ssize_t row) noexcept nogil:
        return <Link*>self.held.ring.records + (row & self.held.ring.mask)

    # Indexes the new rows that may match later, and returns their number.
    cdef Py_ssize_t add(self, const NewRows* rows) except -1 nogil
    cdef int keep_text(self, Py_ssize_t row) except -1 nogil
    cdef void free_text_before(self, Py_ssize_t row) noexcept nogil
    cdef int insert(self, const uint32_t* rows, Py_ssize_t count) except -1 nogil
    # Indexes the live rows before `stop` anew, in chains or in lists. A `stop` of 0 leaves the chains no table.
    cdef int rebuild(self, Py_ssize_t stop, bint is_listed) except -1 nogil
    # Rebuilds the index after the ring has been renumbered.
    cdef int renumber(self) except -1 nogil
    # Appends the pairs of the other side's new rows with the chained rows from `low` to `high` after them. Returns the
    # steps left. If that is negative, the search has stopped, and appended nothing.
    cdef Py_ssize_t search_chains(
        self, const NewRows* rows, int64_t low, int64_t high, Py_ssize_t steps, Spool new_rows, Spool own_rows
    ) except? -1 nogil
    # Writes the id in `lists` of each of these rows' keys, or 0.
    cdef void find_lists(self, const NewRows* rows, uint32_t* keys) noexcept nogil
