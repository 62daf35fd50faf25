"""A report's charts and words rest on a `History`, which holds none of the replay's state."""

from dataclasses import dataclass

import numpy as np

from engine._arrow.arrays import Int64s
from engine._lab.doctor.checks.stalls import long_stalls
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.vitals import Floats
from engine._plan.timing import END, UNSET
from engine._spec.options import Options


@dataclass(frozen=True, kw_only=True)
class History:
    """A history has one entry for each sampled row. Times are seconds since the epoch, or NaN."""

    job: Options
    partitioned: bool
    zoned: bool
    clocks: Floats
    rows: Int64s
    watermarks: Floats
    marks: Floats
    """Each of the first partitions has a column of its watermarks."""
    late: Int64s
    late_rows: int
    stalls: list[tuple[float, float]]
    states: Floats
    """Each row holds the clock, the rows so far and the bytes of state after a sampled batch."""
    name: str = ""
    """Only the log of a join or a flow has a name."""
    has_checkpoint: bool = False
    is_all_filtered: bool = False
    is_exact: bool = True
    """See `StandIn.is_exact`."""


def history_of(evidence: Evidence, *, has_checkpoint: bool) -> History:
    def seconds(ticks: Int64s) -> Floats:
        return np.where((ticks > UNSET) & (ticks < END), ticks / evidence.second, np.nan)

    moments, stalls = evidence.moments, long_stalls(evidence)
    states = np.array(evidence.seen.series.states, np.int64).reshape(-1, 3)
    return History(
        job=evidence.job,
        partitioned=evidence.partitioned,
        zoned=evidence.timing.zone is not None,
        clocks=seconds(moments["clock"]),
        rows=moments["row"] + 1,
        watermarks=np.where(evidence.seen.shadowed, np.nan, seconds(moments["watermark"])),
        marks=seconds(evidence.marks),
        late=evidence.late_so_far,
        late_rows=evidence.stats.late,
        stalls=list(zip(seconds(stalls["start"]).tolist(), seconds(stalls["end"]).tolist(), strict=True)),
        states=np.column_stack([seconds(states[:, 0]), states[:, 1:]]),
        name=evidence.seen.subject.name,
        has_checkpoint=has_checkpoint,
        is_all_filtered=0 < evidence.stats.rows == evidence.stats.filtered,
        is_exact=evidence.seen.subject.stand_in.is_exact,
    )
