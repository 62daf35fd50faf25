"""Records what this release stores: `python -m tests.stored.record tests/stored/v2`, for a new format version.

The folders of earlier versions are never recorded again. They stand for what users have on their disks.
"""

import json
import os
import sys
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import pyarrow as pa

from engine._run.progress import observing
from tests.folders import JOB, make_log, write_files
from tests.stored import interface
from tests.stored.archive import record_archive
from tests.stored.flows import record_flows
from tests.stored.jobs import JOBS, JOINS, KEEPING, MODIFIED, PIPELINES, join_stream_of, snapshot_of, wide_log


def stop_midway(progress):
    if progress.stats.rows > 150:
        raise KeyboardInterrupt


def record():
    log = wide_log()
    with pa.ipc.new_file("log.arrow", log.schema) as writer:
        writer.write_table(log)
    for name, job in (JOBS | PIPELINES).items():
        Path(f"{name}.snapshot").write_bytes(snapshot_of(job, log))
    for name, join in JOINS.items():
        Path(f"{name}.snapshot").write_bytes(join_stream_of(join, log).snapshot())
    record_flows(log)
    stream = JOB.start()
    stream.advance(watermark="1970-01-01T00:02:00")
    Path("untyped.snapshot").write_bytes(stream.snapshot())

    days = write_files(Path("logs"), make_log(300))
    for day in days:
        os.utime(day, (MODIFIED, MODIFIED))
    JOB.write(days[0], "waiting/out", checkpoint="waiting/saved", finish=False)
    with suppress(KeyboardInterrupt), observing(stop_midway):
        JOB.write("logs", "running/out", checkpoint="running/saved", checkpoint_every=50)
    with mock.patch.multiple("engine._snapshot.pages", LEAST_BYTES=2000, GROUPS_IN_RANGE=512):
        for count in (2, 3):
            KEEPING.write(days[:count], "paged/out", checkpoint="paged/saved", finish=False, keep_checkpoints=2)
    for lock in Path().rglob("*.lock"):
        lock.unlink()
    # As if the crash had come between the last commit and its publication.
    Path("running/out/.staging").mkdir()
    for name, staged in json.loads(Path("running/saved/checkpoint.json").read_text())["checkpoint"]["staged"].items():
        Path("running/out", name).rename(Path("running/out/.staging", staged))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        record()
        record_archive("jobs")
        Path("interface.json").write_text(interface.as_json())
