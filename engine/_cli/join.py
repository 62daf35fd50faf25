"""`floodmark join`."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields, make_dataclass, replace
from typing import Annotated, Any

import pyarrow as pa
import typer

from engine._api.join import Join
from engine._cli.account import (
    count,
    fates_of,
    first_rejection_in,
    late_share,
    percent,
    say_whole_run,
)
from engine._cli.flags import FileFlags, JobFlags, Text, flag, prefixed, with_lookup_keys
from engine._cli.output import RunFlags, allow_many_open_files, check_limits, print_tables
from engine._cli.printers import print_text
from engine._cli.terminal import printable, progress_bar, say, warn
from engine._join.results import JoinResult, JoinStats, tables_of
from engine._lab.doctor.doctor import doctor
from engine._run.unattended import WORRYING_LATE_SHARE
from engine._spec.changes import upgrade_note
from engine._spec.joins import SIDE_OPTION_NAMES, SIDES, job_after, read_join_toml

_JOIN = "Join"
_OF_A_SIDE = {*SIDE_OPTION_NAMES, "lookup_on"}
_OF_FILES = {each.name for each in fields(FileFlags)} - {"follow"}

SharedFlags: Any = make_dataclass(
    "SharedFlags",
    [(each.name, each.type, None) for each in fields(JobFlags) if each.name in {*_OF_A_SIDE, "job", "then"}],
    frozen=True,
)
LeftFlags, RightFlags = (prefixed(JobFlags, side, _OF_A_SIDE, f"The {side} side alone") for side in SIDES)
LeftFileFlags, RightFileFlags = (prefixed(FileFlags, side, _OF_FILES, f"The {side} side alone") for side in SIDES)


def _own(flags: Any) -> dict[str, Any]:
    """Those that were given, without the name of their side."""
    return {name.partition("_")[2]: value for name, value in asdict(flags).items() if value not in (None, [])}


def _log(name: str) -> Any:
    return typer.Argument(metavar=name, help="A file, folder, glob or URI; - is standard input.", show_default=False)


class _RowsOf:
    """The joined rows or the windows of a replay, remembering what the account needs from the rest."""

    def __init__(self, results: Iterable[JoinResult]) -> None:
        self._results = results
        self.stats: Any = None
        self.first_rejections: dict[str, str | None] = dict.fromkeys(SIDES)

    def __iter__(self) -> Iterator[pa.Table]:
        for result in self._results:
            self.stats = result.stats
            for name, known in self.first_rejections.items():
                self.first_rejections[name] = known or first_rejection_in(getattr(result, name).rejected)
            yield next(iter(tables_of(result).values()))


def command(
    left: Annotated[str, _log("LEFT")],
    right: Annotated[str, _log("RIGHT")],
    shared: SharedFlags,
    file_flags: FileFlags,
    run: RunFlags,
    left_flags: LeftFlags,  # type: ignore[valid-type]
    left_files: LeftFileFlags,  # type: ignore[valid-type]
    right_flags: RightFlags,  # type: ignore[valid-type]
    right_files: RightFileFlags,  # type: ignore[valid-type]
    match: Annotated[Text, flag(_JOIN, "MATCH", "Such as 'interval(0s, 15m)', 'asof()' or 'tumbling(1m)'.")] = None,
    how: Annotated[Text, flag(_JOIN, "KIND", "inner (the default), left, right, full, semi or anti.")] = None,
    condition: Annotated[Text, flag(_JOIN, "EXPR", "What a match must also meet.")] = None,
    diagnose: Annotated[
        bool,
        typer.Option(
            "--doctor", help="Do not join: say which side holds the output back, and why.", rich_help_panel=_JOIN
        ),
    ] = False,
) -> None:
    """Join two logs in event time. A flag such as --time sets both sides, and --right-time one.

    For example: floodmark join orders/ payments/ --time ts --key order --match 'interval(0s, 15m)'
    """
    options = {} if shared.job is None else read_join_toml(shared.job)
    both = JobFlags(**asdict(shared)).given()
    given = {"match": match, "how": how, "condition": condition, "then": both.pop("then", None)}
    options |= {name: value for name, value in given.items() if value is not None}
    for name, own in zip(SIDES, (left_flags, right_flags), strict=True):
        if isinstance(options.setdefault(name, {}), dict):
            options[name] = with_lookup_keys(options[name] | both | JobFlags(**_own(own)).given())
    join = Join(**options)
    sources = [
        replace(file_flags, **_own(own)).source([log]) for own, log in ((left_files, left), (right_files, right))
    ]
    if join.left.align is not None or join.right.align is not None:
        allow_many_open_files()
    if diagnose:
        with progress_bar():
            diagnosis = doctor(join, sources[0], sources[1], threads=run.threads)
        print_text(printable(str(diagnosis), keep="\n") + "\n")
        raise typer.Exit(int(any(each.severity == "error" for each in diagnosis.findings)))
    limits, arguments, format = run.limits(), run.for_write(), run.format_for(*sources)
    if run.out is None:
        replay = _RowsOf(join.replay(sources[0], sources[1], **run.resources))
        print_tables(replay, format)
        stats, rejections = replay.stats, replay.first_rejections
    else:
        with progress_bar():
            stats, rejections = join.write(sources[0], sources[1], run.out, **arguments, **run.resources), {}
        run.print_written("joined" if job_after(join) is None else "windows", stats)
    _print_account(stats, rejections, run.out, run.may_look_ahead(*sources))
    for name in SIDES:
        check_limits(getattr(stats, name), limits, f"{name} rows")


def _print_account(whole: JoinStats, rejections: dict[str, str | None], out: str | None, looks_ahead: bool) -> None:
    stats = whole.this_call or whole
    for name, side in zip(SIDES, (stats.left, stats.right), strict=True):
        waiting = f"; {side.waiting:,} waiting" if side.waiting else ""
        say(f"{name.capitalize()}, {fates_of(side)}; {side.unmatched:,} with no match{waiting}.")
    say(f"{count(stats.emitted, 'result')}{'' if out is None else f' in {out}'}.")
    for name in SIDES:
        say_whole_run(getattr(whole, name), f" on the {name}")
    for name, side in zip(SIDES, (stats.left, stats.right), strict=True):
        if late_share(side) > WORRYING_LATE_SHARE:
            warn(
                f"{percent(late_share(side))} of the {name} rows came too late to be joined. Wait longer with "
                f"--{name}-watermark 'bounded(DELAY)'"
                + f", or lose none with --{name}-watermark 'hindsight()'" * looks_ahead
                + "."
                + f" {upgrade_note(['watermark'])}" * (whole.this_call is not None)
            )
        if side.rejected:
            example = f" The first: {first.rstrip('.')}." if (first := rejections.get(name)) else ""
            where = (
                "--out DIR keeps them, with reasons." if out is None else f"The reasons are in {out}/{name}_rejected."
            )
            warn(f"{count(side.rejected, f'{name} row')} rejected.{example} {where}")
