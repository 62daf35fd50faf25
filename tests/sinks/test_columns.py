"""Types arrive whole or are refused by name, names stay text, and tables follow columns that change."""

import base64
import json
import math
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import FloodmarkError, FloodmarkWarning, Flow, Job, JobError
from engine._arrow.rows import plain
from engine._run.progress import observing
from engine._sinks.json_rows import json_values
from engine.sinks import Delta, Postgres
from tests.folders import contents
from tests.sinks.calls import OUT, SAVED, Crash, Steps, nights, write
from tests.sinks.conftest import KAFKA
from tests.sinks.targets import PostgresTarget, assert_holds

JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()", keep=True)
TEXTS = ["", "a'b\"c\\d\te\nf\x01 \\N é😀 $1 %s {}"]
COLUMNS = {
    "bool": ([True, False], pa.bool_()),
    "int8": ([-128, 127], pa.int8()),
    "int64": ([-(2**63), 2**63 - 1], pa.int64()),
    "uint8": ([0, 255], pa.uint8()),
    "uint32": ([0, 2**32 - 1], pa.uint32()),
    "uint64": ([0, 2**64 - 1], pa.uint64()),
    "float16": ([np.float16(0.5), np.float16(-2048)], pa.float16()),
    "float32": ([-0.5, 65536.5], pa.float32()),
    "float64": ([5e-324, 0.1 + 0.2], pa.float64()),
    "infinite": ([math.inf, -math.inf], pa.float64()),
    "decimal": ([Decimal("-0.001"), Decimal("9" * 35 + ".999")], pa.decimal128(38, 3)),
    "fraction": ([Decimal("0.00000"), Decimal("-0.99999")], pa.decimal128(5, 5)),
    "wide": ([Decimal("1" + "0" * 50), Decimal(-1)], pa.decimal256(60, 0)),
    "text": (TEXTS, pa.string()),
    "view": (TEXTS, pa.string_view()),
    "dictionary": (TEXTS, pa.dictionary(pa.int8(), pa.string())),
    "binary": ([b"", b"\0\xff\\"], pa.large_binary()),
    "fixed": ([b"ab", b"\0\0"], pa.binary(2)),
    "uuid": ([uuid.UUID(int=1), uuid.UUID(int=2**128 - 1)], pa.uuid()),
    "date": ([date(1, 1, 1), date(9999, 12, 31)], pa.date32()),
    "date64": ([date(1969, 12, 31), date(2000, 1, 1)], pa.date64()),
    "time": ([time(0), time(23, 59, 59, 999_000)], pa.time32("ms")),
    "wall": ([datetime(1, 1, 1), datetime(9999, 1, 1, 0, 0, 0, 1)], pa.timestamp("us")),
    "instant": ([datetime(1969, 1, 1, tzinfo=UTC), datetime(2030, 7, 1, tzinfo=UTC)], pa.timestamp("s", "Europe/Oslo")),
    "nanos": ([datetime(2020, 1, 1), datetime(2021, 1, 1)], pa.timestamp("ns")),
    "duration": ([timedelta(milliseconds=-1500), timedelta(days=400)], pa.duration("ms")),
    "nothing": ([None, None], pa.null()),
    "list": ([[], [1, None, 3]], pa.large_list(pa.uint16())),
    "pairs": ([[1.5, None], [0.0, 1.0]], pa.list_(pa.float32(), 2)),
    "texts": ([TEXTS, [None]], pa.list_(pa.string())),
    "decimals": ([[Decimal("1.50"), None], []], pa.list_(pa.decimal128(4, 2))),
    "lists": ([[[1], [], None], [[2, 3]]], pa.list_(pa.list_(pa.int64()))),
    "struct": ([{"a": 1, "b": TEXTS}, {"a": None, "b": None}], pa.struct({"a": pa.int8(), "b": pa.list_(pa.string())})),
    "map": ([[("k", 1), ('"', None)], []], pa.map_(pa.string(), pa.int64())),
}
REFUSED = {
    "parquet": set(),
    "delta": {"wide", "time", "nanos", "duration"},
    "iceberg": {"wide", "nanos", "duration"},
    "postgres": {"nanos"},
    "kafka": set(),
}


def late_rows(names):
    """Return a log whose three late rows have each column's two values, and null."""
    return pa.table({"ts": [100, 1, 2, 3], **{name: column(name) for name in names}})


def column(name):
    values, type = COLUMNS[name]
    return pa.array([None, *(each.bytes if name == "uuid" else each for each in values), None], type)


def from_json(name, value):
    readers = dict.fromkeys(("wall", "instant", "nanos"), datetime.fromisoformat) | dict.fromkeys(
        ("date", "date64"), date.fromisoformat
    )
    readers |= dict.fromkeys(("binary", "fixed"), base64.b64decode) | {"uuid": uuid.UUID, "time": time.fromisoformat}
    readers |= {"infinite": float, "float64": float}
    readers["duration"] = lambda text: timedelta(seconds=float(text.removesuffix("s")))
    return readers[name](value) if name in readers and value is not None else value


def read_back(kind, target):
    if kind == "postgres":
        return target.execute("select * from TABLE_NAME")
    if kind == "kafka":
        rows = (json.loads(message.value, parse_float=Decimal) for message in target.messages())
        return [{name: from_json(name, value) for name, value in row.items()} for row in rows]
    if kind == "iceberg":
        return target.table().scan().to_arrow().to_pylist()
    return pq.read_table(list(map(str, target.path.glob("*.parquet")))).to_pylist()


def test_every_type_arrives_whole_or_is_refused_by_name(kind, target):
    for name in REFUSED[kind]:
        with pytest.raises(JobError, match=f"The column '{name}' has the type"), observing(pytest.fail):
            write(late_rows([name]), {"late": target.sink()}, JOB)
    # Parquet cannot read back a null list of a fixed size.
    names = [name for name in COLUMNS if name not in REFUSED[kind] and (kind, name) != ("parquet", "pairs")]
    write(late_rows(names), {"late": target.sink()}, JOB)
    rows = sorted(read_back(kind, target), key=lambda row: row["ts"])
    expected = {name: [*COLUMNS[name][0], None] for name in names}
    if kind in ("postgres", "kafka"):
        expected["map"] = [*map(dict, COLUMNS["map"][0]), None]
    if kind == "delta":
        expected["uuid"] = [*(each.bytes for each in COLUMNS["uuid"][0]), None]
    assert {name: [row.get(name) for row in rows] for name in names} == expected


def test_json_gives_back_every_value_of_a_slice():
    for name, (values, _) in COLUMNS.items():
        texts = json_values(plain(column(name))[2:]).to_pylist()
        expected = dict(values[1]) if name == "map" else values[1]
        assert [text and from_json(name, json.loads(text, parse_float=Decimal)) for text in texts] == [expected, None]
    by_number = pa.array([[(1, math.nan)]], pa.map_(pa.int8(), pa.float64()))
    assert json_values(by_number).to_pylist() == ['[{"key":1,"value":"NaN"}]']


def test_postgres_upserts_by_keys_of_every_type(postgres):
    names = ["bool", "uint64", "infinite", "decimal", "dictionary", "binary", "date", "instant", "nothing"]
    rows = pa.table({name: column(name) for name in names}).append_column("zero", [[-0.0, math.nan, 0.0, 0.0]])
    log = pa.concat_tables([rows.append_column("ts", [[at] * 4]) for at in (1, 11, 2)])
    job = JOB.replace(key=[*names, "zero"], emit="updates", allowed_lateness="1m")
    write(log, (target := PostgresTarget(postgres.dsn)).sink(), job, checkpoint_every=3)
    assert sorted(row["count"] for row in target.execute("select count from TABLE_NAME")) == [1, 1, 2, 2, 2, 4]


@pytest.mark.parametrize("kind", ["delta", "postgres"])
def test_times_in_text_fit_a_table_before_they_have_shown_their_zone(target):
    job = Job(time="ts", window="tumbling(10s)")
    for name, time_text in (("first", "2025-01-01T00:00:00Z"), ("second", "2025-01-02T00:00:00+01:00")):
        job.write({"ts": [time_text]}, name, to=target.sink())
    with pytest.raises(JobError, match="its 'window_start' is timestamp"):
        job.write({"ts": ["2025-01-01T00:00:00"]}, "zoneless", to=target.sink())
    assert len(target.rows()) == 2


@pytest.mark.parametrize("kind", ["delta", "iceberg", "postgres"])
def test_bounds_in_nanoseconds_are_taken_where_they_are_whole_microseconds(target):
    log, job = pa.table({"ts": pa.array([1], pa.timestamp("ns"))}), Job(time="ts", window="tumbling(1s)")
    with pytest.raises(JobError, match=r"'window_start'.*microseconds"):
        job.replace(window="session(1s)").write(log, OUT, to=target.sink())
    job.write(log, OUT, to=target.sink())
    assert_holds(target, job.run(log).windows)


def test_names_and_keys_stay_text(kind, target):
    names = ['a"; drop table t; --', "%s $1 {} 'é'", "shop.region", "Select"]
    long_key = "".join(uuid.uuid5(uuid.NAMESPACE_URL, str(each)).hex for each in range(300))
    log = pa.table({"ts": [1, 2, 25, 3], **{name: [TEXTS[1], long_key, "../x", long_key] for name in names}})
    job = Job(
        time="ts", time_unit="s", window="tumbling(10s)", key=names, watermark="monotonic()", allowed_lateness="1m"
    )
    if kind == "postgres":
        target = PostgresTarget(target.dsn, f'{target.name}."; drop %s $1')
    target.is_compacted = True
    write(log, target.sink(), job.replace(emit="updates") if target.sink().upserts else job, checkpoint_every=1)
    assert_holds(target, job.run(log).windows)


@pytest.mark.parametrize("kind", ["parquet", "delta", "iceberg", "postgres"])
@pytest.mark.parametrize(
    ("aggregates", "message"),
    [
        ({"count": "count()", "more": "count()"}, "it lacks 'more'"),
        ({"count": "mean(ts)"}, "its 'count' is int64 and not double"),
        ({"n": "count()"}, "it also has 'count'"),
    ],
)
def test_a_table_with_other_columns_is_refused_before_any_row_is_read(target, aggregates, message):
    JOB.write({"ts": [1]}, "first", to=target.sink())
    with pytest.raises(JobError, match=message), observing(pytest.fail):
        write({"ts": [1]}, target.sink(), JOB.replace(aggregates=aggregates))
    assert not OUT.exists() and not SAVED.exists()


def write_night(target, night, job, **options):
    pq.write_table(pa.table(options.pop("rows")), f"{night}.parquet")
    return write(f"{night}.parquet", target.sink(), job, finish=False, **options)


@pytest.mark.filterwarnings("ignore:The column .* is new")
def test_a_table_follows_a_new_column_and_one_that_was_null(target):
    job = JOB.replace(aggregates={"low": "min(v)"})
    write_night(target, 1, job, rows={"ts": [1, 11], "v": [None, None]})
    write_night(target, 2, job, rows={"ts": [12, 21], "v": [5, 6]})
    job = job.replace(aggregates={"low": "min(v)", "n.new": "count()"})
    write_night(target, 3, job, rows={"ts": [31, 41], "v": [7, 8]}, upgrade=True)
    rows = target.rows()
    rows = sorted(rows if isinstance(rows, list) else rows.to_pylist(), key=lambda row: row["window_start"])
    assert [(row["low"], row.get("n.new")) for row in rows] == [(None, None), (5, None), (6, None), (7, 1)]


@pytest.mark.parametrize("kind", ["delta", "iceberg", "postgres"])
@pytest.mark.parametrize("first", [1, 2**53 + 1])
def test_a_table_widens_or_the_run_stops_with_nothing_lost(kind, target, first):
    job = JOB.replace(aggregates={"low": "min(v)"})
    write_night(target, 1, job, rows={"ts": [1, 11], "v": [first, 1]})
    night = {"rows": {"ts": [12, 21], "v": [0.5, 2]}}
    if (kind, first) != ("postgres", 1):
        before = contents(OUT, SAVED)
        with pytest.raises(JobError, match="'low' is now double"):
            write_night(target, 2, job, **night)
        assert contents(OUT, SAVED) == before
        if kind != "postgres":
            return
        target.execute("alter table TABLE_NAME alter low type float8")
    write_night(target, 2, job, **night)
    assert sorted(target.rows()["low"].to_pylist()) == [0.5, float(first)]


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_table_follows_a_new_field_of_a_struct(kind, target):
    sink = target.sink()
    for number, value in enumerate([[{"b": 1}], [{"a": "x", "b": 2}], [{"a": "y"}]], 1):
        sink.committed("run")
        sink.publish("run", number, pa.table({"n": [number], "s": [value]}))
    rows = target.table().scan().to_arrow() if kind == "iceberg" else target.rows()
    assert rows.sort_by("n")["s"].to_pylist() == [[{"a": None, "b": 1}], [{"a": "x", "b": 2}], [{"a": "y", "b": None}]]


@pytest.mark.parametrize("kind", ["postgres", KAFKA])
def test_a_key_that_widens_to_text_still_replaces_or_stops_the_run(kind, target):
    job = JOB.replace(key="k", emit="updates", allowed_lateness="1m")
    for night, text in enumerate(["ts,k\n1,7\n11,7\n", "ts,k\n2,7\n3,x\n"]):
        with open(f"{night}.csv", "w") as file:
            file.write(text)
    write("0.csv", target.sink(), job, finish=False)
    if kind == "kafka":
        with pytest.raises(JobError, match="The key 'k' has widened"):
            write("1.csv", target.sink(), job)
    else:
        write("1.csv", target.sink(), job)
        assert sorted((row["k"], row["count"]) for row in target.rows().to_pylist()) == [("7", 1), ("7", 2), ("x", 1)]


@pytest.mark.parametrize("kind", ["parquet"])
def test_parquet_says_when_its_files_will_differ(target):
    write_night(target, 1, job := JOB.replace(aggregates={"low": "min(v)"}), rows={"ts": [1, 11], "v": [1, 1]})
    with pytest.warns(FloodmarkWarning, match="'low' is new or has another type"):
        write_night(target, 2, job, rows={"ts": [12, 21], "v": [0.5, 2]})


def test_delta_partitions_by_a_column_and_keeps_empty_text_out():
    days, job = nights(2, pa.table({"ts": [1, 11, 12, 21], "k": ["../a b", "%41", "", "c"]})), JOB.replace(key="k")
    with pytest.raises(JobError, match="Did you mean 'k'"):
        write(days[0], Delta("table", partition_by="K"), job)
    write(days[0], sink := Delta("table", partition_by="k"), job, finish=False, keep_checkpoints=2)
    with pytest.raises(JobError, match="'k' has empty text"):
        write(days[1], sink, job)
    write(days[1], sink, job := job.replace(having="k != ''"), upgrade=True)
    write(days[1], sink, job, upgrade=True, rewind_to=1)
    assert sorted(Job(time="window_start", window="tumbling(1d)", key="k").run("table").windows["k"].to_pylist()) == [
        "%41",
        "../a b",
        "c",
    ]


def test_postgres_fills_a_table_of_the_users_own(postgres):
    target, job = PostgresTarget(postgres.dsn), JOB.replace(key="k", emit="updates", allowed_lateness="1m")
    bounds = "window_start timestamptz, window_end timestamptz(6)"
    columns = f"_firing text, count numeric, k varchar(5), {bounds}, primary key (k, window_start)"
    target.execute(f"create table TABLE_NAME ({columns})")
    write({"ts": [1, 11, 2], "k": ["a"] * 3}, target.sink(), job, checkpoint_every=1)
    rows = target.execute("select count, _firing from TABLE_NAME order by window_start")
    assert rows == [{"count": 2, "_firing": "late"}, {"count": 1, "_firing": "on_time"}]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("k" * 64, "a", "a name has 1 to 63 bytes"), ("k", "a\0", "character NUL"), ("xmin", "a", "system column")],
)
def test_postgres_refuses_what_it_would_cut_short_or_cannot_hold(postgres, key, value, message):
    with pytest.raises(FloodmarkError, match=message):
        write({"ts": [1], key: [value]}, Postgres(postgres.dsn, "elsewhere.refused"), JOB.replace(key=key))
    assert not SAVED.exists()


@pytest.mark.parametrize(
    ("kind", "type", "good", "bad"),
    [
        ("delta", pa.timestamp("ms"), [-8 * 10**15, 8 * 10**15], 17 * 10**17),
        ("delta", pa.date32(), [-92_592_592, 92_592_592], 10**8),
        ("iceberg", pa.timestamp("s", "UTC"), [-62_135_596_800, 253_402_300_799], 253_402_300_800),
        ("iceberg", pa.list_(pa.date32()), [[-719_162], [2_932_896]], [0, -719_163]),
        ("postgres", pa.timestamp("s"), [-210_866_803_200, 9 * 10**12], -210_866_803_201),
        ("postgres", pa.date32(), [-2_440_588, 10**8], -2_440_589),
        ("postgres", pa.duration("s"), [-9 * 10**12, 9 * 10**12], 10**13),
    ],
)
def test_a_time_that_a_sink_cannot_hold_is_refused_before_it_is_committed(target, type, good, bad):
    for night, values in enumerate([good, [bad, bad]]):
        pq.write_table(pa.table({"ts": [100, 1, 2], "odd": pa.array([None, *values], type)}), f"{night}.parquet")
    write("0.parquet", {"late": target.sink()}, JOB, finish=False)
    before = contents(OUT, SAVED)
    with pytest.raises(JobError, match=r"The column 'odd' has a (time|duration) that is not"):
        write("1.parquet", {"late": target.sink()}, JOB)
    assert contents(OUT, SAVED) == before
    write("1.parquet", None, JOB, upgrade=True)
    assert pq.read_table(OUT / "late")["ts"].to_pylist() == [1, 2]


@pytest.mark.parametrize("kind", ["parquet", "delta", "iceberg", "postgres"])
def test_a_refused_first_delivery_stays_refused_and_can_go_elsewhere(new_target):
    log, shared, other = {"ts": [11, 1]}, new_target(), new_target()
    for _ in range(2):
        with pytest.raises(JobError, match="has other columns"):
            write(log, {"windows": shared.sink(), "late": shared.sink()}, JOB)
    write(log, {"windows": shared.sink(), "late": other.sink()}, JOB)
    assert_holds(shared, JOB.run(log).windows)
    assert other.rows()["ts"].to_pylist() == [1]


def test_postgres_makes_a_table_under_the_name_that_a_renamed_one_had(postgres):
    target, job = PostgresTarget(postgres.dsn), JOB.replace(key="k", emit="updates")
    job.write({"ts": [1], "k": [1]}, "first", to=target.sink())
    target.execute(f"alter table TABLE_NAME rename to {target.name}_old")
    write_night(target, 1, job, rows={"ts": [1, 11], "k": [1, 1]})
    write_night(target, 2, job, rows={"ts": [12, 21], "k": [0.5, 1]})
    assert sorted(target.rows()["k"].to_pylist()) == [0.5, 1, 1]
    indexed = target.execute(f"select tablename from pg_indexes where tablename ~ '^{target.name}' order by 1")
    assert [row["tablename"] for row in indexed] == [target.name, f"{target.name}_old"]


@pytest.mark.parametrize("kind", ["parquet", "delta", "iceberg", "postgres"])
def test_a_flows_columns_arrive_with_dots_in_their_names(kind, target):
    log = {"ts": [1, 2, 30], "user": ["a"] * 3, "page": ["view", "cart", "view"]}
    steps = {"view": "page == 'view'", "cart": "page == 'cart'"}
    flow = Flow(time="ts", time_unit="s", watermark="monotonic()").sequence(key="user", steps=steps, within="5s")
    write(log, target.sink(), flow, checkpoint_every=1)
    rows = sorted(read_back(kind, target), key=lambda row: row["view.ts"])
    assert [(row["view.ts"], row["cart.page"], row["reached"]) for row in rows] == [(1, "cart", 2), (30, None, 1)]


def test_a_function_after_updating_windows_is_refused_with_its_own_cure():
    counts = Flow(time="ts", time_unit="s").window("tumbling(10s)", emit="updates")
    with pytest.raises(JobError, match="a function reads every column"):
        write({"ts": [1]}, Postgres("", "never"), counts.columns({"n": lambda batch: batch["count"]}))


@pytest.mark.parametrize(("key", "message"), [(None, "only been null"), ("é" * 42 + "ab", "too long")])
def test_delta_refuses_a_partition_that_it_cannot_write_before_it_is_committed(key, message):
    job, sink, longest = JOB.replace(key="k"), Delta("table", partition_by="k"), "é" * 42 + "a"
    with pytest.raises(JobError, match=message):
        write({"ts": [1], "k": [key]}, sink, job)
    write({"ts": [1], "k": [longest]}, sink, job)
    assert pq.read_table("table")["k"].to_pylist() == [longest]


@pytest.mark.parametrize("kind", ["delta"])
def test_a_table_follows_a_run_whose_first_delivery_was_not_acknowledged(target):
    log = pa.table({"ts": [1, 11, 21]})
    first, second = nights(2, log)
    with pytest.raises(Crash):
        write(first, Steps("after publish").on(target.sink()), JOB, finish=False)
    write([first, second], target.sink(), JOB.replace(aggregates={"count": "count()", "n": "count()"}), upgrade=True)
    assert target.rows().sort_by("window_start")["n"].to_pylist() == [None, None, 1]


def test_postgres_refuses_a_table_that_a_crash_would_empty(postgres):
    target = PostgresTarget(postgres.dsn)
    JOB.write({"ts": [1]}, "first", to=target.sink())
    target.execute("alter table TABLE_NAME set unlogged")
    with pytest.raises(JobError, match="is UNLOGGED"):
        JOB.write({"ts": [11]}, "second", to=target.sink())
    assert len(target.rows()) == 1
