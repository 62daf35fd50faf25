import copy
import inspect
import json
import os
import pickle
import subprocess
import sys
from collections import deque
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import JobError, StateError
from engine._spec.option_values import Changes
from engine._spec.options import OPTION_NAMES, Options, describe
from engine.aggregates import Aggregate, Count, Sum
from engine.watermarks import Bounded, Never, Strategy
from engine.windows import Tumbling
from tests.custom import CommonestRemainder, Spread, Trailing

BASE = {"time": "ts", "window": "tumbling(1m)"}
EVERYTHING = {
    "time": "meta.ts",
    "window": "sliding(1h, 5m)",
    "key": ["user", "page"],
    "aggregates": {"n": "count()", "total": 'sum("unit price")'},
    "watermark": "bounded(5s)",
    "allowed_lateness": "30s",
    "emit": "changelog",
    "early": "10s",
    "arrival": "seen",
    "partition": "shard",
    "known_partitions": [0, 1],
    "idle_after": "1m",
    "max_hold": "1h",
    "watermark_interval": "200ms",
    "order": "arrival",
    "columns": {"failed": "status >= 500"},
    "where": "status != 404",
    "having": "n > 1",
    "confirm_rows": 2,
    "max_future": "1d",
    "valid_range": ["2020-01-01T00:00:00Z", None],
    "on_invalid": "reject",
    "time_unit": "ms",
    "time_format": "%d/%m/%Y",
    "time_zone": "Europe/Paris",
    "ambiguous": "latest",
    "keep": ["id"],
    "dedupe": "id",
    "dedupe_for": "2h",
    "fill": "1d",
}
FINAL_ONLY = {"key": "user", "rank": "top(3, by=count, per=user)", "then": [{"window": "session(1h)", "key": "user"}]}


def test_defaults():
    job = Options(**BASE)
    assert (job.key, job.aggregates, job.watermark, job.keep) == ((), {"count": Count()}, Never(), ())
    assert (job.allowed_lateness, job.emit, job.confirm_rows) == (timedelta(0), "final", 1)
    assert repr(job) == "Options(time='ts', window='tumbling(1m)')"


def test_every_argument_is_an_attribute():
    assert sorted(OPTION_NAMES) == sorted(inspect.signature(Options).parameters) == sorted(Changes.__annotations__)
    assert set(OPTION_NAMES) == {*EVERYTHING, *FINAL_ONLY, "align", "lookup", "watermark_per"}


def test_objects_and_text_make_the_same_job():
    text = Options(**BASE, key="a", aggregates={"s": "sum(v)"}, watermark="bounded(5s)", idle_after="60s")
    objects = Options(
        time="ts",
        window=Tumbling("60s"),
        key=("a",),
        aggregates={"s": Sum("v")},
        watermark=Bounded(timedelta(seconds=5)),
        idle_after=timedelta(minutes=1),
    )
    assert text == objects
    assert hash(text) == hash(objects)


@pytest.mark.parametrize("options", [EVERYTHING, BASE | FINAL_ONLY])
def test_copies_are_equal(options):
    job = Options(**options)
    for other in (job.replace(), pickle.loads(pickle.dumps(job)), copy.deepcopy(job), eval(repr(job))):
        assert other == job


def test_a_pyarrow_expression_survives_pickling():
    job = Options(**BASE, where=pc.field("status") >= 500)
    assert pickle.loads(pickle.dumps(job)).replace() == job != job.replace(where=pc.field("status") >= 400)


def test_a_job_cannot_be_changed():
    key, aggregates = ["a"], {"n": "count()"}
    job = Options(**BASE, key=key, aggregates=aggregates)
    key.append("b")
    aggregates.clear()
    with pytest.raises(AttributeError):
        job.time = "other"
    with pytest.raises(TypeError):
        job.aggregates["m"] = Count()
    assert job.replace(key="c").key == ("c",)
    assert (job.key, list(job.aggregates)) == (("a",), ["n"])


def test_the_description_tells_each_option_apart():
    rest = BASE | FINAL_ONLY | {"align": "1s", "lookup": {"user": "users.csv"}}
    by_key = BASE | {"key": "user", "watermark_per": "key"}
    texts = [describe(Options(**options)) for options in (EVERYTHING, rest, by_key, BASE)]
    assert [name for name in OPTION_NAMES if len({each[name] for each in texts}) == 1] == []


def test_the_description_keeps_its_form():
    """Snapshots store it."""
    texts = describe(Options(**EVERYTHING))
    assert texts["aggregates"] == """{'n': 'count()', 'total': 'sum("unit price")'}"""
    assert [texts[name] for name in ("key", "early", "valid_range", "known_partitions", "align", "confirm_rows")] == [
        "['user', 'page']",
        "'10s'",
        "['2020-01-01T00:00:00Z', None]",
        "[0, 1]",
        "None",
        "2",
    ]


@pytest.mark.parametrize("values", [[1, 2, 1], range(1, 3), {2, 1}, np.array([1, 2]), pa.chunked_array([[1], [2]])])
def test_known_partitions_may_be_any_collection(values):
    job = Options(**BASE, partition="p", known_partitions=values)
    assert [(type(value), value) for value in job.known_partitions] == [(int, 1), (int, 2)]


class Unfinished(Aggregate):
    def lift(self, values, times):
        return (values,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": None}, "needs the option time"),
        ({"window": None}, "needs the option window"),
        ({"alowed_lateness": "1s"}, "Did you mean 'allowed_lateness'"),
        ({"time": 0}, "name of a column"),
        ({"window": Tumbling}, "window cannot be"),
        ({"watermark": timedelta(seconds=5)}, r"bounded\(5s\)"),
        ({"watermark": Strategy()}, "override watermarks"),
        ({"aggregates": ["count()"]}, "Give each a name"),
        ({"aggregates": {"a": "summ(x)"}}, "In aggregates, 'a'.*Did you mean 'sum'"),
        ({"aggregates": {"a": Unfinished("x")}}, "override lift, combine and lower"),
        ({"aggregates": {"a": Spread(None)}}, "Spread.column"),
        ({"aggregates": {"window_end": "count()"}}, "two columns called 'window_end'"),
        ({"aggregates": {"_diff": "count()"}, "emit": "changelog"}, "two columns called '_diff'"),
        ({"key": "count"}, "two columns called 'count'"),
        ({"key": ["a", "a"]}, "two columns called 'a'"),
        ({"key": {"a", "b"}}, "unless it is a list"),
        ({"allowed_lateness": 30}, "allowed_lateness cannot be .*needs a unit"),
        ({"allowed_lateness": "-1s"}, "zero or more"),
        ({"emit": "update"}, "'updates'"),
        ({"early": "1s"}, "emit='updates'"),
        ({"early": 0, "emit": "updates"}, "more than zero"),
        ({"watermark_interval": 0}, "more than zero"),
        ({"max_future": "1s"}, "max_future needs arrival"),
        ({"watermark": "behind_clock(1s)"}, "needs arrival"),
        ({"order": "arrival"}, "needs arrival"),
        ({"on_invalid": "arrival"}, "needs arrival"),
        ({"known_partitions": [0]}, "Set partition"),
        ({"known_partitions": "all", "partition": "p"}, "or 'scan'"),
        ({"known_partitions": [[0]], "partition": "p"}, "list of the partition column's values"),
        ({"align": "1s", "partition": "p"}, "align cannot be used with partition"),
        ({"align": "1s", "known_partitions": "scan"}, "align cannot be used with known_partitions"),
        ({"align": "1s", "order": "arrival", "arrival": "a"}, "align cannot be used with order"),
        ({"confirm_rows": 0}, "from 1 to 100,000"),
        ({"confirm_rows": True}, "whole number"),
        ({"valid_range": "2020-01-01"}, "a start and an end"),
        ({"valid_range": (datetime(2021, 1, 1), "2020-01-01")}, "reject every row"),
        ({"time_unit": "seconds"}, "'s', 'ms', 'us', 'ns'"),
        ({"time_format": "yyyy-MM-dd"}, "strptime"),
        ({"time_zone": "Mars/Olympus"}, "Mars/Olympus"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(JobError, match=message):
        Options(**BASE | options)


def test_toml(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        'time = "ts"\nwindow = "tumbling(1m)"\nvalid_range = [2020-01-01T00:00:00Z, ""]\nkeep = true\n'
        "[aggregates]\ntotal = 'sum(\"unit price\")'\n",
        encoding="utf-8-sig",
    )
    assert Options.from_toml(path) == Options(
        **BASE, valid_range=("2020-01-01T00:00Z", None), keep=True, aggregates={"total": Sum("unit price")}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read the job file"),
        ("window = tumbling(1m)", "text in quotes"),
        ('allowed-lateness = "1s"', "job.toml.*Did you mean 'allowed_lateness'"),
        ('self = "1s"', "no option called 'self'"),
        ('time = "ts"', "job.toml.*needs the option window"),
        ('time = "ts"\nwindow = "tumbling(1m)"\n[aggregates]\nwatermark = "never()"', r"above \[aggregates\]"),
    ],
)
def test_mistakes_in_toml_are_explained(tmp_path, text, message):
    if text is not None:
        (tmp_path / "job.toml").write_text(text)
    with pytest.raises(JobError, match=message):
        Options.from_toml(tmp_path / "job.toml")


def odd_strategy():
    strategy = Trailing(5)
    strategy.parts = {"names": {"a", "b", "c", "d"}, "rule": lambda: 0, "thing": object(), "inner": Spread("x")}
    return strategy


def test_the_text_of_a_users_object_is_the_same_in_another_process():
    code = "from tests.spec.test_options import odd_strategy; print(odd_strategy())"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment)
    assert printed.decode().strip() == str(odd_strategy())


def test_the_text_of_a_users_object_shows_its_settings():
    assert str(CommonestRemainder("v", 5)) == "CommonestRemainder(column='v', modulus=5)"
    assert Options(**BASE, watermark=Trailing(5)) == Options(**BASE, watermark=Trailing(5))
    assert Options(**BASE, watermark=Trailing(5)) != Options(**BASE, watermark=Trailing(6))


def test_a_users_strategy_saves_its_attributes_as_json():
    strategy, fresh = Trailing(5), Trailing(0)
    strategy.highest, strategy.lags = np.datetime64(7, "ms"), np.arange(6.0).reshape(2, 3)
    strategy.other = {1: (None, [True, "x"]), "tuple": timedelta(seconds=3)}
    fresh.load(json.loads(json.dumps(strategy.save())))
    assert repr(vars(fresh)) == repr(vars(strategy))
    fresh.lags[0, 0] = 1


def test_a_users_strategy_that_json_cannot_hold_is_told_to_override():
    strategy = Trailing(5)
    strategy.recent = deque()
    with pytest.raises(StateError, match=r"Trailing\.recent.*Override save\(\) and load\(\)"):
        strategy.save()
