"""Matches the rows of interval joins, and of window joins, whose rows are held at the last tick of each window."""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport END, LOOKAHEAD, UNSET, earlier, ensure, later, prefetch
from engine._kernels.base.memory cimport Spool
from engine._kernels.joins.held cimport Held, Ring, RowSet, bit_of, count_bits, matched_word, pop_row
from engine._kernels.joins.index cimport KeyIndex, Link
from engine._kernels.joins.lists cimport KeyList, first_from
from engine._kernels.joins.matchers cimport LEFT, RIGHT, Matcher, NewRows, shifted

from engine._kernels.base.pooled import pooled


cdef enum:
    COVERED_KEYS = 256
    MOST_SAVED_STEPS = 1 << 19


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


cdef void set_matched(Held held, const int32_t* rows, Py_ssize_t count) noexcept nogil:
    cdef Ring ring = held.ring      # The stores cannot change a copy, so it stays in registers.
    cdef Py_ssize_t i
    for i in range(count):
        ensure(held.tail <= rows[i] < held.head)
        matched_word(&ring, rows[i])[0] |= bit_of(rows[i])


cdef struct Covered:
    uint32_t key
    Py_ssize_t start, stop


@cython.final
cdef class IntervalMatcher(Matcher):
    """A right row at r matches a left row at t if t + low <= r <= t + high.

    `add` searches the other side's chains at once, and `take_found` returns those pairs. If the other side has lists,
    or changes to them midway, the pairs of the remaining rows may be too many to list. The caller then gets them from
    `search`, `candidates` or `confirm_all`.
    """
    cdef KeyIndex left_index, right_index
    # The times of the other side that a row at t matches are from t + lows[side] to t + highs[side].
    cdef int64_t lows[2]
    cdef int64_t highs[2]
    # The next search of a side's chains may take these further steps, since lists would have cost time for its rows.
    cdef Py_ssize_t saved_steps[2]

    # The other fields describe the last `add`.
    cdef int side
    cdef bint is_saved
    cdef Py_ssize_t steps
    cdef Spool found_new, found_other
    # The rows from `first` on have their pairs in lists, and `list_keys` has each one's key there.
    cdef Py_ssize_t first
    cdef Spool list_keys
    cdef Py_ssize_t row, place      # how far `search` has got

    def __init__(self, Py_ssize_t key_width, shows_unmatched, steps, int64_t low, int64_t high):
        Matcher.__init__(self, key_width, shows_unmatched, steps, sizeof(Link))
        self.left_index, self.right_index = KeyIndex(self.left), KeyIndex(self.right)
        self.lows[LEFT], self.highs[LEFT], self.lows[RIGHT], self.highs[RIGHT] = low, high, -high, -low
        self.found_new, self.found_other, self.list_keys = Spool(), Spool(), Spool()

    @property
    def state_bytes(self):
        return self.left_index.state_bytes + self.right_index.state_bytes

    cdef inline void* index_of(self, int side) noexcept nogil:
        return <void*>self.right_index if side else <void*>self.left_index

    cdef int64_t spent_before(self, int side) noexcept nogil:
        cdef int64_t watermark = self.watermarks[1 - side], span = self.highs[side]
        if watermark == UNSET or watermark == END:
            return watermark
        return earlier(watermark, span) if span >= 0 else later(watermark, -span)

    cdef int begin_rows(self, int side, Py_ssize_t count, bint has_grown, bint is_saved) except -1 nogil:
        cdef void* own = self.index_of(side)
        if has_grown and (<KeyIndex>own).heads != NULL:
            (<KeyIndex>own).rebuild((<KeyIndex>own).held.head, False)
        self.side, self.is_saved, self.list_keys.size = side, is_saved, 0
        self.first = (<KeyIndex>own).held.head
        self.steps = self.free_steps + self.steps_per_row * count + self.saved_steps[1 - side]
        self.saved_steps[1 - side] = 0

    cdef int take_rows(self, int side, NewRows* rows) except -1 nogil:
        if not self.is_saved:
            self.look_up(<KeyIndex>self.index_of(1 - side), rows)
        cdef Py_ssize_t saved = (<KeyIndex>self.index_of(side)).add(rows) * self.steps_per_row // 4
        self.saved_steps[side] = min(self.saved_steps[side] + saved, MOST_SAVED_STEPS)

    cdef int look_up(self, KeyIndex other, const NewRows* rows) except -1 nogil:
        cdef int64_t low = self.lows[self.side], high = self.highs[self.side]
        cdef bint may_match = other.held.live and shifted(rows.lowest, low) <= other.highest
        if may_match and other.heads != NULL:
            self.steps = other.search_chains(rows, low, high, self.steps, self.found_new, self.found_other)
            if self.steps < 0:
                other.rebuild(other.held.head, True)
        if other.is_listed and (may_match or self.list_keys.size):
            other.find_lists(rows, <uint32_t*>self.list_keys.claim(4 * rows.count))
        else:
            self.first = rows.first + rows.count

    cdef int end_rows(self, int side) except -1 nogil:
        self.row, self.place = self.first, -1
        return (<KeyIndex>self.index_of(side)).lists.put_in_order()

    cdef int fire_timers(self) except -1 nogil:
        self.expire(self.left_index, LEFT)
        return self.expire(self.right_index, RIGHT)

    cdef int expire(self, KeyIndex index, int side) except -1 nogil:
        cdef Py_ssize_t i
        cdef int32_t row
        cdef RowSet rows
        index.free_text_before(index.held.tail)
        index.held.take_due(self.spent_before(side))
        for i in range(index.held.due_sets):
            rows = index.held.ring.due[i]
            index.held.finish_all(rows)
            rows.bits &= ~matched_word(&index.held.ring, rows.first)[0]
            self.unmatched[side] += count_bits(rows.bits)
            while self.shows_unmatched[side] and rows.bits:
                row = pop_row(&rows)
                self.emit(row if side == LEFT else -1, row if side == RIGHT else -1)

    cdef int renumber(self, int side, const int32_t* rows, Py_ssize_t count) except -1 nogil:
        return (<KeyIndex>self.index_of(side)).renumber()

    cdef Py_ssize_t entry_count(self, int side) noexcept nogil:
        return (<KeyIndex>self.index_of(side)).lists.count

    cdef tuple in_side_order(self, new_rows, other_rows):
        return (other_rows, new_rows) if self.side else (new_rows, other_rows)

    def take_found(self):
        """Return the pairs that the last `add` found in chains. The caller must `confirm` those that match."""
        new_rows, other_rows = self.found_new.take(), self.found_other.take()
        return self.in_side_order(np.frombuffer(new_rows, np.int32), np.frombuffer(other_rows, np.int32))

    @property
    def listed_rows(self):
        """The number of rows of the last `add` whose pairs are in lists."""
        return self.list_keys.size // 4

    def search(self, Py_ssize_t most):
        """Return up to `most` more pairs of the listed rows. The caller must `confirm` those that match."""
        cdef Held own = self.right if self.side else self.left
        cdef KeyIndex other = <KeyIndex>self.index_of(1 - self.side)
        pairs = np.empty((2, most), np.int32)
        cdef int32_t[::1] mine = pairs[0], theirs = pairs[1]
        cdef const uint32_t* keys = <uint32_t*>self.list_keys.data
        cdef Py_ssize_t count = 0, i = self.row - self.first, place = self.place, last = self.list_keys.size // 4 - 1
        cdef int64_t time, latest, low = self.lows[self.side], high = self.highs[self.side]
        cdef KeyList listing
        with nogil:
            while i <= last and count < most:
                prefetch(&other.lists.words[keys[min(i + 2 * LOOKAHEAD, last)]])
                listing = other.lists.listing(keys[min(i + LOOKAHEAD, last)])
                prefetch(listing.entries + listing.count - (listing.count > 0))
                listing, time = other.lists.listing(keys[i]), own.time_of(self.first + i)
                place, latest = first_from(listing, shifted(time, low)) if place < 0 else place, shifted(time, high)
                while place < listing.count and listing.entries[place].time <= latest and count < most:
                    mine[count], theirs[count] = self.first + i, listing.entries[place].item
                    count, place = count + 1, place + 1
                if count < most:
                    i, place = i + 1, -1
        self.row, self.place = self.first + i, place
        return self.in_side_order(pairs[0, :count], pairs[1, :count])

    cdef inline Covered range_of(self, Held own, KeyIndex other, Py_ssize_t i) noexcept nogil:
        """Return the key of a listed row, and the part of that key's list that the row pairs with."""
        cdef uint32_t key = (<uint32_t*>self.list_keys.data)[i]
        cdef KeyList listing = other.lists.listing(key)
        cdef int64_t time = own.time_of(self.first + i)
        cdef Py_ssize_t start = first_from(listing, shifted(time, self.lows[self.side]))
        return Covered(key, start, first_from(listing, shifted(time, self.highs[self.side]) + 1))

    def candidates(self):
        """Return all the pairs of the listed rows, as ranges: `rows`, `starts`, `stops` and `others`.

        `rows` has those that have a pair. Each pairs with the other side's rows in its range of `others`. Both `starts`
        and `stops` ascend.
        """
        cdef Held own = self.right if self.side else self.left
        cdef KeyIndex other = <KeyIndex>self.index_of(1 - self.side)
        found = np.empty((2, self.listed_rows), np.int64)
        cdef int64_t[:, ::1] edges = found
        cdef Py_ssize_t i
        cdef int64_t place
        cdef Covered part
        with nogil:
            for i in range(edges.shape[1]):
                part = self.range_of(own, other, i)
                place = other.lists.listing(part.key).entries - other.lists.entries
                edges[0, i], edges[1, i] = place + part.start, place + part.stop
        rows = np.flatnonzero(found[0] < found[1])
        rows = rows[np.lexsort((found[1, rows], found[0, rows]))]
        ranges = np.ascontiguousarray(found[:, rows])
        edges = ranges
        # The ranges are in `other.lists.entries` so far. Each entry that some range covers is listed once.
        cdef Spool others = Spool()
        cdef int64_t covered = 0, listed = 0
        with nogil:
            for i in range(edges.shape[1]):
                for place in range(max(covered, edges[0, i]), edges[1, i]):
                    (<int32_t*>others.claim(4))[0] = other.lists.entries[place].item
                    listed += 1
                covered = edges[1, i]
                edges[0, i], edges[1, i] = listed - (covered - edges[0, i]), listed
        return (rows + self.first).astype(np.int32), ranges[0], ranges[1], np.frombuffer(others.take(), np.int32)

    def confirm(self, tuple pairs, bint emits_first):
        """Mark these pairs as matches. With `emits_first`, `take` returns (row, -1) for a left row's first match."""
        cdef const int32_t[::1] lefts = pairs[LEFT], rights = pairs[RIGHT]
        cdef Py_ssize_t count = lefts.shape[0]
        if lefts.shape[0] != rights.shape[0]:
            raise ValueError("each pair needs two rows")
        if not count:
            return
        with nogil:
            if emits_first:
                self.emit_first_matches(&lefts[0], count)
            else:
                set_matched(self.left, &lefts[0], count)
            set_matched(self.right, &rights[0], count)

    cdef int emit_first_matches(self, const int32_t* rows, Py_ssize_t count) except -1 nogil:
        """Mark left rows as matched, and emit those that were not. No branch depends on which they are."""
        cdef int32_t* out = <int32_t*>self.lefts.claim(4 * count)
        cdef Ring ring = self.left.ring
        cdef Py_ssize_t i, emitted = 0
        cdef uint64_t* word
        cdef int32_t row
        for i in range(count):
            row = out[emitted] = rows[i]
            ensure(self.left.tail <= row < self.left.head)
            word = matched_word(&ring, row)
            emitted += word[0] & bit_of(row) == 0
            word[0] |= bit_of(row)
        self.lefts.size -= 4 * (count - emitted)
        memset(self.rights.claim(4 * emitted), -1, 4 * emitted)

    cdef inline int note_match(self, Held held, bint emits_first, uint32_t row) except -1 nogil:
        if emits_first and not held.is_matched(row):
            self.emit(row, -1)
        held.set_matched(row)

    def confirm_all(self, bint emits_first):
        """Confirm every pair of the listed rows, without revisiting a hot key's rows for each new row."""
        cdef Held own = self.right if self.side else self.left
        cdef KeyIndex other = <KeyIndex>self.index_of(1 - self.side)
        cdef bint emits_own = emits_first and self.side == LEFT, emits_other = emits_first and self.side == RIGHT
        cdef Covered[COVERED_KEYS] covered
        cdef Covered* known
        cdef Covered part
        cdef Py_ssize_t i, place
        cdef KeyList listing
        memset(covered, 0, sizeof(covered))
        with nogil:
            for i in range(self.list_keys.size // 4):
                part = self.range_of(own, other, i)
                if part.start == part.stop:
                    continue
                self.note_match(own, emits_own, self.first + i)
                listing, known = other.lists.listing(part.key), &covered[part.key % COVERED_KEYS]
                if known.key != part.key or part.stop < known.start or part.start > known.stop:
                    known[0] = Covered(part.key, part.start, part.start)
                for place in range(part.start, known.start):
                    self.note_match(other.held, emits_other, listing.entries[place].item)
                for place in range(known.stop, part.stop):
                    self.note_match(other.held, emits_other, listing.entries[place].item)
                known.start, known.stop = min(part.start, known.start), max(part.stop, known.stop)


def pairs_where(tuple pairs, const uint8_t[::1] passed not None):
    """Return the pairs for which `passed` is 1, and not 0."""
    cdef const int32_t[::1] lefts = pairs[LEFT], rights = pairs[RIGHT]
    if passed.shape[0] != lefts.shape[0]:
        raise ValueError("each pair needs one flag")
    kept = pooled(passed.shape[0], np.int32), pooled(passed.shape[0], np.int32)
    cdef int32_t[::1] left_out = kept[LEFT], right_out = kept[RIGHT]
    cdef Py_ssize_t i, count = 0
    with nogil:
        for i in range(passed.shape[0]):
            left_out[count], right_out[count] = lefts[i], rights[i]
            count += passed[i] != 0
    return kept[LEFT][:count], kept[RIGHT][:count]


def by_left_row(tuple pairs):
    """Return the pairs in a stable order of their left rows, or as they are if those lie too far apart to count."""
    cdef const int32_t[::1] lefts = pairs[LEFT], rights = pairs[RIGHT]
    cdef Py_ssize_t i, count = lefts.shape[0]
    cdef int32_t row, lowest = INT32_MAX, highest = 0, at, total = 0
    with nogil:
        for i in range(count):
            row = lefts[i]
            lowest, highest = row if row < lowest else lowest, row if row > highest else highest
    if not count or highest - lowest > 8 * count:
        return pairs
    ordered = np.empty((2, count), np.int32)
    cdef int32_t[:, ::1] out = ordered
    cdef int32_t[::1] places = np.zeros(highest - lowest + 1, np.int32)
    with nogil:
        for i in range(count):
            places[lefts[i] - lowest] += 1
        for i in range(places.shape[0]):
            places[i], total = total, total + places[i]
        for i in range(count):
            row = lefts[i]
            at = places[row - lowest]
            out[LEFT, at], out[RIGHT, at], places[row - lowest] = row, rights[i], at + 1
    return ordered[LEFT], ordered[RIGHT]
