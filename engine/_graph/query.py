"""What the executor must know of a job, a join or a flow: its logs, its graph, and the shape of its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import pyarrow as pa

from engine._graph.graph import Graph
from engine._graph.tables import Tables
from engine._run.counts import EMPTY, Size
from engine._run.log_state import LogState, naming_log
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.result_base import ResultBase, tables_of
from engine._run.results import Stats
from engine._spec.options import Options
from engine._spec.watermarks import Strategy

Outcome = TypeVar("Outcome", bound=ResultBase)
Account = TypeVar("Account")


class SetAside(NamedTuple):
    """The late and rejected rows of one batch of a log."""

    log: int
    late: pa.Table
    rejected: pa.Table


class OutputShape(NamedTuple):
    """What a sink may assume of a query's results. The defaults are the cautious ones."""

    updates: bool = True
    """Whether a later row may replace an earlier one."""
    key: tuple[str, ...] = ()
    """The columns that identify a result, if the results have such columns: a window's key and its bounds."""
    as_changelog: "Callable[[], Query[Any, Any]] | None" = None
    """Returns the same query with a changelog for its results, which must have the column `_diff`."""
    whole_micros: tuple[str, ...] = ()
    """The columns whose times are whole microseconds, whatever their unit."""


class Query(ABC, Generic[Outcome, Account]):
    """A job, a join or a flow. `Outcome` is the class of its results, and `Account` that of its stats."""

    jobs: Sequence[Options]
    """How each log is read."""
    log_names: Sequence[str] = ("",)
    """The only log of a query has no name."""
    output_name: str
    has_job_windows = False
    """Whether the table `windows` holds the windows of the first log's own job, which an upgrade can change."""
    batch_rows: int | None = None
    """The most rows to read from a log at a time, if fewer than usual are best."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Return the text of every option. Snapshots store it, so its form must not change."""

    @abstractmethod
    def lower(self, logs: Sequence[LogState], earlier: Graph | None = None, learned: Any = None) -> Graph:
        """Make the graph for the logs' plans. Raise InputError if the logs do not go together.

        The graph's `later` plan goes on from that of an `earlier` graph, or from what a snapshot says it `learned`.
        """

    def with_text_settled(self, graph: Graph, logs: Sequence[LogState], log: int, prepared: Prepared) -> Graph:
        """Return the graph to go on with. It is a new one if these rows show the type of a text that `graph` awaits.

        While a graph `awaits_text`, every batch must come here before it enters that graph.
        """
        return graph

    @abstractmethod
    def portable(self, graph: Graph) -> Self:
        """Return the same query in a form that can be pickled: with its lookups' tables in place of their sources."""

    @abstractmethod
    def stats(self, logs: Sequence[LogState], size: Size, emitted: int) -> Account: ...

    @abstractmethod
    def stats_by_log(self, stats: Account) -> Sequence[Stats]: ...

    @abstractmethod
    def result(self, graph: Graph, rows: pa.Table | None, set_aside: SetAside | None, stats: Account) -> Outcome: ...

    @abstractmethod
    def concatenated(self, results: Sequence[Outcome]) -> Outcome: ...

    @abstractmethod
    def memory_advice(self, resources: Resources) -> str:
        """Say what to try when the machine runs out of memory."""

    def lead(self, log: int) -> int:
        """Return the nanoseconds of event time by which a log is best read ahead of the others."""
        return 0

    def reach(self, log: int) -> int | None:
        """Return by how many nanoseconds the other of two logs' watermark must be past a row that need not be held.

        None, the default, means that the log's rows are held however far the other is read ahead.
        """
        return None

    def log_phrase(self, log: int) -> str:
        """Return the words with which an error says that it comes from this log, if it needs any."""
        return f"On the {self.log_names[log]} side" if self.log_names[log] else ""

    def saved_job(self, log: int, saved: Mapping[str, str], learned: Any) -> Mapping[str, str]:
        """Return the description with which to compare a log's job, given the one that a snapshot has `saved`."""
        return saved

    def naming(self, log: int) -> AbstractContextManager[None]:
        """Return a context that adds the log's name to the errors that are raised in it."""
        return naming_log(log, self.log_phrase(log))

    def table_name(self, log: int, kind: Literal["late", "rejected"]) -> str:
        return f"{self.log_names[log]}_{kind}".removeprefix("_")

    @property
    def table_names(self) -> list[str]:
        logs = range(len(self.log_names))
        return [self.output_name, *(self.table_name(log, kind) for log in logs for kind in ("late", "rejected"))]

    def output_shape(self) -> OutputShape:
        return OutputShape()

    def empty_tables(self, graph: Graph, logs: Sequence[LogState]) -> Mapping[str, pa.Table]:
        return tables_of(self.result(graph, None, None, self.stats(logs, EMPTY, 0)))

    def warn_of_each_log(self, stats: Account, warn: Callable[[Strategy, Stats, str], None]) -> None:
        """Apply a check of late rows to every log."""
        for job, name, own in zip(self.jobs, self.log_names, self.stats_by_log(stats), strict=True):
            warn(job.watermark, own, f"{name} rows".lstrip())


@dataclass(frozen=True)
class RunState:
    """All that a run must keep in order to go on."""

    query: Query[Any, Any]
    logs: Sequence[LogState]
    graph: Graph
    tables: Tables = field(default_factory=dict)
    emitted: int = 0

    @classmethod
    def begin(cls, query: Query[Any, Any], logs: Sequence[LogState]) -> Self:
        return cls(query, logs, query.lower(logs))

    def graph_for(self, logs: Sequence[LogState]) -> Graph:
        """Return the graph for logs that go on from these, whose plans may have changed."""
        if not self.graph.is_stale and all(log.plan is plan for log, plan in zip(logs, self.graph.plans, strict=True)):
            return self.graph
        return self.query.lower(logs, self.graph if any(log.intake.rows for log in self.logs) else None)

    def replanned(self, logs: Sequence[LogState], graph: Graph | None = None) -> Self:
        """Return the state as the graph for these logs would keep it."""
        for log, earlier in zip(logs, self.logs, strict=True):
            log.counts = earlier.counts  # Rows that waited on disk may have been counted since the log was copied.
        graph = graph or self.graph_for(logs)
        tables = self.tables if graph is self.graph else graph.converted(self.tables, self.graph)
        return replace(self, logs=logs, graph=graph, tables=tables)
