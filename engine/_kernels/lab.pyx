"""The loops of the watermark lab, which takes one log through many strategies at once."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint64_t

from engine._kernels.assign cimport Grid, Pane
from engine._kernels.base cimport CHUNK, END, UNSET, fold, unlikely
from engine._kernels.cells cimport Cell, KeyEncoder, is_long, stable_hash
from engine._kernels.columns cimport Column, Selection, consecutive
from engine._kernels.estimator cimport distance


cdef enum:
    SLOT_BITS = 14
    MOST_GROUPS = 1 << (SLOT_BITS - 1)


cdef struct Slot:
    Cell key
    int64_t pane
    int64_t row


cdef KeyEncoder encoder_of(keys, Py_ssize_t rows):
    cdef KeyEncoder encoder = KeyEncoder(len(keys))
    if any([len(key) != rows for key in keys]):
        raise TypeError("the columns of a batch must be of one length")
    encoder.bind(tuple([Column(key) for key in keys]))
    return encoder


def saving_delays(const int64_t[::1] deadlines, const int64_t[:, ::1] steps, int64_t watermark):
    """The rows that a timeline, starting from `watermark`, makes late, and by how much it must be lowered for each."""
    cdef int64_t[::1] rows = np.empty(deadlines.shape[0], np.int64), delays = np.empty(deadlines.shape[0], np.int64)
    cdef Py_ssize_t step, stop, i = 0, found = 0
    with nogil:
        for step in range(steps.shape[0] + 1):
            stop = min(steps[step, 0], deadlines.shape[0]) if step < steps.shape[0] else deadlines.shape[0]
            while i < stop:
                if unlikely(deadlines[i] <= watermark):
                    rows[found], delays[found] = i, distance(watermark, deadlines[i] - 1)
                    found += 1
                i += 1
            if step < steps.shape[0]:
                watermark = steps[step, 1]
    return np.asarray(rows)[:found], np.asarray(delays)[:found]


def thin(Grid grid not None, edges, const int64_t[::1] times, keys, const int64_t[::1] ceilings, Py_ssize_t stride):
    """Let one row stand for all those of its key and pane that no watermark can touch.

    No watermark is above `ceilings[n]` in the nth run of `stride` rows. A row whose pane ends after that neither fires
    a window nor misses one, so counting it earlier, with the first of its kind, changes no count at any firing.
    Gives the positions of the rows to keep and, by position, how many each stands for; or None if the keys are many.
    """
    cdef Py_ssize_t total = times.shape[0], i, row, at, kept = 0, groups = 0
    if stride < 1 or CHUNK % stride or ceilings.shape[0] * stride < total:
        raise TypeError("every row needs a ceiling")
    cdef KeyEncoder encoder = encoder_of(keys, total)
    cdef int32_t[::1] positions = np.empty(total, np.int32)
    cdef int64_t[::1] weights = np.empty(total, np.int64)
    cdef int64_t[::1] memory = np.zeros((sizeof(Slot) // 8) << SLOT_BITS, np.int64)
    cdef Slot* slots = <Slot*>&memory[0]
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef Cell[CHUNK] cells
    cdef Cell key
    cdef Pane nowhere = Pane(0, END, UNSET, 0, 0)
    cdef Pane pane = nowhere, other = nowhere
    cdef int64_t time, ceiling = END
    grid.bind(edges)
    with nogil:
        while rows.base < total and groups < MOST_GROUPS:
            rows.count = min(CHUNK, total - rows.base)
            encoder.encode(rows, cells)
            for i in range(rows.count):
                row = rows.base + i
                time, key = times[row], cells[i]
                if unlikely(i & (stride - 1) == 0):
                    ceiling = ceilings[row // stride]
                if unlikely(not pane.start <= time < pane.end):
                    pane, other = other, pane
                    if not pane.start <= time < pane.end and not grid.locate(time, &pane):
                        pane = nowhere
                if pane.end > ceiling:
                    if unlikely(is_long(&key)):
                        key.low = stable_hash(&key)  # its bytes last only for this chunk
                    at = fold(key.low ^ 0x8BB84B93962EACC9ULL, key.high + pane.index) * 0x9E3779B97F4A7C15ULL >> (
                        64 - SLOT_BITS
                    )
                    while slots[at].key.high and (
                        (slots[at].key.low ^ key.low) | (slots[at].key.high ^ key.high) | (slots[at].pane ^ pane.index)
                    ):
                        at = (at + 1) & ((1 << SLOT_BITS) - 1)
                    if slots[at].key.high:
                        weights[slots[at].row] += 1
                        continue
                    slots[at] = Slot(key, pane.index, row)
                    groups += 1
                positions[kept], weights[row] = row, 1
                kept += 1
            rows.base += CHUNK
    return None if rows.base < total else (np.asarray(positions)[:kept], np.asarray(weights))


def fingerprints(keys, Py_ssize_t total):
    """64 bits for each row's key."""
    cdef KeyEncoder encoder = encoder_of(keys, total)
    cdef uint64_t[::1] prints = np.empty(total, np.uint64)
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef Cell[CHUNK] cells
    cdef Py_ssize_t i
    with nogil:
        while rows.base < total:
            rows.count = min(CHUNK, total - rows.base)
            encoder.encode(rows, cells)
            for i in range(rows.count):
                prints[rows.base + i] = stable_hash(&cells[i])
            rows.base += CHUNK
    return np.asarray(prints).view(np.int64)
