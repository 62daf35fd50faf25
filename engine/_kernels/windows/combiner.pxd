# combiner.pyx explains the design.
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from engine._kernels.aggregates.groups cimport Groups
from engine._kernels.base.columns cimport Column
from engine._kernels.base.lateness cimport Lateness
from engine._kernels.base.memory cimport Usage
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.windows.grids cimport Grid


# This class holds the states of a batch's combined rows, with one entry for each pane and key, in order of panes.
cdef class Combined:
    cdef Usage usage
    cdef Codebook codebook
    cdef Py_ssize_t first_row   # no earlier row of the batch is among them
    cdef Py_ssize_t count
    cdef int64_t* starts        # the start of each entry's pane
    cdef uint16_t* codes
    cdef uint64_t* words        # `count` words for each word of the state, in the order of `copy_words`

    # Merges up to CHUNK entries into these groups. `groups` must be bound to the batch that was combined.
    cdef int merge_into(
        self, Groups groups, const uint32_t* targets, const uint32_t* entries, Py_ssize_t count
    ) except -1 nogil


cdef class Combiner:
    cdef Grid grid
    cdef Groups groups          # group number `pane * codes + code` belongs to that pane of the strip and that key
    cdef Lateness lateness
    cdef bint is_final
    cdef int64_t origin         # the start of the strip's first pane
    cdef Py_ssize_t panes, codes

    cdef Py_ssize_t closed_panes(self, int64_t watermark) noexcept nogil
    cdef bint place_strip(
        self, const int64_t* times, Py_ssize_t count, int64_t watermark, Py_ssize_t most_groups
    ) noexcept nogil
    cdef Py_ssize_t add_rows(
        self, const int64_t* times, const uint16_t* codes, Py_ssize_t first_row, Py_ssize_t stop, const TimeStep* steps,
        Py_ssize_t step_count, int64_t watermark, int32_t* left, Py_ssize_t most_left,
    ) except -2 nogil
    cdef int move_states(self, Combined combined) except -1 nogil
    # Combines rows from `first_row` on, which meet `watermark` and then the steps. Returns the `Combined` and the
    # positions of all other rows of the batch, or None if too few rows can be combined.
    cdef object combine(
        self, Column times, Codebook codebook, tuple lanes, Py_ssize_t first_row, const int64_t[:, ::1] steps,
        int64_t watermark,
    )
