# A grid cuts time into panes, which are spans whose rows all belong to the same windows. A window is identified by its
# end. The windows of one pane end `step` apart, unless a clock change falls between them.
from libc.stdint cimport int64_t, uint64_t


cdef struct Pane:
    int64_t index       # neighbouring panes have neighbouring indices
    int64_t start
    int64_t end
    int64_t first_end   # the ends of the first and last windows that contain the pane
    int64_t last_end


cdef class Grid:
    cdef int64_t step
    cdef int64_t span   # the most panes in one window
    cdef bint even      # every pane is `step` long

    # Finds the pane that contains `time`. Returns False in a gap between windows, but still sets `index`.
    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil
    # Returns the start of the window that ends at `end`, given one of its panes.
    cdef int64_t start_of(self, int64_t end, const Pane* member) noexcept nogil
    # Finds the pane that a snapshot saved as [start, end). Returns False if the grid has no such pane.
    cdef bint locate_saved(self, int64_t start, int64_t end, Pane* pane) noexcept nogil
    cdef bint is_window(self, int64_t start, int64_t end) noexcept nogil
    # Returns the first end of the pane's windows after `time`, which must be in [first_end, last_end).
    cdef int64_t end_after(self, const Pane* pane, int64_t time) noexcept nogil
    cpdef int bind(self, object edges) except -1
    # Drops what the grid knows of panes before `time`. A later `bind` can supply them again.
    cdef int forget_before(self, int64_t time) except -1


# This struct caches two adjacent panes, which hold nearly all rows. Choosing between them needs no branch.
cdef struct RecentPanes:
    int64_t start, middle, end      # the earlier pane may be empty
    int64_t last_ends[2]
    int64_t misses


cdef inline RecentPanes no_panes() noexcept nogil:
    cdef RecentPanes recent
    recent.start = recent.middle = recent.end = recent.last_ends[0] = recent.last_ends[1] = 0
    recent.misses = 64
    return recent


cdef inline bint is_recent(const RecentPanes* recent, int64_t time) noexcept nogil:
    return <uint64_t>(time - recent.start) < <uint64_t>(recent.end - recent.start)


cdef inline void remember(RecentPanes* recent, const Pane* pane) noexcept nogil:
    """Cache a pane if it adjoins the cached ones. A distant pane replaces them only after many misses."""
    recent.misses += 1
    if pane.start == recent.end:
        recent.start, recent.middle, recent.end = recent.middle, recent.end, pane.end
        recent.last_ends[0], recent.last_ends[1] = recent.last_ends[1], pane.last_end
    elif pane.end == recent.middle:
        recent.start, recent.last_ends[0] = pane.start, pane.last_end
    elif recent.misses > 64:
        recent.start, recent.middle, recent.end = pane.start, pane.start, pane.end
        recent.last_ends[1], recent.misses = pane.last_end, 0
