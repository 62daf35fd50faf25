"""Apache Flink's recorded answers. Set FLINK_CASES to a file made by oracle.py to check other cases."""

import gzip
import json
import os
from pathlib import Path

import pyarrow as pa

MILLISECOND = 10**6
TYPES = dict.fromkeys(("ts", "arrival", "mark"), pa.timestamp("ms")) | {"gap": pa.duration("ms")}
FIELDS = ("key", "window_start", "window_end", "n", "total", "low", "high", "first", "last", "_watermark")


def load_cases():
    with gzip.open(os.environ.get("FLINK_CASES") or Path(__file__).with_name("cases.jsonl.gz"), "rt") as lines:
        return [json.loads(line) for line in lines]


def table_of(case):
    return pa.table({name: pa.array(values, TYPES.get(name, pa.int64())) for name, values in case["rows"].items()})


def firings_of(case, emit):
    """Flink's firings as rows of the model: all of them for "updates", else those that no later one replaces."""
    rows = []
    for *values, final in case["firings"]:
        row = dict(zip(FIELDS, values, strict=True))
        for name in ("window_start", "window_end", "_watermark"):
            row[name] = None if row[name] is None else row[name] * MILLISECOND
        if emit != "updates":
            del row["_watermark"]
        if final or emit == "updates":
            rows.append(row)
    return rows


def in_window_order(rows):
    """Flink orders the firings of one window, and leaves the rest open."""
    return sorted(
        ({name: row[name] for name in FIELDS if name in row} for row in rows),
        key=lambda row: (row["key"], row["window_start"], row["window_end"]),
    )
