"""A plan in a form that travels."""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from engine._plan.plan import Plan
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
        readers = {role: TimeReader.from_json(saved) for role, saved in self.readers.items()}
        return Plan(self.job, self.schema, from_files=True, readers=readers)
