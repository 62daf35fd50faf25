"""Changelogs of `approx_quantile` that a release has begun, and whose rows a later release must withdraw exactly.

    NAME/snapshot       after SAVED_AFTER rows
    NAME/emitted        the rows that the release had emitted by then
    NAME/saved, out     a paged checkpoint and its output, at the same place

To record them, run this file with that release on the path: `python withdrawals.py v2/withdrawals`.
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather

from engine import Job

SAVED_AFTER = 150
_HIGH = {"high": "approx_quantile(v, 0.9)", "n": "count()"}
_BASE = Job(time="ts", key="k", window="tumbling(20s)", watermark="monotonic()", aggregates=_HIGH)
_LATE = _BASE.replace(emit="changelog", allowed_lateness="100s")
CHANGELOGS = {
    "sliding": _LATE.replace(window="sliding(20s, 10s)"),
    "sessions": _LATE.replace(window="session(4s)"),
    "early": _LATE.replace(early="3s", watermark="bounded(30s)"),
    "by_key": _LATE.replace(watermark_per="key", having="high > 10"),
}


def scattered_log():
    rng = np.random.default_rng(0)
    times = pa.array(100 + np.arange(300) // 2 - rng.integers(0, 40, 300), pa.timestamp("s"))
    values = pa.array(rng.integers(-20, 120, 300), mask=rng.random(300) < 0.2)
    return pa.table({"ts": times, "k": rng.integers(0, 3, 300), "v": values})


def record(path):
    path, head = Path(path).absolute(), scattered_log()[:SAVED_AFTER]
    with tempfile.TemporaryDirectory() as folder, chdir(folder), mock.patch("engine._snapshot.pages.LEAST_BYTES", 1):
        pq.write_table(head, "head.parquet")
        for name, job in CHANGELOGS.items():
            job.write("head.parquet", f"{name}/out", checkpoint=f"{name}/saved", finish=False)
            stream = job.start()
            feather.write_feather(stream.push(head).windows, f"{name}/emitted")
            Path(name, "snapshot").write_bytes(stream.snapshot())
        for lock in Path().rglob("*.lock"):
            lock.unlink()
        shutil.make_archive(str(path), "xztar", owner="root", group="root")


if __name__ == "__main__":
    record(sys.argv[1])
