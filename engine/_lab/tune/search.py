"""Chooses the guards, and the options that let a partition go, together with the delay that each choice needs.

An option saves waiting and costs rows, or the reverse. So each variant is given the delay that keeps the limit on loss,
and the variants are compared by how far their watermarks then trail the clock.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine._lab.doctor.findings import STRAY_CODES, Finding, with_fix
from engine._lab.subjects import Changes
from engine._lab.tune.baseline import TunedLog
from engine._lab.tune.check import PARTITION_CODES, Checked, refuse_strays
from engine._lab.tune.engines import Engine
from engine._lab.tune.survey import Survey, surveys_of
from engine._plan.timing import ZonesDiffer
from engine._spec.options import Options

GUARDS = ("confirm_rows", "max_future")
_WORTH_AN_OPTION = 0.2
"""An option that mends no finding is added only if it saves this share of the lag."""
_WORTH_REJECTED_ROWS = 0.75
"""A guard that rejects more rows than the limit allows to be late must save this share."""


class Variant(NamedTuple):
    options: Changes
    survey: Survey

    @property
    def lag(self) -> float:
        """Return the mean seconds by which a watermark that keeps the limit trails the clock."""
        survey = self.survey
        delay = survey.safe_delay()
        if delay is None:
            return math.inf
        return (survey.mean_lag + max(delay, survey.least_delay)) * survey.timing.tick / 1e9

    def saves(self, other: "Variant", share: float) -> bool:
        """Return whether the lag is below the other's by more than this share."""
        if math.isinf(other.lag):
            return not math.isinf(self.lag)
        return other.lag - self.lag > share * abs(other.lag)


class Search:
    def __init__(self, log: TunedLog, job: Options, checked: Checked, engine: Engine, max_loss: float) -> None:
        self._log, self._job, self._checked, self._engine, self._max_loss = log, job, checked, engine, max_loss
        self._known: dict[frozenset[object], Variant] = {}

    def surveyed(self, variants: Sequence[Changes]) -> list[Variant]:
        """Survey, in one pass, those of the variants that are new. All must reject the same rows."""
        new = {key: each for each in variants if (key := frozenset(each.items())) not in self._known}
        if new:
            jobs = [self._job.replace(**each) for each in new.values()]
            surveys = surveys_of(self._log, jobs, self._max_loss, self._engine)
            self._known.update(zip(new, map(Variant, new.values(), surveys), strict=True))
        return [self._known[frozenset(each.items())] for each in variants]

    def best(self, *, is_free: bool) -> Variant:
        """Return the best variant. Unless the search `is_free`, it changes options only to answer a finding."""
        guard = self._guard() if self._checked.guards else {}
        if is_free or any(each.code in PARTITION_CODES for each in self._checked.noticed):
            return self._with_holds(guard)
        return self.surveyed([guard])[0]

    def _is_possible(self, options: Changes) -> bool:
        return not options.keys() & self._engine.lacks.keys()

    def _guard(self) -> Changes:
        """Prefer a guard that rejects no row, and take none if the strays are too near to matter."""
        checked = self._checked
        unguarded, *guarded = self.surveyed([{}, *(each for each in checked.guards if "max_future" not in each)])
        for guard in checked.guards:
            if "max_future" in guard:
                try:
                    guarded += self.surveyed([guard])
                except ZonesDiffer:  # Times with no zone cannot be compared with arrivals that have one.
                    continue
        are_outliers = any(each.code == "future-outlier" for each in checked.noticed)
        best = unguarded
        for each in guarded:
            survey = each.survey
            rejects_many = survey.rejected - unguarded.survey.rejected > sum(survey.allowed_by_half)
            # One stray beyond the delay can cost a live job all its rows, even if this log got off lightly.
            is_far = are_outliers and checked.furthest_stray.nanos > (survey.safe_delay() or 0) * survey.timing.tick
            is_needed = is_far and best is unguarded and not rejects_many
            pays = each.saves(best, _WORTH_REJECTED_ROWS if rejects_many else _WORTH_AN_OPTION)
            if self._is_possible(each.options) and (is_needed or pays):
                best = each
        if any(each.saves(best, 0.9) for each in guarded):
            raise refuse_strays(checked, self._engine.title)
        return best.options

    def _with_holds(self, guard: Changes) -> Variant:
        checked = self._checked
        idle: list[Changes] = [{"idle_after": each} for each in checked.idle_afters]
        held: list[Changes] = [{"max_hold": each} for each in checked.max_holds]
        idle, held = list(filter(self._is_possible, idle)), list(filter(self._is_possible, held))
        others = held + [first | each for first in idle[:1] for each in held]
        if checked.partitions_to_declare and self._job.known_partitions is None:
            others += [{"known_partitions": checked.partitions_to_declare} | each for each in ({}, *idle[:1])]
        best, *variants = self.surveyed([guard | each for each in ({}, *idle, *others)])
        is_stalled = any(each.code == "idle-partition" for each in checked.noticed)
        best = _better(best, variants[: len(idle)], 0 if is_stalled else _WORTH_AN_OPTION)
        return _better(best, variants[len(idle) :], _WORTH_AN_OPTION)


def _better(best: Variant, rivals: Sequence[Variant], share: float) -> Variant:
    rival = min(rivals, key=lambda each: each.lag, default=best)
    return rival if rival.saves(best, share) else best


def with_responses(checked: Checked, chosen: Changes, engine: Engine) -> list[Finding]:
    """Return the findings of the check, each with what `tune` did about it as its fix."""
    found = list(checked.mended)
    for each in checked.noticed:
        if each.code in PARTITION_CODES and not engine.has_partitions:
            continue
        if each.code in STRAY_CODES:
            cures, otherwise = list(GUARDS), "No guard shortens the wait on this log."
        elif each.code in PARTITION_CODES:
            cures = ["idle_after", "max_hold"]
            otherwise = (
                "A max_hold or an idle_after gains little on this log, or costs too many of that partition's rows."
            )
        else:
            cures, otherwise = [], f"tune took the log as it is. {'' if each.options else each.fix}".rstrip()
        options = {name: chosen[name] for name in cures if name in chosen}
        found.append(with_fix(each, options, "" if options else otherwise, flags=False))
    return found
