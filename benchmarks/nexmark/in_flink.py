"""The queries as Flink SQL, with the windows and time bounds that ours have, so that each result comes once."""

import subprocess
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from benchmarks.nexmark.generator import SIDE_KEYS
from benchmarks.nexmark.queries import SQL_COUNTS, SQL_DISTINCT

BOUNDS = "window_start, window_end"
NEAR = "between {0}.ts - interval '10' second and {0}.ts + interval '10' second"
OPEN_BIDS = """open_bids as (select a.id, a.category, a.ts, b.bidder, b.price, b.event from auction a join bid b
    on a.id = b.auction and b.ts between a.ts and a.ts + interval '1' second
    where cast(b.ts as timestamp(3)) <= a.expires)"""


def tumble(table, size="'10' second", time="ts"):
    return f"table(tumble(table {table}, descriptor({time}), interval {size}))"


def best(columns, rows, per, order, most=1):
    ranked = f"select *, row_number() over (partition by {BOUNDS}{per} order by {order}) as place from {rows}"
    return f"select {columns} from ({ranked}) where place <= {most}"


DAYS = tumble("bid", "'1' day")
SQL = {
    "q3": f"""select name, city, state, a.id from auction a join person p on a.seller = p.id
        and p.ts {NEAR.format("a")}
        where category = 10 and state in ('OR', 'ID', 'CA')""",
    "q4": f"""with {OPEN_BIDS}, closed as (select category, max(price) as final_price, window_time as ts
        from {tumble("open_bids")} group by id, category, {BOUNDS}, window_time)
        select category, avg(cast(final_price as double)) from {tumble("closed", "'1' day")}
        group by category, {BOUNDS}""",
    "q5": f"""with counts as (select {BOUNDS}, auction, count(*) as n
        from table(hop(table bid, descriptor(ts), interval '2' second, interval '10' second))
        group by auction, {BOUNDS})
        select c.window_start, auction, n from counts c
        join (select {BOUNDS}, max(n) as most from counts group by {BOUNDS}) m
        on c.window_start = m.window_start and c.window_end = m.window_end and n = most""",
    "q7": best("window_start, price, auction, bidder", tumble("bid"), "", "price desc"),
    "q8": f"""select p.id, name, p.window_start from (select * from {tumble("person")}) p
        join (select seller, {BOUNDS} from {tumble("auction")} group by seller, {BOUNDS}) a
        on p.id = a.seller and p.window_start = a.window_start and p.window_end = a.window_end""",
    "q9": f"with {OPEN_BIDS} " + best("id, price, bidder", tumble("open_bids"), ", id", "price desc, event"),
    "q11": f"""select bidder, count(*), {BOUNDS}
        from table(session(table bid partition by bidder, descriptor(ts), interval '10' second))
        group by bidder, {BOUNDS}""",
    "q12": f"select bidder, count(*), window_start from {tumble('bid_seen', time='seen')} group by bidder, {BOUNDS}",
    "q13": f"""select auction, bidder, price, at_time, label
        from (select auction, bidder, price, cast(ts as timestamp(3)) as at_time from bid)
        join (select slot, label from side) on mod(auction, {SIDE_KEYS}) = slot""",
    "q15": f"select window_start, {SQL_COUNTS}, {SQL_DISTINCT} from {DAYS} group by {BOUNDS}",
    "q16": f"""select channel, window_start, max(cast(ts as timestamp(3))), {SQL_COUNTS}, {SQL_DISTINCT}
        from {DAYS} group by channel, {BOUNDS}""",
    "q17": f"""select auction, window_start, {SQL_COUNTS},
        min(price), max(price), avg(cast(price as double)), sum(price)
        from {DAYS} group by auction, {BOUNDS}""",
    "q18": best("bidder, auction, price", DAYS, ", bidder, auction", "event desc"),
    "q19": best("auction, event, price, place", DAYS, ", auction", "price desc, event", 10),
    "q20": f"""select auction, bidder, price, b.ts, item, seller from bid b join auction a on b.auction = a.id
        and a.ts {NEAR.format("b")} where category = 10""",
}


def run_in_flink(classpath, classes, tables, folder, rounds):
    """By query, its answer and its best time. All run in one JVM."""
    source = Path(__file__).with_name("FlinkNexmark.java")
    for name, table in tables.items():
        kinds = [f"{field.name}:{str(field.type).partition('[')[0]}" for field in table.schema]
        columns = [each.cast(pa.int64()) if pa.types.is_timestamp(each.type) else each for each in table.columns]
        csv.write_csv(pa.table(columns, kinds), folder / f"{name}.csv", csv.WriteOptions(quoting_style="none"))
    for name, sql in SQL.items():
        (folder / f"{name}.sql").write_text(sql)
    java = ["java", "-Xms6g", "-Xmx6g", "-XX:+UseParallelGC", "-cp", classpath]
    subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", classpath, "-d", classes, source], check=True)
    subprocess.run([*java, "FlinkNexmark", folder, str(rounds), *SQL], check=True)
    unnamed = csv.ReadOptions(autogenerate_column_names=True)
    return {
        name: (csv.read_csv(folder / f"{name}.answer", unnamed), float((folder / f"{name}.seconds").read_text()))
        for name in SQL
    }
