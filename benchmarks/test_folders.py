"""Folders of many files: one shaped like a real log, and one of which `where` wants a hundredth."""

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from benchmarks import peers, scores
from benchmarks.floors import reading_alone
from benchmarks.workloads import BASE, JOBS, TWO, make_log, make_real_shaped_log
from engine import Job

FILE_ROWS, DAY_ROWS = 20_000, 500_000
WRITERS = {
    "pyarrow": lambda table, path: pq.write_table(table, path, compression="zstd"),
    "Polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "DuckDB": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
}


@pytest.fixture(scope="module")
def real_shaped_log(request):
    return make_real_shaped_log(request.config.getoption("--rows"))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_real_shaped_log(benchmark, real_shaped_log, tmp_path, peer_threads, writer):
    log = real_shaped_log
    for start in range(0, len(log), FILE_ROWS):
        WRITERS[writer](log[start : start + FILE_ROWS], tmp_path / f"{start:09}.parquet")
    job = Job(**BASE, key="device", window="tumbling(1m)", aggregates=TWO)
    sql = "select device, {} w, count(*) n, sum(amount) total from log group by all"
    duckdb_sql = sql.format("epoch_us(ts) // 60000000 * 60000")

    def query(frame):
        return frame.group_by("device", pl.col("ts").dt.truncate("1m")).agg(pl.len(), pl.col("amount").sum())

    rivals = peers.contenders(None, duckdb_sql, tmp_path, peer_threads, query, sql.format("date_trunc('minute', ts)"))
    references = {"reading": reading_alone(tmp_path.iterdir(), log.column_names, peer_threads)}
    ours, times = scores.race(benchmark, lambda: job.run(tmp_path, threads=peer_threads), rivals, references)
    peers.assert_right(job, log, duckdb_sql, tmp_path, peer_threads)
    speeds = peers.speeds(len(log), ours, times)
    scores.record(f"real-shaped-{peer_threads}", writer=writer, **speeds, over_reading=ours / times["reading"])


@pytest.fixture(scope="module")
def hundred_days(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("days"), make_log(DAY_ROWS).select(["ts", "campaign", "amount"])
    for day in range(100):
        (folder / f"day={day}").mkdir()
        times = pc.add(log["ts"], pa.scalar(day * 86_400_000, pa.duration("ms")))
        pq.write_table(log.set_column(0, "ts", times), folder / f"day={day}" / "part.parquet")
    return folder


@pytest.mark.parametrize("where", ["day == 48", "'2024-01-01' <= ts < '2024-01-02'"])
def test_one_day_of_a_hundred(benchmark, hundred_days, peer_threads, where):
    whole = Job(**JOBS["few-keys"])
    job, references = whole.replace(where=where), {"whole": lambda: whole.run(hundred_days, threads=peer_threads)}
    ours, times = scores.race(benchmark, lambda: job.run(hundred_days, threads=peer_threads), {}, references)
    stats = job.run(hundred_days).stats
    assert (stats.rows, stats.filtered) == (100 * DAY_ROWS, 99 * DAY_ROWS)
    scores.record(f"skipping-{peer_threads}", where=where, share_of_the_whole=ours / times["whole"])
