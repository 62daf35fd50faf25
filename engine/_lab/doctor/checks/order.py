"""The checks `files-overlap` and `not-in-arrival-order` find a log whose order would mislead a replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from engine._api.explain import fixed_delay
from engine._api.wording import counted
from engine._lab.doctor.evidence import Evidence, distance
from engine._lab.doctor.findings import Finding, finding
from engine._spec.watermarks import Hindsight

_LEAST_RUN = 50


def _order_matters(evidence: Evidence) -> bool:
    job = evidence.job
    return job.order == "input" and job.align is None and not isinstance(job.watermark, Hindsight)


def _harmless_disorder(evidence: Evidence) -> int:
    """Return how far out of order a row may be and still be on time, but at least a second."""
    return max((fixed_delay(evidence.job, evidence.timing) or 0) + evidence.timing.lateness, evidence.second)


def _harm(evidence: Evidence) -> str:
    if evidence.seen.shadowed:
        return "A watermark that moves would lose rows, or wait for them."
    return f"{evidence.share(evidence.stats.late)} came late."


def files_overlap(evidence: Evidence) -> Iterator[Finding]:
    job, has_arrivals = evidence.job, evidence.has_arrivals
    if not _order_matters(evidence) or (has_arrivals and not evidence.stats.arrival_backwards):
        return
    sample = evidence.seen.sample
    harmless = max(_harmless_disorder(evidence), 0 if has_arrivals else 2 * _jitter(sample["time"]))
    overlaps, furthest = [], None
    for file in evidence.seen.files:
        if file.begins is None or file.ends is None:
            continue
        if furthest is not None and furthest[0] - file.begins > max(harmless, (file.ends - file.begins) // 20):
            overlaps.append((furthest[0] - file.begins, file.begins, file.path, furthest[1]))
        furthest = max(furthest or (file.ends, file.path), (file.ends, file.path))
    if not overlaps:
        return
    by, begins, path, earlier = max(overlaps)
    message = (
        f"The files overlap in time, and are read one after the other. When {path} begins, at {evidence.at(begins)}, "
        f"{earlier} has already taken the log {evidence.long(by)} further. "
        f"{counted(len(overlaps), 'file')} of {len(evidence.seen.files):,} went back. {_harm(evidence)}"
    )
    align = evidence.rounded(min(evidence.window_size or by, by / 2), down=True)
    if job.partition is None:
        advice = "The files are then read side by side."
        if has_arrivals:
            advice += " order='arrival' gives the true order, but holds the log in memory."
        yield finding("files-overlap", evidence.loses_rows, message, advice, align=align)
    elif has_arrivals:
        advice = f"That holds the log in memory. align='{align}', in place of partition, does not."
        yield finding("files-overlap", evidence.loses_rows, message, advice, order="arrival")
    else:
        advice = f"Or, in place of partition, set align='{align}' to read the files side by side."
        yield finding("files-overlap", evidence.loses_rows, message, advice, watermark="hindsight()")


def _jitter(times: Any) -> float:
    """Return how far a sampled row commonly falls behind the one before it, ignoring the rare jumps between files."""
    falls = np.maximum(distance(times[1:], times[:-1]), 0)
    return float(np.quantile(falls, 0.75, method="lower")) if len(falls) else 0.0


def out_of_order(evidence: Evidence) -> Iterator[Finding]:
    if not _order_matters(evidence):
        return
    sample = evidence.seen.sample
    if evidence.has_arrivals:
        backwards = distance(sample["arrival"], sample["clock"])
        far = np.flatnonzero(backwards > _harmless_disorder(evidence))
        if len(far) >= len(backwards) / 100:
            message = (
                f"The log is not in arrival order: at {evidence.share(evidence.stats.arrival_backwards)}"
                f" the arrival time runs backwards, by as much as {evidence.long(backwards.max())}, "
                f"as at {evidence.place(sample['row'][far[0]])}. {_harm(evidence)}"
            )
            advice = "That sorts the log in memory."
            if evidence.is_arrival_a_copy:
                advice += " The arrival times equal the event times, so the sort hides disorder that a live job meets."
            yield finding("not-in-arrival-order", evidence.loses_rows, message, advice, order="arrival")
        return
    believed = (sample["time"] > evidence.seen.bands.modern_from) | (not evidence.seen.bands.rows("modern"))
    times, rows = sample["time"][believed], sample["row"][believed]
    if len(times) < 3:
        return
    behind, run = sample["behind"][believed].astype(float), min(max(evidence.job.confirm_rows, 5), 64)
    if len(times) > run:  # Also measure across partitions, from a time that several rows in a row have reached.
        agreed = np.maximum.accumulate(np.lib.stride_tricks.sliding_window_view(times[:-1], run).min(1))
        behind[run:] = np.maximum(behind[run:], distance(times[run:], agreed))
    first, last = np.quantile(times.astype(float), [0.01, 0.99])
    is_far = behind > max(_harmless_disorder(evidence), 0.22 * (last - first))
    # In a log that is shuffled, reversed or sorted by something else, most rows lie far behind. In one that was
    # exported a part at a time, a long run of consecutive rows does.
    edges = np.flatnonzero(np.diff(is_far, prepend=False, append=False))
    longest_run = (edges[1::2] - edges[::2]).max(initial=0)
    if is_far.mean() > 0.5 or longest_run >= max(_LEAST_RUN, len(is_far) / 50):
        typical = np.median(behind[is_far])
        message = (
            f"The log does not look to be in the order in which it arrived: about {is_far.mean():.0%} of the rows "
            f"are far behind an earlier one, typically by {evidence.long(typical)}, where the log spans about "
            f"{evidence.long(last - first)}. See {evidence.place(rows[np.argmax(behind >= typical)])}. "
            f"{_harm(evidence)}"
        )
        advice = "That loses no row. If a column says when each row arrived, set arrival to it and order='arrival'."
        yield finding("not-in-arrival-order", evidence.loses_rows, message, advice, watermark="hindsight()")
