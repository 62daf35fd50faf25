"""A job on a topic of 100-byte JSON messages, beside consuming and parsing alone, and two Python stream engines.

Those two pin other versions of the client, so they need an environment of their own:

    python -m venv peers && peers/bin/pip install bytewax quixstreams
    PEERS_PYTHON=peers/bin/python pytest benchmarks/test_kafka.py

The mock broker lives in this process. Each contender has a process of its own, held to one core.
"""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from benchmarks import scores
from tests.brokers import START, Topic

PARTITIONS, MESSAGES, PEER_MESSAGES, ROUNDS = 64, 2_000_000, 200_000, 3
FRAME = """
import sys, time
servers, topic, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
{}
def seconds():
    began = time.perf_counter()
    assert run() == count
    return time.perf_counter() - began
print(min(seconds() for _ in range({})))
"""
PROGRAMS = {
    "Floodmark": """
from engine import Job, Kafka
job = Job(time="ts", time_unit="ms", key="campaign", window="tumbling(10s)", watermark="bounded(5s)",
          aggregates={"n": "count()", "total": "sum(amount)"})
run = lambda: sum(job.run(Kafka(servers, topic), threads=1).windows["n"].to_pylist())
""",
    "Consuming and parsing": f"""
from confluent_kafka import Consumer, Message, TopicPartition
import pyarrow as pa, pyarrow.json
def run():
    consumer = Consumer({{"bootstrap.servers": servers, "group.id": "alone", "fetch.queue.backoff.ms": 10}})
    consumer.assign([TopicPartition(topic, number, 0) for number in range({PARTITIONS})])
    rows = 0
    while rows < count:
        if messages := consumer.consume(min(8192, count - rows), 0.1):
            [list(map(field, messages)) for field in (Message.partition, Message.offset, Message.timestamp)]
            text = pa.BufferReader(b"\\n".join(map(Message.value, messages)))
            rows += len(pyarrow.json.read_json(text, pyarrow.json.ReadOptions(use_threads=False)))
    consumer.close()
    return rows
""",
}


def message(number, campaign, cents):
    name, millis = f"campaign-{campaign:03}", number // 10
    text = f'{{"ts": {START + millis}, "campaign": "{name}", "amount": {cents / 100:.2f}, "page": "/items/{number}'
    return campaign % PARTITIONS, millis, text.ljust(98, "x") + '"}', name


@pytest.mark.skipif(sys.platform != "linux", reason="taskset holds a process to one core")
def test_messages_a_second(tmp_path):
    def seconds(*command):
        return float(subprocess.check_output(["taskset", "-c", "0", *command], cwd=tmp_path, timeout=90).split()[-1])

    rng = np.random.default_rng(0)
    with closing(Topic(PARTITIONS)) as topic:
        topic.send(map(message, range(MESSAGES), *(rng.integers(0, most, MESSAGES).tolist() for most in (128, 50_000))))
        where = topic.servers, topic.name
        rates = {
            name: MESSAGES / seconds(sys.executable, "-c", FRAME.format(program, ROUNDS), *where, str(MESSAGES))
            for name, program in PROGRAMS.items()
        }
        for peer in ("Bytewax", "Quix Streams") if (python := os.environ.get("PEERS_PYTHON")) else ():
            script = Path(__file__).with_name("kafka_peers.py")
            rates[peer] = PEER_MESSAGES / seconds(Path(python).absolute(), script, peer, *where, str(PEER_MESSAGES))
    for name, rate in rates.items():
        scores.record("kafka", contender=name, thousands=rate / 1000, ratio=rates["Floodmark"] / rate)
