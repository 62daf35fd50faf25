"""The doctor tries the fixes of its findings on the log, and combines those that help into one prescription.

One fault can hide another, and one fix can cause another fault. So each fix is examined together with the earlier ones,
in this order: how the log is read, stray times, lost rows, stalls, and last the warnings.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from engine._errors import FloodmarkError, InputError, JobError, StateError
from engine._lab.doctor.checks import clocks, findings_of, loss, stalls
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.examination import examine
from engine._lab.doctor.findings import READING_CODES, STALL_CODES, STRAY_CODES, Finding, with_fix
from engine._lab.doctor.limits import Limits
from engine._lab.outcome import Outcome, effect, is_worse_in_both, outcome_from, outcome_of, waits_longer
from engine._lab.subjects import READING_OPTIONS, Changes, Subject
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._spec.quantities import Duration
from engine._spec.watermarks import Never

_MOST_STEPS = 6
"""No stage takes more steps than this, even if each of them uncovers a new finding."""
_CHANGE_THE_QUESTION = {"where", "window"}


class Checkup(NamedTuple):
    """A checkup holds what one examination showed, without the state of its run."""

    findings: list[Finding]
    stats: Stats
    loss_cures: list[Finding]
    """Each of these would save the late rows directly, whatever made them late."""
    guards: list[Finding]
    patient_idleness: Duration | None
    """This `idle_after` outlasts every silence from which a partition returned."""
    ends_stalled: bool

    @classmethod
    def of(cls, evidence: Evidence) -> "Checkup":
        found = findings_of(evidence)
        cures = loss.direct_cures(evidence) if any(each.code == "late-share" for each in found) else []
        ends_stalled = not stalls.long_stalls(evidence)["ended"].all()
        guards = clocks.guards(evidence, [each for each in found if each.code in STRAY_CODES])
        return cls(found, evidence.stats, cures, guards, stalls.patient_idleness(evidence), ends_stalled)

    def errors(self, codes: Iterable[str] | None = None) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error" and (codes is None or each.code in codes)]


class Attempt(NamedTuple):
    """An attempt is the job with the fixes of some findings applied, and what an examination then showed."""

    steps: tuple[Finding, ...]
    checkup: Checkup

    @property
    def options(self) -> Changes:
        return {name: value for step in self.steps for name, value in step.options.items()}

    @property
    def lost(self) -> int:
        return self.checkup.stats.late + self.checkup.stats.rejected

    @property
    def loses_rows(self) -> bool:
        return bool(self.checkup.errors(["late-share"]))


class Refusal(NamedTuple):
    """A refusal says why a finding's fix is not in the prescription."""

    reason: str
    may_be_chosen: bool = False
    """Whether the fix is a trade that a user could still prefer."""
    is_best_left: bool = False
    """Whether the fault passed by itself, and every cure costs more than it does."""


@dataclass(frozen=True)
class Prescription:
    steps: tuple[Finding, ...]
    """The fixes of these findings make up the prescription. A later one overrides an earlier one."""
    options: Changes
    refusals: dict[str, Refusal] = field(default_factory=dict)
    """The findings whose fixes were left out have a refusal here, under their codes."""
    left: list[Finding] | None = None
    """The job has these findings under the prescription. They are None if it could not be tried."""
    before: Outcome | None = None
    after: Outcome | None = None


def untried(subject: Subject, findings: list[Finding]) -> Prescription:
    """Combine the fixes of the errors in a log that cannot be read again. A cause's fix wins over a symptom's."""
    steps, options = list[Finding](), Changes()
    for each in findings:
        if each.severity == "error" and each.options and not options.keys() & each.options.keys():
            try:
                subject.job.replace(**options, **each.options)
            except JobError:
                continue
            steps.append(each)
            options |= each.options
    return Prescription(tuple(steps), options)


class Prescriber:
    def __init__(self, subject: Subject, resources: Resources, limits: Limits, first: Checkup) -> None:
        self._subject, self._resources, self._limits = subject, resources, limits
        self._first = Attempt((), first)
        self._checkups: dict[frozenset[object], Checkup] = {frozenset(): first}
        self._outcomes: dict[frozenset[object], Outcome | None] = {}
        self._refusals: dict[str, Refusal] = {}

    def prescribe(self) -> Prescription:
        readable = self._repeat(self._first, self._mend_reading)
        baseline = readable if readable.options.keys() & READING_OPTIONS else self._first
        attempt = self._repeat(self._with_errors_cured(readable), lambda each: self._heed_a_warning(each, baseline))
        prescription = Prescription(attempt.steps, attempt.options, self._refusals, attempt.checkup.findings)
        if not attempt.steps:
            return prescription
        if (after := self._outcome(attempt)) is None:
            if attempt.checkup.errors(READING_CODES):  # The examination went past rows at which a run stops.
                return prescription
            after = outcome_from(attempt.checkup.stats, None)
        return replace(prescription, before=self._outcome(self._first), after=after)

    def _with_errors_cured(self, attempt: Attempt) -> Attempt:
        guarded = self._repeat(self._repeat(attempt, self._mend_reading), self._guard)
        return self._repeat(self._with_loss_cured(guarded), lambda each: self._end_a_stall(each, guarded))

    def _repeat(self, attempt: Attempt, improve: Callable[[Attempt], Attempt | None]) -> Attempt:
        for _ in range(_MOST_STEPS):
            if (better := improve(attempt)) is None:
                break
            attempt = better
        return attempt

    def _tried(self, attempt: Attempt, step: Finding) -> Attempt | None:
        """Examine the log with one more fix. Return None if that changes nothing, or gives a job that cannot run."""
        subject, options = self._subject, attempt.options | dict(step.options)
        key = frozenset(options.items())
        try:
            job = subject.job.replace(**options)
            if job == subject.job.replace(**attempt.options):
                return None
            if key not in self._checkups:
                with closing(examine(subject, job, self._resources, self._limits)) as seen:
                    self._checkups[key] = Checkup.of(Evidence(seen, self._limits))
        except (InputError, JobError) as error:
            self._refusals[step.code] = Refusal(f"Its usual fix was tried, and the job then cannot run: {error}")
            return None
        return Attempt((*attempt.steps, step), self._checkups[key])

    def _outcome(self, attempt: Attempt) -> Outcome | None:
        """Return the outcome of a plain run, or None if that stops with an error."""
        key = frozenset(attempt.options.items())
        if key not in self._outcomes:
            try:
                job = self._subject.job.replace(**attempt.options)
                self._outcomes[key] = outcome_of(self._subject, job, self._resources)
            except StateError:  # The state has passed the memory limit, which the examination survives.
                self._outcomes[key] = outcome_from(attempt.checkup.stats, None)
            except FloodmarkError:
                self._outcomes[key] = None
        return self._outcomes[key]

    def _wait(self, attempt: Attempt) -> float | None:
        """Return the mean wait for a result, which under emit="final" includes the allowed lateness."""
        outcome, job = self._outcome(attempt), self._subject.job.replace(**attempt.options)
        if outcome is None or outcome.wait_mean is None:
            return None
        return outcome.wait_mean + (job.allowed_lateness.total_seconds() if job.emit == "final" else 0)

    def _trial_text(self, attempt: Attempt, tried: Attempt) -> str:
        """Say which options `tried` adds to `attempt`, and what they did."""
        added = (f"{name}={value!r}" for name, value in tried.options.items() if attempt.options.get(name) != value)
        after = self._outcome(tried) or outcome_from(tried.checkup.stats, None)
        return f"The doctor tried {', '.join(added)}. {effect(self._outcome(attempt), after)}"

    def _mend_reading(self, attempt: Attempt) -> Attempt | None:
        for error in attempt.checkup.errors(READING_CODES):
            is_repeated = any(step.options == error.options for step in attempt.steps)
            if not is_repeated and (tried := self._tried(attempt, error)):
                return tried
        # Arrival times cannot stand in for event times that have no zone.
        for error in attempt.checkup.errors(["bad-times"]):
            if "on_invalid" in error.options:
                return self._tried(
                    attempt, with_fix(error, {"on_invalid": "reject"}, "Those rows then go to `rejected`.")
                )
        return None

    def _guard(self, attempt: Attempt) -> Attempt | None:
        for error in attempt.checkup.errors(STRAY_CODES):
            for guard in attempt.checkup.guards:
                if tried := self._tried(attempt, replace(guard, code=error.code, message=error.message)):
                    if tried.lost < attempt.lost:
                        return tried
                    self._refusals[error.code] = Refusal(f"A guard saves no rows. {self._trial_text(attempt, tried)}")
        return None

    def _with_loss_cured(self, attempt: Attempt) -> Attempt:
        return self._repeat(attempt, self._lose_less)

    def _lose_less(self, attempt: Attempt) -> Attempt | None:
        """Apply the cure for late rows that leaves the fewest errors and, of those, waits least."""
        tried = filter(None, (self._tried(attempt, cure) for cure in attempt.checkup.loss_cures))
        better = [each for each in tried if each.checkup.stats.late < attempt.checkup.stats.late]
        if len(better) > 1:
            better.sort(key=lambda each: (each.loses_rows, len(each.checkup.errors()), self._wait(each) or 0))
        return better[0] if better else None

    def _end_a_stall(self, attempt: Attempt, undelayed: Attempt) -> Attempt | None:
        """Apply a cure for a stall, with whatever delay saves the rows that it makes late, if results come sooner."""
        # A longer delay raises the limit on stalls, so those that showed without it get a trial too.
        done = {step.code for step in attempt.steps}
        earlier = [each for each in undelayed.checkup.errors(STALL_CODES) if each.code not in done]
        for error in [*earlier, *attempt.checkup.errors(STALL_CODES)]:
            cures = [error]
            if error.code == "idle-partition" and attempt.checkup.patient_idleness:
                cures.append(replace(error, options={"idle_after": str(attempt.checkup.patient_idleness)}))
            for cure in cures:
                if (alone := self._tried(attempt, cure)) is None:
                    continue
                tried = self._with_loss_cured(alone)
                if self._is_sooner(tried, attempt):
                    return tried
                if cure is error:
                    reason = f"Waiting costs less than the cure. {self._trial_text(attempt, tried)}"
                    self._refusals[error.code] = Refusal(reason, is_best_left=not attempt.checkup.ends_stalled)
        return None

    def _is_sooner(self, tried: Attempt, attempt: Attempt) -> bool:
        if tried.loses_rows and tried.lost > attempt.lost:
            return False
        before, after = self._wait(attempt), self._wait(tried)
        if before is None or after is None or before == after:
            return len(tried.checkup.errors()) < len(attempt.checkup.errors())
        return after < before

    def _heed_a_warning(self, attempt: Attempt, baseline: Attempt) -> Attempt | None:
        done = [step.options for step in attempt.steps]
        for warning in attempt.checkup.findings:
            if warning.severity == "error" or not warning.options or warning.options in done:
                continue
            if (reason := self._reason_not_to_try(warning)) is not None:
                self._refusals[warning.code] = Refusal(reason, may_be_chosen=True)
                continue
            cures = [warning]
            if warning.code == "future-outlier":
                cures = [replace(each, message=warning.message) for each in attempt.checkup.guards]
            for cure in cures:
                if (tried := self._tried(attempt, cure)) is None:
                    continue
                if warning.code in READING_CODES:  # Such a fault hides others, which are no fault of its fix.
                    tried = self._with_errors_cured(tried)
                if self._is_harmless(tried, attempt, baseline):
                    return tried
                if cure.options == warning.options:
                    is_trade = not is_worse_in_both(self._outcome(tried), self._outcome(attempt))
                    reason = self._trial_text(attempt, tried)
                    if not is_trade and cure.options.get("order") == "arrival":
                        reason += " The log's own order flatters the job. floodmark tune chooses for the true order."
                    self._refusals[warning.code] = Refusal(reason, may_be_chosen=is_trade)
        return None

    def _reason_not_to_try(self, warning: Finding) -> str | None:
        if warning.options.keys() & _CHANGE_THE_QUESTION:
            return "It changes what the job computes."
        if self._subject.name and "allowed_lateness" in warning.options:
            return "It is an option of the flow's window."
        if warning.code == "slow-partition" and isinstance(self._subject.job.watermark, Never):
            return "Under never(), no replay shows its price."
        return None

    def _is_harmless(self, tried: Attempt, attempt: Attempt, baseline: Attempt) -> bool:
        """Return whether a fix causes no error, keeps the loss in bounds, and does not both lose and wait more."""
        stats, errors = tried.checkup.stats, {each.code for each in attempt.checkup.errors()}
        if any(each.code not in errors for each in tried.checkup.errors()):
            return False
        if tried.lost > max(attempt.lost, self._limits.late * (stats.rows - stats.filtered)):
            return False
        if (after := self._outcome(tried)) is None:
            return True
        earlier = filter(None, map(self._outcome, (attempt, baseline)))
        return not any(
            (after.late > each.late or after.lost > each.lost) and waits_longer(after, each) for each in earlier
        )
