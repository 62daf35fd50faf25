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
    """These arguments for `replace` turn the options that you gave into those of `job`."""
    before: Outcome | None = None
    """The job as it was given had this outcome. It is None if that job stops with an error, or if `job` is None."""
    after: Outcome | None = None
    """`job` had this outcome."""
    findings: Sequence[Finding] = ()
    """The check found these faults in the log. The `fix` and `options` of each say what `tune` did about it."""
    stretches: pa.Table | None = None
    """This table has the loss in each tenth of the log, under a choice that did not see that tenth.

    Its columns are `first_row`, `rows`, `strategy`, `late` and `late_share`.
    """
    caveats: Sequence[str] = ()
    """These sentences say if the log is too short, or if a few stalls decide the delay."""
    engine: str = "floodmark"
    """The advice is for this engine, which is also a key of `settings`."""
    table: pa.Table
    """The table has a row for each strategy, which was run with the other options of `job`. Its columns are these:

    - `late` and `late_share` are what a run with that strategy counts.
    - `wrong_windows` counts the windows of the exact answer that lack some of their rows, and `missing_windows` those
      that lack all. A session that comes out in pieces is wrong.
    - `worst_error` is the largest share of its rows that a window lacks. For a session, its largest piece counts.
    - `wait_mean`, `wait_median` and `wait_p99` are the seconds on the clock from a window's end to its on-time firing.
      A window that has ended but not fired when the log ends counts with its wait until then.
    - `refirings` counts the firings within `allowed_lateness`.
    - `peak_open_windows` and `peak_state_bytes` are as under `emit="updates"`, and the bytes include a count that
      `tune` adds to each window. From 32,768 rows on they may be estimates: expect the windows within a tenth, and the
      bytes within a half.
    - `rows_per_second` is a rough figure for one thread, without the reading.
    """
    curve: pa.Table
    """The curve has the `delay`, `late` and `late_share` of `bounded`, at each delay where the count falls.

    For sessions, the rows are the delays that were tried. Past 262,144 rows, the shorter delays are listed 0.2 % apart.
    Every count is exact.
    """
    smallest_bound: Bounded | None
    """This is the least bound that loses at most `max_loss`, or None if its delay would exceed 292 years."""
    recommended: Strategy | None
    """This strategy waits least within the limits, with `max_loss` applied to each half. None means that none fits."""
    per_key: Mapping[str, Any] | None = None
    """If a watermark for each key needs half the delay or less, this has its `options`, `late_share` and `wait_mean`.

    That is tried for a keyed job, when you name no strategies.
    """
    settings: Mapping[str, str]
    """This is text to paste. `floodmark` has the changes as TOML, and `flink`, `flink_sql` and `spark` the best bound.

    Only the text for `engine` has been replayed under that engine's rules. Spark's is left out for partitions and for
    cumulative and calendar windows, and all three are left out for `watermark_per`.
    """
    holdout: pa.Table
    """The holdout has what the first half of the log picks with no headroom, and that half's smallest bound.

    Each comes with its loss and its mean wait on each half.
    """
    max_loss: float
    """This share of the rows was allowed to be late."""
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
        """This is the least and the greatest late share among `stretches`, or None for a log with no rows."""
        if self.stretches is None or not len(self.stretches):
            return None
        shares = self.stretches["late_share"].to_numpy()
        return float(shares.min()), float(shares.max())


def traces_of(comparison: Comparison) -> Traces:
    return comparison._traces


def grounds_of(comparison: Comparison) -> Grounds:
    return comparison._grounds
