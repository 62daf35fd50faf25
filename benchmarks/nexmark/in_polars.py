"""The queries as lazy frames."""

import polars as pl
from polars import col

from benchmarks.nexmark.generator import SIDE_KEYS

TEN_SECONDS = pl.duration(seconds=10, time_unit="ms")


def polars_queries(tables):
    person, auction, bid, side = (pl.from_arrow(tables[name]).lazy() for name in ("person", "auction", "bid", "side"))
    price, day, window = col("price"), col("ts").dt.truncate("1d").alias("day"), col("ts").dt.truncate("10s").alias("w")
    bands = [price < 10_000, price.is_between(10_000, 1_000_000, "left"), price >= 1_000_000]
    counts = [pl.len(), *(band.sum().alias(f"bids {n}") for n, band in enumerate(bands))]
    distinct = [
        values.n_unique().alias(f"{name} {n}")
        for name in ("bidder", "auction")
        for n, values in enumerate([col(name), *(col(name).filter(band) for band in bands)])
    ]
    near = (col("ts") - col("ts_right")).abs() <= TEN_SECONDS
    open_bids = auction.join(bid, left_on="id", right_on="auction").filter(col("ts_right").is_between("ts", "expires"))
    chosen = auction.filter(category=10)
    panes = bid.group_by(col("ts").dt.truncate("2s"), "auction").len()
    shifted = (panes.with_columns(col("ts") - pl.duration(seconds=back, time_unit="ms")) for back in range(0, 10, 2))
    opens = (col("ts").diff() > TEN_SECONDS).fill_null(True) | (col("bidder").diff() != 0)
    euros, hour = (price * 0.908).alias("euros"), col("ts").dt.hour()
    part = pl.when(hour.is_between(8, 18)).then(pl.lit("day")).when(hour.is_in([7, 19])).then(pl.lit("other"))
    return {
        "q1": bid.select("auction", "bidder", euros, "ts"),
        "q2": bid.filter(col("auction") % 123 == 0).select("auction", "price"),
        "q6": open_bids.group_by("id", "seller")
        .agg(price.max())
        .sort("id")
        .select("seller", "id", price.rolling_mean(10, min_samples=1).over("seller")),
        "q14": bid.filter(euros.is_between(1_000_000, 50_000_000, "none")).select(
            "auction", "bidder", euros, part.otherwise(pl.lit("night")), "ts"
        ),
        "q23": bid.join(person, left_on="bidder", right_on="id")
        .filter(near)
        .drop("ts_right")
        .join(auction, left_on="auction", right_on="id")
        .filter(near)
        .select("event", "price", "name", "item"),
        "q3": chosen.join(person.filter(col("state").is_in(["OR", "ID", "CA"])), left_on="seller", right_on="id")
        .filter(near)
        .select("name", "city", "state", "id"),
        "q4": open_bids.group_by("id", "category").agg(price.max()).group_by("category").agg(price.mean()),
        "q5": pl.concat(shifted).group_by("ts", "auction").sum().filter(col("len") == col("len").max().over("ts")),
        "q7": bid.group_by(window).agg(price.max(), col("auction", "bidder").get(price.arg_max())),
        "q8": person.select("id", "name", window).join(auction.select(window, id="seller"), ["id", "w"], "semi"),
        "q9": open_bids.group_by("id").agg(
            price.max(),
            col("bidder").filter(price == price.max()).sort_by(col("event").filter(price == price.max())).first(),
        ),
        "q11": bid.select("bidder", "ts")
        .sort("bidder", "ts")
        .group_by("bidder", opens.cum_sum().alias("number"))
        .agg(pl.len(), start=col("ts").min(), end=col("ts").max() + TEN_SECONDS)
        .drop("number"),
        "q12": bid.group_by("bidder", col("seen").dt.truncate("10s")).len().select("bidder", "len", "seen"),
        "q13": bid.with_columns(slot=col("auction") % SIDE_KEYS)
        .join(side, "slot")
        .select("auction", "bidder", "price", "ts", "label"),
        "q15": bid.group_by(day).agg(*counts, *distinct),
        "q16": bid.group_by("channel", day).agg(col("ts").max(), *counts, *distinct),
        "q17": bid.group_by("auction", day).agg(
            *counts, low=price.min(), high=price.max(), mean=price.mean(), total=price.sum()
        ),
        "q18": bid.group_by("bidder", "auction").agg(price.last()),
        "q19": bid.select(
            "auction", "event", "price", place=price.rank("ordinal", descending=True).over("auction")
        ).filter(col("place") <= 10),
        "q20": bid.join(chosen, left_on="auction", right_on="id")
        .filter(near)
        .select("auction", "bidder", "price", "ts", "item", "seller"),
    }
