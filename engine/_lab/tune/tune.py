"""The function `tune` takes each log through the check, the search and the contest, and assembles one job."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

from engine._api.flow import Flow
from engine._api.job import Job
from engine._api.join import Join
from engine._errors import FloodmarkError, JobError, changing_state
from engine._lab.outcome import INEXACT, Outcome, is_worse_in_both, outcome_of, with_counts_of_flow
from engine._lab.subjects import READING_OPTIONS, Changes, Subject, subjects_of, with_changes
from engine._lab.tune.baseline import TunedLog
from engine._lab.tune.check import Checked, check_log
from engine._lab.tune.constraints import Constraints
from engine._lab.tune.contest import Contest, counting_job
from engine._lab.tune.engines import Engine, parse_engine
from engine._lab.tune.search import GUARDS, Search, Variant, with_responses
from engine._lab.tune.settings import settings_for
from engine._lab.tune.tuning import FlowTuning, Tuning
from engine._run.reading import in_widest_types
from engine._run.resources import Resources
from engine._spec.options import Options
from engine._spec.quantities import DurationLike
from engine._spec.watermarks import Hindsight, Punctuated, Strategy

Strategies = Iterable[Strategy | str] | Strategy | str | None


class _TuneSettings(TypedDict, total=False):
    max_wrong_windows: int | float | str | None
    max_wait: DurationLike | None
    engine: str
    check: bool
    threads: int | None


@overload
def tune(
    job: Job,
    source: object,
    strategies: Strategies = None,
    max_loss: float | str | None = None,
    **settings: Unpack[_TuneSettings],
) -> Tuning: ...


@overload
def tune(
    job: Join | Flow,
    source: object,
    strategies: object = None,
    max_loss: float | str | None = None,
    **settings: Unpack[_TuneSettings],
) -> FlowTuning: ...


def tune(
    job: Job | Join | Flow,
    source: object,
    strategies: object = None,
    max_loss: float | str | None = None,
    *,
    max_wrong_windows: int | float | str | None = None,
    max_wait: DurationLike | None = None,
    engine: str = "floodmark",
    check: bool = True,
    threads: int | None = None,
) -> Tuning | FlowTuning:
    """Check a log, replay it under several watermarks, and give the job that waits least within `max_loss`.

    Args:
        source: The log. A join or a flow takes a dict of its logs; `tune(join, left, right)` works too.
        strategies: The strategies to compare. By default, `tune` tries a range that suits the log.
        max_loss: The share of the rows that may be late. The default is 0.001.
        max_wrong_windows: The number, or the share, of the windows that may lack a row. By default there is no limit.
        max_wait: The longest mean wait. By default there is no limit.
        engine: With "flink", "flink-sql" or "spark", only what that engine can do is compared.
        check: With False, the log is taken as it is: `tune` neither mends it nor stops at a fault.
        threads: By default, the cores that the process may use.
    """
    right = None
    if isinstance(job, Join) and not (isinstance(source, Mapping) and set(source) == {"left", "right"}):
        right, strategies = strategies, None
    subjects = subjects_of("tune", job, source, right)
    limits = Constraints.parse(max_loss, max_wrong_windows, max_wait)
    if limits.wrong_windows is not None and all(each.by_row for each in subjects):
        raise JobError("max_wrong_windows needs a log whose rows go straight into windows. Use max_loss.")
    if strategies is not None and (isinstance(strategies, str) or not isinstance(strategies, Iterable)):
        strategies = [strategies]
    named: list[Any] = list(strategies or ())
    target, resources = parse_engine(engine), Resources.parse(threads, None)
    tunings = {}
    for subject in subjects:
        with subject.naming():
            tunings[subject.name] = _LogTuner(subject, named, limits, target, resources).tuning(check=check)
    if all(each.recommended is not None for each in tunings.values()):
        tuned = with_changes(job, {name: each.changes for name, each in tunings.items()})
        before = with_counts_of_flow({name: each.before for name, each in tunings.items()}, job, subjects, resources)
        after = with_counts_of_flow({name: each.after for name, each in tunings.items()}, tuned, subjects, resources)
        tunings = {
            name: replace(each, job=tuned, before=before[name], after=after[name]) for name, each in tunings.items()
        }
    return tunings[""] if isinstance(job, Job) else FlowTuning(logs=tunings)


class _LogTuner:
    def __init__(
        self, subject: Subject, named: list[Strategy | str], limits: Constraints, engine: Engine, resources: Resources
    ) -> None:
        self._subject, self._engine, self._resources = subject, engine, resources
        self._limits = replace(limits, wrong_windows=None) if subject.by_row else limits
        job = subject.job
        self._named = [job.replace(watermark=each).watermark for each in named]
        if unknown := [each for each in self._named if not engine.allows(each)]:
            raise JobError(f"{engine.title} has no equal of {unknown[0]}. Try bounded(), in whole milliseconds.")
        if not engine.has_window(job):
            raise JobError(f"{engine.title} has no equal of {job.window}. Give the window that it will run.")
        if subject.name and "allowed_lateness" in engine.restrictions(job):
            raise JobError(f"{engine.title} has no allowed lateness. Remove allowed_lateness from the flow's window.")
        if not subject.stand_in.needs_watermark:
            raise JobError(
                "No step of this flow waits for a watermark or takes a row as late, so there is none to tune."
            )
        marks = (each.column for each in self._named if isinstance(each, Punctuated))
        subject.more_times = [name for name in marks if name not in job.columns]
        if engine.filters_after_watermarks:
            subject.let_dropped_rows_move_the_watermark()

    def tuning(self, *, check: bool) -> Tuning:
        subject, engine, resources = self._subject, self._engine, self._resources
        with subject.rereadable(resources), changing_state():
            changes = engine.restrictions(subject.job)
            checked = check_log(subject, subject.job.replace(**changes), resources, heeds_findings=check)
            changes = checked.mends | changes
            changes |= engine.partitioning(subject, subject.job.replace(**changes), checked.partitions_to_declare)
            job = subject.job.replace(**changes)
            return in_widest_types(subject.open(job, resources), lambda: self._searched(job, changes, checked, check))

    def _searched(self, job: Options, changes: Changes, checked: Checked, check: bool) -> Tuning:
        counting = counting_job(job, self._engine, by_row=self._subject.by_row)
        log = TunedLog(self._subject, counting, self._resources, checked.rows)
        search = Search(log, counting, checked, self._engine, self._limits.loss)
        variant = search.best(is_free=check and not self._named)
        tuning = self._contested(log, job, changes, variant, checked)
        if changes.keys() & READING_OPTIONS or isinstance(job.watermark, Hindsight):
            return tuning
        # The search compares fixed bounds, and the job's own strategy may do better with the job's own options.
        if variant.options and is_worse_in_both(tuning.after, tuning.before):
            guards = {name: value for name, value in variant.options.items() if name in GUARDS}
            for fewer in (guards, {}):
                plainer = self._contested(log, job, changes, search.surveyed([fewer])[0], checked)
                if plainer.after is not None and not is_worse_in_both(plainer.after, plainer.before):
                    return plainer
        return tuning

    def _contested(self, log: TunedLog, job: Options, changes: Changes, variant: Variant, checked: Checked) -> Tuning:
        job, changes = job.replace(**variant.options), changes | variant.options
        contest = Contest(job, log, variant.survey, self._limits, self._engine, self._named)
        findings = with_responses(checked, variant.options, self._engine)
        tuning = contest.tuning()
        tuning = replace(tuning, findings=findings, caveats=[*checked.caveats, *tuning.caveats])
        if not self._subject.stand_in.is_exact:
            tuning = replace(tuning, caveats=[*tuning.caveats, INEXACT])
        if tuning.recommended is None:
            return tuning
        strategy = tuning.recommended
        is_built_in = type(strategy).watermarks is Strategy.watermarks
        settings = settings_for(self._engine, job, changes | {"watermark": str(strategy)}, contest.fixed_bound)
        return replace(
            tuning,
            changes=changes | {"watermark": str(strategy) if is_built_in else strategy},
            settings=settings,
            before=self._as_given(contest, is_changed=bool(changes)),
        )

    def _as_given(self, contest: Contest, *, is_changed: bool) -> Outcome | None:
        """Return the outcome of the job as it was given, or None if that stops with an error."""
        subject = self._subject
        if not is_changed and (own := contest.own_outcome()) is not None:
            return own
        try:
            return outcome_of(subject, subject.job, self._resources)
        except FloodmarkError:
            return None
