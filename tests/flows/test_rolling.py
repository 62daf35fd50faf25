"""The operator of `rolling` against its model, and the work and the memory that it takes."""

import math
import pickle
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, JobError, StateError
from engine._operators.rolling import RollingNode
from engine._spec.aggregates import KINDS
from engine._spec.options import STAGE_TIME
from engine._spec.rolling import Rolling
from tests.effort import examples
from tests.flows.driving import (
    ORDER,
    SECOND,
    Delivery,
    Driver,
    batch_of,
    deliveries,
    model_rows,
    node_of,
    random_times,
    row_type,
)
from tests.flows.model_rolling import rolling

TYPES = {
    "k": pa.string(),
    "j": pa.int32(),
    "i": pa.int64(),
    "u": pa.uint8(),
    "x": pa.float64(),
    "odd": pa.float64(),
    "d": pa.decimal128(10, 2),
    "s": pa.string(),
    "b": pa.bool_(),
}
CHOICES = {
    "i": [-(2**40), -3, 0, 1, 2, 5, 8, 100],
    "u": [0, 1, 200, 255],
    "x": [-2.5, 0.0, 0.25, 1.0, 3.5, 7.0, 1024.0],
    "odd": [math.nan, math.inf, -math.inf, -0.0, 0.0, 1.5],
    "d": [Decimal(text) for text in ("-1.25", "0.00", "2.50", "99999999.75")],
    "s": ["", "a", "b", "a text too long to fit in a cell", "another text too long for a cell"],
    "b": [True, False],
}
ANY, NUMBERS = "i u x odd d s b", "i u x d"
CALLS = [
    "count(",
    *(f"{name}({column}, " for name in ("count", "min", "max", "first", "last", "collect") for column in ANY.split()),
    *(f"{name}({column}, " for name in ("count_distinct", "approx_distinct") for column in ANY.split()),
    *(f"{name}({column}, " for name in ("sum", "mean", "variance", "stddev", "median") for column in NUMBERS.split()),
    *(f"{name}({column}, " for name in ("sum", "mean", "variance") for column in ("odd", "i * 2")),
    *(f"increase({column}, " for column in NUMBERS.split()),
    *(f"{name}({column}, " for name in ("quantile", "approx_quantile") for column in ("x, 0.3", "i, 1", "u, 0")),
    "approx_percentile(i, 90%, ",
    *(f"{name}({pair}, " for name in ("min_by", "max_by") for pair in ("s, i", "i, odd", "x, s", "b, d", "d, u")),
    *(f"top_k({arguments}, " for arguments in ("x, 2", "s, 3", "s, 2, by=odd", "i, 1, by=d")),
]
FRAMES = [
    "",
    "closed=left",
    *(f"over={span}, closed={closed}" for span in ("1s", "4s", "1m") for closed in ("right", "both", "left")),
    "over=0s, closed=both",
    "over=2500ms",
    *(f"rows={count}, closed={closed}" for count in (1, 3, 40) for closed in ("right", "left")),
]


def call_text(call, *settings):
    return f"{call}{', '.join(filter(None, settings))})"


def make_rows(seed, count, keys=3):
    random = np.random.default_rng(seed)
    nulls_from = {name: random.choice([0, count // 2, count]) for name in CHOICES}
    names = ["a key that is too long for a cell", None, *"abcdefgh"][:keys]

    def value(name, position):
        is_null = position >= nulls_from[name] and random.random() < 0.3
        return None if is_null else CHOICES[name][random.integers(len(CHOICES[name]))]

    return [
        {"k": names[random.integers(keys)], "j": int(random.integers(2)), "_time": time, ORDER: position}
        | {name: value(name, position) for name in CHOICES}
        for position, time in enumerate(random_times(random, count))
    ]


def is_same(ours, expected, tolerance):
    if isinstance(expected, list):
        return (
            isinstance(ours, list) and len(ours) == len(expected) and all(map(is_same, ours, expected, [0] * len(ours)))
        )
    if isinstance(ours, float) and expected is not None:
        return ours == pytest.approx(float(expected), rel=tolerance, abs=tolerance * 1e-3, nan_ok=True)
    return ours == expected


def assert_as_modelled(step, found, rows):
    expected = rolling(step, rows)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            text = str(step.columns.get(name))
            assert is_same(ours[name], value, 0.01 if "approx" in text else 1e-6), (
                text,
                theirs[ORDER],
                ours[name],
                value,
            )


calls = st.one_of(
    st.builds(call_text, st.sampled_from(CALLS), st.sampled_from(FRAMES), st.sampled_from(["", "", "where=j == 1"])),
    st.builds("lag({}, {})".format, st.sampled_from(ANY.split()), st.sampled_from([1, 2, 9])),
)
steps = st.builds(
    Rolling,
    key=st.sampled_from([None, "k", "k", ("k", "j")]),
    columns=st.lists(calls, min_size=1, max_size=6).map(lambda texts: {f"c{n}": each for n, each in enumerate(texts)}),
    forget_after=st.sampled_from([None, None, "0s", "3s", "20s"]),
)


@examples(70)
@given(steps, st.integers(0, 2**32), st.sampled_from([5, 30, 70]), st.sampled_from([1, 3, 8]), deliveries)
def test_against_the_model(step, seed, count, keys, delivery):
    rows = make_rows(seed, count, keys)
    assert_as_modelled(step, delivery.run(node_of(RollingNode, step, row_type(TYPES)), rows), rows)


def test_the_calls_cover_every_aggregate():
    assert {call.partition("(")[0] for call in CALLS} == KINDS.keys() - {"merge"}


@pytest.mark.parametrize("frame", ["", "closed=left", "over=4s", "over=4s, closed=left", "rows=3"])
def test_every_call_in_each_kind_of_frame(frame):
    step = Rolling(
        key="k", columns={f"c{n}": call_text(call, frame) for n, call in enumerate(CALLS)}, forget_after="25s"
    )
    rows = make_rows(1, 40)
    found = Delivery(1, 5, 20, 1, 1 << 22).run(node_of(RollingNode, step, row_type(TYPES)), rows)
    assert_as_modelled(step, found, rows)


@pytest.mark.parametrize("frame", ["over=20s", "over=20s, closed=left", "rows=25", ""])
def test_a_hot_key_whose_ring_grows_and_shrinks(frame):
    texts = ["sum(i, ", "max(s, ", "count_distinct(s, ", "median(x, ", "collect(u, ", "top_k(i, 3, ", "count(x, "]
    step = Rolling(columns={f"c{n}": call_text(call, frame) for n, call in enumerate(texts)}, forget_after="50s")
    rows = make_rows(2, 420)
    for position, row in enumerate(rows):
        # One time has more rows than a pass of the kernel takes.
        row["_time"] = SECOND * (
            0 if position < 20 else 1 if position < 290 else 5 * position - 1440 + position // 330 * 60
        )
    found = Delivery(0, 0, 300, 0, 1 << 22).run(node_of(RollingNode, step, row_type(TYPES)), rows)
    assert_as_modelled(step, found, rows)


@pytest.mark.parametrize(("keys", "count"), [(1, 3_000), (1_500, 12_000)])
def test_long_frames_and_many_keys(keys, count):
    """With many keys that each come several times, a batch of words is taken key by key."""
    random = np.random.default_rng(keys)
    values = np.where(random.random(count) < 0.2, None, random.integers(0, 60, count)).tolist()
    rows = [
        {"k": int(key), "v": value, "s": f"{value!s:20}", "_time": n // 100 * SECOND, ORDER: n}
        for n, (key, value) in enumerate(zip(random.integers(0, keys, count), values, strict=True))
    ]
    of_words = {"sum": "sum(v, over=60s)", "last": "last(v, over=60s)", "distinct": "count_distinct(v, over=60s)"}
    columns = {"distinct": "count_distinct(s, rows=30)"} if keys == 1 else of_words | {"lag": "lag(v, 2)"}
    step = Rolling(key="k", columns=columns, forget_after="40s")
    driver = Driver(node_of(RollingNode, step, row_type({"k": pa.int64(), "v": pa.int64(), "s": pa.string()})))
    for first in range(0, count, count // 3):
        driver.push(batch_of(driver.node, rows[first : first + count // 3]), (first + count // 3) // 100)
    sample = [row for row in rows if row["k"] < 200]
    assert_as_modelled(step, [row for row in model_rows(driver.tables) if row["k"] < 200], sample)


def run(columns, values, **options):
    """Return the new columns for rows of one key, one second apart."""
    table = pa.table(values)
    node = node_of(RollingNode, Rolling(columns=columns, **options), row_type(table.schema))
    times = np.arange(len(table))
    hidden = {STAGE_TIME: pa.array(times, pa.timestamp("s")), ORDER: times}
    driver = Driver(node)
    driver.push(pa.record_batch({name: table[name].combine_chunks() for name in table.schema.names} | hidden))
    driver.finish()
    return pa.concat_tables(driver.tables).drop_columns(list(hidden))


def test_floats_are_never_subtracted():
    found = run({"sum": "sum(x, rows=2)", "variance": "variance(x, rows=2)"}, {"x": [1e300, math.inf, 1.0, 2.0, 4.0]})
    assert found.to_pylist()[3:] == [{"x": 2, "sum": 3, "variance": 0.5}, {"x": 4, "sum": 6, "variance": 2}]


def test_formulas_read_the_row_the_calls_and_other_columns():
    columns = {"v": "v - lag(v)", "n": "count(closed=left)", "share": "v / sum(v, rows=2) + n", "gap": "ts - lag(ts)"}
    found = run(columns, {"v": [1, 3, 1], "ts": pa.array([0, 5, 7], pa.timestamp("s"))})
    assert found.schema.names == ["v", "ts", "n", "share", "gap"]
    assert found.drop_columns("ts").to_pydict() == {
        "v": [None, 2, -2],
        "n": [0, 1, 2],
        "share": [1, 1.75, 2.25],
        "gap": [None, timedelta(seconds=5), timedelta(seconds=2)],
    }


@pytest.mark.parametrize("frame", ["", "rows=2"])
def test_results_have_the_types_of_a_window(frame):
    values = {
        "took": pa.array([1, 2], pa.duration("s")),
        "small": pa.array([1.5, 2], pa.float32()),
        "wide": pa.array([Decimal(10**60), Decimal(-1)], pa.decimal256(70, 0)),
        "none": pa.nulls(2),
        "lists": [[1], None],
    }
    texts = [
        "mean(took, ",
        "median(took, ",
        "increase(took, ",
        "max(small, ",
        "sum(wide, ",
        "sum(none, ",
        "count(lists, ",
    ]
    found = run({f"c{n}": call_text(call, frame) for n, call in enumerate(texts)}, values).drop_columns(list(values))
    fine = pa.duration("us")
    assert found.schema.types == [
        fine,
        fine,
        pa.duration("s"),
        pa.float32(),
        pa.decimal256(76, 0),
        pa.null(),
        pa.int64(),
    ]
    half = timedelta(seconds=1.5)
    assert list(found.to_pylist()[1].values()) == [half, half, timedelta(seconds=1), 2, 10**60 - 1, None, 1]


@pytest.mark.parametrize("call", ["sum(v)", "sum(v, rows=4)", "increase(v)", "increase(v, rows=4)"])
def test_a_sum_that_does_not_fit_is_an_error(call):
    with pytest.raises(StateError, match="does not fit in int64"):
        run({"total": call}, {"v": [0, 2**63 - 1, 0, 2**63 - 1]})


def test_sketches_of_all_rows_so_far_are_close_and_bounded():
    values = np.random.default_rng(0).permutation(60_000)
    found = run({"distinct": "approx_distinct(v)", "p90": "approx_percentile(v, 90%)"}, {"v": values})
    assert found["distinct"].to_numpy() == pytest.approx(np.arange(1, 60_001), rel=0.03)
    for count in (1, 10, 999, 60_000):
        assert found["p90"][count - 1].as_py() == pytest.approx(
            np.sort(values[:count])[-(-9 * count // 10) - 1], rel=0.01
        )


def test_long_lists_come_out_in_parts():
    step = Rolling(columns={"all": "collect(v)", "recent": "collect(v, over=1h)", "n": "count(rows=5)"})
    driver = Driver(node_of(RollingNode, step, row_type({"v": pa.int64()})))
    driver.push(batch_of(driver.node, [{"v": n, "_time": n * SECOND, ORDER: n} for n in range(2500)]))
    driver.finish()
    assert max(table.nbytes for table in driver.tables) < 12e6 < sum(table.nbytes for table in driver.tables) / 4
    assert driver.tables[-1].to_pylist()[-1]["recent"] == list(range(2500))


def test_a_hot_key_costs_its_rows():
    """Each frame holds up to 200,000 rows, so a cost in proportion to the frame would take hours."""
    count, texts = 200_000, ["sum(v, ", "min(v, ", "count_distinct(v, ", "median(v, ", "first(v, ", "increase(v, "]
    for frame in ("over=100000s", ""):
        found = run({f"c{n}": call_text(call, frame) for n, call in enumerate(texts)}, {"v": np.arange(count)})
        held = np.arange(count - 100_000 if frame else 0, count)
        expected = [held.sum(), held[0], len(held), np.median(held), held[0], len(held) - 1]
        assert list(found[-1:].to_pylist()[0].values())[1:] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"a": "sum(v, over=100s)", "b": "count_distinct(k, over=10s)"}},
        {"columns": {"a": "lag(v)", "b": "sum(v)", "c": "median(v)"}, "forget_after": "100s"},
    ],
)
def test_memory_is_flat_while_keys_come_and_go(options):
    driver = Driver(node_of(RollingNode, Rolling(key="k", **options), row_type({"k": pa.int64(), "v": pa.int64()})))
    sizes = []
    for start in range(0, 100_000, 1000):
        numbers = np.arange(start, start + 1000)
        times = pa.array(numbers // 10, pa.timestamp("s"))
        driver.push(pa.record_batch([numbers // 5, numbers, times, numbers], driver.node.edge().schema), start // 10)
        sizes.append(driver.size.state_bytes)
    assert max(sizes) < 1.2 * max(sizes[:10])
    driver.push(None, 20_000)
    assert driver.size.state_bytes < max(sizes) / 4
    assert not any(rows.num_rows for _, rows in driver.shards[0].dump())


@pytest.mark.parametrize("frame", ["", "over=4s", "rows=3"])
@pytest.mark.parametrize("narrow", [pa.int32(), pa.null()])
def test_state_goes_on_in_wider_types_and_finer_ticks(frame, narrow):
    texts = [call for call in CALLS if "(x" in call or ", x" in call] + ["count(", "max_by(s, x, "]
    step = Rolling(key="j", columns={f"c{n}": call_text(call, frame) for n, call in enumerate(texts)} | {"l": "lag(x)"})
    rows = [{name: row[name] for name in ("j", "x", "s", "_time", ORDER)} for row in make_rows(3, 40)]
    for row in rows[:25]:
        row["x"] = None if row["x"] is None or narrow == pa.null() else int(row["x"])
    driver = Driver(node_of(RollingNode, step, row_type({"j": pa.int8(), "x": narrow, "s": pa.string()})))
    driver.push(batch_of(driver.node, rows[:25]), rows[20]["_time"] // SECOND)
    wider = row_type({"j": pa.int64(), "x": pa.float64(), "s": pa.large_string()}, "ms")
    driver.restore(2, node_of(RollingNode, step, wider, earlier=driver.node), 1000)
    driver.push(batch_of(driver.node, rows[25:]))
    driver.finish()
    assert_as_modelled(step, model_rows(driver.tables), rows)


def test_saved_frames_out_of_order_are_refused():
    driver = Driver(node_of(RollingNode, Rolling(columns={"n": "count(over=1m)"}), row_type({"v": pa.int64()})))
    with pytest.raises(ValueError, match="not in order"):
        driver.shards[0].load("step frame 0", pa.record_batch({"time": [5, 4]}))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("sum(v, over=1h, rows=3)", "not both"),
        ("sum(v, rows=3, closed=both)", "Give over too"),
        ("sum(v, over=0s)", "more than zero"),
        ("sum(v, over=5)", "needs a unit"),
        ("sum(v, rows=0)", "whole number"),
        ("sum(v, closed=neither)", "Choose from"),
        ("sum(v, ovr=1h)", "no argument called 'ovr'"),
        ("lag(v, 0)", "whole number"),
        ("lag(sum(v))", "cannot take another"),
        ("merge(v)", "no aggregate called 'merge'"),
        (len, "not a rolling column"),
    ],
)
def test_a_wrong_column_is_refused_when_it_is_built(column, message):
    with pytest.raises(JobError, match=f"In columns, 'a': .*{message}"):
        Rolling(columns={"a": column})


@pytest.mark.parametrize(
    ("column", "message"),
    [("sum(amont)", "Did you mean 'amount'"), ("amont", "'amount'"), ("lag(lists)", "takes numbers")],
)
def test_a_wrong_name_or_type_is_refused_when_it_is_planned(column, message):
    with pytest.raises(InputError, match=message):
        run({"a": column}, {"amount": [1], "lists": [[1]]})


def test_the_options_are_a_value():
    step = Rolling(key="k", columns={"gap": "ts - lag(ts)", "n": "count(over=60m)"}, forget_after=timedelta(days=30))
    assert (
        str(step) == "rolling(key=['k'], columns={'gap': 'ts - lag(ts)', 'n': 'count(over=60m)'}, forget_after='30d')"
    )
    assert {pickle.loads(pickle.dumps(step)), Rolling(**step.options)} == {step}
    assert step != Rolling(**step.options | {"columns": {"gap": "ts - lag(ts, 2)", "n": "count(over=1h)"}})
