"""Jobs on a real broker: their speed beside other consumers, their delay, and their memory. It needs Java and Maven.

Bytewax and Quix Streams pin other versions of the client, so they need an environment of their own, whose Python
PEERS_PYTHON names. `make bench-kafka` makes one. The topics have a twentieth of `--rows`, and half for the memory.
"""

import json
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from google.protobuf.message_factory import GetMessageClass

from benchmarks import scores
from engine._sources.kafka.formats import protobuf
from engine._sources.kafka.formats.registry import Registered
from tests.brokers import START, Topic
from tests.kafka_broker.cluster import running_cluster, wait_for
from tests.registries import avro, record, running_registry

ROOT, PARTITIONS, CAMPAIGNS = Path(__file__).parents[1], 64, 128
PROTO = 'syntax = "proto3"; message Click { int64 ts = 1; string campaign = 2; double amount = 3; string page = 4; }'


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


def encoders(registry):
    """Return a function for each format, which encodes a time and the other fields. The latter are encoded once."""
    rest = record(campaign="string", amount="double", page="string")
    in_avro = registry.add(record(ts="long", campaign="string", amount="double", page="string"))
    in_protobuf = registry.add(PROTO, kind="PROTOBUF") + b"\0"
    click = GetMessageClass(protobuf.parse(Registered("protobuf", PROTO, {})).message_types_by_name["Click"])
    return {
        "json": (lambda ts: b'{"ts": %d, ' % ts, lambda fields: json.dumps(fields)[1:].encode()),
        "avro": (lambda ts: in_avro + avro("long", ts), lambda fields: avro(rest, fields)),
        "protobuf": (
            lambda ts: in_protobuf + click(ts=ts).SerializeToString(),
            lambda fields: click(**fields).SerializeToString(),
        ),
    }


def fill(topic, count, encode_time, encode_rest):
    """Send clicks of 100 bytes in JSON, ten for each millisecond, and return the sum of their amounts."""
    rng = np.random.default_rng(0)
    campaigns, amounts = rng.integers(0, CAMPAIGNS, 50_000).tolist(), rng.integers(0, 50_000, 50_000) / 100
    names = [f"campaign-{each:03}" for each in campaigns]
    rests = [
        encode_rest({"campaign": name, "amount": amount, "page": f"/items/{number:014}"})
        for number, (name, amount) in enumerate(zip(names, amounts.tolist(), strict=True))
    ]
    times, picks = [encode_time(START + millis) for millis in range(count // 10 + 1)], rng.integers(0, 50_000, count)
    topic.send(
        (campaigns[pick] % PARTITIONS, number // 10, times[number // 10] + rests[pick], names[pick])
        for number, pick in enumerate(picks.tolist())
    )
    return amounts[picks].sum()


def test_messages_a_second(cluster, request, tmp_path):
    count, rates = request.config.getoption("--rows") // 20, {}

    def race(name, label, topic, messages, expected, *more, python=sys.executable):
        command = [
            python,
            ROOT / "benchmarks/kafka_contenders.py",
            name,
            topic.servers,
            topic.name,
            str(messages),
            *more,
        ]
        printed = subprocess.check_output(command, cwd=tmp_path, timeout=300).split()[-3:]
        total, seconds, cpu_seconds = map(float, printed)
        assert expected is None or math.isclose(total, expected)
        rates[label] = messages / seconds, messages / cpu_seconds

    with running_registry() as registry:
        formats = encoders(registry)
        for format, functions in formats.items():
            with closing(Topic(PARTITIONS, broker=cluster)) as topic:
                total = fill(topic, count, *functions)
                race("Floodmark", format, topic, count, total, format, registry.config["schema.registry.url"])
                if format == "json":
                    race("Consuming alone", "Consuming alone", topic, count, None)
    if python := os.environ.get("PEERS_PYTHON"):
        with closing(Topic(PARTITIONS, broker=cluster)) as topic:
            total = fill(topic, count // 5, *formats["json"])
            for peer in ("Bytewax", "Quix Streams"):
                race(peer, peer, topic, count // 5, total, python=Path(python).absolute())
    for label, (rate, rate_by_cpu) in rates.items():
        ratios = {"json_ratio": rates["json"][0] / rate, "json_ratio_by_cpu": rates["json"][1] / rate_by_cpu}
        scores.record("kafka", contender=label, thousands=rate / 1000, cpu_ns=1e9 / rate_by_cpu, **ratios)


@contextmanager
def following(topic, folder, window):
    """Run the command on a topic. Yield its process, and a list that gains the time and the facts of each commit."""
    job = ["--time", "_timestamp", "--key", "campaign", "--window", window, "--watermark", "monotonic()"]
    options = ["--follow", "--out", folder / "out", "--checkpoint", folder / "saved", "--log-format", "json"]
    command, commits = [sys.executable, "-m", "engine", "run", topic.url, *job, *options], []

    def note_commits():
        for facts in map(json.loads, process.stderr):
            if facts["event"] == "checkpoint":
                commits.append((time.monotonic(), facts))

    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as process:
        (reader := threading.Thread(target=note_commits)).start()
        try:
            yield process, commits
        finally:
            process.kill()
            reader.join()


def wait_for_results(commits, count):
    wait_for(lambda: commits and commits[-1][1]["emitted"] >= count, "the results are published", 300)


def test_the_delay_from_a_closing_message_to_its_result(cluster, request, tmp_path):
    """Fifty windows close each second, with so many results that the file of output fills up and another begins."""
    count, keys, sent_at = int(100 * request.config.getoption("--seconds")), 200, []
    with closing(Topic(1, broker=cluster)) as topic, following(topic, tmp_path, "tumbling(1s)") as (_, commits):
        producer = topic.producer({"linger.ms": 1})
        for second in range(count + 2):
            sent_at.append(time.monotonic())
            topic.send(((0, second * 1000, b'{"campaign": "c%d"}' % key) for key in range(keys)), producer)
            if second == 1:
                wait_for_results(commits, keys)
            time.sleep(max(sent_at[-1] + 0.02 - time.monotonic(), 0))
        wait_for_results(commits, (count + 1) * keys)
    times, emitted = np.array([(at, facts["emitted"]) for at, facts in commits]).T
    delays = 1000 * (times[np.searchsorted(emitted, keys * np.arange(2, count + 2))] - sent_at[2:])
    assert pq.read_table(tmp_path / "out/windows")["count"].to_pylist() == [1] * (count + 1) * keys
    milliseconds = dict(zip(("p50_ms", "p99_ms", "most_ms"), np.percentile(delays, [50, 99, 100]), strict=True))
    scores.record("kafka_delay", **milliseconds, commits=len(commits), files=len(os.listdir(tmp_path / "out/windows")))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_followed_topics_memory(cluster, request, tmp_path):
    """The messages come in ten bursts, each of which closes ten windows of each campaign."""
    burst = request.config.getoption("--rows") // 20
    values = [json.dumps({"campaign": f"campaign-{each:03}", "page": "x" * 60}).encode() for each in range(CAMPAIGNS)]
    with closing(Topic(8, broker=cluster)) as topic, following(topic, tmp_path, "tumbling(1s)") as (process, commits):
        producer = topic.producer({"compression.type": "lz4", "linger.ms": 50})
        for number in range(10):
            for row in range(number * burst, (number + 1) * burst):
                at = START + row * 10_000 // burst
                producer.produce(topic.name, values[row % CAMPAIGNS], partition=row % 8, timestamp=at)
            assert producer.flush(90) == 0
            wait_for_results(commits, (10 * number + 9) * CAMPAIGNS)
            if number in (0, 9):
                status = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
                now, peak = (int(status[name].split()[0]) / 1000 for name in ("VmRSS", "VmHWM"))
                scores.record("kafka_memory", messages=(number + 1) * burst, MB=now, peak_MB=peak)
    assert pq.read_table(tmp_path / "out/windows")["count"].to_numpy().sum() == burst * 99 // 10
