"""The doctor returns a `Diagnosis` for a job."""

import os
from dataclasses import dataclass

from engine._api.explain import Explanation, explain
from engine._lab.doctor.checks import findings_of
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.examination import Examination
from engine._lab.doctor.findings import Finding
from engine._lab.doctor.history import History, history_of
from engine._lab.doctor.limits import Limits
from engine._lab.doctor.profile import Profile, profile_of
from engine._lab.doctor.text import text_of
from engine._lab.doctor.vitals import Vital, vitals_of
from engine._lab.doctor.why import oldest_at_the_end
from engine._lab.report import require_extra
from engine._run.display import text_html
from engine._run.results import Stats
from engine._spec.options import Options


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Diagnosis:
    """A diagnosis holds what the doctor found. `str` gives the text that `floodmark doctor` prints."""

    findings: list[Finding]
    """Errors come before warnings, and causes before their symptoms."""
    profile: Profile
    vitals: dict[str, Vital]
    """Each vital sign has the same name here as in `Stats`."""
    explanation: Explanation
    """This explains the window that holds `why`, or else the oldest one that is open when the log ends."""
    stats: Stats
    """The stats are taken after the last row, before the end of the input fires the remaining windows."""
    _history: History

    def __str__(self) -> str:
        return text_of(self.findings, self.profile, self.vitals, self.explanation, self._history)

    def __repr__(self) -> str:
        codes = ", ".join(each.code for each in self.findings) or "no findings"
        return f"<Diagnosis of {self.stats.rows:,} rows, {self.stats.late:,} late: {codes}>"

    def _repr_html_(self) -> str:
        return text_html(str(self))

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page. This method needs the extra `report`."""
        require_extra()
        from engine._lab.doctor.page import write_report

        write_report(path, self.findings, self.profile, self.vitals, self.explanation, self._history)


def diagnosis_of(job: Options, seen: Examination, limits: Limits) -> Diagnosis:
    evidence = Evidence(seen, limits)
    if seen.firing is None:
        watermark = evidence.watermark if seen.floor is None else seen.floor
        explanation = oldest_at_the_end(seen.executor, job, watermark, seen.forgotten)
    elif seen.floor is not None:  # Keys fire the window at different times.
        explanation = explain(seen.executor, seen.firing.time, job, seen.floor)
    else:
        explanation = seen.firing.explanation(seen.executor, evidence.watermark)
    return Diagnosis(
        findings=findings_of(evidence),
        profile=profile_of(evidence),
        vitals=vitals_of(evidence),
        explanation=explanation,
        stats=evidence.stats,
        _history=history_of(evidence),
    )
