"""A profile describes a log's times and partitions, whether or not they are healthy."""

from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._lab.doctor.disorder import quantile
from engine._lab.doctor.evidence import Evidence

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1}


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A profile gives durations in seconds. Its percentiles are at most 3.2 % too high."""

    rows: int
    start: datetime | None
    end: datetime | None
    span: float
    out_of_order: float
    """This share of the rows has an event time below that of an earlier row."""
    delays: dict[str, float]
    """Percentiles of arrival time minus event time. Without arrival times, they equal `lags`."""
    lags: dict[str, float]
    """Percentiles of how far a row is behind the highest earlier time of its partition."""
    partitions: pa.Table = field(repr=False)
    """The columns are `partition`, `rows`, `rate` a second, mean `lag` behind the clock, `longest_silence` and `held`,
    which is the share of the clock's time for which the partition had the lowest watermark."""


def profile_of(evidence: Evidence) -> Profile:
    seen, second, rows = evidence.seen, evidence.second, evidence.partition_rows

    def percentiles(histogram: Int64s) -> dict[str, float]:
        return {name: quantile(histogram, share) / second for name, share in _PERCENTILES.items()}

    extent = max(seen.highest - seen.lowest, 0) / second
    # Percentiles are rounded up, but no row can be further behind than the log is long.
    lags = {name: min(value, extent) for name, value in percentiles(seen.disorder.lags).items()}
    time, span = seen.time, evidence.clock_span
    partitions = {
        "partition": time.names(),
        "rows": np.ascontiguousarray(rows),
        "rate": pa.array(rows * (second / max(span, 1)), mask=np.full(len(rows), not span)),
        "lag": pa.array(evidence.lag_sums / np.maximum(rows, 1) / second, mask=rows == 0),
        "longest_silence": evidence.longest_silences / second,
        "held": evidence.paces["held"] / float(max(span, 1)),
    }
    return Profile(
        rows=evidence.stats.rows,
        start=evidence.timing.datetime(seen.lowest),
        end=evidence.timing.datetime(seen.highest),
        span=extent,
        out_of_order=evidence.stats.out_of_order / max(evidence.rows, 1),
        delays=lags if evidence.job.arrival is None else percentiles(seen.disorder.delays),
        lags=lags,
        partitions=pa.table(partitions),
    )
