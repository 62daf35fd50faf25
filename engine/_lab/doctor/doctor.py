"""The function `doctor` examines each log of a job, a join or a flow, and has its prescription tried."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypedDict, Unpack, overload

from engine._api.flow import Flow
from engine._api.job import Job
from engine._api.join import Join
from engine._join.sides import join_fitted_to
from engine._lab.doctor import fixes
from engine._lab.doctor.diagnosis import Diagnosis, FlowDiagnosis
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.examination import Examination, examine
from engine._lab.doctor.history import history_of
from engine._lab.doctor.joins import JoinDiagnosis, explain_join
from engine._lab.doctor.limits import Limits
from engine._lab.doctor.prescription import Checkup, Prescriber, untried
from engine._lab.doctor.profile import profile_of
from engine._lab.doctor.vitals import vitals_of
from engine._lab.outcome import with_counts_of_flow
from engine._lab.subjects import Subject, subjects_of, with_changes
from engine._run.resources import Resources
from engine._sources.locations import FolderLike, parse_folder
from engine._spec.quantities import DurationLike, InstantLike, parse_instant
from engine._write.store import CheckpointFolder


class _DoctorSettings(TypedDict, total=False):
    why: InstantLike | None
    max_lag: DurationLike
    min_rate: float
    max_late: float | str
    max_spread: DurationLike
    threads: int | None
    memory_limit: int | str
    checkpoint: FolderLike | None


@overload
def doctor(job: Job, source: object, **settings: Unpack[_DoctorSettings]) -> Diagnosis: ...


@overload
def doctor(job: Join, source: object, right: object = None, **settings: Unpack[_DoctorSettings]) -> JoinDiagnosis: ...


@overload
def doctor(job: Flow, source: object, **settings: Unpack[_DoctorSettings]) -> FlowDiagnosis: ...


def doctor(
    job: Job | Join | Flow,
    source: object,
    right: object = None,
    *,
    why: InstantLike | None = None,
    max_lag: DurationLike = "30s",
    min_rate: float = 0.9,
    max_late: float | str = "0.1%",
    max_spread: DurationLike = "5s",
    threads: int | None = None,
    memory_limit: int | str = "1GiB",
    checkpoint: FolderLike | None = None,
) -> Diagnosis | JoinDiagnosis | FlowDiagnosis:
    """Say what keeps a job's windows from firing, or from being right, and give one prescription that was replayed.

    Args:
        source: The log. A join or a flow takes a dict of its logs; a join also takes its left and then its `right`.
        why: A time whose window to explain. By default, the doctor explains the oldest that is open at the end.
        max_lag: How far a healthy watermark may trail the clock, beyond the job's delay.
        min_rate: The seconds that a healthy watermark gains for each second of the clock.
        max_late: The share of the rows that may be late.
        max_spread: How far the watermarks of healthy partitions may lie apart.
        threads: By default, the cores that the process may use.
        memory_limit: State that grows past this size is dropped and reported, and the replay goes on.
        checkpoint: The job's checkpoint folder. If that holds a checkpoint, the prescription says how to go on from it.
    """
    subjects = subjects_of("doctor", job, source, right)
    limits, resources = Limits.parse(max_lag, min_rate, max_late, max_spread), Resources.parse(threads, memory_limit)
    time = None if why is None else parse_instant(why, "why")
    has_checkpoint = checkpoint is not None and CheckpointFolder(parse_folder(checkpoint, "checkpoint")).exists
    seen, first, explanation = list[Examination](), list[tuple[Diagnosis, Checkup]](), None
    with ExitStack() as stack:
        for subject in subjects:
            with subject.naming():
                seen.append(stack.enter_context(closing(examine(subject, subject.job, resources, limits, time))))
            first.append(_observed(Evidence(seen[-1], limits), has_checkpoint))
        if isinstance(job, Join):
            explanation = explain_join(join_fitted_to(job, *(each.source for each in subjects)), seen, time)

    found = {each.name: _prescribed(each, *own, resources, limits) for each, own in zip(subjects, first, strict=True)}
    cured = with_changes(job, {name: each.prescription for name, each in found.items()})
    before = with_counts_of_flow({name: each.before for name, each in found.items()}, job, subjects, resources)
    after = with_counts_of_flow({name: each.after for name, each in found.items()}, cured, subjects, resources)
    found = {name: replace(each, job=cured, before=before[name], after=after[name]) for name, each in found.items()}
    if explanation is not None:
        left, right = (replace(each, explanation=explanation) for each in found.values())
        return JoinDiagnosis(left=left, right=right, explanation=explanation)
    return found[""] if isinstance(job, Job) else FlowDiagnosis(found)


def _prescribed(
    subject: Subject, diagnosis: Diagnosis, checkup: Checkup, resources: Resources, limits: Limits
) -> Diagnosis:
    if subject.can_be_opened_again:
        with subject.naming():
            prescription = Prescriber(subject, resources, limits, checkup).prescribe()
    else:
        prescription = untried(subject, checkup.findings)
    return replace(
        diagnosis,
        findings=fixes.as_prescribed(checkup.findings, prescription, flags=not subject.name),
        prescription=prescription.options,
        is_tried=subject.can_be_opened_again,
        before=prescription.before,
        after=prescription.after,
        uncovered=fixes.uncovered(checkup.findings, prescription, flags=not subject.name),
        remaining=fixes.remaining(checkup.findings, prescription),
    )


def _observed(evidence: Evidence, has_checkpoint: bool) -> tuple[Diagnosis, Checkup]:
    """Gather all that needs the state of the examination, so that the state can be freed before any further replay."""
    checkup = Checkup.of(evidence)
    diagnosis = Diagnosis(
        findings=checkup.findings,
        profile=profile_of(evidence),
        vitals=vitals_of(evidence),
        explanation=evidence.seen.explanation(evidence.watermark),
        stats=evidence.stats,
        _history=history_of(evidence, has_checkpoint=has_checkpoint),
    )
    return diagnosis, checkup
