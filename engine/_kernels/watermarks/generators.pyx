"""The generators that need no state of their own, and the bridge to those written in Python."""
import numpy as np

cimport cython
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, earlier, subtract_each


cdef class Generator:
    """By itself it proposes nothing, as `never()` does."""

    @property
    def state_bytes(self):
        return self.usage.bytes

    cdef int reserve(self, Py_ssize_t partitions) except -1 nogil:
        return 0

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(observation.count):
            proposals[i] = UNSET
        return 0

    cdef bint is_past(self, int64_t time, int64_t proposal) noexcept nogil:
        return False

    cdef int64_t ceiling(self, int64_t clock) noexcept nogil:
        return END

    def on_clock(self, int64_t clock):
        """Pairs of a partition and a proposal, for time that passes with no rows."""
        return ()

    def save(self, Py_ssize_t partitions):
        """The state as an Arrow array with one item for each partition, or None if there is none."""
        return None

    def load(self, saved):
        """Take up what `save` gave. Raises ValueError for what no run can have left."""
        if saved is not None:
            raise ValueError("a strategy that keeps no state was given some")


@cython.final
cdef class Delayed(Generator):
    cdef int64_t delay

    def __cinit__(self, int64_t delay):
        self.delay = delay

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        subtract_each(observation.times, observation.count, self.delay, proposals)
        return 0

    cdef bint is_past(self, int64_t time, int64_t proposal) noexcept nogil:
        return earlier(time, self.delay) <= proposal


@cython.final
cdef class Given(Generator):
    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        memcpy(proposals, observation.given, 8 * observation.count)
        return 0


@cython.final
cdef class TrailingClock(Generator):
    """A row lifts its partition to the ceiling, where it then stays."""
    cdef int64_t delay

    def __cinit__(self, int64_t delay):
        self.delay = delay

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(observation.count):
            proposals[i] = END
        return 0

    cdef int64_t ceiling(self, int64_t clock) noexcept nogil:
        return earlier(clock, self.delay)


cdef class Scripted(Generator):
    """The base of a generator written in Python, which defines `propose(partitions, times, clocks)`."""

    def __cinit__(self):
        self.whole_batches = True

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Py_ssize_t count = observation.count
        with gil:
            np.asarray(<int64_t[:count]>proposals)[:] = self.propose(
                np.array(<uint32_t[:count]><uint32_t*>observation.partitions),
                np.array(<int64_t[:count]><int64_t*>observation.times),
                np.array(<int64_t[:count]><int64_t*>observation.clocks),
            )
        return 0


def below_later(const int64_t[::1] times, int64_t lowest_after):
    """What `hindsight` proposes for each time: one tick below the lowest that follows it."""
    cdef int64_t[::1] marks = np.empty(times.shape[0], np.int64)
    cdef int64_t lowest = lowest_after
    cdef Py_ssize_t i
    with nogil:
        for i in reversed(range(times.shape[0])):
            marks[i] = UNSET if lowest == END else lowest - 1
            lowest = min(lowest, times[i])
    return np.asarray(marks)
