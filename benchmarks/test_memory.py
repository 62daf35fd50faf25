"""Peak memory from Parquet to Parquet. Each contender has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS, RATE

PROGRAMS = {
    "Floodmark": "from engine import Job; Job(**JOBS[name]).write(source, out)",
    "Floodmark with jemalloc": "from engine import Job; Job(**JOBS[name]).write(source, out)",
    "Polars": "import polars; polars_query(name, polars.scan_parquet(source)).sink_parquet(out)",
    "DuckDB": "import duckdb; duckdb.read_parquet(source).create_view('log'); duckdb.sql(SQL[name]).write_parquet(out)",
}
# `ru_maxrss` would count the parent's memory at the fork.
FRAME = """
import sys
from benchmarks.workloads import JOBS, SQL, polars_query
name, source, out = sys.argv[1:]
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")


def peak_megabytes(contender, name, source, out):
    command = [sys.executable, "-c", FRAME.format(PROGRAMS[contender]), name, source, out]
    env = os.environ | ({"ARROW_DEFAULT_MEMORY_POOL": "jemalloc"} if "jemalloc" in contender else {})
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env).split()[-1]) * 1024 / 1e6


@pytest.mark.parametrize("name", JOBS)
def test_against_the_peers(reference_file, tmp_path, name):
    peaks = {each: peak_megabytes(each, name, reference_file, tmp_path / each) for each in PROGRAMS}
    assert pq.read_table(tmp_path / "Floodmark" / "windows").num_rows
    scores.record("memory", workload=name, **peaks, ratio=peaks["Floodmark"] / min(peaks["Polars"], peaks["DuckDB"]))


def test_a_log_ten_times_as_long(reference_log, tmp_path):
    log = reference_log.select(["ts", "campaign", "amount"])
    for copies in (1, 10):
        path = tmp_path / "log.parquet"
        with pq.ParquetWriter(path, log.schema) as writer:
            for copy in range(copies):
                shift = pa.scalar(copy * len(log) * 1000 // RATE, pa.duration("ms"))
                writer.write_table(log.set_column(0, "ts", pc.add(log["ts"], shift)))
        peak = peak_megabytes("Floodmark", "few-keys", path, tmp_path / f"out{copies}")
        scores.record("length", rows=copies * len(log), MB=peak)
        path.unlink()


def test_keys_that_never_repeat(reference_log, tmp_path):
    log = reference_log.select(["ts", "amount"])
    keys = pc.utf8_lpad(pa.array(np.arange(len(log))).cast(pa.string()), 36, "0")
    for rows in (len(log) // 4, len(log)):
        pq.write_table(log.append_column("campaign", keys)[:rows], path := tmp_path / "log.parquet")
        peak = peak_megabytes("Floodmark", "few-keys", path, tmp_path / f"out{rows}")
        scores.record("new keys", rows=rows, MB=peak)
        path.unlink()
