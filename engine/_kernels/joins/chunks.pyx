"""Gathers the columns of held rows from the Arrow batches in which they came, in one pass over any number of them."""
import numpy as np
import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport ensure, unlikely
from engine._kernels.base.columns cimport BITS, OFFSETS, Buffers, Column


ctypedef fused Word:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused Offset:
    int32_t
    int64_t


cdef enum:
    GUIDE_BITS = 12
    WIDE_COPY = 16


# Where a row's values are. Rows that are missing have a chunk of their own, after the real ones.
cdef struct Place:
    uint32_t chunk
    uint32_t position


# What finding a row's place needs of a chunk.
cdef struct Extent:
    uint32_t first, stop
    const int32_t* positions


# One column of one chunk.
cdef struct Source:
    const uint8_t* values       # from the first row on, except for bits
    const uint8_t* validity
    const uint8_t* text
    int64_t offset              # of the first row's bit
    int64_t last_wide_read      # the last offset in `text` at which WIDE_COPY bytes can be read


cdef inline void* address_of(buffer) except? NULL:
    return <void*><uintptr_t>buffer.address


cdef inline int64_t offset_at(const Buffers* text, int64_t position) noexcept:
    if text.width == 4:
        return (<const int32_t*>text.values)[text.offset + position]
    return (<const int64_t*>text.values)[text.offset + position]


cdef class Chunk:
    """The columns of `count` held rows with consecutive numbers. `positions` says where each is, unless it is None."""
    cdef readonly object columns, positions
    cdef public Py_ssize_t first
    cdef readonly Py_ssize_t count
    cdef const int32_t[::1] position_view
    cdef list views
    # The store sets these: the mean bytes of a row and, if some values are far longer than most, each row's extra.
    cdef public int64_t row_bytes
    cdef public object extra

    def __init__(self, columns, Py_ssize_t first, positions):
        self.columns, self.first, self.positions, self.position_view = columns, first, positions, positions
        self.count = columns.num_rows if positions is None else len(positions)
        self.views = [None] * columns.num_columns

    cdef Column view(self, Py_ssize_t column):
        if self.views[column] is None:
            self.views[column] = Column(self.columns.column(column))
        return self.views[column]

    def measure_text(self, Py_ssize_t column):
        """Return the mean bytes of a value with its offset, and those of the longest, in a column of text or bytes."""
        cdef const Buffers* text = &self.view(column).values
        if text.layout != OFFSETS:
            raise TypeError("the column has no offsets")
        cdef double mean = text.width + <double>(offset_at(text, text.length) - offset_at(text, 0)) / text.length
        if text.width == 4:
            return mean, longest_text(<const int32_t*>text.values + text.offset, text.length)
        return mean, longest_text(<const int64_t*>text.values + text.offset, text.length)


cdef Offset longest_text(const Offset* offsets, Py_ssize_t count) noexcept nogil:
    cdef Offset length, longest = 0
    cdef Py_ssize_t i
    for i in range(count):
        length = offsets[i + 1] - offsets[i]
        longest = length if length > longest else longest
    return longest


cdef Py_ssize_t chunk_of(list chunks, Py_ssize_t row) except -1:
    cdef Py_ssize_t middle, low = 0, high = len(chunks)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if (<Chunk?>chunks[middle]).first <= row else (low, middle)
    cdef Chunk chunk = chunks[low]
    if not chunk.first <= row < chunk.first + chunk.count:
        raise IndexError(row)
    return low


cdef void find_places(
    const Extent* extents, uint32_t chunks, const int32_t* rows, Py_ssize_t count, bint has_missing, Place* places
) noexcept nogil:
    """Find the rows among chunks that follow each other without a gap. A table by row number guesses each chunk."""
    cdef uint32_t[1 << GUIDE_BITS] guide
    cdef uint32_t first = extents[0].first, last = extents[chunks - 1].stop - 1 - first, chunk = 0, position
    cdef Py_ssize_t i
    cdef int shift = 0
    if chunks == 1 and not has_missing and extents[0].positions == NULL:
        for i in range(count):
            places[i] = Place(0, rows[i] - first)
        return
    while last >> shift >= min(1 << GUIDE_BITS, 256 * chunks):
        shift += 1
    for i in range((last >> shift) + 1):
        while first + (i << shift) >= extents[chunk].stop:
            chunk += 1
        guide[i] = chunk
    for i in range(count):
        if unlikely(rows[i] < 0):
            places[i] = Place(chunks, 0)
            continue
        chunk = guide[(rows[i] - first) >> shift]
        while unlikely(<uint32_t>rows[i] >= extents[chunk].stop):
            chunk += 1
        ensure(chunk < chunks and <uint32_t>rows[i] >= extents[chunk].first)
        position = rows[i] - extents[chunk].first
        places[i] = Place(chunk, position if extents[chunk].positions == NULL else extents[chunk].positions[position])


cdef void gather_words(const Source* sources, const Place* places, Py_ssize_t count, Word* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = (<const Word*>sources[places[i].chunk].values)[places[i].position]


cdef void gather_bits(
    const Source* sources, const Place* places, Py_ssize_t count, bint of_validity, uint8_t* out
) noexcept nogil:
    cdef const uint8_t* bits
    cdef Py_ssize_t i
    cdef int64_t at
    memset(out, 0, (count + 7) // 8)
    for i in range(count):
        bits = sources[places[i].chunk].validity if of_validity else sources[places[i].chunk].values
        at = sources[places[i].chunk].offset + places[i].position
        out[i >> 3] |= (1 if bits == NULL else bits[at >> 3] >> (at & 7) & 1) << (i & 7)


cdef int64_t gather_ends(const Source* sources, const Place* places, Py_ssize_t count, Offset* ends) noexcept nogil:
    cdef const Offset* offsets
    cdef int64_t size = 0
    cdef Py_ssize_t i
    ends[0] = 0
    for i in range(count):
        offsets = <const Offset*>sources[places[i].chunk].values + places[i].position
        size += offsets[1] - offsets[0]
        ends[i + 1] = size
    return size


cdef void gather_text(
    const Source* sources, const Place* places, Py_ssize_t count, const Offset* ends, uint8_t* out
) noexcept nogil:
    cdef const Source* source
    cdef int64_t start, length
    cdef Py_ssize_t i
    for i in range(count):
        source, length = &sources[places[i].chunk], ends[i + 1] - ends[i]
        start = (<const Offset*>source.values)[places[i].position]
        if length <= WIDE_COPY and start <= source.last_wide_read:
            memcpy(out + ends[i], source.text + start, WIDE_COPY)
        elif length:
            memcpy(out + ends[i], source.text + start, length)


@cython.final
cdef class Picked:
    """Some held rows, in any order, found in their side's chunks. A row of -1 is missing, and its values are null."""
    cdef readonly list chunks       # those from the lowest row's to the highest row's
    cdef readonly Py_ssize_t count
    cdef object place_buffer
    cdef Place* places
    cdef bint has_missing
    cdef readonly bint is_slice     # whether the rows are adjacent in one chunk's columns, and in order

    def __init__(self, list chunks not None, const int32_t[::1] rows not None):
        cdef Py_ssize_t i, count = rows.shape[0]
        cdef int32_t lowest = INT32_MAX, highest = -1, signs = 0, disorder = 0, row
        for i in range(count):
            row = rows[i]
            signs, disorder = signs | row, disorder | (row - rows[0] - <int32_t>i)
            lowest = row & INT32_MAX if row & INT32_MAX < lowest else lowest
            highest = row if row > highest else highest
        self.count, self.has_missing = count, signs < 0
        self.chunks = chunks[chunk_of(chunks, lowest):chunk_of(chunks, highest) + 1] if highest >= 0 else []
        if not self.chunks:
            return
        self.place_buffer = pa.allocate_buffer(sizeof(Place) * count)
        self.places = <Place*>address_of(self.place_buffer)
        cdef uint32_t chunk_count = len(self.chunks)
        cdef bytearray space = bytearray(sizeof(Extent) * chunk_count)
        cdef Extent* extents = <Extent*><char*>space
        cdef Chunk chunk
        for i, chunk in enumerate(self.chunks):
            extents[i] = Extent(chunk.first, chunk.first + chunk.count, NULL)
            if chunk.positions is not None:
                extents[i].positions = &chunk.position_view[0]
        with nogil:
            find_places(extents, chunk_count, &rows[0], count, self.has_missing, self.places)
        self.is_slice = chunk_count == 1 and not self.has_missing and not disorder and extents[0].positions == NULL

    def where(self):
        """Return each row's index in `chunks`, which is their number if the row is missing, and its position there."""
        places = np.frombuffer(self.place_buffer, np.uint32)
        return places[::2], places[1::2]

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
        cdef const Buffers* values = &(<Chunk>self.chunks[0]).view(column).values
        cdef int layout = values.layout, width = values.width
        if layout > OFFSETS:
            return None
        cdef bytes zeros = bytes(max(width, WIDE_COPY))
        cdef bytearray space = bytearray(sizeof(Source) * (len(self.chunks) + 1))
        cdef Source* sources = <Source*><char*>space
        cdef bint has_nulls = self.has_missing
        cdef Py_ssize_t i
        cdef Chunk chunk
        cdef Column view
        for i, chunk in enumerate(self.chunks):
            view = chunk.view(column)
            values = &view.values
            if view.encoded or values.layout != layout or values.width != width:
                raise TypeError("the chunks of a column must be of one plain type")
            sources[i] = Source(values.values + values.offset * width, values.validity, NULL, values.offset, 0)
            has_nulls |= values.validity != NULL
            if layout == OFFSETS:
                sources[i].text = values.data[0]
                sources[i].last_wide_read = offset_at(values, values.length) - WIDE_COPY
        sources[len(self.chunks)] = Source(zeros, zeros, zeros, 0, 0)
        validity = self.bits(sources, True) if has_nulls else None
        if layout == OFFSETS:
            buffers = self.texts(sources, width)
        else:
            buffers = [self.bits(sources, False) if layout == BITS else self.fixed(sources, width)]
        return None if buffers is None else pa.Array.from_buffers(
            type, self.count, [validity, *buffers], -1 if has_nulls else 0
        )

    cdef object bits(self, const Source* sources, bint of_validity):
        buffer = pa.allocate_buffer((self.count + 7) // 8)
        cdef uint8_t* out = <uint8_t*>address_of(buffer)
        with nogil:
            gather_bits(sources, self.places, self.count, of_validity, out)
        return buffer

    cdef object fixed(self, const Source* sources, size_t width):
        buffer = pa.allocate_buffer(width * self.count)
        cdef uint8_t* out = <uint8_t*>address_of(buffer)
        cdef const Place* places = self.places
        cdef Py_ssize_t i
        with nogil:
            if width == 8:
                gather_words(sources, places, self.count, <uint64_t*>out)
            elif width == 4:
                gather_words(sources, places, self.count, <uint32_t*>out)
            elif width == 2:
                gather_words(sources, places, self.count, <uint16_t*>out)
            elif width == 1:
                gather_words(sources, places, self.count, out)
            elif width:
                for i in range(self.count):
                    memcpy(out + i * width, sources[places[i].chunk].values + places[i].position * width, width)
        return buffer

    cdef list texts(self, const Source* sources, size_t width):
        offsets = pa.allocate_buffer(width * (self.count + 1))
        cdef void* ends = address_of(offsets)
        cdef int64_t size
        with nogil:
            if width == 4:
                size = gather_ends(sources, self.places, self.count, <int32_t*>ends)
            else:
                size = gather_ends(sources, self.places, self.count, <int64_t*>ends)
        if width == 4 and size > INT32_MAX:
            return None
        text = pa.allocate_buffer(size + WIDE_COPY)
        cdef uint8_t* out = <uint8_t*>address_of(text)
        with nogil:
            if width == 4:
                gather_text(sources, self.places, self.count, <const int32_t*>ends, out)
            else:
                gather_text(sources, self.places, self.count, <const int64_t*>ends, out)
        return [offsets, text]
