"""The trials share their work. That may change no figure but the peaks, which are estimated for a long log."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Job, tune
from engine._kernels.watermarks.scanner import EXACT_ROWS
from engine._lab.stand_ins import StandIn
from engine._lab.subjects import Subject
from engine._lab.tune import feeds, scoring, sharing, trial, trial_pass
from engine._lab.tune.baseline import TunedLog
from engine._lab.tune.engines import FLOODMARK
from engine._lab.tune.survey import surveys_of
from engine._run import codebooks
from engine._run.resources import Resources
from tests.compare import rows_of
from tests.samples import sample_table

STRATEGIES = [
    "monotonic()",
    "bounded(40ms)",
    "bounded(1s)",
    "percentile(80%)",
    "adaptive(5%)",
    "never()",
    "hindsight()",
]
UNEVEN = ["tumbling(300ms)", "tumbling(2s, offset=70ms)", "calendar(1m)"]
SESSIONS = ["session(60ms)", "session(400ms)", "session(200ms, within=1s)", "session(column=gap)"]
OVERLAPPING = ["sliding(900ms, 200ms)", "sliding(100ms, 300ms)", "cumulative(1s, 250ms)"]


def case(seed, windows, folder, density=1):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(300, 1500)) * density
    arrivals = np.cumsum(rng.integers(0, 8, rows)) // density
    lags = rng.lognormal(rng.uniform(1, 5), rng.uniform(0.3, 1.8), rows).astype(np.int64)
    log = pa.table(
        {
            "ts": (arrivals - lags).view("M8[ms]"),
            "arrival": arrivals.view("M8[ms]"),
            "key": rng.integers(0, rng.choice([2, 12, 150]), rows),
            "part": rng.integers(0, 3, rows),
            "gap": rng.integers(1, 500, rows).view("m8[ms]"),
        }
    )
    options = [{"allowed_lateness": "150ms"}, {"arrival": "arrival"}, {"partition": "part"}, {"where": "part > 0"}]
    chosen = {name: value for each in options if rng.random() < 0.4 for name, value in each.items()}
    job = Job(time="ts", key="key", window=windows[seed % len(windows)], aggregates={"top": "max(part)"}, **chosen)
    pq.write_table(log, folder / "log.parquet", row_group_size=rows // int(rng.integers(1, 7)) + 1)
    return job, folder / "log.parquet"


def pass_of(job, log, threads=1):
    rows = len(log) if isinstance(log, pa.Table) else pq.read_metadata(log).num_rows
    log = TunedLog(Subject(StandIn(job), log), job, Resources(threads), rows)
    (survey,) = surveys_of(log, [job], 0.02, FLOODMARK)
    strategies = [job.replace(watermark=each).watermark for each in STRATEGIES]
    return survey, trial_pass.TrialPass(job, log, strategies, survey, scored=True)


def figures(job, log, threads=1):
    _, held = pass_of(job, log, threads)
    trials = [
        (each.late, each.score, each.refirings, each.wait_totals, each.wait_counts, each.waits.quantile(0.7))
        for each in held.trials
    ]
    return trials, held.exact_windows, None if held.inexact_by_delay is None else held.inexact_by_delay.tolist()


def plainly(job, log, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(feeds, "may_skip_rows", lambda plan: False)
        patch.setattr(trial, "_FIRINGS_WORTH_NOTES", 1)
        return figures(job, log)


@pytest.fixture(autouse=True)
def _scoring_as_it_goes(monkeypatch):
    monkeypatch.setattr(scoring, "_LEAST_WORTH_SCORING", 1)
    monkeypatch.setattr(trial, "_FIRINGS_WORTH_NOTES", 40)


@pytest.mark.parametrize("seed", range(42))
def test_shared_windows_give_the_figures_of_separate_ones(seed, monkeypatch, tmp_path):
    job, log = case(seed, UNEVEN + SESSIONS, tmp_path)
    expected = plainly(job, log, monkeypatch)
    monkeypatch.setattr(trial_pass, "_ROWS_WORTH_ESTIMATES", 0)
    monkeypatch.setattr(sharing, "_OPEN_WINDOWS_A_ROW", [4, 0.1][seed % 2])
    monkeypatch.setattr(trial_pass, "CountingFeed", sharing.SharingFeed)
    assert figures(job, log, threads=1 + seed % 3) == expected


@pytest.mark.parametrize("seed", range(18))
def test_thinned_rows_give_the_figures_of_all(seed, monkeypatch, tmp_path):
    job, log = case(seed, UNEVEN + OVERLAPPING, tmp_path)
    expected = plainly(job, log, monkeypatch)
    monkeypatch.setattr(codebooks, "LEAST_ROWS", 1)
    monkeypatch.setattr(trial_pass, "_ROWS_WORTH_ESTIMATES", [0, 10**9][seed // 6 % 2])
    assert figures(job, log) == expected


@pytest.mark.parametrize("seed", range(36))
def test_coarse_steps_give_the_figures_of_all(seed, monkeypatch, tmp_path):
    job, log = case(seed, UNEVEN + OVERLAPPING, tmp_path, density=30)
    job = job.replace(
        **[{}, {"partition": "part", "idle_after": "1ms"}, {"partition": "part", "max_hold": "5ms"}][seed // 12]
    )
    expected = plainly(job, log, monkeypatch)
    monkeypatch.setattr(trial_pass, "_ROWS_WORTH_COARSE_STEPS", 0)
    if seed % 6 < 2:
        monkeypatch.setattr(trial_pass, "_ROWS_WORTH_ESTIMATES", 0)
        monkeypatch.setattr(trial_pass, "CountingFeed", sharing.SharingFeed)
    assert figures(job, log) == expected


@pytest.mark.parametrize("options", [{}, {"partition": "partition"}])
def test_the_chart_of_a_long_log_has_true_watermarks(options, monkeypatch):
    job, log = Job(time="ts", window="tumbling(10m)", **options), sample_table("jitter", 20 * EXACT_ROWS - 1)
    monkeypatch.setattr(trial_pass, "_WATERMARK_SAMPLES", 10)
    expected = [np.concatenate(each.watermarks).tolist() for each in pass_of(job, log)[1].trials]
    monkeypatch.setattr(trial_pass, "_ROWS_WORTH_COARSE_STEPS", 0)
    assert [np.concatenate(each.watermarks).tolist() for each in pass_of(job, log)[1].trials] == expected


def test_a_strategy_that_fires_little_does_not_hold_up_the_scoring(monkeypatch):
    rows, waiting, score = np.arange(200_000), [], scoring.Scorer.complete_to
    log = pa.table({"ts": (rows + (rows % 1000 == 0) * 10_000).view("M8[ms]"), "key": rows % 1000})
    monkeypatch.setattr(trial, "_FIRINGS_WORTH_NOTES", 5000)
    monkeypatch.setattr(scoring.Scorer, "complete_to", lambda self, to: (waiting.append(self._size), score(self, to)))
    job = Job(time="ts", key="key", window="tumbling(1s)")
    tune(job, iter(log.to_batches(5000)), ["monotonic()", "bounded(15s)"], threads=1)
    assert max(waiting) < len(log)


@pytest.mark.parametrize("seed", range(12))
def test_one_pass_tells_the_wrong_windows_of_every_round_bound(seed, tmp_path):
    job, log = case(seed, UNEVEN + OVERLAPPING, tmp_path)
    survey, held = pass_of(job, log)
    job = job.replace(aggregates=None)
    exact = set(map(repr, rows_of(job.run(log).windows)))
    for delay, inexact in list(zip(survey.round_delays, held.inexact_by_delay, strict=True))[:24:5]:
        windows = job.replace(watermark=f"bounded({delay}ms)").run(log).windows
        assert len(exact - set(map(repr, rows_of(windows)))) == inexact


@pytest.mark.parametrize(
    ("window", "key"), [("tumbling(1m)", ["user", "device"]), ("session(30s)", "user"), ("sliding(30s, 10s)", "device")]
)
def test_the_peaks_of_a_long_log_are_near_the_real_ones(window, key, monkeypatch):
    job = Job(time="ts", key=key, window=window, aggregates={"low": "min(amount)", "spread": "stddev(amount)"})
    log = sample_table("heavy-tail", 60_000)
    estimated = tune(job, log, STRATEGIES).table.to_pydict()
    monkeypatch.setattr(trial_pass, "_ROWS_WORTH_ESTIMATES", 10**9)
    real = tune(job, log, STRATEGIES).table.to_pydict()
    assert estimated["peak_state_bytes"] != real["peak_state_bytes"]
    assert estimated["peak_open_windows"] == pytest.approx(real["peak_open_windows"], rel=0.1)
    assert estimated["peak_state_bytes"] == pytest.approx(real["peak_state_bytes"], rel=0.5)
