"""Reads the pages of a column chunk from its file, verifies their checksums, and has a library decompress them."""
import os
from zlib import crc32

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EINTR, errno
from libc.stdint cimport INT32_MAX, uint32_t, uint64_t
from libc.string cimport memcpy, memmove
from posix.unistd cimport pread

from engine._kernels.base.memory cimport allocate, duplicate, release
from engine._kernels.parquet.footer cimport RLE, SNAPPY, UNCOMPRESSED
from engine._kernels.parquet.thrift cimport (
    FALSE, STRUCT, Field, bytes_at, damaged, next_field, read_byte, read_integer, read_little_endian, read_varint,
    remaining, skip, take,
)


cdef enum PageType:
    DATA_PAGE = 0
    DICTIONARY_PAGE = 2
    DATA_PAGE_V2 = 3


cdef enum:
    USUAL_HEADER = 128          # Only a header with long statistics has more bytes.
    LONGEST_HEADER = 16 << 20   # This is pyarrow's limit too.


# A number that the header lacks is -1.
cdef struct Header:
    int64_t type, size, compressed_size
    bint has_checksum
    uint32_t checksum
    int64_t described_type      # the type of page that the rest was given for
    int64_t count, encoding
    int64_t level_encoding                      # in version 1
    int64_t definition_size, repetition_size    # in version 2, whose levels are never compressed
    bint is_compressed


cdef void read_details(Bytes* source, Header* header, int64_t type) noexcept nogil:
    """Read the struct `DataPageHeader`, `DictionaryPageHeader` or `DataPageHeaderV2`."""
    cdef Field field = Field(0, 0)
    header.described_type = type
    while next_field(source, &field):
        if field.id == 1:
            header.count = read_integer(source, field.kind)
        elif field.id == (4 if type == DATA_PAGE_V2 else 2):
            header.encoding = read_integer(source, field.kind)
        elif type == DATA_PAGE and field.id == 3:
            header.level_encoding = read_integer(source, field.kind)
        elif type == DATA_PAGE_V2 and field.id == 5:
            header.definition_size = read_integer(source, field.kind)
        elif type == DATA_PAGE_V2 and field.id == 6:
            header.repetition_size = read_integer(source, field.kind)
        else:
            if type == DATA_PAGE_V2 and field.id == 7:
                header.is_compressed = field.kind != FALSE
            skip(source, field.kind, 0)


cdef Header read_header(Bytes* source) noexcept nogil:
    cdef Header header = Header(-1, -1, -1, False, 0, -1, -1, -1, -1, -1, -1, True)
    cdef Field field = Field(0, 0)
    while next_field(source, &field):
        if field.id == 1:
            header.type = read_integer(source, field.kind)
        elif field.id == 2:
            header.size = read_integer(source, field.kind)
        elif field.id == 3:
            header.compressed_size = read_integer(source, field.kind)
        elif field.id == 4:
            header.has_checksum, header.checksum = True, <uint32_t>read_integer(source, field.kind)
        elif field.kind == STRUCT and field.id == 5:
            read_details(source, &header, DATA_PAGE)
        elif field.kind == STRUCT and field.id == 7:
            read_details(source, &header, DICTIONARY_PAGE)
        elif field.kind == STRUCT and field.id == 8:
            read_details(source, &header, DATA_PAGE_V2)
        else:
            skip(source, field.kind, 0)
    return header


cdef inline bint is_size(int64_t number) noexcept nogil:
    return 0 <= number <= INT32_MAX


cdef object view_of(Bytes body):
    return PyMemoryView_FromMemory(<char*>body.at, remaining(&body), PyBUF_READ)


cdef Bytes contents_of(owner) except *:
    """Return the bytes of a buffer that never moves, for as long as the caller keeps it."""
    cdef Py_buffer view
    PyObject_GetBuffer(owner, &view, PyBUF_SIMPLE)
    cdef Bytes contents = bytes_at(<const uint8_t*>view.buf, view.len)
    PyBuffer_Release(&view)
    return contents


cdef int verify_checksum(Bytes body, uint32_t checksum) except -1 with gil:
    if crc32(view_of(body)) != checksum:
        damaged("A page does not match its CRC checksum")


cdef int raise_system_error(int number) except -1 with gil:
    raise OSError(number, os.strerror(number))


cdef bint unwrap_snappy_literal(Bytes* body, int64_t size) except -1 nogil:
    """Check the size that Snappy's block states. If the block is one literal, narrow `body` to that and return True.

    Packed indices seldom compress, so most pages of a column with a dictionary need no call and no copy.
    """
    cdef Bytes block = body[0]
    # A codec would leave the rest of its output unwritten. Three bytes of Snappy give at most 64.
    if read_varint(&block) != <uint64_t>size or <size_t>size > 22 * remaining(&block):
        damaged("A page decompresses to another size than its header gives")
    cdef uint8_t tag = read_byte(&block)
    cdef uint64_t length = 1 + (tag >> 2 if tag >> 2 < 60 else read_little_endian(&block, (tag >> 2) - 59))
    if block.failed or tag & 3 or not length == <uint64_t>size == remaining(&block):
        return False
    body[0] = block
    return True


@cython.final
cdef class PageReader:
    def __cinit__(self, bint nullable):
        self.nullable = nullable

    def __dealloc__(self):
        release(&self.usage, self.buffer, 0)
        release(&self.usage, self.dictionary_copy, 0)

    cdef int begin(self, file, int descriptor, int64_t least_read, ColumnChunk chunk, decompress) except -1:
        self.file, self.descriptor, self.least_read = file, descriptor, least_read
        self.codec, self.decompress = chunk.codec, decompress
        self.position, self.stop = chunk.start, chunk.start + chunk.size
        self.buffered = Bytes(self.buffer, self.buffer, False)
        self.page_owner = self.dictionary_owner = None

    cdef int next(self, Page* page) except -1 nogil:
        cdef Header header
        cdef Bytes body
        cdef int64_t wanted
        while True:
            if self.position == self.stop:
                damaged("A column has fewer values than its footer gives")
            wanted = USUAL_HEADER
            while True:
                self.fill(min(wanted, self.stop - self.position))
                body = self.buffered
                header = read_header(&body)
                if not body.failed or wanted >= min(self.stop - self.position, LONGEST_HEADER):
                    break
                wanted *= 2
            if body.failed or header.type < 0 or not is_size(header.size) or not is_size(header.compressed_size):
                damaged("A page's header is damaged")
            self.advance(body.at - self.buffered.at)
            if header.compressed_size > self.stop - self.position:
                damaged("A page reaches past the end of its column")
            self.fill(header.compressed_size)
            body = self.advance(header.compressed_size)
            # The format asks readers to skip the types of page that they do not know.
            if header.type == DATA_PAGE or header.type == DICTIONARY_PAGE or header.type == DATA_PAGE_V2:
                return open_page(self, &header, body, page)

    cdef int fill(self, int64_t size) except -1 nogil:
        """Have at least the next `size` bytes in `buffered`. They must lie within the column chunk."""
        cdef int64_t kept = remaining(&self.buffered)
        cdef uint8_t* larger
        if kept >= size:
            return 0
        size = min(max(size + USUAL_HEADER, self.least_read), self.stop - self.position)
        if <size_t>size > self.capacity:
            larger = <uint8_t*>allocate(&self.usage, size)
            if kept:
                memcpy(larger, self.buffered.at, kept)
            release(&self.usage, self.buffer, self.capacity)
            self.buffer, self.capacity = larger, size
        elif kept:
            memmove(self.buffer, self.buffered.at, kept)
        self.buffered = bytes_at(self.buffer, kept)
        self.read(self.buffer + kept, self.position + kept, size - kept)
        self.buffered = bytes_at(self.buffer, size)

    cdef int read(self, uint8_t* target, int64_t start, int64_t size) except -1 nogil:
        cdef Py_ssize_t got
        if self.descriptor < 0:
            return self.read_through_python(target, start, size)
        while size:
            got = pread(self.descriptor, target, min(size, 1 << 30), start)
            if got > 0:
                target, start, size = target + got, start + got, size - got
            elif got == 0:
                damaged("It ends within a page")
            elif errno != EINTR:
                raise_system_error(errno)

    cdef int read_through_python(self, uint8_t* target, int64_t start, int64_t size) except -1 with gil:
        owner = self.file.read_at(size, start)
        cdef Bytes got = contents_of(owner)
        if remaining(&got) != <size_t>size:
            damaged("It ends within a page")
        with nogil:
            memcpy(target, got.at, size)

    cdef Bytes advance(self, size_t size) noexcept nogil:
        self.position += size
        return bytes_at(take(&self.buffered, size), size)

    cdef int expand(self, Bytes* body, int64_t size, bint is_dictionary) except -1 nogil:
        """Replace `body` with its `size` decompressed bytes."""
        if size == 0:
            body.end = body.at
        elif self.codec != UNCOMPRESSED and not (self.codec == SNAPPY and unwrap_snappy_literal(body, size)):
            return self.call_codec(body, size, is_dictionary)
        if is_dictionary:  # Later pages overwrite the buffer.
            release(&self.usage, self.dictionary_copy, 0)
            self.dictionary_copy = NULL
            self.dictionary_copy = <uint8_t*>duplicate(&self.usage, body.at, remaining(body))
            body[0] = bytes_at(self.dictionary_copy, remaining(body))

    cdef int call_codec(self, Bytes* body, int64_t size, bint is_dictionary) except -1 with gil:
        self.page_owner = None  # The codec can then reuse its memory, which is still in the cache.
        owner = self.decompress(view_of(body[0]), size)
        body[0] = contents_of(owner)
        if remaining(body) != <size_t>size:
            damaged("A page decompresses to another size than its header gives")
        if is_dictionary:
            self.dictionary_owner = owner
        else:
            self.page_owner = owner


cdef int open_page(PageReader reader, const Header* header, Bytes body, Page* page) except -1 nogil:
    """Verify and decompress a page's body, and divide it into levels and values."""
    cdef int64_t size
    if header.described_type != header.type or not is_size(header.count):
        damaged("A page's header is damaged")
    if header.has_checksum:
        verify_checksum(body, header.checksum)
    page.is_dictionary, page.encoding, page.count = header.type == DICTIONARY_PAGE, header.encoding, header.count
    page.levels = bytes_at(body.at, 0)
    if header.type == DATA_PAGE_V2:
        size = header.repetition_size + header.definition_size
        if not (is_size(header.repetition_size) and is_size(header.definition_size)) or (
            size > min(header.size, header.compressed_size)
        ):
            damaged("A page's levels are longer than the page")
        page.levels = bytes_at(take(&body, size) + header.repetition_size, header.definition_size)
        if header.is_compressed:
            reader.expand(&body, header.size - size, False)
    else:
        reader.expand(&body, header.size, page.is_dictionary)
        if header.type == DATA_PAGE and reader.nullable and header.count:
            if header.level_encoding != RLE:
                damaged("A page's levels are not in the encoding that the footer gives")
            size = read_little_endian(&body, 4)
            if body.failed or <size_t>size > remaining(&body):
                damaged("A page's levels are longer than the page")
            page.levels = bytes_at(take(&body, size), size)
    page.values = body
