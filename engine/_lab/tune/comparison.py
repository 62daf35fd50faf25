"""Holds the results of `tune` as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.types import FLOAT64, INT64
from engine._lab.doctor.findings import Finding
from engine._lab.outcome import Outcome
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
STRETCH_SCHEMA = pa.schema(
    {"first_row": INT64, "rows": INT64, "strategy": pa.string(), "late": INT64, "late_share": FLOAT64}
)


@dataclass(frozen=True)
class Traces:
    """The summary and charts need this data beyond the tables. Times are in seconds, and NaN where there is none."""

    job: Options
    rows: dict[str, dict[str, Any]]
    """Every strategy that was tried has a row like those of the table here, even if nobody asked for it."""
    bound_waits: dict[float, float]
    """This maps each delay of `bounded` that was run to its mean wait."""
    clocks: NDArray[np.float64]
    watermarks: list[tuple[Strategy, NDArray[np.float64]]]
    """The table's strategies, the recommendation and its bound each have a watermark at each of `clocks`."""
    delays: NDArray[np.float64]
    """The delays of an even sample of the rows."""
    labels: Mapping[str, str] | None = None
    """This maps the text of each strategy to the name under which it is shown for the engine."""
    by_row: bool = False
    """Whether each row is judged by its own time, so that the log has no windows to report on."""
    filters_after_watermarks: bool = False


@dataclass(frozen=True)
class Grounds:
    """The summary explains the recommendation with these facts."""

    closest: Strategy
    """This is the recommendation or, if there is none, the strategy that comes closest to the limits."""
    bound: Strategy
    """The settings for Flink and Spark use this fixed bound."""
    right: Strategy | None
    """This bound gets 99% of the windows right."""
    most_wrong: int | None
    most_wait: float | None
    has_tried_keys: bool
    smallest: Strategy | None = None
    """This is the smallest fixed bound, rounded up for display."""
    own: Strategy | None = None
    """This is the job's own strategy, if it was run."""
    keeps_each_half: bool = True
    may_trade_for_lateness: bool = True


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison:
    """A comparison tells how each strategy did on a log."""

    job: Any = None
    """This is the job, join or flow with all that `tune` recommends. It is None if nothing keeps the limits."""
    changes: dict[str, Any] = field(default_factory=dict)
    """These arguments for `replace` turn the options of the log as they were given into those of `job`."""
    before: Outcome | None = None
    """The job as it was given had this outcome. It is None if that job stops with an error, or if `job` is None."""
    after: Outcome | None = None
    """`job` had this outcome."""
    findings: Sequence[Finding] = ()
    """The check found these faults in the log. The `fix` and `options` of each say what `tune` did about it."""
    stretches: pa.Table | None = None
    """This table has the loss in each tenth of the log, under a choice that did not see that tenth."""
    caveats: Sequence[str] = ()
    """These sentences say if the log is too short, or if a few stalls decide the delay."""
    engine: str = "floodmark"
    """The advice is for this engine, which is also a key of `settings`."""
    table: pa.Table
    """The table has a row for each strategy. Waits are in seconds."""
    curve: pa.Table
    """The curve gives the rows that `bounded(delay)` loses. Each count holds up to the next delay listed."""
    smallest_bound: Bounded | None
    """This is the least bound that loses at most `max_loss`, or None if its delay would exceed 292 years."""
    recommended: Strategy | None
    """This strategy waits least within the limits, with `max_loss` applied to each half. None means that none fits."""
    per_key: Mapping[str, Any] | None = None
    """If per-key watermarks need a far shorter delay, this holds their `options`, `late_share` and `wait_mean`."""
    settings: Mapping[str, str]
    """Text to paste: `floodmark` has the `changes`, and `flink`, `flink_sql` and `spark` a bound, if they apply."""
    holdout: pa.Table
    """The holdout shows how the first half's recommendation and smallest bound do on each half of the log."""
    max_loss: float
    rows: int
    """This many rows passed `where`. Shares of rows are relative to this number."""
    windows: int
    """The exact answer has this many windows."""
    clock: str
    """Waits are measured on this clock: "arrival", or "event time" when the job has no `arrival`."""
    _traces: Traces
    _grounds: Grounds

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle. The tuning of an earlier release lists no changes."""
        vars(self).update({"changes": {}} | state)

    @property
    def loss_range(self) -> tuple[float, float] | None:
        """Return the least and the greatest late share among `stretches`, or None for a log with no rows."""
        if self.stretches is None or not len(self.stretches):
            return None
        shares = self.stretches["late_share"].to_numpy()
        return float(shares.min()), float(shares.max())


def traces_of(comparison: Comparison) -> Traces:
    return comparison._traces


def grounds_of(comparison: Comparison) -> Grounds:
    return comparison._grounds
