"""The function `doctor` checks its arguments, and examines the log of a job or the two logs of a join."""

from contextlib import closing
from typing import TypedDict, Unpack, overload

from engine._api.job import Job
from engine._api.join import Join
from engine._errors import JobError
from engine._join.sides import join_fitted_to
from engine._lab.doctor.diagnosis import Diagnosis, diagnosis_of
from engine._lab.doctor.examination import examine
from engine._lab.doctor.joins import JoinDiagnosis, diagnose_join
from engine._lab.doctor.limits import Limits
from engine._run.job_sources import fitted_to
from engine._run.resources import Resources
from engine._sources.opening import require_end
from engine._spec.quantities import DurationLike, InstantLike, parse_instant


class _DoctorSettings(TypedDict, total=False):
    why: InstantLike | None
    max_lag: DurationLike
    min_rate: float
    max_late: float | str
    max_spread: DurationLike
    threads: int | None
    memory_limit: int | str


@overload
def doctor(job: Job, source: object, **settings: Unpack[_DoctorSettings]) -> Diagnosis: ...


@overload
def doctor(job: Join, source: object, right: object, **settings: Unpack[_DoctorSettings]) -> JoinDiagnosis: ...


def doctor(
    job: Job | Join,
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
) -> Diagnosis | JoinDiagnosis:
    """Replay a log once, and say what keeps the job's windows from firing, or from being right.

    A join takes its left and its right log. `why` is a time whose window to explain. The next four are the thresholds
    of the vital signs. State that grows past `memory_limit` is dropped and reported, and the replay goes on.
    """
    if not isinstance(job, Job | Join):
        raise JobError(f"doctor takes a Job and then a source, not a {type(job).__name__} first.")
    if isinstance(job, Join) == (right is None):
        raise JobError("doctor takes a Job and one source, or a Join and two: doctor(join, left, right).")
    require_end("doctor", source, right)
    limits, resources = Limits.parse(max_lag, min_rate, max_late, max_spread), Resources.parse(threads, memory_limit)
    time = None if why is None else parse_instant(why, "why")
    if isinstance(job, Join):
        return diagnose_join(join_fitted_to(job, source, right), (source, right), resources, limits, time)
    job = fitted_to(job, source)
    with closing(examine(job, source, resources, limits, time)) as seen:
        return diagnosis_of(job, seen, limits)
