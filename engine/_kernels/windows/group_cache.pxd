# The group cache maps a row's time and key code to its group, with no hashing and no branch.
#
# An array holds the groups that the batch's codes have used in a few open panes. At first it covers any two panes,
# which a vector loop tells apart. If rows scatter over more, and panes have equal length, it covers a strip of
# adjacent panes, which a multiplication tells apart. All other rows map to entry 0, which is always 0.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport CHUNK, Span, code_by_span, ensure, high_product
from engine._kernels.keys.codebook cimport MOST_CODES


cdef enum:
    ENTRIES = 2 * MOST_CODES
    ROWS_AT_ONCE = 256      # moving the cache discards up to this many rows' entries
    MISSES_TO_MOVE = 32
    MOVES_BEFORE_STRIP = 3


cdef struct GroupCache:
    uint32_t* groups            # ENTRIES long
    size_t codes                # the highest code + 1
    Span spans[2]               # the two panes, or the open part of the strip; of length 0 for none
    uint64_t step               # the length of the strip's panes; 0 when there is no strip
    int64_t origin              # where the strip began
    uint32_t entries[CHUNK]     # each row's index in `groups`
    Py_ssize_t known            # `entries` is valid from the current row up to this one
    int misses, moves           # counted within the current chunk


cdef inline void clear_cache(GroupCache* cache) noexcept nogil:
    cache.spans[0].length = cache.spans[1].length = cache.step = cache.known = 0


cdef inline void evict_closed(GroupCache* cache, int64_t horizon) noexcept nogil:
    """Remove the panes that end at or before `horizon` from the cache."""
    cdef Span* span
    cdef uint64_t closed
    cdef int side
    for side in range(2):
        span = &cache.spans[side]
        if span.length and horizon > span.start:
            closed = min(<uint64_t>(horizon - span.start), span.length)
            closed -= closed % (cache.step if cache.step else span.length)
            if closed:
                span.start, span.length, cache.known = span.start + closed, span.length - closed, 0


cdef inline bint covers(Span span, int64_t time) noexcept nogil:
    return <uint64_t>(time - span.start) < span.length


cdef inline void find_entries(
    GroupCache* cache, Py_ssize_t first, Py_ssize_t count, const int64_t* times, const uint16_t* codes
) noexcept nogil:
    cdef uint32_t* entries = cache.entries + first
    cdef uint64_t into, pane, step = cache.step, stride = cache.codes
    cdef Span span = cache.spans[0]
    cdef int64_t origin = cache.origin
    cdef Py_ssize_t i
    cache.known = first + count
    if not step:
        code_by_span(times, codes, count, cache.spans, MOST_CODES, entries)
        return
    cdef uint64_t reciprocal = ~0ULL // step
    for i in range(count):
        into = times[i] - origin
        pane = high_product(into, reciprocal)  # right, or one too low
        pane += into - pane * step >= step
        entries[i] = (pane * stride + codes[i]) & -<uint64_t>covers(span, times[i])
        ensure(entries[i] < ENTRIES)


cdef inline uint64_t distance_to(Span span, int64_t time) noexcept nogil:
    if span.length == 0:
        return ~0ULL
    return time - span.start if time > span.start else span.start - time


cdef inline bint start_strip(GroupCache* cache, Span pane) noexcept nogil:
    """Center a strip on this pane. Return False instead if too few panes would fit, or times could overflow."""
    cdef uint64_t panes = min(ENTRIES // cache.codes, (1ULL << 61) // pane.length)
    if panes < 4 or not -(1LL << 62) < pane.start < 1LL << 62:
        return False
    cache.step, cache.origin = pane.length, pane.start - <int64_t>(panes // 2 * pane.length)
    cache.spans[0], cache.spans[1] = Span(cache.origin, panes * pane.length), Span(0, 0)
    memset(cache.groups, 0, 4 * panes * cache.codes)
    return True


cdef inline void cache_group(GroupCache* cache, Span pane, bint even, size_t code, uint32_t group) noexcept nogil:
    """Cache a group of a pane with no closed window. `even` says that panes have equal length and no gaps."""
    cdef size_t side = covers(cache.spans[1], pane.start)
    if not covers(cache.spans[side], pane.start):
        cache.misses += 1
        if cache.misses < MISSES_TO_MOVE or cache.step and cache.moves:
            return
        cache.misses, cache.known, cache.moves = 0, 0, cache.moves + 1
        if not (even and (cache.step or cache.moves > MOVES_BEFORE_STRIP) and start_strip(cache, pane)):
            if cache.step:
                clear_cache(cache)
            side = distance_to(cache.spans[1], pane.start) > distance_to(cache.spans[0], pane.start)
            cache.spans[side] = pane
            memset(cache.groups + side * MOST_CODES, 0, 4 * cache.codes)
    if cache.step:
        cache.groups[<uint64_t>(pane.start - cache.origin) // cache.step * cache.codes + code] = group
    else:
        cache.groups[side * MOST_CODES + code] = group
