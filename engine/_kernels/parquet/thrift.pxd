# Reads untrusted bytes, and Thrift's compact protocol, in which Parquet writes its footer and its pages' headers.
#
# No function reads past the end. One that would do so sets `failed` and returns zero, as do all later calls, so a
# caller may read a whole structure and check once.
from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef struct Bytes:
    const uint8_t* at
    const uint8_t* end
    bint failed


cdef enum Kind:
    TRUE = 1
    FALSE
    BYTE
    INT16
    INT32
    INT64
    DOUBLE
    BINARY
    LIST
    SET
    MAP
    STRUCT
    UUID


cdef enum:
    DEEPEST = 32    # Parquet's own structures nest far less deeply.


cdef struct Field:
    int64_t id      # 0 before the first field of a struct
    int kind


cdef inline int damaged(const char* reason) except -1 with gil:
    """Raise the kind of error that pyarrow raises for a damaged file."""
    raise OSError(reason.decode())


cdef inline Bytes bytes_at(const uint8_t* start, size_t size) noexcept nogil:
    return Bytes(start, start + size, False)


cdef inline size_t remaining(const Bytes* source) noexcept nogil:
    return source.end - source.at


cdef inline void fail(Bytes* source) noexcept nogil:
    source.at, source.failed = source.end, True


cdef inline const uint8_t* take(Bytes* source, uint64_t size) noexcept nogil:
    """Pass over `size` bytes and return their address, or NULL if there are fewer."""
    if size > remaining(source):
        fail(source)
        return NULL
    source.at += size
    return source.at - size


cdef inline uint8_t read_byte(Bytes* source) noexcept nogil:
    cdef const uint8_t* at = take(source, 1)
    return 0 if at == NULL else at[0]


cdef inline uint64_t read_little_endian(Bytes* source, int size) noexcept nogil:
    cdef uint64_t number = 0
    cdef int i
    for i in range(size):
        number |= <uint64_t>read_byte(source) << 8 * i
    return number


cdef inline uint64_t read_varint(Bytes* source) noexcept nogil:
    cdef uint64_t number = 0, byte
    cdef int shift
    for shift in range(0, 64, 7):
        byte = read_byte(source)
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    fail(source)
    return 0


cdef inline int64_t read_zigzag(Bytes* source) noexcept nogil:
    cdef uint64_t number = read_varint(source)
    return <int64_t>(number >> 1 ^ -(number & 1))


cdef inline bint next_field(Bytes* source, Field* field) noexcept nogil:
    """Read the header of a struct's next field. Return False at the end of the struct."""
    cdef uint8_t header = read_byte(source)
    field.kind = header & 15
    if field.kind:
        field.id = field.id + (header >> 4) if header >> 4 else read_zigzag(source) & 0xFFFF
    return field.kind != 0 and not source.failed


cdef inline uint64_t read_list(Bytes* source, int* kind) noexcept nogil:
    """Read a list's header, and return its length. Each item takes at least a byte, which bounds that length."""
    cdef uint8_t header = read_byte(source)
    cdef uint64_t count = read_varint(source) if header >> 4 == 15 else header >> 4
    kind[0] = header & 15
    if count > remaining(source):
        fail(source)
        return 0
    return count


cdef inline void skip_item(Bytes* source, int kind, int depth) noexcept nogil:
    """Skip an item of a list or a map. A boolean takes a byte there, whereas a field's is in its header."""
    skip(source, BYTE if kind == TRUE or kind == FALSE else kind, depth)


cdef inline void skip(Bytes* source, int kind, int depth) noexcept nogil:
    """Skip a field's value, which lies within `depth` others that are being skipped."""
    cdef Field field = Field(0, 0)
    cdef uint64_t count
    cdef int kinds = 0
    if depth > DEEPEST or not TRUE <= kind <= UUID:
        fail(source)
    elif kind == BYTE or kind == DOUBLE or kind == UUID:
        take(source, 1 if kind == BYTE else 8 if kind == DOUBLE else 16)
    elif INT16 <= kind <= INT64:
        read_varint(source)
    elif kind == BINARY:
        take(source, read_varint(source))
    elif kind == LIST or kind == SET:
        count = read_list(source, &kinds)
        while count and not source.failed:
            skip_item(source, kinds, depth + 1)
            count -= 1
    elif kind == MAP:
        count = read_varint(source)
        kinds = read_byte(source) if count else 0
        while count and not source.failed:
            skip_item(source, kinds >> 4, depth + 1)
            skip_item(source, kinds & 15, depth + 1)
            count -= 1
    elif kind == STRUCT:
        while next_field(source, &field):
            skip(source, field.kind, depth + 1)


cdef inline int64_t read_integer(Bytes* source, int kind) noexcept nogil:
    """Read a value that should be an integer. Return -1, which no size or offset can be, if it is of another kind."""
    if INT16 <= kind <= INT64:
        return read_zigzag(source)
    skip(source, kind, 0)
    return -1
