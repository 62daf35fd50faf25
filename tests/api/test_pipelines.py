"""Pipelines on files, their errors, their memory, and the tools around them."""

import json
import pickle
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job, JobError, Lookup, StateError, doctor, testing, tune
from tests.cli.test_command import run
from tests.spec.test_functions import pointed_at

BASE = {"time": "ts", "time_unit": "s", "window": "tumbling(1m)"}


def saved_as(form, columns, folder):
    table = pa.table(columns)
    match form:
        case "csv":
            pl.from_arrow(table).write_csv(folder / "log.csv")
        case "jsonl":
            pl.from_arrow(table).write_ndjson(folder / "log.jsonl")
        case "parquet":
            pq.write_table(table, folder / "log.parquet")
        case _:
            forms = {"arrow": table, "dicts": table.to_pylist(), "polars": pl.from_arrow(table)}
            return (forms | {"pandas": pd.DataFrame(columns), "batches": iter(table.to_batches(1))})[form]
    return folder / f"log.{form}"


each_form = pytest.mark.parametrize(
    "form", ["csv", "jsonl", "parquet", "arrow", "dicts", "polars", "pandas", "batches"]
)


def values(result, *names):
    return sorted((tuple(row.values()) for row in result.windows.select(names).to_pylist()), key=repr)


@each_form
def test_an_argument_is_a_column_before_it_is_an_expression(form, tmp_path):
    job = Job(**BASE, key="a", aggregates={"total": "sum(a-b)"})
    with_it = saved_as(form, {"ts": [1, 2], "a": ["007", "x"], "b": ["y", "z"], "a-b": [5, 6]}, tmp_path)
    assert values(job.run(with_it), "a", "total") == [("007", 5), ("x", 6)]
    assert values(job.run(saved_as(form, {"ts": [1, 2], "a": [9, 9], "b": [1, 2]}, tmp_path)), "total") == [(15,)]


@each_form
def test_columns_and_lookups_use_each_other(form, tmp_path):
    (tmp_path / "shops.csv").write_text("Shop;region;unit-cost\n007;north;2\n8;south;3\n")
    job = Job(
        **BASE,
        key="shop.region.boss",
        columns={"due": "cost + n", "cost": "n * col('shop.unit-cost')", "shop": "int(code)", "n": "n * 100"},
        lookup={"shop.region": Lookup([{"name": "north", "boss": "N"}], on="name"), "shop": tmp_path / "shops.csv"},
        aggregates={"due": "sum(due)", "costs": "sum(shop.unit-cost)", "n": "sum(n)"},
    )
    log = saved_as(form, {"ts": [1, 2, 3], "code": ["7", "8", "9"], "n": [1, 2, 3]}, tmp_path)
    assert values(job.run(log), "shop.region.boss", "due", "costs", "n") == [("N", 3, 2, 100), (None, 8, 3, 500)]


@each_form
@pytest.mark.parametrize(
    ("options", "place"),
    [({"aggregates": {"x": "1 + sum(amount * untis)"}}, "untis"), ({"where": "amount > 1 and untis > 2"}, "untis")],
)
def test_a_wrong_name_is_pointed_at(form, options, place, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'units'") as caught:
        Job(**BASE, **options).run(saved_as(form, {"ts": [1], "amount": [2], "units": [3]}, tmp_path))
    assert pointed_at(caught.value) == place


def test_a_misspelt_name_is_not_blamed_on_its_parts():
    with pytest.raises(InputError, match=r"no column 'unit-prise'. Did you mean 'unit-price'"):
        Job(**BASE, aggregates={"x": "sum(unit-prise)"}).run({"ts": [1], "unit-price": [2]})


def test_a_saved_state_keeps_what_an_argument_meant(tmp_path):
    job = Job(**BASE, aggregates={"total": "sum(a-b)"})
    first, later = {"ts": [1], "a": [9], "b": [1]}, {"ts": [2], "a": [5], "b": [2], "a-b": [1000]}
    stream = job.start()
    stream.push(first)
    stream = job.restore(stream.snapshot())
    stream.push(later)
    assert values(stream.finish(), "total") == [(11,)]
    for number, rows in enumerate([first, later]):
        pl.DataFrame(rows).write_csv(tmp_path / f"{number}.csv")
        job.write(tmp_path / "*.csv", tmp_path / "out", checkpoint=tmp_path / "saved", finish=bool(number))
    assert pq.read_table(tmp_path / "out/windows")["total"].to_pylist() == [11]


def test_the_same_call_is_kept_once():
    def state_of(aggregates):
        stream = Job(**BASE, aggregates=aggregates).start()
        return stream.push({"ts": [1] * 1000, "v": range(1000)}).stats.state_bytes

    assert state_of({"a": "median(v*2, where=v>1)", "b": "1 + median(v * 2, where=(v > 1))"}) == state_of(
        {"a": "median(v * 2, where=v > 1)"}
    )


def test_a_cell_that_a_call_leaves_out_is_not_judged(tmp_path):
    (tmp_path / "log.csv").write_text("ts,kind,value\n1,heat,20\n2,door,open\n3,heat,22\n")
    job = Job(**BASE, aggregates={"heat": "mean(value, where=kind == 'heat')", "open": "count(where=value == 'open')"})
    assert values(job.run(tmp_path / "log.csv"), "heat", "open") == [(21, 1)]
    with pytest.raises(InputError, match=r"row 1 .* holds 'open'"):
        job.replace(aggregates={"all": "mean(value, where=ts > 1)"}).run(tmp_path / "log.csv")


def test_durations_and_times_as_text():
    log = {"ts": ["2025-03-01T10:00:01Z", "2025-03-01T10:00:09+00:00"], "took": ["1m", "90s"], "id": [1, 2]}
    aggregates = {"m": "median(took)", "slowest": "max_by(id, took)", "t": "min(ts, where=took > '1m') - window_start"}
    job = Job(time="ts", window="tumbling(1h)", aggregates=aggregates, dedupe="id", fill="1h")
    daily = job.then(window="calendar(day, tz=Asia/Tokyo)", aggregates={name: f"max({name})" for name in aggregates})
    stream = daily.start(pa.table(log).schema)
    stream.push(log)
    for result in (job.run(log), daily.run(log), stream.finish()):
        assert values(result, "m", "slowest", "t") == [(timedelta(seconds=75), 2, timedelta(seconds=9))]


@pytest.mark.parametrize(
    ("keys", "logged", "found"),
    [
        (pa.array([1, 300, -1]), pa.array([1, 44, 255], pa.uint8()), [0, None, None]),
        (pa.array([1.0, 2.5, None]), pa.array([1, 2, None]), [0, None, None]),
        (pa.array([2**64 - 1, 5, 2**40], pa.uint64()), pa.array([-1, 5, 2**40]), [None, 1, 2]),
        (pa.array([7, 8, 9]), pa.array(["7", "007", "9"]).dictionary_encode(), [0, None, 2]),
        (pa.array(["2025-01-01", None, None]), pa.array([datetime(2025, 1, 1).date()] * 3), [0, 0, 0]),
        (
            pa.array(["a" * 20, "b", ""], pa.large_string()),
            pa.array(["", "a" * 20, "c"], pa.string_view()),
            [2, 0, None],
        ),
        (pa.array([1, 2, 3]), pa.nulls(3), [None] * 3),
        (pa.array([1, 1000, 2]), pa.array([2, 0, 1], pa.decimal128(3, 1)), [2, None, 0]),
        (pa.array([3, 1, 2], pa.decimal128(3, 1)), pa.array([2, 0, 1]), [2, None, 1]),
        (pa.array([0, 86_401, 86_400], pa.timestamp("s")), pa.array([1, 0, 2], pa.date32()), [2, 0, None]),
    ],
)
def test_keys_match_by_value(keys, logged, found):
    job = Job(**BASE, key="ts", lookup={"k": pa.table({"k": keys, "row": [0, 1, 2]})}, aggregates={"row": "max(k.row)"})
    assert [row for _, row in values(job.run(pa.table({"ts": [1, 2, 3], "k": logged})), "ts", "row")] == found


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"shop": [1, 2, 1], "region": ["a", "b", "c"]}, "key 1 twice"),
        ({"id": [1], "region": ["a"]}, r"Lookup\(source, on="),
        ({"shop": [1], "regoin": ["a"]}, "Did you mean 'shop.regoin'"),
        ({"shop": ["one"], "region": ["a"]}, "cannot match the log's int64"),
        ("absent.csv", "lookup 'shop'.*absent.csv"),
    ],
)
def test_a_wrong_table_is_named(table, cause):
    with pytest.raises(InputError, match=cause):
        Job(**BASE, key="shop.region", lookup={"shop": table}).run({"ts": [1], "shop": [1]})


def test_a_table_may_change_between_calls(tmp_path):
    job = Job(**BASE, key="shop.region", lookup={"shop": tmp_path / "shops.csv"})
    stream = None
    for region in ("north", "south"):
        (tmp_path / "shops.csv").write_text(f"shop,region\n1,{region}\n")
        stream = job.start() if stream is None else pickle.loads(pickle.dumps(job)).restore(stream.snapshot())
        stream.push({"ts": [1], "shop": [1]})
    assert values(stream.finish(), "shop.region") == [("north",), ("south",)]


DAILY = {"window": "tumbling(1d)"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"aggregates": {"a": "b + 1", "b": "count()"}}, "Move that one up"),
        ({"aggregates": {"a": "amount / count()"}}, "inside a call"),
        ({"aggregates": {"a": "sum(max(v))"}}, "cannot take another"),
        ({"aggregates": {"a": "1 + summ(v)"}}, "Did you mean 'sum'"),
        ({"aggregates": {"a": "merge(b)"}}, "belongs in then"),
        ({"dedupe_for": "1h"}, "Set dedupe"),
        ({"dedupe": "id", "window": "session(1m)"}, "Set dedupe_for"),
        ({"fill": "1h", "window": "session(1m)"}, "sessions"),
        ({"fill": "100w"}, "1,008,000 windows"),
        ({"fill": "2w", "window": "cumulative(1d, 1s)"}, "1,209,600 windows"),
        ({"rank": "top(3, by=count)", "emit": "updates"}, "needs emit='final'"),
        ({"rank": "top(3, by=count)", "window": "session(1m)"}, "sessions differ"),
        ({"rank": "top(3, by=cuont)"}, "Did you mean 'count'"),
        ({"rank": "top(3, by=count, per=user)"}, "some of the key columns"),
        ({"rank": "top(0, by=count)"}, "whole number"),
        ({"lookup": {"shop": iter([])}}, "only once"),
        ({"lookup": {"shop": "a.csv"}, "columns": {"shop": "shop.parent"}}, "cycle"),
        ({"then": DAILY, "emit": "updates"}, "needs emit='final'"),
        ({"then": DAILY | {"watermark": "never()"}}, "belongs to the first stage"),
        ({"then": {"key": "count"}}, "needs the option window"),
        ({"then": DAILY | {"key": "user"}}, "'user' is none of them"),
        ({"then": DAILY | {"aggregates": {"n": "merge(count)"}}, "window": "sliding(1h, 1m)"}, "twice"),
        ({"then": DAILY | {"aggregates": {"n": "merge(n)"}}, "aggregates": {"n": "count() + 1"}}, "one call"),
        ({"then": [DAILY] * 17}, "16 stages"),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_is_built(options, cause):
    with pytest.raises(JobError, match=cause):
        Job(**BASE | options)


@pytest.mark.parametrize(
    "options",
    [{"dedupe": "id"}, {"key": "id", "fill": "3m"}, {"key": "id", "then": {"window": "session(1m)", "key": "id"}}],
)
def test_state_stays_flat_on_values_that_never_return(options):
    def peak(rows):
        ids = pa.array(np.arange(rows)).cast(pa.string())
        log = pa.table({"ts": np.arange(rows) // 10, "id": pa.compute.utf8_lpad(ids, 30, "0")})
        job = Job(**BASE, watermark="bounded(5s)", **options)
        return max(each.stats.state_bytes for each in job.replay(iter(log.to_batches(997)), threads=1))

    assert peak(200_000) < 1.3 * peak(20_000)


def test_tune_and_the_doctor_know_of_duplicates():
    rng = np.random.default_rng(3)
    times = np.arange(3000) - rng.integers(0, 20, 3000)
    picks = np.concatenate([np.arange(3000), np.arange(0, 2900, 3)])
    picks = picks[np.argsort(picks + 50 * (np.arange(len(picks)) >= 3000), kind="stable")]
    log = pa.table({"ts": times[picks], "id": picks, "shop": picks % 2})
    job = Job(
        **BASE,
        key="shop.region",
        watermark="monotonic()",
        lookup={"shop": {"shop": [0, 1], "region": ["a", "b"]}},
        dedupe="id",
        aggregates={"odd": "count(where=id % 2 == 1) / count()"},
        fill="5m",
        rank="top(1, by=odd)",
    ).then(window="tumbling(1h)")
    tuning = tune(job, log, ["monotonic()", "bounded(5s)"], max_loss=0)
    for row in tuning.table.to_pylist():
        assert row["late"] == job.replace(watermark=row["strategy"]).run(log).stats.late > 0
    assert tuning.smallest_bound.delay < timedelta(seconds=20)
    assert job.replace(watermark=tuning.smallest_bound).run(log).stats.late == 0
    assert doctor(job, log).stats.late == job.run(log).stats.late


def test_the_command_takes_every_stage(tmp_path):
    (tmp_path / "log.csv").write_text("ts,id,shop\n1,1,7\n1,1,7\n2,2,8\n3,3,8\n130,4,7\n")
    (tmp_path / "shops.csv").write_text("code,region\n7,north\n8,south\n")
    flags = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(1m)", "--key", "shop.region", "--dedupe", "id"]
    flags += ["--lookup", f"shop={tmp_path}/shops.csv", "--lookup-on", "shop=code", "--fill", "1m"]
    flags += ["--rank", "top(1, by=count)", "--format", "jsonl"]
    flags += ["--then", 'window="tumbling(1h)", aggregates={tops="collect(shop.region)"}']
    assert json.loads(run(tmp_path / "log.csv", *flags).stdout)["tops"] == ["south", "north", "north"]


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (pa.array([1], pa.duration("s")), pa.array([1], pa.duration("ms"))),
        (pa.array([Decimal("1.5")]), pa.array([Decimal("1.50")])),
    ],
)
def test_a_looked_up_column_must_keep_its_type(first, then):
    def job(costs):
        return Job(**BASE, lookup={"k": pa.table({"k": [1], "cost": costs})}, aggregates={"due": "sum(k.cost)"})

    stream = job(first).start()
    stream.push(pa.table({"ts": [1], "k": [1]}))
    with pytest.raises(StateError, match=r"^The looked-up column 'k.cost' had the type"):
        job(then).restore(stream.snapshot())


@pytest.mark.parametrize("with_a_word", [False, True])
@pytest.mark.parametrize(
    ("table", "logged", "found"),
    [(["007", "8.0", "9"], ["7", "8", "9"], [None, 1, 2]), (["7", "8", "9"], ["7.0", "8.0", "09"], [0, 1, None])],
)
def test_a_key_in_a_text_file_matches_the_same_whatever_its_neighbours(table, logged, found, with_a_word, tmp_path):
    (tmp_path / "table.csv").write_text("k,n\n" + "".join(f"{key},{n}\n" for n, key in enumerate(table)))
    rows = [*logged, *["word"] * with_a_word]
    (tmp_path / "log.csv").write_text("ts,k\n" + "".join(f"{60 * n},{key}\n" for n, key in enumerate(rows)))
    job = Job(**BASE, lookup={"k": tmp_path / "table.csv"}, aggregates={"n": "max(k.n)"})
    assert job.run(tmp_path / "log.csv").windows["n"].to_pylist()[:3] == found


def test_a_lookup_reads_only_the_columns_that_it_needs():
    table = pd.DataFrame({"k": [1, 2], "n": [5, 6], "notes": [1, "mixed"]})
    job = Job(**BASE, lookup={"k": table}, aggregates={"n": "sum(k.n)"})
    assert values(job.run(pa.table({"ts": [1, 2], "k": [1, 2]})), "n") == [(11,)]


def test_a_copy_of_a_text_column_keeps_its_spellings_apart(tmp_path):
    (tmp_path / "log.csv").write_text("ts,version\n1,1.10\n2,1.1\n")
    job = Job(**BASE, columns={"v": "version"}, key="v", dedupe="v")
    assert values(job.run(tmp_path / "log.csv"), "v", "count") == [("1.1", 1), ("1.10", 1)]


def test_a_key_that_having_compares_with_a_number_is_one(tmp_path):
    (tmp_path / "log.csv").write_text("ts,level\n1,9.5\n2,10.5\n")
    assert values(Job(**BASE, key="level", having="level > 10").run(tmp_path / "log.csv"), "level") == [(10.5,)]


@pytest.mark.parametrize("condition", ["v != 'x' and int(v) > 1", "not (v == 'x' or int(v) <= 1)"])
def test_and_and_or_guard_what_follows_them(condition):
    job = Job(**BASE, aggregates={"n": f"count(where={condition})"})
    assert values(job.run(pa.table({"ts": [1, 2, 3], "v": ["x", "1", "2"]})), "n") == [(1,)]


def test_a_script_shows_the_last_stage():
    job = Job(time="ts", key="k", window="tumbling(1m)").then(window="tumbling(1h)")
    assert [
        row["count"]
        for row in testing.play(job, testing.event("1s", k=1), testing.event("2s", k=2), testing.finish())[-1].windows
    ] == [2]


def test_merge_takes_the_states_of_the_windows_that_dedupe_lets_through():
    log = pa.table({"ts": pa.array(range(6), pa.timestamp("s")), "id": [0, 0, 1, 1, 2, 2], "v": [1, 2, 4, 8, 16, 32]})
    first = Job(time="ts", window="tumbling(1s)", aggregates={"id": "max(id)", "sum": "sum(v)", "mid": "median(v)"})
    job = first.then(window="tumbling(1m)", dedupe="id", aggregates={"sum": "merge(sum)", "mid": "merge(mid)"})
    assert job.run(log).windows.select(["sum", "mid"]).to_pylist() == [{"sum": 21, "mid": 4}]
