# Windows on a grid are cut into panes: spans of time whose rows all belong to the same windows.
# A window is known by its end. Those of one pane end `step` apart.
from libc.stdint cimport int64_t


cdef struct Pane:
    int64_t index       # neighbouring panes have neighbouring indices
    int64_t start
    int64_t end
    int64_t first_end   # of its windows
    int64_t last_end


cdef class Grid:
    cdef int64_t step
    cdef int64_t span   # the most panes in one window
    cdef bint even      # every pane is `step` long

    # False in a gap between windows; `index` is set even then.
    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil
    # The start of the window that ends at `end`, given one of its panes.
    cdef int64_t start_of(self, int64_t end, const Pane* member) noexcept nogil
    # The pane that a snapshot gives as [start, end). False if there is none such.
    cdef bint recall(self, int64_t start, int64_t end, Pane* pane) noexcept nogil
    cdef bint is_window(self, int64_t start, int64_t end) noexcept nogil
    cdef int bind(self, object edges) except -1
