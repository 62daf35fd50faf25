"""This module puts a diagnosis into words, for both the terminal and the page."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from engine._api import wording
from engine._api.explain import Explanation, spelled
from engine._api.wording import counted
from engine._lab.doctor.evidence import python_value
from engine._lab.doctor.findings import Finding, instruction
from engine._lab.doctor.history import History
from engine._lab.doctor.profile import Profile
from engine._lab.doctor.vitals import Vital
from engine._lab.outcome import INEXACT, Outcome, effect, is_worse_in_both
from engine._spec.changes import upgrade_note

_WIDTH = 100
PARTITIONS_PRINTED = 8
VITAL_HEADINGS = ("Vital sign", "Value", "Healthy", "")
PARTITION_HEADINGS = ("Partition", "Rows", "Rows a second", "Lag", "Longest silence", "Held the watermark")
UNCOVERED = "With some of the fixes above in place, the doctor also found this:"


class Report(NamedTuple):
    """A report holds all that is said about one log."""

    findings: Sequence[Finding]
    uncovered: Sequence[Finding]
    prescription: Sequence[str]
    profile: Profile
    vitals: Mapping[str, Vital]
    why: Explanation
    history: History


def rate(value: float | None) -> str:
    return "-" if value is None else f"{value * 1000:,.0f} ms/s"


VITALS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "watermark_lag": ("Watermark lag", wording.span),
    "watermark_rate": ("Watermark rate", rate),
    "late_share": ("Late share", wording.share),
    "partition_spread": ("Partition spread", wording.span),
}


def verdict(findings: Sequence[Finding]) -> str:
    errors = sum(each.severity == "error" for each in findings)
    parts = [counted(count, noun) for count, noun in ((errors, "error"), (len(findings) - errors, "warning")) if count]
    return f"{' and '.join(parts)}." if parts else "No findings."


def all_clear(history: History) -> str:
    """Return the sentence for a diagnosis with no findings, which may still have a few late rows."""
    if history.is_all_filtered:
        return "No row passes where, so the job has no result."
    if not history.late_rows:
        return "Nothing holds the watermark back, and no row is late."
    return f"Nothing holds the watermark back. The loss of {counted(history.late_rows, 'late row')} is within limits."


def opening(report: Report) -> str:
    counts = verdict(report.findings)
    return counts if report.findings else f"{counts} {all_clear(report.history)}"


def about_the_log(profile: Profile, history: History) -> list[str]:
    if not profile.rows:
        return ["The log has no rows."]
    if history.is_all_filtered:
        return [f"The log has {counted(profile.rows, 'row')}, and where lets none through."]
    span = ""
    if profile.start and profile.end:
        span = f", from {profile.start:%Y-%m-%d %H:%M:%S} to {profile.end:%Y-%m-%d %H:%M:%S %Z}"
    lines = [
        f"{counted(profile.rows, 'row')} over {wording.span(profile.span)}{span.rstrip()}; "
        f"{wording.share(profile.out_of_order)} out of order."
    ]
    for title, values in (("Delay in arriving", profile.delays), ("Behind earlier rows", profile.lags)):
        if history.job.arrival is not None or values is profile.lags:
            lines.append(f"{title}: {', '.join(f'{name} {wording.span(value)}' for name, value in values.items())}.")
    return lines if history.is_exact else [*lines, INEXACT]


def vital_rows(vitals: Mapping[str, Vital]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name, vital in vitals.items():
        title, words = VITALS[name]
        bound = "at least" if name == "watermark_rate" else "up to"
        state = "" if vital.value is None else "ok" if vital.healthy else "unhealthy"
        rows.append((title, words(vital.value), f"{bound} {words(vital.limit)}", state))
    return rows


def by_hold(profile: Profile) -> Any:
    """Return the partitions' numbers, starting with the one that held the watermark back longest."""
    return np.argsort(-profile.partitions["held"].to_numpy(), kind="stable")


def partition_rows(profile: Profile, most: int) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for number in by_hold(profile)[:most]:
        name, count, pace, lag, silence, held = (python_value(column[number]) for column in profile.partitions.columns)
        pace = "-" if pace is None else wording.count(pace) if pace >= 100 else f"{pace:.3g}"
        rows.append(
            (spelled(name), wording.count(count), pace, wording.span(lag), wording.span(silence), wording.share(held))
        )
    return rows


def unprinted_partitions(profile: Profile) -> list[str]:
    more = len(profile.partitions) - PARTITIONS_PRINTED
    return [f"... and {more:,} more"] if more > 0 else []


def prescription_lines(
    options: Mapping[str, Any],
    before: Outcome | None,
    after: Outcome | None,
    remaining: Sequence[Finding],
    history: History,
    *,
    is_tried: bool,
) -> list[str]:
    """Say what to set, what that did in a replay, and which errors are left. The first line stands alone."""
    if not options:
        return []
    lines = [instruction(options, flags=not history.name)]
    if not is_tried:
        lines.append("This advice is untried, as the log can be read only once. Save it to a file to have it replayed.")
    elif after is None:
        lines.append("Replayed on this log, the job still stops with an error.")
    else:
        lines.append(effect(before, after))
        if is_worse_in_both(after, before):
            lines[-1] += " The job as given misreads the log, so its own figures say little."
        job = history.job.replace(**options)
        if job.emit == "final" and job.allowed_lateness.nanos:
            lines[-1] += f" With emit='final', a result also waits for the allowed_lateness of {job.allowed_lateness}."
        if not remaining:
            lines.append("No error is left.")
    lines += [f"The error {each.code} is left. {each.message} {each.fix}" for each in remaining]
    if history.has_checkpoint:
        lines.append(upgrade_note(list(options)))
    return lines


def text_of(report: Report) -> str:
    profile, history = report.profile, report.history
    blocks = [opening(report), *map(_finding_text, report.findings)]
    if report.uncovered:
        blocks += [UNCOVERED, *map(_finding_text, report.uncovered)]
    if report.prescription:
        first, *others = report.prescription
        blocks.append("\n".join(["PRESCRIPTION", f"  {first}", *(_wrapped(line, "  ") for line in others)]))
    blocks += [_wrapped(report.why.message), "\n".join(about_the_log(profile, history))]
    blocks.append(_table([VITAL_HEADINGS, *vital_rows(report.vitals)]))
    if history.partitioned:
        table = _table([PARTITION_HEADINGS, *partition_rows(profile, PARTITIONS_PRINTED)])
        blocks.append("\n".join([table, *unprinted_partitions(profile)]))
    return "\n\n".join(blocks)


def _finding_text(finding: Finding) -> str:
    # The fix stays on one line, so that its flags can be copied.
    return f"{finding.severity.upper()} {finding.code}\n{_wrapped(finding.message, '  ')}\n  Fix: {finding.fix}"


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows)
