# Two neighbouring panes, which hold nearly all rows. Choosing between them takes no branch to mispredict.
from libc.stdint cimport int64_t, uint64_t

from engine._kernels.windows.grids cimport Pane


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
    """Takes in a pane that adjoins these. Strays replace them only now and then."""
    recent.misses += 1
    if pane.start == recent.end:
        recent.start, recent.middle, recent.end = recent.middle, recent.end, pane.end
        recent.last_ends[0], recent.last_ends[1] = recent.last_ends[1], pane.last_end
    elif pane.end == recent.middle:
        recent.start, recent.last_ends[0] = pane.start, pane.last_end
    elif recent.misses > 64:
        recent.start, recent.middle, recent.end = pane.start, pane.start, pane.end
        recent.last_ends[1], recent.misses = pane.last_end, 0
