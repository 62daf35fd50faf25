"""Three joins of two logs in arrival order, and each as its peers would write it."""

import numpy as np
import pyarrow as pa

from benchmarks.workloads import RATE

SIDE = {"time": "ts", "watermark": "bounded(5s)"}
JOINS = {
    "interval": {"left": SIDE | {"key": "id"}, "right": SIDE | {"key": "id"}, "match": "interval(0s, 1m)"},
    "asof": {"left": SIDE | {"key": "symbol"}, "right": SIDE | {"key": "symbol"}, "match": "asof()"},
    "repeating": {"left": SIDE | {"key": "symbol"}, "right": SIDE | {"key": "symbol"}, "match": "interval(0s, 1s)"},
}
WAITS = {"interval": ("id", 60), "repeating": ("symbol", 1)}
"""The key and the seconds of each interval join."""
MOST_REPEATING_ROWS = 150_000
"""The peers form every pair of a key's rows before they test the times, so their work grows with the square."""
SQL = {
    **{
        name: f"""select l.{key}, l.ts, l.amount, r.ts ts_right, r.amount amount_right
        from l join r on l.{key} = r.{key} and r.ts between l.ts and l.ts + interval '{seconds} seconds'"""
        for name, (key, seconds) in WAITS.items()
    },
    "asof": """select l.symbol, l.ts, l.amount, r.ts ts_right, r.amount amount_right
        from l asof join r on l.symbol = r.symbol and l.ts >= r.ts""",
}


def make_logs(name, rows, seed=0):
    """Orders and their payments, of which 95 % follow within the minute; or trades and quotes of 1,000 symbols.

    The as-of join gives each trade its last quote, and the join on repeating keys the ten or so of the next second.

    Times are microseconds, and no two of a log are equal. Delays are those of the reference log.
    """
    rng, spacing = np.random.default_rng(seed), 1_000_000 // RATE
    times = 1_700_000_000_000_000 + np.arange(rows) * spacing

    def log(times, key):
        order = np.argsort(times + rng.lognormal(np.log(200_000), 1.2, rows), kind="stable")
        amounts = rng.integers(1, 50_000, rows) / 100
        return pa.table({**key, "ts": pa.array(times, pa.timestamp("us")), "amount": amounts}).take(order)

    if name == "interval":
        ids = {"id": rng.permutation(rows) * 7919}
        return log(times, ids), log(times + rng.exponential(20_000_000, rows).astype(np.int64), ids)
    symbols = pa.array([f"symbol-{number:04}" for number in range(1000)])
    return tuple(log(times + offset, {"symbol": symbols.take(rng.integers(0, 1000, rows))}) for offset in (0, 37))


def polars_join(name, left, right):
    import polars as pl

    if name in WAITS:
        (key, seconds), waited = WAITS[name], pl.col("ts_right") - pl.col("ts")
        return left.join(right, key).filter(waited.is_between(pl.duration(), pl.duration(seconds=seconds)))
    settings = {"on": "ts", "by": "symbol", "coalesce": False, "check_sortedness": False}
    return left.sort("ts").join_asof(right.sort("ts"), **settings).drop_nulls("ts_right")
