"""Finds the empty windows that `fill` emits, from the results of the windows that have rows.

Each result carries the latest time among its rows. Windows close in order, so a key's latest time so far is inside a
closing window exactly if the key has a row there. Otherwise it is the time that `fill` counts from.

If late rows can fire a window again, the filler also remembers each key's closed windows until they expire.
"""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, later
from engine._kernels.base.columns cimport Selection, consecutive, next_chunk
from engine._kernels.base.lateness cimport Lateness, expiry_at
from engine._kernels.base.memory cimport Spool, Usage, release, resize
from engine._kernels.keys.cells cimport (
    Cell, CellWriter, KeyEncoder, bytes_of, is_null, length_of, null_cell, slot_hash, text_cell,
)
from engine._kernels.keys.ledger cimport KeyMap
from engine._kernels.windows.operator cimport CHANGELOG, FINAL, LATE, ON_TIME, Emit


cdef enum:
    # A window's name is its end (8 bytes), a flag for a null key (1 byte), and the bytes of its key.
    NAME_HEAD = 9


cdef struct WithRows:
    int64_t end
    int64_t latest
    int64_t firing
    int64_t watermark
    int64_t clock


cdef struct Filled:
    int64_t before      # the index of the result that this window precedes
    int64_t start
    int64_t end
    int64_t firing
    int64_t watermark
    int64_t clock
    int64_t diff


@cython.final
cdef class Filler:
    cdef KeyEncoder encoder
    cdef list sizes
    cdef Emit mode
    cdef Lateness lateness
    cdef int64_t span, most_effort
    cdef bint refires
    cdef KeyMap latest              # each key's latest event time
    cdef KeyMap real, filled        # the ends of closed windows, by name
    cdef int64_t closed_to
    cdef object windows_after       # returns the starts and ends of the next few windows that end after a time
    cdef const int64_t[::1] starts
    cdef const int64_t[::1] ends
    cdef int64_t listed_after
    cdef Py_ssize_t listed          # the current window's index in `starts` and `ends`
    cdef Usage usage
    cdef uint8_t* name
    cdef size_t name_capacity
    cdef CellWriter keys
    cdef Spool output
    cdef Py_ssize_t row             # the index of the current result

    def __cinit__(
        self, sizes, Emit mode, int64_t span, Lateness lateness, windows_after, int64_t watermark, int64_t most_effort
    ):
        self.sizes, self.mode, self.span, self.lateness = list(sizes), mode, span, lateness
        self.refires = mode != FINAL and (lateness.span > 0 or lateness.floor < lateness.since)
        self.most_effort = most_effort
        self.encoder, self.keys, self.output = KeyEncoder(len(self.sizes)), CellWriter(self.sizes), Spool()
        self.latest, self.real, self.filled = KeyMap(), KeyMap(), KeyMap()
        self.closed_to = self.horizon(watermark)
        self.windows_after, self.listed_after = windows_after, END
        self.starts = self.ends = np.empty(0, np.int64)

    def __dealloc__(self):
        release(&self.usage, self.name, 0)

    @property
    def state_bytes(self):
        return self.latest.usage.bytes + self.real.usage.bytes + self.filled.usage.bytes

    cdef inline int64_t horizon(self, int64_t watermark) noexcept nogil:
        return expiry_at(&self.lateness, watermark) if self.mode == FINAL else watermark

    cdef inline bint is_full(self) noexcept nogil:
        return self.output.size + self.keys.size() >= self.most_effort

    cdef bint find_window_after(self, int64_t time) except -1 nogil:
        """Make the first window that ends after `time` the current one. Return False if there is none."""
        cdef Py_ssize_t count = self.ends.shape[0]
        if not (count and self.listed_after <= time < self.ends[count - 1]):
            with gil:
                self.starts, self.ends = self.windows_after(time)
            self.listed_after, count = time, self.ends.shape[0]
        self.listed = 0
        while count > 1:
            self.listed += count // 2 if self.ends[self.listed + count // 2 - 1] <= time else 0
            count -= count // 2
        return count > 0

    cdef int find_name(self, const Cell* key, int64_t end, Cell* name) except -1 nogil:
        """Set `name` to a cell that identifies the key's window. The cell is valid until the next call."""
        cdef size_t length = 0 if is_null(key) else length_of(key)
        if NAME_HEAD + length > self.name_capacity:
            self.name = <uint8_t*>resize(&self.usage, self.name, self.name_capacity, 2 * (NAME_HEAD + length), 1)
            self.name_capacity = 2 * (NAME_HEAD + length)
        memcpy(self.name, &end, 8)
        self.name[8] = is_null(key)
        memcpy(self.name + NAME_HEAD, bytes_of(key), length)
        name[0] = text_cell(self.name, NAME_HEAD + length)

    cdef bint has(self, KeyMap windows, const Cell* key, int64_t end) except -1 nogil:
        cdef Cell name
        self.find_name(key, end, &name)
        return windows.find(&name, slot_hash(&name, windows.salt)) != 0

    cdef int note(self, KeyMap windows, const Cell* key, int64_t end) except -1 nogil:
        cdef Cell name
        self.find_name(key, end, &name)
        cdef uint32_t entry = windows.intern_key(&name, slot_hash(&name, windows.salt))
        windows.words[entry] = end

    cdef int note_latest(self, const Cell* key, int64_t time) except -1 nogil:
        cdef uint32_t entry = self.latest.intern_key(key, slot_hash(key, self.latest.salt))
        self.latest.words[entry] = max(self.latest.words[entry], time)

    cdef int emit(self, const Cell* key, int firing, const WithRows* cause, int diff) except -1 nogil:
        """Emit the current window as an empty window of this key."""
        cdef int64_t start = self.starts[self.listed], end = self.ends[self.listed]
        self.keys.write(key, NULL, 1)
        (<Filled*>self.output.claim(sizeof(Filled)))[0] = Filled(
            self.row, start, end, firing, cause.watermark, cause.clock, diff
        )
        if self.refires and end > expiry_at(&self.lateness, cause.watermark):
            self.note(self.filled, key, end)

    cdef bint close_until(self, int64_t limit, const WithRows* cause) except -1 nogil:
        """Fill the windows that end by `limit`. Return False if the output filled up first, between two windows."""
        cdef int64_t start, too_old, time
        cdef Py_ssize_t entry, live
        while self.closed_to < limit and self.latest.table.count and self.find_window_after(self.closed_to):
            if self.ends[self.listed] > limit:
                break
            start, live = self.starts[self.listed], 0
            too_old = earlier(earlier(start, self.span), 1)
            for entry in range(1, self.latest.table.count + 1):
                time = self.latest.words[entry]
                live += time > too_old
                if too_old < time < start:
                    self.emit(&self.latest.keys[entry], ON_TIME, cause, 1)
            if 2 * live < self.latest.table.count:
                self.latest.remove_up_to(too_old)
            self.closed_to = self.ends[self.listed]
            if self.is_full():
                return False
        self.closed_to = max(self.closed_to, limit)
        return True

    cdef int take_late(self, const Cell* key, const WithRows* result) except -1 nogil:
        """Handle a late firing: retract its window's filled row, and fill the closed windows that now follow it."""
        cdef int64_t end = result.end
        if self.mode == CHANGELOG and self.has(self.filled, key, end) and not self.has(self.real, key, end):
            self.find_window_after(end - 1)
            self.emit(key, LATE, result, -1)
        self.row += 1
        while self.find_window_after(end) and self.starts[self.listed] <= later(result.latest, self.span):
            end = self.ends[self.listed]
            # If the next window holds the key's latest row too, filling starts from that one's result.
            if end > self.closed_to or self.starts[self.listed] <= result.latest:
                break
            if not self.has(self.real, key, end) and not self.has(self.filled, key, end):
                self.emit(key, LATE, result, 1)

    cdef bint take_step(self, int64_t watermark, int64_t clock) except -1 nogil:
        """Fill the windows that a step closes, and return whether it finished. The end of input fills no more."""
        cdef WithRows step = WithRows(0, 0, ON_TIME, watermark, clock)
        cdef int64_t expiry = expiry_at(&self.lateness, watermark)
        if watermark == END:
            self.latest.remove_up_to(END)
        if not self.close_until(self.horizon(watermark), &step):
            return False
        self.real.remove_lazily(expiry)
        self.filled.remove_lazily(expiry)
        return True

    cdef int take_result(self, const Cell* key, const WithRows* result, const WithRows* following) except -1 nogil:
        """Process one result and advance `row`, unless the output fills up first."""
        if result.firing == LATE:
            self.take_late(key, result)
        elif result.firing != ON_TIME:
            self.row += 1
            return 0
        elif self.close_until(result.end - 1, result):
            self.row += 1
        else:
            return 0
        self.note_latest(key, result.latest)
        if self.refires and result.watermark != END:
            self.note(self.real, key, result.end)
        if result.firing == ON_TIME and (
            following == NULL or following.end != result.end or following.firing != ON_TIME
        ):
            self.close_until(result.end, result)

    def follow(self, tuple keys, const int64_t[:, ::1] results, const int64_t[:, ::1] steps, row, Py_ssize_t step):
        """Process results from `row` and steps from `step` until the output is full, and return both positions.

        `results` holds `WithRows` structs in order, with each window's on-time results together.
        """
        cdef Py_ssize_t total = results.shape[0]
        cdef const WithRows* fired = <const WithRows*>&results[0, 0] if total else NULL
        cdef const WithRows* following
        cdef Selection rows = Selection(row, consecutive(), 0)
        cdef Cell[CHUNK] cells
        self.row = row
        self.encoder.bind(keys)
        with nogil:
            while not self.is_full():
                if step < steps.shape[0] and steps[step, 0] <= self.row:
                    step += self.take_step(steps[step, 1], steps[step, 2])
                    continue
                if self.row == total:
                    break
                if self.row == rows.base + rows.count:
                    rows.base, rows.count = self.row, min(CHUNK, total - self.row)
                    self.encoder.encode(rows, cells)
                following = fired + self.row + 1 if self.row + 1 < total else NULL
                self.take_result(&cells[self.row - rows.base], fired + self.row, following)
        self.encoder.bind(None)
        return self.row, step

    def take(self):
        """Return the filled windows' keys, in the form of `CellWriter.take`, and a `Filled` struct for each."""
        return self.keys.take(), np.frombuffer(self.output.take(), np.int64).reshape(-1, sizeof(Filled) // 8)

    def dump(self):
        """Return the keys, and three arrays of times: latest times, real windows' ends and filled windows' ends."""
        cdef CellWriter writer = CellWriter(self.sizes)
        cdef KeyMap windows
        cdef const Cell* name
        cdef Cell key
        cdef Py_ssize_t entry
        cdef int64_t[::1] ends
        times = [self.latest.write(writer, UNSET)]
        for windows in (self.real, self.filled):
            ends = np.empty(windows.table.count, np.int64)
            for entry in range(windows.table.count):
                name, ends[entry] = &windows.keys[entry + 1], windows.words[entry + 1]
                key = text_cell(bytes_of(name) + NAME_HEAD, length_of(name) - NAME_HEAD)
                key = null_cell() if bytes_of(name)[8] else key
                writer.write(&key, NULL, 1)
            times.append(np.asarray(ends))
        return writer.take(), times

    def load(self, tuple keys, const int64_t[::1] kinds not None, const int64_t[::1] times not None):
        """Restore dumped state. `kinds` says which of the three arrays of `dump` each time is from."""
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef Cell[CHUNK] cells
        cdef Py_ssize_t i
        self.encoder.bind(keys)
        while next_chunk(&rows, times.shape[0]):
            self.encoder.encode(rows, cells)
            for i in range(rows.count):
                if kinds[rows.base + i] == 0:
                    self.note_latest(&cells[i], times[rows.base + i])
                else:
                    self.note(self.real if kinds[rows.base + i] == 1 else self.filled, &cells[i], times[rows.base + i])
        self.encoder.bind(None)
