"""What all kinds of join share: finding late rows, and taking rows in and out of the two rings."""
import numpy as np

from libc.stdint cimport uint64_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport UNSET, at_least, widen_extent
from engine._kernels.base.columns cimport Selection, consecutive
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.joins.held cimport BLOCK_ROWS, RowSet, pop_row
from engine._kernels.keys.cells cimport process_salt, slot_hash


cdef enum:
    LAST_ROW = 1 << 30      # rows are renumbered after this one, well before their numbers overflow


def find_late(const int64_t[::1] times not None, const int64_t[:, ::1] steps not None, int64_t watermark):
    """Return the positions of the late rows and the watermark that each met. `watermark` is the initial one."""
    cdef Spool positions = Spool(), watermarks = Spool()
    cdef const TimeStep* moves = <const TimeStep*>&steps[0, 0] if steps.shape[0] else NULL
    cdef Py_ssize_t first, row, count = times.shape[0], taken = 0, taken_by_end = 0
    cdef int64_t met
    cdef RowSet suspects
    with nogil:
        for first from 0 <= first < count by BLOCK_ROWS:
            # Only a row before the watermark at the end of its block can be late.
            taken = taken_by_end
            while taken_by_end + 8 <= steps.shape[0] and moves[taken_by_end + 7].row < first + BLOCK_ROWS:
                taken_by_end += 8
            while taken_by_end < steps.shape[0] and moves[taken_by_end].row < first + BLOCK_ROWS:
                taken_by_end += 1
            met = moves[taken_by_end - 1].watermark if taken_by_end else watermark
            if count - first >= BLOCK_ROWS:
                suspects = RowSet(first, ~at_least(&times[first], met))
            else:
                suspects = RowSet(first, (<uint64_t>1 << (count - first)) - 1)
            while suspects.bits:
                row = pop_row(&suspects)
                while taken < taken_by_end and moves[taken].row <= row:
                    taken += 1
                met = moves[taken - 1].watermark if taken else watermark
                if times[row] < met:
                    positions.repeat(row, 1)
                    watermarks.repeat(met, 1)
    return np.frombuffer(positions.take(), np.int64), np.frombuffer(watermarks.take(), np.int64)


cdef class Matcher:
    """The base class of joins. `shows_unmatched` says for each side whether unmatched rows are emitted with -1."""

    def __init__(self, Py_ssize_t key_width, shows_unmatched, steps, size_t record_size):
        self.left, self.right, self.encoder = Held(record_size), Held(record_size), KeyEncoder(key_width)
        self.shows_unmatched[LEFT], self.shows_unmatched[RIGHT] = shows_unmatched
        self.free_steps, self.steps_per_row = steps
        self.watermarks[LEFT] = self.watermarks[RIGHT] = UNSET
        self.lefts, self.rights = Spool(), Spool()

    cdef int64_t spent_before(self, int side) noexcept nogil:
        return UNSET

    cdef int begin_rows(self, int side, Py_ssize_t count, bint has_grown, bint is_saved) except -1 nogil:
        return 0

    cdef int take_rows(self, int side, NewRows* rows) except -1 nogil:
        return 0

    cdef int end_rows(self, int side) except -1 nogil:
        return 0

    cdef int fire_timers(self) except -1 nogil:
        return 0

    cdef int renumber(self, int side, const int32_t* rows, Py_ssize_t count) except -1 nogil:
        return 0

    cdef Py_ssize_t entry_count(self, int side) noexcept nogil:
        return 0

    def add(
        self, int side, tuple keys, const int32_t[::1] positions, const int64_t[::1] times not None,
        bint times_by_position, const int64_t[::1] matched=None
    ):
        """Hold a batch's rows at ascending `positions`, or all of its rows if that is None.

        `times` is indexed like the batch if `times_by_position`, and otherwise like `positions`. `matched` is given
        only for saved rows, which have met the other side already.
        """
        cdef Held own = self.right if side else self.left
        cdef bint is_picked = positions is not None, is_saved = matched is not None
        cdef Py_ssize_t i, done, total = positions.shape[0] if is_picked else times.shape[0]
        cdef int64_t[CHUNK] picked_times
        cdef int64_t spent_before = self.spent_before(side)
        cdef uint64_t salt = process_salt()
        cdef Selection picks
        cdef NewRows rows
        self.encoder.bind(keys)
        with nogil:
            self.begin_rows(side, total, own.reserve(total), is_saved)
            for done from 0 <= done < total by CHUNK:
                rows.first, rows.count, rows.times = own.head, min(CHUNK, total - done), &times[done]
                picks = Selection(done, consecutive(), rows.count)
                if is_picked:
                    picks.base, picks.rows = 0, &positions[done]
                if is_picked and times_by_position:
                    for i in range(rows.count):
                        picked_times[i] = times[picks.rows[i]]
                    rows.times = picked_times
                rows.lowest, rows.highest = END, UNSET
                widen_extent(rows.times, rows.count, &rows.lowest, &rows.highest)
                self.encoder.encode(picks, rows.cells)
                for i in range(rows.count):
                    rows.hashes[i] = slot_hash(&rows.cells[i], salt)
                memset(&rows.hashes[rows.count], 0, 4 * 2 * LOOKAHEAD)
                self.encoder.find_complete(0, picks, rows.may_match)
                if rows.highest < spent_before:
                    memset(rows.may_match, 0, rows.count)
                elif rows.lowest < spent_before:
                    for i in range(rows.count):
                        rows.may_match[i] &= rows.times[i] >= spent_before
                own.append(rows.times, rows.may_match, rows.count)
                if is_saved:
                    for i in range(rows.count):
                        if matched[done + i]:
                            own.set_matched(rows.first + i)
                self.take_rows(side, &rows)
            self.end_rows(side)
        self.encoder.bind(None)

    def advance(self, int64_t left, int64_t right):
        """Advance the two sides' watermarks. `take` then returns the resulting pairs."""
        self.watermarks[LEFT], self.watermarks[RIGHT] = left, right
        with nogil:
            self.fire_timers()

    def take(self):
        """Return the pairs that have been emitted since the last call. Those with no left row come last."""
        return np.frombuffer(self.lefts.take(), np.int32), np.frombuffer(self.rights.take(), np.int32)

    def take_unmatched(self):
        """Return and reset each side's count of rows that finished without a match."""
        counts = self.unmatched[LEFT], self.unmatched[RIGHT]
        self.unmatched[LEFT] = self.unmatched[RIGHT] = 0
        return counts

    def release(self, int side, Py_ssize_t spare):
        """Free the oldest finished rows of a side, whose pairs must have been used. Return whether to `sweep` it.

        `spare` is the number of further rows for which the ring is worth keeping room.
        """
        cdef Held held = self.right if side else self.left
        held.move_tail()
        is_too_large = held.ring.mask > 4 * (held.live + spare) + BLOCK_ROWS
        return is_too_large or self.entry_count(side) > 3 * held.live or held.head > LAST_ROW

    def sweep(self, int side, Py_ssize_t spare):
        """Remove all of a side's finished rows, and renumber the others in the same order. Return their old numbers."""
        cdef Held held = self.right if side else self.left
        numbers = held.live_rows()
        cdef const int32_t[::1] view = numbers
        cdef const int32_t* rows = &view[0] if held.live else NULL
        with nogil:
            held.keep(rows, held.live, spare)
            self.renumber(side, rows, held.live)
        return numbers
