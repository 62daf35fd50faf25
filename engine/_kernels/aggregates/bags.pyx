"""Implements the accumulators that keep values: sets, lists, and single values too wide for a word."""
cimport cython
from libc.stdint cimport INT32_MAX, int8_t, uint8_t
from libc.string cimport memcmp, memcpy

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.base.arithmetic cimport CHUNK, LOOKAHEAD, ensure, prefetch
from engine._kernels.base.columns cimport Column, Selection, consecutive, next_chunk
from engine._kernels.base.memory cimport allocate, refuse, release, resize
from engine._kernels.keys.cells cimport (
    bytes_of, copy_cell, encode_column, free_cell, is_long, is_null, length_of, null_cell, process_salt, same,
    slot_hash,
)


cdef enum:
    BAGS_AHEAD = 4
    LARGEST_TEXT_BLOCK = 1 << 16    # unless one value is longer


cdef inline void prefetch_bag(const Bag* bag) noexcept nogil:
    """Prefetch the first few cache lines of a bag, which may be NULL."""
    cdef int line
    if bag != NULL:
        for line in range(4):
            prefetch(<const char*>bag + 64 * line)


cdef inline size_t bag_bytes(uint64_t capacity) noexcept nogil:
    return sizeof(Bag) + capacity * sizeof(BagItem)


cdef void sort_items(BagItem* items, BagItem* spare, size_t count) noexcept nogil:
    cdef size_t half = count // 2, left = 0, right = half, out = 0
    if count < 2:
        return
    sort_items(items, spare, half)
    sort_items(items + half, spare, count - half)
    if items[half - 1].word <= items[half].word:
        return
    memcpy(spare, items, half * sizeof(BagItem))
    while left < half:
        if right < count and items[right].word < spare[left].word:
            items[out] = items[right]
            right += 1
        else:
            items[out] = spare[left]
            left += 1
        out += 1


cdef class BagAccumulator(Accumulator):
    """Keeps a bag of values of `size` bytes (-1 for text) for each group, and saves it as (value, word) pairs."""

    def __init__(self, Py_ssize_t size):
        Accumulator.__init__(self, 1)
        self.salt = process_salt()
        self.cells = CellWriter([size])
        self.words = Spool()

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.capacity):
            BagAccumulator.free_bag(self, self.bag_at(group))

    cdef Bag* new_bag(self, uint64_t capacity) except NULL nogil:
        if capacity > INT32_MAX:
            refuse("one window holds more than a billion values")
        cdef Bag* bag = <Bag*>resize(&self.usage, NULL, 0, bag_bytes(capacity), 1)
        bag.capacity = capacity
        return bag

    cdef void free_bag(self, Bag** slot) noexcept nogil:
        cdef Bag* bag = slot[0]
        cdef uint32_t i
        if bag != NULL:
            if bag.count:
                for i in range(bag.capacity):
                    free_cell(&self.usage, &items_of(bag)[i].cell)
            release(&self.usage, bag, bag_bytes(bag.capacity))
            slot[0] = NULL

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        raise NotImplementedError

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        return 0

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(chunk.count):
            if chunk.groups[i]:
                self.add(self.bag_at(chunk.groups[i]), &chunk.cells[i], chunk.times[i])

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef BagItem* item
        cdef int64_t effort = 0
        cdef Py_ssize_t i, j
        for i in range(count):
            source = self.bag_at(sources[i])[0]
            if source != NULL:
                effort += bag_bytes(source.capacity)
                self.make_room(self.bag_at(targets[i]), source.count)
                for j in range(source.capacity):
                    item = items_of(source) + j
                    if item.cell.high:
                        self.add(self.bag_at(targets[i]), &item.cell, item.word)
                        effort += length_of(&item.cell)
        return effort

    cdef void clear(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            prefetch_bag(self.bag_at(groups[min(i + BAGS_AHEAD, count - 1)])[0])
            self.free_bag(self.bag_at(groups[i]))

    cdef int write_item(self, const Cell* cell, int64_t word) except -1 nogil:
        self.cells.write(cell, NULL, 1)
        return self.words.repeat(word, 1)

    cdef int sort_by_word(self, Bag* bag) except -1 nogil:
        if bag == NULL or bag.count < 2:
            return 0
        cdef BagItem* spare = <BagItem*>allocate(&self.usage, bag.count // 2 * sizeof(BagItem))
        sort_items(items_of(bag), spare, bag.count)
        release(&self.usage, spare, bag.count // 2 * sizeof(BagItem))

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef Py_ssize_t before = self.words.size
        cdef uint32_t i
        if bag != NULL:
            for i in range(bag.capacity):
                if items_of(bag)[i].cell.high:
                    self.write_item(&items_of(bag)[i].cell, items_of(bag)[i].word)
        return (<Spool>self.borrowed[0]).repeat((self.words.size - before) // 8, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        return self.write_state(bag)

    cdef int64_t emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil:
        cdef int64_t effort = 8 * count - self.cells.size() - self.words.size
        cdef Py_ssize_t i
        for i in range(count):
            ensure(0 < groups[i] < self.capacity)
            prefetch_bag(self.bag_at(groups[min(i + BAGS_AHEAD, count - 1)])[0])
            if whole or self.gives_states:
                self.write_state(self.bag_at(groups[i])[0])
            else:
                effort += self.write_result(self.bag_at(groups[i])[0])
        return effort + self.cells.size() + self.words.size

    cdef object take(self):
        """Return a word for each group (its result or its item count), the items' words, and the items' values."""
        return [(<Spool>self.spools[0]).take(), self.words.take(), self.cells.take()[0]]

    cdef int load(self, const uint32_t* groups, Py_ssize_t count, object saved, Py_ssize_t first) except -1:
        cdef const int64_t[::1] offsets = saved[0]
        cdef const int64_t[::1] words = saved[1]
        cdef Column values = <Column?>saved[2]
        cdef Cell[CHUNK] cells
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef int64_t stop
        cdef Py_ssize_t i, j
        if first + count >= offsets.shape[0] or words.shape[0] != values.length:
            raise ValueError("a state column is too short")
        for i in range(count):
            rows.base, rows.count, stop = offsets[first + i], 0, offsets[first + i + 1]
            if not 0 <= rows.base <= stop <= values.length:
                raise ValueError("a list of values is out of bounds")
            if stop > rows.base:
                self.make_room(self.bag_at(groups[i]), stop - rows.base)
            while next_chunk(&rows, stop):
                encode_column(values, rows, False, cells)
                for j in range(rows.count):
                    if is_null(&cells[j]):
                        raise ValueError("an aggregate's saved value is null")
                    self.add(self.bag_at(groups[i]), &cells[j], words[rows.base + j])


cdef inline BagItem* home_of(Bag* bag, const Cell* cell, uint64_t salt) noexcept nogil:
    return items_of(bag) + (slot_hash(cell, salt) & (bag.capacity - 1))


cdef inline BagItem* probe(Bag* bag, const Cell* cell, uint64_t salt) noexcept nogil:
    cdef BagItem* item = home_of(bag, cell, salt)
    while item.cell.high and not same(&item.cell, cell):
        item += 1
        if item == items_of(bag) + bag.capacity:
            item = items_of(bag)
    return item


cdef inline BagItem* any_item(Bag* bag) noexcept nogil:
    cdef BagItem* item = items_of(bag)
    while item.cell.high == 0:
        item += 1
    return item


cdef inline BagItem* item_for(Distinct self, Bag** slot, const Cell* cell) except NULL nogil:
    """Return the value's item, or else an unused one that the set has room to fill with it."""
    if slot[0] == NULL:
        Distinct.make_room(self, slot, 1)
    cdef BagItem* item = probe(slot[0], cell, self.salt)
    if item.cell.high == 0 and 4 * (<uint64_t>slot[0].count + 1) > 3 * <uint64_t>slot[0].capacity:
        Distinct.make_room(self, slot, 1)
        return probe(slot[0], cell, self.salt)
    return item


cdef class Distinct(BagAccumulator):
    """Keeps an exact set of values in an open-addressing table that is at most three quarters full."""

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        # Growing before a merge matters, since items that arrive in slot order would cluster in a smaller table.
        cdef Bag* old = slot[0]
        cdef uint64_t capacity = 2 if old == NULL else old.capacity
        cdef uint32_t i
        while 4 * (more + (0 if old == NULL else old.count)) > 3 * capacity:
            capacity *= 2
        if old != NULL and capacity == old.capacity:
            return 0
        slot[0] = self.new_bag(capacity)
        if old != NULL:
            for i in range(old.capacity):
                if items_of(old)[i].cell.high:
                    probe(slot[0], &items_of(old)[i].cell, self.salt)[0] = items_of(old)[i]
            slot[0].count = old.count
            release(&self.usage, old, bag_bytes(old.capacity))

    cdef BagItem* find(self, Bag** slot, const Cell* cell) except NULL nogil:
        """Return the value's item, adding it with the word 0 if it is new."""
        cdef BagItem* item = item_for(self, slot, cell)
        if item.cell.high == 0:
            copy_cell(&self.usage, &item.cell, cell)
            slot[0].count += 1
        return item

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        self.find(slot, cell)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        return (<Spool>self.borrowed[0]).repeat(0 if bag == NULL else bag.count, 1)


# `size` bytes follow this header.
cdef struct TextBlock:
    TextBlock* earlier
    uint32_t size, used


@cython.final
cdef class DistinctCount(Distinct):
    """Counts distinct values. `copy_result` stores one value with the count as its word, not the whole set.

    A set only grows until it is freed, so the bytes of its long values are appended to a list of blocks.
    """
    cdef TextBlock** texts      # each group's latest block

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.capacity):
            DistinctCount.free_bag(self, <Bag**>self.states + group)
        release(&self.usage, self.texts, 0)

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil:
        self.texts = <TextBlock**>resize(&self.usage, self.texts, self.capacity, capacity, sizeof(TextBlock*))
        return Distinct.reserve(self, capacity)

    cdef void free_bag(self, Bag** slot) noexcept nogil:
        cdef TextBlock** latest = self.texts + (slot - <Bag**>self.states)
        cdef TextBlock* block
        if slot[0] == NULL:
            return
        while latest[0] != NULL:
            block, latest[0] = latest[0], latest[0].earlier
            release(&self.usage, block, sizeof(TextBlock) + block.size)
        release(&self.usage, slot[0], bag_bytes(slot[0].capacity))
        slot[0] = NULL

    cdef void* keep_text(self, TextBlock** latest, const Cell* cell) except NULL nogil:
        """Copy the bytes of a long value to a group's blocks, and return their address."""
        cdef TextBlock* block = latest[0]
        cdef size_t size, length = length_of(cell)
        if block == NULL or block.size - block.used < length:
            size = length if block == NULL else max(length, min(2 * <size_t>block.size, <size_t>LARGEST_TEXT_BLOCK))
            block = <TextBlock*>allocate(&self.usage, sizeof(TextBlock) + size)
            block[0] = TextBlock(latest[0], size, 0)
            latest[0] = block
        block.used += length
        return memcpy(<char*>(block + 1) + block.used - length, bytes_of(cell), length)

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        cdef BagItem* item = item_for(self, slot, cell)
        cdef Cell kept = cell[0]
        if item.cell.high == 0:
            if is_long(cell):
                kept.low = <uint64_t>self.keep_text(self.texts + (slot - <Bag**>self.states), cell)
            item.cell = kept
            slot[0].count += 1
        item.word = word

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Bag* ahead
        cdef Py_ssize_t i
        for i in range(chunk.count):
            if i + 2 * LOOKAHEAD < chunk.count:
                prefetch(self.bag_at(chunk.groups[i + 2 * LOOKAHEAD])[0])  # A bag's header tells where a home is.
            ahead = self.bag_at(chunk.groups[i + LOOKAHEAD])[0] if i + LOOKAHEAD < chunk.count else NULL
            if ahead != NULL:
                prefetch(home_of(ahead, &chunk.cells[i + LOOKAHEAD], self.salt))
            if chunk.groups[i]:
                self.add(self.bag_at(chunk.groups[i]), &chunk.cells[i], 0)

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        cdef Bag* bag = self.bag_at(source)[0]
        return 0 if bag == NULL else self.add(self.bag_at(target), &any_item(bag).cell, bag.count)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        if bag != NULL and bag.count == 1 and any_item(bag).word:
            return (<Spool>self.borrowed[0]).repeat(any_item(bag).word, 1)
        return Distinct.write_result(self, bag)


@cython.final
cdef class Collection(BagAccumulator):
    """Keeps every value with its time, in arrival order until a result sorts them by time."""

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        cdef Bag* old = slot[0]
        if old == NULL:
            slot[0] = self.new_bag(more)
        elif old.count + more > old.capacity:
            slot[0] = self.new_bag(max(old.count + more, old.capacity + <uint64_t>old.capacity // 2 + 2))
            slot[0].count = old.count
            memcpy(items_of(slot[0]), items_of(old), old.count * sizeof(BagItem))
            release(&self.usage, old, bag_bytes(old.capacity))

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        self.make_room(slot, 1)
        cdef BagItem* item = items_of(slot[0]) + slot[0].count
        copy_cell(&self.usage, &item.cell, cell)
        item.word = word
        slot[0].count += 1

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        self.sort_by_word(bag)
        return self.write_state(bag)


cdef int compare_text(const Cell* a, const Cell* b) noexcept nogil:
    cdef int order = memcmp(bytes_of(a), bytes_of(b), min(length_of(a), length_of(b)))
    return order if order else (length_of(a) > length_of(b)) - (length_of(a) < length_of(b))


cdef int compare_decimals(const Cell* a, const Cell* b) noexcept nogil:
    cdef const uint8_t* left = bytes_of(a)
    cdef const uint8_t* right = bytes_of(b)
    cdef size_t at = length_of(a) - 1
    if left[at] != right[at]:
        return <int8_t>left[at] - <int8_t>right[at]
    while at and left[at] == right[at]:
        at -= 1
    return left[at] - right[at]


@cython.final
cdef class Chosen(BagAccumulator):
    """Keeps the one value that is highest or lowest, either by time or by value, together with its time."""
    cdef bint highest, by_time, decimal

    def __init__(self, Py_ssize_t size, bint highest, bint by_time, bint decimal):
        BagAccumulator.__init__(self, size)
        self.highest, self.by_time, self.decimal = highest, by_time, decimal

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        if slot[0] == NULL:
            slot[0] = self.new_bag(1)
        cdef BagItem* item = items_of(slot[0])
        cdef int order
        if slot[0].count:
            if self.by_time:
                order = 1 if word >= item.word else -1
            else:
                order = compare_decimals(cell, &item.cell) if self.decimal else compare_text(cell, &item.cell)
            if order <= 0 if self.highest else order >= 0:
                return 0
            free_cell(&self.usage, &item.cell)
        copy_cell(&self.usage, &item.cell, cell)
        item.word = word
        slot[0].count = 1

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell nothing = null_cell()
        return self.cells.write(&nothing if bag == NULL else &items_of(bag).cell, NULL, 1)
