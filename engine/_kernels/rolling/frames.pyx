"""Keeps the rows of each key's bounded frame, and moves that frame from row to row."""
import numpy as np

from engine._kernels.base.pooled import pooled

cimport cython
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport (
    END, LOOKAHEAD, UNSET, earlier, ensure, prefetch, prefetch_both_ends, unlikely, widen_extent,
)
from engine._kernels.base.columns cimport Selection, consecutive, load_words, next_chunk
from engine._kernels.base.memory cimport Usage, allocate, refuse, release, resize
from engine._kernels.keys.cells cimport CellWriter, copy_cell, encode_column, free_cell, null_cell
from engine._kernels.keys.records cimport KeyRecords


cdef enum:
    MOST_ENTRIES = 1 << 30
    # With more keys than this, their rings do not stay in the cache from one of a key's rows to the next.
    CACHED_KEYS = 1 << 10
    MOST_PREFETCHED_ROWS = 64
    AT_ONCE = 4         # the rows that are tested together for whether they leave a frame


# This struct begins a key's record. The ring holds the rows from `start` up to `appended`.
cdef struct Ring:
    int64_t latest          # the time of the last row that was appended
    uint64_t* entries       # NULL for a new key
    uint32_t mask
    uint32_t appended
    uint32_t next           # the first row that has had no result
    uint32_t start, end     # the frame of the row before that one
    uint32_t split          # `end` at the last flip


@cython.final
cdef class FrameLane:
    """One way to read a column, whose values have `size` bytes as for `CellWriter`.

    A lane takes nulls only if it `has_nulls`. If it `is_canonical`, all NaNs are one value, as are 0.0 and -0.0.
    """

    def __cinit__(self, int width, Py_ssize_t size, bint has_nulls, bint is_canonical):
        if not 0 <= width <= 2:
            raise ValueError("a lane's values have at most two words")
        self.width, self.size, self.has_nulls, self.is_canonical = width, size, has_nulls, is_canonical


cdef class Aggregator:
    """The base class of what computes one aggregate over bounded frames. Its output is some columns of words."""

    def __init__(self, FrameLane lane, Py_ssize_t columns, Py_ssize_t scratch_words=0, Py_ssize_t state_words=0):
        self.lane = self.by = lane
        self.scratch_words, self.state_words = scratch_words, state_words
        self.spools = tuple([Spool() for _ in range(columns)])
        for column in range(columns):
            self.borrowed[column] = <void*>self.spools[column]

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        raise NotImplementedError

    cdef void note_resize(self, uint64_t* record) noexcept nogil:
        pass

    cdef int64_t output_bytes(self) noexcept nogil:
        """Return the bytes of the output whose size depends on the values."""
        return 0

    def take(self):
        """Return the output, and leave it empty."""
        return [(<Spool>spool).take() for spool in self.spools]


@cython.final
@cython.no_gc_clear
cdef class Frames:
    """The frames of all keys. Rows must come in order of time, and those of one time in one batch.

    A frame of time holds the rows at most `reach` ticks before its row, and one with a `reach` of -1 holds `rows` rows.
    It `is_open` if it leaves out the row itself or, for a frame of time, all rows of that time. A key starts afresh
    after a gap of more than `patience` ticks.
    """
    cdef Usage usage
    cdef KeyRecords keys
    cdef tuple lanes, aggregators
    cdef void** borrowed            # the lanes, and then the aggregators
    cdef Py_ssize_t lane_count, aggregator_count
    cdef Py_ssize_t stride          # the words in an entry
    cdef Py_ssize_t value_words     # those before its scratch words, which may be in use while it holds no row
    cdef int64_t reach, patience, latest
    cdef uint32_t rows
    cdef bint is_open, has_cells
    cdef uint64_t most_items
    # The batch in progress, with its times and its keys' ids in the order in which its rows are taken
    cdef const int64_t[::1] times
    cdef uint32_t[::1] ids
    cdef int32_t[::1] order         # the position of each of those rows, if `is_grouped`
    cdef bint is_grouped
    cdef Py_ssize_t appended, done

    def __cinit__(self, key_sizes, lanes, aggregators, int64_t reach, uint32_t rows, bint is_open, int64_t patience):
        cdef FrameLane lane
        cdef Aggregator aggregator
        self.lanes, self.aggregators = tuple(lanes), tuple(aggregators)
        self.lane_count, self.aggregator_count = len(self.lanes), len(self.aggregators)
        self.reach, self.rows, self.is_open, self.patience, self.latest = reach, rows, is_open, patience, UNSET
        self.borrowed = <void**>resize(&self.usage, NULL, 0, self.lane_count + self.aggregator_count, sizeof(void*))
        cdef Py_ssize_t marks = 0
        for lane in self.lanes:
            if lane.has_nulls:
                lane.place.mark, lane.tally = 2 + marks, sizeof(Ring) // 4 + marks
                marks += 1
        cdef Py_ssize_t record_words = sizeof(Ring) // 8 + (marks + 1) // 2
        self.stride = 1 + (marks + 1) // 2
        for i, lane in enumerate(self.lanes):
            self.borrowed[i] = <void*>lane
            lane.place.value, lane.place.is_cell = self.stride, lane.width == 2
            self.stride += lane.width
            self.has_cells |= lane.place.is_cell
        self.value_words = self.stride
        for i, aggregator in enumerate(self.aggregators, self.lane_count):
            self.borrowed[i] = <void*>aggregator
            aggregator.scratch, aggregator.state = self.stride, record_words
            self.stride += aggregator.scratch_words
            record_words += aggregator.state_words
            self.most_items = max(self.most_items, aggregator.most_items)
        for aggregator in self.aggregators:
            aggregator.stride = self.stride
        self.keys = KeyRecords(key_sizes, record_words)

    def __dealloc__(self):
        cdef Py_ssize_t key
        if self.keys is not None:
            for key in range(1, self.keys.count() + 1):
                self.free_ring(<Ring*>self.keys.record(key))
        release(&self.usage, self.borrowed, 0)

    @property
    def state_bytes(self):
        return self.usage.bytes + self.keys.bytes()

    cdef inline uint64_t* entry(self, const Ring* ring, uint32_t row) noexcept nogil:
        return ring.entries + (row & ring.mask) * self.stride

    cdef inline int64_t time_of(self, const Ring* ring, uint32_t row) noexcept nogil:
        return <int64_t>self.entry(ring, row)[0]

    cdef void free_cells(self, uint64_t* entries, uint32_t mask, uint32_t row, uint32_t stop) noexcept nogil:
        cdef Py_ssize_t i
        cdef Place place
        while row != stop:
            for i in range(self.lane_count):
                place = (<FrameLane>self.borrowed[i]).place
                if place.is_cell:
                    free_cell(&self.usage, <Cell*>(entries + (row & mask) * self.stride + place.value))
            row += 1

    cdef void free_ring(self, Ring* ring) noexcept nogil:
        if self.has_cells:
            self.free_cells(ring.entries, ring.mask, ring.start, ring.appended)
        release(&self.usage, ring.entries, 8 * self.stride * (<size_t>ring.mask + 1))
        ring.entries, ring.start = NULL, ring.appended

    cdef int resize_ring(self, Ring* ring) except -1 nogil:
        """Give the ring the smallest size that holds one more row."""
        cdef size_t count, size = 2, entry_bytes = 8 * self.stride
        cdef uint32_t row = ring.start
        cdef Py_ssize_t i
        while size <= <uint32_t>(ring.appended - ring.start):
            size *= 2
        if size > MOST_ENTRIES:
            refuse("one key's frame holds more than a billion rows")
        cdef uint64_t* entries = <uint64_t*>allocate(&self.usage, size * entry_bytes)
        while row != ring.appended:
            count = min(<size_t>ring.mask + 1 - (row & ring.mask), size - (row & (size - 1)))
            count = min(count, <size_t><uint32_t>(ring.appended - row))
            memcpy(entries + (row & (size - 1)) * self.stride, self.entry(ring, row), count * entry_bytes)
            row += count
        release(&self.usage, ring.entries, (<size_t>ring.mask + 1) * entry_bytes)
        ring.entries, ring.mask = entries, size - 1
        for i in range(self.aggregator_count):
            (<Aggregator>self.borrowed[self.lane_count + i]).note_resize(<uint64_t*>ring)

    cdef int append(self) except -1 nogil:
        """Append the next rows of the batch to their keys' rings."""
        cdef Selection rows = Selection(self.appended, consecutive(), min(MOVES, self.ids.shape[0] - self.appended))
        cdef const uint32_t* ids = &self.ids[self.appended]
        cdef const int64_t* times = &self.times[self.appended]
        cdef uint32_t[MOVES] numbers
        cdef uint64_t* entries[MOVES]
        cdef Py_ssize_t i
        cdef Ring* ring
        if self.is_grouped:
            rows.base, rows.rows = 0, &self.order[self.appended]
        self.appended += rows.count
        for i in range(rows.count):
            ring = <Ring*>self.keys.record(ids[i])
            if unlikely(ring.entries == NULL):
                self.resize_ring(ring)
            elif unlikely(times[i] < ring.latest):
                refuse("the rows of a key's frame are not in order of time")
            elif unlikely(<uint32_t>(ring.appended - ring.start) > ring.mask):
                self.resize_ring(ring)
            numbers[i], ring.latest = ring.appended, times[i]
            ring.appended += 1
            if unlikely(self.has_cells):
                # If memory runs out below, no cell may be left that looks as if it owned some.
                memset(self.entry(ring, numbers[i]), 0, 8 * self.value_words)
        # A later row may have moved the ring of an earlier one.
        for i in range(rows.count):
            entries[i] = self.entry(<Ring*>self.keys.record(ids[i]), numbers[i])
            entries[i][0] = times[i]
        for i in range(self.lane_count):
            self.fill(<FrameLane>self.borrowed[i], rows, ids, entries)

    cdef int fill(self, FrameLane lane, Selection rows, const uint32_t* ids, uint64_t** entries) except -1 nogil:
        cdef int32_t[MOVES] scratch
        cdef uint8_t[MOVES] valid
        cdef uint64_t[MOVES] words
        cdef Cell[MOVES] cells
        cdef Selection at = lane.column.locate(rows, scratch, valid)
        cdef Place place = lane.place
        cdef bint nullable = lane.column.nullable
        cdef uint32_t* tally
        cdef uint32_t present
        cdef Py_ssize_t i
        if place.mark:
            for i in range(rows.count):
                tally, present = <uint32_t*>self.keys.record(ids[i]) + lane.tally, not nullable or valid[i] != 0
                (<uint32_t*>entries[i])[place.mark] = 2 * tally[0] + present
                tally[0] += present
        if place.is_cell or lane.is_canonical:
            encode_column(lane.column, rows, lane.is_canonical, cells)
            for i in range(rows.count):
                if place.is_cell:
                    copy_cell(&self.usage, <Cell*>(entries[i] + place.value), &cells[i])
                else:
                    entries[i][place.value] = cells[i].low
        elif lane.width:
            load_words(&lane.column.values, at, words)
            if nullable:
                for i in range(rows.count):
                    words[i] &= -<uint64_t>(valid[i] != 0)
            for i in range(rows.count):
                entries[i][place.value] = words[i]

    cdef Py_ssize_t move(self, Py_ssize_t count, Move* moves, uint64_t most_items) noexcept nogil:
        """Move the frames for the next rows. Return their number, which is lower if their lists would be too long."""
        cdef const uint32_t* ids = &self.ids[self.done]
        cdef const int64_t* times = &self.times[self.done]
        cdef int64_t time, lowest, reach = self.reach, patience = self.patience
        cdef bint is_open = self.is_open, is_grouped = self.is_grouped, flips
        cdef uint64_t items = 0
        cdef uint32_t own, start, end, row, place, removed
        cdef Ring* ring
        # Every store could change an attribute, for all that the compiler knows, so the loop reads locals.
        cdef uint64_t* records = self.keys.words
        cdef const uint64_t* entries
        cdef Py_ssize_t stride = self.stride, record_words = self.keys.stride
        cdef Py_ssize_t i, last = self.ids.shape[0] - 1 - self.done
        cdef uint32_t key, mask, repeats = 0, key_before = 0
        for i in range(count):
            # The entries that the next pass needs are fetched while this one computes.
            if not is_grouped:
                prefetch_both_ends(records + ids[min(i + MOVES + LOOKAHEAD, last)] * record_words, 8 * record_words)
            key = ids[min(i + MOVES, last)]
            repeats, key_before = (repeats + 1) & -<uint32_t>(key == key_before), key
            ring = <Ring*>(records + key * record_words)
            prefetch(ring.entries + ((ring.appended + repeats) & ring.mask) * stride + stride - 1)
            for row in range(0, AT_ONCE + 1, 2):
                prefetch(ring.entries + ((ring.start + repeats + row) & ring.mask) * stride)
            ring, time = <Ring*>(records + ids[i] * record_words), times[i]
            own, start, entries, mask = ring.next, ring.start, ring.entries, ring.mask
            # A frame never starts after its own row, so the ring still has the key's row before this one.
            if patience != END and own != start and self.time_of(ring, own - 1) < earlier(time, patience):
                start = own
            if reach < 0:
                end = own + (not is_open)
                start = end - min(<uint32_t>(end - start), self.rows)
            else:
                lowest = earlier(time, reach)
                # A row mostly removes a few others, and a branch on how many would be mispredicted.
                removed = AT_ONCE
                while removed == AT_ONCE:
                    removed = 0
                    for row in range(AT_ONCE):
                        place = start + min(row, <uint32_t>(own - start))
                        removed += <int64_t>entries[(place & mask) * stride] < lowest
                    start += removed
                if is_open:
                    end = ring.end
                    while self.time_of(ring, end) < time:
                        end += 1
                else:
                    end = own + 1 if <int32_t>(ring.end - own) <= 0 else ring.end
                    while unlikely((end != ring.appended) & (self.time_of(ring, end) == time)):
                        end += 1
            ensure(<uint32_t>(end - start) <= <uint32_t>(ring.appended - start))
            flips = <int32_t>(start - ring.split) >= 0
            moves[i] = Move(<uint64_t*>ring, ring.entries, ring.mask, ring.start, start, ring.end, end, flips)
            if flips:
                for row in range(min(<uint32_t>(end - start), <uint32_t>MOST_PREFETCHED_ROWS)):
                    prefetch(self.entry(ring, end - 1 - row))
            ring.next, ring.start, ring.end, ring.split = own + 1, start, end, end if flips else ring.split
            if unlikely(self.most_items):
                items += min(<uint64_t><uint32_t>(end - start), self.most_items)
                if items > most_items:
                    return i + 1
        return count

    cdef int tidy(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        """Free what the rows that have left their frames hold, and shrink the rings that are nearly empty."""
        cdef Ring* ring
        cdef Py_ssize_t i
        if self.has_cells:
            for i in range(count):
                self.free_cells(moves[i].entries, moves[i].mask, moves[i].old_start, moves[i].start)
        for i in range(count):
            ring = <Ring*>moves[i].record
            if unlikely(ring.mask >> 3 > <uint32_t>(ring.appended - ring.start) + 1):
                self.resize_ring(ring)

    def begin(self, tuple keys, const int64_t[::1] times not None, tuple columns):
        """Take the next batch, with a column for each lane. `advance` then gives its results.

        Return None if those come in the order of the rows. Otherwise they come all at once, and this returns the
        position among them of each row's result.
        """
        cdef FrameLane lane
        cdef Column column
        cdef Py_ssize_t total = times.shape[0]
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef int64_t lowest = END
        for column in (*keys, *columns):
            if column.length != times.shape[0]:
                raise ValueError("the columns of a batch must be of one length")
        for lane, column in zip(self.lanes, columns, strict=True):
            if column.nullable and not lane.has_nulls:
                raise ValueError("a lane that takes no nulls was given some")
            lane.column = column
        self.times, self.ids, self.appended, self.done = times, pooled(total, np.uint32), 0, 0
        self.keys.encoder.bind(keys)
        with nogil:
            while next_chunk(&rows, total):
                self.keys.find(rows, &self.ids[rows.base], False)
            widen_extent(&times[0] if total else NULL, total, &lowest, &self.latest)
        self.keys.encoder.bind(None)
        # Results whose size depends on the values may have to come in parts.
        self.is_grouped = CACHED_KEYS < self.keys.count() < total // 2 and not (self.has_cells or self.most_items)
        return self.group_by_key() if self.is_grouped else None

    cdef object group_by_key(self):
        """Put the rows in order of their keys, so that each ring is fetched from memory only once."""
        cdef Py_ssize_t i, key, total = self.times.shape[0]
        cdef uint32_t[::1] next_places = np.zeros(self.keys.count() + 1, np.uint32), ids = self.ids
        cdef int64_t[::1] places = pooled(total, np.int64), times = pooled(total, np.int64)
        cdef int32_t[::1] order = pooled(total, np.int32)
        cdef uint32_t place = 0
        cdef const int64_t[::1] given_times = self.times
        with nogil:
            for i in range(total):
                next_places[ids[i]] += 1
            for key in range(next_places.shape[0]):
                next_places[key], place = place, place + next_places[key]
            for i in range(total):
                places[i] = next_places[ids[i]]
                next_places[ids[i]] += 1
            for i in range(total):
                prefetch(&order[places[min(i + 2 * LOOKAHEAD, total - 1)]])
                order[places[i]] = i
            for i in range(total):
                prefetch(&given_times[order[min(i + 2 * LOOKAHEAD, total - 1)]])
                times[i] = given_times[order[i]]
            i = 0
            for key in range(next_places.shape[0]):
                while i < next_places[key]:
                    ids[i] = key
                    i += 1
        self.times, self.order = times, order
        return np.asarray(places)

    def end(self):
        """Let go of the batch."""
        for lane in self.lanes:
            (<FrameLane>lane).column = None
        self.times, self.ids, self.order = np.empty(0, np.int64), np.empty(0, np.uint32), np.empty(0, np.int32)

    def advance(self, int64_t most_bytes):
        """Give the aggregators the results of the next rows, and return the number of those.

        It stops once the results whose size depends on the values take about `most_bytes`.
        """
        cdef Move[MOVES] moves
        cdef Py_ssize_t i, stop, count, first = self.done, total = self.times.shape[0]
        cdef int64_t size = 0
        with nogil:
            while self.done < total and (size < most_bytes or self.is_grouped):
                stop = min(self.done + MOVES, total)
                # The frame of a row holds the later rows of its time too.
                while self.appended < stop or (
                    self.reach >= 0 and not self.is_open
                    and self.appended < total and self.times[self.appended] == self.times[stop - 1]
                ):
                    self.append()
                count = self.move(stop - self.done, moves, most_bytes // 32)
                self.done += count
                size = 0
                for i in range(self.lane_count, self.lane_count + self.aggregator_count):
                    (<Aggregator>self.borrowed[i]).follow(moves, count)
                    size += (<Aggregator>self.borrowed[i]).output_bytes()
                self.tidy(moves, count)
        return self.done - first

    def forget(self, int64_t now, bint at_once=False):
        """Free the keys whose rows cannot matter from `now` on. Unless `at_once`, this waits until it pays."""
        cdef int64_t span = self.patience if self.reach < 0 else min(self.reach, self.patience)
        cdef Py_ssize_t key
        if span == END or not (at_once or self.keys.is_removal_due(now, span, self.latest, self.state_bytes)):
            return
        cdef int64_t lowest = earlier(now, span)
        with nogil:
            for key in range(1, self.keys.count() + 1):
                if (<Ring*>self.keys.record(key)).latest < lowest:
                    self.free_ring(<Ring*>self.keys.record(key))
            self.keys.remove_before(lowest)

    def dump(self, lanes):
        """Return the keys and the times of the rows in the rings, and their values in these lanes.

        Keys and values are in the form of `CellWriter.take`. A lane with no values gives 1 where it is not null.
        """
        cdef Py_ssize_t key, total = 0, i = 0
        cdef Ring* ring
        cdef uint32_t row
        for key in range(1, self.keys.count() + 1):
            ring = <Ring*>self.keys.record(key)
            total += <uint32_t>(ring.appended - ring.start)
        cdef uint32_t[::1] ids = np.empty(total, np.uint32)
        cdef int64_t[::1] times = np.empty(total, np.int64)
        cdef uint64_t[::1] entries = np.empty(total, np.uint64)
        for key in range(1, self.keys.count() + 1):
            ring = <Ring*>self.keys.record(key)
            row = ring.start
            while row != ring.appended:
                ids[i], times[i], entries[i] = key, self.time_of(ring, row), <uint64_t>self.entry(ring, row)
                row, i = row + 1, i + 1
        return self.keys.written(ids), np.asarray(times), [values_in(lane, entries) for lane in lanes]

    def load(self):
        """Append the rows of the batch to their keys' rings, and give no results. The next row takes them in."""
        cdef Py_ssize_t i, total = self.times.shape[0]
        cdef Ring* ring
        with nogil:
            while self.appended < total:
                self.append()
            for i in range(total):
                ring = <Ring*>self.keys.record(self.ids[i])
                ring.next = ring.appended


cdef tuple values_in(FrameLane lane, const uint64_t[::1] entries):
    cdef CellWriter writer = CellWriter([lane.size])
    cdef const uint64_t* entry
    cdef Cell cell
    cdef Py_ssize_t i
    with nogil:
        for i in range(entries.shape[0]):
            entry = <const uint64_t*>entries[i]
            if not is_present(lane.place, entry):
                cell = null_cell()
            else:
                cell = cell_in(lane.place, entry) if lane.width else word_cell(1)
            writer.write(&cell, NULL, 1)
    return writer.take()[0]
