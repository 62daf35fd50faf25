"""On random logs with several faults, statements are true, figures are those of real runs, and advice does no harm."""

import re

import pytest

from engine import InputError, doctor, tune
from tests.effort import seeds
from tests.lab.claims import check_finding
from tests.lab.faults import random_case, real_run

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
MENDS_READING = {"time_unit", "time_zone", "order"}


def figures(outcome):
    return outcome and (
        outcome.late,
        outcome.rejected,
        outcome.wait_mean and pytest.approx(outcome.wait_mean, abs=1e-3),
    )


def is_worse_in_both(after, before):
    return before and None not in (before[2], after[2]) and after[0] > before[0] and after[2] > before[2] + 1e-3


def errors(diagnosis):
    return [each for each in diagnosis.findings if each.severity == "error"]


def check_the_doctor(seed):
    case = random_case(seed)
    job, log = case.job, case.log
    diagnosis = doctor(job, log, threads=1)
    for finding in diagnosis.findings:
        check_finding(finding, case)
    assert "upgrade" not in str(diagnosis)
    assert diagnosis.job == job.replace(**diagnosis.prescription)
    before, after = real_run(job, log), real_run(diagnosis.job, log)
    if diagnosis.prescription:
        assert (figures(diagnosis.before), figures(diagnosis.after)) == (before, after)
        assert not is_worse_in_both(after, before) or diagnosis.prescription.keys() & {"time_unit", "time_zone"}
    for finding in diagnosis.findings:
        if finding.options and "not in the prescription" not in finding.fix:
            assert finding.options.items() <= diagnosis.prescription.items()
    again = doctor(diagnosis.job, log, threads=1)
    assert [each.code for each in errors(again)] == [each.code for each in diagnosis.remaining]
    assert not any(each.options for each in errors(again))
    return diagnosis


def check_tune(seed):
    case, engine = random_case(seed), ["floodmark", "floodmark", "flink", "flink-sql", "spark"][seed % 5]
    job, log = case.job, case.log
    try:
        tuning = tune(job, log, max_loss="0.5%", engine=engine, threads=1)
    except InputError as error:
        cause = re.search(r"because of ([\w-]+)", str(error))[1]
        assert job.arrival is None or cause == "zone-offset"
        assert case.faults & {"not-in-arrival-order": {"dumped"}, "future-outlier": {"strays", "fast"}}[cause]
        return None
    before, after = real_run(job, log), real_run(tuning.job, log)
    assert (figures(tuning.before), figures(tuning.after)) == (before, after)
    assert after[0] <= 0.005 * len(log)
    if engine == "floodmark" and not tuning.changes.keys() & MENDS_READING:
        assert not is_worse_in_both(after, before)
    # No planted delay reaches half an hour, so a longer bound would have been fitted to a fault.
    assert getattr(tuning.recommended, "delay", None) is None or tuning.recommended.delay.total_seconds() <= 1800
    row = tuning.table.to_pylist()[seed % len(tuning.table)]
    late, _, wait = real_run(tuning.job.replace(watermark=row["strategy"]), log)
    assert (row["late"], row["wait_mean"]) == (late, pytest.approx(wait, abs=1e-3))
    assert not re.search(r"\d[a-z]+\d+(?:[mun]?s|m|h)\b|upgrade", str(tuning))
    return tuning


@pytest.mark.parametrize("seed", seeds(40))
def test_the_doctor(seed):
    check_the_doctor(seed)


@pytest.mark.parametrize("seed", seeds(30))
def test_tune(seed):
    check_tune(seed)
