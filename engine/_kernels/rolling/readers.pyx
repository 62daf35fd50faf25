"""Computes, over bounded frames, the aggregates that only read the frame's rows or look values up among them."""
cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.keys.cells cimport Cell, CellWriter, null_cell, process_salt, same, slot_hash
from engine._kernels.rolling.frames cimport LINKED, MOVES, Aggregator, FrameLane, Move, Place, cell_in, is_present


cdef struct Chain:
    uint32_t first, last    # `last` counts only if there is a `first`


cdef struct Links:
    uint32_t head           # the first row of the bucket that has this entry's position
    uint32_t next           # the row after this one in its own bucket


@cython.final
cdef class Counts(Aggregator):
    """Counts the values of a lane that are not null or, given no lane, the rows."""

    def __init__(self, FrameLane lane):
        Aggregator.__init__(self, lane, 1)

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out = self.claim(0, count)
        cdef int mark = 0 if self.lane is None else self.lane.place.mark
        cdef uint32_t first, last
        cdef Py_ssize_t i
        for i in range(count):
            out[i] = <uint32_t>(moves[i].end - moves[i].start)
            if mark and out[i]:
                first = (<uint32_t*>self.entry(&moves[i], moves[i].start))[mark]
                last = (<uint32_t*>self.entry(&moves[i], moves[i].end - 1))[mark]
                out[i] = <uint32_t>(last + 1 - (first & ~1U)) >> 1


@cython.final
cdef class Lags(Aggregator):
    """Gives the value in the first row of each frame that has `rows` rows, as a column of `CellWriter`."""
    cdef CellWriter results
    cdef uint32_t rows

    def __init__(self, FrameLane lane not None, uint32_t rows):
        Aggregator.__init__(self, lane, 0)
        self.rows, self.results = rows, CellWriter([lane.size])

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef Cell[MOVES] cells
        cdef Place place = self.lane.place
        cdef const uint64_t* entry
        cdef Py_ssize_t i
        for i in range(count):
            entry, cells[i] = self.entry(&moves[i], moves[i].start), null_cell()
            if <uint32_t>(moves[i].end - moves[i].start) == self.rows and is_present(place, entry):
                cells[i] = cell_in(place, entry)
        self.results.write(cells, NULL, count)

    cdef int64_t output_bytes(self) noexcept nogil:
        return self.results.size()

    def take(self):
        return self.results.take()


@cython.final
cdef class Lists(Aggregator):
    """Gives each frame's values in order, in the form of `BagAccumulator.take`.

    The rows that have values form a `Chain` through their scratch words, so that a result does not read the nulls.
    """
    cdef CellWriter items

    def __init__(self, FrameLane lane not None):
        Aggregator.__init__(self, lane, 1, 1, 1)
        self.items, self.most_items = CellWriter([lane.size]), 1ULL << 32

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* lengths = self.claim(0, count)
        cdef Py_ssize_t i
        for i in range(count):
            lengths[i] = self.follow_one(&moves[i])

    cdef int64_t follow_one(self, const Move* move) except -1 nogil:
        cdef Place place = self.lane.place
        cdef Chain* chain = <Chain*>(move.record + self.state)
        cdef uint32_t row = move.old_end, link
        cdef int64_t length = 0
        cdef Cell cell
        while row != move.end:
            if is_present(place, self.entry(move, row)):
                self.entry(move, row)[self.scratch] = 0
                if chain.first:
                    self.entry(move, chain.last)[self.scratch] = row | LINKED
                else:
                    chain.first = row | LINKED
                chain.last = row | LINKED
            row += 1
        row = move.old_start
        while row != move.start:
            if chain.first == row | LINKED:
                chain.first = self.entry(move, row)[self.scratch]
            row += 1
        link = chain.first
        while link:
            cell = cell_in(place, self.entry(move, link))
            self.items.write(&cell, NULL, 1)
            link, length = self.entry(move, link)[self.scratch], length + 1
        return length

    cdef int64_t output_bytes(self) noexcept nogil:
        return self.items.size()

    def take(self):
        return [Aggregator.take(self)[0], None, self.items.take()[0]]


@cython.final
cdef class DistinctCounts(Aggregator):
    """Counts distinct values, with a chained hash table that lies in the ring and holds each value's latest row.

    The state is the count plus 1, or 0 if the table must be built again.
    """
    cdef uint64_t salt

    def __init__(self, FrameLane lane not None):
        Aggregator.__init__(self, lane, 1, 1, 1)
        self.salt = process_salt()

    cdef void note_resize(self, uint64_t* record) noexcept nogil:
        record[self.state] = 0

    cdef inline Links* links(self, const Move* move, uint32_t row) noexcept nogil:
        return <Links*>(self.entry(move, row) + self.scratch)

    cdef inline uint32_t* find(self, const Move* move, uint32_t row) noexcept nogil:
        """Return the link to the row in the table that has this row's value, or the empty link that ends its chain."""
        cdef Cell other, cell = cell_in(self.lane.place, self.entry(move, row))
        cdef uint32_t* link = &self.links(move, slot_hash(&cell, self.salt)).head
        while link[0]:
            other = cell_in(self.lane.place, self.entry(move, link[0]))
            if same(&cell, &other):
                break
            link = &self.links(move, link[0]).next
        return link

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out = self.claim(0, count)
        cdef Place place = self.lane.place
        cdef const Move* move
        cdef uint64_t* state
        cdef uint32_t* link
        cdef uint32_t row
        cdef Py_ssize_t i
        for i in range(count):
            move = &moves[i]
            state, row = move.record + self.state, move.old_end
            if not state[0]:
                for row in range(move.mask + 1):
                    self.links(move, row).head = 0
                state[0], row = 1, move.old_start
            while row != move.end:
                if is_present(place, self.entry(move, row)):
                    link = self.find(move, row)
                    state[0] += link[0] == 0
                    self.links(move, row).next = self.links(move, link[0]).next if link[0] else 0
                    link[0] = row | LINKED
                row += 1
            row = move.old_start
            while row != move.start:
                if is_present(place, self.entry(move, row)):
                    link = self.find(move, row)
                    if link[0] == row | LINKED:
                        link[0] = self.links(move, row).next
                        state[0] -= 1
                row += 1
            out[i] = state[0] - 1
