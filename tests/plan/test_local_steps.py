"""`calendar` with a step, and `cumulative` with a zone, against a walk along the zone's clock."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job, JobError
from engine.windows import Calendar, Cumulative
from tests.effort import examples

MINUTE = timedelta(minutes=1)
CHANGES = [
    ("Europe/Paris", datetime(2025, 3, 30, 1, tzinfo=UTC)),
    ("Europe/Paris", datetime(2025, 10, 26, 1, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2025, 4, 5, 15, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2025, 10, 4, 15, 30, tzinfo=UTC)),
    ("America/Havana", datetime(2025, 3, 9, 5, tzinfo=UTC)),
    ("America/Santiago", datetime(2025, 4, 6, 3, tzinfo=UTC)),
    ("Asia/Kathmandu", datetime(2025, 1, 1, tzinfo=UTC)),
]


def bounds(zone, around, step):
    """Where the clock first enters a later step. A step of an hour or less also ends when the clock is set back."""
    instants = [around + 5 * number * MINUTE for number in range(-900, 900)]
    walls = [each.astimezone(ZoneInfo(zone)).replace(tzinfo=None) for each in instants]
    found, highest = [], (walls[0] - datetime(1970, 1, 1)) // step
    for instant, (before, wall) in zip(instants[1:], pairwise(walls), strict=True):
        number = (wall - datetime(1970, 1, 1)) // step
        if number > highest or (step <= 60 * MINUTE and wall < before):
            found.append(instant)
            highest = number
    return found


def test_shifts_follow_the_local_clock():
    job = Job(time="ts", window="calendar(6h, tz=Europe/Paris)")
    (window,) = job.run({"ts": ["2025-03-30T02:30Z"]}).windows.to_pylist()
    assert window["window_start"] == datetime(2025, 3, 29, 23, tzinfo=UTC)
    assert window["window_end"] == datetime(2025, 3, 30, 4, tzinfo=UTC)


@examples(60)
@given(
    st.sampled_from(CHANGES),
    st.sampled_from(
        [(None, 15), (None, 40), (None, 90), (None, 360), (1440, 60), (1440, 15), (1440, 120), (360, 30), (1440, 1440)]
    ),
    st.lists(st.integers(-1500, 1500), min_size=1, max_size=25),
    st.sampled_from(["final", "changelog"]),
    st.sampled_from([None, "3h"]),
)
def test_windows_follow_the_clock(change, lengths, minutes, emit, early):
    (zone, around), (size, step) = change, lengths
    window = Calendar(step * MINUTE, zone) if size is None else Cumulative(size * MINUTE, step * MINUTE, tz=zone)
    times, expected = [around + minute * MINUTE for minute in minutes], Counter()
    ends, periods = bounds(zone, around, step * MINUTE), list(pairwise(bounds(zone, around, (size or step) * MINUTE)))
    for time in times:
        start, last = next(period for period in periods if period[0] <= time < period[1])
        expected.update((start, end) for end in ends if time < end <= last)
    options = {"emit": emit, "early": None if emit == "final" else early, "allowed_lateness": "3d"}
    job = Job(time="ts", window=str(window), watermark="monotonic()", **options)
    stream, results = job.start(), []
    for at in range(0, len(times), 4):
        results.append(stream.push({"ts": times[at : at + 4]}))
        stream = job.restore(stream.snapshot()) if at % 8 else stream
    found = Counter()
    for row in pa.concat_tables(each.windows for each in [*results, stream.finish()]).to_pylist():
        found[row["window_start"], row["window_end"]] += row["count"] * row.get("_diff", 1)
    assert +found == expected


@pytest.mark.parametrize("text", ["calendar(7h)", "calendar(2d)", "calendar(500ms)", "cumulative(14h, 7h, tz=UTC)"])
def test_a_step_must_divide_a_day(text):
    with pytest.raises(JobError, match="divide"):
        Job(time="ts", window=text)
