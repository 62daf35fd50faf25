"""Counts and sums a topic in Bytewax or Quix Streams: `python kafka_peers.py PEER SERVERS TOPIC MESSAGES`.

It prints the seconds from the first message to the last that it takes, so starting and joining a group are free.
"""

import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta

PEER, SERVERS, TOPIC, MESSAGES = *sys.argv[1:4], int(sys.argv[4])
SETTINGS = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
taken, began = 0, 0.0


def add(totals, event):
    global taken, began
    taken, began = taken + 1, began or time.perf_counter()
    if taken == MESSAGES:
        print(time.perf_counter() - began, flush=True)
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
    from quixstreams.models.topics import TopicAdmin, TopicConfig

    # The mock broker cannot describe a topic's settings.
    TopicAdmin.inspect_topics = lambda self, topic_names, timeout=None: {
        name: TopicConfig(
            len(self.list_topics(10)[name].partitions), 1, {"retention.ms": "-1", "retention.bytes": "-1"}
        )
        for name in topic_names
    }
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


{"Bytewax": bytewax, "Quix Streams": quix}[PEER]()
