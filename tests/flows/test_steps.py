"""What each step gives, on examples that random flows do not reach: text, nested columns, functions and wider types."""

import json
import pickle
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import Files, Flow, InputError, JobError, Lookup
from tests.flows.logs import counted, log, values

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
A, B = (Flow(name=name, time="ts", watermark="bounded(5s)") for name in "ab")


def test_a_where_step_lets_its_rows_move_the_watermark_and_a_logs_where_does_not():
    rows = log([0, 100, 1], v=[1, 0, 1])
    assert A.where("v > 0").sort().run(rows).stats.late == 1
    assert A.with_log("a", where="v > 0").sort().run(rows).stats.late == 0


def test_a_column_is_replaced_in_its_place_and_a_name_means_the_inputs():
    made = {"v": "v * 10", "double": lambda rows: pc.multiply(rows["v"], 2), "both": "v + double"}
    result = A.columns(made).run(log([0], v=[1], w=[5]))
    assert result.rows.drop_columns("ts").to_pylist() == [{"v": 10, "w": 5, "double": 2, "both": 3}]
    assert result.rows.column_names == ["ts", "v", "w", "double", "both"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rows: rows["v"].to_numpy() * 2, [2, 4]),
        (lambda rows: np.array([each * 2 for each in rows["v"].to_pylist()]), [2, 4]),
        (lambda rows: [f"#{each}" for each in rows["n"].to_pylist()], ["#1", "#2"]),
        (lambda rows: pl.from_arrow(rows)["v"] / 2, [0.5, 1.0]),
        (lambda rows: rows.to_pandas()["v"] + 1, [2, 3]),
    ],
)
def test_a_function_may_give_any_kind_of_array(function, expected):
    flow = A.rolling(columns={"n": "count()"}).columns({"made": function})
    made = flow.run(log([0, 1], v=[1, 2])).rows["made"].to_pylist()
    assert [(each, type(each)) for each in made] == [(each, type(each)) for each in expected]
    stream = flow.start()
    stream.push(log([0], v=[1]))
    stream = flow.restore(stream.snapshot())
    stream.push(log([1], v=[2]))
    assert stream.finish().rows["made"].to_pylist() == expected


def test_nested_fields_serve_as_keys_and_are_not_added_to_the_rows():
    rows = log([0, 1, 2], user=[{"id": 1, "age": 30}, {"id": 2, "age": 40}, {"id": 1, "age": 31}])
    result = A.rolling(key="user.id", columns={"before": "lag(user.age)"}).dedupe("user.id", within="1s").run(rows)
    assert result.rows.column_names == ["ts", "user", "before"]
    assert values(result, "before") == [(30,), (None,), (None,)]
    joined = A.join(B, key="user.id", match="interval(0s, 0s)").select("user.age", "user_right.age")
    assert values(joined.run({"a": rows, "b": rows})) == [(30, 30), (31, 31), (40, 40)]


def test_explode_reads_lists_of_structs_and_json_arrays_alike(tmp_path):
    orders = [
        {"ts": 1, "items": [{"sku": "x", "price": 9}, {"sku": "y", "price": 10}]},
        {"ts": 2, "items": []},
        {"ts": 3, "items": None},
        {"ts": 4, "items": [{"sku": "x", "price": 100}]},
    ]
    (tmp_path / "orders.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in orders))
    totals = {"total": "sum(items.price)", "highest": "max(items.price * 1)"}
    flow = Flow(time="ts", time_unit="s").explode("items").window("tumbling(1m)", key="items.sku", aggregates=totals)
    for source in (pa.Table.from_pylist(orders), tmp_path / "orders.jsonl"):
        result = flow.run(source)
        assert values(result, "items.sku", "total", "highest") == [("x", 109, 100), ("y", 10, 10)]
        assert (result.stats.accepted, result.stats.filtered) == (2, 2)


def test_a_long_explosion_comes_in_pieces_and_keeps_each_steps_place():
    rows = log([0, 100, 1, 101], items=[list(range(150_000)), [1], list(range(150_000)), [2]])
    results = list(A.explode("items").replay(rows))
    assert max(len(each.rows) for each in results) < 150_000
    result = A.explode("items").window("tumbling(10s)").run(rows)
    assert (values(result, "count"), result.late["_row"].to_pylist()) == ([(150_000,), (2,)], [2])


def test_a_lookup_gives_all_its_columns_or_those_that_later_steps_name(tmp_path):
    (tmp_path / "shops.csv").write_text("id,region,rate\n007,north,0.5\n7,south,2\n")
    shops, rows = {"shop": Lookup(tmp_path / "shops.csv", on="id")}, log([0, 1, 2], shop=["007", "7", "8"], v=[4, 4, 4])
    for flow in (A.lookup(shops), A.with_log("a", lookup=shops), A.sort().lookup(shops)):
        assert flow.run(rows).rows.column_names == ["ts", "shop", "v", "shop.region", "shop.rate"]
        taxed = flow.columns({"tax": "v * shop.rate"}).select("shop.region", "tax")
        assert values(taxed.run(rows)) == [("north", 2.0), ("south", 8.0), (None, None)]


def test_text_has_one_type_in_every_step(tmp_path):
    (tmp_path / "a.csv").write_text(
        "ts;k;price;took\n01/02/2025 10:00;007;9,5;9s\n01/02/2025 10:05;007;10,5;1m30s\n13/02/2025 10:00;7;1,0;1s\n"
    )
    (tmp_path / "b.csv").write_text("at,k,limit\n2025-01-01T00:00:00Z,007,10\n")
    left = Flow(name="a", time="ts", time_zone="Europe/Berlin", watermark="bounded(1h)")
    flow = left.rolling(key="k", columns={"gap": "ts - lag(ts)", "slowest": "max(took)"})
    flow = flow.join(Flow(name="b", time="at"), key="k", match="asof()").where("price > limit")
    flow = flow.columns({"hour": "hour(ts)", "since": "ts - at"}).select("k", "gap", "slowest", "hour", "since")
    result = flow.run({name: tmp_path / f"{name}.csv" for name in "ab"})
    assert values(result) == [("007", timedelta(minutes=5), timedelta(seconds=90), 10, timedelta(31, 9 * 3600 + 300))]


def test_text_that_a_step_makes_keeps_its_type_in_a_snapshot():
    flow = (
        A.columns({"amount": "json(payload, 'amount')"}).sort().window("tumbling(1m)", aggregates={"s": "sum(amount)"})
    )
    stream = flow.start()
    stream.push(log([0, 1], payload=['{"amount": 9}', '{"amount": 10}']))
    stream = flow.restore(stream.snapshot())
    stream.push(log([2], payload=['{"amount": 1.5}']))
    assert values(stream.finish(), "s") == [(20.5,)]


def test_a_union_widens_types_and_fills_what_an_input_lacks():
    logs = {"a": log([0], v=pa.array([1], pa.int8()), only=["x"]), "b": log([1500], "ms", v=[2.5])}
    result = A.union(B).run(logs)
    assert result.rows.schema == pa.schema({"ts": pa.timestamp("ms"), "v": pa.float64(), "only": pa.string()})
    assert values(result, "v", "only") == [(1.0, "x"), (2.5, None)]


@pytest.mark.parametrize("first", ["a", "b"])
def test_a_windows_row_is_one_of_the_finest_ticks_before_its_end_whichever_log_comes_first(first):
    flow = B.join(A.window("tumbling(10s)"), match="asof()", how="left").select("v", "count")
    logs, stream = {"a": log([0, 1, 16]), "b": log([9998, 9999], "ms", v=[1, 2])}, flow.start()
    results = []
    for name in sorted(logs, key=lambda name: name != first):
        results.append(stream.push({name: logs[name]}))
        stream = flow.restore(stream.snapshot())
    assert [row for each in (*results, stream.finish()) for row in values(each)] == [(1, None), (2, 2)]


FLOWS = [
    A.dedupe("id", within="1m").rolling(key="k", columns={"total": "sum(v)", "most": "max(v, over=1m)"}),
    A.dedupe("id", within="1m").window("session(1m)", key="k", aggregates={"total": "sum(v)"}),
    A.where("v > 0").window("tumbling(1m)", key="k", aggregates={"total": "sum(v)"}).sort(),
    A.sequence(key="k", steps={"one": "v > 0", "two": "v > 1"}, within="1m").dedupe("one.id", within="1m"),
    A.union(A).join(A, key="k", match="interval(-1m, 0s)").window("tumbling(1m)", aggregates={"l": "last(v_right)"}),
]


@pytest.mark.parametrize("flow", FLOWS)
def test_types_widen_while_a_flow_holds_state(flow):
    first = log([0, 10, 20], k=pa.array([1, 1, 2], pa.int8()), id=[1, 2, 3], v=[1, 2, 3])
    later = log([20_500, 21_000, 22_000], "ms", k=[1, 2, 1000], id=[4.5, 3.0, 5.0], v=[0.5, 9, 2])
    stream = flow.start()
    results = [stream.push(first), stream.push(later), stream.finish()]
    whole = flow.run(pa.concat_tables([first.cast(later.schema), later])).rows
    assert counted(*(each.rows.cast(whole.schema) for each in results if len(each.rows))) == counted(whole)


def test_a_log_that_never_has_types_gives_nulls(tmp_path):
    flow = A.sort().join(B.where("w > 0"), key="k", match="asof()", how="left").columns({"n": "coalesce(w, 0)"})
    stream = flow.union(B).select("k", "n").start()
    assert len(stream.push(a=log([0, 100], k=[1, 2])).rows) == 0
    assert stream.explain().log == "b"
    assert values(stream.finish()) == [(1, 0), (2, 0)]


def test_rows_that_are_rejected_reach_no_branch(tmp_path):
    (tmp_path / "a.csv").write_text("ts,v\n" + "".join(f"{n},1\n" for n in range(99)) + "never,1\n5,many\n")
    rows = Flow(time="ts", time_unit="s", on_invalid="reject")
    result = rows.union(rows).window("tumbling(1h)", aggregates={"total": "sum(v)"}).run(tmp_path / "a.csv")
    assert (values(result, "total"), result.rejected["_row"].to_pylist()) == ([(198,)], [99, 100])


def test_only_the_columns_that_a_step_needs_are_read(tmp_path):
    (tmp_path / "a.csv").write_text("ts,k,v,w\n100,a,1,2\n0,a,1,2\n")
    flow = Flow(time="ts", time_unit="s", watermark="monotonic()").rolling(key="k", columns={"n": "sum(v)"})
    assert flow.select("n").run(tmp_path / "a.csv").late.column_names == ["ts", "k", "v", "_row", "_file", "_watermark"]
    assert "w" in flow.run(tmp_path / "a.csv").late.column_names


def test_a_dict_is_of_logs_unless_it_is_of_columns(tmp_path):
    flow, times = Flow(name="ts", time="ts"), [datetime(2025, 1, 1)]
    (tmp_path / "a.csv").write_text("ts\n2025-01-01\n")
    table, path = pa.table({"ts": times}), str(tmp_path / "a.csv")
    for source in (table, {"ts": table}, {"ts": times}, {"ts": table["ts"]}, {"ts": ["2025-01-01"]}, {"ts": path}):
        assert flow.run(source).stats.accepted == 1
    for source in ({"log": [path]}, {"log": Files(path)}, {"log": [{"ts": times[0]}]}, {"log": {"ts": times}}):
        assert Flow(time="ts").run(source).stats.accepted == 1
    with pytest.raises(JobError, match="The log 'b' has no source"):
        A.union(B).run({"a": table})
    with pytest.raises(JobError, match="no log called 'c'"):
        A.union(B).start().push({"c": table})


def test_a_flow_is_a_value_and_draws_its_steps():
    def make():
        return A.dedupe("id", within="1h").join(B.where("v > 0"), key="k", match="asof()").sort()

    assert make() == pickle.loads(pickle.dumps(make())) != make().sort()
    assert len({make(), make()}) == 1
    with pytest.raises(AttributeError, match="immutable"):
        make().time = "other"
    assert str(make()).splitlines() == [
        "a: log(time='ts', watermark='bounded(5s)')",
        "  1. dedupe(on=['id'], within='1h')",
        "b: log(time='ts', watermark='bounded(5s)')",
        "  2. where(condition='v > 0')",
        "  3. join(key=['k'], match='asof()') <- 1, 2",
        "  4. sort()",
    ]


def test_explain_names_the_log_and_the_step_and_the_watermark_that_it_needs():
    flow = A.sort().join(B, key="k", match="interval(0s, 1m)", how="left").window("tumbling(10s)")
    stream = flow.start()
    stream.push({"a": log([0, 500], k=[1, 1]), "b": log([1, 20], k=[1, 1])})
    found = stream.explain()
    assert (found.log, found.step, found.needs) == ("b", "step 2 (join)", datetime(1970, 1, 1, 0, 1, 10))
    assert len(stream.advance(watermark=found.needs - timedelta(seconds=1), log="b").rows) == 0
    assert len(stream.advance(watermark=found.needs, log="b").rows) == 1
    assert stream.explain(datetime(1970, 1, 1, 0, 0, 5)).fired
    assert stream.explain(datetime(1970, 1, 1, 0, 20)).log == "b"
    assert stream.partitions["log"].to_pylist() == ["a", "b"]


def test_explain_names_an_attempt_that_has_no_deadline():
    stream = A.sequence(steps={"one": "v == 1", "two": "v == 2"}).window("tumbling(10s)").start()
    stream.push(log([0, 500, 600], v=[1, 0, 0]))
    assert (stream.explain().step, "Set within" in str(stream.explain())) == ("step 1 (sequence)", True)


def test_a_bad_json_array_is_an_error_of_its_step():
    with pytest.raises(InputError, match=r"In step 1 \(explode\).*not a JSON array"):
        A.explode("items").run(log([0], items=["{}"]))


@pytest.mark.parametrize(
    "condition", ["n > 9", "took > limit_right", "hour(ts) == 1 and hour(ts_right) == 1 and n > 9"]
)
def test_a_joins_condition_reads_text_and_times_as_their_logs_do(condition):
    rows = {"ts": [1, 2], "n": ["9", "10"], "took": ["9s", "1m30s"], "limit": ["20s"] * 2}
    left, right = (Flow(name=name, time="ts", time_unit="s", time_zone="Europe/Berlin") for name in "ab")
    flow = left.join(right.sort(), match="interval(0s, 0s)", condition=condition)
    assert values(flow.select("n").run({"a": rows, "b": rows})) == [("10",)]
