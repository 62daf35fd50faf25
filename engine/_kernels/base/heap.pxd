# Implements a binary min-heap of (time, item) entries. Ties go to the lower item.
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport qsort

from engine._kernels.base.arithmetic cimport END, ensure, prefetch, unlikely
from engine._kernels.base.memory cimport Usage, release, resize


cdef enum:
    CACHED_ENTRIES = 1 << 12


cdef struct Entry:
    int64_t time
    uint64_t item


cdef struct Heap:
    Entry* entries
    Py_ssize_t count
    Py_ssize_t capacity


cdef inline bint precedes(Entry a, Entry b) noexcept nogil:
    return (a.time < b.time) | ((a.time == b.time) & (a.item < b.item))


cdef inline int64_t soonest(const Heap* heap) noexcept nogil:
    return heap.entries[0].time if heap.count else END


cdef inline void sift_up(Heap* heap, Py_ssize_t at, Entry entry) noexcept nogil:
    while at > 0 and precedes(entry, heap.entries[(at - 1) >> 1]):
        heap.entries[at] = heap.entries[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap.entries[at] = entry


cdef inline void replace_top(Heap* heap, Entry entry) noexcept nogil:
    """Replace the minimum. The hole sinks to a leaf without branching, since the new entry usually belongs low."""
    cdef Entry* entries = heap.entries
    cdef Py_ssize_t at = 0, child = 1, line
    while child + 1 < heap.count:
        if heap.count > CACHED_ENTRIES:
            for line in range(5):
                prefetch(entries + 8 * child + 7 + 4 * line)  # three levels down
        child += precedes(entries[child + 1], entries[child])
        entries[at] = entries[child]
        at, child = child, 2 * child + 1
    if child < heap.count:
        entries[at] = entries[child]
        at = child
    sift_up(heap, at, entry)


cdef inline int push(Usage* usage, Heap* heap, int64_t time, uint64_t item) except -1 nogil:
    if unlikely(heap.count == heap.capacity):
        heap.entries = <Entry*>resize(usage, heap.entries, heap.capacity, 2 * heap.capacity + 8, sizeof(Entry))
        heap.capacity = 2 * heap.capacity + 8
    heap.count += 1
    sift_up(heap, heap.count - 1, Entry(time, item))


cdef inline uint64_t pop(Heap* heap) noexcept nogil:
    ensure(heap.count > 0)
    cdef uint64_t item = heap.entries[0].item
    heap.count -= 1
    if heap.count:
        replace_top(heap, heap.entries[heap.count])
    return item


cdef inline int compare_entries(const void* a, const void* b) noexcept nogil:
    return precedes((<Entry*>b)[0], (<Entry*>a)[0]) - precedes((<Entry*>a)[0], (<Entry*>b)[0])


cdef inline void sort_heap(Heap* heap) noexcept nogil:
    """Sort the entries in place. A sorted array is still a valid heap."""
    if heap.count:
        qsort(heap.entries, heap.count, sizeof(Entry), compare_entries)


cdef inline void free_heap(Usage* usage, Heap* heap) noexcept nogil:
    release(usage, heap.entries, heap.capacity * sizeof(Entry))
    heap[0] = Heap(NULL, 0, 0)
