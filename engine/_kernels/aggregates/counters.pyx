"""The readings behind `increase`, kept so that a window that fires again need not go through them all."""
cimport cython
from libc.math cimport INFINITY, floor
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove

from engine._kernels.aggregates.bags cimport (
    FEWEST_TO_INDEX, RESULTS_BEFORE_INDEX, Bag, BagAccumulator, BagItem, first_run, items_of, sort_items,
)
from engine._kernels.base.arithmetic cimport as_bits, as_real
from engine._kernels.base.memory cimport Spool, allocate, release
from engine._kernels.keys.cells cimport Cell, word_cell


# A bag's last place holds this. To `BagAccumulator`, that place is an unused one.
cdef struct RunningTotal:
    uint64_t total      # the increase of the first `summed` readings, as a word of their type
    uint64_t unused     # where an item has `cell.high`, so it stays 0
    uint32_t summed     # these readings lie in two runs, each in order of time: see `first_run`
    uint32_t results    # how many were given, up to RESULTS_BEFORE_INDEX; or GIVEN_UP


cdef enum:
    GIVEN_UP = RESULTS_BEFORE_INDEX + 1


cdef inline RunningTotal* running_total(Bag* bag) noexcept nogil:
    """Only a bag with room for over FEWEST_TO_INDEX items has one."""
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
    """Holds each value with its time. A result is the list of them in order of time, as that of `Collection` is.

    A large window that keeps firing also keeps its increase up to date, and its result is then the list of 0 and
    that increase, which has the same increase. This needs readings that are finite and not negative: the total then
    only grows, so no digits cancel. For other readings, the result stays the whole list.
    """
    cdef bint real, saves_words, may_round

    def __init__(self, bint real, bint saves_words, bint may_round):
        """`saves_words` says that the saved type has 64 bits, and so can hold an increase.

        Without `may_round`, floats are added up here only while that is exact. A changelog must withdraw the very
        value that it gave, and a restored window adds its readings up in another order.
        """
        BagAccumulator.__init__(self, 8)
        self.real, self.saves_words, self.may_round = real, saves_words, may_round

    cdef int expect(self, Bag** place, uint64_t more) except -1 nogil:
        cdef Bag* old = place[0]
        cdef uint64_t needed = more + (0 if old == NULL else old.count)
        if old != NULL and needed + (old.capacity > FEWEST_TO_INDEX) <= old.capacity:
            return 0
        if old != NULL:
            needed = max(needed, old.capacity + <uint64_t>old.capacity // 2 + 2)
        place[0] = self.new_bag(needed + (needed > FEWEST_TO_INDEX))
        if old != NULL:
            place[0].count = old.count
            memcpy(items_of(place[0]), items_of(old), old.count * sizeof(BagItem))
            if old.capacity > FEWEST_TO_INDEX:
                running_total(place[0])[0] = running_total(old)[0]
            old.count = 0
            self.free_bag(&old)
        return 0

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        self.expect(place, 1)
        items_of(place[0])[place[0].count] = BagItem(word_cell(cell.low), word)
        place[0].count += 1
        return 0

    cdef inline bint is_usable(self, uint64_t word) noexcept nogil:
        """Whether a reading or a total is one that the running total can stand."""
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
        """Adds or takes away the step between two neighbours. Usable floats are in the order of their words."""
        if earlier == NULL or later == NULL:
            return total
        cdef uint64_t start = earlier.cell.low if earlier.cell.low <= later.cell.low else 0
        if self.real:
            return as_bits(as_real(total) + sign * (as_real(later.cell.low) - as_real(start)))
        return total + <uint64_t><int64_t>sign * (later.cell.low - start)

    cdef int sort(self, Bag* bag, size_t count) except -1 nogil:
        cdef BagItem* spare = <BagItem*>allocate(&self.usage, count // 2 * sizeof(BagItem))
        sort_items(items_of(bag), spare, count)
        release(&self.usage, spare, count // 2 * sizeof(BagItem))
        return 0

    cdef bint sum_all(self, Bag* bag) except -1 nogil:
        """Works the total out afresh. Gives whether the readings allow that."""
        cdef RunningTotal* running = running_total(bag)
        cdef BagItem* items = items_of(bag)
        cdef uint32_t i
        self.sort(bag, bag.count)
        running.total, running.summed = 0, bag.count
        for i in range(bag.count):
            running.total = self.plus_rise(running.total, items + i - 1 if i else NULL, items + i, 1)
            if not (self.is_usable(items[i].cell.low) and self.is_usable(running.total)):
                return False
        return True

    cdef bint sum_next(self, Bag* bag) noexcept nogil:
        """Moves one more reading into the second run. Among equal times, the first run's readings came earlier."""
        cdef RunningTotal* running = running_total(bag)
        cdef size_t split = first_run(running.summed), rest = running.summed - split
        cdef BagItem* first = items_of(bag)
        cdef BagItem* second = first + split
        cdef BagItem item = first[running.summed]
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
        """Counts one more result, and brings the total up to date if the window has fired often enough for one."""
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
        cdef Bag* bag = self.place(source)[0]
        cdef Cell reading = word_cell(0)
        if not (self.saves_words and self.has_total(bag)):
            return self.merge(&target, &source, 1)
        self.add(self.place(target), &reading, items_of(bag).word)
        reading = word_cell(running_total(bag).total)
        return self.add(self.place(target), &reading, items_of(bag).word)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell reading = word_cell(0)
        if not self.has_total(bag):
            if bag != NULL and bag.count > 1:
                self.sort(bag, bag.count)
            return self.write_state(bag)
        self.write_item(&reading, 0)
        reading = word_cell(running_total(bag).total)
        self.write_item(&reading, 0)
        return (<Spool>self.borrowed[0]).repeat(2, 1)
