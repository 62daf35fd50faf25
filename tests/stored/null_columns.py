"""Checkpoints of the release of format 2, made while the column `v` had no value in an open window.

FORMAT/NAME/saved, out   a checkpoint and its output after the first file, in which `v` is all null
FORMAT/sparse            the same, where `v` has had words, but only in windows that have closed

To record, run this file with that release on the path: `python null_columns.py tests/stored/v2/null_columns`.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from engine import Job, Join, Side

MODIFIED = 1_700_000_000
FORMATS = ("csv", "jsonl")
TIMES = [(1, 2, 11, 12), (13, 14, 15, 21)]
NULLS, SPARSE = [None] * 4, ["a", "b", None, None]
_READING = {"time": "ts", "time_unit": "s", "watermark": "monotonic()"}


def _job(**options):
    return Job(window="tumbling(10s)", **_READING, **options)


_SIDE = Side(key="k", keep=["ts", "v"], **_READING)
_JOIN = Join(_SIDE, _SIDE, "interval(0s, 3s)")
JOBS = {
    "extremes": _job(aggregates={"a": "min(v)", "b": "max(v)", "c": "max_by(ts, v)", "n": "count(v)"}),
    "ends": _job(aggregates={"a": "first(v)", "b": "collect(v)", "c": "count_distinct(v)"}),
    "change": _job(aggregates={"a": "last(v) - first(v)"}),
    "keyed": _job(key="v", dedupe="v"),
    "later": _job(aggregates={"a": "last(v)"}).then(window="tumbling(1m)", aggregates={"b": "max(a)"}),
    "tested": _JOIN.replace(condition="v <= v_right"),
    "carried": _JOIN,
    "windowed": _JOIN.then(window="tumbling(1m)", aggregates={"a": "max(v)", "b": "last(v_right)"}),
    "sparse": _job(aggregates={"a": "last(v)"}),
}


def write_log(name, format, day, values):
    rows = [{"ts": time, "k": "x", "v": value} for time, value in zip(TIMES[day], values, strict=True)]
    lines = map(json.dumps, rows)
    if format == "csv":
        lines = ["ts,k,v", *(",".join("" if each is None else str(each) for each in row.values()) for row in rows)]
    path = Path(format, name, "logs", f"{day}.{format}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    os.utime(path, (MODIFIED, MODIFIED))


def logs_of(name, format):
    return [f"{format}/{name}/logs"] * (2 if isinstance(JOBS[name], Join) else 1)


def write(name, format, *, finish):
    folder = Path(format, name)
    JOBS[name].write(*logs_of(name, format), folder / "out", checkpoint=folder / "saved", finish=finish)


def record(path):
    path = Path(path).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for format in FORMATS:
            for name in JOBS:
                write_log(name, format, 0, SPARSE if name == "sparse" else NULLS)
                write(name, format, finish=False)
        for lock in Path().rglob("*.lock"):
            lock.unlink()
        shutil.make_archive(str(path), "xztar", owner="root", group="root")


if __name__ == "__main__":
    record(sys.argv[1])
