"""A column has one type, whichever format it comes in and whichever stage computes with it."""

import csv
import json
import tempfile
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import FloodmarkWarning, InputError, Job, Join, Side
from engine._spec import operators
from engine._spec.expressions import parse_expression
from tests.answers import T1, T2, answer, job_of, saved
from tests.effort import examples

SECOND = timedelta(seconds=1)
START = datetime(2025, 3, 1, 8, 59, tzinfo=UTC)
FORMATS = ("csv", "json", "quoted json", "arrow text")
KINDS = {
    # As text, each of these is in another order than its values.
    "number": (lambda n: n / 4, str, "9.0"),
    "duration": (lambda n: n * SECOND, lambda took: "{}m{}s".format(*divmod(took.seconds, 60)), "'36s'"),
    "time": (lambda n: START + n * SECOND, lambda at: f"{at:%d %b %Y %I:%M:%S %p} GMT", "'2025-03-01T09:00:00Z'"),
}
WINDOW = {"time": "ts", "time_unit": "s", "key": "k", "window": "tumbling(10s)"}
DAY = {"window": "tumbling(1d)"}


def jobs_for(literal):
    """Each does arithmetic on v and w somewhere, so that digits in Arrow's text are numbers too."""
    ends = {"a": "first(v)", "b": "last(w)", "move": "b - a"}
    side = Side(time="ts", time_unit="s", key="k")
    join = Join(side, side, "interval(0s, 20s)")
    return [
        Job(**WINDOW, where="v <= w", aggregates={"x": "max(w - v)", "y": "max(v) - min(w)", "z": "mean(v)"}),
        Job(
            **WINDOW, columns={"u": "greatest(v, w)"}, aggregates={"x": "max(u) - min(least(v, w))", "y": "sum(v - w)"}
        ),
        Job(**WINDOW, aggregates={"x": "last(v) - first(w)", "y": "min_by(v, w) - max_by(w, v)"}),
        Job(**WINDOW, aggregates={"x": "last(v, where=k != 'a') - first(coalesce(w, v))"}),
        Job(**WINDOW, aggregates=ends, having=f"a < b or a > {literal}"),
        Job(**WINDOW, aggregates=ends, rank="top(1, by=a)"),
        Job(**WINDOW, aggregates=ends).then(**DAY, where="a < b", aggregates={"x": "max(a) - min(b)", "y": "mean(b)"}),
        Job(**WINDOW, aggregates=ends)
        .then(window="tumbling(20s)", columns={"c": "a"}, aggregates={"d": "last(c)", "e": "merge(b)"})
        .then(**DAY, aggregates={"x": "max(d) - min(e)"}),
        join.replace(condition="v < w_right").then(**DAY, aggregates={"x": "sum(w_right - v)", "n": "count()"}),
        join.then(**DAY, key="k", aggregates={"x": "max(v) - last(w_right)"}, rank="bottom(1, by=x)"),
    ]


def as_source(rows, format, spelled, path):
    def cell(value):
        return value if value is None or (format == "json" and isinstance(value, float)) else spelled(value)

    rows = [row | {name: cell(row[name]) for name in "vw"} for row in rows]
    if format == "arrow text":
        return pa.Table.from_pylist(rows)
    with open(path, "w", newline="") as file:
        if format == "csv":
            csv.writer(file).writerows([rows[0], *(map(row.get, rows[0]) for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def computed(job, source):
    """Leave out what first and last give, which is text as it came."""
    windows = (job.run(source, source) if isinstance(job, Join) else job.run(source)).windows
    return sorted(windows.select([name for name in windows.column_names if name not in "ab"]).to_pylist(), key=str)


@examples(10)
@given(st.data())
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_results_of_typed_values(kind, data):
    make, spelled, literal = KINDS[kind]
    values = st.integers(1, 700).map(make)
    row = st.fixed_dictionaries({"k": st.sampled_from("abc"), "v": values | st.none(), "w": values | st.none()})
    rows = [{"k": "b", "v": make(39), "w": make(610)}, *data.draw(st.lists(row, min_size=5, max_size=15))]
    rows = [{"ts": 3 * position, **each} for position, each in enumerate(rows)]
    format = data.draw(st.sampled_from(FORMATS))
    with tempfile.TemporaryDirectory() as folder:
        source = as_source(rows, format, spelled, Path(folder, "log.csv" if format == "csv" else "log.jsonl"))
        for job in data.draw(st.lists(st.sampled_from(jobs_for(literal)), min_size=4, max_size=4)):
            assert computed(job, source) == computed(job, pa.Table.from_pylist(rows)), job


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_stage_on_values_whose_text_is_in_another_order(kind, format, tmp_path):
    make, spelled, literal = KINDS[kind]
    pairs = [(39, 610), (605, 38), (120, 121), (8, 400), (400, 39), (36, 41)]
    rows = [{"ts": 4 * n, "k": "bc"[n % 2], "v": make(v), "w": make(w)} for n, (v, w) in enumerate(pairs)]
    source = as_source(rows, format, spelled, tmp_path / ("log.csv" if format == "csv" else "log.jsonl"))
    for job in jobs_for(literal):
        assert computed(job, source) == computed(job, pa.Table.from_pylist(rows)) != [], job


def test_quoted_prices(tmp_path):
    log = saved(
        tmp_path, f'{{"ts": "{T1}", "k": "a", "p": "9.5"}}\n{{"ts": "{T2}", "k": "b", "p": "10.5"}}\n', "a.jsonl"
    )
    assert answer(log, "last(p) - first(p)") == 1.0
    assert answer(log, "last(p)", key="k", rank="top(1, by=value)") == 10.5
    assert answer(log, "last(p)") == "10.5"


def test_the_last_of_phone_numbers_keeps_its_plus(tmp_path):
    assert answer(saved(tmp_path, f"ts,v\n{T1},+4930123456\n"), "last(v)") == "+4930123456"


@pytest.mark.parametrize("cells", [("9.5", "10.5"), ("9s", "1m30s")])
def test_a_looked_up_column_has_a_type_too(tmp_path, cells):
    table = saved(
        tmp_path, "\n".join(json.dumps({"k": k, "v": v}) for k, v in zip("ab", cells, strict=True)), "t.jsonl"
    )
    job = job_of("last(k.v)", key="k", lookup={"k": table}, rank="top(1, by=value)")
    assert job.run({"ts": [T1, T2], "k": ["a", "b"]}).windows["k"].to_pylist() == ["b"]


def test_digits_that_a_schema_calls_text_stay_text_without_arithmetic():
    rows = pa.table({"ts": [T1, T2], "v": ["9", "10"]})
    assert (answer(rows, "max(v)"), answer(rows, "last(v) + first(v)"), answer(rows, "sum(v)")) == ("9", "109", 19)


def test_rank_and_then_order_durations_by_length(tmp_path):
    log = saved(tmp_path, f"ts,k,took\n{T1},a,9s\n{T2},b,1m30s\n")
    assert answer(log, "last(took)", key="k", rank="top(1, by=value)") == "1m30s"
    side = Side(time="ts", key="k")
    worst = Join(side, side, "interval(0s, 1m)").then(**DAY, aggregates={"worst": "max(took)"})
    assert worst.run(log, log).windows["worst"].to_pylist() == [90 * SECOND]


def test_text_that_an_expression_computes_has_one_type():
    rows = {"ts": [T1, T2], "k": ["a", "b"], "line": ["took 9s of 1m", "took 1m30s of 2s"]}
    took, limit = "split_part(line, ' ', 2)", "split_part(line, ' ', 4)"
    assert answer(rows, f"sum({took} + {limit})") == 161 * SECOND
    assert answer(rows, "first(k)", where=f"{took} < {limit}") == "a"
    assert answer(rows, "last(d)", columns={"d": took}, key="k", rank="top(1, by=value)") == "1m30s"


def test_a_bad_cell_for_a_later_stage_is_found_where_it_enters():
    rows = {"ts": [T1] * 4, "k": list("abcd"), "took": ["9s", "soon", "1m30s", "2s"]}
    job = job_of("last(took)", key="k", rank="top(1, by=value)", on_invalid="reject")
    result = job.run(rows)
    assert (result.windows["k"].to_pylist(), result.rejected["took"].to_pylist()) == (["c"], ["soon"])
    later = job.replace(rank=None).then(**DAY, where="k != 'b'", aggregates={"x": "max(value)"}).run(rows)
    assert (later.windows["x"].to_pylist(), later.stats.rejected) == ([90 * SECOND], 0)


PARIS = {"time_zone": "Europe/Paris"}
PAID = datetime(2025, 3, 1, 9, 0, 5)


@pytest.mark.parametrize(
    ("right", "paid"),
    [
        ({"time_zone": "UTC"}, str(PAID)),
        ({"time_zone": "UTC"}, PAID),
        ({"time_zone": "Asia/Tokyo", "time_format": "%m|%d|%Y %H%M%S"}, "03|01|2025 180005"),
        ({"time_unit": "ms"}, 1740819605000),
    ],
)
@pytest.mark.parametrize(
    ("left", "ts"),
    [(PARIS, "2025-03-01 10:00:01"), (PARIS, datetime(2025, 3, 1, 10, 0, 1)), ({"time_unit": "s"}, 1740819601)],
)
def test_each_side_of_a_join_is_read_by_its_own_rules(left, ts, right, paid):
    join = Join(Side(time="ts", key="id", **left), Side(time="paid", key="id", **right), "interval(0s, 1m)")
    aggregates = {"wait": "mean(paid - ts)", "span": "max(paid) - min(ts)", "hour": "max(hour(paid))"}
    join = join.replace(condition="paid > ts and paid - ts < '5s'").then(**DAY, aggregates=aggregates)
    stream = join.start()
    stream.push(left=[{"ts": ts, "id": 1}], right=[{"paid": paid, "id": 1}])
    stream = join.restore(stream.snapshot())
    stream.push(right=[{"paid": paid, "id": 1}])
    hour = 18 if right.get("time_zone") == "Asia/Tokyo" else 9
    assert stream.finish().windows.select(aggregates).to_pylist() == [
        {"wait": 4 * SECOND, "span": 4 * SECOND, "hour": hour}
    ]


@pytest.mark.parametrize("window", ["calendar(month, tz=Europe/Paris)", "cumulative(1d, 1d, tz=Europe/Paris)"])
def test_the_parts_of_bounds_are_in_the_zone_of_the_window(window):
    rows = {"ts": ["2025-01-01T12:00:00Z"]}
    parts = {"y": "year(window_start)", "m": "month(window_start)", "h": "hour(window_end - '1s')"}
    job = Job(time="ts", window=window, aggregates=parts, having="day(window_start) == 1")
    assert job.run(rows).windows.select(parts).to_pylist() == [{"y": 2025, "m": 1, "h": 23}]
    later = job.then(**DAY, columns={"s": "window_start"}, aggregates={"y": "max(year(s))", "m": "month(min(s))"})
    assert later.run(rows).windows.select(["y", "m"]).to_pylist() == [{"y": 2025, "m": 1}]


@pytest.mark.parametrize("dropped", ['"48,2"', '"1,234"', "1m30s"])
@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@pytest.mark.parametrize(
    ("aggregate", "options"),
    [
        ("sum(v)", {"where": "kind == 'temp'"}),
        ("sum(v)", {"where": "v > 0 and lower(kind) in ('temp',)"}),
        ("sum(v)", {"where": "is_temp", "columns": {"is_temp": "kind == 'temp'"}}),
        ("sum(v, where=kind == 'temp')", {}),
    ],
)
def test_dropped_rows_choose_no_decimal_mark(tmp_path, name, dropped, aggregate, options):
    lines = ["ts,kind,v", f"{T1},temp,1.250", f"{T1},temp,2.500", f"{T1},place,{dropped}", f"{T1},,{dropped}"]
    text = "\n".join(lines if name == "log.csv" else map(json.dumps, csv.DictReader(lines)))
    assert answer(saved(tmp_path, text, name), aggregate, **options) == 3.75


def test_dropped_rows_choose_no_type(tmp_path):
    log = saved(tmp_path, f"ts,kind,v\n{T1},a,9s\n{T1},a,1m30s\n{T1},b,1.5\n{T1},c,7\n")
    assert answer(log, "max(v)", where="kind == 'a'") == 90 * SECOND
    assert repr(answer(log, "sum(v)", where="kind == 'c'")) == "7"
    rows = {"ts": [T1] * 4, "k": list("abbb"), "v": ["9s", "x", "y", "z"], "w": ["1m", "x", "y", "z"]}
    assert answer(rows, "count()", where="k == 'a' and v < w") == 1


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+4930123456", "7"], ["+4930123456", "7"]),
        (["1.10", "2.5"], ["1.10", "2.5"]),
        (["1e3", "1 000"], ["1e3", "1 000"]),
        (["TRUE", "False"], ["TRUE", "False"]),
        (["5", "7"], [5, 7]),
        (["2.5", "3"], [2.5, 3]),
    ],
)
@pytest.mark.parametrize("keep", [True, ["v"]])
def test_a_column_that_nothing_computes_with_is_carried_as_it_came(tmp_path, cells, expected, keep):
    log = saved(tmp_path, "ts,id,v\n9,1,{}\n1,2,{}\n".format(*cells))
    side = Side(time="ts", time_unit="s", key="id", keep=keep)
    assert Join(side, side, "interval(0s, 0s)").run(log, log).joined.sort_by("id")["v"].to_pylist() == expected
    job = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()", keep=keep)
    with pytest.warns(FloodmarkWarning, match="late"):
        assert job.run(log).late["v"].to_pylist() == expected[1:]


@pytest.mark.parametrize("choice", ["coalesce(user, guest)", "guest if user is None else user", "least(user, guest)"])
def test_a_choice_beside_an_empty_column(tmp_path, choice):
    table = pa.table({"ts": [T1, T2], "user": pa.nulls(2), "guest": [3, 4]})
    as_text = table.set_column(1, "user", pa.nulls(2, pa.string()))
    for log in (saved(tmp_path, f"ts,user,guest\n{T1},,3\n{T2},,4\n"), table, as_text):
        assert sorted(job_of("count()", columns={"who": choice}, key="who").run(log).windows["who"].to_pylist()) == [
            3,
            4,
        ]


@pytest.mark.parametrize(
    "aggregate",
    ["sum(v)", "mean(v)", "min(v)", "max(v + 1)", "last(v / 2)", "median(abs(v))", "max(time(v))", "sum(v) - min(v)"],
)
@pytest.mark.parametrize("type", [pa.null(), pa.string()])
def test_a_column_with_no_value_fixes_no_type(aggregate, type):
    assert job_of(aggregate).run(pa.table({"ts": [T1], "v": pa.nulls(1, type)})).windows["value"].type == pa.null()


def test_a_difference_of_times_in_a_window_with_none():
    rows = {"ts": [T1, T2], "k": ["a", "b"], "end": [START, None]}
    windows = job_of("max(end) - min(end)", key="k").run(rows).windows.sort_by("k")
    assert windows["value"].to_pylist() == [timedelta(0), None]


def test_seconds_of_the_time_column_and_clocks_without_seconds():
    rows = {"ts": ["1970-01-01 00:00:07"], "opened": ["09:30:00"], "closed": ["10:00"]}
    assert answer(rows, "max(seconds(ts))", where="opened < closed") == 7


def test_wall_times_beside_instants_name_the_cure():
    with pytest.raises(InputError, match="time_zone"):
        answer({"ts": [T1], "end": [f"{T2}Z"]}, "max(end - ts)")


def test_a_repeated_local_time_among_values_names_the_cure():
    with pytest.raises(InputError, match="ambiguous"):
        answer({"ts": [T1] * 2, "end": [T2, "2025-10-26 02:30:00"]}, "max(end)", **PARIS)


def test_the_middle_of_a_chain_is_computed_once(monkeypatch):
    calls, compare, text = [], operators.compare, "x"
    monkeypatch.setattr(operators, "compare", lambda *given, **named: calls.append(1) or compare(*given, **named))
    for _ in range(30):
        text = f"(1 if 0 < {text} < 9 else 2)"
    assert parse_expression(text).evaluate(pa.record_batch({"x": pa.array([1, 10], pa.uint64())})).to_pylist() == [1, 1]
    assert len(calls) == 60


def test_a_long_chain_of_columns():
    columns = {f"c{number + 1}": f"c{number} + 1" for number in range(300)}
    assert answer({"ts": [T1], "c0": [1]}, "sum(c300)", columns=columns) == 301


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("str(id)", "00000000-0000-0000-0000-0000000000ff"),
        ("abs(small)", Decimal("1.5")),
        ("hour(day) + minute(day) + month(day)", 3),
        ("small < 0  # it's negative\n  and month(day) == 3", True),
        ("'#' +\r\n'''a\nb'''", "#a\nb"),
    ],
)
def test_less_usual_types_and_spellings(text, expected):
    ids, small = pa.array([uuid.UUID(int=255).bytes], pa.uuid()), pa.array([Decimal("-1.5")], pa.decimal32(3, 1))
    rows = pa.record_batch({"id": ids, "small": small, "day": [date(2025, 3, 1)]})
    assert parse_expression(text).evaluate(rows).to_pylist() == [expected]


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize(
    "job",
    [
        job_of("max(v)"),
        job_of("max(v + v) - min(v)", where="k == 'b' or v < v + '1s'"),
        job_of("last(v)", key="k", rank="top(1, by=value)"),
        job_of("last(v)", key="k").then(**DAY, aggregates={"value": "max(value)"}),
    ],
)
def test_text_with_no_value_at_first_is_settled_by_later_rows(job, restores):
    rows = pa.table({"ts": [T1] * 3, "k": list("bac"), "v": [None, "9s", "1m30s"]})
    stream = job.start()
    stream.push(rows[:1])
    stream = job.restore(stream.snapshot()) if restores else stream
    stream.push(rows[1:])
    assert stream.finish().windows == job.run(rows).windows


def test_a_join_hands_on_a_type_that_a_side_settles_late():
    side = Side(time="ts", key="k")
    join = Join(side, side, "interval(0s, 0s)", condition="v > v_right").then(**DAY, aggregates={"x": "max(v)"})
    left = pa.table({"ts": [T1] * 3, "k": list("abc"), "v": [None, "9s", "1m30s"]})
    stream = join.start()
    stream.push(left=left[:1], right=left.set_column(2, "v", [["8s"] * 3]))
    stream.push(left=left[1:])
    assert stream.finish().windows["x"].to_pylist() == [90 * SECOND]
