"""Tells what became of the rows, and what to do about those that were lost."""

from typing import Any

import pyarrow as pa

from engine._api.job import Job
from engine._cli.terminal import say, warn
from engine._run.unattended import WORRYING_LATE_SHARE
from engine._spec.changes import upgrade_note


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share_of(stats: Any, fate: str) -> float:
    """Of the rows that `where` let through."""
    return float(getattr(stats, fate) / max(1, stats.rows - stats.filtered))


def late_share(stats: Any) -> float:
    return share_of(stats, "late")


def percent(share: float) -> str:
    return f"{share * 100:.3g}%" if share >= 1e-6 or not share else "under 0.0001%"


def first_rejection_in(rejected: pa.Table) -> str | None:
    return f"row {rejected['_row'][0]}, {rejected['_reason'][0]}" if rejected.num_rows else None


def fates_of(stats: Any) -> str:
    fates = [f"{stats.accepted:,} accepted", f"{stats.late:,} late", f"{stats.rejected:,} rejected"]
    copies = f" ({count(stats.duplicates, 'duplicate')})" if getattr(stats, "duplicates", 0) else ""
    fates += [f"{stats.filtered:,} filtered{copies}"] if stats.filtered else []
    fates += [f"{stats.unassigned:,} unassigned"] if stats.unassigned else []
    return f"{count(stats.rows, 'row')}: {', '.join(fates)}"


def say_whole_run(stats: Any, where: str = "") -> None:
    if stats.this_call is not None and stats.this_call.rows != stats.rows:
        say(f"With the earlier calls{where}, {fates_of(stats)}.")


def print_account(job: Job, whole: Any, *, first_rejection: str | None, out: str | None, looks_ahead: bool) -> None:
    """`looks_ahead` if the call could take the options that read the whole log first."""
    stats, is_saved = whole.this_call or whole, whole.this_call is not None
    say(f"{fates_of(stats)}.")
    notes = [f"{count(stats.emitted, 'result')}{'' if out is None else f' in {out}'}"]
    for number, note in (
        (stats.open_windows, f"{count(stats.open_windows, 'window')} left open"),
        (stats.out_of_order, f"{count(stats.out_of_order, 'row')} out of order"),
        (stats.partly_late, f"{stats.partly_late:,} late for some of their windows"),
        (stats.ignored_marks, f"{count(stats.ignored_marks, 'watermark')} ignored"),
    ):
        notes += [note] if number else []
    say("; ".join(notes) + ".")
    say_whole_run(whole)

    if stats.arrival_backwards:
        cure = "Add --order arrival to replay it in that order." + f" {upgrade_note(['order'])}" * is_saved
        warn(
            f"Arrival times run backwards at {count(stats.arrival_backwards, 'row')}, so the log is not in the order "
            f"in which it arrived. {cure if looks_ahead else 'Store it in that order.'}"
        )
    if late_share(stats) > WORRYING_LATE_SHARE:
        warn(
            f"{percent(late_share(stats))} of the rows came too late to count. {late_cure(job, is_saved, looks_ahead)}"
        )
    if stats.rejected:
        example = "" if first_rejection is None else f" The first: {first_rejection.rstrip('.')}."
        where = "--out DIR keeps them, with reasons." if out is None else f"The reasons are in {out}/rejected."
        if stats.rejected == stats.rows - stats.filtered and job.on_invalid != "raise":
            where += " No row was usable: --on-invalid raise tells what is wrong with the first, and the cure."
            where += f" {upgrade_note(['on_invalid'])}" * is_saved
        warn(f"{count(stats.rejected, 'row')} rejected.{example} {where}")


def late_cure(job: Job, is_saved: bool, looks_ahead: bool) -> str:
    cures = [
        "Wait longer with --watermark 'bounded(DELAY)' or --allowed-lateness (floodmark tune compares delays)"
        + ", or lose none with --watermark 'hindsight()'" * looks_ahead
        + ".",
        *[upgrade_note(["watermark"])] * is_saved,
    ]
    orders = {}
    if looks_ahead and job.order == "input":
        orders["order"] = "If the log is not in arrival order, add --arrival COLUMN --order arrival."
    if looks_ahead and job.align is None and job.partition is None:
        orders["align"] = "If its files overlap in time, add --align DURATION."
    return " ".join([*cures, *orders.values(), *([upgrade_note(list(orders))] if is_saved and orders else ())])
