"""`floodmark tune` prints a comparison of watermark strategies on each log, and can save the job that it recommends."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import pyarrow as pa
from rich.console import Console

from engine._cli.execution import allow_many_open_files
from engine._cli.flags import FileFlags, JobFlags, Logs, Text, Texts, flag, switch
from engine._cli.job_file import described
from engine._cli.terminal import fail, progress_bar, say
from engine._display import require_extra
from engine._lab.tune.summary import print_summaries
from engine._lab.tune.tune import tune
from engine._lab.tune.tuning import FlowTuning, Tuning
from engine._spec.quantities import NANOS, parse_share

_TUNING = "Tuning"


def command(
    logs: Logs,
    file_flags: FileFlags,
    job_flags: JobFlags,
    strategies: Annotated[
        Texts, flag(_TUNING, "STRATEGY", "Such as 'bounded(5s)'. Repeatable. By default, tune picks some.", "--try")
    ] = None,
    max_loss: Annotated[Text, flag(_TUNING, "SHARE", "The allowed share of late rows. The default is 0.1%.")] = None,
    max_wrong_windows: Annotated[
        Text, flag(_TUNING, "N|SHARE", "How many windows may lack a row, such as 10 or 1%.")
    ] = None,
    max_wait: Annotated[Text, flag(_TUNING, "DURATION", "The longest mean wait.")] = None,
    engine: Annotated[
        Text, flag(_TUNING, "ENGINE", "flink, flink-sql or spark: compare only what it can do.", "--for")
    ] = None,
    no_check: Annotated[bool, switch(_TUNING, "--no-check", "Take the log as it is, and mend nothing.")] = False,
    save: Annotated[Text, flag(_TUNING, "FILE.toml", "Save the recommended job as a job file.")] = None,
    as_json: Annotated[bool, switch(_TUNING, "--json", "Print all results as JSON.")] = False,
    report: Annotated[Text, flag(_TUNING, "FILE.html", "Also write a page with charts.")] = None,
    threads: Annotated[int | None, flag(_TUNING, "N", "The default is one for each core.")] = None,
) -> None:
    """Check a log, compare watermarks on it, and recommend one job. A join or a flow takes its logs as NAME=PATH.

    For example: floodmark tune events.parquet --time ts --arrival arrival --window 'tumbling(1m)'
    """
    given = described(job_flags, file_flags, logs)
    loss = None if max_loss is None else parse_share(max_loss, "--max-loss")
    if report is not None:
        require_extra()
    limits: dict[str, Any] = {"max_loss": loss, "max_wrong_windows": max_wrong_windows, "max_wait": max_wait}
    limits |= {"engine": engine or "floodmark", "check": not no_check}
    allow_many_open_files()  # Files that overlap are read side by side.
    with progress_bar():
        tuning: Tuning | FlowTuning = tune(given.query, given.sources, strategies, threads=threads, **limits)
    by_log = {"": tuning} if isinstance(tuning, Tuning) else tuning.logs
    if as_json:
        answers = {name: _as_json(each) for name, each in by_log.items()}
        print(json.dumps(answers.get("") or {"logs": answers}))
    elif sys.stdout.isatty():
        print_summaries(by_log, Console())
    else:
        print(tuning)
    if report is not None:
        tuning.write_report(report)
        say(f"The report is in {report}.")
    if save is not None:
        if tuning.job is None:
            fail(f"Nothing keeps all the limits, so {save} was not written. Loosen a limit.", 1)
        given.save(save, {name: each.changes for name, each in by_log.items()})
        say(f"The job is in {save}.")


def _as_json(tuning: Tuning) -> dict[str, Any]:
    delays = tuning.curve["delay"]
    seconds = delays.cast(pa.int64()).to_numpy() / (NANOS["s"] // NANOS[delays.type.unit])
    return {
        **{name: getattr(tuning, name) for name in ("rows", "windows", "clock", "max_loss", "settings", "per_key")},
        **{name: getattr(tuning, name) for name in ("engine", "changes", "loss_range", "caveats")},
        "before": tuning.before and asdict(tuning.before),
        "after": tuning.after and asdict(tuning.after),
        "findings": [asdict(each) for each in tuning.findings],
        "stretches": [] if tuning.stretches is None else tuning.stretches.to_pylist(),
        "recommended": None if tuning.recommended is None else str(tuning.recommended),
        "smallest_bound": tuning.smallest_bound and str(tuning.smallest_bound),
        "table": tuning.table.to_pylist(),
        "holdout": tuning.holdout.to_pylist(),
        "curve": tuning.curve.set_column(0, "delay", [seconds]).to_pylist(),
    }
