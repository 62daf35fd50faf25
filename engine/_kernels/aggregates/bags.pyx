"""Accumulators that keep values: sets, lists, and single values too wide for a word."""
cimport cython
from libc.stdint cimport INT32_MAX, int8_t, uint8_t
from libc.string cimport memcmp, memcpy

from engine._kernels.aggregates.accumulate cimport Feed
from engine._kernels.base.arithmetic cimport CHUNK, ensure, prefetch
from engine._kernels.base.columns cimport Column, Selection, consecutive
from engine._kernels.base.memory cimport refuse, release, resize
from engine._kernels.keys.cells cimport (
    bytes_of, disown, encode_column, is_null, length_of, null_cell, own, process_salt, same, slot_hash,
)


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
    """Values are `size` bytes wide (-1 for text). A saved state is a list of (value, word)."""

    def __init__(self, Py_ssize_t size):
        Accumulator.__init__(self, 1)
        self.salt = process_salt()
        self.cells = CellWriter([size])
        self.words = Spool()

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.capacity):
            BagAccumulator.free_bag(self, self.place(group))

    cdef Bag* new_bag(self, uint64_t capacity) except NULL nogil:
        if capacity > INT32_MAX:
            refuse("one window holds more than a billion values")
        cdef Bag* bag = <Bag*>resize(&self.usage, NULL, 0, bag_bytes(capacity), 1)
        bag.capacity = capacity
        return bag

    cdef void free_bag(self, Bag** place) noexcept nogil:
        cdef Bag* bag = place[0]
        cdef uint32_t i
        if bag != NULL:
            for i in range(bag.capacity if bag.count else 0):
                disown(&self.usage, &items_of(bag)[i].cell)
            release(&self.usage, bag, bag_bytes(bag.capacity))
            place[0] = NULL

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int expect(self, Bag** place, uint64_t more) except -1 nogil:
        return 0

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(feed.count):
            if feed.groups[i]:
                self.add(self.place(feed.groups[i]), &feed.cells[i], feed.times[i])
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef BagItem* item
        cdef int64_t effort = 0
        cdef Py_ssize_t i, j
        for i in range(count):
            source = self.place(sources[i])[0]
            if source != NULL:
                effort += bag_bytes(source.capacity)
                self.expect(self.place(targets[i]), source.count)
                for j in range(source.capacity):
                    item = items_of(source) + j
                    if item.cell.high:
                        self.add(self.place(targets[i]), &item.cell, item.word)
                        effort += length_of(&item.cell)
        return effort

    cdef void clear(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            self.free_bag(self.place(groups[i]))

    cdef int write_item(self, const Cell* cell, int64_t word) except -1 nogil:
        self.cells.write(cell, NULL, 1)
        return self.words.repeat(word, 1)

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef Py_ssize_t before = self.words.size
        cdef uint32_t i
        for i in range(0 if bag == NULL else bag.capacity):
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
            if whole or self.gives_states:
                self.write_state(self.place(groups[i])[0])
            else:
                effort += self.write_result(self.place(groups[i])[0])
        return effort + self.cells.size() + self.words.size

    cdef object take(self):
        """A word for each group (its result, or its number of items), the items' words, and their values."""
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
            rows.base, stop = offsets[first + i], offsets[first + i + 1]
            if not 0 <= rows.base <= stop <= values.length:
                raise ValueError("a list of values is out of bounds")
            if stop > rows.base:
                self.expect(self.place(groups[i]), stop - rows.base)
            while rows.base < stop:
                rows.count = min(CHUNK, stop - rows.base)
                encode_column(values, rows, False, cells)
                for j in range(rows.count):
                    if is_null(&cells[j]):
                        raise ValueError("a kept value is null")
                    self.add(self.place(groups[i]), &cells[j], words[rows.base + j])
                rows.base += rows.count
        return 0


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


cdef class Distinct(BagAccumulator):
    """An exact set, by open addressing, at most three quarters full."""

    cdef int expect(self, Bag** place, uint64_t more) except -1 nogil:
        # Room is made before a merge, as items that come in slot order would pile up in a smaller table.
        cdef Bag* old = place[0]
        cdef uint64_t capacity = 2 if old == NULL else old.capacity
        cdef uint32_t i
        while 4 * (more + (0 if old == NULL else old.count)) > 3 * capacity:
            capacity *= 2
        if old != NULL and capacity == old.capacity:
            return 0
        place[0] = self.new_bag(capacity)
        if old != NULL:
            for i in range(old.capacity):
                if items_of(old)[i].cell.high:
                    probe(place[0], &items_of(old)[i].cell, self.salt)[0] = items_of(old)[i]
            place[0].count = old.count
            release(&self.usage, old, bag_bytes(old.capacity))
        return 0

    cdef BagItem* find(self, Bag** place, const Cell* cell) except NULL nogil:
        """The value's item, added with a word of 0 if it is new."""
        if place[0] == NULL:
            Distinct.expect(self, place, 1)
        cdef BagItem* item = probe(place[0], cell, self.salt)
        if item.cell.high == 0:
            if 4 * (<uint64_t>place[0].count + 1) > 3 * <uint64_t>place[0].capacity:
                Distinct.expect(self, place, 1)
                item = probe(place[0], cell, self.salt)
            own(&self.usage, &item.cell, cell)
            place[0].count += 1
        return item

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        self.find(place, cell)
        return 0

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(feed.count):
            if i + 12 < feed.count and self.place(feed.groups[i + 12])[0] != NULL:
                prefetch(home_of(self.place(feed.groups[i + 12])[0], &feed.cells[i + 12], self.salt))
            if feed.groups[i]:
                Distinct.find(self, self.place(feed.groups[i]), &feed.cells[i])
        return 0

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        return (<Spool>self.borrowed[0]).repeat(0 if bag == NULL else bag.count, 1)


@cython.final
cdef class DistinctCount(Distinct):
    """The copy of a result is one of its values, whose word is the count: no firing copies a growing set."""

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        self.find(place, cell).word = word
        return 0

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        cdef Bag* bag = self.place(source)[0]
        return 0 if bag == NULL else self.add(self.place(target), &any_item(bag).cell, bag.count)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        if bag != NULL and bag.count == 1 and any_item(bag).word:
            return (<Spool>self.borrowed[0]).repeat(any_item(bag).word, 1)
        return Distinct.write_result(self, bag)


@cython.final
cdef class Collection(BagAccumulator):
    """Every value with its time, in arrival order until a result sorts them."""

    cdef int expect(self, Bag** place, uint64_t more) except -1 nogil:
        cdef Bag* old = place[0]
        if old == NULL:
            place[0] = self.new_bag(more)
        elif old.count + more > old.capacity:
            place[0] = self.new_bag(max(old.count + more, old.capacity + <uint64_t>old.capacity // 2 + 2))
            place[0].count = old.count
            memcpy(items_of(place[0]), items_of(old), old.count * sizeof(BagItem))
            release(&self.usage, old, bag_bytes(old.capacity))
        return 0

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        self.expect(place, 1)
        cdef BagItem* item = items_of(place[0]) + place[0].count
        own(&self.usage, &item.cell, cell)
        item.word = word
        place[0].count += 1
        return 0

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef BagItem* spare
        if bag != NULL and bag.count > 1:
            spare = <BagItem*>resize(&self.usage, NULL, 0, bag.count // 2, sizeof(BagItem))
            sort_items(items_of(bag), spare, bag.count)
            release(&self.usage, spare, bag.count // 2 * sizeof(BagItem))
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
    """One value with its time: the highest or lowest, by time or by value."""
    cdef bint highest, by_time, decimal

    def __init__(self, Py_ssize_t size, bint highest, bint by_time, bint decimal):
        BagAccumulator.__init__(self, size)
        self.highest, self.by_time, self.decimal = highest, by_time, decimal

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        if place[0] == NULL:
            place[0] = self.new_bag(1)
        cdef BagItem* item = items_of(place[0])
        cdef int order
        if place[0].count:
            if self.by_time:
                order = 1 if word >= item.word else -1
            else:
                order = compare_decimals(cell, &item.cell) if self.decimal else compare_text(cell, &item.cell)
            if order <= 0 if self.highest else order >= 0:
                return 0
            disown(&self.usage, &item.cell)
        own(&self.usage, &item.cell, cell)
        item.word = word
        place[0].count = 1
        return 0

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell nothing = null_cell()
        return self.cells.write(&nothing if bag == NULL else &items_of(bag).cell, NULL, 1)
