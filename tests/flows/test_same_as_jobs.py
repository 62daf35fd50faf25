"""A job or a join, and the flow that says the same, give the same rows by whichever way the flow's logs enter."""

import random

import pytest

from engine import Flow, Job, Join, Side
from engine._lowering.flow.query import FlowQuery
from engine._lowering.flow.reading import Way
from engine._spec.flows import graph_of
from tests.compare import assert_same_windows, rows_of
from tests.effort import seeds
from tests.flows.logs import counted
from tests.flows.random_flows import make_log
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
READING = {"time": "ts", "watermark": "bounded(2s)"}
AGGREGATES = {"n": "count()", "first": "first(v)", "mean": "mean(v)"}
WINDOWS = [
    {"window": "tumbling(4s)", "fill": "8s"},
    {"window": "sliding(6s, 2s)", "allowed_lateness": "3s", "emit": "updates"},
    {"window": "sliding(1s, 3s)"},
    {"window": "cumulative(8s, 2s)", "emit": "changelog", "early": "1s", "fill": "4s"},
    {"window": "session(2s)", "allowed_lateness": "2s", "emit": "changelog"},
    {"window": "tumbling(500ms)", "rank": "top(1, by=n)"},
]
WAYS = {
    Way.AS_A_JOB: lambda flow: flow,
    Way.DIRECTLY: lambda flow: flow.columns({"v": "v"}),
    Way.BY_THE_FRONT: lambda flow: flow.columns({"one": "'[1]'"}).explode("one"),
}


def long_log(seed):
    rng = random.Random(seed)
    while len(log := make_log(rng)) < 40:
        pass
    return log


def assert_same_account(stats, expected):
    names = ("rows", "accepted", "late", "filtered", "duplicates", "unassigned", "partly_late")
    assert [getattr(stats, name) for name in names] == [getattr(expected, name) for name in names]


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("options", WINDOWS, ids=lambda options: options["window"])
@pytest.mark.parametrize("way", WAYS)
def test_windows(way, options, seed):
    log, job = long_log(seed), Job(**READING, key="k", aggregates=AGGREGATES, **options)
    flow = WAYS[way](Flow(**READING)).window(key="k", aggregates=AGGREGATES, **options)
    assert FlowQuery(graph_of(flow)).start.way is way
    expected = job.run(log)
    with spilling(1 << 20) as limits:
        for result in (flow.run(log), flow.run(log.to_batches(7), **limits)):
            assert_same_windows(job, rows_of(result.rows), rows_of(expected.windows))
            assert counted(result.late.select(["_row", "_watermark"])) == counted(
                expected.late.select(["_row", "_watermark"])
            )
            assert_same_account(result.stats, expected.stats)
    if way is Way.AS_A_JOB:
        assert flow.run(log).stats == expected.stats


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("options", WINDOWS[1:5], ids=lambda options: options["window"])
@pytest.mark.parametrize("way", [Way.AS_A_JOB, Way.BY_THE_FRONT])
def test_dedupe_before_windows(way, options, seed):
    log = long_log(seed).drop_null()
    job = Job(**READING, key="k", dedupe="id", dedupe_for="9s", aggregates=AGGREGATES, **options)
    flow = WAYS[way](Flow(**READING)).dedupe(["k", "id"], within="9s").window(key="k", aggregates=AGGREGATES, **options)
    result, expected = flow.run(log), job.run(log)
    assert_same_windows(job, rows_of(result.rows), rows_of(expected.windows))
    assert_same_account(result.stats, expected.stats)


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize(
    "later",
    [
        {"window": "tumbling(12s)", "aggregates": {"mean": "merge(mean)"}},
        {"window": "session(4s)", "aggregates": {"last": "last(first)"}},
        {"window": "tumbling(6s)", "key": "k", "fill": "12s"},
        {"window": "tumbling(12s)", "emit": "updates"},
    ],
    ids=lambda options: options["window"],
)
@pytest.mark.parametrize("way", WAYS)
def test_then(way, later, seed):
    log, first = long_log(seed), {"window": "tumbling(4s)", "key": "k", "aggregates": AGGREGATES}
    job = Job(**READING, **first).then(**later)
    flow = WAYS[way](Flow(**READING)).window(**first).window(**later)
    assert_same_windows(job, rows_of(flow.run(log).rows), rows_of(job.run(log).windows))


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize("match", ["interval(-2s, 3s)", "asof(within=4s, direction=forward)", "sliding(4s, 2s)"])
@pytest.mark.parametrize("dedupes", [False, True])
def test_joins(dedupes, match, seed):
    logs = {"a": long_log(seed), "b": long_log(seed + 100)}
    side = Side(**READING, key="k", **({"dedupe": "id", "dedupe_for": "9s"} if dedupes else {}))
    left, right = (Flow(name=name, **READING) for name in logs)
    if dedupes:
        logs = {name: log.drop_null() for name, log in logs.items()}
        left, right = (each.dedupe(["k", "id"], within="9s") for each in (left, right))
    join, flow = Join(side, side, match, "left"), left.join(right, key="k", match=match, how="left")
    result, expected = flow.run(logs), join.run(*logs.values())
    assert result.rows.schema == expected.joined.schema
    assert counted(result.rows) == counted(expected.joined)
    assert_same_account(result.logs["a"].stats, expected.left.stats)
    later = {"window": "tumbling(6s)", "key": "k", "aggregates": {"last": "last(v_right)"}, "fill": "12s"}
    assert counted(flow.window(**later).run(logs).rows) == counted(join.then(**later).run(*logs.values()).windows)
