"""A following job is killed again and again, while brokers restart and a producer aborts some of its transactions."""

import multiprocessing
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka import KafkaException

from engine import InputError, Job, Kafka
from tests.brokers import Topic, until
from tests.kafka_broker.cluster import running_cluster, wait_for

JOB = Job(
    time="ts",
    time_unit="s",
    key="user",
    window="sliding(10s, 5s)",
    watermark="bounded(3s)",
    aggregates={"count": "count()", "total": "sum(n)"},
)


def follow(servers, name, folders):
    warnings.simplefilter("ignore")
    while True:
        try:
            JOB.write(Kafka(servers, name, end=None), **folders)
        except InputError as error:
            if "No broker answers" not in str(error):
                raise


def has_committed(producer):
    """End the transaction as the client's documentation says, so that its outcome is known whatever fails."""
    end, commits = producer.commit_transaction, True
    while True:
        try:
            end(90)
            return commits
        except KafkaException as error:
            if error.args[0].txn_requires_abort():
                end, commits = producer.abort_transaction, False
            elif not error.args[0].retriable():
                raise


def produce(topic, stop):
    """Send a transaction for each second of event time until `stop`, and return the rows that were committed."""
    rng, producer, committed, second = random.Random(0), topic.transactional_producer(), [], 10
    while not stop.wait(0.05):
        second += 1
        rows = [
            {"ts": second - rng.randrange(3), "user": rng.randrange(5), "n": rng.getrandbits(40)} for _ in range(30)
        ]
        producer.begin_transaction()
        topic.send(((number % 3, second * 1000, row) for number, row in enumerate(rows)), producer)
        if rng.random() < 0.25:
            producer.abort_transaction(90)
        elif has_committed(producer):
            committed += rows
    return committed


def in_order(windows):
    return windows.sort_by([("window_start", "ascending"), ("user", "ascending")]).to_pylist()


def published(folders):
    windows = folders["out"] / "windows"
    return pq.read_table(windows).to_pylist() if any(windows.glob("*.parquet")) else []


@pytest.mark.parametrize(("kills", "restarts"), [(8, 1), pytest.param(50, 4, marks=pytest.mark.long)])
def test_a_job_that_is_killed_gives_the_output_of_an_unbroken_one(own_broker, folders, kills, restarts):
    rng, stop, context = random.Random(1), threading.Event(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "engine._write.call", "engine._sources.kafka.cursor", "pandas"])
    restarts_at = [kills * (2 * number + 1) // (2 * restarts) for number in range(restarts)]

    def restart(is_abrupt):
        own_broker.stop(kill=is_abrupt)
        own_broker.start()

    with closing(Topic(broker=own_broker)) as topic, ThreadPoolExecutor(2) as pool:
        producing, restarting, seen = pool.submit(produce, topic, stop), None, []
        try:
            for number in range(kills):
                process = context.Process(target=follow, args=(topic.servers, topic.name, folders))
                process.start()
                try:
                    # Two runs in three are killed at work. The third, and the one after a restart begins, at any time.
                    if number % 3 < 2 and number - 1 not in restarts_at:
                        wait_for(lambda: len(published(folders)) > len(seen) or process.exitcode, "there is new output")  # noqa: B023
                    if number in restarts_at:
                        restarting = pool.submit(restart, restarts_at.index(number) % 2 == 0)
                    time.sleep(rng.uniform(0, 0.6))
                finally:
                    process.kill()
                    process.join()
                assert process.exitcode == -9
                before, seen = seen, published(folders)
                assert seen[: len(before)] == before
        finally:
            stop.set()
        restarting.result()
        committed = producing.result()
        wait_for(lambda: JOB.run(topic.source()).stats.rows == len(committed), "the last markers are written")
        stats = JOB.write(topic.source(), **folders)
        assert (stats.rows, stats.late) == (len(committed), 0)
        windows = in_order(pq.read_table(folders["out"] / "windows"))
        assert windows == in_order(JOB.run(topic.source()).windows)
        assert windows == in_order(JOB.run(pa.Table.from_pylist(committed)).windows)


@pytest.mark.kafka
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The brokers")
def test_a_follower_outlives_the_leaders_of_three_brokers():
    with running_cluster(3) as cluster, ThreadPoolExecutor(1) as pool:
        topic = Topic(broker=cluster, replicas=3, config={"min.insync.replicas": "2"})
        stop, windows = threading.Event(), []
        producing = pool.submit(produce, topic, stop)

        def partitions():
            return cluster.admin.list_topics(topic.name, 5).topics[topic.name].partitions.values()

        def read_until(condition):
            return until(results, lambda each: windows.append(each.windows) or condition(each.stats), 120).stats

        try:
            with closing(JOB.replay(topic.source(end=None))) as results:
                for _ in range(2):
                    wait_for(lambda: all(len(each.isrs) == 3 for each in partitions()), "all replicas are in sync")
                    read_until(lambda stats: stats.rows)
                    cluster.stop(next(iter(partitions())).leader, kill=True)
                    latest = sum(wait_for(lambda: cluster.end_offsets(topic.name), "there are new leaders").values())
                    read_until(lambda stats, least=latest: stats.rows > least)
                    cluster.start()
                stop.set()
                committed = producing.result()
                stats = read_until(lambda stats: stats.rows >= len(committed))
        finally:
            stop.set()
    fired = in_order(pa.concat_tables(windows))
    assert (stats.rows, stats.late) == (len(committed), 0)
    assert fired and fired == in_order(JOB.run(pa.Table.from_pylist(committed)).windows)[: len(fired)]
