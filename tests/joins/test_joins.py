"""A join's columns, errors, memory and tools."""

import json
import pickle
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine import InputError, Job, JobError, Join, Side, StateError, doctor
from engine._cli import app
from engine._run.progress import observing

SIDE = Side(time="ts", key="k", watermark="monotonic()")
JOIN = Join(SIDE, SIDE, "interval(0s, 10s)")


def log(times, **columns):
    return pa.table({"ts": pa.array(times, pa.timestamp("s")), "k": [1] * len(times)} | columns)


def test_the_columns_of_joined_rows():
    left, right = log([1], v=[2], tags=[["a"]]), log([3], v=[4], v_right=[5], big=[6]).rename_columns({"k": "other"})
    join = JOIN.replace(right=SIDE.replace(key="other", columns={"twice": "v * 2"}))
    (row,) = join.run(left, right).joined.drop_columns(["ts", "ts_right"]).to_pylist()
    assert list(row.items()) == [
        *[("k", 1), ("v", 2), ("tags", ["a"])],
        *[("v_right_right", 4), ("v_right", 5), ("big", 6), ("twice", 8)],
    ]
    narrow = join.replace(left=SIDE.replace(keep=[]), right=join.right.replace(keep=["v", "twice"]))
    for condition in ("big > 5", "left.v < right.v", "v == 4 and ts_right > ts"):
        assert narrow.replace(condition=condition).run(left, right).joined.to_pylist() == [{"k": 1, "v": 4, "twice": 8}]
    assert join.replace(how="anti").run(left, right).joined.column_names == ["k", "ts", "v", "tags"]


def test_sides_with_nothing_to_carry():
    bare = Side(time="ts", keep=[], where="k == 1")
    join = Join(bare, bare, "tumbling(10s)").then(window="tumbling(1m)")
    assert join.run(log([1, 2, 3], k=[1, 1, 2]), log([4, 5, 15])).windows["count"].to_pylist() == [4]


@pytest.mark.parametrize(
    ("left", "right", "key"),
    [
        (pa.array([-1, 7], pa.int8()), pa.array([2**64 - 1, 7], pa.uint64()), 7),
        (pa.array([1, 7]), pa.array([1.5, 7], pa.float32()), 7),
        (pa.array([1, 7]), pa.array([Decimal("1.01"), Decimal("7.00")]), 7),
        (pa.array([1, 7], pa.timestamp("s")), pa.array([1, 7000], pa.timestamp("ms")), datetime(1970, 1, 1, 0, 0, 7)),
    ],
)
def test_keys_are_widened(left, right, key):
    assert JOIN.run(log([1, 1], k=left), log([1, 1], k=right)).joined["k"].to_pylist() == [key]


@pytest.mark.parametrize(
    ("right", "cause"),
    [
        (log([1], k=[b"1"]), "left key 'k' has the type int64, and the right key 'k' has binary"),
        (log([1], k=[True]), "cannot be compared"),
        (log([1], k=[1.0]), "cannot hold a value of the left side"),
        (
            log([1], ts=[datetime.now(UTC)]),
            "left side's times in 'ts' have no zone, and the right side's .* are instants",
        ),
        (
            log([1], ts=pa.array([1], pa.timestamp("ns")), k=[2]),
            "left side has a time that the join cannot count in ns",
        ),
        (log([None]), "On the right side: In row 0"),
        (log([1]).drop_columns("k"), "On the right side: The input has no column 'k'"),
    ],
)
@pytest.mark.filterwarnings("ignore::floodmark.FloodmarkWarning")
def test_sides_that_do_not_go_together(right, cause):
    left = log([2**40], k=[2**53 + 1])
    with pytest.raises(InputError, match=cause):
        JOIN.run(left, right)
    stream = JOIN.start()
    stream.push(left=left)
    with pytest.raises(InputError, match=cause):
        stream.push(right=right)
    assert len(stream.push(right=left).joined) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"match": "session(1m)"}, "cannot match by sessions"),
        ({"match": "interval(5s, 1s)"}, "Swap them"),
        ({"match": "asof(direction=closest)"}, "Choose from"),
        ({"match": "asof(strict=maybe)"}, "Choose from"),
        ({"match": "asof()", "how": "full"}, "has no how='full'"),
        ({"match": "asof()", "condition": "v > 1"}, "cannot take a condition"),
        ({"right": Side(time="ts")}, "same number of columns"),
        ({"right": {"time": "ts", "key": "k", "window": "tumbling(1m)"}}, "In right: .* use then"),
        ({"watermark": "never()"}, "belongs to each side"),
        ({"then": {"window": "tumbling(1m)", "aggregates": {"n": "merge(n)"}}}, "a join has none"),
    ],
)
def test_what_cannot_work_is_refused_when_the_join_is_built(options, cause):
    with pytest.raises(JobError, match=cause):
        JOIN.replace(**options)


def test_copies_are_equal():
    join = JOIN.replace(how="left", condition="v > 1", left=SIDE.replace(keep=["v"])).then(window="tumbling(1h)")
    assert pickle.loads(pickle.dumps(join)) == eval(repr(join)) == join.replace() != JOIN
    assert (join.left.keep, join.right.keep, join.left.key) == (("v",), True, ("k",))


def test_a_snapshot_is_of_one_join():
    saved = JOIN.start().snapshot()
    with pytest.raises(StateError, match="how was 'inner', and is 'left'"):
        JOIN.replace(how="left").restore(saved)
    with pytest.raises(StateError, match="of a join, and this is a job"):
        Job(time="ts", window="tumbling(1m)").restore(saved)


@pytest.mark.parametrize("right", [[], iter([]), log([])])
def test_a_side_with_no_rows(right):
    join = JOIN.replace(how="left", condition="ts_right > ts")
    assert join.run(log([1, 2]), right).joined["k"].to_pylist() == [1, 1]


def test_a_side_that_never_came_has_null_columns():
    stream = (
        JOIN.replace(how="left").then(window="tumbling(1m)", aggregates={"n": "count()", "paid": "sum(paid)"}).start()
    )
    stream.push(left=log([1, 2]))
    assert stream.finish().windows.select(["n", "paid"]).to_pylist() == [{"n": 2, "paid": None}]


def test_advance_releases_rows():
    stream = JOIN.replace(how="left").start(right=log([]).schema)
    stream.push(left=log([1, 20]))
    assert not stream.advance(watermark="1970-01-01T00:01:00", side="left").joined
    assert len(stream.advance(watermark="1970-01-01T00:00:12", side="right").joined) == 1
    assert (stream.stats.left.unmatched, stream.stats.left.waiting) == (1, 1)


@pytest.mark.parametrize(
    "match", ["interval(-5s, 20s)", "asof(within=30s)", "asof(within=9s, direction=forward)", "sliding(20s, 10s)"]
)
def test_memory_is_flat(match):
    def peak(rows):
        both = log(np.arange(rows) // 50, k=np.arange(rows), note=["x" * 40] * rows)
        results = Join(SIDE, SIDE, match).replay(iter(both.to_batches(997)), iter(both.to_batches(1499)), threads=1)
        return max(each.stats.state_bytes for each in results)

    assert peak(100_000) < 1.5 * peak(10_000)


def test_rows_that_wait_long_do_not_pin_their_batches():
    stream = Join(SIDE, SIDE, "asof()").start()
    for number in range(40):
        rows = log([number] * 500, k=[number] * 500, note=["x" * 1000] * 500)
        stream.push(left=rows[:1], right=rows)
    assert stream.stats.right.waiting < 600
    assert stream.stats.state_bytes < 5 * rows.nbytes


def test_a_caller_may_refill_the_arrays_that_it_has_pushed():
    side = SIDE.replace(time_unit="s")
    stream, results = Join(side, side, "asof()").start(), []
    left, right = ({name: np.zeros(1, np.int64) for name in ("ts", "k", "v")} for _ in range(2))
    for number in range(4):
        for rows in (left, right):
            rows["ts"][:], rows["v"][:] = number, 10 * number
        results.append(stream.push(left=left, right=right))
    rows = [(row["v"], row["v_right"]) for each in [*results, stream.finish()] for row in each.joined.to_pylist()]
    assert rows == [(0, 0), (10, 10), (20, 20), (30, 30)]


def test_one_row_with_many_matches_comes_in_pieces():
    right = log([5] * 3000)
    results = JOIN.replay(log([0, 0], note=["x" * 50_000, ""]), right)
    sizes = [each.joined.nbytes for each in results]
    assert sum(sizes) > 150e6
    assert max(sizes) < 30e6


@pytest.mark.parametrize("how", ["semi", "anti"])
def test_a_hot_key_need_not_list_its_pairs(how):
    times = np.random.default_rng(0).integers(0, 100, 300_000)
    side = SIDE.replace(watermark=None)
    result = Join(side, side, "interval(50s, 1h)", how).run(log(times), log(times))
    assert len(result.joined) == np.count_nonzero((times < 50) == (how == "semi"))
    assert result.right.stats.unmatched == np.count_nonzero(times < 50)


def test_the_memory_limit_names_the_side_that_holds_rows_back():
    with pytest.raises(StateError, match="The left ones go as the right watermark moves"):
        JOIN.replace(right=SIDE.replace(watermark=None)).run(log(range(9000)), log([1]), memory_limit="50kB")


def test_explain_and_the_doctor_name_the_side_that_is_behind():
    slow = SIDE.replace(partition="part", known_partitions=[0, 1])
    left, right = log(range(0, 4000, 2)), log([0, *range(2, 4000, 2)], part=[1] + [0] * 1999)
    for join, logs, name in (
        (JOIN.replace(right=slow), (left, right), "right"),
        (JOIN.replace(left=slow), (right, left), "left"),
    ):
        stream = join.start()
        stream.push(left=logs[0])
        assert stream.explain().side == "right"
        stream.push(right=logs[1])
        diagnosis = doctor(join, *logs)
        for explanation in (stream.explain(), diagnosis.explanation):
            assert (explanation.side, explanation.held_by) == (name, 1)
            assert f"The {name} side holds the output back" in str(explanation)
        assert [each.message[: len(name) + 12] for each in diagnosis.findings if each.code == "idle-partition"] == [
            f"On the {name} side"
        ]
        assert name in str(diagnosis)


def test_the_doctor_counts_late_rows_as_the_join_does():
    times = np.arange(3000) - np.random.default_rng(1).integers(0, 3, 3000)
    left = log(times).set_column(0, "ts", pa.array(times * 300, pa.timestamp("ms")))
    assert doctor(JOIN, left, log([1])).left.stats.late == JOIN.run(left, log([1])).left.stats.late > 0


@pytest.mark.parametrize("stop_at", [1, 4, 9, 14])
def test_an_interrupted_write_gives_each_row_once(tmp_path, stop_at):
    for name, rows in (("left", 600), ("right", 250)):
        pq.write_table(
            log(range(rows), k=np.arange(rows) % 7, n=range(rows)), tmp_path / f"{name}.parquet", row_group_size=90
        )
    join, sources = JOIN.replace(how="full"), [tmp_path / "left.parquet", tmp_path / "right.parquet"]
    settings = {"checkpoint": tmp_path / "saved", "checkpoint_every": 60}
    with pytest.raises(KeyboardInterrupt), observing(mock.Mock(side_effect=[*[None] * stop_at, KeyboardInterrupt])):
        join.write(*sources, tmp_path / "out", **settings)
    stats, whole = join.write(*sources, tmp_path / "out", **settings), join.run(*sources)
    order = [("n", "ascending"), ("n_right", "ascending")]
    assert pq.read_table(tmp_path / "out/joined").sort_by(order) == whole.joined.sort_by(order)
    assert (stats.emitted, stats.left.unmatched) == (whole.stats.emitted, whole.left.stats.unmatched)
    assert join.write(*sources, tmp_path / "out", **settings).right.rows == 250


def test_the_command(tmp_path):
    (tmp_path / "orders.csv").write_text("ts,order,total\n1,7,10\n2,x8,9\n3,9,5\n")
    (tmp_path / "payments.csv").write_text("paid_at;order;total\n5;7;9\n6;9;50\n")
    (tmp_path / "join.toml").write_text(
        'time = "ts"\nkey = "order"\nmatch = "interval(0s, 1m)"\n[right]\ntime = "paid_at"\n'
    )

    def joined(*flags, code=0):
        logs = [str(tmp_path / name) for name in ("orders.csv", "payments.csv")]
        result = CliRunner().invoke(app, ["join", *logs, "--time-unit", "s", *map(str, flags)], catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        return result

    flags = ["--time", "ts", "--right-time", "paid_at", "--key", "order", "--match", "interval(0s, 1m)"]
    for job in (flags, ["--job", tmp_path / "join.toml"]):
        result = joined(*job, "--condition", "total_right < total", "--format", "jsonl", "--right-delimiter", ";")
        assert json.loads(result.stdout) == {"order": "7", "ts": "1", "total": 10, "paid_at": "5", "total_right": 9}
        assert "Left, 3 rows: 3 accepted, 0 late, 0 rejected; 2 with no match." in result.stderr
    then = 'window="tumbling(1h)", aggregates={n="sum(doubled)"}'
    joined(*flags, "--right-column", "doubled=total * 2", "--then", then, "--out", tmp_path / "out")
    assert pq.read_table(tmp_path / "out/windows")["n"].to_pylist() == [118]
    assert "holds the output back" in joined(*flags, "--doctor").stdout
    assert "needs the option match" in joined(*flags[:-2], code=2).stderr
