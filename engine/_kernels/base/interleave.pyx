"""Gathers the values of one column from several arrays at once, which Arrow can do only by concatenating them."""
import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport prefetch
from engine._kernels.base.columns cimport BITS, OFFSETS, Buffers, Column, Layout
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
    AHEAD = 48      # Picks jump about too much for the processor to foresee, so loops prefetch this many ahead.

cdef uint8_t[WIDEST] ZEROS


cdef struct Source:
    const uint8_t* values   # these begin at the array's offset, unless they are bits
    const uint8_t* validity
    const uint8_t* text
    const uint8_t* text_end
    int64_t offset


cdef inline uint8_t* address_of(buffer) except? NULL:
    return <uint8_t*><uintptr_t>buffer.address


cdef inline bint bit(const uint8_t* bits, int64_t position) noexcept nogil:
    return bits[position >> 3] >> (position & 7) & 1


cdef void gather_words(const Source* sources, const int64_t* picks, Py_ssize_t count, Word* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef int64_t later
    for i in range(count):
        later = picks[min(i + AHEAD, count - 1)]
        prefetch(<const Word*>sources[later >> 32].values + <uint32_t>later)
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


cdef int64_t locate_text(
    const Source* sources, const int64_t* picks, Py_ssize_t count, Offset* ends, const uint8_t** starts
) noexcept nogil:
    """Write where each text begins, and where it will end. Return the length of all."""
    cdef const Source* source
    cdef const Offset* offsets
    cdef int64_t later, size = 0
    cdef Py_ssize_t i
    ends[0] = 0
    for i in range(count):
        later, source = picks[min(i + AHEAD, count - 1)], &sources[picks[i] >> 32]
        prefetch(<const Offset*>sources[later >> 32].values + <uint32_t>later)
        offsets = <const Offset*>source.values + <uint32_t>picks[i]
        size += offsets[1] - offsets[0]
        starts[i], ends[i + 1] = source.text + offsets[0], size
    return size


cdef void gather_text(
    const Source* sources, const int64_t* picks, Py_ssize_t count, const Offset* ends, const uint8_t** starts,
    uint8_t* out,
) noexcept nogil:
    cdef int64_t length
    cdef Py_ssize_t i
    for i in range(count):
        prefetch(starts[min(i + AHEAD, count - 1)])
        length = ends[i + 1] - ends[i]
        if length <= 16 and starts[i] + 16 <= sources[picks[i] >> 32].text_end:
            memcpy(out + ends[i], starts[i], 16)
        elif length:
            memcpy(out + ends[i], starts[i], length)


@cython.final
cdef class Picks:
    """Rows of several batches with these `lengths`. A pick is `batch << 32 | row`.

    Batches count from 1, and the pick 0 gives a null. If the picks `are_checked`, each is known to lie in a batch.
    """
    cdef Usage usage
    cdef const int64_t[::1] picks
    cdef const int64_t[::1] lengths
    cdef Source* sources
    cdef object bitmap      # the picks that are not 0, or None if all are
    cdef dict taken         # the buffers made from each table of sources, since a column is often a copy of another

    def __cinit__(self, const int64_t[::1] picks not None, const int64_t[::1] lengths not None, bint are_checked=False):
        cdef Py_ssize_t i, count = picks.shape[0], batches = lengths.shape[0]
        cdef uint64_t batch
        cdef bint has_nulls = False, fits = True
        cdef uint8_t* bits
        cdef unsigned byte = 0
        self.picks, self.lengths, self.taken = picks, lengths, {}
        self.sources = <Source*>resize(&self.usage, NULL, 0, batches + 1, sizeof(Source))
        self.sources[0] = Source(&ZEROS[0], &ZEROS[0], &ZEROS[0], &ZEROS[0] + WIDEST, 0)
        # The lengths are checked without a branch, by way of the table of sources.
        self.sources[0].offset = 1
        for i in range(batches):
            self.sources[i + 1].offset = lengths[i]
        with nogil:
            for i in range(0 if are_checked else count):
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
                for i in range(count):
                    byte = byte >> 1 | (picks[i] != 0) << 7
                    bits[i >> 3] = byte
                bits[(count - 1) >> 3] = byte >> (-count & 7)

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
            source[0] = Source(own.values + own.offset * own.width, own.validity, NULL, NULL, own.offset)
            nullable |= column.nullable
            if own.layout == OFFSETS and own.length:
                source.text = own.data[0]
                source.text_end = source.text + (
                    (<const int32_t*>source.values)[own.length] if own.width == 4
                    else (<const int64_t*>source.values)[own.length]
                )
        key = first.layout, first.width, nullable, (<char*>self.sources)[:(len(columns) + 1) * sizeof(Source)]
        if key not in self.taken:
            buffers = self.text(first.width) if first.layout == OFFSETS else [self.words(first.layout, first.width)]
            if buffers is None:
                return None
            # The columns are kept, so that no others can have their addresses.
            self.taken[key] = [self.validity() if nullable else self.bitmap, *buffers], columns
        return pa.Array.from_buffers(type, count, self.taken[key][0])

    cdef object validity(self):
        cdef Py_ssize_t count = self.picks.shape[0]
        bitmap = pa.allocate_buffer((count + 7) // 8)
        cdef uint8_t* out = address_of(bitmap)
        with nogil:
            gather_bits(self.sources, &self.picks[0], count, True, out)
        return bitmap

    cdef object words(self, Layout layout, Py_ssize_t width):
        cdef Py_ssize_t i, count = self.picks.shape[0]
        cdef const int64_t* picks = &self.picks[0]
        taken = pa.allocate_buffer((count + 7) // 8 if layout == BITS else width * count)
        cdef uint8_t* out = address_of(taken)
        with nogil:
            if layout == BITS:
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
        offsets, spare = pa.allocate_buffer(width * (count + 1)), pa.allocate_buffer(8 * count)
        cdef uint8_t* ends = address_of(offsets)
        cdef const uint8_t** starts = <const uint8_t**>address_of(spare)
        with nogil:
            if width == 4:
                size = locate_text(self.sources, picks, count, <int32_t*>ends, starts)
            else:
                size = locate_text(self.sources, picks, count, <int64_t*>ends, starts)
        if width == 4 and size > INT32_MAX:
            return None
        text = pa.allocate_buffer(size + 16)
        cdef uint8_t* out = address_of(text)
        with nogil:
            if width == 4:
                gather_text(self.sources, picks, count, <const int32_t*>ends, starts, out)
            else:
                gather_text(self.sources, picks, count, <const int64_t*>ends, starts, out)
        return [offsets, text]
