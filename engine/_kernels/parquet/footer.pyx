"""Finds the row groups and the column chunks in a Parquet footer. pyarrow reads its schema and its statistics."""
cimport cython
from libc.stdint cimport uint8_t, uint64_t

from engine._kernels.parquet.thrift cimport (
    LIST, STRUCT, Bytes, Field, bytes_at, damaged, fail, next_field, read_integer, read_list, skip,
)


cdef enum:
    UNKNOWN_ENCODING = 31
    KNOWN_ENCODINGS = (1 << BYTE_STREAM_SPLIT + 1) - 1

cdef frozenset KNOWN_CODECS = frozenset(Codec)


@cython.final
cdef class ColumnChunk:
    def is_readable(self, bint nullable):
        """Return whether a `ColumnReader` knows this chunk's codec and encodings."""
        cdef bint has_old_levels = nullable and self.encodings & (1 << BIT_PACKED | 1 << RLE) == 1 << BIT_PACKED
        cdef bint has_known_encodings = not self.encodings & ~<uint32_t>KNOWN_ENCODINGS and not has_old_levels
        return has_known_encodings and self.codec in KNOWN_CODECS and not self.is_encrypted

    @property
    def has_dictionary(self):
        return self.encodings & (1 << PLAIN_DICTIONARY | 1 << RLE_DICTIONARY) != 0

    @property
    def shares_prefixes(self):
        return self.encodings & 1 << DELTA_BYTE_ARRAY != 0


cdef uint64_t read_list_of_structs(Bytes* source) noexcept:
    cdef int kind = 0
    cdef uint64_t count = read_list(source, &kind)
    if count and kind != STRUCT:
        fail(source)
        return 0
    return count


cdef uint32_t read_encodings(Bytes* source) noexcept:
    cdef int kind = 0
    cdef uint32_t encodings = 0
    for _ in range(read_list(source, &kind)):
        encodings |= 1U << min(<uint64_t>read_integer(source, kind), <uint64_t>UNKNOWN_ENCODING)
    return encodings


cdef void read_column_metadata(Bytes* source, ColumnChunk chunk) noexcept:
    cdef Field field = Field(0, 0)
    cdef int64_t dictionary_start = 0
    while next_field(source, &field):
        if field.id == 1:
            chunk.physical_type = read_integer(source, field.kind)
        elif field.id == 2 and field.kind == LIST:
            chunk.encodings = read_encodings(source)
        elif field.id == 4:
            chunk.codec = read_integer(source, field.kind)
        elif field.id == 5:
            chunk.rows = read_integer(source, field.kind)
        elif field.id == 6:
            chunk.uncompressed_size = read_integer(source, field.kind)
        elif field.id == 7:
            chunk.size = read_integer(source, field.kind)
        elif field.id == 9:
            chunk.start = read_integer(source, field.kind)
        elif field.id == 11:
            dictionary_start = read_integer(source, field.kind)
        else:
            skip(source, field.kind, 0)
    if 0 < dictionary_start < chunk.start:  # Some writers store 0 for no dictionary.
        chunk.start = dictionary_start


cdef ColumnChunk read_column_chunk(Bytes* source):
    cdef ColumnChunk chunk = ColumnChunk.__new__(ColumnChunk)
    cdef Field field = Field(0, 0)
    chunk.physical_type = chunk.codec = chunk.rows = chunk.start = chunk.size = -1
    while next_field(source, &field):
        if field.id == 3 and field.kind == STRUCT:
            read_column_metadata(source, chunk)
        else:
            chunk.is_encrypted |= field.id == 8
            skip(source, field.kind, 0)
    return chunk


@cython.final
cdef class Footer:
    """The struct `FileMetaData` of a file of `file_size` bytes. The constructor raises OSError if it is damaged."""
    cdef bytes encoded
    cdef int64_t file_size
    cdef list column_lists          # for each row group, where the list of its column chunks starts in `encoded`
    cdef readonly list group_rows
    cdef readonly bytes description  # all that is not about the rows: the schema, the key-value metadata and the writer

    def __cinit__(self, bytes encoded not None, int64_t file_size):
        cdef const uint8_t* first = encoded
        cdef Bytes source = bytes_at(first, len(encoded))
        cdef const uint8_t* start = first
        cdef Field field = Field(0, 0)
        cdef bint has_groups = False
        self.encoded, self.file_size, self.column_lists, self.group_rows = encoded, file_size, [], []
        parts = []
        while next_field(&source, &field):
            if field.id == 4 and field.kind == LIST and not has_groups:
                has_groups = True
                for _ in range(read_list_of_structs(&source)):
                    if not source.failed:
                        self.read_row_group(&source)
            else:
                skip(&source, field.kind, 0)
                if field.id != 3:
                    parts.append(encoded[start - first:source.at - first])
            start = source.at
        if source.failed or not has_groups:
            damaged("Its footer is damaged")
        self.description = b"".join(parts)

    cdef int read_row_group(self, Bytes* source) except -1:
        cdef Field field = Field(0, 0)
        cdef int64_t rows = -1, columns = -1
        while next_field(source, &field):
            if field.id == 3:
                rows = read_integer(source, field.kind)
            else:
                if field.id == 1 and field.kind == LIST:
                    columns = source.at - <const uint8_t*>self.encoded
                skip(source, field.kind, 0)
        if rows < 0 or columns < 0:
            fail(source)
        self.group_rows.append(rows)
        self.column_lists.append(columns)

    def chunks(self, group, leaves):
        """Return a row group's column chunk for each of these flat columns, whose numbers must be in rising order."""
        cdef Bytes source = bytes_at(self.encoded, len(self.encoded))
        source.at += <Py_ssize_t>self.column_lists[group]
        cdef Py_ssize_t leaf, passed = 0, count = read_list_of_structs(&source)
        cdef ColumnChunk chunk
        chunks = {}
        for leaf in leaves:
            if not passed <= leaf < count:
                damaged("Its footer lacks a column in a row group")
            for _ in range(leaf - passed):
                skip(&source, STRUCT, 0)
            chunk, passed = read_column_chunk(&source), leaf + 1
            if source.failed or not chunk.is_encrypted and not self.is_possible(chunk, self.group_rows[group]):
                damaged("Its footer gives a column a wrong place or a wrong number of rows")
            chunks[leaf] = chunk
        return chunks

    cdef bint is_possible(self, ColumnChunk chunk, int64_t rows) noexcept:
        return 0 <= chunk.start <= self.file_size and 0 <= chunk.size <= self.file_size - chunk.start and (
            chunk.rows == rows
        )
