"""What `tune` gives back."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._spec.options import Options
from engine._spec.watermarks import Bounded, Strategy

_COUNT, _REAL = pa.int64(), pa.float64()
TABLE_SCHEMA = pa.schema(
    {
        "strategy": pa.string(),
        "late": _COUNT,
        "late_share": _REAL,
        "wrong_windows": _COUNT,
        "missing_windows": _COUNT,
        "worst_error": _REAL,
        "wait_mean": _REAL,
        "wait_median": _REAL,
        "wait_p99": _REAL,
        "refirings": _COUNT,
        "peak_open_windows": _COUNT,
        "peak_state_bytes": _COUNT,
        "rows_per_second": _REAL,
    }
)
HOLDOUT_SCHEMA = pa.schema(
    {"strategy": pa.string()}
    | {f"{half}_{name}": _REAL for half in ("first", "second") for name in ("late_share", "wait_mean")}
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
    watermarks: list[NDArray[np.float64]]
    """At each of `clocks`, for each row of the table."""
    delays: NDArray[np.float64]
    """Of a sample of the rows."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tuning:
    """How each strategy did on a log. Printing it gives the table and the recommendation."""

    table: pa.Table
    """A row for each strategy. Waits are in seconds."""
    curve: pa.Table
    """The rows that `bounded(delay)` loses. The count holds up to the next delay listed."""
    smallest_bound: Bounded | None
    """The least delay that loses at most `max_loss`; None if that is past the longest duration, 292 years."""
    recommended: Strategy
    """Of the table's strategies and `smallest_bound`, the one with the least mean wait within `max_loss`."""
    settings: Mapping[str, str]
    """Lines to paste: `floodmark` for the recommendation, and `flink` and `spark` for the bound."""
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

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that works offline. It needs the extra `report`."""
        from engine._lab.report import require_extra

        require_extra()
        from engine._lab.tune.page import write_report

        write_report(self, path)

    def __str__(self) -> str:
        from rich.console import Console

        from engine._lab.tune.summary import print_summary

        text = io.StringIO()
        print_summary(self, Console(file=text, width=1000, force_jupyter=False, color_system=None))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<Tuning: {len(self.table)} strategies over {self.rows:,} rows; recommended {self.recommended}>"
