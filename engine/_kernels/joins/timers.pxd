# Keeps a timer for each row of a join. Rows are numbered from 0, and arrive roughly in the order of their timers.
#
# The heap holds only blocks of rows, each keyed by its earliest timer. A row is then usually examined a few times,
# and in the worst order it costs one pass over its block.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.arithmetic cimport END, unlikely
from engine._kernels.base.heap cimport Heap, free_heap, pop, push, soonest
from engine._kernels.base.memory cimport Usage, release, resize


cdef enum:
    BLOCK_ROWS = 64


cdef struct RowTimers:
    int64_t* times          # END for none
    int64_t* soonest        # each block's earliest timer; a heap entry that disagrees with it is stale
    Py_ssize_t blocks
    Heap heap


cdef inline int grow_timers(Usage* usage, RowTimers* timers, Py_ssize_t blocks) except -1 nogil:
    cdef Py_ssize_t i
    timers.times = <int64_t*>resize(usage, timers.times, timers.blocks, blocks, 8 * BLOCK_ROWS)
    timers.soonest = <int64_t*>resize(usage, timers.soonest, timers.blocks, blocks, 8)
    for i in range(timers.blocks, blocks):
        timers.soonest[i] = END
    for i in range(timers.blocks * BLOCK_ROWS, blocks * BLOCK_ROWS):
        timers.times[i] = END
    timers.blocks = blocks


cdef inline int set_timer(Usage* usage, RowTimers* timers, uint32_t row, int64_t time) except -1 nogil:
    cdef Py_ssize_t block = row // BLOCK_ROWS
    if unlikely(block >= timers.blocks):
        grow_timers(usage, timers, block + block // 2 + 1)
    timers.times[row] = time
    if unlikely(time < timers.soonest[block]):
        timers.soonest[block] = time
        push(usage, &timers.heap, time, block)


cdef inline Py_ssize_t take_due(Usage* usage, RowTimers* timers, int64_t limit, uint32_t* rows) except -1 nogil:
    """Pop up to BLOCK_ROWS rows whose timers are due by `limit`, which is below END, and return their number."""
    cdef Py_ssize_t row, block, count = 0
    cdef int64_t time, rest
    cdef bint is_due
    while count == 0 and soonest(&timers.heap) <= limit:
        time = soonest(&timers.heap)
        block, rest = pop(&timers.heap), END
        if time != timers.soonest[block]:
            continue
        for row in range(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS):
            is_due, rows[count] = timers.times[row] <= limit, row
            timers.times[row] = END if is_due else timers.times[row]
            count, rest = count + is_due, min(rest, timers.times[row])
        timers.soonest[block] = rest
        if rest != END:
            push(usage, &timers.heap, rest, block)
    return count


cdef inline void free_timers(Usage* usage, RowTimers* timers) noexcept nogil:
    release(usage, timers.times, 8 * BLOCK_ROWS * timers.blocks)
    release(usage, timers.soonest, 8 * timers.blocks)
    free_heap(usage, &timers.heap)
    timers.times = timers.soonest = NULL
    timers.blocks = 0
