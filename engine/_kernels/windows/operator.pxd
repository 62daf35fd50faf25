# The base class of window operators applies the watermark's steps and writes the output.
#
# Rows are assigned to groups one by one, and `flush` later accumulates them column by column. Any code that reads,
# merges or frees a group that has unflushed rows must flush first.
#
# Work stops when the operator `is_full`, even in the middle of a firing, and resumes once its output has been taken.
# An interrupted firing is always finished before the next row is assigned.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from engine._kernels.aggregates.groups cimport Groups
from engine._kernels.base.arithmetic cimport CHUNK, LOOKAHEAD
from engine._kernels.base.columns cimport Column, Selection
from engine._kernels.base.lateness cimport Lateness, expiry_at
from engine._kernels.base.memory cimport Spool, Usage
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.keys.cells cimport Cell, KeyEncoder
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.windows.combiner cimport Combined


cpdef enum Emit:
    FINAL
    UPDATES
    CHANGELOG


cpdef enum Firing:
    EARLY
    ON_TIME
    LATE


# A role says what a group represents in saved state.
cpdef enum Role:
    CHANGED     # a pane, or a session with rows that have not been emitted
    SHOWN       # a window or session as it last fired
    REPLACED    # an earlier firing, which the session that now contains it will retract


cdef class Operator:
    cdef readonly Groups groups
    cdef KeyEncoder encoder
    cdef Usage usage
    cdef uint64_t salt
    cdef Emit mode
    cdef Lateness lateness
    cdef int64_t early              # the period of early firings, or 0
    cdef public int64_t most_effort     # see `Groups.effort`

    cdef readonly int64_t watermark
    cdef readonly int64_t clock
    cdef int64_t expiry             # windows that end at or before this have expired
    cdef int64_t due                # nothing fires or expires until the watermark reaches this
    cdef int64_t early_due          # no early firing happens until the clock reaches this
    cdef const TimeStep* steps
    cdef Py_ssize_t step_count
    cdef Py_ssize_t next_step
    cdef Py_ssize_t rows_taken      # rows of the current batch that have been processed
    cdef bint has_merged            # whether it has merged the current batch's combined rows
    cdef const int64_t* marks       # see `Batch.marks`
    cdef int64_t saved_watermark        # the key's watermark, for `restore_group`
    cdef bint pending_due, pending_early  # the last step triggered these firings, and they have not finished

    # These fields describe the current chunk.
    cdef Selection rows
    cdef Codebook codebook          # when there is one, `keys` and `hashes` are not filled
    cdef bint places_by_id          # nor are they if the operator finds groups by the ids of interned keys
    cdef Cell keys[CHUNK]
    cdef uint32_t hashes[CHUNK + 2 * LOOKAHEAD]
    cdef const int64_t* times       # points into the batch, or to `picked_times`
    cdef int64_t picked_times[CHUNK]
    cdef int64_t gaps[CHUNK]
    cdef uint32_t placed[CHUNK]     # each row's group; 0 for none
    cdef Py_ssize_t flushed

    cdef int64_t late, unassigned, partly_late
    cdef readonly int64_t spooled   # output rows not yet taken
    cdef readonly int64_t peak_windows, peak_bytes  # the highest values seen just before a firing
    cdef bint dumping
    cdef Spool starts, ends, firings, diffs, watermarks, clocks, late_rows, late_watermarks

    cdef inline void set_time(self, int64_t watermark, int64_t clock) noexcept nogil:
        self.watermark, self.clock, self.expiry = watermark, clock, expiry_at(&self.lateness, watermark)

    cdef inline bint is_full(self) noexcept nogil:
        return self.groups.effort >= self.most_effort

    cdef inline void catch_up(self, Py_ssize_t i) noexcept nogil:
        """Advance the watermark and clock to row i of the chunk. No step before that row may trigger a firing."""
        cdef int64_t row = self.rows.base + self.rows.rows[i]
        if self.next_step < self.step_count and self.steps[self.next_step].row <= row:
            self.skip_to(row)

    cdef void skip_to(self, int64_t row) noexcept nogil
    cdef int64_t fire_until(self, int64_t row, Py_ssize_t placed) except -1 nogil
    cdef Py_ssize_t run(self, Selection rows, Column times, Column gaps) except -1 nogil
    cdef int begin(self, tuple keys, Codebook codebook, tuple lanes, edges, const int64_t[:, ::1] steps) except -1
    cdef int end(self, bint finished) except -1
    cdef int start_firing(self) except -1 nogil
    cdef int resume_firing(self) except -1 nogil
    cdef int flush(self, Py_ssize_t stop) except -1 nogil
    cdef int update_one(self, Py_ssize_t i, uint32_t group) except -1 nogil
    cdef int drop_late_rows(self, const uint16_t* chunk_rows, Py_ssize_t count) except -1 nogil
    cdef int drop_late(self, Py_ssize_t i) except -1 nogil
    # Writes output rows, whose bounds the caller must write. While dumping, `firing` is a Role.
    cdef int emit(self, const uint32_t* groups, Py_ssize_t count, int firing, int diff) except -1 nogil

    # Each kind of window defines the methods below.
    cdef Py_ssize_t count_open(self) noexcept nogil
    cdef int64_t count_bytes(self) noexcept nogil
    # `begin` calls this at the start of each batch.
    cdef int bind(self, Codebook codebook, object edges) except -1
    # `run` calls this once a chunk has been assigned and flushed.
    cdef int end_chunk(self) except -1 nogil
    # Assigns rows from `start` to `stop`, and returns where it stopped. It stops early if `due` changes or it is full.
    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    # Fires and frees the windows that are due, and sets `due`. Both firing methods return whether they finished.
    cdef bint fire_due(self) except -1 nogil
    cdef bint fire_early(self) except -1 nogil
    cdef int emit_state(self) except -1 nogil
    # Merges combined rows. If `owners` is not NULL, it gives each code's shard, and only one shard's keys are merged.
    cdef int merge_combined(self, Combined combined, const uint16_t* owners, uint16_t shard) except -1 nogil
    # Inserts a group that was loaded from saved state into the operator's windows.
    cdef int restore_group(self, uint32_t group, int64_t start, int64_t end, int role) except -1 nogil
