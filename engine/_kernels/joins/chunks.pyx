"""Finds held rows in the Arrow batches in which they came."""
import numpy as np
import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t, uintptr_t

from engine._kernels.base.arithmetic cimport ensure, unlikely
from engine._kernels.base.columns cimport OFFSETS, REAL, Buffers, Column

from engine._kernels.base.interleave import Picks


cdef extern from "survey.h" nogil:
    ctypedef struct RowSurvey "fm_row_survey":
        int32_t lowest, highest, signs, jumps
    RowSurvey survey_rows "fm_survey_rows"(const int32_t* rows, int64_t count)


ctypedef fused Offset:
    int32_t
    int64_t


cdef enum:
    GUIDE_SIZE = 1 << 12


# What finding a row needs of a chunk.
cdef struct Extent:
    uint32_t first, stop
    const int32_t* positions


cdef class Chunk:
    """The columns of `count` held rows with consecutive numbers. `positions` says where each is, unless it is None."""
    cdef readonly object columns, positions
    cdef public Py_ssize_t first
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t length      # of the columns
    cdef const int32_t[::1] position_view
    cdef list views
    # The store sets these: the mean bytes of a row and, if some values are far longer than most, each row's extra.
    cdef public int64_t row_bytes
    cdef public object extra

    def __init__(self, columns, Py_ssize_t first, positions):
        self.columns, self.first, self.positions, self.position_view = columns, first, positions, positions
        self.length, self.views = columns.num_rows, [None] * columns.num_columns
        self.count = self.length if positions is None else len(positions)

    cdef Column view(self, Py_ssize_t column):
        if self.views[column] is None:
            self.views[column] = Column(self.columns.column(column))
        return self.views[column]

    def measure_text(self, Py_ssize_t column):
        """Return the mean bytes of a value with its offset, and those of the longest, in a column of text or bytes."""
        cdef const Buffers* text = &self.view(column).values
        if text.layout != OFFSETS:
            raise TypeError("the column has no offsets")
        if text.width == 4:
            return measure_offsets(<const int32_t*>text.values + text.offset, text.length)
        return measure_offsets(<const int64_t*>text.values + text.offset, text.length)


cdef tuple measure_offsets(const Offset* offsets, Py_ssize_t count):
    cdef Offset length, longest = 0
    cdef Py_ssize_t i
    for i in range(count):
        length = offsets[i + 1] - offsets[i]
        longest = length if length > longest else longest
    return sizeof(Offset) + <double>(offsets[count] - offsets[0]) / count, longest


cdef Py_ssize_t chunk_of(list chunks, Py_ssize_t row) except -1:
    cdef Py_ssize_t middle, low = 0, high = len(chunks)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if (<Chunk?>chunks[middle]).first <= row else (low, middle)
    cdef Chunk chunk = chunks[low]
    if not chunk.first <= row < chunk.first + chunk.count:
        raise IndexError(row)
    return low


cdef void find_picks(
    const Extent* extents, uint32_t chunks, const int32_t* rows, Py_ssize_t count, bint has_missing, int64_t* picks
) noexcept nogil:
    """Find the rows among chunks that follow each other without a gap. A table by row number guesses each chunk."""
    cdef uint32_t[GUIDE_SIZE] guide
    cdef uint32_t first = extents[0].first, last = extents[chunks - 1].stop - 1 - first, chunk = 0, position
    cdef Py_ssize_t i
    cdef int shift = 0
    if chunks == 1 and not has_missing and extents[0].positions == NULL:
        for i in range(count):
            picks[i] = 1LL << 32 | <uint32_t>(rows[i] - first)
        return
    while last >> shift >= min(GUIDE_SIZE, count + 1):
        shift += 1
    for i in range((last >> shift) + 1):
        while first + (i << shift) >= extents[chunk].stop:
            chunk += 1
        guide[i] = chunk
    for i in range(count):
        if unlikely(rows[i] < 0):
            picks[i] = 0
            continue
        chunk = guide[(rows[i] - first) >> shift]
        while unlikely(<uint32_t>rows[i] >= extents[chunk].stop):
            chunk += 1
        ensure(chunk < chunks and <uint32_t>rows[i] >= extents[chunk].first)
        position = rows[i] - extents[chunk].first
        if extents[chunk].positions != NULL:
            position = extents[chunk].positions[position]
        picks[i] = <int64_t>(chunk + 1) << 32 | position


@cython.final
cdef class Picked:
    """Some held rows, in any order, and their side's chunks. A row of -1 is missing, and its values are null."""
    cdef readonly list chunks       # those from the lowest row's to the highest row's
    cdef readonly Py_ssize_t count
    # If the rows lie in order and side by side in one chunk's columns, this is the first one's position, and else -1.
    cdef readonly Py_ssize_t start
    cdef const int32_t[::1] rows
    cdef bint has_missing
    cdef object found, gatherer     # both are made at their first use

    def __init__(self, list chunks not None, const int32_t[::1] rows not None):
        cdef RowSurvey survey
        with nogil:
            survey = survey_rows(&rows[0] if rows.shape[0] else NULL, rows.shape[0])
        self.rows, self.count, self.has_missing, self.start, self.chunks = rows, rows.shape[0], survey.signs < 0, -1, []
        if survey.highest >= 0:
            self.chunks = chunks[chunk_of(chunks, survey.lowest):chunk_of(chunks, survey.highest) + 1]
        if len(self.chunks) == 1 and not self.has_missing and not survey.jumps and self.chunks[0].positions is None:
            self.start = survey.lowest - self.chunks[0].first

    cpdef object picks(self):
        """Return the rows as `Picks` takes them from `chunks`, of which there must be one or more."""
        if self.found is not None:
            return self.found
        found = np.frombuffer(pa.allocate_buffer(8 * self.count), np.int64)
        cdef int64_t[::1] picks = found
        cdef uint32_t chunks = len(self.chunks)
        cdef bytearray space = bytearray(sizeof(Extent) * chunks)
        cdef Extent* extents = <Extent*><char*>space
        cdef Py_ssize_t i
        cdef Chunk chunk
        for i, chunk in enumerate(self.chunks):
            extents[i] = Extent(chunk.first, chunk.first + chunk.count, NULL)
            if chunk.positions is not None:
                extents[i].positions = &chunk.position_view[0]
        with nogil:
            find_picks(extents, chunks, &self.rows[0], self.count, self.has_missing, &picks[0])
        self.found = found
        return found

    cdef object take_words(self, Py_ssize_t column, type):
        """Copy 8-byte values from one or two chunks by the rows' own numbers. Return None for any other column."""
        cdef uintptr_t[2] origins   # where each chunk's values would begin if its first row had the number 0
        cdef int32_t second = INT32_MAX
        cdef Py_ssize_t i
        cdef Chunk chunk
        cdef Column view
        if isinstance(type, pa.BaseExtensionType):
            return None
        for i, chunk in enumerate(self.chunks):
            view = chunk.view(column)
            if chunk.positions is not None or view.nullable or view.encoded:
                return None
            if view.values.layout > REAL or view.values.width != 8:
                return None
            origins[i] = <uintptr_t>view.values.values + 8 * (view.values.offset - chunk.first)
            if i:
                second = chunk.first
        taken = pa.allocate_buffer(8 * self.count)
        cdef uint64_t* out = <uint64_t*><uintptr_t>taken.address
        cdef const int32_t* rows = &self.rows[0]
        cdef Py_ssize_t count = self.count
        with nogil:
            for i in range(count):
                out[i] = (<const uint64_t*>(origins[rows[i] >= second] + 8 * <uintptr_t>rows[i]))[0]
        return pa.Array.from_buffers(type, count, [None, taken], 0)

    def row_bytes(self):
        """Return the most mean bytes of a row in any of the chunks, and whether any has `extra` bytes."""
        cdef int64_t most = 0
        cdef bint has_extra = False
        cdef Chunk chunk
        for chunk in self.chunks:
            most, has_extra = max(most, chunk.row_bytes), has_extra or chunk.extra is not None
        return most, has_extra

    def take(self, Py_ssize_t column, type):
        """Copy the rows' values from a column that has no children. Return None if Arrow must do it."""
        cdef Chunk chunk
        if 1 <= len(self.chunks) <= 2 and not self.has_missing:
            words = self.take_words(column, type)
            if words is not None:
                return words
        if self.gatherer is None:
            lengths = np.array([chunk.length for chunk in self.chunks], np.int64)
            self.gatherer = Picks(self.picks(), lengths, are_checked=not self.has_missing)
        return self.gatherer.take(type, [chunk.view(column) for chunk in self.chunks])
