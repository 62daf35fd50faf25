"""What only a real broker can show: transactions, compaction, retention, new partitions, restarts and slow links."""

import itertools
import time
import warnings
from contextlib import closing

import pyarrow.parquet as pq
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from engine import FloodmarkWarning, InputError, Job, Kafka
from engine._run.progress import observing
from engine._sources.kafka import batching, inspecting, reading, watching
from engine._sources.kafka.spans import span_of
from engine._write import checkpoints
from tests.brokers import Topic, events, until
from tests.kafka_broker.cluster import wait_for
from tests.kafka_broker.relay import slow_link
from tests.stored.topics import at, interrupt_after

JOB = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()")


@pytest.fixture
def topic(real_topic):
    return real_topic


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(watching, "CHECK_SECONDS", 0.2)
    monkeypatch.setattr(watching, "BRIEF_DOUBT_SECONDS", 0)


def configure(topic, settings):
    entries = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in settings.items()]
    resource = ConfigResource("topic", topic.name, incremental_configs=entries)
    topic.broker.admin.incremental_alter_configs([resource])[resource].result()


def wait_for_markers(topic, ends):
    """A transaction's markers are written a little after its producer has been answered."""
    wait_for(lambda: topic.broker.end_offsets(topic.name).items() >= ends.items(), "the markers are written")


def test_only_committed_messages_are_read_and_an_end_in_time_loses_none(topic):
    producer = topic.transactional_producer()
    for number in range(6):
        topic.send_in_transaction(producer, events(0, *range(10 * number, 10 * number + 10)), commits=number != 2)
    wait_for_markers(topic, {0: 66})
    spans = [{}, {"end": "2024-01-01"}, {"start": at(15), "end": at(45)}]
    assert [JOB.run(topic.source(**each)).stats.rows for each in spans] == [50, 50, 20]


def test_an_open_transaction_shows_as_lag_and_is_warned_of(topic, folders, quick_checks, monkeypatch):
    monkeypatch.setattr(reading, "REMINDER_SECONDS", 0.5)
    topic.send(events(0, 1))
    (producer := topic.transactional_producer()).begin_transaction()
    topic.send(events(0, 2), producer)
    topic.send(events(0, *[3] * 100))
    assert JOB.write(topic.source(), **folders, finish=False).rows == 1
    with pytest.warns(FloodmarkWarning, match="open transaction at offset 1 of partition 0 .* 101 offsets"):
        JOB.write(topic.source(), **folders, finish=False)
    lags = []
    with (
        closing(JOB.replay(topic.source(end=None))) as results,
        observing(lambda now: lags.append(now.lag)),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        until(results, lambda _: any("open transaction" in str(each.message) for each in caught))
        assert lags[-1] == {0: 101, 1: 0, 2: 0}
        producer.commit_transaction(30)
        until(results, lambda each: each.stats.rows == 102 and lags[-1][0] == 0)


@pytest.mark.parametrize("one_is_always_open", [False, True])
def test_a_trickle_of_transactions_lets_a_quiet_partition_go_idle(topic, one_is_always_open):
    """Only waiting moves the clock here. The broker has data for every fetch, so the consumer reports no end."""
    job, sent = JOB.replace(arrival="seen", idle_after="1s"), 0
    producers = [topic.transactional_producer() for _ in range(2)]
    topic.send(events(1, 0, seen=0))
    producers[0].begin_transaction()

    def send_one():
        nonlocal sent
        older, newer = producers[sent % 2], producers[(sent := sent + 1) % 2]
        newer.begin_transaction()
        topic.send(events(0, sent, seen=0), newer if one_is_always_open else older)
        older.commit_transaction(30)

    with closing(job.replay(topic.source(end=None, config={"fetch.wait.max.ms": 20_000}))) as results:
        until(results, lambda each: send_one() or each.stats.emitted)


def test_markers_that_retention_has_removed_are_not_missed(topic, folders, monkeypatch):
    monkeypatch.setattr(checkpoints, "_ROWS_SECONDS", 0)
    producer, has_aborted = topic.transactional_producer(), []
    topic.send_in_transaction(producer, events(1, 1))

    def abort_some_and_crash(progress):
        saved = folders["checkpoint"] / "checkpoint.json"
        if '"offset": 2,' in saved.read_text() and not has_aborted:
            has_aborted.append(topic.send_in_transaction(producer, events(1, 2, 3), commits=False))
        if '"offset": 5,' in saved.read_text() or time.monotonic() > deadline:
            raise KeyboardInterrupt

    deadline = time.monotonic() + 30
    with pytest.raises(KeyboardInterrupt), observing(abort_some_and_crash):
        JOB.write(topic.source(end=None), **folders)
    topic.broker.delete_records(topic.name, 1, 5)
    topic.send(events(1, 4))
    assert JOB.write(topic.source(), **folders).rows == 2


def test_unread_offsets_that_retention_has_removed_are_an_error(topic, folders):
    topic.send(events(0, 1, 2))
    JOB.write(topic.source(), **folders, finish=False)
    topic.send(events(0, 3, 4, 5))
    configure(topic, {"retention.ms": "1"})
    wait_for(lambda: span_of(topic.source()).starts[0].offset == 5, "retention has run")
    with pytest.raises(InputError, match=r"offsets 2 to 4 of partition 0 .* removed before they were read"):
        JOB.write(topic.source(), **folders)


@pytest.mark.parametrize("options", [{}, {"watermark": "hindsight()"}, {"arrival": "ts", "order": "arrival"}], ids=str)
def test_compaction_between_a_crash_and_the_retry_skips_nothing(topic, folders, options, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_MESSAGES", 10)
    job = JOB.replace(**options)
    topic.send((0, second * 1000, {"ts": second}, "same" if second < 20 else str(second)) for second in range(100))
    with pytest.raises(KeyboardInterrupt), interrupt_after(50):
        job.write(topic.source(), **folders, checkpoint_every=10)
    configure(topic, {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0", "segment.ms": "1000"})
    later = itertools.count(200, 100)

    def is_compacted():
        """The cleaner leaves the newest segment alone, and a much later message begins a new one."""
        topic.send([(0, next(later) * 1000, {"ts": 200}, "later")])
        return JOB.run(topic.source(end={0: 100})).stats.rows == 81

    wait_for(is_compacted, "the topic is compacted", 30)
    if "order" in options:
        with pytest.raises(InputError, match="compacted to 81"):
            job.write(topic.source(), **folders)
    else:
        job.write(topic.source(), **folders)
        assert pq.read_table(folders["out"] / "windows")["count"].to_pylist() == [1] * 100


def test_partitions_that_are_added(topic, folders, quick_checks):
    topic.send(events(0, 1) + events(1, 1) + events(2, 1))
    JOB.write(topic.source(), **folders, finish=False)
    with closing(JOB.replay(topic.source(end=None))) as results:
        until(results, lambda each: each.stats.rows == 3)
        topic.broker.add_partitions(topic.name, 4)
        topic.reconnect()
        topic.send(events(3, 2))
        until(results, lambda each: each.stats.rows == 4)
        topic.send(events(0, 30) + events(1, 30) + events(2, 30))
        stats = until(results, lambda each: each.stats.rows == 7).stats
    assert (stats.late, stats.emitted, stats.held_by) == (0, 1, 3)
    assert JOB.write(topic.source(), **folders).rows == 7


def test_a_topic_that_is_made_again_with_the_same_messages(topic, folders, quick_checks):
    topic.send(events(0, 1, 2))
    JOB.write(topic.source(), **folders, finish=False)
    with closing(JOB.replay(topic.source(end=None))) as results:
        until(results, lambda each: each.stats.rows == 2)
        topic.make_again()
        topic.send(events(0, 1, 2, 3))
        with pytest.raises(InputError, match="deleted and made again"):
            until(results, lambda _: False)
    with pytest.raises(InputError, match="deleted and made again"):
        JOB.write(topic.source(), **folders)


def test_a_backlog_is_read_once_over_a_slow_link(own_broker, quick_checks, monkeypatch):
    """One round of fetches takes longer than the brokers have to answer a question."""
    with closing(Topic(12, broker=own_broker)) as topic, slow_link(own_broker, 4e6) as link:
        topic.send((number % 12, 0, {"ts": 1, "padding": "x" * 10_000}) for number in range(1200))
        monkeypatch.setattr(inspecting, "PATIENCE", 2)
        assert JOB.run(Kafka(link.servers, topic.name)).stats.rows == 1200
        assert 12e6 < link.sent < 15e6


def test_a_damaged_batch_is_an_error(own_broker):
    with closing(Topic(1, broker=own_broker)) as topic:
        topic.send(events(0, 1, note="intact"))
        (path,) = own_broker.folder.glob(f"data-0/{topic.name}-0/*.log")
        with path.open("r+b") as file:
            file.seek(file.read().index(b"intact"))
            file.write(b"broken")
        with pytest.raises(InputError, match=r"cannot be read: .*CRC"):
            JOB.run(topic.source())


@pytest.mark.filterwarnings("ignore:The brokers")
def test_a_broker_that_restarts_is_waited_for_and_does_not_move_the_clock(own_broker):
    with closing(Topic(1, broker=own_broker)) as topic:
        topic.send(events(0, 1, seen=0))
        with closing(JOB.replace(arrival="seen").replay(topic.source(end=None))) as results:
            until(results, lambda each: each.stats.rows)
            own_broker.stop(kill=True)
            try:
                clocks = [next(results).stats.clock for _ in range(25)]
            finally:
                own_broker.start()
            assert len(set(clocks[5:])) == 1
            topic.send(events(0, 2, seen=0))
            stats = until(results, lambda each: each.stats.emitted and each.stats.clock > clocks[-1]).stats
        assert stats.rows == 2
