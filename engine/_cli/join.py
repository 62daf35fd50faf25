"""`floodmark join` joins two logs in event time."""

from dataclasses import asdict, fields, make_dataclass, replace
from typing import Annotated, Any

import typer

from engine._api.join import Join
from engine._cli.execution import allow_many_open_files, execute
from engine._cli.flags import FileFlags, JobFlags, Text, flag, prefixed, switch, with_lookup_keys
from engine._cli.metrics import MetricsFlags
from engine._cli.output import RunFlags
from engine._cli.printers import print_text
from engine._cli.terminal import printable, progress_bar
from engine._lab.doctor.doctor import doctor
from engine._spec.joins import SIDE_OPTION_NAMES, SIDES, read_join_toml

_JOIN = "Join"
_SIDE_OPTIONS = {*SIDE_OPTION_NAMES, "lookup_on"}
_FILE_OPTIONS = {each.name for each in fields(FileFlags)} - {"follow"}

SharedFlags: Any = make_dataclass(
    "SharedFlags",
    [(each.name, each.type, None) for each in fields(JobFlags) if each.name in {*_SIDE_OPTIONS, "job", "then"}],
    frozen=True,
)
LeftFlags, RightFlags = (prefixed(JobFlags, side, _SIDE_OPTIONS, f"The {side} side alone") for side in SIDES)
LeftFileFlags, RightFileFlags = (prefixed(FileFlags, side, _FILE_OPTIONS, f"The {side} side alone") for side in SIDES)


def _side_flags(flags: Any) -> dict[str, Any]:
    """Return the flags that were given for one side, without their prefix `left_` or `right_`."""
    return {name.partition("_")[2]: value for name, value in asdict(flags).items() if value not in (None, [])}


def _log_argument(name: str) -> Any:
    return typer.Argument(metavar=name, help="A file, folder, glob or URI; - is standard input.", show_default=False)


def command(
    left: Annotated[str, _log_argument("LEFT")],
    right: Annotated[str, _log_argument("RIGHT")],
    shared: SharedFlags,
    file_flags: FileFlags,
    run: RunFlags,
    left_flags: LeftFlags,  # type: ignore[valid-type]
    left_files: LeftFileFlags,  # type: ignore[valid-type]
    right_flags: RightFlags,  # type: ignore[valid-type]
    right_files: RightFileFlags,  # type: ignore[valid-type]
    match: Annotated[Text, flag(_JOIN, "MATCH", "Such as 'interval(0s, 15m)', 'asof()' or 'tumbling(1m)'.")] = None,
    how: Annotated[Text, flag(_JOIN, "KIND", "inner (the default), left, right, full, semi or anti.")] = None,
    condition: Annotated[Text, flag(_JOIN, "EXPR", "A condition that a match must also meet.")] = None,
    diagnose: Annotated[bool, switch(_JOIN, "--doctor", "Only say which side holds the output back, and why.")] = False,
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
            options[name] = with_lookup_keys(options[name] | both | JobFlags(**_side_flags(own)).given())
    join = Join(**options)
    sources = [
        replace(file_flags, **_side_flags(own)).source([log]) for own, log in ((left_files, left), (right_files, right))
    ]
    if join.left.align is not None or join.right.align is not None:
        allow_many_open_files()
    if diagnose:
        with progress_bar():
            diagnosis = doctor(join, sources[0], sources[1], threads=run.threads)
        print_text(printable(str(diagnosis), keep="\n") + "\n")
        raise typer.Exit(int(any(each.severity == "error" for each in diagnosis.findings)))
    execute(join, sources, run, MetricsFlags())
