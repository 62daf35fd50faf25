"""Which rows of two sides match, and when a row is done with. A pair is a number of each side's row, or -1.

No row that comes is before its side's watermark, so the order in which the sides come changes only when a pair is
found. The left side is 0, and the right 1.
"""
import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, later, prefetch
from engine._kernels.base.columns cimport Column, Selection
from engine._kernels.base.memory cimport Spool, Usage, release, resize
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.joins.held cimport Held, HeldRow, Listing, first_from, first_near
from engine._kernels.joins.timers cimport BLOCK_ROWS, RowTimers, free_timers, set_timer, take_due
from engine._kernels.keys.cells cimport Cell, KeyEncoder, slot_hash
from engine._kernels.keys.table cimport likely_id, prefetch_slot


cdef enum:
    LEFT = 0
    RIGHT = 1
    AHEAD = 16
    COVERED_KEYS = 256


cdef inline int64_t shifted(int64_t time, int64_t span) noexcept nogil:
    """It saturates below END, which is no time."""
    return min(later(time, span), END - 1) if span >= 0 else earlier(time, -span)


def find_late(const int64_t[::1] times not None, const int64_t[:, ::1] steps not None, int64_t watermark):
    """The positions of the rows that are before the watermark, which begins at this one, and those that they met."""
    cdef Spool positions = Spool(), watermarks = Spool()
    cdef const TimeStep* step = <const TimeStep*>&steps[0, 0] if steps.shape[0] else NULL
    cdef const TimeStep* no_step = step + steps.shape[0]
    cdef Py_ssize_t i
    cdef int64_t highest = watermark if step == no_step else max(watermark, (no_step - 1).watermark)
    with nogil:
        for i in range(times.shape[0] if highest != UNSET else 0):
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
    """For each range, `count` of its places, after the first `tried` in an order that visits each place once.

    The order steps through a range by the golden ratio, so any few places in a row are spread evenly over it. Matches
    that lie together, as they do where a value rises with time, are then found early.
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
    """`shows_unmatched` says, for each side, whether a row that is done with and has had no match is a pair."""
    cdef readonly Held left, right
    cdef KeyEncoder encoder
    cdef Usage usage
    cdef RowTimers timers[2]
    cdef bint shows_unmatched[2]
    cdef int64_t unmatched[2]
    cdef int64_t watermarks[2]
    cdef Spool lefts, rights
    # For the rows of the last `add`: their keys' ids on the other side, if it `finds_rivals`.
    cdef uint32_t[::1] rivals
    cdef bint finds_rivals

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

    # What each kind defines.
    cdef bint may_be_sought(self, int side, int64_t time) noexcept nogil:
        """Whether a later row may have to find this one by its key."""
        return True

    cdef int take_in(self, int side, Py_ssize_t first) except -1 nogil:
        """Lists the rows from this one on, and sets their timers. They are new, or all have been swept."""
        return 0

    cdef int settle(self) except -1 nogil:
        """Does what the watermarks call for."""
        return 0

    cdef inline int emit(self, int32_t left, int32_t right) except -1 nogil:
        (<int32_t*>self.lefts.claim(4))[0], (<int32_t*>self.rights.claim(4))[0] = left, right
        return 0

    cdef inline int let_go(self, Held held, int side, uint32_t row) except -1 nogil:
        held.rows[row].done = True
        held.done += 1
        if not held.rows[row].matched:
            self.unmatched[side] += 1
            if self.shows_unmatched[side]:
                self.emit(<int32_t>row if side == LEFT else -1, <int32_t>row if side == RIGHT else -1)
        return 0

    cdef inline Py_ssize_t due_before(self, RowTimers* timers, int64_t watermark, uint32_t* rows) except -1 nogil:
        """A timer of UNSET is due at once."""
        return take_due(&self.usage, timers, earlier(watermark, 1), rows)

    def add(
        self, int side, tuple keys, const int32_t[::1] positions not None, const int64_t[::1] times not None,
        uint32_t chunk, const int64_t[::1] matched=None
    ):
        """Rows at rising positions of a chunk, each with a time. `matched` is given for rows of a saved state."""
        cdef Held own = self.right if side else self.left, other = self.left if side else self.right
        cdef Py_ssize_t i, done = 0, first = own.count, total = positions.shape[0]
        cdef Selection rows = Selection(0, NULL, 0)
        cdef bint is_saved = matched is not None
        self.rivals = np.zeros(total + 1 if self.finds_rivals else 1, np.uint32)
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
            self.take_in(side, first)
        self.encoder.bind(None)

    cdef int find_keys(
        self, int side, Held own, Held other, Selection rows, HeldRow* fresh, Py_ssize_t at
    ) except -1 nogil:
        cdef Cell[CHUNK] cells
        cdef uint32_t[CHUNK + 2 * AHEAD] hashes
        cdef int32_t[CHUNK] scratch
        cdef uint8_t[CHUNK] valid
        cdef uint8_t[CHUNK] whole
        cdef Py_ssize_t i, position
        self.encoder.encode(rows, cells)
        memset(whole, 1, rows.count)
        for position in range(self.encoder.width):
            if (<Column>self.encoder.borrowed[position]).nullable:
                (<Column>self.encoder.borrowed[position]).locate(rows, scratch, valid)
                for i in range(rows.count):
                    whole[i] &= valid[i] != 0
        for i in range(rows.count + 2 * AHEAD):
            hashes[i] = slot_hash(&cells[i], own.keys.salt) if i < rows.count else 0
        for i in range(rows.count if self.finds_rivals else 0):
            prefetch_slot(&other.keys.table, hashes[i + 2 * AHEAD])
            prefetch(&other.keys.keys[likely_id(&other.keys.table, hashes[i + AHEAD])])
            self.rivals[at + i] = other.keys.find(&cells[i], hashes[i]) if whole[i] else 0
        for i in range(rows.count):
            if whole[i] and self.may_be_sought(side, fresh[i].time):
                prefetch_slot(&own.keys.table, hashes[i + AHEAD])
                fresh[i].key = own.keys.enter(&cells[i], hashes[i])
        return 0

    def advance(self, int64_t left, int64_t right):
        """To these watermarks. Then `take` the pairs."""
        self.watermarks[LEFT], self.watermarks[RIGHT] = left, right
        with nogil:
            self.settle()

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
        """How many rows of each side have been done with and had no match, since the last call."""
        counts = self.unmatched[LEFT], self.unmatched[RIGHT]
        self.unmatched[LEFT] = self.unmatched[RIGHT] = 0
        return counts

    def sweep(self, int side):
        """The rows that are not done with get new numbers, in the same order."""
        cdef Held held = self.right if side else self.left
        with nogil:
            free_timers(&self.usage, &self.timers[side])
            held.sweep()
            self.take_in(side, 0)


cdef struct Covered:
    uint32_t key
    Py_ssize_t start, stop


@cython.final
cdef class IntervalMatcher(Matcher):
    """A right row at r matches a left row at t if t + low <= r <= t + high."""
    # The times of the other side that a row at t matches are from t + lows[side] to t + highs[side].
    cdef int64_t lows[2]
    cdef int64_t highs[2]
    # Where the search for the pairs of the last `add` stands.
    cdef int side
    cdef Py_ssize_t first, row, place

    def __init__(self, Py_ssize_t key_width, shows_unmatched, int64_t low, int64_t high):
        Matcher.__init__(self, key_width, shows_unmatched)
        self.lows[LEFT], self.highs[LEFT], self.lows[RIGHT], self.highs[RIGHT] = low, high, -high, -low
        self.finds_rivals = True

    cdef bint may_be_sought(self, int side, int64_t time) noexcept nogil:
        return shifted(time, self.highs[side]) >= self.watermarks[1 - side]

    cdef int take_in(self, int side, Py_ssize_t first) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef const HeldRow* rows = (<Held>held).rows
        cdef Py_ssize_t i
        cdef int64_t time
        (<Held>held).enlist(first)
        for i in range(first, (<Held>held).count):
            time = shifted(rows[i].time, self.highs[side]) if rows[i].key else UNSET
            set_timer(&self.usage, &self.timers[side], i, time)
        self.side, self.first, self.row, self.place = side, first, first, -1
        return 0

    cdef int settle(self) except -1 nogil:
        cdef uint32_t[BLOCK_ROWS + 1] rows
        cdef Py_ssize_t i, count
        cdef int side
        for side in range(2):
            while count := self.due_before(&self.timers[side], self.watermarks[1 - side], rows):
                for i in range(count):
                    self.let_go(<Held>(<void*>self.right if side else <void*>self.left), side, rows[i])
        return 0

    def search(self, Py_ssize_t most, bint are_matches):
        """At most so many more pairs for the rows of the last `add`. Unless they `are_matches`, `confirm` some."""
        cdef Held own = self.right if self.side else self.left, other = self.left if self.side else self.right
        cdef int32_t[:, ::1] pairs = np.empty((2, most), np.int32)
        cdef int32_t* mine = &pairs[self.side, 0]
        cdef int32_t* theirs = &pairs[1 - self.side, 0]
        cdef const uint32_t* rivals = &self.rivals[0] - self.first
        cdef Py_ssize_t i, count = 0, row = self.row, place = self.place, last = own.count - 1
        cdef int64_t time, latest, low = self.lows[self.side], high = self.highs[self.side]
        cdef Listing listing
        with nogil:
            while row <= last and count < most:
                prefetch(&other.keys.words[rivals[min(row + 2 * AHEAD, last)]])
                listing = other.listing(rivals[min(row + AHEAD, last)])
                prefetch(listing.entries + listing.count - (listing.count > 0))
                listing, time = other.listing(rivals[row]), own.rows[row].time
                place, latest = first_from(listing, shifted(time, low)) if place < 0 else place, shifted(time, high)
                while place < listing.count and listing.entries[place].time <= latest and count < most:
                    mine[count], theirs[count] = row, listing.entries[place].item
                    count, place = count + 1, place + 1
                if count < most:
                    row, place = row + 1, -1
            for i in range(count if are_matches else 0):
                own.rows[mine[i]].matched = other.rows[theirs[i]].matched = True
        self.row, self.place = row, place
        return np.ascontiguousarray(np.asarray(pairs)[:, :count])

    def candidates(self):
        """All that `search` gives, as ranges: `rows`, `starts`, `stops` and `others`.

        `rows` are those of the last `add` that have a pair. Each pairs with the rows of the other side in its range of
        `others`. Both `starts` and `stops` rise.
        """
        cdef Held own = self.right if self.side else self.left, other = self.left if self.side else self.right
        found = np.empty((2, own.count - self.first), np.int64)
        cdef int64_t[:, ::1] edges = found
        cdef Py_ssize_t i
        cdef int64_t time, place
        cdef Listing listing
        with nogil:
            for i in range(edges.shape[1]):
                listing, time = other.listing(self.rivals[i]), own.rows[self.first + i].time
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
        """These are matches. `take` then gives each left row that has had its first, with no right row."""
        cdef Py_ssize_t i
        with nogil:
            for i in range(pairs.shape[1]):
                self.note_match(self.left, LEFT, pairs[0, i])
                self.note_match(self.right, RIGHT, pairs[1, i])

    cdef inline int note_match(self, Held held, int side, uint32_t row) except -1 nogil:
        if side == LEFT and not held.rows[row].matched:
            self.emit(row, -1)
        held.rows[row].matched = True
        return 0

    def confirm_all(self):
        """`confirm` for all that `search` would give, without going over a hot key's rows again for each new one."""
        cdef Held own = self.right if self.side else self.left, other = self.left if self.side else self.right
        cdef Covered[COVERED_KEYS] covered
        cdef Covered* known
        cdef Py_ssize_t row, place, start, stop
        cdef uint32_t key
        cdef Listing listing
        memset(covered, 0, sizeof(covered))
        with nogil:
            for row in range(self.first, own.count):
                key = self.rivals[row - self.first]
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
    """Each left row has one match at most, no further away than `within`."""
    cdef int64_t within

    def __init__(self, Py_ssize_t key_width, shows_unmatched, int64_t within):
        Matcher.__init__(self, key_width, shows_unmatched)
        self.within = within

    cdef inline uint32_t key_in(self, Held other, Held own, uint32_t row) noexcept nogil:
        """The other side's id of this row's key."""
        cdef const Cell* key = &own.keys.keys[own.rows[row].key]
        return other.keys.find(key, slot_hash(key, own.keys.salt)) if own.rows[row].key else 0

    cdef inline int pair(self, uint32_t left, uint32_t right) except -1 nogil:
        self.left.rows[left].matched = self.right.rows[right].matched = True
        self.emit(left, right)
        return self.let_go(self.left, LEFT, left)


cdef struct KeyNotes:
    uint32_t standing       # its row + 1
    uint32_t place          # in its list, where the last search ended


@cython.final
cdef class BackwardMatcher(AsofMatcher):
    """A left row is settled once the right watermark has passed it.

    Of a key's right rows that both watermarks have passed, only the latest can still be a match: it *stands*.
    """
    cdef KeyNotes* notes            # by the right side's key
    cdef Py_ssize_t noted_keys

    def __dealloc__(self):
        release(&self.usage, self.notes, 0)

    cdef int take_in(self, int side, Py_ssize_t first) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef const HeldRow* rows = (<Held>held).rows
        cdef Py_ssize_t i, keys = self.right.keys.table.count + 1
        for i in range(first, (<Held>held).count):
            set_timer(&self.usage, &self.timers[side], i, rows[i].time if rows[i].key else UNSET)
        if side == LEFT:
            return 0
        if first == 0:
            release(&self.usage, self.notes, sizeof(KeyNotes) * self.noted_keys)
            self.notes, self.noted_keys = NULL, 0
        if keys > self.noted_keys:
            self.notes = <KeyNotes*>resize(&self.usage, self.notes, self.noted_keys, 2 * keys, sizeof(KeyNotes))
            self.noted_keys = 2 * keys
        return self.right.enlist(first)

    cdef int settle(self) except -1 nogil:
        cdef uint32_t[BLOCK_ROWS + 1] rows
        cdef uint32_t[BLOCK_ROWS] keys
        cdef Listing listing
        cdef Py_ssize_t i, count, place
        cdef int64_t time
        while count := self.due_before(&self.timers[LEFT], self.watermarks[RIGHT], rows):
            for i in range(count):
                keys[i] = self.key_in(self.right, self.left, rows[i])
                if keys[i]:
                    prefetch(self.right.listing(keys[i]).entries + self.notes[keys[i]].place + 1)
            for i in range(count):
                listing, time, place = self.right.listing(keys[i]), self.left.rows[rows[i]].time, 0
                if keys[i]:
                    place = self.notes[keys[i]].place = first_near(listing, time + 1, self.notes[keys[i]].place)
                if place and listing.entries[place - 1].time >= self.earliest_for(time):
                    self.pair(rows[i], listing.entries[place - 1].item)
                else:
                    self.let_go(self.left, LEFT, rows[i])
        while count := self.due_before(&self.timers[RIGHT], min(self.watermarks[LEFT], self.watermarks[RIGHT]), rows):
            for i in range(count):
                if not self.right.rows[rows[i]].done:
                    self.pass_by(rows[i])
        return 0

    cdef inline int64_t earliest_for(self, int64_t time) noexcept nogil:
        return UNSET if self.within == END else earlier(time, self.within)

    cdef int pass_by(self, uint32_t row) except -1 nogil:
        """A row that stands already has come to the end of `within`. One that has got there stands on, done with."""
        cdef const HeldRow* rows = self.right.rows
        cdef uint32_t* standing = &self.notes[rows[row].key].standing
        cdef uint32_t rival = standing[0] - 1
        if rows[row].key == 0 or rival == row:
            return self.let_go(self.right, RIGHT, row)
        if standing[0]:
            if rows[rival].time > rows[row].time or rows[rival].time == rows[row].time and rival > row:
                return self.let_go(self.right, RIGHT, row)
            if not rows[rival].done:
                self.let_go(self.right, RIGHT, rival)
        standing[0] = row + 1
        cdef int64_t time = END - 1 if self.within == END else shifted(rows[row].time, self.within)
        return set_timer(&self.usage, &self.timers[RIGHT], row, time)


@cython.final
cdef class ForwardMatcher(AsofMatcher):
    """A left row is settled once the right watermark has reached its match, or has passed `within`."""
    cdef RowTimers reached      # of right rows, for when the watermark reaches them

    def __dealloc__(self):
        free_timers(&self.usage, &self.reached)

    cdef int take_in(self, int side, Py_ssize_t first) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef const HeldRow* rows = (<Held>held).rows
        cdef Py_ssize_t i
        if side == RIGHT and first == 0:
            free_timers(&self.usage, &self.reached)
        for i in range(first, (<Held>held).count):
            set_timer(&self.usage, &self.timers[side], i, rows[i].time - (side == LEFT) if rows[i].key else UNSET)
            if side == RIGHT and rows[i].key:
                set_timer(&self.usage, &self.reached, i, rows[i].time - 1)
        return (<Held>held).enlist(first)

    cdef int settle(self) except -1 nogil:
        cdef uint32_t[BLOCK_ROWS + 1] rows
        cdef Py_ssize_t i, count, place
        cdef Listing listing
        while count := self.due_before(&self.reached, self.watermarks[RIGHT], rows):
            for i in range(count):
                # The rows before a settled one are settled too, or are new and have their own turn below.
                listing = self.left.listing(self.key_in(self.left, self.right, rows[i]))
                place = first_from(listing, self.right.rows[rows[i]].time + 1) - 1
                while place >= 0 and not self.left.rows[listing.entries[place].item].done:
                    self.try_to_settle(listing.entries[place].item)
                    place -= 1
        while count := self.due_before(&self.timers[LEFT], self.watermarks[RIGHT], rows):
            for i in range(count):
                if not self.left.rows[rows[i]].done:
                    self.try_to_settle(rows[i])
        while count := self.due_before(&self.timers[RIGHT], min(self.watermarks[LEFT], self.watermarks[RIGHT]), rows):
            for i in range(count):
                self.let_go(self.right, RIGHT, rows[i])
        return 0

    cdef int try_to_settle(self, uint32_t row) except -1 nogil:
        cdef int64_t time = self.left.rows[row].time, watermark = self.watermarks[RIGHT]
        cdef int64_t latest = END - 1 if self.within == END else shifted(time, self.within)
        cdef Listing listing = self.right.listing(self.key_in(self.right, self.left, row))
        cdef Py_ssize_t place = first_from(listing, time)
        if place < listing.count and listing.entries[place].time <= min(latest, watermark):
            return self.pair(row, listing.entries[place].item)
        if latest < watermark or self.left.rows[row].key == 0:
            return self.let_go(self.left, LEFT, row)
        return set_timer(&self.usage, &self.timers[LEFT], row, latest)
