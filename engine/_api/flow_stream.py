"""Defines `FlowStream`, the public interface of a running flow."""

from typing import Any

import pyarrow as pa

from engine._api.explain import Explanation
from engine._api.explain_flow import explain_flow
from engine._api.flow_suggestions import suggesting_columns
from engine._api.logs_by_name import by_log, number_of
from engine._api.session import Session
from engine._api.stream import StreamBase, partitions_of_logs
from engine._api.undoing import UndoingSession
from engine._arrow.types import timestamp_type
from engine._errors import JobError
from engine._lowering.flow.lowering import FlowAsGraph
from engine._lowering.flow.query import FlowQuery
from engine._run.flow_results import FlowResult, FlowStats
from engine._run.intake import advances_of
from engine._spec.quantities import InstantLike, parse_instant


def session_class(query: FlowQuery) -> type[Session[Any, Any]]:
    return UndoingSession if query.calls_function_after_inlet else Session


class FlowStream(StreamBase[FlowResult, FlowStats]):
    """A flow that its caller feeds, made by `Flow.start` or `Flow.restore`. Calls from several threads take turns.

    A flow of several logs gives no rows until the types of all of them are known.
    """

    @property
    def _query(self) -> FlowQuery:
        query = self._session.executor.query
        assert isinstance(query, FlowQuery)
        return query

    def __repr__(self) -> str:
        logs = ", ".join(f"{stats.rows:,} rows of {name}" for name, stats in self.stats.logs.items())
        return f"<FlowStream: {logs}>"

    def push(self, batches: object = None, /, **by_name: object) -> FlowResult:
        """Take a batch or table of any of the logs, and return what came of it.

        Give a dict by the logs' names, or the names as keywords or, with one log, its rows alone. A fault in the rows,
        or in one of your functions, is an `InputError` that leaves the stream as it was. But an unusable value is a
        `StateError` if the step that needs it comes after `explode`, a branch or a step with state.
        """
        rows = {} if batches is None else by_log(self._query.flow, batches)
        rows |= {number_of(self._query.log_names, name): each for name, each in by_name.items()}
        if not rows:
            raise JobError(f"push needs the rows of a log, as in push({{{self._query.log_names[0]!r}: batch}}).")
        with suggesting_columns(self._query.flow, rows.values()):
            return self._session.push(rows)

    def advance(
        self, *, watermark: InstantLike | None = None, clock: InstantLike | None = None, log: str | None = None
    ) -> FlowResult:
        """Let time pass with no rows, in one `log` or by default in all: move the clock, the watermark, or both."""
        names = self._query.log_names
        numbers = range(len(names)) if log is None else [number_of(names, log)]
        return self._session.advance(numbers, advances_of(watermark, clock))

    @property
    def partitions(self) -> pa.Table:
        """A row for each partition of each log: its `log`, and the columns of `Stream.partitions`."""
        with self._session.lock:
            executor = self._session.executor
            assert isinstance(executor.graph, FlowAsGraph)
            zone = next((log.plan.timing.zone for log in executor.logs if log.is_typed), None)
            return partitions_of_logs(executor, "log", timestamp_type(executor.graph.unit, zone))

    def explain(self, time: InstantLike | None = None) -> Explanation:
        """Say which log and which step hold the output back, and why. With `time`, say what a row then waits for."""
        instant = None if time is None else parse_instant(time, "time")
        with self._session.lock:
            self._session.check_readable()
            return explain_flow(self._session.executor, instant)
