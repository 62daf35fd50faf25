"""Records what this release stores: `python -m tests.stored.record tests/stored/v2`, for a new format version.

The folders of earlier versions are never recorded again. They stand for what users have on their disks.
"""

import json
import os
import sys
from contextlib import chdir, suppress
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from engine._observe import observing
from tests import custom
from tests.folders import JOB, make_log, write_files

SAVED_AFTER = 80
MODIFIED = 1_700_000_000
"""Git keeps no times of modification, so the files of the log are given this one."""

NUMBERS = ["sum", "min", "max", "mean", "variance", "stddev", "first", "last", "count", "collect"]
VALUES = ["min", "max", "first", "last", "count_distinct", "approx_distinct", "collect"]
PARTITIONED = {"partition": "user", "arrival": "seen", "idle_after": "6s"}


def each(kinds, *columns):
    return {f"{kind}_{column}": f"{kind}({column})" for kind in kinds for column in columns}


JOBS = {
    name: JOB.replace(**options)
    for name, options in {
        "numbers": {"window": "tumbling(30s)", "emit": "final", "aggregates": each(NUMBERS, "amount", "real", "price")},
        "values": {"key": ["flag", "price"], "aggregates": each(VALUES, "text", "seen"), "watermark": "never()"},
        "sketches": {
            "key": None,
            "window": "cumulative(1m, 5s)",
            "aggregates": {"median": "approx_quantile(real, 0.5)", "different": "approx_distinct(amount)"},
            "watermark": "monotonic()",
            "confirm_rows": 3,
        },
        "sliding": {"window": "sliding(45s, 4s)", "early": "7s", "watermark_interval": "2s", "key": ["text", "real"]},
        "sessions": {"window": "session(2s)", "early": "5s", "allowed_lateness": "20s", **PARTITIONED},
        "gaps": {"window": "session(column=gap)", "emit": "updates", "watermark": "punctuated(ts)", "keep": True},
        "calendar": {"window": "calendar(hour, offset=2m)", "time": "written", "time_zone": "Europe/Oslo"},
        "behind_clock": {"watermark": "behind_clock(4s)", "known_partitions": ["user-0", "absent"], **PARTITIONED},
        "percentile": {"watermark": "percentile(80%, rows=12)", "max_hold": "9s", **PARTITIONED},
        "lag_stddev": {"watermark": "lag_stddev(1, over=10s)", "where": "amount > 100", **PARTITIONED},
        "by_rate": {"watermark": "by_rate(1)", "columns": {"user": "amount % 3"}, **PARTITIONED},
        "adaptive": {"watermark": "adaptive(loss=5%)", **PARTITIONED},
        "own": {"watermark": custom.Trailing(10**9), "aggregates": {"spread": custom.Spread("real")}, **PARTITIONED},
    }.items()
}


def wide_log():
    log = make_log(140)
    amounts = log["amount"].to_numpy()
    more = {
        "real": pa.array(amounts % 7 / 4, mask=amounts % 5 == 0),
        "price": pa.array([Decimal(int(amount % 4)) / 4 for amount in amounts], pa.decimal128(9, 2)),
        "text": pa.array([[None, "", "é", "longer than any cell is wide"][amount % 4] for amount in amounts]),
        "flag": pa.array(amounts % 3 == 0),
        "gap": pa.array(amounts * 4, pa.duration("ms")),
        "written": log["ts"].cast(pa.string()),
    }
    return pa.table(dict(zip(log.schema.names, log.columns, strict=True)) | more)


def snapshot_of(job, log):
    stream = job.start(threads=1)
    stream.push(log[:SAVED_AFTER])
    return stream.snapshot()


def stop_midway(progress):
    if progress.stats.rows > 150:
        raise KeyboardInterrupt


def record():
    log = wide_log()
    with pa.ipc.new_file("log.arrow", log.schema) as writer:
        writer.write_table(log)
    for name, job in JOBS.items():
        Path(f"{name}.snapshot").write_bytes(snapshot_of(job, log))
    stream = JOB.start()
    stream.advance(watermark="1970-01-01T00:02:00")
    Path("untyped.snapshot").write_bytes(stream.snapshot())

    days = write_files(Path("logs"), make_log(300))
    for day in days:
        os.utime(day, (MODIFIED, MODIFIED))
    JOB.write(days[0], "waiting/out", checkpoint="waiting/saved", finish=False)
    with suppress(KeyboardInterrupt), observing(stop_midway):
        JOB.write("logs", "running/out", checkpoint="running/saved", checkpoint_every=50)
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
