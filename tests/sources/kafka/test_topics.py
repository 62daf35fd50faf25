"""Topics that have an end."""

import json
import random
import re
import warnings
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine import FloodmarkWarning, InputError, Job, JobError, Join, Kafka, Side, doctor, tune
from engine._cli import app
from engine._lab.prometheus import serving
from engine._plan.needs import needs_of
from engine._run.progress import observing
from engine._sources.contract import Needs
from engine._sources.kafka import batching, fetching, inspecting, reading, source, watching
from engine._sources.opening import open_source
from tests.brokers import START, events

TIME = {"time": "ts", "time_unit": "s"}
JOB = Job(**TIME, window="tumbling(10s)", watermark="monotonic()")
FLAGS = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(10s)", "--watermark", "monotonic()"]


def rows_of(kafka):
    opened = open_source(kafka, Needs((), everything=True))
    return [row for piece in opened.pieces() for chunk in piece.chunks() for row in chunk.batch.to_pylist()]


def counts(table):
    return table.sort_by("window_start")["count"].to_pylist()


def disordered(topic, count):
    """Gives the messages in the order in which the rule takes them."""
    rng, queues = random.Random(1), {0: [], 1: [], 2: []}
    for number in range(count):
        partition, at = rng.randrange(3), number // 20 + rng.choice([0, 0, 0, -12, 2]) + 20
        queues[partition].append((partition, at * 1000, {"ts": at, "n": number}))
    topic.send(message for queue in queues.values() for message in queue)
    ordered = []
    while heads := [(queue[0][1], partition) for partition, queue in queues.items() if queue]:
        ordered.append(queues[min(heads)[1]].pop(0))
    return ordered


def test_rows_come_in_one_order_whatever_is_fetched_first(topic, monkeypatch):
    expected = [value["n"] for _, _, value in disordered(topic, 3000)]
    assert [row["n"] for row in rows_of(topic.source())] == expected
    monkeypatch.setattr(reading, "QUEUED_BYTES", 30_000)
    monkeypatch.setattr(fetching, "_POLL_MESSAGES", 170)
    monkeypatch.setattr(batching, "BATCH_MESSAGES", 77)
    assert [row["n"] for row in rows_of(topic.source(config={"max.partition.fetch.bytes": 4096}))] == expected


def test_rows_say_where_they_came_from(topic):
    topic.send([(1, 5, '{\n "ts": 1\r\n}', b"k")])
    stamp = datetime.fromtimestamp((START + 5) / 1000, UTC)
    assert rows_of(topic.source()) == [{"ts": 1, "_partition": 1, "_offset": 0, "_timestamp": stamp, "_key": b"k"}]


def test_each_partition_has_a_watermark_until_its_end(topic):
    topic.send([*events(0, 1, 25, 50, 3), (1, 30_000, {"ts": 2})])
    result = JOB.run(topic.source())
    assert counts(result.windows) == [2, 1, 1]
    assert result.late.select(["ts", "_partition", "_offset"]).to_pylist() == [{"ts": 3, "_partition": 0, "_offset": 3}]
    assert JOB.replace(columns={"all": "0"}, partition="all").run(topic.source()).stats.late == 2


def test_each_message_is_one_row(topic):
    values = ['{"ts": 1}', None, "", '{"ts": 2} {"ts": 3}', b"\xff", "[1]", '{"ts": "soon"}', '{"ts": 4}']
    topic.send((0, 0, value) for value in values)
    result = JOB.replace(on_invalid="reject").run(topic.source())
    assert (result.stats.accepted, result.stats.filtered) == (2, 1)
    assert result.rejected["_offset"].to_pylist() == [2, 3, 4, 5, 6]
    with pytest.raises(InputError, match=r"at offset 2 of partition 0, .he message is not a whole JSON object"):
        JOB.run(topic.source())


def test_a_start_and_an_end(topic):
    topic.send(events(0, 1, 2, 3, 4) + events(1, 2, 5))

    def times(**bounds):
        return [row["ts"] for row in rows_of(topic.source(**bounds))]

    assert times(start={0: 2}, end={1: 1}) == [2, 3, 4]
    assert times(start=datetime.fromtimestamp(START / 1000 + 2, UTC), end="2023-11-14T22:13:24Z") == [2, 2, 3]
    assert JOB.run(topic.source(start="latest")).stats.rows == 0
    with pytest.raises(InputError, match="ends at offset 4"):
        times(end={0: 5})


def test_your_own_decoder(topic):
    topic.send([(0, 0, b"1"), (0, 0, b"one"), (0, 0, None), (0, 0, b"12")])
    kafka = topic.source(decode=lambda values: pa.table({"ts": values.cast(pa.string()).cast(pa.int64())}))
    result = JOB.replace(on_invalid="reject").run(kafka)
    assert (counts(result.windows), result.rejected["_offset"].to_pylist()) == ([1, 1], [1])
    with pytest.raises(JobError, match="one for each"):
        JOB.run(topic.source(decode=lambda values: pa.table({"ts": [1]})))


def test_tune_the_doctor_and_looking_ahead(topic):
    disordered(topic, 2000)
    late = JOB.run(topic.source()).stats.late
    assert late == doctor(JOB, topic.source()).stats.late > 0
    tuning = tune(JOB, topic.source(), ["monotonic()", "bounded(20s)"])
    assert tuning.table["late"].to_pylist()[:2] == [late, 0]
    assert JOB.replace(watermark="hindsight()").run(topic.source()).stats.late == 0
    assert JOB.replace(arrival="_offset", order="arrival").run(topic.source()).stats.rows == 2000


def test_a_join_of_a_topic_and_a_table(topic, tmp_path):
    topic.send(events(0, 1, 30, k=1) + events(1, 2, k=2))
    side = Side(**TIME, key="k", watermark="monotonic()")
    join, right = Join(side, side, "interval(0s, 5s)"), pa.table({"ts": [3, 4], "k": [1, 2]})
    assert sorted(join.run(topic.source(), right).joined["_partition"].to_pylist()) == [0, 1]
    assert join.write(topic.source(), right, tmp_path / "out", checkpoint=tmp_path / "saved").this_call.emitted == 2


@pytest.mark.parametrize("watermark", ["monotonic()", "hindsight()"])
def test_a_retry_keeps_its_end_and_writes_each_row_once(topic, tmp_path, watermark):
    disordered(topic, 1000)
    job, folders = JOB.replace(watermark=watermark), {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    expected = job.run(topic.source())
    for rows in (0, 330, 990):

        def crash(progress, rows=rows):
            if progress.stats.rows > rows:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), observing(crash):
            job.write(topic.source(), **folders, checkpoint_every=50)
        topic.send(events(0, 500))
    stats = job.write(topic.source(), **folders)
    assert stats.rows == stats.this_call.rows == 1000
    assert counts(pq.read_table(tmp_path / "out/windows")) == counts(expected.windows)
    assert pq.read_table(tmp_path / "out/late")["_offset"] == expected.late["_offset"]
    with pytest.warns(FloodmarkWarning, match="takes no new messages"):
        assert job.write(topic.source(), **folders).this_call.rows == 0


@pytest.fixture
def night(topic, tmp_path):
    return lambda finish=False: JOB.write(
        topic.source(), tmp_path / "out", checkpoint=tmp_path / "saved", finish=finish
    )


def test_increments(topic, night, tmp_path):
    assert night().rows == 0
    topic.send(events(0, 1, 12) + events(1, 15))
    assert (night().emitted, night().held_by, night().this_call.rows) == (0, 2, 0)
    topic.send(events(2, 2, 21))
    stats = night()
    assert (stats.rows, stats.this_call.rows, stats.emitted, stats.held_by) == (5, 2, 1, 0)
    night(finish=True)
    assert counts(pq.read_table(tmp_path / "out/windows")) == [2, 2, 1]


@pytest.mark.parametrize("messages", [1, 2, 5])
def test_a_topic_that_was_made_again(topic, night, messages, monkeypatch):
    monkeypatch.setattr(watching, "DOUBT_SECONDS", 0)
    monkeypatch.setattr(watching, "BRIEF_DOUBT_SECONDS", 0)
    topic.send(events(0, 1, 2))
    night()
    topic.make_again()
    topic.send(events(0, *range(10, 10 + messages)))
    with pytest.raises(InputError, match="deleted and made again"):
        night()


def test_a_missing_topic_or_column(topic, monkeypatch):
    monkeypatch.setattr(watching, "BRIEF_DOUBT_SECONDS", 0)
    topic.send(events(0, 1))
    with pytest.raises(InputError, match="'absent' does not exist"):
        JOB.run(Kafka(topic.servers, "absent"))
    with pytest.raises(InputError, match=r"no column 'tss'\. Did you mean 'ts'"):
        JOB.replace(time="tss").run(topic.source())


def test_no_secret_reaches_a_message_or_a_checkpoint(mock_topic, tmp_path, monkeypatch, capfd):
    topic = mock_topic
    topic.send(events(0, 1))
    (tmp_path / "client.properties").write_text("# TLS\n  ssl.key.password = hush=1\nsasl.password:hush=1\n")
    command = ["run", topic.url, *FLAGS, "--kafka-config", str(tmp_path / "client.properties")]
    said = [
        CliRunner().invoke(
            app, [*command, "--out", str(tmp_path / "out"), "--checkpoint", str(tmp_path / "out/_saved")]
        )
    ]
    assert said[0].exit_code == 0
    assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    topic.mock.call("broker_set_down", 1)
    monkeypatch.setattr(inspecting, "PATIENCE", 0.5)
    for text, cause in [
        ("sasl.password=hush", "No broker answers at 127.0.0.1"),
        ("hush", "a setting on each line"),
        ("[client]\nsecurity.protocol=ssl", "Line 1 is none"),
        ("sasl.password hush==", "No broker answers"),
        ("sasl.password=hush\nsecurity.protocol=hush", "settings for Kafka are wrong"),
    ]:
        (tmp_path / "client.properties").write_text(text)
        said.append(CliRunner().invoke(app, command))
        assert said[-1].exit_code == 2 and cause in said[-1].stderr
    shown = [*(each.output for each in said), *capfd.readouterr(), repr(topic.source(config={"sasl.password": "hush"}))]
    assert "hush" not in "".join(shown)


@pytest.mark.parametrize("end", ["now", None])
def test_a_broker_that_goes_away_is_waited_for(mock_topic, monkeypatch, end):
    topic = mock_topic
    topic.send(events(0, *range(30)))
    opened, messages = open_source(topic.source(end=end), needs_of(JOB)), []
    if end is not None:
        list(opened.pieces())  # The next reading has fetched nothing.

    def come_back(message, *_):
        messages.append(str(message))
        topic.mock.call("broker_set_up", 1)
        topic.send(events(0, 30))

    topic.mock.call("broker_set_down", 1)
    monkeypatch.setattr(inspecting, "PATIENCE", 0.5)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = come_back
        with closing(JOB.replay(opened)) as results:
            stats = next(each.stats for each in results if each.stats.emitted == 3)
    assert (stats.rows, stats.late) == (30 if end else 31, 0)
    assert "Trying again" in messages[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["kafka://localhost"], "kafka://HOST:PORT/TOPIC"),
        (["kafka://me:hush@localhost:1/t"], "go in config"),
        (["kafka://localhost:1/t", "--follow", "--end", "now"], "Remove one"),
        (["kafka://localhost:1/t", "--delimiter", ";"], "is for files"),
        (["kafka://localhost:1/t", "--start", "soon"], "'earliest' or 'latest'"),
        (["kafka://localhost:1/t", "--input-format", "avro"], "needs a schema registry"),
        (["kafka://localhost:1/t", "--follow", "--out", "out"], "Add checkpoint"),
        (["log.csv", "--start", "0=1"], "is for a topic"),
    ],
)
def test_flags_that_do_not_go_together(arguments, cause):
    result = CliRunner().invoke(app, ["run", *arguments, *FLAGS])
    assert result.exit_code == 2 and cause in result.stderr and "hush" not in result.stderr


@pytest.mark.parametrize("decode", [None, lambda values: [json.loads(each) for each in values.to_pylist()]])
def test_a_message_that_needs_a_wider_type_widens_json_and_is_otherwise_a_bad_row(topic, tmp_path, decode):
    job = JOB.replace(key="k", aggregates={"v": "sum(v)"}, on_invalid="reject")
    folders = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    topic.send(events(0, 1, k=1, v=None))
    job.write(topic.source(decode=decode), **folders, finish=False)
    topic.send(events(0, 2.5, k=1, v=1) + events(0, 3, k="x", v=1) + events(0, 4, k=1, v=1.5))
    job.write(topic.source(decode=decode), **folders)
    sums = {row["k"]: row["v"] for row in pq.read_table(tmp_path / "out/windows").to_pylist()}
    rejected = pq.read_table(tmp_path / "out/rejected")["_offset"].to_pylist()
    assert (sums, rejected) == (({"1": 2.5, "x": 1}, []) if decode is None else ({1: 1.5}, [1, 2]))


def test_the_lag_is_among_the_metrics(topic, monkeypatch):
    topic.send(events(0, *range(30)))
    monkeypatch.setattr(batching, "BATCH_MESSAGES", 5)
    monkeypatch.setattr(source, "SAMPLE_MESSAGES", 1)
    monkeypatch.setattr(fetching, "_POLL_MESSAGES", 10)
    with serving("127.0.0.1", 0) as port, closing(HTTPConnection("127.0.0.1", port)) as connection:
        lags = []
        for _ in JOB.replay(topic.source()):
            connection.request("GET", "/metrics")
            lags += re.findall(r'lag_messages\{partition="0".* (.*)', connection.getresponse().read().decode())
    assert lags[-1] == "0.0" and all(0 <= float(each) <= 25 for each in lags)
