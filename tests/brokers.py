"""A topic on loopback, in librdkafka's mock cluster or on a real broker."""

import ctypes
import json
import time
import uuid
from pathlib import Path

import confluent_kafka

from engine import Kafka

START = 1_700_000_000_000


class _Mock:
    def __init__(self):
        package = Path(confluent_kafka.__file__).parent
        (path,) = [*package.parent.glob("confluent_kafka.libs/librdkafka*"), *package.glob(".dylibs/librdkafka*")]
        self._library = ctypes.CDLL(str(path))
        settings = self._make("conf_new")
        self._library.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
        self._owner = self._make("new", 0, settings, None, 0)
        self._cluster = self._make("mock_cluster_new", self._owner, 1)
        self.servers = ctypes.string_at(self._make("mock_cluster_bootstraps", self._cluster)).decode()

    def _make(self, name, *arguments):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def call(self, name, *arguments):
        assert getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments) == 0

    def close(self):
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._owner)


class Topic:
    def __init__(self, partitions=3, name=None, broker=None, **options):
        """`broker` is a `tests.kafka_broker.cluster.Brokers`, to whose `create_topic` the options go."""
        self.broker, self.mock = broker, None if broker else _Mock()
        self.servers, self.name = (broker or self.mock).servers, name or f"floodmark-{uuid.uuid4().hex[:12]}"
        self.url, self._partitions, self._options = f"kafka://{self.servers}/{self.name}", partitions, options
        self._create()

    def _create(self):
        if self.broker:
            self.broker.create_topic(self.name, self._partitions, **self._options)
        else:
            self.mock.call("topic_create", self.name.encode(), self._partitions, 1)
        self.reconnect()

    def reconnect(self):
        """Send with a new producer, which knows of all the topic's partitions."""
        self._producer = self.producer({"linger.ms": 2000})  # The mock is slow with many batches.

    def producer(self, settings):
        own = {"bootstrap.servers": self.servers, "log_level": 0, "queue.buffering.max.messages": 0}
        return confluent_kafka.Producer(own | {"reconnect.backoff.max.ms": 200} | settings)

    def transactional_producer(self):
        producer = self.producer({"transactional.id": uuid.uuid4().hex, "retry.backoff.ms": 10})
        producer.init_transactions(90)
        return producer

    def delete(self):
        if self.broker:
            self.broker.delete_topic(self.name)
        else:
            self.mock.call("topic_delete", self.name.encode())

    def make_again(self):
        self.delete()
        self._create()

    def send(self, messages, producer=None):
        """Each is its partition, its timestamp in milliseconds from START, its value, and perhaps a key and headers."""
        producer = self._producer if producer is None else producer
        for partition, millis, value, *more in messages:
            text = json.dumps(value) if isinstance(value, dict) else value
            named = dict(zip(("key", "headers"), more, strict=False))
            producer.produce(self.name, text, partition=partition, timestamp=START + millis, **named)
        assert producer.flush(90) == 0

    def send_in_transaction(self, producer, messages, *, commits=True):
        producer.begin_transaction()
        self.send(messages, producer)
        (producer.commit_transaction if commits else producer.abort_transaction)(90)

    def source(self, **options):
        return Kafka(self.servers, self.name, **options)

    def close(self):
        self._producer = None
        self.delete() if self.broker else self.mock.close()


def events(partition, *seconds, **fields):
    return [(partition, int(at * 1000), {"ts": at, **fields}) for at in seconds]


def until(results, condition, seconds=30):
    """Return the first result of a followed log that meets the condition."""
    deadline = time.monotonic() + seconds
    for each in results:
        if condition(each):
            return each
        assert time.monotonic() < deadline, "No result has met the condition."
