import dataclasses
import pickle
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import JobError
from engine._spec import aggregates, watermarks, windows
from engine._spec.formulas import parse_aggregate
from engine._spec.quantities import Duration

PARSERS = {windows: windows.parse_window, watermarks: watermarks.parse_strategy, aggregates: parse_aggregate}
names = st.text(min_size=1) | st.text("a\"'\\(),= *\n", min_size=1)
spans = st.integers(1, 2**62).map(Duration)
offsets = st.just(0) | st.integers(-(10**16), 10**16).map(Duration)
shares = st.floats(0, 1, exclude_min=True, exclude_max=True)
numbers = st.floats(0, allow_infinity=False)


def overlapping(kind):
    def build(stride, count, offset):
        return kind(Duration(stride * count), Duration(stride), offset)

    return st.builds(build, st.integers(1, 10**12), st.integers(1, 10**6), offsets)


any_window = st.one_of(
    st.builds(windows.Tumbling, spans, offsets),
    overlapping(windows.Sliding),
    overlapping(windows.Cumulative),
    st.builds(windows.Session, spans),
    st.builds(windows.Session, column=names),
    st.builds(
        windows.Calendar, st.sampled_from(["hour", "year"]), st.sampled_from([None, "Etc/GMT+5", "UTC"]), offsets
    ),
)
any_strategy = st.one_of(
    st.sampled_from([watermarks.Never(), watermarks.Monotonic(), watermarks.Hindsight()]),
    st.builds(watermarks.Bounded, spans),
    st.builds(watermarks.BehindClock, spans),
    st.builds(watermarks.Punctuated, names),
    st.builds(watermarks.Percentile, shares, st.integers(1, 10**6)),
    st.builds(watermarks.LagStddev, numbers, spans),
    st.builds(watermarks.ByRate, numbers, spans, spans),
    st.builds(watermarks.Adaptive, shares),
)
SECOND_ARGUMENTS = dict.fromkeys(["approx_quantile", "approx_percentile", "quantile"], (shares,))
SECOND_ARGUMENTS |= dict.fromkeys(["min_by", "max_by"], (names,))
SECOND_ARGUMENTS["top_k"] = st.integers(1, 10**9), st.none() | names
any_aggregate = st.one_of(
    st.just(aggregates.Count()),
    *(
        st.builds(
            kind, names, *SECOND_ARGUMENTS.get(name, ()), where=st.sampled_from([None, "a in (1, 2)", "b == ')'"])
        )
        for name, kind in aggregates.KINDS.items()
    ),
)


@pytest.mark.parametrize(
    ("module", "objects"), [(windows, any_window), (watermarks, any_strategy), (aggregates, any_aggregate)]
)
@given(data=st.data())
def test_text_and_pickles_round_trip(module, objects, data):
    original = data.draw(objects)
    for copy in (PARSERS[module](str(original)), pickle.loads(pickle.dumps(original)), dataclasses.replace(original)):
        assert copy == original
        assert hash(copy) == hash(original)


@pytest.mark.parametrize(
    ("module", "text", "expected"),
    [
        (windows, "tumbling(1m)", windows.Tumbling(timedelta(minutes=1))),
        (windows, "sliding(5500ms, 5s, offset=-15m)", windows.Sliding("5.5s", "5s", "-15m")),
        (windows, "cumulative(1d, 1h)", windows.Cumulative("24h", step="60m")),
        (windows, "session(column=gap)", windows.Session(column="gap")),
        (windows, "calendar(day, tz=Europe/Paris, offset=6h)", windows.Calendar("Day", ZoneInfo("Europe/Paris"), "6h")),
        (watermarks, "bounded(0s)", watermarks.Bounded(0)),
        (watermarks, "percentile(99%, rows=1000)", watermarks.Percentile(0.99)),
        (watermarks, "lag_stddev(3, over=1m)", watermarks.LagStddev(3)),
        (watermarks, "by_rate(100, busy=5s, quiet=2s)", watermarks.ByRate(100)),
        (watermarks, "adaptive(loss=0.1%)", watermarks.Adaptive()),
        (aggregates, 'sum("unit price")', aggregates.Sum("unit price")),
        (aggregates, "last(meta.price)", aggregates.Last("meta.price")),
        (aggregates, "approx_quantile(ms, 0.99)", aggregates.ApproxQuantile("ms", "99%")),
    ],
)
def test_the_text_forms(module, text, expected):
    assert PARSERS[module](text) == expected
    assert str(expected) == text


def test_text_may_be_written_loosely():
    assert PARSERS[windows](" Sliding ( '1 hour' , slide = 5m, ) ") == windows.Sliding("1h", "5m")
    assert PARSERS[watermarks]("never") == watermarks.Never()
    assert PARSERS[aggregates]("COUNT(*)") == aggregates.Count() != PARSERS[aggregates]('count("*")')


def test_kinds_are_frozen_and_distinct():
    assert aggregates.Min("a") != aggregates.Max("a")
    assert watermarks.Bounded("1s") != watermarks.BehindClock("1s")
    with pytest.raises(dataclasses.FrozenInstanceError):
        windows.Tumbling("1m").size = "2m"


def test_a_day_may_slide_by_the_second():
    assert windows.Sliding("1d", "1s").slide == timedelta(seconds=1)


@pytest.mark.parametrize(
    ("module", "text", "message"),
    [
        (windows, "tumblng(1m)", "Did you mean 'tumbling'"),
        (windows, "1m", r"such as tumbling\(1m\)"),
        (windows, "tumbling(1m", "in brackets"),
        (windows, "tumbling(60)", "needs a unit"),
        (windows, "tumbling(0s)", "more than zero"),
        (windows, "tumbling(1m, ofset=1s)", r"no argument called 'ofset'. The form is tumbling\(size, offset\)"),
        (windows, "tumbling(1m, offset=1s, offset=2s)", "twice"),
        (windows, "sliding(1m)", "missing .* 'slide'"),
        (windows, "sliding(size=1m, 5s)", "follows a named argument"),
        (windows, "sliding(1d, 1ms)", "86,400,000 windows, and the limit is 1,000,000"),
        (windows, "cumulative(1d, 1ms)", "limit is 1,000,000"),
        (windows, "cumulative(1h, 7m)", "multiple of the step"),
        (windows, "session()", "either a gap or a column"),
        (windows, "session(1m, column=gap)", "either a gap or a column"),
        (windows, "calendar(months)", "Did you mean 'month'"),
        (windows, "calendar(day, tz=Europe/Pariss)", "Europe/Paris"),
        (windows, "calendar(year, offset=400d)", "366d"),
        (watermarks, "bounded(-1s)", "zero or more"),
        (watermarks, "percentile(99)", "Did you mean 99%"),
        (watermarks, "percentile(99%, rows=0.5)", "whole number"),
        (watermarks, "lag_stddev(nan)", "Give a number"),
        (watermarks, "adaptive(0%)", r"hindsight\(\)"),
        (watermarks, "never(1s)", "too many"),
        (aggregates, "avg(x)", "mean"),
        (aggregates, "sum(price (net))", "in quotes"),
        (aggregates, 'sum("")', "name of a column"),
        (aggregates, "approx_quantile(x, 101%)", "up to 100%"),
        (aggregates, "sum(" + " " * 20_000 + "x)", "longer than 10,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_mistakes_are_explained(module, text, message):
    with pytest.raises(JobError, match=message):
        PARSERS[module](text)


@given(st.sampled_from([windows, watermarks, aggregates]), st.data())
def test_any_text_is_read_or_refused_with_a_job_error(module, data):
    pieces = st.sampled_from(
        ["1s", "0", "5%", "day", "a", ",", ", ", "=", "offset=", "tz=", "(", ")", '"', "\\", "1e999"]
    )
    name = data.draw(
        st.sampled_from(
            list({aggregates: aggregates.KINDS, windows: windows.WINDOW_KINDS}.get(module) or module._KINDS)
        )
    )
    text = f"{name}({''.join(data.draw(st.lists(pieces, max_size=6)))})"
    try:
        parsed = PARSERS[module](text)
    except JobError:
        return
    assert PARSERS[module](str(parsed)) == parsed
