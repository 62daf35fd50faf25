"""Says how far a recommendation can be trusted on rows that are yet to come."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from engine._api.wording import counted, share, span
from engine._lab.tune.comparison import STRETCH_SCHEMA
from engine._lab.tune.survey import CELLS, STRETCHES, Survey, most_late
from engine._lab.tune.trial import Trial
from engine._spec.options import Options
from engine._spec.windows import Session, stride_of

_ENOUGH_LATE_ROWS = 100
"""Even if rows were late independently, a count below this would vary by over a tenth by chance."""
_ENOUGH_WINDOW_ENDS, _ENOUGH_DELAYS = 20, 10
_FEW_BURSTS, _SHARE_IN_BURSTS, _CELLS_IN_BURSTS = 5, 0.75, CELLS // 20


def stretches_of(survey: Survey, picks: Sequence[Trial]) -> pa.Table:
    """Tabulate the loss in each stretch under what the other half of the log picks. `picks` has each half's."""
    rows = []
    for number, (start, count) in enumerate(zip(survey.stretch_starts, survey.counted_by_stretch, strict=True)):
        trial = picks[1 if number < STRETCHES // 2 else 0]
        if count:
            late = trial.late[number]
            own = {"first_row": start, "rows": count, "late": late, "late_share": late / count}
            rows.append(own | {"strategy": str(trial.strategy)})
    return pa.Table.from_pylist(rows, STRETCH_SCHEMA)


def caveats_of(survey: Survey, job: Options, *, by_row: bool) -> list[str]:
    """Return a sentence if the log is too short to trust, and one if a few stalls decide the delay."""
    if not survey.counted:
        return ["The log is too short to be sure: it has no row to count, so nothing supports this watermark."]
    tick, window = survey.timing.tick, job.window
    ends = np.inf if by_row or isinstance(window, Session) else survey.clock_span * tick // stride_of(window)
    return [*_too_short(survey, ends), *_few_stalls(survey, ends)]


def _too_short(survey: Survey, window_ends: float) -> list[str]:
    allowed, seconds = most_late(survey.max_loss, survey.counted), survey.clock_span * survey.timing.tick / 1e9
    reasons = []
    if survey.max_loss and allowed < _ENOUGH_LATE_ROWS:
        reasons.append(
            f"A limit of {share(survey.max_loss)} allows only {counted(allowed, 'late row')}, so chance decides much. "
            f"Tune on at least {_ENOUGH_LATE_ROWS / survey.max_loss:,.0f} rows."
        )
    if window_ends < _ENOUGH_WINDOW_ENDS:
        reasons.append(
            f"The log's {span(seconds)} hold only about {counted(window_ends, 'window end')}, and rows are lost only "
            "around those."
        )
    elif survey.clock_span < _ENOUGH_DELAYS * (survey.safe_delay() or 0):
        reasons.append(f"The log spans only {span(seconds)}, so it cannot show delays much longer than the bound.")
    return [" ".join(["The log is too short to be sure.", *reasons])] if reasons else []


def _few_stalls(survey: Survey, window_ends: float) -> list[str]:
    """Look at the rows that the longest failing round delay loses, since they alone force the bound up."""
    late, allowed = survey.late_by_cell(), survey.allowed_by_half
    halves = late.reshape(len(late), 2, -1).sum(axis=2)
    failing = np.flatnonzero((halves > allowed).any(axis=1))
    if not len(failing):
        return []
    deciding = late[failing[-1]]
    fullest = np.argsort(-deciding, kind="stable")
    needed = int(np.searchsorted(np.cumsum(deciding[fullest]), _SHARE_IN_BURSTS * deciding.sum())) + 1
    cells = np.sort(fullest[:needed])
    bursts = 1 + int(np.count_nonzero(np.diff(cells) > 1))
    # Rows are lost only around the ends of windows, so a log with few of those has bursts without any stall.
    if bursts > _FEW_BURSTS or needed > _CELLS_IN_BURSTS or window_ends < 4 * bursts:
        return []
    delay = span(int(survey.round_delays[failing[-1]]) * survey.timing.tick / 1e9)
    if deciding.sum() < 2 * bursts:  # Lone stragglers are no sign of a stall.
        return [f"A few rows decide the delay: {delay} covers all but {counted(deciding.sum(), 'row')}."]
    return [
        f"A few stalls decide the delay: of the {counted(deciding.sum(), 'row')} that a delay of {delay} does not "
        f"cover, {deciding[cells].sum() / deciding.sum():.0%} came in {counted(bursts, 'burst')}. One longer stall "
        "would lose far more than the limit."
    ]
