"""The flags that say how a job or a join runs and where its results go, and the printing of those."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer

from engine._cli.account import percent, share_of
from engine._cli.flags import Text, flag
from engine._cli.printers import Format, print_text, render_table, stream_lines
from engine._cli.terminal import LogFormat, fail, progress_bar
from engine._errors import JobError
from engine._join.results import JoinStats
from engine._run.results import Stats
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.opening import is_followed, open_source
from engine._sources.skipping import skipping
from engine._spec.quantities import parse_share

_OUTPUT, _RUNNING = "Output", "Running"
_FOR_WRITE = (
    "overwrite",
    "checkpoint",
    "checkpoint_every",
    "no_finish",
    "upgrade",
    "keep_checkpoints",
    "rewind_to",
    "ray",
)
_OPEN_FILES = 10_240
"""The most that macOS grants."""


@dataclass(frozen=True)
class RunFlags:
    out: Annotated[Text, flag(_OUTPUT, "DIR", "Write results, and late and rejected rows as Parquet.")] = None
    format: Annotated[
        Format | None, flag(_OUTPUT, "table|csv|jsonl", "The default is a table on a terminal, and CSV otherwise.")
    ] = None
    max_late: Annotated[Text, flag(_OUTPUT, "SHARE", "Exit with 1 if more rows are late than, say, 1%.")] = None
    max_rejected: Annotated[Text, flag(_OUTPUT, "SHARE", "Exit with 1 if more rows are rejected than this.")] = None
    log_format: Annotated[
        LogFormat | None, flag(_OUTPUT, "text|json", "With json, each message and checkpoint is one line of JSON.")
    ] = None
    threads: Annotated[int | None, flag(_RUNNING, "N", "The default is one for each core.")] = None
    memory_limit: Annotated[Text, flag(_RUNNING, "SIZE", "Stop if state grows past a size, such as 4GiB.")] = None
    spill: Annotated[Text, flag(_RUNNING, "DIR", "Keep the state that is past --memory-limit here, and go on.")] = None
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier output in --out.", rich_help_panel=_OUTPUT)
    ] = False
    checkpoint: Annotated[Text, flag(_RUNNING, "DIR", "Save progress here, and resume from it.")] = None
    checkpoint_every: Annotated[
        Text, flag(_RUNNING, "ROWS|DURATION", "The rows, or the time, between checkpoints.")
    ] = None
    no_finish: Annotated[
        bool,
        typer.Option("--no-finish", help="Leave windows open, to go on with new rows.", rich_help_panel=_RUNNING),
    ] = False
    upgrade: Annotated[
        bool,
        typer.Option(
            "--upgrade", help="Go on from the checkpoint of a job that has changed.", rich_help_panel=_RUNNING
        ),
    ] = False
    keep_checkpoints: Annotated[int | None, flag(_RUNNING, "K", "Keep the state at the end of the last K calls.")] = (
        None
    )
    rewind_to: Annotated[
        int | None, flag(_RUNNING, "N", "First go back to the end of call N, and remove later output.")
    ] = None
    ray: Annotated[Text, flag(_RUNNING, "ADDRESS", "Run on a Ray cluster; 'local' starts one.")] = None

    @property
    def resources(self) -> dict[str, Any]:
        return {"threads": self.threads, "memory_limit": self.memory_limit, "spill": self.spill}

    def for_write(self) -> dict[str, Any]:
        """The arguments that only `write` takes."""
        given = {
            name: value for name in _FOR_WRITE if (value := getattr(self, name)) is not None and value is not False
        }
        for name in given if self.out is None else ():
            raise JobError(f"--{name.replace('_', '-')} applies to results in a folder. Add --out DIR.")
        return {"finish": not given.pop("no_finish", False), **given}

    def may_look_ahead(self, *sources: object) -> bool:
        """Whether the whole log is there, and can be read twice by one reader."""
        is_once = any(is_followed(each) or (isinstance(each, Files) and "-" in each.paths) for each in sources)
        return not (self.no_finish or self.ray or is_once)

    def limits(self) -> dict[str, float]:
        """By fate, the share of the rows that may meet it."""
        given = {"late": self.max_late, "rejected": self.max_rejected}
        return {fate: parse_share(share, f"--max-{fate}") for fate, share in given.items() if share is not None}

    def format_for(self, *sources: object) -> Format | None:
        if not any(map(is_followed, sources)):
            return self.format
        if self.limits():
            raise JobError("--max-late and --max-rejected judge a run at its end, and --follow has none. Use metrics.")
        if self.format is Format.table or (self.format is not None and self.out is not None):
            raise JobError("That --format prints at the end, and --follow has none. Use csv or jsonl, without --out.")
        return self.format or Format.csv

    def print_written(self, table: str, stats: Stats | JoinStats) -> None:
        """The results of this call."""
        if self.out is not None and self.format is not None:
            earlier = stats.emitted - (stats.this_call or stats).emitted
            print_tables(_written(Path(self.out) / table, earlier), self.format)


def check_limits(stats: Stats, limits: Mapping[str, float], rows: str = "rows") -> None:
    for fate, limit in limits.items():
        if (share := share_of(stats.this_call or stats, fate)) > limit:
            fail(f"{percent(share)} of the {rows} were {fate}, and --max-{fate} allows {percent(limit)}.", 1)


def allow_many_open_files() -> None:
    """Shells set a low limit, 256 on macOS, which a process may raise."""
    with suppress(ImportError, OSError, ValueError):
        import resource  # Windows has none.

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def print_tables(tables: Iterable[pa.Table], format: Format | None) -> None:
    on_terminal = sys.stdout.isatty()
    if format is Format.table or (format is None and on_terminal):
        with progress_bar():
            text = render_table(tables, shorten=format is None)
        print_text(text)
    else:
        with progress_bar(hidden=on_terminal):
            stream_lines(tables, format or Format.csv)


def _written(folder: Path, earlier: int) -> Iterator[pa.Table]:
    source = open_source(folder, Needs((), everything=True))
    assert source.schema is not None
    yield source.schema.empty_table()
    for piece in skipping(source.pieces(), earlier):
        yield from (pa.table(chunk.batch) for chunk in piece.chunks())
