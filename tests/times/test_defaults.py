"""No default guesses at a time that decides a row's fate."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job, Join, Side

PARIS = {"ts": [f"2025-10-26 {time}" for time in ("01:30", "02:00", "02:30", "02:00", "02:30", "03:00")]}
HOURLY = Job(time="ts", time_zone="Europe/Paris", window="tumbling(1h)")


def test_a_repeated_hour_is_an_error_that_names_its_cure():
    with pytest.raises(InputError, match=r"row 1 .* showed that time twice.* ambiguous"):
        HOURLY.run(PARIS)
    assert HOURLY.replace(ambiguous="infer").run(PARIS).windows["count"].to_pylist() == [1, 2, 2, 1]
    with pytest.raises(InputError, match="skipped that time"):
        HOURLY.run({"ts": ["2025-03-30 02:30"]})


@given(
    st.sampled_from(
        [
            ("Europe/Paris", "2025-10-26T01"),
            ("America/New_York", "2025-11-02T06"),
            ("Australia/Lord_Howe", "2025-04-05T15"),
        ]
    ),
    st.lists(st.integers(-150, 150), min_size=1, max_size=20),
    st.booleans(),
)
def test_every_local_time_counts_at_its_true_instant_or_is_rejected(change, minutes, as_text):
    zone, moment = change
    instants = [datetime.fromisoformat(moment).replace(tzinfo=UTC) + timedelta(minutes=each) for each in minutes]
    local = [each.astimezone(ZoneInfo(zone)) for each in instants]
    is_repeated = [each.replace(fold=0).utcoffset() != each.replace(fold=1).utcoffset() for each in local]
    times = [str(each.replace(tzinfo=None)) if as_text else each.replace(tzinfo=None) for each in local]
    result = HOURLY.replace(time_zone=zone, window="tumbling(1m)", on_invalid="reject").run({"ts": times})
    assert result.rejected["_row"].to_pylist() == [row for row, repeated in enumerate(is_repeated) if repeated]
    counted = {each.timestamp() for each in result.windows["window_start"].to_pylist()}
    assert counted == {each.timestamp() for each, repeated in zip(instants, is_repeated, strict=True) if not repeated}


WALL = ["2025-03-01 10:00:01", "2025-03-01 10:00:02"]
ZONED = ["2025-03-01T10:00:02-05:00", "2025-03-01T10:00:03-05:00"]
COMPARING = [
    {"arrival": "other", "watermark": "behind_clock(1m)"},
    {"arrival": "other", "max_future": "1m"},
    {"arrival": "other", "on_invalid": "arrival"},
    {"watermark": "punctuated(other)"},
]


@pytest.mark.parametrize("options", COMPARING)
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("wall", ["ts", "other"])
def test_times_with_no_zone_are_not_compared_with_instants(options, typed, wall):
    columns = {name: WALL if name == wall else ZONED for name in ("ts", "other")}
    rows = pa.table(
        {name: list(map(datetime.fromisoformat, each)) if typed else each for name, each in columns.items()}
    )
    job = Job(time="ts", window="tumbling(1m)", **options)
    side = Side(time="ts", **options)
    for attempt in (job.run, job.start().push, lambda rows: Join(side, side, "asof()").run(rows, rows)):
        with pytest.raises(InputError, match=f"times in '{wall}', which have no zone.*time_zone"):
            attempt(rows)
    assert job.replace(time_zone="America/New_York").run(rows).stats.accepted == 2


def test_an_arrival_that_only_drives_the_clock_may_have_another_kind():
    job = Job(time="ts", arrival="other", window="tumbling(1m)", watermark="monotonic()", idle_after="1m")
    assert job.run({"ts": WALL, "other": ZONED}).stats.accepted == 2


def test_an_instant_in_an_option_or_a_call_needs_times_with_a_zone():
    job = Job(time="ts", window="tumbling(1m)")
    with pytest.raises(InputError, match=r"valid_range compares.*time_zone"):
        job.replace(valid_range=(ZONED[0], None)).run({"ts": WALL})
    stream = job.start()
    stream.push({"ts": WALL})
    with pytest.raises(InputError, match=r"advance\(watermark=...\) compares.*time_zone"):
        stream.advance(watermark=ZONED[0])
    assert len(stream.advance(watermark="2025-03-01 10:01").windows) == 1
