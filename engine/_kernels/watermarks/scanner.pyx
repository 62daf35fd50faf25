"""Computes watermarks. For each row, the clock advances, the strategy observes it, and the watermark is published."""
import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport UINT32_MAX, int32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from engine._kernels.base.arithmetic cimport (
    CHUNK, END, UNSET, at_least, earlier, is_ordered, later, line_above, next_multiple, prefetch, trailing_zeros,
    unlikely, widen_extent,
)
from engine._kernels.base.columns cimport consecutive, ticks_of
from engine._kernels.base.memory cimport release, resize
from engine._kernels.base.steps cimport TimeStep
from engine._kernels.watermarks.partitions cimport Partition


cdef enum:
    # These are the offsets of the two words that follow a partition's recent times.
    ROWS_SEEN = 0
    LOWEST_IN_BLOCK = 1
    # Up to this many steps are copied out, which costs less than giving the spool a new buffer.
    COPIED_STEPS = 1024
    # The steps of a batch's first rows foretell how many the rest will give.
    SAMPLED_ROWS = 8 * CHUNK

EXACT_ROWS = CHUNK
cdef object empty_array = np.empty, INT64 = np.dtype(np.int64), NO_STEPS = np.empty((0, 3), np.int64)


cdef inline double distance(int64_t start, int64_t end) noexcept:
    return <double><uint64_t>(end - start) if start <= end else -<double><uint64_t>(start - end)


cdef inline void take_row(Partition* partition, int64_t clock, int64_t proposal) noexcept nogil:
    partition.rows += 1
    partition.last_clock = clock
    partition.proposal = max(partition.proposal, proposal)


cdef inline bint raise_to(int64_t value, int64_t* highest, int64_t* out) noexcept nogil:
    """Raise `highest` to `value` and store it in `out`. Return whether `value` was below it."""
    cdef bint is_below = value < highest[0]
    out[0] = highest[0] = max(highest[0], value)
    return is_below


cdef int64_t running_highest(const int64_t* values, Py_ssize_t count, int64_t highest, int64_t* out) noexcept nogil:
    """Write the running maximum to `out`, and return how many values are below an earlier one."""
    cdef int64_t below = 0
    cdef Py_ssize_t first, i
    for first from 0 <= first < count - 7 by 8:
        prefetch(values + first + CHUNK)
        for i in range(8):
            below += raise_to(values[first + i], &highest, out + first + i)
    for i in range(count & -8, count):
        below += raise_to(values[i], &highest, out + i)
    return below


cdef inline void look_up(const uint32_t* table, const uint16_t* codes, Py_ssize_t count, uint32_t* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = table[codes[i]]


cdef inline Py_ssize_t first_above(
    const int64_t* rising, Py_ssize_t low, Py_ssize_t high, int64_t limit
) noexcept nogil:
    cdef Py_ssize_t middle
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if rising[middle] > limit else (middle + 1, high)
    return low


cdef inline Py_ssize_t find_new_highs(
    const int64_t* values, Py_ssize_t count, int64_t* highest, int64_t* below, int32_t* rows
) noexcept nogil:
    """List the rows that set a new maximum, and return their number. Add the out-of-order rows to `below`.

    In a disordered log few rows reach the maximum of the earlier blocks, and only those are examined one by one.
    """
    cdef int64_t high = highest[0], not_below = 0
    cdef Py_ssize_t i, first, kept = 0
    cdef uint64_t candidates
    for first from 0 <= first < count by 64:
        candidates = at_least(values + first, high) if count - first >= 64 else (1ULL << (count - first)) - 1
        while candidates:
            i = first + trailing_zeros(candidates)
            candidates &= candidates - 1
            rows[kept] = i
            kept += values[i] > high
            not_below += values[i] >= high
            high = max(high, values[i])
    highest[0] = high
    below[0] += count - not_below
    return kept


cdef int identify_codes_of_rows(
    Partitions keys, Codebook codebook, Py_ssize_t start, Py_ssize_t stop, uint32_t* numbers
) except -1:
    """Number the keys of a range of rows alone, since a key must not be remembered before its row."""
    cdef const uint16_t* codes = codebook.codes
    cdef Py_ssize_t row
    with nogil:
        memset(numbers, 0xFF, 4 * codebook.count)
        for row in range(start, stop):
            if unlikely(numbers[codes[row]] == UINT32_MAX):
                keys.number(codebook.cells + codes[row], 1, numbers + codes[row])


cdef inline void set_time(Scanner target, Scanner source) noexcept:
    target.watermark, target.clock = source.watermark, source.clock
    target.highest_time, target.highest_arrival = source.highest_time, source.highest_arrival
    target.next_sample, target.next_publication = source.next_sample, source.next_publication


@cython.final
cdef class Scanner:
    def __cinit__(
        self, Generator generator not None, Partitions partitions not None, int64_t interval, int64_t max_hold,
        Py_ssize_t confirm_rows, bint records_clock, int64_t second,
    ):
        self.generator, self.partitions = generator, partitions
        self.interval, self.max_hold = interval, max_hold
        self.confirm_rows, self.records_clock = confirm_rows, records_clock
        self.watermark = self.clock = self.highest_time = self.highest_arrival = UNSET
        self.steps, self.most_bytes = Spool(), END
        self.second, self.next_sample = second, UNSET
        self.older = self.newer = RateSample(UNSET, UNSET)

    def __dealloc__(self):
        release(&self.usage, self.recent, 0)
        release(&self.usage, self.published, 0)

    @property
    def state_bytes(self):
        return self.usage.bytes + self.partitions.usage.bytes + self.generator.usage.bytes

    @property
    def first_clock(self):
        return self.partitions.first_clock

    @property
    def ceiling(self):
        """The upper limit on every partition's watermark at the current clock."""
        return self.generator.ceiling(self.clock)

    @property
    def holder(self):
        """The number of the partition that holds the watermark back, or -1."""
        return -1 if self.by_key else self.partitions.holder(self.clock)

    def set_grain(self, int64_t grain, int64_t phase):
        """Allow the scan to omit steps, given that windows end and expire only at k * grain + phase."""
        if not self.interval:
            self.grain, self.phase = grain, phase % grain

    def take_disorder(self):
        """Return and reset the counts of rows that were out of order, and of rows whose arrival time went back."""
        counts = self.out_of_order, self.arrival_backwards
        self.out_of_order = self.arrival_backwards = 0
        return counts

    def vitals(self):
        """Return the watermark's lag, its rate, and the spread of the partitions, in seconds. Each may be None."""
        cdef RateSample sample = self.newer if min(self.older.watermark, self.older.clock) == UNSET else self.older
        cdef int64_t holder = self.holder, ceiling = self.generator.ceiling(self.clock)
        cdef int64_t highest = min(self.partitions.highest, ceiling)
        cdef int64_t lowest = highest if holder < 0 else min(self.partitions.all[holder].proposal, ceiling)
        lag = rate = spread = None
        if self.watermark == END:
            return lag, rate, spread
        if self.watermark != UNSET and self.clock != UNSET:
            lag = distance(self.watermark, self.clock) / self.second
        if sample.watermark != UNSET and sample.clock != UNSET and sample.clock < self.clock:
            rate = distance(sample.watermark, self.watermark) / distance(sample.clock, self.clock)
        if lowest != UNSET and not self.by_key:
            spread = distance(lowest, highest) / self.second
        return lag, rate, spread

    def make_room(self):
        """Allocate state for the partitions that have been declared."""
        self.reserve()

    cdef int reserve(self) except -1 nogil:
        cdef Py_ssize_t number, capacity = self.partitions.capacity
        cdef int64_t needed = self.usage.bytes + self.partitions.usage.bytes + self.generator.usage.bytes
        if self.confirm_rows > 1:
            needed += 8 * (self.confirm_rows + 2) * (capacity - self.reserved)
        if self.by_key and self.interval:
            needed += 8 * (capacity - self.reserved)
        if unlikely(needed > self.most_bytes):
            raise OverflowError(needed)
        if capacity > self.reserved:
            self.generator.reserve(capacity)
            if self.confirm_rows > 1:
                self.recent = <int64_t*>resize(
                    &self.usage, self.recent, self.reserved, capacity, 8 * (self.confirm_rows + 2)
                )
            if self.by_key and self.interval:
                self.published = <int64_t*>resize(&self.usage, self.published, self.reserved, capacity, 8)
                for number in range(self.reserved, capacity):
                    self.published[number] = UNSET
            self.reserved = capacity

    cdef void confirm(self, const Observation* observation, int64_t* seen) noexcept nogil:
        """Set `seen` to the minimum of each row's partition's last n times, in amortized O(1) per row.

        Times are kept in blocks of n. A full block is replaced by its suffix minima, and the next block overwrites it.
        The last n rows are then a prefix of the new block and a suffix of the old one.
        """
        cdef Py_ssize_t i, j, at, n = self.confirm_rows
        cdef int64_t* block
        cdef int64_t* tally
        for i in range(observation.count):
            block = self.recent + observation.partitions[i] * (n + 2)
            tally = block + n
            at = tally[ROWS_SEEN] % n
            block[at] = observation.times[i]
            tally[LOWEST_IN_BLOCK] = min(tally[LOWEST_IN_BLOCK], block[at]) if at else block[at]
            tally[ROWS_SEEN] += 1
            if at == n - 1:
                for j in range(n - 2, -1, -1):
                    block[j] = min(block[j], block[j + 1])
                seen[i] = block[0]
            else:
                seen[i] = min(tally[LOWEST_IN_BLOCK], block[at + 1]) if tally[ROWS_SEEN] > n else UNSET

    cdef int record(self, int64_t row) except -1 nogil:
        (<TimeStep*>self.steps.claim(sizeof(TimeStep)))[0] = TimeStep(row, self.watermark, self.clock)

    cdef int publish(self, int64_t row) except -1 nogil:
        """Recompute the watermark. If it rose, record a step and return True."""
        cdef int64_t holder = -1 if self.by_key else self.partitions.holder(self.clock)
        cdef int64_t ceiling = min(self.generator.ceiling(self.clock), END - 1)
        cdef int64_t highest = min(self.partitions.highest, ceiling)
        cdef int64_t watermark = highest if holder < 0 else min(self.partitions.all[holder].proposal, ceiling)
        if self.by_key:
            watermark = UNSET
        if self.max_hold != END:
            watermark = max(watermark, earlier(highest, self.max_hold))
        if watermark <= self.watermark:
            return False
        self.watermark = watermark
        self.record(row)
        return True

    cdef int move_clock(self, int64_t row, int64_t clock) except -1 nogil:
        cdef bint first = self.clock == UNSET, recorded = False
        if unlikely(clock >= self.next_sample):
            self.older = self.newer
            self.newer = RateSample(self.watermark, self.clock)
            self.next_sample = next_multiple(clock, 60 * self.second)
        self.clock = clock
        if first:
            self.partitions.first_clock = clock
        elif not self.interval or clock >= self.next_publication:
            recorded = self.publish(row)
        if self.interval and (first or clock >= self.next_publication):
            self.next_publication = next_multiple(clock, self.interval)
        if self.records_clock and not recorded:
            self.record(row)

    cdef int apply_rows(self, int64_t base, const Observation* observation, const int64_t* proposals) except -1 nogil:
        cdef bint only_idleness_moves = not self.interval and self.generator.ceiling(self.clock) == END
        cdef Py_ssize_t i = 0
        self.partitions.holder(self.clock)  # from here on, the top of the heap is the holder
        while True:
            i = self.apply_quiet_rows(base, i, observation, proposals, only_idleness_moves)
            if i == observation.count:
                return 0
            self.apply_row(base + i, observation.partitions[i], observation.clocks[i], proposals[i])
            i += 1

    cdef int apply_row(self, int64_t row, uint32_t number, int64_t clock, int64_t proposal) except -1 nogil:
        """Apply one row's clock and proposal. This is the general rule, which the other methods shortcut."""
        cdef Partition* partition = &self.partitions.all[number]
        if clock > self.clock:
            self.move_clock(row, clock)
        # Publishing again gives the same watermark unless the clock, the lowest partition or the highest has moved.
        cdef bint moved = proposal > partition.proposal or not partition.waiting
        self.partitions.highest = max(self.partitions.highest, proposal)
        take_row(partition, clock, proposal)
        if not partition.waiting:
            self.partitions.activate(number)
        return self.publish(row + 1) if moved and not self.interval else 0

    cdef int apply_by_key(self, int64_t base, const Observation* observation, const int64_t* proposals) except -1 nogil:
        """Write each row's per-key watermarks. A strategy that trails the clock acts through the floor instead."""
        cdef int64_t most = END - 1 if self.generator.ceiling(observation.clocks[0]) == END else UNSET
        cdef int64_t* marks = self.marks + 2 * base
        cdef const int64_t* clocks = observation.clocks
        cdef const uint32_t* numbers = observation.partitions
        cdef Partition* keys = self.partitions.all
        cdef Py_ssize_t i, count = observation.count
        cdef int64_t before, lowest = END, highest = self.partitions.highest
        if self.interval:
            for i in range(count):
                if clocks[i] > self.clock:
                    self.move_clock(base + i, clocks[i])
                marks[2 * i] = marks[2 * i + 1] = min(self.publish_key(numbers[i]), most)
                take_row(keys + numbers[i], self.clock, proposals[i])
                self.partitions.highest = max(self.partitions.highest, proposals[i])
            return 0
        for i in range(count):
            before = keys[numbers[i]].proposal
            take_row(keys + numbers[i], clocks[i], proposals[i])
            marks[2 * i], marks[2 * i + 1] = min(before, most), min(max(before, proposals[i]), most)
        if self.max_hold == END and not self.records_clock and clocks[count - 1] < self.next_sample:
            # There is no floor, so these rows give no step.
            widen_extent(proposals, count, &lowest, &highest)
            self.partitions.highest, self.clock = highest, clocks[count - 1]
            return 0
        for i in range(count):
            if clocks[i] > self.clock:
                self.move_clock(base + i, clocks[i])
            if proposals[i] > self.partitions.highest:
                self.partitions.highest = proposals[i]
                self.publish(base + i + 1)

    cdef int64_t publish_key(self, uint32_t number) noexcept nogil:
        """Return a key's watermark, publishing its proposal at its first row in each interval of the clock."""
        cdef const Partition* key = self.partitions.all + number
        if next_multiple(max(key.last_clock, self.partitions.first_clock), self.interval) <= self.clock:
            self.published[number] = key.proposal
        return self.published[number]

    cdef int apply_coarsely(
        self, int64_t base, const Observation* observation, const int64_t* proposals, const int64_t* times
    ) except -1 nogil:
        cdef Py_ssize_t i = 0
        while True:
            i = self.skip_rows_within_grain(i, observation, proposals, times)
            if i == observation.count:
                return self.catch_up(base + i) if self.only_lines else 0
            self.catch_up(base + i)
            self.apply_row(base + i, observation.partitions[i], observation.clocks[i], proposals[i])
            i += 1

    cdef Py_ssize_t skip_rows_within_grain(
        self, Py_ssize_t i, const Observation* observation, const int64_t* proposals, const int64_t* times
    ) noexcept nogil:
        """Skip the rows from i on for which no window needs the exact watermark, and return the first that may.

        Windows end and expire only on the grain's boundaries. The watermark cannot reach the next boundary while one
        active partition is below it and none is `max_hold` above it. Only a row before the last boundary can be late or
        fire a window. Until a partition joins or wakes, the lowest active one only rises, so `catch_up` finds the same
        watermark as publishing after every row.
        """
        if i == observation.count:
            return i
        cdef Partition* partitions = self.partitions.all
        cdef Partition* lowest = partitions + self.partitions.active.entries[0].item
        cdef Partition* partition
        cdef int64_t boundary = line_above(self.watermark, self.grain, self.phase)
        cdef int64_t last_boundary = UNSET if self.only_lines else earlier(boundary, self.grain)
        cdef int64_t forcing = END if self.max_hold == END else later(boundary, self.max_hold)
        if self.clock == UNSET or not self.partitions.active.count or lowest.retired or lowest.proposal >= boundary:
            return i
        if boundary == END or self.partitions.highest >= forcing:
            return i
        cdef const uint32_t* numbers = observation.partitions
        cdef const int64_t* clocks = observation.clocks
        cdef int64_t highest = self.partitions.highest
        cdef int64_t last_clock = min(self.next_sample - 1, self.partitions.idle_from(lowest))
        cdef int64_t awake_since = earlier(clocks[observation.count - 1], self.partitions.idle_after)
        cdef Py_ssize_t first = i, stop = observation.count
        if clocks[stop - 1] > last_clock:
            stop = first_above(clocks, i, stop, last_clock)
        while i < stop:
            partition = partitions + numbers[i]
            if unlikely(times[i] < last_boundary or not partition.waiting):
                break
            if unlikely(partition.last_clock < awake_since) and clocks[i] > self.partitions.idle_from(partition):
                break
            if unlikely(proposals[i] >= boundary) and (partition == lowest or proposals[i] >= forcing):
                break
            highest = max(highest, proposals[i])
            take_row(partition, clocks[i], proposals[i])
            i += 1
        if i > first:
            self.partitions.highest, self.clock, self.unpublished = highest, clocks[i - 1], True
        return i

    cdef int catch_up(self, int64_t row) except -1 nogil:
        """Publish the watermark and clock if rows have been skipped since the last step."""
        if self.unpublished and not self.publish(row) and self.records_clock:
            self.record(row)
        self.unpublished = False

    cdef Py_ssize_t apply_quiet_rows(
        self, int64_t base, Py_ssize_t i, const Observation* observation, const int64_t* proposals,
        bint only_idleness_moves,
    ) except -1 nogil:
        """Apply the rows from i on that cannot advance the watermark, and return the first that may."""
        cdef const uint32_t* numbers = observation.partitions
        cdef const int64_t* clocks = observation.clocks
        cdef Partition* partitions = self.partitions.all
        cdef Partition* holder = partitions + self.partitions.active.entries[0].item
        cdef Partition* partition
        cdef int64_t clock = self.clock, last_clock = clock, highest = self.partitions.highest
        cdef int64_t most = END if self.max_hold == END else highest
        cdef Py_ssize_t count = observation.count
        if only_idleness_moves and clock != UNSET and self.partitions.active.count:
            last_clock = min(self.next_sample - 1, self.partitions.idle_from(holder))
        cdef bint records_clock = self.records_clock
        cdef int64_t proposal, watermark = self.watermark
        cdef Py_ssize_t room = count - i if records_clock else 0, kept = 0
        cdef TimeStep* steps = <TimeStep*>self.steps.claim(room * sizeof(TimeStep))
        while i < count:
            partition, proposal = partitions + numbers[i], proposals[i]
            if unlikely(not partition.waiting or proposal > most):
                break
            if unlikely(partition == holder) and proposal > partition.proposal:
                break
            if clocks[i] > clock:
                if unlikely(clocks[i] > last_clock):
                    break
                clock = clocks[i]
                if records_clock:
                    steps[kept] = TimeStep(base + i, watermark, clock)
                    kept += 1
            highest = max(highest, proposal)
            take_row(partition, clock, proposal)
            i += 1
        self.steps.size -= (room - kept) * sizeof(TimeStep)
        self.clock = clock
        self.partitions.highest = highest
        return i

    cdef int apply_single(
        self, Selection rows, const Observation* observation, const int64_t* proposals
    ) except -1 nogil:
        """Do `apply_rows` for a single partition, whose highest proposal is the watermark.

        Which rows advance it is unpredictable, so every row writes a step and only real advances are kept. The
        observation may omit rows that advance nothing.
        """
        cdef Partition* partition = self.partitions.all
        cdef Py_ssize_t i, count = observation.count, most = 2 * count
        cdef TimeStep* steps = <TimeStep*>self.steps.claim(most * sizeof(TimeStep))
        cdef int64_t watermark = self.watermark, clock = self.clock, highest = partition.proposal, proposal
        cdef const int64_t* clocks = observation.clocks
        cdef bint records_clock = self.records_clock
        cdef Py_ssize_t kept = 0
        for i in range(count):
            if records_clock:
                steps[kept] = TimeStep(rows.base + rows.rows[i], watermark, clocks[i])
                kept += clocks[i] > clock
            clock, highest = clocks[i], max(highest, proposals[i])
            proposal = min(highest, END - 1)
            steps[kept] = TimeStep(rows.base + rows.rows[i] + 1, proposal, clock)
            kept += proposal > watermark
            watermark = max(watermark, proposal)
        self.steps.size -= (most - kept) * sizeof(TimeStep)
        self.watermark, self.clock = watermark, clock
        partition.rows += rows.count
        partition.last_clock = clock
        partition.proposal = self.partitions.highest = highest
        return 0 if partition.waiting else self.partitions.activate(0)

    cdef bint apply_highest(
        self, int64_t base, const Observation* observation, const int64_t* proposals
    ) except -1 nogil:
        """Apply all rows in one step, unless the watermark would reach a boundary. Return whether it did so."""
        cdef int32_t last = observation.count - 1
        cdef int64_t lowest = END, highest = UNSET
        widen_extent(proposals, observation.count, &lowest, &highest)
        if highest >= line_above(self.watermark, self.grain, self.phase):
            return False
        cdef Observation last_row = Observation(1, NULL, NULL, observation.clocks + last, NULL)
        self.apply_single(Selection(base, &last, observation.count), &last_row, &highest)
        return True

    cdef int apply_rises(self, int64_t base, const Observation* observation, const int64_t* proposals) except -1 nogil:
        """Do `apply_single` for only the new highest proposals, which suffices if the clock records no steps."""
        cdef int32_t[CHUNK + 1] rows
        cdef int64_t[CHUNK + 1] clocks
        cdef int64_t[CHUNK + 1] highs
        cdef int64_t highest = self.partitions.all[0].proposal, below = 0
        cdef Py_ssize_t i, kept = find_new_highs(proposals, observation.count, &highest, &below, rows)
        rows[kept] = observation.count - 1  # it has the last clock
        for i in range(kept + 1):
            clocks[i], highs[i] = observation.clocks[rows[i]], proposals[rows[i]]
        cdef Observation rises = Observation(kept + 1, NULL, NULL, &clocks[0], NULL)
        return self.apply_single(Selection(base, &rows[0], observation.count), &rises, highs)

    cdef bint scan_new_highs(self, int64_t base, Py_ssize_t count, const int64_t* times) except -1 nogil:
        """Scan only the rows with a new highest time. Return False, doing nothing, if they enter a new minute."""
        cdef int32_t[CHUNK + 1] rows
        cdef int64_t[CHUNK] highs
        cdef int64_t[CHUNK] proposals
        cdef uint32_t[CHUNK] numbers
        cdef int64_t highest = max(self.highest_time, times[0]), below = times[0] < highest
        cdef Py_ssize_t i, kept = 1 + find_new_highs(times + 1, count - 1, &highest, &below, &rows[1])
        rows[0] = -1  # the first row is always seen, and the others were counted from the second
        for i in range(kept):
            rows[i] += 1
        if highest >= self.next_sample:
            return False
        for i in range(kept):
            numbers[i], highs[i] = 0, max(self.highest_time, times[rows[i]])
        self.highest_time = highest
        self.out_of_order += below
        cdef Observation observation = Observation(kept, &numbers[0], &highs[0], &highs[0], NULL)
        self.generator.observe(&observation, proposals)
        self.apply_single(Selection(base, &rows[0], count), &observation, proposals)
        return True

    cdef int scan_span(
        self, int64_t base, Py_ssize_t count, const int64_t* times, const int64_t* arrivals, const int64_t* given,
        int64_t* scratch,
    ) except -1 nogil:
        """Compute the clocks and proposals for `count` rows, and apply them by the fastest method that is valid."""
        cdef int64_t* clocks = scratch
        cdef int64_t* proposals = scratch + count
        cdef int64_t* seen = scratch + 2 * count
        cdef uint32_t* numbers = <uint32_t*>(scratch + 3 * count)
        cdef Observation observation = Observation(count, numbers, times + base, clocks, NULL)
        cdef Py_ssize_t first
        cdef bint clock_is_highest_time = self.clock == self.highest_time
        cdef bint alone = (
            self.partitions.encoder is None and not self.interval and count <= CHUNK
            and self.generator.ceiling(self.clock) == END
        )
        if (
            alone and arrivals == NULL and clock_is_highest_time and self.confirm_rows == 1
            and self.generator.is_past(self.highest_time, self.partitions.all[0].proposal)
            and self.scan_new_highs(base, count, observation.times)
        ):
            return 0
        if given != NULL:
            observation.given = given + base
        if arrivals != NULL:
            arrivals += base
        if self.partitions.encoder is None:
            memset(numbers, 0, 4 * count)
        elif self.codes != NULL:
            look_up(self.coded_partitions, self.codes + base, count, numbers)
        else:
            for first from 0 <= first < count by CHUNK:
                self.partitions.identify(
                    Selection(base + first, consecutive(), min(CHUNK, count - first)), numbers + first
                )
        self.reserve()
        if arrivals == NULL:
            self.out_of_order += running_highest(observation.times, count, self.highest_time, clocks)
            self.highest_time = clocks[count - 1]
        elif not self.only_lines:
            find_new_highs(observation.times, count, &self.highest_time, &self.out_of_order, <int32_t*>clocks)
        if self.confirm_rows > 1:
            self.confirm(&observation, seen)
            observation.times = seen
        if arrivals != NULL and arrivals[0] >= self.clock >= self.highest_arrival and is_ordered(arrivals, count):
            observation.clocks, self.highest_arrival = arrivals, arrivals[count - 1]
        elif arrivals != NULL:
            self.arrival_backwards += running_highest(arrivals, count, self.highest_arrival, clocks)
            self.highest_arrival = clocks[count - 1]
            if self.clock > clocks[0]:
                for first in range(count):
                    clocks[first] = max(clocks[first], self.clock)
        elif self.confirm_rows > 1 or not clock_is_highest_time:
            running_highest(observation.times, count, self.clock, clocks)
        self.generator.observe(&observation, proposals)
        if self.by_key:
            return self.apply_by_key(base, &observation, proposals)
        if alone and observation.clocks[count - 1] < self.next_sample:
            if not self.records_clock and self.watermark >= self.partitions.all[0].proposal:
                if self.only_lines and self.grain and self.apply_highest(base, &observation, proposals):
                    return 0
                return self.apply_rises(base, &observation, proposals)
            return self.apply_single(Selection(base, consecutive(), count), &observation, proposals)
        if self.grain and self.partitions.encoder is not None and self.generator.ceiling(self.clock) == END:
            return self.apply_coarsely(base, &observation, proposals, times + base)
        return self.apply_rows(base, &observation, proposals)

    cdef object scan(
        self, Column times, Column arrivals, tuple names, Codebook codebook, Column given, Py_ssize_t base,
        Py_ssize_t total,
    ):
        """Return the steps for rows `base` to `total`. Every column but `names` is int64 with no nulls."""
        cdef const int64_t* time_ticks = ticks_of(times)
        cdef const int64_t* arrival_ticks = NULL if arrivals is None else ticks_of(arrivals)
        cdef const int64_t* given_ticks = NULL if given is None else ticks_of(given)
        cdef Py_ssize_t span = total - base if self.generator.whole_batches else CHUNK
        cdef int64_t[4 * CHUNK] small
        cdef int64_t[::1] large
        cdef int64_t* scratch = small
        if span > CHUNK:
            large = np.empty(4 * span, np.int64)
            scratch = &large[0]
        cdef uint32_t[::1] coded_partitions
        self.codes = NULL
        if codebook is not None and self.partitions.encoder is not None:
            coded_partitions = np.empty(codebook.count, np.uint32)
            if self.by_key and total - base < times.length:
                identify_codes_of_rows(self.partitions, codebook, base, total, &coded_partitions[0])
            else:
                self.partitions.identify_codes(codebook, &coded_partitions[0])
            self.codes, self.coded_partitions = codebook.codes, &coded_partitions[0]
        if self.partitions.encoder is not None:
            self.partitions.encoder.bind(names)
        cdef Py_ssize_t expected, first = base
        with nogil:
            while base < total:
                self.scan_span(base, min(span, total - base), time_ticks, arrival_ticks, given_ticks, scratch)
                base += span
                # Rows in order give a step each. Growing to that by doubling would cost more than the scan.
                if base - first == SAMPLED_ROWS and self.steps.size > COPIED_STEPS * <Py_ssize_t>sizeof(TimeStep):
                    expected = self.steps.size * ((total - first) * 17 // 16) // SAMPLED_ROWS
                    if base < total and expected > self.steps.capacity:
                        self.steps.grow(expected - self.steps.size)
            self.catch_up(total)
        if self.partitions.encoder is not None:
            self.partitions.encoder.bind(None)
        return self.take_steps()

    cdef object take_steps(self):
        cdef Py_ssize_t count = self.steps.size // sizeof(TimeStep)
        if count == 0:
            return NO_STEPS
        if count > COPIED_STEPS:
            return np.frombuffer(self.steps.take(), np.int64).reshape(-1, 3)
        steps = empty_array((count, 3), INT64)
        cdef Py_buffer view
        PyObject_GetBuffer(steps, &view, PyBUF_WRITABLE)
        memcpy(view.buf, self.steps.data, self.steps.size)
        PyBuffer_Release(&view)
        self.steps.size = 0
        return steps

    cdef Scanner copy(self):
        """Return a copy that shares the generator, which must keep no state. Rows must need no confirming."""
        cdef Scanner twin = Scanner.__new__(
            Scanner, self.generator, self.partitions.copy(), self.interval, self.max_hold, 1, self.records_clock,
            self.second,
        )
        twin.grain, twin.phase, twin.older, twin.newer = self.grain, self.phase, self.older, self.newer
        twin.out_of_order, twin.arrival_backwards = self.out_of_order, self.arrival_backwards
        set_time(twin, self)
        return twin

    cdef bint behaves_like(self, Scanner other) noexcept:
        """Return whether a copy would give the same steps for any further rows. Counts and samples may differ."""
        cdef const Partition* own = self.partitions.all
        cdef const Partition* others = other.partitions.all
        cdef Py_ssize_t number
        if not (
            self.watermark == other.watermark and UNSET != self.clock == other.clock
            and self.highest_time == other.highest_time and self.highest_arrival == other.highest_arrival
            and self.next_sample == other.next_sample and self.next_publication == other.next_publication
            and self.partitions.count == other.partitions.count and self.partitions.highest == other.partitions.highest
        ):
            return False
        for number in range(self.partitions.count):
            if not (
                own[number].proposal == others[number].proposal and own[number].retired == others[number].retired
                and own[number].last_clock == others[number].last_clock
                and self.partitions.idle_from(own + number) == other.partitions.idle_from(others + number)
            ):
                return False
        return True

    cdef int skip_ahead(self, Scanner before, Scanner after) except -1:
        """Take over what some rows did to a copy, which behaved like this scanner `before` them."""
        cdef Partition* own = self.partitions.all
        cdef Py_ssize_t number
        cdef int64_t rows
        self.partitions.copy_active(after.partitions)
        for number in range(self.partitions.count):
            rows = own[number].rows + after.partitions.all[number].rows - before.partitions.all[number].rows
            own[number] = after.partitions.all[number]
            own[number].rows = rows
        self.partitions.highest = after.partitions.highest
        self.out_of_order += after.out_of_order - before.out_of_order
        self.arrival_backwards += after.arrival_backwards - before.arrival_backwards
        # A sample holds the clock from before a move, so those that the rows took are from the present clock on.
        if after.newer.clock >= before.clock:
            self.older = after.older if after.older.clock >= before.clock else self.newer
            self.newer = after.newer
        set_time(self, after)

    def advance_watermark(self, int64_t watermark):
        if watermark > self.watermark:
            self.watermark = watermark
            self.record(0)
        return self.take_steps()

    def advance_clock(self, int64_t clock):
        cdef Partition* partition
        cdef Py_ssize_t number
        cdef bint first = self.clock == UNSET
        if clock > self.clock:
            for number, proposal in self.generator.on_clock(clock):
                if 0 <= number < self.partitions.count:
                    partition = &self.partitions.all[number]
                    partition.proposal = max(partition.proposal, <int64_t>proposal)
                    self.partitions.highest = max(self.partitions.highest, partition.proposal)
            self.move_clock(0, clock)
            if first and not self.interval:
                self.publish(0)  # every later move publishes by itself
        return self.take_steps()

    def retire(self, Py_ssize_t number):
        """Stop a partition that has ended from holding the watermark back, and return the resulting steps."""
        if not 0 <= number < self.partitions.count:
            raise IndexError(number)
        self.partitions.all[number].retired = True
        if not self.interval:
            self.publish(0)
        return self.take_steps()

    def keep_keys(self, const int64_t[::1] kept not None, Generator generator not None):
        """Drop all keys but `kept`, which must ascend. `generator` must hold the state of only those keys."""
        cdef Py_ssize_t number, words = self.confirm_rows + 2
        self.reserve()
        self.partitions.keep(kept)
        if self.confirm_rows > 1:
            for number in range(kept.shape[0]):
                memmove(self.recent + number * words, self.recent + kept[number] * words, 8 * words)
            self.recent = <int64_t*>resize(&self.usage, self.recent, self.reserved, kept.shape[0], 8 * words)
        if self.published != NULL:
            for number in range(kept.shape[0]):
                self.published[number] = self.published[kept[number]]
            self.published = <int64_t*>resize(&self.usage, self.published, self.reserved, kept.shape[0], 8)
        self.generator, self.reserved = generator, kept.shape[0]
        self.reserve()

    def save_published(self):
        """Return each key's published watermark, or None unless per-key watermarks have an interval."""
        self.reserve()
        if self.published != NULL:
            return np.array(<int64_t[:self.reserved]>self.published)[:self.partitions.count]

    def load_published(self, const int64_t[::1] published not None):
        cdef Py_ssize_t number
        self.reserve()
        if self.published == NULL or published.shape[0] != self.partitions.count:
            raise ValueError("the published watermarks do not match the keys")
        for number in range(published.shape[0]):
            self.published[number] = published[number]

    def save(self):
        """Return the scalar state, and each partition's recent times (None without `confirm_rows`)."""
        cdef int64_t[:, ::1] recent = None
        self.reserve()
        if self.confirm_rows > 1:
            recent = np.empty((self.partitions.count, self.confirm_rows + 2), np.int64)
            if self.partitions.count:
                memcpy(&recent[0, 0], self.recent, 8 * recent.shape[0] * recent.shape[1])
        numbers = {
            "watermark": self.watermark,
            "clock": self.clock,
            "first_clock": self.partitions.first_clock,
            "highest_time": self.highest_time,
            "highest_arrival": self.highest_arrival,
            "older_sample_watermark": self.older.watermark,
            "older_sample_clock": self.older.clock,
            "newer_sample_watermark": self.newer.watermark,
            "newer_sample_clock": self.newer.clock,
        }
        return numbers, np.asarray(recent) if self.confirm_rows > 1 else None

    def load(self, numbers, const int64_t[:, ::1] recent):
        """Restore what `save` returned. The partitions must be loaded first."""
        cdef Py_ssize_t number
        self.reserve()
        self.watermark, self.clock = numbers["watermark"], numbers["clock"]
        self.partitions.first_clock = numbers["first_clock"]
        self.highest_time, self.highest_arrival = numbers["highest_time"], numbers["highest_arrival"]
        if max(self.clock, self.highest_time, self.highest_arrival) == END:  # the last two move the clock
            raise ValueError("the clock is out of range")
        self.older = RateSample(numbers["older_sample_watermark"], numbers["older_sample_clock"])
        self.newer = RateSample(numbers["newer_sample_watermark"], numbers["newer_sample_clock"])
        self.next_sample = UNSET if self.clock == UNSET else next_multiple(self.clock, 60 * self.second)
        if self.interval and self.clock != UNSET:
            self.next_publication = next_multiple(self.clock, self.interval)
        if self.confirm_rows > 1 and self.partitions.count:
            if recent is None or (recent.shape[0], recent.shape[1]) != (self.partitions.count, self.confirm_rows + 2):
                raise ValueError("the recent times do not match the partitions")
            for number in range(self.partitions.count):
                if not 0 <= recent[number, self.confirm_rows + ROWS_SEEN] < END // 2:
                    raise ValueError("a partition's count of rows is out of range")
            memcpy(self.recent, &recent[0, 0], 8 * recent.shape[0] * recent.shape[1])
