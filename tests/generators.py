"""Hypothesis strategies for jobs and their logs.

Times are small multiples of one tick, so that rows often land exactly on an edge. Hypothesis picks the options, and
a seeded generator writes the rows, which is many times quicker than drawing each value.
"""

import math
import random
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from engine import Job
from tests.compare import NANOS
from tests.custom import CommonestRemainder, Spread, Trailing
from tests.exported import exported, writable_kinds

TEXTS = ["", "a", "b", "7", "007", "naïve", "twelve bytes", "a long shared prefix, one", "a long shared prefix, two"]
LABELS = {
    pa.int64(): [0, 1, -1, 2**32, 2**33, 2**63 - 1, -(2**63)],
    pa.int32(): [0, -1, 2**31 - 1, 5],
    pa.int16(): [0, -1, 300],
    pa.int8(): [0, -128, 127],
    pa.uint8(): [0, 255, 1],
    pa.uint16(): [0, 65_535, 1],
    pa.uint32(): [0, 2**32 - 1, 1],
    pa.uint64(): [0, 2**64 - 1, 2**63],
    pa.bool_(): [True, False],
    pa.float64(): [0.0, -0.0, math.nan, -math.nan, 1.5, math.inf],
    pa.float32(): [0.0, -0.0, math.nan, -math.nan, 1.5, -math.inf],
    pa.string(): TEXTS,
    pa.large_string(): TEXTS,
    pa.string_view(): TEXTS,
    pa.binary(): [b"", b"\0", b"\0\0", b"\xff", b"a\0", b"a", b"\0" * 20],
    pa.large_binary(): [b"", b"\0", b"\xff" * 9],
    pa.binary_view(): [b"", b"\0", b"\xff" * 13],
    pa.binary(3): [b"\0\0\0", b"abc", b"abd"],
    pa.date32(): [date(1970, 1, 1), date(1969, 12, 31), date(2024, 2, 29)],
    pa.date64(): [date(1970, 1, 1), date(2024, 2, 29)],
    pa.timestamp("us", "Europe/Paris"): [0, -1, 1_700_000_000_000_000],
    pa.decimal128(20, 2): [Decimal("0.00"), Decimal("-0.01"), Decimal("184467440737095516.16")],
    pa.decimal256(50, 0): [Decimal(0), Decimal(2**130), Decimal(-1)],
    pa.dictionary(pa.int32(), pa.string()): TEXTS,
    pa.dictionary(pa.uint8(), pa.large_string()): TEXTS,
    pa.dictionary(pa.int16(), pa.int64()): [0, -1, 2**40],
    pa.dictionary(pa.int8(), pa.float64()): [0.0, -0.0, math.nan, 2.0],
}
OF_NUMBERS = ["sum", "mean", "variance", "stddev"]
OF_ANYTHING = ["count", "min", "max", "first", "last", "count_distinct", "approx_distinct", "collect"]
BUILT_IN_AGGREGATES = [
    "count()",
    *(f"{name}({column})" for name in OF_NUMBERS + OF_ANYTHING for column in ("value", "real")),
    *(f"{name}({column})" for name in OF_ANYTHING for column in ("text", "ts")),
    *("sum(price)", "min(price)", "max(price)", "mean(price)", "last(price)"),
    *("approx_quantile(value, 0.5)", "approx_quantile(value, 0.9)", "approx_quantile(value, 0)"),
]
OWN_AGGREGATES = [Spread("value"), CommonestRemainder("value")]
WINDOW_KINDS = ("tumbling", "sliding", "cumulative", "session", "session_column", "calendar")


@dataclass
class Advance:
    """A call of `advance`, in nanoseconds."""

    watermark: int | None = None
    clock: int | None = None


@dataclass
class Case:
    job: Job
    table: pa.Table
    tick: int
    """Nanoseconds. Every time in the log, and every duration in the job, is a multiple."""

    @property
    def time_type(self):
        return self.table["ts"].type

    def instant(self, nanos):
        """As the caller of `advance` would give it."""
        return None if nanos is None else f"{np.datetime64(nanos, 'ns')}{'Z' if self.time_type.tz else ''}"

    def apply(self, stream, step):
        """Give a stream one of `steps(case)`, and return its result."""
        if not isinstance(step, Advance):
            return stream.push(step)
        return stream.advance(**{name: self.instant(nanos) for name, nanos in vars(step).items() if nanos is not None})

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"Case({self.job!r}, {self.table.schema.types}, rows={len(self.table)})")


def column_of(values, kind, rng):
    """An array of `kind`. A dictionary is shuffled, and has entries that repeat, go unused or are null."""
    if not pa.types.is_dictionary(kind):
        return pa.array(values, kind)
    entries = [*LABELS[kind], *LABELS[kind][:2], None]
    rng.shuffle(entries)
    codes = {}
    for code, entry in enumerate(entries):
        codes.setdefault(repr(entry), []).append(code)
    codes["None"].append(None)
    indices = pa.array([rng.choice(codes[repr(value)]) for value in values], kind.index_type)
    return pa.DictionaryArray.from_arrays(indices, pa.array(entries, kind.value_type))


def labels_of(kind, rng):
    choices = [*LABELS[kind], None]
    return rng.sample(choices, rng.randint(1, min(4, len(choices))))


def make_log(rng, rows, *, time_type, tick, origin, key_types, partitions, partition_type, invalid):
    """Disordered rows with stragglers, strays from the future, pauses, and partitions that lag or fall silent."""
    scale = tick // NANOS[time_type.unit]
    disorder, lags, awake = rng.choice([1, 3, 8]), {name: rng.choice([0, 0, 3, 12]) for name in partitions}, partitions
    keys = [labels_of(kind, rng) for kind in key_types]
    nulls, odd_floats = rng.choice([0, 0, 0.2, 0.8]), rng.choice([0, 0, 0.1])

    def sometimes_null(value, chance=nulls):
        return None if rng.random() < chance else value

    log, now = [], origin
    for _ in range(rows):
        now += rng.choice([0, 1, 1, 1, 2, 3]) if rng.random() < 0.97 else rng.randint(10, 40)
        if rng.random() < 0.06:
            awake = rng.sample(partitions, rng.randint(1, len(partitions)))
        part = rng.choice(awake)
        delay = int(rng.expovariate(1 / disorder)) if rng.random() < 0.92 else rng.randint(-15, 45)
        real = rng.choice([math.nan, math.inf, -math.inf]) if rng.random() < odd_floats else rng.randint(-8, 40) / 4
        row = {
            "ts": sometimes_null((now - lags[part] - delay) * scale, invalid),
            "arrival": sometimes_null((now - (rng.random() < 0.08) * 2) * scale, invalid / 2),
            "mark": sometimes_null((now - lags[part] - rng.randint(-6, 12)) * scale, 0.6),
            "gap": rng.choice([None, 0, -scale]) if rng.random() < invalid else rng.randint(1, 8) * scale,
            "part": part,
            "value": sometimes_null(rng.randint(-5, 30)),
            "real": sometimes_null(real),
            "price": sometimes_null(Decimal(rng.randint(-999, 9999)).scaleb(-2)),
            "text": sometimes_null(rng.choice(TEXTS)),
        }
        log.append(row | {f"key{index}": rng.choice(choices) for index, choices in enumerate(keys)})
    text_type = rng.choice([pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
    types = dict.fromkeys(("ts", "arrival", "mark"), time_type) | {
        "gap": pa.duration(time_type.unit),
        "part": partition_type,
        "value": rng.choice([pa.int64(), pa.int64(), pa.int32(), pa.int16()]),
        "real": rng.choice([pa.float64(), pa.float64(), pa.float32()]),
        "price": pa.decimal128(9, 2),
        "text": text_type,
    }
    types |= {f"key{index}": kind for index, kind in enumerate(key_types)}
    return pa.table({name: column_of([row[name] for row in log], kind, rng) for name, kind in types.items()})


def draw_window(draw, kind, span):
    offset = f", offset={span(-14, 14)}" if draw(st.booleans()) else ""
    match kind:
        case "tumbling":
            return f"tumbling({span(1, 12)}{offset})"
        case "sliding":
            return f"sliding({span(1, 14)}, {span(1, 8)}{offset})"
        case "cumulative":
            step = draw(st.integers(1, 5))
            size = step * draw(st.integers(1, 4))
            return f"cumulative({span(size, size)}, {span(step, step)}{offset})"
        case "session":
            return f"session({span(1, 8)})"
        case "session_column":
            return "session(column=gap)"
    zone = draw(st.sampled_from(["", ", tz=Europe/Paris", ", tz=Australia/Lord_Howe", ", tz=Asia/Kathmandu"]))
    return f"calendar({draw(st.sampled_from(['hour', 'hour', 'day']))}{zone}{offset})"


@st.composite
def cases(
    draw,
    *,
    windows=WINDOW_KINDS,
    sizes=(0, 3, 8, 25, 60, 120),
    estimating=False,
    own=True,
    whole_log=False,
):
    """A job and a log for it, over every option that a stream takes.

    `estimating` picks the strategies whose exact watermarks are left open, `own` allows users' own classes, and
    `whole_log` adds the options that need a source that can be read twice.
    """

    def pick(*choices):
        return draw(st.sampled_from(choices))

    def sometimes(one_in):
        return draw(st.integers(1, one_in)) == one_in

    def span(low, high):
        return f"{draw(st.integers(low, high)) * tick}ns"

    kind = pick(*windows)
    if kind == "calendar":
        # Just before the clocks change in Paris, in spring and in autumn, and on Lord Howe Island.
        time_type, tick = pa.timestamp(pick(*NANOS), pick("UTC", "Europe/Paris")), 900 * 10**9
        origin = pick(1_679_792_400, 1_698_541_200, 1_680_361_200) // 900 - 10
    else:
        time_type = pa.timestamp(pick("ms", "s", "us", "ns"), pick(None, "UTC", "Europe/Paris"))
        tick = NANOS[time_type.unit] * pick(1, 1, 250, 1000)
        origin = pick(0, -40, 1_700_000_000 * 10**9 // tick)
    rng = random.Random(draw(st.integers(0, 2**16)))
    key_types = [pick(pa.int64(), pa.string(), *LABELS) for _ in range(pick(1, 0, 1, 1, 2, 3))]
    choices = st.sampled_from(BUILT_IN_AGGREGATES + OWN_AGGREGATES * (3 if own else 0))
    options = {
        "time": "ts",
        "window": draw_window(draw, kind, span),
        "key": [f"key{index}" for index in range(len(key_types))],
        "aggregates": {f"a{index}": each for index, each in enumerate(draw(st.lists(choices, min_size=1, max_size=4)))},
        "emit": pick("final", "updates", "changelog"),
    }

    if estimating:
        strategies = ["percentile(80%, rows=7)", "percentile(99%)", f"lag_stddev(1.5, over={span(3, 30)})"]
        strategies += [f"by_rate({10**9 / tick * 0.7}, busy={span(0, 9)}, quiet={span(0, 4)})", "adaptive(10%)"]
    else:
        strategies = [f"bounded({span(0, 10)})"] * 4 + ["monotonic()", "never()", "punctuated(mark)"]
        strategies += [f"behind_clock({span(0, 12)})"] + [Trailing(draw(st.integers(0, 6)) * tick)] * own
    options["watermark"] = pick(*strategies)
    if sometimes(2) or "behind_clock" in str(options["watermark"]):
        options["arrival"] = "arrival"
    if sometimes(2):
        options["allowed_lateness"] = span(1, 15)
    if options["emit"] != "final" and sometimes(2):
        options["early"] = span(1, 8)
    if sometimes(4):
        options["watermark_interval"] = span(1, 10)
    if sometimes(4):
        options["confirm_rows"] = pick(2, 3, 5)

    partition_type = pick(pa.int64(), pa.string(), pa.dictionary(pa.int32(), pa.string()), pa.int8(), pa.string_view())
    partitions = [None]
    if sometimes(2):
        partitions = labels_of(partition_type, rng)
        options["partition"] = "part"
        known = [None, partitions, partitions[1:], [*partitions, LABELS[partition_type][1]]]
        options["known_partitions"] = pick(*known, *["scan"] * (3 * whole_log))
        if sometimes(3):
            options["max_hold"] = span(0, 15)
    if sometimes(2 if "partition" in options else 6):
        options["idle_after"] = span(1, 15)

    if sometimes(5):
        options["columns"] = {"double": "value * 2"}
        options["aggregates"]["doubled"] = "sum(double)"
    if sometimes(5):
        options["where"] = pick("value > 3", "text is not None", *["double < 40"] * ("columns" in options))
    if "arrival" in options and sometimes(4):
        options["max_future"] = span(0, 5)
    if sometimes(5):
        zone = "Z" if time_type.tz else ""
        start, end = (f"{np.datetime64((origin + ticks) * tick, 'ns')}{zone}" for ticks in (-5, pick(10, 60)))
        options["valid_range"] = pick((start, end), (start, None), (None, end))
    if sometimes(4):
        options["on_invalid"] = pick("reject", *["arrival"] * ("arrival" in options))
    if sometimes(4):
        options["keep"] = pick(True, ["text", "more"])
    if whole_log and "arrival" in options and sometimes(2):
        options["order"] = "arrival"
    if sometimes(4):
        options["aggregates"] |= {"n": "count()", "least": "min(value)"}
        options["having"] = pick("n >= 2", "n % 2 == 1", "least > 3")

    table = make_log(
        rng,
        pick(*sizes),
        time_type=time_type,
        tick=tick,
        origin=origin,
        key_types=key_types,
        partitions=partitions,
        partition_type=partition_type,
        invalid=0.1 if "on_invalid" in options else 0,
    )
    if "keep" in options:
        table = table.append_column("more", exported(draw(writable_kinds), len(table), rng.randrange(100)))
    return Case(Job(**options), table, tick)


@st.composite
def splits(draw, table):
    """The table's rows as slices, some of them empty, some record batches and some tables of several chunks."""
    cuts = sorted(draw(st.lists(st.integers(0, len(table)), max_size=6)))
    if len(table) <= 25 and draw(st.integers(0, 4)) == 4:
        cuts = range(len(table))
    parts = []
    for start, end in pairwise([0, *cuts, len(table)]):
        middle = (start + end) // 2
        if end > start and draw(st.booleans()):
            parts += table[start:end].to_batches()
        else:
            parts.append(pa.concat_tables([table[start:middle], table[middle:end]]))
    return parts


@st.composite
def steps(draw, case):
    """The log in batches, with calls of `advance` between them, to times both ahead of the stream and behind it."""
    result = []
    for part in draw(splits(case.table)):
        result.append(part)
        arrivals = [tick for tick in part["arrival"].cast(pa.int64()).to_pylist() if tick is not None]
        while arrivals and draw(st.integers(0, 3)) == 3:
            nanos = arrivals[-1] * NANOS[case.time_type.unit] + draw(st.integers(-12, 12)) * case.tick
            result.append(Advance(watermark=nanos) if draw(st.booleans()) else Advance(clock=nanos))
    return result
