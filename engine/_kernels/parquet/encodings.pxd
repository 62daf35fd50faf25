# Decodes Parquet's two encodings of integers. Both can stop after any value, and both raise OSError on damaged bytes.
from libc.stdint cimport INT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport load_word
from engine._kernels.parquet.thrift cimport (
    Bytes, damaged, read_little_endian, read_varint, read_zigzag, remaining, take,
)


cdef extern from "../parquet/unpack.h" nogil:
    const int WIDEST_GROUP "FM_WIDEST_GROUP"
    uint64_t load_up_to_word "fm_load_up_to_word"(const uint8_t* at, const uint8_t* end)
    uint64_t unpack_one "fm_unpack_one"(const uint8_t* packed, const uint8_t* end, int width, int64_t index)
    int count_ones "__builtin_popcountll"(uint64_t word)
    bint look_up_groups "fm_look_up"(
        const uint8_t* packed, int width, int64_t groups, const void* entries, uint64_t size, int item, void* out
    )


cdef enum:
    BITS_AT_ONCE = 56   # So many bits lie within one word, wherever in a byte they start.


ctypedef fused Word:
    uint32_t
    uint64_t


# The hybrid of run-length encoding and bit packing holds levels, booleans and dictionary indices.
cdef struct Runs:
    Bytes source            # the runs after the current one
    int width               # the bits of a value, from 0 to 32
    int64_t left            # the values that the current run still has
    const uint8_t* packed   # NULL if the run repeats `value`
    int64_t index           # the next value's index in `packed`
    uint32_t value


cdef inline Runs runs_of(Bytes source, int width) noexcept nogil:
    return Runs(source, width, 0, NULL, 0, 0)


cdef inline void begin_packed_run(Runs* runs, int64_t groups) noexcept nogil:
    """Some writers do not pad their last group of eight, so a run has only as many values as it has bytes for."""
    cdef int64_t size = min(groups * runs.width, <int64_t>remaining(&runs.source))
    runs.packed, runs.index = take(&runs.source, size), 0
    runs.left = 8 * groups if size == groups * runs.width else 8 * size // runs.width


cdef inline int next_run(Runs* runs) except -1 nogil:
    cdef uint64_t header = read_varint(&runs.source)
    if header >> 1 > <uint64_t>INT32_MAX:
        damaged("A run is longer than a page can be")
    if header & 1:
        begin_packed_run(runs, header >> 1)
    else:
        runs.packed, runs.left = NULL, header >> 1
        runs.value = read_little_endian(&runs.source, (runs.width + 7) // 8)
    if runs.source.failed or runs.left == 0:
        damaged("A page has fewer values than its header gives")


cdef inline bint look_up_packed(
    Runs* runs, const Word* entries, uint64_t size, Word* out, int64_t count
) noexcept nogil:
    cdef const uint8_t* group
    cdef int64_t groups, room
    cdef uint64_t index
    while count:
        groups = 0
        if runs.index & 7 == 0 and 0 < runs.width <= WIDEST_GROUP:
            group = runs.packed + (runs.index >> 3) * runs.width
            groups, room = count >> 3, runs.source.end - group - 4
            if groups * runs.width > room:
                groups = room // runs.width
        if groups > 0:
            if not look_up_groups(group, runs.width, groups, entries, size, sizeof(Word), out):
                return False
            runs.index, out, count = runs.index + 8 * groups, out + 8 * groups, count - 8 * groups
        else:
            index = unpack_one(runs.packed, runs.source.end, runs.width, runs.index)
            if index >= size:
                return False
            out[0] = entries[index]
            runs.index, out, count = runs.index + 1, out + 1, count - 1
    return True


cdef inline int look_up(Runs* runs, const Word* entries, uint64_t size, Word* out, int64_t count) except -1 nogil:
    """Take the next `count` values as indices into `entries`, of which there are `size`, and write those entries."""
    cdef int64_t i, taken
    cdef bint fits
    cdef Word entry
    while count:
        if runs.left == 0:
            next_run(runs)
        taken = min(runs.left, count)
        if runs.packed != NULL:
            fits = look_up_packed(runs, entries, size, out, taken)
        else:
            fits = runs.value < size
            if fits:
                entry = entries[runs.value]
                for i in range(taken):
                    out[i] = entry
        if not fits:
            damaged("A page has a dictionary index or a boolean that is out of range")
        runs.left, out, count = runs.left - taken, out + taken, count - taken


cdef inline int64_t mark_nulls(Runs* levels, uint8_t* bitmap, int64_t row, int64_t count) except -1 nogil:
    """Take the next `count` levels of one bit, clear the bit of each row whose level is 0, and return how many did.

    The bitmap must be set from `row` on, and reach a word past the last row.
    """
    cdef int64_t taken, nulls = 0, stop = row + count
    cdef const uint8_t* packed
    cdef uint64_t missing, word
    while row < stop:
        if levels.left == 0:
            next_run(levels)
        taken = min(levels.left, stop - row)
        if levels.packed != NULL or levels.value != 1:
            taken = min(taken, BITS_AT_ONCE)
            missing = (1ULL << taken) - 1
            if levels.packed != NULL:
                packed = levels.packed + (levels.index >> 3)
                missing &= ~(load_up_to_word(packed, levels.source.end) >> (levels.index & 7))
                levels.index += taken
            elif levels.value:
                damaged("A page has a level that is out of range")
            word = load_word(bitmap + (row >> 3)) ^ missing << (row & 7)
            memcpy(bitmap + (row >> 3), &word, 8)
            nulls += count_ones(missing)
        levels.left, row = levels.left - taken, row + taken
    return nulls


# DELTA_BINARY_PACKED has a first value, and then blocks of differences. A block has its least difference, and a bit
# width for each of its miniblocks.
cdef struct Deltas:
    Bytes source            # what follows the current miniblock
    int64_t miniblocks, miniblock_size
    int64_t unopened        # the values after the current miniblock
    const uint8_t* widths
    int64_t widths_left
    uint64_t least, value
    const uint8_t* packed
    int width
    int64_t index, left     # within the current miniblock


cdef inline int begin_deltas(Deltas* deltas, Bytes source) except -1 nogil:
    cdef uint64_t block_size = read_varint(&source)
    cdef uint64_t miniblocks = read_varint(&source)
    cdef uint64_t count = read_varint(&source)
    cdef uint64_t first = read_zigzag(&source)
    if source.failed or max(block_size, count) > <uint64_t>INT32_MAX or not 0 < miniblocks <= block_size or (
        block_size % (32 * miniblocks)
    ):
        damaged("A page's delta header is damaged")
    # The first value stands as a miniblock of one difference, which is zero.
    deltas[0] = Deltas(
        source, miniblocks, block_size // miniblocks, count - (count > 0), NULL, 0, 0, first, source.at, 0, 0, count > 0
    )


cdef inline int next_miniblock(Deltas* deltas) except -1 nogil:
    cdef Bytes* source = &deltas.source
    if deltas.widths_left == 0:
        deltas.least = read_zigzag(source)
        deltas.widths, deltas.widths_left = take(source, deltas.miniblocks), deltas.miniblocks
    if source.failed or deltas.unopened == 0:
        damaged("A page has fewer values than its header gives")
    deltas.width, deltas.index, deltas.left = deltas.widths[0], 0, min(deltas.unopened, deltas.miniblock_size)
    deltas.widths, deltas.widths_left = deltas.widths + 1, deltas.widths_left - 1
    deltas.unopened -= deltas.left
    if deltas.width > 64 or deltas.left * deltas.width > 8 * <int64_t>remaining(source):
        damaged("A page's differences are longer than the page")
    deltas.packed = take(source, min(deltas.miniblock_size // 8 * deltas.width, <int64_t>remaining(source)))


cdef inline int read_deltas(Deltas* deltas, Word* out, int64_t count) except -1 nogil:
    """Write the next `count` values. Sums wrap, as the format asks."""
    cdef int64_t i, taken
    cdef Deltas now
    while count:
        if deltas.left == 0:
            next_miniblock(deltas)
        now, taken = deltas[0], min(deltas.left, count)
        for i in range(taken):
            now.value += now.least + unpack_one(now.packed, now.source.end, now.width, now.index + i)
            out[i] = <Word>now.value
        deltas.value, deltas.index, deltas.left = now.value, now.index + taken, now.left - taken
        out, count = out + taken, count - taken


cdef inline int begin_leading_deltas(Deltas* deltas, Bytes* source) except -1 nogil:
    """Begin the integers with which `source` starts, and move it to the bytes that follow them."""
    begin_deltas(deltas, source[0])
    cdef Deltas ahead = deltas[0]
    while ahead.unopened:
        next_miniblock(&ahead)
    source[0] = ahead.source
