"""Keeps each key's rows in a list that is sorted by time."""
cimport cython
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport LOOKAHEAD, likely, prefetch, unlikely
from engine._kernels.base.heap cimport free_heap, precedes, push
from engine._kernels.base.memory cimport allocate, release, resize


cdef enum:
    MOST_SHIFTS = 32

cdef int64_t DISORDERED = 1LL << 31


cdef void merge_entries(Entry* entries, size_t half, size_t count, Entry* spare) noexcept nogil:
    """Merge the sorted runs before and after `half`, from the back, so that entries already in place cost nothing."""
    cdef size_t left = half, right = count - half
    cdef bint from_left
    if half == 0 or precedes(entries[half - 1], entries[half]):
        return
    memcpy(spare, entries + half, right * sizeof(Entry))
    while left and right:
        from_left = precedes(spare[right - 1], entries[left - 1])
        entries[left + right - 1] = (entries + left - 1 if from_left else spare + right - 1)[0]
        left, right = left - from_left, right - (not from_left)
    memcpy(entries, spare, right * sizeof(Entry))


cdef void sort_entries(Entry* entries, size_t count, Entry* spare) noexcept nogil:
    if count > 1:
        sort_entries(entries, count // 2, spare)
        sort_entries(entries + count // 2, count - count // 2, spare)
        merge_entries(entries, count // 2, count, spare)


@cython.final
cdef class KeyLists:
    def __dealloc__(self):
        self.clear()

    cdef int reserve(self, Py_ssize_t last_key) except -1 nogil:
        if last_key >= self.word_capacity:
            self.words = <int64_t*>resize(&self.usage, self.words, self.word_capacity, 2 * last_key + 1, 8)
            self.word_capacity = 2 * last_key + 1

    cdef int add(self, const uint32_t* keys, const Entry* entries, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        cdef KeyList ahead
        for i in range(count):
            prefetch(&self.words[keys[min(i + 2 * LOOKAHEAD, count - 1)]])
            ahead = self.listing(keys[min(i + LOOKAHEAD, count - 1)])
            prefetch(ahead.entries + ahead.count - (ahead.count > 0))
            self.append(keys[i], entries[i])
        self.count += count

    cdef inline int append(self, uint32_t key, Entry entry) except -1 nogil:
        cdef int64_t word = self.words[key]
        cdef Py_ssize_t room, count = word & 0x7FFFFFFF, at = count
        if count & (count - 1) == 0:
            room = max(2 * count, 1)
            if unlikely(self.entries_used + room > self.entries_capacity):
                self.entries = <Entry*>resize(
                    &self.usage, self.entries, self.entries_capacity, 2 * (self.entries_used + room), sizeof(Entry)
                )
                self.entries_capacity = 2 * (self.entries_used + room)
            if count:
                memcpy(self.entries + self.entries_used, self.entries + (word >> 32), count * sizeof(Entry))
            word = self.entries_used << 32 | word & 0xFFFFFFFFLL
            self.entries_used += room
        cdef Entry* entries = self.entries + (word >> 32)
        if likely(not word & DISORDERED):
            if unlikely(count > MOST_SHIFTS and entry.time < entries[count - MOST_SHIFTS].time):
                push(&self.usage, &self.disordered, count, key)
                word |= DISORDERED
            else:
                while at and entry.time < entries[at - 1].time:
                    entries[at] = entries[at - 1]
                    at -= 1
        entries[at] = entry
        self.words[key] = word + 1

    cdef int put_in_order(self) except -1 nogil:
        cdef Py_ssize_t i, ordered
        cdef uint32_t key
        cdef KeyList listing
        cdef Entry* spare
        for i in range(self.disordered.count):
            key, ordered = self.disordered.entries[i].item, self.disordered.entries[i].time
            self.words[key] &= ~DISORDERED
            listing = self.listing(key)
            spare = <Entry*>allocate(&self.usage, (listing.count - ordered) * sizeof(Entry))
            sort_entries(<Entry*>listing.entries + ordered, listing.count - ordered, spare)
            merge_entries(<Entry*>listing.entries, ordered, listing.count, spare)
            release(&self.usage, spare, (listing.count - ordered) * sizeof(Entry))
        self.disordered.count = 0

    cdef void clear(self) noexcept nogil:
        release(&self.usage, self.words, 8 * self.word_capacity)
        release(&self.usage, self.entries, sizeof(Entry) * self.entries_capacity)
        free_heap(&self.usage, &self.disordered)
        self.words, self.entries = NULL, NULL
        self.word_capacity = self.entries_used = self.entries_capacity = self.count = 0
