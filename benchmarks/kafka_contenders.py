"""Counts and sums a topic: `python kafka_contenders.py CONTENDER SERVERS TOPIC MESSAGES [FORMAT REGISTRY]`.

It prints the sum of all amounts, the seconds that passed, and the seconds of CPU. Floodmark and the bare consumer are
timed over whole runs, and get their best of three. The two stream engines are timed from their first message to their
last, so starting and joining a group cost them nothing.
"""

import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta

CONTENDER, SERVERS, TOPIC, MESSAGES = *sys.argv[1:4], int(sys.argv[4])
SETTINGS = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
taken, total, began = 0, 0.0, None


def clocks():
    return time.perf_counter(), time.process_time()


def since(start):
    return [now - then for now, then in zip(clocks(), start, strict=True)]


def best_of_three(run):
    times = []
    for _ in range(3):
        start = clocks()
        answer = run()
        times.append(since(start))
    print(answer, *map(min, zip(*times, strict=True)))


def floodmark():
    from engine import Job, Kafka

    sums = {"n": "count()", "total": "sum(amount)"}
    job = Job(
        time="ts", time_unit="ms", key="campaign", window="tumbling(10s)", watermark="bounded(5s)", aggregates=sums
    )
    config = {} if sys.argv[5] == "json" else {"schema.registry.url": sys.argv[6]}

    def run():
        windows = job.run(Kafka(SERVERS, TOPIC, sys.argv[5], config=config), threads=1).windows
        assert windows["n"].to_numpy().sum() == MESSAGES
        return windows["total"].to_numpy().sum()

    best_of_three(run)


def consuming():
    """Take the messages from the client and drop them, without a look at any."""
    from confluent_kafka import Consumer, TopicPartition

    def run():
        consumer, count = Consumer({"bootstrap.servers": SERVERS, "group.id": "alone", **SETTINGS}), 0
        partitions = consumer.list_topics(TOPIC).topics[TOPIC].partitions
        consumer.assign([TopicPartition(TOPIC, number, 0) for number in partitions])
        while count < MESSAGES:
            count += len(consumer.consume(min(600, MESSAGES - count), 0.1))
        consumer.close()
        return "nan"

    best_of_three(run)


def add(totals, event):
    global taken, total, began
    taken, total, began = taken + 1, total + event["amount"], began or clocks()
    if taken == MESSAGES:
        print(total, *since(began), flush=True)
        os._exit(0)
    return [totals[0] + 1, totals[1] + event["amount"]]


def bytewax():
    from bytewax import operators, testing
    from bytewax.connectors.kafka import KafkaSource
    from bytewax.dataflow import Dataflow
    from bytewax.operators import windowing

    flow = Dataflow("topic")
    messages = operators.input("in", flow, KafkaSource([SERVERS], [TOPIC], add_config=SETTINGS))
    events = operators.map("parse", messages, lambda message: json.loads(message.value))
    # It has no watermark for each partition, so any shorter wait would drop rows.
    clock = windowing.EventClock(lambda event: EPOCH + timedelta(milliseconds=event["ts"]), timedelta(hours=1))
    keyed = operators.key_on("key", events, lambda event: event["campaign"])
    windower = windowing.TumblingWindower(timedelta(seconds=10), EPOCH)
    windowed = windowing.fold_window("fold", keyed, clock, windower, lambda: [0, 0.0], add, max, ordered=False)
    operators.output("out", windowed.down, testing.TestingSink([]))
    testing.run_main(flow)


def quix():
    from quixstreams import Application

    app = Application(
        SERVERS,
        consumer_group=str(os.getpid()),
        auto_offset_reset="earliest",
        consumer_extra_config=SETTINGS,
        use_changelog_topics=False,
        auto_create_topics=False,
        loglevel="ERROR",
    )
    events = app.dataframe(app.topic(TOPIC, timestamp_extractor=lambda event, *_: event["ts"]))
    events.tumbling_window(10_000, 5000).reduce(add, lambda event: add([0, 0.0], event)).final()
    app.run()


{"Floodmark": floodmark, "Consuming alone": consuming, "Bytewax": bytewax, "Quix Streams": quix}[CONTENDER]()
