"""Plans in a form that can be pickled and sent to a worker."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from engine._graph.graph import Graph
from engine._graph.query import Query, RunState
from engine._plan.plan import Learned, Plan
from engine._run.log_state import LogState, naming_log
from engine._spec.options import Options


@dataclass(frozen=True)
class Blueprint:
    """The plan of one log, with the log's number and its `Query.log_phrase`."""

    job: Options
    schema: pa.Schema | None
    """None for a log that has shown no types."""
    learned: dict[str, Any]
    log: int
    phrase: str

    def plan(self) -> Plan:
        if self.schema is None:
            return Plan.blank(self.job)
        return Plan(self.job, self.schema, from_files=True, learned=Learned.from_json(self.job, self.learned))

    def naming(self) -> AbstractContextManager[None]:
        return naming_log(self.log, self.phrase)


@dataclass(frozen=True)
class GraphBlueprint:
    query: Query[Any, Any]
    logs: Sequence[Blueprint]
    learned: dict[str, Any] | None

    @classmethod
    def of(cls, state: RunState) -> Self:
        query = state.query.portable(state.graph)
        logs = [
            Blueprint(log.plan.job, log.plan.schema, log.plan.learned.to_json(), number, query.log_phrase(number))
            if log.is_typed
            else Blueprint(query.jobs[number], None, {}, number, query.log_phrase(number))
            for number, log in enumerate(state.logs)
        ]
        return cls(query, logs, state.graph.learned)

    def graph(self) -> Graph:
        logs = [LogState.begin(each.job, None if each.schema is None else each.plan()) for each in self.logs]
        return self.query.lower(logs, learned=self.learned)
