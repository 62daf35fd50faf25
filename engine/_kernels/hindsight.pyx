"""What `hindsight` proposes."""
import numpy as np

from libc.stdint cimport int64_t

from engine._kernels.base cimport END, UNSET


def below_later(const int64_t[::1] times, int64_t lowest_after):
    """For each time, one tick below the lowest that follows it. After the last of all, the end of the input fires."""
    cdef int64_t[::1] marks = np.empty(times.shape[0], np.int64)
    cdef int64_t lowest = lowest_after
    cdef Py_ssize_t i
    with nogil:
        for i in reversed(range(times.shape[0])):
            marks[i] = UNSET if lowest == END else lowest - 1
            lowest = min(lowest, times[i])
    return np.asarray(marks)
