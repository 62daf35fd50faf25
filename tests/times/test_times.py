"""Columns of times, in every type and spelling."""

import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import FloodmarkError, InputError, JobError
from engine._times import Spelling, TimeReader, compile_format, zone_info
from tests.effort import examples

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
seeded = examples(200)


def reader_of(array, time_unit=None, time_format=None, time_zone=None):
    return TimeReader("ts", array.type, array, Spelling(time_unit, time_format, time_zone))


def ticks(values, unit="us", **options):
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return reader_of(array, **options).read(array, unit).to_pylist()


def micros(time):
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    return (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2025-01-29T13:05:07Z", "2025-01-29T13:05:07"),
        (" 2025-01-29 13:05:07 UTC ", "2025-01-29T13:05:07"),
        ("2025-01-29t13:05:07z", "2025-01-29T13:05:07"),
        ("2025-01-29T13:05:07.5+01:00", "2025-01-29T12:05:07.5"),
        ("2025-01-29T13:05:07,123456789012-0130", "2025-01-29T14:35:07.123456"),
        ("2025-01-29 13:05+01", "2025-01-29T12:05"),
        ("2025-01-29 13:05:07 +0100 CET", "2025-01-29T12:05:07"),
        ("20250129T130507Z", "2025-01-29T13:05:07"),
        ("2025-01-29", "2025-01-29"),
        ("2025-01-29T24:00:00", "2025-01-30"),
        ("2016-12-31T23:59:60Z", "2016-12-31T23:59:59"),
        ("2025/1/29 3:05", "2025-01-29T03:05"),
        ("29/Jan/2025:00:00:13 +0000", "2025-01-29T00:00:13"),
        ("[29/Jan/2025:00:00:13 -0700]", "2025-01-29T07:00:13"),
        ("Wed, 29 Jan 2025 13:05:07 GMT", "2025-01-29T13:05:07"),
        ("January 29, 2025 12:05 AM", "2025-01-29T00:05"),
        ("29-JAN-2025 1:05:07 pm", "2025-01-29T13:05:07"),
    ],
)
def test_spellings_that_need_no_format(text, expected):
    assert ticks([text]) == [micros(expected)]


@pytest.mark.parametrize(
    "text",
    [
        *("", "soon", "2025-02-29", "2025-13-01", "0000-01-01", "2025-01-29T25:00", "2025-01-29T13:60"),
        *("2025-01-29T13:05:07 EST", "2025-01-29T13:05+25:00", "2025-01-29x", "01/02/2025", "29.01.2025", "1738155907"),
        *("2025-01-29 13:05 PM", "2025-01-29 1:05 pizza"),
    ],
)
def test_a_bad_value_is_null_and_spares_the_rest(text):
    assert ticks(["2025-01-29", text, None, "1970-01-01"]) == [micros("2025-01-29"), None, None, 0]


@seeded
@given(st.datetimes(datetime(1, 1, 2), datetime(9999, 12, 30)), st.integers(-1439, 1439), st.sampled_from("T "))
def test_iso_text_agrees_with_python(time, minutes, separator):
    aware = time.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    assert ticks([aware.isoformat(separator)]) == [micros(aware)]


@seeded
@given(
    st.datetimes(datetime(1969, 1, 1), datetime(2068, 1, 1), timezones=st.just(UTC)),
    st.sampled_from(
        ["%d/%m/%Y %H:%M:%S.%f", "%m/%d/%y %I:%M %p", "%Y%m%d%H%M%S", "%a %B %d %Y %H:%M %z", "%Y-%j %Hh 100%%"]
    ),
)
def test_formats_agree_with_strptime(time, time_format):
    text = time.strftime(time_format)
    assert ticks([text], time_format=time_format) == [micros(datetime.strptime(text, time_format))]


@seeded
@given(
    st.text() | st.text("0123456789-:/TZ+., eJan[]", max_size=40),
    st.none() | st.text("%YmdHfzbp-: ", max_size=12),
    st.sampled_from([None, "s", "ns"]),
)
def test_any_text_gives_a_time_or_a_reason(text, time_format, time_unit):
    array = pa.array([text])
    try:
        reader = reader_of(array, time_unit, time_format, "Europe/Paris")
    except FloodmarkError:
        return
    if reader.read(array, reader.unit).null_count:
        assert reader.why_unreadable(text).endswith(".")


@pytest.mark.parametrize("time_format", ["%d/%m", "%Y %Q", "%Y %", "%Y %I:%M", "%Y-%m-%d %H:%m", "%Y" + " " * 200])
def test_formats_that_cannot_be_followed(time_format):
    with pytest.raises(JobError):
        compile_format(time_format)


def test_day_and_month_are_never_guessed():
    text = "01/02/2025 3:04:05 PM"
    advice = reader_of(pa.array([text])).why_unreadable(text)
    day_first, month_first = advice.split("'")[1::2]
    assert ticks([text], time_format=day_first) == [micros("2025-02-01T15:04:05")]
    assert ticks([text], time_format=month_first) == [micros("2025-01-02T15:04:05")]


def test_zoneless_and_offset_text_mix_only_with_a_zone():
    array = pa.array(["bad", "2025-01-01T00:00Z", "2025-01-01T01:00"])
    reader = reader_of(array)
    assert reader.zone == "UTC"
    assert reader.read(array, "us").to_pylist() == [None, micros("2025-01-01"), None]
    assert "time_zone" in reader.why_unreadable("2025-01-01T01:00")
    assert ticks(array, time_zone="+01:00") == [None, micros("2025-01-01"), micros("2025-01-01")]


@seeded
@given(
    st.sampled_from(["America/New_York", "Europe/Dublin", "Australia/Lord_Howe", "Africa/Casablanca", "Pacific/Apia"]),
    st.sampled_from([1, 1883, 1945, 2011, 2025, 2040, 2999, 9998]),
    st.sampled_from([3, 4, 10, 11, 12]),
)
def test_local_times_agree_with_zoneinfo(name, year, month):
    zone = ZoneInfo(name)
    times = [datetime(year, month, 1) + timedelta(minutes=135 * step) for step in range(330)]
    local = [time.replace(tzinfo=zone) for time in times]
    expected = [micros(time) if time.astimezone(UTC).astimezone(zone) == time else None for time in local]
    assert ticks(times, time_zone=name) == expected


def test_repeated_and_skipped_local_times():
    array = pa.array(["2021-11-07 01:30", "2021-03-14 02:30"])
    reader = reader_of(array, time_zone="America/Chicago")
    assert reader.read(array, "us").to_pylist() == [micros("2021-11-07T06:30"), None]
    assert "skipped" in reader.why_unreadable("2021-03-14 02:30")


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([7, -1, None, 2**62]), [7_000_000, -1_000_000, None, None]),
        (pa.array([7, 2**64 - 1], pa.uint64()), [7_000_000, None]),
        (pa.array([7], pa.int8()), [7_000_000]),
        (pa.array([1700000000.123, -0.5, float("nan"), 1e300]), [1700000000_123000, -500_000, None, None]),
        (pa.array([Decimal("1700000000.123456789"), Decimal(0)]), [1700000000_123456, 0]),
        (pa.array(["1700000000.123", "-0.0000005", "1.7E+09", "9" * 30]), [1700000000_123000, -1, None, None]),
        (pa.array(["1", "7", None], pa.string_view())[1:], [7_000_000, None]),
        (pa.array(["7", None, "7"]).dictionary_encode(), [7_000_000, None, 7_000_000]),
    ],
)
def test_epoch_numbers(array, expected):
    assert ticks(array, time_unit="s") == expected


@pytest.mark.parametrize(("number", "unit"), [(1700000000, "s"), (1.7e12, "ms"), ("1700000000000000", "us")])
def test_numbers_without_a_unit_suggest_one(number, unit):
    with pytest.raises(InputError, match=f"time_unit='{unit}'.*2023-11-14"):
        ticks([number])


def test_dates_and_timestamps():
    assert ticks([date(1969, 12, 31)], "s") == [-86_400]
    assert ticks([20250129], time_format="%Y%m%d") == [micros("2025-01-29")]
    assert ticks(pa.array([1, 2**62], pa.timestamp("s")), "ms") == [1000, None]
    assert ticks(pa.array([1], pa.timestamp("s", "Asia/Tokyo")), "s", time_zone="Europe/Paris") == [1]
    with pytest.raises(InputError, match="holds no instants"):
        ticks([True])


def test_timestamps_are_read_in_place():
    array = pa.array([1, None], pa.timestamp("ms"))
    assert reader_of(array).read(array, "ms").buffers()[1].address == array.buffers()[1].address


def test_a_saved_reader_reads_the_same():
    saved = json.dumps(reader_of(pa.array(["2025-01-01T00:00Z"])).to_json())
    restored = TimeReader.from_json("ts", json.loads(saved), Spelling())
    assert (restored.unit, restored.zone) == ("us", "UTC")
    assert restored.read(pa.array(["1970-01-01", "1970-01-01T00:00Z"]), "us").to_pylist() == [None, 0]


@pytest.mark.parametrize("name", ["Europe/Pari", "", "../etc", "Europe", "a\0b", "x" * 5000])
def test_unknown_zones(name):
    with pytest.raises(JobError, match="unknown"):
        zone_info(name)
