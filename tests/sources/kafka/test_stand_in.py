"""What the mock cluster cannot do, against a consumer that behaves as librdkafka's documentation says."""

from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple

import confluent_kafka
import pytest
from confluent_kafka import KafkaError, TopicPartition

from engine import InputError, Job, Kafka
from engine._sources.kafka import client, reading
from engine._sources.kafka.selection import Selection

JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")


class Message(NamedTuple):
    number: int
    at: int
    seconds: int = 0
    code: int | None = None

    def partition(self):
        return self.number

    def offset(self):
        return self.at

    def timestamp(self):
        return confluent_kafka.TIMESTAMP_CREATE_TIME, self.seconds * 1000

    def value(self):
        return b'{"ts": %d}' % self.seconds

    def error(self):
        return None if self.code is None else KafkaError(self.code)


class Cluster:
    """A partition is a list of seconds. None is an offset with no message: a marker, or one aborted or compacted."""

    def __init__(self):
        self.partitions, self.lows, self.fetched, self.faults = {}, {}, 0, []

    def consumer(self, settings):
        assert settings["isolation.level"] == "read_committed"
        places, told = {}, {}

        def offset_for(number, millis):
            log = self.partitions[number]
            found = (at for at, seconds in enumerate(log) if seconds is not None and seconds * 1000 >= millis)
            return {-2: self.lows.get(number, 0), -1: len(log)}.get(millis, next(found, -1))

        def consume(most, timeout):
            """The first partition comes whole, before any other."""
            given, self.faults = self.faults, []
            for number in sorted(places):
                log = self.partitions[number]
                while places[number] < len(log) and len(given) < most:
                    given += (
                        [] if (seconds := log[places[number]]) is None else [Message(number, places[number], seconds)]
                    )
                    places[number] += 1
                if places[number] == len(log) != told.get(number):
                    told[number] = len(log)
                    given.append(Message(number, len(log), code=KafkaError._PARTITION_EOF))
            self.fetched += len(given)
            return given

        return SimpleNamespace(
            list_topics=lambda name, _: SimpleNamespace(
                cluster_id="stand-in", topics={name: SimpleNamespace(error=None, partitions=self.partitions)}
            ),
            offsets_for_times=lambda asked, _: [
                TopicPartition("t", each.partition, offset_for(each.partition, each.offset)) for each in asked
            ],
            incremental_assign=lambda given: places.update({each.partition: each.offset for each in given}),
            incremental_unassign=lambda given: [
                (places.pop(each.partition), told.pop(each.partition, 0)) for each in given
            ],
            get_watermark_offsets=lambda asked, cached: (0, len(self.partitions[asked.partition])),
            consume=consume,
            close=places.clear,
        )


@pytest.fixture
def cluster(monkeypatch):
    made = Cluster()
    monkeypatch.setattr(confluent_kafka, "Consumer", made.consumer)
    return made


def test_offsets_with_gaps(cluster, tmp_path):
    cluster.partitions = {0: [None, 1, None, None, 12, None], 1: [None, None], 2: [3]}
    folders = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved", "finish": False}
    assert JOB.run(Kafka("stand-in", "t", start="1970-01-01T00:00:02Z")).stats.rows == 2
    assert JOB.write(Kafka("stand-in", "t"), **folders).rows == 3
    cluster.partitions[0] += [25, None]
    cluster.partitions[3] = [4]
    cluster.lows = {0: 6, 1: 2}
    assert JOB.write(Kafka("stand-in", "t"), **folders).rows == 5


def test_a_new_partition_joins_a_followed_topic(cluster, monkeypatch):
    monkeypatch.setattr(reading, "CHECK_SECONDS", 0)
    cluster.partitions = {0: [1]}
    results = JOB.replay(Kafka("stand-in", "t", end=None))
    assert list(islice(results, 5))[-1].stats.rows == 1
    cluster.partitions |= {0: [1, 30], 1: [2]}
    stats = list(islice(results, 5))[-1].stats
    assert (stats.rows, stats.late, stats.emitted, stats.held_by) == (3, 0, 0, 1)


def test_a_partition_that_is_far_ahead_is_not_fetched(cluster, monkeypatch):
    monkeypatch.setattr(reading, "QUEUED_BYTES", 20_000)
    monkeypatch.setattr(client, "_POLL_MESSAGES", 100)
    cluster.partitions = {0: list(range(10_000, 20_000)), 1: list(range(10_000))}
    marks, given = dict.fromkeys(cluster.partitions, reading.Position(0)), 0
    for item in reading.TopicReader(Kafka("stand-in", "t"), marks, dict.fromkeys(marks, 10_000), Selection(), False):
        given += getattr(item, "num_rows", 0)
        assert cluster.fetched - given < 1000
    assert given == 20_000


def test_damage_that_the_consumer_would_skip_is_an_error(cluster):
    cluster.partitions, cluster.faults = {0: [1]}, [Message(0, 0, code=KafkaError._BAD_MSG)]
    with pytest.raises(InputError, match="cannot be read"):
        JOB.run(Kafka("stand-in", "t"))
