"""State of ten times the memory_limit, from Parquet to Parquet. Each contender has a process of its own."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS
from engine import Job

NEVER = 'Job(**JOBS[name] | {"watermark": "never()"})'
PROGRAMS = {
    "in memory": f"{NEVER}.write(source, out, threads=threads)",
    "spilled": f"{NEVER}.write(source, out, threads=threads, memory_limit=limit, spill=spill)",
    "DuckDB": """import duckdb
db = duckdb.connect(config={"memory_limit": f"{limit}B", "temp_directory": spill, "threads": threads})
db.sql("set preserve_insertion_order = false")
db.read_parquet(source).create_view("log")
db.sql(SQL[name]).write_parquet(out)""",
}
FRAME = """
import json, sys, time
from benchmarks.workloads import JOBS, SQL
from engine import Job
name, source, out, spill, limit, threads = json.loads(sys.argv[1])
start = time.perf_counter()
{}
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - start, int(peak) * 1024 / 1e6)
"""
ROUNDS = 2

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")


def measured(contender, name, source, folder, limit, threads):
    """Seconds, the peak in MB and the rows written; None if it runs out of memory."""
    arguments = json.dumps([name, *map(str, (source, folder / "out", folder / "spill")), limit, threads])
    folder.mkdir()
    command = [sys.executable, "-c", FRAME.format(PROGRAMS[contender]), arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    try:
        if "OutOfMemoryException" in done.stderr:
            return None
        assert done.returncode == 0, done.stderr
        rows = ds.dataset(folder / ("out" if contender == "DuckDB" else "out/windows")).count_rows()
        return *map(float, done.stdout.split()[-2:]), rows
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["many-keys", "session"])
def test_ten_times_the_limit(reference_file, tmp_path, peer_threads, name):
    job = Job(**JOBS[name] | {"watermark": "never()"})
    limit = max(each.stats.state_bytes for each in job.replay(reference_file)) // 10
    runs = {contender: [] for contender in PROGRAMS}
    for contender in [*PROGRAMS] * ROUNDS:
        runs[contender] += filter(
            None, [measured(contender, name, reference_file, tmp_path / "run", limit, peer_threads)]
        )
    best = {contender: min(each) for contender, each in runs.items() if each}
    assert len({rows for *_, rows in best.values()}) == 1
    cells = {f"{who}, {what}": run[at] for who, run in best.items() for at, what in enumerate(("s", "MB"))}
    ratios = {f"speed over {who}": run[0] / best["spilled"][0] for who, run in best.items() if who != "spilled"}
    scores.record("spill", workload=name, limit=limit / 1e6, **cells, **ratios)


def test_rocksdb_for_the_same_state(reference_log, tmp_path):
    """A batch's groups are read, added to and written back, and all are read in the end. The rest is left out."""
    rocksdict = pytest.importorskip("rocksdict")
    log = reference_log[:3_000_000]
    minutes, users = log["ts"].cast(pa.int64()).to_numpy() // 60_000, log["user"].to_numpy()
    names, state = np.column_stack([minutes, users]).astype(">i8").view("V16").ravel(), bytes(32)
    batches = [np.unique(names[start : start + 2**17]).tolist() for start in range(0, len(names), 2**17)]
    options, writing = rocksdict.Options(raw_mode=True), rocksdict.WriteOptions()
    options.set_compression_type(rocksdict.DBCompressionType.none())
    table = rocksdict.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    options.set_block_based_table_factory(table)
    writing.disable_wal = True
    store, start = rocksdict.Rdict(str(tmp_path / "rocksdb"), options), time.perf_counter()
    for keys in batches:
        changes = rocksdict.WriteBatch(raw_mode=True)
        for key, old in zip(keys, store.get(keys), strict=True):
            changes.put(key, old or state)
        store.write(changes, writing)
    groups, theirs = sum(1 for _ in store.values()), time.perf_counter() - start
    store.close()

    job = Job(**JOBS["many-keys"] | {"watermark": "never()"})
    limit = max(each.stats.state_bytes for each in job.replay(log)) // 10
    start = time.perf_counter()
    assert job.run(log, threads=1, memory_limit=limit, spill=tmp_path / "spill").stats.emitted == groups
    ours = time.perf_counter() - start
    scores.record("rocksdb", rows=len(log), RocksDB=theirs, Floodmark=ours, ratio=theirs / ours)


def test_a_checkpoint_after_a_small_change(tmp_path):
    keys, rng = 13_000_000, np.random.default_rng(0)
    job, saved, written = Job(**JOBS["many-keys"] | {"watermark": "bounded(1h)"}), tmp_path / "saved", []
    for night, count in enumerate([keys, keys // 100, keys // 100]):
        times = pa.array(np.zeros(count, np.int64), pa.timestamp("ms"))
        log = pa.table({"ts": times, "user": rng.permutation(keys)[:count], "amount": rng.random(count)})
        pq.write_table(log, tmp_path / f"{night}.parquet")
        before = set(saved.glob("*"))
        stats = job.write(tmp_path / f"{night}.parquet", tmp_path / "out", checkpoint=saved, finish=False)
        written.append(
            sum(path.stat().st_size for path in saved.iterdir() if path not in before or path.suffix == ".json")
        )
        scores.record(
            "increments",
            night=night,
            state=stats.state_bytes / 1e6,
            MB=written[-1] / 1e6,
            share=written[-1] / written[0],
        )
    shutil.rmtree(saved)
