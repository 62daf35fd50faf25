"""Checks each statement of a finding against the log, without the doctor's kernels. Every number must be checked."""

import re
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pytest

_UNITS = {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1}
_FIELDS = {
    "N": (r"([\d,]+)", lambda text: int(text.replace(",", ""))),
    "ROWS": (r"([\d,]+) rows? \([<\d.]+%\)", lambda text: int(text.replace(",", ""))),
    "ROW": (r"[Rr]ow ([\d,]*\d)(?: \(partition \d\))?", lambda text: int(text.replace(",", ""))),
    "SPAN": (r"([\d.,]+ (?:d|h|min|s|ms))\b", lambda text: _about(text)),
    "TIME": (r"(\d{4}-\d\d-\d\d [\d:]+(?:\.\d+)?)Z?", lambda text: _millis(text)),
    "WHO": (r"((?:partition|key) \d+(?:(?:,| and) (?:partition|key) \d+)*)", lambda text: text),
}
_CLAIMS = []


def _about(text):
    number, unit = text.split()
    return pytest.approx(float(number.replace(",", "")) * _UNITS[unit], rel=0.006)


def _millis(text):
    return round(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)


def claim(template):
    fields = re.findall(r"\{(\w+)\}", template)
    pattern = re.compile(re.sub(r"\{(\w+)\}", lambda match: _FIELDS[match[1]][0], template))
    return lambda check: _CLAIMS.append((pattern, [_FIELDS[name][1] for name in fields], check))


def check_finding(finding, case):
    truth, text = Truth(case), finding.message
    for pattern, readers, check in _CLAIMS:
        for match in pattern.finditer(text):
            assert check(truth, *(read(each) for read, each in zip(readers, match.groups(), strict=True))), match[0]
        text = pattern.sub("", text)
    assert not re.search(r"\d", text), f"No check reads these numbers: {text}"


class Truth:
    """Holds the log as the job reads it, and follows its watermark a row at a time."""

    def __init__(self, case):
        self.job, self.log, self.all_times, self.all_arrivals = case.job, case.log, case.times, case.arrivals
        self.rows = np.flatnonzero(~np.isnan(case.times))
        self.times, self.arrivals = case.times[self.rows], case.arrivals[self.rows]
        self.partitions = case.partitions[self.rows] if case.job.partition else np.zeros(len(self.rows), int)
        self.seen = self.times.copy()
        for number in np.unique(self.partitions) if case.job.confirm_rows > 1 else ():
            own = self.times[self.partitions == number]
            self.seen[self.partitions == number] = np.minimum(own, np.append(-np.inf, own[:-1]))
        self.clocks = np.maximum.accumulate(self.arrivals if case.job.arrival else self.seen)

    @cached_property
    def run(self):
        return self.job.replace(on_invalid="reject", **self._unit).run(self.log)

    def longest_silence(self, number):
        clocks = self.clocks[np.isfinite(self.clocks)]
        own = self.clocks[(self.partitions == number) & np.isfinite(self.clocks)]
        return np.diff([*([clocks[0]] if self.job.known_partitions else []), *own, clocks[-1]]).max()

    @cached_property
    def rises(self):
        """Return the clock, the new watermark and the rows so far, at each rise under monotonic()."""
        job = self.job
        idle, hold, interval = (
            default if span is None else span.nanos // 10**6
            for span, default in ((job.idle_after, np.inf), (job.max_hold, np.inf), (job.watermark_interval, 0))
        )
        first = self.clocks[np.isfinite(self.clocks)][0]
        marks = dict.fromkeys(range(4) if job.known_partitions else (), -np.inf)
        last, clock, rises = {}, first, [(first, -np.inf, 0)]

        def publish(rows):
            active = [mark for number, mark in marks.items() if clock - last.get(number, first) <= idle]
            highest = max(marks.values(), default=-np.inf)
            if (watermark := max(min(active, default=highest), highest - hold)) > rises[-1][1]:
                rises.append((clock, watermark, rows))

        for row, (time, now, number) in enumerate(zip(self.seen, self.clocks, self.partitions, strict=True)):
            is_due, clock = not interval or max(now, first) // interval > clock // interval, max(now, first)
            if is_due:
                publish(row)
            marks[number], last[number] = max(marks.get(number, -np.inf), time), clock
            if not interval:
                publish(row + 1)
        return [*rises, (clock, np.inf, len(self.rows))]

    def stall(self, span, start, end):
        """Return the watermark of monotonic() and the rows of a period in which it stood still, if there is one."""
        end = self.clocks[-1] if end is None else end
        for (began, level, before), (ended, _, after) in zip(self.rises, self.rises[1:], strict=False):
            if (began, ended) == (start, end) and end - start == span:
                return level, after - before
        return None

    def has_most(self, who, rows):
        column = self.log["partition" if who.startswith("partition") else "device"].to_numpy()
        return np.isin(column[rows], list(map(int, re.findall(r"\d+", who)))).mean() > 0.5

    def window_rows(self, end):
        """Return the rows that the windows with this end have in the real run, and in the exact answer."""
        exact = np.count_nonzero((self.times < end) & (self.times >= end - self.job.window.size.nanos // 10**6))
        windows = self.job.replace(on_invalid="reject", emit="final", **self._unit).run(self.log).windows
        ends = windows["window_end"].cast(pa.int64()).to_numpy()
        return windows["count"].to_numpy()[ends == end].sum(), exact

    @property
    def _unit(self):
        return {"time_unit": "ms"} if pa.types.is_integer(self.log["ts"].type) else {}

    @property
    def ahead(self):
        return self.times - self.arrivals


def _is_stall(truth, level, span, start, end, rows):
    if "percentile" in str(truth.job.watermark):  # An estimate has no independent model, and is held to the clock.
        return (truth.clocks[-1] if end is None else end) - start == span
    delay = getattr(truth.job.watermark, "delay", None)
    return truth.stall(span, start, end) == (level + (delay.nanos // 10**6 if delay else 0), rows)


# Times that cannot be used


@claim(r"{ROWS} cannot be used: null event time \({N}\)\. See {ROW}")
def _(truth, rows, nulls, row):
    return rows == nulls == np.isnan(truth.all_times).sum() and np.isnan(truth.all_times[row])


@claim(r"{ROWS} have times that are zero, decades before the rest\. The first is {ROW}, at {TIME}")
def _(truth, rows, row, time):
    return (rows, row, time) == (np.sum(truth.times == 0), np.argmax(truth.all_times == 0), 0)


@claim(
    r"The log lies in January 1970: {ROWS} look like milliseconds read as microseconds\. The first "
    r"is {ROW}, at {TIME}, which would then be {TIME}"
)
def _(truth, rows, row, read, meant):
    return rows == np.sum(truth.times > 0) and (read, meant) == (
        pytest.approx(meant / 1000, abs=1),
        truth.all_times[row],
    )


@claim(r"The time column 'ts' holds numbers.* the doctor went on with that unit")
def _(truth):
    return truth.job.time_unit is None and pa.types.is_integer(truth.log["ts"].type)


@claim(r"The times in 'ts' are {SPAN} after their arrival")
def _(truth, span):
    return np.round(np.median(truth.ahead) / 1_800_000) * 1_800_000 == span


@claim(r"The times in 'ts' are {SPAN} before their arrival")
def _(truth, span):
    return -np.round(np.median(truth.ahead) / 1_800_000) * 1_800_000 == span


@claim(r"The event times of [Pp]artition {N} are {SPAN} (?:before|after) their arrival[^.]*\. That is {ROWS}")
def _(truth, number, span, rows):
    own = truth.ahead[truth.partitions == number]
    return abs(np.round(np.median(own) / 1_800_000)) * 1_800_000 == span and rows == len(own)


# Order and strays


@claim(r"at {ROWS} the arrival time runs backwards, by as much as {SPAN}, as at {ROW}")
def _(truth, rows, span, row):
    back = truth.clocks - truth.arrivals
    return (rows, back.max()) == (np.count_nonzero(back), span) and back[truth.rows == row] > 0


@claim(
    r"about {N}% of the rows are far behind an earlier one, typically by {SPAN}, where the log "
    r"spans about {SPAN}\. See {ROW}"
)
def _(truth, percent, typical, span, row):
    behind = np.maximum.accumulate(truth.times) - truth.times
    first, last = np.quantile(truth.times[truth.times > 0], [0.01, 0.99])
    is_share_true = np.mean(behind >= 0.995 * typical.expected) >= (percent - 2) / 200
    return is_share_true and last - first == span and behind[truth.rows == row] >= 0.995 * typical.expected


@claim(r"{ROWS}, from {WHO},(?= happened)")
def _(truth, rows, who):
    return rows == np.sum(truth.ahead > 1000) and truth.has_most(who, truth.rows[truth.ahead > 1000])


@claim(r"{ROWS}(?= happened)")
def _(truth, rows):
    return rows == np.sum(truth.ahead > 1000)


@claim(
    r"happened over {SPAN} after they arrived, typically by {SPAN} and by as much as {SPAN}\. The "
    r"first is {ROW}, which arrived at {TIME}"
)
def _(truth, least, typical, most, row, arrival):
    early = truth.ahead[truth.ahead > least.expected]
    is_typical = np.median(early) == pytest.approx(typical.expected, rel=0.02)
    is_first = row == truth.rows[np.argmax(truth.ahead > least.expected)] and truth.all_arrivals[row] == arrival
    return is_typical and is_first and early.max() >= 0.995 * most.expected


@claim(r"{ROW} has the time {TIME}, {SPAN} after it arrived")
def _(truth, row, time, span):
    return truth.all_times[row] == time and time - truth.all_arrivals[row] == span


@claim(r"{ROW} has the time {TIME}, {SPAN} ahead of the rows around it")
def _(truth, row, time, span):
    (at,) = np.flatnonzero(truth.rows == row)
    own = np.flatnonzero(truth.partitions == truth.partitions[at])
    place = np.searchsorted(own, at)
    around = truth.times[own[max(place - 10, 0) : place + 11]]
    return truth.all_times[row] == time and time - np.median(around) >= 0.99 * span.expected


@claim(r"At least {N} other rows? did the same")
def _(truth, others):
    lags = truth.ahead - np.min(truth.ahead[truth.times > 0])
    return np.sum(lags > 30_000) > others


# Stalls


@claim(r"Partition {N} was silent for {SPAN}")
def _(truth, number, span):
    return truth.longest_silence(number) == span


@claim(r"It was held by partition {N}, whose longest silence is {SPAN}")
def _(truth, number, span):
    return truth.longest_silence(number) == span


@claim(r"Also silent for long: {WHO}")
def _(truth, who):
    return all(truth.longest_silence(int(number)) > 15_000 for number in re.findall(r"\d+", who))


@claim(r"(?<=came) and about {N} windows? of each key fell due")
def _(truth, windows):
    period = getattr(truth.job.window, "slide", truth.job.window.size).nanos // 10**6
    return "percentile" in str(truth.job.watermark) or windows in np.round(
        np.diff([each[0] for each in truth.rises]) / period
    )


@claim(r"stayed at {TIME} for {SPAN}, from {TIME} to {TIME} on the clock, while {N} rows? came")
def _(truth, level, span, start, end, rows):
    return _is_stall(truth, level, span, start, end, rows)


@claim(r"stayed at {TIME} for {SPAN}, from {TIME} to the end on the clock, while {N} rows? came")
def _(truth, level, span, start, rows):
    return _is_stall(truth, level, span, start, None, rows)


@claim(r"stayed unset for {SPAN}, from {TIME} to {TIME} on the clock, while {N} rows? came")
def _(truth, span, start, end, rows):
    return _is_stall(truth, -np.inf, span, start, end, rows)


@claim(r"would have stood still for {SPAN}, from {TIME} to {TIME}")
def _(truth, span, start, end):
    return truth.stall(span, start, end) is not None


@claim(r"would have stood still for {SPAN}, from {TIME} to the end")
def _(truth, span, start):
    return truth.stall(span, start, None) is not None


@claim(r"(?:Silence stopped it for long|It stalled) at least {N} more times?")
def _(truth, more):
    return (
        "percentile" in str(truth.job.watermark) or np.sum(np.diff([each[0] for each in truth.rises]) > 30_000) > more
    )


@claim(r"With confirm_rows={N}")
def _(truth, rows):
    return truth.job.confirm_rows == rows


@claim(
    r"Partition {N} trails the others by {SPAN} or so, and is the lowest, for about {N}% of the "
    r"time, from {TIME}\. In that time, [^.]* for its {ROWS}"
)
def _(truth, number, trail, percent, since, rows):
    marks = np.full((4, len(truth.times)), -np.inf)
    marks[truth.partitions, np.arange(len(truth.times))] = truth.seen
    marks = np.maximum.accumulate(marks, axis=1)
    is_far = (marks.max(axis=0) - marks[number] >= trail.expected / 2) & (truth.clocks >= since)
    time_far = np.diff(truth.clocks[np.isfinite(truth.clocks)])[is_far[np.isfinite(truth.clocks)][1:]]
    usual = np.minimum(np.diff(truth.clocks[np.isfinite(truth.clocks)]), 60_000).sum()
    return time_far.sum() >= usual * (percent - 2) / 250 and rows == np.sum(truth.partitions == number)


@claim(r"Also slow: {WHO}")
def _(truth, who):
    return set(map(int, re.findall(r"\d+", who))) <= set(truth.partitions)


# Lost rows and state


@claim(r"{ROWS} came late")
def _(truth, rows):
    return rows == truth.run.stats.late


@claim(r"{ROWS} came after their windows had expired, and were lost; the limit is 0\.1%")
def _(truth, rows):
    return rows == truth.run.stats.late > len(truth.all_times) / 1000


@claim(r"Most are from {WHO}")
def _(truth, who):
    return truth.has_most(who, truth.run.late["_row"].to_numpy())


@claim(r"The first is {ROW}")
def _(truth, row):
    return row == truth.run.late["_row"].to_numpy().min()


@claim(r"the one that ends at {TIME} has {N} of its {N} rows")
def _(truth, end, has, whole):
    return truth.window_rows(end) == (has, whole)


@claim(r"the one that ends at {TIME} lacks at least {N}")
def _(truth, end, lacks):
    has, whole = truth.window_rows(end)
    return whole - has >= lacks


@claim(r"{N} sessions? never closed, .* began at {TIME} and holds {N} rows")
def _(truth, count, start, rows):
    windows = truth.run.windows
    return rows in windows["count"].to_numpy()[windows["window_start"].cast(pa.int64()).to_numpy() == start]
