"""Matches the rows of a join's two sides, and decides when each row is finished.

Side 0 is the left, and side 1 the right. A pair holds a row number for each side, or -1 for no row. Late rows never get
here, so the order in which the sides arrive affects only when a pair is found.
"""
import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport CHUNK, END, LOOKAHEAD, UNSET, earlier, later, prefetch
from engine._kernels.base.columns cimport Selection
from engine._kernels.base.memory cimport Spool, Usage, release, resize
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.joins.held cimport Held, HeldRow, KeyList, first_from, first_near
from engine._kernels.joins.timers cimport BLOCK_ROWS, RowTimers, free_timers, set_timer, take_due
from engine._kernels.keys.cells cimport Cell, KeyEncoder, slot_hash
from engine._kernels.keys.table cimport likely_id, prefetch_slot


cdef enum:
    LEFT = 0
    RIGHT = 1
    COVERED_KEYS = 256


cdef inline int64_t shifted(int64_t time, int64_t span) noexcept nogil:
    """Return time + span for a span of either sign, saturating at END - 1 since END is not a valid time."""
    return min(later(time, span), END - 1) if span >= 0 else earlier(time, -span)


def find_late(const int64_t[::1] times not None, const int64_t[:, ::1] steps not None, int64_t watermark):
    """Return the positions of the late rows and the watermark that each met. `watermark` is the initial one."""
    cdef Spool positions = Spool(), watermarks = Spool()
    cdef const TimeStep* step = <const TimeStep*>&steps[0, 0] if steps.shape[0] else NULL
    cdef const TimeStep* no_step = step + steps.shape[0]
    cdef Py_ssize_t i
    cdef int64_t highest = watermark if step == no_step else max(watermark, (no_step - 1).watermark)
    if highest == UNSET:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    with nogil:
        for i in range(times.shape[0]):
            while step != no_step and step.row <= i:
                watermark = step.watermark
                step += 1
            if times[i] < watermark:
                positions.repeat(i, 1)
                watermarks.repeat(watermark, 1)
    return np.frombuffer(positions.take(), np.int64), np.frombuffer(watermarks.take(), np.int64)


def scattered(
    const int64_t[::1] starts not None, const int64_t[::1] lengths not None, int64_t tried,
    const int64_t[::1] counts not None
):
    """Return the next `counts[i]` positions of each range i, in a scattered order, skipping the first `tried`.

    The order visits each position once, stepping by the golden ratio, so that consecutive picks spread evenly over the
    range. Matches that are clustered, as they are when a value rises with time, are then found early.
    """
    places = np.empty(np.sum(counts), np.int64)
    cdef int64_t[::1] out = places
    cdef Py_ssize_t i, done = 0
    cdef int64_t place, length = 0, stride = 1
    with nogil:
        for i in range(starts.shape[0]):
            if lengths[i] != length:
                length = lengths[i]
                stride = <int64_t>(length * 0.6180339887498949)
                while greatest_divisor(length, stride) != 1:
                    stride += 1
            place = (length - 1 + tried * stride) % length
            for _ in range(counts[i]):
                out[done] = starts[i] + place
                done += 1
                place += stride - length if place + stride >= length else stride
    return places


cdef inline int64_t greatest_divisor(int64_t first, int64_t second) noexcept nogil:
    while second:
        first, second = second, first % second
    return first


cdef class Matcher:
    """The base class of joins. `shows_unmatched` says for each side whether unmatched rows are emitted with -1."""
    cdef readonly Held left, right
    cdef KeyEncoder encoder
    cdef Usage usage
    cdef RowTimers timers[2]
    cdef bint shows_unmatched[2]
    cdef int64_t unmatched[2]
    cdef int64_t watermarks[2]
    cdef Spool lefts, rights
    # If `probes_other` is set, this array has the other side's key id for each row of the last `add`.
    cdef uint32_t[::1] other_keys
    cdef bint probes_other

    def __init__(self, Py_ssize_t key_width, shows_unmatched):
        self.left, self.right, self.encoder = Held(), Held(), KeyEncoder(key_width)
        self.shows_unmatched[LEFT], self.shows_unmatched[RIGHT] = shows_unmatched
        self.watermarks[LEFT] = self.watermarks[RIGHT] = UNSET
        self.lefts, self.rights = Spool(), Spool()

    def __dealloc__(self):
        free_timers(&self.usage, &self.timers[LEFT])
        free_timers(&self.usage, &self.timers[RIGHT])

    @property
    def state_bytes(self):
        return self.usage.bytes + self.left.state_bytes + self.right.state_bytes

    # Each kind of join defines the next three methods.
    cdef bint may_match_later(self, int side, int64_t time) noexcept nogil:
        """Return whether a later row of the other side may need to find this row by its key."""
        return True

    cdef int index_rows(self, int side, Py_ssize_t first) except -1 nogil:
        """Index the rows from `first` on and set their timers. This runs for new rows, and for all after a sweep."""
        return 0

    cdef int fire_timers(self) except -1 nogil:
        """Match and finish the rows whose timers the watermarks have passed."""
        return 0

    cdef inline int emit(self, int32_t left, int32_t right) except -1 nogil:
        (<int32_t*>self.lefts.claim(4))[0], (<int32_t*>self.rights.claim(4))[0] = left, right

    cdef inline int finish_row(self, Held held, int side, uint32_t row) except -1 nogil:
        held.rows[row].done = True
        held.done += 1
        if not held.rows[row].matched:
            self.unmatched[side] += 1
            if self.shows_unmatched[side]:
                self.emit(<int32_t>row if side == LEFT else -1, <int32_t>row if side == RIGHT else -1)

    cdef inline Py_ssize_t due_before(self, RowTimers* timers, int64_t watermark, uint32_t* rows) except -1 nogil:
        """Pop some rows whose timers are before `watermark`, and return their number. UNSET is always due."""
        return take_due(&self.usage, timers, earlier(watermark, 1), rows)

    def add(
        self, int side, tuple keys, const int32_t[::1] positions not None, const int64_t[::1] times not None,
        uint32_t chunk, const int64_t[::1] matched=None
    ):
        """Buffer a chunk's rows at ascending `positions`. `matched` is given only when restoring saved state."""
        cdef Held own = self.right if side else self.left, other = self.left if side else self.right
        cdef Py_ssize_t i, done = 0, first = own.count, total = positions.shape[0]
        cdef Selection rows = Selection(0, NULL, 0)
        cdef bint is_saved = matched is not None
        self.other_keys = np.zeros(total + 1 if self.probes_other else 1, np.uint32)
        self.encoder.bind(keys)
        with nogil:
            own.reserve(total)
            while done < total:
                rows.rows, rows.count = &positions[done], min(CHUNK, total - done)
                for i in range(rows.count):
                    own.rows[first + done + i] = HeldRow(
                        times[done + i], 0, chunk, rows.rows[i], is_saved and matched[done + i] != 0, False
                    )
                self.find_keys(side, own, other, rows, own.rows + first + done, done)
                done += rows.count
            own.count += total
            self.index_rows(side, first)
        self.encoder.bind(None)

    cdef int find_keys(
        self, int side, Held own, Held other, Selection rows, HeldRow* fresh, Py_ssize_t at
    ) except -1 nogil:
        cdef Cell[CHUNK] cells
        cdef uint32_t[CHUNK + 2 * LOOKAHEAD] hashes
        cdef uint8_t[CHUNK] complete
        cdef Py_ssize_t i
        self.encoder.encode(rows, cells)
        self.encoder.find_complete(0, rows, complete)
        for i in range(rows.count + 2 * LOOKAHEAD):
            hashes[i] = slot_hash(&cells[i], own.keys.salt) if i < rows.count else 0
        if self.probes_other:
            for i in range(rows.count):
                prefetch_slot(&other.keys.table, hashes[i + 2 * LOOKAHEAD])
                prefetch(&other.keys.keys[likely_id(&other.keys.table, hashes[i + LOOKAHEAD])])
                self.other_keys[at + i] = other.keys.find(&cells[i], hashes[i]) if complete[i] else 0
        for i in range(rows.count):
            if complete[i] and self.may_match_later(side, fresh[i].time):
                prefetch_slot(&own.keys.table, hashes[i + LOOKAHEAD])
                fresh[i].key = own.keys.intern_key(&cells[i], hashes[i])

    def advance(self, int64_t left, int64_t right):
        """Advance the two sides' watermarks. `take` then returns the resulting pairs."""
        self.watermarks[LEFT], self.watermarks[RIGHT] = left, right
        with nogil:
            self.fire_timers()

    def take(self):
        return np.stack([np.frombuffer(each.take(), np.int32) for each in (self.lefts, self.rights)])

    def are_matched(self, int side, const int32_t[::1] rows not None):
        cdef Held held = self.right if side else self.left
        flags = np.empty(rows.shape[0], np.uint8)
        cdef uint8_t[::1] out = flags
        cdef Py_ssize_t i
        with nogil:
            for i in range(rows.shape[0]):
                out[i] = held.rows[rows[i]].matched != 0
        return flags.view(np.bool_)

    def take_unmatched(self):
        """Return and reset each side's count of rows that finished without a match."""
        counts = self.unmatched[LEFT], self.unmatched[RIGHT]
        self.unmatched[LEFT] = self.unmatched[RIGHT] = 0
        return counts

    def sweep(self, int side):
        """Remove one side's finished rows, and renumber the others in the same order."""
        cdef Held held = self.right if side else self.left
        with nogil:
            free_timers(&self.usage, &self.timers[side])
            held.sweep()
            self.index_rows(side, 0)


cdef struct Covered:
    uint32_t key
    Py_ssize_t start, stop


@cython.final
cdef class IntervalMatcher(Matcher):
    """A right row at r matches a left row at t if t + low <= r <= t + high."""
    # The times of the other side that a row at t matches are from t + lows[side] to t + highs[side].
    cdef int64_t lows[2]
    cdef int64_t highs[2]
    # These fields record how far `search` has got through the rows of the last `add`.
    cdef int side
    cdef Py_ssize_t first, row, place

    def __init__(self, Py_ssize_t key_width, shows_unmatched, int64_t low, int64_t high):
        Matcher.__init__(self, key_width, shows_unmatched)
        self.lows[LEFT], self.highs[LEFT], self.lows[RIGHT], self.highs[RIGHT] = low, high, -high, -low
        self.probes_other = True

    cdef bint may_match_later(self, int side, int64_t time) noexcept nogil:
        return shifted(time, self.highs[side]) >= self.watermarks[1 - side]

    cdef int index_rows(self, int side, Py_ssize_t first) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef const HeldRow* rows = (<Held>held).rows
        cdef Py_ssize_t i
        cdef int64_t time
        (<Held>held).add_to_lists(first)
        for i in range(first, (<Held>held).count):
            time = shifted(rows[i].time, self.highs[side]) if rows[i].key else UNSET
            set_timer(&self.usage, &self.timers[side], i, time)
        self.side, self.first, self.row, self.place = side, first, first, -1

    cdef int fire_timers(self) except -1 nogil:
        cdef uint32_t[BLOCK_ROWS + 1] rows
        cdef Py_ssize_t i, count
        cdef int side
        for side in range(2):
            while count := self.due_before(&self.timers[side], self.watermarks[1 - side], rows):
                for i in range(count):
                    self.finish_row(<Held>(<void*>self.right if side else <void*>self.left), side, rows[i])

    def search(self, Py_ssize_t most, bint are_matches):
        """Return up to `most` more pairs for the last `add`. Unless `are_matches`, the caller must `confirm`."""
        cdef Held own = self.right if self.side else self.left, other = self.left if self.side else self.right
        cdef int32_t[:, ::1] pairs = np.empty((2, most), np.int32)
        cdef int32_t* mine = &pairs[self.side, 0]
        cdef int32_t* theirs = &pairs[1 - self.side, 0]
        cdef const uint32_t* other_keys = &self.other_keys[0] - self.first
        cdef Py_ssize_t i, count = 0, row = self.row, place = self.place, last = own.count - 1
        cdef int64_t time, latest, low = self.lows[self.side], high = self.highs[self.side]
        cdef KeyList listing
        with nogil:
            while row <= last and count < most:
                prefetch(&other.keys.words[other_keys[min(row + 2 * LOOKAHEAD, last)]])
                listing = other.listing(other_keys[min(row + LOOKAHEAD, last)])
                prefetch(listing.entries + listing.count - (listing.count > 0))
                listing, time = other.listing(other_keys[row]), own.rows[row].time
                place, latest = first_from(listing, shifted(time, low)) if place < 0 else place, shifted(time, high)
                while place < listing.count and listing.entries[place].time <= latest and count < most:
                    mine[count], theirs[count] = row, listing.entries[place].item
                    count, place = count + 1, place + 1
                if count < most:
                    row, place = row + 1, -1
            if are_matches:
                for i in range(count):
                    own.rows[mine[i]].matched = other.rows[theirs[i]].matched = True
        self.row, self.place = row, place
        return np.ascontiguousarray(np.asarray(pairs)[:, :count])

    def candidates(self):
        """Return all the pairs that `search` would, as ranges: `rows`, `starts`, `stops` and `others`.

        `rows` lists the rows of the last `add` that have a pair. Each pairs with the other side's rows in its range of
        `others`. Both `starts` and `stops` ascend.
        """
        cdef Held own = self.right if self.side else self.left, other = self.left if self.side else self.right
        found = np.empty((2, own.count - self.first), np.int64)
        cdef int64_t[:, ::1] edges = found
        cdef Py_ssize_t i
        cdef int64_t time, place
        cdef KeyList listing
        with nogil:
            for i in range(edges.shape[1]):
                listing, time = other.listing(self.other_keys[i]), own.rows[self.first + i].time
                place = listing.entries - other.entries
                edges[0, i] = place + first_from(listing, shifted(time, self.lows[self.side]))
                edges[1, i] = place + first_from(listing, shifted(time, self.highs[self.side]) + 1)
        rows = np.flatnonzero(found[0] < found[1])
        rows = rows[np.lexsort((found[1, rows], found[0, rows]))]
        ranges = np.ascontiguousarray(found[:, rows])
        edges = ranges
        # The ranges are in `other.entries` so far. Each entry that some range covers is listed once.
        cdef Spool others = Spool()
        cdef int64_t covered = 0, listed = 0
        with nogil:
            for i in range(edges.shape[1]):
                for place in range(max(covered, edges[0, i]), edges[1, i]):
                    (<int32_t*>others.claim(4))[0] = other.entries[place].item
                    listed += 1
                covered = edges[1, i]
                edges[0, i], edges[1, i] = listed - (covered - edges[0, i]), listed
        return (rows + self.first).astype(np.int32), ranges[0], ranges[1], np.frombuffer(others.take(), np.int32)

    def confirm(self, const int32_t[:, ::1] pairs not None):
        """Mark these pairs as matches. `take` then returns (row, -1) for the first match of each left row."""
        cdef Py_ssize_t i
        with nogil:
            for i in range(pairs.shape[1]):
                self.note_match(self.left, LEFT, pairs[0, i])
                self.note_match(self.right, RIGHT, pairs[1, i])

    cdef inline int note_match(self, Held held, int side, uint32_t row) except -1 nogil:
        if side == LEFT and not held.rows[row].matched:
            self.emit(row, -1)
        held.rows[row].matched = True

    def confirm_all(self):
        """Confirm every pair that `search` would return, without revisiting a hot key's rows for each new row."""
        cdef Held own = self.right if self.side else self.left, other = self.left if self.side else self.right
        cdef Covered[COVERED_KEYS] covered
        cdef Covered* known
        cdef Py_ssize_t row, place, start, stop
        cdef uint32_t key
        cdef KeyList listing
        memset(covered, 0, sizeof(covered))
        with nogil:
            for row in range(self.first, own.count):
                key = self.other_keys[row - self.first]
                listing, known = other.listing(key), &covered[key % COVERED_KEYS]
                start = first_from(listing, shifted(own.rows[row].time, self.lows[self.side]))
                stop = first_from(listing, shifted(own.rows[row].time, self.highs[self.side]) + 1)
                if start == stop:
                    continue
                self.note_match(own, self.side, row)
                if known.key != key or stop < known.start or start > known.stop:
                    known[0] = Covered(key, start, start)
                for place in range(start, known.start):
                    self.note_match(other, 1 - self.side, listing.entries[place].item)
                for place in range(known.stop, stop):
                    self.note_match(other, 1 - self.side, listing.entries[place].item)
                known.start, known.stop = min(start, known.start), max(stop, known.stop)


cdef class AsofMatcher(Matcher):
    """The base class of as-of joins, in which a left row has at most one match, no further away than `within`."""
    cdef int64_t within

    def __init__(self, Py_ssize_t key_width, shows_unmatched, int64_t within):
        Matcher.__init__(self, key_width, shows_unmatched)
        self.within = within

    cdef inline uint32_t key_in(self, Held other, Held own, uint32_t row) noexcept nogil:
        """Return the other side's id for this row's key, or 0 if it has none."""
        cdef const Cell* key = &own.keys.keys[own.rows[row].key]
        return other.keys.find(key, slot_hash(key, own.keys.salt)) if own.rows[row].key else 0

    cdef inline int pair(self, uint32_t left, uint32_t right) except -1 nogil:
        self.left.rows[left].matched = self.right.rows[right].matched = True
        self.emit(left, right)
        return self.finish_row(self.left, LEFT, left)


cdef struct KeyState:
    uint32_t current    # the number of the key's current row + 1, or 0
    uint32_t place          # where the last search of the key's list ended


@cython.final
cdef class BackwardMatcher(AsofMatcher):
    """Matches a left row with the latest right row at or before it, once the right watermark has passed it.

    Among a key's right rows that both watermarks have passed, only the latest can still match. It is the current row.
    """
    cdef KeyState* by_key           # by the right side's key
    cdef Py_ssize_t key_capacity

    def __dealloc__(self):
        release(&self.usage, self.by_key, 0)

    cdef int index_rows(self, int side, Py_ssize_t first) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef const HeldRow* rows = (<Held>held).rows
        cdef Py_ssize_t i, keys = self.right.keys.table.count + 1
        for i in range(first, (<Held>held).count):
            set_timer(&self.usage, &self.timers[side], i, rows[i].time if rows[i].key else UNSET)
        if side == LEFT:
            return 0
        if first == 0:
            release(&self.usage, self.by_key, sizeof(KeyState) * self.key_capacity)
            self.by_key, self.key_capacity = NULL, 0
        if keys > self.key_capacity:
            self.by_key = <KeyState*>resize(&self.usage, self.by_key, self.key_capacity, 2 * keys, sizeof(KeyState))
            self.key_capacity = 2 * keys
        return self.right.add_to_lists(first)

    cdef int fire_timers(self) except -1 nogil:
        cdef uint32_t[BLOCK_ROWS + 1] rows
        cdef uint32_t[BLOCK_ROWS] keys
        cdef KeyList listing
        cdef Py_ssize_t i, count, place
        cdef int64_t time
        while count := self.due_before(&self.timers[LEFT], self.watermarks[RIGHT], rows):
            for i in range(count):
                keys[i] = self.key_in(self.right, self.left, rows[i])
                if keys[i]:
                    prefetch(self.right.listing(keys[i]).entries + self.by_key[keys[i]].place + 1)
            for i in range(count):
                listing, time, place = self.right.listing(keys[i]), self.left.rows[rows[i]].time, 0
                if keys[i]:
                    place = self.by_key[keys[i]].place = first_near(listing, time + 1, self.by_key[keys[i]].place)
                if place and listing.entries[place - 1].time >= self.earliest_for(time):
                    self.pair(rows[i], listing.entries[place - 1].item)
                else:
                    self.finish_row(self.left, LEFT, rows[i])
        while count := self.due_before(&self.timers[RIGHT], min(self.watermarks[LEFT], self.watermarks[RIGHT]), rows):
            for i in range(count):
                if not self.right.rows[rows[i]].done:
                    self.update_current(rows[i])

    cdef inline int64_t earliest_for(self, int64_t time) noexcept nogil:
        return UNSET if self.within == END else earlier(time, self.within)

    cdef int update_current(self, uint32_t row) except -1 nogil:
        """Handle a right row's timer: make it the key's current row, or finish it if superseded or past `within`."""
        cdef const HeldRow* rows = self.right.rows
        cdef uint32_t* current = &self.by_key[rows[row].key].current
        cdef uint32_t previous = current[0] - 1
        if rows[row].key == 0 or previous == row:
            return self.finish_row(self.right, RIGHT, row)
        if current[0]:
            if rows[previous].time > rows[row].time or rows[previous].time == rows[row].time and previous > row:
                return self.finish_row(self.right, RIGHT, row)
            if not rows[previous].done:
                self.finish_row(self.right, RIGHT, previous)
        current[0] = row + 1
        cdef int64_t time = END - 1 if self.within == END else shifted(rows[row].time, self.within)
        return set_timer(&self.usage, &self.timers[RIGHT], row, time)


@cython.final
cdef class ForwardMatcher(AsofMatcher):
    """Matches a left row with the earliest right row at or after it, once the right watermark reaches that row."""
    cdef RowTimers reached      # fires when the right watermark reaches a right row

    def __dealloc__(self):
        free_timers(&self.usage, &self.reached)

    cdef int index_rows(self, int side, Py_ssize_t first) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef const HeldRow* rows = (<Held>held).rows
        cdef Py_ssize_t i
        if side == RIGHT and first == 0:
            free_timers(&self.usage, &self.reached)
        for i in range(first, (<Held>held).count):
            set_timer(&self.usage, &self.timers[side], i, rows[i].time - (side == LEFT) if rows[i].key else UNSET)
            if side == RIGHT and rows[i].key:
                set_timer(&self.usage, &self.reached, i, rows[i].time - 1)
        return (<Held>held).add_to_lists(first)

    cdef int fire_timers(self) except -1 nogil:
        cdef uint32_t[BLOCK_ROWS + 1] rows
        cdef Py_ssize_t i, count, place
        cdef KeyList listing
        while count := self.due_before(&self.reached, self.watermarks[RIGHT], rows):
            for i in range(count):
                # Left rows before a finished one are finished too, or are new and are handled by the next loop.
                listing = self.left.listing(self.key_in(self.left, self.right, rows[i]))
                place = first_from(listing, self.right.rows[rows[i]].time + 1) - 1
                while place >= 0 and not self.left.rows[listing.entries[place].item].done:
                    self.try_to_match(listing.entries[place].item)
                    place -= 1
        while count := self.due_before(&self.timers[LEFT], self.watermarks[RIGHT], rows):
            for i in range(count):
                if not self.left.rows[rows[i]].done:
                    self.try_to_match(rows[i])
        while count := self.due_before(&self.timers[RIGHT], min(self.watermarks[LEFT], self.watermarks[RIGHT]), rows):
            for i in range(count):
                self.finish_row(self.right, RIGHT, rows[i])

    cdef int try_to_match(self, uint32_t row) except -1 nogil:
        """Match a left row, finish it if it can no longer match, or else set its timer for the end of `within`."""
        cdef int64_t time = self.left.rows[row].time, watermark = self.watermarks[RIGHT]
        cdef int64_t latest = END - 1 if self.within == END else shifted(time, self.within)
        cdef KeyList listing = self.right.listing(self.key_in(self.right, self.left, row))
        cdef Py_ssize_t place = first_from(listing, time)
        if place < listing.count and listing.entries[place].time <= min(latest, watermark):
            return self.pair(row, listing.entries[place].item)
        if latest < watermark or self.left.rows[row].key == 0:
            return self.finish_row(self.left, LEFT, row)
        return set_timer(&self.usage, &self.timers[LEFT], row, latest)
