"""Defines the flags for how a job or a join runs and where its results go, and prints those results."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa

from engine._cli.flags import Text, Texts, flag, switch
from engine._cli.printers import Format, LinePrinter, print_text, render_table
from engine._cli.sinks import sinks_of
from engine._cli.terminal import LogFormat, progress_bar
from engine._errors import JobError
from engine._join.results import JoinStats
from engine._run.results import Stats
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.opening import is_followed, open_source
from engine._sources.skipping import skipping
from engine._spec.quantities import parse_share
from engine._write.sink import Sink
from engine._write.watching import output_watcher, watching

_OUTPUT, _RUNNING, _SINKS = "Output", "Running", "Sinks"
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
    overwrite: Annotated[bool, switch(_OUTPUT, "--overwrite", "Replace earlier output in --out.")] = False
    checkpoint: Annotated[Text, flag(_RUNNING, "DIR", "Save progress here, and resume from it.")] = None
    checkpoint_every: Annotated[
        Text, flag(_RUNNING, "ROWS|DURATION", "The rows, or the time, between checkpoints.")
    ] = None
    no_finish: Annotated[bool, switch(_RUNNING, "--no-finish", "Leave windows open, to go on with new rows.")] = False
    upgrade: Annotated[bool, switch(_RUNNING, "--upgrade", "Resume from the checkpoint of a changed job.")] = False
    keep_checkpoints: Annotated[int | None, flag(_RUNNING, "K", "Keep the final state of the last K calls.")] = None
    rewind_to: Annotated[
        int | None, flag(_RUNNING, "N", "First go back to the end of call N, and remove later output.")
    ] = None
    ray: Annotated[Text, flag(_RUNNING, "ADDRESS", "Run on a Ray cluster; 'local' starts one.")] = None
    to: Annotated[
        Texts, flag(_SINKS, "SINK", "Deliver the results to, say, delta:PATH or postgresql://HOST/DB?table=NAME.")
    ] = None
    late_to: Annotated[Texts, flag(_SINKS, "[LOG=]SINK", "Deliver late rows to, say, kafka://HOST:PORT/TOPIC.")] = None
    rejected_to: Annotated[Texts, flag(_SINKS, "[LOG=]SINK", "Deliver rejected rows likewise.")] = None
    to_kafka_config: Annotated[Text, flag(_SINKS, "FILE", "librdkafka's settings for the topics written to.")] = None

    @property
    def resources(self) -> dict[str, Any]:
        return {"threads": self.threads, "memory_limit": self.memory_limit, "spill": self.spill}

    def for_write(self) -> dict[str, Any]:
        """Return the arguments that only `write` takes, and refuse them without --out."""
        given = {
            name: value for name in _FOR_WRITE if (value := getattr(self, name)) is not None and value is not False
        }
        if given and self.out is None:
            raise JobError(f"--{next(iter(given)).replace('_', '-')} applies to results in a folder. Add --out DIR.")
        return {"finish": not given.pop("no_finish", False), **given}

    def sinks(self, output: str, logs: Mapping[str, object]) -> dict[str, Sink]:
        """Return the sink of each table, given the name of the results' table and the sources by their logs' names."""
        given = {"": self.to or [], "late": self.late_to or [], "rejected": self.rejected_to or []}
        if any(given.values()) and self.out is None:
            raise JobError("A sink needs a folder in which rows wait until they are delivered. Add --out DIR.")
        return sinks_of(given, self.to_kafka_config, output, logs)

    def may_look_ahead(self, *sources: object) -> bool:
        """Return whether the log is complete, and one process can read it twice."""
        is_once = any(is_followed(each) or (isinstance(each, Files) and "-" in each.paths) for each in sources)
        return not (self.no_finish or self.ray or is_once)

    def limits(self) -> dict[str, float]:
        """Return the largest allowed shares of "late" and "rejected" rows, for the limits that were given."""
        given = {"late": self.max_late, "rejected": self.max_rejected}
        return {kind: parse_share(share, f"--max-{kind}") for kind, share in given.items() if share is not None}

    def format_for(self, *sources: object) -> Format | None:
        """Return the format to print in, refusing flags that need an end if a source is followed."""
        if not any(map(is_followed, sources)):
            return self.format
        if self.limits():
            raise JobError("--max-late and --max-rejected judge a run at its end, and --follow has none. Use metrics.")
        if self.format is Format.table:
            raise JobError("That --format prints at the end, and --follow has none. Use csv or jsonl.")
        return self.format or Format.csv

    @contextmanager
    def printing_commits(self) -> Iterator[None]:
        """Print the results of each commit in the block, for a run whose results cannot be read back at its end."""
        assert self.format is not None
        held: list[pa.Table] = []
        with watching(output_watcher, held.append if self.format is Format.table else LinePrinter(self.format).print):
            yield
        if self.format is Format.table:
            print_tables(held, self.format)

    def print_written(self, table: str, stats: Stats | JoinStats) -> None:
        """If --format was given with --out, read back and print the rows that this call wrote to `table`."""
        if self.out is not None and self.format is not None:
            earlier = stats.emitted - (stats.this_call or stats).emitted
            print_tables(_written(Path(self.out) / table, earlier), self.format)


def print_tables(tables: Iterable[pa.Table], format: Format | None) -> None:
    on_terminal = sys.stdout.isatty()
    if format is Format.table or (format is None and on_terminal):
        with progress_bar():
            text = render_table(tables, shorten=format is None)
        print_text(text)
    else:
        with progress_bar(hidden=on_terminal):
            printer = LinePrinter(format or Format.csv)
            for table in tables:
                printer.print(table)


def _written(folder: Path, earlier: int) -> Iterator[pa.Table]:
    """Yield an empty table with the folder's schema, and then the folder's rows after the first `earlier`."""
    source = open_source(folder, Needs((), everything=True))
    assert source.schema is not None
    yield source.schema.empty_table()
    for piece in skipping(source.pieces(), earlier):
        yield from (pa.table(chunk.batch) for chunk in piece.chunks())
