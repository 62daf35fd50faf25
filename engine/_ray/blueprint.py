"""A plan in a form that travels."""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from engine._plan.plan import Learned, Plan
from engine._spec.options import Options


@dataclass(frozen=True)
class Blueprint:
    job: Options
    schema: pa.Schema
    learned: dict[str, Any]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.job, plan.schema, plan.learned.to_json())

    def plan(self) -> Plan:
        return Plan(self.job, self.schema, from_files=True, learned=Learned.from_json(self.job, self.learned))
