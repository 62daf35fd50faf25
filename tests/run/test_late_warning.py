"""A whole run warns when over 1 % of its rows were late."""

import warnings

import pytest

from engine import FloodmarkWarning, Job, Join, Side
from tests.widening import save

JOB = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()")
SIDE = Side(time="ts", time_unit="s", watermark="monotonic()")
JOIN = Join(SIDE, SIDE, "asof()")
WAYS = {
    "run": lambda log, out: JOB.run(log),
    "replay": lambda log, out: list(JOB.replay(log)),
    "write": lambda log, out: JOB.write(log, out),
    "join": lambda log, out: JOIN.run({"ts": [1]}, log),
    "written join": lambda log, out: JOIN.write(log, {"ts": [1]}, out),
}


def warnings_of(call):
    with warnings.catch_warnings(record=True, action="always", category=FloodmarkWarning) as caught:
        call()
    return [str(each.message) for each in caught if issubclass(each.category, FloodmarkWarning)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("late", [1, 2])
def test_over_one_row_in_a_hundred_is_worth_a_warning(way, late, tmp_path):
    log = {"ts": [*range(10, 110 - late), *[0] * late]}
    found = warnings_of(lambda: WAYS[way](log, tmp_path))
    assert [each.startswith("2 of 100 ") and "(2.00%) came too late" in each for each in found] == [True] * (late - 1)


def test_a_nightly_call_is_judged_by_its_own_rows(tmp_path):
    found = []
    for night, times in enumerate([range(10, 1010), [0], [2000]]):
        save([{"ts": time} for time in times], tmp_path / "logs" / f"{night}.csv")
        arguments = {"checkpoint": tmp_path / "saved", "finish": False}
        found.append(warnings_of(lambda: JOB.write(tmp_path / "logs", tmp_path / "out", **arguments)))  # noqa: B023
    assert [len(each) for each in found] == [0, 1, 0]


def test_the_warning_names_the_callers_line():
    with pytest.warns(FloodmarkWarning) as caught:
        JOB.run({"ts": [100, 0]})
    assert [each.filename for each in caught] == [__file__]
