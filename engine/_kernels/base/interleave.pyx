"""Gathers the values of one column from several arrays at once, which Arrow can do only by concatenating them."""
import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from engine._kernels.base.columns cimport BITS, OFFSETS, Buffers, Column
from engine._kernels.base.memory cimport Usage, release, resize


ctypedef fused Word:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused Offset:
    int32_t
    int64_t


cdef enum:
    WIDEST = 32

cdef uint8_t[WIDEST] ZEROS


cdef struct Source:
    const uint8_t* values   # these begin at the array's offset, unless they are bits
    const uint8_t* validity
    const uint8_t* text
    int64_t offset
    int64_t last_wide_read  # the last position in `text` from which 16 bytes can be read


cdef inline uint8_t* address_of(buffer) except? NULL:
    return <uint8_t*><uintptr_t>buffer.address


cdef inline bint bit(const uint8_t* bits, int64_t position) noexcept nogil:
    return bits[position >> 3] >> (position & 7) & 1


cdef void gather_words(const Source* sources, const int64_t* picks, Py_ssize_t count, Word* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = (<const Word*>sources[picks[i] >> 32].values)[<uint32_t>picks[i]]


cdef void gather_bits(
    const Source* sources, const int64_t* picks, Py_ssize_t count, bint validity, uint8_t* out
) noexcept nogil:
    """Gather the bits of the values or of their `validity`, where a source with no bitmap has only ones."""
    cdef const Source* source
    cdef const uint8_t* bits
    cdef Py_ssize_t i
    memset(out, 0, (count + 7) // 8)
    for i in range(count):
        source = &sources[picks[i] >> 32]
        bits = source.validity if validity else source.values
        out[i >> 3] |= (bits == NULL or bit(bits, source.offset + <uint32_t>picks[i])) << (i & 7)


cdef int64_t measure_text(const Source* sources, const int64_t* picks, Py_ssize_t count, Offset* ends) noexcept nogil:
    cdef const Offset* offsets
    cdef int64_t size = 0
    cdef Py_ssize_t i
    ends[0] = 0
    for i in range(count):
        offsets = <const Offset*>sources[picks[i] >> 32].values + <uint32_t>picks[i]
        size += offsets[1] - offsets[0]
        ends[i + 1] = size
    return size


cdef void gather_text(
    const Source* sources, const int64_t* picks, Py_ssize_t count, const Offset* ends, uint8_t* out
) noexcept nogil:
    cdef const Source* source
    cdef int64_t start, length
    cdef Py_ssize_t i
    for i in range(count):
        source = &sources[picks[i] >> 32]
        start, length = (<const Offset*>source.values)[<uint32_t>picks[i]], ends[i + 1] - ends[i]
        if length <= 16 and start <= source.last_wide_read:
            memcpy(out + ends[i], source.text + start, 16)
        elif length:
            memcpy(out + ends[i], source.text + start, length)


@cython.final
cdef class Picks:
    """Rows of several batches with these `lengths`. A pick is `batch << 32 | row`.

    Batches count from 1, and the pick 0 gives a null.
    """
    cdef Usage usage
    cdef const int64_t[::1] picks
    cdef const int64_t[::1] lengths
    cdef Source* sources
    cdef object bitmap      # the picks that are not 0, or None if all are

    def __cinit__(self, const int64_t[::1] picks not None, const int64_t[::1] lengths not None):
        cdef Py_ssize_t i, count = picks.shape[0], batches = lengths.shape[0]
        cdef uint64_t batch
        cdef bint has_nulls = False, fits = True
        cdef uint8_t* bits
        self.picks, self.lengths = picks, lengths
        self.sources = <Source*>resize(&self.usage, NULL, 0, batches + 1, sizeof(Source))
        self.sources[0] = Source(&ZEROS[0], &ZEROS[0], &ZEROS[0], 0, 0)
        # The lengths are checked without a branch, by way of the table of sources.
        self.sources[0].offset = 1
        for i in range(batches):
            self.sources[i + 1].offset = lengths[i]
        with nogil:
            for i in range(count):
                batch = <uint64_t>picks[i] >> 32
                fits &= batch <= <uint64_t>batches and <uint32_t>picks[i] < self.sources[batch].offset
                has_nulls |= picks[i] == 0
        self.sources[0].offset = 0
        if not fits:
            raise IndexError("a pick lies outside its batch")
        if has_nulls:
            self.bitmap = pa.allocate_buffer((count + 7) // 8)
            bits = address_of(self.bitmap)
            with nogil:
                memset(bits, 0, (count + 7) // 8)
                for i in range(count):
                    bits[i >> 3] |= (picks[i] != 0) << (i & 7)

    def __dealloc__(self):
        release(&self.usage, self.sources, 0)

    def take(self, type, list columns):
        """Return the picked values of one column of `type` for each batch, or None if their layout is not supported."""
        cdef Py_ssize_t i, count = self.picks.shape[0]
        if len(columns) != self.lengths.shape[0]:
            raise ValueError("every batch needs a column")
        if not count or not columns or isinstance(type, pa.BaseExtensionType):
            return None
        cdef Buffers first = (<Column?>columns[0]).values
        cdef const Buffers* own
        cdef const int64_t* picks = &self.picks[0]
        cdef Source* source
        cdef Column column
        cdef bint nullable = False
        if first.layout > OFFSETS or first.width > WIDEST:
            return None
        for i, column in enumerate(columns):
            own, source = &column.values, &self.sources[i + 1]
            if column.encoded or own.layout != first.layout or own.width != first.width:
                return None
            if column.length != self.lengths[i]:
                raise ValueError("a column does not have the length of its batch")
            source[0] = Source(own.values + own.offset * own.width, own.validity, NULL, own.offset, -1)
            nullable |= column.nullable
            if own.layout == OFFSETS and own.length:
                source.text = own.data[0]
                source.last_wide_read = -16 + (
                    (<const int32_t*>source.values)[own.length] if own.width == 4
                    else (<const int64_t*>source.values)[own.length]
                )
        bitmap = pa.allocate_buffer((count + 7) // 8) if nullable else self.bitmap
        cdef uint8_t* out
        if nullable:
            out = address_of(bitmap)
            with nogil:
                gather_bits(self.sources, picks, count, True, out)
        buffers = self.text(first.width) if first.layout == OFFSETS else [self.words(first.layout == BITS, first.width)]
        return None if buffers is None else pa.Array.from_buffers(type, count, [bitmap, *buffers])

    cdef object words(self, bint are_bits, Py_ssize_t width):
        cdef Py_ssize_t i, count = self.picks.shape[0]
        cdef const int64_t* picks = &self.picks[0]
        taken = pa.allocate_buffer((count + 7) // 8 if are_bits else width * count)
        cdef uint8_t* out = address_of(taken)
        with nogil:
            if are_bits:
                gather_bits(self.sources, picks, count, False, out)
            elif width == 8:
                gather_words(self.sources, picks, count, <uint64_t*>out)
            elif width == 4:
                gather_words(self.sources, picks, count, <uint32_t*>out)
            elif width == 2:
                gather_words(self.sources, picks, count, <uint16_t*>out)
            elif width == 1:
                gather_words(self.sources, picks, count, out)
            else:
                for i in range(count):
                    memcpy(out + i * width, self.sources[picks[i] >> 32].values + <uint32_t>picks[i] * width, width)
        return taken

    cdef object text(self, Py_ssize_t width):
        """Return the offsets and the bytes, or None if offsets of this width cannot hold them."""
        cdef Py_ssize_t count = self.picks.shape[0]
        cdef const int64_t* picks = &self.picks[0]
        cdef int64_t size
        offsets = pa.allocate_buffer(width * (count + 1))
        cdef uint8_t* ends = address_of(offsets)
        with nogil:
            if width == 4:
                size = measure_text(self.sources, picks, count, <int32_t*>ends)
            else:
                size = measure_text(self.sources, picks, count, <int64_t*>ends)
        if width == 4 and size > INT32_MAX:
            return None
        text = pa.allocate_buffer(size + 16)
        cdef uint8_t* out = address_of(text)
        with nogil:
            if width == 4:
                gather_text(self.sources, picks, count, <const int32_t*>ends, out)
            else:
                gather_text(self.sources, picks, count, <const int64_t*>ends, out)
        return [offsets, text]
