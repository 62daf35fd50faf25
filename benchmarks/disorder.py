"""Generated logs for `adaptive`: those that its constants were fitted on, and those that judge it.

Each is a table of `ts` and `arrival`, in the order of arrival, with a window that suits it.
"""

import numpy as np
import pyarrow as pa

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000


def _log(times, delays):
    arrivals = (times + delays).astype(np.int64)
    order = np.argsort(arrivals, kind="stable")
    return pa.table({"ts": times.astype(np.int64)[order].view("M8[ms]"), "arrival": arrivals[order].view("M8[ms]")})


def _daily(rng, rows, days):
    """Times of which five times as many fall in the evening as at dawn."""
    times = np.sort(rng.uniform(0, days * DAY, 2 * rows))
    return times[rng.random(2 * rows) < 0.5 + np.sin(2 * np.pi * times / DAY) / 3]


def steps(rng):
    """The lag steps between 150 ms and 3 s."""
    times = np.arange(300_000) * 10.0
    return _log(times, rng.exponential(np.where(times // (5 * MINUTE) % 2, 3 * SECOND, 150))), "tumbling(10s)"


def trips(rng):
    """Rides by their start, in the order of their ends. They take longer when there are many."""
    times = _daily(rng, 200_000, 10)
    typical = 11 * MINUTE * (1 + np.sin(2 * np.pi * times / DAY) / 4)
    forgotten = rng.uniform(0, DAY, len(times)) * (rng.random(len(times)) < 0.0005)
    return _log(times, rng.lognormal(np.log(typical), 0.7) + forgotten), "tumbling(15m)"


def catalogue(rng):
    """Entries in the order of their last revision. A third are revised, up to weeks later."""
    times = np.sort(rng.uniform(0, 60 * DAY, 12_000))
    revised = rng.lognormal(np.log(2 * DAY), 1.3, len(times)) * (rng.random(len(times)) < 1 / 3)
    delays = np.minimum(rng.lognormal(np.log(5 * MINUTE), 1, len(times)) + revised, 60 * DAY - times)
    return _log(times, delays), "tumbling(1h)"


def backlog(rng):
    """A consumer falls behind on half of its rows, a little more all the time."""
    times = np.arange(200_000) * 20.0
    behind = times / 100 * (rng.random(len(times)) < 0.5)
    return _log(times, rng.exponential(100, len(times)) + behind), "tumbling(5s)"


def retries(rng):
    """One sending in ten fails, and is tried again after 1, 2, 4... seconds."""
    times = np.cumsum(rng.exponential(8, 250_000))
    return _log(
        times, rng.gamma(2, 40, len(times)) + SECOND * (2.0 ** (rng.geometric(0.9, len(times)) - 1) - 1)
    ), "tumbling(5s)"


def uploads(rng):
    """Each of 300 devices sends what it has on a period of its own, of 5 to 60 s."""
    times, periods = np.cumsum(rng.exponential(25, 250_000)), rng.uniform(5, 60, 300) * SECOND
    period = periods[rng.integers(0, 300, len(times))]
    return _log(times, period - times % period + rng.exponential(80, len(times))), "tumbling(30s)"


def wandering(rng):
    """The typical lag is a random walk."""
    times = np.cumsum(rng.exponential(10, 300_000))
    walk = np.cumsum(rng.normal(0, 0.003, len(times)))
    return _log(times, rng.weibull(0.9, len(times)) * 600 * np.exp(walk - walk.mean())), "tumbling(2s)"


def pauses(rng):
    """Each of 16 senders stops for 1 to 8 s now and then."""
    times = np.arange(300_000) * 10.0
    sender, delays = rng.integers(0, 16, len(times)), rng.lognormal(np.log(60), 0.6, len(times))
    for start, length, stopped in zip(
        *rng.uniform((0, SECOND, 0), (times[-1], 8 * SECOND, 16), (200, 3)).T, strict=True
    ):
        held = (sender == int(stopped)) & (times >= start) & (times < start + length)
        delays[held] += start + length - times[held]
    return _log(times, delays), "tumbling(5s)"


def parcels(rng):
    """Orders by when they were placed, in the order of delivery, which is in the daytime, days later."""
    times = _daily(rng, 120_000, 200)
    delivered = (times // DAY + 1 + rng.negative_binomial(2, 0.5, len(times))) * DAY + rng.uniform(
        8, 18, len(times)
    ) * HOUR
    return _log(times, delivered - times), "tumbling(1d)"


FITTED = (steps, trips, catalogue, backlog)
HELD_OUT = (retries, uploads, wandering, pauses, parcels)
