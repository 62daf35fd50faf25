"""A Kafka partition falls silent, the watermark stalls, and `idle_after` frees it.

The broker is librdkafka's mock cluster, within this process. From the project's folder:

    pip install ".[kafka]"
    python examples/kafka_stall.py
"""

import json
import random
from contextlib import closing

from confluent_kafka import Producer

from engine import Job, Kafka, Stats

START, SECONDS, SILENT_FROM, PARTITIONS = 1_700_000_000_000, 60, 15, 4
JOB = Job(time="ts", time_unit="ms", window="tumbling(10s)", watermark="bounded(2s)")


def produce(producer: Producer) -> int:
    """A minute of clicks, each up to two seconds out of order. Gives their number."""
    rng, count = random.Random(0), 0
    for millis in range(0, SECONDS * 1000, 100):
        for partition in range(PARTITIONS):
            if partition != 2 or millis < SILENT_FROM * 1000:
                click = {"ts": START + max(millis - rng.randrange(2000), 0)}
                producer.produce("clicks", json.dumps(click), partition=partition, timestamp=START + millis)
                count += 1
    producer.flush()
    return count


def follow(job: Job, topic: Kafka, count: int) -> Stats:
    with closing(job.replay(topic)) as results:
        return next(result.stats for result in results if result.stats.rows == count)


def main() -> None:
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = producer.list_topics().brokers.values()
    count, topic = produce(producer), Kafka(f"{broker.host}:{broker.port}", "clicks", end=None)
    stats = follow(JOB, topic, count)
    print(f"After {count:,} clicks over {SECONDS} s, {stats.emitted} windows have fired.")
    print(f"The watermark is {stats.watermark_lag:.0f} s behind, held back by partition {stats.held_by}.")
    stats = follow(JOB.replace(idle_after="5s"), topic, count)
    print(f"With idle_after='5s', {stats.emitted} windows have, and it is {stats.watermark_lag:.0f} s behind.")


if __name__ == "__main__":
    main()
