"""The many-keys workload into each sink, against `run` and then that library's own bulk write of the same rows.

PostgreSQL and Kafka get a tenth of the log.
"""

import io
import shutil
import time
import uuid
from collections import deque
from itertools import repeat

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS
from engine import Job
from tests.kafka_broker.cluster import running_cluster
from tests.sinks.servers import running_postgres
from tests.sinks.targets import DeltaTarget, IcebergTarget, KafkaTarget, ParquetTarget, PostgresTarget

JOB = Job(**JOBS["many-keys"])
ROUNDS = 3


def in_micros(rows):
    return rows.cast(
        pa.schema([each.with_type(pa.timestamp("us")) if "window" in each.name else each for each in rows.schema])
    )


def write_parquet(target, rows):
    target.path.mkdir()
    pq.write_table(rows, target.path / "rows.parquet")


def write_delta(target, rows):
    from deltalake import write_deltalake

    write_deltalake(target.path, rows)


def write_iceberg(target, rows):
    (catalog := target.catalog()).create_namespace_if_not_exists("results")
    catalog.create_table(target.name, (rows := in_micros(rows)).schema).append(rows)


def copy_csv(target, rows):
    import psycopg

    times, numbers = "window_start timestamp, window_end timestamp", "n bigint, total float8, low float8, high float8"
    with psycopg.connect(target.dsn) as connection:
        connection.execute(f'create table {target.quoted} ("user" bigint, {times}, {numbers})')
        with connection.cursor().copy(f"copy {target.quoted} from stdin (format csv)") as copy:
            for batch in rows.to_batches(20_000):
                pyarrow.csv.write_csv(batch, text := io.BytesIO(), pyarrow.csv.WriteOptions(include_header=False))
                copy.write(text.getbuffer())


def ingest_with_adbc(target, rows):
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(target.dsn) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest(target.name, rows)
        connection.commit()


def produce(target, rows):
    """Polars encodes the keys and the values, and one transaction sends them."""
    from confluent_kafka import Producer
    from confluent_kafka.admin import AdminClient, NewTopic

    settings = {"bootstrap.servers": target.servers}
    (admin := AdminClient(settings)).create_topics([NewTopic(target.name)])[target.name].result()
    del admin
    producer = Producer(settings | {"transactional.id": uuid.uuid4().hex, "queue.buffering.max.messages": 0})
    producer.init_transactions(60)
    producer.list_topics(target.name, 60)
    producer.begin_transaction()
    for frame in pl.from_arrow(rows).iter_slices(20_000):
        values, keys = (each.write_ndjson().encode().splitlines() for each in (frame, frame[:, :3]))
        deque(map(producer.produce, repeat(target.name), values, keys), 0)
    producer.commit_transaction(600)


def rows_in(target):
    if isinstance(target, KafkaTarget):
        return sum(target.ends().values()) - 1  # The transaction's marker takes an offset.
    if isinstance(target, PostgresTarget):
        return target.execute("select count(*) from TABLE_NAME")[0]["count"]
    return len(target.rows())


def race(name, log, folder, new_target, peers, threads):
    pq.write_table(log, source := folder / "log.parquet")
    rows, times = JOB.run(source).windows, {}

    def through_sink(target, **options):
        JOB.write(source, folder / "run/out", to=target.sink(), threads=threads, **options)

    contenders = {
        "write": through_sink,
        "write with a checkpoint": lambda target: through_sink(target, checkpoint=folder / "run/saved"),
        **{
            peer: lambda target, write=write: write(target, JOB.run(source, threads=threads).windows)
            for peer, write in peers.items()
        },
    }
    for turn in range(ROUNDS):
        for contender, act in contenders.items():
            target, began = new_target(), time.perf_counter()
            act(target)
            times.setdefault(contender, []).append(time.perf_counter() - began)
            assert turn or rows_in(target) == len(rows)
            target.remove()
            shutil.rmtree(folder / "run", ignore_errors=True)
    best = {contender: min(each) for contender, each in times.items()}
    peer = min(peers, key=best.get)
    ratios = {
        f"ratio of {contender}": best[contender] / best[peer] for contender in contenders if contender not in peers
    }
    scores.record(
        "sinks", sink=name, results=len(rows), library=peer, **{"seconds of run and library": best[peer]}, **ratios
    )


@pytest.fixture
def threads(request):
    return request.config.getoption("--threads")


@pytest.mark.parametrize(
    ("name", "kind", "peers"),
    [
        ("Parquet", ParquetTarget, {"pyarrow": write_parquet}),
        ("Delta", DeltaTarget, {"deltalake": write_delta}),
        ("Iceberg", IcebergTarget, {"pyiceberg": write_iceberg}),
    ],
    ids=["parquet", "delta", "iceberg"],
)
def test_files(reference_log, tmp_path, threads, name, kind, peers):
    race(name, reference_log, tmp_path, lambda: kind(tmp_path), peers, threads)


def test_postgres(reference_log, tmp_path, threads):
    log, peers = reference_log[: len(reference_log) // 10], {"psycopg": copy_csv, "ADBC": ingest_with_adbc}
    with running_postgres() as server:
        race("Postgres", log, tmp_path, lambda: PostgresTarget(server.dsn), peers, threads)


def test_kafka(reference_log, tmp_path, threads):
    log, peers = reference_log[: len(reference_log) // 10], {"confluent-kafka": produce}
    with running_cluster(java_options=()) as broker:
        race("KafkaTopic", log, tmp_path, lambda: KafkaTarget(broker.servers), peers, threads)
