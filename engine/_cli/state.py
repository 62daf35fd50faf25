"""`floodmark state` shows what a checkpoint holds."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from engine._api.wording import counted
from engine._cli.output import print_tables
from engine._cli.printers import Format, print_text
from engine._cli.terminal import printable
from engine._sources.locations import parse_folder
from engine._spec.changes import kind_of, with_defaults
from engine._spec.joins import SIDES
from engine._write.inspection import Checkpoint
from engine._write.manifest import Manifest

_STATUSES = {
    "running": "a call is under way, or was interrupted",
    "waiting": "waiting for more input",
    "finished": "finished, with every window closed",
}


def command(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder that was given as --checkpoint.")],
    windows: Annotated[
        bool, typer.Option("--windows", help="Print the open windows, with their values so far.")
    ] = False,
    format: Annotated[Format | None, typer.Option(metavar="table|csv|jsonl", help="For --windows.")] = None,
) -> None:
    """Show what a checkpoint holds, and the calls that it can go back to."""
    checkpoint = Checkpoint(parse_folder(folder, "DIR"))
    if windows:
        print_tables(checkpoint.open_windows(), format)
    else:
        print_text("".join(f"{printable(line)}\n" for line in _summary(checkpoint)))


def _summary(checkpoint: Checkpoint) -> Iterator[str]:
    manifest = checkpoint.manifest
    defaults = with_defaults(manifest.job, {}) | {"time": "", "window": ""}
    yield kind_of(manifest.job).capitalize()
    yield from (f"  {name} = {text}" for name, text in manifest.job.items() if text != defaults[name])
    yield f"Status: {'following its log, or stopped' if manifest.follows else _STATUSES[manifest.status]}"
    yield f"So far: {_describe_stats(manifest.stats)}"
    yield f"State: {counted(manifest.stats['open_windows'], 'open window')}, {checkpoint.state_bytes:,} bytes on disk"
    for table, delivery in manifest.deliveries.items():
        waiting = f", and checkpoint {delivery.pending} is yet to be delivered" if delivery.pending else ""
        held = f"checkpoint {delivery.acknowledged}" if delivery.acknowledged else "nothing"
        yield f"Sink of {table}: it has acknowledged {held} of the run {delivery.run}{waiting}"
    kept = "these" if manifest.calls_kept else "none"
    yield f"Calls: {manifest.calls:,} completed; --rewind-to can go back to the end of {kept}"
    for number, call in checkpoint.calls().items():
        made = "" if call.time is None else f"; saved at {call.time}"
        yield f"  call {number}{_leap_or_progress_note(manifest, number)}: {_describe_stats(call.stats)}{made}"


def _leap_or_progress_note(manifest: Manifest, call: int) -> str:
    if call == manifest.before_leap:
        return ", the last before the watermark leapt"
    if call == manifest.before_jump:
        return ", the last before the watermark rose by over a day"
    return ", so far" if call > manifest.calls else ""


def _describe_stats(stats: Mapping[str, Any]) -> str:
    def log_counts(own: Mapping[str, Any]) -> str:
        waiting = f"{own['waiting']:,} waiting, " if "waiting" in own else ""
        counts = f"{counted(own['rows'], 'row')}, {own['late']:,} late, {own['rejected']:,} rejected"
        return f"{counts}, {waiting}watermark {own['watermark'] or 'none'}"

    named = stats.get("logs") or {side: stats[side] for side in SIDES if side in stats}
    logs = [f"{name}: {log_counts(own)}" for name, own in named.items()] or [log_counts(stats)]
    return "; ".join([*logs, counted(stats["emitted"], "result")])
