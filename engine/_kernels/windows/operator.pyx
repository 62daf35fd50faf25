"""Follows the timeline through a batch, stopping only where a window fires or expires."""
from cpython.exc cimport PyErr_CheckSignals

from engine._kernels.base.arithmetic cimport UNSET, ensure, next_multiple
from engine._kernels.keys.cells cimport process_salt, slot_hash
from engine._kernels.base.columns cimport consecutive, load_words, part_of
from engine._kernels.base.memory cimport refuse


cdef enum:
    ROWS_BETWEEN_INTERRUPTS = 1 << 16


cdef inline Py_ssize_t first_step(
    const Step* steps, Py_ssize_t low, Py_ssize_t count, int64_t row, int64_t watermark, int64_t clock
) noexcept nogil:
    """The first step from `low` on that is past `row`, or has reached `watermark` or `clock`. It is usually near."""
    cdef Py_ssize_t high = low, stride = 1, middle
    while high < count and steps[high].row <= row and steps[high].watermark < watermark and steps[high].clock < clock:
        low, high, stride = high + 1, high + stride, 2 * stride
    high = min(high, count)
    while low < high:
        middle = (low + high) // 2
        if steps[middle].row <= row and steps[middle].watermark < watermark and steps[middle].clock < clock:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Py_ssize_t rows_before(Selection rows, Py_ssize_t low, int64_t row) noexcept nogil:
    cdef Py_ssize_t high = min(rows.count, low + (row - rows.base - rows.rows[low])), middle
    if rows.base + rows.rows[high - 1] < row:
        return high
    while low < high:
        middle = (low + high) // 2
        if rows.base + rows.rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef class Operator:
    """The windows of some keys."""

    def __init__(self, Groups groups not None, Py_ssize_t key_width, Emit mode, int64_t lateness, int64_t early):
        self.groups = groups
        self.encoder = KeyEncoder(key_width)
        self.salt = process_salt()
        self.mode, self.lateness, self.early = mode, lateness, early
        self.starts, self.ends, self.late_rows = Spool(), Spool(), Spool()
        self.firings, self.diffs, self.watermarks, self.clocks = Spool(), Spool(), Spool(), Spool()
        self.due = END
        self.start_at(UNSET, UNSET)

    def start_at(self, int64_t watermark, int64_t clock):
        """Set the time of an operator that is still empty."""
        self.watermark, self.clock = watermark, clock
        self.early_due = END if not self.early else UNSET + 1 if clock == UNSET else next_multiple(clock, self.early)

    @property
    def state_bytes(self):
        return self.usage.bytes + self.groups.bytes()

    cdef int begin(self, tuple keys, Codebook codebook, tuple lanes, edges, const int64_t[:, ::1] steps) except -1:
        self.encoder.bind(keys)
        self.groups.bind(lanes)
        self.bind(codebook, edges)
        self.step_count, self.next_step = steps.shape[0], 0
        self.steps = <const Step*>&steps[0, 0] if self.step_count else NULL
        return 0

    cdef int end(self) except -1:
        self.encoder.bind(None)
        self.groups.bind(None)
        self.codebook = None
        self.steps, self.step_count = NULL, 0
        return 0

    cdef int run(self, Selection rows, Column times, Column gaps) except -1 nogil:
        """Take one chunk; an empty one follows the timeline to its end."""
        cdef Py_ssize_t i
        self.rows, self.flushed = rows, 0
        if rows.count == 0:
            self.act_until(END - 1, 0)
            return self.end_chunk()
        if rows.rows == consecutive():
            self.times = <const int64_t*>times.values.values + times.values.offset + rows.base
        else:
            load_words(&times.values, rows, <uint64_t*>self.picked_times)
            self.times = self.picked_times
        if gaps is not None:
            load_words(&gaps.values, rows, <uint64_t*>self.gaps)
        if self.codebook is None:
            self.encoder.encode(rows, self.keys)
            for i in range(rows.count):
                self.hashes[i] = slot_hash(&self.keys[i], self.salt)
        i = 0
        while i < rows.count:
            i = self.place(i, rows_before(rows, i, self.act_until(rows.base + rows.rows[i], i)))
        self.flush(rows.count)
        return self.end_chunk()

    cdef void skip_to(self, int64_t row) noexcept nogil:
        self.next_step = first_step(self.steps, self.next_step, self.step_count, row, END, END)
        self.watermark, self.clock = self.steps[self.next_step - 1].watermark, self.steps[self.next_step - 1].clock
        ensure(self.watermark < self.due and self.clock < self.early_due)

    cdef int64_t act_until(self, int64_t row, Py_ssize_t placed) except -1 nogil:
        """Take every step up to `row`. Gives the row of the next step that is due."""
        cdef Py_ssize_t found
        cdef bint had_clock
        while True:
            found = first_step(self.steps, self.next_step, self.step_count, END, self.due, self.early_due)
            if found == self.step_count or self.steps[found].row > row:
                if self.next_step < found and self.steps[self.next_step].row <= row:
                    self.skip_to(row)
                return END if found == self.step_count else self.steps[found].row
            self.flush(placed)
            had_clock = self.clock != UNSET
            self.watermark, self.clock = self.steps[found].watermark, self.steps[found].clock
            self.next_step = found + 1
            if self.watermark >= self.due:
                self.note_peak_and_fire()
            if self.clock >= self.early_due:
                self.early_due = next_multiple(self.clock, self.early)
                if had_clock:
                    self.fire_early()

    cdef int note_peak_and_fire(self) except -1 nogil:
        self.peak_windows = max(self.peak_windows, self.count_open())
        self.peak_bytes = max(self.peak_bytes, self.usage.bytes + self.groups.bytes())
        return self.fire_due()

    cdef int flush(self, Py_ssize_t stop) except -1 nogil:
        cdef Py_ssize_t start = self.flushed
        if start < stop:
            self.flushed = stop
            self.groups.update(part_of(self.rows, start, stop), self.placed + start, self.times + start)
        return 0

    cdef int update_one(self, Py_ssize_t i, uint32_t group) except -1 nogil:
        return self.groups.update(part_of(self.rows, i, i + 1), &group, self.times + i)

    cdef int drop_late(self, Py_ssize_t i) except -1 nogil:
        self.late += 1
        self.late_rows.repeat(self.rows.base + self.rows.rows[i], 1)
        return self.late_rows.repeat(self.watermark, 1)

    cdef int emit(self, const uint32_t* groups, Py_ssize_t count, int firing, int diff) except -1 nogil:
        self.groups.emit(groups, count, self.dumping)
        if self.mode != FINAL or self.dumping:
            self.firings.repeat(firing, count)
        if self.mode != FINAL and not self.dumping:
            self.watermarks.repeat(self.watermark, count)
            self.clocks.repeat(self.clock, count)
            if self.mode == CHANGELOG:
                self.diffs.repeat(diff, count)
        self.spooled += count
        if self.spooled % ROWS_BETWEEN_INTERRUPTS < count:
            with gil:
                PyErr_CheckSignals()
                if self.interrupt is not None:
                    self.interrupt(self)
        return 0

    def take_output(self):
        """The rows emitted since the last call, as int64 buffers beside what `Groups.take` gives."""
        count, self.spooled = self.spooled, 0
        bounds = self.starts.take(), self.ends.take()
        marks = self.firings.take(), self.watermarks.take(), self.clocks.take(), self.diffs.take()
        return count, bounds, marks, self.groups.take()

    def take_late(self):
        """Pairs of a late row's position in its batch and the watermark that it met; None when there are none."""
        return self.late_rows.take() if self.late_rows.size else None

    def dump(self):
        """Every group's whole state, as `take_output` gives rows, with a Role in place of the firing."""
        self.dumping = True
        try:
            with nogil:
                self.emit_state()
        finally:
            self.dumping = False
            state = self.take_output()
        return state

    def load(
        self, tuple keys, const int64_t[::1] starts, const int64_t[::1] ends, const int64_t[::1] roles, tuple saved
    ):
        """Merge dumped groups into the state. Raises ValueError for what no run can have left."""
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef Py_ssize_t i, total = starts.shape[0]
        cdef Column key
        if ends.shape[0] != total or roles.shape[0] != total or any([key.length != total for key in keys]):
            raise ValueError("the state's columns differ in length")
        self.encoder.bind(keys)
        while rows.base < total:
            rows.count = min(CHUNK, total - rows.base)
            self.encoder.encode(rows, self.keys)
            for i in range(rows.count):
                self.placed[i] = self.groups.create(&self.keys[i])
            self.groups.load(self.placed, rows.count, saved, rows.base)
            with nogil:
                for i in range(rows.count):
                    if <int64_t>self.groups.row_count(self.placed[i]) <= 0:
                        refuse("a window holds no rows")
                    if not CHANGED <= roles[rows.base + i] <= REPLACED:
                        refuse("a window has an unknown role")
                    self.adopt(self.placed[i], starts[rows.base + i], ends[rows.base + i], roles[rows.base + i])
            rows.base += CHUNK
        self.encoder.bind(None)

    cdef Py_ssize_t count_open(self) noexcept nogil:
        return 0

    cdef int bind(self, Codebook codebook, object edges) except -1:
        return 0

    cdef int end_chunk(self) except -1 nogil:
        return 0

    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int fire_due(self) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int fire_early(self) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int emit_state(self) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int adopt(self, uint32_t group, int64_t start, int64_t end, int role) except -1 nogil:
        with gil:
            raise NotImplementedError
