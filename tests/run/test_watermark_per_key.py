"""`watermark_per="key"`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job, JobError, StateError, watermarks
from engine._spec.windows import Calendar, Session
from tests.api.test_against_model import fewer, paths_of_large_logs, tell, threads  # noqa: F401
from tests.compare import NANOS, assert_same_output, assert_same_windows, counts_of, nanos_of, output_of, rows_of
from tests.effort import examples
from tests.generators import WINDOW_KINDS, cases, splits, steps
from tests.model import ModelByKey
from tests.model_values import label
from tests.pools import InProcess
from tests.ray.test_ray_path import assert_as_local, draw_log
from tests.spilling import rooms, spilling

JOB = Job(time="ts", key="k", window="tumbling(10s)", watermark="monotonic()", watermark_per="key")
OF_ROWS_ALONE = (watermarks.Bounded, watermarks.Monotonic, watermarks.Never, watermarks.Punctuated)


@st.composite
def by_key(draw, max_hold=True, **settings):
    case = draw(cases(**settings))
    job, options = case.job, dict.fromkeys(("partition", "known_partitions", "idle_after"))
    if not settings.get("estimating") and type(job.watermark) not in OF_ROWS_ALONE:
        options["watermark"] = f"bounded({2 * case.tick}ns)"
    options["max_hold"] = draw(st.sampled_from([None, *[f"{ticks * case.tick}ns" for ticks in (0, 6, 20)] * max_hold]))
    if draw(st.integers(0, 3)) == 3:
        needs_span = isinstance(job.window, Session | Calendar)
        options |= {"dedupe": "text", "dedupe_for": f"{9 * case.tick}ns" if needs_span else None}
    return replace(case, job=job.replace(key=job.key or "part", watermark_per="key", **options))


def own_counts(counts):
    """Disorder is counted over all keys."""
    return {name: count for name, count in counts.items() if name not in ("out_of_order", "arrival_backwards")}


@pytest.mark.parametrize("kind", WINDOW_KINDS)
@examples(15)
@given(data=st.data())
def test_each_call_gives_what_the_model_gives(kind, data):
    case = data.draw(by_key(windows=[kind]))
    model = ModelByKey(case.job, case.time_type.tz or "UTC", NANOS[case.time_type.unit])
    with spilling(data.draw(rooms)) as spill:
        spill = spill if data.draw(st.integers(0, 5)) == 5 else {}
        stream = case.job.start(threads=data.draw(threads), **spill)
        for step in data.draw(steps(case)):
            assert_same_output(case.job, output_of(case.apply(stream, step)), tell(model, step))
            if data.draw(st.integers(0, 2)) == 2:
                saved = stream.snapshot()
                stream.finish()
                stream = case.job.restore(saved, threads=data.draw(threads), **spill)
        model.finish()
        assert_same_output(case.job, output_of(stream.finish()), model.take())
    assert own_counts(counts_of(stream.stats)) == own_counts(model.counts)
    assert stream.stats.open_windows == 0


@fewer
@given(by_key(max_hold=False, estimating=True))
def test_strategies_that_estimate_see_each_key_alone(case):
    job = case.job.replace(emit="final", early=None, watermark_interval=None)
    job = (
        job
        if isinstance(job.watermark, watermarks.Percentile | watermarks.Adaptive)
        else job.replace(watermark="adaptive(5%)")
    )
    names = [tuple(map(label, row.values())) for row in rows_of(case.table, list(job.key))]
    plain, alone = job.replace(watermark_per=None), []
    for name in dict.fromkeys(names):
        own = [case.table[at : at + 1] for at, each in enumerate(names) if each == name]
        alone += rows_of(plain.run(pa.concat_tables(own)).windows)
    assert_same_windows(job, rows_of(job.run(case.table).windows), alone)


@fewer
@given(by_key(estimating=True) | by_key(), st.data())
def test_forgetting_depends_on_no_batching_restore_or_pool(case, data):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr("engine._run.time_by_key._ROWS_BETWEEN_SWEEPS", 4)
        stream, results = case.job.start(case.table.schema), []
        for part in data.draw(splits(case.table)):
            results.append(stream.push(part))
            stream = case.job.restore(stream.snapshot())
        whole = case.job.run(case.table)
        assert_same_output(case.job, output_of(*results, stream.finish()), output_of(whole))
        assert counts_of(stream.stats) == counts_of(whole.stats)
        assert_as_local(case.job, draw_log(data, case, Path(folder)), Path(folder), InProcess(3), 20)


@pytest.mark.parametrize(
    "options", [{"watermark_interval": "3s"}, {"confirm_rows": 3}, {"watermark": "lag_stddev(1)", "emit": "updates"}]
)
def test_forgetting_keys_that_are_gone_leaves_the_others_as_they_were(options, monkeypatch):
    rng, rows = np.random.default_rng(0), np.arange(200_000)
    keys = rows // 8 + rng.integers(0, 6000, len(rows))
    keys[150_000:] = 10**6 + keys[150_000:] % 50
    names = [f"a name too long for a cell {key}" if key % 2 else str(key) for key in keys]
    table = pa.table({"k": names, "ts": pa.array(rows - rng.integers(0, 15_000, len(rows)), pa.timestamp("ms"))})
    job = JOB.replace(max_hold="60s", **options)

    def run():
        stream = job.start(threads=1)
        results = list(map(stream.push, table.to_batches(30_000)))
        keys_held = len(stream.partitions)
        results.append(stream.finish())
        windows, late = (pa.concat_tables(getattr(each, name) for each in results) for name in ("windows", "late"))
        # The sort is stable, so each key's windows stay in firing order.
        return keys_held, (windows.sort_by("k"), late, counts_of(stream.stats))

    fewer_keys, output = run()
    monkeypatch.setattr("engine._run.time_by_key._ROWS_BETWEEN_SWEEPS", 1 << 40)
    all_keys, expected = run()
    assert fewer_keys < 0.75 * all_keys
    assert output == expected


@pytest.mark.parametrize("max_hold", [None, "15s"])
def test_many_keys_in_order_have_the_windows_of_the_plain_job(max_hold):
    keys = np.random.default_rng(0).integers(0, 20_000, 60_000)
    table = pa.table({"k": keys, "ts": pa.array(np.arange(len(keys)), pa.timestamp("ms"))})
    expected = JOB.replace(watermark_per=None).run(table).windows
    assert_same_windows(JOB, rows_of(JOB.replace(max_hold=max_hold).run(table, threads=1).windows), rows_of(expected))


def log(**times):
    rows = [(key, time) for key, own in times.items() for time in own]
    return pa.table({"k": [key for key, _ in rows], "ts": pa.array([time for _, time in rows], pa.timestamp("s"))})


@pytest.mark.parametrize("window", ["tumbling(7s)", "sliding(20s, 3s)", "sliding(2s, 5s)", "cumulative(24s, 4s)"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_hold": "9s", "allowed_lateness": "4s"},
        {"max_hold": "2s", "emit": "changelog", "allowed_lateness": "6s"},
        {"emit": "updates", "watermark_interval": "2s", "dedupe": "v"},
    ],
)
@pytest.mark.parametrize("repeats_a_key", [False, True])
def test_the_cache_of_key_codes_changes_no_result(window, options, repeats_a_key, monkeypatch):
    """The keys have clocks of their own and go quiet in turn, and some rows are far behind."""
    rng, rows = np.random.default_rng(0), 3000
    codes = (rng.integers(0, 5, rows) + np.arange(rows) // 400) % 8
    times = np.arange(rows) // 20 - 2 * codes - rng.geometric(0.3, rows) ** 2 // 4
    times[2000:] += 100
    keys = pa.DictionaryArray.from_arrays(codes, list("abcdefga" if repeats_a_key else "abcdefgh"))
    log = pa.table({"ts": pa.array(times, pa.timestamp("s")), "k": keys, "v": rng.integers(0, 500, rows)})
    aggregates = {"n": "count()", "first": "first(v)", "last": "last(v)", "top": "top_k(v, 2, by=v % 3)"}
    job = JOB.replace(window=window, watermark="bounded(3s)", aggregates=aggregates, **options)
    monkeypatch.setattr("engine._graph.contract.OUTPUT_BYTES", 20_000)

    def outputs(least_rows):
        monkeypatch.setattr("engine._run.codebooks.LEAST_ROWS", least_rows)
        stream = job.start()
        results = [stream.push(log[start : start + 1300]) for start in range(0, rows, 1300)]
        return [*map(output_of, results), output_of(stream.finish())], counts_of(stream.stats)

    (cached, cached_counts), (plain, plain_counts) = outputs(1), outputs(rows)
    for actual, expected in zip(cached, plain, strict=True):
        assert_same_output(job, actual, expected)
    assert cached_counts == plain_counts


def test_a_slow_key_neither_loses_rows_nor_delays_the_others():
    stream = JOB.start()
    result = stream.push(log(fast=[1, 1000], slow=[2, 3]))
    assert (result.windows["k"].to_pylist(), len(result.late)) == (["fast"], 0)
    assert [(row["partition"], row["watermark"] // 10**9) for row in rows_of(stream.partitions)] == [
        ("fast", 1000),
        ("slow", 3),
    ]
    assert "max_hold closes them" in str(stream.explain())


def test_max_hold_closes_the_windows_of_a_quiet_key():
    stream = JOB.replace(max_hold="1m").start()
    assert stream.push(log(quiet=[1], busy=[69])).windows.num_rows == 0
    assert stream.push(log(busy=[70])).windows["k"].to_pylist() == ["busy", "quiet"]
    assert nanos_of(stream.stats.watermark) == 10 * 10**9


@pytest.mark.parametrize(
    "options", [{}, {"watermark": "percentile(99%)"}, {"window": "session(5s)", "dedupe": "k", "dedupe_for": "9s"}]
)
def test_state_is_flat_under_max_hold(options):
    def most_bytes(rows):
        table = pa.table({"ts": pa.array(np.arange(rows) * 10, pa.timestamp("ms")), "k": np.arange(rows) // 2})
        return max(
            each.stats.state_bytes
            for each in JOB.replace(max_hold="1m", **options).replay(iter(table.to_batches(9000)))
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine._graph.contract.OUTPUT_BYTES", 1 << 22)
        assert most_bytes(1_000_000) < 1.3 * most_bytes(100_000)


@pytest.mark.parametrize("strategy", ["hindsight()", "behind_clock(5s)"])
@pytest.mark.parametrize("interval", [None, "20s"])
def test_a_strategy_that_knows_the_whole_log_or_the_clock_gives_all_keys_one_watermark(strategy, interval):
    job, table = JOB.replace(watermark=strategy, arrival="ts", emit="updates"), log(a=[1, 30], b=[2, 28, 50], c=[70])
    job = job.replace(watermark_interval=interval)
    assert_same_output(job, output_of(job.run(table)), output_of(job.replace(watermark_per=None).run(table)))


def test_an_upgrade_lowers_no_key_s_watermark():
    stream = JOB.start()
    stream.push(log(a=[1, 30]))
    upgraded = JOB.replace(watermark="bounded(1h)").restore(stream.snapshot(), upgrade=True)
    assert upgraded.push(log(a=[2], b=[2])).late["k"].to_pylist() == ["a"]
    for change in ({"allowed_lateness": "1m"}, {"watermark_per": None}):
        with pytest.raises(StateError, match="No upgrade can change"):
            JOB.replace(**change).restore(stream.snapshot(), upgrade=True)


def test_under_an_interval_a_key_publishes_at_its_next_row():
    job = JOB.replace(watermark_interval="1m")
    stream = job.start()
    assert stream.push(log(a=[1, 30, 2], b=[61])).windows.num_rows == stream.stats.late == 0
    result = job.restore(stream.snapshot()).push(log(a=[3]))
    assert (result.windows["count"].to_pylist(), len(result.late)) == ([2], 1)


@pytest.mark.parametrize(("before", "after"), [(None, "1h"), ("1h", None)])
def test_an_upgrade_of_the_interval_lowers_no_key_s_watermark(before, after):
    stream = JOB.replace(watermark_interval=before).start()
    stream.push(log(a=[1, 30]))
    upgraded = JOB.replace(watermark_interval=after).restore(stream.snapshot(), upgrade=True)
    assert upgraded.push(log(a=[2], b=[2])).late["k"].to_pylist() == ["a"]
    assert sorted(upgraded.finish().windows["k"].to_pylist()) == ["a", "b"]


@pytest.mark.parametrize(
    "option",
    [
        {"partition": "p"},
        {"align": "1s"},
        {"idle_after": "1s"},
        {"fill": "1m"},
        {"rank": "top(1, by=count)"},
        {"then": {"window": "tumbling(1h)"}},
        {"key": None},
    ],
)
def test_what_it_excludes(option):
    with pytest.raises(JobError, match=f"watermark_per.*{next(iter(option))}"):
        JOB.replace(**option)
