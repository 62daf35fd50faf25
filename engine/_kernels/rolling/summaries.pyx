"""Computes, over bounded frames, the aggregates whose state is a few words.

A frame has a front and a back. Each row of the front keeps the summary of itself and the front's later rows, and the
key's record keeps that of the back. A result merges one of each, so nothing is ever subtracted. When the front runs
out, the frame *flips*: all its rows become the front. Each row is summarized twice, however long the frame is.

A summary of all zeros stands for no values, and the outputs have the forms of the windows' accumulators.
"""
cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.aggregates.numbers cimport Welford, add_to_moments, add_wide, merge_moments
from engine._kernels.aggregates.orders cimport Ordering, compare_cells
from engine._kernels.base.arithmetic cimport as_bits, as_real, load_word, rank_to_real, real_to_rank
from engine._kernels.keys.cells cimport Cell, CellWriter, bytes_of, null_cell
from engine._kernels.rolling.frames cimport MOVES, Aggregator, FrameLane, Move, Place, cell_in, is_present
from engine._kernels.rolling.rises cimport Increase, add_reading


cdef enum:
    MOST_WORDS = 5

cdef uint64_t SIGN = 1ULL << 63
cdef uint64_t CHOSEN = 1ULL << 32


# Each of these classes has the methods `width`, which gives the words of a summary; `lift`, which makes the summary of
# one row; and `merge`, which adds to a summary that of some later rows.
ctypedef fused Summarizer:
    RealSums
    IntegerSums
    DecimalSums
    Extremes
    Spreads
    Increases
    Choices


cdef inline void summarize(Summarizer self, const Move* moves, Py_ssize_t count, uint64_t** out) noexcept nogil:
    """Write the summary of each frame, with one word to each column of `out`."""
    cdef uint64_t[MOST_WORDS] total
    cdef uint64_t[MOST_WORDS] one
    cdef Py_ssize_t i, word, width = self.width(), stride = self.stride, scratch = self.scratch, state = self.state
    cdef Place place = self.lane.place
    cdef uint64_t* back
    cdef uint64_t* entry
    cdef uint32_t row
    cdef Move move
    for i in range(count):
        move = moves[i]
        back = move.record + state
        if move.flips:
            for word in range(width):
                total[word] = back[word] = 0
            row = move.end
            while row != move.start:
                row -= 1
                entry = move.entries + (row & move.mask) * stride
                self.lift(place, entry, row, one)
                self.merge(&move, one, total)
                for word in range(width):
                    entry[scratch + word] = total[word] = one[word]
        else:
            row = move.old_end
            while row != move.end:
                self.lift(place, move.entries + (row & move.mask) * stride, row, one)
                self.merge(&move, back, one)
                row += 1
            entry = move.entries + (move.start & move.mask) * stride
            for word in range(width):
                total[word] = entry[scratch + word]
            self.merge(&move, total, back)
        for word in range(width):
            out[word][i] = total[word]


@cython.final
cdef class RealSums(Aggregator):
    def __init__(self, FrameLane lane not None):
        Aggregator.__init__(self, lane, 1, 1, 1)

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return 1

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        out[0] = entry[place.value]

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        total[0] = as_bits(as_real(total[0]) + as_real(later[0]))

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out = self.claim(0, count)
        summarize(self, moves, count, &out)


@cython.final
cdef class IntegerSums(Aggregator):
    cdef uint64_t signed

    def __init__(self, FrameLane lane not None, bint signed):
        Aggregator.__init__(self, lane, 2, 2, 2)
        self.signed = signed

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return 2

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        out[0], out[1] = entry[place.value], -(entry[place.value] >> 63 & self.signed)

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        cdef uint64_t low = total[0] + later[0]
        total[0], total[1] = low, total[1] + later[1] + (low < later[0])

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out[2]
        out[0], out[1] = self.claim(0, count), self.claim(1, count)
        summarize(self, moves, count, out)


@cython.final
cdef class DecimalSums(Aggregator):
    def __init__(self, FrameLane lane not None):
        if lane.size not in (16, 32) or lane.width != 2:
            raise ValueError("a decimal has 16 or 32 bytes")
        Aggregator.__init__(self, lane, lane.size // 8 + 1, lane.size // 8 + 1, lane.size // 8 + 1)

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return self.state_words

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        cdef Py_ssize_t word, top = self.state_words - 1
        for word in range(top):
            out[word] = load_word(bytes_of(<Cell*>(entry + place.value)) + 8 * word) if is_present(place, entry) else 0
        out[top] = -(out[top - 1] >> 63)

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        add_wide(total, later, self.state_words)

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out[MOST_WORDS]
        cdef Py_ssize_t word
        for word in range(self.state_words):
            out[word] = self.claim(word, count)
        summarize(self, moves, count, out)


@cython.final
cdef class Extremes(Aggregator):
    """Gives the lowest or highest word. A summary is a rank, in which the highest wins, as for `Extreme`."""
    cdef bint real
    cdef uint64_t flip

    def __init__(self, FrameLane lane not None, bint highest, bint real, bint signed):
        Aggregator.__init__(self, lane, 1, 1, 1)
        self.real, self.flip = real, (SIGN if signed and not real else 0) ^ (0 if highest else ~0ULL)

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return 1

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        cdef uint64_t word = entry[place.value]
        out[0] = ((real_to_rank(word) if self.real else word) ^ self.flip) & -<uint64_t>is_present(place, entry)

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        total[0] ^= (total[0] ^ later[0]) & -<uint64_t>(later[0] > total[0])

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out = self.claim(0, count)
        cdef uint64_t flip = self.flip
        cdef bint real = self.real
        cdef Py_ssize_t i
        summarize(self, moves, count, &out)
        for i in range(count):
            out[i] = rank_to_real(out[i] ^ flip) if real else out[i] ^ flip


@cython.final
cdef class Spreads(Aggregator):
    def __init__(self, FrameLane lane not None):
        Aggregator.__init__(self, lane, 3, 3, 3)

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return 3

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        out[0] = out[1] = out[2] = 0
        if is_present(place, entry):
            add_to_moments(<Welford*>out, as_real(entry[place.value]))

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        merge_moments(<Welford*>total, <const Welford*>later)

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* out[3]
        out[0], out[1], out[2] = self.claim(0, count), self.claim(1, count), self.claim(2, count)
        summarize(self, moves, count, out)


@cython.final
cdef class Increases(Aggregator):
    """Gives a counter's increase as a sum. A summary is an `Increase`, and then the first reading."""
    cdef bint real, signed

    def __init__(self, FrameLane lane not None, bint real, bint signed):
        Aggregator.__init__(self, lane, 2, 5, 5)
        self.real, self.signed = real, signed

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return 5

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        out[0] = out[1] = 0
        out[2] = out[4] = entry[place.value]
        out[3] = is_present(place, entry)

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        cdef Increase* state = <Increase*>total
        if not (<const Increase*>later).has_readings:
            return
        if not state.has_readings:
            total[4] = later[4]
        add_reading(state, later[4], self.real, self.signed)
        if self.real:
            total[0] = as_bits(as_real(total[0]) + as_real(later[0]))
        else:
            add_wide(total, later, 2)
        state.last = (<const Increase*>later).last

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t[MOVES] unused
        cdef uint64_t* out[5]
        out[0], out[1] = self.claim(0, count), self.claim(1, count)
        out[2] = out[3] = out[4] = &unused[0]
        summarize(self, moves, count, out)


@cython.final
cdef class Choices(Aggregator):
    """Gives the value in one row, as a column of `CellWriter`. A summary is that row's number, plus CHOSEN.

    The row is the first or, if `highest`, the last that has a value. With an `ordering`, it is the one with the lowest
    or highest value of `by`, and the earliest of those.
    """
    cdef CellWriter results
    cdef Ordering ordering
    cdef bint highest, is_ordered

    def __init__(self, FrameLane lane not None, FrameLane by not None, bint highest, ordering=None):
        Aggregator.__init__(self, lane, 0, 1, 1)
        self.by, self.highest, self.results = by, highest, CellWriter([lane.size])
        if ordering is not None:
            self.is_ordered, self.ordering = True, ordering

    cdef inline Py_ssize_t width(self) noexcept nogil:
        return 1

    cdef inline void lift(self, Place place, const uint64_t* entry, uint32_t row, uint64_t* out) noexcept nogil:
        out[0] = CHOSEN | row if is_present(place, entry) and is_present(self.by.place, entry) else 0

    cdef inline void merge(self, const Move* move, uint64_t* total, const uint64_t* later) noexcept nogil:
        cdef Cell old, new
        cdef int order
        if not total[0] or not later[0]:
            total[0] |= later[0]
        elif not self.is_ordered:
            total[0] = later[0] if self.highest else total[0]
        else:
            old = cell_in(self.by.place, self.entry(move, total[0]))
            new = cell_in(self.by.place, self.entry(move, later[0]))
            order = compare_cells(self.ordering, &new, &old)
            total[0] = later[0] if (order > 0 if self.highest else order < 0) else total[0]

    cdef int follow(self, const Move* moves, Py_ssize_t count) except -1 nogil:
        cdef uint64_t[MOVES] rows
        cdef Cell[MOVES] cells
        cdef uint64_t* out = rows
        cdef Py_ssize_t i
        summarize(self, moves, count, &out)
        for i in range(count):
            cells[i] = cell_in(self.lane.place, self.entry(&moves[i], rows[i])) if rows[i] else null_cell()
        self.results.write(cells, NULL, count)

    cdef int64_t output_bytes(self) noexcept nogil:
        return self.results.size()

    def take(self):
        return self.results.take()
