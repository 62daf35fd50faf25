"""Keys of several columns, distinct counts and `top_k` on logs that are long enough for their fast paths."""

from collections import Counter, defaultdict
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from engine import InputError, Job, JobError, _core
from engine.aggregates import TopK
from tests.model_values import label

ROWS = 12_000
JOB = Job(time="ts", time_unit="s", window="tumbling(100s)", watermark="never()")
KINDS = {
    "small": lambda n: n,
    "wide": lambda n: (n - 2) << 8 * (n % 8) if n < 100 else n << 40,
    "real": lambda n: n / 4,
    "short": lambda n: "k" * (n % 14) + str(n),
    "long": lambda n: "k" * (n * 61 % 300) + str(n),
    "decimal": lambda n: Decimal(n - 5).scaleb(-2),
}


def column_of(kind, count, rng, rows=ROWS):
    """One of the `count` values is null."""
    return pa.array([None, *map(KINDS[kind], range(count - 1))]).take(rng.integers(0, count, rows))


def results_of(job, log, **options):
    """The results of a stream that is saved and restored halfway."""
    stream = job.start(**options)
    first = stream.push(log[: len(log) // 2]).windows
    stream = job.restore(stream.snapshot())
    return pa.concat_tables([first, stream.push(log[len(log) // 2 :]).windows, stream.finish().windows]).to_pylist()


@pytest.mark.parametrize(
    ("kinds", "counts", "has_codes"),
    [
        ("short small", (30, 9), True),
        ("long wide real", (9, 9, 5), True),
        ("decimal short long small", (3, 4, 5, 6), True),
        ("wide long", (300, 300), False),
        ("short small", (3000, 2), False),
    ],
)
@pytest.mark.parametrize("is_encoded", [False, True])
def test_keys_of_several_columns(kinds, counts, has_codes, is_encoded):
    rng = np.random.default_rng(0)
    keys = {kind: column_of(kind, count, rng) for kind, count in zip(kinds.split(), counts, strict=True)}
    expected = Counter(zip(*(each.to_pylist() for each in keys.values()), strict=True))
    if is_encoded:
        keys = {name: each.dictionary_encode() for name, each in keys.items()}
    log = pa.table({"ts": np.zeros(ROWS, np.int64), **keys})
    batch = _core.Batch(log["ts"].chunk(0), keys.values())
    plain_groups = _core.key_groups(batch)
    assert batch.number_keys() == has_codes
    assert (_core.key_groups(batch) == plain_groups).all()
    results = results_of(JOB.replace(key=list(keys)), log)
    assert len(results) == len(expected)
    assert {tuple(row[name] for name in keys): row["count"] for row in results} == expected


@pytest.mark.parametrize("type", [pa.int32(), pa.int64()])
@pytest.mark.parametrize("values", [[-3, 0, 5], [10**9, 10**9 + 32767, None], [7, 7 + 32768, None], [None, 32767, 0]])
def test_integers_that_share_their_low_bits_stay_apart(values, type):
    keys = pa.array(values, type).take(np.arange(ROWS) * 3 // ROWS)
    windows = JOB.replace(key="k").run(pa.table({"ts": np.zeros(ROWS, np.int64), "k": keys})).windows
    assert {row["k"]: row["count"] for row in windows.to_pylist()} == dict.fromkeys(values, ROWS // 3)


def test_columns_with_many_values_but_few_combinations():
    numbers = np.random.default_rng(0).integers(0, 600, ROWS)
    log = pa.table({"ts": np.zeros(ROWS, np.int64), "a": numbers, "b": pa.array(numbers * 7 % 601).cast(pa.string())})
    assert _core.Batch(log["ts"].chunk(0), [log["a"].chunk(0), log["b"].chunk(0)]).number_keys()
    results = results_of(JOB.replace(key=["a", "b"]), log)
    assert {(row["a"], row["b"]): row["count"] for row in results} == Counter(
        (n, str(n * 7 % 601)) for n in numbers.tolist()
    )


def windows_of(log):
    """The rows of each key in each window of `sliding(100s, 50s)`, by time and then by arrival."""
    windows = defaultdict(list)
    for row in sorted(log.to_pylist(), key=lambda row: row["ts"]):
        for start in (row["ts"] // 50 * 50 - 50, row["ts"] // 50 * 50):
            windows[row["k"], start].append(row)
    return windows


@pytest.mark.parametrize(("keys", "kind"), [(1, "wide"), (7, "real"), (2000, "small"), (7, "long"), (1, "decimal")])
def test_distinct_counts_and_top_values(keys, kind):
    rng = np.random.default_rng(1)
    log = pa.table(
        {
            "ts": np.arange(ROWS) // 100 + rng.integers(0, 3, ROWS),
            "k": rng.integers(0, keys, ROWS),
            "v": column_of(kind, 900, rng),
            "id": np.arange(ROWS),
            "name": column_of("long", 50, rng),
        }
    )
    calls = {
        "all": "count_distinct(v)",
        "even": "count_distinct(v, where=id % 2 == 0)",
        "top": "top_k(v, 5)",
        "ids": "top_k(id, 70, by=v)",
        "names": "top_k(name, 2, by=v)",
        "latest": "top_k(v, 1500, by=id)",
        "lowest": "min_by(id, v)",
    }
    results = results_of(JOB.replace(key="k", window="sliding(100s, 50s)", aggregates=calls), log)
    expected = windows_of(log)
    assert len(results) == len(expected)
    for result in results:
        rows = [row for row in expected[result["k"], result["window_start"].timestamp()] if row["v"] is not None]
        best = sorted(rows, key=lambda row: row["v"], reverse=True)
        assert {name: result[name] for name in calls} == {
            "all": len({row["v"] for row in rows}),
            "even": len({row["v"] for row in rows if row["id"] % 2 == 0}),
            "top": [row["v"] for row in best[:5]] or None,
            "ids": [row["id"] for row in best[:70]] or None,
            "names": [row["name"] for row in best if row["name"] is not None][:2] or None,
            "latest": [row["v"] for row in sorted(rows, key=lambda row: -row["id"])[:1500]] or None,
            "lowest": min(rows, key=lambda row: row["v"])["id"] if rows else None,
        }


@pytest.mark.parametrize("emit", ["final", "changelog"])
def test_many_distinct_counts_of_one_column(emit):
    """Eight counts share their sets, so eleven need two tables. The last has a lane that a sketch reads too."""
    rng = np.random.default_rng(2)
    values = pa.array(rng.choice([0.0, -0.0, np.nan, -np.nan, *range(1, 300)], ROWS), mask=rng.random(ROWS) < 0.1)
    log = pa.table({"ts": np.arange(ROWS) // 100, "v": values, "band": rng.integers(0, 200, ROWS)})
    calls = {str(n): f"count_distinct(v, where=band < {n * n})" for n in range(10)}
    calls |= {"sketch": "approx_distinct(v)", "15": "count_distinct(v)"}
    early = {"early": "25s"} if emit == "changelog" else {}
    results = results_of(JOB.replace(window="session(5s)", aggregates=calls, emit=emit, **early), log)
    present = [(label(row["v"]), row["band"]) for row in log.to_pylist() if row["v"] is not None]
    expected = {name: len({v for v, band in present if band < int(name) ** 2}) for name in calls if name.isdigit()}
    assert {name: sum(row[name] * row.get("_diff", 1) for row in results) for name in expected} == expected


def test_top_k_keeps_a_bounded_state_when_every_row_is_a_new_best():
    stream = JOB.replace(aggregates={"top": "top_k(v, 3)"}).start()
    sizes = []
    for first in range(0, 3 * ROWS, ROWS):
        stream.push(pa.table({"ts": np.zeros(ROWS, np.int64), "v": np.arange(first, first + ROWS)}))
        sizes.append(stream.stats.state_bytes)
    assert len(set(sizes)) == 1
    assert stream.finish().windows["top"].to_pylist() == [[3 * ROWS - 1, 3 * ROWS - 2, 3 * ROWS - 3]]


def test_top_k_orders_text_by_its_type_and_gives_other_text_as_it_came():
    job = JOB.replace(aggregates={"typed": "top_k(took, 2)", "raw": "top_k(took, 2, by=took)"})
    (result,) = job.run({"ts": [1, 2, 3], "took": ["9s", "1m30s", "10s"]}).windows.to_pylist()
    assert result["typed"] == [timedelta(seconds=90), timedelta(seconds=10)]
    assert result["raw"] == ["1m30s", "10s"]


@pytest.mark.parametrize("text", ["top_k(v)", "top_k(v, 0)", "top_k(v, 1.5)", "top_k(v, 10000000000)", "top_k(v, w)"])
def test_top_k_needs_a_count(text):
    with pytest.raises(JobError, match="top_k"):
        JOB.replace(aggregates={"top": text})


def test_top_k_needs_values_that_have_an_order():
    with pytest.raises(InputError, match="takes numbers, strings and times"):
        JOB.replace(aggregates={"top": TopK("v", 2, by="tags")}).run({"ts": [1], "v": [1], "tags": [[1]]})
