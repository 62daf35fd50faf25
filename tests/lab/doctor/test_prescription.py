"""The doctor gives one prescription, which it has replayed."""

import numpy as np
import pyarrow as pa
import pytest

from engine import Job, doctor
from tests.doctoring import HOUR, JOB, PARTITIONED, TIMED, millis, planted, sample, with_column
from tests.lab.faults import random_case, real_run

TOPIC = Job(time="ts", arrival="arrival", partition="partition", window="tumbling(1m)", watermark="bounded(10s)")


@pytest.mark.parametrize("interval", [None, "200ms", "5s"])
def test_a_silent_partition_is_called_silent_however_the_watermark_is_published(interval):
    log = random_case(2, 20_000, {"silent", "tail"}).log
    diagnosis = doctor(TOPIC.replace(watermark_interval=interval), log)
    assert [each.code for each in diagnosis.findings] == ["idle-partition", "late-share"]
    assert set(diagnosis.prescription) == {"idle_after", "watermark"}
    assert diagnosis.after.late < diagnosis.before.late / 10
    assert doctor(diagnosis.job, log).findings == []


def test_a_partition_that_returns_with_an_old_row_was_silent_too():
    log = sample("silent-partition")
    back = np.flatnonzero(log["partition"].to_numpy() == 3)
    back = back[np.argmax(np.diff(back)) + 1 :][:5]
    (finding,) = doctor(PARTITIONED, planted(back, lambda times: times - HOUR // 10, log)).findings
    assert finding.message.startswith("Partition 3 was silent for 3.99 min")


def test_a_fault_that_another_hides_is_shown_and_cured():
    diagnosis = doctor(TOPIC, random_case(0, faults={"dumped", "dead"}).log)
    assert "idle-partition" not in [each.code for each in diagnosis.findings]
    assert [each.code for each in diagnosis.uncovered] == ["idle-partition"]
    assert set(diagnosis.prescription) == {"order", "idle_after"}
    assert "No error is left." in str(diagnosis)


def test_a_wait_for_a_backlog_is_left_alone():
    diagnosis = doctor(TOPIC, random_case(0, faults={"outage"}).log)
    (finding,) = diagnosis.findings
    assert (finding.code, finding.severity, finding.options, diagnosis.prescription) == (
        "idle-partition",
        "warning",
        {},
        {},
    )
    assert "Waiting costs less than the cure" in finding.fix


def test_an_error_that_is_left_is_named_with_its_reason():
    log = planted(sample()["partition"].to_numpy() == 5, lambda times: times + HOUR)
    diagnosis = doctor(PARTITIONED, with_column(log, "ts", millis(log), mask=np.arange(len(log)) == 9))
    assert list(diagnosis.prescription) == ["on_invalid"]
    assert [each.code for each in diagnosis.remaining] == ["zone-offset"]
    assert "The error zone-offset is left" in str(diagnosis) and "no option cures this" in diagnosis.remaining[0].fix


def test_a_fix_that_the_job_cannot_take_gives_way_to_another():
    log = planted([20_000], lambda times: times + 9000 * HOUR)
    log = with_column(log, "ts", millis(log), pa.timestamp("ms"), mask=np.arange(len(log)) == 9)
    diagnosis = doctor(TIMED, log)
    assert diagnosis.prescription == {"on_invalid": "reject", "confirm_rows": 2}
    assert real_run(diagnosis.job, log)[:2] == (0, 1)


def test_a_trade_or_another_question_is_not_prescribed():
    slow = doctor(PARTITIONED, sample("slow-partition"))
    hot = doctor(JOB, with_column(sample(), "device", np.arange(60_000) % 50 * (np.arange(60_000) % 3 > 1), pa.int64()))
    for diagnosis, option in ((slow, "max_hold"), (hot, "where")):
        (finding,) = diagnosis.findings
        assert (diagnosis.prescription, list(finding.options)) == ({}, [option])
        assert "not in the prescription" in finding.fix


def test_advice_on_a_source_that_is_read_once_is_untried():
    diagnosis = doctor(PARTITIONED.replace(known_partitions=None), iter(sample("silent-partition").to_batches(5000)))
    assert (diagnosis.prescription, diagnosis.is_tried, diagnosis.after) == ({"idle_after": "10s"}, False, None)
    assert "untried" in str(diagnosis) and "No error is left" not in str(diagnosis)


def test_an_upgrade_is_spoken_of_only_where_there_is_a_checkpoint(tmp_path):
    log = sample("offline", 20_000)
    assert "upgrade" not in str(doctor(JOB, log, checkpoint=tmp_path / "saved"))
    JOB.write(log, tmp_path / "out", checkpoint=tmp_path / "saved")
    assert "add upgrade=True" in " ".join(str(doctor(JOB, log, checkpoint=tmp_path / "saved")).split())
