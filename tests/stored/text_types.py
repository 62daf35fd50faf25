"""Jobs that compute with text, saved midway by the release of format 2, with what that release gave from there on.

NAME.snapshot, NAME.rest   a stream after the first rows, and its windows after the others
NAME/saved, NAME/out       a checkpoint and its output after the first CSV file
NAME/whole                 that output after the second file

To record, run this file with that release on the path: `python text_types.py tests/stored/v2/text_types`.
"""

import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
from pyarrow import csv, feather

from engine import Job, Join, Side

MODIFIED = 1_700_000_000
HALF = 4
ROWS = pa.table(
    {
        "ts": [f"2025-03-01 10:0{minute}:00" for minute in range(8)],
        "end": [f"2025-03-01 10:{minute + 8:02}:30" for minute in range(8)],
        "seen": [f"2025-03-01T09:0{7 - minute}:00+0{minute % 2}:00" for minute in range(8)],
        "k": list("abababab"),
        "took": ["9s", "1m30s", "2m", "15s", "0:00:20", "1h", "3s", "4s"],
        "limit": ["10s", "2m", "1m", "1s", "1m", "1m", "1m", "1s"],
        "day": [f"2025-03-0{number}" for number in (3, 1, 2, 5, 9, 4, 1, 2)],
        "price": ["1.10", "2.50", "3.00", "4.25", "5.10", "6.00", "7.70", "8.20"],
    }
)


def _job(**options):
    return Job(time="ts", key="k", window="tumbling(1h)", **options)


JOBS = {
    "meanings": _job(aggregates={"a": "max(took)", "b": "mean(end)", "c": "min(ts)", "d": "sum(took, where=k == 'a')"}),
    "as_text": _job(aggregates={"a": "max(day)", "b": "last(took)", "c": "max_by(k, took)", "d": "min(k)"}),
    "operands": _job(
        columns={"both": "took + limit", "lag": "seen - '1h'", "length": "end - ts"},
        aggregates={"a": "sum(both)", "b": "max(lag)", "c": "max(length)", "d": "sum(seconds(took))"},
    ),
    "compared": _job(where="took < limit", aggregates={"n": "count()", "a": "first(greatest(end, ts))"}),
    "later": _job(aggregates={"d": "last(took)", "e": "last(end)"})
    .replace(window="tumbling(2m)", watermark="monotonic()")
    .then(window="tumbling(1h)", aggregates={"a": "sum(d)", "b": "max(e)"}),
}
_SIDE = Side(time="ts", key="k", watermark="monotonic()")
_JOIN = Join(_SIDE, _SIDE, "interval(0s, 2m)")
JOINS = {
    "carried": _JOIN,
    "tested": _JOIN.replace(condition="took < limit_right and end_right > end"),
    "windowed": _JOIN.then(window="tumbling(1h)", aggregates={"a": "sum(took)", "b": "max(ts_right)", "c": "max(end)"}),
}


def push(stream, name, rows):
    return stream.push(left=rows, right=rows) if name in JOINS else stream.push(rows)


def results_of(name, *results):
    return pa.concat_tables(each.joined if name in ("carried", "tested") else each.windows for each in results)


def write_log(number):
    Path("logs").mkdir(exist_ok=True)
    csv.write_csv(ROWS[number * HALF :][:HALF], path := f"logs/{number}.csv")
    os.utime(path, (MODIFIED, MODIFIED))


def write(name, *, finish):
    logs = ["logs", "logs"] if name in JOINS else ["logs"]
    (JOBS | JOINS)[name].write(*logs, f"{name}/out", checkpoint=f"{name}/saved", finish=finish)


def record(path):
    path = Path(path).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_log(0)
        for name, job in (JOBS | JOINS).items():
            push(stream := job.start(), name, ROWS[:HALF])
            Path(f"{name}.snapshot").write_bytes(stream.snapshot())
            feather.write_feather(results_of(name, push(stream, name, ROWS[HALF:]), stream.finish()), f"{name}.rest")
            write(name, finish=False)
            shutil.copytree(name, f"{name}.midway")
        write_log(1)
        for name in JOBS | JOINS:
            write(name, finish=True)
            os.rename(f"{name}/out", f"{name}.midway/whole")
            shutil.rmtree(name)
            os.rename(f"{name}.midway", name)
        shutil.rmtree("logs")
        for lock in Path().rglob("*.lock"):
            lock.unlink()
        shutil.make_archive(str(path), "xztar", owner="root", group="root")


if __name__ == "__main__":
    record(sys.argv[1])
