# Takes a row from its time and its key's code to its group, with no hashing and no branch.
#
# An array holds the groups of a batch's codes in a few open panes, as far as rows have found them. At first those are
# any two panes, which a vector loop tells apart. Where rows scatter over more, and panes are of one length, they are a
# strip of neighbours, which a multiplication tells apart. Entry 0, where all other rows lead, stays 0.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport CHUNK, Span, code_by_span, ensure, high_product
from engine._kernels.keys.codebook cimport MOST_CODES


cdef enum:
    ENTRIES = 2 * MOST_CODES
    ROWS_AT_ONCE = 256      # a move wastes up to this many rows' entries
    STRAYS_TO_MOVE = 32
    MOVES_BEFORE_STRIP = 3


cdef struct Shortcuts:
    uint32_t* groups            # ENTRIES long
    size_t codes                # above every code
    Span spans[2]               # the two panes, or the open part of the strip; of length 0 for none
    uint64_t step               # the length of the strip's panes; 0 when there is no strip
    int64_t origin              # where the strip began
    uint32_t entries[CHUNK]     # each row's place in `groups`
    Py_ssize_t known            # entries hold from the row in hand up to this one
    int strays, moves           # in this chunk


cdef inline void forget_shortcuts(Shortcuts* cuts) noexcept nogil:
    cuts.spans[0].length = cuts.spans[1].length = cuts.step = cuts.known = 0


cdef inline void close_shortcuts(Shortcuts* cuts, int64_t horizon) noexcept nogil:
    """Leave out the panes that end at or before the horizon."""
    cdef Span* span
    cdef uint64_t closed
    cdef int side
    for side in range(2):
        span = &cuts.spans[side]
        if span.length and horizon > span.start:
            closed = min(<uint64_t>(horizon - span.start), span.length)
            closed -= closed % (cuts.step if cuts.step else span.length)
            if closed:
                span.start, span.length, cuts.known = span.start + closed, span.length - closed, 0


cdef inline bint covers(Span span, int64_t time) noexcept nogil:
    return <uint64_t>(time - span.start) < span.length


cdef inline void find_entries(
    Shortcuts* cuts, Py_ssize_t first, Py_ssize_t count, const int64_t* times, const uint16_t* codes
) noexcept nogil:
    cdef uint32_t* entries = cuts.entries + first
    cdef uint64_t into, pane, step = cuts.step, stride = cuts.codes
    cdef Span span = cuts.spans[0]
    cdef int64_t origin = cuts.origin
    cdef Py_ssize_t i
    cuts.known = first + count
    if not step:
        code_by_span(times, codes, count, cuts.spans, MOST_CODES, entries)
        return
    cdef uint64_t reciprocal = ~0ULL // step
    for i in range(count):
        into = times[i] - origin
        pane = high_product(into, reciprocal)  # right, or one too low
        pane += into - pane * step >= step
        entries[i] = (pane * stride + codes[i]) & -<uint64_t>covers(span, times[i])
        ensure(entries[i] < ENTRIES)


cdef inline uint64_t remoteness(Span span, int64_t time) noexcept nogil:
    if span.length == 0:
        return ~0ULL
    return time - span.start if time > span.start else span.start - time


cdef inline bint lay_strip(Shortcuts* cuts, Span pane) noexcept nogil:
    """Around this pane, unless so few fit that it would not pay, or its times could overflow."""
    cdef uint64_t panes = min(ENTRIES // cuts.codes, (1ULL << 61) // pane.length)
    if panes < 4 or not -(1LL << 62) < pane.start < 1LL << 62:
        return False
    cuts.step, cuts.origin = pane.length, pane.start - <int64_t>(panes // 2 * pane.length)
    cuts.spans[0], cuts.spans[1] = Span(cuts.origin, panes * pane.length), Span(0, 0)
    memset(cuts.groups, 0, 4 * panes * cuts.codes)
    return True


cdef inline void note_group(Shortcuts* cuts, Span pane, bint even, size_t code, uint32_t group) noexcept nogil:
    """For a pane none of whose windows is closed. It is `even` if all panes are as long, and leave no gaps."""
    cdef size_t side = covers(cuts.spans[1], pane.start)
    if not covers(cuts.spans[side], pane.start):
        cuts.strays += 1
        if cuts.strays < STRAYS_TO_MOVE or cuts.step and cuts.moves:
            return
        cuts.strays, cuts.known, cuts.moves = 0, 0, cuts.moves + 1
        if not (even and (cuts.step or cuts.moves > MOVES_BEFORE_STRIP) and lay_strip(cuts, pane)):
            if cuts.step:
                forget_shortcuts(cuts)
            side = remoteness(cuts.spans[1], pane.start) > remoteness(cuts.spans[0], pane.start)
            cuts.spans[side] = pane
            memset(cuts.groups + side * MOST_CODES, 0, 4 * cuts.codes)
    if cuts.step:
        cuts.groups[<uint64_t>(pane.start - cuts.origin) // cuts.step * cuts.codes + code] = group
    else:
        cuts.groups[side * MOST_CODES + code] = group
