"""The per-row loops of `tune` run one log under many strategies at once."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint16_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, later, likely, line_above, prefetch, unlikely
from engine._kernels.base.memory cimport Spool
from engine._kernels.base.steps cimport TimeStep, first_step
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.watermarks.estimator cimport distance
from engine._kernels.windows.grids cimport Grid, Pane, RecentPanes, is_recent, no_panes, remember


cdef enum:
    AHEAD = 16      # A prefetch runs this many rows before its use.


cdef struct Combined:
    int64_t pane_end
    int32_t row
    int32_t weight


cdef inline void store_weight(const Combined* combined, int64_t* weights) noexcept nogil:
    if combined.pane_end != UNSET:
        weights[combined.row] = combined.weight


def rising(const int64_t[:, ::1] steps, int64_t watermark):
    """Return only the steps that raise the watermark, dropping those that move only the clock."""
    cdef int64_t[:, ::1] kept = np.empty((steps.shape[0], 3), np.int64)
    cdef Py_ssize_t i, count = 0
    with nogil:
        for i in range(steps.shape[0]):
            kept[count, 0], kept[count, 1], kept[count, 2] = steps[i, 0], steps[i, 1], steps[i, 2]
            count += steps[i, 1] > watermark
            watermark = steps[i, 1]
    return np.asarray(kept)[:count]


def lowered(const int64_t[:, ::1] steps, int64_t delay):
    """Return the steps with each watermark lowered by `delay`."""
    cdef int64_t[:, ::1] shifted = np.empty((steps.shape[0], 3), np.int64)
    cdef Py_ssize_t i
    with nogil:
        for i in range(steps.shape[0]):
            shifted[i, 0], shifted[i, 1], shifted[i, 2] = steps[i, 0], earlier(steps[i, 1], delay), steps[i, 2]
    return np.asarray(shifted)


def lowered_to_lines(const int64_t[:, ::1] steps, int64_t delay, int64_t grain, int64_t phase):
    """Lower the steps by `delay`, keeping those that `Time.leave_out_steps_between_lines` must, and a few more."""
    cdef Py_ssize_t i = 0, count = steps.shape[0]
    cdef const TimeStep* timeline = <const TimeStep*>&steps[0, 0] if count else NULL
    cdef Spool kept = Spool()
    cdef int64_t watermark, exact_at, crossing
    with nogil:
        while i < count:
            watermark = earlier(timeline[i].watermark, delay)
            (<TimeStep*>kept.claim(sizeof(TimeStep)))[0] = TimeStep(timeline[i].row, watermark, timeline[i].clock)
            i += 1
            if i < count:
                exact_at = (timeline[i].row + CHUNK - 1) & -CHUNK
                crossing = later(line_above(watermark, grain, phase), delay)
                i = max(i, first_step(timeline, i, count, exact_at, crossing, END) - 1)
    return np.frombuffer(kept.take(), np.int64).reshape(-1, 3)


def in_force(const int64_t[:, ::1] steps, Py_ssize_t column, int64_t before, const int64_t[::1] rows):
    """Return `column` of the step in force at each of these ascending rows, or `before` ahead of the first step."""
    cdef int64_t[::1] found = np.empty(rows.shape[0], np.int64)
    cdef const TimeStep* timeline = <const TimeStep*>&steps[0, 0] if steps.shape[0] else NULL
    cdef Py_ssize_t i, taken = 0, count = steps.shape[0]
    with nogil:
        for i in range(rows.shape[0]):
            if taken < count and timeline[taken].row <= rows[i]:
                taken = first_step(timeline, taken, count, rows[i], END, END)
                before = steps[taken - 1, column] if taken else before
            found[i] = before
    return np.asarray(found)


def saving_delays(const int64_t[::1] deadlines, const int64_t[:, ::1] steps, int64_t watermark):
    """Return the rows that these steps make late, starting from `watermark`, and the delay that would save each."""
    cdef int64_t[::1] rows = np.empty(deadlines.shape[0], np.int64), delays = np.empty(deadlines.shape[0], np.int64)
    cdef Py_ssize_t step, stop, i = 0, found = 0
    with nogil:
        for step in range(steps.shape[0] + 1):
            stop = min(steps[step, 0], deadlines.shape[0]) if step < steps.shape[0] else deadlines.shape[0]
            while i < stop:
                if unlikely(deadlines[i] <= watermark):
                    rows[found], delays[found] = i, distance(watermark, deadlines[i] - 1)
                    found += 1
                i += 1
            if step < steps.shape[0]:
                watermark = steps[step, 1]
    return np.asarray(rows)[:found], np.asarray(delays)[:found]


def thin(
    Grid grid not None, edges, const int64_t[::1] times, Codebook keys not None, const int64_t[::1] ceilings,
    int stride_bits, int64_t[::1] weights, const int32_t[::1] among=None, const int64_t[::1] earlier_weights=None,
):
    """Combine rows of one key and pane that no watermark can affect into one weighted row.

    No watermark is above `ceilings[n]` in the nth run of 2 ** `stride_bits` rows. A row whose pane ends after that
    neither fires a window nor misses one, so counting it with an earlier row changes no count at any firing. Return the
    positions of the rows to keep, and write each one's weight into `weights` at its position. With `among`, only the
    rows at those positions are read, and they start with `earlier_weights`.
    """
    cdef Py_ssize_t total = times.shape[0] if among is None else among.shape[0], i, row, kept = 0
    cdef bint takes_all = among is None
    if min(ceilings.shape[0] << stride_bits, weights.shape[0]) < times.shape[0]:
        raise TypeError("every row needs a ceiling and a weight")
    if not takes_all and (earlier_weights is None or earlier_weights.shape[0] < times.shape[0]):
        raise TypeError("every row needs its earlier weight")
    cdef int32_t[::1] positions = np.empty(total, np.int32)
    cdef int64_t[::1] memory = np.full(4 * keys.count, UNSET, np.int64)
    cdef Combined* combined_rows = <Combined*>&memory[0]  # Each key has two, one for each recent pane.
    cdef Combined* combined
    cdef const uint16_t* codes = keys.codes
    cdef Pane pane
    cdef RecentPanes recent = no_panes()
    cdef int64_t time, end, weight
    grid.bind(edges)
    with nogil:
        for i in range(total):
            row = i if takes_all else among[i]
            if not takes_all and i + AHEAD < total:
                prefetch(&times[among[i + AHEAD]])
                prefetch(&earlier_weights[among[i + AHEAD]])
            time, weight = times[row], 1 if takes_all else earlier_weights[row]
            if likely(is_recent(&recent, time)):
                end = recent.end if time >= recent.middle else recent.middle
            elif grid.locate(time, &pane):
                end = pane.end
                remember(&recent, &pane)
            else:
                end = UNSET
            if likely(end > ceilings[row >> stride_bits]):
                combined = combined_rows + 2 * codes[row] + (end == recent.end)
                if likely(combined.pane_end == end):
                    combined.weight += weight
                    continue
                store_weight(combined, &weights[0])
                combined[0] = Combined(end, row, weight)
            positions[kept], weights[row] = row, weight
            kept += 1
        for i in range(2 * keys.count):
            store_weight(combined_rows + i, &weights[0])
    return np.asarray(positions)[:kept]
