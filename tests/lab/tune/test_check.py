"""`tune` checks the log first, and searches the guards and the partitions' options together with the delay."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job, tune
from tests.doctoring import HOUR, MINUTE, START, millis, planted, sample, with_column
from tests.lab.faults import random_case

BARE = Job(time="ts", window="tumbling(10s)")
TIMED = BARE.replace(arrival="arrival")
PARTITIONED = TIMED.replace(partition="partition")
LOG = sample(rows=20_000)


def other_changes(tuning):
    return {name: value for name, value in tuning.changes.items() if name != "watermark"}


def test_a_healthy_log_gets_only_a_watermark():
    tuning = tune(PARTITIONED, LOG)
    assert (list(tuning.changes), tuning.findings) == (["watermark"], [])
    assert tuning.job == PARTITIONED.replace(watermark=tuning.recommended)


@pytest.mark.parametrize("job", [TIMED, PARTITIONED, PARTITIONED.replace(watermark="bounded(1h)")])
@pytest.mark.parametrize("kind", [pa.table, lambda log: iter(log.to_batches(3000))], ids=["table", "read once"])
def test_an_export_of_one_partition_after_another_is_tuned_as_it_arrived(job, kind):
    tuning = tune(job, kind(LOG.sort_by([("partition", "ascending"), ("arrival", "ascending")])))
    assert tuning.changes == {"order": "arrival", "watermark": str(tune(job, LOG).recommended)}
    assert "MENDED not-in-arrival-order" in str(tuning) and ".arrow" not in str(tuning)


@pytest.mark.parametrize("job", [BARE, BARE.replace(partition="part", known_partitions="scan")])
@pytest.mark.parametrize("first_part", [4, 7])
def test_without_arrival_such_an_export_is_refused(job, first_part):
    log = LOG.append_column("part", pc.greater_equal(LOG["partition"], first_part)).sort_by("part")
    with pytest.raises(InputError, match=r"not-in-arrival-order.*Set arrival"):
        tune(job, log)
    assert tune(job, log, check=False).findings == []


@pytest.mark.parametrize(("job", "option"), [(BARE, "align"), (TIMED, "order")])
def test_files_that_overlap(job, option, tmp_path):
    for number in range(3):
        pq.write_table(LOG.filter(pc.field("partition") == number), tmp_path / f"{number}.parquet")
    tuning = tune(job, tmp_path, "bounded(3s)")
    assert list(other_changes(tuning)) == [option]
    assert tuning.after.late == tuning.job.run(tmp_path).stats.late <= 7 < 1000 * tuning.after.wait_mean < 30_000


def test_faults_that_hide_each_other_are_all_mended():
    log = random_case(3, faults={"zone", "dumped", "nulls", "zeros", "silent"}).log
    tuning = tune(PARTITIONED, log)
    assert set(other_changes(tuning)) == {"time_zone", "order", "on_invalid", "valid_range", "idle_after"}
    assert (tuning.before, tuning.after.rejected) == (None, tuning.job.run(log).stats.rejected)
    assert f"rejected rows {tuning.after.rejected}" in str(tuning)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda times: times // 1000, "unit-mismatch"),
        (lambda times: times + 2 * HOUR, "zone-offset"),
        (lambda times: START, "bad-times"),
    ],
)
def test_what_no_option_mends_stops_it(change, cause):
    with pytest.raises(InputError, match=f"because of {cause}"):
        tune(TIMED, planted(slice(None), change, LOG))


def test_a_clock_that_is_steadily_fast_is_noted_and_changes_no_choice():
    tuning = tune(TIMED, planted(slice(None), lambda times: times + 20_000, LOG))
    assert [each.code for each in tuning.findings] == ["clock-skew"]
    assert tuning.changes == tune(TIMED, LOG).changes


@pytest.mark.parametrize("job", [BARE, TIMED, PARTITIONED])
@pytest.mark.parametrize("row", [5000, 19_995])
def test_a_stray_gets_a_guard_that_rejects_nothing(job, row):
    log = planted([row - 200 * bool(job.partition)], lambda times: times + 9000 * HOUR, LOG)
    tuning = tune(job, log, "bounded(1m)")
    assert other_changes(tuning) == {"confirm_rows": 2}
    assert tuning.recommended.delay.total_seconds() <= 2


def test_a_long_run_of_strays_is_rejected():
    tuning = tune(TIMED, planted(slice(5000, 5500), lambda times: times + HOUR + 7 * MINUTE, LOG), "bounded(1m)")
    assert (other_changes(tuning), tuning.after.rejected) == ({"max_future": "1s"}, 500)


def test_a_silent_partition_gets_a_timeout_that_outlasts_a_backlog():
    dead = tune(PARTITIONED, random_case(0, faults={"dead"}).log)
    both = tune(PARTITIONED, random_case(0, faults={"dead", "outage"}).log)
    assert dead.job.idle_after.total_seconds() < 3 * 60 < 15 * 60 < both.job.idle_after.total_seconds()
    assert other_changes(tune(PARTITIONED, random_case(0, faults={"outage"}).log)) == {}


def test_a_timeout_that_is_too_short_is_lengthened():
    tuning = tune(PARTITIONED.replace(idle_after="10s"), random_case(0, faults={"outage"}).log)
    assert tuning.job.idle_after.total_seconds() > 15 * 60
    assert tuning.after.wait_mean < 2 * 60


@pytest.mark.parametrize(("max_loss", "is_cut_off"), [("2%", True), ("0.1%", False)])
def test_a_slow_partition_is_cut_off_only_if_its_rows_fit_in_the_loss(max_loss, is_cut_off):
    log, is_slow = sample(), np.arange(len(sample())) % 100 == 0
    log = planted(is_slow, lambda times: times - 90_000, with_column(log, "partition", is_slow, pa.bool_()))
    tuning = tune(PARTITIONED.replace(known_partitions=[False, True]), log, max_loss=max_loss)
    assert ("max_hold" in tuning.changes, tuning.after.wait_mean < 30) == (is_cut_off, is_cut_off)


def test_a_partition_that_starts_late_and_behind_is_declared():
    is_late = (LOG["partition"].to_numpy() == 3) & (millis(LOG) < START + 30_000)
    log = with_column(LOG, "arrival", np.where(is_late, START + 30_000, millis(LOG, "arrival"))).sort_by("arrival")
    assert other_changes(tune(PARTITIONED, log)) == {"known_partitions": tuple(range(8))}


def test_a_job_that_is_better_in_both_is_kept():
    job, log = TIMED.replace(watermark="adaptive(0.5%)"), sample("drift")
    tuning = tune(job, log, "bounded(8s)", max_loss="2%")
    assert (tuning.job, tuning.after) == (job, tuning.before)
