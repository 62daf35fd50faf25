"""Sorts the rows of a batch into a run by time, and merges such runs."""
import numpy as np

from engine._kernels.base.pooled import pooled

cimport cython
from libc.stdint cimport int32_t, int64_t

from engine._kernels.base.arithmetic cimport END, UNSET, is_ordered
from engine._kernels.base.heap cimport Entry, Heap, free_heap, pop, precedes, push, replace_top
from engine._kernels.base.memory cimport Spool, Usage, release, resize
from engine._kernels.base.sorting cimport order_by_time


def sorted_run(const int64_t[::1] times not None, const int32_t[::1] positions):
    """Return the times at `positions`, or all, in order, and the position of each. Equal times keep their order.

    If all the times are taken and are in order already, the positions are None.
    """
    cdef Py_ssize_t i, total = times.shape[0], count = total if positions is None else positions.shape[0]
    if positions is None and (not count or is_ordered(&times[0], count)):
        return np.asarray(times), None
    cdef int64_t[::1] order = pooled(count, np.int64), ordered = pooled(count, np.int64), chosen
    cdef bint fits = True
    if count and positions is None:
        with nogil:
            order_by_time(&times[0], count, &order[0], &ordered[0])
            for i in range(count):
                ordered[i] = times[order[i]]
    elif count:
        chosen = pooled(count, np.int64)
        with nogil:
            for i in range(count):
                if <size_t>positions[i] >= <size_t>total:
                    fits = False
                    break
                chosen[i] = times[positions[i]]
            if fits:
                order_by_time(&chosen[0], count, &order[0], &ordered[0])
                for i in range(count):
                    ordered[i], order[i] = chosen[order[i]], positions[order[i]]
    if not fits:
        raise IndexError("a position lies outside its batch")
    return np.asarray(ordered), np.asarray(order)


cdef struct Run:
    const int64_t* times
    const int64_t* positions    # NULL if the rows are adjacent
    int64_t base                # what makes a pick of a position or, if there are none, of an index
    Py_ssize_t next, count


cdef inline Py_ssize_t stop_after(const Run* run, Py_ssize_t low, int64_t time) noexcept nogil:
    """Return the index of the first row from `low` on that is after `time`, by galloping."""
    cdef Py_ssize_t high = low, stride = 1, middle
    while high < run.count and run.times[high] <= time:
        low, high, stride = high + 1, high + stride, 2 * stride
    high = min(high, run.count)
    while low < high:
        middle = (low + high) // 2
        if run.times[middle] <= time:
            low = middle + 1
        else:
            high = middle
    return low


@cython.final
cdef class Merge:
    """Gives picks, as for `Picks`, of the rows of some runs in order of time. The earlier run wins a tie.

    Each run has its sorted times, and either the position of each row in its batch or that of the first.
    """
    cdef Usage usage
    cdef Run* runs
    cdef Heap heap
    cdef list arrays
    cdef Spool picks

    def __cinit__(self, list runs):
        cdef const int64_t[::1] times, positions
        cdef int64_t number
        self.arrays, self.picks = runs, Spool()
        self.runs = <Run*>resize(&self.usage, NULL, 0, len(runs), sizeof(Run))
        for number, (times, where) in enumerate(runs):
            if not times.shape[0]:
                continue
            self.runs[number] = Run(&times[0], NULL, (number + 1) << 32, 0, times.shape[0])
            if isinstance(where, int):
                self.runs[number].base += <int64_t>where
            else:
                positions = where
                if positions.shape[0] < times.shape[0]:
                    raise ValueError("every time of a run needs a position")
                self.runs[number].positions = &positions[0]
            push(&self.usage, &self.heap, times[0], number)

    def __dealloc__(self):
        release(&self.usage, self.runs, 0)
        free_heap(&self.usage, &self.heap)

    cdef inline Entry runner_up(self) noexcept nogil:
        if self.heap.count < 3:
            return self.heap.entries[1] if self.heap.count == 2 else Entry(END, ~0ULL)
        return self.heap.entries[1 + precedes(self.heap.entries[2], self.heap.entries[1])]

    def take(self, Py_ssize_t most, Py_ssize_t long_stretch):
        """Return the next `most` picks and any more of their last time, whether two tie, and whether all are adjacent.

        It stops early before at least `long_stretch` adjacent rows, and returns those by themselves.
        """
        cdef Py_ssize_t i, stop, count = 0
        cdef int64_t last = UNSET, bound, tied = 0
        cdef bint is_stretch = False
        cdef int64_t* out
        cdef Entry top, other
        cdef Run* run
        with nogil:
            while self.heap.count:
                top, other = self.heap.entries[0], self.runner_up()
                run, bound = &self.runs[top.item], other.time - (other.item < top.item)
                if count and top.time != last and (count >= most or is_stretch):
                    break
                bound = min(bound, run.times[min(run.next + max(most - count, 1), run.count) - 1])
                stop = stop_after(run, run.next + 1, bound)
                is_stretch = False
                if run.positions == NULL and stop - run.next >= long_stretch:
                    if count and top.time != last:
                        break
                    # A row that ties with another run's cannot be in a stretch.
                    if count:
                        stop = stop_after(run, run.next, last)
                    elif top.time != other.time:
                        stop, is_stretch = stop_after(run, run.next, min(bound, other.time - 1)), True
                out = <int64_t*>self.picks.claim(8 * (stop - run.next))
                tied |= top.time == last
                for i in range(run.next + 1, stop):
                    tied |= run.times[i] == run.times[i - 1]
                if run.positions == NULL:
                    for i in range(stop - run.next):
                        out[i] = run.base + run.next + i
                else:
                    for i in range(stop - run.next):
                        out[i] = run.base + run.positions[run.next + i]
                count, last, run.next = count + stop - run.next, run.times[stop - 1], stop
                if stop == run.count:
                    pop(&self.heap)
                else:
                    replace_top(&self.heap, Entry(run.times[stop], top.item))
        return np.frombuffer(self.picks.take(), np.int64), tied != 0, is_stretch
