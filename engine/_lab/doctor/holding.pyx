"""This kernel tracks which partition holds the watermark back, and keeps the watermark's longest stalls."""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.arithmetic cimport END, UNSET, unlikely
from engine._kernels.base.memory cimport Usage, release, resize
from engine._kernels.watermarks.generators cimport Generator
from engine._kernels.watermarks.partitions cimport Partition, Partitions
from engine._lab.doctor.spans cimport gap


cdef enum:
    STALLS_KEPT = 64


# A pace summarises how one partition's rows and watermark advance.
cdef struct Pace:
    int64_t held            # The partition was the lowest active one for this much clock time.
    int64_t silence         # This is the longest clock time for which one of its rows was awaited.
    int64_t next_silence    # This is the second longest, which a single outage does not change.
    int64_t first_mark
    int64_t rises
    int64_t longest_rise


# A stall is a period in which the watermark did not move. Row numbers count only the rows that reached the scan.
cdef struct Stall:
    int64_t length          # This clock time omits the longest single jump, as a pause of the whole log is no stall.
    int64_t watermark
    int64_t start
    int64_t end
    int64_t first_row
    int64_t rows
    int64_t holder          # This partition held the watermark longest at a stretch. It is -1 if none did.
    int64_t silence         # This is the holder's longest silence in that stretch.
    int64_t highest         # This is the highest of the partitions' watermarks when the stall ended.
    int64_t ended


# A moment is the state of the clock and the watermarks after one row.
cdef struct Moment:
    int64_t row
    int64_t clock
    int64_t watermark
    int64_t holder
    int64_t silence
    int64_t lowest
    int64_t highest


MOMENT = np.dtype([(name, np.int64) for name in "row clock watermark holder silence lowest highest".split()])


@cython.final
cdef class StallTracker:
    """The first `declared` partitions hold the watermark back from the start."""
    cdef Usage usage
    cdef Generator generator
    # This is a copy of the scan's partitions, which have moved on by the time that a batch is examined.
    cdef Partitions partitions
    cdef Pace* paces
    cdef Py_ssize_t capacity, declared
    cdef readonly int64_t rows, clock
    cdef int64_t holder
    cdef Stall stall
    cdef int64_t jump, last_holder, hold, hold_silence, longest_hold
    cdef Stall[STALLS_KEPT] longest
    cdef Py_ssize_t shortest

    def __cinit__(self, Generator generator not None, int64_t idle_after, Py_ssize_t declared):
        cdef Py_ssize_t number
        self.generator, self.partitions = generator, Partitions(None, idle_after)
        self.declared = declared
        self.reserve(max(declared, 1))
        for number in range(1, declared):
            self.partitions.activate(number)
        self.clock = UNSET
        self.begin_stall(UNSET, 0)

    def __dealloc__(self):
        release(&self.usage, self.paces, 0)

    cdef int reserve(self, Py_ssize_t count) except -1:
        if count > self.partitions.capacity:
            self.partitions.reserve(count)
        if self.partitions.capacity > self.capacity:
            self.paces = <Pace*>resize(&self.usage, self.paces, self.capacity, self.partitions.capacity, sizeof(Pace))
            self.capacity = self.partitions.capacity
        self.partitions.count = max(self.partitions.count, count)
        return 0

    cdef inline int64_t silence_of(self, int64_t number, int64_t clock) noexcept nogil:
        if number < 0 or self.partitions.first_clock == UNSET:
            return 0
        return gap(max(self.partitions.all[number].last_clock, self.partitions.first_clock), clock)

    cdef inline int64_t capped(self, int64_t proposal) noexcept nogil:
        return min(proposal, self.generator.ceiling(self.clock))

    cdef inline void begin_stall(self, int64_t watermark, int64_t row) noexcept nogil:
        self.stall.watermark, self.stall.start, self.stall.first_row = watermark, self.clock, row
        self.stall.holder = self.last_holder = -1
        self.jump = self.longest_hold = 0

    cdef inline void end_stall(self, int64_t row, bint ended) noexcept nogil:
        cdef Py_ssize_t i
        cdef int64_t length = gap(self.stall.start, self.clock) - self.jump
        if length <= self.longest[self.shortest].length:
            return
        self.stall.length, self.stall.end, self.stall.rows = length, self.clock, row - self.stall.first_row
        self.stall.highest, self.stall.ended = self.capped(self.partitions.highest), ended
        self.longest[self.shortest] = self.stall
        for i in range(STALLS_KEPT):
            if self.longest[i].length < self.longest[self.shortest].length:
                self.shortest = i

    cdef inline void move_clock(self, int64_t clock) noexcept nogil:
        cdef int64_t step = gap(self.clock, clock)
        if unlikely(self.clock == UNSET):
            self.clock = self.stall.start = self.partitions.first_clock = clock
            return
        self.clock, self.jump = clock, max(self.jump, step)
        if self.holder < 0:
            return
        self.paces[self.holder].held += step
        if self.last_holder != self.holder:
            self.last_holder, self.hold, self.hold_silence = self.holder, 0, 0
        self.hold += step
        # A stall can outlast the silence: until the next publication, or until the holder's rows pass its old ones.
        self.hold_silence = max(self.hold_silence, self.silence_of(self.holder, clock))
        if self.hold > self.longest_hold:
            self.longest_hold = self.hold
            self.stall.holder, self.stall.silence = self.holder, self.hold_silence

    cdef inline int64_t rise(self, int64_t watermark, int64_t row) noexcept nogil:
        """Apply a watermark step, and return the partition that had held the watermark back."""
        cdef int64_t holder = self.holder if self.stall.holder < 0 else self.stall.holder
        if watermark > self.stall.watermark:
            self.end_stall(row, True)
            self.begin_stall(watermark, row)
        return holder

    cdef inline void note_row(self, uint32_t number, int64_t clock) noexcept nogil:
        cdef Partition* partition = &self.partitions.all[number]
        cdef Pace* pace = &self.paces[number]
        cdef int64_t silence = gap(partition.last_clock, clock)
        if unlikely(silence > pace.next_silence):
            if partition.last_clock == UNSET:  # Only a declared partition is waited for before its first row.
                silence = self.silence_of(number, clock) if number < self.declared else 0
            pace.next_silence = max(pace.next_silence, min(silence, pace.silence))
            pace.silence = max(silence, pace.silence)
        partition.last_clock = clock

    cdef inline bint propose(self, uint32_t number, int64_t proposal) noexcept nogil:
        """Apply a proposal and return whether the partition rose. That is unpredictable, so no branch depends on it."""
        cdef Partition* partition = &self.partitions.all[number]
        cdef Pace* pace = &self.paces[number]
        cdef int64_t before = partition.proposal, rise = gap(before, proposal)
        partition.proposal = max(before, proposal)
        self.partitions.highest = max(self.partitions.highest, proposal)
        if unlikely(before == UNSET):
            pace.first_mark = proposal if rise else pace.first_mark
        else:
            pace.rises += rise != 0
            pace.longest_rise = max(pace.longest_rise, rise)
        return rise != 0

    cdef Py_ssize_t apply_plain(
        self, const uint32_t* numbers, const int64_t* clocks, const int64_t* proposals, Py_ssize_t i, Py_ssize_t stop
    ) noexcept nogil:
        """Apply rows from i on, and return the position of the first that moves the clock or may change the holder."""
        cdef const Partition* all = self.partitions.all
        cdef int64_t clock = self.clock, holder = self.holder, held_at = END if holder < 0 else all[holder].proposal
        if self.partitions.count == 1 and all[0].waiting and all[0].last_clock == clock:
            while i < stop and clocks[i] == clock and proposals[i] <= all[0].proposal:
                i += 1
            return i
        while i < stop and clocks[i] == clock and all[numbers[i]].waiting:
            if unlikely(numbers[i] == holder) and proposals[i] > held_at:
                break
            self.note_row(numbers[i], clock)
            self.propose(numbers[i], proposals[i])
            i += 1
        return i

    cdef Moment moment(self, int64_t row) noexcept nogil:
        cdef int64_t highest = self.capped(self.partitions.highest)
        cdef int64_t lowest = highest if self.holder < 0 else self.capped(self.partitions.all[self.holder].proposal)
        cdef int64_t silence = self.silence_of(self.holder, self.clock)
        return Moment(row, self.clock, self.stall.watermark, self.holder, silence, lowest, highest)

    def follow(
        self, const uint32_t[::1] numbers not None, const int64_t[::1] clocks not None,
        const int64_t[::1] proposals not None, const int64_t[:, ::1] steps not None, Py_ssize_t partitions,
        int64_t stride, Py_ssize_t charted,
    ):
        """Record what a `Tap` saw of a batch, all of whose partition numbers are below `partitions`.

        Return the partition that had held the watermark at each step, a moment after every row whose number is a
        multiple of `stride`, and the watermarks of the first `charted` partitions at those moments.
        """
        cdef Py_ssize_t j, i = 0, step = 0, taken = 0, count = numbers.shape[0], total = steps.shape[0]
        cdef Py_ssize_t due = (stride - self.rows % stride) % stride, wanted = (count - due + stride - 1) // stride
        cdef int64_t[::1] holders = np.empty(total, np.int64)
        cdef Moment[::1] moments = np.empty(wanted, MOMENT)
        cdef int64_t[:, ::1] marks = np.empty((wanted, min(partitions, charted)), np.int64)
        cdef uint32_t number
        cdef bint changed
        cdef Py_ssize_t plain_until = 0  # No row before this has a step or a moment.
        self.reserve(partitions)
        cdef Partition* all = self.partitions.all
        with nogil:
            while i < count:
                i = self.apply_plain(&numbers[0], &clocks[0], &proposals[0], i, min(plain_until, count - 1))
                number = numbers[i]
                if clocks[i] > self.clock:
                    self.move_clock(clocks[i])
                    while step < total and steps[step, 0] <= i:
                        holders[step] = self.rise(steps[step, 1], self.rows + i)
                        step += 1
                    self.holder = self.partitions.holder(self.clock)
                self.note_row(number, self.clock)
                changed = self.propose(number, proposals[i]) & (number == self.holder)
                if unlikely(not all[number].waiting):
                    self.partitions.activate(number)
                    changed = True
                # A step of the next row's clock has the same position, and must wait for that clock.
                while step < total and steps[step, 0] <= i + 1 and steps[step, 2] <= self.clock:
                    holders[step] = self.rise(steps[step, 1], self.rows + i + 1)
                    step += 1
                if changed:
                    self.holder = self.partitions.holder(self.clock)
                if unlikely(i == due):
                    moments[taken] = self.moment(self.rows + i)
                    for j in range(marks.shape[1]):
                        marks[taken, j] = self.capped(all[j].proposal)
                    taken += 1
                    due += stride
                i, plain_until = i + 1, min(due, steps[step, 0] - 1) if step < total else due
            self.rows += count
            while step < total:
                holders[step] = self.rise(steps[step, 1], self.rows)
                step += 1
        return np.asarray(holders), np.asarray(moments.base), np.asarray(marks)

    def retire(self, Py_ssize_t number):
        if not 0 <= number < self.partitions.count:
            raise IndexError(number)
        self.partitions.all[number].retired = True
        self.holder = self.partitions.holder(self.clock)

    def finish(self):
        """Return the last moment, the stalls from the longest down, and each partition's pace."""
        cdef Moment[::1] last = np.empty(1, MOMENT)
        last[0] = self.moment(self.rows - 1)
        self.end_stall(self.rows, False)
        stalls = np.sort(np.array(<Stall[:STALLS_KEPT]>&self.longest[0]), order="length")[::-1]
        paces = np.array(<Pace[:self.partitions.count]>self.paces)
        return np.asarray(last.base), stalls[stalls["length"] > 0], paces
