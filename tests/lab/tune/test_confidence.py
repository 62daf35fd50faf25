"""`tune` gives the loss on stretches that its choice did not see, and says when not to trust it."""

import numpy as np
import pytest

from engine import Job, tune
from tests.doctoring import log_of, sample

JOB = Job(time="ts", arrival="arrival", window="tumbling(1s)")


def feed(rows, stalls=()):
    """Return a feed of 100 rows a second. In a stall, a third of the rows are held up until it ends."""
    random, times = np.random.default_rng(0), np.arange(rows) * 10
    arrivals = times + random.exponential(100, rows).astype(np.int64)
    for start, length in stalls:
        is_held = (times >= start) & (times < start + length) & (random.random(rows) < 1 / 3)
        arrivals[is_held] = start + length
    return log_of(times, arrivals)


@pytest.mark.parametrize("options", [{}, {"window": "session(150ms)", "key": "partition"}, {"where": "amount > 99"}])
def test_each_tenth_has_the_loss_of_a_real_run(options):
    job, log = JOB.replace(**options), sample("heavy-tail", 10_000)
    tuning = tune(job, log, max_loss="1%")
    is_counted = log["amount"].to_numpy() > (99 if job.where else 0)
    for number, row in enumerate(tuning.stretches.to_pylist()):
        late = job.replace(watermark=row["strategy"]).run(log).late["_row"].to_numpy()
        assert (row["first_row"], row["rows"]) == (1000 * number, is_counted[1000 * number :][:1000].sum())
        assert row["late"] == np.count_nonzero(late // 1000 == number)
    shares = tuning.stretches["late_share"].to_pylist()
    assert tuning.loss_range == (min(shares), max(shares))


def test_a_pick_does_not_depend_on_the_half_that_it_is_tried_on():
    calm, stalled = (tune(JOB, feed(40_000, stalls), "bounded(1m)") for stalls in ([], [(300_000, 20_000)]))
    assert calm.stretches["strategy"][5:] == stalled.stretches["strategy"][5:]
    assert calm.loss_range[1] < 0.002 < 0.1 < stalled.loss_range[1]
    assert stalled.after.late_share <= 0.001


def test_a_long_steady_log_has_no_caveat():
    assert tune(JOB, feed(120_000), "bounded(1m)").caveats == []


def test_a_few_stalls_are_named():
    (caveat,) = tune(JOB, feed(120_000, [(200_000, 15_000), (900_000, 16_000)]), "bounded(1m)").caveats
    assert caveat.startswith("A few stalls decide") and "2 bursts" in caveat


@pytest.mark.parametrize(
    ("rows", "window", "max_loss", "reason"),
    [(5000, "tumbling(1s)", "0.1%", "only 5 late rows"), (30_000, "tumbling(1m)", "1%", "only about 5 window ends")],
)
def test_a_short_log_is_called_so(rows, window, max_loss, reason):
    tuning = tune(JOB.replace(window=window), feed(rows), "bounded(1m)", max_loss)
    assert "too short" in tuning.caveats[0] and reason in tuning.caveats[0] and reason in str(tuning)
