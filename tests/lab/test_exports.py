"""An export may hide the order in which its rows came. The lab then says so, and gives no confident advice."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from engine import Flow, InputError, Job, doctor, tune
from tests.doctoring import HOUR, START, log_of, millis, planted, sample, with_column

BARE = Job(time="ts", window="tumbling(10s)", watermark="bounded(1s)")
TIMED = BARE.replace(arrival="arrival")
LOG = sample("heavy-tail", 10_000)
COPIED = with_column(LOG, "arrival", millis(LOG))
STAMPED_AT_EXPORT = with_column(LOG, "arrival", np.full(len(LOG), START + HOUR))


def says(tuning, words):
    return any(words in each for each in tuning.caveats)


@pytest.mark.parametrize(("job", "log"), [(BARE, LOG), (TIMED, COPIED), (TIMED, STAMPED_AT_EXPORT)])
def test_a_log_sorted_by_event_time_is_doubted(job, log):
    assert says(tune(job, log.sort_by("ts"), "monotonic()"), "perfect order")


def test_arrivals_vouch_for_an_ordered_log():
    assert not says(tune(TIMED, sample("ordered", 10_000), "monotonic()"), "perfect order")


def test_a_log_is_not_sorted_by_a_copy_of_its_event_time():
    with pytest.raises(InputError, match="'arrival' equal the event times"):
        tune(TIMED, COPIED)
    assert "hides disorder" in doctor(TIMED, COPIED).findings[0].fix


def test_such_a_sort_is_made_if_no_partition_has_disorder():
    log = COPIED.sort_by([("partition", "ascending"), ("ts", "ascending")])
    assert tune(TIMED.replace(partition="partition"), log, "monotonic()").changes["order"] == "arrival"


def test_the_time_of_the_export_is_no_arrival_time():
    (finding,) = tune(TIMED, STAMPED_AT_EXPORT, "bounded(1m)").findings
    assert "arrival time never advances" in finding.message and "leave arrival out" in finding.fix
    with pytest.raises(InputError, match="not-in-arrival-order"):
        tune(TIMED, STAMPED_AT_EXPORT.sort_by("partition"))


@pytest.mark.parametrize(("scale", "size"), [(1e-3, "small"), (1e3, "large")])
def test_arrivals_in_another_unit_are_named(scale, size):
    log = pa.table({"ts": millis(LOG), "arrival": (millis(LOG, "arrival") * scale).astype(np.int64)})
    job = TIMED.replace(time_unit="ms")
    with pytest.raises(InputError, match=f"unit-mismatch.*1,000 times too {size}"):
        tune(job, log)
    assert [each.code for each in doctor(job, log).findings] == ["unit-mismatch"]


def test_files_read_side_by_side_are_doubted(tmp_path):
    for number in range(3):
        pq.write_table(LOG.filter(pc.field("partition") == number), tmp_path / f"{number}.parquet")
    assert says(tune(BARE, tmp_path, "bounded(1m)"), "side by side")


@pytest.mark.filterwarnings("ignore:The log leaves the order of day")
def test_no_figures_are_promised_for_a_job_that_still_stops():
    log = pa.table({"ts": ["10/06/2024 08:13:32"] * 9, "arrival": ["2024-06-10 08:13:33"] * 9})
    diagnosis = doctor(TIMED, log)
    with pytest.raises(InputError):
        diagnosis.job.run(log)
    assert diagnosis.prescription and diagnosis.after is None
    assert "still stops" in str(diagnosis) and "serves both columns" in diagnosis.remaining[0].fix


def test_a_where_that_keeps_nothing_is_named():
    job = TIMED.replace(where="amount < -1")
    assert "No row passes where" in str(doctor(job, LOG))
    assert says(tune(job, LOG), "no row to count")


def test_one_straggler_is_no_stall():
    times = np.arange(5000) * 100
    tuning = tune(TIMED, log_of(times, times + np.where(times == 200_000, 60_000, 5)), "bounded(2m)", max_loss=0)
    assert says(tuning, "all but 1 row") and not says(tuning, "stall")


def test_the_last_second_of_the_calendar_as_a_placeholder():
    diagnosis = doctor(BARE, planted(5, lambda _: 253_402_300_799_000, LOG))
    assert "the year 10,000" in diagnosis.explanation.message
    assert diagnosis.profile.lags["max"] <= diagnosis.profile.span


def test_a_flow_that_never_waits_is_not_said_to():
    diagnosis = doctor(Flow(name="log", time="ts").where("amount > 1"), {"log": LOG})
    assert diagnosis.logs["log"].explanation.message.startswith("No step")
