"""A Kafka broker on loopback: librdkafka's mock cluster, or the one that FLOODMARK_KAFKA names as host:port."""

import ctypes
import json
import os
import uuid
from pathlib import Path

import confluent_kafka
import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from engine import Kafka

REAL = os.environ.get("FLOODMARK_KAFKA")
needs_the_mock = pytest.mark.skipif(bool(REAL), reason="it breaks the broker")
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
    def __init__(self, partitions=3, name=None):
        self.mock = None if REAL else _Mock()
        self.servers, self.name = REAL or self.mock.servers, name or f"floodmark-{uuid.uuid4().hex[:12]}"
        self.url, self._partitions = f"kafka://{self.servers}/{self.name}", partitions
        self._create()

    def _create(self):
        if REAL:
            admin = AdminClient({"bootstrap.servers": REAL})
            kept = NewTopic(self.name, self._partitions, config={"retention.ms": "-1"})
            admin.create_topics([kept])[self.name].result()
        else:
            self.mock.call("topic_create", self.name.encode(), self._partitions, 1)
        settings = {"bootstrap.servers": self.servers, "log_level": 0, "queue.buffering.max.messages": 0}
        self._producer = confluent_kafka.Producer(settings | {"linger.ms": 2000})  # The mock is slow with many batches.

    def make_again(self):
        self.mock.call("topic_delete", self.name.encode())
        self._create()

    def send(self, messages):
        """Each is its partition, its timestamp in milliseconds from START, its value, and perhaps its key."""
        for partition, millis, value, *key in messages:
            text = json.dumps(value) if isinstance(value, dict) else value
            self._producer.produce(self.name, text, *key, partition=partition, timestamp=START + millis)
        assert self._producer.flush(30) == 0

    def source(self, **options):
        return Kafka(self.servers, self.name, **options)

    def close(self):
        self._producer = None
        if REAL:
            admin = AdminClient({"bootstrap.servers": REAL})
            admin.delete_topics([self.name])[self.name].result()
        else:
            self.mock.close()


def events(partition, *seconds, **fields):
    return [(partition, int(at * 1000), {"ts": at, **fields}) for at in seconds]
