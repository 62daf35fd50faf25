"""The sink for Kafka, which keeps a run's latest checkpoint in a compacted side topic.

Each checkpoint is one transaction under the run's `transactional.id`. Starting a producer ends any transaction of an
earlier one and fences it, so what the side topic then says stays true until this producer changes it.
"""

import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import repeat
from time import monotonic
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.rows import join_batches
from engine._arrow.types import is_text
from engine._errors import JobError, StateError
from engine._sinks.columns import storable_schema
from engine._sinks.failures import library, translating
from engine._sinks.json_rows import json_objects, json_type
from engine._sinks.slices import DIFF, is_last_of_its_key, slices
from engine._sources.kafka.description import REGISTRY, Kafka, without_secrets
from engine._spec.combinations import EMIT_COLUMNS
from engine._write.sink import BuiltInSink, CheckpointNumber, Layout

SIDE_SUFFIX = "-floodmark"
ANSWER_SECONDS = 10.0
"""A request that the brokers have not answered in this time is tried again, with a new producer."""
_STALL_FACTOR = 3
_SHORT_TIMEOUT_MS, _LONG_TIMEOUT_MS = 60_000, 900_000
"""The open transaction of a dead run holds up readers until it times out. The longer is the brokers' usual limit."""
_SLICE_BYTES = 1 << 20
_DEFAULTS = {
    "client.id": "floodmark",
    "partitioner": "murmur2_random",  # This puts a key in the partition in which Java's client puts it.
    "linger.ms": 10,
    "reconnect.backoff.max.ms": 2000,
}
_FIXED = {
    "enable.idempotence": True,
    "acks": "all",
    "delivery.report.only.error": True,
    # The sink bounds the queue itself, so that `produce` never fails for want of room.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
}
_READING = {
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "allow.auto.create.topics": False,
    "fetch.wait.max.ms": 50,
}
_LASTING = {
    *("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE", "INVALID_RECORD", "INVALID_MSG", "INVALID_TRANSACTION_TIMEOUT"),
    *("TOPIC_AUTHORIZATION_FAILED", "CLUSTER_AUTHORIZATION_FAILED", "TRANSACTIONAL_ID_AUTHORIZATION_FAILED"),
    *("POLICY_VIOLATION", "INVALID_REPLICATION_FACTOR", "INVALID_CONFIG", "TOPIC_EXCEPTION", "UNSUPPORTED_VERSION"),
    *("_AUTHENTICATION", "SASL_AUTHENTICATION_FAILED", "_INVALID_ARG", "_UNSUPPORTED_FEATURE"),
}


class KafkaTopic(BuiltInSink):
    """This sink sends each row to a Kafka topic as a JSON object. It needs the extra `kafka`.

    As text it is `kafka://HOST:PORT/TOPIC`. A checkpoint is one transaction, so **readers must set
    `isolation.level=read_committed`**, which is not the default of Java's client.

    - A window's message has a key such as `{"page":"/","window_start":"...","window_end":"..."}`. Other rows have none.
    - If results update, each firing is a message with the header `firing`, and a window that is withdrawn for good gets
      a tombstone.
    - The run records what it has delivered in the topic `TOPIC-floodmark`. If you make that yourself, make it
      compacted. The run needs the rights to write both topics, to read that one, and to use the transactional id
      `floodmark-RUN`.
    - A run that dies in a transaction holds up readers until it is started again, or for 60 s. If a checkpoint takes
      longer than that to send, the run tries again with 15 minutes. `transaction.timeout.ms` overrides both.
    - A message of over 1 MB stops the run. Raise `message.max.bytes` in `config` and `max.message.bytes` on the topic,
      and call again.

    Args:
        servers: One `host:port`, or a list of them.
        topic: The topic. One that is missing is made, and is compacted if the results update.
        config: librdkafka's settings, such as those of TLS and SASL. A `transactional.id` replaces the prefix
            `floodmark`.
    """

    upserts = True

    def __init__(self, servers: str | Iterable[str], topic: str, config: Mapping[str, Any] | None = None) -> None:
        self._kafka = Kafka(servers, topic, config=config)
        if len(topic + SIDE_SUFFIX) > 249:
            raise JobError(f"The name of a topic to write to has at most {249 - len(SIDE_SUFFIX)} characters.")
        self._topic, self._side, self._timeout_ms = topic, topic + SIDE_SUFFIX, _SHORT_TIMEOUT_MS
        self._producer: Any = None
        self._run, self._record, self._topic_id = "", dict[str, Any](), ""
        self._errors: deque[Any] = deque(maxlen=100)

    def __repr__(self) -> str:
        return f"KafkaTopic({self._kafka.servers!r}, {self._topic!r})"

    def open(self, layout: Layout) -> None:
        super().open(layout)
        library("confluent_kafka", "kafka")

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.purge(blocking=False)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        kafka = library("confluent_kafka", "kafka")

        def may_pass(error: BaseException) -> bool:
            return isinstance(error, kafka.KafkaException) and error.args[0].name() not in _LASTING

        with translating(self, may_pass, lambda text: without_secrets(text, self._kafka)):
            try:
                yield
            except BaseException as error:
                self.close()
                # A refused login or message shows only in a callback, and the call itself merely fails.
                lasting = next((each for each in self._errors if each.name() in _LASTING), None)
                self._errors.clear()
                if lasting is not None and isinstance(error, kafka.KafkaException | ConnectionError):
                    raise kafka.KafkaException(lasting) from None
                raise

    def _settings(self) -> dict[str, Any]:
        own = {key: each for key, each in self._kafka.config.items() if not key.startswith((REGISTRY, "basic.auth."))}
        silent = logging.Logger("librdkafka", logging.CRITICAL + 1)  # Its lines may quote secret settings.
        hooks = {"bootstrap.servers": self._kafka.servers, "error_cb": self._errors.append, "logger": silent}
        return _DEFAULTS | own | hooks

    def _connect(self, run: str) -> None:
        """Make the topics, fence any earlier producer of the run, and only then read the run's record."""
        if self._producer is not None and self._run == run:
            return
        self.close()
        self._topic_id, settings, errors = self._make_topics(), self._settings(), self._errors
        settings = {"transaction.timeout.ms": self._timeout_ms} | settings | _FIXED
        settings["transactional.id"] = f"{settings.get('transactional.id', 'floodmark')}-{run}"
        settings["on_delivery"] = lambda error, _: errors.append(error)
        producer = library("confluent_kafka", "kafka").Producer(settings)
        try:
            producer.init_transactions(ANSWER_SECONDS)
        finally:
            producer.poll(0)
        for topic in (self._topic, self._side):
            producer.list_topics(topic, ANSWER_SECONDS)  # Otherwise the first message waits a second for this.
        record = self._read_record(run.encode())
        self._record = record if record.get("topic") == self._topic_id else {}
        self._producer, self._run = producer, run

    def _make_topics(self) -> str:
        """Make any topic that is missing, and return the id that tells the data's topic from one made in its place."""
        kafka, admin = library("confluent_kafka", "kafka"), library("confluent_kafka.admin", "kafka")
        client = admin.AdminClient({key: each for key, each in self._settings().items() if key != "transactional.id"})
        try:
            cluster = client.list_topics(timeout=ANSWER_SECONDS)  # To ask for one topic might make it, uncompacted.
        finally:
            client.poll(0)
        if cluster.controller_id not in cluster.brokers:
            return ""  # Such brokers take no administrative requests, and make a topic when it is first used.
        compacted = {"cleanup.policy": "compact"}
        wanted = [
            admin.NewTopic(self._topic, -1, -1, config=compacted if self.layout.is_changelog else {}),
            admin.NewTopic(self._side, 1, -1, config=compacted | {"segment.bytes": str(4 << 20)}),
        ]
        if missing := [each for each in wanted if each.topic not in cluster.topics]:
            for answer in client.create_topics(missing, request_timeout=ANSWER_SECONDS).values():
                if (error := answer.exception()) is not None and error.args[0].name() != "TOPIC_ALREADY_EXISTS":
                    raise error
        deadline = monotonic() + ANSWER_SECONDS
        while True:  # A new topic takes a moment to reach every broker.
            names = kafka.TopicCollection([self._topic, self._side])
            answers = client.describe_topics(names, request_timeout=ANSWER_SECONDS)
            failure = next(filter(None, (answer.exception() for answer in answers.values())), None)
            if failure is None:
                return str(answers[self._topic].result().topic_id)
            if failure.args[0].name() != "UNKNOWN_TOPIC_OR_PART" or monotonic() > deadline:
                raise failure
            client.poll(0.05)

    def _read_record(self, key: bytes) -> dict[str, Any]:
        """Return the run's last committed record.

        A committed reader stops at another run's open transaction, and the record may lie beyond that. So a first pass
        finds the run's last message of any kind, and the second waits until it has got past that offset.
        """
        last = self._last_message(key, "read_uncommitted", 0)
        last = None if last is None else self._last_message(key, "read_committed", last.offset() + 1)
        return {} if last is None or not last.value() else dict(json.loads(last.value()))

    def _last_message(self, key: bytes, isolation: str, least_end: int) -> Any:
        kafka, last = library("confluent_kafka", "kafka"), None
        settings = {"group.id": "floodmark"} | self._settings() | _READING | {"isolation.level": isolation}
        settings.pop("transactional.id", None)
        with closing(kafka.Consumer(settings)) as consumer:
            consumer.list_topics(self._side, ANSWER_SECONDS)  # Otherwise the first fetch waits half a second for this.
            consumer.assign([kafka.TopicPartition(self._side, 0, kafka.OFFSET_BEGINNING)])
            while (message := consumer.poll(ANSWER_SECONDS)) is not None:
                if message.error() is None:
                    last = message if message.key() == key else last
                elif message.error().name() == "_PARTITION_EOF":
                    if message.offset() >= least_end:
                        return last
                elif message.error().name() != "GROUP_AUTHORIZATION_FAILED":  # The group is never joined.
                    raise kafka.KafkaException(message.error())
        raise ConnectionError(f"{self._side} does not answer, or another run has a transaction open on it")

    def check(self, rows: pa.Table) -> None:
        storable_schema(self, rows.schema, json_type)
        before, now = self._record.get("key", {}), self._key_forms(rows.schema)
        if changed := [name for name in now if before.get(name, now[name]) != now[name]]:
            raise JobError(
                f"The key {changed[0]!r} has widened from {before[changed[0]]} to {now[changed[0]]}, so later messages "
                f"of {self!r} would not replace the earlier ones. Start afresh, with its type in column_types."
            )

    def _key_forms(self, schema: pa.Schema) -> dict[str, str]:
        """Describe each column of the key as far as its type decides its JSON, if messages replace each other."""
        types = {name: schema.field(name).type for name in self.layout.key if self.layout.is_changelog}
        return {name: _form_of(type) for name, type in types.items() if not pa.types.is_null(type)}

    def committed(self, run: str) -> int | None:
        with self._translating():
            self._connect(run)
        return CheckpointNumber(self._record["checkpoint"], self._record["stamp"]) if self._record else None

    def publish(self, run: str, number: int, rows: pa.Table) -> None:
        number = CheckpointNumber.of(number)
        number.check_follows(self.committed(run))
        forms = self._record.get("key", {}) | self._key_forms(rows.schema)
        record = {"checkpoint": int(number), "stamp": number.stamp, "topic": self._topic_id, "key": forms}
        began, producer = monotonic(), self._producer
        try:
            with self._translating(), self._transaction():
                for part in slices(rows, _SLICE_BYTES, is_changelog=self.layout.is_changelog):
                    messages = self._messages(join_batches(part.to_batches()))
                    self._wait_for_queue(len(part))
                    deque(map(producer.produce, repeat(self._topic), *messages), 0)
                self._wait_for_queue(0)
                # This comes last, because an open transaction holds up every other run that reads the side topic.
                producer.produce(self._side, json.dumps(record), run, 0)
        except ConnectionError:
            self._note_duration(monotonic() - began)
            raise
        self._record = record

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        kafka, producer = library("confluent_kafka", "kafka"), self._producer
        producer.begin_transaction()
        try:
            yield
            producer.commit_transaction(_STALL_FACTOR * ANSWER_SECONDS)
        except BaseException:
            # An abort releases the readers at once. If it fails, the next producer or the timeout ends the transaction.
            with suppress(kafka.KafkaException):
                producer.abort_transaction(ANSWER_SECONDS / 5)
            raise

    def _note_duration(self, seconds: float) -> None:
        """Allow more time after a transaction that failed once it was older than its timeout."""
        given = self._kafka.config.get("transaction.timeout.ms")
        if seconds * 1000 < int(given or self._timeout_ms):
            return
        if given is not None or self._timeout_ms == _LONG_TIMEOUT_MS:
            raise StateError(
                f"One checkpoint's rows took {seconds:.0f} s to send to {self!r}, which is longer than a transaction "
                "may last. Raise transaction.timeout.ms in config, and the brokers' transaction.max.timeout.ms."
            )
        self._timeout_ms = _LONG_TIMEOUT_MS

    def _wait_for_queue(self, most: int) -> None:
        """Wait until at most so many messages are unacknowledged, for as long as their number keeps falling."""
        left, deadline = None, 0.0
        while (waiting := self._producer.flush(0.002 if left else 0)) > most:
            if waiting != left:
                left, deadline = waiting, monotonic() + _STALL_FACTOR * ANSWER_SECONDS
            elif monotonic() > deadline:
                raise ConnectionError("the brokers acknowledge no messages")

    def _messages(self, batch: pa.RecordBatch) -> list[Iterable[Any]]:
        """Return the arguments of `produce` after the topic, as columns: values, keys, and for a changelog headers."""
        layout, count = self.layout, len(batch)
        marks = EMIT_COLUMNS["changelog"] if layout.is_changelog else ()
        names = [name for name in batch.schema.names if name not in marks]
        values = json_objects(names, [batch[name] for name in names], count)
        if not layout.key:
            return [_as_bytes(values)]
        keys = json_objects(list(layout.key), [batch[name] for name in layout.key], count)
        if not layout.is_changelog:
            return [_as_bytes(values), _as_bytes(keys)]
        # A withdrawal is sent, as a tombstone, only if no later row replaces it.
        is_added = pc.greater(batch[DIFF], pa.scalar(0))
        is_sent = pc.or_(is_added, pa.array(is_last_of_its_key([keys])))
        columns = [_as_bytes(each.filter(is_sent)) for each in (pc.if_else(is_added, values, None), keys)]
        if "_firing" not in batch.schema.names:
            return columns
        firings = _as_bytes(batch["_firing"].filter(is_sent))
        headers = {firing: [("firing", firing)] for firing in set(firings)}
        return [*columns, repeat(-1), repeat(None), repeat(None), repeat(0), map(headers.get, firings)]


def _as_bytes(texts: Any) -> Any:
    return texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False)


def _form_of(type: Any) -> str:
    if pa.types.is_timestamp(type):
        return f"times in {type.tz or 'no zone'}"
    if pa.types.is_integer(type) or pa.types.is_decimal(type):
        return f"numbers with {getattr(type, 'scale', 0)} decimals"
    return "text" if is_text(type) else str(type).removeprefix("large_")
