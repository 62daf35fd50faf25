"""The commands `run` and `join` share this way of running a query and reporting on it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import pyarrow as pa

from engine._api.flow import Flow
from engine._api.job import Job
from engine._api.join import Join
from engine._cli.account import check_limits, print_flow_account, print_job_account, print_join_account
from engine._cli.metrics import MetricsFlags
from engine._cli.output import RunFlags, print_tables
from engine._cli.terminal import progress_bar
from engine._sources.opening import is_followed
from engine._spec.joins import SIDES, job_after

_OPEN_FILES = 10_240
"""macOS lets a process open at most this many files."""


def execute(job: Job | Join | Flow, sources: Sequence[Any], run: RunFlags, metrics: MetricsFlags) -> None:
    """Print or write the results, say what became of the rows, and exit with 1 if too many were lost."""
    limits, arguments, format = run.limits(), run.for_write(), run.format_for(*sources)
    table, sides = _names_in(job)
    by_name = dict(zip(sides, sources, strict=True))
    sinks, given = run.sinks(table, by_name), [by_name] if isinstance(job, Flow) else sources
    stats: Any = None
    first_rejections: dict[str, str] = {}

    def tables(results: Iterable[Any]) -> Iterator[pa.Table]:
        nonlocal stats
        for result in results:
            stats = result.stats
            for side in sides:
                if (rejected := _side_of(result, side).rejected).num_rows:
                    first_rejections.setdefault(side, f"row {rejected['_row'][0]}, {rejected['_reason'][0]}")
            yield getattr(result, table)

    with metrics.serving():
        if run.out is None:
            print_tables(tables(job.replay(*given, **run.resources)), format)
        else:
            write: Callable[..., Any] = job.write
            by_commit = run.format is not None and (table in sinks or any(map(is_followed, sources)))
            with run.printing_commits() if by_commit else nullcontext(), progress_bar(hidden=by_commit):
                stats = write(*given, run.out, to=sinks, **arguments, **run.resources)
            if not by_commit:
                run.print_written(table, stats)
    out, looks_ahead = run.out and (run.out.rstrip("/") or run.out), run.may_look_ahead(*sources)
    rejected = [f"{side}_rejected" if side else "rejected" for side in sides]
    places = {} if out is None else {"": out} | {name: f"{out}/{name}" for name in rejected}
    places |= {"" if name == table else name: repr(sink) for name, sink in sinks.items()}
    if isinstance(job, Flow):
        print_flow_account(stats, first_rejections, places)
    elif isinstance(job, Join):
        print_join_account(stats, first_rejections, places, looks_ahead)
    else:
        print_job_account(job, stats, first_rejections.get(""), places, looks_ahead)
    for side in sides:
        check_limits(_side_of(stats, side), limits, f"{side} rows".lstrip())


def _names_in(job: Job | Join | Flow) -> tuple[str, Sequence[str]]:
    """Return the name of the table of results, and those of the logs."""
    if isinstance(job, Join):
        return "joined" if job_after(job) is None else "windows", SIDES
    return ("rows", job.logs) if isinstance(job, Flow) else ("windows", [""])


def _side_of(whole: Any, side: str) -> Any:
    """Return one log's part of a result or of stats. A job has the single log "", whose part is the whole."""
    if hasattr(whole, "logs"):
        return whole.logs[side]
    return getattr(whole, side) if side else whole


def allow_many_open_files() -> None:
    """Raise the soft limit on open files, which shells set as low as 256, so that `align` can open a whole log."""
    with suppress(ImportError, OSError, ValueError):
        import resource  # Windows has no such module.

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
