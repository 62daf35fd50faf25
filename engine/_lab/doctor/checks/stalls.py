"""The checks `idle-partition`, `slow-partition` and `watermark-stall` find what holds the watermark back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine._api.wording import counted
from engine._lab.doctor.disorder import quantile
from engine._lab.doctor.evidence import Evidence, distance
from engine._lab.doctor.findings import Finding, finding
from engine._plan.timing import UNSET
from engine._spec.quantities import Duration
from engine._spec.watermarks import Hindsight, Punctuated
from engine._spec.windows import Session

_NAMED = 3
_SLOW_FOR_SHARE = 0.05
_FLOW_SHARE = 0.3


def long_stalls(evidence: Evidence) -> NDArray[np.void]:
    """Return the stalls past the lag limit, except those with only a trickle of old rows, as at the end of a log."""
    stalls = evidence.stalls[:0] if isinstance(evidence.job.watermark, Hindsight) else evidence.stalls
    others_moved = distance(stalls["watermark"], stalls["highest"]) - evidence.delay >= stalls["length"] / 2
    flowed = stalls["rows"] >= _FLOW_SHARE * evidence.rows * (stalls["length"] / max(float(evidence.clock_span), 1))
    long: NDArray[np.void] = stalls[(stalls["length"] > evidence.lag_limit) & (others_moved | flowed)]
    return long


def held_back(evidence: Evidence, some_ran_ahead: bool) -> Iterator[Finding]:
    """Report idle partitions, slow partitions and other stalls. `some_ran_ahead` says that some times are too high."""
    if isinstance(evidence.job.watermark, Hindsight):
        return
    stalls, slow = long_stalls(evidence), _slow_partitions(evidence, some_ran_ahead)
    silent = (2 * stalls["silence"] >= stalls["length"]) & (stalls["holder"] >= 0) & evidence.partitioned
    # A slow partition is also slow to begin.
    trails = np.array([slow[holder][0] if holder in slow else 0 for holder in stalls["holder"].tolist()])
    by_slow = (trails > 0) & (~silent | (stalls["length"] < 1.5 * trails))
    found = [*_idle_findings(evidence, stalls[silent & ~by_slow]), *_slow_findings(evidence, slow)]
    yield from found
    others = stalls[~silent & ~by_slow]
    if len(others) and not some_ran_ahead:
        yield _stall_finding(evidence, others)
    elif not found and not some_ran_ahead:
        yield from _falling_behind(evidence)


def _describe_stall(evidence: Evidence, stall: Any) -> str:
    until = evidence.at(stall["end"]) if stall["ended"] else "the end"
    since = f"from {evidence.at(stall['start'])} to {until}"
    if evidence.seen.shadowed:
        return f"A watermark would have stood still for {evidence.long(stall['end'] - stall['start'])}, {since}."
    level = "unset" if stall["watermark"] == UNSET else f"at {evidence.at(stall['watermark'])}"
    text = (
        f"The watermark stayed {level} for {evidence.long(stall['end'] - stall['start'])}, {since} on the clock, "
        f"while {counted(stall['rows'], 'row')} came"
    )
    windows = _windows_due(evidence, stall)
    return f"{text} and about {counted(windows, 'window')} of each key fell due." if windows else f"{text}."


def _windows_due(evidence: Evidence, stall: Any) -> int:
    window: Any = evidence.job.window
    if isinstance(window, Session) or evidence.seen.subject.by_row:
        return 0
    period = evidence.timing.span(getattr(window, "slide", None) or getattr(window, "step", None))
    return round(int(stall["end"] - stall["start"]) / (period or evidence.window_size))


def _is_error(evidence: Evidence, stall: Any) -> bool:
    return not evidence.seen.shadowed and (not stall["ended"] or stall["length"] > evidence.window_size)


def _idle_findings(evidence: Evidence, stalls: NDArray[np.void]) -> Iterator[Finding]:
    idle_after, absent = evidence.idle_after, np.flatnonzero(evidence.partition_rows == 0)
    if not len(stalls) and len(absent) and evidence.moments["watermark"][-1] == UNSET and evidence.clock_span:
        # However short the log, a partition that never sends keeps every window from firing.
        time = evidence.seen.time
        stalls = np.zeros(1, stalls.dtype)
        stalls["start"], stalls["end"], stalls["length"] = time.first_clock, time.clock, evidence.clock_span
        stalls["watermark"], stalls["rows"], stalls["holder"] = UNSET, evidence.rows, absent[0]
    if not len(stalls):
        return
    worst = stalls[0]
    holder = int(worst["holder"])
    if evidence.partition_rows[holder]:
        message = f"{evidence.partition(holder)} was silent for {evidence.long(evidence.longest_silences[holder])}. "
    else:
        usable = " that the job could use" if evidence.rows < evidence.stats.rows else ""
        message = f"{evidence.partition(holder)} is among the known_partitions, and never sent a row{usable}. "
    message += _describe_stall(evidence, worst)
    if len(stalls) > 1:
        message += f" Silence stopped it for long at least {counted(len(stalls) - 1, 'more time')}."
    quiet = np.flatnonzero(evidence.longest_silences > evidence.lag_limit)
    others = [each for each in dict.fromkeys([*stalls["holder"].tolist(), *absent, *quiet]) if each != holder]
    if others:
        message += f" Also silent for long: {_name_partitions(evidence, others)}."
    advice = "Rows that it sends on its return may then be late."
    if evidence.job.arrival is None:
        advice += " Silence is measured in event time until arrival is set."
    idle_after = min(idle_after, evidence.rounded(worst["length"] / 2, down=True))
    yield finding("idle-partition", _is_error(evidence, worst), message, advice, idle_after=idle_after)


def patient_idleness(evidence: Evidence) -> Duration | None:
    """Return an `idle_after` that outlasts every silence from which a partition returned, if one has lasted longer."""
    returned = evidence.paces["silence"].max(initial=0)
    idle_after = evidence.rounded(1.2 * returned)
    is_useful = evidence.timing.span(idle_after) < evidence.longest_silences.max(initial=0)
    return idle_after if is_useful and idle_after > evidence.idle_after else None


def _name_partitions(evidence: Evidence, numbers: list[int]) -> str:
    more = f" and {len(numbers) - _NAMED:,} more" if len(numbers) > _NAMED else ""
    return ", ".join(map(evidence.partition, numbers[:_NAMED])) + more


def _slow_partitions(evidence: Evidence, some_ran_ahead: bool) -> dict[int, tuple[float, float, int]]:
    """Map each slow partition, worst first, to its lag, its share of the time, and the clock when it began to lag."""
    moments = evidence.moments
    if not evidence.partitioned or len(moments) < 3:
        return {}
    # If one partition has run ahead, lags are measured from the median partition.
    ahead = np.sort(evidence.marks)[:, evidence.marks.shape[1] // 2] if some_ran_ahead else moments["highest"]
    trails = distance(moments["lowest"], ahead) - moments["silence"]
    slow = (trails > evidence.spread_limit) & (moments["lowest"] != UNSET) & (moments["holder"] >= 0)
    if some_ran_ahead:
        slow &= evidence.marks.shape[1] > 2
    if evidence.job.max_hold is not None:
        slow &= trails < evidence.timing.span(evidence.job.max_hold)
    weights = np.diff(np.maximum(moments["clock"], evidence.seen.time.first_clock).astype(float), prepend=np.nan)
    weights[0] = 0
    weights = np.minimum(weights, np.quantile(weights, 0.99, method="lower"))
    stalled = np.isin(moments["holder"], long_stalls(evidence)["holder"])
    slow_time = weights[slow].sum()
    if not slow_time or (slow_time < _SLOW_FOR_SHARE * weights.sum() and not (slow & stalled).any()):
        return {}
    found = {}
    for holder in np.unique(moments["holder"][slow & (weights > 0)]).tolist():
        own = slow & (moments["holder"] == holder)
        found[holder] = float(np.median(trails[own])), weights[own].sum() / weights.sum(), int(moments["clock"][own][0])
    if sum(share for _, share, _ in found.values()) < _SLOW_FOR_SHARE:
        # Catching up after a silence is brief, and is not slowness.
        silent = long_stalls(evidence)
        silent = silent["holder"][2 * silent["silence"] >= silent["length"]]
        found = {holder: each for holder, each in found.items() if holder not in silent}
    return dict(sorted(found.items(), key=lambda item: -item[1][0] * item[1][1]))


def _slow_findings(evidence: Evidence, slow: dict[int, tuple[float, float, int]]) -> Iterator[Finding]:
    if not slow:
        return
    (holder, (trail, share, since)), *others = slow.items()
    effect = "a watermark would wait" if evidence.seen.shadowed else "the watermark waits"
    message = (
        f"{evidence.partition(holder)} trails the others by {evidence.long(trail)} or so, and is the lowest, for about "
        f"{share:.0%} of the time, from {evidence.at(since)}. In that time, {effect} for its "
        f"{evidence.share(evidence.partition_rows[holder])}."
    )
    if others:
        message += f" Also slow: {_name_partitions(evidence, [number for number, _ in others])}."
    advice = "Its rows are then late, unless allowed_lateness covers the rest. Better still, find what slows it."
    hold = evidence.rounded(evidence.spread_limit, down=True)
    yield finding("slow-partition", False, message, advice, max_hold=hold)


def _stall_finding(evidence: Evidence, stalls: NDArray[np.void]) -> Finding:
    worst, job = stalls[0], evidence.job
    message = _describe_stall(evidence, worst)
    if evidence.partitioned and worst["holder"] >= 0:
        silence = evidence.long(evidence.longest_silences[worst["holder"]])
        message += f" It was held by {evidence.partition(worst['holder'])}, whose longest silence is {silence}."
    if len(stalls) > 1:
        message += f" It stalled at least {counted(len(stalls) - 1, 'more time')}."
    is_error = _is_error(evidence, worst)
    if isinstance(job.watermark, Punctuated):
        message += f" No row raised {job.watermark.column!r} in that time."
        delay = evidence.rounded(quantile(evidence.seen.disorder.lags, 1 - evidence.limits.late / 2))
        advice = "That needs no marks. Or find why the source stopped sending them."
        return finding("watermark-stall", is_error, message, advice, watermark=f"bounded({delay})")
    if job.confirm_rows > 1:
        message += f" With confirm_rows={job.confirm_rows}, frequent old rows can hold the watermark back."
        return finding("watermark-stall", is_error, message, "Or reject old rows with valid_range.", confirm_rows=1)
    message += " The usual causes are a backlog, a replay, and a clock that has stopped."
    return finding("watermark-stall", is_error, message, **_follow_the_clock(evidence))


def _follow_the_clock(evidence: Evidence) -> dict[str, Any]:
    """Return the arguments of `finding` that advise a watermark which follows the clock."""
    if evidence.job.arrival is None:
        return {"advice": "Set arrival, if the log has such a column, and watermark='behind_clock(DELAY)'."}
    usual = 2 * quantile(evidence.seen.disorder.delays, 0.25)
    return {
        "advice": "The watermark then follows the clock, and rows that take longer than that are late.",
        "watermark": f"behind_clock({evidence.rounded(max(evidence.delay, usual, evidence.second))})",
    }


def _falling_behind(evidence: Evidence) -> Iterator[Finding]:
    """Report a watermark whose lag grows over the log, because event time advances more slowly than the clock."""
    moments = evidence.moments[(evidence.moments["watermark"] != UNSET) & (evidence.moments["clock"] != UNSET)]
    if len(moments) < 10 or evidence.job.arrival is None:
        return
    lags, tenth = distance(moments["watermark"], moments["clock"]), len(moments) // 10
    first, last = np.median(lags[:tenth]), np.median(lags[-tenth:])
    rate = 1 - (last - first) / max(0.9 * evidence.clock_span, 1)
    if last - first > evidence.lag_limit and rate < evidence.limits.rate:
        message = (
            f"Event time gains only {max(rate, 0):.2f} s for each second of the clock: the watermark's lag grows from "
            f"{evidence.long(first)} to {evidence.long(last)} by {evidence.at(moments['clock'][-1])}."
        )
        yield finding("watermark-stall", False, message, "The source is falling behind. No option makes it faster.")
