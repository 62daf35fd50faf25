"""Wraps a consumer of one topic, and translates its errors."""

import logging
from collections.abc import Iterable, Mapping
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.rows import join_batches
from engine._errors import InputError, JobError
from engine._sources.contract import OFFSET, PARTITION
from engine._sources.kafka.description import REGISTRY, Kafka, without_secrets

TIMESTAMP, KEY, VALUE = "_timestamp", "_key", "value"
_TYPES: list[pa.DataType] = [pa.int32(), pa.int64(), pa.int64(), pa.large_binary(), pa.large_binary()]
MESSAGES = pa.schema(zip((PARTITION, OFFSET, TIMESTAMP, KEY, VALUE), _TYPES, strict=True))
PATIENCE = 10.0
"""The brokers have this many seconds to answer the first request."""
_POLL_SECONDS, _CHECK_SECONDS = 0.1, 2.0
_POLL_MESSAGES, _POLL_BYTES = 1 << 16, 16 << 20
_CONSUMED_AT_ONCE = 600
"""This stays below the 700 new objects that start Python's garbage collector."""
_ROUND_BYTES = 32 << 20
_EARLIEST, _LATEST = -2, -1
_DEFAULTS = {
    "group.id": "floodmark",
    "client.id": "floodmark",
    "check.crcs": True,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,  # By default, a full queue stops the fetching for a second.
    "reconnect.backoff.max.ms": 2000,
}
_FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "allow.auto.create.topics": False,
}
"""Settings that override the user's, since other values could lose a row or read it twice."""
_OUT_OF_RANGE = {"_AUTO_OFFSET_RESET", "OFFSET_OUT_OF_RANGE", "_LOG_TRUNCATION"}
_MISSING = {"UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC", "_UNKNOWN_PARTITION", "UNKNOWN_TOPIC_ID"}
_TRANSIENT = {
    *("_TRANSPORT", "_ALL_BROKERS_DOWN", "_RESOLVE", "_TIMED_OUT", "_TIMED_OUT_QUEUE", "_WAIT_COORD", "_WAIT_CACHE"),
    *("LEADER_NOT_AVAILABLE", "NOT_LEADER_FOR_PARTITION", "REQUEST_TIMED_OUT", "BROKER_NOT_AVAILABLE"),
    *("REPLICA_NOT_AVAILABLE", "OFFSET_NOT_AVAILABLE", "FENCED_LEADER_EPOCH", "UNKNOWN_LEADER_EPOCH"),
    *("NETWORK_EXCEPTION", "KAFKA_STORAGE_ERROR", "_DESTROY_BROKER"),
}
_GROUP_ERRORS = {"GROUP_AUTHORIZATION_FAILED", "COORDINATOR_NOT_AVAILABLE", "NOT_COORDINATOR"}
"""Partitions are assigned by hand and no offset is committed, so the group does not matter."""
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)
"""librdkafka's log is discarded, since its lines may quote secret settings."""


class Unreachable(Exception):
    """The brokers do not answer now, but may answer later."""


class Extent(NamedTuple):
    """A partition's first offset, and the offset after its last committed message."""

    low: int
    high: int


class Polled(NamedTuple):
    messages: pa.RecordBatch
    """The batch has the schema MESSAGES."""
    ends: Mapping[int, int]
    """The offset at which the consumer reported each partition's end, if it did."""
    is_full: bool
    """Whether the poll stopped at its limit of size, so that more messages are probably ready."""


def library() -> Any:
    try:
        import confluent_kafka
    except ImportError:
        raise JobError("Kafka needs confluent-kafka. In the project's folder, run: pip install '.[kafka]'") from None
    return confluent_kafka


class Client:
    def __init__(self, kafka: Kafka, partitions: int = 1) -> None:
        """The merge needs messages from all `partitions` at once, so each gets a share of one round of fetches."""
        each = {"max.partition.fetch.bytes": min(max(_ROUND_BYTES // partitions, 16 << 10), 1 << 20)}
        self._kafka, self._library = kafka, library()
        self._errors = errors = list[Any]()
        self.needs_check = False
        """Whether the consumer has reported an error since the last call of `extents`."""
        self.cluster_id: str | None = None
        """`extents` sets this."""
        own = {key: value for key, value in kafka.config.items() if not key.startswith((REGISTRY, "basic.auth."))}
        hooks = {"bootstrap.servers": kafka.servers, "error_cb": errors.append, "logger": _SILENT}
        try:
            self._consumer = self._library.Consumer(_DEFAULTS | each | own | _FIXED | hooks)
        except (self._library.KafkaException, TypeError, ValueError) as error:
            raise JobError(f"The settings for Kafka are wrong: {self._text(error)}.") from None

    def close(self) -> None:
        self._consumer.close()

    def _text(self, error: Any) -> str:
        cause = error.args[0] if isinstance(error, self._library.KafkaException) else error
        return without_secrets(cause.str() if hasattr(cause, "str") else cause, self._kafka)

    def _failure(self, error: Any) -> Exception:
        topic = self._kafka.topic
        if error.name() in _TRANSIENT or error.retriable():
            return Unreachable(self._text(error))
        if error.name() in _MISSING:
            return InputError(f"The topic {topic!r} does not exist at {self._kafka.servers}. Check its name.")
        return InputError(f"The topic {topic!r} cannot be read: {self._text(error)}. Check config (--kafka-config).")

    def _places(self, offsets: Mapping[int, int]) -> list[Any]:
        return [self._library.TopicPartition(self._kafka.topic, *each) for each in offsets.items()]

    def offsets_at(self, partitions: Iterable[int], millis: int, seconds: float = PATIENCE) -> dict[int, int]:
        """Return each partition's first offset whose timestamp is at or after `millis`, or -1 if it has none."""
        try:
            found = self._consumer.offsets_for_times(self._places(dict.fromkeys(partitions, millis)), seconds)
        except self._library.KafkaException as error:
            raise self._failure(error.args[0]) from None
        if failures := [each.error for each in found if each.error is not None]:
            raise self._failure(failures[0])
        return {each.partition: each.offset for each in found}

    def extents(self, seconds: float = _CHECK_SECONDS) -> dict[int, Extent]:
        self.needs_check, deadline = False, monotonic() + seconds
        try:
            metadata = self._consumer.list_topics(self._kafka.topic, seconds)
        except self._library.KafkaException as error:
            raise self._failure(error.args[0]) from None
        self.cluster_id, topic = metadata.cluster_id, metadata.topics[self._kafka.topic]
        if topic.error is not None:
            raise self._failure(topic.error)
        partitions = sorted(topic.partitions)
        lows, highs = (
            self.offsets_at(partitions, end, max(deadline - monotonic(), _CHECK_SECONDS))
            for end in (_EARLIEST, _LATEST)
        )
        return {partition: Extent(lows[partition], highs[partition]) for partition in partitions}

    def no_answer(self, cause: Unreachable) -> InputError:
        """Build the error from the consumer's first one, which tells a refused login from a closed port."""
        self._consumer.poll(0)
        detail = next((self._text(each) for each in self._errors if each.name() != "_ALL_BROKERS_DOWN"), cause)
        return InputError(
            f"No broker answers at {self._kafka.servers}: {detail}. "
            "Check the address, and the settings of TLS and SASL in config (--kafka-config)."
        )

    def last_known_high(self, partition: int) -> int:
        """Return the high watermark that the latest fetch reported, which is negative before the first fetch."""
        return int(self._consumer.get_watermark_offsets(*self._places({partition: 0}), cached=True)[1])

    def assign(self, offsets: Mapping[int, int]) -> None:
        if offsets:
            self._consumer.incremental_assign(self._places(offsets))

    def unassign(self, partitions: Iterable[int]) -> None:
        if places := self._places(dict.fromkeys(partitions, 0)):
            self._consumer.incremental_unassign(places)

    def poll(self, *, with_keys: bool) -> Polled:
        """Consume a large batch in small parts, so that few messages are Python objects at any time."""
        parts, nbytes, ends, is_full = list[pa.RecordBatch](), 0, dict[int, int](), True
        most, deadline = min(_CONSUMED_AT_ONCE, _POLL_MESSAGES), monotonic() + _POLL_SECONDS
        while is_full and len(parts) * most < _POLL_MESSAGES and nbytes < _POLL_BYTES:
            given = self._consumer.consume(most, max(deadline - monotonic(), _POLL_SECONDS / 4))
            is_full = len(given) == most and monotonic() < deadline + _POLL_SECONDS
            parts.append(self._as_batch(given, ends, with_keys))
            nbytes += parts[-1].get_total_buffer_size()
        return Polled(join_batches(parts), ends, is_full)

    def _as_batch(self, given: list[Any], ends: dict[int, int], with_keys: bool) -> pa.RecordBatch:
        """Convert messages with loops that run in C. Errors are handled, and partitions' ends are put in `ends`."""
        self.needs_check |= any(each.name() not in _GROUP_ERRORS for each in self._errors)
        self._errors.clear()
        kind: Any = type(given[0]) if given else self._library.Message
        errors = list(map(kind.error, given))
        for position in np.flatnonzero(np.fromiter(map(bool, errors), np.bool_))[::-1] if any(errors) else ():
            event, name = given.pop(position), errors[position].name()
            if name == "_PARTITION_EOF":
                ends[event.partition()] = max(event.offset(), ends.get(event.partition(), 0))
            elif name in _OUT_OF_RANGE | _MISSING or isinstance(self._failure(event.error()), Unreachable):
                self.needs_check = True
            elif name not in _GROUP_ERRORS:
                raise self._failure(event.error())
        count = len(given)
        columns = [
            np.fromiter(map(kind.partition, given), np.int32, count),
            np.fromiter(map(kind.offset, given), np.int64, count),
            np.fromiter(map(itemgetter(1), map(kind.timestamp, given)), np.int64, count),
            pa.array(list(map(kind.key, given)), pa.large_binary())
            if with_keys
            else pa.nulls(count, pa.large_binary()),
            pa.array(list(map(kind.value, given)), pa.large_binary()),
        ]
        return pa.record_batch(columns, schema=MESSAGES)
