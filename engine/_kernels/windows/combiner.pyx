"""Aggregates the rows of a batch with few keys apart from the windows' state, so that any thread can do it.

A row whose pane has no closed window joins its windows before any of them fires, so it makes no difference when the
operator hears of it. Such rows go into a strip of adjacent panes, in which a row's time and key code give its group
with no hashing and no branch. The operator merges those groups, and then takes the remaining rows with their steps.

Ties by arrival come out right. Among rows of one key and one time, the combined ones precede the remaining ones from
`first_row` on, because the strip never moves and the watermark never falls.
"""
import numpy as np

cimport cython

from engine._kernels.aggregates.accumulate cimport Accumulator
from engine._kernels.aggregates.groups cimport Lane
from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, Span, ensure
from engine._kernels.base.columns cimport Selection, consecutive, next_chunk, ticks_of
from engine._kernels.base.lateness cimport expiry_at
from engine._kernels.base.memory cimport allocate, release
from engine._kernels.base.steps cimport first_step
from engine._kernels.keys.cells cimport Cell, null_cell
from engine._kernels.windows.grids cimport Pane


cdef extern from "strip.h" nogil:
    void group_by_pane "fm_group_by_pane"(
        const int64_t* times, const uint16_t* codes, int64_t count, Span span, int64_t step, uint32_t first,
        uint32_t stride, uint32_t* out,
    )

cdef extern from "<wchar.h>" nogil:
    # The C library's search for a 32-bit value is vectorized.
    const uint32_t* find_value "(const uint32_t*)wmemchr"(const void* values, int value, size_t count)


cdef enum:
    MOST_GROUPS = 1 << 16
    # Combining pays only if the batch has this many rows for each group, and for each row that is left over.
    ROWS_PER_GROUP = 4
    ROWS_PER_ROW_LEFT = 4
    SAMPLES = 32


cdef enum Direction:
    COUNT_ONLY
    TAKE        # from the groups, which are then empty
    PUT


cdef inline Py_ssize_t copy_words_of(
    Accumulator accumulator, Direction direction, const uint32_t* groups, const uint32_t* entries, Py_ssize_t count,
    uint64_t* words, Py_ssize_t length,
) noexcept nogil:
    cdef uint64_t* states = accumulator.states
    cdef size_t stride = accumulator.stride
    cdef Py_ssize_t i, word
    for word in range(accumulator.width):
        if direction == TAKE:
            for i in range(count):
                words[word * length + entries[i]] = states[groups[i] * stride + word]
                states[groups[i] * stride + word] = 0
        elif direction == PUT:
            for i in range(count):
                states[groups[i] * stride + word] = words[word * length + entries[i]]
    return accumulator.width * length


cdef Py_ssize_t copy_words(
    Groups pool, Direction direction, const uint32_t* groups, const uint32_t* entries, Py_ssize_t count,
    uint64_t* words, Py_ssize_t length,
) noexcept nogil:
    """Copy states between groups and entries of `words`, which has `length` entries. Return its size in words."""
    cdef Py_ssize_t lane, i, at = copy_words_of(pool.rows, direction, groups, entries, count, words, length)
    for lane in range(pool.lane_count):
        if (<Lane>pool.borrowed_lanes[lane]).column.nullable:
            at += copy_words_of(
                (<Lane>pool.borrowed_lanes[lane]).nulls, direction, groups, entries, count, words + at, length
            )
        for i in range((<Lane>pool.borrowed_lanes[lane]).width):
            at += copy_words_of(
                <Accumulator>(<Lane>pool.borrowed_lanes[lane]).borrowed[i], direction, groups, entries, count,
                words + at, length,
            )
    return at


@cython.final
cdef class Combined:
    def __dealloc__(self):
        release(&self.usage, self.starts, 0)
        release(&self.usage, self.codes, 0)
        release(&self.usage, self.words, 0)

    cdef int merge_into(
        self, Groups groups, const uint32_t* targets, const uint32_t* entries, Py_ssize_t count
    ) except -1 nogil:
        cdef uint32_t[CHUNK] sources
        cdef Cell key = null_cell()
        cdef Py_ssize_t i
        for i in range(count):
            ensure(entries[i] < self.count)
            sources[i] = groups.create(&key)
        copy_words(groups, PUT, sources, entries, count, self.words, self.count)
        groups.merge(targets, sources, count)
        groups.destroy(sources, count)


@cython.final
cdef class Combiner:
    """Combines one batch at a time. The grid must be even, and every accumulator's state must be its words alone."""

    def __cinit__(self, Grid grid not None, Groups groups not None, Lateness lateness, bint is_final):
        if not grid.even:
            raise TypeError("only panes of one length can be combined")
        self.grid, self.groups, self.lateness, self.is_final = grid, groups, lateness, is_final

    cdef Py_ssize_t closed_panes(self, int64_t watermark) noexcept nogil:
        """Return how many of the strip's panes have a closed window at this watermark."""
        cdef int64_t horizon = expiry_at(&self.lateness, watermark) if self.is_final else watermark
        if horizon <= self.origin:
            return 0
        return min(<uint64_t>(horizon - self.origin) // <uint64_t>self.grid.step, <uint64_t>self.panes)

    cdef bint place_strip(
        self, const int64_t* times, Py_ssize_t count, int64_t watermark, Py_ssize_t most_groups
    ) noexcept nogil:
        """Let the strip cover the open panes around a sample of the times. Return False if it would be too large."""
        cdef int64_t time, lowest = END, highest = UNSET, step = self.grid.step
        cdef Py_ssize_t sample, closed
        cdef Pane pane
        for sample in range(SAMPLES + 1):
            time = times[(count - 1) * sample // SAMPLES]
            lowest, highest = min(lowest, time), max(highest, time)
        if lowest <= -(1LL << 61) or highest >= 1LL << 62 or step >= 1LL << 50:
            return False
        self.grid.locate(lowest, &pane)
        # One more pane on either side takes most of the rows that the sample has missed.
        self.origin, self.panes = pane.start - step, (highest - pane.start) // step + 3
        closed = self.closed_panes(watermark)
        self.origin, self.panes = self.origin + closed * step, self.panes - closed
        return 0 < self.panes <= min(most_groups // self.codes, (1LL << 50) // step)

    cdef Py_ssize_t add_rows(
        self, const int64_t* times, const uint16_t* codes, Py_ssize_t first_row, Py_ssize_t stop, const TimeStep* steps,
        Py_ssize_t step_count, int64_t watermark, int32_t* left, Py_ssize_t most_left,
    ) except -2 nogil:
        """Add rows to the strip, and list the others in `left`. Return their number, or -1 once it passes the most.

        Each chunk is judged by the watermark that its last row meets. The list needs room for a chunk more.
        """
        cdef uint32_t[CHUNK] groups
        cdef Selection rows = Selection(first_row, consecutive(), 0)
        cdef Py_ssize_t closed, next_step = 0, count = 0
        cdef int64_t step = self.grid.step
        cdef const uint32_t* found
        while next_chunk(&rows, stop):
            next_step = first_step(steps, next_step, step_count, rows.base + rows.count - 1, END, END)
            if next_step < step_count and steps[next_step].row < rows.base + rows.count:
                return -1  # time has ended
            if next_step:
                watermark = max(watermark, steps[next_step - 1].watermark)
            closed = self.closed_panes(watermark)
            group_by_pane(
                times + rows.base, codes + rows.base, rows.count,
                Span(self.origin + closed * step, (self.panes - closed) * step), step, closed * self.codes, self.codes,
                groups,
            )
            self.groups.update(rows, groups, times + rows.base)
            found = find_value(groups, 0, rows.count)
            while found != NULL:
                left[count] = rows.base + (found - &groups[0])
                count += 1
                found = find_value(found + 1, 0, &groups[0] + rows.count - found - 1)
            if count > most_left:
                return -1
        return count

    cdef int move_states(self, Combined combined) except -1 nogil:
        """Move the states of the groups that have rows out of the strip, which is then empty."""
        cdef uint32_t[CHUNK] groups
        cdef uint32_t[CHUNK] entries
        cdef Py_ssize_t pane, code, group, listed = 0, entry = 0, count = 0
        for group in range(1, self.panes * self.codes):
            count += self.groups.row_count(group) != 0
        combined.starts = <int64_t*>allocate(&combined.usage, 8 * count)
        combined.codes = <uint16_t*>allocate(&combined.usage, 2 * count)
        combined.words = <uint64_t*>allocate(
            &combined.usage, 8 * copy_words(self.groups, COUNT_ONLY, NULL, NULL, 0, NULL, count)
        )
        combined.count = count
        for pane in range(self.panes):
            for code in range(1, self.codes):
                if self.groups.row_count(pane * self.codes + code) == 0:
                    continue
                combined.starts[entry], combined.codes[entry] = self.origin + pane * self.grid.step, code
                groups[listed], entries[listed] = pane * self.codes + code, entry
                listed, entry = listed + 1, entry + 1
                if listed == CHUNK or entry == count:
                    copy_words(self.groups, TAKE, groups, entries, listed, combined.words, count)
                    listed = 0

    cdef object combine(
        self, Column times, Codebook codebook, tuple lanes, Py_ssize_t first_row, const int64_t[:, ::1] steps,
        int64_t watermark,
    ):
        cdef Py_ssize_t row, count = -1, rows = times.length - first_row, most_left = rows // ROWS_PER_ROW_LEFT
        cdef const TimeStep* first = <const TimeStep*>&steps[0, 0] if steps.shape[0] else NULL
        cdef const int64_t* ticks = ticks_of(times)
        cdef Cell key = null_cell()
        cdef Combined combined = Combined()
        self.codes = codebook.count
        if rows <= 0 or not self.place_strip(
            ticks + first_row, rows, watermark, min(rows // ROWS_PER_GROUP, <Py_ssize_t>MOST_GROUPS)
        ):
            return None
        combined.codebook, combined.first_row = codebook, first_row
        positions = np.empty(first_row + most_left + CHUNK, np.int32)
        cdef int32_t[::1] left = positions
        self.groups.bind(lanes)
        with nogil:
            while self.groups.capacity < self.panes * self.codes:
                self.groups.create(&key)
            for row in range(first_row):
                left[row] = row
            count = self.add_rows(
                ticks, codebook.codes, first_row, times.length, first, steps.shape[0], watermark, &left[first_row],
                most_left,
            )
            self.move_states(combined)
        self.groups.bind(None)
        return None if count < 0 else (combined, positions[:first_row + count])
