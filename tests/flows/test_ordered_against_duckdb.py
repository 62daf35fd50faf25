"""`sort`, `rolling` and `sequence` give DuckDB's answers on the rows that were not late, however they are run."""

from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from engine import Flow
from engine._operators.time_buffer import TimeBuffer
from tests.folders import visible, write_files
from tests.pools import InProcess, standing_in
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")

LOG = Flow(time="ts", watermark="bounded(20s)")
BY_TIME, BY_ROW = "partition by k order by ts", "partition by k order by ts, id"
FRAMES = {
    "over=30s": f"{BY_TIME} range interval 29 second preceding",
    "over=30s, closed=both": f"{BY_TIME} range interval 30 second preceding",
    "over=30s, closed=left": f"{BY_TIME} range between interval 30 second preceding and interval 1 second preceding",
    "rows=5": f"{BY_ROW} rows 4 preceding",
    "rows=5, closed=left": f"{BY_ROW} rows between 5 preceding and 1 preceding",
    "closed=right": f"{BY_ROW} rows unbounded preceding",
    "closed=left": f"{BY_ROW} rows between unbounded preceding and 1 preceding",
}
CALLS = {
    "count({})": "count(*)",
    "sum(v, where=kind > 0, {})": "sum(v) filter (kind > 0)",
    "max(k, {})": "max(k)",
    "mean(v, {})": "avg(v)",
    "stddev(v, {})": "stddev_samp(v)",
    "count_distinct(v, {})": "count(distinct v)",
    "quantile(v, 0.25, {})": "quantile_cont(v, 0.25)",
    "max_by(v, id, {})": "arg_max(v, id)",
}
COLUMNS = {call.format(frame): f"{sql} over ({over})" for frame, over in FRAMES.items() for call, sql in CALLS.items()}
COLUMNS["v - lag(v, 2)"] = f"v - lag(v, 2) over ({BY_ROW})"


def next_row(kind, after):
    return f"""(select min(n) from ordered later
        where later.k is not distinct from attempts.k and later.n > attempts.{after} and later.kind = {kind})"""


FUNNEL = f"""with ordered as (select *, row_number() over (order by ts, id) n from kept),
    views as (select k, id, n, ts + interval 40 second deadline from ordered where kind = 0),
    carts as (select *, {next_row(1, "n")} cart, {next_row(3, "n")} quits from views attempts),
    buys as (select *, {next_row(2, "cart")} buy from carts attempts)
    select b.id, cart.id, buy.id, 1 + (cart.id is not null)::int + (buy.id is not null)::int,
        case when buy.id is not null then 'complete' when quits.id is not null then 'unless'
            when deadline < (select max(ts) from kept) then 'timeout' else 'end_of_input' end
    from buys b
    left join ordered quits on quits.n = b.quits and quits.ts <= deadline
    left join ordered cart on cart.n = b.cart and cart.ts <= deadline and b.cart < coalesce(b.quits, 1e9)
    left join ordered buy on buy.n = b.buy and buy.ts <= deadline and b.buy < coalesce(b.quits, 1e9)"""
QUERIES = {
    "sort": (LOG.sort().select("id"), "select id from kept order by ts, id"),
    "rolling": (
        LOG.rolling(key="k", columns={f"c{n}": each for n, each in enumerate(COLUMNS)}).select(
            "id", *(f"c{n}" for n in range(len(COLUMNS)))
        ),
        f"select id, {', '.join(COLUMNS.values())} from kept order by id",
    ),
    # The last rows of the log are dropped, and must still make attempts time out.
    "sequence": (
        LOG.where("kind < 4")
        .sequence(
            key="k", steps={"a": "kind == 0", "b": "kind == 1", "c": "kind == 2"}, within="40s", unless="kind == 3"
        )
        .select("a.id", "b.id", "c.id", "reached", "_ended"),
        f"{FUNNEL} order by 1",
    ),
}


@cache
def make_log(rows=900):
    random = np.random.default_rng(0)
    times = np.arange(rows) // 3 - random.choice([0, 5, 19, 30], rows, p=[0.5, 0.3, 0.15, 0.05])
    kinds = np.where(np.arange(rows) < rows - 45, random.choice(4, rows, p=[0.45, 0.3, 0.2, 0.05]), 4)
    return pa.table(
        {
            "id": np.arange(rows),
            "ts": pa.array(times, pa.timestamp("s")),
            "k": pa.array(
                np.char.add("user-", random.integers(0, 14, rows).astype(str)), mask=random.random(rows) < 0.05
            ),
            "v": pa.array(random.integers(-9, 10, rows), mask=random.random(rows) < 0.2),
            "kind": kinds,
        }
    )


@cache
def expected(name):
    times = make_log()["ts"].to_numpy().astype(np.int64)
    is_late = times < np.append(times[0], np.maximum.accumulate(times)[:-1]) - 20
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("kept", make_log().filter(~is_late))
        return connection.sql(QUERIES[name][1]).fetchall()


def assert_answer(name, rows):
    found = list(zip(*(each.to_pylist() for each in rows.columns), strict=True))
    assert len(found) == len(expected(name))
    for ours, theirs in zip(found if name == "sort" else sorted(found), expected(name), strict=True):
        assert all(abs(a - b) < 1e-9 if isinstance(b, float) else a == b for a, b in zip(ours, theirs, strict=True)), (
            ours
        )


def test_the_funnel_has_every_ending():
    assert {each[-1] for each in expected("sequence")} == {"complete", "unless", "timeout", "end_of_input"}


@pytest.mark.parametrize("name", QUERIES)
def test_on_threads(name, monkeypatch):
    monkeypatch.setattr("engine._graph.node._SPLIT_AT_BYTES", 1)
    assert_answer(name, QUERIES[name][0].run(make_log().to_batches(150), threads=3).rows)


@pytest.mark.parametrize("name", QUERIES)
def test_from_snapshots(name):
    flow, tables = QUERIES[name][0], []
    stream = flow.start()
    for batch in make_log().to_batches(300):
        tables.append(stream.push(batch).rows)
        stream = flow.restore(stream.snapshot(), threads=2)
    assert_answer(name, pa.concat_tables([*tables, stream.finish().rows]))


@pytest.mark.parametrize("name", QUERIES)
def test_spilled(name):
    with spilling(1 << 20) as limits:
        assert_answer(name, QUERIES[name][0].run(make_log().to_batches(300), threads=2, **limits).rows)


@pytest.mark.parametrize("spills", [False, True])
def test_a_sequence_on_ray_from_a_local_checkpoint(tmp_path, spills):
    flow, days = QUERIES["sequence"][0], write_files(tmp_path / "logs", make_log(), 3, 100)
    for files, ray in ((days[:1], None), (days, "auto")):
        with standing_in(InProcess(3), 200) as pool, spilling(1 << 20) if spills else nullcontext({}) as limits:
            flow.write(
                files, tmp_path / "out", checkpoint=tmp_path / "saved", finish=ray is not None, ray=ray, **limits
            )
    assert len(pool.results("own")) >= 3
    assert_answer("sequence", visible(tmp_path / "out", "rows"))


def test_rows_of_one_key_that_outgrow_the_memory_are_sorted_on_disk():
    random, count = np.random.default_rng(1), 200_000
    log = pa.table({"ts": pa.array(random.integers(0, count // 4, count), pa.timestamp("s")), "id": np.arange(count)})
    shelving = mock.patch.object(TimeBuffer, "shelve", autospec=True, side_effect=TimeBuffer.shelve)
    with spilling(1 << 20) as limits, shelving as shelve:
        rows = Flow(time="ts").sort().run(log.to_batches(20_000), **limits).rows
    assert shelve.call_count > 1
    assert rows == log.sort_by([("ts", "ascending"), ("id", "ascending")])


def test_text_is_computed_with_in_its_type(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("ts,took\n2024-03-01T00:00:00Z,9s\n2024-03-01T00:00:05Z,1m30s\n2024-03-01T00:00:07Z,2s\n")
    columns = {"total": "sum(took, rows=2)", "longest": "max(took)", "gap": "ts - lag(ts)", "slow": "lag(took) > '10s'"}
    rows = Flow(time="ts").rolling(columns=columns).select(*columns).run(path).rows.to_pylist()
    seconds = [[each.total_seconds() if isinstance(each, timedelta) else each for each in row.values()] for row in rows]
    assert seconds == [[9, 9, None, None], [99, 90, 5, False], [92, 90, 2, True]]
