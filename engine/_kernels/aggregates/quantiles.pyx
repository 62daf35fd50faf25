"""Computes exact quantiles. A window's first results use quickselect, and later ones keep the values sorted."""
import numpy as np

cimport cython
from libc.stdint cimport UINT32_MAX, int64_t, uint32_t, uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memmove

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.aggregates.bags cimport (
    FEWEST_TO_INDEX, RESULTS_BEFORE_INDEX, Bag, BagAccumulator, first_run, items_of,
)
from engine._kernels.aggregates.numbers cimport between
from engine._kernels.base.arithmetic cimport as_bits, as_real, rank_to_real, real_to_rank, unlikely
from engine._kernels.base.memory cimport Spool, duplicate, refuse, release
from engine._kernels.keys.cells cimport Cell, scramble, word_cell


# These bags have an item count of 0. Their item space holds this header, followed by one word for each value.
cdef struct RanksHeader:
    uint32_t count
    # Values up to RESULTS_BEFORE_INDEX count the results so far. From FEWEST_TO_INDEX on, this is the number of words
    # in the sorted runs. UINT32_MAX marks a copied result, whose words are (tag, quantile) pairs.
    uint32_t ordered


cdef inline RanksHeader* header_of(const Bag* bag) noexcept nogil:
    return <RanksHeader*>items_of(bag)


cdef inline bint is_copy(const Bag* bag) noexcept nogil:
    return bag != NULL and header_of(bag).ordered == UINT32_MAX


cdef inline uint64_t tag_of(double share) noexcept nogil:
    """Return the word that marks a copied result's quantile for `share`. Ordinary values are saved with 0."""
    return as_bits(share) + 1


cdef inline uint64_t* ranks_of(const Bag* bag) noexcept nogil:
    return <uint64_t*>items_of(bag) + 1


cdef inline uint64_t count_of(const Bag* bag) noexcept nogil:
    return 0 if bag == NULL else header_of(bag).count


cdef inline uint64_t* claim(Bag* bag, uint64_t more) noexcept nogil:
    """Append `more` words and return them for the caller to fill. The bag must have room."""
    header_of(bag).count += more
    return ranks_of(bag) + header_of(bag).count - more


cdef inline size_t put_first(uint64_t* words, size_t count, uint64_t bound) noexcept nogil:
    """Move the words below `bound` to the front, without branching, and return their number."""
    cdef size_t i, below = 0
    cdef uint64_t word
    for i in range(count):
        word, words[i] = words[i], words[below]
        words[below] = word
        below += word < bound
    return below


cdef void select(uint64_t* words, size_t count, size_t wanted, uint64_t seed) noexcept nogil:
    """Quickselect: put the word of rank `wanted` at that index, with none higher before it or lower after it."""
    cdef uint64_t a, b, c, pivot
    cdef size_t below
    while count > 1:
        seed = scramble(seed + count)
        a, b = words[(seed & 0xFFFFFFFFULL) * count >> 32], words[(seed >> 32) * count >> 32]
        c = words[count // 2]
        pivot = max(min(a, b), min(max(a, b), c))
        below = put_first(words, count, pivot)
        if wanted < below:
            count = below
            continue
        if below == 0:
            # No rank is UINT64_MAX, so `pivot + 1` cannot overflow. This separates the words that equal the pivot.
            below = put_first(words, count, pivot + 1)
            if wanted < below:
                return
        words, count, wanted = words + below, count - below, wanted - below


cdef int compare_words(const void* a, const void* b) noexcept nogil:
    return ((<uint64_t*>a)[0] > (<uint64_t*>b)[0]) - ((<uint64_t*>a)[0] < (<uint64_t*>b)[0])


cdef inline size_t count_up_to(const uint64_t* words, size_t count, uint64_t bound) noexcept nogil:
    cdef size_t low = 0, middle
    while low < count:
        middle = (low + count) // 2
        if words[middle] <= bound:
            low = middle + 1
        else:
            count = middle
    return low


cdef uint64_t word_at(const uint64_t* words, size_t count, size_t wanted) noexcept nogil:
    """Return the word of rank `wanted` among words that lie in two sorted runs."""
    cdef size_t split = first_run(count), taken = wanted + 1, middle
    cdef const uint64_t* second = words + split
    # The search is for how many of the `taken` lowest words lie in the second run.
    cdef size_t low = taken - min(taken, split), high = min(taken, count - split)
    while low < high:
        middle = (low + high) // 2
        if second[middle] < words[taken - middle - 1]:
            low = middle + 1
        else:
            high = middle
    return max(second[low - 1] if low else 0, words[taken - low - 1] if low < taken else 0)


cdef double ordered_quantile(const Bag* bag, double share) noexcept nogil:
    cdef double position = share * (count_of(bag) - 1)
    cdef size_t at = <size_t>position
    cdef double value = as_real(rank_to_real(word_at(ranks_of(bag), count_of(bag), at)))
    if position > at:
        return between(value, as_real(rank_to_real(word_at(ranks_of(bag), count_of(bag), at + 1))), position - at)
    return value


@cython.final
cdef class ExactQuantiles(BagAccumulator):
    """Keeps every value in 8 bytes. A group's result is one word for each of `shares`, which must ascend."""
    cdef const double[::1] shares

    def __init__(self, shares):
        BagAccumulator.__init__(self, 8)
        self.shares = np.array(shares, np.float64)

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        cdef Bag* old = slot[0]
        cdef uint64_t count = count_of(old)
        if old == NULL or count + more >= 3 * <uint64_t>old.capacity:
            if count + more > UINT32_MAX // 2:
                refuse("one window holds more than a billion values")
            slot[0] = self.new_bag(max(count + more, 2 * count) // 3 + 1)
            if old != NULL:
                memcpy(items_of(slot[0]), items_of(old), 8 * (count + 1))
                self.free_bag(&old)

    cdef inline int append(self, Bag** slot, uint64_t bits) except -1 nogil:
        if unlikely(slot[0] == NULL or count_of(slot[0]) + 1 >= 3 * <uint64_t>slot[0].capacity):
            self.make_room(slot, 1)
        claim(slot[0], 1)[0] = real_to_rank(bits)

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        if word == 0:
            return self.append(slot, cell.low)
        self.make_room(slot, 2)
        claim(slot[0], 1)[0] = word
        header_of(slot[0]).ordered = UINT32_MAX
        return self.append(slot, cell.low)

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(chunk.count):
            if chunk.groups[i]:
                self.append(self.bag_at(chunk.groups[i]), chunk.words[i])

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef int64_t effort = 0
        cdef Py_ssize_t i
        for i in range(count):
            source = self.bag_at(sources[i])[0]
            if count_of(source):
                self.make_room(self.bag_at(targets[i]), count_of(source))
                memcpy(claim(self.bag_at(targets[i])[0], count_of(source)), ranks_of(source), 8 * count_of(source))
                effort += 8 * count_of(source)
                if is_copy(source):
                    header_of(self.bag_at(targets[i])[0]).ordered = UINT32_MAX
        return effort

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        cdef Bag* bag = self.bag_at(source)[0]
        cdef Py_ssize_t number
        cdef Cell value
        if count_of(bag) < FEWEST_TO_INDEX or header_of(bag).ordered != count_of(bag):
            return self.merge(&target, &source, 1)
        for number in range(self.shares.shape[0]):
            value = word_cell(as_bits(ordered_quantile(bag, self.shares[number])))
            self.add(self.bag_at(target), &value, tag_of(self.shares[number]))
        return 0

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef uint64_t i, width = 2 if is_copy(bag) else 1
        cdef Cell value
        for i in range(count_of(bag) // width):
            value = word_cell(rank_to_real(ranks_of(bag)[width * i + width - 1]))
            self.write_item(&value, ranks_of(bag)[2 * i] if width == 2 else 0)
        return (<Spool>self.borrowed[0]).repeat(count_of(bag) // width, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Py_ssize_t number
        cdef int64_t effort
        if is_copy(bag):
            return self.write_copied(bag)
        if count_of(bag) < FEWEST_TO_INDEX:
            return self.write_selected(bag)
        if header_of(bag).ordered < RESULTS_BEFORE_INDEX:
            header_of(bag).ordered += 1
            return self.write_selected(bag)
        effort = self.put_in_order(bag)
        for number in range(self.shares.shape[0]):
            self.words.repeat(as_bits(ordered_quantile(bag, self.shares[number])), 1)
        return effort

    cdef int64_t write_copied(self, Bag* bag) except -1 nogil:
        """Write a copied result. Each share is found by its tag, since an upgrade may have dropped some shares."""
        cdef Py_ssize_t number
        cdef uint64_t i, bits
        for number in range(self.shares.shape[0]):
            bits = 0
            for i in range(count_of(bag) // 2):
                if ranks_of(bag)[2 * i] == tag_of(self.shares[number]):
                    bits = rank_to_real(ranks_of(bag)[2 * i + 1])
            self.words.repeat(bits, 1)
        return 0

    cdef int64_t put_in_order(self, Bag* bag) except -1 nogil:
        """Merge the words added since the last result into the sorted runs. Return the number of bytes read."""
        cdef uint64_t* words = ranks_of(bag)
        cdef size_t count = count_of(bag), ordered = header_of(bag).ordered
        if ordered < FEWEST_TO_INDEX:
            ordered = 0
        cdef size_t split = first_run(ordered)
        qsort(words + ordered, count - ordered, 8, compare_words)
        self.merge_runs(words + split, ordered - split, count - ordered)
        if first_run(count) != split:
            self.merge_runs(words, split, count - split)
            split = 0
        header_of(bag).ordered = count
        return 8 * (count - split)

    cdef int merge_runs(self, uint64_t* words, size_t first, size_t second) except -1 nogil:
        """Merge two adjacent sorted runs of these lengths in place. The first is longer, so it moves in blocks."""
        if first == 0 or second == 0:
            return 0
        cdef uint64_t* spare = <uint64_t*>duplicate(&self.usage, words + first, 8 * second)
        cdef size_t stay, left = second
        while left:
            left -= 1
            stay = count_up_to(words, first, spare[left])
            memmove(words + stay + left + 1, words + stay, 8 * (first - stay))
            words[stay + left], first = spare[left], stay
        release(&self.usage, spare, 8 * second)

    cdef int64_t write_selected(self, Bag* bag) except -1 nogil:
        cdef uint64_t above, count = count_of(bag)
        cdef size_t at, i, settled = 0
        cdef Py_ssize_t number
        cdef double position, value = 0
        for number in range(self.shares.shape[0]):
            if count:
                position = self.shares[number] * (count - 1)
                at = <size_t>position
                select(ranks_of(bag) + settled, count - settled, at - settled, self.salt)
                settled, value, above = at, as_real(rank_to_real(ranks_of(bag)[at])), ~0ULL
                if position > at:
                    for i in range(at + 1, count):
                        above = min(above, ranks_of(bag)[i])
                    value = between(value, as_real(rank_to_real(above)), position - at)
            self.words.repeat(as_bits(value), 1)
        return 8 * count
