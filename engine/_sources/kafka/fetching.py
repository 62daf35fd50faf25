"""Fetches messages from the partitions that are assigned to a consumer."""

from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, nulls_of, view_of, words_array
from engine._arrow.types import INT64, Array
from engine._sources.contract import OFFSET, PARTITION
from engine._sources.kafka.client import MISSING, Client, Unreachable
from engine._sources.kafka.collecting import MessageCollector
from engine._sources.kafka.description import Kafka

TIMESTAMP, KEY, VALUE = "_timestamp", "_key", "value"
_TYPES: list[pa.DataType] = [pa.int32(), pa.int64(), pa.int64(), pa.large_binary(), pa.large_binary()]
MESSAGES = pa.schema(zip((PARTITION, OFFSET, TIMESTAMP, KEY, VALUE), _TYPES, strict=True))
POLL_SECONDS = 0.1
_POLL_MESSAGES, _POLL_BYTES = 1 << 17, 16 << 20
_CONSUMED_AT_ONCE = 600
"""This stays below the 700 new objects that start Python's garbage collector."""
_ROUND_BYTES = 32 << 20
_SCHEMA_HEADER = "__value_schema_id"
"""This header holds the bytes that would otherwise precede the value, so the two are joined again."""
_DEFAULTS = {
    "group.id": "floodmark",
    "check.crcs": True,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,  # By default, a full queue stops the fetching for a second.
    "topic.metadata.refresh.interval.ms": 30_000,  # By default, stale metadata can stop a partition for five minutes.
}
_FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
}
"""Settings that override the user's, since other values could lose a row or read it twice."""
_STOPS_FETCHING = MISSING | {"_AUTO_OFFSET_RESET", "OFFSET_OUT_OF_RANGE", "_LOG_TRUNCATION"}
_GROUP_ERRORS = {"GROUP_AUTHORIZATION_FAILED", "COORDINATOR_NOT_AVAILABLE", "NOT_COORDINATOR"}
"""Partitions are assigned by hand and no offset is committed, so the group does not matter."""


class Polled(NamedTuple):
    messages: Mapping[int, pa.RecordBatch]
    """The messages of each partition that had any, with the schema MESSAGES."""
    ends: Mapping[int, int]
    """The offset at which the consumer reported each partition's end, if it did."""
    is_full: bool
    """Whether the poll stopped at its limit of size, so that more messages are probably ready."""
    error: str | None
    """The last error that the consumer reported during the poll."""
    has_stopped: bool
    """Whether an error may have stopped the fetching of a partition. librdkafka recovers from all other errors."""


class Fetcher(Client):
    def __init__(self, kafka: Kafka, partitions: int, *, with_keys: bool) -> None:
        """The merge needs messages from all `partitions` at once, so each gets a share of one round of fetches."""
        super().__init__(kafka)
        share = {"max.partition.fetch.bytes": min(max(_ROUND_BYTES // partitions, 16 << 10), 1 << 20)}
        self._collector = MessageCollector(with_keys, _SCHEMA_HEADER if kafka.uses_registry else None)
        self._consumer = self._connect(self._library.Consumer, _DEFAULTS | share, _FIXED)

    def close(self) -> None:
        self._consumer.close()

    def _places(self, offsets: Mapping[int, int]) -> list[Any]:
        return [self._library.TopicPartition(self._kafka.topic, *each) for each in offsets.items()]

    def assign(self, offsets: Mapping[int, int]) -> None:
        if offsets:
            self._consumer.incremental_assign(self._places(offsets))

    def unassign(self, partitions: Iterable[int]) -> None:
        if places := self._places(dict.fromkeys(partitions, 0)):
            self._consumer.incremental_unassign(places)

    def last_known_high(self, partition: int) -> int:
        """Return the high watermark of the latest fetch, which counts open transactions. It is negative at first."""
        return int(self._consumer.get_watermark_offsets(*self._places({partition: 0}), cached=True)[1])

    def positions(self, partitions: Iterable[int]) -> dict[int, int]:
        """Return the offsets after what `poll` has given and any commit markers. Each is negative at first."""
        places = self._places(dict.fromkeys(partitions, 0))
        return {each.partition: each.offset for each in self._consumer.position(places)} if places else {}

    def poll(self) -> Polled:
        """Consume a large batch in small parts, so that few messages are Python objects at any time."""
        collector, events, is_full = self._collector, list[Any](), True
        most, deadline = min(_CONSUMED_AT_ONCE, _POLL_MESSAGES), monotonic() + POLL_SECONDS
        while is_full and collector.count < _POLL_MESSAGES and collector.nbytes < _POLL_BYTES:
            given = self._consumer.consume(most, max(deadline - monotonic(), POLL_SECONDS / 4))
            is_full = len(given) == most and monotonic() < deadline + POLL_SECONDS
            events += collector.add(given)
        ends, has_stopped = dict[int, int](), False
        errors = [each for each in self._connection_errors if each.name() not in _GROUP_ERRORS]
        self._connection_errors.clear()
        for event in events:
            error = event.error()
            if error.name() == "_PARTITION_EOF":
                ends[event.partition()] = max(event.offset(), ends.get(event.partition(), 0))
            elif error.name() in _STOPS_FETCHING:
                errors.append(error)
                has_stopped = True
            elif error.name() not in _GROUP_ERRORS:
                if not isinstance(failure := self._failure(error), Unreachable):
                    raise failure
                errors.append(error)
        messages = {number: _as_batch(number, *buffers) for number, buffers in collector.take().items()}
        return Polled(messages, ends, is_full, self._text(errors[-1]) if errors else None, has_stopped)


def value_starts(values: Array) -> Int64s:
    """Return the offsets of an array of keys or values: where each starts in its data, and where the last ends."""
    return view_of(values.buffers()[1], np.int64)[values.offset : values.offset + len(values) + 1]


def _as_batch(partition: int, offsets: pa.Buffer, times: pa.Buffer, keys: Any, values: Any) -> pa.RecordBatch:
    count = offsets.size // 8
    columns = [
        pa.Array.from_buffers(pa.int32(), count, [None, buffer_of(np.full(count, partition, np.int32))]),
        words_array(INT64, offsets),
        words_array(INT64, times),
        nulls_of(count, pa.large_binary()) if keys is None else _binary_array(*keys),
        _binary_array(*values),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=MESSAGES)


def _binary_array(is_valid: pa.Buffer, ends: pa.Buffer, data: pa.Buffer) -> Array:
    flags = view_of(is_valid, np.bool_)
    return pa.Array.from_buffers(pa.large_binary(), len(flags), [None if flags.all() else bitmap_of(flags), ends, data])
