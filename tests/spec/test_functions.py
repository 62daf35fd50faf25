"""The functions of expressions, and errors that point at their place."""

import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from engine import InputError, JobError
from engine._spec.expressions import parse_expression
from engine._times import Spelling

ROWS = pa.record_batch(
    {
        "n": pa.array([-7, 2, None], pa.int8()),
        "x": [2.5, math.nan, None],
        "price": pa.array([Decimal("9.95"), Decimal("-0.25"), None], pa.decimal128(3, 2)),
        "path": pa.array([" /Shop/é-42 ", "", None]).dictionary_encode(),
        "digits": ["+12", " -3.9 ", "NA"],
        "ts": pa.array(
            [datetime(2025, 3, 30, 0, 30), datetime(2025, 3, 30, 22, 5), None], pa.timestamp("s", "Europe/Paris")
        ),
        "when": ["2025-12-31 23:59:00", "2024-02-29 01:02:03", None],
        "took": pa.array([1500, -250, None], pa.duration("ms")),
        "big": [2**62, 1, None],
        "tags": [[1, 2], [], None],
        "nothing": pa.nulls(3),
    }
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abs(n)", [7, 2, None]),
        ("abs(took) > '1s'", [True, False, None]),
        ("round(n * 0.25)", [-2, 0, None]),
        ("round(n, -1)", [-10, 0, None]),
        ("round(price, 1)", [Decimal("10.0"), Decimal("-0.2"), None]),
        ("floor(n / 2)", [-4, 1, None]),
        ("ceil(price)", [10, 0, None]),
        ("sqrt(n * 2)", [None, 2, None]),
        ("log(n * 4, 2)", [None, 3, None]),
        ("log(n - 1)", [None, 0, None]),
        ("least(n, x, 1)", [-7, 1, 1]),
        ("str(greatest(n, x))", ["2.5", "nan", None]),
        ("least(took, '1s')", [timedelta(seconds=1), timedelta(seconds=-0.25), timedelta(seconds=1)]),
        ("coalesce(nothing, price, 100)", [Decimal("9.95"), Decimal("-0.25"), 100]),
        ("upper(strip(path))", ["/SHOP/É-42", "", None]),
        ("lower(strip(path, ' /'))", ["shop/é-42", "", None]),
        ("len(path) + len(tags)", [14, 0, None]),
        ("startswith(path, ' /') and endswith(path, '2 ')", [True, False, None]),
        ("replace(path, '/', '')", [" Shopé-42 ", "", None]),
        ("split_part(path, '/', 2)", ["Shop", "", None]),
        ("split_part(path, '/', -1)", ["é-42 ", "", None]),
        ("matches(path, '[0-9]+')", [True, False, None]),
        ("extract(path, '[0-9]+')", ["42", None, None]),
        (r"extract(path, '[(/](?:S)(\w+)\(?/(?P<last>.)', 2)", ["é", None, None]),
        ("int(extract(path, '-([0-9]+)')) + 1", [43, None, None]),
        ("int(digits)", [12, -3, None]),
        ("int(price)", [9, 0, None]),
        ("float(digits)", [12, -3.9, None]),
        ("str(n) + '!'", ["-7!", "2!", None]),
        ("str(ts)", ["2025-03-30 00:30:00Z", "2025-03-30 22:05:00Z", None]),
        ("hour(ts) * 100 + minute(ts)", [130, 5, None]),
        ("weekday(ts)", [6, 0, None]),
        ("year(when) * 10000 + month(when) * 100 + day(when)", [20251231, 20240229, None]),
        ("time(when)", [datetime(2025, 12, 31, 23, 59), datetime(2024, 2, 29, 1, 2, 3), None]),
        ("time(abs(n), 's')", [datetime.fromtimestamp(7, UTC), datetime.fromtimestamp(2, UTC), None]),
        ("time('01/02/2025', '%d/%m/%Y')", [datetime(2025, 2, 1)] * 3),
        ("seconds(took)", [1.5, -0.25, None]),
        ("seconds('1m')", [60] * 3),
        ("'low' if n < 0 else 'high'", ["low", "high", "high"]),
        ("n if n > 0 else None", [None, 2, None]),
        ("tags if n < 0 else None", [[1, 2], None, None]),
        ("big * 4 if big < 10 else -1", [-1, 4, -1]),
        ("int(path) if matches(path, '^[0-9]+$') else 0", [0, 0, 0]),
        ("coalesce(abs(nothing), len(nothing), hour(nothing), seconds(nothing), 5)", [5] * 3),
    ],
)
def test_values(text, expected):
    expression = parse_expression(text)
    values = expression.evaluate(ROWS)
    assert values.to_pylist() == expected
    assert expression.evaluate(ROWS[1:]).to_pylist() == expected[1:]
    assert expression.evaluate(ROWS[:0]).type == values.type


def test_clocks_follow_the_time_zone_of_the_job():
    rows = pa.record_batch({"text": ["2025-07-01T23:30:00Z"], "epoch": [1751412600], "date": [date(2025, 7, 1)]})
    days = parse_expression("day(text) * 100 + day(epoch) * 10 + day(date)")
    assert days.evaluate(rows, Spelling("s"))[0].as_py() == 111
    assert days.evaluate(rows, Spelling("s", zone="Asia/Tokyo"))[0].as_py() == 221


def pointed_at(error):
    *_, line, carets = str(error).splitlines()
    return line[carets.index("^") : len(carets)]


@pytest.mark.parametrize(
    ("text", "kind", "place", "cause"),
    [
        ("'é' + uper(path)", JobError, "uper", "Did you mean 'upper'"),
        ("1 + round(x, 1, 2)", JobError, "round(x, 1, 2)", r"round\(x, digits=0\)"),
        ("replace(path, path, '')", JobError, "path", "Only a number, text"),
        ("not matches(path, '(')", JobError, "matches(path, '(')", "Invalid regular expression"),
        ("replace(path, '', 'x')", JobError, "replace(path, '', 'x')", "cannot be empty"),
        ("extract(path, '(a)', 2)", JobError, "extract(path, '(a)', 2)", "no group 2"),
        ("n + (x *\n prise)", InputError, "prise", "Did you mean 'price'"),
        ("1 + lower(n)", InputError, "lower(n)", "takes text"),
        ("x > 1 and n + path > 2", InputError, "n + path", "cannot be"),
        ("1 + (n if x > 1 else path)", InputError, "n if x > 1 else path", "one column"),
        ("1 + int(path)", InputError, "int(path)", "not a whole number"),
        ("1 + int(x)", InputError, "int(x)", "does not fit"),
        ("1 + hour(n)", InputError, "hour(n)", "time_unit"),
    ],
)
def test_an_error_points_at_its_place(text, kind, place, cause):
    with pytest.raises(kind, match=cause) as caught:
        parse_expression(text).evaluate(ROWS)
    assert pointed_at(caught.value) == place
