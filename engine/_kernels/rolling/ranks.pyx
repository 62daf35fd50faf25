"""Computes, over bounded frames, the aggregates that need the frame's values in order.

The values form a treap whose nodes are the rows' scratch words. Each node knows the size of its subtree, so that a row
is added, removed or found by its rank in logarithmic time.
"""
cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from engine._kernels.aggregates.numbers cimport between, percentile_rank, rounded
from engine._kernels.aggregates.orders cimport AS_REAL, Ordering, compare_cells
from engine._kernels.base.arithmetic cimport as_bits, as_real
from engine._kernels.keys.cells cimport Cell, CellWriter, process_salt, scramble
from engine._kernels.rolling.frames cimport LINKED, Aggregator, FrameLane, Move, cell_in, is_present


cdef struct Node:
    uint32_t left, right, size, priority


cdef class Ranked(Aggregator):
    """Keeps the rows that have both values in order of `by`, and then of arrival. The state is a link to the root."""
    cdef Ordering ordering
    cdef bint descends
    cdef uint64_t salt

    def __init__(self, FrameLane lane not None, FrameLane by not None, Ordering ordering, bint descends):
        Aggregator.__init__(self, lane, 1, 2, 1)
        self.by, self.ordering, self.descends, self.salt = by, ordering, descends, process_salt()

    @cython.final
    cdef inline Node* node(self, const Move* move, uint32_t link) noexcept nogil:
        return <Node*>(self.entry(move, link) + self.scratch)

    @cython.final
    cdef inline uint32_t size(self, const Move* move, uint32_t link) noexcept nogil:
        return self.node(move, link).size if link else 0

    @cython.final
    cdef inline bint precedes(self, const Move* move, uint32_t one, uint32_t other) noexcept nogil:
        cdef Cell a = cell_in(self.by.place, self.entry(move, one)), b = cell_in(self.by.place, self.entry(move, other))
        cdef int order = compare_cells(self.ordering, &a, &b)
        return <int32_t>((one - other) << 1) < 0 if order == 0 else (order < 0) != self.descends

    @cython.final
    cdef uint32_t split(
        self, const Move* move, uint32_t tree, uint32_t at, uint32_t* before, uint32_t* after
    ) noexcept nogil:
        """Split a tree into the rows before `at` and those after it. Return the number of the former."""
        cdef uint32_t below, moved
        if not tree:
            before[0] = after[0] = 0
            return 0
        cdef Node* node = self.node(move, tree)
        if self.precedes(move, tree, at):
            before[0], below = tree, self.size(move, node.left) + 1
            node.size = below + self.split(move, node.right, at, &node.right, after)
            return node.size
        after[0] = tree
        moved = self.split(move, node.left, at, before, &node.left)
        node.size -= moved
        return moved

    @cython.final
    cdef void insert(self, const Move* move, uint32_t* link, uint32_t row) noexcept nogil:
        cdef Node* own = self.node(move, row)
        cdef Node* node
        own.priority = scramble(row + self.salt)
        while link[0] and self.node(move, link[0]).priority > own.priority:
            node = self.node(move, link[0])
            node.size += 1
            link = &node.left if self.precedes(move, row, link[0]) else &node.right
        own.size = self.size(move, link[0]) + 1
        self.split(move, link[0], row, &own.left, &own.right)
        link[0] = row

    @cython.final
    cdef void remove(self, const Move* move, uint32_t* link, uint32_t row) noexcept nogil:
        cdef uint32_t left = self.node(move, row).left, right = self.node(move, row).right
        cdef Node* node
        while link[0] != row:
            node = self.node(move, link[0])
            node.size -= 1
            link = &node.left if self.precedes(move, row, link[0]) else &node.right
        while left and right:
            if self.node(move, left).priority > self.node(move, right).priority:
                link[0], node = left, self.node(move, left)
                node.size += self.size(move, right)
                link, left = &node.right, node.right
            else:
                link[0], node = right, self.node(move, right)
                node.size += self.size(move, left)
                link, right = &node.left, node.left
        link[0] = left | right

    @cython.final
    cdef inline bint counts(self, const Move* move, uint32_t row) noexcept nogil:
        return is_present(self.lane.place, self.entry(move, row)) and is_present(self.by.place, self.entry(move, row))

    @cython.final
    cdef uint32_t update(self, const Move* move) noexcept nogil:
        """Follow one move, and return the root."""
        cdef uint32_t* root = <uint32_t*>(move.record + self.state)
        cdef uint32_t row = move.old_end
        while row != move.end:
            if self.counts(move, row):
                self.insert(move, root, row | LINKED)
            row += 1
        row = move.old_start
        while row != move.start:
            if self.counts(move, row):
                self.remove(move, root, row | LINKED)
            row += 1
        return root[0]


@cython.final
cdef class Quantiles(Ranked):
    """Gives a quantile of doubles: interpolated if it `is_exact`, and otherwise as `RoundedQuantile` does."""
    cdef double share
    cdef bint is_exact

    def __init__(self, FrameLane lane not None, double share, bint is_exact):
        if not 0 <= share <= 1:
            raise ValueError("a share lies between 0 and 1")
        Ranked.__init__(self, lane, lane, AS_REAL, False)
        self.share, self.is_exact = share, is_exact

    cdef uint64_t value_at(self, const Move* move, uint32_t tree, uint32_t rank) noexcept nogil:
        cdef uint32_t below = self.size(move, self.node(move, tree).left)
        while rank != below:
            if rank < below:
                tree = self.node(move, tree).left
            else:
                tree, rank = self.node(move, tree).right, rank - below - 1
            below = self.size(move, self.node(move, tree).left)
        return self.entry(move, tree)[self.lane.place.value]

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out = self.claim(0, count)
        cdef const Move* move
        cdef uint32_t root, at
        cdef double position, above
        cdef Py_ssize_t i
        for i in range(count):
            move = &moves[i]
            root = self.update(move)
            if not root:
                out[i] = 0
            elif not self.is_exact:
                out[i] = rounded(self.value_at(move, root, percentile_rank(self.share, self.size(move, root)) - 1))
            else:
                position = self.share * (self.size(move, root) - 1)
                at = <uint32_t>position
                out[i] = self.value_at(move, root, at)
                if position > at:
                    above = as_real(self.value_at(move, root, at + 1))
                    out[i] = as_bits(between(as_real(out[i]), above, position - at))

    def take(self):
        """Return the results twice, since the two accumulators give theirs in different places."""
        return Aggregator.take(self) * 2


@cython.final
cdef class TopValues(Ranked):
    """Gives the values of the `n` rows with the highest `by`, in the form of `ChosenBy.take`."""
    cdef CellWriter items

    def __init__(self, FrameLane lane not None, FrameLane by not None, Ordering ordering, uint32_t n):
        Ranked.__init__(self, lane, by, ordering, True)
        self.items, self.most_items = CellWriter([lane.size]), n

    cdef int64_t write_first(self, const Move* move, uint32_t tree, int64_t most) except -1 nogil:
        """Write the values of at most so many rows of a tree, in order, and return their number."""
        cdef Cell cell
        if not tree or not most:
            return 0
        cdef int64_t written = self.write_first(move, self.node(move, tree).left, most)
        if written == most:
            return written
        cell = cell_in(self.lane.place, self.entry(move, tree))
        self.items.write(&cell, NULL, 1)
        return written + 1 + self.write_first(move, self.node(move, tree).right, most - written - 1)

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* lengths = self.claim(0, count)
        cdef Py_ssize_t i
        for i in range(count):
            lengths[i] = self.write_first(&moves[i], self.update(&moves[i]), self.most_items)

    cdef int64_t output_bytes(self) noexcept nogil:
        return self.items.size()

    def take(self):
        return [Aggregator.take(self)[0], None, None, self.items.take()[0]]
