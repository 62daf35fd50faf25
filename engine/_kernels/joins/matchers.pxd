# A matcher pairs the rows of a join's two sides, and decides when each row is finished.
#
# A pair holds a row number for each side, or -1 for no row. Late rows never get here, so the order in which the sides
# arrive affects only when a pair is found.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from engine._kernels.base.arithmetic cimport CHUNK, END, LOOKAHEAD, earlier, later
from engine._kernels.base.columns cimport Selection
from engine._kernels.base.memory cimport Spool
from engine._kernels.joins.held cimport Held
from engine._kernels.keys.cells cimport Cell, KeyEncoder


cdef enum:
    LEFT = 0
    RIGHT = 1


# These are up to CHUNK rows that have just been appended to their side's ring.
cdef struct NewRows:
    Py_ssize_t first, count
    const int64_t* times
    int64_t lowest, highest     # of the times
    Cell cells[CHUNK]
    uint32_t hashes[CHUNK + 2 * LOOKAHEAD]      # padded with zeros, for prefetching
    uint8_t may_match[CHUNK + 8]                # whether a later row may match the row


cdef inline int64_t shifted(int64_t time, int64_t span) noexcept nogil:
    """Return time + span for a span of either sign, saturating at END - 1 since END is not a valid time."""
    return min(later(time, span), END - 1) if span >= 0 else earlier(time, -span)


cdef class Matcher:
    cdef readonly Held left, right
    cdef KeyEncoder encoder
    cdef bint shows_unmatched[2]
    cdef int64_t unmatched[2]
    cdef int64_t watermarks[2]
    # A search along the links between a key's rows may take this many steps for a batch, and this many more for each of
    # its rows. A search that needs more makes the matcher change to sorted lists.
    cdef Py_ssize_t free_steps, steps_per_row
    cdef Spool lefts, rights    # the pairs that `take` returns

    cdef inline int emit(self, int32_t left, int32_t right) except -1 nogil:
        (<int32_t*>self.lefts.claim(4))[0], (<int32_t*>self.rights.claim(4))[0] = left, right

    # Fills in `rows` for the next rows of a side, before they are appended to its ring.
    cdef int describe(self, int side, Held own, Selection picks, const int64_t* times, NewRows* rows) except -1 nogil

    # Each kind of join defines the methods below.

    # Returns the time before which no later row of the other side can match a row of this side.
    cdef int64_t spent_before(self, int side) noexcept nogil
    # Adding calls these three: before the rows, for each chunk of them, and after them.
    cdef int begin_rows(self, int side, Py_ssize_t count, bint has_grown, bint is_saved) except -1 nogil
    cdef int take_rows(self, int side, NewRows* rows) except -1 nogil
    cdef int end_rows(self, int side) except -1 nogil
    # Matches and finishes the rows whose timers the watermarks have passed.
    cdef int fire_timers(self) except -1 nogil
    # Rebuilds what refers to a side's rows, after the ring has renumbered them. `rows` has their old numbers.
    cdef int renumber(self, int side, const int32_t* rows, Py_ssize_t count) except -1 nogil
    # Returns the number of entries that are kept for a side apart from its ring, those of finished rows included.
    cdef Py_ssize_t entry_count(self, int side) noexcept nogil
