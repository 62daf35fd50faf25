"""The loops of the watermark lab, which takes one log through many strategies at once."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, fold, likely, unlikely
from engine._kernels.base.columns cimport Column, Selection, consecutive
from engine._kernels.keys.cells cimport Cell, KeyEncoder, is_long, stable_hash
from engine._kernels.watermarks.estimator cimport distance
from engine._kernels.windows.grids cimport Grid, Pane, RecentPanes, is_recent, no_panes, remember


cdef enum:
    SLOT_BITS = 14
    MOST_GROUPS = 1 << (SLOT_BITS - 1)


cdef struct Slot:
    Cell key
    int64_t pane_end
    int64_t row


cdef inline Slot* find(Slot* slots, Cell key, int64_t pane_end) noexcept nogil:
    """Its slot, or the empty one where it belongs."""
    cdef uint64_t mixed = fold(key.low ^ 0x8BB84B93962EACC9ULL, key.high + pane_end) * 0x9E3779B97F4A7C15ULL
    cdef uint64_t at = mixed >> (64 - SLOT_BITS)
    while unlikely(
        ((slots[at].key.low ^ key.low) | (slots[at].key.high ^ key.high) | (slots[at].pane_end ^ pane_end)) != 0
    ) and slots[at].key.high:
        at = (at + 1) & ((1 << SLOT_BITS) - 1)
    return slots + at


cdef KeyEncoder encoder_of(keys, Py_ssize_t rows):
    cdef KeyEncoder encoder = KeyEncoder(len(keys))
    if any([len(key) != rows for key in keys]):
        raise TypeError("the columns of a batch must be of one length")
    encoder.bind(tuple([Column(key) for key in keys]))
    return encoder


def lowered(const int64_t[:, ::1] steps, int64_t delay):
    """A timeline whose watermarks are so much earlier."""
    cdef int64_t[:, ::1] shifted = np.empty((steps.shape[0], 3), np.int64)
    cdef Py_ssize_t i
    for i in range(steps.shape[0]):
        shifted[i, 0], shifted[i, 1], shifted[i, 2] = steps[i, 0], earlier(steps[i, 1], delay), steps[i, 2]
    return np.asarray(shifted)


def step_at(const int64_t[::1] before, const int64_t[:, ::1] steps, const int64_t[::1] rows):
    """The step that is in force when each of these rows is judged; `before`, until the first."""
    cdef int64_t[:, ::1] found = np.empty((rows.shape[0], 3), np.int64)
    cdef Py_ssize_t i, column, low, count
    for i in range(rows.shape[0]):
        low, count = -1, steps.shape[0] + 1
        while count > 1:
            low += count // 2 if steps[low + count // 2, 0] <= rows[i] else 0
            count -= count // 2
        for column in range(3):
            found[i, column] = before[column] if low < 0 else steps[low, column]
    return np.asarray(found)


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
    cdef Py_ssize_t total = times.shape[0], i, row, kept = 0, groups = 0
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
    cdef Pane pane
    cdef RecentPanes recent = no_panes()
    cdef int64_t time, end, ceiling = END
    cdef Slot* slot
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
                if likely(is_recent(&recent, time)):
                    end = recent.end if time >= recent.middle else recent.middle
                elif grid.locate(time, &pane):
                    end = pane.end
                    remember(&recent, &pane)
                else:
                    end = UNSET
                if likely(end > ceiling):
                    if unlikely(is_long(&key)):
                        key.low = stable_hash(&key)  # its bytes last only for this chunk
                    slot = find(slots, key, end)
                    if likely(slot.key.high != 0):
                        weights[slot.row] += 1
                        continue
                    slot[0] = Slot(key, end, row)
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
