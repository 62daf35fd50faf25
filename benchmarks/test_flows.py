"""`rolling` and `sequence` against Polars and DuckDB: speed from memory, and peak memory from Parquet to Parquet."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from benchmarks import scores
from benchmarks.flow_workloads import NAMES, SQL, flow_of, make_log, polars_queries

PROGRAMS = {
    "Floodmark": "flow_of(name).write(source, out, threads=int(threads))",
    "Polars": "import polars; next(iter(polars_queries(name, polars.scan_parquet(source)).values())).sink_parquet(out)",
    "DuckDB": """import duckdb; duckdb.sql(f"set threads = {threads}")
log = duckdb.read_parquet(source); duckdb.sql(SQL[name]).write_parquet(out)""",
}
FRAME = """
import sys
from benchmarks.flow_workloads import SQL, flow_of, polars_queries
name, source, out, threads = sys.argv[1:]
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(scope="module", params=NAMES)
def named_log(request):
    return request.param, make_log(request.param, request.config.getoption("--rows"))


def assert_same_rows(ours, theirs):
    ours, theirs = pl.DataFrame(ours), pl.DataFrame(theirs)
    time = "ts" if "ts" in ours.columns else "view.ts"
    assert_frame_equal(ours.sort(time), theirs.select(ours.columns).sort(time), check_dtypes=False, rel_tol=1e-9)


def test_speed(benchmark, named_log, peer_threads):
    name, log = named_log
    flow, connection = flow_of(name), duckdb.connect(config={"threads": peer_threads})
    connection.register("log", log)
    rivals = {"DuckDB": lambda: connection.sql(SQL[name]).to_arrow_table()}
    for way, query in polars_queries(name, pl.from_arrow(log).lazy()).items():
        rivals |= {f"Polars, {way}, {each}": partial(query.collect, engine=each) for each in ("in-memory", "streaming")}
    ours, times = scores.race(benchmark, lambda: flow.run(log, threads=peer_threads), rivals)

    # The answers are compared on the start of the log, which is many frames long.
    start = log[:2_000_000]
    result = flow.run(start, threads=peer_threads)
    kept = start.filter(~np.isin(np.arange(len(start)), result.late["_row"].to_numpy()))
    connection.register("log", kept)
    assert_same_rows(result.rows, rivals["DuckDB"]())
    for query in polars_queries(name, pl.from_arrow(kept).lazy()).values():
        assert_same_rows(result.rows, query.collect())
    best = {"Floodmark": ours, "DuckDB": times.pop("DuckDB"), "Polars": min(times.values())}
    speeds = {each: len(log) / 1e6 / seconds for each, seconds in best.items()}
    scores.record(f"flows-{peer_threads}", flow=name, **speeds, ratio=min(best["Polars"], best["DuckDB"]) / ours)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_memory(named_log, peer_threads, tmp_path):
    (name, log), source, peaks = named_log, tmp_path / "log.parquet", {}
    pq.write_table(log, source)
    for contender, program in PROGRAMS.items():
        command = [sys.executable, "-c", FRAME.format(program), name, source, tmp_path / contender, str(peer_threads)]
        peaks[contender] = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()[-1]) * 1024 / 1e6
    written, expected = (
        pq.read_table(tmp_path / "Floodmark" / "rows", columns=[]),
        pq.read_metadata(tmp_path / "DuckDB"),
    )
    assert 0.99 * expected.num_rows < written.num_rows <= expected.num_rows
    ratio = peaks["Floodmark"] / min(peaks["Polars"], peaks["DuckDB"])
    scores.record(f"flow-memory-{peer_threads}", flow=name, **peaks, ratio=ratio)
