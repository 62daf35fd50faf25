import numpy as np
import pyarrow as pa
import pytest

from engine import JobError
from engine._lab.samples import SCENARIOS, SCHEMA, sample_batches
from tests.samples import sample_table


def columns(scenario, rows=60_000):
    log = sample_table(scenario, rows)
    times, arrivals = (log[name].cast(pa.int64()).to_numpy() for name in ("ts", "arrival"))
    return times, arrivals - times, log["partition"].to_numpy(), np.array(log["device"])


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("rows", [0, 1, 140_000])
def test_a_sample_has_its_rows_in_arrival_order(scenario, rows):
    log = sample_table(scenario, rows)
    assert (len(log), log.schema) == (rows, SCHEMA)
    order = ["partition", "arrival"] if scenario == "export" else ["arrival"]
    assert log == log.sort_by([(name, "ascending") for name in order])


def test_the_seed_decides_the_log():
    assert sample_table("drift", 1000, seed=4) == sample_table("drift", 1000, seed=4) != sample_table("drift", 1000)


def test_a_huge_sample_is_streamed():
    assert 0 < len(next(sample_batches("offline", 10**12))) < 200_000


def test_each_scenario_has_its_disorder():
    times, *_ = columns("ordered")
    assert (np.diff(times) > 0).all()
    _, delays, *_ = columns("jitter")
    assert 1990 < delays.max() < 2000
    _, delays, *_ = columns("heavy-tail")
    assert delays.max() > 100 * np.median(delays)
    _, delays, *_ = columns("drift")
    assert np.median(delays[14_000:16_000]) > 30 * np.median(delays[:1000])
    times, *_ = columns("bursts")
    rates = np.bincount((times - times.min()) // 1000)
    assert rates.max() > 10 * np.median(rates)
    _, delays, _, devices = columns("offline")
    assert 10 < len(set(devices[delays > 10_000])) < 100
    _, delays, partitions, _ = columns("slow-partition")
    assert ((delays > 45_000) == (partitions == 3)).all()
    _, _, partitions, _ = columns("silent-partition")
    assert 3 in partitions[:20_000] and 3 not in partitions[25_000:47_000] and 3 in partitions[50_000:]
    _, delays, _, devices = columns("bad-clock")
    assert set(devices[delays < 0]) == {"device-011"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("drifts",), "Did you mean 'drift'"), (("drift", -1), "-1 rows"), (("drift", 1, -1), "seed")],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(JobError, match=message):
        sample_batches(*arguments)
