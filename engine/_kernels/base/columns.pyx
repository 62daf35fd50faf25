"""Reads Arrow arrays in place."""
import pyarrow as pa

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport INT32_MAX, int8_t, int16_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport as_bits, ensure, load_word


cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags
    int64_t n_children
    ArrowSchema** children
    ArrowSchema* dictionary


cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    const uint8_t** buffers
    ArrowArray** children
    ArrowArray* dictionary


ctypedef fused Integer:
    int8_t
    int16_t
    int32_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef dict LAYOUTS = {
    b"c": (SIGNED, 1), b"s": (SIGNED, 2), b"i": (SIGNED, 4), b"l": (SIGNED, 8),
    b"C": (UNSIGNED, 1), b"S": (UNSIGNED, 2), b"I": (UNSIGNED, 4), b"L": (UNSIGNED, 8),
    b"f": (REAL, 4), b"g": (REAL, 8), b"b": (BITS, 0),
    b"u": (OFFSETS, 4), b"z": (OFFSETS, 4), b"U": (OFFSETS, 8), b"Z": (OFFSETS, 8),
    b"vu": (VIEWS, 16), b"vz": (VIEWS, 16),
    b"tdD": (SIGNED, 4), b"tts": (SIGNED, 4), b"ttm": (SIGNED, 4),
}

cdef int32_t[CHUNK] CONSECUTIVE = list(range(CHUNK))


cdef const int32_t* consecutive() noexcept nogil:
    return CONSECUTIVE


cdef tuple layout_of(bytes code):
    if code in LAYOUTS:
        return LAYOUTS[code]
    if code.startswith((b"ts", b"tD", b"td", b"tt")):
        return SIGNED, 8
    if code.startswith(b"w:"):
        return FIXED, int(code[2:])
    if code.startswith(b"d:"):
        return FIXED, int((code + b",128").split(b",")[2]) // 8
    return OPAQUE, 0


cdef int describe(Buffers* buffers, const ArrowSchema* schema, const ArrowArray* array) except -1:
    buffers.layout, buffers.width = layout_of(schema.format)
    buffers.offset = array.offset
    buffers.length = array.length
    buffers.all_null = array.null_count == array.length
    if array.null_count != 0 and array.n_buffers > 0:
        buffers.validity = array.buffers[0]
    if buffers.layout != OPAQUE:
        buffers.values = array.buffers[1]
        buffers.data = array.buffers + 2


cdef inline bint bit(const uint8_t* bits, int64_t position) noexcept nogil:
    return bits[position >> 3] >> (position & 7) & 1


cdef void load_validity(const Buffers* buffers, Selection at, uint8_t* valid) noexcept nogil:
    cdef int64_t first = buffers.offset + at.base
    cdef Py_ssize_t i = 0
    cdef uint64_t spread
    if buffers.validity == NULL:
        return
    while i < at.count:
        if at.rows == CONSECUTIVE and (first + i) & 7 == 0 and i + 8 <= at.count:
            # Expand eight bits to eight bytes: copy them to each byte, mask one bit in each, and turn it into 0 or 1.
            spread = buffers.validity[(first + i) >> 3] * 0x0101010101010101ULL & 0x8040201008040201ULL
            spread = (spread + 0x7F7F7F7F7F7F7F7FULL) >> 7 & 0x0101010101010101ULL & load_word(valid + i)
            memcpy(valid + i, &spread, 8)
            i += 8
        else:
            valid[i] &= bit(buffers.validity, first + at.rows[i])
            i += 1


cdef inline void widen(const Integer* values, int64_t offset, Selection at, uint64_t* words) noexcept nogil:
    cdef Py_ssize_t i
    values += offset + at.base
    if at.rows == CONSECUTIVE:
        for i in range(at.count):
            words[i] = <uint64_t>values[i]
    else:
        for i in range(at.count):
            words[i] = <uint64_t>values[at.rows[i]]


cdef void load_words(const Buffers* buffers, Selection positions, uint64_t* words) noexcept nogil:
    cdef const uint8_t* values = buffers.values
    cdef int64_t offset = buffers.offset
    cdef bint signed = buffers.layout == SIGNED
    cdef Py_ssize_t i
    if buffers.all_null:
        memset(words, 0, 8 * positions.count)
        return
    for i in range(positions.count):
        ensure(0 <= positions.base + positions.rows[i] < buffers.length)
    if buffers.width == 8:
        widen(<const uint64_t*>values, offset, positions, words)
    elif buffers.layout == REAL:
        for i in range(positions.count):
            words[i] = as_bits((<const float*>values)[offset + positions.base + positions.rows[i]])
    elif buffers.layout == BITS:
        for i in range(positions.count):
            words[i] = bit(values, offset + positions.base + positions.rows[i])
    elif buffers.width == 4 and signed:
        widen(<const int32_t*>values, offset, positions, words)
    elif buffers.width == 4:
        widen(<const uint32_t*>values, offset, positions, words)
    elif buffers.width == 2 and signed:
        widen(<const int16_t*>values, offset, positions, words)
    elif buffers.width == 2:
        widen(<const uint16_t*>values, offset, positions, words)
    elif signed:
        widen(<const int8_t*>values, offset, positions, words)
    else:
        widen(<const uint8_t*>values, offset, positions, words)


cdef extern from "machine.h" nogil:
    """
    FM_VECTORIZED static int fm_all_below(const uint32_t *values, int64_t count, uint32_t size) {
        uint32_t suspect = 0;
        for (int64_t first = 0; first < count; first += 256) {
            int64_t stop = count < first + 256 ? count : first + 256;
            for (int line = 0; line < 16; line++)
                __builtin_prefetch((const char *)(values + first) + 2 * FM_BYTES_AHEAD + 64 * line);
            for (int64_t i = first; i < stop; i++)
                suspect |= values[i] | (size - 1 - values[i]);
        }
        return !(suspect >> 31);
    }
    """
    # Returns whether every value is below `size`, which must be under 2**31.
    bint all_below "fm_all_below"(const uint32_t* values, int64_t count, uint32_t size)


cdef bint codes_fit(const Buffers* codes, uint64_t size) noexcept nogil:
    cdef uint64_t[CHUNK] words
    cdef Selection rows = Selection(0, &CONSECUTIVE[0], 0)
    cdef uint64_t suspect
    cdef Py_ssize_t i
    if codes.all_null:
        return True
    if codes.width == 4 and all_below(<const uint32_t*>codes.values + codes.offset, codes.length, size):
        return True
    while next_chunk(&rows, codes.length):
        load_words(codes, rows, words)
        suspect = 0
        for i in range(rows.count):
            suspect |= words[i] | (size - 1 - words[i])
        if suspect >> 63:
            for i in range(rows.count):
                if words[i] >= size and (codes.validity == NULL or bit(codes.validity, codes.offset + rows.base + i)):
                    return False
    return True


# Only older versions of pyarrow make view arrays with a missing buffer. Version 27 refuses them as invalid.
cdef object VIEW_TYPES = {pa.string_view().id, pa.binary_view().id} if pa.cpp_version_info.major < 27 else set()


cdef object exportable(array):
    """Give view arrays an empty buffer for each missing one, since older pyarrow crashes when it exports those."""
    if isinstance(array, pa.DictionaryArray):
        if array.type.value_type.id not in VIEW_TYPES:
            return array
        return pa.DictionaryArray.from_arrays(array.indices, exportable(array.dictionary), safe=False)
    if array.type.id not in VIEW_TYPES:
        return array
    validity, views, *data = array.buffers()
    if not [buffer for buffer in data if buffer is None]:
        return array
    data = [pa.py_buffer(b"") if buffer is None else buffer for buffer in data]
    return pa.Array.from_buffers(array.type, len(array), [validity, views, *data], offset=array.offset)


cdef int view(
    Column column, owner, const ArrowSchema* schema, const ArrowArray* exported, bint checks_codes
) except -1:
    cdef bint fit
    column.owner, column.length, column.encoded = owner, exported.length, schema.dictionary != NULL
    if column.encoded:
        describe(&column.codes, schema, exported)
        describe(&column.values, schema.dictionary, exported.dictionary)
        column.values.all_null |= column.codes.all_null
        with nogil:
            fit = column.values.length <= INT32_MAX
            fit = fit and (not checks_codes or codes_fit(&column.codes, column.values.length))
        if not fit:
            raise ValueError("a dictionary code points outside its dictionary")
    else:
        describe(&column.values, schema, exported)
    column.nullable = column.length and (
        column.values.all_null or column.values.validity != NULL or column.codes.validity != NULL
    )


cdef inline const ArrowSchema* schema_in(tuple capsules) except NULL:
    return <ArrowSchema*>PyCapsule_GetPointer(capsules[0], "arrow_schema")


cdef inline const ArrowArray* array_in(tuple capsules) except NULL:
    return <ArrowArray*>PyCapsule_GetPointer(capsules[1], "arrow_array")


cdef object LATER = object()


cdef bint is_flat(data_type) except -1:
    """Return whether the type holds no views at any depth, which only `exportable` makes safe to export."""
    if isinstance(data_type, pa.DictionaryType):
        return is_flat(data_type.value_type)
    if data_type.num_fields or isinstance(data_type, pa.BaseExtensionType):
        return False
    return data_type.id not in VIEW_TYPES


cdef class ColumnPicker:
    """Views the columns at some positions in record batches of one schema."""
    cdef tuple positions
    cdef bint exports_whole     # one export costs less than one for each column, unless most are not wanted

    def __cinit__(self, schema, positions):
        self.positions = tuple(positions)
        self.exports_whole = len(schema) <= 3 * len(self.positions)
        for field_type in schema.types:
            self.exports_whole &= is_flat(field_type)

    def pick(self, batch):
        """Return a tuple of `Column`. The batch must have the schema."""
        cdef Py_ssize_t at
        if not self.exports_whole:
            return tuple([Column(batch.column(at)) for at in self.positions])
        owner, columns = batch.__arrow_c_array__(), []
        cdef const ArrowSchema* schema = schema_in(owner)
        cdef const ArrowArray* exported = array_in(owner)
        for at in self.positions:
            if not 0 <= at < exported.n_children:
                raise IndexError(at)
            column = Column.__new__(Column, LATER)
            view(column, owner, schema.children[at], exported.children[at], True)
            columns.append(column)
        return tuple(columns)


cdef class Column:
    """A view of one Arrow array. The constructor raises ValueError if a dictionary code is out of range."""

    def __cinit__(self, array, bint checks_codes=True):
        """Without `checks_codes`, the caller must check each code that it reads."""
        if array is not LATER:
            owner = exportable(array).__arrow_c_array__()
            view(self, owner, schema_in(owner), array_in(owner), checks_codes)

    cdef Selection locate(self, Selection rows, int32_t* scratch, uint8_t* valid) noexcept nogil:
        cdef uint64_t[CHUNK] codes
        cdef Py_ssize_t i
        ensure(rows.count <= CHUNK and (rows.count == 0 or rows.base + rows.rows[rows.count - 1] < self.length))
        if self.nullable:
            memset(valid, not self.values.all_null, rows.count)
        if self.values.all_null:
            return rows
        if self.encoded:
            load_words(&self.codes, rows, codes)
            for i in range(rows.count):
                scratch[i] = <int32_t>codes[i]
            if self.codes.validity != NULL:
                load_validity(&self.codes, rows, valid)
                for i in range(rows.count):
                    scratch[i] *= valid[i]  # the code under a null may be anything
            rows = Selection(0, &scratch[0], rows.count)
        load_validity(&self.values, rows, valid)
        return rows
