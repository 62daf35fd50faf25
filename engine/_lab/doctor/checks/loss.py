"""The check `late-share` reports the rows that were lost, and the windows that lack the most rows."""

from collections.abc import Iterator

import numpy as np

from engine._api import wording
from engine._api.explain import fixed_delay
from engine._lab.doctor.disorder import quantile
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.findings import Finding, finding
from engine._spec.options import could_go_by_key
from engine._spec.quantities import INT64_MAX
from engine._spec.watermarks import BehindClock
from engine._spec.windows import Calendar, Tumbling

_WINDOWS_NAMED = 3


def late_share(evidence: Evidence, causes: list[Finding]) -> Iterator[Finding]:
    if not evidence.loses_rows:
        return
    cause = next((each for each in causes if each.options), None)
    if cause is None:
        yield _longer_wait(evidence)
    else:
        advice = f"That mends {cause.code}, the likely cause.{_per_key_advice(evidence)}"
        yield finding("late-share", True, _message(evidence), advice, **cause.options)


def direct_cures(evidence: Evidence) -> list[Finding]:
    """Return the finding `late-share` once for each fix that would save the late rows, whatever made them late."""
    cures = [_longer_wait(evidence)]
    seen, known = evidence.seen, evidence.partitions_to_declare
    are_early = np.median(seen.late["clock"].astype(float)) - seen.time.first_clock < evidence.clock_span / 10
    if known is not None and are_early:
        advice = "The watermark then waits for each partition's first row."
        cures.append(finding("late-share", True, cures[0].message, advice, known_partitions=known))
    return cures


def _message(evidence: Evidence) -> str:
    seen, late = evidence.seen, evidence.stats.late
    blamed = evidence.blame(seen.late) if late >= 5 else None
    when = "behind the watermark" if seen.subject.by_row else "after their windows had expired"
    return (
        f"{evidence.share(late)} came {when}, and were lost; the limit is "
        f"{wording.share(evidence.limits.late)}.{f' Most are from {blamed}.' if blamed else ''} "
        f"The first is {evidence.place(seen.late['row'][0], seen.late['partition'][0])}."
        f"{'' if seen.subject.by_row or seen.later_filter else _worst_windows(evidence)}"
    )


def _longer_wait(evidence: Evidence) -> Finding:
    job, seen, stats, message = evidence.job, evidence.seen, evidence.stats, _message(evidence)
    # Waiting longer by some time saves exactly the rows that missed their deadline by less.
    spare = int(evidence.limits.late * (stats.rows - stats.filtered) / 2)
    wait = quantile(seen.overdue, 1 - spare / stats.late) + 1
    advice = f"Results then come later. floodmark tune weighs delay against loss.{_per_key_advice(evidence)}"
    delay = fixed_delay(job, evidence.timing)
    if wait * evidence.timing.tick > INT64_MAX // 4:
        return finding("late-share", True, message, "No delay is long enough.", watermark="hindsight()")
    if delay is not None:
        strategy = "behind_clock" if isinstance(job.watermark, BehindClock) else "bounded"
        return finding("late-share", True, message, advice, watermark=f"{strategy}({evidence.rounded(delay + wait)})")
    if seen.subject.name:  # The log of a join or a flow has no allowed_lateness of its own.
        delay = max(quantile(seen.disorder.lags, 1 - evidence.limits.late / 2), wait)
        return finding("late-share", True, message, advice, watermark=f"bounded({evidence.rounded(delay)})")
    lateness = evidence.rounded(evidence.timing.lateness + wait)
    return finding("late-share", True, message, advice, allowed_lateness=lateness)


def _per_key_advice(evidence: Evidence) -> str:
    seen = evidence.seen
    if seen.subject.name or not could_go_by_key(evidence.job) or not evidence.is_of_few_keys(seen.late):
        return ""
    return (
        " A few keys lose most of the rows. floodmark tune also tries watermark_per='key' (--watermark-per key), under"
        " which the others need not wait for them."
    )


def _worst_windows(evidence: Evidence) -> str:
    seen = evidence.seen
    ends, lost = seen.lost.totals()
    kept_ends, kept = seen.kept.totals()
    # Where windows overlap, a late row is counted against its last one alone.
    exact = isinstance(evidence.job.window, Tumbling | Calendar) and seen.lost.complete
    parts = []
    for at in np.argsort(-lost, kind="stable")[:_WINDOWS_NAMED]:
        has = kept[kept_ends == ends[at]]
        window = f"the one that ends at {evidence.at(ends[at])}"
        if exact and not seen.forgot and (len(has) or seen.kept.complete):
            parts.append(f"{window} has {has.sum():,} of its {has.sum() + lost[at]:,} rows")
        else:
            parts.append(f"{window} lacks at least {lost[at]:,}")
    return f" Furthest from the exact answer, over all keys: {'; '.join(parts)}." if parts else ""
