"""What all kinds of join share: finding late rows, and taking rows in and out of the two rings."""
import numpy as np

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport UNSET, at_least, widen_extent
from engine._kernels.base.columns cimport consecutive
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


def without_late(const int32_t[::1] positions not None, const int64_t[::1] late not None):
    """Return the `positions` that are not among the `late` ones. Both ascend."""
    kept = np.empty(positions.shape[0] + 1, np.int32)
    cdef int32_t[::1] out = kept
    cdef Py_ssize_t i, at = 0, count = 0, total = positions.shape[0]
    cdef int64_t stop
    with nogil:
        for i in range(late.shape[0] + 1):
            stop = late[i] if i < late.shape[0] else END
            while at + 8 <= total and positions[at + 7] < stop:
                memcpy(&out[count], &positions[at], 32)
                at, count = at + 8, count + 8
            while at < total and positions[at] <= stop:
                out[count] = positions[at]
                at, count = at + 1, count + (positions[at] != stop)
    return kept[:count]


cdef Py_ssize_t find_holes(
    const int32_t* positions, Py_ssize_t available, Py_ssize_t start, Py_ssize_t count, int32_t* holes
) noexcept nogil:
    """List the offsets below `count` from `start` that the ascending positions lack, and return their number."""
    cdef Py_ssize_t offset = 0, found = 0, at
    while offset < count:
        at = offset - found
        if offset + 16 <= count and at + 16 <= available and positions[at + 15] == start + offset + 15:
            offset += 16
            continue
        holes[found] = offset
        found += at == available or positions[at] != start + offset
        offset += 1
    return found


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
        self, int side, tuple keys, const int64_t[::1] times not None, const int32_t[::1] included=None,
        const int64_t[::1] matched=None
    ):
        """Give each row of a batch a number, and hold those at the ascending positions `included`, by default all.

        `matched` is given only for saved rows, which have met the other side already.
        """
        cdef Held own = self.right if side else self.left
        cdef bint has_holes = included is not None, is_saved = matched is not None
        cdef Py_ssize_t i, done, holes = 0, seen = 0, total = times.shape[0]
        cdef int32_t[CHUNK] left_out
        cdef NewRows rows
        self.encoder.bind(keys)
        with nogil:
            self.begin_rows(side, total, own.reserve(total), is_saved)
            for done from 0 <= done < total by CHUNK:
                self.describe(side, own, Selection(done, consecutive(), min(CHUNK, total - done)), &times[done], &rows)
                if has_holes:
                    holes = find_holes(&included[0] + seen, included.shape[0] - seen, done, rows.count, left_out)
                    seen += rows.count - holes
                for i in range(holes):
                    rows.cells[left_out[i]], rows.may_match[left_out[i]] = Cell(0, 0), False    # No key has this cell.
                own.append(rows.times, rows.may_match, rows.count)
                for i in range(holes):
                    own.discard(rows.first + left_out[i])
                if is_saved:
                    for i in range(rows.count):
                        if matched[done + i]:
                            own.set_matched(rows.first + i)
                self.take_rows(side, &rows)
            self.end_rows(side)
        self.encoder.bind(None)

    def add_some(
        self, int side, tuple keys, const int64_t[::1] times not None, const int32_t[::1] positions not None,
        bint times_by_position
    ):
        """Hold a row for each of the ascending `positions` in a batch. A position may repeat.

        `times` is indexed like the batch if `times_by_position`, and otherwise like `positions`.
        """
        cdef Held own = self.right if side else self.left
        cdef Py_ssize_t i, done, total = positions.shape[0]
        cdef int64_t[CHUNK] own_times
        cdef Selection picks
        cdef NewRows rows
        self.encoder.bind(keys)
        with nogil:
            self.begin_rows(side, total, own.reserve(total), False)
            for done from 0 <= done < total by CHUNK:
                picks = Selection(0, &positions[done], min(CHUNK, total - done))
                for i in range(picks.count):
                    own_times[i] = times[picks.rows[i] if times_by_position else done + i]
                self.describe(side, own, picks, own_times, &rows)
                own.append(rows.times, rows.may_match, rows.count)
                self.take_rows(side, &rows)
            self.end_rows(side)
        self.encoder.bind(None)

    cdef int describe(self, int side, Held own, Selection picks, const int64_t* times, NewRows* rows) except -1 nogil:
        cdef int64_t spent_before = self.spent_before(side)
        cdef uint64_t salt = process_salt()
        cdef Py_ssize_t i
        rows.first, rows.count, rows.times, rows.lowest, rows.highest = own.head, picks.count, times, END, UNSET
        widen_extent(times, picks.count, &rows.lowest, &rows.highest)
        self.encoder.encode(picks, rows.cells)
        for i in range(picks.count):
            rows.hashes[i] = slot_hash(&rows.cells[i], salt)
        memset(&rows.hashes[picks.count], 0, 4 * 2 * LOOKAHEAD)
        self.encoder.find_complete(0, picks, rows.may_match)
        if rows.highest < spent_before:
            memset(rows.may_match, 0, picks.count)
        elif rows.lowest < spent_before:
            for i in range(picks.count):
                rows.may_match[i] &= times[i] >= spent_before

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
