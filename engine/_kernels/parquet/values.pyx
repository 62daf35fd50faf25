"""Decodes values in every encoding of their type, since some writers' footers do not list all that their pages use."""
cimport cython
from libc.stdint cimport INT32_MAX
from libc.string cimport memcpy, memmove

from engine._kernels.base.arithmetic cimport BYTES_AHEAD, CHUNK, ensure, prefetch, unlikely
from engine._kernels.base.memory cimport allocate, release, resize
from engine._kernels.parquet.encodings cimport (
    Word, begin_deltas, begin_leading_deltas, begin_packed_run, look_up, read_deltas, runs_of,
)
from engine._kernels.parquet.footer cimport (
    BOOLEAN, BYTE_ARRAY, BYTE_STREAM_SPLIT, DELTA_BINARY_PACKED, DELTA_BYTE_ARRAY, DELTA_LENGTH_BYTE_ARRAY, DOUBLE,
    INT32, INT64, PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY,
)
from engine._kernels.parquet.thrift cimport bytes_at, damaged, read_byte, read_little_endian, remaining, take


cdef uint32_t[2] FALSE_AND_TRUE = [0, 1]


cdef int too_few_values() except -1 nogil:
    return damaged("A page has fewer values than its header gives")


cdef int read_plain_strings(Bytes* source, const uint8_t* base, uint64_t* slices, Py_ssize_t count) except -1 nogil:
    cdef size_t at = source.at - base, size = source.end - base
    cdef uint32_t length = 0
    cdef Py_ssize_t i
    for i in range(count):
        if unlikely(at + 4 > size):
            too_few_values()
        prefetch(base + min(at + BYTES_AHEAD, size))
        memcpy(&length, base + at, 4)
        slices[i] = (at + 4) << 32 | length
        at += 4 + <size_t>length
    if at > size:
        too_few_values()
    source.at = base + at


cdef inline void join_streams(const uint8_t* streams, size_t stream_size, Word* out, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef size_t byte
    cdef Word word
    for i in range(count):
        word = 0
        for byte in range(sizeof(Word)):
            word |= <Word>streams[byte * stream_size + i] << 8 * byte
        out[i] = word


cdef inline int read_words(ValueDecoder decoder, Word* out, Py_ssize_t count) except -1 nogil:
    cdef Bytes* source = &decoder.source
    cdef size_t size = count * sizeof(Word)
    if decoder.encoding == RLE_DICTIONARY:
        look_up(&decoder.runs, <const Word*>decoder.dictionary.base, decoder.dictionary.count, out, count)
    elif decoder.encoding == DELTA_BINARY_PACKED:
        read_deltas(&decoder.deltas, out, count)
    elif decoder.encoding == BYTE_STREAM_SPLIT:
        if <size_t>count > remaining(source):
            too_few_values()
        join_streams(take(source, count), decoder.stream_size, out, count)
    else:
        if size > remaining(source):
            too_few_values()
        memcpy(out, take(source, size), size)


@cython.final
cdef class ValueDecoder:
    def __cinit__(self, int64_t physical_type):
        self.physical_type = physical_type
        self.item = 8 if physical_type in (INT64, DOUBLE) else 4

    def __dealloc__(self):
        self.forget_dictionary()
        release(&self.usage, self.joined, 0)

    cdef void forget_dictionary(self) noexcept nogil:
        release(&self.usage, <void*>self.dictionary.slices, 0)
        self.dictionary, self.has_dictionary = Strings(NULL, 0, NULL, 0), False

    cdef int set_dictionary(self, const Page* page) except -1 nogil:
        cdef Bytes source = page.values
        if self.has_dictionary or self.physical_type == BOOLEAN or page.encoding not in (PLAIN, PLAIN_DICTIONARY):
            damaged("A column has a dictionary that it cannot have")
        if page.count * self.item > remaining(&source):  # A byte array takes at least its length's four bytes.
            too_few_values()
        self.forget_dictionary()
        if self.physical_type == BYTE_ARRAY:
            self.dictionary.slices = <uint64_t*>allocate(&self.usage, 8 * page.count)
            read_plain_strings(&source, source.at, <uint64_t*>self.dictionary.slices, page.count)
        self.dictionary.base, self.dictionary.size = page.values.at, remaining(&page.values)
        self.dictionary.count, self.has_dictionary = page.count, True

    cdef int begin(self, const Page* page) except -1 nogil:
        cdef int64_t type = self.physical_type, encoding = page.encoding
        cdef Bytes* source = &self.source
        cdef size_t size
        self.source, self.base, self.encoding = page.values, page.values.at, encoding
        if remaining(source) == 0:  # A page of nulls may lack even the header of its encoding.
            self.encoding, self.runs = RLE if type == BOOLEAN else PLAIN, runs_of(source[0], 1)
        elif encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY) and self.has_dictionary:
            size = read_byte(source)
            if size > 32:
                damaged("A page's dictionary indices have over 32 bits")
            self.encoding, self.runs = RLE_DICTIONARY, runs_of(source[0], size)
        elif encoding == PLAIN and type == BOOLEAN:
            self.encoding, self.runs = RLE, runs_of(source[0], 1)
            begin_packed_run(&self.runs, remaining(source))
        elif encoding == RLE and type == BOOLEAN:
            size = read_little_endian(source, 4)
            if source.failed or size > remaining(source):
                too_few_values()
            self.runs = runs_of(bytes_at(source.at, size), 1)
        elif encoding == DELTA_BINARY_PACKED and type in (INT32, INT64):
            begin_deltas(&self.deltas, source[0])
        elif encoding == BYTE_STREAM_SPLIT and type != BOOLEAN and type != BYTE_ARRAY:
            self.stream_size = remaining(source) // self.item
            if remaining(source) % self.item or self.stream_size > <size_t>page.count:
                damaged("A page's byte streams have a wrong length")
            source.end = source.at + self.stream_size
        elif encoding in (DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY) and type == BYTE_ARRAY:
            if encoding == DELTA_BYTE_ARRAY:
                begin_leading_deltas(&self.prefixes, source)
                self.previous = 0
            begin_leading_deltas(&self.deltas, source)
        elif encoding != PLAIN:
            damaged("A page is in an encoding that its column cannot have")

    cdef int read_numbers(self, void* out, Py_ssize_t count) except -1 nogil:
        if self.encoding == RLE:
            return look_up(&self.runs, &FALSE_AND_TRUE[0], 2, <uint32_t*>out, count)
        if self.item == 4:
            return read_words(self, <uint32_t*>out, count)
        return read_words(self, <uint64_t*>out, count)

    cdef int read_ids(self, const uint32_t* ids, uint32_t* out, Py_ssize_t count) except -1 nogil:
        return look_up(&self.runs, ids, self.dictionary.count, out, count)

    cdef int read_strings(self, uint64_t* slices, Py_ssize_t count, Strings* strings) except -1 nogil:
        cdef uint32_t[CHUNK] lengths
        cdef Py_ssize_t i
        ensure(count <= CHUNK)
        if self.encoding == RLE_DICTIONARY:
            strings[0] = Strings(self.dictionary.base, self.dictionary.size, slices, count)
            return look_up(&self.runs, self.dictionary.slices, self.dictionary.count, slices, count)
        strings[0] = Strings(self.base, self.source.end - self.base, slices, count)
        if self.encoding == PLAIN:
            return read_plain_strings(&self.source, self.base, slices, count)
        read_deltas(&self.deltas, &lengths[0], count)
        for i in range(count):
            slices[i] = <uint64_t>(self.source.at - self.base) << 32 | lengths[i]
            take(&self.source, lengths[i])
        if self.source.failed:
            too_few_values()
        if self.encoding == DELTA_BYTE_ARRAY and count:
            self.join_prefixes(slices, strings)

    cdef int join_prefixes(self, uint64_t* slices, Strings* strings) except -1 nogil:
        """Put before each suffix in `slices` the start of the value before it, and point `strings` to the results."""
        cdef uint32_t[CHUNK] prefixes
        cdef size_t suffix, before = 0, length = <uint32_t>self.previous, size = length
        cdef Py_ssize_t i
        read_deltas(&self.prefixes, &prefixes[0], strings.count)
        for i in range(strings.count):
            if prefixes[i] > length:
                damaged("A value shares more bytes with the one before it than that has")
            length = <size_t>prefixes[i] + <uint32_t>slices[i]
            size += length
        if size > <size_t>INT32_MAX:
            damaged("The values of one batch take over 2 GiB")
        if size >= self.joined_capacity:
            self.joined = <uint8_t*>resize(&self.usage, self.joined, self.joined_capacity, size + 1, 1)
            self.joined_capacity = size + 1
        size = <uint32_t>self.previous
        memmove(self.joined, self.joined + (self.previous >> 32), size)
        for i in range(strings.count):
            suffix = <uint32_t>slices[i]
            memcpy(self.joined + size, self.joined + before, prefixes[i])
            memcpy(self.joined + size + prefixes[i], self.base + (slices[i] >> 32), suffix)
            slices[i] = size << 32 | prefixes[i] + suffix
            before, size = size, size + prefixes[i] + suffix
        self.previous, strings.base, strings.size = slices[strings.count - 1], self.joined, size
