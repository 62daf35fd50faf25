"""A log in files, and what it means for an output folder to be right."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from engine import Job
from tests.compare import by_key, rows_of

TABLES = ("windows", "late", "rejected")
JOB = Job(
    time="ts",
    key="user",
    window="sliding(20s, 10s)",
    aggregates={"n": "count()", "total": "sum(amount)"},
    watermark="bounded(2s)",
    allowed_lateness="5s",
    emit="changelog",
    on_invalid="reject",
)


def make_log(rows, users=4, rows_per_second=2, seed=0):
    """Some rows are late, some fire a window again, and some have no time."""
    rng, arrival = np.random.default_rng(seed), 100_000 + np.arange(rows) * 1000 // rows_per_second
    delays = rng.choice([0, 1000, 7000, 40_000], rows, p=[0.6, 0.25, 0.08, 0.07])
    return pa.table(
        {
            "ts": pa.array(arrival - delays, pa.timestamp("ms"), mask=rng.random(rows) < 0.05),
            "seen": pa.array(arrival + rng.integers(0, 3000, rows), pa.timestamp("ms")),
            "user": np.char.add("user-", rng.integers(0, users, rows).astype(str)),
            "amount": rng.integers(1, 1000, rows),
        }
    )


def write_files(folder, table, files=3, row_group_size=25):
    folder.mkdir(exist_ok=True)
    paths, size = [folder / f"day-{number}.parquet" for number in range(files)], -(-len(table) // files)
    for number, path in enumerate(paths):
        pq.write_table(table[number * size : (number + 1) * size], path, row_group_size=row_group_size)
    return paths


def visible(out, name):
    """The table as a reader finds it now. Every file must be whole."""
    tables = [pq.ParquetFile(path).read() for path in sorted((out / name).glob("[!._]*"))]
    return pa.concat_tables(tables, promote_options="permissive") if tables else None


def assert_folder_holds(out, job, expected, stats=None, *, so_far=False):
    """`so_far`: the run was cut short, so that the folder may hold only the start of each key's rows."""
    for name in TABLES:
        table, keyed = visible(out, name), job if name == "windows" else job.replace(key=None)
        got = by_key(keyed, [] if table is None else rows_of(table))
        wanted = by_key(keyed, rows_of(getattr(expected, name)))
        if so_far:
            wanted = {key: wanted[key][: len(rows)] for key, rows in got.items()}
        else:
            assert pq.read_table(out / name).schema.names == getattr(expected, name).schema.names
        assert got == wanted
    if not so_far:
        assert json.loads((out / "stats.json").read_text())["emitted"] == len(expected.windows)
        assert not (out / ".staging").exists()
    if stats is not None:
        assert replace(stats, state_bytes=0) == replace(expected.stats, state_bytes=0)


def contents(*folders):
    """Enough to notice that a file was touched."""
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
