"""Random logs with several faults planted at once, random jobs for them, and what a real run of a job shows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from engine import InputError, Job
from tests.doctoring import HOUR, MINUTE, START, TIME

FAULTS = ("silent", "outage", "dead", "slow", "strays", "fast", "nulls", "zeros", "dumped", "zone", "unit", "tail")


@dataclass
class Case:
    job: Job
    log: pa.Table
    faults: set[str]
    times: np.ndarray
    """The event times in milliseconds, as the log states them. Null is NaN."""
    arrivals: np.ndarray
    partitions: np.ndarray


def random_case(seed, rows=4000, faults=None):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    faults = set(random.choice(FAULTS, random.integers(1, 5), replace=False).tolist() if faults is None else faults)
    times = np.sort(random.integers(0, 2 * HOUR, rows))
    partitions, devices = random.integers(0, 4, rows), random.integers(0, 30, rows)
    delays = random.lognormal(np.log(pick(300, 3000)), 0.8, rows)
    if "tail" in faults:
        delays += (random.random(rows) < 0.03) * random.uniform(0, 4 * MINUTE, rows)
    if "slow" in faults:
        delays += (partitions == 1) * pick(4, 9) * MINUTE
    if "outage" in faults:  # The partition sends all that it kept when it returns.
        delays = np.where(
            (partitions == 3) & (times > 20 * MINUTE) & (times < 35 * MINUTE), 35 * MINUTE - times, delays
        )
    arrivals, kept = times + delays.astype(np.int64), np.ones(rows, bool)
    if "silent" in faults:
        kept &= (partitions != 2) | (np.abs(arrivals - 70 * MINUTE) > pick(6, 12) * MINUTE)
    if "dead" in faults:
        kept &= (partitions != 0) | (arrivals < 95 * MINUTE)
    if "fast" in faults:
        times = times + ((devices == 7) & (times > 50 * MINUTE)) * 13 * MINUTE
    if "strays" in faults:
        times[random.integers(0, rows, pick(1, 3))] += 400 * 24 * HOUR
    order = np.lexsort((arrivals, partitions * ("dumped" in faults)))
    order = order[kept[order]]
    times, arrivals, partitions = START + times[order], START + arrivals[order], partitions[order]

    options = pick({}, *[{"arrival": "arrival"}] * 3) | pick({}, {}, {"watermark_interval": pick("200ms", "5s")})
    types = [TIME, TIME]
    if "unit" in faults:
        types, options["time_unit"] = [pa.int64()] * 2, pick(None, "us")
    elif "zone" in faults:
        types[0], times = pa.timestamp("ms"), times + pick(-5, 2) * HOUR
    if "zeros" in faults:
        times[random.integers(0, len(times), 12)] = 0
    is_null = (random.random(len(times)) < 0.003) & ("nulls" in faults)
    columns = {"ts": pa.array(times, types[0], mask=is_null), "arrival": pa.array(arrivals, types[1])}
    log = pa.table(columns | {"partition": partitions, "device": devices[order]})

    if random.random() < 0.7:
        options |= {"partition": "partition", "known_partitions": pick(None, None, "scan", [0, 1, 2, 3])}
        options |= pick({}, {}, {}, {"idle_after": pick("20s", "1h")}, {"max_hold": "2m"})
    job = Job(
        time="ts",
        key=pick(None, "device"),
        window=pick("tumbling(1m)", "tumbling(10s)", "sliding(3m, 1m)", "session(40s)"),
        watermark=pick("monotonic()", "bounded(10s)", "bounded(10s)", "bounded(6m)", "percentile(99%)", "never()"),
        allowed_lateness=pick(0, 0, "30s"),
        emit=pick("final", "updates"),
        confirm_rows=pick(1, 1, 1, 2),
        **options,
    )
    return Case(job, log, faults, np.where(is_null, np.nan, times), arrivals, partitions)


def real_run(job, log):
    """Return a run's late rows, rejected rows and mean wait in seconds, or None if the run stops."""
    try:
        result = job.replace(emit="updates").run(log, threads=1)
    except InputError:
        return None
    windows = result.windows
    ends, clocks = (
        windows[name].cast(pa.int64()).to_numpy() / {"s": 1, "ms": 1e3, "us": 1e6}[windows[name].type.unit]
        for name in ("window_end", "_fired_at")
    )
    counts = (windows["_firing"].to_numpy() == "on_time") & (
        windows["_watermark"].is_valid().to_numpy() | (ends <= clocks)
    )
    has_wait = counts.any() and str(job.watermark) != "never()"
    return result.stats.late, result.stats.rejected, float(np.mean((clocks - ends)[counts])) if has_wait else None
