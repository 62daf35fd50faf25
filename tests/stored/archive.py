"""For every kind of window, strategy and aggregate: all that a release stores, and how that release went on from it.

logs/              the log, as three Parquet files
NAME/job.pickle    and job.toml, unless the job holds users' own objects
NAME/snapshot      after SAVED_AFTER rows, unless the job looks ahead
NAME/rest/         the tables and counts that the release gave from there on
NAME/saved, out    a checkpoint and its output, stopped midway
NAME/whole/        the output of an unbroken call
"""

import ast
import json
import os
import pickle
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from engine._run.progress import observing
from engine._spec.options import describe
from tests.compare import counts_of
from tests.folders import JOB, TABLES, write_files
from tests.stored.jobs import JOBS, MODIFIED, PARTITIONED, SAVED_AFTER, snapshot_of, wide_log

LOOKING_AHEAD = {
    "hindsight": JOB.replace(watermark="hindsight()"),
    "scanned": JOB.replace(known_partitions="scan", **PARTITIONED),
    "aligned": JOB.replace(align="10s"),
    "by_arrival": JOB.replace(arrival="seen", order="arrival"),
}
ARCHIVED = {
    **JOBS,
    **LOOKING_AHEAD,
    "guarded": JOB.replace(
        where=pc.field("amount") > 50, valid_range=("1970-01-01T00:01:41", None), arrival="seen", max_future="1s"
    ),
    "long_sketch": JOB.replace(window="tumbling(1h)", key="text", aggregates={"n": "approx_distinct(label)"}),
}


def labelled_log():
    """Its labels are too long for a cell, and come again after a snapshot."""
    log = wide_log()
    return log.append_column("label", pa.array([f"a label that is long, {row % 23}" for row in range(len(log))]))


def date_the_logs():
    for day in Path("logs").iterdir():
        os.utime(day, (MODIFIED, MODIFIED))


def toml_of(job):
    def literal(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(name)} = {literal(item)}" for name, item in value.items()) + "}"
        return json.dumps(value)

    options = {name: ast.literal_eval(text) for name, text in describe(job).items()}
    return "".join(f"{name} = {literal(value)}\n" for name, value in options.items() if value is not None)


def _stop_midway(progress):
    if progress.stats.rows > SAVED_AFTER:
        raise KeyboardInterrupt


def _record_job(folder, job, log):
    folder.mkdir()
    (folder / "job.pickle").write_bytes(pickle.dumps(job))
    if folder.name not in ("own", "guarded"):
        (folder / "job.toml").write_text(toml_of(job))
        assert job.from_toml(folder / "job.toml") == job
    if folder.name not in LOOKING_AHEAD:
        (folder / "snapshot").write_bytes(saved := snapshot_of(job, log))
        stream = job.restore(saved)
        results = stream.push(log[SAVED_AFTER:]), stream.finish()
        (folder / "rest").mkdir()
        for name in TABLES:
            feather.write_feather(pa.concat_tables(getattr(each, name) for each in results), folder / "rest" / name)
        (folder / "rest" / "counts.json").write_text(json.dumps(counts_of(stream.stats)))
    with suppress(KeyboardInterrupt), observing(_stop_midway):
        job.write("logs", folder / "out", checkpoint=folder / "saved", checkpoint_every=30, threads=1)
    job.write("logs", folder / "whole")


def record_archive(path):
    path, log = Path(path).absolute(), labelled_log()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_files(Path("logs"), log)
        date_the_logs()
        for name, job in ARCHIVED.items():
            _record_job(Path(name), job, log)
        for lock in Path().rglob("*.lock"):
            lock.unlink()
        shutil.make_archive(str(path), "xztar", owner="root", group="root")
