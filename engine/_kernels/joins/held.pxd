# `Held` is a ring of the rows of one side of a join. Rows are numbered in order of arrival, and the ring holds those
# from `tail` to `head`. A finished row only loses its `live` bit, and its space is free once `tail` passes it.
#
# Every row has a timer at its own time. Each block of rows knows its earliest timer, and so does each group of blocks,
# so `take_due` skips those that have none due. It tests the rows of a block together.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport ensure, trailing_zeros
from engine._kernels.base.memory cimport Usage


cdef extern from * nogil:
    int count_bits "__builtin_popcountll"(uint64_t bits)


cdef enum:
    BLOCK_ROWS = 64
    GROUP_ROWS = 64 * BLOCK_ROWS
    FIRST_ROW = BLOCK_ROWS      # numbers start here, so that 0 can stand for no row


# Each mask has a bit for each row of the block.
cdef struct Block:
    uint64_t live
    uint64_t timed          # the row's timer has not fired
    uint64_t spent          # no later row can match the row, so its timer is due at once, and it has no record
    int64_t soonest         # at most the earliest time among the timed rows, and UNSET if one may be spent


# A set of the rows of one block.
cdef struct RowSet:
    Py_ssize_t first
    uint64_t bits


cdef inline Py_ssize_t pop_row(RowSet* rows) noexcept nogil:
    """Remove the lowest row from a set that is not empty, and return it."""
    cdef Py_ssize_t row = rows.first + trailing_zeros(rows.bits)
    rows.bits &= rows.bits - 1
    return row


# The arrays share one allocation. A row's place in them is its number & `mask`.
cdef struct Ring:
    void* memory
    size_t size
    Py_ssize_t mask
    char* records           # what the matcher keeps for each row that is not spent
    int64_t* times
    uint64_t* matched       # a bit for each row
    Block* blocks
    RowSet* due
    int64_t* soonest        # by group
    Py_ssize_t group_mask


cdef inline Block* block_of(const Ring* ring, Py_ssize_t row) noexcept nogil:
    return &ring.blocks[<size_t>(row & ring.mask) // BLOCK_ROWS]


cdef inline uint64_t* matched_word(const Ring* ring, Py_ssize_t row) noexcept nogil:
    return &ring.matched[<size_t>(row & ring.mask) // BLOCK_ROWS]


cdef inline uint64_t bit_of(Py_ssize_t row) noexcept nogil:
    return 1ULL << (row & (BLOCK_ROWS - 1))


cdef class Held:
    cdef Usage usage
    cdef Ring ring
    cdef size_t record_size
    cdef readonly Py_ssize_t tail, head, live
    # The last `take_due` left this many sets in `ring.due`, with this many rows in all.
    cdef Py_ssize_t due_sets, due_rows

    cdef inline int64_t time_of(self, Py_ssize_t row) noexcept nogil:
        ensure(self.tail <= row < self.head)
        return self.ring.times[row & self.ring.mask]

    cdef inline bint is_live(self, Py_ssize_t row) noexcept nogil:
        return row >= self.tail and block_of(&self.ring, row).live & bit_of(row) != 0

    cdef inline bint is_matched(self, Py_ssize_t row) noexcept nogil:
        ensure(self.tail <= row < self.head)
        return matched_word(&self.ring, row)[0] & bit_of(row) != 0

    cdef inline void set_matched(self, Py_ssize_t row) noexcept nogil:
        ensure(self.tail <= row < self.head)
        matched_word(&self.ring, row)[0] |= bit_of(row)

    cdef inline void finish(self, Py_ssize_t row) noexcept nogil:
        """Finish a live row whose timer has fired."""
        ensure(self.is_live(row))
        block_of(&self.ring, row).live ^= bit_of(row)
        self.live -= 1

    cdef inline void discard(self, Py_ssize_t row) noexcept nogil:
        """Finish a live row, and cancel its timer."""
        block_of(&self.ring, row).timed &= ~bit_of(row)
        self.finish(row)

    cdef inline void revive(self, Py_ssize_t row) noexcept nogil:
        """Undo `finish`, which the tail must not have moved since."""
        ensure(self.tail <= row < self.head and not self.is_live(row))
        block_of(&self.ring, row).live |= bit_of(row)
        self.live += 1

    cdef inline void finish_all(self, RowSet rows) noexcept nogil:
        ensure(not rows.bits & ~block_of(&self.ring, rows.first).live)
        block_of(&self.ring, rows.first).live ^= rows.bits
        self.live -= count_bits(rows.bits)

    cdef inline RowSet recorded_rows(self, Py_ssize_t first) noexcept nogil:
        """Return the live rows that have a record, in the block that starts at `first`."""
        return RowSet(first, block_of(&self.ring, first).live & ~block_of(&self.ring, first).spent)

    cdef Ring new_ring(self, Py_ssize_t rows) except * nogil
    # Makes room for more rows, and returns whether the ring had to grow. Rows keep their numbers.
    cdef bint reserve(self, Py_ssize_t more) except -1 nogil
    # Adds rows. `may_match` is 0 for each that is spent and 1 for the others, and has 8 more bytes that can be read.
    cdef void append(self, const int64_t* times, const uint8_t* may_match, Py_ssize_t count) noexcept nogil
    # Fires the timers of the spent rows and of those before this time, and lists the rows in `ring.due`, in order.
    cdef void take_due(self, int64_t before) noexcept nogil
    cdef void fire_block(self, Py_ssize_t first, int64_t before) noexcept nogil
    cdef void restart_timers(self) noexcept nogil
    cdef void move_tail(self) noexcept nogil
    # Renumbers these live rows from FIRST_ROW on, in a new ring that also has room for `spare` rows.
    cdef int keep(self, const int32_t* rows, Py_ssize_t count, Py_ssize_t spare) except -1 nogil
