"""JSON's 1 and 1.0 are one key, wherever the log is cut into files and calls."""

import json
import random
from collections import Counter

import pyarrow.parquet as pq
import pytest

from engine import Job

BASE = Job(time="ts", time_unit="s", window="tumbling(1m)", watermark="monotonic()")


@pytest.mark.parametrize("is_nightly", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_whole_numbers_meet_later_floats(tmp_path, seed, is_nightly):
    chance = random.Random(seed)
    days = [chance.choices([1, 2, 3], k=5), [2.0, *chance.choices([1, 1.0, 2.5, 3], k=4)], chance.choices([1, 4], k=3)]
    jobs = {
        "key": BASE.replace(key="v"),
        "distinct": BASE.replace(aggregates={"count": "count_distinct(v)"}),
        "dedupe": BASE.replace(dedupe="v"),
    }
    (logs := tmp_path / "logs").mkdir()
    for day, values in enumerate(days):
        (logs / f"{day}.jsonl").write_text("".join(json.dumps({"ts": day, "v": each}) + "\n" for each in values))
        is_last = day == len(days) - 1
        for name, job in jobs.items() if is_nightly or is_last else ():
            job.write(logs, tmp_path / name, checkpoint=tmp_path / f"{name}.saved", finish=is_last)
    got = {name: pq.read_table(tmp_path / name / "windows").to_pydict() for name in jobs}
    wanted = Counter(each for values in days for each in values)
    assert sorted(zip(got["key"]["v"], got["key"]["count"], strict=True)) == sorted(wanted.items())
    assert got["distinct"]["count"] == got["dedupe"]["count"] == [len(wanted)]
