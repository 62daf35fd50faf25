"""The expressions of `columns` and `where`."""

import operator
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import FloodmarkError, InputError, Job, JobError
from engine._spec.expressions import parse_expression

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
BATCH = pa.record_batch(
    {
        "status": pa.array([200, 503, None], pa.int16()),
        "unit price": [Decimal("0.10"), Decimal("2.50"), None],
        "agent": pa.array(["Googlebot", "curl", None], pa.string_view()),
        "method": pa.array(["GET", "PUT", None]).dictionary_encode(),
        "meta": [{"size": 1.5}, {"size": 0.0}, None],
        "id": pa.array([2**64 - 1, 1, None], pa.uint64()),
        "ts": pa.array([datetime(2025, 1, d, tzinfo=UTC) for d in (1, 2, 3)], pa.timestamp("ms", "Asia/Tokyo")),
        "written": ["2025-01-02 05:00:00Z", "2025-01-02T05:00+09:00", "n/a"],
        "local": ["01/02/2025", None, None],
        "day": [date(2025, 1, 1), date(2025, 1, 2), None],
    }
)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("status >= 500", [False, True, None]),
        ("200 <= status < 300", [True, False, None]),
        ("status * status", [40_000, 253_009, None]),
        ("-status // 100", [-2, -6, None]),
        ("status / 400", [0.5, 1.2575, None]),
        ("(status >= 500) + 1", [1, 2, None]),
        ("1 / meta.size", [1 / 1.5, None, None]),
        ('col("unit price") * 3', [Decimal("0.30"), Decimal("7.50"), None]),
        ('col("unit price") == 0.1', [True, False, None]),
        ("status in (200, 204)", [True, False, False]),
        ("method not in ['GET', None]", [False, True, False]),
        ("meta.size in {0, 2.5}", [False, True, False]),
        ("'bot' not in agent", [False, True, True]),
        ("method + ' ' + agent", ["GET Googlebot", "PUT curl", None]),
        ("status is None or not agent == 'curl'", [True, False, True]),
        ("id > 1 and id > -1", [True, False, None]),
        ("ts >= '2025-01-02T00:00Z'", [False, True, True]),
        ("ts == '2025-01-01 09:00'", [True, False, False]),
        ("written >= '2025-01-02T00:00Z'", [True, False, None]),
        ("day < '2025-01-02'", [True, False, None]),
        ("7 % -2", [-1, -1, -1]),
        (pc.field("agent") == "curl", [False, True, None]),
        (pc.field("meta", "size") * 2, [3.0, 0.0, None]),
    ],
)
def test_values(expression, expected):
    parsed = pickle.loads(pickle.dumps(parse_expression(expression)))
    assert parsed == parse_expression(expression)
    assert parsed.evaluate(BATCH).to_pylist() == expected
    empty = parsed.evaluate(BATCH.slice(0, 0))
    assert (len(empty), empty.type) == (0, parsed.evaluate(BATCH).type)


def test_it_knows_its_columns():
    parsed = parse_expression("meta.size > 1 and col('a b') == c and c != 'x'")
    assert list(parsed.columns) == ["meta.size", "a b", "c"]
    assert (parsed.uses.numbers, parsed.uses.worded) == ({"meta.size"}, {"c"})


OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
integers = st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9)


@seeded
@given(integers, st.sampled_from(sorted(OPERATORS)), integers)
def test_integer_arithmetic_is_pythons_or_an_error(left, symbol, right):
    batch, parsed = pa.record_batch({"a": [left], "b": [right]}), parse_expression(f"a {symbol} b")
    expected = None if right == 0 and symbol in ("//", "%") else OPERATORS[symbol](left, right)
    if expected is None or -(2**63) <= expected < 2**63:
        assert parsed.evaluate(batch).to_pylist() == [expected]
    else:
        with pytest.raises(InputError, match="64 bits"):
            parsed.evaluate(batch)


@pytest.mark.parametrize(
    "text",
    [
        *("", "status = 5", "status == None", "status is 5", "status & 1", "x[0]", "lambda: 1", "open('f')"),
        *("agent.upper()", "status in (a, b)", "1j", "9" * 30, "a\0", "'\\ud800'"),
        *("(" * 300 + "a" + ")" * 300, "-" * 5000 + "a", "+".join("a" * 200), "a" + ".b" * 3000, "a" * 10_001),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_text_that_is_refused(text):
    with pytest.raises(JobError):
        parse_expression(text)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("statu > 1", "Did you mean 'status'"),
        ("agent > 1", "text and int64 cannot be compared"),
        ("agent ** 2", "cannot be combined"),
        ("status and True", "Write a comparison"),
        ("local > '2025-01-01'", "time_format"),
        ("ts > 'noon'", "ISO 8601"),
        (pc.field("absent") > 1, "absent"),
    ],
)
def test_mistakes_that_only_the_data_shows(expression, message):
    with pytest.raises(InputError, match=message):
        parse_expression(expression).evaluate(BATCH)


ATOMS = ["status", "agent", "method", "meta", "meta.size", "id", "ts", "day", "col('unit price')"]
ATOMS += ["None", "True", "0", "-1", "2.5", "1e999", "'x'", "b'x'", "'2025-01-01'", "(1, 'x', None)", "()"]
SIGNS = ["+", "-", "*", "/", "//", "%", "**", "==", "<", "and", "or", "in", "not in", "is", "and not", "+ -"]
well_formed = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(SIGNS), inner),
    max_leaves=4,
)


@settings(seeded, max_examples=1000)
@given(well_formed | st.text())
def test_any_text_gives_values_or_our_error(text):
    try:
        values = parse_expression(text).evaluate(BATCH)
    except FloodmarkError:
        return
    assert isinstance(values, pa.Array)
    assert len(values) == BATCH.num_rows


@pytest.mark.parametrize(
    ("where", "advice"),
    [("v IS NOT NULL", "`is not None`"), (pl.col("v") > 0, "not one of Polars")],
    ids=["SQL", "Polars"],
)
def test_the_syntax_of_another_tool_gets_advice(where, advice):
    with pytest.raises(JobError, match=advice):
        Job(time="ts", window="tumbling(1m)", where=where)


def test_a_date_that_cannot_begin_with_its_month_gets_no_such_advice():
    with pytest.raises(InputError, match=r"If that is the day, set time_format to '%d\.%m\.%y'"):
        Job(time="ts", window="tumbling(1d)").run({"ts": ["29.01.25"]})
