"""Calendar windows follow `zoneinfo`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job, JobError
from engine._plan import calendar as calendar_module
from engine._plan.calendar import CalendarEdges
from engine.windows import Calendar
from tests.model import calendar_window

UNITS = ("hour", "day", "week", "month", "quarter", "year")
DAY = 86_400
YEAR_2061 = int(datetime(2061, 1, 1, tzinfo=UTC).timestamp())
ODD_CHANGES = {
    "a half hour repeats": ("Australia/Lord_Howe", "2023-04-01T15:00Z"),
    "a half hour is skipped": ("Australia/Lord_Howe", "2023-09-30T15:30Z"),
    "a day is skipped": ("Pacific/Apia", "2011-12-30T10:00Z"),
    "the last day of a year is skipped": ("Pacific/Kiritimati", "1994-12-31T10:00Z"),
    "midnight is skipped": ("America/Sao_Paulo", "2017-10-15T03:00Z"),
    "the hour before midnight repeats": ("America/Sao_Paulo", "2018-02-18T02:00Z"),
    "midnight repeats": ("America/Havana", "2020-11-01T05:00Z"),
    "the clock goes back across midnight": ("America/St_Johns", "2009-11-01T02:31Z"),
    "two hours repeat": ("Antarctica/Troll", "2023-10-29T01:00Z"),
    "a quarter hour is skipped": ("Asia/Kathmandu", "1985-12-31T18:30Z"),
    "a change falls inside an hour": ("Pacific/Chatham", "2023-04-01T14:00Z"),
}


def offset_at(zone, second):
    return datetime.fromtimestamp(second, zone).utcoffset()


def changes_of(zone):
    """The second of each change of offset from 1970 to 2060."""
    samples = range(0, YEAR_2061, 14 * DAY)
    offsets = [offset_at(zone, second) for second in samples]
    for index in range(len(samples) - 1):
        if offsets[index] != offsets[index + 1]:
            low, high = samples[index], samples[index + 1]
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset_at(zone, middle) == offsets[index] else (low, middle)
            yield high, offsets[index], offsets[index + 1]


def bounds(edges, ticks):
    ticks = np.array(ticks, np.int64)
    starts, ends = edges.cover(ticks)
    assert (starts < ends).all() and (ends[:-1] <= starts[1:]).all()
    slots = np.searchsorted(starts, ticks, "right") - 1
    assert (slots >= 0).all() and (ticks < ends[slots]).all()
    return list(zip(starts[slots].tolist(), ends[slots].tolist(), strict=True))


def test_hours_and_days_at_every_clock_change_of_every_zone():
    checked = set()
    for name in sorted(available_timezones()):
        # Most changes are shared by many zones.
        changes = set(changes_of(ZoneInfo(name))) - checked
        checked |= changes
        seconds = [second + delta for second, _, _ in changes for delta in (-1, 0)]
        strides = [
            next(step for step in (3600, 900, 60, 30, 1) if not any(n % step for n in (second, a.seconds, b.seconds)))
            for second, a, b in changes
            for _ in range(2)
        ]
        for unit in ("hour", "day"):
            expected = [
                calendar_window(second, unit, name, step=step) for second, step in zip(seconds, strides, strict=True)
            ]
            assert bounds(CalendarEdges(Calendar(unit), name, "s"), seconds) == expected, (name, unit)
    assert len(checked) > 5_000


def test_jobs_in_every_zone():
    rng = np.random.default_rng(5)
    for number, name in enumerate(sorted(available_timezones())):
        # By 1980 every zone was a whole number of quarter hours from UTC.
        unit, seconds = UNITS[number % len(UNITS)], rng.integers(12 * 365 * DAY, YEAR_2061, 3).tolist()
        table = pa.table({"ts": pa.array(seconds, pa.timestamp("s", "UTC"))})
        windows = Job(time="ts", window=Calendar(unit, tz=name)).run(table, threads=1).windows
        starts, ends = (windows[bound].cast(pa.int64()).to_pylist() for bound in ("window_start", "window_end"))
        assert set(zip(starts, ends, strict=True)) == {calendar_window(each, unit, name) for each in seconds}, name


@pytest.mark.parametrize("change", ODD_CHANGES)
@pytest.mark.parametrize("minutes", [0, 45, 150, -30])
def test_odd_clock_changes(change, minutes):
    zone, text = ODD_CHANGES[change]
    moment = int(datetime.fromisoformat(text).timestamp())
    assert offset_at(ZoneInfo(zone), moment - 1) != offset_at(ZoneInfo(zone), moment)
    for unit in UNITS:
        deltas = (-DAY, -3601, -1800, -1, 0, 899, 1800, 3600, 7200, DAY) if unit in ("hour", "day") else (-1, 0)
        seconds = [moment + delta for delta in deltas]
        edges = CalendarEdges(Calendar(unit, offset=f"{minutes}m"), zone, "s")
        step = 900 if moment % 900 == 0 else 60
        assert bounds(edges, seconds) == [calendar_window(s, unit, zone, minutes * 60, step) for s in seconds], unit


def test_the_repeated_half_of_an_hour_is_a_window_of_its_own():
    change = int(datetime.fromisoformat("2023-04-01T15:00Z").timestamp())
    edges = CalendarEdges(Calendar("hour"), "Australia/Lord_Howe", "s")
    assert bounds(edges, [change - 1, change]) == [(change - 3600, change), (change, change + 1800)]


@given(
    st.lists(st.lists(st.integers(-200, 200) | st.integers(-(10**5), 10**5), max_size=20), max_size=8),
    st.integers(0, 30),
)
def test_the_cache_changes_no_answer(batches, most_cached):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calendar_module, "_MOST_CACHED", most_cached)
        edges = CalendarEdges(Calendar("hour"), None, "ms")
        for batch in batches:
            hour = 3_600_000
            ticks = [each * hour // 4 for each in batch]
            assert bounds(edges, ticks) == [(tick - tick % hour, tick - tick % hour + hour) for tick in ticks]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(calendar_module, "_MOST_CACHED", 100)
    edges = CalendarEdges(Calendar("hour"), None, "s")
    for batch in range(50):
        bounds(edges, [-(10**6), *range(batch * DAY, (batch + 1) * DAY, 3600), 10**9])
        assert len(edges._cache[0]) < 200


def test_threads_share_one_cache():
    batches = np.random.default_rng(2).integers(0, 2_000 * DAY, (40, 50))
    shared, alone = (CalendarEdges(Calendar("day"), "Europe/Paris", "s") for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda batch: bounds(shared, batch), batches)) == [bounds(alone, each) for each in batches]


@pytest.mark.parametrize("tick", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("zone", [None, "Pacific/Kiritimati", "America/Adak"])
def test_the_windows_at_the_limits_fit(tick, unit, zone):
    edges = CalendarEdges(Calendar(unit, offset="-90m"), zone, tick)
    (start, _), (_, end) = bounds(edges, [edges.lowest, edges.highest])
    assert (start, end) == (edges.lowest, edges.highest + 1)
    first, last = (np.datetime64(each, tick).astype(object) for each in (start, end))
    if tick == "ns":
        assert -(2**63) < first < -(2**63) + 367 * DAY * 10**9 and 2**63 - 367 * DAY * 10**9 < last < 2**63 - 1
    else:
        assert first.year <= 2 and last.year >= 9998
    with pytest.raises(ValueError, match="cannot be found"):
        edges.cover(np.array([edges.highest + 1]))


def test_the_zone_defaults_to_the_columns():
    paris = ZoneInfo("Europe/Paris")
    table = pa.table({"ts": pa.array([datetime(2023, 10, 29, 12, tzinfo=paris)], pa.timestamp("ms", "Europe/Paris"))})
    (row,) = Job(time="ts", window="calendar(day)").run(table).windows.to_pylist()
    assert row["window_start"] == datetime(2023, 10, 29, tzinfo=paris)
    assert row["window_end"].timestamp() - row["window_start"].timestamp() == timedelta(hours=25).total_seconds()


def test_zoneless_times_have_wall_clock_windows_unless_their_zone_is_given():
    table = pa.table({"ts": pa.array([datetime(2024, 2, 29, 12)], pa.timestamp("s"))})
    job = Job(time="ts", window="calendar(month)")
    assert job.run(table).windows["window_end"].to_pylist() == [datetime(2024, 3, 1)]
    job = job.replace(window="calendar(month, tz=Asia/Tokyo)")
    with pytest.raises((InputError, JobError), match="time_zone"):
        job.run(table)
    (end,) = job.replace(time_zone="UTC").run(table).windows["window_end"].to_pylist()
    assert end == datetime(2024, 2, 29, 15, tzinfo=UTC)


def test_a_time_whose_calendar_window_does_not_fit_is_invalid():
    table = pa.table({"ts": pa.array([0, 2**63 - 2, -(2**63) + 2], pa.timestamp("ns", "UTC"))})
    job = Job(time="ts", window="calendar(year)")
    with pytest.raises(InputError):
        job.run(table)
    assert job.replace(on_invalid="reject").run(table).rejected["_row"].to_pylist() == [1, 2]
