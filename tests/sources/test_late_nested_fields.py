"""A nested field counts whenever it first comes, and whichever rows lack it or its parent."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Job

pytestmark = pytest.mark.filterwarnings("ignore:No row has the column")
JOB = Job(time="ts", time_unit="s", window="tumbling(1m)", watermark="monotonic()", aggregates={"total": "sum(m.size)"})
WITHOUT = [{}, {"m": None}, {"m": {"kind": 1}}, {"m": {"size": None}}]


def rows_and_total(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([1, 4, 2.5]) for _ in range(2)]
    later = chance.sample([*WITHOUT, *({"m": {"size": each}} for each in sizes)], 6)
    return [{"ts": time} | row for time, row in enumerate([WITHOUT[seed % len(WITHOUT)], *later])], sum(sizes)


@pytest.mark.parametrize("keep", [(), True])
@pytest.mark.parametrize("seed", range(4))
def test_in_later_pushes(seed, keep):
    rows, total = rows_and_total(seed)
    job = JOB.replace(keep=keep)
    stream = job.start()
    for row in rows:
        stream.push([row])
        stream = job.restore(stream.snapshot()) if seed % 2 else stream
    assert stream.finish().windows["total"].to_pylist() == [total]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize("keep", [(), True])
@pytest.mark.parametrize("seed", range(4))
def test_in_later_files(tmp_path, seed, format, keep):
    rows, total = rows_and_total(seed)
    (logs := tmp_path / "logs").mkdir()
    for row in rows:
        path = logs / f"{row['ts']}.{format}"
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist([row]), path)
        else:
            path.write_text(json.dumps(row) + "\n")
        JOB.replace(keep=keep).write(logs, tmp_path / "out", checkpoint=tmp_path / "saved", finish=row is rows[-1])
    assert pq.read_table(tmp_path / "out" / "windows")["total"].to_pylist() == [total]
