"""`floodmark run`."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from engine._api.job import Job
from engine._cli.account import first_rejection_in, print_account
from engine._cli.flags import FileFlags, JobFlags, Logs
from engine._cli.metrics import MetricsFlags
from engine._cli.output import RunFlags, allow_many_open_files, check_limits, print_tables
from engine._cli.terminal import progress_bar


class _WindowsOf:
    """The windows of a replay, remembering what the account needs from the rest."""

    def __init__(self, results: Iterable[Any]) -> None:
        self._results = results
        self.stats: Any = None
        self.first_rejection: str | None = None

    def __iter__(self) -> Iterator[pa.Table]:
        for result in self._results:
            self.stats, self.first_rejection = result.stats, self.first_rejection or first_rejection_in(result.rejected)
            yield result.windows


def command(logs: Logs, file_flags: FileFlags, job_flags: JobFlags, run: RunFlags, metrics: MetricsFlags) -> None:
    """Replay a log through a job, and print or write its windows.

    For example: floodmark run events.parquet --time ts --key user --window 'tumbling(1m)'
    """
    job, files = Job(**job_flags.options()), file_flags.source(logs)
    if job.align is not None:
        allow_many_open_files()
    limits, arguments, out, format = run.limits(), run.for_write(), run.out, run.format_for(files)
    with metrics.serving():
        if out is None:
            replay = _WindowsOf(job.replay(files, **run.resources))
            print_tables(replay, format)
            stats, first_rejection = replay.stats, replay.first_rejection
        else:
            with progress_bar():
                stats, first_rejection = job.write(files, out, **arguments, **run.resources), None
            run.print_written("windows", stats)
    shown = out and (out.rstrip("/") or out)
    print_account(job, stats, first_rejection=first_rejection, out=shown, looks_ahead=run.may_look_ahead(files))
    check_limits(stats, limits)
