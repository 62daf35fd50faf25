"""The workloads as Polars, DuckDB and DataFusion run them, and the check of our answer against theirs."""

from functools import partial

import datafusion
import duckdb
import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal

from benchmarks.workloads import for_datafusion, polars_query


def contenders(name, sql, source, threads, query=None, datafusion_sql=None):
    """Each peer starts from its own form of the data, which it gets before the clock starts."""
    connection = duckdb.connect(config={"threads": threads})
    session = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(threads))
    if isinstance(source, pa.Table):
        frame = pl.from_arrow(source).lazy()
        batches = source.to_batches(8192)
        session.register_record_batches("log", [batches[start::threads] for start in range(threads)])
        connection.register("log", source)
    else:
        frame = pl.scan_parquet(source)
        session.register_parquet("log", str(source))
        connection.read_parquet(str(source / "*" if source.is_dir() else source)).create_view("log")
    plan = (query or partial(polars_query, name))(frame)
    return {
        "Polars": partial(plan.collect, engine="in-memory"),
        "Polars streaming": partial(plan.collect, engine="streaming"),
        "DuckDB": lambda: connection.sql(sql).to_arrow_table(),
        "DataFusion": lambda: session.sql(datafusion_sql or for_datafusion(sql)).collect(),
    }


def speeds(rows, ours, times):
    """In million rows a second, with our ratio to the fastest peer."""
    best = {"Floodmark": ours, "Polars": min(times["Polars"], times["Polars streaming"])}
    best |= {name: times[name] for name in ("DuckDB", "DataFusion")}
    return {name: rows / 1e6 / each for name, each in best.items()} | {"ratio": min(list(best.values())[1:]) / ours}


def assert_same_answer(job, source, expected, threads):
    ours = pl.from_arrow(job.run(source, threads=threads).windows)
    ours = ours.with_columns(w=pl.col("window_start").dt.epoch("ms"))
    if job.emit != "final":
        ours = ours.unique([*job.key, "w"], keep="last", maintain_order=True)
    theirs = pl.from_arrow(expected)
    order = [*job.key, "w"]
    assert_frame_equal(ours.select(theirs.columns).sort(order), theirs.sort(order), check_dtypes=False, rel_tol=1e-9)


def assert_right(job, log, sql, source, threads):
    """Check the timed job itself against DuckDB's answer for the rows that were not late.

    A row may also miss only some of its sliding windows, or a session that has expired. Those jobs are checked with
    a bound that no row of the log exceeds.
    """
    if not str(job.window).startswith("tumbling"):
        times = pl.from_arrow(log["ts"]).cast(pl.Int64)
        job = job.replace(watermark=f"bounded({(times.cum_max() - times).max() + 1}ms)")
    late = job.run(source, threads=threads).late["_row"]
    kept = pl.from_arrow(log).with_row_index().filter(~pl.col("index").is_in(late.to_pylist()))
    with duckdb.connect() as connection:
        connection.register("log", kept.to_arrow())
        assert_same_answer(job, source, connection.sql(sql).to_arrow_table(), threads)
