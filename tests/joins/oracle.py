"""Random joins, and DuckDB's answer to each on the rows that were not late."""

import random
from collections import Counter
from dataclasses import dataclass

import duckdb
import pyarrow as pa
from hypothesis import strategies as st

from engine import Join, Side
from engine._arrow.types import is_number
from engine._spec.matches import Asof, Interval
from tests.compare import rows_of
from tests.exported import exported, writable_kinds
from tests.model import windows_of

SECOND = 10**9
DATABASE = duckdb.connect(config={"threads": 1})
"""Opening a database takes longer than a query. What a cursor registers is visible to that cursor alone."""
KEY_TYPES = [
    (pa.int64(), pa.int64()),
    (pa.int8(), pa.uint32()),
    (pa.uint64(), pa.int16()),
    (pa.int32(), pa.float64()),
    (pa.float32(), pa.decimal128(22, 2)),
    (pa.string(), pa.large_string()),
    (pa.dictionary(pa.int32(), pa.string()), pa.string_view()),
]


@dataclass
class JoinCase:
    join: Join
    logs: list[pa.Table]

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"JoinCase({self.join!r}, {[log.to_pydict() for log in self.logs]})")


def make_log(rng, rows, key_types, unit, name, carried):
    disorder, keys, now, times = rng.choice([0.01, 2, 8]), rng.choice([1, 2, 5, 30]), rng.choice([-20, 0]), []
    for _ in range(rows):
        now += rng.choice([0, 1, 1, 2]) if rng.random() < 0.97 else 25
        times.append(now - int(rng.expovariate(1 / disorder)))

    def key_column(kind):
        values = [None if rng.random() < 0.08 else rng.randrange(keys) for _ in range(rows)]
        if is_number(kind):
            return pa.array(values, pa.int64()).cast(kind)
        return pa.array([None if value is None else "key" * value for value in values], kind)

    columns = {
        "ts": pa.array(times, pa.timestamp("s")).cast(pa.timestamp(unit)),
        "id": pa.array(range(rows), pa.int64()),
    }
    columns |= {f"{name}{n}": key_column(kind) for n, kind in enumerate(key_types)}
    columns["v"] = pa.array([rng.choice([None, 1, 2, 3, 4]) for _ in range(rows)], pa.int64())
    columns[f"note_{name}"] = pa.array(
        [rng.choice([None, "", "a long note of some length"]) for _ in range(rows)], pa.string()
    )
    columns[f"more_{name}"] = exported(carried, rows, rng.randrange(100))
    return pa.table(columns)


@st.composite
def join_cases(draw, kinds=("interval", "asof", "window"), sizes=(0, 2, 10, 40, 150)):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    def seconds(low, high):
        return draw(st.integers(low, high))

    kind, rng, options = pick(*kinds), random.Random(seconds(0, 2**16)), {}
    hows = ["inner", "left", "semi", "anti", *(() if kind == "asof" else ("right", "full"))]
    if kind == "interval":
        low = seconds(-8, 8)
        match = f"interval({low}s, {low + seconds(0, 12)}s)"
    elif kind == "asof":
        within, direction = pick("none", f"{seconds(0, 9)}s"), pick("backward", "forward", "nearest")
        match = f"asof(within={within}, direction={direction}, strict={pick('false', 'true')})"
    else:
        size, step = seconds(1, 8), seconds(1, 5)
        match = pick(f"tumbling({size}s, offset=1s)", f"sliding({size}s, {step}s)", f"cumulative({3 * step}s, {step}s)")
    if kind != "asof" and pick(False, False, True):
        options["condition"] = "v < v_right"
    key_types, sides, logs = [pick(*KEY_TYPES) for _ in range(pick(1, 1, 0, 2))], [], []
    for side, name in enumerate("ab"):
        watermark = pick(f"bounded({seconds(0, 9)}s)", f"bounded({seconds(0, 3)}s)", "monotonic()", "never()")
        sides.append(Side(time="ts", key=[f"{name}{n}" for n in range(len(key_types))], watermark=watermark))
        own_types, unit = [pair[side] for pair in key_types], pick("s", "s", "ms")
        logs.append(make_log(rng, pick(*sizes), own_types, unit, name, draw(writable_kinds)))
    return JoinCase(Join(*sides, match, pick(*hows), **options), logs)


def watermarks_of(side, times):
    """Before each row, and after the last."""
    delay = {"never()": None, "monotonic()": 0}.get(str(side.watermark), getattr(side.watermark, "delay", None))
    marks = [-(2**62)]
    for time in times:
        marks.append(marks[-1] if delay is None else max(marks[-1], time - getattr(delay, "nanos", 0)))
    return marks


def late_ids(side, log):
    times = [row["ts"] for row in rows_of(log, ["ts"])]
    marks = watermarks_of(side, times)
    return [number for number, time in enumerate(times) if time < marks[number]]


def expected(case, how=None):
    """For each joined row: the left's id, the right's, and the end of the window, if any."""
    join, how = case.join, how or case.join.how
    with DATABASE.cursor() as connection:
        for name, side, log in zip("lr", (join.left, join.right), case.logs, strict=True):
            late, rows = set(late_ids(side, log)), []
            for row in (row for row in rows_of(log) if row["id"] not in late):
                is_windowed = not isinstance(join.match, Interval | Asof)
                ends = [end for _, end in windows_of(join.match, row["ts"], "UTC")] if is_windowed else [0]
                key = [row[column] for column in side.key]
                text = None if None in key else repr([each if isinstance(each, str) else int(each) for each in key])
                rows += ({"id": row["id"], "t": row["ts"], "v": row["v"], "k": text, "w": end} for end in ends)
            types = dict.fromkeys(["id", "t", "v", "w"], pa.int64()) | {"k": pa.string()}
            connection.register(name, pa.Table.from_pylist(rows, pa.schema(types)))
        return Counter(connection.sql(sql_of(join, how)).fetchall())


def sql_of(join, how):
    on, match = "l.k = r.k AND l.w = r.w" + (" AND l.v < r.v" if join.condition else ""), join.match
    if isinstance(match, Interval):
        on += f" AND r.t BETWEEN l.t + {match.low.nanos} AND l.t + {match.high.nanos}"
    elif isinstance(match, Asof):
        # DuckDB's own ASOF breaks ties at random.
        gap = "abs(r.t - l.t)" if match.nearest else "r.t - l.t" if match.forward else "l.t - r.t"
        order = f"{gap}, r.t, " + ("r.id" if match.forward else "if(r.t > l.t, r.id, -r.id)")
        within = 2**62 if match.within is None else match.within.nanos
        chosen = f"""SELECT l.id l_id, first(r.id ORDER BY {order}) r_id
            FROM l JOIN r ON {on} AND {gap} BETWEEN {int(match.strict)} AND {within} GROUP BY l.id"""
        rows = f"FROM l LEFT JOIN ({chosen}) ON l.id = l_id"
        kept = {"left": "true", "anti": "r_id IS NULL"}.get(how, "r_id IS NOT NULL")
        return f"SELECT l.id, {'NULL' if how in ('semi', 'anti') else 'r_id'}, 0 {rows} WHERE {kept}"
    if how in ("semi", "anti"):
        return f"SELECT l.id, NULL, l.w FROM l {how} JOIN r ON {on}"
    return f"SELECT l.id, r.id, coalesce(l.w, r.w) FROM l {how} JOIN r ON {on}"


def actual(case, *tables):
    """As `expected`. It checks that each row carries the columns of the rows that it names."""
    logs, found = [rows_of(log) for log in case.logs], Counter()
    for row in (row for table in tables for row in rows_of(table)):
        ids = row["id"], row.get("id_right")
        left, right = ({} if number is None else log[number] for number, log in zip(ids, logs, strict=True))
        for name in ("ts", "v", "note_a", "more_a"):
            assert row[name] == left.get(name)
        for name, own in (("ts_right", "ts"), ("v_right", "v"), ("note_b", "note_b"), ("more_b", "more_b")):
            assert row.get(name) == right.get(own)
        for name, other in zip(case.join.left.key, case.join.right.key, strict=True):
            assert row[name] == (left[name] if left else right[other])
        if "window_end" in row:
            assert (row["window_start"], row["window_end"]) in windows_of(case.join.match, (left or right)["ts"], "UTC")
        found[*ids, row.get("window_end", 0)] += 1
    return found


def assert_accounts(case, stats):
    """At the end of the input."""
    pairs = expected(case, "inner")
    for position, (own, side, log) in enumerate(
        zip((stats.left, stats.right), (case.join.left, case.join.right), case.logs, strict=True)
    ):
        late = late_ids(side, log)
        assert (own.rows, own.late, own.waiting) == (len(log), len(late), 0)
        is_windowed = not isinstance(case.join.match, Interval | Asof)
        times = [row["ts"] for row in rows_of(log) if row["id"] not in late]
        held = [len(windows_of(case.join.match, time, "UTC")) if is_windowed else 1 for time in times]
        assert own.unassigned == held.count(0)
        assert own.unmatched == sum(held) - len({(pair[position], pair[2]) for pair in pairs})
