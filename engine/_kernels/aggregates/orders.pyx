"""Implements the accumulator for `min_by`, `max_by` and `top_k`, which keeps the n best rows of each group.

A row that beats the worst of the n best so far is appended to its group's bag. Once the bag holds half as many again,
it is sorted and cut back to n. The sort is stable, so rows that tie stay in their order of arrival.
"""
cimport cython
from libc.string cimport memcpy

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.base.arithmetic cimport CHUNK, LOOKAHEAD, prefetch, rank_to_real, real_to_rank
from engine._kernels.base.memory cimport Spool, Usage, allocate, refuse, release, resize
from engine._kernels.keys.cells cimport bytes_of, is_long, length_of, null_cell, word_cell


cdef enum:
    MOST_TO_SORT_BY_INSERTION = 16


cdef inline ChosenRow* rows_of(const Bag* bag) noexcept nogil:
    return <ChosenRow*>(bag + 1)


cdef inline size_t bag_bytes(size_t capacity) noexcept nogil:
    return sizeof(Bag) + capacity * sizeof(ChosenRow)


cdef inline size_t cell_bytes(const Cell* cell) noexcept nogil:
    return sizeof(Cell) + (length_of(cell) if is_long(cell) else 0)


cdef uint64_t copy_of(Usage* usage, uint64_t address) except 0 nogil:
    """Copy the cell at this address and its bytes into one block, and return the block's address."""
    cdef const Cell* cell = <const Cell*>address
    cdef Cell* copy = <Cell*>allocate(usage, cell_bytes(cell))
    copy[0] = cell[0]
    if is_long(cell):
        copy.low = <uint64_t>memcpy(copy + 1, bytes_of(cell), length_of(cell))
    return <uint64_t>copy


cdef inline void free_copy(Usage* usage, uint64_t address) noexcept nogil:
    release(usage, <void*>address, cell_bytes(<const Cell*>address))


cdef inline uint64_t rank_of(ChosenBy self, uint64_t word) noexcept nogil:
    return (real_to_rank(word if word << 1 else 0) if self.ordering == AS_REAL else word) ^ self.flip


cdef inline Cell by_of(ChosenBy self, const ChosenRow* row) noexcept nogil:
    if self.ordering >= AS_DECIMAL:
        return (<const Cell*>row.by)[0]
    return word_cell(rank_to_real(row.by ^ self.flip) if self.ordering == AS_REAL else row.by ^ self.flip)


cdef inline Cell value_of(ChosenBy self, const ChosenRow* row) noexcept nogil:
    return word_cell(row.value) if self.size == 8 else (<const Cell*>row.value)[0]


cdef inline bint beats(ChosenBy self, const ChosenRow* row, const ChosenRow* other) noexcept nogil:
    cdef int order
    if self.ordering < AS_DECIMAL:
        return row.time < other.time if row.by == other.by else row.by > other.by
    order = compare_cells(self.ordering, <const Cell*>row.by, <const Cell*>other.by)
    return row.time < other.time if order == 0 else (order > 0) == self.highest


cdef void sort_by_insertion(ChosenBy self, ChosenRow* rows, size_t count) noexcept nogil:
    cdef ChosenRow row
    cdef size_t i, at
    for i in range(1, count):
        row, at = rows[i], i
        while at and beats(self, &row, &rows[at - 1]):
            rows[at] = rows[at - 1]
            at -= 1
        rows[at] = row


cdef void sort_rows(ChosenBy self, ChosenRow* rows, ChosenRow* spare, size_t count) noexcept nogil:
    """Sort rows stably, with the best first. `spare` must have room for half of them."""
    cdef size_t half = count // 2, left = 0, right = half
    if count <= MOST_TO_SORT_BY_INSERTION:
        sort_by_insertion(self, rows, count)
        return
    sort_rows(self, rows, spare, half)
    sort_rows(self, rows + half, spare, count - half)
    if not beats(self, &rows[half], &rows[half - 1]):
        return
    memcpy(spare, rows, half * sizeof(ChosenRow))
    while left < half:
        if right < count and beats(self, &rows[right], &spare[left]):
            rows[left + right - half] = rows[right]
            right += 1
        else:
            rows[left + right - half] = spare[left]
            left += 1


@cython.final
cdef class ChosenBy(BagAccumulator):
    """Keeps the partner column's values in the rows where the lane's value, `by`, is highest or lowest.

    With `n`, a result is a list of up to n values, and otherwise one value. A row is saved as two items of
    variable-length bytes, each with the row's time: `by`, of `by_size` bytes, and then the value, of `size` bytes.
    """

    def __init__(self, Py_ssize_t by_size, Py_ssize_t size, Ordering ordering, bint highest, n=None):
        BagAccumulator.__init__(self, -1)
        self.by_size, self.size, self.ordering, self.highest = by_size, size, ordering, highest
        self.gives_lists, self.n = n is not None, n or 1
        self.flip = (1ULL << 63 if ordering == AS_SIGNED else 0) ^ (0 if highest else ~0ULL)
        self.results = CellWriter([size])

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.capacity):
            ChosenBy.free_bag(self, <Bag**>self.states + group)
        release(&self.usage, self.floors, 0)

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil:
        self.floors = <uint64_t*>resize(&self.usage, self.floors, self.capacity, capacity, 8)
        return BagAccumulator.reserve(self, capacity)

    cdef void drop_rows(self, Bag* bag, uint32_t kept) noexcept nogil:
        """Free all the rows of a bag but the first `kept`."""
        cdef uint32_t i
        if self.ordering >= AS_DECIMAL:
            for i in range(kept, bag.count):
                free_copy(&self.usage, rows_of(bag)[i].by)
        if self.size != 8:
            for i in range(kept, bag.count):
                free_copy(&self.usage, rows_of(bag)[i].value)
        bag.count = min(bag.count, kept)

    cdef void free_bag(self, Bag** slot) noexcept nogil:
        if slot[0] != NULL:
            ChosenBy.drop_rows(self, slot[0], 0)
            release(&self.usage, slot[0], bag_bytes(slot[0].capacity))
            slot[0], self.floors[slot - <Bag**>self.states] = NULL, 0

    cdef int keep_best(self, Bag* bag) except -1 nogil:
        """Sort a bag, and cut it back to n rows."""
        cdef size_t spare_bytes = bag.count // 2 * sizeof(ChosenRow)
        cdef ChosenRow* spare = NULL
        if bag.count > MOST_TO_SORT_BY_INSERTION:
            spare = <ChosenRow*>allocate(&self.usage, spare_bytes)
        sort_rows(self, rows_of(bag), spare, bag.count)
        release(&self.usage, spare, spare_bytes)
        self.drop_rows(bag, self.n)

    cdef int offer(self, uint32_t group, const ChosenRow* row) except -1 nogil:
        """Copy a row into its group's bag, unless n rows are known to beat it."""
        cdef Bag* bag = self.bag_at(group)[0]
        cdef size_t capacity, most = self.n + self.n // 2
        cdef ChosenRow copy = row[0]
        if bag == NULL:
            capacity = min(most, 4)
            self.bag_at(group)[0] = bag = <Bag*>allocate(&self.usage, bag_bytes(capacity))
            bag[0] = Bag(0, capacity)
        elif (self.floors[group] or self.n == bag.count == 1) and not beats(self, row, &rows_of(bag)[self.n - 1]):
            return 0
        if self.ordering >= AS_DECIMAL:
            copy.by = copy_of(&self.usage, row.by)
        if self.size != 8:
            copy.value = copy_of(&self.usage, row.value)
        if self.n == 1:
            self.drop_rows(bag, 0)
        if bag.count == bag.capacity:
            capacity = max(min(most, (4 if bag.count < 16 else 2) * <size_t>bag.count), bag.count + 1)
            self.bag_at(group)[0] = bag = <Bag*>resize(&self.usage, bag, bag_bytes(bag.count), bag_bytes(capacity), 1)
            bag.capacity = capacity
        rows_of(bag)[bag.count] = copy
        bag.count += 1
        if bag.count >= most:
            self.keep_best(bag)
            self.floors[group] = rows_of(bag)[self.n - 1].by if self.ordering < AS_DECIMAL else 1

    cdef int offer_cells(self, uint32_t group, const Cell* by, const Cell* value, int64_t time) except -1 nogil:
        cdef ChosenRow row = ChosenRow(
            rank_of(self, by.low) if self.ordering < AS_DECIMAL else <uint64_t>by,
            time,
            value.low if self.size == 8 else <uint64_t>value,
        )
        return self.offer(group, &row)

    cdef void mark_contenders(
        self, const uint64_t* words, const uint32_t* groups, Py_ssize_t count, uint8_t* wanted
    ) noexcept nogil:
        cdef const uint64_t* floors = self.floors
        cdef uint64_t flip = self.flip
        cdef Py_ssize_t i
        if self.ordering == AS_REAL:
            for i in range(count):
                wanted[i] |= rank_of(self, words[i]) >= floors[groups[i]]
        else:
            for i in range(count):
                wanted[i] |= words[i] ^ flip >= floors[groups[i]]

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(chunk.count):
            prefetch(self.bag_at(chunk.groups[min(i + LOOKAHEAD, chunk.count - 1)])[0])
            if chunk.groups[i]:
                self.offer_cells(chunk.groups[i], &chunk.cells[i], &chunk.partners[i], chunk.times[i])

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef int64_t effort = 0
        cdef Py_ssize_t i, j
        for i in range(count):
            source = self.bag_at(sources[i])[0]
            if source != NULL:
                effort += bag_bytes(source.count)
                for j in range(source.count):
                    self.offer(targets[i], &rows_of(source)[j])
        return effort

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        """Start to load a group's `more` items. A bag grows as rows are offered, so no room is needed."""
        self.loaded_by.high = 0
        if more % 2:
            refuse("a saved min_by, max_by or top_k value lacks its partner")

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        cdef Py_ssize_t size = self.size if self.loaded_by.high else self.by_size
        if size >= 0 and length_of(cell) != <size_t>size:
            refuse("a saved min_by, max_by or top_k value does not have the job's types")
        if not self.loaded_by.high:
            self.loaded_by = cell[0]
            return 0
        self.offer_cells(slot - <Bag**>self.states, &self.loaded_by, cell, word)
        self.loaded_by.high = 0

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef Cell cell
        cdef uint32_t i
        if bag == NULL:
            return (<Spool>self.borrowed[0]).repeat(0, 1)
        self.keep_best(bag)
        for i in range(bag.count):
            cell = by_of(self, &rows_of(bag)[i])
            self.write_item(&cell, rows_of(bag)[i].time)
            cell = value_of(self, &rows_of(bag)[i])
            self.write_item(&cell, rows_of(bag)[i].time)
        return (<Spool>self.borrowed[0]).repeat(2 * <int64_t>bag.count, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell[CHUNK] values
        cdef int64_t before = self.results.size()
        cdef Py_ssize_t i, first, count, total = 0
        if bag != NULL:
            self.keep_best(bag)
            total = bag.count
        for first from 0 <= first < total by CHUNK:
            count = min(CHUNK, total - first)
            for i in range(count):
                values[i] = value_of(self, &rows_of(bag)[first + i])
            self.results.write(values, NULL, count)
        if self.gives_lists:
            (<Spool>self.borrowed[0]).repeat(total, 1)
        elif total == 0:
            values[0] = null_cell()
            self.results.write(values, NULL, 1)
        return self.results.size() - before

    cdef object take(self):
        """Return what a bag accumulator does, and then the values of the results."""
        return [*BagAccumulator.take(self), self.results.take()[0]]
