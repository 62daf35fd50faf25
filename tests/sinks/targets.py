"""A new table for each kind of sink, which a library other than the sink's reads back."""

import json
import shutil
import uuid
from pathlib import Path
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from engine import sinks
from tests.folders import JOB

FINAL = JOB.replace(emit="final")


def in_order(rows, schema):
    """Return a table or a list of dicts with these columns and types, sorted."""
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    if not len(table):
        return []
    assert sorted(table.column_names) == sorted(schema.names)
    return sorted(table.select(schema.names).cast(schema).to_pylist(), key=repr)


def assert_holds(target, *tables):
    expected = pa.concat_tables(tables)
    assert in_order(target.rows(), expected.schema) == in_order(expected, expected.schema)


def _read_parquet(paths):
    if not paths:
        return []
    query = "select * from read_parquet(?, union_by_name = true, hive_partitioning = false)"
    return pa.table(duckdb.sql(query, params=[list(map(str, paths))]))


class ParquetTarget:
    def __init__(self, folder):
        self.path = Path(folder) / f"table {uuid.uuid4().hex[:8]}"
        self.text = f"parquet:{self.path}"

    def sink(self):
        return sinks.Parquet(self.path)

    def rows(self):
        return _read_parquet(list(self.path.glob("*.parquet")))

    def remove(self):
        shutil.rmtree(self.path)


class DeltaTarget(ParquetTarget):
    def __init__(self, folder):
        super().__init__(folder)
        self.text = f"delta:{self.path}"

    def sink(self):
        return sinks.Delta(self.path)

    def table(self):
        from deltalake import DeltaTable

        return DeltaTable(self.path)

    def rows(self):
        """Replay the log by hand, and read the live files with DuckDB."""
        live = set()
        for commit in sorted(self.path.glob("_delta_log/*.json")):
            actions = [json.loads(line) for line in commit.read_text().splitlines()]
            live -= {each["remove"]["path"] for each in actions if "remove" in each}
            live |= {each["add"]["path"] for each in actions if "add" in each}
        return _read_parquet([self.path / unquote(path) for path in live])

    def rewrite(self):
        """Compact the table, and remove the old files."""
        self.table().optimize.compact()
        self.table().create_checkpoint()
        self.table().vacuum(0, dry_run=False, enforce_retention_duration=False)


class IcebergTarget:
    def __init__(self, folder):
        self.name = f"results.t{uuid.uuid4().hex[:8]}"
        self.settings = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": Path(folder).as_uri()}

    def catalog(self):
        from pyiceberg.catalog.sql import SqlCatalog

        return SqlCatalog("local", **self.settings)

    def sink(self):
        return sinks.Iceberg(self.name, self.catalog())

    def table(self):
        return self.catalog().load_table(self.name)

    def rows(self):
        import polars

        return polars.scan_iceberg(self.table()).collect().to_arrow() if self.catalog().table_exists(self.name) else []

    def remove(self):
        self.catalog().drop_table(self.name)

    def rewrite(self):
        """Write all the rows anew, and expire every other snapshot."""
        table = self.table()
        table.overwrite(table.scan().to_arrow())
        old = [each.snapshot_id for each in table.snapshots() if each != table.current_snapshot()]
        table.maintenance.expire_snapshots().by_ids(old).commit()


class PostgresTarget:
    def __init__(self, dsn, name=None):
        self.dsn, self.name = dsn, name or f"t{uuid.uuid4().hex[:8]}"
        self.text, self.quoted = f"{dsn}&table={self.name}", '"' + self.name.replace('"', '""') + '"'

    def sink(self):
        return sinks.Postgres(self.dsn, self.name)

    def execute(self, query):
        import psycopg

        with psycopg.connect(self.dsn, autocommit=True, row_factory=psycopg.rows.dict_row) as connection:
            cursor = connection.execute(query.replace("TABLE_NAME", self.quoted))
            return cursor.description and cursor.fetchall()

    def rows(self):
        from adbc_driver_postgresql import dbapi

        with dbapi.connect(self.dsn) as connection, connection.cursor() as cursor:
            cursor.execute("select to_regclass($1)::text", [self.quoted])
            if cursor.fetchone()[0] is None:
                return []
            cursor.execute(f"select * from {self.quoted}")
            return cursor.fetch_arrow_table()

    def remove(self):
        self.execute("drop table TABLE_NAME")


class KafkaTarget:
    def __init__(self, servers, *, is_compacted=False):
        """With `is_compacted`, `rows` are what a compaction would leave."""
        self.servers, self.name, self.is_compacted = servers, f"results-{uuid.uuid4().hex[:8]}", is_compacted
        self.text = f"kafka://{servers}/{self.name}"

    def sink(self):
        return sinks.KafkaTopic(self.servers, self.name)

    def messages(self):
        """Return the committed messages, as kafka-python reads them."""
        from kafka import KafkaConsumer, TopicPartition

        settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
        consumer, found = KafkaConsumer(bootstrap_servers=self.servers, enable_auto_commit=False, **settings), []
        try:
            partitions = [TopicPartition(self.name, each) for each in consumer.partitions_for_topic(self.name) or ()]
            consumer.assign(partitions)
            for partition, end in self.ends().items():
                while consumer.position(TopicPartition(self.name, partition)) < end:
                    found += (message for each in consumer.poll(20).values() for message in each)
        finally:
            consumer.close()
        return found

    def ends(self):
        from tests.kafka_broker.cluster import Brokers

        return Brokers(self.servers).end_offsets(self.name)

    def rows(self):
        messages = self.messages()
        if self.is_compacted:
            messages = {message.key: message for message in messages}.values()
        return [json.loads(message.value) for message in messages if message.value is not None]

    def remove(self):
        from tests.kafka_broker.cluster import Brokers

        Brokers(self.servers).delete_topic(self.name)
