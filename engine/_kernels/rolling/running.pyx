"""Computes aggregates over all of a key's rows so far, with the accumulators that windows use."""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove

from engine._kernels.aggregates.accumulate cimport Accumulator, ValueChunk
from engine._kernels.aggregates.bags cimport Bag, BagAccumulator, BagItem, items_of
from engine._kernels.aggregates.groups cimport Groups
from engine._kernels.aggregates.numbers cimport percentile_rank, rounded
from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, real_to_rank
from engine._kernels.base.columns cimport Column, Selection, consecutive, next_chunk
from engine._kernels.base.memory cimport Spool, refuse
from engine._kernels.keys.cells cimport Cell, null_cell, word_cell
from engine._kernels.keys.records cimport KeyRecords
from engine._kernels.rolling.rises cimport Increase, add_reading


cdef struct Record:
    int64_t latest      # the time of the key's last row
    uint32_t group      # 0 for a new key
    uint32_t run        # the number of the last run that had a row of the key


@cython.final
cdef class Running:
    """One group for each key, which gives a result for each row. Rows must come in order of time.

    A result leaves out the row itself if the frame `is_open`. A key starts afresh after a gap of more than `patience`
    ticks. Accumulators work on many groups at once, so the rows are taken in runs in which no key comes twice.
    """
    cdef KeyRecords keys
    cdef Groups groups
    cdef bint is_open
    cdef int64_t patience, latest
    cdef uint32_t run
    # The batch in progress
    cdef const int64_t[::1] times
    cdef uint32_t[::1] ids
    cdef Py_ssize_t found, done

    def __cinit__(self, key_sizes, Groups groups not None, bint is_open, int64_t patience):
        """The `groups` must have no key columns."""
        self.keys, self.groups = KeyRecords(key_sizes, sizeof(Record) // 8), groups
        self.is_open, self.patience, self.latest = is_open, patience, UNSET

    @property
    def state_bytes(self):
        return self.keys.bytes() + self.groups.bytes()

    def begin(self, tuple keys, const int64_t[::1] times not None, tuple columns):
        """Take the next batch, with a column for each lane. `advance` then gives its results."""
        for column in (*keys, *columns):
            if (<Column?>column).length != times.shape[0]:
                raise ValueError("the columns of a batch must be of one length")
        self.keys.encoder.bind(keys)
        self.groups.bind(columns)
        self.times, self.ids, self.found, self.done = times, np.empty(times.shape[0], np.uint32), 0, 0

    def end(self):
        """Let go of the batch."""
        self.keys.encoder.bind(None)
        self.groups.bind(None)
        self.times, self.ids = np.empty(0, np.int64), np.empty(0, np.uint32)

    cdef Py_ssize_t next_run(self, uint32_t* groups) except -1 nogil:
        """Write the groups of the next rows, up to the first whose key comes again, and return their number."""
        cdef Py_ssize_t i, count = min(<Py_ssize_t>CHUNK, self.found - self.done)
        cdef Cell no_key = null_cell()
        cdef Record* record
        cdef int64_t time
        self.run += 1
        for i in range(count):
            record, time = <Record*>self.keys.record(self.ids[self.done + i]), self.times[self.done + i]
            if i and record.run == self.run:
                return i
            if record.group and self.patience != END and record.latest < earlier(time, self.patience):
                self.groups.destroy(&record.group, 1)
                record.group = 0
            if not record.group:
                record.group = self.groups.create(&no_key)
            groups[i], record.latest, record.run = record.group, time, self.run
        return count

    def advance(self, int64_t most_bytes):
        """Compute the results of the next rows, until about `most_bytes`. Return the number of rows."""
        cdef uint32_t[CHUNK] groups
        cdef Py_ssize_t count, first = self.done, total = self.times.shape[0]
        with nogil:
            while self.done < total and (self.done == first or self.groups.effort < most_bytes):
                if self.found == self.done:
                    count = min(<Py_ssize_t>CHUNK, total - self.found)
                    self.keys.find(Selection(self.found, consecutive(), count), &self.ids[self.found], True)
                    self.found += count
                count = self.next_run(groups)
                if self.is_open:
                    self.groups.emit(groups, count, False)
                self.groups.update(Selection(self.done, consecutive(), count), groups, &self.times[self.done])
                if not self.is_open:
                    self.groups.emit(groups, count, False)
                self.done += count
                self.latest = max(self.latest, self.times[self.done - 1])
        return self.done - first

    def take(self):
        """Return the results' row counts and their lanes, as `Groups.take` does."""
        return self.groups.take()[1:]

    def forget(self, int64_t now, bint at_once=False):
        """Free the keys that start afresh from `now` on. Unless `at_once`, this waits until it pays."""
        cdef int64_t lowest = earlier(now, self.patience)
        cdef Record* record
        cdef Py_ssize_t key
        if self.patience == END:
            return
        if at_once or self.keys.is_removal_due(now, self.patience, self.latest, self.state_bytes):
            with nogil:
                for key in range(1, self.keys.count() + 1):
                    record = <Record*>self.keys.record(key)
                    if record.latest < lowest and record.group:
                        self.groups.destroy(&record.group, 1)
                self.keys.remove_before(lowest)

    def dump(self):
        """Return the keys, in the form of `CellWriter.take`, and the time of each one's last row.

        `take` then gives their states.
        """
        cdef Py_ssize_t i, total = self.keys.count()
        cdef int64_t[::1] times = np.empty(total, np.int64)
        cdef uint32_t[::1] groups = np.empty(total, np.uint32)
        for i in range(total):
            times[i], groups[i] = (<Record*>self.keys.record(i + 1)).latest, (<Record*>self.keys.record(i + 1)).group
        for i in range(0, total, CHUNK):
            self.groups.emit(&groups[i], min(CHUNK, total - i), True)
        return self.keys.written(np.arange(1, total + 1, dtype=np.uint32)), np.asarray(times)

    def load(self, tuple keys, const int64_t[::1] times not None, tuple saved):
        """Add keys that it does not have. `saved` is as for `Groups.load`."""
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef uint32_t[CHUNK] ids
        cdef Cell no_key = null_cell()
        cdef Record* record
        cdef Py_ssize_t i
        self.keys.encoder.bind(keys)
        while next_chunk(&rows, times.shape[0]):
            self.keys.find(rows, ids, True)
            for i in range(rows.count):
                record = <Record*>self.keys.record(ids[i])
                if record.group:
                    raise ValueError("a key has two running aggregates")
                ids[i] = record.group = self.groups.create(&no_key)
                record.latest = times[rows.base + i]
                self.latest = max(self.latest, record.latest)
            self.groups.load(ids, rows.count, saved, rows.base)
        self.keys.encoder.bind(None)


@cython.final
cdef class RunningIncrease(Accumulator):
    """Keeps an `Increase`. Unlike that of a window, it needs no earlier readings, since no row is out of order."""
    cdef bint real, signed

    def __init__(self, bint real, bint signed):
        Accumulator.__init__(self, sizeof(Increase) // 8)
        self.real, self.signed = real, signed

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Increase* state
        cdef Py_ssize_t i
        for i in range(chunk.count):
            state = <Increase*>(self.states + self.stride * chunk.groups[i])
            add_reading(state, chunk.words[i], self.real, self.signed)


# This struct occupies a bag's last two items, which `BagAccumulator` sees as unused.
cdef struct Cursor:
    uint64_t at         # the item that gave the last result
    uint64_t unused     # overlaps an item's `cell.high`, so it must stay 0
    uint64_t below      # the number of values in the items before `at`
    uint64_t total      # the number of all values


cdef inline Cursor* cursor_of(Bag* bag) noexcept nogil:
    return <Cursor*>(items_of(bag) + bag.capacity - 2)


@cython.final
cdef class RunningQuantile(BagAccumulator):
    """Gives the results of `RoundedQuantile` from the same items, but keeps those in order.

    The result after one more value is at most one item away from the last, so a cursor finds it in constant time.
    """
    cdef double share

    def __init__(self, double share):
        BagAccumulator.__init__(self, 8)
        self.share = share

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        cdef Bag* old = slot[0]
        cdef uint64_t count = 0 if old == NULL else old.count
        if old != NULL and count + more + 2 <= old.capacity:
            return 0
        slot[0] = self.new_bag(max(count + more, 2 * count) + 2)
        if old != NULL:
            memcpy(items_of(slot[0]), items_of(old), count * sizeof(BagItem))
            slot[0].count, cursor_of(slot[0])[0] = count, cursor_of(old)[0]
            self.free_bag(&old)

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        cdef uint64_t rank = real_to_rank(cell.low)
        if not 0 < word < 1LL << 47:
            refuse("a saved quantile has a count that is out of range")
        self.make_room(slot, 1)
        cdef BagItem* items = items_of(slot[0])
        cdef Cursor* cursor = cursor_of(slot[0])
        cdef size_t middle, low = 0, high = slot[0].count
        while low < high:
            middle = (low + high) // 2
            if real_to_rank(items[middle].cell.low) < rank:
                low = middle + 1
            else:
                high = middle
        if low == slot[0].count or real_to_rank(items[low].cell.low) != rank:
            memmove(items + low + 1, items + low, (slot[0].count - low) * sizeof(BagItem))
            items[low] = BagItem(word_cell(cell.low), 0)
            cursor.at += slot[0].count != 0 and low <= cursor.at
            slot[0].count += 1
        items[low].word += word
        cursor.total += word
        if low < cursor.at:
            cursor.below += word

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Cell value
        cdef Py_ssize_t i
        for i in range(chunk.count):
            value = word_cell(rounded(chunk.words[i]))
            self.add(self.bag_at(chunk.groups[i]), &value, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        if bag == NULL:
            return (<Spool>self.borrowed[0]).repeat(0, 1)
        cdef BagItem* items = items_of(bag)
        cdef Cursor* cursor = cursor_of(bag)
        cdef uint64_t wanted = percentile_rank(self.share, cursor.total)
        while cursor.below >= wanted:
            cursor.at -= 1
            cursor.below -= items[cursor.at].word
        while cursor.below + items[cursor.at].word < wanted and cursor.at + 1 < bag.count:
            cursor.below += items[cursor.at].word
            cursor.at += 1
        return (<Spool>self.borrowed[0]).repeat(items[cursor.at].cell.low, 1)
