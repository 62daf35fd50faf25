"""`dedupe` on a side of a join and in `then`, and `lookup` after a join, against plain loops, on every backend."""

from collections import Counter
from contextlib import nullcontext
from datetime import date
from decimal import Decimal
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pytest

from engine import Job, JobError, Join, Side
from tests.effort import seeds
from tests.folders import visible, write_files
from tests.pools import InProcess, standing_in
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
WAYS = ["threads", "snapshots", "spill", "crowded", "ray", "ray and spill"]
READING = {"time": "ts", "time_unit": "s", "key": "k", "watermark": "bounded(6s)"}


def make_log(seed, rows=240):
    random = np.random.default_rng(seed)
    times = 100 + np.arange(rows) // 2 - random.choice([0, 3, 9], rows, p=[0.6, 0.3, 0.1])
    ids = pa.array(random.integers(0, 4, rows), mask=random.random(rows) < 0.1)
    return pa.table({"ts": times, "k": random.choice(["a", "b", "a key that is longer than a cell"], rows), "id": ids})


def punctual(log, dedupe_for=None):
    """Return the rows that are neither late nor duplicates, and the number of duplicates."""
    kept, remembered, duplicates, watermark = [], {}, 0, -np.inf
    for row in log.to_pylist():
        name = row["k"], row["id"]
        is_checked = dedupe_for is not None and row["id"] is not None
        if is_checked and name in remembered and watermark < remembered[name] + dedupe_for:
            remembered[name], duplicates = max(remembered[name], row["ts"]), duplicates + 1
        elif row["ts"] >= watermark:
            remembered[name] = row["ts"]
            kept.append(row)
        watermark = max(watermark, row["ts"] - 6)
    return kept, duplicates


def without_repeats(events, within):
    """`events` are in order, and each is a time, a key and a value. The events' own times decide."""
    remembered = {}
    for time, key, value in events:
        if value is None or time >= remembered.get((key, value), -np.inf) + within:
            yield time, key, value
        remembered[key, value] = time


def outcome(query, logs, way, folder, monkeypatch):
    """Return the rows that a job or a join emits, and its stats."""
    monkeypatch.setattr("engine._operators.join_node.SPLIT_AT_ROWS", 20)
    monkeypatch.setattr("engine._graph.node.SPLIT_AT_GROUPS", 2)
    name = "windows" if "then" in repr(query) else "joined"
    if way == "snapshots":
        stream, results = query.start(), []
        for batches in zip_longest(*(each.to_batches(50) for each in logs)):
            for side, batch in zip(("left", "right"), batches, strict=False):
                if batch is None:
                    continue
                results.append(stream.push(**{side: batch}) if len(logs) > 1 else stream.push(batch))
                stream = query.restore(stream.snapshot())
        results.append(stream.finish())
        return [row for each in results for row in getattr(each, name).to_pylist()], stream.stats
    files = [write_files(folder / f"log {number}", log, 2, 20) for number, log in enumerate(logs)]
    with (
        spilling(1 if way == "crowded" else 1 << 20)
        if "spill" in way or way == "crowded"
        else nullcontext({}) as limits,
        standing_in(InProcess(2), 40),
    ):
        options = {"ray": "auto"} if "ray" in way else {"threads": 3}
        stats = query.write(
            *files, folder / "out", checkpoint=folder / "saved", checkpoint_every=150, **options, **limits
        )
    return visible(folder / "out", name).to_pylist(), stats


def counts_by_window(rows):
    return {(row["k"], int(row["window_start"].timestamp())): row["count"] for row in rows}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", seeds(1))
def test_a_side_drops_its_duplicates(seed, way, tmp_path, monkeypatch):
    left, right = make_log(2 * seed), make_log(2 * seed + 1)
    sides = [Side(**READING, dedupe="id", dedupe_for=f"{span}s") for span in (4, 0)]
    rows, stats = outcome(Join(*sides, "interval(-2s, 3s)"), [left, right], way, tmp_path, monkeypatch)
    (lefts, dropped_left), (rights, dropped_right) = punctual(left, 4), punctual(right, 0)
    pairs = (
        (one, other)
        for one in lefts
        for other in rights
        if one["k"] == other["k"] and -2 <= other["ts"] - one["ts"] <= 3
    )
    assert Counter(tuple(map(row.get, ("k", "ts", "id", "ts_right", "id_right"))) for row in rows) == Counter(
        (one["k"], one["ts"], one["id"], other["ts"], other["id"]) for one, other in pairs
    )
    assert (stats.left.duplicates, stats.right.duplicates) == (dropped_left, dropped_right)
    assert stats.left.accepted == len(lefts) and dropped_left > 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", seeds(1))
def test_then_dedupes_and_looks_up_joined_rows(seed, way, tmp_path, monkeypatch):
    left, right, side = make_log(2 * seed), make_log(2 * seed + 1), Side(**READING)
    table = pa.table({"id": [0, 1, 2, 3], "is_wanted": [True, True, False, True]})
    join = Join(side, side, "interval(0s, 2s)").then(
        window="tumbling(20s)", key="k", lookup={"id": table}, where="id.is_wanted", dedupe="id_right", dedupe_for="5s"
    )
    rows, _ = outcome(join, [left, right], way, tmp_path, monkeypatch)
    pairs = [
        (one["ts"], one["k"], other["id"])
        for one in punctual(left)[0]
        for other in punctual(right)[0]
        if one["k"] == other["k"] and 0 <= other["ts"] - one["ts"] <= 2 and one["id"] in (0, 1, 3)
    ]
    kept = list(without_repeats(sorted(pairs, key=lambda pair: pair[0]), 5))
    assert counts_by_window(rows) == Counter((key, time - time % 20) for time, key, _ in kept)
    assert len(kept) < len(pairs)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", seeds(1))
def test_then_dedupes_the_windows_of_a_job(seed, way, tmp_path, monkeypatch):
    log, first = make_log(seed), Job(**READING, window="tumbling(2s)", aggregates={"n": "count()"})
    job = first.then(window="tumbling(20s)", key="k", dedupe="n", dedupe_for="6s")
    rows, _ = outcome(job, [log], way, tmp_path, monkeypatch)
    events = sorted(
        (int(row["window_end"].timestamp()) - 1, row["k"], row["n"]) for row in first.run(log).windows.to_pylist()
    )
    kept = list(without_repeats(events, 6))
    assert counts_by_window(rows) == Counter((key, time - time % 20) for time, key, _ in kept)
    assert len(kept) < len(events)


def test_a_side_remembers_its_rows_until_the_other_has_types_and_while_they_widen():
    side = Side(**READING, dedupe="id", dedupe_for="1m")
    stream = Join(side, side, "interval(0s, 9s)").start()
    stream.push(left=[{"ts": 1, "k": 7, "id": 1}])
    stream.push(right=[{"ts": 20, "k": "other", "id": 1}])
    stream.push(left=[{"ts": 2.5, "k": 7, "id": 1.0}, {"ts": 3, "k": 7, "id": 1.5}])
    assert (stream.stats.left.duplicates, stream.stats.left.accepted) == (1, 2)


KEYS = {
    "text that is no date": (pa.array(["abc", "def", None, "2020-01-01", "2020-01-02"]), pa.array([date(2020, 1, 1)])),
    "one number in two spellings": (pa.array(["7", "7.0", "x", "8", "8.00"]).dictionary_encode(), pa.array([7])),
    "integers and text": (pa.array([1, 2, 3, None, 5], pa.int8()), pa.array(["1"])),
    "narrow floats and text": (pa.array([0.1, 0.2, 0.3, 4, -0.0], pa.float32()), pa.array(["0.1"])),
    "half floats and floats": (pa.array(np.float16([0.1, 0.2, 0.3, 4])), pa.array([4.0])),
    "decimals and floats": (pa.array(map(Decimal, ["0.1", "2", "3", "4"]), pa.decimal32(5, 1)), pa.array([0.1])),
    "dates and text": (pa.array([1, 2, 3, 4], pa.date32()), pa.array(["1970-01-02"])),
    "UUIDs and text": (pa.array([bytes([n]) * 16 for n in range(5)], pa.uuid()), pa.array(["x"])),
    "bytes and text": (pa.array([b"a", b"b", b"c", b"d"]), pa.array(["a"])),
    "nulls and text": (pa.nulls(1), pa.array(["a"])),
}


@pytest.mark.parametrize("first", ["left", "right"])
@pytest.mark.parametrize("kind", KEYS)
def test_the_other_side_has_no_say_in_what_is_a_duplicate(kind, first):
    keys, others = KEYS[kind]
    rows = {"left": pa.table({"ts": [1] * len(keys), "k": keys, "id": [1] * len(keys)})}
    rows["right"] = pa.table({"ts": [0], "k": others})
    join = Join(Side(**READING, dedupe="id", dedupe_for="1h"), Side(**READING), "asof()", how="left")
    stream = join.start()
    for side in sorted(rows, key=lambda each: each != first):
        stream.push(**{side: rows[side]})
    with spilling(1 << 20) as limits:  # A duplicate must meet the saved state in its bucket.
        stream = join.restore(stream.snapshot(), **limits)
        stream.push(left=rows["left"])
        assert (stream.finish().stats.emitted, stream.stats.left.duplicates) == (len(keys), len(keys))


def test_a_side_must_say_how_long_it_remembers():
    with pytest.raises(JobError, match="Set dedupe_for"):
        Side(time="ts", dedupe="id")
