"""Discards the rows that cannot be in their group's top n, so that few are left to sort."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, UNSET, real_to_rank, unlikely
from engine._kernels.base.columns cimport REAL, SIGNED, Column, Selection, consecutive, load_words, next_chunk
from engine._kernels.base.heap cimport Entry, Heap, free_heap, push, replace_top
from engine._kernels.base.memory cimport Usage, release, resize


cdef void load_scores(Column values, Selection rows, bint highest, int64_t* scores) noexcept nogil:
    """Convert values to int64 scores, in which higher is better and null is worst."""
    cdef int32_t[CHUNK] scratch
    cdef uint8_t[CHUNK] valid
    cdef uint64_t* words = <uint64_t*>scores
    cdef uint64_t flips = (0 if values.values.layout == SIGNED else 1ULL << 63) ^ (0 if highest else ~0ULL)
    cdef Py_ssize_t i
    load_words(&values.values, values.locate(rows, scratch, valid), words)
    if values.values.layout == REAL:
        for i in range(rows.count):
            words[i] = real_to_rank(words[i] if words[i] << 1 else 0)
    for i in range(rows.count):
        words[i] ^= flips
    if values.nullable:
        for i in range(rows.count):
            scores[i] = scores[i] if valid[i] else UNSET


def contenders(numbers, const int32_t[::1] groups, Py_ssize_t group_count, Py_ssize_t n, bint highest):
    """Return the positions of the rows in their group's top n, with ties. If `groups` is None, there is one group."""
    cdef Column values = Column(numbers)
    cdef int64_t[::1] positions = np.empty(values.length + 1, np.int64)
    cdef int64_t[CHUNK] scores
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef bint grouped = groups is not None
    cdef Py_ssize_t i, kept = 0, count = 0
    cdef int64_t[::1] kept_scores = np.empty(values.length + 1, np.int64)
    cdef Usage usage
    cdef Heap* best = <Heap*>resize(&usage, NULL, 0, group_count, sizeof(Heap))
    cdef Heap* heap = best
    try:
        with nogil:
            while next_chunk(&rows, values.length):
                load_scores(values, rows, highest, scores)
                for i in range(rows.count):
                    heap = best + groups[rows.base + i] if grouped else best
                    if unlikely(heap.count < n):
                        push(&usage, heap, scores[i], 0)
                    elif scores[i] < heap.entries[0].time:
                        continue
                    elif scores[i] > heap.entries[0].time:
                        replace_top(heap, Entry(scores[i], 0))
                    positions[count], kept_scores[count] = rows.base + i, scores[i]
                    count += 1
            for i in range(count):
                heap = best + groups[positions[i]] if grouped else best
                positions[kept] = positions[i]
                kept += kept_scores[i] >= heap.entries[0].time
    finally:
        for i in range(group_count):
            free_heap(&usage, best + i)
        release(&usage, best, 0)
    return np.asarray(positions)[:kept].copy()
