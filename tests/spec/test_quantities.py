import pickle
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import JobError
from engine._spec.quantities import (
    Duration,
    Instant,
    parse_duration,
    parse_instant,
    parse_share,
    parse_size,
    share_text,
)

SECOND = 10**9
any_nanos = st.integers(-(2**63) + 1, 2**63 - 1)
timedeltas = st.timedeltas(timedelta(days=-100_000), timedelta(days=100_000))


@pytest.mark.parametrize(
    ("value", "nanos"),
    [
        ("250ms", SECOND // 4),
        ("1.5h", 5400 * SECOND),
        ("1h30m", 5400 * SECOND),
        (" 1 Hour 30 min ", 5400 * SECOND),
        ("-1h30m", -5400 * SECOND),
        ("1w", 604_800 * SECOND),
        ("2D", 172_800 * SECOND),
        ("10us", 10_000),
        ("10\N{MICRO SIGN}s", 10_000),
        ("0.000000005s", 5),
        ("0", 0),
        (0, 0),
        (0.0, 0),
        (np.int64(0), 0),
        (timedelta(minutes=-15), -900 * SECOND),
        (pd.Timedelta(-1001, "ns"), -1001),
        (np.timedelta64(3, "D"), 259_200 * SECOND),
    ],
)
def test_durations(value, nanos):
    assert parse_duration(value).nanos == nanos


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (5, "5s for seconds"),
        ("5", "5s for seconds"),
        (-0.5, "needs a unit"),
        ("1M", r"calendar\(month\)"),
        ("2 years", "no fixed length"),
        ("3 fortnights", "not a unit"),
        ("", "not a duration"),
        ("1h-30m", "not a duration"),
        ("1h30", "not a duration"),
        ("9" * 100_000 + "s", "not a duration"),
        ("0.5ns", "whole number of nanoseconds"),
        ("106752d", "292 years"),
        (timedelta.max, "292 years"),
        (np.timedelta64(10**6, "D"), "292 years"),
        (np.timedelta64("NaT", "s"), "cannot be"),
        (np.timedelta64(1, "M"), "weeks to nanoseconds"),
        (False, "timedelta"),
        (None, "timedelta"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_durations(value, message):
    with pytest.raises(JobError, match=message):
        parse_duration(value)


@pytest.mark.parametrize("text", ["0s", "90s", "1m", "5500ms", "-15m", "1w", "36h", "1h1m1s500ms"])
def test_durations_print_plainly(text):
    assert str(parse_duration(text)) == text


@given(
    any_nanos
    | st.builds(
        lambda count, unit: count * unit, st.integers(-20_000, 20_000), st.sampled_from([SECOND, 3600 * SECOND])
    )
)
def test_a_duration_round_trips(nanos):
    duration = Duration(nanos)
    assert parse_duration(str(duration)) == pickle.loads(pickle.dumps(duration)) == duration


@given(timedeltas, timedeltas)
def test_a_duration_compares_and_hashes_as_a_timedelta(one, other):
    duration = parse_duration(one)
    assert duration == one == duration.to_timedelta()
    assert one == duration and hash(one) == hash(duration)
    assert (duration < other) == (duration < parse_duration(other)) == (other > duration) == (one < other)


@pytest.mark.parametrize(
    ("value", "nanos", "zoned"),
    [
        ("1970-01-02", 86_400 * SECOND, False),
        (date(1970, 1, 2), 86_400 * SECOND, False),
        ("1970-01-01 00:00:01.000000007z", SECOND + 7, True),
        ("1969-12-31T23:59:59.9999999", -100, False),
        ("1970-01-01T01:00+01:00", 0, True),
        (datetime(2021, 11, 7, 1, 30, fold=1, tzinfo=ZoneInfo("America/Chicago")), 1_636_270_200 * SECOND, True),
        (pd.Timestamp(-1, tz="Asia/Tokyo"), -1, True),
        (np.datetime64("1970-02"), 31 * 86_400 * SECOND, False),
        (np.datetime64("9999-12-31"), 253_402_214_400 * SECOND, False),
    ],
)
def test_instants(value, nanos, zoned):
    assert parse_instant(value) == Instant(nanos, zoned)


@pytest.mark.parametrize(
    "value", ["yesterday", "", 1_700_000_000, None, pd.NaT, np.datetime64("NaT", "s"), "2024-02-30"]
)
def test_bad_instants(value):
    with pytest.raises(JobError, match="cannot be"):
        parse_instant(value)


@given(any_nanos, st.booleans())
def test_an_instant_round_trips(nanos, zoned):
    assert parse_instant(str(Instant(nanos, zoned))) == Instant(nanos, zoned)


@given(st.datetimes(timezones=st.sampled_from([UTC, timezone(timedelta(hours=-9, minutes=-30))])))
def test_a_datetime_and_its_text_are_one_instant(moment):
    micros = (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
    assert parse_instant(moment) == parse_instant(moment.isoformat()) == Instant(micros * 1000, zoned=True)


def test_sizes():
    sizes = ["4GiB", "1.5 kb", "500MB", "2g", "100", 100, 1e6]
    assert [parse_size(size) for size in sizes] == [2**32, 1500, 5 * 10**8, 2**31, 100, 100, 10**6]


@pytest.mark.parametrize("value", ["lots", "4 GiBs", 0, -1, "9000PiB", True, float("inf"), None])
def test_bad_sizes(value):
    with pytest.raises(JobError, match="4GiB"):
        parse_size(value)


def test_shares():
    assert [parse_share(share) for share in ("0.1%", "99.9 %", "0.25", 1, "0%")] == [0.001, 0.999, 0.25, 1, 0]
    with pytest.raises(JobError, match=r"Did you mean 99%\?"):
        parse_share(99)


@given(st.floats(0, 1))
def test_a_share_round_trips(share):
    assert parse_share(share_text(share)) == share


@given(
    st.sampled_from([parse_duration, parse_instant, parse_share, parse_size]),
    st.text("0123456789.-+:%eEmshTZ ", max_size=25) | st.text() | st.floats() | st.integers() | st.binary(),
)
def test_anything_is_read_or_refused_with_a_short_job_error(parse, value):
    try:
        parse(value)
    except JobError as error:
        assert len(str(error)) < 500


@given(
    st.datetimes(datetime(1001, 1, 1), datetime(9998, 1, 1)),
    st.sampled_from(["{:%Y-%m-%d}", "{:%Y%m%d}", "{:%G-W%V-%u}", "{:%GW%V%u}"]),
    st.sampled_from(["T%H", " %H:%M", "t%H%M", "_%H:%M:%S", "T%H%M%S,%f", "T%H:%M:%S.%f", None]),
    st.sampled_from(["", "Z", "+01", "-0330", "+05:45", "-01:02:03"]),
)
def test_an_instant_may_be_written_in_any_form_that_python_reads(moment, date, clock, offset):
    text = date.format(moment) + ("" if clock is None else moment.strftime(clock) + offset)
    assert parse_instant(text) == parse_instant(datetime.fromisoformat(text))
