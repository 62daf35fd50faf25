"""Jobs whose expressions format 2 described or ordered otherwise, saved midway by the release of that format.

NAME.pickle, NAME.snapshot, NAME.rest   the job, a stream after the first rows, and its windows after the others

To record, run this file with that release on the path: `python expressions.py tests/stored/v2/expressions`.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from engine import Job

HALF = 2
ROWS = pa.table({"ts": [0, 60, 120, 180], "n": [1, 500, 2, 3], "s": ["9s 1m", "2m 3s", "1m30s 2m", "45s 5s"]})
_JOB = Job(time="ts", time_unit="s", window="tumbling(1m)", watermark="monotonic()", aggregates={"s": "last(s)"})
_FIRST, _SECOND = "split_part(s, ' ', 1)", "split_part(s, ' ', 2)"
JOBS = {
    "long_list": _JOB.replace(where=pc.field("n").isin(list(range(100)))),
    "made_text": _JOB.then(window="tumbling(1h)", aggregates={"a": f"max({_FIRST})"}),
    "compared": _JOB.then(window="tumbling(1h)", aggregates={"a": f"count(where={_FIRST} < {_SECOND})"}),
    "formula": _JOB.replace(window="tumbling(1h)", aggregates={"a": "sum(n*2, where=n<100) / count( )"}),
}


def rest_of(stream):
    return pa.concat_tables([stream.push(ROWS[HALF:]).windows, stream.finish().windows])


def record(path):
    with tempfile.TemporaryDirectory() as folder:
        for name, job in JOBS.items():
            (stream := job.start()).push(ROWS[:HALF])
            Path(folder, f"{name}.pickle").write_bytes(pickle.dumps(job))
            Path(folder, f"{name}.snapshot").write_bytes(stream.snapshot())
            feather.write_feather(rest_of(stream), f"{folder}/{name}.rest")
        shutil.make_archive(path, "xztar", folder, owner="root", group="root")


if __name__ == "__main__":
    record(sys.argv[1])
