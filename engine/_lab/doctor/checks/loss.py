"""The check `late-share` reports the rows that were lost, and the windows that lack the most rows."""

from collections.abc import Iterator

import numpy as np

from engine._api import wording
from engine._api.explain import fixed_delay
from engine._lab.doctor.disorder import quantile
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.findings import Finding, finding
from engine._spec.changes import upgrade_note
from engine._spec.options import could_go_by_key
from engine._spec.quantities import INT64_MAX
from engine._spec.watermarks import BehindClock
from engine._spec.windows import Calendar, Tumbling

_WINDOWS_NAMED = 3


def late_share(evidence: Evidence, causes: list[Finding]) -> Iterator[Finding]:
    if not evidence.loses_rows:
        return
    job, seen, stats = evidence.job, evidence.seen, evidence.stats
    blamed = evidence.blame(seen.late) if stats.late >= 5 else None
    message = (
        f"{evidence.share(stats.late)} came after their windows had expired, and were lost; the limit is "
        f"{wording.share(evidence.limits.late)}.{f' Most are from {blamed}.' if blamed else ''} "
        f"The first is {evidence.place(seen.late['row'][0], seen.late['partition'][0])}.{_worst_windows(evidence)}"
    )
    cause = next((each for each in causes if each.options), None)
    if cause is not None:
        advice = f"That mends {cause.code}, the likely cause.{_per_key_advice(evidence)}"
        yield finding("late-share", True, message, advice, **cause.options)
        return
    # Waiting longer by some time saves exactly the rows that missed their deadline by less.
    spare = int(evidence.limits.late * (stats.rows - stats.filtered) / 2)
    wait = quantile(seen.overdue, 1 - spare / stats.late) + 1
    advice = "Results then come that much later. floodmark tune weighs delay against loss."
    advice += _per_key_advice(evidence)
    delay = fixed_delay(job, evidence.timing)
    if wait * evidence.timing.tick > INT64_MAX // 4:
        yield finding("late-share", True, message, "No delay is long enough.", watermark="hindsight()")
    elif delay is None:
        lateness = evidence.rounded(evidence.timing.lateness + wait)
        yield finding("late-share", True, message, advice, allowed_lateness=lateness)
    else:
        strategy = "behind_clock" if isinstance(job.watermark, BehindClock) else "bounded"
        if job.partition is not None and job.known_partitions is None and blamed and blamed.startswith("partition"):
            advice += " If that partition merely began late, known_partitions makes the watermark wait for it."
        yield finding("late-share", True, message, advice, watermark=f"{strategy}({evidence.rounded(delay + wait)})")


def _per_key_advice(evidence: Evidence) -> str:
    if not could_go_by_key(evidence.job) or not evidence.is_of_few_keys(evidence.seen.late):
        return ""
    return (
        " A few keys lose most of the rows: with watermark_per='key' (--watermark-per key) and no partition, the others"
        f" need not wait for them. {upgrade_note(['watermark_per'])}"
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
