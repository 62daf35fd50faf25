"""The checks `state-growth` and `hot-key` find what makes a job's state large or its load uneven."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from engine._api import wording
from engine._api.wording import counted
from engine._lab.doctor.disorder import quantile
from engine._lab.doctor.evidence import Evidence, distance, python_value
from engine._lab.doctor.findings import Finding, finding
from engine._spec.windows import Session

_LATENESS_IN_WINDOWS = 10
_ENDLESS_IN_GAPS = 20
_HOT_SHARE, _HOT_TIMES_OTHERS, _LEAST_ROWS = 0.2, 5, 100


def state_growth(evidence: Evidence) -> Iterator[Finding]:
    found = [*_long_lateness(evidence), *_endless_sessions(evidence)]
    yield from found
    seen = evidence.seen
    if seen.forgot and not found:
        limit = wording.size(seen.state_limit)
        message = f"The state passed {limit}, so the doctor discarded it. {_peak_text(evidence)}"
        if seen.shadowed:
            message += " With never(), no window closes before the input ends."
            yield finding("state-growth", False, message, "That loses no row.", watermark="hindsight()")
        else:
            advice = "Mend whatever holds the watermark back, or use shorter windows, fewer keys or lighter aggregates."
            advice += " dedupe keeps each row's values too, for dedupe_for." if evidence.job.dedupe else ""
            yield finding("state-growth", False, message, advice)


def _peak_text(evidence: Evidence) -> str:
    series = evidence.seen.series
    return f"At its peak the state held {counted(series.most_windows, 'window')}, in {wording.size(series.most_bytes)}."


def _long_lateness(evidence: Evidence) -> Iterator[Finding]:
    """Report an `allowed_lateness` that spans many windows and is far longer than any row needs."""
    lateness, size = evidence.timing.lateness, evidence.window_size
    if evidence.seen.shadowed or evidence.seen.subject.by_row or not size or lateness <= _LATENESS_IN_WINDOWS * size:
        return
    sample = evidence.seen.sample
    # Rows can be behind the watermark without being behind their partition, when that was idle or is new.
    moments = evidence.moments
    watermarks = moments["watermark"][np.maximum(moments["clock"].searchsorted(sample["clock"]) - 1, 0)]
    needed = max(quantile(evidence.seen.disorder.lags, 1) - evidence.delay, distance(sample["time"], watermarks).max())
    if needed < lateness / 4:
        message = (
            f"allowed_lateness, {evidence.job.allowed_lateness}, is {lateness / size:,.0f} times the window, so the "
            f"state keeps that many for each key. No row needs more than {evidence.long(max(needed, 0))}. "
            f"{_peak_text(evidence)}"
        )
        yield finding("state-growth", False, message, allowed_lateness=evidence.rounded(max(2 * needed, size)))


def _endless_sessions(evidence: Evidence) -> Iterator[Finding]:
    """Report sessions that are still open after spanning most of the log."""
    gap, seen = evidence.window_size, evidence.seen
    if not isinstance(evidence.job.window, Session) or not gap or seen.later_filter:
        return
    first, last = np.quantile(seen.sample["time"].astype(float), [0.01, 0.99])
    if last - first < _ENDLESS_IN_GAPS * gap:
        return
    parts = []
    for windows in seen.executor.operators("windows"):
        state = windows.state()
        starts, ends = state["start"].to_numpy(), state["end"].to_numpy()
        endless = (distance(starts, ends) >= 0.8 * (last - first)) & (ends > last)
        parts.append(
            state.select([*range(len(evidence.job.key)), state.schema.get_field_index("start")])
            .append_column("rows", state["rows"])
            .filter(pa.array(endless))
        )
    sessions = pa.Table.from_batches(parts).sort_by([("rows", "descending")])
    if not len(sessions):
        return
    keys = [_key_of(evidence, sessions, row) for row in range(min(len(sessions), 6))]
    rows = sessions["rows"][0].as_py()
    message = (
        f"{counted(len(sessions), 'session')} never closed, as rows kept coming within the gap. The fullest"
        f"{f', of {evidence.key(keys[0])},' if keys[0] else ''} began at "
        f"{evidence.at(sessions['start'][0].as_py())} and holds {counted(rows, 'row')}. "
        "Such a session gives no final result, and keeps all that its aggregates keep."
    )
    are_few = len(keys) < 6 and sessions["rows"].to_numpy().sum() < evidence.rows / 2
    if are_few and (where := _where_without(evidence, keys)) is not None:
        yield finding("state-growth", False, message, "That drops those keys, which suits heartbeats.", where=where)
    else:
        shorter = evidence.rounded(min((last - first) / rows / 2, gap / 2), down=True)
        advice = "That gap is below the usual pause between its rows. Or use tumbling windows."
        yield finding("state-growth", False, message, advice, window=f"session({shorter})")


def _key_of(evidence: Evidence, state: pa.Table, row: int) -> tuple[Any, ...]:
    """Return one row's key from dumped state, casting back the text that a dump holds as bytes."""
    values = zip(state.columns, evidence.plan.keys, strict=False)
    return tuple(python_value(column[row].cast(key.stored)) for column, key in values)


def _where_without(evidence: Evidence, keys: list[tuple[Any, ...]]) -> str | None:
    """Return the job's `where` extended to exclude these keys, or None if an expression cannot say that."""
    job = evidence.job
    if len(job.key) != 1 or (job.where is not None and job.where.columns is None):
        return None
    column, values = f"col({job.key[0]!r})", [key[0] for key in keys]
    if not all(value is None or type(value) in (int, str) for value in values):
        return None
    test = f"{column} not in {[value for value in values if value is not None]!r}"
    if None not in values:
        test = f"{column} is None or {test}"
    else:
        test = f"{column} is not None" + (f" and {test}" if len(values) > 1 else "")
    return test if job.where is None else f"({job.where}) and ({test})"


def hot_key(evidence: Evidence) -> Iterator[Finding]:
    """Report a key that has a large share of the rows, and several times as many as the next keys."""
    sample = evidence.seen.sample
    if not evidence.job.key or evidence.rows < _LEAST_ROWS or evidence.seen.later_filter:
        return
    total = sample.size
    (key, count), *others = islice(evidence.key_counts(sample), 2 * _HOT_TIMES_OTHERS + 1)
    if len(others) < 2 or count < max(_HOT_SHARE * total, _HOT_TIMES_OTHERS * np.mean([each for _, each in others])):
        return
    message = (
        f"{evidence.key(key)} has about {count / total:.0%} of the rows, and the next key "
        f"{wording.share(others[0][1] / total)}. One thread or worker must take all of a key's rows."
    )
    if (where := _where_without(evidence, [key])) is None:
        advice = "Add a column to key and combine the results, or leave it out with where."
        yield finding("hot-key", False, message, advice)
        return
    advice = "Do so only if the key is a placeholder or a bot. Otherwise add a column to key, and combine the results."
    yield finding("hot-key", False, message, advice, where=where)
