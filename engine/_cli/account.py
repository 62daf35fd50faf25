"""The account at the end of a run tells what became of the rows, and what to do about those that were lost."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from engine._api.job import Job
from engine._api.wording import counted
from engine._cli.terminal import fail, say, warn
from engine._run.unattended import WORRYING_LATE_SHARE
from engine._spec.changes import upgrade_note
from engine._spec.joins import SIDES

Places: TypeAlias = Mapping[str, str]
"""The folder or the sink of each table that was written. The results are under the empty name."""


def print_job_account(job: Job, whole: Any, first_rejection: str | None, places: Places, looks_ahead: bool) -> None:
    """Print a job's counts and warnings. `looks_ahead` allows advice that needs a first pass over the whole log."""
    stats = whole.this_call or whole
    say(f"{_row_counts(stats)}.")
    notes = [
        (True, _results(stats, places.get(""))),
        (stats.open_windows, f"{counted(stats.open_windows, 'window')} left open"),
        (stats.out_of_order, f"{counted(stats.out_of_order, 'row')} out of order"),
        (stats.partly_late, f"{stats.partly_late:,} late for some of their windows"),
        (stats.ignored_marks, f"{counted(stats.ignored_marks, 'watermark')} ignored"),
    ]
    say("; ".join(note for applies, note in notes if applies) + ".")
    _say_all_calls(whole)
    if stats.arrival_backwards:
        cure = f"Add --order arrival to replay it in that order.{_upgrade(whole, 'order')}"
        warn(
            f"Arrival times run backwards at {counted(stats.arrival_backwards, 'row')}, so the log is not in the order "
            f"in which it arrived. {cure if looks_ahead else 'Store it in that order.'}"
        )
    if (late := _share(stats, "late")) > WORRYING_LATE_SHARE:
        warn(f"{_percent(late)} of the rows came too late to count. {_late_cure(job, whole, looks_ahead)}")
    if stats.rejected:
        message = _rejections(stats, "row", first_rejection, places.get("rejected"))
        if stats.rejected == stats.rows - stats.filtered and job.on_invalid != "raise":
            message += " No row was usable: --on-invalid raise tells what is wrong with the first, and the cure."
            message += _upgrade(whole, "on_invalid")
        warn(message)


def print_join_account(whole: Any, first_rejections: Mapping[str, str], places: Places, looks_ahead: bool) -> None:
    stats = whole.this_call or whole
    sides = {name: getattr(stats, name) for name in SIDES}
    for name, side in sides.items():
        waiting = f"; {side.waiting:,} waiting" if side.waiting else ""
        say(f"{name.capitalize()}, {_row_counts(side)}; {side.unmatched:,} with no match{waiting}.")
    say(f"{_results(stats, places.get(''))}.")
    for name in SIDES:
        _say_all_calls(getattr(whole, name), f" on the {name}")
    for name, side in sides.items():
        if (late := _share(side, "late")) > WORRYING_LATE_SHARE:
            hindsight = f", or lose none with --{name}-watermark 'hindsight()'" if looks_ahead else ""
            warn(
                f"{_percent(late)} of the {name} rows came too late to be joined. Wait longer with "
                f"--{name}-watermark 'bounded(DELAY)'{hindsight}.{_upgrade(whole, 'watermark')}"
            )
        if side.rejected:
            warn(_rejections(side, f"{name} row", first_rejections.get(name), places.get(f"{name}_rejected")))


def print_flow_account(whole: Any, first_rejections: Mapping[str, str], places: Places) -> None:
    stats = whole.this_call or whole
    for name, log in stats.logs.items():
        say(f"{name}, {_row_counts(log)}.")
    say(f"{_results(stats, places.get(''))}.")
    for name, log in whole.logs.items():
        _say_all_calls(log, f" in {name}")
    for name, log in stats.logs.items():
        if (late := _share(log, "late")) > WORRYING_LATE_SHARE:
            warn(
                f"{_percent(late)} of the rows of {name} came too late to count. Give that log a watermark that waits "
                f"longer; floodmark tune compares them.{_upgrade(whole, 'watermark')}"
            )
        if log.rejected:
            warn(_rejections(log, f"{name} row", first_rejections.get(name), places.get(f"{name}_rejected")))


def check_limits(stats: Any, limits: Mapping[str, float], rows: str) -> None:
    """Exit with 1 if this call's share of late or rejected rows is over its limit."""
    for kind, limit in limits.items():
        if (share := _share(stats.this_call or stats, kind)) > limit:
            fail(f"{_percent(share)} of the {rows} were {kind}, and --max-{kind} allows {_percent(limit)}.", 1)


def _share(stats: Any, kind: str) -> float:
    """Return the share of "late" or "rejected" rows among those that passed `where`."""
    return float(getattr(stats, kind) / max(1, stats.rows - stats.filtered))


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%" if share >= 1e-6 or not share else "under 0.0001%"


def _row_counts(stats: Any) -> str:
    text = f"{counted(stats.rows, 'row')}: {stats.accepted:,} accepted, {stats.late:,} late"
    text += f", {stats.rejected:,} rejected"
    if stats.filtered:
        duplicates = f" ({counted(stats.duplicates, 'duplicate')})" if getattr(stats, "duplicates", 0) else ""
        text += f", {stats.filtered:,} filtered{duplicates}"
    return f"{text}, {stats.unassigned:,} unassigned" if stats.unassigned else text


def _results(stats: Any, out: str | None) -> str:
    return counted(stats.emitted, "result") + ("" if out is None else f" in {out}")


def _rejections(stats: Any, noun: str, first: str | None, folder: str | None) -> str:
    example = f" The first: {first.rstrip('.')}." if first else ""
    where = f"The reasons are in {folder}." if folder else "--out DIR keeps them, with reasons."
    return f"{counted(stats.rejected, noun)} rejected.{example} {where}"


def _say_all_calls(stats: Any, where: str = "") -> None:
    if stats.this_call is not None and stats.this_call.rows != stats.rows:
        say(f"With the earlier calls{where}, {_row_counts(stats)}.")


def _upgrade(whole: Any, *options: str) -> str:
    """Return a sentence on changing these options if the run has a checkpoint, and otherwise nothing."""
    return f" {upgrade_note(list(options))}" if options and whole.this_call is not None else ""


def _late_cure(job: Job, whole: Any, looks_ahead: bool) -> str:
    cure = "Wait longer with --watermark 'bounded(DELAY)' or --allowed-lateness (floodmark tune compares delays)"
    if not looks_ahead:
        return f"{cure}.{_upgrade(whole, 'watermark')}"
    cure += f", or lose none with --watermark 'hindsight()'.{_upgrade(whole, 'watermark')}"
    hints = {}
    if job.order == "input":
        hints["order"] = " If the log is not in arrival order, add --arrival COLUMN --order arrival."
    if job.align is None and job.partition is None:
        hints["align"] = " If its files overlap in time, add --align DURATION."
    return cure + "".join(hints.values()) + _upgrade(whole, *hints)
