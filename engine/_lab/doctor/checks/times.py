"""The checks `bad-times` and `unit-mismatch` find times that are unreadable or implausible."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from engine._api.explain import spelled
from engine._arrow.types import is_text, logical_type
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.findings import Finding, finding
from engine._lab.doctor.records import TimeBand
from engine._run.checks import BAD_ARRIVAL, BAD_TIME, FUTURE, NULL_TIME, OUT_OF_RANGE, REASONS, UNFIT, value_at
from engine._times import Spelling, TimeReader
from engine._times.reader import likely_unit

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CLOCKS = (" %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p", "")
_DATES = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d", "%d %b %Y", "%b %d %Y")
_FORMATS = (*(date + clock for date in _DATES for clock in _CLOCKS), "%d/%b/%Y:%H:%M:%S %z", "%a, %d %b %Y %H:%M:%S %z")


def missing_unit(evidence: Evidence) -> Iterator[Finding]:
    error = evidence.seen.missing_unit
    if error is not None:
        message = f"{error} A run stops here; the doctor went on with that unit."
        yield finding("unit-mismatch", True, message, time_unit=error.likely)


def rejected(evidence: Evidence) -> Iterator[Finding]:
    """Report rejected rows if they would stop a run, or if they are most of the log."""
    job, rejections, stats = evidence.job, evidence.seen.rejections, evidence.stats
    chosen = {REASONS[OUT_OF_RANGE], REASONS[FUTURE]}
    most = stats.rejected > (stats.rows - stats.filtered) / 2
    counts = {
        reason: count
        for reason, count in rejections.counts.most_common()
        if most or (job.on_invalid == "raise" and reason not in chosen)
    }
    if not counts:
        return
    reason = next(iter(counts))
    examples = rejections.examples[reason]
    role = "arrival" if "arrival" in reason else "time" if "event time" in reason else None
    name = role and getattr(job, role)
    values = [value_at(chunk, 0) for chunk in examples[name].chunks] if name in examples.column_names else []
    place = evidence.place(examples["_row"][0].as_py())
    message = f"{evidence.share(sum(counts.values()))} cannot be used: "
    message += ", ".join(f"{reason} ({count:,})" for reason, count in counts.items()) + f". See {place}"
    if reason in (REASONS[BAD_TIME], REASONS[BAD_ARRIVAL], REASONS[UNFIT]) and values and role:
        message += f", where {name!r} holds {spelled(values[0])}."
        message += "" if reason == REASONS[UNFIT] else " " + evidence.timing.readers[role].why_unreadable(values[0])
    else:
        message += "." if examples["_reason"][0].as_py() == reason else f": {examples['_reason'][0]}."
    stops = job.on_invalid == "raise" and reason not in chosen
    if stops:
        message += " A run stops at the first of them."

    unit = _unit_of(values[0]) if values and evidence.plan.job.time_unit else None
    if unit is not None and unit != evidence.plan.job.time_unit:
        message += f" It has the size of a time in {_UNITS[unit]}."
        yield finding("unit-mismatch", True, message, **({"time_unit": unit} if most else {"on_invalid": "reject"}))
    elif most and (formats := _formats_that_read(values)):
        doubt = f"The times also fit {formats[1]!r}: check which comes first, day or month." if formats[1:] else ""
        yield finding("bad-times", True, message, doubt, time_format=formats[0])
    elif most and (not stops or not evidence.rows):
        advice = "Check that option against the log." if reason in chosen else "Check the column and how it is read."
        if role == "arrival" and job.time_format is not None:
            advice = "One time_format serves both columns. Write them alike, or leave arrival out."
        yield finding("bad-times", True, message, advice)
    elif job.arrival and set(counts) <= {REASONS[NULL_TIME], REASONS[BAD_TIME], REASONS[UNFIT]}:
        advice = "Those rows then count at their arrival time; 'reject' sets them aside."
        yield finding("bad-times", True, message, advice, on_invalid="arrival")
    else:
        yield finding("bad-times", True, message, "Those rows then go to `rejected`.", on_invalid="reject")


def _unit_of(value: Any) -> str | None:
    with contextlib.suppress(TypeError, ValueError):
        return likely_unit(float(value))
    return None


def _formats_that_read(values: list[Any]) -> list[str]:
    if not values or not all(isinstance(value, str) for value in values):
        return []
    texts = pa.array(values)

    def reads(format: str) -> bool:
        reader = TimeReader("", texts.type, texts, Spelling(format=format))
        return bool(reader.read(texts, reader.unit).null_count <= len(texts) // 20)

    return list(filter(reads, _FORMATS))


def wrong_unit(evidence: Evidence) -> Iterator[Finding]:
    """Report a log in which nearly all times are off by the same power of 1,000."""
    band = max(evidence.seen.bands.of("scaled"), key=lambda band: band.rows)
    job, modern = evidence.plan.job, evidence.seen.bands.rows("modern")
    type = logical_type(evidence.plan.types[job.time])
    numbers = job.time_unit is not None and (is_text(type) or not pa.types.is_temporal(type))
    # Logs made for tests often count from the epoch: a few seconds or minutes after it prove little.
    doubtful = band.scale < -1 and (not numbers or evidence.seen.highest > 1.25 * evidence.seen.lowest > 0)
    dominates = band.rows >= 0.9 * (evidence.rows - modern) and band.rows > modern
    if not dominates or doubtful or _counts_from_zero(evidence, band):
        return
    known = evidence.timing.datetime(band.first_time)
    where = evidence.at(band.first_time) if known is None else f"{known:%B %Y}"
    message = f"The log lies in {where}: {_describe_misreading(evidence, band)}"
    unit = _true_unit(job.time_unit, band) if numbers else None
    if unit is not None:
        yield finding("unit-mismatch", True, message, time_unit=unit)
    else:
        advice = "The column's type gives its unit, and no option overrides it. Fix its writer, or cast to integers."
        yield finding("unit-mismatch", True, message, advice)


def wrong_arrival_unit(evidence: Evidence) -> Iterator[Finding]:
    """Report arrival times that are a power of 1,000 away from event times which are themselves plausible."""
    job, sample = evidence.job, evidence.seen.sample
    if job.arrival is None or evidence.seen.bands.rows("modern") <= evidence.rows / 2:
        return
    time, arrival = (float(np.median(sample[name].astype(float))) for name in ("time", "arrival"))
    if min(time, arrival) <= 0:
        return
    factor = max(time / arrival, arrival / time)
    power = round(np.log10(factor) / 3)
    if power and abs(factor / 1000**power - 1) < 0.01:
        size = "small" if arrival < time else "large"
        message = (
            f"The arrival times in {job.arrival!r} look {1000**power:,} times too {size}: "
            f"{evidence.place(sample['row'][0])} happened at {evidence.at(sample['time'][0])}, "
            f"and arrived at {evidence.at(sample['arrival'][0])}."
        )
        advice = "One time_unit serves both columns. Convert one of them to the other's unit, or leave arrival out."
        yield finding("unit-mismatch", True, message, advice)


def frozen_arrival(evidence: Evidence) -> Iterator[Finding]:
    if evidence.is_arrival_frozen:
        message = (
            f"The arrival time never advances: {evidence.job.arrival!r} is "
            f"{evidence.at(evidence.seen.sample['arrival'][0])} in every row, so the waits on that clock mean nothing."
        )
        yield finding(
            "bad-times", False, message, "Name a column that says when each row arrived, or leave arrival out."
        )


def _counts_from_zero(evidence: Evidence, band: TimeBand) -> bool:
    """Return whether times run on into this band from lower ones, which misread times would not do."""
    below = [each for each in evidence.seen.bands.of("1970") if each.rows and each.first_time < band.first_time]
    return band.scale < 0 and sum(each.rows for each in below) > band.rows / 100


def _true_unit(read_as: str | None, band: TimeBand) -> str | None:
    units = list(_UNITS)
    index = units.index(read_as) + band.scale if read_as else -1
    return units[index] if 0 <= index < len(units) else None


def _describe_misreading(evidence: Evidence, band: TimeBand) -> str:
    read_as = evidence.plan.job.time_unit or evidence.timing.readers["time"].unit
    unit, factor = _true_unit(read_as, band), 1000 ** abs(band.scale)
    meant = band.first_time * factor if band.scale < 0 else band.first_time // factor
    how = f"{_UNITS[unit]} read as {_UNITS[read_as]}" if unit else f"times off by a factor of {factor:,}"
    return (
        f"{evidence.share(band.rows)} look like {how}. The first is {evidence.place(band.first_row)}, "
        f"at {evidence.at(band.first_time)}, which would then be {evidence.at(meant)}."
    )


def _mostly_modern(evidence: Evidence, odd: int) -> bool:
    """Return whether the `odd` rows stand apart from modern ones, unlike those of a log that reaches back decades."""
    bands = evidence.seen.bands
    return bands.rows("modern") > 0 and bands.rows("old") <= odd / 10


def _sane_range(evidence: Evidence, *, start: bool) -> tuple[str | None, str | None]:
    """Return a `valid_range` that keeps the log's modern times, and bounds each side that has implausible ones."""
    bands, times = evidence.seen.bands, evidence.seen.sample["time"]
    times = times[(times >= bands.modern_from) & (times < bands.modern_until)]
    ends = np.quantile(times, [0, 1]) if len(times) else (bands.modern_from, bands.modern_until)
    first, last = (datetime.fromordinal(719_163 + int(each) // evidence.second // 86_400).year for each in ends)
    old = [None if each is None else str(each) for each in evidence.job.valid_range or (None, None)]
    return (
        f"{first - 1}-01-01" if start or bands.rows("negative", "zero", "1970") else old[0],
        f"{last + 2}-01-01" if some_too_large(evidence) else old[1],
    )


def some_too_large(evidence: Evidence) -> bool:
    """Return whether any time looks like a modern time that is too large by a power of 1,000."""
    return any(band.rows for band in evidence.seen.bands.of("scaled") if band.scale > 0)


def mixed_units(evidence: Evidence) -> Iterator[Finding]:
    """Report rows in the wrong unit within a log of otherwise modern times."""
    bands = sorted((band for band in evidence.seen.bands.of("scaled") if band.rows), key=lambda band: -band.rows)
    if bands and _mostly_modern(evidence, bands[0].rows):
        advice = "That sets those rows aside. To keep them, mend the source that writes them."
        valid_range = _sane_range(evidence, start=any(band.scale < 0 for band in bands))
        message = " ".join(_describe_misreading(evidence, band) for band in bands)
        yield finding("unit-mismatch", True, message, advice, valid_range=valid_range)


def placeholders(evidence: Evidence) -> Iterator[Finding]:
    """Report times of zero, below zero or in 1970 within a log of otherwise modern times."""
    bands = [band for band in evidence.seen.bands.of("zero", "negative", "1970") if band.rows]
    rows = sum(band.rows for band in bands)
    if rows and _mostly_modern(evidence, rows):
        first = min(bands, key=lambda band: band.first_row)
        kinds = " or ".join(dict.fromkeys("in 1970" if band.kind == "1970" else band.kind for band in bands))
        message = (
            f"{evidence.share(rows)} have times that are {kinds}, "
            f"decades before the rest. The first is {evidence.place(first.first_row)}, "
            f"at {evidence.at(first.first_time)}. Such a time often stands for one that was missing."
        )
        advice = "Those rows then go to `rejected`."
        yield finding("bad-times", True, message, advice, valid_range=_sane_range(evidence, start=True))


def frozen(evidence: Evidence) -> Iterator[Finding]:
    """Report a log in which every row has the same event time."""
    seen, job = evidence.seen, evidence.job
    waited = evidence.clock_span > evidence.lag_limit
    if seen.lowest == seen.highest and (evidence.rows >= 100 or waited):
        message = (
            f"Time never advances: {job.time!r} is {evidence.at(seen.lowest)} in all {evidence.rows:,} rows, "
            "so no watermark can pass the end of their window."
        )
        advice = "Name the column that says when each event happened, or mend what fills this one."
        if job.arrival is not None and waited:
            yield finding("bad-times", True, message, f"Or, better: {advice[0].lower()}{advice[1:]}", time=job.arrival)
        else:
            yield finding("bad-times", True, message, advice)
