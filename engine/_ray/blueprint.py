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
    sketch_hash: int

    @classmethod
    def of(cls, plan: Plan) -> Self:
        readers = {role: reader.to_json() for role, reader in plan.timing.readers.items()}
        return cls(plan.job, plan.schema, readers, plan.sketch_hash)

    def plan(self) -> Plan:
        readers = {role: TimeReader.from_json(saved) for role, saved in self.readers.items()}
        return Plan(self.job, self.schema, from_files=True, readers=readers, sketch_hash=self.sketch_hash)
