"""`floodmark doctor` prints the diagnosis of a job on a log."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

from engine._api.job import Job
from engine._arrow.arrays import python_values
from engine._cli.cells import json_cells
from engine._cli.execution import allow_many_open_files
from engine._cli.flags import FileFlags, JobFlags, Logs, Text, flag, switch
from engine._cli.job_file import described
from engine._cli.printers import print_text
from engine._cli.terminal import printable, progress_bar, say
from engine._display import require_extra
from engine._lab.doctor.diagnosis import ByLog, Diagnosis
from engine._lab.doctor.doctor import doctor

_DOCTOR, _VITALS = "Diagnosis", "Thresholds of the vital signs"
_DEFAULT_WINDOW = "tumbling(1m)"


def command(
    logs: Logs,
    file_flags: FileFlags,
    job_flags: JobFlags,
    why: Annotated[Text, flag(_DOCTOR, "TIME", "Explain the window that holds this time.")] = None,
    as_json: Annotated[bool, switch(_DOCTOR, "--json", "Print the whole diagnosis as JSON.")] = False,
    report: Annotated[Text, flag(_DOCTOR, "FILE.html", "Also write a page with charts.")] = None,
    threads: Annotated[int | None, flag(_DOCTOR, "N", "The default is one for each core.")] = None,
    memory_limit: Annotated[Text, flag(_DOCTOR, "SIZE", "Drop state past this size. The default is 1GiB.")] = None,
    checkpoint: Annotated[Text, flag(_DOCTOR, "DIR", "The job's checkpoint, to be told how to go on from it.")] = None,
    max_lag: Annotated[Text, flag(_VITALS, "DURATION", "The lag behind the clock. The default is 30s.")] = None,
    min_rate: Annotated[Text, flag(_VITALS, "RATIO", "Seconds gained each second. The default is 0.9.")] = None,
    max_late: Annotated[Text, flag(_VITALS, "SHARE", "The share of late rows. The default is 0.1%.")] = None,
    max_spread: Annotated[Text, flag(_VITALS, "DURATION", "The gap between partitions. The default is 5s.")] = None,
) -> None:
    """Say why windows do not fire, or lose rows, and what to set. Exits with 1 if it finds an error.

    Only --time is needed: floodmark doctor events.parquet --time ts. A join or a flow takes its logs as NAME=PATH.
    """
    job, sources, options = described(job_flags, file_flags, logs, window=_DEFAULT_WINDOW)
    if report is not None:
        require_extra()
    given: dict[str, Any] = {"why": why, "threads": threads, "memory_limit": memory_limit, "checkpoint": checkpoint}
    given |= {"max_lag": max_lag, "min_rate": min_rate, "max_late": max_late, "max_spread": max_spread}
    given = {name: value for name, value in given.items() if value is not None}
    allow_many_open_files()  # A prescription may read the files side by side.
    with progress_bar():
        diagnosis: Diagnosis | ByLog = doctor(job, sources, **given)
    if isinstance(job, Job) and "window" not in options:
        say(f"No --window was given, so the doctor took {_DEFAULT_WINDOW}.")
    text = json.dumps(_as_json(diagnosis), default=_as_text) if as_json else printable(str(diagnosis), keep="\n")
    print_text(text + "\n")
    if report is not None:
        diagnosis.write_report(report)
        say(f"The report is in {report}.")
    if any(each.severity == "error" for each in diagnosis.findings):
        raise typer.Exit(1)


def _as_text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _as_json(diagnosis: Diagnosis | ByLog) -> dict[str, Any]:
    if isinstance(diagnosis, ByLog):
        return {"logs": {name: _as_json(each) for name, each in diagnosis.logs.items()}}
    table = diagnosis.profile.partitions
    names = map(json.loads, python_values(json_cells(table["partition"].combine_chunks())))
    rows = zip(names, table.drop_columns("partition").to_pylist(), strict=True)
    return {
        "findings": [asdict(each) for each in diagnosis.findings],
        "prescription": diagnosis.prescription,
        "is_tried": diagnosis.is_tried,
        "before": diagnosis.before and asdict(diagnosis.before),
        "after": diagnosis.after and asdict(diagnosis.after),
        "uncovered": [asdict(each) for each in diagnosis.uncovered],
        "remaining": [asdict(each) for each in diagnosis.remaining],
        "explanation": vars(diagnosis.explanation),
        "profile": vars(diagnosis.profile) | {"partitions": [{"partition": name, **row} for name, row in rows]},
        "vitals": {
            name: {"value": each.value, "limit": each.limit, "healthy": each.healthy}
            for name, each in diagnosis.vitals.items()
        },
        "stats": vars(diagnosis.stats),
    }
