"""Saved state goes on under a job that means the same or, with `upgrade`, one that has changed."""

from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job, Join, Lookup, Side, StateError
from tests.api.test_against_model import fewer, model_of, paths_of_large_logs, tell  # noqa: F401
from tests.compare import assert_same_output, fold, nanos_of, output_of, rows_of
from tests.custom import Spread
from tests.effort import examples
from tests.generators import BUILT_IN_AGGREGATES, cases, steps
from tests.pipelines import CALLS, FORMULAS, pipelines

JOB = Job(time="ts", key="k", window="tumbling(10s)", aggregates={"total": "sum(v)"}, watermark="monotonic()")


def log(*seconds, **columns):
    given = {"k": ["a"] * len(seconds), "v": [1] * len(seconds)} | columns
    return pa.table({"ts": pa.array(seconds, pa.timestamp("s")), **given})


def saved_by(job, *logs):
    stream = job.start()
    for each in logs:
        stream.push(each)
    return stream.snapshot()


def by_start(*results):
    rows = (row for result in results for row in rows_of(result.windows))
    return {row["window_start"] // 10**9: list(row.values())[3:] for row in rows}


def test_spacing_and_order_are_no_change():
    before = JOB.replace(
        columns={"x": "v*2", "y": "v+1"},
        where="(v>0)",
        having="a>0",
        aggregates={"a": "sum(x*y, where=k=='a')", "b": "max_by(v+0,v*v)", "c": "sum(v*3)/count()", "d": "min(x)"},
    ).then(window="tumbling(1m)", aggregates={"s": "sum(a+b)", "m": "merge(d)"})
    after = JOB.replace(
        columns={"y": "v + 1", "x": "v * 2"},
        where="v > 0",
        having="a > 0",
        aggregates={
            "d": "min( x )",
            "c": "sum(v * 3) / count( )",
            "b": "max_by(v + 0, v * v)",
            "a": 'sum(x * y, where=k == "a")',
        },
    ).then(window="tumbling(1m)", aggregates={"m": "merge(d)", "s": "sum(a + b)"})
    stream = after.restore(saved_by(before, log(1, 12, v=[2, 3])))
    stream.push(log(13, v=[4]))
    assert stream.finish().windows.select(["m", "s"]).to_pylist() == [{"m": 4, "s": 12 + 2 + 24 + 40 + 4}]


def test_text_that_was_read_as_durations_still_is():
    saved = saved_by(JOB.replace(aggregates={"most": "max(took, where=v>0)"}), log(1, took=["9s"]))
    stream = JOB.replace(aggregates={"most": "max(took, where=v > 0)"}).restore(saved)
    assert by_start(stream.push(log(2, took=["10s"])), stream.finish()) == {0: [10**10]}


def test_a_column_with_a_sign_in_its_name_is_not_an_expression():
    rows = log(1, w=[5], **{"v-w": [100]})
    saved = saved_by(JOB.replace(aggregates={"total": "sum(v-w)"}), rows)
    changed = JOB.replace(aggregates={"total": "sum(v - w)"})
    with pytest.raises(StateError, match="--upgrade"):
        changed.restore(saved)
    assert by_start(changed.restore(saved, upgrade=True).finish()) == {0: [None]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"window": "tumbling(20s)"}, "No upgrade can change window"),
        ({"key": "v"}, "No upgrade can change key"),
        ({"emit": "updates"}, "No upgrade can change emit"),
        ({"dedupe": "v"}, "No upgrade can change dedupe"),
        ({"time_unit": "ms"}, "meaning of the time"),
        ({"time_zone": "Asia/Tokyo"}, "meaning of the time"),
        ({"columns": {"k": "lower(j)", "j": "k"}}, "meaning of the time, key or partition"),
    ],
)
@pytest.mark.parametrize("upgrade", [False, True])
def test_a_refusal_says_that_no_upgrade_helps(change, words, upgrade):
    with pytest.raises(StateError, match=words) as caught:
        JOB.replace(**change).restore(saved_by(JOB, log(1)), upgrade=upgrade)
    assert "add upgrade" not in str(caught.value)


def test_a_column_behind_the_key_cannot_change():
    job = JOB.replace(key="b", columns={"a": "v % 2", "b": "a + 1"})
    with pytest.raises(StateError, match="meaning"):
        job.replace(columns={"a": "v % 3", "b": "a + 1"}).restore(saved_by(job, log(1)), upgrade=True)


@pytest.mark.parametrize(
    "change",
    [
        {"watermark": "adaptive(1%)"},
        {"watermark": "bounded(1500ms)"},
        {"watermark": "punctuated(mark)"},
        {"allowed_lateness": "250ms"},
        {"idle_after": "1m", "max_hold": "1h", "watermark_interval": "1s", "known_partitions": ["z", "a"]},
        {"confirm_rows": 3, "on_invalid": "reject", "valid_range": ["1970-01-01", None], "ambiguous": "infer"},
        {"columns": {"w": "len(note)"}, "where": "w > 0 and lower(note) != 'x'", "keep": "note"},
        {"having": "total > 0", "rank": "top(1, by=total)"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_upgrade_keeps_the_open_windows(change):
    job = JOB.replace(partition="k", time_zone="UTC")
    saved, changed = saved_by(job, log(1, 12, 13)), job.replace(**change)
    with pytest.raises(StateError, match=r"add upgrade=True \(--upgrade\)"):
        changed.restore(saved)
    stream = changed.restore(changed.restore(saved, upgrade=True).snapshot())
    assert nanos_of(stream.stats.watermark) == 13 * 10**9
    pushed = stream.push(log(2, 14, note=["m", "n"], mark=pa.array([1, 2], pa.timestamp("s"))))
    assert pushed.late["_row"].to_pylist() == [3]
    assert by_start(pushed, changed.restore(stream.snapshot()).finish())[10][0] == 3


def test_what_the_old_strategy_promised_for_a_partition_is_forgotten():
    job = JOB.replace(partition="k")
    saved = saved_by(job, log(5, 100, k=["a", "b"]))
    stream = job.replace(watermark="bounded(200s)").restore(saved, upgrade=True)
    stream.push(log(400))
    assert nanos_of(stream.stats.watermark) == 5 * 10**9


@pytest.mark.parametrize("emit", ["final", "updates"])
@pytest.mark.parametrize("window", ["tumbling(10s)", "session(3s)"])
def test_an_expired_window_stays_so_under_a_longer_lateness(emit, window):
    job = JOB.replace(emit=emit, window=window)
    longer = job.replace(allowed_lateness="1m")
    stream = longer.restore(longer.restore(saved_by(job, log(1, 12)), upgrade=True).snapshot())
    assert stream.push(log(2, 30, 3, 13)).late["_row"].to_pylist() == [2, 4]


def test_a_shorter_lateness_fires_what_it_makes_due():
    job = JOB.replace(allowed_lateness="1m")
    stream = JOB.restore(JOB.restore(saved_by(job, log(1, 12, 25)), upgrade=True).snapshot())
    result = stream.push(log(26, 3))
    assert by_start(result) == {0: [1], 10: [1]}
    assert result.late["_row"].to_pylist() == [4]


@examples(25)
@given(pipelines(), st.data())
def test_no_change_of_lateness_loses_or_repeats_a_result(case, data):
    job, stream, results = case.job, case.job.start(), []
    for step in data.draw(steps(case)):
        results.append(case.apply(stream, step))
        before = stream.stats.watermark
        job = job.replace(allowed_lateness=f"{data.draw(st.integers(0, 30)) * case.tick}ns")
        stream = job.restore(stream.snapshot(), upgrade=True)
        assert stream.stats.watermark == before
    output = output_of(*results, stream.finish())
    late = {row["_row"] for row in output.late}
    assert len(late) == len(output.late) == stream.stats.late
    windows = fold(output.windows) if "_diff" in (output.windows or [{}])[0] else output.windows
    names = [repr([row.get(name) for name in (*job.key, "window_start", "window_end")]) for row in windows]
    assert len(set(names)) == len(names) or "_firing" in windows[0] or "then" in repr(job)


@fewer
@given(cases(), st.sampled_from([*BUILT_IN_AGGREGATES, *CALLS, *FORMULAS]), st.data())
def test_a_new_aggregate_is_right_or_null_and_the_others_are_untouched(case, aggregate, data):
    old = {"n": "count()", "total": "sum(value)", **case.job.aggregates}
    job = case.job.replace(aggregates=old | {"gone": "max(real)"}, having=None)
    changed = job.replace(aggregates=old | {"new": aggregate})
    stream, model, todo = job.start(case.table.schema), model_of(case, changed), data.draw(steps(case))
    for step in todo[: (cut := data.draw(st.integers(0, len(todo))))]:
        case.apply(stream, step), tell(model, step)
    was_empty = not stream.stats.open_windows
    stream = changed.restore(stream.snapshot(), upgrade=True)
    results = []
    for step in todo[cut:]:
        results.append((output_of(case.apply(stream, step)), tell(model, step)))
        stream = changed.restore(stream.snapshot())
    model.finish()
    for got, wanted in [*results, (output_of(stream.finish()), model.take())]:
        is_known = was_empty or all(row["new"] is not None for row in got.windows)
        for row in () if is_known else (*got.windows, *wanted.windows):
            row["new"] = None
        assert_same_output(changed, got, wanted)


def test_which_windows_have_a_new_aggregate():
    job = JOB.replace(window="sliding(20s, 10s)")
    added = {"total": "sum(v)", "mean": "mean(v)", "n": "count()", "zero": "coalesce(sum(w), 0)", "own": Spread("v")}
    stream = job.replace(aggregates=added).restore(saved_by(job, log(12)), upgrade=True)
    results = stream.push(log(13, 25, v=[2, 4], w=[1.5, 2.5])), stream.finish()
    assert by_start(*results) == {0: [3, *[None] * 4], 10: [7, *[None] * 4], 20: [4, 4.0, 1, 2.5, 0]}


def test_a_second_upgrade_leaves_the_first_one_s_aggregates():
    first = JOB.replace(aggregates={"total": "sum(v)", "high": "max(v)"}, watermark="never()")
    stream = first.restore(saved_by(JOB, log(1)), upgrade=True)
    stream.push(log(11, v=[5]))
    second = first.replace(aggregates={"high": "max(v)", "total": "min(v)"})
    stream = second.restore(stream.snapshot(), upgrade=True)
    stream.push(log(12, 21, v=[2, 3]))
    assert by_start(stream.finish()) == {0: [None, None], 10: [5, None], 20: [3, 3]}


def test_an_aggregate_whose_column_changes_its_type_is_new():
    job = JOB.replace(columns={"x": "p"}, aggregates={"total": "sum(x)"})
    prices = {
        "p": pa.array([Decimal("1.5")], pa.decimal128(9, 1)),
        "q": pa.array([Decimal("1.25")], pa.decimal128(9, 2)),
    }
    stream = job.replace(columns={"x": "q"}).restore(saved_by(job, log(1, **prices)), upgrade=True)
    assert by_start(stream.push(log(11, **prices)), stream.finish()) == {0: [None], 10: [Decimal("1.25")]}


def test_the_states_that_then_merges_cannot_change():
    job = JOB.then(window="tumbling(1m)", aggregates={"all": "merge(total)"})
    with pytest.raises(StateError, match="No upgrade can take this change: then merges"):
        job.replace(aggregates={"total": "max(v)"}).restore(saved_by(job, log(1)), upgrade=True)


def test_the_rows_of_a_lookup_may_change():
    job = JOB.replace(lookup={"k": pa.table({"k": ["a"], "rate": [2]})}, aggregates={"total": "sum(k.rate)"})
    stream = job.replace(lookup={"k": Lookup(pa.table({"k": ["a"], "rate": [30]}))}).restore(saved_by(job, log(1)))
    assert by_start(stream.push(log(2)), stream.finish()) == {0: [32]}


def test_an_error_says_that_its_cure_needs_an_upgrade():
    with pytest.raises(InputError, match=r"on_invalid='reject'.*snapshot with that change, add upgrade=True"):
        JOB.start().push(log(None))


def test_a_join_takes_a_new_watermark_and_filter_but_no_other_columns():
    side = Side(time="ts", key="k", watermark="monotonic()", keep="v")
    join = Join(side, side, "interval(0s, 10s)")
    stream = join.start()
    stream.push(left=log(5, v=[7]), right=log(1))
    changed = join.replace(right=side.replace(watermark="bounded(500ms)", where="flag"))
    with pytest.raises(StateError, match=r"right\.watermark was.*--upgrade"):
        changed.restore(stream.snapshot())
    joined = changed.restore(stream.snapshot(), upgrade=True).push(right=log(6, 7, v=[8, 9], flag=[False, True])).joined
    assert [(row["v"], row["v_right"]) for row in joined.to_pylist()] == [(7, 9)]
    with pytest.raises(StateError, match=r"No upgrade can change left\.keep"):
        join.replace(left=side.replace(keep=True)).restore(stream.snapshot(), upgrade=True)
