"""What `tune` found, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.types import FLOAT64, INT64
from engine._spec.options import Options
from engine._spec.watermarks import Bounded, Strategy

TABLE_SCHEMA = pa.schema(
    {
        "strategy": pa.string(),
        "late": INT64,
        "late_share": FLOAT64,
        "wrong_windows": INT64,
        "missing_windows": INT64,
        "worst_error": FLOAT64,
        "wait_mean": FLOAT64,
        "wait_median": FLOAT64,
        "wait_p99": FLOAT64,
        "refirings": INT64,
        "peak_open_windows": INT64,
        "peak_state_bytes": INT64,
        "rows_per_second": FLOAT64,
    }
)
HOLDOUT_SCHEMA = pa.schema(
    {"strategy": pa.string()}
    | {f"{half}_{name}": FLOAT64 for half in ("first", "second") for name in ("late_share", "wait_mean")}
)


@dataclass(frozen=True)
class Traces:
    """What the summary and the charts need beyond the tables. Times are in seconds, and NaN where there is none."""

    job: Options
    rows: dict[str, dict[str, Any]]
    """As in the table, by strategy, with those that were tried but not asked for."""
    bound_waits: dict[float, float]
    """The mean wait at each delay of `bounded` that was run."""
    clocks: NDArray[np.float64]
    watermarks: list[tuple[Strategy, NDArray[np.float64]]]
    """At each of `clocks`, for each row of the table and then the recommendation and its bound."""
    delays: NDArray[np.float64]
    """Of a sample of the rows."""


@dataclass(frozen=True)
class Grounds:
    """What the summary needs in order to give reasons."""

    closest: Strategy
    """The recommendation or, if there is none, what comes closest."""
    bound: Strategy
    """The one that is given for other engines."""
    right: Strategy | None
    """A bound that gets 99% of the windows right."""
    most_wrong: int | None
    most_wait: float | None
    has_tried_keys: bool
    holdups: NDArray[np.float64]
    """The seconds by which partitions held the watermark back, at some rows."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison:
    """How each strategy did on a log."""

    table: pa.Table
    """A row for each strategy. Waits are in seconds."""
    curve: pa.Table
    """The rows that `bounded(delay)` loses. The count holds up to the next delay listed."""
    smallest_bound: Bounded | None
    """The least delay that loses at most `max_loss`; None if that is past the longest duration, 292 years."""
    recommended: Strategy | None
    """What waits least and keeps the limits, `max_loss` on each half of the log. None if the others cannot be kept."""
    per_key: Mapping[str, Any] | None = None
    """If a watermark for each key needs a far shorter delay: its `options`, `late_share` and `wait_mean`."""
    settings: Mapping[str, str]
    """Lines to paste: `floodmark` for the recommendation, and `flink` and `spark` for a bound, where they apply."""
    holdout: pa.Table
    """What the first half of the log recommends, and its smallest bound, on each half."""
    max_loss: float
    rows: int
    """The rows that `where` let through, of which shares are taken."""
    windows: int
    """The windows of the exact answer."""
    clock: str
    """What waits are measured on: "arrival", or "event time" when the job has no `arrival`."""
    _traces: Traces
    _grounds: Grounds


def traces_of(comparison: Comparison) -> Traces:
    return comparison._traces


def grounds_of(comparison: Comparison) -> Grounds:
    return comparison._grounds
