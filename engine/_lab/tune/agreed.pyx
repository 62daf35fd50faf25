"""This kernel keeps the sessions on which all strategies agree, once for all of them.

Strategies agree on a session until a row touches it after some strategy's watermark has reached its end. The session is
then contested: the trials get it as one weighted row, and they also get its later rows. For an agreed session, a trial
needs only the end. An end can still move, so it is reported only once some watermark has reached it.
"""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t

from engine._kernels.base.arithmetic cimport UNSET, likely, prefetch
from engine._kernels.base.memory cimport Spool, release, resize
from engine._kernels.keys.table cimport find_slot
from engine._kernels.windows.sessions cimport SessionOperator
from engine._kernels.windows.trees cimport SessionState


cdef enum Status:
    AGREED
    REPORTED        # The session is agreed, and its end has been reported.
    CONTESTED


cdef struct PassedOn:
    int64_t row, start, end
    int64_t held    # This is the row count of a session handed over before this row, or 0 for the row itself.


cdef inline uint32_t first_reaching(const SessionState* sessions, uint32_t node, int64_t time) noexcept nogil:
    cdef uint32_t found = 0
    while node:
        if sessions[node].end < time:
            node = sessions[node].right
        else:
            found, node = node, sessions[node].left
    return found


@cython.final
cdef class AgreedSessions(SessionOperator):
    """This operator needs final emission, a gap with each row, and the steps of `hindsight()`."""
    cdef uint8_t* statuses     # Each group has one status.
    cdef const int64_t[::1] ceilings
    cdef int stride_bits
    cdef int64_t[::1] made_before
    cdef Spool passed_on, reported_ends
    cdef readonly int64_t made      # This counts the sessions that agreed rows made, less those merged away.
    cdef readonly int64_t finished  # This counts the fired sessions that were never contested.

    def __cinit__(self):
        self.passed_on, self.reported_ends = Spool(), Spool()

    def __dealloc__(self):
        release(&self.usage, self.statuses, 0)

    def expect(self, Py_ssize_t rows, const int64_t[::1] ceilings not None, int stride_bits):
        """Prepare for a batch in which no watermark is above `ceilings[row >> stride_bits]`.

        Return an array that will hold the value of `made` before each row. The caller fills in its last item.
        """
        if ceilings.shape[0] << stride_bits < rows:
            raise TypeError("every row needs a ceiling")
        self.ceilings, self.stride_bits, self.made_before = ceilings, stride_bits, np.empty(rows + 1, np.int64)
        return np.asarray(self.made_before)

    def take_passed_on(self):
        """Take the contested rows and sessions, as an array with a row for each field of `PassedOn`."""
        return np.frombuffer(self.passed_on.take(), np.int64).reshape(-1, 4).T.copy()

    def take_ends(self, int64_t ceiling):
        """Take the unreported ends up to `ceiling`, and those of sessions that have fired or been handed over."""
        cdef Py_ssize_t group
        with nogil:
            for group in range(1, self.capacity):
                if self.sessions[group].timer != UNSET and self.sessions[group].end <= ceiling:
                    self.report_end(group)
        return np.frombuffer(self.reported_ends.take(), np.int64)

    cdef int follow_pool(self) except -1 nogil:
        self.statuses = <uint8_t*>resize(&self.usage, self.statuses, self.capacity, self.groups.capacity, 1)
        return SessionOperator.follow_pool(self)

    cdef inline int report_end(self, uint32_t group) except -1 nogil:
        if self.statuses[group] != AGREED:
            return 0
        self.statuses[group] = REPORTED
        return self.reported_ends.repeat(self.sessions[group].end, 1)

    cdef inline int pass_on(self, int64_t row, int64_t start, int64_t end, int64_t held) except -1 nogil:
        (<PassedOn*>self.passed_on.claim(sizeof(PassedOn)))[0] = PassedOn(row, start, end, held)
        return 0

    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef Status status
        cdef Py_ssize_t i
        for i in range(start, stop):
            prefetch(&self.statuses[self.prefetch_rows_after(i)])
            status = CONTESTED if self.is_contested(i) else AGREED
            self.placed[i] = 0
            self.place_one(i)
            self.statuses[self.placed[i]] = status
        return stop

    cdef inline bint is_contested(self, Py_ssize_t i) except -1 nogil:
        """Return whether row i is contested. If so, pass on the sessions that it touches, and then the row."""
        cdef int64_t row = self.rows.base + self.rows.rows[i], start = self.times[i], end = self.end_of(i)
        cdef int64_t ceiling = self.ceilings[row >> self.stride_bits], touched = 0
        cdef uint32_t root = <uint32_t>find_slot(&self.roots, self.groups.keys, &self.keys[i], self.hashes[i])[0]
        cdef uint32_t first = first_reaching(self.sessions, root, start), group = first
        cdef bint contested = False
        self.made_before[row] = self.made
        while group and self.sessions[group].start <= end:
            contested |= self.statuses[group] == CONTESTED or self.sessions[group].end <= ceiling
            touched += 1
            group = first_reaching(self.sessions, root, self.sessions[group].end + 1)
        if likely(not contested and (touched or end > ceiling)):
            self.made += 1 - touched
            return False
        group = first
        while group and self.sessions[group].start <= end:
            if self.statuses[group] != CONTESTED:
                self.flush(i)
                self.report_end(group)
                self.pass_on(row, self.sessions[group].start, self.sessions[group].end, self.groups.row_count(group))
            group = first_reaching(self.sessions, root, self.sessions[group].end + 1)
        self.pass_on(row, start, end, 0)
        return True

    cdef int show(self, const uint32_t* groups, Py_ssize_t count, int firing, int diff) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            self.finished += self.statuses[groups[i]] != CONTESTED
            self.report_end(groups[i])
        return 0
