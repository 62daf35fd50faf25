"""A rolling sum and maximum, and a funnel of three steps, over 20,000 keys; and each as its peers would write it."""

import numpy as np
import pyarrow as pa

from benchmarks.workloads import RATE

KEYS, KINDS = 20_000, ("view", "cart", "buy")
NAMES = ("rolling", "funnel")
SQL = {
    "rolling": """select ts, "user", amount, sum(amount) over frame total, max(amount) over frame highest from log
        window frame as (partition by "user" order by ts range interval '59999999 microseconds' preceding)""",
    "funnel": """with carts as (
            select *, min(ts) filter (kind = 'cart') over later cart, min(ts) filter (kind = 'buy') over later next_buy
            from log window later as (partition by "user" order by ts desc rows unbounded preceding)),
        buys as (
            select *, min(next_buy) filter (kind = 'cart') over later buy
            from carts window later as (partition by "user" order by ts desc rows unbounded preceding)),
        in_time as (
            select "user", ts "view.ts", if(cart <= ts + interval 1 minute, cart, null) "cart.ts",
                if(buy <= ts + interval 1 minute, buy, null) "buy.ts"
            from buys where kind = 'view')
        select *, 1 + ("cart.ts" is not null)::int + ("buy.ts" is not null)::int reached from in_time""",
}


def make_log(name, rows, seed=0):
    """Times are microseconds, and no two are equal. Delays are those of the reference log."""
    rng = np.random.default_rng(seed)
    times = 1_700_000_000_000_000 + np.arange(rows) * (1_000_000 // RATE)
    times = times[np.argsort(times + rng.lognormal(np.log(200_000), 1.2, rows), kind="stable")]
    users = pa.array([f"user-{number:05}" for number in range(KEYS)]).take(rng.integers(0, KEYS, rows))
    columns = {"ts": pa.array(times, pa.timestamp("us")), "user": users}
    if name == "rolling":
        return pa.table(columns | {"amount": rng.integers(1, 50_000, rows) / 100})
    return pa.table(columns | {"kind": pa.array(KINDS).take(rng.choice(3, rows, p=[0.6, 0.25, 0.15]))})


def flow_of(name):
    from engine import Flow

    log = Flow(time="ts", watermark="bounded(5s)")
    if name == "rolling":
        return log.rolling(key="user", columns={"total": "sum(amount, over=1m)", "highest": "max(amount, over=1m)"})
    funnel = log.sequence(key="user", steps={kind: f"kind == '{kind}'" for kind in KINDS}, within="1m")
    return funnel.select("user", *(f"{kind}.ts" for kind in KINDS), "reached")


def polars_queries(name, log):
    """The ways to write it, by name. Which is the fastest depends on the machine."""
    import polars as pl

    if name == "rolling":
        amount = pl.col("amount")
        total, highest = amount.rolling_sum_by("ts", "1m").over("user"), amount.rolling_max_by("ts", "1m").over("user")
        return {"over": log.sort("ts").with_columns(total=total, highest=highest)}

    def in_time(attempts):
        deadline = pl.col("view.ts") + pl.duration(minutes=1)
        cart, buy = (pl.when(pl.col(step) <= deadline).then(step) for step in ("cart.ts", "buy.ts"))
        return attempts.select("user", "view.ts", cart, buy, reached=1 + cart.is_not_null() + buy.is_not_null())

    def next_of(kind, times):
        return pl.when(pl.col("kind") == kind).then(times).backward_fill().over("user")

    ordered = log.sort("ts")
    views, carts, buys = (
        ordered.filter(pl.col("kind") == kind).select("user", pl.col("ts").alias(f"{kind}.ts")) for kind in KINDS
    )
    forward = {"by": "user", "strategy": "forward", "check_sortedness": False}
    carts = carts.join_asof(buys, left_on="cart.ts", right_on="buy.ts", **forward)
    filled = ordered.with_columns(next_of("cart", "ts").alias("cart.ts"), next_of("buy", "ts").alias("buy.ts"))
    filled = filled.with_columns(next_of("cart", "buy.ts").alias("buy.ts")).filter(pl.col("kind") == "view")
    # Filling would skip a cart with no later buy, but no cart after that one has a later buy either.
    return {
        "as-of joins": in_time(views.join_asof(carts, left_on="view.ts", right_on="cart.ts", **forward)),
        "filling": in_time(filled.rename({"ts": "view.ts"})),
    }
