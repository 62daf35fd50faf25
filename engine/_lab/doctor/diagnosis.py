"""The doctor returns a `Diagnosis` for a job, and a `FlowDiagnosis` with one for each log of a join or a flow."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine._api.explain import Explanation
from engine._display import require_extra
from engine._lab.doctor.findings import Finding, worst_first
from engine._lab.doctor.history import History
from engine._lab.doctor.notebook import html_of
from engine._lab.doctor.profile import Profile
from engine._lab.doctor.text import Report, prescription_lines, text_of
from engine._lab.doctor.vitals import Vital
from engine._lab.outcome import Outcome
from engine._lab.subjects import log_phrase
from engine._run.results import Stats


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Diagnosis:
    """A diagnosis holds what the doctor found in one log. `str` gives the text that `floodmark doctor` prints."""

    findings: list[Finding]
    """These are the faults of the job as it was given. Errors come before warnings, and causes before symptoms."""
    prescription: dict[str, Any] = field(default_factory=dict)
    """These arguments for `replace` cure all the findings that options can cure. The dict is empty if none helps."""
    job: Any = None
    """This is the job, join or flow that the doctor was given, with the prescription applied."""
    is_tried: bool = False
    """Whether the advice was replayed on the log. A source that can be read only once does not allow that."""
    before: Outcome | None = None
    """The job as it was given had this outcome. It is None if that job stops with an error, or if `after` is None."""
    after: Outcome | None = None
    """The prescription had this outcome. It is None if the prescription is empty, untried or still stops the run."""
    uncovered: Sequence[Finding] = ()
    """The prescription also cures these faults, which showed only once others were mended."""
    remaining: Sequence[Finding] = ()
    """These errors are left under the prescription. The `fix` of each says why."""
    profile: Profile
    """The profile describes the log's times and partitions."""
    vitals: dict[str, Vital]
    """Each vital sign has the same name here as in `Stats`."""
    explanation: Explanation
    """This explains the window that holds `why`, or else the oldest one that is open when the log ends."""
    stats: Stats
    """The stats are taken after the last row, before the end of the input fires the remaining windows."""
    _history: History

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle. The diagnosis of an earlier release has no prescription."""
        vars(self).update({"prescription": {}} | state)

    def __str__(self) -> str:
        return text_of(_report_of(self))

    def __repr__(self) -> str:
        codes = ", ".join(each.code for each in self.findings) or "no findings"
        return f"<Diagnosis of {self.stats.rows:,} rows, {self.stats.late:,} late: {codes}>"

    def _repr_html_(self) -> str:
        return html_of({"": _report_of(self)})

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page. This method needs the extra `report`."""
        _write_page(path, {"": self})


def _report_of(diagnosis: Diagnosis) -> Report:
    lines = prescription_lines(
        diagnosis.prescription,
        diagnosis.before,
        diagnosis.after,
        diagnosis.remaining,
        diagnosis._history,
        is_tried=diagnosis.is_tried,
    )
    return Report(
        diagnosis.findings,
        diagnosis.uncovered,
        lines,
        diagnosis.profile,
        diagnosis.vitals,
        diagnosis.explanation,
        diagnosis._history,
    )


def _write_page(path: str | os.PathLike[str], logs: Mapping[str, Diagnosis]) -> None:
    require_extra()
    from engine._lab.doctor.page import write_report

    write_report(path, {name: _report_of(each) for name, each in logs.items()})


class ByLog:
    """This base class presents the diagnoses of a query's logs together."""

    @property
    def logs(self) -> Mapping[str, Diagnosis]:
        """This holds each log's diagnosis, by the log's name."""
        raise NotImplementedError

    @property
    def findings(self) -> list[Finding]:
        """These are the findings of all logs, worst first. Each message names the log that its fix is for."""
        return worst_first(
            [
                replace(each, message=f"{log_phrase(name)}: {each.message}")
                for name, diagnosis in self.logs.items()
                for each in diagnosis.findings
            ]
        )

    @property
    def prescription(self) -> dict[str, dict[str, Any]]:
        """This holds the prescription of each log that has one, by the log's name."""
        return {name: each.prescription for name, each in self.logs.items() if each.prescription}

    @property
    def job(self) -> Any:
        """This is the join or the flow, with the prescriptions of all its logs applied."""
        return next(iter(self.logs.values())).job

    def __str__(self) -> str:
        return "\n\n".join(f"{log_phrase(name)}:\n\n{each}" for name, each in self.logs.items())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(each.code for each in self.findings) or 'no findings'}>"

    def _repr_html_(self) -> str:
        return html_of({name: _report_of(each) for name, each in self.logs.items()})

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with a section for each log. This method needs the extra `report`."""
        _write_page(path, self.logs)


@dataclass(frozen=True, repr=False, eq=False)
class FlowDiagnosis(ByLog):
    """The doctor returns this for a flow. `str` gives the text that `floodmark doctor` prints."""

    _logs: Mapping[str, Diagnosis]

    @property
    def logs(self) -> Mapping[str, Diagnosis]:
        """This holds each log's diagnosis, by the log's name."""
        return self._logs
