"""Rows that `where` drops choose neither a type nor a decimal mark, however many columns its tests read."""

import json
import random

import pytest

from engine import Job

CONDITIONS = [
    ("kind == wanted", {}),
    ("low < high", {}),
    ("low + 1 <= high and kind != 'x'", {}),
    ("gap > 0", {"gap": "high - low"}),
    ("is_wanted", {"is_wanted": "kind == wanted or low < high"}),
    ("v > -1 and low < high", {}),
    ("v > -1 and weight > 1", {}),
]


def log(other):
    chance = random.Random(5)
    for ts in range(30):
        is_kept, v = chance.random() < 0.3, chance.randrange(1000) / 8
        row = {"ts": ts, "v": str(v) if is_kept else other(v), "kind": "a", "wanted": "a" if is_kept else "b"}
        yield row | {"low": 1, "high": 2 if is_kept else 1, "weight": 1.5 if is_kept else 0.5}


def save(path, rows):
    if path.suffix == ".csv":
        path.write_text("\n".join(";".join(map(str, line)) for line in [rows[0], *(row.values() for row in rows)]))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    "other", [lambda v: f"{v:.2f}".replace(".", ","), lambda v: f"{v:.0f}s"], ids=["comma", "unit"]
)
@pytest.mark.parametrize(("where", "columns"), CONDITIONS)
def test_dropped_rows_change_nothing(tmp_path, suffix, other, where, columns):
    rows = list(log(other))
    job = Job(time="ts", time_unit="s", window="tumbling(1m)", where=where, columns=columns, aggregates={"s": "sum(v)"})
    result = job.run(save(tmp_path / f"log{suffix}", rows))
    assert result.windows["s"].to_pylist() == [sum(float(row["v"]) for row in rows if row["high"] == 2)]
