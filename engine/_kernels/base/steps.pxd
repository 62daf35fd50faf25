# The watermark scan gives the windows a step for each advance of the watermark or the clock, in order. Windows learn
# about time only from steps, so any thread or machine with the same steps gets the same result.
from libc.stdint cimport int64_t


cdef struct TimeStep:
    int64_t row         # the step takes effect just before this row is processed
    int64_t watermark
    int64_t clock


cdef inline Py_ssize_t first_step(
    const TimeStep* steps, Py_ssize_t low, Py_ssize_t count, int64_t row, int64_t watermark, int64_t clock
) noexcept nogil:
    """Return the first step from `low` on that is past `row` or reaches `watermark` or `clock`, by galloping."""
    cdef Py_ssize_t high = low, stride = 1, middle
    while high < count and steps[high].row <= row and steps[high].watermark < watermark and steps[high].clock < clock:
        low, high, stride = high + 1, high + stride, 2 * stride
    high = min(high, count)
    while low < high:
        middle = (low + high) // 2
        if steps[middle].row <= row and steps[middle].watermark < watermark and steps[middle].clock < clock:
            low = middle + 1
        else:
            high = middle
    return low
