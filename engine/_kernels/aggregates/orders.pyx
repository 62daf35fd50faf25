"""Implements the accumulator for `min_by` and `max_by`."""
cimport cython
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.aggregates.bags cimport Bag, BagAccumulator, BagItem, items_of
from engine._kernels.base.memory cimport refuse
from engine._kernels.keys.cells cimport Cell, CellWriter, copy_cell, free_cell, length_of, null_cell


@cython.final
cdef class ChosenBy(BagAccumulator):
    """Keeps two items, each with the row's time: the lane's extreme value, and the partner column's in that row.

    The two values have `by_size` and `size` bytes, and both are saved as variable-length bytes.
    """
    cdef bint highest
    cdef Ordering ordering
    cdef Py_ssize_t sizes[2]
    cdef CellWriter results

    def __init__(self, Py_ssize_t by_size, Py_ssize_t size, Ordering ordering, bint highest):
        BagAccumulator.__init__(self, -1)
        self.sizes[0], self.sizes[1], self.ordering, self.highest = by_size, size, ordering, highest
        self.results = CellWriter([size])

    cdef int offer(self, Bag** slot, const Cell* by, const Cell* value, int64_t time) except -1 nogil:
        cdef BagItem* items
        cdef int order
        if slot[0] != NULL and slot[0].count == 2:
            items = items_of(slot[0])
            order = compare_cells(self.ordering, by, &items.cell)
            if time >= items.word if order == 0 else (order > 0) != self.highest:
                return 0
        if slot[0] != NULL:
            free_cell(&self.usage, &items_of(slot[0])[0].cell)
            free_cell(&self.usage, &items_of(slot[0])[1].cell)
            slot[0].count = 0
        self.add(slot, by, time)
        return self.add(slot, value, time)

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        if slot[0] == NULL:
            slot[0] = self.new_bag(2)
        cdef uint32_t count = slot[0].count
        if count == 2 or self.sizes[count] >= 0 and length_of(cell) != <size_t>self.sizes[count]:
            refuse("a saved min_by or max_by value does not have the job's types")
        copy_cell(&self.usage, &items_of(slot[0])[count].cell, cell)
        items_of(slot[0])[count].word = word
        slot[0].count += 1

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(chunk.count):
            if chunk.groups[i]:
                self.offer(self.bag_at(chunk.groups[i]), &chunk.cells[i], &chunk.partners[i], chunk.times[i])

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef Py_ssize_t i
        for i in range(count):
            source = self.bag_at(sources[i])[0]
            if source != NULL and source.count == 2:
                self.offer(
                    self.bag_at(targets[i]), &items_of(source)[0].cell, &items_of(source)[1].cell, items_of(source).word
                )
        return 2 * count * sizeof(BagItem)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell value = items_of(bag)[1].cell if bag != NULL and bag.count == 2 else null_cell()
        self.results.write(&value, NULL, 1)
        return length_of(&value)

    cdef object take(self):
        return [*BagAccumulator.take(self), self.results.take()[0]]
