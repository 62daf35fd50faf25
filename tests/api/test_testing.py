"""`engine.testing`, and the contract of users' own strategies, which it is a handy way to test."""

from datetime import datetime

import numpy as np
import pytest

from engine import Job, JobError, StateError
from engine.testing import clock, event, finish, play, restart, watermark
from engine.watermarks import Strategy

JOB = Job(time="ts", key="user", window="tumbling(10s)", aggregates={"total": "sum(amount)"})


def test_each_step_has_its_outcome():
    *quiet, fired, late, _, rest = play(
        JOB,
        event("1s", user="b", amount=1),
        event("2s", user="a", amount=0.5),
        event("3s", user="a"),
        watermark("10s"),
        event("4s", user="a", amount=7),
        event("1m", user=None, amount=2),
        finish(),
    )
    assert [each.windows for each in quiet] == [[], [], []]
    assert fired.windows == [
        {"user": "a", "window_start": "0s", "window_end": "10s", "total": 0.5},
        {"user": "b", "window_start": "0s", "window_end": "10s", "total": 1},
    ]
    assert late.late == [{"ts": "4s", "user": "a", "amount": 7, "_row": 3, "_watermark": "10s"}]
    assert (rest.windows[0]["window_end"], rest.stats.accepted) == ("70s", 4)


def test_the_clock_arrivals_marks_and_restarts():
    job = Job(time="ts", arrival="seen", window="tumbling(10s)", watermark="behind_clock(5s)", emit="updates")
    *_, early, due = play(job, event("1s"), event("2s", seen="4s"), restart(), clock("14s"), clock("15s"))
    assert (early.windows, due.windows[0]["count"], due.windows[0]["_fired_at"]) == ([], 2, "15s")
    job = Job(time="ts", window="session(column=gap)", watermark="punctuated(mark)", on_invalid="reject")
    _, bad, marked = play(job, event("1s", gap="2s"), event(None, gap="1s"), event("9s", gap="1ns", mark="3s"))
    assert (bad.rejected[0]["_reason"], marked.windows[0]["window_end"]) == ("null event time", "3s")


def test_instants_come_back_as_datetimes():
    job = Job(time="ts", window="calendar(day)", time_unit="ms")
    _, fired = play(job, event("2024-03-01T12:00"), watermark(datetime(2024, 3, 2)))
    assert fired.windows == [{"window_start": datetime(2024, 3, 1), "window_end": datetime(2024, 3, 2), "count": 1}]


def test_a_script_needs_no_events():
    assert [each.windows for each in play(JOB, watermark("1s"), restart(), finish())] == [[], [], []]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([event(5)], "such as '10s'"),
        (["1s"], "cannot hold"),
        ([event("1s"), event("2024-01-01")], "zone"),
        ([event("1s", user=1), event("1s", user="a")], "no one type"),
    ],
)
def test_mistakes_in_a_script_are_named(script, message):
    with pytest.raises(JobError, match=message):
        play(JOB, *script)


class SecondRow(Strategy):
    """Speaks from a partition's second row on, and follows the clock in silence."""

    rows = 0

    def watermarks(self, times, clocks):
        numbers = self.rows + np.arange(len(times))
        self.rows += len(times)
        return np.where(numbers > 0, times, np.datetime64("NaT", "s"))

    def on_clock(self, clock):
        return clock - np.timedelta64(1, "m")


def test_each_partition_has_its_own_copy_which_survives_a_restart():
    strategy = SecondRow()
    job = Job(time="ts", window="tumbling(10s)", partition="shard", watermark=strategy)
    script = event("1s", shard=0), event("11s", shard=1), event("12s", shard=0), restart(), event("13s", shard=1)
    outcomes = play(job, *script, clock("79s"), clock("80s"))
    assert [len(each.windows) for each in outcomes] == [0, 0, 0, 0, 1, 0, 1]
    assert vars(strategy) == {}


def test_a_strategy_is_heard_when_the_clock_is_first_set():
    job = Job(time="ts", window="tumbling(10s)", watermark=SecondRow(), confirm_rows=2)
    outcomes = play(job, event("1s"), clock("70s"), event("2s"))
    assert [(len(each.windows), len(each.late)) for each in outcomes] == [(0, 0), (1, 0), (0, 1)]


def strategy_with(**methods):
    return Job(time="ts", window="tumbling(10s)", watermark=type("Own", (SecondRow,), methods)())


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"watermarks": lambda self, times, clocks: None}, "Own.watermarks must return datetime64"),
        ({"watermarks": lambda self, times, clocks: np.tile(times, 2)}, r"shape \(1,\)"),
        ({"watermarks": lambda self, times, clocks: 1 / 0}, "ZeroDivisionError"),
        ({"on_clock": lambda self, clock: 5}, "Own.on_clock must return datetime64"),
        ({"save": lambda self: {1, 2}}, "Own.save must return what JSON can hold"),
    ],
)
def test_a_broken_strategy_is_named(methods, message):
    with pytest.raises(StateError, match=message):
        play(strategy_with(**methods), event("1s"), clock("5s"), restart())


def test_a_strategy_may_scribble_on_its_input_and_answer_in_any_unit():
    def in_years(self, times, clocks):
        times[:] = clocks[:] = np.datetime64(0, "s")
        return np.full(len(times), np.datetime64("999999", "Y"))

    (fired,) = play(strategy_with(watermarks=in_years), event("15s"))
    assert fired.windows == [{"window_start": "10s", "window_end": "20s", "count": 1}]
