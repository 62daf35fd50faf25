"""With no watermark, the engine is a batch query, and must equal DuckDB's."""

from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from engine import Job, StateError
from tests.compare import assert_same_windows, rows_of

ROWS = 2_000
MINUTE = 60 * 10**6

SESSIONS = """
    WITH reach AS (
        SELECT *, t + {gap} AS own_end,
            max(t + {gap}) OVER (
                PARTITION BY key ORDER BY t, position ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
        FROM log),
    numbered AS (
        SELECT *, count(*) FILTER (before IS NULL OR t > before) OVER (PARTITION BY key ORDER BY t, position) AS session
        FROM reach)
    SELECT *, min(t) OVER whole AS low, max(own_end) OVER whole AS high FROM numbered
    WINDOW whole AS (PARTITION BY key, session)"""


def joined_to(grid):
    return f"SELECT * FROM log JOIN ({grid}) ON low <= t AND t < high"


def calendar(unit):
    local = f"date_trunc('{unit}', timezone('Asia/Kolkata', ts))"
    low, high = (f"epoch_us(timezone('Asia/Kolkata', {wall}))" for wall in (local, f"{local} + INTERVAL 1 {unit}"))
    return f"SELECT *, {low} AS low, {high} AS high FROM log"


WINDOWS = {
    "tumbling(1h, offset=-15m)": joined_to(
        f"SELECT (60 * range - 15) * {MINUTE} AS low, low + 60 * {MINUTE}::BIGINT AS high FROM range(-50, 50)"
    ),
    "sliding(150m, 1h)": joined_to(
        f"SELECT 60 * range * {MINUTE} AS low, low + 150 * {MINUTE}::BIGINT AS high FROM range(-50, 50)"
    ),
    "sliding(20m, 1h)": joined_to(
        f"SELECT 60 * range * {MINUTE} AS low, low + 20 * {MINUTE}::BIGINT AS high FROM range(-50, 50)"
    ),
    "cumulative(6h, 2h)": joined_to(
        f"SELECT 360 * cycle * {MINUTE} AS low, low + 120 * step * {MINUTE} AS high "
        "FROM range(-9, 9) cycles(cycle), range(1, 4) steps(step)"
    ),
    "session(12m)": SESSIONS.format(gap=12 * MINUTE),
    "session(column=gap)": SESSIONS.format(gap="gap"),
    **{
        f"calendar({unit}, tz=Asia/Kolkata)": calendar(unit)
        for unit in ("hour", "day", "week", "month", "quarter", "year")
    },
}
OF_ANYTHING = {
    "count": "count({0})",
    "min": "min({0})",
    "max": "max({0})",
    "first": "first({0} ORDER BY t, position) FILTER ({0} IS NOT NULL)",
    "last": "last({0} ORDER BY t, position) FILTER ({0} IS NOT NULL)",
    "count_distinct": "count(DISTINCT {0})",
    "collect": "list({0} ORDER BY t, position) FILTER ({0} IS NOT NULL)",
}
OF_NUMBERS = {"sum": "sum({0})", "mean": "avg({0})"}
# DuckDB raises where the others give NaN.
OF_SPREAD = {
    name: f"CASE WHEN count({{0}}) > 1 AND bool_or(isnan({{0}})) THEN 'NaN' "
    f"ELSE {sql}({{0}}) FILTER (NOT isnan({{0}})) END"
    for name, sql in (("variance", "var_samp"), ("stddev", "stddev_samp"))
}
QUERIES = {"count()": "count(*)"} | {
    f"{name}({column})": sql.format(column)
    for functions, columns in (
        (OF_ANYTHING, ("small", "large", "unsigned", "real", "price", "text", "seen", "day", "flag")),
        (OF_NUMBERS, ("small", "large", "unsigned", "real", "price")),
        (OF_SPREAD, ("small", "large", "real", "price")),
    )
    for name, sql in functions.items()
    for column in columns
}


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(7)

    def with_nulls(values, kind=None):
        return pa.array(values, kind, mask=rng.random(ROWS) < 0.3)

    times = rng.integers(-1_500, 1_500, ROWS) * MINUTE
    return pa.table(
        {
            "ts": pa.array(times, pa.timestamp("us", "UTC")),
            "t": times,
            "position": np.arange(ROWS),
            "gap": rng.integers(1, 25, ROWS) * MINUTE,
            "key": with_nulls(rng.choice(["a", "b", "c"], ROWS)),
            "small": with_nulls(rng.integers(-128, 128, ROWS, np.int8)),
            "large": with_nulls(rng.integers(-(2**56), 2**56, ROWS)),
            "unsigned": with_nulls(rng.integers(0, 2**32, ROWS, np.uint32)),
            "real": with_nulls(np.where(rng.random(ROWS) < 0.02, np.nan, rng.normal(1e3, 1, ROWS))),
            "price": with_nulls(
                [Decimal(int(n)).scaleb(-4) for n in rng.integers(-(2**62), 2**62, ROWS)], pa.decimal128(24, 4)
            ),
            "text": with_nulls(rng.choice(["", "Zebra", "apple", "Äpfel", "a rather longer string"], ROWS)),
            "seen": with_nulls(rng.integers(-(10**15), 10**15, ROWS), pa.timestamp("us")),
            "day": with_nulls(rng.integers(-999, 999, ROWS, np.int32), pa.date32()),
            "flag": with_nulls(rng.random(ROWS) < 0.5),
        }
    )


@pytest.mark.parametrize("window", WINDOWS)
def test_every_aggregate_equals_duckdbs(log, window):
    job = Job(time="ts", key="key", window=window, time_unit="us", aggregates={text: text for text in QUERIES})
    with duckdb.connect() as connection:
        connection.register("log", log)
        expected = connection.sql(
            "SELECT key, make_timestamp(low) AS window_start, make_timestamp(high) AS window_end, "
            + ", ".join(f'{sql} AS "{text}"' for text, sql in QUERIES.items())
            + f" FROM ({WINDOWS[window]}) GROUP BY key, low, high ORDER BY high"
        ).to_arrow_table()
    assert len(expected) >= 4
    assert_same_windows(job, rows_of(job.run(log).windows), rows_of(expected))


def one_window(aggregate, values, batches=1):
    """Of a sliding window, so that partial results have to be merged."""
    times = pa.array(np.arange(len(values)) % 10, pa.timestamp("s"))
    table = pa.table({"ts": times, "v": values})
    job = Job(time="ts", window="sliding(10s, 5s)", aggregates={"result": aggregate})
    windows = job.run(table.to_batches(len(table) // batches)).windows
    return windows["result"][1].as_py()


def test_integer_sums_are_exact_though_they_pass_the_limit_on_the_way():
    top = 2**63 - 1
    assert one_window("sum(v)", [top, top, -top, -top, 5, top, top, -top, -top, 2]) == 7
    assert one_window("sum(v)", pa.array([2**63, 0, 0, 0, 0, 2**63 - 1], pa.uint64())) == 2**64 - 1
    assert one_window("mean(v)", [top] * 10) == pytest.approx(top)


@pytest.mark.parametrize(
    "values",
    [pa.array([2**62] * 10), pa.array([Decimal(10**38 - 1)] * 10, pa.decimal128(38, 0))],
    ids=["integer", "decimal"],
)
def test_a_sum_that_does_not_fit_is_an_error_that_names_the_window(values):
    with pytest.raises(StateError, match=r"19(69|70)"):
        one_window("sum(v)", values)


def test_variance_survives_a_large_mean():
    values = 1e9 + np.random.default_rng(1).normal(0, 1, 10_000)
    assert one_window("variance(v)", values, batches=7) == pytest.approx(np.var(values, ddof=1), rel=1e-6)


@pytest.mark.parametrize("kind", [pa.int64(), pa.float64(), pa.string()], ids=str)
@pytest.mark.parametrize("distinct", [10, 100, 1_000, 5_000, 20_000, 40_000, 200_000])
def test_approx_distinct_is_within_four_standard_errors(distinct, kind):
    values = pa.array(np.tile(np.arange(distinct) * 1024, 2)[:-1]).cast(kind)
    assert one_window("approx_distinct(v)", values, batches=3) == pytest.approx(distinct, rel=0.033 * (distinct > 100))


def test_approx_distinct_has_no_bias_and_about_the_stated_error():
    groups, distinct = 40, 30_000
    numbers = np.arange(groups * distinct)
    table = pa.table({"ts": pa.array(numbers * 0, pa.timestamp("s")), "key": numbers % groups, "v": numbers})
    job = Job(time="ts", key="key", window="tumbling(1s)", aggregates={"n": "approx_distinct(v)"})
    errors = job.run(table).windows["n"].to_numpy() / distinct - 1
    assert abs(errors.mean()) < 0.004
    assert errors.std() < 0.011


@pytest.mark.parametrize("q", [0, 0.01, 0.5, 0.99, 1])
@pytest.mark.parametrize("shape", ["latencies", "both signs", "wide", "mostly zero"])
def test_approx_quantile_is_within_one_percent(shape, q):
    rng = np.random.default_rng(3)
    values = {
        "latencies": rng.lognormal(3, 2, 20_001).astype(np.int64),
        "both signs": rng.normal(0, 100, 20_001),
        "wide": 10.0 ** rng.uniform(-30, 30, 20_001),
        "mostly zero": rng.normal(0, 1, 20_001) * (rng.random(20_001) < 0.1),
    }[shape]
    exact = np.quantile(values, q, method="inverted_cdf")
    assert one_window(f"approx_quantile(v, {q})", values, batches=3) == pytest.approx(exact, rel=0.010001, abs=0)
