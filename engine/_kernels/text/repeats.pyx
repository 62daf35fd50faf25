"""Infers from row order whether a time in a repeated local hour is before or after the clock change."""

from libc.stdint cimport int32_t, int64_t

from engine._kernels.base.arithmetic cimport UNSET

cdef struct Progress:
    # This struct summarizes one partition's times so far.
    int64_t highest
    int64_t pace            # the gap between `highest` and the previous highest time
    int64_t rows            # the number of rows at `highest`
    int64_t rows_before     # the number of rows at the previous highest time


cdef inline bint is_second_pass(const Progress* progress, int64_t first, int64_t shift, int64_t change) noexcept nogil:
    cdef int64_t drop = progress.highest - first
    if progress.highest >= change:  # The change has happened, but a row just before it may be out of order.
        return drop >= shift // 6
    if drop == 0:  # An hourly log does not go back in time, but has extra rows at the same time.
        return progress.pace >= shift and progress.rows >= progress.rows_before
    # Disorder goes back a little. A clock change goes back by the shift, minus the usual gap between rows.
    return drop > shift // 60 and 2 * (drop + min(progress.pace, shift)) >= shift


def choose_passes(
    int64_t[::1] times, const int64_t[::1] shifts, const int64_t[::1] changes, const int32_t[::1] partitions,
    int64_t[:, ::1] states,
):
    """Add `shifts` in place to the `times` that belong after `changes`. `states` has a row for each partition."""
    cdef Py_ssize_t row
    cdef Progress* progress
    with nogil:
        for row in range(times.shape[0]):
            progress = <Progress*>&states[partitions[row], 0]
            if progress.highest == UNSET:
                progress[0] = Progress(times[row], 0, 1, 0)
                continue
            if shifts[row] and is_second_pass(progress, times[row], shifts[row], changes[row]):
                times[row] += shifts[row]
            if times[row] > progress.highest:
                progress[0] = Progress(times[row], times[row] - progress.highest, 1, progress.rows)
            else:
                progress.rows += times[row] == progress.highest
