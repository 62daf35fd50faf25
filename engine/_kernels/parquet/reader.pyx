"""Reads a flat column of Parquet into Arrow arrays. One array may span pages, row groups and files."""
import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport CHUNK, ensure, likely, load_word
from engine._kernels.base.memory cimport Spool, Usage, allocate, release
from engine._kernels.keys.interning cimport Interner, Strings
from engine._kernels.parquet.encodings cimport BITS_AT_ONCE, Runs, Word, mark_nulls, runs_of
from engine._kernels.parquet.footer cimport BYTE_ARRAY, RLE_DICTIONARY, ColumnChunk
from engine._kernels.parquet.pages cimport Page, PageReader
from engine._kernels.parquet.thrift cimport damaged
from engine._kernels.parquet.values cimport ValueDecoder


ctypedef fused Offset:
    int32_t
    int64_t

cdef object INDEX_TYPE = pa.int32(), LARGE_TYPES = (pa.large_string(), pa.large_binary())


cdef inline void spread(
    const Word* values, const uint8_t* bitmap, Py_ssize_t first, Word* out, Py_ssize_t rows
) noexcept nogil:
    """Give each valid row the next value, and each null row zero. The word after the last value must be readable."""
    cdef Py_ssize_t i, start
    cdef uint64_t valid
    for start from 0 <= start < rows by BITS_AT_ONCE:
        valid = load_word(bitmap + ((first + start) >> 3)) >> ((first + start) & 7)
        for i in range(start, min(start + BITS_AT_ONCE, rows)):
            out[i] = values[0] & -<Word>(valid & 1)
            values, valid = values + (valid & 1), valid >> 1


cdef inline int append_strings(Strings strings, Spool text, Offset* ends) except -1 nogil:
    cdef size_t start, length, size = 0, at = text.size
    cdef Py_ssize_t i
    for i in range(strings.count):
        size += <uint32_t>strings.slices[i]
    if Offset is int32_t and at + size > <size_t>INT32_MAX:
        damaged("The values of one batch take over 2 GiB")
    cdef char* data = text.claim(size) - at
    for i in range(strings.count):
        start, length = strings.slices[i] >> 32, <uint32_t>strings.slices[i]
        if length <= 16 and likely(start + 16 <= strings.size):
            memcpy(data + at, strings.base + start, 16)
        else:
            memcpy(data + at, strings.base + start, length)
        at += length
        ends[i] = at


@cython.final
cdef class ColumnReader:
    """Reads values of a physical type as `type`: one of 4 or 8 bytes, int32 for booleans, or a string or binary type.

    Damaged bytes raise OSError. After that, only `take` may be called, for the rows that had been read before.
    """
    cdef object type
    cdef bint nullable, is_text
    cdef Usage usage
    # These fields are the position in the column chunk.
    cdef PageReader pages
    cdef ValueDecoder values
    cdef Runs levels
    cdef int64_t unopened, left     # the rows in later pages, and those left in this one
    cdef uint32_t* ids              # the interned id of each entry of the chunk's dictionary, or NULL until needed
    # These fields are the array that is being built.
    cdef Interner interner
    cdef Py_ssize_t interned        # how many of its strings the array needs
    cdef object words_buffer, bitmap_buffer
    cdef char* words                # numbers, ids or offsets
    cdef size_t item
    cdef uint8_t* bitmap
    cdef Spool text
    cdef Py_ssize_t rows, capacity
    cdef bint has_nulls

    def __cinit__(self, int64_t physical_type, bint nullable, type):
        self.type, self.nullable, self.is_text = type, nullable, physical_type == BYTE_ARRAY
        self.pages, self.values, self.text = PageReader(nullable), ValueDecoder(physical_type), Spool()

    def __dealloc__(self):
        self.forget_ids()

    def begin(self, file, int descriptor, int64_t least_read, ColumnChunk chunk not None, decompress):
        """Go on with a column chunk, which is read through `descriptor` or, if that is -1, with `file.read_at`.

        `decompress(data, size)` must return a buffer of the bytes that it really got, at an address aligned for words.
        """
        if chunk.physical_type != self.values.physical_type:
            damaged("Its footer gives a column two types")
        self.pages.begin(file, descriptor, least_read, chunk, decompress)
        self.values.forget_dictionary()
        self.forget_ids()
        self.unopened, self.left = chunk.rows, 0

    def dictionary_lengths(self):
        """Return the mean and the greatest length of the entries of a chunk of byte arrays, or zeros if it has none."""
        cdef const Strings* dictionary = &self.values.dictionary
        cdef uint64_t total = 0
        cdef uint32_t longest = 0
        cdef Py_ssize_t i
        with nogil:
            if self.left == 0:
                self.next_page()
            for i in range(dictionary.count if self.is_text else 0):
                total += <uint32_t>dictionary.slices[i]
                longest = max(longest, <uint32_t>dictionary.slices[i])
        return <double>total / max(dictionary.count, 1), longest

    def start_array(self, Py_ssize_t capacity, Interner interner=None):
        """Start an array of up to `capacity` rows. With an interner, byte arrays become a dictionary array.

        Amid pages whose dictionary has been interned, the reader keeps that interner, to which they add nothing.
        """
        if not 0 < capacity <= INT32_MAX or interner is not None and not self.is_text:
            raise ValueError("an array needs rows, and only byte arrays can be interned")
        if interner is not self.interner and (self.ids == NULL or self.values.encoding != RLE_DICTIONARY):
            self.interner, self.interned = interner, 0
            self.forget_ids()
        self.item = 8 if self.interner is None and self.type in LARGE_TYPES else self.values.item
        self.rows, self.capacity, self.has_nulls = 0, capacity, False
        self.words_buffer = pa.allocate_buffer(self.item * (capacity + self.is_text))
        self.words = <char*><uintptr_t>self.words_buffer.address
        memset(self.words, 0, self.item)
        if self.nullable:
            self.bitmap_buffer = pa.allocate_buffer(capacity // 8 + 8)  # It is read and written a word at a time.
            self.bitmap = <uint8_t*>memset(<void*><uintptr_t>self.bitmap_buffer.address, 255, capacity // 8 + 8)

    def read(self, Py_ssize_t rows):
        """Append the chunk's next rows to the array."""
        cdef Py_ssize_t count
        if not 0 <= rows <= min(self.capacity - self.rows, self.left + self.unopened):
            raise ValueError("the array or the column chunk has too few rows left")
        with nogil:
            while rows:
                if self.left == 0:
                    self.next_page()
                count = min(rows, self.left, CHUNK)
                self.read_from_page(count)
                self.rows, self.left, rows = self.rows + count, self.left - count, rows - count

    def take(self, Py_ssize_t rows):
        """End the array, and return its first `rows` rows."""
        if self.capacity == 0 or not 0 <= rows <= self.rows:
            raise ValueError("the array has too few rows")
        buffers = [self.bitmap_buffer if self.has_nulls else None, self.words_buffer]
        self.bitmap_buffer, self.words_buffer, self.capacity = None, None, 0
        if self.interner is not None:
            self.interner.rows += rows
            ids = pa.Array.from_buffers(INDEX_TYPE, rows, buffers)
            return pa.DictionaryArray.from_arrays(ids, self.interner.dictionary(self.interned), safe=False)
        if self.is_text:
            buffers.append(self.text.take())
        return pa.Array.from_buffers(self.type, rows, buffers)

    cdef void forget_ids(self) noexcept nogil:
        release(&self.usage, self.ids, 0)
        self.ids = NULL

    cdef int next_page(self) except -1 nogil:
        """Go to the next page that has rows."""
        cdef Page page
        while True:
            self.pages.next(&page)
            if page.is_dictionary:
                self.values.set_dictionary(&page)
            elif page.count:
                break
        if page.count > self.unopened:
            damaged("A column has more values than its footer gives")
        self.values.begin(&page)
        self.levels, self.left, self.unopened = runs_of(page.levels, 1), page.count, self.unopened - page.count

    cdef int read_from_page(self, Py_ssize_t rows) except -1 nogil:
        cdef uint64_t[CHUNK + 1] dense
        cdef char* out = self.words + self.item * self.rows
        ensure(self.rows + rows <= self.capacity)
        cdef Py_ssize_t count = rows - mark_nulls(&self.levels, self.bitmap, self.rows, rows) if self.nullable else rows
        self.has_nulls |= count < rows
        if self.is_text and self.interner is None:
            return self.read_text(rows, count)
        if count == rows:
            return self.read_words(out, rows)
        self.read_words(dense, count)
        memset(<char*>dense + self.item * count, 0, self.item)
        if self.item == 4:
            spread(<const uint32_t*>dense, self.bitmap, self.rows, <uint32_t*>out, rows)
        else:
            spread(<const uint64_t*>dense, self.bitmap, self.rows, <uint64_t*>out, rows)

    cdef int read_words(self, void* out, Py_ssize_t count) except -1 nogil:
        """Write the next values as numbers or as interned ids."""
        cdef uint64_t[CHUNK] slices
        cdef Strings strings
        if not self.is_text:
            return self.values.read_numbers(out, count)
        if self.values.encoding != RLE_DICTIONARY:
            self.values.read_strings(slices, count, &strings)
            self.interned = self.interner.intern(strings, <uint32_t*>out)
            return 0
        if self.ids == NULL:
            self.ids = <uint32_t*>allocate(&self.usage, 4 * self.values.dictionary.count)
            self.interned = self.interner.intern(self.values.dictionary, self.ids)
        return self.values.read_ids(self.ids, <uint32_t*>out, count)

    cdef int read_text(self, Py_ssize_t rows, Py_ssize_t count) except -1 nogil:
        cdef uint64_t[CHUNK + 1] dense
        cdef uint64_t[CHUNK] slices
        cdef Strings strings
        self.values.read_strings(dense, count, &strings)
        if count < rows:
            dense[count] = 0
            spread(&dense[0], self.bitmap, self.rows, &slices[0], rows)
            strings.slices, strings.count = &slices[0], rows
        if self.item == 4:
            return append_strings(strings, self.text, <int32_t*>self.words + self.rows + 1)
        return append_strings(strings, self.text, <int64_t*>self.words + self.rows + 1)
