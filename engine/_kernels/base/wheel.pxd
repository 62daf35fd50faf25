# Implements a hierarchical timing wheel: a priority queue for times that are never before the last one taken.
#
# A timer's level is the highest byte in which its time differs from `now`, and its bucket is the value of that byte.
# Adding a timer appends to a bucket. A timer moves down at most once per level, with its whole bucket, so memory is
# read sequentially. A large binary heap would miss the cache at every level.
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport (
    END, UNSET, ensure, leading_zeros, prefetch_both_ends, trailing_zeros, unlikely,
)
from engine._kernels.base.heap cimport Entry
from engine._kernels.base.memory cimport Usage, release, resize


cdef enum:
    BUCKETS = 8 * 256
    NEAR_TIMERS = 4096      # the items of this many timers stay cached until the timers are taken
    TIMERS_AHEAD = 32
    KEPT_CAPACITY = 16      # an emptied bucket keeps an array of up to this size


cdef struct TimerBucket:
    Entry* entries
    uint32_t count
    uint32_t capacity


cdef struct Wheel:
    uint64_t now            # encoded by `rank_of`
    Py_ssize_t count
    uint64_t filled_words   # a bit for each word of `filled` that is not 0
    uint64_t filled[32]
    TimerBucket buckets[BUCKETS]


cdef inline uint64_t rank_of(int64_t time) noexcept nogil:
    return <uint64_t>time ^ 1ULL << 63


cdef inline size_t bucket_for(const Wheel* wheel, int64_t time) noexcept nogil:
    cdef uint64_t rank = max(rank_of(time), wheel.now)
    cdef int level = (63 - leading_zeros(rank ^ wheel.now | 1)) >> 3
    return 256 * level + (rank >> 8 * level & 255)


cdef inline void mark_filled(Wheel* wheel, size_t index, Py_ssize_t timers) noexcept nogil:
    wheel.count += timers
    wheel.filled[index >> 6] |= 1ULL << (index & 63)
    wheel.filled_words |= 1ULL << (index >> 6)


cdef inline int add_timer(Usage* usage, Wheel* wheel, Entry entry) except -1 nogil:
    cdef size_t index = bucket_for(wheel, entry.time)
    cdef TimerBucket* bucket = &wheel.buckets[index]
    cdef size_t capacity = 2 * <size_t>bucket.capacity + 4
    if unlikely(bucket.count == bucket.capacity):
        capacity = min(capacity, <size_t>0xFFFFFFFFU)
        bucket.entries = <Entry*>resize(usage, bucket.entries, bucket.capacity, capacity, sizeof(Entry))
        bucket.capacity = capacity
    bucket.entries[bucket.count] = entry
    bucket.count += 1
    mark_filled(wheel, index, 1)


cdef inline size_t first_bucket(const Wheel* wheel) noexcept nogil:
    cdef size_t word = trailing_zeros(wheel.filled_words)
    return 64 * word + trailing_zeros(wheel.filled[word])


cdef inline int64_t start_of(const Wheel* wheel, size_t index) noexcept nogil:
    cdef int shift = 8 * (index >> 8)
    return <int64_t>((wheel.now >> shift & ~255ULL | index & 255) << shift ^ 1ULL << 63)


cdef inline int64_t no_timer_before(const Wheel* wheel) noexcept nogil:
    """Return a lower bound on the earliest timer, or END if there is none."""
    return start_of(wheel, first_bucket(wheel)) if wheel.count else END


cdef inline void empty_bucket(Usage* usage, Wheel* wheel, size_t index) noexcept nogil:
    cdef TimerBucket* bucket = &wheel.buckets[index]
    wheel.count -= bucket.count
    bucket.count = 0
    if bucket.capacity > KEPT_CAPACITY:
        release(usage, bucket.entries, bucket.capacity * sizeof(Entry))
        bucket[0] = TimerBucket(NULL, 0, 0)
    wheel.filled[index >> 6] &= ~(1ULL << (index & 63))
    wheel.filled_words &= ~(<uint64_t>(wheel.filled[index >> 6] == 0) << (index >> 6))


cdef inline int cascade(
    Usage* usage, Wheel* wheel, size_t index, int64_t limit, const char* items, size_t item_size
) except -1 nogil:
    """Move the first bucket's timers to the lower levels, which are empty."""
    cdef TimerBucket* bucket = &wheel.buckets[index]
    cdef int64_t soonest = END, latest = UNSET
    cdef size_t i, target
    for i in range(bucket.count):
        soonest, latest = min(soonest, bucket.entries[i].time), max(latest, bucket.entries[i].time)
    wheel.now = rank_of(min(soonest, limit))
    # A large bucket whose timers share one time moves by swapping arrays.
    if soonest == latest and bucket.count > NEAR_TIMERS:
        target = bucket_for(wheel, soonest)
        ensure(target < index and wheel.buckets[target].count == 0)
        bucket[0], wheel.buckets[target] = wheel.buckets[target], bucket[0]
        mark_filled(wheel, target, 0)
    for i in range(bucket.count):
        if items != NULL and bucket.count <= NEAR_TIMERS:
            prefetch_both_ends(items + bucket.entries[i].item * item_size, item_size)
        add_timer(usage, wheel, bucket.entries[i])
    empty_bucket(usage, wheel, index)


cdef inline bint take_timer(
    Usage* usage, Wheel* wheel, int64_t limit, Entry* taken, const char* items, size_t item_size
) except -1 nogil:
    """Pop the earliest timer if it is due by `limit`, and return whether it was. Prefetch later timers' items."""
    cdef size_t index
    cdef TimerBucket* bucket
    while wheel.count:
        index = first_bucket(wheel)
        if start_of(wheel, index) > limit:
            break
        bucket = &wheel.buckets[index]
        if index < 256:
            wheel.now = rank_of(start_of(wheel, index))
            bucket.count -= 1
            wheel.count -= 1
            taken[0] = bucket.entries[bucket.count]
            if bucket.count >= TIMERS_AHEAD:
                prefetch_both_ends(items + bucket.entries[bucket.count - TIMERS_AHEAD].item * item_size, item_size)
            elif bucket.count == 0:
                empty_bucket(usage, wheel, index)
            return True
        cascade(usage, wheel, index, limit, items, item_size)
    return False


cdef inline Py_ssize_t take_timers(
    Usage* usage, Wheel* wheel, int64_t limit, Entry* taken, Py_ssize_t most
) except -1 nogil:
    """Pop up to `most` timers that are due by `limit`, earliest first, and return their number."""
    cdef size_t index
    cdef TimerBucket* bucket
    cdef Py_ssize_t some, count = 0
    while wheel.count and count < most:
        index = first_bucket(wheel)
        if start_of(wheel, index) > limit:
            break
        if index >= 256:
            cascade(usage, wheel, index, limit, NULL, 0)
            continue
        bucket, wheel.now = &wheel.buckets[index], rank_of(start_of(wheel, index))
        some = min(<Py_ssize_t>bucket.count, most - count)
        bucket.count -= some
        wheel.count -= some
        memcpy(taken + count, bucket.entries + bucket.count, some * sizeof(Entry))
        count += some
        if bucket.count == 0:
            empty_bucket(usage, wheel, index)
    return count


cdef inline void clear_wheel(Usage* usage, Wheel* wheel) noexcept nogil:
    cdef size_t index
    for index in range(BUCKETS):
        empty_bucket(usage, wheel, index)
        release(usage, wheel.buckets[index].entries, wheel.buckets[index].capacity * sizeof(Entry))
        wheel.buckets[index] = TimerBucket(NULL, 0, 0)
