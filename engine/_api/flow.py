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
    """A flow takes one or more logs through a series of steps, such as filters, rolling features, joins and windows.

    `Flow(...)` declares one log, and each method that adds a step returns a new flow. A flow is immutable, can be
    pickled, and is checked when it is built. Printing it draws its steps.

    A flow runs in the ways that a `Job` does. Each of those methods takes a dict from every log's name to its source
    or, with one log, that source alone. Only the columns that some step needs are read, so end a flow with `select` if
    you do not want them all.

    Args:
        name: The log's name, by which sources, results and output folders refer to it. The default is "log".
        **options: The options of `Job` for reading rows, checking them and moving the watermark. Only `time` is needed.

    Example:
        ```python
        from floodmark import Flow

        rows = {"ts": ["2025-03-01 10:05", "2025-03-01 10:50", "2025-03-01 11:20"], "amount": [3, 5, 1]}
        flow = Flow(time="ts").rolling(columns={"last_hour": "sum(amount, over=1h)"})
        print(flow.run(rows))
        ```

        ```text
        ts                amount  last_hour
        2025-03-01 10:05       3          3
        2025-03-01 10:50       5          8
        2025-03-01 11:20       1          6

        3 rows read: 3 accepted.
        ```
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
        """Replay whole logs, and return all the rows that they give. The other arguments are those of `Job.run`."""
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
        """Replay logs a piece at a time, as `Job.replay` does."""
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
        """Start a stream that goes on from `FlowStream.snapshot()`. The arguments are those of `Job.restore`.

        With `upgrade=True`, the flow may have changed in these ways. Any other change is refused, with the reason.

        - A log's options may change as a job's may.
        - Steps without state may be added, changed or removed, if the keys and the columns that later steps hold stay
          the same.
        - After a changelog, the steps up to the last `where` or `explode` cannot change, except for `select`.
        - A window with `emit="final"` may change its `having` and `rank`. A window that takes its log directly may
          change as a job's does.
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
