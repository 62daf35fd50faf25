"""The four strategies that estimate, against plain NumPy and against their promises."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import disorder
from benchmarks.adaptive import against_fixed_bound
from engine import FloodmarkWarning, Job, Join, Side
from engine._api.stream import executor_of
from engine._lab.samples import SCENARIOS
from tests.samples import sample_table

ESTIMATORS = [
    "percentile(90%, rows=50)",
    "lag_stddev(2, over=400ms)",
    "by_rate(30, busy=1s, quiet=1ms)",
    "adaptive(2%)",
]
JOB = Job(time="ts", arrival="arrival", window="tumbling(1s)")


def log_of(times, arrivals=None, unit="ms"):
    arrivals = np.zeros(len(times), np.int64) if arrivals is None else arrivals
    return pa.table({"ts": pa.array(times, pa.timestamp(unit)), "arrival": pa.array(arrivals, pa.timestamp(unit))})


def marks_after_each(strategy, log):
    stream, marks = JOB.replace(watermark=strategy).start(), []
    for row in range(len(log)):
        stream.push(log.slice(row, 1))
        marks += stream.partitions["watermark"].cast(pa.int64()).to_pylist()
    return np.array(marks)


def disordered(most_delay, rows=150):
    random = np.random.default_rng(most_delay)
    arrivals = np.cumsum(random.integers(0, 4, rows)) * (1 + most_delay // 50) - 90
    times = arrivals - random.integers(0, most_delay, rows)
    highest = np.maximum.accumulate(times)
    return log_of(times, arrivals), highest, highest - times, arrivals


@pytest.mark.parametrize(("percent", "rows"), [(0, 5), (7, 100), (50, 1), (50, 40), (90, 10), (99, 1000), (100, 33)])
@pytest.mark.parametrize("most_delay", [49, 10**9])
def test_percentile_is_the_nearest_rank_rounded_up_by_under_a_64th(percent, rows, most_delay):
    log, highest, lags, _ = disordered(most_delay)
    recent = [np.sort(lags[max(row + 1 - rows, 0) : row + 1]) for row in range(len(lags))]
    exact = np.array([each[max(math.ceil(percent * len(each) / 100), 1) - 1] for each in recent])
    marks = marks_after_each(f"percentile({percent}%, rows={rows})", log)
    assert (marks <= np.maximum.accumulate(highest - exact)).all()
    assert (marks >= np.maximum.accumulate(highest - exact - exact // 64)).all()


@pytest.mark.parametrize(("over", "width"), [(1, 1), (5, 1), (8, 1), (40, 5), (8000, 1000)])
def test_lag_stddev_looks_back_over_whole_slices(over, width):
    log, highest, lags, clocks = disordered(49)
    slices = clocks // width
    spreads = [lags[: row + 1][slices[: row + 1] > slices[row] - over // width].std() for row in range(len(lags))]
    expected = np.maximum.accumulate(highest - 1.7 * np.array(spreads))
    assert marks_after_each(f"lag_stddev(1.7, over={over}ms)", log) == pytest.approx(expected, abs=0.501)


@pytest.mark.parametrize(("rate", "slow", "fast"), [(5, 200, 100), (0.1, 10_000, 4000)])
def test_by_rate_changes_its_delay_with_the_rate(rate, slow, fast):
    times = np.cumsum([slow] * 30 + [fast] * 60 + [slow] * 30)
    delays = times - marks_after_each(f"by_rate({rate}, busy=500ms, quiet=20ms)", log_of(times, times))
    assert (set(delays[:30]), set(delays[50:90]), set(delays[105:])) == ({20}, {500}, {20})


@pytest.mark.parametrize("strategy", ESTIMATORS)
def test_batches_do_not_matter_and_partitions_do_not_mix(strategy):
    log, job = sample_table("heavy-tail", 5000), JOB.replace(watermark=strategy, partition="partition", confirm_rows=2)
    whole, pieces, alone = job.start(), job.start(), job.start()
    late = whole.push(log).late
    assert pa.concat_tables([pieces.push(batch).late for batch in log.to_batches(37)]) == late
    assert pieces.partitions == whole.partitions
    alone.push(log.filter(np.array(log["partition"]) == 5))
    assert alone.partitions["watermark"][0].as_py() in whole.partitions["watermark"].to_pylist()


def generator_after(strategy, log):
    stream = JOB.replace(watermark=strategy, partition="partition").start(log.schema)
    stream.push(log)
    return stream, executor_of(stream).logs[0].time._scanner.generator


@pytest.mark.parametrize("strategy", ESTIMATORS)
@pytest.mark.parametrize("cut", [0, 20, 300, 2000])
def test_a_loaded_estimator_goes_on_as_the_saved_one(strategy, cut):
    log = sample_table("heavy-tail", 3000)
    job = JOB.replace(watermark=strategy, partition="partition")
    stream = job.restore(generator_after(strategy, log[:cut])[0].snapshot())
    stream.push(log[cut:])
    unbroken, _ = generator_after(strategy, log)
    assert stream.partitions == unbroken.partitions
    assert executor_of(stream).logs[0].time.dump() == executor_of(unbroken).logs[0].time.dump()


@pytest.mark.parametrize("strategy", ESTIMATORS)
@given(st.data())
def test_damaged_state_is_refused_or_harmless(strategy, data):
    log = sample_table("jitter", 600)
    words = generator_after(strategy, log)[1].save(8).to_pylist()
    words[0][data.draw(st.integers(0, len(words[0]) - 1))] = data.draw(st.integers(-(2**63), 2**63 - 1))
    stream, generator = generator_after(strategy, log[:0])
    for wrong in (
        None,
        pa.array([1]),
        pa.array([[]], pa.large_list(pa.int64())),
        pa.nulls(1, pa.large_list(pa.int64())),
    ):
        with pytest.raises(ValueError, match=r"missing|partition"):
            generator.load(wrong)
    try:
        generator.load(pa.array(words, pa.large_list(pa.int64())))
    except ValueError:
        return
    assert stream.push(log).stats.rows == 600


@pytest.mark.parametrize("words", [17, 18])
def test_a_shorter_adaptive_record_keeps_its_estimate(words):
    log = sample_table("jitter", 80_000)
    saved = generator_after("adaptive(1%)", log[:40_000])[1].save(8).to_pylist()
    stream, generator = generator_after("adaptive(1%)", log[:0])
    generator.load(pa.array([each[:words] for each in saved], pa.large_list(pa.int64())))
    assert [each[:words] for each in generator.save(8).to_pylist()] == [each[:words] for each in saved]
    stats = stream.push(log[40_000:]).stats
    assert stats.late <= 1.25 * 400
    unbroken, _ = generator_after("adaptive(1%)", log)
    assert stats.watermark_lag == pytest.approx(unbroken.stats.watermark_lag, rel=0.15)


@pytest.mark.parametrize("strategy", ESTIMATORS)
def test_times_at_both_ends_of_the_range(strategy):
    times = np.tile([-(2**63) + 2 * 10**9, 2**63 - 2 * 10**9, 0], 100)
    stream = JOB.replace(watermark=strategy).start()
    stats = stream.push(log_of(times, np.sort(times), "ns")).stats
    assert stats.accepted + stats.late == 300
    assert (stream.partitions["watermark"][0].value or 0) <= times.max()


@pytest.mark.parametrize("strategy", ["percentile(99%, rows=1000000)", *ESTIMATORS[1:]])
def test_a_partition_with_few_rows_is_small(strategy):
    log = log_of(np.arange(300_000)).append_column("device", pa.array(np.arange(300_000) // 3))
    stream = JOB.replace(watermark=strategy, partition="device").start()
    assert stream.push(log).stats.state_bytes < 450 * 100_000


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_adaptive_keeps_its_loss(scenario):
    log = sample_table(scenario, 200_000, seed=7).select(["ts", "arrival", "partition"])
    # A partition that first appears 45 s behind the watermark has to be declared.
    declared = {"partition": "partition", "known_partitions": range(8)} if scenario == "slow-partition" else {}
    log = log.sort_by("arrival")  # The export is stored by partition, and a live job never sees that order.
    for window in ("tumbling(10s)", "sliding(3s, 1s)", "session(100ms)"):
        for loss in (0.001, 0.01):
            stats = JOB.replace(window=window, watermark=f"adaptive({loss})", **declared).run(log).stats
            assert stats.late <= 1.25 * loss * stats.rows, (window, loss)


def test_adaptive_spends_its_allowance_whatever_the_unit():
    arrivals = np.arange(200_000) * 10**7
    delays = np.random.default_rng(0).integers(0, 2 * 10**9, len(arrivals)) * (arrivals > 10**11)
    for unit, tick in (("ms", 10**6), ("ns", 1)):
        stats = JOB.replace(watermark="adaptive(1%)").run(log_of((arrivals - delays) // tick, unit=unit)).stats
        assert 0.75 < stats.late / 2000 < 1.25


def test_adaptive_believes_a_leap_only_when_rows_agree():
    times = np.array([*range(0, 1000, 10), 10**6, *range(1000, 1100, 10), *range(10**7, 10**7 + 100, 10)])
    marks = marks_after_each("adaptive(1%)", log_of(times))
    assert (marks[99], marks[100], marks[110], marks[117], marks[118]) == (990, 990, 1090, 1090, 10**7)


def test_adaptive_stays_cautious_while_it_is_in_debt():
    """500 rows of the slow partition are in windows that closed before its first row came."""
    job = JOB.replace(window="tumbling(10s)", watermark="adaptive()")
    with pytest.warns(FloodmarkWarning, match="has missed its target"):
        assert 450 < job.run(sample_table("slow-partition", seed=11)).stats.late < 550


def test_adaptive_keeps_its_loss_where_lags_grow_with_the_age_of_the_log():
    log, window = disorder.catalogue(np.random.default_rng(5))
    for loss in (0.01, 0.05):
        assert against_fixed_bound(log, window, f"adaptive({loss})", loss)[0] <= 1.25


def test_adaptive_stands_still_while_the_log_is_young():
    times = np.arange(3000) * 10
    marks = marks_after_each("adaptive(1%)", log_of(np.where(np.arange(3000) % 2, np.maximum(times - 5000, 0), times)))
    assert (marks[490] or 0) <= 0 and marks[-1] == pytest.approx(times[-1] - 5000, abs=400)


@pytest.mark.parametrize("loss", [0.01, 0.05])
def test_adaptive_does_not_chase_stragglers_that_come_in_lumps(loss):
    log, window = disorder.lumps(np.random.default_rng(5))
    lost, wait = against_fixed_bound(log, window, f"adaptive({loss})", loss)
    assert lost <= 1.25
    assert wait < 1.15


def test_adaptive_does_not_count_the_log_s_age_from_a_straggler():
    times = np.array([0, 200, 300, 250, 280, 220, 290, 700, *range(-1500, 700, 100), *range(700, 900)])
    assert JOB.replace(window="tumbling(10ms)", watermark="adaptive(1%)").run(log_of(times)).stats.late == 0


def test_adaptive_follows_a_change_after_a_long_calm():
    rng, times = np.random.default_rng(0), np.arange(2_000_000) * 10
    lags = rng.exponential(np.where(times < 0.9 * times[-1], 100, 3000)).astype(np.int64)
    stream = JOB.replace(watermark="adaptive(1%)").start()
    calm = stream.push(log_of((times - lags)[:1_800_000])).stats.late
    assert stream.push(log_of((times - lags)[1_800_000:])).stats.late - calm < 0.03 * 200_000


def test_adaptive_in_a_join_counts_the_rows_that_the_join_loses():
    side = Side(time="ts", key="user", watermark="adaptive(1%)", keep=False)
    log = sample_table("jitter", 100_000)
    assert 500 < Join(side, side, "interval(0s, 0s)").run(log, log).stats.left.late < 1250


def test_adaptive_judges_by_the_windows_whatever_they_hold():
    job, log = JOB.replace(window="tumbling(1s)", watermark="adaptive(1%)"), sample_table("jitter", 50_000)
    assert job.replace(aggregates={}).run(log).stats.late == job.run(log).stats.late


def test_adaptive_waits_less_than_a_fixed_bound_when_delays_drift():
    loss, wait = against_fixed_bound(sample_table("drift", seed=11), "tumbling(10s)", "adaptive()", 0.001)
    assert loss <= 1.25
    assert wait <= 0.6
