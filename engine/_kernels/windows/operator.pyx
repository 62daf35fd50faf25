"""Applies a batch's rows and steps in order, stopping only at steps where a window fires or expires."""
from engine._kernels.base.arithmetic cimport END, UNSET, ensure, next_multiple
from engine._kernels.base.columns cimport consecutive, load_words, next_chunk, part_of, ticks_of
from engine._kernels.base.memory cimport refuse
from engine._kernels.base.steps cimport first_step
from engine._kernels.keys.cells cimport process_salt, slot_hash


cdef inline Py_ssize_t rows_before(Selection rows, Py_ssize_t low, int64_t row) noexcept nogil:
    """Return the index of the first selected row at or after position `row`, searching from index `low`."""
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
    """Holds the windows of one shard's keys."""

    def __init__(self, Groups groups not None, Py_ssize_t key_width, Emit mode, Lateness lateness, int64_t early):
        self.groups = groups
        self.encoder = KeyEncoder(key_width)
        self.salt = process_salt()
        self.mode, self.lateness, self.early = mode, lateness, early
        self.starts, self.ends, self.late_rows, self.late_watermarks = Spool(), Spool(), Spool(), Spool()
        self.firings, self.diffs, self.watermarks, self.clocks = Spool(), Spool(), Spool(), Spool()
        self.due = self.most_effort = END
        self.start_at(UNSET, UNSET)

    def start_at(self, int64_t watermark, int64_t clock):
        """Set the initial watermark and clock. The operator must still be empty."""
        self.set_time(watermark, clock)
        self.early_due = END if not self.early else UNSET + 1 if clock == UNSET else next_multiple(clock, self.early)

    @property
    def state_bytes(self):
        return self.count_bytes()

    cdef int begin(self, tuple keys, Codebook codebook, tuple lanes, edges, const int64_t[:, ::1] steps) except -1:
        self.encoder.bind(keys)
        self.groups.bind(lanes)
        self.bind(codebook, edges)
        self.step_count = steps.shape[0]
        self.steps = <const TimeStep*>&steps[0, 0] if self.step_count else NULL

    cdef int end(self, bint finished) except -1:
        """Release the batch. Unless it is `finished`, the next `begin` must pass the same batch."""
        if finished:
            self.next_step = self.rows_taken = self.has_merged = 0
        self.encoder.bind(None)
        self.groups.bind(None)
        self.codebook = None
        self.steps, self.step_count, self.marks = NULL, 0, NULL

    cdef Py_ssize_t run(self, Selection rows, Column times, Column gaps) except -1 nogil:
        """Process a chunk, and return how many rows it took. An empty chunk applies all the remaining steps."""
        cdef Py_ssize_t i
        cdef int64_t next_due
        self.rows, self.flushed = rows, 0
        self.resume_firing()
        if self.is_full():
            return 0
        if rows.count == 0:
            self.fire_until(END - 1, 0)
            return self.end_chunk()
        if rows.rows == consecutive():
            self.times = ticks_of(times) + rows.base
        else:
            load_words(&times.values, rows, <uint64_t*>self.picked_times)
            self.times = self.picked_times
        if gaps is not None:
            load_words(&gaps.values, rows, <uint64_t*>self.gaps)
        if self.codebook is None and not self.places_by_id:
            self.encoder.encode(rows, self.keys)
            for i in range(rows.count):
                self.hashes[i] = slot_hash(&self.keys[i], self.salt)
        i = 0
        while i < rows.count and not self.is_full():
            next_due = self.fire_until(rows.base + rows.rows[i], i)
            if not self.is_full():
                i = self.place(i, rows_before(rows, i, next_due))
        self.flush(i)
        self.end_chunk()
        return i

    cdef void skip_to(self, int64_t row) noexcept nogil:
        self.next_step = first_step(self.steps, self.next_step, self.step_count, row, END, END)
        self.set_time(self.steps[self.next_step - 1].watermark, self.steps[self.next_step - 1].clock)
        ensure(self.watermark < self.due and self.clock < self.early_due)

    cdef int64_t fire_until(self, int64_t row, Py_ssize_t placed) except -1 nogil:
        """Apply the steps up to `row`. Return the row of the next step that fires, or `row` if the output is full."""
        cdef Py_ssize_t found
        cdef bint had_clock
        while not self.is_full():
            found = first_step(self.steps, self.next_step, self.step_count, END, self.due, self.early_due)
            if found == self.step_count or self.steps[found].row > row:
                if self.next_step < found and self.steps[self.next_step].row <= row:
                    self.skip_to(row)
                return END if found == self.step_count else self.steps[found].row
            self.flush(placed)
            had_clock = self.clock != UNSET
            self.set_time(self.steps[found].watermark, self.steps[found].clock)
            self.next_step = found + 1
            if self.watermark >= self.due:
                self.start_firing()
            if self.clock >= self.early_due:
                self.early_due, self.pending_early = next_multiple(self.clock, self.early), had_clock
                self.resume_firing()
        return row

    cdef int start_firing(self) except -1 nogil:
        self.peak_windows = max(self.peak_windows, self.count_open())
        self.peak_bytes = max(self.peak_bytes, self.count_bytes())
        self.pending_due = True
        return self.resume_firing()

    cdef int resume_firing(self) except -1 nogil:
        if self.pending_due:
            self.pending_due = not self.fire_due()
        if self.pending_early and not self.pending_due:
            self.pending_early = not self.fire_early()

    cdef int flush(self, Py_ssize_t stop) except -1 nogil:
        cdef Py_ssize_t start = self.flushed
        if start < stop:
            self.flushed = stop
            self.groups.update(part_of(self.rows, start, stop), self.placed + start, self.times + start)

    cdef int update_one(self, Py_ssize_t i, uint32_t group) except -1 nogil:
        return self.groups.update(part_of(self.rows, i, i + 1), &group, self.times + i)

    cdef int drop_late_rows(self, const uint16_t* chunk_rows, Py_ssize_t count) except -1 nogil:
        cdef int64_t* positions = <int64_t*>self.late_rows.claim(8 * count)
        cdef int64_t* watermarks = <int64_t*>self.late_watermarks.claim(8 * count)
        cdef Selection rows = self.rows
        cdef int64_t row, watermark = UNSET, next_move = UNSET
        cdef Py_ssize_t i
        for i in range(count):
            row = rows.base + rows.rows[chunk_rows[i]]
            if row >= next_move:
                self.catch_up(chunk_rows[i])
                watermark = self.watermark
                next_move = self.steps[self.next_step].row if self.next_step < self.step_count else END
            positions[i], watermarks[i] = row, watermark
        self.late += count

    cdef int drop_late(self, Py_ssize_t i) except -1 nogil:
        cdef uint16_t row = i
        return self.drop_late_rows(&row, 1)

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

    def take_output(self):
        """Return and reset the output: the row count, window bounds, firing columns and result of `Groups.take`."""
        count, self.spooled = self.spooled, 0
        bounds = self.starts.take(), self.ends.take()
        marks = self.firings.take(), self.watermarks.take(), self.clocks.take(), self.diffs.take()
        return count, bounds, marks, self.groups.take()

    def take_losses(self):
        """Return and reset the late, unassigned and partly late counts, and late rows' positions and watermarks.

        Return None if all are zero.
        """
        if not (self.late or self.unassigned or self.partly_late):
            return None
        losses = self.late, self.unassigned, self.partly_late, self.late_rows.take(), self.late_watermarks.take()
        self.late = self.unassigned = self.partly_late = 0
        return losses

    def dump(self):
        """Return every group's state in the form of `take_output`, with a Role in place of the firing."""
        self.dumping = True
        try:
            with nogil:
                self.emit_state()
        finally:
            self.dumping = False
            state = self.take_output()
        return state

    def load(
        self, tuple keys, const int64_t[::1] starts, const int64_t[::1] ends, const int64_t[::1] roles, tuple saved,
        const int64_t[::1] marks=None,
    ):
        """Merge dumped groups into the state. Raise ValueError if they are inconsistent."""
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef Py_ssize_t i, total = starts.shape[0]
        cdef Column key
        cdef bint has_marks = marks is not None
        if ends.shape[0] != total or roles.shape[0] != total or any([key.length != total for key in keys]):
            raise ValueError("the state's columns differ in length")
        self.encoder.bind(keys)
        while next_chunk(&rows, total):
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
                    self.saved_watermark = marks[rows.base + i] if has_marks else UNSET
                    self.restore_group(self.placed[i], starts[rows.base + i], ends[rows.base + i], roles[rows.base + i])
        self.encoder.bind(None)

    cdef Py_ssize_t count_open(self) noexcept nogil:
        return 0

    cdef int64_t count_bytes(self) noexcept nogil:
        return self.usage.bytes + self.groups.bytes()

    cdef int bind(self, Codebook codebook, object edges) except -1:
        return 0

    cdef int end_chunk(self) except -1 nogil:
        return 0

    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        raise NotImplementedError

    cdef bint fire_due(self) except -1 nogil:
        raise NotImplementedError

    cdef bint fire_early(self) except -1 nogil:
        raise NotImplementedError

    cdef int emit_state(self) except -1 nogil:
        raise NotImplementedError

    cdef int merge_combined(self, Combined combined, const uint16_t* owners, uint16_t shard) except -1 nogil:
        raise NotImplementedError

    cdef int restore_group(self, uint32_t group, int64_t start, int64_t end, int role) except -1 nogil:
        raise NotImplementedError
