"""Each sink against the faults of its own system, and its secrets."""

import itertools
import json
import socket
import traceback
from collections import Counter
from pathlib import Path

import confluent_kafka
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka.admin import ConfigResource
from pyiceberg.exceptions import CommitFailedException, CommitStateUnknownException

from engine import FloodmarkError, FloodmarkWarning, Job, Kafka, StateError
from engine._sinks import iceberg, kafka, parquet
from engine._write import delivery
from engine.sinks import Delta, Iceberg, KafkaTopic, Parquet, Postgres
from tests.sinks.calls import LOG, OUT, SAVED, Crash, Steps, nights, start_afresh, write
from tests.sinks.servers import SECRET, cutting_relay
from tests.sinks.targets import FINAL, IcebergTarget, KafkaTarget, ParquetTarget, PostgresTarget, assert_holds, in_order

pytestmark = pytest.mark.filterwarnings("ignore:The run waits")
EXPECTED = FINAL.run(LOG).windows


def assert_no_secret_is_stored():
    assert not [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("kind", [Parquet, Delta])
def test_s3_may_lose_the_answer_to_every_write(s3, kind):
    days, writes = nights(2), itertools.count()
    sink = kind(uri := s3.uri(f"{kind.__name__} results"))
    write(days[0], sink, finish=False, keep_checkpoints=2)
    s3.loses = lambda method: method in ("PUT", "DELETE") and next(writes) % 2 == 0
    try:
        write(days[1], sink)
    finally:
        s3.loses = lambda method: False
    counting = Job(time="window_start", window="tumbling(1d)", aggregates={"rows": "count()", "n": "sum(n)"})
    assert next(writes) > 2 and counting.run(uri).windows.to_pylist() == counting.run(EXPECTED).windows.to_pylist()
    write(days[1], sink, rewind_to=1)
    assert counting.run(uri).windows.to_pylist() == counting.run(EXPECTED).windows.to_pylist()
    assert SECRET not in repr(sink)
    assert_no_secret_is_stored()


def test_parquet_completes_a_checkpoint_of_several_files(monkeypatch):
    monkeypatch.setattr(parquet, "FILE_BYTES", 1000)
    target = ParquetTarget(".")
    with pytest.raises(Crash):
        write(LOG, Steps(3).on(target.sink(), "_write"))
    assert 0 < len(target.rows()) < len(EXPECTED)
    write(LOG, target.sink())
    assert in_order(pq.read_table(target.path), EXPECTED.schema) == in_order(EXPECTED, EXPECTED.schema)


@pytest.mark.parametrize("error", [CommitFailedException, CommitStateUnknownException])
@pytest.mark.parametrize("step", [0, 1], ids=["refused", "answer lost"])
def test_a_commit_to_an_iceberg_catalog_can_fail(tmp_path, monkeypatch, error, step):
    monkeypatch.setattr(iceberg, "SNAPSHOT_BYTES", 2000)
    catalog = (target := IcebergTarget(tmp_path)).catalog()
    catalog.commit_table = Steps(step, error).watched("commit", catalog.commit_table)
    write(LOG, Iceberg(target.name, catalog))
    assert_holds(target, EXPECTED)
    assert len(target.table().snapshots()) == 2 and len(target.table().metadata.metadata_log) == 1


def test_iceberg_takes_a_partitioned_table_object(tmp_path):
    catalog = (target := IcebergTarget(tmp_path)).catalog()
    catalog.create_namespace("results")
    table = catalog.create_table(target.name, EXPECTED.schema)
    table.update_spec().add_identity("user").commit()
    days = nights(2)
    write(days[0], Iceberg(table), finish=False, keep_checkpoints=2)
    for rewind_to in (None, 1):
        write(days[1], Iceberg(table), rewind_to=rewind_to)
    assert_holds(target, EXPECTED)


def test_a_connection_to_postgres_can_break_at_any_step(postgres, monkeypatch):
    """Each connection gets one answer further than the last, until one gets through a whole delivery."""
    target, answers, limit = PostgresTarget(postgres.dsn), 0, 0

    def cuts():
        nonlocal answers, limit
        answers, limit = (0, limit + 1) if answers == limit else (answers + 1, limit)
        return answers == 0

    monkeypatch.setattr(delivery, "FIRST_WAIT", 0)
    job = FINAL.replace(emit="updates")
    with cutting_relay(postgres.port, cuts) as port:
        write(LOG, Postgres(postgres.dsn_at(port), target.name), job, checkpoint_every=150)
        first, target = target, PostgresTarget(postgres.dsn)
        answers = limit = 0
        start_afresh()
        write(LOG, Postgres(postgres.dsn_at(port), target.name), checkpoint_every=150)
    assert limit > 15
    assert_holds(first, EXPECTED)
    assert_holds(target, EXPECTED)


def test_postgres_may_be_away_between_two_checkpoints(postgres):
    target, calls = PostgresTarget(postgres.dsn), itertools.count()
    sink = target.sink()

    def committed(run, own=sink.committed):
        {2: postgres.stop, 5: postgres.start}.get(next(calls), list)()
        return own(run)

    sink.committed = committed
    with pytest.warns(FloodmarkWarning, match=r"The run waits for Postgres\(\.\.\., "):
        write(LOG, sink, checkpoint_every=100)
    assert_holds(target, EXPECTED)
    assert_no_secret_is_stored()


@pytest.mark.parametrize(
    ("dsn", "message"),
    [
        ("postgresql://tester:x{secret}@127.0.0.1:{port}/postgres", "authentication failed"),
        ("host=127.0.0.1 port={port} user=tester password={secret} dbname=absent", "does not exist"),
        ("host=127.0.0.1 port={port} user=tester password=half {secret}", "is not a connection string"),
        ("postgresql://tester:%zz{secret}@127.0.0.1:{port}/postgres", "is not a connection string"),
        ("postgresql://tester:{secret}@127.0.0.1:{closed}/postgres", "gave up"),
    ],
)
def test_a_wrong_dsn_is_an_error_that_shows_no_password(postgres, monkeypatch, dsn, message):
    monkeypatch.setattr(delivery, "FIRST_PATIENCE", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sink = Postgres(dsn.format(secret=SECRET, port=postgres.port, closed=closed.getsockname()[1]), "results")
        with pytest.raises(FloodmarkError, match=message) as caught:
            write(LOG, sink)
    assert SECRET not in repr(sink) + "".join(traceback.format_exception(caught.value))
    assert not OUT.exists() and not SAVED.exists()


def test_brokers_that_make_topics_by_themselves_need_no_administrative_requests():
    owner = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (mock,) = owner.list_topics().brokers.values()
    for day, finish in zip(nights(2), (False, True), strict=True):
        write(day, KafkaTopic(f"{mock.host}:{mock.port}", "results"), finish=finish)
    counting = Job(time="window_start", window="tumbling(1d)")
    # The mock's commit markers have no checksum.
    assert counting.run(Kafka(f"{mock.host}:{mock.port}", "results", config={"check.crcs": False})).stats.rows == len(
        EXPECTED
    )


def test_any_call_of_a_kafka_producer_can_fail(broker, monkeypatch):
    calls = ("init_transactions", "begin_transaction", "flush", "commit_transaction")
    failure = confluent_kafka.KafkaException(confluent_kafka.KafkaError(confluent_kafka.KafkaError._TIMED_OUT))
    left = [f"{when} {name}" for name in calls for when in ("before", "after")]

    class Failing(confluent_kafka.Producer):
        def __init__(self, settings):
            super().__init__(settings)
            steps = Steps(left.pop(0) if left else None, failure)
            for name in calls:
                setattr(self, name, steps.watched(name, getattr(self, name)))

    monkeypatch.setattr(confluent_kafka, "Producer", Failing)
    write(LOG, (target := KafkaTarget(broker.servers)).sink(), checkpoint_every=150)
    assert not left
    assert_holds(target, EXPECTED)


def test_another_runs_open_transaction_hides_no_commit(broker, monkeypatch):
    monkeypatch.setattr(kafka, "ANSWER_SECONDS", 2)
    target, rows = KafkaTarget(broker.servers), pa.table({"n": [1]})
    (sink := target.sink()).publish("run", 1, rows)
    other = confluent_kafka.Producer({"bootstrap.servers": broker.servers, "transactional.id": target.name})
    other.init_transactions(30)
    other.begin_transaction()
    other.produce(target.name + kafka.SIDE_SUFFIX, "{}", "other")
    other.flush()
    sink.publish("run", 2, rows)
    sink.close()
    assert sink.committed("new") is None
    with pytest.raises(ConnectionError, match="another run has a transaction open"):
        sink.committed("run")
    other.abort_transaction(30)
    assert sink.committed("run") == 2
    sink.close()


def test_a_topic_of_updates_is_compacted_and_has_tombstones_only_for_good(broker):
    job = Job(time="ts", time_unit="s", key="k", window="session(5s)", watermark="monotonic()", allowed_lateness="1m")
    target, log = KafkaTarget(broker.servers), {"ts": [0, 8, 30, 0, 4], "k": pa.nulls(5, pa.string())}
    write(log, target.sink(), job.replace(emit="updates"), checkpoint_every=1)
    messages = [(json.loads(each.key), each.value, dict(each.headers)) for each in target.messages()]
    assert list(messages[0][0].items())[:2] == [("k", None), ("window_start", "1970-01-01T00:00:00Z")]
    assert [(key["window_end"][-3:-1], value and json.loads(value)["count"]) for key, value, _ in messages] == [
        *(("05", 1), ("13", 1), ("05", 2)),
        *(("05", None), ("13", None), ("13", 4), ("35", 1)),
    ]
    assert Counter(headers["firing"] for *_, headers in messages) == {b"on_time": 3, b"late": 4}
    topics = [ConfigResource("topic", target.name + suffix) for suffix in ("", kafka.SIDE_SUFFIX)]
    policies = [each.result()["cleanup.policy"].value for each in broker.admin.describe_configs(topics).values()]
    assert policies == ["compact", "compact"]


def test_a_message_that_is_too_large_stops_the_run_until_the_limit_is_raised(broker):
    target, log = KafkaTarget(broker.servers), {"ts": [1], "k": ["x" * 5000]}
    job = Job(time="ts", time_unit="s", key="k", window="tumbling(1s)")
    with pytest.raises(StateError, match="too large"):
        write(log, KafkaTopic(broker.servers, target.name, {"message.max.bytes": 2000}), job)
    write(log, target.sink(), job)
    assert_holds(target, job.run(log).windows)
    start_afresh()
    with pytest.raises(StateError, match="too large"):
        write(log, KafkaTopic(broker.servers, broker.create_topic(config={"max.message.bytes": "2000"})), job)


def test_kafka_logs_in_and_shows_no_password(own_broker, monkeypatch):
    monkeypatch.setattr(kafka, "ANSWER_SECONDS", 2)
    target, (servers, config) = KafkaTarget(own_broker.servers), own_broker.scram
    with pytest.raises(StateError, match=r"(?i)authentication") as caught:
        write(LOG, sink := KafkaTopic(servers, target.name, config | {"sasl.password": SECRET}))
    assert SECRET not in repr(sink) + "".join(traceback.format_exception(caught.value))
    write(LOG, KafkaTopic(servers, target.name, config))
    assert_holds(target, EXPECTED)
