"""A plan in a form that travels."""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from engine._arrow.columns import find_column
from engine._plan.inputs import needs_of
from engine._plan.plan import Plan
from engine._plan.timing import gap_column, time_columns
from engine._spec.options import Options
from engine._times import TimeReader


@dataclass(frozen=True)
class Blueprint:
    job: Options
    schema: pa.Schema
    readers: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.job, plan.schema, {role: reader.to_json() for role, reader in plan.timing.readers.items()})

    def plan(self) -> Plan:
        return self._plan_of(self.job)

    def timing_plan(self) -> tuple[Plan, frozenset[str]]:
        """The job without its keys and aggregates, which has the same watermarks, and the columns that it spares."""
        job = self.job
        filtered_by = () if job.where is None else job.where.columns
        used = {*time_columns(job).values(), gap_column(job), job.partition}
        used.update(job.columns if filtered_by is None else filtered_by)
        columns = {name: expression for name, expression in job.columns.items() if name in used}
        job = job.replace(key=None, aggregates={"count": "count()"}, keep=None, columns=columns)
        needs, names = needs_of(job), self.schema.names
        read = names if needs.everything else [names[find_column(self.schema, name)[0]] for name in needs.columns]
        return self._plan_of(job), frozenset(names).difference(read)

    def _plan_of(self, job: Options) -> Plan:
        readers = {role: TimeReader.from_json(saved) for role, saved in self.readers.items()}
        return Plan(job, self.schema, from_files=True, readers=readers)
