"""Allocates groups and updates their accumulators."""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, uint8_t, uint16_t
from libc.string cimport memchr, memset

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.aggregates.bags cimport BagAccumulator
from engine._kernels.aggregates.one_group cimport is_one_group
from engine._kernels.aggregates.orders cimport ChosenBy
from engine._kernels.aggregates.word_sets cimport DistinctWordCount
from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, as_bits, ensure, prefetch_both_ends, widen_extent
from engine._kernels.base.columns cimport BITS, REAL, SIGNED, consecutive, load_words
from engine._kernels.base.memory cimport refuse, release, resize
from engine._kernels.keys.cells cimport encode_column, null_cell
from engine._kernels.keys.text_pool cimport free_pool, return_to_pool


cdef enum:
    # Past this many groups, states fall out of the processor's caches.
    CACHED_GROUPS = 1 << 15
    MOST_ROW_WORDS = 8      # a cache line


cdef inline void prefetch_states(Accumulator accumulator, const uint32_t* groups, Py_ssize_t count) noexcept nogil:
    """Prefetch the groups' states. This short loop keeps more reads in flight than an update loop can."""
    cdef const uint64_t* states = accumulator.states
    cdef Py_ssize_t i, stride = accumulator.stride
    for i in range(count):
        prefetch_both_ends(states + groups[i] * stride, 8 * stride)


cdef struct FewerRows:
    # This struct has room for what is left of a chunk once some rows are dropped.
    int32_t rows[CHUNK]
    uint32_t groups[CHUNK]
    int64_t times[CHUNK]


cdef void keep_rows(const uint8_t* wanted, Selection* rows, ValueChunk* chunk, FewerRows* room) noexcept nogil:
    """Reduce `rows` and `chunk` to the rows whose byte in `wanted` is 1. The two may point into `room` already."""
    cdef uint16_t[CHUNK] picks
    cdef const int32_t* positions = rows.rows
    cdef const uint32_t* groups = chunk.groups
    cdef const int64_t* times = chunk.times
    cdef Py_ssize_t i, kept = 0
    for i in range(rows.count):
        picks[kept] = i
        kept += wanted[i]
    for i in range(kept):
        room.rows[i], room.groups[i], room.times[i] = positions[picks[i]], groups[picks[i]], times[picks[i]]
    rows.rows, chunk.groups, chunk.times = &room.rows[0], &room.groups[0], &room.times[0]
    rows.count = chunk.count = kept


cdef void add_nulls(uint64_t* nulls, const uint32_t* groups, const uint8_t* valid, Py_ssize_t count) noexcept nogil:
    """Count each group's nulls. A chunk of one group is added at once, as each addition would wait for the last."""
    cdef uint32_t present = 0
    cdef Py_ssize_t i
    if is_one_group(groups, count):
        for i in range(count):
            present += valid[i]
        nulls[groups[0]] += count - present
    else:
        for i in range(count):
            nulls[groups[i]] += 1 - valid[i]


cdef inline bint has_few_windows(const uint32_t* groups, Py_ssize_t count) noexcept nogil:
    """Guess from a sample whether most rows belong to no window, as in a log that is mostly late."""
    cdef Py_ssize_t sample, dropped = 0
    if count < 64:
        return False
    for sample in range(8):
        dropped += groups[sample * (count // 8)] == 0
    return dropped > 4


cdef bint mark_contenders(
    Lane lane, const uint64_t* words, const uint32_t* groups, Py_ssize_t count, uint8_t* wanted
) noexcept nogil:
    """Set `wanted` to 1 for the rows that an accumulator of a lane of pairs may keep. Return whether there is any."""
    cdef Py_ssize_t i
    memset(wanted, 0, count)
    for i in range(lane.width):
        (<ChosenBy>lane.borrowed[i]).mark_contenders(words, groups, count, wanted)
    return memchr(wanted, 1, count) != NULL


cdef void keep_contenders(Lane lane, Selection* rows, ValueChunk* chunk, FewerRows* room) noexcept nogil:
    """Drop the rows that cannot be kept, judging by the lane's words alone, so that few rows need cells."""
    cdef int32_t[CHUNK] scratch
    cdef uint8_t[CHUNK] wanted
    cdef uint64_t[CHUNK] words
    cdef int64_t[2] extremes = [END, UNSET]
    cdef bint has_any = True
    load_words(&lane.column.values, lane.column.locate(rows[0], scratch, wanted), words)
    if lane.column.values.layout == SIGNED and is_one_group(chunk.groups, rows.count):
        widen_extent(<const int64_t*>words, rows.count, &extremes[0], &extremes[1])
        has_any = mark_contenders(lane, <const uint64_t*>extremes, chunk.groups, 2, wanted)
    if has_any and mark_contenders(lane, words, chunk.groups, rows.count, wanted):
        keep_rows(wanted, rows, chunk, room)
    else:
        rows.count = chunk.count = 0


@cython.final
cdef class SavedStates(Column):
    pass


@cython.final
cdef class Lane:
    def __cinit__(self, ReadAs read_as, accumulators, Py_ssize_t partner=-1):
        self.read_as, self.partner = read_as, partner
        self.accumulators = tuple(accumulators)
        self.width = len(self.accumulators)
        self.borrowed = <void**>resize(&self.usage, NULL, 0, self.width, sizeof(void*))
        counters = [each for each in self.accumulators if isinstance(each, DistinctWordCount)]
        self.counters = len(counters)
        for i, accumulator in enumerate(counters + [each for each in self.accumulators if each not in counters]):
            self.borrowed[i] = <void*><Accumulator?>accumulator
            if partner >= 0 and not isinstance(accumulator, ChosenBy):
                raise TypeError("a lane with a partner can feed only ChosenBy")
        self.nulls = RowCount()

    def __dealloc__(self):
        release(&self.usage, self.borrowed, 0)

    cdef int update(self, Selection rows, const uint32_t* groups, const int64_t* times) except -1 nogil:
        cdef int32_t[CHUNK] positions
        cdef uint8_t[CHUNK] valid
        cdef uint64_t[CHUNK] words
        cdef Cell[CHUNK] cells
        cdef Cell[CHUNK] partners
        cdef FewerRows room
        cdef Selection at
        cdef Py_ssize_t i
        # Given a bare array, a struct constructor would copy it to wherever the field points.
        cdef ValueChunk chunk = ValueChunk(rows.count, groups, times, &words[0], &cells[0], &partners[0])
        if self.column.nullable or self.counters:
            at = self.column.locate(rows, positions, valid)
        if self.column.nullable:
            add_nulls(self.nulls.states, groups, valid, rows.count)
        for i in range(self.counters):
            (<DistinctWordCount>self.borrowed[i]).take_rows(
                self.column, at, &valid[0] if self.column.nullable else NULL, groups
            )
        if self.width == self.counters:
            return 0
        if self.column.nullable:
            keep_rows(valid, &rows, &chunk, &room)
        if self.partner >= 0 and self.column.values.layout <= BITS:
            keep_contenders(self, &rows, &chunk, &room)
        if rows.count == 0:
            return 0
        if self.read_as >= CELLS:
            encode_column(self.column, rows, self.read_as == IDENTITIES, cells)
            if self.partner >= 0:
                encode_column(self.partner_column, rows, False, partners)
        else:
            at = self.column.locate(rows, positions, valid)
            if self.read_as == REALS and self.column.values.layout != REAL:
                load_words(&self.column.values, at, words)
                for i in range(rows.count):
                    words[i] = as_bits(
                        <double><int64_t>words[i] if self.column.values.layout == SIGNED else <double>words[i]
                    )
            elif at.rows == consecutive() and self.column.values.width == 8:
                chunk.words = <const uint64_t*>self.column.values.values + self.column.values.offset + at.base
            else:
                load_words(&self.column.values, at, words)
        for i in range(self.counters, self.width):
            (<Accumulator>self.borrowed[i]).update(&chunk)


@cython.final
cdef class Groups:
    def __cinit__(self, key_sizes, lanes):
        cdef Lane lane
        self.key_writer = CellWriter(key_sizes)
        self.lanes = tuple(lanes)
        self.lane_count = len(self.lanes)
        self.borrowed_lanes = <void**>resize(&self.usage, NULL, 0, self.lane_count, sizeof(void*))
        most = 1 + sum([1 + lane.width for lane in self.lanes])
        self.borrowed = <void**>resize(&self.usage, NULL, 0, most, sizeof(void*))
        self.accumulators = []
        self.link_counters()
        self.rows = RowCount()
        self.use(self.rows)
        for i, lane in enumerate(self.lanes):
            self.borrowed_lanes[i] = <void*>lane
            for accumulator in lane.accumulators:
                self.use(accumulator)
        self.share_rows()
        self.find_vacancy()
        self.vacant[0] &= ~1ULL

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.capacity):
            return_to_pool(&self.usage, &self.key_text, &self.keys[group])
        free_pool(&self.usage, &self.key_text)
        release(&self.usage, self.keys, 0)
        release(&self.usage, self.words, 0)
        release(&self.usage, self.vacant, 0)
        release(&self.usage, self.borrowed, 0)
        release(&self.usage, self.borrowed_lanes, 0)

    cdef int link_counters(self) except -1:
        """Let the distinct counts of one source share their sets. Those that merge saved states take no rows."""
        cdef Lane lane
        cdef DistinctWordCount counter
        cdef Py_ssize_t i
        owners = {}
        for lane in self.lanes:
            for i in range(0 if lane.read_as == STATES else lane.counters):
                counter = <DistinctWordCount>lane.borrowed[i]
                if counter.source not in owners or not (<DistinctWordCount>owners[counter.source]).link(counter):
                    owners[counter.source] = counter

    cdef int share_rows(self) except -1:
        """Interleave as many accumulators as fit in a cache line. Bags stay separate, as they free their words."""
        cdef Accumulator accumulator
        for accumulator in self.accumulators:
            if not isinstance(accumulator, BagAccumulator) and self.stride + accumulator.width <= MOST_ROW_WORDS:
                release(&accumulator.usage, accumulator.states, 0)
                accumulator.shares_rows = True
                self.stride += accumulator.width

    cdef int use(self, Accumulator accumulator) except -1:
        accumulator.reserve(self.capacity)
        self.accumulators.append(accumulator)
        self.borrowed[self.accumulator_count] = <void*>accumulator
        self.accumulator_count += 1

    cdef int count_nulls(self, Lane lane) except -1:
        if not lane.counts_nulls:
            self.use(lane.nulls)
            lane.counts_nulls = True

    cdef int bind(self, tuple columns) except -1:
        """Set the input columns, one for each lane. None releases them."""
        cdef Lane lane
        for i, lane in enumerate(self.lanes):
            lane.column = None if columns is None else <Column?>columns[i]
            lane.partner_column = None if columns is None or lane.partner < 0 else <Column?>columns[lane.partner]
            if columns is not None and (lane.column.nullable or lane.read_as == STATES):
                self.count_nulls(lane)

    cdef int find_vacancy(self) except -1 nogil:
        """Move `cursor` to a free id. The pool grows at seven eighths full, which keeps this search short."""
        cdef Py_ssize_t i, words = self.capacity // 64
        cdef Py_ssize_t grown = words + words // 2 + 1
        if 8 * self.live < 7 * self.capacity:
            while self.vacant[self.cursor] == 0:
                self.cursor = self.cursor + 1 if self.cursor + 1 < words else 0
            return 0
        if 64 * grown > INT32_MAX:
            refuse("more than a billion windows are open on one thread")
        self.reserve(64 * grown)
        self.vacant = <uint64_t*>resize(&self.usage, self.vacant, words, grown, 8)
        self.keys = <Cell*>resize(&self.usage, self.keys, self.capacity, 64 * grown, sizeof(Cell))
        for i in range(words, grown):
            self.vacant[i] = ~0ULL
        self.capacity, self.cursor = 64 * grown, words

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil:
        cdef Py_ssize_t i, offset = 0
        self.words = <uint64_t*>resize(&self.usage, self.words, self.capacity, capacity, 8 * self.stride)
        for i in range(self.accumulator_count):
            if (<Accumulator>self.borrowed[i]).shares_rows:
                (<Accumulator>self.borrowed[i]).move_to(self.words + offset, self.stride, capacity)
                offset += (<Accumulator>self.borrowed[i]).width
        for i in range(self.accumulator_count):
            if not (<Accumulator>self.borrowed[i]).shares_rows:
                (<Accumulator>self.borrowed[i]).reserve(capacity)

    cdef int update(self, Selection rows, const uint32_t* groups, const int64_t* times) except -1 nogil:
        cdef ValueChunk chunk = ValueChunk(rows.count, groups, times, NULL, NULL, NULL)
        cdef uint8_t[CHUNK] wanted
        cdef FewerRows room
        cdef Py_ssize_t i
        if unlikely(has_few_windows(groups, rows.count)):
            for i in range(rows.count):
                wanted[i] = groups[i] != 0
            keep_rows(wanted, &rows, &chunk, &room)
            groups, times = chunk.groups, chunk.times
        if self.capacity > CACHED_GROUPS:
            for i in range(self.accumulator_count):
                if i == 0 or not (<Accumulator>self.borrowed[i]).shares_rows:
                    prefetch_states(<Accumulator>self.borrowed[i], groups, rows.count)
        self.rows.update(&chunk)
        for i in range(self.lane_count):
            if unlikely((<Lane>self.borrowed_lanes[i]).read_as == STATES):
                with gil:
                    self.merge_states(<Lane>self.borrowed_lanes[i], rows, groups)
            else:
                (<Lane>self.borrowed_lanes[i]).update(rows, groups, times)

    cdef int merge_states(self, Lane lane, Selection rows, const uint32_t* groups) except -1:
        """Merge each row's saved state into its group, through a temporary group."""
        cdef int32_t[CHUNK] positions
        cdef uint8_t[CHUNK] valid
        cdef uint64_t[CHUNK] counts
        cdef uint32_t[CHUNK] loaded
        cdef uint32_t[CHUNK] targets
        cdef uint32_t[CHUNK] sources
        cdef Cell key = null_cell()
        cdef Accumulator accumulator
        cdef Py_ssize_t i, first, kept = 0
        load_words(&lane.column.values, lane.column.locate(rows, positions, valid), counts)
        for i in range(rows.count):
            loaded[i] = self.create(&key)
            if lane.column.nullable and not valid[i]:
                counts[i] = 0
            # A group's value count is its rows minus its nulls, so the null count wraps around to add `counts[i]`.
            lane.nulls.states[groups[i]] += 1 - counts[i]
            targets[kept], sources[kept] = groups[i], loaded[i]
            kept += groups[i] != 0 and counts[i] != 0
        for accumulator, states in zip(lane.accumulators, (<SavedStates?>lane.column).states, strict=True):
            # An accumulator loads a range of states, so it gets each run of consecutive rows by itself.
            first = 0
            for i in range(1, rows.count + 1):
                if i == rows.count or rows.rows[i] != rows.rows[i - 1] + 1:
                    accumulator.load(&loaded[first], i - first, states, rows.base + rows.rows[first])
                    first = i
            with nogil:
                accumulator.merge(targets, sources, kept)
        self.destroy(loaded, rows.count)

    cdef int merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(self.accumulator_count):
            self.effort += (<Accumulator>self.borrowed[i]).merge(targets, sources, count)

    cdef int copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(self.accumulator_count):
            self.effort += (<Accumulator>self.borrowed[i]).copy_result(target, source)

    cdef int emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil:
        cdef Py_ssize_t i
        self.effort += 16 * count - self.key_writer.size()
        self.key_writer.write(self.keys, groups, count)
        self.effort += self.key_writer.size()
        for i in range(self.accumulator_count):
            self.effort += (<Accumulator>self.borrowed[i]).emit(groups, count, whole)

    cdef void destroy(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.accumulator_count):
            (<Accumulator>self.borrowed[i]).clear(groups, count)
        for i in range(count):
            ensure(0 < groups[i] < self.capacity and self.keys[groups[i]].high != 0)
            return_to_pool(&self.usage, &self.key_text, &self.keys[groups[i]])
            self.vacant[groups[i] >> 6] |= 1ULL << (groups[i] & 63)
        self.live -= count
        if self.live == 0:
            free_pool(&self.usage, &self.key_text)

    cdef int64_t bytes(self) noexcept nogil:
        cdef int64_t total = self.usage.bytes
        cdef Py_ssize_t i
        for i in range(self.accumulator_count):
            total += (<Accumulator>self.borrowed[i]).usage.bytes
        return total

    cdef tuple take(self):
        """Return the emitted key columns and row counts, and each lane's null counts and accumulator outputs."""
        cdef Lane lane
        cdef Accumulator accumulator
        lanes = [
            (
                lane.nulls.take()[0] if lane.counts_nulls else None,
                [accumulator.take() for accumulator in lane.accumulators],
            )
            for lane in self.lanes
        ]
        self.effort = 0
        return self.key_writer.take(), self.rows.take()[0], lanes

    cdef int load(self, const uint32_t* groups, Py_ssize_t count, tuple saved, Py_ssize_t first) except -1:
        """Fill empty groups from `saved`: the row counts, then each lane's null counts and accumulator states."""
        cdef Lane lane
        cdef Accumulator accumulator
        self.rows.load(groups, count, [saved[0]], first)
        for lane, (nulls, states) in zip(self.lanes, saved[1], strict=True):
            if nulls is not None:
                self.count_nulls(lane)
                lane.nulls.load(groups, count, [nulls], first)
            for accumulator, state in zip(lane.accumulators, states, strict=True):
                accumulator.load(groups, count, state, first)

    def states_of(self, Accumulator accumulator):
        """Return one accumulator's state for every live group, in the order that `replace_states` expects."""
        cdef const uint32_t[::1] live = self._live_ids()
        cdef Py_ssize_t first
        for first in range(0, live.shape[0], CHUNK):
            accumulator.emit(&live[first], min(CHUNK, live.shape[0] - first), True)
        return accumulator.take()

    def replace_states(self, Accumulator accumulator, saved):
        cdef const uint32_t[::1] live = self._live_ids()
        cdef Py_ssize_t first
        for first in range(0, live.shape[0], CHUNK):
            accumulator.clear(&live[first], min(CHUNK, live.shape[0] - first))
            accumulator.load(&live[first], min(CHUNK, live.shape[0] - first), saved, first)

    def _live_ids(self):
        cdef uint32_t[::1] live = np.empty(self.live, np.uint32)
        cdef Py_ssize_t group, found = 0
        for group in range(self.capacity):
            if self.keys[group].high:
                live[found] = group
                found += 1
        return live
