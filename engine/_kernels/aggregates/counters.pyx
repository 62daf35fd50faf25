"""Keeps the counter readings for `increase`, so that a window that fires again need not reread them all."""
cimport cython
from libc.math cimport INFINITY, floor
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove

from engine._kernels.aggregates.bags cimport (
    FEWEST_TO_INDEX, RESULTS_BEFORE_INDEX, Bag, BagAccumulator, BagItem, first_run, items_of,
)
from engine._kernels.base.arithmetic cimport as_bits, as_real
from engine._kernels.base.memory cimport Spool
from engine._kernels.keys.cells cimport Cell, word_cell


# This struct occupies a bag's last item, which `BagAccumulator` sees as unused.
cdef struct RunningTotal:
    uint64_t total      # the increase of the first `summed` readings, as a word of their type
    uint64_t unused     # overlaps an item's `cell.high`, so it must stay 0
    uint32_t summed     # this many readings lie in two runs sorted by time: see `first_run`
    uint32_t results    # the number of results so far, up to RESULTS_BEFORE_INDEX, or else GIVEN_UP


cdef enum:
    GIVEN_UP = RESULTS_BEFORE_INDEX + 1


cdef inline RunningTotal* running_total(Bag* bag) noexcept nogil:
    """Return the running total of a bag, whose capacity must be over FEWEST_TO_INDEX."""
    return <RunningTotal*>(items_of(bag) + bag.capacity - 1)


cdef inline size_t count_up_to(const BagItem* items, size_t count, int64_t time) noexcept nogil:
    cdef size_t low = 0, middle
    while low < count:
        middle = (low + count) // 2
        if items[middle].word <= time:
            low = middle + 1
        else:
            count = middle
    return low


@cython.final
cdef class CounterReadings(BagAccumulator):
    """Keeps each value with its time. A result is the list of values in time order, as for `Collection`.

    A large window that keeps firing also maintains a running increase. Its result is then the list [0, increase], which
    has the same increase. That needs finite, non-negative readings, so that the total only grows and no digits cancel.
    For other readings, the result stays the whole list.
    """
    cdef bint real, saves_words, may_round

    def __init__(self, bint real, bint saves_words, bint may_round):
        """`saves_words` says that the saved type has 64 bits, and so can hold an increase.

        Without `may_round`, floats are added up here only while that is exact. A changelog must withdraw the very
        value that it gave, and a restored window adds its readings up in another order.
        """
        BagAccumulator.__init__(self, 8)
        self.real, self.saves_words, self.may_round = real, saves_words, may_round

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        cdef Bag* old = slot[0]
        cdef uint64_t needed = more + (0 if old == NULL else old.count)
        if old != NULL and needed + (old.capacity > FEWEST_TO_INDEX) <= old.capacity:
            return 0
        if old != NULL:
            needed = max(needed, old.capacity + <uint64_t>old.capacity // 2 + 2)
        slot[0] = self.new_bag(needed + (needed > FEWEST_TO_INDEX))
        if old != NULL:
            slot[0].count = old.count
            memcpy(items_of(slot[0]), items_of(old), old.count * sizeof(BagItem))
            if old.capacity > FEWEST_TO_INDEX:
                running_total(slot[0])[0] = running_total(old)[0]
            old.count = 0
            self.free_bag(&old)

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        self.make_room(slot, 1)
        items_of(slot[0])[slot[0].count] = BagItem(word_cell(cell.low), word)
        slot[0].count += 1

    cdef inline bint is_usable(self, uint64_t word) noexcept nogil:
        """Return whether a reading or total is in the range where the running total stays correct."""
        if word >> 63:
            return False
        if not self.real:
            return True
        if self.may_round:
            return as_real(word) < INFINITY
        return as_real(word) < 2.0 ** 52 and as_real(word) == floor(as_real(word))

    cdef inline uint64_t plus_rise(
        self, uint64_t total, const BagItem* earlier, const BagItem* later, int sign
    ) noexcept nogil:
        """Add `sign` times the increase between two adjacent readings to `total`. A drop counts as a reset to 0."""
        if earlier == NULL or later == NULL:
            return total
        # Non-negative floats sort like their bits, so this comparison serves both types.
        cdef uint64_t start = earlier.cell.low if earlier.cell.low <= later.cell.low else 0
        if self.real:
            return as_bits(as_real(total) + sign * (as_real(later.cell.low) - as_real(start)))
        return total + <uint64_t><int64_t>sign * (later.cell.low - start)

    cdef bint sum_all(self, Bag* bag) except -1 nogil:
        """Recompute the running total from scratch. Return False if the readings do not allow one."""
        cdef RunningTotal* running = running_total(bag)
        cdef BagItem* items = items_of(bag)
        cdef uint32_t i
        self.sort_by_word(bag)
        running.total, running.summed = 0, bag.count
        for i in range(bag.count):
            running.total = self.plus_rise(running.total, items + i - 1 if i else NULL, items + i, 1)
            if not (self.is_usable(items[i].cell.low) and self.is_usable(running.total)):
                return False
        return True

    cdef bint sum_next(self, Bag* bag) noexcept nogil:
        """Insert the next reading into the second run and update the total. Return False if it is not usable."""
        cdef RunningTotal* running = running_total(bag)
        cdef size_t split = first_run(running.summed), rest = running.summed - split
        cdef BagItem* first = items_of(bag)
        cdef BagItem* second = first + split
        cdef BagItem item = first[running.summed]
        # Among readings with equal times, those of the first run arrived earlier.
        cdef size_t i = count_up_to(first, split, item.word), j = count_up_to(second, rest, item.word)
        cdef BagItem* before = first + i - 1 if i else NULL
        cdef BagItem* after = first + i if i < split else NULL
        if j and (before == NULL or second[j - 1].word >= before.word):
            before = second + j - 1
        if j < rest and (after == NULL or second[j].word < after.word):
            after = second + j
        running.total = self.plus_rise(self.plus_rise(running.total, before, after, -1), before, &item, 1)
        if not (self.is_usable(item.cell.low) and self.is_usable(running.total)):
            return False
        running.total = self.plus_rise(running.total, &item, after, 1)
        memmove(second + j + 1, second + j, (rest - j) * sizeof(BagItem))
        second[j] = item
        running.summed += 1
        return self.is_usable(running.total)

    cdef bint has_total(self, Bag* bag) except -1 nogil:
        """Count a result. If the window has fired often enough, update its running total and return True."""
        if bag == NULL or bag.count <= FEWEST_TO_INDEX:
            return False
        cdef RunningTotal* running = running_total(bag)
        cdef bint is_good = True
        if running.results != RESULTS_BEFORE_INDEX:
            running.results += running.results < RESULTS_BEFORE_INDEX
            return False
        if first_run(running.summed) != first_run(bag.count):
            is_good = self.sum_all(bag)
        while is_good and running.summed < bag.count:
            is_good = self.sum_next(bag)
        if not is_good:
            running.results = GIVEN_UP
        return is_good

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        cdef Bag* bag = self.bag_at(source)[0]
        cdef Cell reading = word_cell(0)
        if not (self.saves_words and self.has_total(bag)):
            return self.merge(&target, &source, 1)
        self.add(self.bag_at(target), &reading, items_of(bag).word)
        reading = word_cell(running_total(bag).total)
        return self.add(self.bag_at(target), &reading, items_of(bag).word)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell reading = word_cell(0)
        if not self.has_total(bag):
            self.sort_by_word(bag)
            return self.write_state(bag)
        self.write_item(&reading, 0)
        reading = word_cell(running_total(bag).total)
        self.write_item(&reading, 0)
        return (<Spool>self.borrowed[0]).repeat(2, 1)
