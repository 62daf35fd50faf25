# The numbers in these enums are those of the Parquet format.
from libc.stdint cimport int64_t, uint32_t


cpdef enum PhysicalType:
    BOOLEAN = 0
    INT32 = 1
    INT64 = 2
    FLOAT = 4
    DOUBLE = 5
    BYTE_ARRAY = 6


cpdef enum Codec:
    UNCOMPRESSED = 0
    SNAPPY = 1
    GZIP = 2
    BROTLI = 4
    ZSTD = 6


cdef enum Encoding:
    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE = 3
    BIT_PACKED = 4
    DELTA_BINARY_PACKED = 5
    DELTA_LENGTH_BYTE_ARRAY = 6
    DELTA_BYTE_ARRAY = 7
    RLE_DICTIONARY = 8
    BYTE_STREAM_SPLIT = 9


# What the footer says of one column in one row group. Once a `Footer` has made it, its bytes lie within the file.
cdef class ColumnChunk:
    cdef readonly int64_t physical_type, codec, rows, start, size, uncompressed_size
    cdef uint32_t encodings     # a bit for each that is listed; the highest stands for all that are unknown
    cdef bint is_encrypted
