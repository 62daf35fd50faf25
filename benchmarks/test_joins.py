"""Joins against Polars, DuckDB and DataFusion: speed from memory, and peak memory from Parquet to Parquet."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import datafusion
import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from benchmarks import scores
from benchmarks.join_workloads import JOINS, MOST_REPEATING_ROWS, SQL, WAITS, make_logs, polars_join
from engine import Join

PROGRAMS = {
    "Floodmark": "from engine import Join; Join(**JOINS[name]).write(left, right, out, threads=int(threads))",
    "Polars": "import polars; polars_join(name, *map(polars.scan_parquet, (left, right))).sink_parquet(out)",
    "DuckDB": """import duckdb; duckdb.sql(f"set threads = {threads}")
l, r = map(duckdb.read_parquet, (left, right)); duckdb.sql(SQL[name]).write_parquet(out)""",
}
FRAME = """
import sys
from benchmarks.join_workloads import JOINS, SQL, polars_join
name, left, right, out, threads = sys.argv[1:]
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(scope="module", params=JOINS)
def named_logs(request):
    name, rows = request.param, request.config.getoption("--rows")
    return name, make_logs(name, min(rows, MOST_REPEATING_ROWS) if name == "repeating" else rows)


def answer(connection, name, logs):
    for table, log in zip("lr", logs, strict=True):
        connection.register(table, log)
    return connection.sql(SQL[name]).to_arrow_table()


def test_speed(benchmark, named_logs, peer_threads):
    name, logs = named_logs
    join, connection = Join(**JOINS[name]), duckdb.connect(config={"threads": peer_threads})
    plan = polars_join(name, *(pl.from_arrow(log).lazy() for log in logs))
    rivals = {
        "Polars": partial(plan.collect, engine="in-memory"),
        "Polars streaming": partial(plan.collect, engine="streaming"),
        "DuckDB": partial(answer, connection, name, logs),
    }
    if name in WAITS:  # DataFusion has no as-of join.
        session = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(peer_threads))
        for table, batches in zip("lr", (log.to_batches(8192) for log in logs), strict=True):
            session.register_record_batches(table, [batches[start::peer_threads] for start in range(peer_threads)])
        rivals["DataFusion"] = lambda: session.sql(SQL[name]).collect()
    ours, times = scores.race(benchmark, lambda: join.run(*logs, threads=peer_threads), rivals)

    result = join.run(*logs, threads=peer_threads)
    lates = (side.late["_row"].to_numpy() for side in (result.left, result.right))
    kept = [log.filter(~np.isin(np.arange(len(log)), late)) for log, late in zip(logs, lates, strict=True)]
    both = result.joined, answer(connection, name, kept)
    assert_frame_equal(*(pl.from_arrow(each).sort("ts", "ts_right") for each in both))
    best = {"Floodmark": ours, "Polars": min(times["Polars"], times["Polars streaming"]), "DuckDB": times["DuckDB"]}
    if "DataFusion" in times:
        best["DataFusion"] = times["DataFusion"]
    speeds = {each: sum(map(len, logs)) / 1e6 / seconds for each, seconds in best.items()}
    scores.record(f"joins-{peer_threads}", join=name, **speeds, ratio=min(times.values()) / ours)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_memory(named_logs, peer_threads, tmp_path):
    name, logs = named_logs
    paths = [tmp_path / "left.parquet", tmp_path / "right.parquet"]
    for log, path in zip(logs, paths, strict=True):
        pq.write_table(log, path)
    peaks = {}
    for contender, program in PROGRAMS.items():
        command = [sys.executable, "-c", FRAME.format(program), name, *paths, tmp_path / contender, str(peer_threads)]
        peaks[contender] = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()[-1]) * 1024 / 1e6
    assert pq.read_table(tmp_path / "Floodmark" / "joined").num_rows > 0.9 * len(logs[0])
    ratio = peaks["Floodmark"] / min(peaks["Polars"], peaks["DuckDB"])
    scores.record(f"join-memory-{peer_threads}", join=name, **peaks, ratio=ratio)
