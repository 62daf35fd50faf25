"""The four vital signs are the watermark's lag and rate, the late share, and the spread between partitions."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine._lab.doctor.evidence import Evidence, distance
from engine._plan.timing import UNSET

Floats = NDArray[np.float64]
_LEAST_RATE_SECONDS = 60
_LATE_STRETCHES = 64


@dataclass(frozen=True)
class Vital:
    """A `Vital` compares one vital sign with its limit. Durations are in seconds."""

    value: float | None
    """The late share covers the whole log. Any other sign gives its worst value that lasted for 5% of the log."""
    limit: float
    """The limit includes an allowance for the job's delay and the log's pace."""
    healthy: bool
    series: Floats = field(repr=False, compare=False)
    """The series holds the sign's value at each sampled row, or NaN."""


def vitals_of(evidence: Evidence) -> dict[str, Vital]:
    moments, second, limits = evidence.moments, evidence.second, evidence.limits
    clocks, watermarks = moments["clock"], moments["watermark"]
    known = (clocks != UNSET) & (watermarks != UNSET) & (not evidence.seen.shadowed)
    lags = np.where(known, distance(watermarks, clocks) / second, np.nan)
    spreads = np.where(moments["lowest"] != UNSET, distance(moments["lowest"], moments["highest"]) / second, np.nan)

    # A healthy watermark rises in steps, and would break the limit if its rate were taken over a shorter period.
    allowance = evidence.slack + evidence.delay + evidence.chosen_wait
    period = max(_LEAST_RATE_SECONDS * second, allowance / max(1 - limits.rate, 0.01))
    before = clocks.astype(float).searchsorted(clocks.astype(float) - period, "right") - 1
    gained, passed = distance(watermarks[before], watermarks), distance(clocks[before], clocks)
    rates = np.where(known & (before >= 0) & known[before], gained / np.maximum(passed, 1), np.nan)

    before = np.maximum(np.arange(len(moments)) - max(len(moments) // _LATE_STRETCHES, 1), 0)
    rows = moments["row"] - moments["row"][before]
    late = np.where(rows > 0, (evidence.late_so_far - evidence.late_so_far[before]) / np.maximum(rows, 1), np.nan)
    return {
        "watermark_lag": _at_most(lags, evidence.lag_limit / second),
        "watermark_rate": _at_least(rates, limits.rate),
        "late_share": Vital(evidence.stats.late_share, limits.late, not evidence.loses_rows, late),
        "partition_spread": _at_most(spreads, (evidence.spread_limit + evidence.chosen_wait) / second),
    }


def _worst(series: Floats, share: float) -> float | None:
    known = series[~np.isnan(series)]
    return float(np.quantile(known, share, method="nearest")) if len(known) else None


def _at_most(series: Floats, limit: float) -> Vital:
    value = _worst(series, 0.95)
    return Vital(value, limit, value is None or value <= limit, series)


def _at_least(series: Floats, limit: float) -> Vital:
    value = _worst(series, 0.05)
    return Vital(value, limit, value is None or value >= limit, series)
