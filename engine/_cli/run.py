"""`floodmark run`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer

from engine._api.job import Job
from engine._cli.account import late_share, percent, print_account
from engine._cli.flags import JobFlags, LogFlags, Text, flag
from engine._cli.metrics import MetricsFlags
from engine._cli.printers import Format, print_text, render_table, stream_lines
from engine._cli.terminal import fail, progress_bar
from engine._errors import JobError
from engine._sources.contract import Needs
from engine._sources.opening import open_source
from engine._spec.quantities import parse_share

_OUTPUT, _RUNNING = "Output", "Running"
_OPEN_FILES = 10_240
"""The most that macOS grants."""


@dataclass(frozen=True)
class WriteFlags:
    """The arguments that only `Job.write` takes."""

    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier output in --out.", rich_help_panel=_OUTPUT)
    ] = False
    checkpoint: Annotated[Text, flag(_RUNNING, "DIR", "Save progress here, and resume from it.")] = None
    checkpoint_every: Annotated[int | None, flag(_RUNNING, "ROWS", "The rows between checkpoints.")] = None
    no_finish: Annotated[
        bool,
        typer.Option("--no-finish", help="Leave windows open, to go on with new files.", rich_help_panel=_RUNNING),
    ] = False
    ray: Annotated[Text, flag(_RUNNING, "ADDRESS", "Run on a Ray cluster; 'local' starts one.")] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None and value is not False}


class _WindowsOf:
    """The windows of a replay, remembering what the account needs from the rest."""

    def __init__(self, results: Iterable[Any]) -> None:
        self._results = results
        self.stats: Any = None
        self.first_rejection: str | None = None

    def __iter__(self) -> Iterator[pa.Table]:
        for result in self._results:
            self.stats = result.stats
            if self.first_rejection is None and result.rejected.num_rows:
                self.first_rejection = f"row {result.rejected['_row'][0]}, {result.rejected['_reason'][0]}"
            yield result.windows


def command(
    log: LogFlags,
    job_flags: JobFlags,
    write: WriteFlags,
    metrics: MetricsFlags,
    out: Annotated[Text, flag(_OUTPUT, "DIR", "Write windows, late and rejected rows as Parquet.")] = None,
    format: Annotated[
        Format | None, flag(_OUTPUT, "table|csv|jsonl", "The default is a table on a terminal, and CSV otherwise.")
    ] = None,
    max_late: Annotated[Text, flag(_OUTPUT, "SHARE", "Exit with 1 if more rows are late than, say, 1%.")] = None,
    threads: Annotated[int | None, flag(_RUNNING, "N", "The default is one for each core.")] = None,
    memory_limit: Annotated[Text, flag(_RUNNING, "SIZE", "Stop if state grows past a size, such as 4GiB.")] = None,
) -> None:
    """Replay a log through a job, and print or write its windows.

    For example: floodmark run events.parquet --time ts --key user --window 'tumbling(1m)'
    """
    job, files = Job(**job_flags.options()), log.files()
    if job.align is not None:
        _allow_many_open_files()
    limit = None if max_late is None else parse_share(max_late, "--max-late")
    resources: dict[str, Any] = {"threads": threads, "memory_limit": memory_limit}
    arguments = write.given()
    with metrics.serving():
        if out is None:
            for name in arguments:
                raise JobError(f"--{name.replace('_', '-')} applies to results in a folder. Add --out DIR.")
            replay = _WindowsOf(job.replay(files, **resources))
            _print(replay, format)
            stats, first_rejection = replay.stats, replay.first_rejection
        else:
            with progress_bar():
                finish = not arguments.pop("no_finish", False)
                stats, first_rejection = job.write(files, out, finish=finish, **arguments, **resources), None
            if format is not None:
                _print(_written_windows(Path(out) / "windows"), format)
    print_account(job, stats, first_rejection=first_rejection, out=out and (out.rstrip("/") or out))
    if limit is not None and late_share(stats) > limit:
        fail(f"{percent(late_share(stats))} of the rows were late, and --max-late allows {percent(limit)}.", 1)


def _allow_many_open_files() -> None:
    """Shells set a low limit, 256 on macOS, which a process may raise."""
    with suppress(ImportError, OSError, ValueError):
        import resource  # Windows has none.

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _print(tables: Iterable[pa.Table], format: Format | None) -> None:
    on_terminal = sys.stdout.isatty()
    if format is Format.table or (format is None and on_terminal):
        with progress_bar():
            text = render_table(tables, shorten=format is None)
        print_text(text)
    else:
        with progress_bar(hidden=on_terminal):
            stream_lines(tables, format or Format.csv)


def _written_windows(folder: Path) -> Iterator[pa.Table]:
    source = open_source(folder, Needs((), everything=True))
    assert source.schema is not None
    yield source.schema.empty_table()
    for piece in source.pieces():
        yield from (pa.table(chunk.batch) for chunk in piece.chunks())
