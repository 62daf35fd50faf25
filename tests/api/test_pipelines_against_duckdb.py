"""On the rows that were not late, a pipeline equals DuckDB's SQL."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from engine import Job
from tests.compare import assert_same_windows, rows_of

ROWS = 20_000
SHOPS = pa.table(
    {"shop": range(0, 40, 2), "region": [f"region {n % 3}" for n in range(20)], "tax": np.arange(20) / 100}
)
WINDOW = "t // 60 * 60 * 1000000000 window_start, window_start + 60000000000 window_end"
BY_USER = f"SELECT user, {WINDOW}, count(*) n FROM log GROUP BY ALL"
CASES = {
    "expressions": (
        {
            "aggregates": {
                "n": "count()",
                "price": "sum(amount * units) / sum(units)",
                "dear": "count(where=amount > 90) / n",
            }
        },
        f"""SELECT user, {WINDOW}, count(*) n, sum(amount * units) / sum(units) price,
        count(*) FILTER (amount > 90) / n dear FROM log GROUP BY user, t // 60""",
    ),
    "orders": (
        {"aggregates": {"m": "median(amount)", "q": "quantile(units, 0.37)", "who": "max_by(shop, amount)"}},
        f"""SELECT user, {WINDOW}, median(amount) m, quantile_cont(units, 0.37) q, arg_max(shop, amount) who
        FROM log GROUP BY ALL""",
    ),
    "increase": (
        {"aggregates": {"rise": "increase(units)"}},
        f"""SELECT user, {WINDOW},
        coalesce(sum(CASE WHEN units < before THEN units ELSE units - before END), 0)::BIGINT rise
        FROM (SELECT *, lag(units) OVER (PARTITION BY user, t // 60 ORDER BY t, position) AS before FROM log)
        GROUP BY ALL""",
    ),
    "lookup": (
        {"key": "shop.region", "lookup": {"shop": SHOPS}, "aggregates": {"due": "sum(amount * shop.tax)"}},
        f"""SELECT region "shop.region", {WINDOW}, sum(amount * tax) due
        FROM log LEFT JOIN shops USING (shop) GROUP BY ALL""",
    ),
    "dedupe": (
        {"dedupe": ["shop", "units"], "dedupe_for": "1d", "aggregates": {"total": "sum(amount)"}},
        f"""SELECT user, {WINDOW}, sum(amount) total
        FROM (FROM log QUALIFY row_number() OVER (PARTITION BY user, shop, units ORDER BY position) = 1)
        GROUP BY ALL""",
    ),
    "fill": (
        {"fill": "150s"},
        f"""SELECT user, {WINDOW}, sum(n)::BIGINT n FROM (
            SELECT user, t, 1 n FROM log UNION ALL
            SELECT user, s, 0 FROM log JOIN range(0, 30000, 60) starts(s) ON s - 150 <= t AND t < s
            WHERE s <= (SELECT max(t) FROM log)) GROUP BY ALL""",
    ),
    "top": (
        {"rank": "top(4, by=n)"},
        f"""SELECT *, row_number() OVER (PARTITION BY window_end ORDER BY n DESC, user) _rank
        FROM ({BY_USER}) QUALIFY _rank <= 4""",
    ),
    "bottom with ties": (
        {"rank": "bottom(9, by=n, ties=true)", "having": "n > 1"},
        f"""SELECT *, rank() OVER (PARTITION BY window_end ORDER BY n) _rank
        FROM ({BY_USER}) WHERE n > 1 QUALIFY _rank <= 9""",
    ),
    "merge": (
        {
            "aggregates": {"shops": "count_distinct(shop)", "m": "median(amount)"},
            "then": {"window": "tumbling(1h)", "aggregates": {"shops": "merge(shops)", "m": "merge(m)"}},
        },
        """SELECT t // 3600 * 3600 * 1000000000 window_start, window_start + 3600000000000 window_end,
        count(DISTINCT shop) shops, median(amount) m FROM log GROUP BY t // 3600""",
    ),
}


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(5)
    times = np.arange(ROWS) + 500 - rng.exponential(15, ROWS).astype(np.int64)
    return pa.table(
        {
            "ts": pa.array(times, pa.timestamp("s")),
            "t": times,
            "position": np.arange(ROWS),
            "user": (60 * rng.random(ROWS) ** 3).astype(np.int64),
            "shop": rng.integers(0, 40, ROWS),
            "units": rng.integers(1, 9, ROWS),
            "amount": pa.array(rng.random(ROWS) * 100, mask=rng.random(ROWS) < 0.1),
        }
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_sql(log, name, threads, monkeypatch):
    monkeypatch.setattr("engine._graph.node.SPLIT_AT_GROUPS", 10)
    options, sql = CASES[name]
    base = {
        "time": "ts",
        "key": "user",
        "window": "tumbling(1m)",
        "watermark": "bounded(20s)",
        "aggregates": {"n": "count()"},
    }
    job = Job(**base | options)
    result = job.run(iter(log.to_batches(3000)), threads=threads)
    assert result.stats.late > 100
    with duckdb.connect() as connection:
        connection.register("log", log.filter(~np.isin(np.arange(ROWS), result.late["_row"].to_numpy())))
        connection.register("shops", SHOPS)
        expected = connection.sql(f"FROM ({sql}) ORDER BY window_end").to_arrow_table()
    assert_same_windows(job, rows_of(result.windows), rows_of(expected))
