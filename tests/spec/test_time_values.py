"""Times, durations and wide decimals as the values of expressions and aggregates."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from engine import InputError, Job, JobError
from tests.answers import T1, T2, T4, T7, answer, column, job_of, saved

SECOND = timedelta(seconds=1)
TOOK = {"columns": {"took": "end - ts"}}


@pytest.fixture(params=["csv", "jsonl", "text", "typed"])
def trips(request, tmp_path):
    rows = [{"ts": T1, "end": T4}, {"ts": T2, "end": T7}]
    if request.param == "csv":
        return saved(tmp_path, f"ts,end\n{T1},{T4}\n{T2},{T7}\n")
    if request.param == "jsonl":
        return saved(tmp_path, "\n".join(map(json.dumps, rows)), "log.jsonl")
    table = pa.Table.from_pylist(rows)
    return table if request.param == "text" else table.cast(pa.schema(dict.fromkeys(rows[0], pa.timestamp("s"))))


def test_differences_of_times(trips):
    assert [answer(trips, f"{name}(took)", **TOOK) for name in ("mean", "sum", "max")] == [
        4 * SECOND,
        8 * SECOND,
        5 * SECOND,
    ]
    assert abs(answer(trips, "approx_quantile(took, 1)", **TOOK) - 5 * SECOND) < SECOND / 20
    assert abs(answer(trips, "stddev(took)", **TOOK) - 2**0.5 * SECOND) < SECOND / 1000
    assert answer(trips, "max(end)") == datetime(2025, 3, 1, 10, 0, 7)
    assert answer(trips, "mean(ts)") == datetime(2025, 3, 1, 10, 0, 1, 500_000)
    assert answer(trips, "sum(took)", having="value > '7s'", **TOOK) == 8 * SECOND


@pytest.mark.parametrize(
    "where",
    [
        "end - ts > '3.5s'",
        "'00:00:04' <= end - ts",
        "(end - ts) / '1s' == 5",
        "(end - ts) * 2 == '10s'",
        "(end - ts) / 2 in ('2.5s', '1h')",
        "(end - ts) % '3s' > '0s'",
        "ts + '4s' < end",
        "end - '4s' > ts",
        "ts == '2025-03-01T10:00:02.000'",
        "end in ('1 Mar 2025 10:00:07',)",
        "end - '2025-03-01 10:00' == '7s'",
        "ts > '2025-03-01 10:00:01.5' and ts < '9999-01-01'",
    ],
)
def test_conditions(trips, where):
    assert answer(trips, "count()", where=where) == 1


def test_text_times_are_in_the_order_of_time(tmp_path):
    early, late = "2025-03-01T11:00:00+02:00", "2025-03-01T10:00:00Z"
    files = saved(tmp_path, f"ts,a,b\n{early},{early},{late}\n{late},{late},{early}\n")
    assert answer(files, "min(ts)") == answer(files, "min(a)") == datetime(2025, 3, 1, 9, tzinfo=UTC)
    assert answer(files, "first(a)", where="a > b") == late
    assert answer(saved(tmp_path, column("9:00:00", "10:00:00")), "max(v)") == timedelta(hours=10)
    assert answer(saved(tmp_path, column(early, late), column_types={"v": "string"}), "max(v)") == early
    job = job_of("min(ts)")
    stream = job.restore(job.start(pa.schema({"ts": pa.string()})).snapshot())
    stream.push({"ts": [late, early]})
    assert stream.finish().windows["value"].to_pylist() == [datetime(2025, 3, 1, 9, tzinfo=UTC)]


def test_a_difference_across_a_clock_change():
    rows = {"ts": ["2025-03-30 01:30"], "end": ["2025-03-30 03:30"]}
    for table in (rows, {name: [datetime.fromisoformat(text)] for name, (text,) in rows.items()}):
        assert answer(table, "sum(took)", time_zone="Europe/Paris", **TOOK) == timedelta(hours=1)


@pytest.mark.parametrize(
    ("aggregate", "options"), [("sum(took)", TOOK), ("max(end)", {}), ("count()", {"where": "end > ts"})]
)
def test_a_value_that_is_no_time_is_a_bad_cell(aggregate, options):
    rows = {"ts": [T1] * 4, "end": [T4, "soon", f"{T4}Z", "NA"]}
    assert job_of(aggregate, on_invalid="reject", **options).run(rows).rejected["_row"].to_pylist() == [1, 2]
    with pytest.raises(InputError, match=r"row 1 .*'end' holds 'soon'"):
        job_of(aggregate, **options).run(rows)


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("kind", ["zoned", "zoneless", "text", "epoch", "epoch text"])
@pytest.mark.parametrize("day", ["2025-01-30", "20250130"])
def test_a_date_means_the_same_in_where_and_in_valid_range(zone, kind, day):
    seconds = pa.array(range(1738180800, 1738209600, 1800))
    times = {
        "zoned": seconds.cast(pa.timestamp("s", "Asia/Dubai")),
        "zoneless": seconds.cast(pa.timestamp("s")),
        "text": [f"{datetime.fromtimestamp(second, UTC).isoformat()}" for second in seconds.to_pylist()],
        "epoch": seconds,
        "epoch text": seconds.cast(pa.string()),
    }
    job, table = Job(time="ts", window="tumbling(1m)", time_zone=zone, time_unit="s"), pa.table({"ts": times[kind]})
    assert (
        job.replace(where=f"ts >= '{day}'").run(table).windows
        == job.replace(valid_range=(day, None)).run(table).windows
    )


def test_epoch_numbers_in_text_files_are_numbers(tmp_path):
    files = saved(tmp_path, "ts,end\n999,1004\n1000,1001\n")
    assert (answer(files, "sum(took)", time_unit="s", **TOOK), answer(files, "max(ts)", time_unit="s")) == (6, 1000)


def test_wide_decimals():
    values = pa.array([Decimal("1.5"), Decimal(2)], pa.decimal128(38, 10))
    table = pa.table({"ts": [T1, T2], "a": values, "b": values})
    assert answer(table, "sum(c)", columns={"c": "a * b * a + b"}) == Decimal("14.875")
    result = job_of("sum(c)", columns={"c": "a * b"}).run(table)
    windows = result.windows
    assert result.to_polars()["value"][0] == duckdb.from_arrow(windows).fetchall()[0][-1] == Decimal("6.25")
    huge = pa.table({"ts": [T1, "2026-01-01"], "v": pa.array([2**128 + 1, 1], pa.decimal256(50, 0))})
    job = job_of(watermark="monotonic()")
    assert job.run(huge).windows["value"].to_pylist() == [2**128 + 1, 1]
    assert len({result.windows.schema for result in job.replay(huge)}) == 1
    later = [huge[1:], huge[:1].set_column(0, "ts", [["2027-01-01"]])]
    assert job.run(iter(later)).windows["value"].to_pylist() == [1, 2**128 + 1]


def test_json_and_uuid_columns_in_where():
    ids = [uuid.UUID(int=number) for number in (1, 2)]
    table = pa.table(
        {
            "ts": [T1, T2],
            "id": pa.array([each.bytes for each in ids], pa.uuid()),
            "j": pa.array(['{"a":1}', "2"], pa.json_()),
        }
    )
    for where in (f"id == '{ids[0]}'", f"id not in ('{ids[1]}',)", """j == '{"a":1}'""", "'a' in j"):
        assert answer(table, "first(ts)", where=where) == T1


@pytest.mark.parametrize(
    ("text", "advice"), [("arg_max(v, w)", "use min_by or max_by"), ("count_if(v > 1)", r"count\(where=")]
)
def test_advice_on_other_tools_aggregates(text, advice):
    with pytest.raises(JobError, match=advice):
        job_of(text)


def test_text_is_told_by_the_first_values_that_count():
    late = pa.table({"ts": [T1] * 300_002, "v": [None] * 300_000 + ["9s", "10s"]})
    mixed = {"ts": [T1] * 5, "k": list("aaabb"), "v": ["x", "y", T1, "9s", "10s"]}
    assert answer(late, "max(v)") == answer(mixed, "max(v)", where="k == 'b'") == 10 * SECOND
    assert answer(mixed, "max(v)", where="k == 'a'") == "y"
    job = job_of("max(v)")
    stream = job.restore(job.start(late.schema).snapshot())
    stream.push(late[-2:])
    assert stream.finish().windows["value"].to_pylist() == [10 * SECOND]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a + b", 100 * SECOND),
        ("a - b", 80 * SECOND),
        ("a - '1s'", 89 * SECOND),
        ("ts + a - ts", 90 * SECOND),
        ("ts - (ts - b)", 10 * SECOND),
    ],
)
@pytest.mark.parametrize("offset", ["", "Z"])
def test_text_durations_in_arithmetic_through_a_restore(expression, expected, offset):
    job, row = job_of("max(c)", columns={"c": expression}), {"ts": T1 + offset, "a": "0:01:30", "b": "10s"}
    stream = job.start()
    for rows in ([row], [{"ts": T1 + offset}], [row]):
        stream.push(rows)
        stream = job.restore(stream.snapshot())
    assert stream.finish().windows["value"].to_pylist() == [expected]


def test_labels_and_versions_stay_text():
    assert answer({"ts": [T1] * 2, "v": ["1h", "60m"]}, "count()", where="v == '1h'") == 1
    assert answer({"ts": [T1] * 2, "v": ["1.13.10", "1.14.10"]}, "max(v)") == "1.14.10"


@pytest.mark.parametrize(("aggregate", "where"), [("max(v)", None), ("count()", "v < w")])
def test_dates_in_doubt_never_compare_as_text(aggregate, where):
    with pytest.raises(InputError, match="time_format"):
        answer([{"ts": T1, "v": "12/01/2024", "w": "01/02/2025"}], aggregate, where=where)
