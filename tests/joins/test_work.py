"""A join's work grows with its columns and its rows, and not with their squares. The tests count, and time nothing."""

import random
import sys
import tracemalloc
from collections import Counter

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from engine import Job, Join, Side
from engine._spec.expressions import Expression
from tests.effort import seeds

SIDE = Side(time="ts", time_unit="s", key="k")
CONDITIONS = [
    "v >= 0",
    "v_right < 0",
    "v < v_right",
    "v_right <= v - 150",
    "v == v_right",
    "v * 0 != v_right * 0",
    "v * 0 < v_right * 0",
    "v != v_right",
    "v % 2 == 0 and v_right > 5",
    "v % 7 == v_right % 7 and real > real_right",
    "word == word_right and v_right in (1, 2, 3)",
    "real >= v_right and ts_right > 5",
    "v + v_right > 20",
]
WITHOUT_SHORTCUTS = [
    "v != 0 and v_right // v > v_right - 1",
    "real >= v_right and ts < ts_right",
    "word > word_right",
    "v < v_right < v + 3",
    "v + v_right == 100",
    "v == 1 or v_right == 2",
    "real_right == real / real",
]


def log(values, times=None, keys=None):
    return pa.table(
        {
            "ts": range(len(values)) if times is None else times,
            "k": [1] * len(values) if keys is None else keys,
            "id": range(len(values)),
            "v": pa.array(values, pa.int64()),
            "real": pa.array([None if each is None else (each - 3) / 2 for each in values], pa.float64()),
            "word": pa.array([None if each is None else f"w{each % 50}" for each in values], pa.string()),
        }
    )


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_hot_key_tests_its_condition_on_few_pairs(condition, shuffled, monkeypatch):
    evaluate, tested, count = Expression.evaluate, [], 4000

    def counting(self, batch, *arguments):
        tested.append(batch.num_rows)
        return evaluate(self, batch, *arguments)

    monkeypatch.setattr(Expression, "evaluate", counting)
    rows = log((np.random.default_rng(0).permutation(count) if shuffled else np.arange(count)).tolist())
    Join(SIDE, SIDE, "interval(-1d, 1d)", "semi", condition=condition).run(rows, rows, threads=1)
    assert count < sum(tested) < 80 * count


@pytest.mark.parametrize("condition", [*CONDITIONS, *WITHOUT_SHORTCUTS])
@pytest.mark.parametrize("seed", seeds(1))
def test_semi_and_anti_joins_agree_with_every_pair_tested(condition, seed, monkeypatch):
    monkeypatch.setattr("engine._operators.join._FEW_PAIRS", 1)
    monkeypatch.setattr("engine._operators.join._FEW_PAIRS_PER_ROW", 0)
    monkeypatch.setattr("engine._operators.join._MOST_PAIRS", 200)
    monkeypatch.setattr("engine._operators.join._LINK_STEPS", (50, 0))
    monkeypatch.setattr("engine._join.probing._LEAST_PAIRS", 8)
    monkeypatch.setattr("engine._join.probing._PAIRS_TO_NARROW", 0)
    rng, logs = random.Random(f"{condition}{seed}"), []
    for _ in range(2):
        most, rows = rng.choice([4, 30, 300]), range(rng.randint(60, 200))
        values = [None if rng.random() < 0.1 else rng.randrange(most) for _ in rows]
        logs.append(log(values, [rng.randrange(60) for _ in rows], [rng.choice([1, 1, 2, None]) for _ in rows]))
    match = rng.choice(["interval(-3s, 9s)", "interval(-1m, 1m)", "sliding(20s, 10s)"])
    join = Join(SIDE, SIDE, match, condition=condition)

    def rows_of(table):
        return Counter(
            zip(*(table[name].to_pylist() for name in table.column_names if name in ("id", "window_end")), strict=True)
        )

    for how in ("semi", "anti"):
        outer = join.replace(how="left").run(*logs)
        is_matched = outer.joined["id_right"].is_valid().to_numpy()
        wanted = set(rows_of(outer.joined.filter(is_matched == (how == "semi"))))
        result = join.replace(how=how).run(*(iter(each.to_batches(rng.choice([25, 500]))) for each in logs))
        assert rows_of(result.joined) == Counter(wanted)
        assert result.left.stats.unmatched == outer.left.stats.unmatched
        assert result.right.stats.unmatched == outer.right.stats.unmatched


def test_a_semi_join_of_one_key_agrees_with_duckdb():
    left, right = (log(np.random.default_rng(seed).integers(0, 5000, 3000).tolist()) for seed in (1, 2))
    join = Join(SIDE, SIDE, "interval(-10m, 5m)", "semi", condition="v + 4900 < v_right")
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("l", left)
        connection.register("r", right)
        on = "r.ts BETWEEN l.ts - 600 AND l.ts + 300 AND l.v + 4900 < r.v"
        wanted = [
            number for (number,) in connection.sql(f"SELECT id FROM l SEMI JOIN r ON {on} ORDER BY id").fetchall()
        ]
    assert sorted(join.run(left, right).joined["id"].to_pylist()) == wanted != []


def allocations(action):
    """The bytes that Python allocates, summed over the calls that are made. Work for each column allocates some."""
    total = 0

    def note(*_):
        nonlocal total, before
        now, peak = tracemalloc.get_traced_memory()
        total, before = total + peak - before, now
        tracemalloc.reset_peak()

    tracemalloc.start()
    before = 0
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return total


def restored(rows):
    stream = (join := Join(SIDE, SIDE, "interval(0s, 1m)", condition="c1 > 0")).start(threads=1)
    stream.push(left=rows, right=rows)
    join.restore(stream.snapshot(), threads=1).finish()


KEEPING = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()", keep=True)


@pytest.mark.parametrize("run", [restored, lambda rows: KEEPING.run(rows, threads=1)], ids=["join", "job"])
@pytest.mark.filterwarnings("ignore::floodmark.FloodmarkWarning")
def test_work_is_linear_in_the_columns(run):
    def work(columns):
        rows = pa.table(
            {"ts": [5, 1], "k": [1, 1]} | {f"c{n}": pa.array([n, n], pa.decimal128(9, 2)) for n in range(columns)}
        )
        return allocations(lambda: run(rows))

    work(2)
    none, some, twice = work(2), work(102), work(202)
    assert twice - some < 1.1 * (some - none)
