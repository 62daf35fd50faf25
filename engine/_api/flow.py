"""The ways to run a flow."""

import os
from collections.abc import Sequence
from typing import Any, Self

from engine._api.flow_stream import FlowStream, session_class
from engine._api.flow_suggestions import suggesting_columns
from engine._api.logs_by_name import schemas_by_log, sources_of
from engine._api.replay import Replay
from engine._api.running import run, write
from engine._display.tables import text_html
from engine._lowering.flow.query import FlowQuery
from engine._run.flow_results import FlowResult, FlowStats
from engine._run.job_sources import partition_for
from engine._run.resources import Resources
from engine._sinks.parsing import SinksLike
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.flow_files import read_flow
from engine._spec.flows import FlowSteps, graph_of
from engine._spec.quantities import DurationLike
from engine._write.request import Request


class Flow(FlowSteps):
    """One or more logs, and the steps between them and a result. It is immutable, picklable and checked when built.

    A flow begins with one log, and each method that adds a step returns a new flow. `print(flow)` draws the steps.

    Args:
        name: The log's name, by which sources, results and output folders refer to it. The default is "log".
        options: The options of `Job` for reading rows, checking them and moving the watermark. Only `time` is needed.

    It runs in the five ways that a `Job` does. Each takes a dict from every log's name to its source or, with one log,
    that source alone.
    """

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a flow from a job file, which has a table in `logs` for each log, and the list `steps`."""
        return read_flow(cls, path)

    def run(
        self,
        sources: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> FlowResult:
        """Replay whole logs, and return all that came of them."""
        query, listed = query_for(self, sources)
        require_end("run", *listed)
        with suggesting_columns(query.flow, listed):
            return run(query, listed, Resources.parse(threads, memory_limit, spill))

    def replay(
        self,
        sources: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Replay[FlowResult, FlowStats]:
        """Replay logs a result at a time, reading next from the one that is behind."""
        query, listed = query_for(self, sources)
        with suggesting_columns(query.flow, listed):
            return Replay(query, listed, (threads, memory_limit, spill))

    def write(
        self,
        sources: object,
        out: FolderLike,
        *,
        to: SinksLike | None = None,
        overwrite: bool = False,
        checkpoint: FolderLike | None = None,
        checkpoint_every: int | DurationLike | None = None,
        finish: bool = True,
        upgrade: bool = False,
        keep_checkpoints: int | None = None,
        rewind_to: int | None = None,
        ray: str | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> FlowStats:
        """Replay logs into Parquet files in `out/rows`, and in `out/NAME_late` and `out/NAME_rejected` for each log.

        The other arguments are those of `Job.write`.
        """
        query, listed = query_for(self, sources)
        request = Request.parse(query.jobs, out, overwrite, checkpoint, checkpoint_every, finish)
        request = request.resuming(upgrade, keep_checkpoints, rewind_to)
        with suggesting_columns(query.flow, listed):
            return write(query, listed, request, ray, (threads, memory_limit, spill), to)

    def start(
        self,
        schemas: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> FlowStream:
        """Start a stream to push batches into. A log that has no schema in `schemas` gets its first batch's types."""
        query, resources = FlowQuery(graph_of(self)), Resources.parse(threads, memory_limit, spill)
        return FlowStream(session_class(query).start(query, schemas_by_log(query.log_names, schemas), resources))

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> FlowStream:
        """Start a stream that goes on from `FlowStream.snapshot()` of the same flow, with any number of threads.

        With `upgrade`, the flow may have changed: docs/flows.md says how.
        """
        query, resources = FlowQuery(graph_of(self)), Resources.parse(threads, memory_limit, spill)
        return FlowStream(session_class(query).restore(query, saved, resources, upgrade=upgrade))

    def _repr_html_(self) -> str:
        return text_html(repr(self))


def query_for(flow: FlowSteps, sources: object) -> tuple[FlowQuery, Sequence[object]]:
    """Return the query, in which a log that reads a topic has that topic's partitions, and the logs' sources."""
    listed = sources_of(graph_of(flow), sources)
    for log, source in zip(graph_of(flow).logs.values(), listed, strict=True):
        if log.watermark_per is None and (partition := partition_for(log.job, source)) != log.job.partition:
            flow = flow.with_log(log.name, partition=partition)
    return FlowQuery(graph_of(flow)), listed
