"""Keys meet by value: a join, a lookup and DuckDB find the same pairs, whatever types the two columns have."""

import json
import random
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import product

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job, Join, Side
from tests.joins.oracle import DATABASE
from tests.spilling import spilling

SIDE = Side(time="ts", time_unit="s", key="k")
JOIN = Join(SIDE, SIDE, "interval(-1h, 1h)")


def as_text(spell, type=None):
    return lambda values: pa.array([None if each is None else spell(each) for each in values], type or pa.string())


def as_type(type, convert=lambda value: value, holds=lambda value: True):
    return lambda values: pa.array([convert(v) if v is not None and holds(v) else None for v in values], type)


def as_integers(type, low, high):
    return as_type(type, int, lambda value: value == int(value) and low <= value <= high)


def by_polars(column):
    return lambda values: pa.table(pl.from_arrow(pa.table({"k": column(values)})))["k"].chunk(0)


def as_uuids(values):
    return pa.ExtensionArray.from_storage(pa.uuid(), as_bytes(values))


def is_midnight(time):
    return time == datetime(time.year, time.month, time.day)


as_bytes = as_type(pa.binary(16), lambda value: value.bytes)
NUMBERS = {
    "int8": as_integers(pa.int8(), -128, 127),
    "int64": as_integers(pa.int64(), -(2**63), 2**63),
    "uint64": as_integers(pa.uint64(), 0, 2**63),
    "float32": as_type(pa.float32(), float, lambda value: value * 4 == int(value * 4) and abs(value) < 2**20),
    "float64": as_type(pa.float64(), float),
    "cents": as_type(pa.decimal128(5, 2), holds=lambda value: abs(value) < 1000 and value == round(value, 2)),
    "decimal": as_type(pa.decimal128(38, 12)),
    "text": as_text(lambda value: f"{value:f}"),
    "padded text": lambda values: as_text(lambda value: f"{value:.8f}")(values).dictionary_encode(),
}
UUIDS = {
    "extension": as_uuids,
    "16 bytes": as_bytes,
    "polars": by_polars(as_bytes),
    "text": as_text(str, pa.string_view()),
    "upper-case text": as_text(lambda value: str(value).upper()),
}
TIMES = {
    "date32": as_type(pa.date32(), datetime.date, is_midnight),
    "date64": as_type(pa.date64(), datetime.date, is_midnight),
    "seconds": as_type(pa.timestamp("s"), holds=lambda value: not value.microsecond),
    "micros": as_type(pa.timestamp("us")),
    "text": as_text(lambda value: str(value.date() if is_midnight(value) else value)),
    "ISO text": as_text(datetime.isoformat, pa.large_string()),
}
INSTANTS = {
    "UTC": as_type(pa.timestamp("ms", "UTC")),
    "Tokyo": as_type(pa.timestamp("ns", "Asia/Tokyo")),
    "text": as_text(datetime.isoformat),
}
_SPELLED = "0 7 -7 70 8 263 -1 255 7.5 0.1 -0.25 1.15 0.0000001 100 4294967303 123456789012"
_DAYS = [datetime(2024, 2, 28) + timedelta(days, seconds) for days in range(4) for seconds in (0, 1, 0.25)]
FAMILIES = {
    "DECIMAL(38, 12)": (
        NUMBERS,
        [*map(Decimal, _SPELLED.split())],
    ),
    "UUID": (UUIDS, [uuid.UUID(int=0), *(uuid.UUID(int=random.Random(n).getrandbits(128)) for n in range(9))]),
    "TIMESTAMP": (TIMES, _DAYS),
    "TIMESTAMPTZ": (INSTANTS, [each.replace(tzinfo=UTC) for each in _DAYS]),
}
PAIRS = [
    (family, left, right)
    for family, (forms, _) in FAMILIES.items()
    for left, right in product(forms, repeat=2)
    if not ("text" in left and "text" in right)
]


def log(keys):
    return pa.table({"ts": range(len(keys)), "k": keys})


def joined_pairs(left, right, join=JOIN, **options):
    rows = join.run(left, right, **options).joined
    return sorted(zip(*(map(int, rows[name].to_pylist()) for name in ("ts", "ts_right")), strict=True))


def looked_up_pairs(left, right):
    job = Job(time="ts", time_unit="s", window="tumbling(1s)", lookup={"k": right}, aggregates={"row": "max(k.ts)"})
    rows = job.run(left).windows["row"].to_pylist()
    return [(number, int(row)) for number, row in enumerate(rows) if row is not None]


def duckdb_pairs(left, right, type):
    def readable(keys):
        """DuckDB reads bytes as a UUID only with the extension, and casts a float exactly only through its text."""
        if type == "UUID" and "string" not in str(keys.type):
            return as_text(lambda each: str(each if isinstance(each, uuid.UUID) else uuid.UUID(bytes=each)))(
                keys.to_pylist()
            )
        return keys

    with DATABASE.cursor() as connection:
        connection.register("l", log(readable(left)))
        connection.register("r", log(readable(right)))
        equal = f"l.k::VARCHAR::{type} = r.k::VARCHAR::{type}"
        return connection.sql(f"SELECT l.ts, r.ts FROM l JOIN r ON {equal} ORDER BY ALL").fetchall()


@pytest.mark.parametrize(("family", "left", "right"), PAIRS)
def test_a_join_a_lookup_and_duckdb_find_the_same_pairs(family, left, right):
    (forms, values), rng = FAMILIES[family], random.Random(left + right)
    left = forms[left](rng.sample([*values, *values[:4], None], len(values) + 5))
    right = forms[right]([values[0], *rng.sample([*values[1:], None], len(values) - 2)])
    wanted = duckdb_pairs(left, right, family)
    assert wanted
    assert joined_pairs(log(left), log(right)) == wanted
    assert looked_up_pairs(log(left), log(right)) == wanted


@pytest.mark.parametrize(
    ("left", "right", "pairs"),
    [
        (["7", "007", "7.0", "x", "", "7.5", "+7"], [7], [(0, 0), (2, 0)]),
        (["7", "7.0", "007"], ["7"], [(0, 0)]),
        (["0.1", "0.10000000149"], pa.array([0.1], pa.float32()), [(0, 0)]),
        ([Decimal("0.1"), Decimal("0.2")], pa.array([0.1], pa.float32()), [(0, 0)]),
        (["9007199254740993", "9007199254740992", "1e3"], [2.0**53, 1000.0], [(1, 0), (2, 1)]),
        (["18446744073709551623", "-249", "7"], pa.array([7], pa.uint8()), [(2, 0)]),
        (["2025-02-30", "2025-03-02", "2025-03-02 00:00:01", "soon"], [date(2025, 3, 2)], [(1, 0)]),
        ([f"{{{uuid.UUID(int=10)}}}", uuid.UUID(int=10).hex, "a"], as_uuids([uuid.UUID(int=10)]), [(0, 0), (1, 0)]),
        (["naïve", "sixteen letters!", "b"], [b"sixteen letters!", "naïve".encode()], [(0, 1), (1, 0)]),
        (["True", "false", "no"], [False, True], [(0, 1), (1, 0)]),
        (pa.array([float("nan"), -0.0], pa.float32()), [0.0, float("nan")], [(0, 1), (1, 0)]),
    ],
)
def test_only_equal_values_meet(left, right, pairs):
    assert joined_pairs(log(left), log(right)) == looked_up_pairs(log(left), log(right)) == pairs
    assert joined_pairs(log(right), log(left)) == sorted((other, own) for own, other in pairs)


def write(path, keys):
    if path.suffix == ".csv":
        path.write_text("ts,k\n" + "".join(f"{n},{key}\n" for n, key in enumerate(keys)))
    else:
        spelled = (key if key[:1] in "123456789" and key else json.dumps(key or None) for key in keys)
        path.write_text("".join(f'{{"ts": {n}, "k": {key}}}\n' for n, key in enumerate(spelled)))
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(("left_word", "right_word"), [*product([[], ["x"]], [[], ["y"]])])
@pytest.mark.parametrize(
    ("left", "right", "pairs"),
    [
        (["7", "8"], ["7.0", "", "8.0"], [(0, 0), (1, 2)]),
        (["7.00", "8.0", "70"], ["8", "7"], [(0, 1), (1, 0)]),
        (["7", "8"], ["007", "8"], [(1, 1)]),
    ],
)
def test_a_key_in_a_text_file_meets_the_same_whatever_its_neighbours(
    left, right, pairs, left_word, right_word, suffix, tmp_path
):
    logs = write(tmp_path / f"l.{suffix}", left + left_word), write(tmp_path / f"r.{suffix}", right + right_word)
    assert joined_pairs(*logs) == looked_up_pairs(*logs) == pairs


def test_a_key_is_shown_as_it_came(tmp_path):
    logs = write(tmp_path / "l.csv", ["1.0", "1.10", "x"]), write(tmp_path / "r.csv", ["1", "1.1", "2.0"])
    rows = JOIN.replace(how="full").run(*logs).joined
    assert sorted(rows["k"].to_pylist()) == ["1.0", "1.1", "1.10", "2.0", "x"]


def test_a_table_with_both_spellings_gives_each_its_own_row(tmp_path):
    logs = write(tmp_path / "l.csv", ["7.0", "7", "8", "x"]), write(tmp_path / "r.csv", ["7", "7.0", "8.0"])
    assert looked_up_pairs(*logs) == [(0, 1), (1, 0), (2, 2)]


def test_a_parquet_uuid_meets_its_json_text(tmp_path):
    key = uuid.UUID(int=2**127 + 0xABCDEF)
    pq.write_table(log(as_uuids([key])), tmp_path / "l.parquet")
    (tmp_path / "r.jsonl").write_text(json.dumps({"ts": 3, "k": str(key).upper(), "amount": 5}))
    rows = JOIN.run(tmp_path / "l.parquet", tmp_path / "r.jsonl").joined
    assert rows.select(["k", "amount"]).to_pylist() == [{"k": str(key), "amount": 5}]


@pytest.mark.parametrize(("left", "right"), [("extension", "upper-case text"), ("text", "polars")])
def test_equal_keys_share_a_shard_a_bucket_and_a_snapshot(left, right, monkeypatch):
    monkeypatch.setattr("engine._operators.join_node.SPLIT_AT_ROWS", 4)
    keys = [uuid.UUID(int=random.Random(n).getrandbits(128)) for n in range(60)]
    logs, wanted = (log(UUIDS[left](keys)), log(UUIDS[right](keys))), [(n, n) for n in range(60)]
    with spilling(room=3000) as spill:
        for options in ({"threads": 3}, spill):
            assert joined_pairs(*(iter(each.to_batches(7)) for each in logs), **options) == wanted
    stream = JOIN.start(*(each.schema for each in logs))
    stream.push(left=logs[0])
    assert len(JOIN.restore(stream.snapshot(), threads=3).push(right=logs[1]).joined) == 60


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (["2025-01-01T00:00:00Z"], [datetime(2025, 1, 1)]),
        ([datetime(2025, 1, 1, tzinfo=UTC)], ["2025-01-01"]),
        ([datetime(2025, 1, 1, tzinfo=UTC)], [date(2025, 1, 1)]),
        ([1], [date(2025, 1, 1)]),
        ([1], as_uuids([uuid.UUID(int=1)])),
    ],
)
def test_keys_that_cannot_be_compared_are_refused(left, right):
    with pytest.raises(InputError, match=r"left key 'k'.* right key 'k'"):
        joined_pairs(log(left), log(right))
    with pytest.raises(InputError, match="lookup 'k' cannot match"):
        looked_up_pairs(log(left), log(right))
