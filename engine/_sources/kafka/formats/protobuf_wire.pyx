"""Splits Protobuf's wire format into buffers, three for each wanted field.

Each time that a field occurs, its `marks` get two int32s: the number of the message that has it, among all those of
the parent's node, and its position in the input. Its `data` get the value, and for bytes its `ends` get their end.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.memory cimport Spool, refuse

cpdef enum:
    # These are Protobuf's wire types. A varint is written as a uint64.
    VARINT = 0
    FIXED64 = 1
    BYTES = 2
    GROUP = 3
    FIXED32 = 5

cdef enum:
    MAX_DEPTH = 100  # This is the limit of Protobuf's own parsers.
    DATA = 0
    MARKS = 1
    ENDS = 2


cdef struct Node:
    int64_t number, wire_type, is_repeated, is_message
    int64_t first_link, children


@cython.final
cdef class _Walk:
    cdef const Node* nodes
    cdef const int64_t* links
    cdef const uint8_t* first
    cdef const uint8_t* at
    cdef PyObject** spools

    cdef inline int read_varint(self, const uint8_t* end, uint64_t* value) except -1 nogil:
        cdef uint64_t byte = 128
        cdef int shift = 0
        value[0] = 0
        while byte & 128:
            if self.at == end or shift > 63:
                refuse("it ends too soon" if self.at == end else "a number has over 64 bits")
            byte = self.at[0]
            value[0] |= (byte & 127) << shift
            self.at += 1
            shift += 7
        return 0

    cdef inline const uint8_t* end_of(self, const uint8_t* end, uint64_t size) except NULL nogil:
        if size > <uint64_t>(end - self.at):
            refuse("it ends too soon")
        return self.at + size

    cdef inline int write(self, int64_t spool, const void* source, int64_t size) except -1 nogil:
        memcpy((<Spool>self.spools[spool]).claim(size), source, size)
        return 0

    cdef inline int32_t mark(self, int64_t node, int32_t parent) except -1 nogil:
        """Note an occurrence of a field, and return its number. A message that is not repeated merges with the last."""
        cdef int32_t* marks = <int32_t*>(<Spool>self.spools[3 * node + MARKS]).data
        cdef int32_t count = (<Spool>self.spools[3 * node + MARKS]).size // 8
        cdef int32_t[2] mark = [parent, self.at - self.first]
        if self.nodes[node].is_message and not self.nodes[node].is_repeated and count:
            if marks[2 * count - 2] == parent:
                marks[2 * count - 1] = mark[1]
                return count - 1
        self.write(3 * node + MARKS, mark, 8)
        return count

    cdef int read_value(
        self, int64_t node, int32_t parent, uint64_t tag, const uint8_t* end, int depth
    ) except -1 nogil:
        """Read a value that has this tag. A `node` of -1 skips it."""
        cdef uint64_t value, wire_type = tag & 7
        cdef const uint8_t* stop
        cdef int32_t size, number = -1 if node < 0 else self.mark(node, parent)
        if wire_type == GROUP:
            return self.read_fields(node, number, tag + 1, end, depth + 1)  # A group ends with the wire type 4.
        if wire_type == VARINT:
            self.read_varint(end, &value)
            return 0 if node < 0 else self.write(3 * node + DATA, &value, 8)
        if wire_type == BYTES:
            self.read_varint(end, &value)
        elif wire_type == FIXED64 or wire_type == FIXED32:
            value = 8 if wire_type == FIXED64 else 4
        else:
            refuse("a field has no valid wire type")
        stop = self.end_of(end, value)
        if node >= 0 and self.nodes[node].is_message:
            return self.read_fields(node, number, 0, stop, depth + 1)
        if node >= 0:
            self.write(3 * node + DATA, self.at, value)
            if wire_type == BYTES:
                size = (<Spool>self.spools[3 * node + DATA]).size
                self.write(3 * node + ENDS, &size, 4)
        self.at = stop
        return 0

    cdef int read_fields(
        self, int64_t node, int32_t number, uint64_t end_tag, const uint8_t* end, int depth
    ) except -1 nogil:
        """Read the fields of a message up to `end`, or those of a group up to its `end_tag`."""
        cdef int64_t children = 0 if node < 0 else self.nodes[node].children, place = 0, child, wire_type
        cdef uint64_t tag, size
        cdef const uint8_t* stop
        if depth > MAX_DEPTH:
            refuse("it nests too deeply")
        while self.at < end or end_tag:
            self.read_varint(end, &tag)
            if not 0 < tag >> 3 < 1 << 29:
                refuse("a field has no valid number")
            if tag == end_tag:
                break
            child = -1
            for _ in range(children):  # Fields mostly come in order, so the search goes on from the last one found.
                if <uint64_t>self.nodes[self.links[self.nodes[node].first_link + place]].number == tag >> 3:
                    child = self.links[self.nodes[node].first_link + place]
                    break
                place = place + 1 if place + 1 < children else 0
            wire_type = -1 if child < 0 else self.nodes[child].wire_type
            if wire_type == <int64_t>(tag & 7):
                self.read_value(child, number, tag, end, depth)
            elif child >= 0 and tag & 7 == BYTES and self.nodes[child].is_repeated and wire_type != GROUP:
                self.read_varint(end, &size)  # The numbers are packed.
                stop = self.end_of(end, size)
                while self.at < stop:
                    self.read_value(child, number, wire_type, stop, depth)
            else:
                self.read_value(-1, number, tag, end, depth)
        return 0


def split(
    const int64_t[:, ::1] nodes, const int64_t[::1] links, int64_t root, const int64_t[::1] starts,
    const uint8_t[::1] data,
):
    """Return each node's data, marks and ends for the messages between `starts`. Raise ValueError if one is not valid.

    `links` and `data` must not be empty.
    """
    cdef list spools = [Spool() for _ in range(3 * nodes.shape[0])]
    cdef _Walk walk = _Walk()
    cdef Py_ssize_t row, count = starts.shape[0] - 1
    cdef Spool spool
    if starts[count] - starts[0] > INT32_MAX:
        refuse("it is too large")
    walk.nodes, walk.links, walk.spools = <const Node*>&nodes[0, 0], &links[0], PySequence_Fast_ITEMS(spools)
    walk.first = &data[0] + starts[0]
    with nogil:
        for row in range(count):
            walk.at = &data[0] + starts[row]
            walk.read_fields(root, row, 0, &data[0] + starts[row + 1], 0)
    buffers = [spool.take() for spool in spools]
    return list(zip(buffers[DATA::3], buffers[MARKS::3], buffers[ENDS::3]))
