"""`tune` first has the doctor examine the log. It mends how the log is read, or stops and names the cause."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine._errors import InputError, JobError
from engine._lab.doctor.checks import clocks, findings_of, stalls
from engine._lab.doctor.evidence import Evidence, distance
from engine._lab.doctor.examination import examine
from engine._lab.doctor.findings import READING_CODES, STRAY_CODES, Finding, advice_of, with_fix
from engine._lab.doctor.limits import Limits
from engine._lab.subjects import Changes, Subject, without_state
from engine._lab.tune.rounding import round_delays, rounded_up
from engine._plan.timing import UNSET
from engine._run.resources import Resources
from engine._spec.options import Options
from engine._spec.quantities import Duration

PARTITION_CODES = ("idle-partition", "slow-partition")
_ORDER_CODES = ("files-overlap", "not-in-arrival-order")
_LIMITS = Limits.parse("30s", 0.9, "0.1%", "5s")
_MOST_ROUNDS = 6
_ROWS_TO_JUDGE_ORDER = 100
"""Without arrival times, a shorter log may look shuffled merely because it spans little more than its delays."""


@dataclass(frozen=True)
class Checked:
    """This class holds what the check found, and the values that are worth a search on this log."""

    rows: int
    partitions_to_declare: Any
    mends: Changes
    mended: list[Finding]
    noticed: list[Finding]
    """These findings are about the log as mended."""
    guards: list[Changes]
    furthest_stray: Duration
    idle_afters: list[str]
    max_holds: list[str]
    caveats: tuple[str, ...] = ()
    """These sentences say why the log's order may not be that of a live job."""


def check_log(subject: Subject, job: Options, resources: Resources, *, heeds_findings: bool) -> Checked:
    """Examine the log until no mend is left. Without `heeds_findings`, only count its rows and list its partitions."""
    # Under never(), the doctor shows what would disturb any watermark, whatever delay the job has now.
    plain = without_state(job).replace(watermark=None)
    mends, mended = Changes(), list[Finding]()
    for _ in range(_MOST_ROUNDS):
        with closing(examine(subject, plain.replace(**mends), resources, _LIMITS)) as seen:
            evidence = Evidence(seen, _LIMITS)
            if not heeds_findings:
                return Checked(evidence.stats.rows, evidence.partitions_to_declare, {}, [], [], [], Duration(0), [], [])
            added, left = Changes(), list[Finding]()
            for found in findings_of(evidence):
                mend = _mend_for(found, evidence)
                if mend.items() - mends.items() and all(
                    added.get(name, value) == value for name, value in mend.items()
                ):
                    added |= mend
                    mended.append(with_fix(found, mend, _remark(found, mend), flags=False))
                else:
                    left.append(found)
            mends |= added
            try:
                job.replace(**mends)
            except JobError as error:
                raise _refusal(mended[-1], f"The usual cure does not suit this job: {error}") from None
            # The examination has itself rejected invalid rows, and assumed a unit that was missing.
            assumed = {"on_invalid": "reject", "time_unit": seen.missing_unit and seen.missing_unit.likely}
            if added.items() <= assumed.items():
                _stop_at_unmended(left, mended, evidence)
                return _checked(evidence, mends, mended, left)
    raise _refusal(mended[-1], "No options that were tried mend that.")


def _mend_for(found: Finding, evidence: Evidence) -> Changes:
    """Return the options by which `tune` mends a finding. The doctor's own may suit a replay, and not a live job."""
    if found.code in _ORDER_CODES and evidence.has_arrivals:
        # A sort by a copy of the event time would remove the very disorder that the watermark must allow for.
        hides_disorder = evidence.is_arrival_a_copy and evidence.seen.sample["behind"].any()
        return {} if hides_disorder else {"order": "arrival"}
    if "on_invalid" in found.options:
        return {"on_invalid": "reject"}  # Arrival times in place of event times would move the watermark.
    is_mend = found.code in READING_CODES and not found.options.keys() & {"watermark", "time"}
    return dict(found.options) if is_mend else {}


def _remark(found: Finding, mend: Changes) -> str:
    if "order" in mend:
        return "That replays the rows as they came, which a live job does anyway."
    return "Those rows then go to `rejected`." if "on_invalid" in mend else advice_of(found)


def _refusal(found: Finding, cure: str) -> InputError:
    return InputError(
        f"tune cannot choose a watermark for this log, because of {found.code}. {found.message} {cure} "
        "To tune the log as it is, set check=False (--no-check)."
    )


def _stop_at_unmended(left: list[Finding], mended: list[Finding], evidence: Evidence) -> None:
    for found in left:
        if found.code in _ORDER_CODES and evidence.rows >= _ROWS_TO_JUDGE_ORDER:
            cure = "Set arrival to a column that says when each row arrived, or export the rows in that order."
            if evidence.is_arrival_a_copy:
                cure = (
                    f"The times in {evidence.job.arrival!r} equal the event times, and do not say when a row arrived. "
                    "Name a column that does, or leave arrival out if the rows are in the order in which they came."
                )
            raise _refusal(found, cure)
        if found.code in READING_CODES and found.severity == "error":
            raise _refusal(found, found.fix)
    rejecting = [each for each in mended if each.options.keys() & {"on_invalid", "valid_range"}]
    if rejecting and evidence.stats.rejected >= evidence.rows:
        raise _refusal(rejecting[0], "To set such rows aside would leave half of the log or less. Mend their source.")


def _checked(evidence: Evidence, mends: Changes, mended: list[Finding], left: list[Finding]) -> Checked:
    noticed = [each for each in left if each.code in (*READING_CODES, *STRAY_CODES, *PARTITION_CODES)]
    guards = clocks.guards(evidence, [each for each in noticed if each.code in STRAY_CODES])
    early = evidence.seen.early
    ahead = distance(early["arrival"], early["time"]).max(initial=0)
    furthest = max(ahead, evidence.outliers["excess"].max(initial=0))
    codes = {each.code for each in noticed}
    return Checked(
        rows=evidence.stats.rows,
        partitions_to_declare=evidence.partitions_to_declare,
        mends=mends,
        mended=mended,
        noticed=noticed,
        guards=[dict(each.options) for each in guards],
        furthest_stray=Duration(int(furthest) * evidence.timing.tick),
        idle_afters=_idle_afters(evidence, "idle-partition" in codes) if evidence.partitioned else [],
        max_holds=_max_holds(evidence, "slow-partition" in codes) if evidence.partitioned else [],
        caveats=_doubts_about_order(evidence, mends),
    )


def _doubts_about_order(evidence: Evidence, mends: Changes) -> tuple[str, ...]:
    cure = "To be sure, set arrival to a column that says when each row arrived."
    if "align" in mends:
        return (
            "The order in which the files' rows arrived is unknown. Reading the files side by side holds the watermark "
            f"back, so a live job may lose several times as many rows with this delay. {cure}",
        )
    is_order_known = evidence.has_arrivals and not evidence.is_arrival_a_copy
    if not is_order_known and evidence.rows >= _ROWS_TO_JUDGE_ORDER and not evidence.stats.out_of_order:
        return (
            "The log is in perfect order of event time, which is rare in a live stream. If its export sorted it, the "
            f"disorder is hidden, and this watermark will lose rows. {cure}",
        )
    return ()


def _round_texts(evidence: Evidence, spans: list[float]) -> list[str]:
    tick = evidence.timing.tick
    rounded = {rounded_up(span, round_delays(tick)) for span in spans}
    return [str(Duration(span * tick)) for span in sorted(filter(None, rounded))]


def _idle_afters(evidence: Evidence, is_stalled: bool) -> list[str]:
    """Return timeouts that normal silences do not reach, up to one that no silence reaches if the job has its own."""
    span, own = evidence.timing.span, evidence.job.idle_after
    longest = evidence.longest_silences.max(initial=0)
    is_own_reached = own is not None and longest > span(own)
    if not is_stalled and not is_own_reached:
        return []
    shortest = span(evidence.idle_after)
    spans = [float(each) for each in (shortest, 5 * shortest) if each < longest]
    if patient := stalls.patient_idleness(evidence):
        spans.append(span(patient))
    if is_own_reached:
        spans.append(max(1.2 * longest, shortest))
    return _round_texts(evidence, spans)


def _max_holds(evidence: Evidence, is_slow: bool) -> list[str]:
    """Return holds from the partitions' healthy spread up, and one that is never reached if the job has its own."""
    moments, own = evidence.moments, evidence.job.max_hold
    moments = moments[moments["lowest"] != UNSET]
    widest = np.max(distance(moments["lowest"], moments["highest"]), initial=0)
    is_own_reached = own is not None and widest > evidence.timing.span(own)
    if not is_slow and not is_own_reached:
        return []
    spans = [each for each in (evidence.spread_limit, 5 * evidence.spread_limit) if each < widest]
    if is_own_reached:
        spans.append(1.2 * widest)
    return _round_texts(evidence, spans)


def refuse_strays(checked: Checked, engine_title: str) -> InputError:
    """Return the error for strays that only a guard which the engine lacks could stop."""
    found = next(each for each in checked.noticed if each.code in STRAY_CODES)
    cure = f"{engine_title} has no guard against that. Set arrival or valid_range, so that such rows can be dropped."
    return _refusal(found, cure)
