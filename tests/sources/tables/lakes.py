"""A Delta table and an Iceberg table with the same methods, for tests that hold for both."""

import shutil
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import _dataframe_to_data_files
from pyiceberg.table.snapshots import Operation, Snapshot, Summary

from engine import Job
from engine._run.progress import observing

SCHEMA = pa.schema({"ts": pa.int64(), "id": pa.int64(), "region": pa.string(), "day": pa.int64()})
JOB = Job(time="ts", time_unit="s", window="tumbling(1000d)", key="id", watermark="monotonic()")
"""It gives a result for each row's id, whose count shows how often the row was read."""


def events(ids, times=None, regions="ab"):
    ids = list(ids)
    times = ids if times is None else list(times)
    columns = [times, ids, [regions[each % len(regions)] for each in ids], [each // 10 for each in times]]
    return pa.table(columns, schema=SCHEMA)


class Nightly:
    def __init__(self, folder, job=JOB):
        self.job, self.out, self.saved = job, folder / "out", folder / "saved"

    def call(self, source, finish=False, **options):
        return self.job.write(source, self.out, checkpoint=self.saved, finish=finish, **options)

    def interrupt(self, source, after_rows, **options):
        """Stops as a crash would, once the run has this many rows in all."""

        def stop(progress):
            if progress.stats.rows > after_rows:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), observing(stop):
            self.call(source, checkpoint_every=1, threads=1, **options)

    def ids(self, source):
        """Finishes the run, and gives each row's id as often as it was counted."""
        self.call(source, finish=True)
        windows = pq.read_table(self.out / "windows").to_pylist()
        return sorted(each["id"] for each in windows for _ in range(each["count"]))


class Delta:
    def __init__(self, folder, partition_by=()):
        self.path, self._partition_by = folder / "table", list(partition_by)
        self._create()

    def _create(self):
        retention = {"delta.logRetentionDuration": "interval 0 seconds"}
        DeltaTable.create(self.path, SCHEMA, partition_by=self._partition_by, configuration=retention)

    @property
    def table(self):
        return DeltaTable(self.path)

    def names(self):
        return [self.path, self.path.as_uri(), self.table, f"{self.path}/../{self.path.name}/"]

    def append(self, rows):
        write_deltalake(self.path, rows, mode="append")

    def overwrite(self, rows):
        write_deltalake(self.path, rows, mode="overwrite")

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        self.table.optimize.compact()

    def z_order(self):
        self.table.optimize.z_order(["id", "ts"])

    def vacuum(self):
        self.table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)

    def expire(self):
        self.table.create_checkpoint()
        self.table.cleanup_metadata()

    def move(self):
        self.path = self.path.rename(self.path.with_name(f"{self.path.name}x"))

    def make_again(self):
        shutil.rmtree(self.path)
        self._create()

    def close(self):
        pass


class Iceberg:
    def __init__(self, folder, partition_by=(), **properties):
        self.catalog = SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder.as_uri())
        self.catalog.create_namespace("logs")
        self._partition_by, self._properties, self._copies = partition_by, properties, 0
        self._create()

    def _create(self):
        self.table = self.catalog.create_table("logs.events", SCHEMA, properties=self._properties)
        self.path = Path(self.table.location().removeprefix("file://"))
        with self.table.update_spec() as spec:
            for name in self._partition_by:
                spec.add_identity(name)

    def names(self):
        return [self.path, self.table.metadata_location, self.table, self._copy()]

    def _copy(self):
        self._copies += 1
        return shutil.copytree(self.path, self.path.with_name(f"copy{self._copies}"))

    def append(self, rows):
        self.table.append(rows)

    def overwrite(self, rows):
        self.table.overwrite(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self, order=(("ts", "descending"),)):
        """The library has no compaction, so this commits an overwrite and calls it a replace, as Spark would."""
        old, rows = [task.file for task in self.table.scan().plan_files()], self.table.scan().to_arrow()
        if not old:
            return
        rows = rows.take(pc.sort_indices(rows, list(order)))
        transaction = self.table.transaction()
        with transaction.update_snapshot().overwrite() as rewrite:
            for file in old:
                rewrite.delete_data_file(file)
            for file in _dataframe_to_data_files(self.table.metadata, rows, self.table.io):
                rewrite.append_data_file(file)
        transaction._updates = tuple(map(_as_replace, transaction._updates))
        transaction.commit_transaction()

    def z_order(self):
        self.compact((("region", "descending"), ("id", "descending")))

    def vacuum(self):
        live = {task.file.file_path for task in self.table.scan().plan_files()}
        for path in self.path.glob("data/**/*.parquet"):
            if f"file://{path}" not in live:
                path.unlink()

    def expire(self):
        if old := [each.snapshot_id for each in self.table.snapshots() if each != self.table.current_snapshot()]:
            self.table.maintenance.expire_snapshots().by_ids(old).commit()

    def move(self):
        self.table = self.catalog.rename_table(self.table.name(), f"logs.{self.table.name()[-1]}x")

    def make_again(self):
        self.catalog.drop_table(self.table.name())
        shutil.rmtree(self.path)
        self._create()

    def close(self):
        self.catalog.close()


def _as_replace(update):
    if not isinstance(snapshot := getattr(update, "snapshot", None), Snapshot):
        return update
    summary = Summary(Operation.REPLACE, **snapshot.summary.additional_properties)
    return update.model_copy(update={"snapshot": snapshot.model_copy(update={"summary": summary})})
