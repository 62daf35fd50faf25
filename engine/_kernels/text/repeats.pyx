"""Tells from the order of rows which pass through a repeated local hour each belongs to."""

from libc.stdint cimport int32_t, int64_t

from engine._kernels.base.arithmetic cimport UNSET

cdef struct Course:
    # How one partition's times have gone.
    int64_t highest
    int64_t pace            # the step that reached it
    int64_t rows            # at it
    int64_t rows_before     # at the time before it


cdef inline bint is_second_pass(const Course* course, int64_t first, int64_t shift, int64_t change) noexcept nogil:
    cdef int64_t fall = course.highest - first
    if course.highest >= change:  # Unless it is a straggler from the very end of the first.
        return fall >= shift // 6
    if fall == 0:  # A log that has rows once an hour shows no fall, only too many rows.
        return course.pace >= shift and course.rows >= course.rows_before
    # Disorder is a small fall. That of a clock set back is the shift, less the usual step.
    return fall > shift // 60 and 2 * (fall + min(course.pace, shift)) >= shift


def choose_passes(
    int64_t[::1] times, const int64_t[::1] shifts, const int64_t[::1] changes, const int32_t[::1] partitions,
    int64_t[:, ::1] courses,
):
    """Adds `shifts` to those of `times` that belong after `changes`. `courses` has a `Course` for each partition."""
    cdef Py_ssize_t row
    cdef Course* course
    with nogil:
        for row in range(times.shape[0]):
            course = <Course*>&courses[partitions[row], 0]
            if course.highest == UNSET:
                course[0] = Course(times[row], 0, 1, 0)
                continue
            if shifts[row] and is_second_pass(course, times[row], shifts[row], changes[row]):
                times[row] += shifts[row]
            if times[row] > course.highest:
                course[0] = Course(times[row], times[row] - course.highest, 1, course.rows)
            else:
                course.rows += times[row] == course.highest
