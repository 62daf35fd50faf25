"""Jobs that use the stages around the windows, against the same query in Polars and DuckDB, from memory."""

from functools import partial

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from benchmarks import peers, scores
from benchmarks.workloads import BASE, JOBS, TWO
from engine import Job

SHOPS = 10_000
AMOUNT, UNITS = pl.col("amount"), pl.col("units")
COUNT_AND_SUM = [pl.len(), AMOUNT.sum()]


def start(seconds):
    return f"epoch_ms(ts::timestamp) // {seconds}000 * {seconds}000 w"


def window(length):
    return pl.col("ts").dt.truncate(length)


@pytest.fixture(scope="module")
def log(reference_log):
    """One row in a hundred is a copy of one of the thousand before it."""
    rng, rows = np.random.default_rng(2), len(reference_log)
    more = {
        "id": rng.permutation(rows) * 7919,
        "units": rng.integers(1, 10, rows),
        "shop": rng.integers(0, SHOPS, rows) * 7919,
    }
    more["status"] = np.where(rng.random(rows) < 0.02, 503, 200)
    picks = np.arange(rows)
    picks = np.where(rng.random(rows) < 0.01, np.maximum(picks - rng.integers(1, 1000, rows), 0), picks)
    return pa.table(dict(zip(reference_log.column_names, reference_log.columns, strict=True)) | more).take(picks)


SHOP_TABLE = pa.table({"shop": np.arange(SHOPS) * 7919, "region": [f"region-{shop % 50}" for shop in range(SHOPS)]})
FEW = {**BASE, "key": "campaign", "window": "tumbling(10s)"}
QUERIES = {
    "weighted mean, filtered count": (
        {**FEW, "aggregates": {"price": "sum(amount * units) / sum(units)", "failed": "count(where=status >= 500)"}},
        ["campaign", "amount", "units", "status"],
        f"""select campaign, {start(10)}, sum(amount * units) / sum(units) price,
        count(*) filter (status >= 500) failed from log group by all""",
        lambda log: log.group_by("campaign", window("10s")).agg(
            (AMOUNT * UNITS).sum() / UNITS.sum(), (pl.col("status") >= 500).sum()
        ),
    ),
    "top 10 of a million keys": (
        {**BASE, "key": "user", "window": "tumbling(5m)", "aggregates": {"n": "count()"}, "rank": "top(10, by=n)"},
        ["user"],
        f"""from (select "user", {start(300)}, count(*) n from log group by all)
        qualify row_number() over (partition by w order by n desc, "user") <= 10""",
        lambda log: (
            log.group_by("user", window("5m"))
            .len()
            .group_by("ts")
            .agg(pl.all().top_k_by(["len", "user"], 10, reverse=[False, True]))
        ),
    ),
    "dedupe of 1 % repeats": (
        {**FEW, "aggregates": TWO, "dedupe": "id"},
        ["campaign", "id", "amount"],
        f"""select campaign, {start(10)}, count(*) n, sum(amount) total
        from (select distinct on (campaign, id) * from log) group by all""",
        lambda log: log.unique(["campaign", "id"]).group_by("campaign", window("10s")).agg(COUNT_AND_SUM),
    ),
    "lookup": (
        {**FEW, "aggregates": TWO, "key": "shop.region", "lookup": {"shop": SHOP_TABLE}},
        ["shop", "amount"],
        f"""select region "shop.region", {start(10)}, count(*) n, sum(amount) total
        from log left join shops using (shop) group by all""",
        lambda log: (
            log.join(pl.from_arrow(SHOP_TABLE).lazy(), "shop", "left")
            .group_by("region", window("10s"))
            .agg(COUNT_AND_SUM)
        ),
    ),
    "exact quantiles": (
        {**FEW, "aggregates": {"p50": "median(amount)", "p99": "quantile(amount, 0.99)"}},
        ["campaign", "amount"],
        f"""select campaign, w, q[1] p50, q[2] p99
        from (select campaign, {start(10)}, quantile_cont(amount, [0.5, 0.99]) q from log group by all)""",
        lambda log: log.group_by("campaign", window("10s")).agg(
            p50=AMOUNT.median(), p99=AMOUNT.quantile(0.99, "linear")
        ),
    ),
}


def answer(connection, sql, log):
    connection.register("log", log)
    connection.register("shops", SHOP_TABLE)
    return connection.sql(sql).to_arrow_table()


@pytest.mark.parametrize("name", QUERIES)
def test_pipeline(benchmark, log, peer_threads, name):
    options, columns, sql, query = QUERIES[name]
    log, job, connection = (
        log.select(["ts", *columns]),
        Job(**options),
        duckdb.connect(config={"threads": peer_threads}),
    )
    plan = query(pl.from_arrow(log).lazy())
    rivals = {
        "Polars": partial(plan.collect, engine="in-memory"),
        "Polars streaming": partial(plan.collect, engine="streaming"),
        "DuckDB": partial(answer, connection, sql, log),
    }
    ours, times = scores.race(benchmark, lambda: job.run(log, threads=peer_threads), rivals)

    late = job.run(log, threads=peer_threads).late["_row"].to_numpy()
    kept = log.filter(~np.isin(np.arange(len(log)), late))
    peers.assert_same_answer(job, log, answer(connection, sql, kept), peer_threads)
    best = {"Floodmark": ours, "Polars": min(times["Polars"], times["Polars streaming"]), "DuckDB": times["DuckDB"]}
    speeds = {each: len(log) / 1e6 / seconds for each, seconds in best.items()}
    scores.record(f"pipelines-{peer_threads}", query=name, **speeds, ratio=min(times.values()) / ours)


def test_then(benchmark, reference_log, peer_threads):
    first = Job(**JOBS["few-keys"] | {"window": "tumbling(1m)"})
    both = first.then(key="campaign", window="tumbling(1h)", aggregates={"n": "sum(n)", "peak": "max(total)"})
    alone = {"alone": lambda: first.run(reference_log, threads=peer_threads)}
    ours, times = scores.race(benchmark, lambda: both.run(reference_log, threads=peer_threads), {}, alone)
    result = both.run(reference_log)
    assert sum(result.windows["n"].to_pylist()) == result.stats.accepted
    scores.record(f"then-{peer_threads}", time_over_that_of_the_first_stage=ours / times["alone"])
