"""Splits Avro's binary encoding into buffers, one pair for each node of a schema.

A node's buffers hold only the values that the messages have at that node, so nothing here deals with nulls.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from engine._kernels.base.memory cimport Spool, refuse

cpdef enum:
    # Each comment gives the meaning of a node's `first` and `second`, and then what its buffers get.
    INTEGER     # The least and the greatest value. The data are int64s.
    BOOLEAN     # The data are bytes of 0 or 1.
    FIXED       # The size. The data are the bytes.
    BYTES       # The data are the bytes, and the marks are their ends.
    DECIMAL     # The size or -1, and the width in Arrow. The data are little-endian integers of that width.
    RECORD      # The place and the number of its children in `links`. It writes nothing.
    UNION       # The same. The marks are the branches taken.
    ARRAY       # The items' node. The marks are the running count of items.
    ENCODED     # Another node. The data are the bytes that it reads, and the marks are their ends.

cdef enum:
    MAX_DEPTH = 500
    SPARE_ITEMS = 1 << 20


cdef struct Node:
    int64_t kind, is_kept, first, second


@cython.final
cdef class _Walk:
    cdef const Node* nodes
    cdef const int64_t* links
    cdef const uint8_t* at
    cdef const uint8_t* end
    cdef int64_t items_left  # An item may take no bytes, so the size of a message does not bound their number.
    cdef PyObject** spools  # Node n has its data at 2n, and its marks at 2n + 1.

    cdef inline int read_long(self, int64_t* value) except -1 nogil:
        cdef uint64_t zigzag = 0, byte = 128
        cdef int shift = 0
        while byte & 128:
            if self.at == self.end:
                refuse("it ends too soon")
            byte = self.at[0]
            if shift == 63 and byte > 1:
                refuse("a number has over 64 bits")
            zigzag |= (byte & 127) << shift
            self.at += 1
            shift += 7
        value[0] = <int64_t>((zigzag >> 1) ^ -(zigzag & 1))
        return 0

    cdef inline const uint8_t* read_bytes(self, int64_t size) except NULL nogil:
        if not 0 <= size <= self.end - self.at:
            refuse("it ends too soon" if size > 0 else "a length is negative")
        self.at += size
        return self.at - size

    cdef inline int write(self, int64_t number, const void* source, int64_t size) except -1 nogil:
        memcpy((<Spool>self.spools[2 * number]).claim(size), source, size)
        return 0

    cdef inline int mark(self, int64_t number, int64_t value) except -1 nogil:
        if value > INT32_MAX:
            refuse("it is too large")
        (<int32_t*>(<Spool>self.spools[2 * number + 1]).claim(4))[0] = <int32_t>value
        return 0

    cdef inline int write_marked(self, int64_t number, const uint8_t* source, int64_t size) except -1 nogil:
        self.write(number, source, size)
        return self.mark(number, (<Spool>self.spools[2 * number]).size)

    cdef int write_decimal(self, int64_t number, const uint8_t* digits, int64_t size, int64_t width) except -1 nogil:
        cdef uint8_t sign = 255 if size and digits[0] & 128 else 0
        cdef uint8_t* out = <uint8_t*>(<Spool>self.spools[2 * number]).claim(width)
        cdef int64_t place
        memset(out, sign, width)
        for place in range(size):
            if place < width:
                out[place] = digits[size - 1 - place]
            elif digits[size - 1 - place] != sign or (out[width - 1] ^ sign) & 128:
                refuse("a decimal has more digits than its precision")
        return 0

    cdef int read_items(self, int64_t number, int depth) except -1 nogil:
        cdef const Node* node = &self.nodes[number]
        cdef int64_t count, block_bytes, total = 0, marks_size
        self.read_long(&count)
        while count:
            if count < 0:  # A negative count is followed by the size of its block.
                count = -count
                self.read_long(&block_bytes)
            if not 0 < count <= self.items_left:
                refuse("an array has more items than bytes")
            self.items_left -= count
            total += count
            for _ in range(count):
                self.read(node.first, depth + 1)
            self.read_long(&count)
        if node.is_kept:
            marks_size = (<Spool>self.spools[2 * number + 1]).size
            if marks_size:
                total += (<int32_t*>((<Spool>self.spools[2 * number + 1]).data + marks_size))[-1]
            self.mark(number, total)
        return 0

    cdef int read(self, int64_t number, int depth) except -1 nogil:
        cdef const Node* node = &self.nodes[number]
        cdef const uint8_t* start = self.at
        cdef int64_t value, link
        if depth > MAX_DEPTH:
            refuse("it nests too deeply")
        if node.kind == INTEGER:
            self.read_long(&value)
            if not node.first <= value <= node.second:
                refuse("an int or an enum is out of its range")
            if node.is_kept:
                self.write(number, &value, 8)
        elif node.kind == FIXED or node.kind == BOOLEAN:
            self.read_bytes(node.first)
            if node.kind == BOOLEAN and start[0] > 1:
                refuse("a boolean is neither 0 nor 1")
            if node.is_kept:
                self.write(number, start, node.first)
        elif node.kind == BYTES:
            self.read_long(&value)
            start = self.read_bytes(value)
            if node.is_kept:
                self.write_marked(number, start, value)
        elif node.kind == DECIMAL:
            value = node.first
            if value < 0:
                self.read_long(&value)
            self.write_decimal(number, self.read_bytes(value), value, node.second)
        elif node.kind == RECORD:
            for link in range(node.first, node.first + node.second):
                self.read(self.links[link], depth + 1)
        elif node.kind == UNION:
            self.read_long(&value)
            if not 0 <= value < node.second:
                refuse("a union has no such branch")
            if node.is_kept:
                self.mark(number, value)
            self.read(self.links[node.first + value], depth + 1)
        elif node.kind == ARRAY:
            self.read_items(number, depth)
        else:
            self.read(node.first, depth + 1)
            self.write_marked(number, start, self.at - start)
        return 0


def split(
    const int64_t[:, ::1] nodes, const int64_t[::1] links, int64_t root, const int64_t[::1] starts,
    const uint8_t[::1] data,
):
    """Return each node's data and marks for the messages between `starts`. Raise ValueError if one is not valid.

    `links` and `data` must not be empty.
    """
    cdef list spools = [Spool() for _ in range(2 * nodes.shape[0])]
    cdef _Walk walk = _Walk()
    cdef Py_ssize_t row, count = starts.shape[0] - 1
    walk.nodes, walk.links, walk.spools = <const Node*>&nodes[0, 0], &links[0], PySequence_Fast_ITEMS(spools)
    walk.items_left = starts[count] - starts[0] + SPARE_ITEMS
    with nogil:
        for row in range(count):
            walk.at, walk.end = &data[0] + starts[row], &data[0] + starts[row + 1]
            walk.read(root, 0)
    return [((<Spool>spools[at]).take(), (<Spool>spools[at + 1]).take()) for at in range(0, len(spools), 2)]
