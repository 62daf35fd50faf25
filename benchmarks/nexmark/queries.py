"""Each query as a job, a join or a flow, and as DuckDB's SQL, which gives the expected answer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars.testing import assert_frame_equal

from benchmarks.nexmark.generator import SIDE_KEYS
from engine import Flow, Job, Join, Side

TIME = {"time": "ts", "watermark": "bounded(4s)"}
BANDS = {"low": "price < 10000", "middle": "price >= 10000 and price < 1000000", "high": "price >= 1000000"}
COUNTS = {"bids": "count()"} | {f"{band}_bids": f"count(where={test})" for band, test in BANDS.items()}
DISTINCT = {
    f"{band}_{column}s": f"count_distinct({column}{f', where={test}' if test else ''})"
    for column in ("bidder", "auction")
    for band, test in {"all": None, **BANDS}.items()
}
PRICES = {name: f"{name}(price)" for name in ("min", "max", "mean", "sum")}
SQL_COUNTS = ", ".join(["count(*)", *(f"count(*) filter (where {test})" for test in BANDS.values())])
SQL_DISTINCT = ", ".join(
    f"count(distinct {column}){f' filter (where {test})' if test else ''}"
    for column in ("bidder", "auction")
    for test in (None, *BANDS.values())
)
OPEN_BIDS = "auction a join bid b on a.id = b.auction and b.ts between a.ts and a.expires"
DAY, TEN_SECONDS = "time_bucket(interval 1 day, {})", "time_bucket(interval 10 second, {})"


class Query(NamedTuple):
    job: Job | Join | Flow
    tables: str
    columns: str
    """Of the job's results, in the order of the SQL's."""
    sql: str
    reshape: Callable = lambda rows: rows
    """Brings the results to the form that the SQL gives. Its time counts."""

    def run(self, tables, threads):
        if isinstance(self.job, Flow):
            logs = {name: tables[name] for name in self.tables.split()}
            return self.job.run(logs, threads=threads).rows.select(self.columns.split())
        result = self.job.run(*(tables[name] for name in self.tables.split()), threads=threads)
        rows = getattr(result, "joined" if hasattr(result, "joined") else "windows")
        return self.reshape(rows).select(self.columns.split())


def side(key, keep, **options):
    return Side(**TIME, key=key, keep=keep.split(), **options)


def daily(key, aggregates, **options):
    return Job(**TIME, key=key, window="tumbling(1d)", aggregates=aggregates, **options)


def one_row_a_bid(auctions):
    """Unnest the lists of each auction's best bids, and number those bids from 1."""
    lengths = pc.list_value_length(auctions["event"]).to_numpy()
    places = np.arange(1, lengths.sum() + 1) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    bids = {name: pc.list_flatten(auctions[name]) for name in ("event", "offer")}
    return pa.table({"auction": np.repeat(auctions["auction"].to_numpy(), lengths), **bids, "place": places})


open_bids = Join(
    side("id", "category"), side("auction", "bidder price"), "interval(0s, 1s)", condition="right.ts <= expires"
)
QUERIES = {
    "q3": Query(
        Join(
            side("seller", "id", where="category == 10"),
            side("id", "name city state", where="state in ('OR', 'ID', 'CA')"),
            "interval(-10s, 10s)",
        ),
        "auction person",
        "name city state id",
        """select name, city, state, a.id from auction a join person p on a.seller = p.id
        and p.ts between a.ts - interval 10 second and a.ts + interval 10 second
        where category = 10 and state in ('OR', 'ID', 'CA')""",
    ),
    "q4": Query(
        open_bids.then(key=["id", "category"], window="tumbling(10s)", aggregates={"final": "max(price)"}).then(
            key="category", window="tumbling(1d)", aggregates={"mean": "mean(final)"}
        ),
        "auction bid",
        "category mean",
        f"select category, avg(final) from (select id, category, max(price) as final from {OPEN_BIDS} group by all) "
        "group by all",
    ),
    "q5": Query(
        Job(**TIME, key="auction", window="sliding(10s, 2s)", rank="top(1, by=count, ties=true)"),
        "bid",
        "window_start auction count",
        """with panes as (select time_bucket(interval 2 second, ts) pane, auction, count(*) n from bid group by all)
        select pane - to_seconds(back) w, auction, sum(n)::bigint total from panes, range(0, 10, 2) t(back)
        group by 1, 2 qualify total = max(total) over (partition by w)""",
    ),
    "q7": Query(
        Job(
            **TIME,
            window="tumbling(10s)",
            aggregates={"top": "max(price)", "lot": "max_by(auction, price)", "winner": "max_by(bidder, price)"},
        ),
        "bid",
        "window_start top lot winner",
        f"select {TEN_SECONDS.format('ts')}, max(price), arg_max(auction, price), arg_max(bidder, price) "
        "from bid group by all",
    ),
    "q8": Query(
        Join(side("id", "name"), side("seller", ""), "tumbling(10s)", how="semi"),
        "person auction",
        "id name window_start",
        f"select p.id, name, {TEN_SECONDS.format('p.ts')} from person p semi join auction a "
        f"on p.id = a.seller and {TEN_SECONDS.format('p.ts')} = {TEN_SECONDS.format('a.ts')}",
    ),
    "q9": Query(
        open_bids.then(
            key="id", window="tumbling(10s)", aggregates={"top": "max(price)", "winner": "max_by(bidder, price)"}
        ),
        "auction bid",
        "id top winner",
        f"select id, max(price), arg_max(bidder, price * 1000000000 - event) from {OPEN_BIDS} group by all",
    ),
    "q11": Query(
        Job(**TIME, key="bidder", window="session(10s)"),
        "bid",
        "bidder count window_start window_end",
        """with marked as (select bidder, ts, coalesce(ts - lag(ts) over w > interval 10 second, true)::int opens
            from bid window w as (partition by bidder order by ts)),
        numbered as (select *, sum(opens) over (partition by bidder order by ts) number from marked)
        select bidder, count(*), min(ts), max(ts) + interval 10 second from numbered group by bidder, number""",
    ),
    "q12": Query(
        Job(time="seen", watermark="monotonic()", key="bidder", window="tumbling(10s)"),
        "bid",
        "bidder count window_start",
        f"select bidder, count(*), {TEN_SECONDS.format('seen')} from bid group by all",
    ),
    "q13": Query(
        Join(
            side("slot", "auction bidder price ts", columns={"slot": f"auction % {SIDE_KEYS}"}),
            side("slot", "label"),
            "asof()",
        ),
        "bid side",
        "auction bidder price ts label",
        f"select auction, bidder, price, bid.ts, label from bid join side on auction % {SIDE_KEYS} = slot",
    ),
    "q15": Query(
        daily(None, COUNTS | DISTINCT),
        "bid",
        " ".join(["window_start", *COUNTS, *DISTINCT]),
        f"select {DAY.format('ts')}, {SQL_COUNTS}, {SQL_DISTINCT} from bid group by all",
    ),
    "q16": Query(
        daily("channel", {"latest": "max(ts)"} | COUNTS | DISTINCT),
        "bid",
        " ".join(["channel window_start latest", *COUNTS, *DISTINCT]),
        f"select channel, {DAY.format('ts')}, max(ts), {SQL_COUNTS}, {SQL_DISTINCT} from bid group by all",
    ),
    "q17": Query(
        daily("auction", COUNTS | PRICES),
        "bid",
        " ".join(["auction window_start", *COUNTS, *PRICES]),
        f"select auction, {DAY.format('ts')}, {SQL_COUNTS}, min(price), max(price), avg(price), sum(price)::bigint "
        "from bid group by all",
    ),
    "q18": Query(
        daily(["bidder", "auction"], {"latest": "last(price)"}),
        "bid",
        "bidder auction latest",
        "select bidder, auction, arg_max(price, event) from bid group by all",
    ),
    "q19": Query(
        daily("auction", {"event": "top_k(event, 10, by=price)", "offer": "top_k(price, 10)"}),
        "bid",
        "auction event offer place",
        "select auction, event, price, row_number() over (partition by auction order by price desc, event) place "
        "from bid qualify place <= 10",
        one_row_a_bid,
    ),
    "q20": Query(
        Join(
            side("auction", "bidder price ts"), side("id", "item seller", where="category == 10"), "interval(-10s, 10s)"
        ),
        "bid auction",
        "auction bidder price ts item seller",
        """select auction, bidder, price, b.ts, item, seller from bid b join auction a on b.auction = a.id
        and a.ts between b.ts - interval 10 second and b.ts + interval 10 second where category = 10""",
    ),
}

person, auction, bid = (Flow(name=name, **TIME) for name in ("person", "auction", "bid"))
QUERIES |= {
    "q1": Query(
        bid.columns({"euros": "price * 0.908"}).select("auction", "bidder", "euros", "ts"),
        "bid",
        "auction bidder euros ts",
        "select auction, bidder, price * 0.908::double, ts from bid",
    ),
    "q2": Query(
        bid.where("auction % 123 == 0").select("auction", "price"),
        "bid",
        "auction price",
        "select auction, price from bid where auction % 123 = 0",
    ),
    "q6": Query(
        auction.join(bid, key="id", right_key="auction", match="interval(0s, 1s)", condition="right.ts <= expires")
        .window("tumbling(10s)", key=["id", "seller"], aggregates={"final": "max(price)"})
        .rolling(key="seller", columns={"mean": "mean(final, rows=10)"})
        .select("seller", "id", "mean"),
        "auction bid",
        "seller id mean",
        "select seller, id, avg(final) over (partition by seller order by id rows 9 preceding) "
        f"from (select id, seller, max(price) as final from {OPEN_BIDS} group by all)",
    ),
    "q14": Query(
        bid.columns({"euros": "price * 0.908"})
        .where("1000000 < euros < 50000000")
        .columns({"part": "'day' if 8 <= hour(ts) <= 18 else 'other' if hour(ts) in (7, 19) else 'night'"})
        .select("auction", "bidder", "euros", "part", "ts"),
        "bid",
        "auction bidder euros part ts",
        """select auction, bidder, price * 0.908::double euros,
        case when hour(ts) between 8 and 18 then 'day' when hour(ts) in (7, 19) then 'other' else 'night' end, ts
        from bid where euros > 1000000 and euros < 50000000""",
    ),
    "q23": Query(
        bid.join(person, key="bidder", right_key="id", match="interval(-10s, 10s)", suffix="_person")
        .join(auction, key="auction", right_key="id", match="interval(-10s, 10s)", suffix="_auction")
        .select("event", "price", "name", "item"),
        "bid person auction",
        "event price name item",
        """select event, price, name, item from bid b
        join person p on b.bidder = p.id and p.ts between b.ts - interval 10 second and b.ts + interval 10 second
        join auction a on b.auction = a.id and a.ts between b.ts - interval 10 second and b.ts + interval 10 second""",
    ),
}


def assert_same_rows(table, expected):
    """Columns go by position, and times by their milliseconds."""

    def comparable(rows):
        rows = (
            rows
            if isinstance(rows, pl.DataFrame)
            else pl.from_arrow(rows.rename_columns([*map(str, range(rows.shape[1]))]))
        )
        rows = rows.with_columns(pl.selectors.datetime().dt.epoch("ms"), pl.selectors.decimal().cast(pl.Int64))
        rows.columns = [f"c{number}" for number in range(rows.width)]
        return rows.sort(rows.columns)

    assert len(expected) > 0
    assert_frame_equal(comparable(table), comparable(expected), check_dtypes=False)
