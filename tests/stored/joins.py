"""Joins whose keys differ in type, or that carry nested views and dictionaries, as a release stored them.

Record with `python -m tests.stored.joins tests/stored/v2/joins` on that release.

NAME.snapshot     a stream after its first left rows, and after one right row unless it is "early"
csv/, paged/      the logs, the checkpoint and the output of a first night
table/            a checkpoint of a job that has read all of a table in memory
"""

import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pyarrow as pa

from engine import Job, Join, Side

MODIFIED = 1_700_000_000
SIDE = Side(time="ts", time_unit="s", key="k", watermark="bounded(1h)")
JOIN = Join(SIDE, SIDE, "interval(0s, 1m)")
STREAMS = {
    "held": JOIN,
    "early": JOIN,
    "then": JOIN.then(window="tumbling(1d)", aggregates={"kinds": "collect(coded.kind)"}),
}
KEEPING = Job(time="ts", time_unit="s", window="tumbling(1m)", watermark="monotonic()", keep=True)
KINDS = ["one", "a second kind, which is long", "one"]


def left_rows():
    words = [["a", "a text that is too long for its view"], None, []]
    coded = pa.array(KINDS).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
    return pa.table(
        {
            "ts": [1, 2, 3],
            "k": [7, 8, 9],
            "views": pa.array(words, pa.large_list(pa.string_view())),
            "list_views": pa.array(words, pa.list_view(pa.string())),
            "coded": pa.StructArray.from_arrays([coded], ["kind"]),
        }
    )


def right_rows(*keys):
    return pa.table({"ts": [10] * len(keys), "k": pa.array(keys, pa.float64())})


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    else:
        with pa.ipc.new_file(path, content.schema) as writer:
            writer.write_table(content)
    os.utime(path, (MODIFIED, MODIFIED))


def night(name, **options):
    return JOIN.write(f"{name}/left", f"{name}/right", f"{name}/out", checkpoint=f"{name}/saved", **options)


def write_table():
    return KEEPING.write(left_rows()[:1].drop_columns("list_views"), "table/out", checkpoint="table/saved")


def record():
    for name, join in STREAMS.items():
        stream = join.start()
        stream.push(left=left_rows(), right=None if name == "early" else right_rows(7))
        Path(f"{name}.snapshot").write_bytes(stream.snapshot())
    put("csv/left/1.csv", "ts,k\n1,7\n2,8.0\n3,x\n4,007\n")
    put("csv/right/1.csv", "ts,k,amount\n10,x,1\n")
    night("csv", finish=False)
    put("paged/left/1.arrow", left_rows().drop_columns("list_views"))
    put("paged/right/1.arrow", right_rows(7))
    with mock.patch("engine._snapshot.pages.LEAST_BYTES", 1):
        night("paged", finish=False)
    write_table()
    for lock in Path().rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record()
        shutil.make_archive(str(archive), "xztar", owner="root", group="root")
