"""Drops duplicate rows. It maps each key and its values to the highest time of that row and its duplicates."""
import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from engine._kernels.base.arithmetic cimport CHUNK, END, LOOKAHEAD, UNSET, earlier, later, likely, unlikely
from engine._kernels.base.columns cimport Column, Selection, consecutive, next_chunk, ticks_of
from engine._kernels.base.lateness cimport Lateness, expiry_at
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.keys.cells cimport Cell, CellWriter, KeyEncoder, slot_hash
from engine._kernels.keys.ledger cimport KeyMap
from engine._kernels.keys.table cimport prefetch_slot
from engine._kernels.windows.grids cimport Grid, Pane


cpdef enum Verdict:
    # A caller that knows the later steps may say, for each row, whether it is late there.
    ON_TIME = 0
    IN_DOUBT = 1
    LATE = 2


@cython.final
cdef class Remembered:
    """The rows that deduplication remembers. Late rows are not remembered.

    A grid can tell at once whether a row is late, but for sessions only the window operator can. A row that may be late
    for a session is remembered provisionally, or "in doubt". `sift` then stops before any row that might repeat it,
    until `settle` is told which rows were late.
    """
    cdef KeyMap rows
    cdef KeyEncoder encoder
    cdef list sizes
    cdef Py_ssize_t key_width
    cdef Grid grid                  # None for sessions
    cdef Lateness lateness
    cdef int64_t least_gap, span
    cdef int64_t expiry             # windows that end at or before this have expired
    cdef int64_t least_expiry       # with per-key watermarks, the expiry at the floor
    cdef int64_t* marks             # see `Batch.marks`
    cdef const uint8_t* verdicts
    cdef public int64_t duplicates
    cdef int64_t highest_doubted    # UNSET when no row is in doubt

    def __cinit__(
        self, key_sizes, value_sizes, Grid grid, int64_t least_gap, Lateness lateness, int64_t span, int64_t watermark
    ):
        self.sizes, self.key_width = [*key_sizes, *value_sizes], len(key_sizes)
        self.rows, self.encoder = KeyMap(), KeyEncoder(len(self.sizes))
        self.grid, self.least_gap, self.lateness, self.span = grid, least_gap, lateness, span
        self.highest_doubted = UNSET
        self.set_time(watermark)

    @property
    def state_bytes(self):
        return self.rows.usage.bytes

    @property
    def in_doubt(self):
        return self.highest_doubted != UNSET

    @property
    def forgotten_until(self):
        return self.forgotten()

    cdef inline void set_time(self, int64_t watermark) noexcept nogil:
        self.expiry = self.least_expiry = expiry_at(&self.lateness, watermark)

    cdef inline int64_t forgotten(self) noexcept nogil:
        """Return the time at or before which a remembered row no longer counts."""
        return END if self.expiry == END else earlier(self.expiry, self.span)

    def sift(
        self, tuple columns, Column times not None, edges, const int32_t[::1] positions,
        const int64_t[:, ::1] steps not None, Py_ssize_t first, int64_t[:, ::1] marks,
        const uint8_t[::1] verdicts=None,
    ):
        """Return the positions of the rows that are not duplicates, and the index at which it stopped.

        It reads `positions` (None for all rows) from index `first` on. `columns` holds the keys and then the values.
        With `verdicts`, it does not work out which rows are late.
        """
        cdef Py_ssize_t taken, total = times.length if positions is None else positions.shape[0]
        cdef int32_t[::1] kept = np.empty(total - first + 1, np.int32)
        cdef const TimeStep* next_step = <const TimeStep*>&steps[0, 0] if steps.shape[0] else NULL
        cdef const TimeStep* no_step = next_step + steps.shape[0]
        cdef int32_t* next_kept = &kept[0]
        cdef bint picked = positions is not None
        cdef Selection rows
        self.marks = NULL if marks is None or not total else &marks[0, 0]
        self.verdicts = NULL if verdicts is None or not total else &verdicts[0]
        self.encoder.bind(columns)
        if self.grid is not None and edges is not None:
            self.grid.forget_before(END)
            self.grid.bind(edges)
        with nogil:
            while first < total:
                rows = Selection(0, &positions[first], 0) if picked else Selection(first, consecutive(), 0)
                rows.count = min(CHUNK, total - first)
                taken = self.filter_chunk(rows, times, &next_step, no_step, &next_kept)
                self.expiry = self.least_expiry
                first += taken
                if taken < rows.count:
                    break
        self.encoder.bind(None)
        return np.asarray(kept)[:next_kept - &kept[0]], first

    cdef Py_ssize_t filter_chunk(
        self, Selection rows, Column times, const TimeStep** next_step, const TimeStep* no_step, int32_t** kept
    ) except -1 nogil:
        cdef Cell[CHUNK] cells
        cdef uint32_t[CHUNK + LOOKAHEAD] hashes
        cdef uint8_t[CHUNK] complete
        cdef const int64_t* ticks = ticks_of(times)
        cdef const TimeStep* step = next_step[0]
        cdef int64_t row, time, forgotten = self.forgotten()
        cdef int64_t* remembered
        cdef uint32_t entry
        cdef Py_ssize_t i
        self.rows.remove_lazily(forgotten)
        self.encoder.encode(rows, cells)
        self.encoder.find_complete(self.key_width, rows, complete)
        for i in range(rows.count + LOOKAHEAD):
            hashes[i] = slot_hash(&cells[i], self.rows.salt) if i < rows.count else 0
        for i in range(rows.count):
            prefetch_slot(&self.rows.table, hashes[i + LOOKAHEAD])
            row = rows.base + rows.rows[i]
            time = ticks[row]
            if step != no_step and step.row <= row:
                while step != no_step and step.row <= row:
                    step += 1
                self.set_time((step - 1).watermark)
                forgotten = self.forgotten()
            if unlikely(self.marks != NULL):
                self.expiry = max(self.least_expiry, expiry_at(&self.lateness, self.marks[2 * row]))
                forgotten = self.forgotten()
            if likely(complete[i]):
                entry = self.rows.intern_key(&cells[i], hashes[i])
                remembered = &self.rows.words[entry]
                if unlikely(remembered[0] > forgotten):
                    if remembered[0] <= self.highest_doubted:
                        return i
                    remembered[0] = max(remembered[0], time)
                    self.duplicates += 1
                    if self.marks == NULL:
                        continue
                    self.marks[2 * row] = END
                elif unlikely(self.verdicts != NULL):
                    if self.verdicts[row] != LATE and time > forgotten:
                        remembered[0] = time
                        if self.verdicts[row] == IN_DOUBT:
                            self.highest_doubted = max(self.highest_doubted, time)
                elif likely(time >= self.expiry) or time > forgotten and not self.is_surely_late(time):
                    remembered[0] = time
            kept[0][0] = row
            kept[0] += 1
        next_step[0] = step
        return rows.count

    cdef bint is_surely_late(self, int64_t time) noexcept nogil:
        """Return whether a time before the expiry is certainly late. If only sessions can tell, note the doubt."""
        cdef Pane pane
        if self.grid is not None:
            return not self.grid.locate(time, &pane) or pane.last_end <= self.expiry
        if later(time, self.least_gap) <= self.expiry:
            self.highest_doubted = max(self.highest_doubted, time)
        return False

    def settle(self, tuple columns, Column times not None, const int64_t[::1] late not None):
        """Resolve the rows in doubt: forget those at the positions `late`, and keep the rest."""
        cdef const int64_t* ticks = ticks_of(times)
        cdef Cell cell
        cdef uint32_t entry
        cdef Py_ssize_t i
        self.encoder.bind(columns)
        with nogil:
            for i in range(late.shape[0]):
                self.encoder.encode(Selection(late[i], consecutive(), 1), &cell)
                entry = self.rows.find(&cell, slot_hash(&cell, self.rows.salt))
                if entry and self.rows.words[entry] == ticks[late[i]]:
                    self.rows.words[entry] = UNSET
        self.encoder.bind(None)
        self.highest_doubted = UNSET

    def advance(self, int64_t watermark):
        self.set_time(watermark)
        with nogil:
            self.rows.remove_lazily(self.forgotten())

    def dump(self):
        """Return the keys and values, in the form of `CellWriter.take`, and their times."""
        cdef CellWriter writer = CellWriter(self.sizes)
        times = self.rows.write(writer, self.forgotten())
        return writer.take(), times

    def load(self, tuple columns, const int64_t[::1] times not None):
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef Cell[CHUNK] cells
        cdef Py_ssize_t i
        cdef uint32_t entry
        self.encoder.bind(columns)
        with nogil:
            while next_chunk(&rows, times.shape[0]):
                self.encoder.encode(rows, cells)
                for i in range(rows.count):
                    entry = self.rows.intern_key(&cells[i], slot_hash(&cells[i], self.rows.salt))
                    self.rows.words[entry] = max(self.rows.words[entry], times[rows.base + i])
        self.encoder.bind(None)
