"""`tune` and the doctor study one log at a time. This module splits a query into its logs, and applies their advice."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from engine._api.flow import Flow
from engine._api.job import Job
from engine._api.join import Join
from engine._api.logs_by_name import sources_of
from engine._arrow.arrays import nulls_of
from engine._errors import JobError
from engine._join.sides import join_fitted_to
from engine._lab.stand_ins import StandIn, both, stand_in_for
from engine._plan.needs import needs_of, time_order_of
from engine._plan.plan import Plan
from engine._plan.widening import with_awaited_columns
from engine._run.job_sources import fitted_to, open_log, partition_for
from engine._run.log_state import naming_log
from engine._run.resources import Resources
from engine._sources.contract import Altered, Needs, Piece, Source
from engine._sources.kafka.description import Kafka
from engine._sources.opening import named_files, open_source, require_end
from engine._spec.flows import graph_of
from engine._spec.joins import SIDES, job_of
from engine._spec.options import Options, windows_alone
from engine._spec.quantities import Duration, show
from engine._spec.windows import Session, Tumbling

AnyQuery: TypeAlias = Job | Join | Flow
SameQuery = TypeVar("SameQuery", bound=AnyQuery)
Changes: TypeAlias = dict[str, Any]
"""The arguments for `replace`, in forms that Python, TOML and flags can all spell."""

READING_OPTIONS = ("time", "time_unit", "time_format", "time_zone", "order", "align")
"""These options decide which times a log has, and in what order. Figures under different ones cannot be compared."""


class Subject:
    """A subject is one log of a query, with a job that reads it and finds the same rows late as the query does."""

    def __init__(self, stand_in: StandIn, source: object, number: int = 0, name: str = "") -> None:
        """Only the log of a `Job` has no `name`."""
        self.stand_in, self.name, self.by_row, self._number = stand_in, name, stand_in.by_row, number
        self.job = stand_in.job
        """This job's `where` keeps only the rows that can be late. `timed` gives those that move the watermark."""
        if stand_in.later_where is not None:
            self.job = self.job.replace(where=both(self.job.where, stand_in.later_where))
        self._timed_where = stand_in.job.where
        self.is_topic, self._is_copied = isinstance(source, Kafka), False
        self.more_times: Sequence[str] = ()
        """These columns of times are read besides the job's own."""
        self.source = named_files(source)[1]
        self._opened: tuple[list[object], Source] | None = None

    @property
    def filters_after_watermarks(self) -> bool:
        return self._timed_where is not self.job.where

    @property
    def can_be_opened_again(self) -> bool:
        """Return whether `source` gives all its columns and rows once more. The subject must have been opened."""
        return not self._is_copied and self._opened is not None and self._opened[1].rereadable

    def let_dropped_rows_move_the_watermark(self) -> None:
        self._timed_where = None

    def timed(self, job: Options) -> Options:
        """Return a variant of the subject's job, changed so that it keeps every row that moves the watermark."""
        return job.replace(where=self._timed_where) if self.filters_after_watermarks else job

    def naming(self) -> AbstractContextManager[None]:
        """Return a context that adds the log's name to the errors that are raised in it."""
        return naming_log(self._number, log_phrase(self.name) if self.name else "")

    def _needs(self, job: Options, threads: int) -> Needs:
        """Return the needs of the subject's own job, with the times read as `job` reads them."""
        reading: Any = {name: getattr(job, name) for name in READING_OPTIONS}
        own = windows_alone(self.job).replace(keep=None, **reading)
        needs = with_awaited_columns(own, needs_of(own, threads), is_growing=False)
        if self.filters_after_watermarks:
            needs = replace(needs, sieve=None)
        # A table's files are ordered as for a watermark that moves, even if the job has none.
        return replace(
            needs,
            columns=tuple(dict.fromkeys([*needs.columns, *self.more_times])),
            times=needs.times.union(self.more_times),
            time_order=time_order_of(own),
        )

    def open(self, job: Options, resources: Resources) -> Source:
        """Open the source for a variant of the subject's job. A topic is opened only once, which fixes its end."""
        reading = [getattr(job, name) for name in READING_OPTIONS]
        if self._opened is None or (self._opened[0] != reading and not self.is_topic):
            self._opened = reading, open_source(self.source, self._needs(job, resources.threads))
        return open_log(job, self._opened[1], resources)

    @contextmanager
    def rereadable(self, resources: Resources) -> Iterator[None]:
        """If the source can be read only once, read a temporary copy of the needed columns in its place."""
        needs = self._needs(self.job, resources.threads)
        opened = open_source(self.source, needs)
        self._is_copied = not opened.rereadable
        if opened.rereadable:
            self._opened = [getattr(self.job, name) for name in READING_OPTIONS], opened
            yield
        elif opened.schema is None:
            self.source = pa.table({name: nulls_of(0) for name in needs.columns})
            yield
        else:
            with tempfile.TemporaryDirectory(prefix="floodmark-") as folder:
                paths = _copy(opened, Path(folder))
                self.source = _Copy(open_source(paths or pa.Table.from_batches([], opened.schema), needs))
                yield

    def plan(self, job: Options, *arguments: Any, **options: Any) -> Plan:
        """Make a `Plan`, with the windows of `for_rows` if the subject is judged by row."""
        plan = Plan(job, *arguments, **options)
        return Plan(self.for_rows(plan.job, plan.timing.tick), *arguments, **options) if self.by_row else plan

    def for_rows(self, job: Options, tick: int) -> Options:
        """Return the job with windows of one tick, which stand for a step that judges each row by its own time."""
        grace = (self.stand_in.grace or Duration(0)).nanos
        lateness = Duration(max(-(-grace // tick) - 1, 0) * tick)
        return job.replace(window=Tumbling(Duration(tick)), allowed_lateness=lateness)


def _copy(source: Source, folder: Path) -> list[Path]:
    paths: list[Path] = []
    batches = (chunk.batch for piece in source.pieces() for chunk in piece.chunks())
    # Later rows may have wider types, and a file has one schema.
    for schema, run in groupby(batches, attrgetter("schema")):
        paths.append(folder / f"{len(paths)}.arrow")
        with pa.ipc.new_stream(str(paths[-1]), schema) as writer:
            for batch in run:
                writer.write_batch(batch)
    return paths


class _Copy(Source):
    """This source hides the temporary files that hold a copy, so that no finding or advice speaks of them."""

    rereadable = True

    def __init__(self, files: Source) -> None:
        self._files, self.schema, self.size = files, files.schema, files.size

    def widen(self, schema: pa.Schema) -> None:
        self._files.widen(schema)
        self.schema = self._files.schema

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        for piece in self._files.pieces():
            yield Altered(piece, lambda chunks: (replace(chunk, file=None) for chunk in chunks))


def log_phrase(name: str) -> str:
    """Return the words that open a statement about one log of a join or a flow."""
    return f"On the {name} side" if name in SIDES else f"In the log {name!r}"


def without_state(job: Options) -> Options:
    """Return a job that reads the same times and keeps almost nothing, even while its watermark stands still."""
    window = Tumbling(job.window.gap or "1m") if isinstance(job.window, Session) else job.window
    return windows_alone(job).replace(
        window=window, key=None, watermark_per=None, aggregates=None, dedupe=None, dedupe_for=None, keep=None
    )


def subjects_of(caller: str, query: object, source: object, right: object = None) -> list[Subject]:
    """Split a query into its logs. `caller` is the name of the public function, for messages."""
    if not isinstance(query, AnyQuery):
        raise JobError(f"{caller} takes a Job, a Join or a Flow and then its logs, but was first given {show(query)}.")
    if right is not None and not isinstance(query, Join):
        raise JobError(
            f"{caller} takes one argument for the logs: a list for several files, or a dict for a flow's logs."
        )
    if isinstance(query, Job):
        require_end(caller, source)
        return [Subject(StandIn(fitted_to(query, source)), source)]
    if isinstance(query, Flow):
        return _subjects_of_flow(caller, query, source)
    sources = [source, right]
    if right is None:
        if not isinstance(source, Mapping) or set(source) != set(SIDES):
            raise JobError(f"{caller} takes two sources for a Join: {caller}(join, left, right).")
        sources = [source[name] for name in SIDES]
    require_end(caller, *sources)
    join = join_fitted_to(query, *sources)
    # A side sets its late rows aside before it looks for duplicates.
    jobs = [job_of(getattr(join, name)).replace(keep=None, dedupe=None, dedupe_for=None) for name in SIDES]
    return [Subject(StandIn(jobs[side], by_row=True), sources[side], side, name) for side, name in enumerate(SIDES)]


def _subjects_of_flow(caller: str, flow: Flow, given: object) -> list[Subject]:
    graph, subjects = graph_of(flow), list[Subject]()
    graph.check_complete()
    sources = sources_of(graph, given)
    require_end(caller, *sources)
    for number, ((at, log), source) in enumerate(zip(graph.logs.items(), sources, strict=True)):
        stand_in = stand_in_for(graph, at)
        job = stand_in.job.replace(partition=partition_for(stand_in.job, source), keep=None)
        subjects.append(Subject(stand_in._replace(job=job), source, number, log.name))
    return subjects


def with_changes(query: SameQuery, changes: Mapping[str, Changes]) -> SameQuery:
    """Return the query with the options of its logs changed. `changes` has them by the name of their subject."""
    changed: Any = query
    for name, options in changes.items():
        if isinstance(changed, Job):
            changed = changed.replace(**options)
        elif isinstance(changed, Flow):
            changed = changed.with_log(name, **options)
        else:
            changed = changed.replace(**{name: getattr(changed, name).replace(**options)})
    return changed  # type: ignore[no-any-return]
