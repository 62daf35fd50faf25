"""Implements the stateless watermark generators, and the bridge to generators written in Python."""
import numpy as np

cimport cython
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, earlier, subtract_each


cdef class Generator:
    """The base class of generators. It proposes no watermark, which implements `never()`."""

    @property
    def state_bytes(self):
        return self.usage.bytes

    cdef int reserve(self, Py_ssize_t partitions) except -1 nogil:
        return 0

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(observation.count):
            proposals[i] = UNSET

    cdef bint is_past(self, int64_t time, int64_t proposal) noexcept nogil:
        return False

    cdef int64_t ceiling(self, int64_t clock) noexcept nogil:
        return END

    def on_clock(self, int64_t clock):
        """Return (partition, proposal) pairs for an advance of the clock without rows."""
        return ()

    def save(self, Py_ssize_t partitions):
        """Return the state as an Arrow array with one item for each partition, or None if there is no state."""
        return None

    def load(self, saved):
        """Restore the state that `save` returned. Raise ValueError if it is invalid."""
        if saved is not None:
            raise ValueError("there is saved state for a strategy that keeps none")


@cython.final
cdef class Delayed(Generator):
    """Proposes each row's time minus a fixed delay."""
    cdef int64_t delay

    def __cinit__(self, int64_t delay):
        self.delay = delay

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        subtract_each(observation.times, observation.count, self.delay, proposals)

    cdef bint is_past(self, int64_t time, int64_t proposal) noexcept nogil:
        return earlier(time, self.delay) <= proposal


@cython.final
cdef class Given(Generator):
    """Proposes the value that the batch supplies for each row, such as a punctuation."""

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        memcpy(proposals, observation.given, 8 * observation.count)


@cython.final
cdef class TrailingClock(Generator):
    """Sets a partition's watermark to the clock minus `delay`, from the partition's first row on."""
    cdef int64_t delay

    def __cinit__(self, int64_t delay):
        self.delay = delay

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(observation.count):
            proposals[i] = END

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


def below_later(const int64_t[::1] times, int64_t lowest_after):
    """Return `hindsight`'s proposal for each time, which is one tick below the lowest time after it."""
    cdef int64_t[::1] marks = np.empty(times.shape[0], np.int64)
    cdef int64_t lowest = lowest_after
    cdef Py_ssize_t i
    with nogil:
        for i in reversed(range(times.shape[0])):
            marks[i] = UNSET if lowest == END else lowest - 1
            lowest = min(lowest, times[i])
    return np.asarray(marks)
