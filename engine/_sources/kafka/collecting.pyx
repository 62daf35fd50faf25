"""Copies confluent-kafka's message objects into columns, one set for each partition. This needs the GIL."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from engine._kernels.base.memory cimport Spool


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
        for message in messages:
            if message.error() is not None:
                events.append(message)
                continue
            number = message.partition()
            if partition is None or number != current:
                current, partition = number, self.partitions.get(number)
                if partition is None:
                    partition = self.partitions[number] = _Partition()
            size_before = partition.values.data.size + partition.keys.data.size
            partition.offsets.repeat(message.offset(), 1)
            partition.times.repeat(message.timestamp()[1], 1)
            value = message.value()
            if self.prefix_header is not None and value is not None:
                headers = message.headers()
                prefix = None if headers is None else last_header(headers, self.prefix_header)
                if prefix is not None:
                    partition.values.extend(prefix)
            partition.values.finish(value)
            if self.with_keys:
                partition.keys.finish(message.key())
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
