"""Maps times to panes and windows. Callers must exclude times whose window bounds would overflow."""
import numpy as np

cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, earlier, ensure, floor_divide, later
from engine._kernels.base.memory cimport Spool


cdef inline int64_t cell_of(int64_t time, int64_t period, int64_t offset, int64_t* into) noexcept nogil:
    """Return the index of the period that contains `time`, and set `into` to the time since that period began."""
    cdef int64_t number = floor_divide(time, period)
    into[0] = time - number * period - offset
    if into[0] < 0:
        into[0] += period
        number -= 1
    return number


cdef class Grid:
    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil:
        return False

    cdef int64_t start_of(self, int64_t end, const Pane* member) noexcept nogil:
        return member.start

    cdef bint locate_saved(self, int64_t start, int64_t end, Pane* pane) noexcept nogil:
        return (
            self.locate(start, pane)
            and pane.start == start < end == pane.end
            and end <= pane.first_end <= pane.last_end
            and UNSET < self.start_of(pane.first_end, pane) <= start
        )

    cdef bint is_window(self, int64_t start, int64_t end) noexcept nogil:
        cdef Pane pane
        return start < end and self.locate(end - 1, &pane) and pane.end == end and self.start_of(end, &pane) == start

    cdef int64_t end_after(self, const Pane* pane, int64_t time) noexcept nogil:
        return time + (self.step - (time - pane.first_end) % self.step)

    cpdef int bind(self, object edges) except -1:
        return 0

    cdef int forget_before(self, int64_t time) except -1:
        return 0

    def last_ends(self, const int64_t[::1] times, int64_t[::1] ends, edges, int64_t plus):
        """Set `ends` to `plus` after the end of each time's last window, or after time + 1 if it has no window."""
        cdef Pane pane
        cdef RecentPanes recent = no_panes()
        cdef Py_ssize_t i
        self.bind(edges)
        with nogil:
            for i in range(min(times.shape[0], ends.shape[0])):
                if is_recent(&recent, times[i]):
                    ends[i] = later(recent.last_ends[times[i] >= recent.middle], plus)
                elif self.locate(times[i], &pane):
                    ends[i] = later(pane.last_end, plus)
                    remember(&recent, &pane)
                else:
                    ends[i] = later(later(times[i], 1), plus)

    def first_ends(self, const int64_t[::1] times, int64_t[::1] ends, edges):
        """Set `ends` to the end of each time's first window, or to UNSET if it has no window."""
        cdef Pane pane
        cdef Py_ssize_t i
        self.bind(edges)
        with nogil:
            for i in range(min(times.shape[0], ends.shape[0])):
                ends[i] = pane.first_end if self.locate(times[i], &pane) else UNSET

    def windows_of(self, const int64_t[::1] times, const int32_t[::1] positions, edges):
        """Return a position and an end for each window of the times at `positions`, and how many had no window."""
        cdef Spool rows = Spool(), ends = Spool()
        cdef Pane pane = Pane(0, 0, 0, 0, 0)
        cdef Py_ssize_t stop, i = 0, in_gaps = 0, count = positions.shape[0]
        cdef int64_t end
        cdef bint has_windows = False
        if edges is not None:
            self.forget_before(END)
            self.bind(edges)
        rows.grow(4 * positions.shape[0] + 16)  # Most rows have one window or more.
        ends.grow(8 * positions.shape[0] + 16)
        with nogil:
            while i < count:
                if not (has_windows and pane.start <= times[positions[i]] < pane.end):
                    has_windows = self.locate(times[positions[i]], &pane)
                if has_windows and pane.first_end >= pane.last_end:     # The pane has one window.
                    stop = i + 1
                    while stop < count and pane.start <= times[positions[stop]] < pane.end:
                        stop += 1
                    memcpy(rows.claim(4 * (stop - i)), &positions[i], 4 * (stop - i))
                    ends.repeat(pane.first_end, stop - i)
                    i = stop
                    continue
                in_gaps += not has_windows
                end = pane.first_end
                while has_windows:
                    (<int32_t*>rows.claim(4))[0] = positions[i]
                    ends.repeat(end, 1)
                    if end >= pane.last_end:
                        break
                    end = self.end_after(&pane, end)
                i += 1
        return np.frombuffer(rows.take(), np.int32), np.frombuffer(ends.take(), np.int64), in_gaps


@cython.final
cdef class SlidingGrid(Grid):
    """Sliding and tumbling windows. If `slide` does not divide `size`, window ends cut each slide into two panes."""
    cdef int64_t size, offset, whole, rest

    def __cinit__(self, int64_t size, int64_t slide, int64_t offset):
        self.size, self.step, self.offset = size, slide, offset
        self.whole, self.rest = size // slide, size % slide
        self.span = 2 * self.whole + 1 if self.rest else self.whole
        self.even = not self.rest

    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil:
        cdef int64_t into = 0
        cdef int64_t number = cell_of(time, self.step, self.offset, &into)
        cdef int64_t start = time - into
        pane.index = 2 * number + (into >= self.rest) if self.rest else number
        pane.last_end = start + self.size
        if into < self.rest:
            pane.start, pane.end, pane.first_end = start, start + self.rest, start + self.rest
        else:
            pane.start, pane.end, pane.first_end = start + self.rest, start + self.step, start + self.step + self.rest
        return into < self.size

    cdef int64_t start_of(self, int64_t end, const Pane* member) noexcept nogil:
        return earlier(end, self.size)


@cython.final
cdef class CumulativeGrid(Grid):
    cdef int64_t size, offset

    def __cinit__(self, int64_t size, int64_t step, int64_t offset):
        self.size, self.step, self.offset, self.span = size, step, offset, size // step
        self.even = True

    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil:
        cdef int64_t into = 0
        pane.index = cell_of(time, self.step, self.offset % self.step, &into)
        pane.start = time - into
        pane.end = pane.first_end = pane.start + self.step
        cell_of(time, self.size, self.offset, &into)
        pane.last_end = time - into + self.size
        return True

    cdef int64_t start_of(self, int64_t end, const Pane* member) noexcept nogil:
        return earlier(member.last_end, self.size)


@cython.final
cdef class ListedGrid(Grid):
    """Windows of uneven length, such as calendar months. Each batch supplies the bounds of its own windows."""
    cdef const int64_t[::1] starts
    cdef const int64_t[::1] ends

    def __cinit__(self):
        self.step = self.span = 1

    cpdef int bind(self, object edges) except -1:
        self.starts, self.ends = edges

    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil:
        cdef Py_ssize_t low = 0, count = self.starts.shape[0]
        while count > 1:
            low += count // 2 if self.starts[low + count // 2] <= time else 0
            count -= count // 2
        ensure(self.starts[low] <= time < self.ends[low])
        return self.locate_saved(self.starts[low], self.ends[low], pane)

    cdef bint locate_saved(self, int64_t start, int64_t end, Pane* pane) noexcept nogil:
        pane[0] = Pane(start, start, end, end, end)
        return start < end

    cdef bint is_window(self, int64_t start, int64_t end) noexcept nogil:
        return start < end


cdef struct Run:
    # A run is a sequence of panes of equal length within one period.
    int64_t start, end, length, period_start, period_end


@cython.final
cdef class LocalCumulativeGrid(Grid):
    """Cumulative windows in a zone's local time. Each batch supplies its periods' runs, which are kept while needed."""
    cdef const int64_t[:, ::1] runs
    cdef int64_t second

    def __cinit__(self, int64_t size, int64_t step, int64_t second):
        # Panes differ in length, so a pane's index is the second at which it starts.
        self.step, self.second, self.span = step, second, size // second + 1
        self.runs = np.empty((0, 5), np.int64)

    cpdef int bind(self, object edges) except -1:
        known, (given,) = np.asarray(self.runs), edges
        places = np.searchsorted(known[:, 0], given[:, 0])
        new = places == np.searchsorted(known[:, 0], given[:, 0], "right")
        if new.any():
            self.runs = np.insert(known, places[new], given[new], axis=0)

    cdef int forget_before(self, int64_t time) except -1:
        cdef Py_ssize_t over = 0
        while over < self.runs.shape[0] and (<const Run*>&self.runs[over, 0]).period_end <= time:
            over += 1
        self.runs = self.runs[over:]

    cdef inline const Run* run_of(self, int64_t time) noexcept nogil:
        cdef Py_ssize_t low = 0, count = self.runs.shape[0]
        while count > 1:
            low += count // 2 if self.runs[low + count // 2, 0] <= time else 0
            count -= count // 2
        return <const Run*>&self.runs[low, 0] if count and self.runs[low, 0] <= time < self.runs[low, 1] else NULL

    cdef bint locate(self, int64_t time, Pane* pane) noexcept nogil:
        cdef const Run* run = self.run_of(time)
        if run == NULL:  # Only a damaged snapshot can cause this.
            pane[0] = Pane(0, time, time, time, time)
            return False
        cdef int64_t start = time - (time - run.start) % run.length
        pane[0] = Pane(floor_divide(start, self.second), start, start + run.length, start + run.length, run.period_end)
        return True

    cdef int64_t start_of(self, int64_t end, const Pane* member) noexcept nogil:
        return self.run_of(member.start).period_start

    cdef int64_t end_after(self, const Pane* pane, int64_t time) noexcept nogil:
        cdef Pane holding
        return holding.end if self.locate(time, &holding) else later(time, 1)
