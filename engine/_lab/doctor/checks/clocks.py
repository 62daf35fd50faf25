"""The checks `zone-offset`, `clock-skew` and `future-outlier` find times that are plausible but wrong."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from engine._api.wording import counted
from engine._arrow.arrays import Int64s
from engine._lab.doctor.evidence import Evidence, distance
from engine._lab.doctor.findings import Finding, finding
from engine._times import zone_info

_HOUR = 3600
_OFFSETS = np.sort([*range(-14 * _HOUR, 14 * _HOUR + 1, _HOUR // 2), 20_700, 31_500, 45_900, -20_700])
_ZONES = (
    *(f"Etc/GMT{hours:+}" for hours in range(-14, 13) if hours),
    "UTC",
    *(f"Europe/{city}" for city in ("London", "Paris", "Athens")),
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Halifax", "St_Johns")),
    *(f"Asia/{city}" for city in ("Kolkata", "Tehran", "Kabul", "Kathmandu", "Yangon")),
    *(f"Australia/{city}" for city in ("Sydney", "Adelaide", "Darwin", "Eucla")),
    "Pacific/Auckland",
    "Pacific/Chatham",
)
_LEAST_SKEWED_ROWS = 10


def zone_offset(evidence: Evidence) -> Iterator[Finding]:
    """Report event times that differ from their arrival by a time zone's offset, in the log or in a partition."""
    sample = evidence.seen.sample
    if not evidence.has_arrivals:
        return
    ahead = distance(sample["arrival"], sample["time"]) / evidence.second
    if np.count_nonzero(np.abs(ahead) > 1500) < 3:
        return
    # A row may take five minutes to arrive, and a clock may be a minute fast.
    offsets = _OFFSETS[np.searchsorted((_OFFSETS[:-1] + _OFFSETS[1:]) / 2, ahead + 120)]
    fits = (np.abs(ahead + 120 - offsets) <= 180) & ((offsets > 0) | (-offsets * evidence.second > evidence.delay))
    fits &= offsets != 0
    shared = _shared_offset(ahead, offsets, fits)
    if shared is not None:
        yield _whole_log_finding(evidence, shared, sample["arrival"][fits], offsets[fits])
        return
    numbers, sizes = np.unique(sample["partition"], return_counts=True)
    fitting = np.bincount(numbers.searchsorted(sample["partition"]), fits)
    for number in numbers[(sizes >= 10) & (fitting >= 0.9 * sizes)][:3]:
        own = sample["partition"] == number
        shared = _shared_offset(ahead[own], offsets[own], fits[own])
        if shared is not None:
            message = _describe_offset(evidence, f"The event times of {evidence.partition(number)}", shared)
            message += f" That is {evidence.share(evidence.partition_rows[number])}."
            advice = "One time_zone serves all rows, so no option cures this. Make that source write UTC, or offsets."
            yield finding("zone-offset", shared > 0, message, advice)


def _shared_offset(ahead: NDArray[np.float64], offsets: Int64s, fits: NDArray[np.bool_]) -> int | None:
    """Return the commonest offset if most rows have it, or an hour's difference for summer time.

    Nearly all other rows must merely have taken longer to arrive, or come from a clock that is a little fast.
    """
    if len(fits) < 3 or fits.mean() < 0.5:
        return None
    values, counts = np.unique(offsets[fits], return_counts=True)
    common = int(values[counts.argmax()])
    same = fits & ((offsets == common) | (np.abs(offsets - common) == _HOUR))
    is_near = np.abs(ahead - common) < _HOUR / 3
    return common if same.mean() >= 0.5 and (same | is_near).mean() >= 0.9 else None


def _describe_offset(evidence: Evidence, whose: str, offset: int) -> str:
    hours = f"{abs(offset) / _HOUR:g} h"
    cause = "written in one zone and read in another" + ("" if offset > 0 else ", unless they really take that long")
    return f"{whose} are {hours} {'after' if offset > 0 else 'before'} their arrival: they look {cause}."


def _whole_log_finding(evidence: Evidence, offset: int, arrivals: Int64s, offsets: Int64s) -> Finding:
    message = _describe_offset(evidence, f"The times in {evidence.job.time!r}", offset)
    has_zone = {role: reader.has_instants for role, reader in evidence.timing.readers.items()}
    zone = None if has_zone["time"] or not has_zone["arrival"] else _zone_with(evidence, arrivals, offsets)
    if zone is not None:
        advice = "If the source changes to summer time, name its city's zone, such as 'Europe/Paris'."
        return finding("zone-offset", True, message, advice if zone.startswith("Etc") else "", time_zone=zone)
    advice = "time_zone cannot move one of these columns without the other. Make the source write its true offset."
    return finding("zone-offset", offset > 0, message, advice)


def _zone_with(evidence: Evidence, arrivals: Int64s, offsets: Int64s) -> str | None:
    """Return a zone whose offset differs from that of the job's zone as the times differ from their arrival."""
    picks = np.linspace(0, len(arrivals) - 1, 40).astype(int)
    if evidence.timing.datetime(int(arrivals.min())) is None or evidence.timing.datetime(int(arrivals.max())) is None:
        return None
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    instants = [epoch + timedelta(0, int(each) // evidence.second) for each in arrivals[picks]]

    def offsets_of(zone: str) -> NDArray[np.float64]:
        local = (each.astimezone(zone_info(zone)) for each in instants)
        return np.array([(each.utcoffset() or timedelta()).total_seconds() for each in local])

    wanted = offsets_of(evidence.job.time_zone or "UTC") + offsets[picks]
    return next((zone for zone in _ZONES if np.mean(offsets_of(zone) == wanted) >= 0.95), None)


def early_rows(evidence: Evidence) -> Iterator[Finding]:
    """Report rows whose event time is after their arrival: as a fast clock if they are many, or else as outliers."""
    early = evidence.seen.early
    if not early.total:
        return
    ahead, blamed = distance(early["arrival"], early["time"]), evidence.blame(early)
    tolerance, share = evidence.rounded(evidence.seen.tolerance), early.total / evidence.rows
    if (early.total >= _LEAST_SKEWED_ROWS and (blamed or share >= 0.001)) or (early.total > 1 and share > 0.3):
        message = (
            f"{evidence.share(early.total)}{f', from {blamed},' if blamed else ''} happened over "
            f"{evidence.long(evidence.seen.tolerance)} after they arrived, "
            f"typically by {evidence.long(np.median(ahead))} and by as much as {evidence.long(ahead.max())}. "
            f"The first is {evidence.place(early['row'][0], early['partition'][0])}, "
            f"which arrived at {evidence.at(early['arrival'][0])}.{_harm(evidence)}"
        )
        if share > 0.4:
            advice = "Set the clock of the source, or of whatever stamps arrivals. max_future would reject these rows."
            yield finding("clock-skew", evidence.loses_rows, message, advice)
        else:
            advice = "Those rows then go to `rejected`. To keep them, set that source's clock."
            yield finding("clock-skew", evidence.loses_rows, message, advice, max_future=tolerance)
        return
    harmless = max(evidence.timing.span(evidence.limits.lag), evidence.delay)
    far = np.flatnonzero(ahead > harmless)
    if len(far) and evidence.job.confirm_rows <= _longest_run(early["row"][far]):
        worst = far[ahead[far].argmax()]
        message = (
            f"{evidence.place(early['row'][worst], early['partition'][worst])} has the time "
            f"{evidence.at(early['time'][worst])}, {evidence.long(ahead[worst])} after it arrived."
            f"{_others(len(far) - 1)}{_harm(evidence)}"
        )
        limit = evidence.rounded(max(ahead[ahead <= harmless].max(initial=0), evidence.seen.tolerance))
        advice = "Such rows then go to `rejected`."
        yield finding("future-outlier", evidence.loses_rows, message, advice, max_future=limit)


def _longest_run(rows: Int64s) -> int:
    breaks = np.flatnonzero(np.diff(np.sort(rows), prepend=-2, append=-2) != 1)
    return int(np.diff(breaks).max())


def outliers(evidence: Evidence) -> Iterator[Finding]:
    """Report forward jumps in event time that later rows did not follow, and that normal disorder does not explain."""
    disorder = np.quantile(evidence.seen.sample["behind"], 0.9)
    found = evidence.outliers
    # Without arrival times, the outliers drive the clock, and so would pass for long silences.
    pace = evidence.rise if evidence.job.arrival is None else evidence.pace
    found = found[found["excess"] > max(evidence.delay, 3 * pace, 4 * disorder)]
    found = found[found["rows"] >= evidence.job.confirm_rows]
    if len(found):
        worst = found[0]
        message = (
            f"{evidence.place(worst['row'], worst['partition'])} has the time {evidence.at(worst['time'])}, "
            f"{evidence.long(worst['excess'])} ahead of the rows around it.{_others(int(found['rows'].sum()) - 1)}"
            f"{_harm(evidence)}"
        )
        advice = "Time then moves on only when that many rows in a row agree."
        # Frequent outliers will come several in a row in a longer log.
        rows = int(found["rows"].max()) + (1 if len(found) < 10 else 3)
        yield finding("future-outlier", evidence.loses_rows, message, advice, confirm_rows=rows)


def guards(evidence: Evidence, strays: list[Finding]) -> list[Finding]:
    """Return each guard that may stop these strays. `confirm_rows` comes last, and rejects no row."""
    found = (each for each in (*strays, *outliers(evidence)) if each.options) if strays else ()
    return list({tuple(each.options.items()): each for each in found}.values())


def _others(count: int) -> str:
    return f" At least {counted(count, 'other row')} did the same." if count > 0 else ""


def _harm(evidence: Evidence) -> str:
    """Return a sentence on the late rows. Only a replay with a guard can tell how many are due to the strays."""
    if evidence.seen.shadowed:
        return " That would push a watermark forward, which can make the rows after it late."
    if not evidence.stats.late:
        return " No row was late for it this time."
    return f" That can push the watermark forward. In the whole log, {evidence.share(evidence.stats.late)} came late."
