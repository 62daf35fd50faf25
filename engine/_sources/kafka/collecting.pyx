"""Copies confluent-kafka's message objects into columns, one set for each partition, and interleaves those."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from engine._kernels.base.memory cimport Spool


@cython.final
cdef class _BinaryColumn:
    cdef Spool is_valid, ends, data

    def __cinit__(self):
        self.is_valid, self.ends, self.data = Spool(), Spool(), Spool()

    cdef int extend(self, bytes part) except -1:
        """Add bytes to the value that `finish` will end."""
        cdef Py_ssize_t size = PyBytes_GET_SIZE(part)
        memcpy(self.data.claim(size), PyBytes_AS_STRING(part), size)

    cdef int finish(self, bytes last_part) except -1:
        if last_part is not None:
            self.extend(last_part)
        if self.ends.size == 0:
            self.ends.repeat(0, 1)
        self.ends.repeat(self.data.size, 1)
        self.is_valid.claim(1)[0] = last_part is not None

    cdef tuple take(self):
        return self.is_valid.take(), self.ends.take(), self.data.take()


@cython.final
cdef class _Partition:
    cdef Spool offsets, times
    cdef _BinaryColumn keys, values

    def __cinit__(self):
        self.offsets, self.times, self.keys, self.values = Spool(), Spool(), _BinaryColumn(), _BinaryColumn()


cdef bytes last_header(list headers, str name):
    for own_name, value in reversed(headers):
        if own_name == name:
            return value
    return None


cdef class MessageCollector:
    """Collects messages until `take`. The value of the header named `prefix_header` is put before a message's own."""

    cdef dict partitions
    cdef bint with_keys
    cdef str prefix_header
    cdef readonly Py_ssize_t count, nbytes

    def __init__(self, bint with_keys, str prefix_header):
        self.partitions, self.with_keys, self.prefix_header = {}, with_keys, prefix_header

    def add(self, list messages):
        """Copy the messages, and return those that are errors or other events instead."""
        cdef list events = []
        cdef _Partition partition = None
        cdef int64_t number, current = -1
        cdef Py_ssize_t size_before
        cdef bytes value, prefix
        if not messages:
            return events
        kind = type(messages[0])
        error_of, partition_of, offset_of, timestamp_of = kind.error, kind.partition, kind.offset, kind.timestamp
        value_of, key_of, headers_of = kind.value, kind.key, kind.headers
        for message in messages:
            if error_of(message) is not None:
                events.append(message)
                continue
            number = partition_of(message)
            if partition is None or number != current:
                current, partition = number, self.partitions.get(number)
                if partition is None:
                    partition = self.partitions[number] = _Partition()
            size_before = partition.values.data.size + partition.keys.data.size
            partition.offsets.repeat(offset_of(message), 1)
            partition.times.repeat(timestamp_of(message)[1], 1)
            value = value_of(message)
            if self.prefix_header is not None and value is not None:
                headers = headers_of(message)
                prefix = None if headers is None else last_header(headers, self.prefix_header)
                if prefix is not None:
                    partition.values.extend(prefix)
            partition.values.finish(value)
            if self.with_keys:
                partition.keys.finish(key_of(message))
            self.count += 1
            self.nbytes += partition.values.data.size + partition.keys.data.size - size_before
        return events

    def take(self):
        """Return the buffers of each partition that has messages: their offsets, timestamps, keys and values."""
        cdef _Partition partition
        taken = {}
        for number, partition in self.partitions.items():
            if partition.offsets.size:
                keys = partition.keys.take() if self.with_keys else None
                taken[number] = partition.offsets.take(), partition.times.take(), keys, partition.values.take()
        self.count = self.nbytes = 0
        return taken


def gather_bytes(const int64_t[::1] addresses, const int64_t[::1] sizes, const int64_t[::1] order):
    """Return the offsets and the data of a binary array, whose values lie at these addresses and come in this order."""
    cdef Spool ends = Spool(), data = Spool()
    cdef Py_ssize_t row, total = 0
    cdef int64_t* end
    cdef char* out
    with nogil:
        end = <int64_t*>ends.claim(8 * order.shape[0] + 8)
        end[0] = 0
        for row in range(order.shape[0]):
            total += sizes[order[row]]
            end[row + 1] = total
        out = data.claim(total)
        for row in range(order.shape[0]):
            memcpy(out + end[row], <const char*><uintptr_t>addresses[order[row]], end[row + 1] - end[row])
    return ends.take(), data.take()
