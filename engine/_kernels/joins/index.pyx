"""Indexes the rows of one side of an interval join by key."""
cimport cython
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport (
    CHUNK, END, LOOKAHEAD, UNSET, prefetch, subtract_overflows, trailing_zeros, unlikely,
)
from engine._kernels.base.heap cimport Entry
from engine._kernels.base.memory cimport allocate, release, resize
from engine._kernels.joins.held cimport BLOCK_ROWS, RowSet, pop_row
from engine._kernels.keys.cells cimport bytes_of, is_long, length_of, same
from engine._kernels.keys.table cimport likely_id, prefetch_slot


cdef enum:
    MOST_SLAB_BYTES = 1 << 16
    SHORT_LIST = 2          # the index returns to chains if no key has more rows


# A search of one new row along a chain.
cdef struct Search:
    uint32_t new_row        # its position among the new rows
    uint32_t at             # the next row of the chain


@cython.final
cdef class KeyIndex:
    def __cinit__(self, Held held not None):
        self.held, self.highest, self.keys, self.lists = held, UNSET, KeyMap(), KeyLists()

    def __dealloc__(self):
        release(&self.usage, self.heads, 0)
        self.free_text_before(END)

    @property
    def state_bytes(self):
        return self.usage.bytes + self.held.usage.bytes + self.keys.usage.bytes + self.lists.usage.bytes

    cdef Py_ssize_t add(self, const NewRows* rows) except -1 nogil:
        cdef uint32_t[CHUNK] kept
        cdef Py_ssize_t i, row, count = 0
        for i in range(rows.count):
            kept[count] = rows.first + i
            count += rows.may_match[i]
        if count == 0:
            return 0
        if self.heads == NULL and not self.is_listed:
            self.rebuild(rows.first, False)
        cdef Link* links = <Link*>self.held.ring.records
        cdef Py_ssize_t at, mask = self.held.ring.mask
        for i in range(count):
            row = kept[i]
            at = row - rows.first
            links[row & mask] = Link(rows.cells[at], rows.times[at], 0, rows.hashes[at])
            if unlikely(is_long(&rows.cells[at])):
                self.keep_text(row)
        self.highest = max(self.highest, rows.highest)
        self.insert(kept, count)
        return count

    cdef int keep_text(self, Py_ssize_t row) except -1 nogil:
        """Copy the bytes of a row's long key to the newest slab."""
        cdef Cell* key = &self.link_of(row).key
        cdef size_t size, length = length_of(key)
        cdef Slab* slab = self.newest
        if unlikely(slab == NULL or slab.used + length > slab.size):
            size = sizeof(Slab) + length + (0 if slab == NULL else min(2 * slab.size, <size_t>MOST_SLAB_BYTES))
            slab = <Slab*>allocate(&self.usage, size)
            slab[0] = Slab(NULL, row, size, sizeof(Slab))
            if self.newest != NULL:
                self.newest.next = slab
            if self.oldest == NULL:
                self.oldest = slab
            self.newest = slab
        key.low = <uint64_t>memcpy(<char*>slab + slab.used, bytes_of(key), length)
        slab.used, slab.last_row = slab.used + length, row

    cdef void free_text_before(self, Py_ssize_t row) noexcept nogil:
        cdef Slab* slab
        while self.oldest != NULL and self.oldest.last_row < row:
            slab, self.oldest = self.oldest, self.oldest.next
            release(&self.usage, slab, slab.size)
        if self.oldest == NULL:
            self.newest = NULL

    cdef int insert(self, const uint32_t* rows, Py_ssize_t count) except -1 nogil:
        """Put up to CHUNK rows, whose records have been written, into their chains or lists."""
        cdef uint32_t[CHUNK] keys
        cdef Entry[CHUNK] entries
        cdef Link* links = <Link*>self.held.ring.records
        cdef uint32_t* heads = self.heads
        cdef Py_ssize_t i, mask = self.held.ring.mask
        cdef int shift = self.shift
        cdef Link* link
        if not self.is_listed:
            for i in range(count):
                prefetch(&heads[links[rows[min(i + 2 * LOOKAHEAD, count - 1)] & mask].hash >> shift])
                link = &links[rows[i] & mask]
                link.previous = heads[link.hash >> shift]
                heads[link.hash >> shift] = rows[i]
            return 0
        for i in range(count):
            prefetch_slot(&self.keys.table, links[rows[min(i + LOOKAHEAD, count - 1)] & mask].hash)
            link = &links[rows[i] & mask]
            keys[i], entries[i] = self.keys.intern_key(&link.key, link.hash), Entry(link.time, rows[i])
        self.lists.reserve(self.keys.table.count)
        return self.lists.add(keys, entries, count)

    cdef int rebuild(self, Py_ssize_t stop, bint is_listed) except -1 nogil:
        cdef uint32_t[CHUNK] kept
        cdef Py_ssize_t first, count = 0
        cdef RowSet rows
        release(&self.usage, self.heads, 4 * self.head_count)
        self.heads, self.is_listed = NULL, is_listed
        self.lists.clear()
        self.keys.remove_up_to(END)
        if is_listed:
            self.lists.reserve(0)
        elif stop:
            self.head_count = 2 * (self.held.ring.mask + 1)
            self.shift = 32 - trailing_zeros(self.head_count)
            self.heads = <uint32_t*>resize(&self.usage, NULL, 0, self.head_count, 4)
        for first from self.held.tail & -BLOCK_ROWS <= first < stop by BLOCK_ROWS:
            rows = self.held.recorded_rows(first)
            while rows.bits:
                kept[count] = pop_row(&rows)
                count += kept[count] < stop
            if count > CHUNK - BLOCK_ROWS:
                self.insert(kept, count)
                count = 0
        self.insert(kept, count)
        return self.lists.put_in_order()

    cdef int renumber(self) except -1 nogil:
        cdef Py_ssize_t key, first, row, longest = 0
        cdef Slab* slab = self.oldest
        cdef RowSet rows
        # The old slabs stay at the front of the queue, closed to new keys, until the long keys have been copied.
        while slab != NULL:
            slab.used, slab.last_row, slab = slab.size, 0, slab.next
        self.highest = UNSET
        for first from self.held.tail <= first < self.held.head by BLOCK_ROWS:
            rows = self.held.recorded_rows(first)
            while rows.bits:
                row = pop_row(&rows)
                self.highest = max(self.highest, self.link_of(row).time)
                if is_long(&self.link_of(row).key):
                    self.keep_text(row)
        self.free_text_before(1)
        if self.is_listed:
            for key in range(1, self.keys.table.count + 1):
                longest = max(longest, self.lists.listing(key).count)
        return self.rebuild(self.held.head if self.held.live else 0, longest > SHORT_LIST)

    cdef Py_ssize_t search_chains(
        self, const NewRows* rows, int64_t low, int64_t high, Py_ssize_t steps, Spool new_rows, Spool own_rows
    ) except? -1 nogil:
        # All the rows take one step in each round, so that their cache misses overlap, and no branch depends on them.
        cdef Search[CHUNK + 2 * LOOKAHEAD + 1] searches
        cdef const Link* links = <Link*>self.held.ring.records
        cdef const uint32_t* heads = self.heads
        cdef uint32_t tail = self.held.tail, mask = self.held.ring.mask, first = rows.first
        cdef Py_ssize_t i, going, found, count = 0, size_before = new_rows.size
        cdef int shift = self.shift
        cdef int32_t* new_out
        cdef int32_t* own_out
        cdef const Link* link
        cdef const Cell* key
        cdef Search search
        cdef int64_t gap = 0
        cdef bint is_match
        for i in range(rows.count):
            prefetch(&heads[rows.hashes[i + 2 * LOOKAHEAD] >> shift])
            search = Search(i, heads[rows.hashes[i] >> shift])
            searches[count] = search
            count += search.at >= tail
        while count:
            steps -= count
            if steps < 0:
                new_rows.size = own_rows.size = size_before
                break
            for i in range(2 * LOOKAHEAD):
                searches[count + i] = searches[count - 1]
                prefetch(&links[searches[i].at & mask])
            new_out, own_out = <int32_t*>new_rows.claim(4 * count), <int32_t*>own_rows.claim(4 * count)
            going = found = 0
            for i in range(count):
                prefetch(&links[searches[i + 2 * LOOKAHEAD].at & mask])
                search = searches[i]
                link, key = &links[search.at & mask], &rows.cells[search.new_row]
                is_match = not subtract_overflows(link.time, rows.times[search.new_row], &gap)
                is_match &= <uint64_t>(gap - low) <= <uint64_t>(high - low)
                if unlikely(is_long(key)):
                    is_match = is_match and same(&link.key, key)
                else:
                    is_match &= (link.key.low ^ key.low) | (link.key.high ^ key.high) == 0
                new_out[found], own_out[found] = first + search.new_row, search.at
                found += is_match
                searches[going] = Search(search.new_row, link.previous)
                going += link.previous >= tail
            new_rows.size = own_rows.size = new_rows.size - 4 * (count - found)
            count = going
        return steps

    cdef void find_lists(self, const NewRows* rows, uint32_t* keys) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(rows.count):
            prefetch_slot(&self.keys.table, rows.hashes[i + 2 * LOOKAHEAD])
            prefetch(&self.keys.keys[likely_id(&self.keys.table, rows.hashes[i + LOOKAHEAD])])
            keys[i] = self.keys.find(&rows.cells[i], rows.hashes[i])
